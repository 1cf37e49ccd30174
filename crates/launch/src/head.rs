//! The outermost hpurun: it starts the supervisors, hears from them, and decides when and how the run ends.

mod connections;
mod console;
pub(crate) mod rank_log;
mod recorder;
mod script_log;
mod slow_rank;
mod stall;
mod starting;
mod training_log;
mod watch;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use hpurun_core::engine::Event;
use hpurun_core::record::{Failure, RunRecord, Status};
use hpurun_core::{Cause, Result};
use hpurun_node::Environment;
use hpurun_request::FolderFlags;

use self::watch::{Ending, Watch};
use crate::diagnosis::LogEnd;
use crate::folder::{RunFolder, with_retries};
use crate::rank::emulator_state;
use crate::session::Session;
use crate::wire::{Hello, Report, Sender};
use crate::{Plan, RankPlan, Signals, Stream, process};

/// Whoever shows a run to the user.
pub trait Observer: Send + Sync {
    /// Every rank is ready, and none has started.
    fn starting(&self, ranks: &[&RankPlan], folder: &Path);

    fn event(&self, event: &Event);

    /// Ranks' output, tagged if there are several. A broken pipe is passed on; other errors fail the run.
    fn output(&self, stream: Stream, bytes: &[u8]) -> io::Result<()>;

    /// Whether output goes straight to this process's own streams, so that a lone script may see their terminals.
    fn is_transparent(&self) -> bool {
        false
    }
}

#[derive(Debug)]
pub struct Outcome {
    /// The content of `result.json`, as far as this hpurun's ranks go.
    pub record: RunRecord,
    pub folder: PathBuf,
    /// Whether `result.json` holds this record.
    pub is_recorded: bool,
    /// Whether someone asked hpurun to stop.
    pub was_told_to_stop: bool,
}

impl Outcome {
    /// The code for hpurun to end with.
    pub fn exit_code(&self) -> u8 {
        self.record.exit_code.unwrap_or(1)
    }
}

enum Notice {
    Signal(i32),
    WorkersAnswered(Result<Vec<Session>>),
    Hello(Hello, Sender),
    /// With the end of the rank's log, when the report is its last.
    Report(u32, Report, LogEnd),
    Disconnected(u32, LogEnd),
    OutputFailed(Stream, io::Error),
    LauncherEnded(std::process::ExitStatus),
}

/// Runs a plan to its end. A run that fails is an [`Outcome`]; an error means that nothing ran.
pub fn launch(
    plan: &Plan,
    request: &FolderFlags,
    signals: &Signals,
    observer: Arc<dyn Observer>,
) -> Result<Outcome> {
    let environment = Environment::current();
    let Plan { job, placement, .. } = plan;
    // Supervisors do this too, for their own nodes. Here the user can be told why it takes a while.
    plan.prepare_emulator()?;
    let folder = Arc::new(RunFolder::claim(request, &job.command, placement, job.grace, &environment)?);

    let study = job.script.as_ref().and_then(|script| script.study_folder.as_deref());
    let restore = || study.map_or(Ok(()), |study| hpurun_probe::kept::restore(study, &folder.path));
    // A run that was killed may have left the user's files there.
    restore()?;

    let (notify, notices) = mpsc::channel();
    let on_signal = notify.clone();
    signals.send_to(Some(Box::new(move |signal| drop(on_signal.send(Notice::Signal(signal))))));
    let Ending { mut record, was_refused, was_told_to_stop } =
        Watch::new(plan, &environment, Arc::clone(&folder), observer, notify).run(&notices);
    process::kill_descendants(&signals.inherited);
    process::reap();
    if let Err(error) = restore() {
        record.failure = Some(Failure::new(Cause::Launch, error));
        (record.status, record.exit_code) = (Status::Failed, Some(1));
    }

    let is_withdrawn = was_refused && folder.attempt > 1;
    let all_ended = match is_withdrawn {
        true => folder.withdraw().map(|()| true),
        false => with_retries(|| folder.write_record(&record)),
    };
    if all_ended != Ok(false) {
        let _ = std::fs::remove_dir_all(emulator_state(&environment, &folder.id));
        let _ = std::fs::remove_dir_all(folder.path.join(stall::SHARED_FOLDER));
    }
    if let Err(error) = &all_ended {
        tracing::error!(fix = error.fix, "{error}");
        if record.status == Status::Succeeded {
            (record.status, record.exit_code) = (Status::Failed, Some(1));
        }
    }
    signals.send_to(None);
    folder.release();
    let is_recorded = all_ended.is_ok() && !is_withdrawn;
    Ok(Outcome { record, folder: folder.path.clone(), is_recorded, was_told_to_stop })
}
