"""`hpurun run` under other launchers, and as the launcher of an MPIJob."""

import signal

import launcher_cases
import pytest
import workers
from nodes import gaudi_python, node
from support import HPURUN, MPIRUN, SHOW_RANK, TORCHRUN, Background, result, shown_ranks, write_program

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "11", "SLURM_NTASKS": "16", "SLURM_LOCALID": "3"}
SRUN |= {"SLURM_NODEID": "1", "SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_STEP_NODELIST": "gpu[08-09]"}


def test_as_a_rank_under_open_mpi(hpurun, tmp_path):
    launcher_cases.is_a_rank_under([*MPIRUN, "-n", 3], hpurun, tmp_path)


def test_as_a_rank_under_torchrun_under_mpirun(hpurun, tmp_path):
    launcher_cases.is_a_rank_under([*MPIRUN, "-n", 1, *TORCHRUN, "--nproc-per-node=3", "--no-python"], hpurun, tmp_path)


def test_starting_ranks_through_open_mpi(hpurun, tmp_path):
    launcher_cases.starts_ranks_through("mpirun", hpurun, tmp_path)


def test_a_launchers_only_task_may_start_ranks(hpurun, tmp_path):
    (tmp_path / "show.py").write_text(SHOW_RANK)
    for outer in ([*MPIRUN, "-n", 1], [HPURUN, "run", "-n", 1]):
        launcher_cases.assert_one_job(shown_ranks(hpurun("run", "-n", 2, "show.py", under=outer).stdout), 2)
    (tmp_path / "size.py").write_text("from mpi4py import MPI\nprint(MPI.COMM_WORLD.allreduce(1))")
    assert "[1] 2" in hpurun("run", "-n", 2, "size.py", under=[*MPIRUN, "-n", 1]).stdout


def test_under_srun_the_script_gets_torchruns_variables(hpurun, tmp_path):
    (tmp_path / "show.py").write_text(SHOW_RANK)
    [rank] = shown_ranks(hpurun("run", "show.py", env=SRUN).stdout)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR")
    assert [rank[name] for name in names] == ["11", "16", "3", "8", "1", "gpu08"]
    assert "4 ranks requested, but srun" in hpurun("run", "-n", 4, "show.py", env=SRUN, code=2).stderr


def test_where_the_launcher_names_no_host_rank_0_leaves_its_address_in_the_run_folder(hpurun, tmp_path):
    (tmp_path / "show.py").write_text(SHOW_RANK)
    flux = {"FLUX_JOB_ID": "f1", "FLUX_JOB_SIZE": "2", "FLUX_JOB_NNODES": "2", "FLUX_TASK_LOCAL_ID": "0"}
    first, second = (
        shown_ranks(hpurun("run", "show.py", env=flux | {"FLUX_TASK_RANK": rank}).stdout)[0] for rank in "01"
    )
    assert (second["MASTER_ADDR"], second["MASTER_PORT"]) == (first["MASTER_ADDR"], first["MASTER_PORT"])


def test_under_another_mpirun_the_failing_rank_is_in_the_result(hpurun, tmp_path):
    script = "[ $RANK = 1 ] && exit 5; exec sleep 9999"
    hpurun("run", "--out=run", "sh", "-c", script, under=[*MPIRUN, "-n", 2], code=5)
    record = result(tmp_path / "run")
    assert (record["status"], record["failure"]["rank"]) == ("failed", 1)


def test_mpijob_ranks_start_on_the_workers_with_the_jobs_variables(hpurun, tmp_path):
    workers.ranks_start_on_the_workers_with_the_jobs_variables(hpurun, tmp_path, {})


@pytest.mark.parametrize(
    ("own", "settings", "expected"),
    [
        ({}, "# btl_tcp_if_include = ib0", "lo"),
        ({"OMPI_MCA_btl_tcp_if_include": "ib0"}, "", "ib0"),
        ({"OMPI_MCA_btl_tcp_if_exclude": "docker0"}, "", "unset"),
        ({}, "btl_tcp_if_exclude = docker0", "unset"),
    ],
)
def test_open_mpi_gets_the_interface_to_the_launcher_unless_the_user_chose(hpurun, tmp_path, own, settings, expected):
    write_program(tmp_path / ".openmpi/mca-params.conf", settings + "\n")
    env = workers.launcher(tmp_path, "127.0.0.2 slots=1\n127.0.0.3 slots=1\n") | own | {"HOME": str(tmp_path)}
    done = hpurun("run", "sh", "-c", "echo ${OMPI_MCA_btl_tcp_if_include-unset}", env=env)
    assert sorted(done.stdout.splitlines()) == [f"[0] {expected}", f"[1] {expected}"]


def test_a_late_worker_is_waited_for(tmp_path):
    down = tmp_path / "j-worker-1.j.test.down"
    down.touch()
    with Background(tmp_path, "run", "-n", 4, "show.py", env=workers.launcher(tmp_path)) as job:
        job.wait_for("waiting up to 10m for j-worker-1")
        assert "RANK" not in job.output
        down.unlink()
        job.ends_with(0)
    assert len(shown_ranks(job.output)) == 4


def test_a_worker_that_never_comes_is_named(hpurun, tmp_path):
    (tmp_path / "j-worker-1.j.test.down").touch()
    env = workers.launcher(tmp_path)
    done = hpurun("run", "--wait-for-workers=1", "--out=run", "show.py", env=env, code=1)
    assert "1 worker of 2 did not answer within 1s:\n  j-worker-1.j.test: ssh: connect" in done.stderr
    assert (done.stdout, result(tmp_path / "run")["status"]) == ("", "failed")
    with Background(tmp_path, "run", "show.py", env=env) as job:
        job.wait_for("waiting up to")
        job.process.send_signal(signal.SIGINT)
        job.ends_with(130)


@pytest.mark.parametrize(("hostfile", "cause"), [("\n", "names no worker"), ("a slots=2\n", "has 2 slots for 4 ranks")])
def test_ranks_never_start_on_the_launcher_instead(hpurun, tmp_path, hostfile, cause):
    done = hpurun("run", "-n", 4, "show.py", env=workers.launcher(tmp_path, hostfile), code=2)
    assert cause in done.stderr and done.stdout == ""


def test_workers_find_their_own_cards_and_must_be_alike(hpurun, tmp_path):
    env = workers.launcher(tmp_path) | gaudi_python(tmp_path / "image") | {"HABANA_VISIBLE_MODULES": "0"}

    def give(worker, name, **facts):
        root = node(tmp_path / name, **facts)["HPURUN_SYSROOT"]
        (tmp_path / f"j-worker-{worker}.j.test.env").write_text(f"HPURUN_SYSROOT={root}")

    give(0, "first", modules=[2, 3])
    give(1, "second", modules=[6, 7])
    shown = shown_ranks(hpurun("run", "show.py", env=env).stdout)
    assert [rank["HLS_MODULE_ID"] for rank in shown] == ["2", "3", "6", "7"]

    give(1, "newer", kind="gaudi2", modules=[6, 7])
    done = hpurun("run", "show.py", env=env, code=1)
    assert "the workers differ" in done.stderr and "Gaudi2" in done.stderr and done.stdout == ""

    give(1, "short", modules=[6])
    done = hpurun("run", "show.py", env=env, code=2)
    assert "2 ranks on" in done.stderr and "1 card visible" in done.stderr and done.stdout == ""
