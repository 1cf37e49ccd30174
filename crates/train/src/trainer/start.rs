//! Where a run starts: its data and schedule, and fresh, resumed or given weights.
//!
//! Only rank 0 reads checkpoints, so other nodes need not see the run folder.

use std::path::Path;
use std::time::Instant;

use hpurun_core::engine::{Assignment, Event};
use hpurun_core::{Error, Result, counted};

use super::{Requests, SAVED_MODEL_FILE, Session};
use crate::checkpoint::{Origin, Position, Store, digest};
use crate::clock::Clock;
use crate::hyperparameters::Hyperparameters;
use crate::schedule::{Schedule, ShortBatch};
use crate::state::is_weight;
use crate::{Engine, Group, State, model};

impl<'a> Session<'a> {
    /// Reads the data and, with `--resume`, the newest checkpoint.
    pub fn open(
        job: &'a Assignment,
        group: &'a dyn Group,
        requests: &'a Requests,
        events: &'a dyn Fn(Event),
    ) -> Result<Self> {
        let options = &job.options;
        let data = hpurun_data::load(&options.data, &mut |progress| {
            if progress.received == 0 {
                events(Event::Note { message: format!("downloading {}", progress.url) });
            }
        })?;
        let schedule = Schedule {
            examples: data.train.labels.len(),
            batch_size: options.batch_size,
            ranks: group.topology().world_size as usize,
            short_batch: ShortBatch::suited_to(job.device, job.mode, options.graphs, options.model),
        };
        let mut session = Self {
            job,
            group,
            requests,
            events,
            hyperparameters: Hyperparameters::new(options, &data.sha256, schedule.global_batch()),
            data,
            schedule,
            position: Position::default(),
            resumed_state: None,
            clock: Clock::new(0),
            last_save: Instant::now(),
            stopping: None,
        };
        session.check_data()?;
        if session.is_first_rank() {
            session.position.origin = Some(options.start_from.as_deref().map_or(Ok(Origin::Seed), origin)?);
            if options.resume {
                session.resume()?;
            }
        }
        // If rank 0 refuses, the others are spared importing torch.
        session.barrier();
        Ok(session)
    }

    fn check_data(&self) -> Result<()> {
        let options = &self.job.options;
        let Schedule { examples, .. } = self.schedule;
        if self.group.broadcast(self.data.sha256.clone().into()) != self.data.sha256.as_bytes() {
            return Err(Error::usage("this rank's data differs from rank 0's")
                .fix("set --data-path to a folder with the same files on every node"));
        }
        if !self.data.is_published {
            let tests = self.data.test.labels.len();
            let dataset = options.data.dataset;
            self.note(format!(
                "these files are not the official {dataset}: {examples} training and {tests} test examples"
            ));
        }
        match self.schedule.dropped() {
            _ if options.epochs == 0 => {}
            0 => {}
            dropped if dropped == examples => {
                let global = self.schedule.global_batch();
                let message = format!("{examples} training examples do not fill one batch of {global}, and a batch cannot be padded with batch norm");
                return Err(Error::usage(message).fix("lower --batch-size or -n"));
            }
            dropped => self.note(format!(
                "each epoch drops its last, incomplete batch of {}: shapes must stay fixed, and padding would change batch norm",
                counted(dropped, "example")
            )),
        }
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        let warn = &mut |error| self.report(Event::Warning(error));
        let Some(checkpoint) = Store(&self.job.out).newest(&self.hyperparameters, warn)? else {
            self.note("there is no checkpoint to resume, so training starts from the beginning".into());
            return Ok(());
        };
        self.check_origin(&checkpoint.position)?;
        self.note(format!("resuming after step {}", checkpoint.position.steps));
        if (1..=checkpoint.position.epochs).contains(&self.job.options.epochs) {
            let done = counted(checkpoint.position.epochs, "epoch");
            self.note(format!(
                "the run has already trained for {done}, so it is only evaluated; increase --epochs to continue training"
            ));
        }
        if checkpoint.world_size != self.group.topology().world_size {
            let ranks = counted(checkpoint.world_size, "rank");
            self.note(format!(
                "the checkpoint is from {ranks}, so dropout and rounding will differ from that run's"
            ));
        }
        self.position = checkpoint.position;
        self.resumed_state = Some(checkpoint.state);
        Ok(())
    }

    /// A retry repeats its command, `--checkpoint` and all. Any other file would be ignored, so it is refused.
    fn check_origin(&self, saved: &Position) -> Result<()> {
        let Some(file) = &self.job.options.start_from else { return Ok(()) };
        let given = &self.position.origin;
        let is_own_model = || origin(&self.job.out.join(SAVED_MODEL_FILE)).ok() == *given;
        let (file, out) = (file.display(), self.job.out.display());
        if saved.origin.is_some() && saved.origin != *given && !is_own_model() {
            return Err(Error::usage(format!("the run in {out} did not start from --checkpoint {file}"))
                .fix(
                    "to continue that run, remove --checkpoint; to start from the file, choose another --out",
                ));
        }
        self.note(format!("--checkpoint {file} is not loaded, since the run has its own checkpoint"));
        Ok(())
    }

    pub(super) fn load_weights(&mut self, engine: &mut dyn Engine) -> Result<()> {
        let options = &self.job.options;
        let state = match (self.resumed_state.take(), &options.start_from) {
            (Some(state), _) => state,
            (None, _) if !self.is_first_rank() => State::default(),
            (None, Some(path)) => self.read_torch_file(engine, path)?,
            (None, None) => model::initial_state(options.model, options.seed),
        };
        let position = self.group.broadcast(serde_json::to_vec(&self.position).unwrap_or_default());
        self.position =
            serde_json::from_slice(&position).map_err(|error| Error::failed(error.to_string()))?;
        engine.load(&self.broadcast_state(state)?)
    }

    /// Rank 0's tensors, on every rank.
    pub(super) fn broadcast_state(&self, state: State) -> Result<State> {
        if self.schedule.ranks == 1 {
            return Ok(state);
        }
        State::from_safetensors(&self.group.broadcast(state.to_safetensors(|_| true))).map_err(Error::failed)
    }

    fn read_torch_file(&mut self, engine: &mut dyn Engine, path: &Path) -> Result<State> {
        let options = &self.job.options;
        let file = engine.read_torch_file(path)?;
        // A file of weights alone leaves the optimizer as it is before the first step.
        let mut state = model::initial_state(options.model, options.seed);
        state.0.retain(|name, _| !is_weight(name));
        state.0.extend(file.state.0);
        state.check_against(options.model).map_err(|why| {
            Error::usage(format!("{} is not a saved {}: {why}", path.display(), options.model))
                .fix("pass the --model that it was trained with")
        })?;
        self.position.epochs = file.epoch;
        self.position.steps = u64::from(file.epoch) * self.steps_per_epoch();
        if (1..=file.epoch).contains(&options.epochs) {
            let (path, done) = (path.display(), counted(file.epoch, "epoch"));
            self.note(format!("{path} was already trained for {done}, so it is only evaluated; increase --epochs to continue training"));
        }
        Ok(state)
    }
}

fn origin(file: &Path) -> Result<Origin> {
    let bytes = fs_err::read(file).map_err(|error| Error::usage(error.to_string()))?;
    Ok(Origin::File(digest(&bytes)))
}
