//! What commands print, and how they exit.

#![cfg(test)]

use std::process::Command;

use insta_cmd::assert_cmd_snapshot;
use tempfile::TempDir;

fn hpurun(folder: &TempDir, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hpurun"));
    command.args(shlex::split(line).unwrap()).current_dir(folder).env_clear().env("PATH", "/usr/bin:/bin");
    command.env("HPURUN_DEVICE", "cpu").env("USER", "demo");
    command
}

fn stderr(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stderr).unwrap()
}

#[test]
fn a_job_whose_command_needs_more_cards_is_refused() {
    let folder = TempDir::new().unwrap();
    assert_cmd_snapshot!(hpurun(&folder, "manifest --cards 8 -- validate -n 16"), @"
    success: false
    exit_code: 2
    ----- stdout -----

    ----- stderr -----
    error: the command starts 16 ranks, but --cards is 8
      fix: each rank needs its own card: remove the number of ranks, and --cards sets it
    ");
    assert_cmd_snapshot!(hpurun(&folder, "manifest --cards 8 -- bench --graphs --cards 1,16"), @"
    success: false
    exit_code: 2
    ----- stdout -----

    ----- stderr -----
    error: the command starts 16 ranks, but --cards is 8
      fix: each rank needs its own card: submit the job with --cards 16
    ");
}

#[test]
fn a_script_in_place_of_a_command_is_explained() {
    assert_cmd_snapshot!(hpurun(&TempDir::new().unwrap(), "manifest --cards 1 -- python train.py"), @r#"
    success: false
    exit_code: 2
    ----- stdout -----

    ----- stderr -----
    error: an hpurun command must follow --, and "python" is not one
      fix: to run your own script or program, write: -- run train.py
    "#);
}

#[test]
fn lint_counts_ranks_as_every_command_does() {
    let folder = TempDir::new().unwrap();
    let manifest = hpurun(&folder, "manifest --cards 8 --json -- train").output().unwrap().stdout;
    let mut job: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
    for line in
        ["train -n 16", "validate -n 16", "check -n 16", "bench --graphs --cards 1,16", "-v run -n16 a.py"]
    {
        job["spec"]["template"]["spec"]["containers"][0]["command"] = ["hpurun"].into();
        job["spec"]["template"]["spec"]["containers"][0]["args"] = shlex::split(line).unwrap().into();
        std::fs::write(folder.path().join("job.json"), job.to_string()).unwrap();
        let output = hpurun(&folder, "lint job.json").output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("error[too-many-ranks]"), "{line}");
    }
}

#[test]
fn a_time_is_written_the_same_way_for_every_command() {
    let folder = TempDir::new().unwrap();
    for time in ["120", "2m", "00:02:00"] {
        let plan =
            hpurun(&folder, &format!("run --plan --json --grace {time} true")).output().unwrap().stdout;
        assert!(String::from_utf8_lossy(&plan).contains(r#""grace_seconds": 120.0"#), "{time}");
        for line in [format!("--grace {time} -- train"), format!("-- train --grace {time}")] {
            let manifest =
                hpurun(&folder, &format!("manifest --cards 1 --json {line}")).output().unwrap().stdout;
            assert!(String::from_utf8_lossy(&manifest).contains(r#""120s""#), "{line}");
        }
    }
}

#[test]
fn quiet_leaves_only_the_scripts_output_and_errors() {
    let folder = TempDir::new().unwrap();
    assert_cmd_snapshot!(hpurun(&folder, "run -q sh -c 'echo out -v; echo err >&2' -v"), @"
    success: true
    exit_code: 0
    ----- stdout -----
    out -v

    ----- stderr -----
    err
    ");
    let as_json = stderr(&mut hpurun(&folder, "-q --log-format json run sh -c 'echo err >&2; exit 3'"));
    let lines: Vec<_> = as_json.lines().collect();
    assert!(
        matches!(lines[..], [own, error] if own.contains("\"err\"") && error.contains("code 3")),
        "{as_json}"
    );
}

#[test]
fn each_level_shows_more_and_none_shows_a_secret() {
    let folder = TempDir::new().unwrap();
    let shown = |flags: &str, rust_log: &str| {
        let mut command = hpurun(&folder, &format!("bench {flags} --cards 2 --repeats 1 true --token abc"));
        let text = stderr(command.env("RUST_LOG", rust_log).env("HF_TOKEN", "s3cr3t-value"));
        assert!(!text.contains("token abc") && !text.contains("s3cr3t"), "{text}");
        ["run folder", "mpirun -n 2", "starts true --token ***", "rank 1: RANK=1"]
            .map(|part| text.contains(part))
    };
    assert_eq!(shown("-q", ""), [false; 4]);
    assert_eq!(shown("", "tokenizers=debug"), [true, false, false, false]);
    assert_eq!(shown("-v", ""), [true, true, true, false]);
    assert_eq!(shown("-vv", ""), [true; 4]);
    assert_eq!(shown("", "hpurun_launch=trace"), [true, false, true, true]);
}
