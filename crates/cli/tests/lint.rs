//! `hpurun lint` as a user runs it.

use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const POD: &str = include_str!("../../lint/tests/fixtures/pod.yaml");

/// Runs in a folder with a clean `good.yaml` and a `job.yaml` that sleeps after training.
fn lint(args: &[&str]) -> (Option<i32>, String, String) {
    let folder = TempDir::new().expect("a folder can be made");
    for (name, text) in [("good.yaml", POD.to_owned()), ("job.yaml", format!("{POD}          sleep 3000\n"))]
    {
        std::fs::write(folder.path().join(name), text).expect("a file can be written");
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_hpurun"));
    let Output { status, stdout, stderr } = command
        .args(["lint", "--site", "voyager"])
        .args(args)
        .current_dir(&folder)
        .output()
        .expect("hpurun starts");
    (status.code(), String::from_utf8_lossy(&stdout).into(), String::from_utf8_lossy(&stderr).into())
}

#[test]
fn the_manual_shows_what_is_printed() {
    let (code, stdout, stderr) = lint(&["job.yaml"]);
    assert_eq!(code, Some(1));
    let shown = format!("$ hpurun lint job.yaml\n{stdout}{stderr}```");
    assert!(include_str!("../../../docs/commands/lint.md").contains(&shown), "{shown}");
}

#[test]
fn warnings_alone_are_success() {
    assert_eq!(
        lint(&["good.yaml"]),
        (Some(0), String::new(), "hpurun: 0 errors and 0 warnings in 1 file\n".into())
    );
    let (code, stdout, _) = lint(&[".", "--allow", "lost-exit-status"]);
    assert!(code == Some(0) && stdout.starts_with("./job.yaml:31: warning[final-sleep]"), "{stdout}");
}

#[test]
fn an_unusable_file_is_named_and_the_rest_are_checked() {
    let (code, stdout, stderr) = lint(&["--json", "absent.yaml", "/dev/zero", "job.yaml"]);
    assert!(
        code == Some(2) && stderr.contains("absent.yaml") && stderr.contains("larger than 4 MiB"),
        "{stderr}"
    );
    let first = &serde_json::from_str::<Value>(&stdout).unwrap()["findings"][0];
    assert_eq!(
        (&first["rule"], &first["file"], &first["line"]),
        (&"lost-exit-status".into(), &"job.yaml".into(), &31.into())
    );
}

#[test]
fn text_from_a_file_does_not_steer_the_terminal() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, POD.replace("name: digits", r#"name: "\e[2Ja\nb""#)).unwrap();
    let (_, stdout, _) = lint(&[file.path().to_str().unwrap()]);
    assert!(
        stdout.contains("bad-name") && stdout.lines().count() == 3 && !stdout.contains('\u{1b}'),
        "{stdout}"
    );
}

#[test]
fn a_misspelt_rule_is_refused() {
    let (code, _, stderr) = lint(&["job.yaml", "--allow", "final-slep"]);
    assert!(code == Some(2) && stderr.contains("write final-sleep"), "{stderr}");
}

#[test]
fn a_secret_is_reported_and_never_shown() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("secret.yaml");
    std::fs::write(&file, POD.replace("train.py", "train.py --token abcdefgh | tee log")).unwrap();
    for flags in [&[][..], &["--json"], &["--allow", "plain-secret"]] {
        let (code, stdout, stderr) = lint(&[flags, &[file.to_str().unwrap()]].concat());
        assert_eq!((code, stdout.contains("plain-secret")), (Some(1), !flags.contains(&"--allow")));
        assert!(!(stdout + &stderr).contains("abcdefgh"), "{flags:?}");
    }
}
