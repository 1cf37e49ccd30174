//! The commands that make up a validation, and what each must show.

use std::path::Path;

use hpurun_core::record::{self, RESULT_FILE, RunRecord};
use hpurun_core::{Device, Mode, files};
use hpurun_study::comparison::{self, COMPARISON_FILE, Comparison, Verdict};

const CARDS_OF_A_NODE: u32 = 8;
const TRAINING_STEPS: u32 = 40;
/// Right runs are near 90% after those steps, and chance is 10%.
const LEAST_ACCURACY: f64 = 0.7;
const SAMPLE_TEST_EXAMPLES: u64 = 2000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Check,
    Train,
    Compare,
    Bench,
}

pub struct Step {
    pub kind: Kind,
    /// Also the name of its folder and its log.
    pub name: String,
    /// Its hpurun command, without `--out`.
    pub words: Vec<String>,
}

/// What says most comes first, in case the time runs out. No step makes the quick checks again, so that a fault in
/// one of those hides nothing else.
pub fn all(device: Device, cards: u32, modes: &[Mode], shared: &[String]) -> Vec<Step> {
    let mut sizes = vec![1, cards.min(CARDS_OF_A_NODE), cards];
    sizes.dedup();
    let step = |kind, name: &str, command: String| {
        let words = command.split(' ').map(str::to_owned).chain(shared.iter().cloned()).collect();
        Step { kind, name: name.to_owned(), words }
    };
    let quick = "--dataset=sample --no-check";
    let trainings = |mode: &Mode| {
        let training = |&size: &u32| {
            // About the same global batch at every size, so that one accuracy suits all.
            let batch = 64_u32.div_ceil(size);
            let command = format!(
                "train -n {size} --device={device} --mode={mode} --autocast --batch-size={batch} \
                 --max-training-step={TRAINING_STEPS} {quick}"
            );
            step(Kind::Train, &format!("train-{mode}-{size}"), command)
        };
        sizes.iter().map(training).collect::<Vec<_>>()
    };
    let listed = sizes.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let mut steps = vec![step(Kind::Check, "check", format!("check -n {cards} --device={device}"))];
    steps.extend(modes.iter().take(1).flat_map(trainings));
    steps.push(step(
        Kind::Compare,
        "compare",
        format!("compare --devices=cpu,{device} --max-training-step=10 {quick}"),
    ));
    steps.push(step(
        Kind::Bench,
        "bench",
        format!(
            "bench --cards={listed} --device={device} --repeats=1 --autocast --batch-size=32 \
             --max-training-step=15 {quick}"
        ),
    ));
    steps.extend(modes.iter().skip(1).flat_map(trainings));
    steps
}

impl Step {
    /// What it showed, or why it failed.
    pub fn judge(&self, code: u8, out: &Path, log: &str) -> Result<String, String> {
        match self.kind {
            Kind::Compare if out.join(COMPARISON_FILE).exists() => compared(out),
            _ if code != 0 => Err(first_fault(log).unwrap_or(format!("it ended with exit code {code}"))),
            Kind::Train => trained(out),
            Kind::Bench => Ok("every size was measured".into()),
            Kind::Check | Kind::Compare => {
                let warned: Vec<_> =
                    log.lines().filter_map(|line| line.strip_prefix("warn  ")?.split(' ').next()).collect();
                Ok(match warned.is_empty() {
                    true => "no line failed".into(),
                    false => format!("no line failed; it warns of {}", warned.join(", ")),
                })
            }
        }
    }
}

/// hpurun's first error, or the first line of a check that failed.
fn first_fault(log: &str) -> Option<String> {
    let fault = log.lines().find_map(|line| line.strip_prefix("error: ").or(line.strip_prefix("FAIL  ")))?;
    Some(fault.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn trained(out: &Path) -> Result<String, String> {
    let record: RunRecord = read(&out.join(RESULT_FILE), record::FORMAT)?;
    let scored = record.training.and_then(|training| training.test_correct.zip(training.test_examples));
    let (correct, examples) = scored.unwrap_or_default();
    learned(correct, examples)
}

fn learned(correct: u64, examples: u64) -> Result<String, String> {
    if examples != SAMPLE_TEST_EXAMPLES {
        return Err(format!("it scored {examples} test examples, not {SAMPLE_TEST_EXAMPLES}"));
    }
    let accuracy = correct as f64 / examples as f64;
    let shown = format!("{:.1}% correct after {TRAINING_STEPS} steps", 100.0 * accuracy);
    if accuracy < LEAST_ACCURACY { Err(format!("only {shown}")) } else { Ok(shown) }
}

/// `compare` itself is content with recording one side.
fn compared(out: &Path) -> Result<String, String> {
    match read::<Comparison>(&out.join(COMPARISON_FILE), comparison::FORMAT)?.verdict {
        Verdict::Agree => Ok("the card agrees with the CPU".into()),
        Verdict::Differ => Err("the card and the CPU differ".into()),
        Verdict::NotMeasured => Err("a side was not measured".into()),
    }
}

fn read<T: serde::de::DeserializeOwned>(path: &Path, format: u32) -> Result<T, String> {
    files::read_json(path, format).map_err(|why| hpurun_core::Error::from(why).message)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn a_run_that_ends_well_must_also_have_learned() {
        assert_eq!(learned(1810, 2000).unwrap(), "90.5% correct after 40 steps");
        assert_eq!(learned(200, 2000).unwrap_err(), "only 10.0% correct after 40 steps");
        assert_eq!(learned(1810, 1984).unwrap_err(), "it scored 1984 test examples, not 2000");
    }

    #[test]
    fn two_nodes_train_on_1_8_and_16_cards_in_each_mode() {
        let steps = all(Device::Hpu, 16, &[Mode::Lazy, Mode::Eager, Mode::Compile], &[]);
        assert_eq!(
            steps.iter().map(|step| step.name.as_str()).collect::<Vec<_>>().join(" "),
            "check train-lazy-1 train-lazy-8 train-lazy-16 compare bench train-eager-1 train-eager-8 \
             train-eager-16 train-compile-1 train-compile-8 train-compile-16"
        );
        for step in steps {
            crate::Cli::try_parse_from([&["hpurun".to_owned()], &step.words[..]].concat()).unwrap();
        }
    }
}
