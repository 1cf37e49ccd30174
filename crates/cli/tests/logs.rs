//! `hpurun logs` against a stand-in for kubectl. containers/tests has it against a real one.
#![cfg(test)]

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::json;

/// Its first stream breaks off in a line, the Pod ends, and the next request fails too.
const KUBECTL: &str = r#"#!/bin/sh
case "$*" in
  *--since-time=*) [ -e failed ] || { : > failed; exit 1; }; printf '1.0Z first half\n1.5Z second half\n' ;;
  *" logs "*) printf '1.0Z first half\n1.5Z sec'; cp ended.json pods.json; exit 1 ;;
  *"get pod "*) cat pods.json ;;
  *) echo '{"items": []}' ;;
esac
"#;

#[test]
fn a_stream_that_breaks_off_is_taken_up_again() {
    let folder = tempfile::tempdir().unwrap();
    let pods = |phase, state| {
        let status = json!({"phase": phase, "containerStatuses": [{"name": "main", "state": state}]});
        let spec = json!({"containers": [{"name": "main"}]});
        json!({"items": [{"metadata": {"name": "p", "uid": "1"}, "spec": spec, "status": status}]})
            .to_string()
    };
    for (name, text) in [
        ("kubectl", KUBECTL.to_owned()),
        ("pods.json", pods("Running", json!({"running": {}}))),
        ("ended.json", pods("Succeeded", json!({"terminated": {"exitCode": 0}}))),
    ] {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let output = Command::new(env!("CARGO_BIN_EXE_hpurun"))
        .args(["logs", "-f", "p", "--site", "voyager", "--user", "ada"])
        .env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()))
        .current_dir(&folder)
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "first half\nsecond half\n", "{output:?}");
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("p succeeded"));
}
