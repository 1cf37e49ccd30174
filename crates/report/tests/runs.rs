//! Reports of run folders, whole and damaged.

#![cfg(test)]

use std::path::{Path, PathBuf};

use hpurun_report::Report;
use hpurun_study::scaling::{Scaling, Study, Workload};
use serde_json::{Value, json};

const GIB: u64 = 1 << 30;

/// An hour on two nodes, each with two ranks that had 12 CPUs apiece and used 2.
fn result() -> Value {
    let rank = |rank: u32| {
        json!({
            "rank": rank, "node": format!("node-{}", rank / 2), "cpus_available": 12.0, "memory_limit_bytes": 100 * GIB,
            "wall_seconds": 3600.0, "cpu_seconds": 7200.0, "peak_memory_bytes": 5 * GIB, "supervisor_peak_memory_bytes": 0,
        })
    };
    json!({
        "format": 1, "hpurun": "0.1.0", "command": "run", "status": "succeeded", "exit_code": 0, "device": "hpu",
        "emulated": false, "world_size": 4, "attempt": 1, "started_at": "2026-01-02T03:04:05Z", "wall_seconds": 3600.0,
        "ranks": (0..4).map(rank).collect::<Vec<_>>(), "findings": [],
        "cards": [{
            "node": "node-0", "module_id": 0, "samples": 9, "mean_utilization_percent": 20.0,
            "peak_memory_mib": 900, "total_memory_mib": 32768,
        }],
    })
}

fn metrics(losses: &[f64]) -> String {
    let line = |(step, loss)| json!({"event": "step", "epoch": 1, "step": step, "epoch_step": step, "loss": loss, "learning_rate": 1, "train_seconds": 1});
    (1..).zip(losses).map(|step: (u32, _)| format!("{}\n", line(step))).collect()
}

fn folder(parent: &Path, name: &str, files: &[(&str, String)]) -> PathBuf {
    let folder = parent.join(name);
    std::fs::create_dir(&folder).unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.join(name), text).unwrap());
    folder
}

fn report(files: &[(&str, String)]) -> (Report, Value) {
    let parent = tempfile::tempdir().unwrap();
    let report = Report::read(&[folder(parent.path(), "run", files)]).unwrap();
    let first = serde_json::to_value(&report).unwrap()["reports"][0].take();
    (report, first)
}

#[test]
fn usage_is_compared_with_the_request_and_the_next_request_is_recommended() {
    let (report, run) = report(&[("result.json", result().to_string())]);
    assert_eq!(run["usage"]["card_hours"], 4.0);
    let text = report.text(100);
    for expected in
        ["4.0 of 24.0", "17%", "10.0 GiB of 100 GiB", "900 of 32768 MiB", "The cards were 20% busy"]
    {
        assert!(text.contains(expected), "{expected}: {text}");
    }
    assert!(text.contains("hpurun submit --cards 4 --cpus 6 --memory 15Gi --time 100m"), "{text}");
}

#[test]
fn time_is_compared_with_the_limit_in_every_output() {
    let limited = |seconds: u64| {
        let mut result = result();
        result["time_limit_seconds"] = seconds.into();
        report(&[("result.json", result.to_string())])
    };
    let (roomy, run) = limited(4 * 3600);
    assert_eq!(run["usage"]["time_share"], 0.25);
    for shown in [roomy.text(100), roomy.html()] {
        assert!(shown.contains("1h 00m of 4h 00m") && shown.contains("25%"), "{shown}");
        assert!(!shown.contains("raise --time"), "{shown}");
    }
    let csv = roomy.csv().unwrap();
    assert!(csv.contains("time_limit_seconds,time_share") && csv.contains(",14400,0.25,"), "{csv}");
    assert!(limited(3700).0.text(100).contains("raise --time"));

    let (older, run) = report(&[("result.json", result().to_string())]);
    assert!(run["usage"]["time_share"].is_null() && !older.text(100).contains("time efficiency"));
}

#[test]
fn cards_that_no_rank_had_do_not_make_the_run_look_idle() {
    let mut result = result();
    let card = |module| {
        let mut card = result["cards"][0].clone();
        card["mean_utilization_percent"] = if module < 4 { 75 } else { 0 }.into();
        card
    };
    result["cards"] = (0..8).map(card).collect();
    let (report, _) = report(&[("result.json", result.to_string())]);
    let (text, csv) = (report.text(100), report.csv().unwrap());
    assert!(text.contains("8 cards for 4 ranks") && !text.contains("larger batch"), "{text}");
    assert!(csv.contains(&format!(",{},0.75,", 200 * GIB)), "{csv}");
}

#[test]
fn the_result_of_an_earlier_attempt_is_not_shown_as_the_latest() {
    for attempt in [1, 2] {
        let marker = json!({"format": 1, "command": "run", "attempt": attempt});
        let (report, _) = report(&[("result.json", result().to_string()), ("run.json", marker.to_string())]);
        for shown in [report.text(100), report.html(), report.csv().unwrap()] {
            assert_eq!(shown.contains("Attempt 2 has no result"), attempt == 2, "{shown}");
        }
    }
}

#[test]
fn the_copies_of_an_array_are_found_beside_other_runs() {
    let (runs, files) = (tempfile::tempdir().unwrap(), [("result.json", result().to_string())]);
    let array = folder(runs.path(), "array", &[]);
    let expected =
        [folder(&array, "2", &files), folder(&array, "10", &files), folder(runs.path(), "lone", &files)];
    folder(&expected[2], "the-script-s-own", &files);
    let found = Report::read(&[runs.path().to_owned()]).unwrap().reports;
    assert_eq!(found.iter().map(|subject| Path::new(&subject.folder)).collect::<Vec<_>>(), expected);
}

#[test]
fn a_run_that_does_not_show_the_whole_need_gives_no_request() {
    for (field, value) in
        [("status", json!("failed")), ("emulated", json!(true)), ("attempt", json!(2)), ("ranks", json!([]))]
    {
        let mut result = result();
        result[field] = value;
        let (report, run) = report(&[("result.json", result.to_string())]);
        assert_eq!(run["usage"]["next_request"], Value::Null, "{field}");
        for shown in [report.text(100), report.html(), report.csv().unwrap()] {
            assert_eq!(shown.contains("emulated"), field == "emulated", "{shown}");
        }
    }
}

#[test]
fn files_that_are_truncated_anywhere_are_still_read() {
    let whole = metrics(&[2.0, 1.0]);
    for length in 0..whole.len() {
        let (report, run) =
            report(&[("metrics.jsonl", whole[..length].into()), ("result.json", "{\"form".into())]);
        assert_eq!(run["metrics"]["steps"].as_array().unwrap().len(), whole[..length].matches('}').count());
        let is_cut = !(length == 0 || whole[..length].ends_with(['}', '\n']));
        assert_eq!(report.text(100).contains("1 line truncated"), is_cut);
    }
    let saved_on_windows = format!("\u{feff}{}\r\n", whole.replace('\n', "\r\n"));
    assert_eq!(
        report(&[("metrics.jsonl", saved_on_windows)]).1["metrics"],
        report(&[("metrics.jsonl", whole)]).1["metrics"]
    );
}

#[test]
fn any_losses_can_be_plotted_in_a_page_of_bounded_size() {
    let long: Vec<_> = (0..20_000).map(f64::from).collect();
    for losses in [&[0.0][..], &[3.0, 3.0], &[1e-300, 2e-300], &[1.0, 1e308, -1e308], &[-5.0, 1e29], &long] {
        let page = report(&[("metrics.jsonl", metrics(losses))]).0.html();
        assert!(page.contains("<svg") && page.len() < 40_000, "{} bytes", page.len());
    }
}

#[test]
fn names_are_escaped() {
    let parent = tempfile::tempdir().unwrap();
    let mut result = result();
    result["ranks"][0]["node"] = "<img src=x>\u{1b}[2J".into();
    let files = [("result.json", result.to_string()), ("metrics.jsonl", metrics(&[1.0]))];
    let name = "=1+1,\"<script>&\n";
    folder(parent.path(), name, &files);
    folder(parent.path(), "plain", &files);
    let mut report = Report::read(&[parent.path().to_owned()]).unwrap();
    report.reports[0].folder = name.into();

    let page = report.html();
    assert!(!page.contains("<script") && !page.contains("<img") && page.contains("&lt;script&gt;&amp;"));
    assert!(!report.text(100).contains('\u{1b}'));
    let csv = report.csv().unwrap();
    let rows: Vec<_> = csv::Reader::from_reader(csv.as_bytes()).into_records().map(Result::unwrap).collect();
    assert_eq!((rows.len(), &rows[0][1]), (2, &*format!("'{name}")));
}

#[test]
fn a_folder_with_no_run_or_from_a_later_hpurun_is_refused() {
    let parent = tempfile::tempdir().unwrap();
    let later = folder(parent.path(), "later", &[("result.json", "{\"format\": 2}".into())]);
    for path in [later, folder(parent.path(), "empty", &[]), parent.path().join("absent")] {
        let error = Report::read(std::slice::from_ref(&path)).unwrap_err();
        assert!(
            error.exit_code() == 2 && error.fix.is_some() && error.message.contains(path.to_str().unwrap()),
            "{error}"
        );
    }
}

#[test]
fn a_study_across_two_generations_of_cards_is_labelled_and_gives_no_advice() {
    for (memory_of_the_larger, is_mixed) in [(32768, false), (98304, true)] {
        let parent = tempfile::tempdir().unwrap();
        let workload = Workload {
            command: vec!["run".into()],
            scaling: Scaling::Weak,
            given_scaling: None,
            target_accuracy: None,
        };
        let empty = json!(Study::new(workload, &[1, 8], 1, 0.7));
        let study = folder(parent.path(), "study", &[("study.json", empty.to_string())]);
        for (size, memory) in [("cards-1", 32768), ("cards-8", memory_of_the_larger)] {
            let mut result = result();
            result["cards"][0]["total_memory_mib"] = memory.into();
            folder(&folder(&study, size, &[]), "run-1", &[("result.json", result.to_string())]);
        }
        let report = Report::read(&[study]).unwrap();
        for shown in [report.text(100), report.html(), report.csv().unwrap(), json!(report).to_string()] {
            assert_eq!(shown.contains("mixed-hardware"), is_mixed, "{shown}");
        }
        let text = report.text(100);
        assert_eq!(
            (text.contains("Use 8 cards"), text.contains("96 GiB cards")),
            (!is_mixed, is_mixed),
            "{text}"
        );
    }
}
