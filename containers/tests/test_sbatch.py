"""Jobs converted from Slurm batch scripts."""


def test_a_two_node_script_runs_each_launch_and_fails_with_the_last(demo, operator):
    demo.write(
        "step.py",
        """
        import os, pathlib, sys
        pathlib.Path(f"{sys.argv[1]}-{os.environ['SLURM_PROCID']}-of-{os.environ['WORLD_SIZE']}").touch()
        sys.exit(5 if sys.argv[1] == "bad" else 0)
        """,
    )
    demo.write(
        "job.sbatch",
        """\
        #!/bin/bash
        #SBATCH --nodes=2 --gpus-per-node=2 --ntasks-per-node=2 --time=30
        module load cuda
        for kind in good bad; do
          srun python step.py $kind
        done
        echo done
        """,
    )
    demo.submit("--from-sbatch", "job.sbatch", "--name", "m", "--env", "HPURUN_DEVICE=cpu")
    assert demo.status_when("m", "failed")["exit_code"] == 5
    assert sorted(path.name for path in demo.home.glob("good-*")) == [f"good-{rank}-of-4" for rank in range(4)]
