//! Converted sbatch files, run as a Pod would run them: with bash, hpurun and mpirun.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

const HPURUN: &str = env!("CARGO_BIN_EXE_hpurun");

/// Each rank notes its arguments, with `%NAME` standing for a variable. Some arguments make it fail or wait.
const TRAIN: &str = r#"
import os, signal, sys, time

def note(text):
    with open(os.environ["NOTES"], "a") as notes:
        notes.write(text + "\n")

def save(number, _):
    time.sleep(0.3)
    note(f"saved on {signal.Signals(number).name}")
    sys.exit(7 if "fail" in sys.argv else 0)

if "wait" in sys.argv:
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR1, save)
    signal.signal(signal.SIGUSR2, save)
note(" ".join(os.environ[word[1:]] if word[:1] == "%" else word for word in sys.argv[1:]))
while "wait" in sys.argv:
    time.sleep(0.05)
sys.exit(7 if "fail" in sys.argv else 0)
"#;

/// A home folder that is the only volume of a site.
struct Home(TempDir);

impl Home {
    fn with(header: &str, body: &str) -> Self {
        let home = Self(TempDir::new().expect("a folder can be made"));
        let folder = home.path("");
        let site = format!(
            "extends = 'voyager'\nimage.has_hpurun = true\nvolumes.home.path = {folder:?}\nvolumes.ceph = ''\n\
             storage = {{ home = {folder:?}, runs = {:?}, cache = '' }}",
            home.path("runs")
        );
        let script = format!("#!/bin/bash\n#SBATCH -t 10 {header}\n{body}\n");
        for (name, text) in
            [("site.toml", site.as_str()), ("train.py", TRAIN), ("job.sbatch", &script), ("notes", "")]
        {
            std::fs::write(home.path(name), text).expect("a file can be written");
        }
        home
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().expect("the folder exists").join(name)
    }

    fn manifest(&self, more: &[&str]) -> Output {
        let words = "manifest --json --site site.toml --user ada --from-sbatch job.sbatch".split(' ');
        Command::new(HPURUN)
            .args(words)
            .args(more)
            .current_dir(self.path(""))
            .output()
            .expect("hpurun starts")
    }

    /// The container's command, on the CPU, as the copy `index` of the job.
    fn pod(&self, more: &[&str], index: u32) -> Command {
        let converted = self.manifest(more);
        assert!(converted.status.success(), "{}", String::from_utf8_lossy(&converted.stderr));
        let object: Value = serde_json::from_slice(&converted.stdout).expect("the manifest is JSON");
        let container = &object["spec"]["template"]["spec"]["containers"][0];
        let index = index.to_string();
        let items = |key: &str| container[key].as_array().cloned().unwrap_or_default();
        let folder = items("env").into_iter().find(|variable| variable["name"] == "HPURUN_JOB_DIR");
        let folder = folder.and_then(|it| it["value"].as_str().map(str::to_owned)).unwrap_or_default();
        let text = |value: &Value| {
            let value = value.as_str().unwrap_or_default();
            let value = value.replace("$(HPURUN_JOB_DIR)", &folder);
            value.replace("$(JOB_UID)", "uid").replace("$(JOB_COMPLETION_INDEX)", &index).replace("$$", "$")
        };
        let mut pod = Command::new(text(&container["command"][0]).replace("hpurun", HPURUN));
        pod.args(items("command").iter().skip(1).chain(&items("args")).map(text))
            .current_dir(text(&container["workingDir"]));
        pod.envs(items("env").iter().map(|variable| (text(&variable["name"]), text(&variable["value"]))));
        pod.env("JOB_UID", "00003e8f-0000")
            .env("JOB_COMPLETION_INDEX", &index)
            .env("NOTES", self.path("notes"));
        pod.env("HPURUN", HPURUN).env("HPURUN_DEVICE", "cpu").stdin(Stdio::null());
        pod
    }

    fn run(&self, more: &[&str], index: u32) -> Option<i32> {
        let output = self.pod(more, index).output().expect("the command starts");
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        output.status.code()
    }

    fn notes(&self) -> Vec<String> {
        let text = std::fs::read_to_string(self.path("notes")).expect("the notes exist");
        let mut lines: Vec<_> = text.lines().map(String::from).collect();
        lines.sort();
        lines
    }

    /// Sends SIGTERM to the first process alone, as a kubelet does, once two ranks are up.
    fn stop(&self) -> Option<i32> {
        let mut pod = self.pod(&[], 0).process_group(0).spawn().expect("the command starts");
        let deadline = Instant::now() + Duration::from_secs(120);
        while self.notes().len() < 2
            && Instant::now() < deadline
            && pod.try_wait().is_ok_and(|ended| ended.is_none())
        {
            std::thread::sleep(Duration::from_millis(20));
        }
        kill(Pid::from_raw(pod.id() as i32), Signal::SIGTERM).expect("it is still running");
        pod.wait().expect("it ends").code()
    }
}

#[test]
fn a_plain_launch_needs_no_script_and_its_ranks_have_slurms_variables() {
    let home = Home::with(
        "-J Fit -n2 -G2",
        "module load x\nexport A='b $c'\nsrun python train.py %SLURM_PROCID %SLURM_LOCALID %SLURM_NTASKS %SLURM_JOB_ID %A",
    );
    assert_eq!(home.run(&[], 0), Some(0));
    assert_eq!(home.notes(), ["0 0 2 1000 b $c", "1 1 2 1000 b $c"]);
    assert!(home.path("runs/fit-uid/result.json").exists());
}

#[test]
fn loops_arguments_and_arrays_keep_working() {
    let body = "set -eu\nexport MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -1)\nmkdir ~/out && cd ~/out\n\
        for lr in 1 2; do\n  srun torchrun --nproc_per_node 2 --master_addr $MASTER_ADDR ../train.py \"$1\" $lr %RANK $SLURM_ARRAY_TASK_ID\ndone\n\
        python -m torch.distributed.launch ../train.py $SLURM_ARRAY_JOB_ID $SLURM_JOBID";
    let home = Home::with("-G2 --array=3,5,11", body);
    assert_eq!(home.run(&["--", "it's"], 2), Some(0));
    assert_eq!(
        home.notes(),
        ["--local-rank=0 1000 1002", "it's 1 0 11", "it's 1 1 11", "it's 2 0 11", "it's 2 1 11"]
    );
    assert!(home.path("runs/job-uid/2/step-3/result.json").exists());
}

#[test]
fn a_script_that_counts_its_nodes_and_gpus_finds_those_of_its_header() {
    let body = "hosts=($(scontrol show hostnames))\nGPUS=$(echo $CUDA_VISIBLE_DEVICES | tr , '\\n' | wc -l)\n\
        srun torchrun --nnodes ${#hosts[@]} --nproc_per_node $GPUS train.py %RANK %WORLD_SIZE";
    let home = Home::with("-N2 --gres=gpu:2", body);
    assert_eq!(home.run(&[], 0), Some(0));
    assert_eq!(home.notes(), ["0 4", "1 4", "2 4", "3 4"]);
}

#[test]
fn a_failed_training_fails_the_job_unless_the_script_deals_with_it() {
    for (body, code) in [
        ("python train.py fail\necho done", 7),
        ("python train.py fail 2>&1 | tee log", 7),
        ("python train.py fail &\nwait", 7),
        ("python train.py fail || echo failed", 7),
        ("python train.py fail || python train.py again", 0),
        ("if python train.py fail; then exit 1; fi", 0),
        ("launch() { python train.py $1; }\nlaunch fail\necho done", 7),
        ("nvidia-smi -l 5 >gpu.csv &\nmonitor=$!\npython train.py\nkill $monitor", 0),
        ("fit() { python train.py $1; }\nfit fail || fit again", 0),
        ("{ python train.py fail; touch over; } &\nuntil [ -e over ]; do sleep 0.05; done", 7),
        ("python train.py wait &\nuntil [ -s notes ]; do sleep 0.05; done", 0),
        ("exec python train.py\nexit 3", 0),
        ("python train.py\nexit 3", 3),
        ("python train.py wait &\nuntil [ -s notes ]; do sleep 0.1; done\nkill $!\nwait", 0),
    ] {
        assert_eq!(Home::with("-G1", body).run(&[], 0), Some(code), "{body}");
    }
}

#[test]
fn a_stopped_job_lets_its_ranks_save() {
    let home = Home::with("-n2 -G2", "srun python train.py wait | cat\npython train.py too-late");
    assert_eq!(home.stop(), Some(143));
    assert_eq!(home.notes(), ["saved on SIGTERM", "saved on SIGTERM", "wait", "wait"]);
}

#[test]
fn a_launch_that_fails_after_its_script_has_ended_still_counts() {
    let body = "srun python train.py wait fail &\nuntil grep -q saved notes; do sleep 0.01; done";
    assert_eq!(Home::with("-n2 -G2 --signal=USR1@30", body).stop(), Some(7));
}

#[test]
fn the_signal_of_the_header_is_the_one_that_comes() {
    let forwarding =
        "trap 'kill -USR1 $pid; wait $pid; exit' USR1\nsrun python train.py wait &\npid=$!\nwait";
    let plain = "srun python train.py wait";
    let by_scancel = "warn() { scancel -s USR2 $SLURM_JOB_ID; wait; exit 0; }\ntrap warn INT\nsrun python train.py wait &\nwait";
    for (signal, body, name) in [
        ("USR1@30", plain, "USR1"),
        ("12", plain, "USR2"),
        ("B:USR1@30", forwarding, "USR1"),
        ("B:USR1@30", "exec srun python train.py wait", "USR1"),
        ("B:INT@30", by_scancel, "USR2"),
    ] {
        let home = Home::with(&format!("-n2 -G2 --signal={signal}"), body);
        // The script exits with 0, which Kubernetes would take for a job that is complete.
        assert_eq!(home.stop(), Some(143), "{signal}");
        let saved = format!("saved on SIG{name}");
        assert_eq!(home.notes(), [&saved, &saved, "wait", "wait"]);
    }
}

#[test]
fn a_refused_file_names_its_line_and_writes_nothing() {
    let home = Home::with("--gres=gpu:1g.5gb:1", "echo start\npython train.py");
    let Output { status, stdout, stderr } = home.manifest(&[]);
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(
        status.code() == Some(2) && stdout.is_empty() && stderr.contains("job.sbatch:2: error[gpu-slice]"),
        "{stderr}"
    );
    assert_eq!(std::fs::read_dir(home.path("")).unwrap().count(), 4);
}

#[test]
fn an_edited_script_is_not_overwritten() {
    let home = Home::with("-G1", "echo start\npython train.py");
    let object: Value = serde_json::from_slice(&home.manifest(&[]).stdout).unwrap();
    let script = object["spec"]["template"]["spec"]["containers"][0]["args"][0].as_str().unwrap();
    assert!(home.manifest(&[]).status.success());
    std::fs::write(script, "mine").unwrap();
    assert_eq!(
        (home.manifest(&[]).status.code(), std::fs::read_to_string(script).unwrap().as_str()),
        (Some(2), "mine")
    );
}
