//! One run of the script without values, as it is or with changes.

use std::ffi::OsString;
use std::process::Stdio;

use hpurun_core::record::{RESULT_FILE, RunRecord};
use hpurun_core::{Error, Finding, Mode, Result, Severity, variables};
use hpurun_launch::{Children, Plan, StudyFolder};
use hpurun_node::gaudi::{CARDS_PER_NODE, Generation};
use hpurun_probe::kept;
use hpurun_request::{
    CardFlags, DeviceChoice, DeviceFlags, EmulationFlags, Fit, FolderFlags, HostFlags, LogFormat,
    LoggingFlags, ProbeFlags, RankFlags, Request, Run, RunFlags, ScriptFlags, StudyRunFlags,
};
use serde::{Deserialize, Serialize};

use super::{Holder, Memory};

/// The second step is the first to have the optimizer's state. A third shows whether shapes vary.
const STEPS: u64 = 3;
const STEPS_OF_A_TRIAL: u64 = 2;

/// What the emulator's `fit/changes.py` can do to a script.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Autocast,
    Bfloat16,
    Checkpointing,
    Sharding,
    Batch,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trial {
    pub ranks: Option<u32>,
    pub command: Vec<OsString>,
    pub changes: Vec<Change>,
    /// For the script's loaders.
    pub batch_size: Option<u64>,
}

impl Trial {
    pub fn as_given(request: &Fit) -> Self {
        Self { ranks: request.ranks, command: request.script.command.clone(), ..Self::default() }
    }
}

/// How a shape that depends on values was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// At its largest.
    Bound,
    /// Perhaps too small.
    Unknown,
}

/// The last whole step.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Step {
    pub flops: u64,
    /// Those in a 16-bit type.
    pub narrow_flops: u64,
    /// What all other operators read and write.
    pub other_bytes: u64,
    pub host_flops: u64,
    pub host_operators: u64,
    pub backward_passes: u64,
    pub batches: u64,
    pub loader_length: Option<u64>,
}

/// What the emulator's `fit/steps.py` writes.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Measured {
    pub parameters: u64,
    pub peak_bytes: u64,
    pub memory: Memory,
    /// The weights, their gradients and the optimizer's state, as they are at an update.
    pub state_bytes: u64,
    pub modules: Vec<Holder>,
    pub lines: Vec<Holder>,
    pub step: Option<Step>,
    pub is_distributed: bool,
    pub is_checkpointed: bool,
    pub is_sharded: bool,
    pub is_optimizer_on_host: bool,
    pub have_inputs_varied: bool,
    pub doubts: Vec<Doubt>,
    /// Those that found something to change.
    pub changes: Vec<Change>,
    #[serde(skip)]
    pub trial: Trial,
    #[serde(skip)]
    pub examples_per_step: Option<u64>,
    #[serde(skip)]
    pub findings: Vec<Finding>,
}

impl Measured {
    pub fn steps_per_epoch(&self) -> Option<u64> {
        let step = self.step.filter(|step| step.batches > 0)?;
        Some(step.loader_length?.div_ceil(step.batches))
    }

    /// The examples of one forward pass.
    pub fn batch_size(&self) -> Option<u64> {
        let step = self.step?;
        self.examples_per_step?.checked_div(if step.batches > 0 {
            step.batches
        } else {
            step.backward_passes
        })
    }

    pub fn is_bfloat16(&self) -> bool {
        self.step.is_some_and(|step| 2 * step.narrow_flops > step.flops)
    }
}

pub struct Runner<'a> {
    request: &'a Fit,
    children: Children,
    folder: StudyFolder,
    runs: u32,
}

impl<'a> Runner<'a> {
    pub fn new(request: &'a Fit, logging: &LoggingFlags) -> Result<Self> {
        let logging =
            LoggingFlags { log_format: Some(LogFormat::Plain), quiet: logging.verbose == 0, ..*logging };
        let children = Children::new(&logging)?;
        // A missing script or Python is refused before any folder is made.
        let plan = Plan::of_child(&Request::from(run(request, &Trial::as_given(request))))?;
        plan.prepare_emulator()?;
        Ok(Self { request, children, folder: StudyFolder::claim(&FolderFlags::default(), "fit")?, runs: 0 })
    }

    pub fn interruption(&mut self) -> Option<u8> {
        self.children.interruption()
    }

    /// Nothing in it is of use once the user's files are back.
    pub fn remove_folder(self) -> Result<()> {
        kept::restore(&self.folder.path, &self.folder.path)?;
        fs_err::remove_dir_all(&self.folder.path)?;
        self.folder.path.parent().map(std::fs::remove_dir);
        Ok(())
    }

    pub fn measure(&mut self, trial: &Trial) -> Result<Measured> {
        if self.interruption().is_some() {
            return Err(Error::failed("interrupted"));
        }
        self.runs += 1;
        let out = std::path::absolute(self.folder.path.join(format!("run-{}", self.runs)))?;
        let file = out.with_extension("json");
        let mut run = run(self.request, trial);
        (run.run.folder, run.study.study_folder) = (FolderFlags::at(&out), Some(self.folder.path.clone()));
        let wanted =
            serde_json::json!({ "file": file, "changes": trial.changes, "batch_size": trial.batch_size });
        let is_shown = self.children.logging.verbose > 0;
        let stream = || if is_shown { std::io::stderr().into() } else { Stdio::null() };
        self.children.run(&run.into(), None, |command| {
            command.env(variables::EMULATOR_FIT, wanted.to_string()).stdout(stream()).stderr(stream());
            // Compiled code would hide its operators, and made-up losses do not belong on a dashboard.
            command.envs([("TORCHDYNAMO_DISABLE", "1"), ("PT_HPU_AUTOLOAD", "1"), ("WANDB_MODE", "disabled")])
        })?;
        // A run that was killed has not put the user's files back.
        kept::restore(&self.folder.path, &out)?;
        let _ = std::fs::remove_dir_all(out.join(kept::SAVED_FOLDER));
        let record = RunRecord::read(&out.join(RESULT_FILE))?;
        if let Some(failure) = &record.failure {
            return Err(self.failure(&record, &failure.error, &failure.log_tail));
        }
        let Ok(text) = std::fs::read(&file) else {
            return Err(Error::failed("the script put nothing on the card")
                .fix("for a CUDA script, add --migrate; otherwise move the model with .to(\"hpu\")"));
        };
        let measured: Measured = serde_json::from_slice(&text).map_err(std::io::Error::from)?;
        let ranks = record.progress.map(|progress| progress.rank_progress).unwrap_or_default();
        let is_wanted = |it: &Finding| ["depends-on-values", "host-operator"].contains(&it.rule.as_str());
        Ok(Measured {
            trial: trial.clone(),
            examples_per_step: ranks.first().and_then(|rank| rank.examples_per_step),
            findings: record.findings.into_iter().filter(is_wanted).collect(),
            ..measured
        })
    }

    fn failure(&self, record: &RunRecord, error: &Error, log_tail: &str) -> Error {
        if let Some(finding) = record.findings.iter().find(|finding| finding.severity == Severity::Error) {
            let place =
                finding.file.as_ref().zip(finding.line).map(|(file, line)| format!("{file}:{line}: "));
            return Error::failed(place.unwrap_or_default() + &finding.message).fix(&finding.fix);
        }
        let lines = log_tail.trim_end().replace('\n', "\n  | ");
        Error::failed(format!("the script failed: {}\n  | {lines}", error.message)).fix(format!(
            "its whole log is under {}. If `hpurun run --emulate-hpu` passes, the script depends on values, which fit \
             does not compute: turn that part off",
            self.folder.path.display()
        ))
    }
}

/// On Gaudi2 and in eager mode the fewest scripts are refused. Whether a card runs one is for a rehearsal to say.
fn run(request: &Fit, trial: &Trial) -> Run {
    let emulation = EmulationFlags {
        emulate_hpu: true,
        emulate_generation: Some(Generation::Gaudi2),
        emulate_cards: trial.ranks.map(|ranks| ranks.min(CARDS_PER_NODE)),
        ..EmulationFlags::default()
    };
    let is_sharded = trial.changes.contains(&Change::Sharding);
    let eager = CardFlags::new(Some(Mode::Eager), emulation);
    let card = CardFlags { mode: request.mode.filter(|_| !is_sharded).or(eager.mode), ..eager };
    let steps = if *trial == Trial::as_given(request) { STEPS } else { STEPS_OF_A_TRIAL };
    Run {
        script: ScriptFlags { command: trial.command.clone(), ..request.script.clone() },
        ranks: RankFlags {
            hosts: HostFlags { python: request.python.clone(), ..HostFlags::default() },
            ..RankFlags::default()
        },
        device: DeviceFlags { device: Some(DeviceChoice::Hpu), card },
        run: RunFlags::default(),
        probe: ProbeFlags { steps: Some(steps), ..ProbeFlags::default() },
        study: StudyRunFlags { fit_ranks: Some(trial.ranks.unwrap_or(0)), ..StudyRunFlags::default() },
        ..Run::default()
    }
}
