use crate::{converted, file, job, problems, task};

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
        ("srun -n1 --export=A=1 bash -c 'conda activate x && python a.py'", "(\nexport A=1\n: && must_launch a.py\n)"),
        ("bash -c \"torchrun a.py --id 'j$SLURM_JOB_ID'\"", "(\nmust_launch -n 1 a.py --id 'j'\"${SLURM_JOB_ID}\"''\n)"),
        ("scontrol show hostnames >hosts\nsrun python a.py", "job_hosts >hosts\nmust_launch -n 4 a.py"),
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
        ("source env.sh\nsrun python a.py", "3 not-read"),
        ("srun bash inner.sh", "3 not-read"),
        ("srun python a.py\nsbatch next.sbatch", "4 dropped"),
        ("accelerate launch --config_file x.yaml --num_processes 4 a.py", "3 not-translated"),
        ("srun python a.py --device=cuda:0", "3 not-translated"),
        ("srun bash -c 'module load x && python a.py'", "3 not-translated"),
        ("apptainer exec x.sif bash -c 'torchrun --nproc_per_node 4 a.py'", "3 not-translated"),
        ("for i in 0 1 2 3; do CUDA_VISIBLE_DEVICES=$i python a.py & done\nwait", "3 not-translated"),
        ("python -c 'import torch; assert torch.cuda.is_available()'\nsrun python a.py", "3 not-translated"),
        ("export LD_LIBRARY_PATH=/usr/local/cuda/lib64\nsrun python a.py", "3 not-translated"),
        ("A=$(torchrun a.py)\nsrun python b.py $A", "3 not-read"),
        ("srun bash <<E\npython a.py\nE", "3 not-read"),
        ("horovodrun -np 4 python a.py\nsrun python b.py", "3 not-read"),
        ("trap 'scontrol requeue 1' USR1\nsrun python a.py", "3 not-read"),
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
