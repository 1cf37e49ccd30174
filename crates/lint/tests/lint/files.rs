use hpurun_core::ErrorKind;
use hpurun_job::Site;
use serde_json::{Value, json};

use crate::{JOB, MPIJOB, POD, cases, edited, findings, pod_running, rules};

#[test]
fn line_ends_and_a_byte_order_mark_change_nothing() {
    for (text, _) in cases::all() {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let saved = hpurun_core::text::decode(saved.as_bytes()).unwrap();
        assert_eq!(findings(&saved), findings(&text), "{text}");
    }
}

#[test]
fn documents_lists_and_json_give_the_same_findings() {
    let faulty = edited(&pod_running("python3 train.py\nsleep 9"), "64Gi", "64GB");
    let expected = ["bad-quantity", "lost-exit-status", "final-sleep"];
    let object: Value = serde_saphyr::from_str(&faulty).unwrap();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [object]});
    for text in [
        faulty.clone(),
        format!("---\n{JOB}---\n---\n{faulty}...\n---\n{MPIJOB}"),
        format!("{object:#}"),
        format!("{list:#}").replace("  ", "\t"),
    ] {
        assert_eq!(rules(&text), expected, "{text}");
    }
    assert_eq!(rules(&object.to_string()).len(), expected.len());
}

#[test]
fn merged_keys_are_checked_once_and_can_be_replaced() {
    let anchored =
        edited(JOB, "        - name: fetch", "        - &first\n          name: fetch\n          tty: 1");
    let found = findings(&format!("{anchored}        - name: again\n          <<: *first\n"));
    assert_eq!(
        found.iter().map(|finding| (finding.rule.as_str(), finding.line)).collect::<Vec<_>>(),
        [("wrong-type", Some(15))]
    );
}

#[test]
fn a_comment_silences_rules() {
    let faulty = pod_running("pip install timm\npython3 train.py\nsleep 9");
    assert_eq!(
        rules(&format!("# hpurun: allow final-sleep, lost-exit-status\n{faulty}")),
        ["install-with-cards"]
    );
}

#[test]
fn the_site_decides_what_fits() {
    let profile = "extends = 'voyager'\nnodes.gaudi2 = ''\nnodes.gaudi.cpus = 16";
    let found =
        hpurun_lint::lint("-", &edited(POD, "cpu: 500m, ", ""), &Site::parse(profile, "test").unwrap())
            .unwrap();
    assert_eq!(
        (found.len(), found[0].rule.as_str(), found[0].fix.as_str()),
        (1, "exceeds-node", "request at most 16")
    );
}

#[test]
fn a_file_that_is_not_a_manifest_is_an_error() {
    for text in ["", "# nothing\n", "just words", "- a\n- b", "name: x"] {
        assert_eq!(rules(text), ["unknown-kind"], "{text}");
    }
}

#[test]
fn copy_and_paste_mistakes_are_reported_once_at_their_line() {
    for (text, line, fix) in [
        (format!("```yaml\n{JOB}```\n"), 1, "backticks"),
        (edited(JOB, ": ", ":\u{a0} "), 1, "no-break"),
        (edited(JOB, "  backoffLimit", "\u{a0}\u{a0}backoffLimit"), 7, "no-break"),
        ("// exported\n{\n  \"kind\": \"Job\"\n}".to_owned(), 1, "JSON has no comments"),
    ] {
        let found = findings(&text);
        assert!(found.len() == 1 && found[0].line == Some(line) && found[0].fix.contains(fix), "{found:?}");
    }
}

#[test]
fn alias_bombs_and_deep_nesting_are_rejected() {
    let levels = |copies: usize| -> String {
        let level =
            |level: usize| format!("l{level}: &l{level} [{}]\n", format!("*l{},", level - 1).repeat(copies));
        format!("l0: &l0 x\n{}", (1..100).map(level).collect::<String>())
    };
    for (text, cause) in [
        (levels(9), "aliases"),
        (levels(1), "nested"),
        ("[".repeat(100) + &"]".repeat(100), "nested"),
        ("&a [*a]".into(), "its own anchor"),
    ] {
        let error = hpurun_lint::lint("big.yaml", &text, &Site::voyager()).unwrap_err();
        assert!(error.kind == ErrorKind::Usage && error.message.contains(cause), "{error}");
    }
}

#[test]
fn an_oversized_file_is_rejected_when_it_is_read() {
    let error =
        hpurun_core::text::read_from(std::io::repeat(b'#'), "big.yaml", hpurun_lint::MAX_BYTES).unwrap_err();
    assert!(error.kind == ErrorKind::Usage && error.message.contains("4 MiB"), "{error}");
}

#[test]
fn the_manual_lists_the_rules() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/commands/lint.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let heading = "| Rule | Severity | Finds |\n|---|---|---|\n";
    let (before, rest) = manual.split_once(heading).unwrap();
    let after = rest.find("\n#").map_or("", |end| &rest[end..]);
    let rows = hpurun_lint::rules()
        .map(|rule| format!("| `{}` | {} | {} |\n", rule.name, rule.severity, rule.summary));
    let current = format!("{before}{heading}{}{after}", rows.collect::<String>());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &current).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == current,
        "run `UPDATE_DOCS=1 cargo test -p hpurun-lint`"
    );
}
