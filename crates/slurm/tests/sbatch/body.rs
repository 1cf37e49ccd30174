use hpurun_job::Secret;
use hpurun_slurm::Submission;

use crate::{SUBMISSION, converted, converted_as, file, job, problems, task};

const ONE_NODE: &str = "-t5 -n4 -G4";
const TWO_NODES: &str = "-t5 -N2 --ntasks-per-node=1 --gres=gpu:8";

fn check(header: &str, cases: &[(&str, &str)]) {
    let results = cases.iter().map(|(body, expected)| (body, task(&job(&file(header, body))), expected));
    let wrong: Vec<_> = results
        .filter(|(_, found, expected)| found != *expected)
        .map(|(body, found, _)| format!("{body}\n  gave\n{found}"))
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

#[test]
#[rustfmt::skip]
fn each_launcher_becomes_the_command() {
    check(ONE_NODE, &[
        ("python -u a.py -n 9", "run a.py -n 9"),
        ("./a.py", "run ./a.py"),
        ("srun python3 -m pkg.train --x", "run -n 4 -m pkg.train --x"),
        ("srun -N1 --tasks=4 python a.py", "run -n 4 a.py"),
        ("srun -n2 --mpi=pmix python -O a.py", "run -n 2 python3 -O a.py"),
        ("time mpirun -np $SLURM_NTASKS -x A=1 --mca btl self ./solver", "run -n 4 ./solver"),
        ("torchrun --standalone --nproc_per_node=gpu a.py", "run -n 4 a.py"),
        ("python -m torch.distributed.launch --use_env --nproc_per_node 2 -m a", "run -n 2 -m a"),
        ("accelerate launch --multi_gpu a.py", "run -n 4 a.py"),
        ("torchrun --nproc_per_node=$(nvidia-smi -L | wc -l) a.py", "run -n 4 a.py"),
        ("export CUDA_VISIBLE_DEVICES=1,2\naccelerate launch a.py", "run -n 2 a.py"),
        ("CUDA_VISIBLE_DEVICES=0 torchrun --nproc_per_node=gpu a.py", "run -n 1 a.py"),
        ("srun -n1 --gres=gpu:2 torchrun --nproc_per_node gpu a.py", "run -n 2 a.py"),
        ("PY=$(which python)\nsrun $PY a.py", "PY=$(which python)\nmust_launch -n 4 a.py"),
        ("torchrun --max-restarts 3 --nproc_per_node 4 a.py", "run -n 4 --restarts 3 a.py"),
        ("python ../gaudi_spawn.py --world_size 4 --use_mpi a.py --x", "run -n 4 a.py --x"),
        ("srun shifter --image=x uv run python a.py", "run -n 4 a.py"),
        ("D=cuda\nD=hpu\nsrun python a.py $D", "run -n 4 a.py hpu"),
        ("RATE=\nsrun python a.py ${RATE:-0.1} ${STEPS:-5}", "run -n 4 a.py 0.1 5"),
        ("G=2\nN=\"${N:-$(( ($G - 1) * 2 ))}\"\nsrun -n $N python a.py ${M-$((G+1))}", "run -n 2 a.py 3"),
        ("accelerate launch --gpu_ids 0,1,3 a.py", "run -n 3 a.py"),
        ("set -euo pipefail\nLR=0.1\nARGS=(--lr $LR)\nexec srun apptainer exec --nv -B /a x.sif python a.py \"${ARGS[@]}\"", "run -n 4 a.py --lr 0.1"),
    ]);
    check(TWO_NODES, &[
        ("srun torchrun --nnodes 1:2 --nproc_per_node $SLURM_GPUS_ON_NODE a.py", "run -n 16 a.py"),
        ("G=8\nsrun accelerate launch --num_processes $((SLURM_NNODES * G)) --num_machines 2 a.py", "run -n 16 a.py"),
        ("srun torchrun --nnodes $(scontrol show hostnames | wc -l) --nproc_per_node 8 a.py", "run -n 16 a.py"),
        ("torchrun --nnodes 2 --node_rank $SLURM_NODEID --nproc_per_node 8 a.py", "run -n 16 a.py"),
        ("clear; srun -n16 python a.py", "run -n 16 a.py"),
        ("mpirun --map-by ppr:8:node python a.py", "run -n 16 a.py"),
        ("MASTER_ADDR=$(hostname)\nexport RUN=\"torchrun --nproc_per_node 8 --master_addr $MASTER_ADDR\"\nsrun $RUN a.py", "run -n 16 a.py"),
    ]);
}

#[test]
#[rustfmt::skip]
fn other_shell_code_is_unchanged() {
    check(ONE_NODE, &[
        ("for lr in 1 2; do\n  module load x\n  srun python a.py \\\n    --lr $lr >$lr.log 2>&1 # note\ndone",
         "for lr in 1 2; do\n  :\n  must_launch -n 4 a.py \\\n    --lr $lr >$lr.log 2>&1 # note\ndone"),
        ("ml x\npython prepare.py && A=1 env B='b c' srun python a.py | tee log", "# dropped: ml x\nmust_launch prepare.py && A=1 B='b c' must_launch -n 4 a.py | tee log"),
        ("srun python a.py || true\nsrun python b.py || echo failed", "try_launch -n 4 a.py || true\nmust_launch -n 4 b.py || echo failed"),
        ("srun python a.py || { echo failed; }", "must_launch -n 4 a.py || { echo failed; }"),
        ("bash -c 'torchrun a.py' || true", "(\ntry_launch -n 1 a.py\n) || true"),
        ("cd a; cd -; srun python a.py", "cd a; cd -; must_launch -n 4 a.py"),
        ("export HF_TOKEN=x\nsrun python a.py", "export HF_TOKEN=x\nmust_launch -n 4 a.py"),
        ("srun -n1 bash -c './solver 1'", "must_launch bash -c './solver 1'"),
        ("time (srun python a.py)", "time (must_launch -n 4 a.py)"),
        ("N=1\nfit() { torchrun --nproc_per_node $N a.py; }\nN=4\nfit", "N=1\nfit() { must_launch -n $((${N})) a.py; }\nN=4\nfit"),
        ("deepspeed --no_local_rank --include localhost:0,2 a.py *", "must_launch -n 2 a.py *"),
        ("srun bash -c 'python a.py --deepspeed x.json'", "must_launch -n 4 bash -c 'python a.py --deepspeed x.json'"),
        ("srun -n1 --export=A=1 bash -c 'conda activate x && python a.py'", "A=1 must_launch bash -c ': && python a.py'"),
        ("D=$(pwd)\nsrun bash -c \"uv run python a.py $D \\$SLURM_PROCID\"", "D=$(pwd)\nmust_launch -n 4 bash -c ' python a.py '\"${D}\"' $SLURM_PROCID'"),
        ("set -e\nbash -c 'false; torchrun a.py'", "set -e\n(\nset +e\nfalse; must_launch -n 1 a.py\n)"),
        ("scancel $SLURM_JOB_ID --signal=INT\nscancel -s USR1 $SLURM_JOB_ID\nsrun python a.py", "signal_launches INT\nsignal_launches USR1\nmust_launch -n 4 a.py"),
        ("conda run -n x pip list\nsrun python a.py", " pip list\nmust_launch -n 4 a.py"),
        (". s.sh\nR=${R:-0.1}\nC=\"srun python a.py $R\"\n$C", ". s.sh\nR=${R:-0.1}\nC=\"srun python a.py $R\"\nmust_launch -n 4 a.py ${R}"),
        ("F='*.npz'\nsrun python a.py $F", "F='*.npz'\nmust_launch -n 4 a.py $F"),
        ("hpurun run -n 4 a.py", "\"${HPURUN:-hpurun}\" run -n 4 a.py"),
        ("read P\nsrun $P", "read P\nmust_launch -n 4 -- $P"),
        ("bash -c \"torchrun a.py --id 'j$SLURM_JOB_ID'\"", "(\nmust_launch -n 1 a.py --id 'j'\"${SLURM_JOB_ID}\"''\n)"),
        ("scontrol show hostnames >hosts\nsrun python a.py", "job_hosts >hosts\nmust_launch -n 4 a.py"),
        ("apptainer exec x.sif bash <<E >log\ncd \"a\"\ntorchrun a.py\nE", "(\n\ncd \"a\"\nmust_launch -n 1 a.py\n\n) >log"),
        ("srun bash <<'E'\npython a.py $RANK\nE", "must_launch -n 4 bash  -c '\npython a.py $RANK\n'"),
        ("srun python a.py ${HF_HOME:-cache}", "must_launch -n 4 a.py ${HF_HOME:-cache}"),
        ("srun python a.py data/*.npz", "must_launch -n 4 a.py data/*.npz"),
        ("N=$(nvidia-smi -L | wc -l)\ntorchrun --nproc_per_node=$N a.py", "N=$(echo 4)\nmust_launch -n $((${N})) a.py"),
        ("O=run-$(date +%s)\nC=\"torchrun --nproc_per_node 4 a.py --out $O\"\n$C --last", "O=run-$(date +%s)\nC=\"torchrun --nproc_per_node 4 a.py --out $O\"\nmust_launch -n 4 a.py --out ${O} --last"),
        ("C='srun python a.py'\neval $C", "C='srun python a.py'\n{\nmust_launch -n 4 a.py\n}"),
        ("deepspeed --num_gpus 4 a.py", "must_launch -n 4 bash -c 'exec python3 \"$0\" --local_rank=\"$LOCAL_RANK\" \"$@\"' a.py"),
        ("srun bash -c 'python a.py --rank $SLURM_PROCID'", "must_launch -n 4 bash -c 'python a.py --rank $SLURM_PROCID'"),
        ("python -c 'print(1)'\npython - <<E\nmodule load x\nE\nsrun python a.py", "python -c 'print(1)'\npython - <<E\nmodule load x\nE\nmust_launch -n 4 a.py"),
    ]);
    check(TWO_NODES, &[
        ("srun bash -c 'cd src; torchrun --nproc_per_node 8 --nnodes $SLURM_NNODES --node_rank $SLURM_PROCID a.py'", "(\ncd src; must_launch -n 16 a.py\n)"),
        ("H=$(scontrol show hostnames | head -1)\nexport MASTER_ADDR=$H\nsrun -n16 python a.py --url tcp://$MASTER_ADDR",
         "# dropped: H=$(scontrol show hostnames | head -1)\nexport MASTER_ADDR=$(first_host)\nmust_launch -n 16 a.py --url tcp://$MASTER_ADDR"),
        ("export L='accelerate launch'\nsrun bash -c '$L a.py'", "export L='accelerate launch'\n(\nmust_launch -n 16 a.py\n)"),
        ("srun accelerate launch --num_processes $((2*$(nvidia-smi -L | wc -l))) a.py", "must_launch -n $(($((2*8)))) a.py"),
        ("N=$(scontrol show hostnames | wc -l)\nmpirun -n $((N*8)) a.py", "N=$(job_hosts | wc -l)\nmust_launch -n $(($((N*8)))) a.py"),
        ("srun -n16 python a.py --host $(hostname -s)", "must_launch -n 16 a.py --host $(first_host)"),
        ("export H=$(scontrol show hostnames | head -1)\nsrun -n16 python a.py", "export H=$(job_hosts | head -1)\nmust_launch -n 16 a.py"),
        ("H=$(scontrol show hostnames | head -1)\nsrun -n16 python a.py --host $H", "H=$(job_hosts | head -1)\nmust_launch -n 16 a.py --host $H"),
    ]);
}

#[test]
fn unconverted_commands_are_reported_at_their_line() {
    for (body, expected) in [
        ("srun python a.py $SCRATCH", "3 unset-variable"),
        ("srun python a.py $SLURM_CLUSTER_NAME ${MAYBE:-x} $HOME $SLURM_JOBID", "3 unset-variable"),
        ("srun python a.py $1", "3 unset-variable"),
        ("cd /lustre/ada\nsrun python a.py", "3 not-mounted"),
        ("srun python a.py --data=/lustre/a /lustre/b /home/ada/c /tmp/d /home/$USER", "3 not-mounted"),
        ("export HF_HOME=/work/ada\nsrun python a.py", "3 not-mounted"),
        ("cd /scratch/ada\nsrun python a.py", "3 not-mounted"),
        ("A=1\nbash -c 'torchrun --nproc_per_node 4 a.py ${A:-2}'", "4 not-translated"),
        ("UNUSED=$(srun python a.py)\nsrun python b.py", "3 dropped"),
        ("venv/bin/python -c 1\nsrun python a.py", "3 dropped"),
        (
            "srun -n2 bash -c '[ $SLURM_PROCID = 0 ] && torchrun --nnodes 2 --nproc_per_node 2 a.py'",
            "3 not-translated",
        ),
        ("source env.sh\nsrun python a.py", "3 not-read"),
        ("python3 -m pip -q install --user einops\nsrun python a.py", "3 not-translated"),
        ("pip install -r r.txt\necho pip install\nsrun python a.py", "3 not-translated"),
        ("srun bash inner.sh", "3 not-read"),
        ("srun python a.py\nsbatch next.sbatch", "4 dropped"),
        ("accelerate launch --config_file x.yaml --num_processes 4 a.py", "3 not-translated"),
        ("srun python a.py --device=cuda:0", "3 not-translated"),
        ("A=(-v)\n[ -f x ] && A+=(--device cuda)\nsrun python a.py \"${A[@]}\"", "5 not-translated"),
        ("D=cpu\nif [ -f x ]; then D='cuda:0'; fi\nsrun python a.py --device $D", "5 not-translated"),
        ("srun bash -c 'module load x && python a.py'", "3 dropped"),
        ("apptainer exec x.sif bash -c 'torchrun --nproc_per_node 4 a.py'", "3 not-translated"),
        ("CUDA_VISIBLE_DEVICES=1 python a.py\nsrun python b.py", "3 not-translated"),
        ("python -c 'import torch; assert torch.cuda.is_available()'\nsrun python a.py", "3 not-translated"),
        ("export LD_LIBRARY_PATH=/usr/local/cuda/lib64\nsrun python a.py", "3 not-translated"),
        ("A=$(torchrun a.py)\nsrun python b.py $A", "3 not-read"),
        ("curl x | bash\nsrun python a.py", "3 not-read"),
        ("bash <<E\necho\nconda activate x\nsrun python a.py\nE", "5 dropped"),
        ("bash -c '\nsrun python a.py\ncd /lustre\n'", "5 not-mounted"),
        ("srun python a.py --out /scratch/$USER/out", "3 not-mounted"),
        ("DATA=/home/bob/data\nexport DATA\nsrun python a.py", "3 not-mounted"),
        ("srun python a.py >/logs/a 2>&1", "3 not-mounted"),
        ("D=/checkpoint/$SLURM_JOB_ID\nsrun python a.py $D", "3 not-mounted"),
        ("export SINGULARITYENV_A=1\nsrun python a.py", "3 not-translated"),
        ("export DEVICE=cuda\nsrun python a.py", "3 not-translated"),
        ("source ~/.bashrc\nsrun python a.py", "3 dropped"),
        ("horovodrun -np 4 python a.py\nsrun python b.py", "3 not-read"),
        ("trap 'scontrol requeue 1' USR1\nsrun python a.py", "3 not-read"),
        ("srun site_wrapper python a.py", "3 not-read"),
        ("srun solver --fast", "3 not-read"),
        ("profiler record torchrun a.py\nsrun python b.py", "3 not-read"),
        ("srun bash -c 'source setup.sh; python a.py'", "3 not-read"),
        ("srun bash -c 'python a.py --backend nccl'", "3 not-translated"),
        ("srun bash -c 'python a.py $SCRATCH $SLURM_STEP_ID $RANK'", "3 unset-variable"),
        ("srun python a.py $SLURM_GPUS_PER_NODE", "3 unset-variable"),
        (
            "srun -n2 bash -c 'torchrun --nnodes 2 --nproc_per_node 2 a.py --node $SLURM_PROCID'",
            "3 not-translated",
        ),
        ("srun -n2 torchrun --standalone --nproc_per_node 2 a.py", "3 not-translated"),
        ("srun --ntasks-per-node=1 torchrun --nproc_per_node 4 a.py", "3 not-translated"),
        ("srun python a.py <input", "3 not-translated"),
        ("srun -n2 python a.py &\nsrun -n2 python b.py\nwait\nsrun python c.py", "4 not-translated"),
        ("C=\"srun python a.py $(date)\"\n$C", "4 not-translated"),
        ("srun python a.py \\\n  # --lr 1 \\\n  --epochs 3", "4 comment-after-continuation"),
        ("module load cuda/12 gcc\nmodule load pytorch\nsrun python a.py", "4 dropped"),
        ("srun /opt/env/bin/python a.py", "3 dropped"),
        ("python a.py", "3 idle-cards"),
        ("echo hello", "1 no-launch"),
    ] {
        assert_eq!(problems(&file(ONE_NODE, body)), [expected], "{body}");
    }
}

#[test]
fn unsupported_launches_are_errors() {
    for (header, body, expected) in [
        (ONE_NODE, "srun -n8 python a.py", "3 too-many-ranks"),
        (ONE_NODE, "srun torchrun --nproc_per_node 4 a.py", "3 too-many-ranks"),
        (ONE_NODE, "mpirun -n 1 ./a : -n 3 ./b", "3 unsupported"),
        (ONE_NODE, "true\necho 'open", "4 unreadable"),
        (ONE_NODE, "", "1 no-launch"),
        (ONE_NODE, "read X; srun $X -u torchrun a.py", "3 unsupported"),
        (ONE_NODE, "read X; torchrun $X --nproc_per_node 2 a.py", "3 unsupported"),
        (ONE_NODE, "retry srun python a.py", "3 unsupported"),
        (ONE_NODE, "srun -n four python a.py", "3 unsupported"),
        (ONE_NODE, "srun -n1", "3 unsupported"),
        (ONE_NODE, "torchrun --nproc_per_node $GPUS a.py", "3 unset-variable"),
        ("-t5 -n5000", "srun python a.py", "3 too-many-ranks"),
        (TWO_NODES, "srun site_wrapper exec torchrun --nnodes 2 a.py", "3 unsupported"),
        (
            TWO_NODES,
            "for i in 0 1; do srun -N1 -n1 torchrun --nnodes 2 --node_rank $i a.py & done",
            "3 unsupported",
        ),
        (TWO_NODES, "srun -n1 accelerate launch --num_machines 2 --machine_rank 1 a.py", "3 unsupported"),
        (TWO_NODES, "bash inner.sh", "1 no-launch"),
    ] {
        let text = file(header, body);
        assert!(
            converted(&text).job.is_none() && problems(&text).contains(&expected.into()),
            "{body}: {:?}",
            problems(&text)
        );
    }
}

#[test]
fn a_default_is_not_taken_for_a_variable_that_may_be_set() {
    let text = file(ONE_NODE, "srun python a.py ${RATE:-0.1}");
    for secret in ["settings", "RATE=settings/rate"] {
        let secrets = [secret.parse::<Secret>().unwrap()];
        let job = converted_as(&text, &Submission { secrets: &secrets, ..SUBMISSION }).job.unwrap();
        assert_eq!(task(&job), "must_launch -n 4 a.py ${RATE:-0.1}");
    }
    let findings =
        converted_as(&text, &Submission { shell_variables: &["RATE".into()], ..SUBMISSION }).findings;
    assert!(findings.iter().any(|finding| finding.fix == "pass --env RATE"), "{findings:?}");
}

#[test]
fn work_that_moves_to_the_launcher_is_a_warning() {
    let body = "mkdir -p out\ncp data.tar $SLURM_TMPDIR\n./prepare\nsrun -n16 python a.py";
    assert_eq!(problems(&file(TWO_NODES, body)), ["4 on-launcher", "5 on-launcher"]);
}

#[test]
fn launches_that_would_share_a_card_are_a_warning() {
    for (cards, body, is_reported) in [
        (1, "python a.py &\npython b.py", true),
        (1, "(cd a; python a.py | tee log) &\npython b.py", true),
        (1, "f() { python a.py; }\nf & f &\nwait", true),
        (2, "for s in $1; do srun -n1 python a.py $s & done\nfor p in $(jobs -p); do wait $p; done", true),
        (2, "python a.py &\npython b.py &\nwait", false),
        (1, "python a.py &\nwait $!\npython b.py", false),
        (1, "for s in 1 2; do python a.py $s & wait $!; done", false),
    ] {
        let findings = converted(&file(&format!("-t5 -G{cards}"), body)).findings;
        assert_eq!(findings.iter().any(|it| it.fix.contains("share a card")), is_reported, "{body}");
    }
}

#[test]
fn the_nodes_own_disk_is_no_warning() {
    assert_eq!(problems(&file(ONE_NODE, "srun python a.py $SLURM_TMPDIR/data")), [""; 0]);
}

#[test]
fn regrouping_the_nodes_is_a_warning() {
    assert_eq!(problems(&file("-t5 -N2 --gres=gpu:1", "srun python a.py")), ["2 regrouped"]);
}
