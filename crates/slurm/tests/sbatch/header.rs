use hpurun_job::{Array, Bytes, Cpus, Site};
use hpurun_slurm::{Submission, convert};

use crate::{SUBMISSION, converted, converted_as, file, job, problems, task};

const SRUN: &str = "srun python train.py";

#[test]
fn options_are_parsed_like_getopt() {
    for header in [
        "--nodes=2; --ntasks=16; --gpus=16; --time=30",
        "--nodes 2 --ntasks 16 # --nodes 4; --gpus 16#all; --time '30'",
        "-N2 -n 16 -QG16 -t\"30:00\"",
        "-N 1; --ntasks-per-n=8; --gres gpu:4; --nodes=2-4; --gres=gpu:8; --time; 0:30:00",
    ] {
        let job = job(&file(header, SRUN));
        assert_eq!(
            (job.cards, job.time.as_secs(), task(&job).as_str()),
            (16, 1800, "run -n 16 train.py"),
            "{header}"
        );
    }
}

#[test]
fn directives_stop_at_the_first_command() {
    let text = "#!/bin/bash\n\n# why\n#SBATCH -t 5 -G 1\n##SBATCH -G 2\n  #SBATCH -G 4\nset -e\n#SBATCH -G 8\npython a.py";
    assert_eq!(job(text).cards, 1);
    assert_eq!(problems(text), ["6 ignored-directive", "8 ignored-directive"]);
}

#[test]
fn each_gpu_option_sets_cards_and_ranks() {
    for (header, cards, command) in [
        ("--gres=gpu", 1, "run"),
        ("--gres=gpu:v100", 1, "run"),
        ("--gres=gpu:2080ti:2,lscratch:100 -n2", 2, "run -n 2"),
        ("--gpus=h100:4", 4, "run"),
        ("-N2 --gpus-per-node=a:3,b:1 --ntasks-per-node=4", 8, "run -n 8"),
        ("-n4 --gpus-per-task=1", 4, "run -n 4"),
        ("--gpus=8 --gpus-per-task=2", 8, "run -n 4"),
        ("-N2 --tasks-per-node=8 --tres-per-task=gres/gpu=1", 16, "run -n 16"),
        ("-N2 --tasks=8 --gres=gpu:8", 16, "run -n 16"),
        ("-n16 --ntasks-per-node=8 --gres=gpu:8", 16, "run -n 16"),
        ("--gpus-per-socket=2 --sockets-per-node=2 --ntasks-per-gpu=1", 4, "run -n 4"),
        ("-N2 --gres=gpu:8", 16, "run --nproc-per-node 1"),
        ("-n4", 0, "run -n 4"),
    ] {
        let job = job(&file(header, SRUN));
        assert_eq!((job.cards, task(&job)), (cards, format!("{command} train.py")), "{header}");
    }
}

#[test]
fn cpus_and_memory_are_those_of_a_pod() {
    for (header, cpus, memory) in [
        ("-N2 --gres=gpu:4 --ntasks-per-node=4 -c6 --mem=100G", Some(48), Some(200)),
        ("-N2 --gres=gpu:8 --ntasks-per-node=8 -c4 --mem-per-cpu=2048", Some(32), Some(64)),
        ("-G2 --cpus-per-gpu=5 --mem-per-gpu=8gb", Some(10), Some(16)),
        ("-G8 -c128 --mem=0", Some(95), Some(409)),
        ("-G1", None, None),
    ] {
        let job = job(&file(header, SRUN));
        assert_eq!((job.cpus, job.memory), (cpus.map(Cpus::whole), memory.map(Bytes::gib)), "{header}");
    }
    assert_eq!(problems(&file("-G1 -t5; --mem=1T", SRUN)), ["3 reduced"]);
}

#[test]
fn settings_reach_the_job() {
    let header = "-G1 -J '2 Big_Runs!' -a 1-9:2%3 -x n[01-02]; --signal=B:USR1@90 --requeue -D ../b --export=ALL,A=1,B=x=y";
    let job = job(&file(header, SRUN));
    assert_eq!((job.name.as_str(), job.array), ("job-2-big-runs", Some(Array { size: 5, parallelism: 3 })));
    assert_eq!((job.avoid_nodes.join(" "), job.grace.as_secs(), job.retries), ("n01 n02".into(), 90, 3));
    assert_eq!(
        (job.working_dir.as_deref(), job.env["A"].as_str(), job.env["B"].as_str()),
        (Some("/home/ada/b"), "1", "x=y")
    );
    assert_eq!(crate::job(&file("-G1 --requeue --no-requeue", SRUN)).retries, 0);
}

#[test]
fn a_parent_folder_is_that_of_a_links_target() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path().canonicalize().unwrap();
    std::fs::create_dir_all(home.join("real/work")).unwrap();
    std::os::unix::fs::symlink("real/work", home.join("link")).unwrap();
    let link = home.join("link").display().to_string();
    let folder = |header, body| {
        let conversion = converted_as(&file(header, body), &Submission { folder: Some(&link), ..SUBMISSION });
        conversion.job.unwrap().working_dir.map(std::path::PathBuf::from)
    };
    assert_eq!(folder("-G1 --chdir ../b", SRUN), Some(home.join("real/b")));
    assert_eq!(folder("-G1", "cd ../b\npython a.py"), Some(home.join("b")));
}

#[test]
fn the_output_option_sets_the_folder_for_runs() {
    let elsewhere = "/voyager/ceph/users/ada/hpurun-runs";
    for (pattern, folder) in [
        ("slurm-%j.out", "/home/ada/work"),
        ("/home/%u/%x/100%%/%A/%a.log", "/home/ada/fit/100%"),
        ("/lustre/ada/%j.out", elsewhere),
        ("/dev/null", elsewhere),
    ] {
        assert_eq!(converted(&file(&format!("-J fit -o {pattern}"), SRUN)).site.storage.runs, folder);
    }
}

#[test]
fn invalid_directives_are_errors_at_their_line() {
    for (options, rule) in [
        ("--gres=gpu:1g.10gb:1", "gpu-slice"),
        ("--gpus=nvidia_a100_3g.20gb:1", "gpu-slice"),
        ("--gres=shard:1", "gpu-slice"),
        ("-N2 --gres=gpu:8 --ntasks-per-node=8 --array=1-4", "unsupported"),
        ("hetjob", "unsupported"),
        ("--time=2h", "bad-directive"),
        ("--nodes=$N", "bad-directive"),
        ("--mem = 4G", "bad-directive"),
        ("--gers=gpu:1", "bad-directive"),
        ("--gpus-per=1", "bad-directive"),
        ("-J 'open", "bad-directive"),
        ("--job-name", "bad-directive"),
    ] {
        let text = file(&format!("-t5; {options}"), SRUN);
        assert!(
            converted(&text).job.is_none() && problems(&text).contains(&format!("3 {rule}")),
            "{options}: {:?}",
            problems(&text)
        );
    }
    assert!(problems("#!/usr/bin/env python\n#SBATCH -G1\nimport torch").contains(&"1 not-bash".into()));
}

#[test]
fn dropped_options_that_change_the_job_are_warnings() {
    let text = file(
        "-G1 -t 0; -d afterok:7; --begin=now+1hour; --export=HF_TOKEN; --signal=HUP; --site-plugin x; --mail-type=END",
        SRUN,
    );
    let expected = [
        "2 no-time-limit",
        "3 not-mapped",
        "4 not-translated",
        "5 not-translated",
        "6 not-translated",
        "7 not-translated",
    ];
    assert_eq!(problems(&text), expected);
}

#[test]
fn a_profile_maps_options() {
    let profile = r#"
        extends = "voyager"
        nodes.gaudi2.selector = { cards = "gaudi2" }
        slurm.partition.big = { generation = "gaudi2" }
        slurm.qos.high = { priority_class = "urgent" }
        slurm.account."*" = { labels = { account = "{value}" } }"#;
    let site = Site::parse(profile, "test").unwrap().for_user("ada");
    let conversion =
        convert(&file("-G8 -n8 -c16 -t5 -p small,big -q high -A abc123; -C fast", SRUN), &SUBMISSION, &site)
            .unwrap();
    let Site { generation, priority_class, labels, .. } = conversion.site;
    assert_eq!(
        (generation.as_deref(), priority_class.as_deref(), labels["account"].as_str()),
        (Some("gaudi2"), Some("urgent"), "abc123")
    );
    assert_eq!(conversion.job.unwrap().cpus, Some(Cpus::whole(128)));
    let unmapped = conversion.findings.iter().filter(|finding| finding.rule == "not-mapped");
    assert_eq!(unmapped.map(|finding| finding.line).collect::<Vec<_>>(), [Some(3)]);
}

#[test]
fn changing_the_cards_changes_the_ranks() {
    for body in [
        SRUN,
        "mpirun -np 12 python train.py",
        "srun --ntasks-per-node=1 torchrun --nnodes 3 --nproc-per-node 4 train.py",
    ] {
        let text = file("-N3 --gres=gpu:4 --ntasks-per-node=4", body);
        let job = converted_as(&text, &Submission { cards: Some(16), ..SUBMISSION }).job.unwrap();
        assert_eq!(
            (job.cards, task(&job).as_str(), job.env["SLURM_NTASKS"].as_str()),
            (16, "run -n 16 train.py", "16")
        );
    }
}
