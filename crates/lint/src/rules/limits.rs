//! Time limits, retry limits and restart policies.

use crate::report::{Report, rules};
use crate::workload::{Kind, Workload};

rules! {
    TIME: Warning "no-time-limit" "The job has no time limit, so it never ends if it hangs";
    RETRY: Warning "no-retry-limit" "A Job or MPIJob has no `backoffLimit`, so it is retried six times";
    POLICY: Error "restart-policy" "A Job's Pod does not set `restartPolicy: Never` or `OnFailure`";
    FOREVER: Warning "restarts-for-ever" "A bare Pod restarts its finished or failed program forever";
}

pub fn check(workload: &Workload, report: &mut Report) {
    let root = workload.root;
    let Some(pod) = workload.driver() else { return };
    let policy = if workload.kind == Kind::MpiJob { "spec.runPolicy" } else { "spec" };
    let has = |field: &str| root.at(policy).and_then(|policy| policy.get(field)).is_some();
    // The launcher fails when its workers have ended, so theirs is enough.
    let has_own_limit = workload.pods.iter().any(|pod| pod.spec.get("activeDeadlineSeconds").is_some());
    if !has("activeDeadlineSeconds") && !has_own_limit {
        let cost = if workload.cards() > 0 { "keeps its cards" } else { "keeps running" };
        let message = format!("there is no time limit, so a job that hangs {cost} until it is deleted");
        let fix = format!("put `activeDeadlineSeconds: 7200` under `{policy}` for two hours");
        report.add(TIME, root.line_at(policy), message, fix);
    }
    if workload.kind != Kind::Pod && !has("backoffLimit") && !has("backoffLimitPerIndex") {
        let message = "there is no retry limit, so a failed job is retried six times";
        let fix = format!("put `backoffLimit: 0` under `{policy}`, or more if the training resumes");
        report.add(RETRY, root.line_at(policy), message, fix);
    }
    let (line, fix) =
        (pod.spec.line_at("restartPolicy"), "write `restartPolicy: Never` next to `containers`");
    match (workload.kind, pod.spec.text_at("restartPolicy")) {
        (Kind::Job, "" | "Always") => {
            let message = "a Job's Pod cannot have the restart policy Always, which is the default";
            report.add(POLICY, line, message, fix)
        }
        (Kind::Pod, "" | "Always" | "OnFailure") if workload.trains() => {
            report.add(FOREVER, line, "the Pod restarts its program forever", fix);
        }
        _ => {}
    }
}
