//! Two devices, given the same initial weights and the same batches.

mod calibrated;
mod differences;
mod measure;
mod script;

use std::path::Path;

pub use hpurun_core::Target;
use hpurun_core::engine::Code;
use hpurun_core::record::{RESULT_FILE, RunRecord, Status, Training};
use hpurun_core::trace::{self, TRACE_FILE, Trace};
use hpurun_core::{Error, Result, files};
use serde::{Deserialize, Serialize};

pub use self::differences::{LayerDifference, Parting, Quantity, StepDifference, Tolerances};
pub use self::measure::compare;
pub(crate) use self::measure::plan;
pub use self::script::Script;
use crate::{Label, Metrics};

/// The version of `comparison.json`, and of a recording.
pub const FORMAT: u32 = 1;
/// Its name in a comparison's folder.
pub const COMPARISON_FILE: &str = "comparison.json";

/// What a side's run came to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// Why its speed is not that of real cards.
    pub labels: Vec<Label>,
    pub result: RunRecord,
    pub metrics: Metrics,
}

/// One side as a file, to carry to the machine that has the other device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recording {
    pub format: u32,
    #[serde(flatten)]
    pub target: Target,
    /// The training flags, which the other side must share.
    pub flags: Vec<String>,
    pub code: Code,
    /// What the run came to.
    pub measurement: Measurement,
    pub trace: Trace,
    /// `None` for a built-in model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<Script>,
    /// Of a script: the same steps with noise of the size of rounding. `None` if the script failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub noisy_trace: Option<Trace>,
}

impl Recording {
    /// From the folder of a run with `--trace`. One that failed after its trace still shows where it went wrong.
    pub fn of_run(target: Target, flags: &[String], code: Code, folder: &Path) -> Result<Self> {
        let result = RunRecord::read(&folder.join(RESULT_FILE))?;
        let trace = files::read_json(&folder.join(TRACE_FILE), trace::FORMAT).map_err(|unreadable| {
            result.failure.clone().map_or_else(|| unreadable.into(), |failure| failure.error)
        })?;
        let measurement = Measurement { labels: Label::of(&result), result, metrics: Metrics::read(folder)? };
        Ok(Self {
            format: FORMAT,
            target,
            flags: flags.to_vec(),
            code,
            measurement,
            trace,
            script: None,
            noisy_trace: None,
        })
    }

    /// Reads the file that another `hpurun compare` wrote.
    pub fn read(path: &Path) -> Result<Self> {
        let fix = "pass the file that `hpurun compare` wrote for one side, such as cuda.json";
        let recording: Self = files::read_json(path, FORMAT).map_err(|unreadable| {
            let error = Error::from(unreadable);
            Error { fix: error.fix.or(Some(fix.into())), ..error }
        })?;
        if recording.trace.format != trace::FORMAT {
            let message = format!("{} has a trace of format {}", path.display(), recording.trace.format);
            return Err(Error::usage(message).fix("use the same hpurun on both machines"));
        }
        Ok(recording)
    }
}

/// How a side came by its figures, or why it has none.
pub enum Evidence {
    Ran(Box<Recording>),
    /// It was read from this file.
    Recorded(Box<Recording>, String),
    /// The device is not here.
    Absent(Error),
    /// The device is here, and the run failed.
    Failed(Error),
}

impl Evidence {
    fn recording(&self) -> Option<&Recording> {
        match self {
            Self::Ran(recording) | Self::Recorded(recording, _) => Some(recording),
            Self::Absent(_) | Self::Failed(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Side {
    #[serde(flatten)]
    pub target: Target,
    pub code: Code,
    /// `None` for a built-in model, and for a side that was not measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<Script>,
    /// The recording that it was read from.
    pub recorded_in: Option<String>,
    /// Why it has no measurement.
    pub not_measured: Option<Error>,
    /// What its run came to.
    pub measurement: Option<Measurement>,
}

impl Side {
    fn new(target: Target, evidence: &Evidence, code_of: &dyn Fn(Target) -> Code) -> Self {
        let recording = evidence.recording();
        let (recorded_in, not_measured) = match evidence {
            Evidence::Ran(_) => (None, None),
            Evidence::Recorded(_, file) => (Some(file.clone()), None),
            Evidence::Absent(why) | Evidence::Failed(why) => (None, Some(why.clone())),
        };
        Self {
            target,
            code: recording.map_or_else(|| code_of(target), |recording| recording.code.clone()),
            script: recording.and_then(|recording| recording.script.clone()),
            recorded_in,
            not_measured,
            measurement: recording.map(|recording| recording.measurement.clone()),
        }
    }

    /// Why its speed is not that of real cards.
    pub fn labels(&self) -> &[Label] {
        self.measurement.as_ref().map_or(&[], |measurement| &measurement.labels)
    }
}

/// What the first steps show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Every difference is within its tolerance.
    Agree,
    Differ,
    /// A side has no figures.
    NotMeasured,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub format: u32,
    /// The version of hpurun that wrote it.
    pub hpurun: String,
    /// `failed` if the sides differ, a run failed, or nothing was compared or recorded.
    pub status: Status,
    /// Whether a side was the emulator.
    pub emulated: bool,
    /// What the first steps show.
    pub verdict: Verdict,
    /// Where the sides first differ.
    pub parting: Option<Parting>,
    /// The training flags of both.
    pub flags: Vec<String>,
    pub sides: [Side; 2],
    pub steps: Vec<StepDifference>,
}

fn differences_of(
    first: &Recording,
    second: &Recording,
    leniency: f64,
) -> Result<(Vec<StepDifference>, Option<Parting>)> {
    if first.script.is_some() && second.script.is_some() {
        // A side that failed has no noisy run.
        let noise: Vec<_> =
            [first, second].iter().filter_map(|it| Some([&it.trace, it.noisy_trace.as_ref()?])).collect();
        return Ok(calibrated::between([&first.trace, &second.trace], &noise, leniency));
    }
    let training = first.measurement.result.training.as_ref().filter(|_| second.script.is_none());
    let &Training { model, precision, .. } = training.ok_or_else(|| {
        Error::usage("one recording is of a script, and the other of a built-in model")
            .fix("record both alike")
    })?;
    let tolerances = |step| Tolerances::at(step, model, precision, leniency);
    let steps = differences::between(&first.trace, &second.trace, tolerances)?;
    let parting = steps.iter().find_map(StepDifference::parting);
    Ok((steps, parting))
}

impl Comparison {
    /// Refuses two sides that were not given the same work. Tolerances are multiplied by `leniency`.
    /// `code_of` is asked about a side that has no recording.
    pub fn new(
        sides: &[(Target, Evidence); 2],
        flags: Vec<String>,
        leniency: f64,
        code_of: &dyn Fn(Target) -> Code,
    ) -> Result<Self> {
        let (steps, parting) = match sides.each_ref().map(|(_, evidence)| evidence.recording()) {
            [Some(first), Some(second)] => differences_of(first, second, leniency)?,
            _ => (Vec::new(), None),
        };
        let verdict = match &parting {
            Some(_) => Verdict::Differ,
            None if steps.is_empty() => Verdict::NotMeasured,
            None => Verdict::Agree,
        };
        let has_failed = |(_, evidence): &(Target, Evidence)| {
            matches!(evidence, Evidence::Failed(_))
                || evidence
                    .recording()
                    .is_some_and(|side| side.measurement.result.status != Status::Succeeded)
        };
        let is_bad = verdict == Verdict::Differ || sides.iter().any(has_failed);
        let sides = sides.each_ref().map(|(target, evidence)| Side::new(*target, evidence, code_of));
        let comparison = Self {
            format: FORMAT,
            hpurun: env!("CARGO_PKG_VERSION").to_owned(),
            status: if is_bad { Status::Failed } else { Status::Succeeded },
            emulated: sides.iter().any(|side| side.labels().contains(&Label::Emulated)),
            verdict,
            parting,
            flags,
            sides,
            steps,
        };
        Ok(comparison.failed_if_empty())
    }

    pub fn read(folder: &Path) -> Result<Self> {
        Ok(files::read_json::<Self>(&folder.join(COMPARISON_FILE), FORMAT)?.failed_if_empty())
    }

    /// Whether it neither compared two sides nor recorded one for later.
    pub fn is_empty(&self) -> bool {
        let ran_here = |side: &Side| side.measurement.is_some() && side.recorded_in.is_none();
        self.verdict == Verdict::NotMeasured && !self.sides.iter().any(ran_here)
    }

    fn failed_if_empty(self) -> Self {
        Self { status: if self.is_empty() { Status::Failed } else { self.status }, ..self }
    }
}
