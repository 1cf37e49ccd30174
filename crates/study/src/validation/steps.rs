//! The commands that make up a validation, and what each must show.

use std::path::Path;

use hpurun_check::Checked;
use hpurun_core::record::{RESULT_FILE, RunRecord};
use hpurun_core::{Dataset, Device, EngineKind, Error, Mode, Result, Target};
use hpurun_launch::Plan;
use hpurun_node::gaudi::CARDS_PER_NODE;
use hpurun_node::verdicts::Verdict as LineVerdict;
use hpurun_request::{
    Bench, CardFlags, Check, Compare, DeviceFlags, FolderFlags, Forwarded, HostFlags, Hyperparameters,
    LaunchFlags, ProbeFlags, RankFlags, Request, ResultFlags, Run, RunFlags, ScriptFlags, SupervisionFlags,
    Train, TrainingFlags, Validate,
};

use super::memory;
use crate::comparison::{self, Comparison, Verdict};
use crate::scaling::{self, Study};

const TRAINING_STEPS: u64 = 40;
/// Correct runs are near 90% after those steps, and chance is 10%.
const MIN_ACCURACY: f64 = 0.7;
const SAMPLE_TEST_EXAMPLES: u64 = 2000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Check,
    Train(Mode, u32),
    Compare,
    Bench,
    Fit,
}

fn sizes(cards: u32) -> Vec<u32> {
    let mut sizes = vec![1, cards.min(CARDS_PER_NODE), cards];
    sizes.dedup();
    sizes
}

/// The most informative steps come first, in case the time runs out.
pub fn all((device, cards): (Device, u32), modes: &[Mode]) -> Vec<Step> {
    let trainings = |&mode: &Mode| sizes(cards).into_iter().map(move |size| Step::Train(mode, size));
    let (first, others) =
        (modes.iter().take(1).flat_map(trainings), modes.iter().skip(1).flat_map(trainings));
    let studies =
        [Step::Compare, Step::Bench].into_iter().chain((device == Device::Hpu).then_some(Step::Fit));
    [Step::Check].into_iter().chain(first).chain(studies).chain(others).collect()
}

impl Step {
    /// Also the name of its folder and its log.
    pub fn name(self) -> String {
        match self {
            Self::Check => "check".into(),
            Self::Train(mode, size) => format!("train-{mode}-{size}"),
            Self::Compare => "compare".into(),
            Self::Bench => "bench".into(),
            Self::Fit => "fit".into(),
        }
    }

    /// Its command. No step repeats the quick checks, so that a fault in one of those hides nothing else.
    pub fn request(self, validate: &Validate, out: Option<&Path>) -> Request {
        let (device, cards) = validate.cards();
        let folder = FolderFlags { out: out.map(Path::to_owned), resume: false };
        let results = ResultFlags { folder: folder.clone(), json: false };
        let hosts = HostFlags { python: validate.python.0.clone(), ..HostFlags::default() };
        let card = |mode| CardFlags::new(mode, validate.emulation.clone());
        let supervision = SupervisionFlags { no_check: true, ..SupervisionFlags::default() };
        let launch = LaunchFlags { supervision: supervision.clone(), ..LaunchFlags::default() };
        let sample = |steps| Hyperparameters {
            dataset: Some(Dataset::Sample),
            max_training_step: Some(steps),
            ..Hyperparameters::default()
        };
        let training = |batch_size, steps| TrainingFlags {
            hyperparameters: Hyperparameters {
                autocast: true,
                batch_size: Some(batch_size),
                ..sample(steps)
            },
            ..TrainingFlags::default()
        };
        match self {
            Self::Check => Request::from(Check {
                json: out.is_some(),
                out: folder.out,
                ranks: RankFlags::total(cards, hosts),
                device: DeviceFlags::new(device, card(None)),
                ..Check::default()
            }),
            Self::Train(mode, size) => Request::from(Train {
                // About the same global batch at every size, so that one accuracy suits all.
                training: training(64_u32.div_ceil(size), TRAINING_STEPS),
                ranks: RankFlags::total(size, hosts),
                device: DeviceFlags::new(device, card(Some(mode))),
                run: RunFlags { folder, launch, ..RunFlags::default() },
                ..Train::default()
            }),
            Self::Compare => Request::from(Compare {
                devices: [Device::Cpu, device]
                    .map(|device| Target { device, engine: EngineKind::Torch })
                    .into(),
                results,
                hyperparameters: sample(10),
                python: validate.python.clone(),
                supervision: Forwarded(supervision),
                card: card(None),
                ..Compare::default()
            }),
            Self::Bench => Request::from(Bench {
                cards: sizes(cards),
                repeats: Some(1),
                results,
                training: Forwarded(training(32, 15)),
                device: Forwarded(DeviceFlags::new(device, card(None))),
                hosts: Forwarded(hosts),
                launch: Forwarded(launch),
                ..Bench::default()
            }),
            Self::Fit => {
                let script = out.unwrap_or("fit".as_ref()).with_extension("py");
                let command = memory::command(&script, validate.emulation.emulate_hpu);
                Request::from(Run {
                    script: ScriptFlags { command, ..ScriptFlags::default() },
                    ranks: RankFlags::total(1, hosts),
                    device: DeviceFlags::new(device, card(None)),
                    run: RunFlags { folder, launch, ..RunFlags::default() },
                    probe: ProbeFlags { steps: Some(3), ..ProbeFlags::default() },
                    ..Run::default()
                })
            }
        }
    }
}

/// What a step showed, or why it failed. A step that left no result was refused, and its plan says why.
pub fn judge(request: &Request, out: &Path, checked: Option<&Checked>) -> Result<String> {
    let unreadable = |plan: Result<()>, error: Error| plan.err().unwrap_or(error);
    let record = || {
        let record = RunRecord::read(&out.join(RESULT_FILE));
        record.map_err(|why| unreadable(Plan::of_child(request).map(drop), why.into()))
    };
    match request {
        Request::Train(_) => trained(record()?),
        Request::Run(_) => memory::judge(record()?),
        Request::Compare(compare) => {
            let refusal = |error| unreadable(comparison::plan(compare).map(drop), error);
            // `compare` itself accepts recording only one side.
            match Comparison::read(out).map_err(refusal)?.verdict {
                Verdict::Agree => Ok("the card agrees with the CPU".into()),
                Verdict::Differ => Err(Error::failed("the card and the CPU differ")),
                Verdict::NotMeasured => Err(Error::failed("a side was not measured")),
            }
        }
        Request::Bench(bench) => {
            let study =
                Study::read(out).map_err(|error| unreadable(scaling::plan(bench).map(drop), error))?;
            match study.points.into_iter().find(|point| point.samples.is_empty()) {
                Some(point) => Err(point.failure.unwrap_or(Error::failed("a size was not measured"))),
                None => Ok("every size was measured".into()),
            }
        }
        _ => passed(checked.ok_or(Error::failed("the check gave no result"))?),
    }
}

fn passed(checked: &Checked) -> Result<String> {
    let with = |verdict| checked.checks.iter().filter(move |line| line.verdict == verdict);
    if let Some(line) = with(LineVerdict::Fail).next() {
        return Err(Error::failed(format!("{} {}", line.rule, line.message)));
    }
    Ok(match with(LineVerdict::Warn).map(|line| line.rule.as_str()).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "no line failed".into(),
        rules => format!("no line failed; it warns of {rules}"),
    })
}

fn trained(record: RunRecord) -> Result<String> {
    if let Some(failure) = record.failure {
        return Err(failure.error);
    }
    let scored = record.training.and_then(|training| training.test_correct.zip(training.test_examples));
    let (correct, examples) = scored.unwrap_or_default();
    learned(correct, examples).map_err(Error::failed)
}

fn learned(correct: u64, examples: u64) -> std::result::Result<String, String> {
    if examples != SAMPLE_TEST_EXAMPLES {
        return Err(format!("it scored {examples} test examples, not {SAMPLE_TEST_EXAMPLES}"));
    }
    let accuracy = correct as f64 / examples as f64;
    let shown = format!("{:.1}% correct after {TRAINING_STEPS} steps", 100.0 * accuracy);
    if accuracy < MIN_ACCURACY { Err(format!("only {shown}")) } else { Ok(shown) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_ends_well_must_also_have_learned() {
        assert_eq!(learned(1810, 2000).unwrap(), "90.5% correct after 40 steps");
        assert_eq!(learned(200, 2000).unwrap_err(), "only 10.0% correct after 40 steps");
        assert_eq!(learned(1810, 1984).unwrap_err(), "it scored 1984 test examples, not 2000");
    }

    #[test]
    fn two_nodes_train_on_1_8_and_16_cards_in_each_mode() {
        let steps = all((Device::Hpu, 16), &[Mode::Lazy, Mode::Eager, Mode::Compile]);
        assert_eq!(
            steps.iter().map(|step| step.name()).collect::<Vec<_>>().join(" "),
            "check train-lazy-1 train-lazy-8 train-lazy-16 compare bench fit train-eager-1 train-eager-8 \
             train-eager-16 train-compile-1 train-compile-8 train-compile-16"
        );
        for step in steps {
            let request =
                step.request(&Validate { ranks: Some(16), ..Validate::default() }, Some("out".as_ref()));
            assert_eq!(Request::parse(request.to_args()), Ok(request));
        }
    }
}
