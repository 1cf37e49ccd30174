//! `hpurun bench` on small shell scripts, with real ranks.

#![cfg(test)]

use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

fn hpurun(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hpurun"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("HPURUN_")) {
        command.env_remove(name);
    }
    command.args(shlex::split(line).unwrap()).current_dir(folder).env("HPURUN_DEVICE", "cpu");
    command
}

fn expect(code: i32, output: Output) -> (String, String) {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{stdout}\n{stderr}");
    (stdout, stderr)
}

fn run(folder: &Path, code: i32, line: &str) -> (String, String) {
    expect(code, hpurun(folder, line).output().unwrap())
}

fn with_script(script: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("work.sh"), script).unwrap();
    folder
}

fn column(study: &str, pointer: &str) -> Value {
    let study: Value = serde_json::from_str(study).unwrap();
    study["points"].as_array().unwrap().iter().map(|point| point.pointer(pointer).unwrap().clone()).collect()
}

fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_scripts_own_throughput_decides_and_every_output_has_the_labels() {
    let folder = with_script(
        r#"speeds=(0 100 180 195)
        [ "$RANK" = 0 ] || { echo HPURUN_THROUGHPUT=1; exit; }
        echo "HPURUN_THROUGHPUT=${speeds[WORLD_SIZE]}"
        echo "$WORLD_SIZE $OMP_NUM_THREADS $HPURUN_SCALING $*" >> order"#,
    );
    let folder = folder.path();
    // As in a Pod, and on one CPU, which the ranks of all but the first size must share.
    let allowed = nix::sched::sched_getaffinity(Pid::from_raw(0)).unwrap();
    let mut one = nix::sched::CpuSet::new();
    one.set((0..).find(|&cpu| allowed.is_set(cpu).unwrap()).unwrap()).unwrap();
    nix::sched::sched_setaffinity(Pid::from_raw(0), &one).unwrap();
    let mut bench = hpurun(folder, "bench --cards 3,1,2 --repeats 2 --json work.sh --cards 'a b'");
    bench.env("HPURUN_OUT", "study").env("HPURUN_RESUME", "true").env_remove("OMP_NUM_THREADS");
    let (study, _) = expect(0, bench.output().unwrap());

    assert_eq!(column(&study, "/speedup"), json!([1.0, 1.8, 1.95]));
    assert_eq!(column(&study, "/efficiency"), json!([1.0, 0.9, 0.65]));
    assert_eq!(column(&study, "/labels"), json!([["cpu"], ["cpu", "shared-cores"], ["cpu", "shared-cores"]]));
    let turns = [1, 2, 3, 1, 2, 3].map(|ranks| format!("{ranks} 1 strong --cards a b\n")).concat();
    assert_eq!(std::fs::read_to_string(folder.join("order")).unwrap(), turns);

    let (text, _) = run(folder, 0, "report study --html page.html");
    assert!(text.contains("Use 2 cards."), "{text}");
    let page = std::fs::read_to_string(folder.join("page.html")).unwrap();
    for shown in [text, page, run(folder, 0, "report study --csv").0] {
        assert!(shown.contains("cpu, shared-cores"), "{shown}");
    }
}

#[test]
fn a_size_that_is_added_later_is_held_against_the_finished_ones() {
    let folder = with_script("echo HPURUN_THROUGHPUT=$((WORLD_SIZE * 50))");
    run(folder.path(), 0, "bench --cards 1 --repeats 1 --out study work.sh");
    let (study, _) = run(folder.path(), 0, "bench --cards 2 --repeats 1 --out study --resume --json work.sh");
    assert_eq!(column(&study, "/speedup"), json!([1.0, 2.0]));
}

#[test]
fn a_throughput_that_is_no_number_is_named_and_gives_no_advice() {
    let folder = with_script("echo HPURUN_THROUGHPUT=1,900");
    let (text, _) = run(folder.path(), 1, "bench --cards 1,2 work.sh");
    assert!(text.contains("HPURUN_THROUGHPUT=1,900, which is not") && !text.contains("Use 1 card"), "{text}");
}

#[test]
fn a_script_that_changed_between_its_runs_gives_no_advice() {
    let folder = with_script("echo HPURUN_THROUGHPUT=50");
    run(folder.path(), 0, "bench --cards 1 --repeats 1 --out study work.sh");
    std::fs::write(folder.path().join("work.sh"), "echo HPURUN_THROUGHPUT=100").unwrap();
    let (text, _) = run(folder.path(), 0, "bench --cards 2 --repeats 1 --out study --resume work.sh");
    assert!(text.contains("The script changed") && !text.contains("Use 2 cards"), "{text}");
}

#[test]
fn what_a_script_saves_in_its_run_folder_stays() {
    let saved = "checkpoints/step-00000001-epoch-0001";
    let folder = with_script(&format!(r#"mkdir -p "$HPURUN_RUN_DIR/{saved}""#));
    run(folder.path(), 0, "bench --cards 1 --repeats 1 --out study work.sh");
    assert!(folder.path().join("study/cards-1/run-1").join(saved).exists());
}

/// The script's run on two ranks hangs until the file `go` is there.
const HANGS: &str = r#"[ "$RANK" = 0 ] && echo "$WORLD_SIZE" >> runs
    [ "$WORLD_SIZE" = 1 ] || [ -e go ] || { echo $$ > "pid.$RANK"; mv "pid.$RANK" "waiting.$RANK"; exec sleep 600; }"#;

#[test]
fn a_study_that_is_stopped_leaves_nothing_running_and_continues() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let folder = with_script(HANGS);
        let folder = folder.path();
        let line = "bench --cards 1,2 --repeats 1 --json --out study";
        let mut bench = hpurun(folder, &format!("{line} work.sh"));
        let bench = bench.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let marks = ["waiting.0", "waiting.1"].map(|name| folder.join(name));
        wait_until(|| marks.iter().all(|mark| mark.exists()));
        assert!(run(folder, 2, &format!("{line} --resume work.sh")).1.contains("still running"));

        kill(Pid::from_raw(bench.id().cast_signed()), signal).unwrap();
        let output = bench.wait_with_output().unwrap();
        if signal == Signal::SIGINT {
            assert_eq!(column(&expect(130, output).0, "/speedup"), json!([1.0, null]));
        }
        for mark in marks {
            let process = format!("/proc/{}", std::fs::read_to_string(mark).unwrap().trim());
            wait_until(|| !Path::new(&process).exists());
        }

        std::fs::write(folder.join("go"), "").unwrap();
        assert!(run(folder, 2, &format!("{line} work.sh")).1.contains("--resume"));
        assert!(run(folder, 2, &format!("{line} --resume work.sh other")).1.contains("other work"));
        let (study, _) = run(folder, 0, &format!("{line} --resume work.sh"));
        assert_eq!(column(&study, "/samples/0/run"), json!(["cards-1/run-1", "cards-2/run-2"]));
        assert_eq!(std::fs::read_to_string(folder.join("runs")).unwrap(), "1\n2\n2\n");
    }
}

#[test]
fn a_size_that_fails_is_tried_once_and_the_others_go_on() {
    let folder = with_script(r#"[ "$WORLD_SIZE" != 1 ] || { echo ran >> failures; exit 7; }"#);
    let (text, _) = run(folder.path(), 1, "bench --cards 1,2 --repeats 2 --out study work.sh");
    assert!(text.contains("1 card failed") && text.contains("wall time, which includes start-up"), "{text}");
    assert_eq!(std::fs::read_to_string(folder.path().join("failures")).unwrap(), "ran\n");
    assert!(folder.path().join("study/cards-2/run-2/result.json").exists());
}

#[test]
fn what_cannot_work_is_refused_before_anything_runs() {
    let folder = with_script("touch ran");
    for (flags, complaint) in [
        ("--cards 0,1 work.sh", "--cards"),
        ("--cards 1 absent.py", "absent.py"),
        ("--cards 1 --epochs 2 work.sh", "after it"),
        ("--cards 1,3 --dataset sample --scaling strong", "64 is not divisible by 3"),
        ("--cards 1,2 --dataset sample --scaling weak --global-batch-size 64", "conflicts"),
        ("--cards 1,2 --dataset sample --epochs 0", "nothing to time"),
        ("--cards 1 --out . work.sh", "other files"),
        ("--cards 1 --submit='--tim 2h' work.sh", "--tim"),
        ("--cards 1 --submit='--user demo --site voyager' --out study work.sh", "not on storage"),
    ] {
        let (_, stderr) = run(folder.path(), 2, &format!("bench {flags}"));
        assert!(stderr.contains(complaint), "{flags}: {stderr}");
    }
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}
