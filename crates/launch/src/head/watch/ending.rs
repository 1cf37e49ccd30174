//! The record of a run so far, and the verdict once it is over.

use std::time::Duration;

use hpurun_core::record::{FORMAT, Failure, RunRecord, Status};
use hpurun_core::{Cause, Error, ErrorKind, Finding, Severity};

use super::Watch;
use crate::diagnosis;
use crate::head::training_log::TrainingLog;

pub struct Ending {
    pub record: RunRecord,
    /// Whether it ended on unusable input, before any work.
    pub was_refused: bool,
    pub was_told_to_stop: bool,
}

impl Watch<'_> {
    /// What is known now, as the record of a run that has not ended.
    pub(super) fn record(&self) -> RunRecord {
        let job = &self.plan.job;
        let first = self.members.values().find_map(|member| member.plan.as_ref()).or(self.plan.ranks.first());
        let exits = || self.members.values().filter_map(|member| member.exit.as_ref());
        let mut findings: Vec<Finding> = self.script.iter().flat_map(|it| it.log.findings.clone()).collect();
        for finding in exits().flat_map(|exit| &exit.findings) {
            let place = |finding: &Finding| (finding.rule.clone(), finding.file.clone(), finding.line);
            if findings.iter().all(|known| place(known) != place(finding)) {
                findings.push(finding.clone());
            }
        }
        findings.sort_by_key(|finding| finding.severity);
        RunRecord {
            format: FORMAT,
            hpurun: env!("CARGO_PKG_VERSION").to_owned(),
            command: job.command.clone(),
            status: Status::Unfinished,
            exit_code: None,
            device: first.map(|plan| plan.device).or(job.device),
            emulated: job.emulation.is_some(),
            mode: first.and_then(|plan| plan.mode),
            world_size: self.plan.placement.world_size(),
            attempt: self.folder.attempt,
            started_at: humantime::format_rfc3339_seconds(self.started_at).to_string(),
            wall_seconds: self.started.elapsed().as_secs_f64(),
            time_limit_seconds: job.requested_time.as_ref().map(Duration::as_secs),
            script_sha256: self.script_sha256.clone(),
            training: self.training.as_ref().map(|training| training.summary.clone()),
            progress: self.script.as_ref().map(super::ScriptWatch::summary),
            failure: self.failure.as_ref().map(|(failure, _)| failure.clone().masked()),
            ranks: exits().map(|exit| exit.record.clone()).collect(),
            cards: exits().flat_map(|exit| exit.cards.clone()).collect(),
            findings,
        }
    }

    pub(super) fn ending(mut self) -> Ending {
        // mpirun answers a script's MPI_Abort by signalling every supervisor.
        if let Some(code @ 1..) = self.launcher_code
            && diagnosis::is_mpi_abort(code, &self.launcher_log())
        {
            let failure = self.launcher_failure("ended the job, since a rank called MPI_Abort");
            self.failure = Some((Failure { cause: Cause::MpiAbort, ..failure }, code as u8));
        }
        self.script.iter_mut().for_each(|script| script.log.finish());
        let (status, exit_code) = self.verdict();
        let mut record = RunRecord { status, exit_code: Some(exit_code), ..self.record() };
        judge_rehearsal(&mut record);
        let did_work = self.training.as_ref().map_or(self.has_started, TrainingLog::has_started);
        if let Some(training) = self.training {
            training.finish(&mut record);
        }
        let is_usage = record.failure.as_ref().is_some_and(|failure| failure.error.kind == ErrorKind::Usage);
        Ending { record, was_refused: is_usage && !did_work, was_told_to_stop: self.was_told_to_stop }
    }

    fn verdict(&self) -> (Status, u8) {
        if let Some((_, code)) = &self.failure {
            return (Status::Failed, *code);
        }
        let has_finished = |member: &super::Member| matches!(&member.last_event, Some(Ok(finished)) if finished.signal.is_none());
        let Some((signal, _)) =
            self.signal.filter(|_| !self.has_started || !self.members.values().all(has_finished))
        else {
            return (Status::Succeeded, 0);
        };
        // A script that handles the signal and then chooses a code of its own keeps it. Its 0 does not count,
        // or Kubernetes would take the job for complete.
        let exits = self
            .members
            .values()
            .filter_map(|member| member.exit.as_ref())
            .filter(|_| self.training.is_none());
        let own_code = (exits
            .filter_map(|exit| Some((exit.at, exit.record.exit_code.filter(|&code| code != 0)?))))
        .min_by(|a, b| a.0.total_cmp(&b.0));
        (Status::Interrupted, own_code.map_or(128 + signal, |(_, code)| code) as u8)
    }
}

/// A rehearsal fails if its training never reached the card, though the script itself ended well.
fn judge_rehearsal(record: &mut RunRecord) {
    let is_unused = |finding: &Finding| finding.rule == hpurun_emulator::CARD_UNUSED;
    let on_host = record.findings.iter().find(|it| is_unused(it) && it.severity == Severity::Error);
    if let (Some(finding), Status::Succeeded) = (on_host, record.status) {
        let place = finding.file.as_ref().zip(finding.line).map(|(file, line)| format!("{file}:{line}: "));
        let error = Error::failed(place.unwrap_or_default() + &finding.message).fix(&finding.fix);
        record.failure = Some(Failure::new(Cause::CardUnused, error));
        (record.status, record.exit_code) = (Status::Failed, Some(1));
    }
    // A script that was cut short may not have come to the card yet.
    if record.status != Status::Succeeded {
        record.findings.retain(|finding| !is_unused(finding) || finding.severity == Severity::Error);
    }
}
