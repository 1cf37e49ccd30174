//! The command that each run of a study is.

use hpurun_core::{Error, Result, Scaling};
use hpurun_node::Environment;
use hpurun_request::{
    Bench, Flags, FolderFlags, Forwarded, RankFlags, Request, ResultFlags, Run, RunFlags, Train,
    TrainingFlags,
};

use super::Workload;

/// What `bench` was asked to measure, with everything that depends on all sizes settled.
pub struct Work {
    bench: Bench,
    scaling: Scaling,
}

impl Work {
    pub fn new(bench: &Bench) -> Result<Self> {
        let Some(script) = bench.script.command.first() else { return Self::built_in(bench) };
        if let Some(flag) = bench.training.to_words().first() {
            let message = format!("{flag} is for the built-in models, not for {}", script.display());
            return Err(Error::usage(message).fix("put the script's own flags after it"));
        }
        Ok(Self { bench: bench.clone(), scaling: bench.scaling.unwrap_or(Scaling::Strong) })
    }

    fn built_in(bench: &Bench) -> Result<Self> {
        let environment = Environment::current();
        let options = |training: &TrainingFlags, ranks| {
            Train { training: training.clone(), ..Train::default() }.options(ranks, &environment)
        };
        let mut training = bench.training.0.clone();
        let smallest = bench.cards.iter().copied().min().unwrap_or(1);
        let first = options(&training, smallest)?;
        let has_global_batch = training.global_batch_size.is_some();
        let scaling = bench.scaling.unwrap_or(if has_global_batch { Scaling::Strong } else { Scaling::Weak });
        match (scaling, has_global_batch) {
            (Scaling::Weak, true) => {
                return Err(
                    Error::usage("--scaling weak conflicts with --global-batch-size").fix("use --batch-size")
                );
            }
            (Scaling::Strong, false) => {
                training.hyperparameters.batch_size = None;
                training.global_batch_size = Some((first.batch_size as u32).saturating_mul(smallest));
            }
            _ => {}
        }
        if first.epochs == 0 || (first.epochs, first.max_steps) == (1, Some(1)) {
            return Err(Error::usage("no step would come after the warm-up, so there is nothing to time")
                .fix("raise --epochs or --max-training-step"));
        }
        bench.cards.iter().try_for_each(|&cards| options(&training, cards).map(drop))?;
        Ok(Self { bench: Bench { training: Forwarded(training), ..bench.clone() }, scaling })
    }

    /// What all runs share. Hosts and launch flags may change when a study is resumed, so they are not in it.
    pub fn workload(&self) -> Workload {
        let command = self.request(RankFlags::default(), RunFlags::default()).to_words();
        Workload { command, scaling: self.scaling, target_accuracy: self.bench.training.target_accuracy }
    }

    /// One run on this many cards.
    pub fn run(&self, cards: u32, folder: FolderFlags) -> Request {
        let run = RunFlags { folder, launch: self.bench.launch.0.clone(), ..RunFlags::default() };
        self.request(RankFlags::total(cards, self.bench.hosts.0.clone()), run)
    }

    fn request(&self, ranks: RankFlags, run: RunFlags) -> Request {
        let Bench { script, training: Forwarded(training), device: Forwarded(device), .. } =
            self.bench.clone();
        match script.command.is_empty() {
            true => {
                Train { training, measure_communication: true, ranks, device, run, ..Train::default() }.into()
            }
            false => Run { script, ranks, device, run }.into(),
        }
    }

    /// The command of the job that measures one size into `folder`.
    pub fn job(&self, cards: u32, folder: &str) -> Request {
        let results = ResultFlags { folder: FolderFlags::at(folder), json: false };
        let (cards, scaling) = (vec![cards], Some(self.scaling));
        Bench { cards, scaling, submit: None, part: true, results, ..self.bench.clone() }.into()
    }
}
