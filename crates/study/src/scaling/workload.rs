//! The command that each run of a study is.

use std::path::Path;

use hpurun_core::{Error, Result, Scaling};
use hpurun_node::Environment;
use hpurun_request::{
    Bench, Flags, FolderFlags, Forwarded, ProbeFlags, RankFlags, Request, ResultFlags, Run, RunFlags,
    StudyRunFlags, Train, TrainingFlags,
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

    pub fn scaling(&self) -> Scaling {
        self.scaling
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
        let probe = ProbeFlags { steps: self.bench.probe.steps, ..ProbeFlags::default() };
        Workload {
            command: self.request(Run { probe, ..Run::default() }).to_words(),
            scaling: self.scaling,
            given_scaling: Some(self.scaling),
            target_accuracy: self.bench.training.target_accuracy,
        }
    }

    /// One run on this many cards, into the folder `out` of a study's.
    pub fn run(&self, cards: u32, study: &Path, out: &Path) -> Request {
        let Bench { launch: Forwarded(launch), hosts: Forwarded(hosts), probe, .. } = self.bench.clone();
        self.request(Run {
            ranks: RankFlags::total(cards, hosts),
            run: RunFlags { folder: FolderFlags::at(out), launch, ..RunFlags::default() },
            probe,
            study: StudyRunFlags { study_folder: Some(study.to_owned()), ..StudyRunFlags::default() },
            ..Run::default()
        })
    }

    /// The script or the built-in model, with these flags.
    fn request(&self, flags: Run) -> Request {
        let Bench { script, training: Forwarded(training), device: Forwarded(device), .. } =
            self.bench.clone();
        if !script.command.is_empty() {
            return Run { script, device, ..flags }.into();
        }
        let Run { ranks, run, .. } = flags;
        Train { training, measure_communication: true, ranks, device, run, ..Train::default() }.into()
    }

    /// The command of the job that measures one size into `folder`.
    pub fn job(&self, cards: u32, folder: &str) -> Request {
        let results = ResultFlags { folder: FolderFlags::at(folder), json: false };
        let (cards, scaling) = (vec![cards], Some(self.scaling));
        Bench { cards, scaling, submit: None, part: true, results, ..self.bench.clone() }.into()
    }
}
