//! What the head decides for a script: when its last step is reached, and when it has stalled.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use hpurun_core::engine::Event;
use hpurun_core::progress::Progress;
use hpurun_core::record::Failure;
use hpurun_core::{Cause, Device, Error, secrets};
use hpurun_probe::Message;
use signal_hook::consts::SIGTERM;

use super::{Phase, Watch};
use crate::folder::LogFile;
use crate::head::script_log::ScriptLog;
use crate::head::stall::Ranks;
use crate::wire::{Activity, Order};
use crate::{Placement, ScriptOptions};

/// How long ranks at their last step wait for a rank that makes no step, and may never make one.
const LAST_STEP_TIMEOUT: Duration = Duration::from_secs(30);
/// Under another launcher, the time for ranks that this hpurun cannot see to end their last collective.
const OTHER_RANKS_DELAY: Duration = Duration::from_secs(2);
const LATEST_STALL_WARNING: Duration = Duration::from_secs(600);
const STACKS_LOG: &str = "stacks.log";

pub struct ScriptWatch {
    options: ScriptOptions,
    pub log: ScriptLog,
    at_last_step: BTreeSet<u32>,
    last_message: Instant,
    /// When to act on the last step, if nothing changes until then.
    pub due: Option<Instant>,
    /// Whether the ranks have been told to end at `--steps`.
    pub is_finishing: bool,
    activity: Ranks,
    has_warned: bool,
}

impl ScriptWatch {
    pub fn new(options: ScriptOptions, log: ScriptLog) -> Self {
        Self {
            options,
            log,
            at_last_step: BTreeSet::new(),
            last_message: Instant::now(),
            due: None,
            is_finishing: false,
            activity: Ranks::default(),
            has_warned: false,
        }
    }

    pub fn summary(&self) -> Progress {
        Progress { stopped_at_step_limit: self.is_finishing, ..self.log.summary() }
    }
}

impl Watch<'_> {
    pub(super) fn on_probe(&mut self, member: u32, rank: u32, message: Message) {
        let (Some(script), Some(known)) = (&mut self.script, self.members.get(&member)) else { return };
        if self.plan.job.emulation.is_none() && known.plan.as_ref().is_some_and(|it| it.device != Device::Cpu)
        {
            script.log.expect_real_cards();
        }
        if matches!(message, Message::LastStep) {
            script.at_last_step.insert(rank);
        }
        script.last_message = Instant::now();
        let events = script.log.record((member, &known.hello.node), rank, message);
        events.into_iter().for_each(|event| self.show(event));
        self.plan_last_step();
    }

    fn show(&self, event: Event) {
        let observer = std::sync::Arc::clone(&self.observer);
        super::log_without_blocking(move || observer.event(&event));
    }

    /// Sets the time at which the ranks that wait at their last step are ended.
    pub(super) fn plan_last_step(&mut self) {
        let is_one_of_many = self.plan.placement.started_ranks() < self.plan.placement.world_size() as usize;
        let Some(script) = self.script.as_mut().filter(|script| !script.at_last_step.is_empty()) else {
            return;
        };
        let is_gone = |member: &u32| self.members.get(member).is_none_or(|member| member.is_gone);
        let ranks = &script.log.ranks;
        let is_training =
            ranks.iter().any(|(rank, it)| !script.at_last_step.contains(rank) && !is_gone(&it.member));
        let never_stepped =
            self.members.keys().filter(|&it| is_gone(it) && ranks.values().all(|rank| rank.member != *it));
        let wait = match ranks.len() + never_stepped.count() >= script.log.expected_ranks() {
            _ if is_training => None,
            false => Some(LAST_STEP_TIMEOUT),
            true if is_one_of_many => Some(OTHER_RANKS_DELAY),
            true => Some(Duration::ZERO),
        };
        script.due = wait.map(|wait| script.last_message + wait);
    }

    pub(super) fn on_last_step(&mut self) {
        let Some(script) = &mut self.script else { return };
        script.due = None;
        script.at_last_step.clear();
        if self.phase != Phase::Running {
            return;
        }
        if let Some(step) = script.options.preempt_at {
            self.show(Event::Note {
                message: format!("sending SIGTERM after step {step}, as --preempt-at asks"),
            });
            self.signal = Some((SIGTERM, Instant::now()));
            self.enter(Phase::Stopping);
        } else {
            script.is_finishing = true;
            self.order(&Order::Finish);
            (self.phase, self.deadline) = (Phase::Killing, Some(Instant::now() + super::EXIT_TIMEOUT));
        }
    }

    /// `None` says that the rank has exited.
    pub(super) fn on_activity(&mut self, member: u32, activity: Option<Activity>) {
        let Some(script) = self.script.as_mut() else { return };
        let Some(limit) = script.options.stall_limit.filter(|_| self.phase == Phase::Running) else { return };
        // A report may have been on its way when the rank exited.
        if script.activity.0.get(&member).is_some_and(Option::is_none) {
            return;
        }
        script.activity.0.insert(member, activity);
        let warning_time = (limit / 3).min(LATEST_STALL_WARNING);
        let mut shared = None;
        if let Placement::Rank(_) = self.plan.placement {
            script.activity.share(&self.folder.path, self.folder.attempt, member);
            let may_have_stalled = script.activity.still_for(1) >= warning_time;
            shared = may_have_stalled.then(|| Ranks::shared(&self.folder.path, self.folder.attempt));
        }
        let ranks = shared.as_ref().unwrap_or(&script.activity);
        let still_for = ranks.still_for(self.plan.placement.world_size());
        let had_warned = std::mem::replace(&mut script.has_warned, still_for >= warning_time);
        if still_for < warning_time || (had_warned && still_for < limit) {
            return;
        }
        let ((places, rank), path) = (ranks.describe(), self.folder.log_path(STACKS_LOG));
        let time = humantime::format_duration(still_for.min(limit));
        let message = format!("no rank has made progress for {time}: {places}");
        if self.plan.placement.is_first() {
            LogFile::new(path.clone())
                .append(secrets::mask(&format!("{message}\n{}\n", ranks.stacks())).as_bytes());
        }
        let stacks = format!("the stacks are in {}", path.display());
        if still_for >= limit {
            let fix = format!("{stacks}; if such a wait is normal, raise --stall-limit or set it to off");
            self.fail(Failure { rank, ..Failure::new(Cause::Stalled, Error::failed(message).fix(fix)) }, 1);
        } else if self.plan.placement.is_first() {
            let fix = format!(
                "{stacks}; the run is ended after {} (--stall-limit)",
                humantime::format_duration(limit)
            );
            self.show(Event::Warning(Error::failed(message).fix(fix)));
        }
    }
}
