//! The flags of a study, and the command that each of its runs is.

use clap::{Arg, value_parser};
use hpurun_core::{Error, Result};
use hpurun_node::Environment;
use hpurun_study::scaling::{Scaling, Workload};

use crate::commands::train::flags::{TrainFlags, fraction};
use crate::launching::{DeviceFlags, RankFlags, RunFlags};
use crate::sequence::{FolderFlags, Passed, Selection, flags_of, parse};

pub struct Training;

impl Selection for Training {
    fn flags() -> Vec<Arg> {
        let unsuited =
            ["dry-run", "save-model", "checkpoint", "checkpoint-every", "measure-communication", "trace"];
        flags_of::<TrainFlags>(|long| !unsuited.contains(&long))
    }
}

pub struct Device;

impl Selection for Device {
    fn flags() -> Vec<Arg> {
        flags_of::<DeviceFlags>(|_| true)
    }
}

/// What may change when a study is resumed.
pub struct Launch;

impl Selection for Launch {
    fn flags() -> Vec<Arg> {
        let ranks = flags_of::<RankFlags>(|long| ["hostfile", "wait-for-workers", "python"].contains(&long));
        [ranks, flags_of::<RunFlags>(|long| ["grace", "no-bind", "no-check"].contains(&long))].concat()
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "hpurun's own flags go before the script. Without a script, a built-in model is trained.\n\n\
    Examples:\n  hpurun bench --cards 1,2 --dataset sample\n  hpurun bench --cards 1,2,4,8 train.py --epochs 1\n  \
    hpurun bench --cards 1,8,16 --model wide-resnet --submit='--time 2h'"
)]
pub struct Args {
    /// The sizes to measure, with one rank a card
    #[arg(long, value_name = "N,...", required = true, value_delimiter = ',', value_parser = value_parser!(u32).range(1..=4096))]
    pub cards: Vec<u32>,

    /// What stays the same [default: weak; strong for a script, or with --global-batch-size]
    #[arg(long, ignore_case = true)]
    scaling: Option<Scaling>,

    /// Runs at each size
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=1000))]
    pub repeats: u32,

    /// The lowest efficiency, from 0 to 1, at which a size is advised
    #[arg(long, value_name = "FRACTION", default_value_t = 0.7, value_parser = fraction)]
    pub min_efficiency: f64,

    /// Submit one job a size, with these flags of `hpurun submit`, and wait for their results
    #[arg(long, value_name = "FLAGS", require_equals = true, num_args = 0..=1, default_missing_value = "")]
    pub submit: Option<String>,

    /// As one of those jobs: add runs to the folder, and leave the rest of it alone
    #[arg(long, hide = true, conflicts_with = "submit")]
    pub part: bool,

    /// Measure a Python module, as `python -m` runs it
    #[arg(short, long, requires = "script")]
    module: bool,

    /// The script, module or program to measure, and its arguments
    #[arg(value_name = "SCRIPT", trailing_var_arg = true)]
    pub script: Vec<String>,

    #[command(flatten)]
    pub folder: FolderFlags,

    #[command(flatten)]
    training: Passed<Training>,

    #[command(flatten)]
    device: Passed<Device>,

    #[command(flatten)]
    pub launch: Passed<Launch>,
}

impl Args {
    pub fn workload(&self) -> Result<Workload> {
        if self.script.is_empty() {
            return self.built_in();
        }
        if let Some(flag) = self.training.words.first() {
            return Err(Error::usage(format!(
                "{flag} is for the built-in models, and {} is to be measured",
                self.script[0]
            ))
            .fix("put the script's own flags after it"));
        }
        let module = self.module.then(|| "--module".to_owned());
        let command =
            [&["run".into()], &self.device.words[..], module.as_slice(), &["--".into()], &self.script]
                .concat();
        Ok(Workload { command, scaling: self.scaling.unwrap_or(Scaling::Strong), target_accuracy: None })
    }

    fn built_in(&self) -> Result<Workload> {
        let environment = Environment::current();
        let resolve = |words: &[String], ranks| {
            parse::<TrainFlags>(words).map_err(Error::usage)?.resolve(ranks, false, &environment)
        };
        let mut words = self.training.words.clone();
        let has_global_batch = words.iter().any(|word| word.starts_with("--global-batch-size="));
        let smallest = self.cards.iter().copied().min().unwrap_or(1);
        let options = resolve(&words, smallest)?;
        let scaling = self.scaling.unwrap_or(if has_global_batch { Scaling::Strong } else { Scaling::Weak });
        match (scaling, has_global_batch) {
            (Scaling::Weak, true) => {
                return Err(
                    Error::usage("--scaling weak contradicts --global-batch-size").fix("use --batch-size")
                );
            }
            (Scaling::Strong, false) => {
                words.retain(|word| !word.starts_with("--batch-size="));
                words.push(format!("--global-batch-size={}", options.batch_size * smallest as usize));
            }
            _ => {}
        }
        if options.epochs == 0 || (options.epochs, options.max_steps) == (1, Some(1)) {
            return Err(Error::usage("no step would come after the warm-up, so there is nothing to time")
                .fix("raise --epochs or --max-training-step"));
        }
        self.cards.iter().try_for_each(|&cards| resolve(&words, cards).map(drop))?;
        let command =
            [&["train".into(), "--measure-communication".into()], &self.device.words[..], &words].concat();
        Ok(Workload { command, scaling, target_accuracy: options.target_accuracy })
    }

    /// The `bench` command of the job that measures one size into `folder`.
    pub fn for_job(&self, workload: &Workload, cards: u32, folder: &str) -> Vec<String> {
        let own = [
            "bench".to_owned(),
            "--part".to_owned(),
            format!("--cards={cards}"),
            format!("--repeats={}", self.repeats),
            format!("--scaling={}", workload.scaling),
            format!("--out={folder}"),
        ];
        let work = workload.command[1..].iter().skip_while(|word| *word == "--measure-communication");
        own.iter().chain(&self.launch.words).chain(work).cloned().collect()
    }
}
