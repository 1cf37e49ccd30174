//! Clean manifests with one thing changed, and what is then found.

mod cases;
mod files;
mod properties;

use hpurun_core::Finding;
use hpurun_job::Site;

const POD: &str = include_str!("../fixtures/pod.yaml");
const JOB: &str = include_str!("../fixtures/job.yaml");
const MPIJOB: &str = include_str!("../fixtures/mpijob.yaml");

fn findings(text: &str) -> Vec<Finding> {
    hpurun_lint::lint("job.yaml", text, &Site::voyager()).expect("the text is within the limits")
}

fn rules(text: &str) -> Vec<String> {
    findings(text).into_iter().map(|finding| finding.rule).collect()
}

fn edited(text: &str, old: &str, new: &str) -> String {
    assert!(text.contains(old), "the manifest has no {old:?}");
    text.replacen(old, new, 1)
}

/// The Pod with another script.
fn pod_running(script: &str) -> String {
    edited(POD, "python3 /work/train.py", &script.replace('\n', "\n          "))
}
