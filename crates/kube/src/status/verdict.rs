//! Decides a job's state from its parts.

use hpurun_core::job_record::Ending;
use hpurun_core::record;
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::snapshot::{Condition, Parts, created};
use super::{Snapshot, State, Why, explain};

/// With the exit code, once the job has ended.
pub(super) type Verdict = (State, Option<Why>, Option<u8>);

/// The operator's reason for failing an MPIJob whose other Pods it leaves running.
const EVICTED: &str = "MPIJobEvicted";

pub(super) fn of_ending(ending: &Ending, job: &explain::Job) -> Verdict {
    match ending.status {
        record::Status::Succeeded => (State::Succeeded, None, Some(0)),
        _ => {
            let why = explain::of_ending(ending, job).unwrap_or_else(|| explain::exited(job, ending));
            (State::Failed, Some(why), Some(ending.exit_code))
        }
    }
}

impl Snapshot {
    pub(super) fn verdict(&self, parts: &Parts, job: &explain::Job) -> Verdict {
        let true_condition = |kinds: &[&str]| {
            let is_meant = |it: &&Condition| it.status == "True" && kinds.contains(&&*it.kind);
            parts.conditions.iter().find(is_meant)
        };
        // A launcher knows that the job is over before its Job has used up its replacements.
        let endings = parts.attempts.iter().filter(|_| !parts.workers.is_empty() || parts.workers_wanted > 0);
        if let Some(ending) = endings.filter_map(|pod| explain::ending(pod)).find(|ending| ending.is_final) {
            return of_ending(&ending, job);
        }
        if true_condition(&["Complete", "Succeeded"]).is_some() {
            return (State::Succeeded, None, Some(0));
        }
        let lost = parts.workers.iter().copied().find(|pod| explain::was_lost(pod));
        let others_run = parts.workers.iter().any(|pod| explain::is_on_a_node(pod));
        let failure =
            true_condition(&["Failed"]).filter(|it| !(others_run && it.reason.as_deref() == Some(EVICTED)));
        match (failure, lost) {
            (None, Some(lost)) if others_run => (State::Pending, Some(explain::lost_worker(job, lost)), None),
            (None, None) => {
                let suspended =
                    true_condition(&["Suspended"]).map(|held| explain::queued(held.message.as_deref()));
                let restarting =
                    || parts.workers.iter().chain(&parts.attempts).find_map(|pod| explain::restarting(pod));
                let why = suspended.or_else(restarting).or_else(|| self.why_pending(parts));
                (if why.is_some() { State::Pending } else { State::Running }, why, None)
            }
            _ => failed(parts, job, failure, lost),
        }
    }

    fn why_pending(&self, parts: &Parts) -> Option<Why> {
        let stuck = |pods: &[&Pod]| {
            let waiting = pods.iter().filter(|pod| matches!(explain::phase(pod), "Pending" | ""));
            let reasons = waiting.map(|pod| explain::pending(pod, self.last_warning(&[&pod.metadata])));
            reasons.min_by_key(|why| why.reason == explain::STARTING)
        };
        let not_created = || {
            let owners: Vec<_> = parts.runner.into_iter().chain([parts.metadata]).collect();
            explain::not_created(self.last_warning(&owners), parts.cards)
        };
        if parts.workers.len() < parts.workers_wanted {
            return Some(not_created());
        }
        stuck(&parts.workers).or_else(|| {
            let any_is = |phase| parts.attempts.iter().any(|pod| explain::phase(pod) == phase);
            if any_is("Running") {
                return None;
            }
            // A Pod that has ended is ahead of its Job by a moment, unless the next one is refused.
            let between = Some(not_created())
                .filter(|why| parts.attempts.is_empty() || why.reason != explain::STARTING);
            stuck(&parts.attempts).or(between.filter(|_| !any_is("Succeeded")))
        })
    }

    fn last_warning(&self, about: &[&ObjectMeta]) -> Option<&Event> {
        let concerns = |event: &&Event| about.iter().any(|object| object.uid == event.involved_object.uid);
        let last = self.events.iter().filter(concerns).max_by_key(|event| {
            let time =
                event.last_timestamp.as_ref().map_or(created(&event.metadata), |time| time.0.as_second());
            // An event's name ends in the nanosecond of its first occurrence.
            (time, &event.metadata.name)
        });
        // A later normal event means that the problem is solved.
        last.filter(|event| event.type_.as_deref() == Some("Warning"))
    }
}

fn failed(parts: &Parts, job: &explain::Job, failure: Option<&Condition>, lost: Option<&Pod>) -> Verdict {
    // In an array, a task that failed and then succeeded is not the cause.
    let recovered = |pod: &Pod| {
        let has_succeeded =
            |it: &&Pod| explain::phase(it) == "Succeeded" && explain::index(it) == explain::index(pod);
        explain::index(pod).is_some() && parts.attempts.iter().any(has_succeeded)
    };
    let last =
        parts.attempts.iter().rev().copied().find(|pod| explain::phase(pod) == "Failed" && !recovered(pod));
    let (reason, detail) = failure.map_or((None, None), |it| (it.reason.as_deref(), it.message.as_deref()));
    // A lost worker is the cause, and the launcher's exit only the effect.
    let why = match lost.or(last) {
        None if parts.restarts_in_place && reason == Some("BackoffLimitExceeded") => {
            explain::out_of_restarts(detail)
        }
        pod => explain::failure(job, reason, detail, pod),
    };
    let exit_code = last.and_then(explain::exit_code).filter(|code| *code != 0).unwrap_or(1);
    (State::Failed, Some(why), Some(exit_code))
}
