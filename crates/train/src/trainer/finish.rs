//! The end of a run: the last checkpoint, the saved model, and what the user should hear of it.

use std::path::Path;

use hpurun_core::engine::{Event, Finished, Test};
use hpurun_core::{Error, Result, counted, files};

use super::{SAVED_MODEL_FILE, Session};
use crate::{Engine, State, TorchFile, model, schedule};

impl Session<'_> {
    pub(super) fn finish(
        &self,
        engine: &mut dyn Engine,
        trained: bool,
        test: Option<Test>,
    ) -> Result<Finished> {
        let options = &self.job.options;
        let state = engine.export(&model::tensors(options.model))?;
        let weights_sha256 = state.weights_sha256();
        if self.is_first_rank() && trained {
            self.save(&state)?;
        }
        if self.stopping.is_none() {
            self.warn_of_unequal_ranks(&weights_sha256);
            self.report_target(test.as_ref());
            if self.is_first_rank() && options.save_model {
                self.save_model(engine, state)?;
            }
        }
        // No rank may end before the checkpoint is on disk: its launcher would end the others.
        self.barrier();
        let device_peak_bytes = engine.device_peak_bytes()?;
        let mut timing = self.clock.timing().clone();
        if options.measure_communication && trained && self.stopping.is_none() && self.schedule.ranks > 1 {
            timing.communication = Some(self.measure_communication(engine)?);
        }
        Ok(Finished {
            signal: self.stopping,
            steps: self.position.steps,
            epochs: self.position.epochs,
            test,
            target_met: options
                .target_accuracy
                .filter(|_| self.stopping.is_none())
                .map(|_| self.target_is_met()),
            weights_sha256,
            timing,
            device_peak_bytes,
        })
    }

    fn report_target(&self, test: Option<&Test>) {
        let options = &self.job.options;
        let Some((target, test)) = options.target_accuracy.zip(test) else { return };
        if self.target_is_met() {
            return self.note(format!("--target-accuracy was met after epoch {}", self.position.epochs));
        }
        let (percent, epochs) = (100.0 * test.accuracy(), counted(self.position.epochs, "epoch"));
        let why = match test.accuracy() >= target {
            true => format!(", and --patience requires {} in a row", counted(options.patience, "epoch")),
            false => String::new(),
        };
        let message = format!("--target-accuracy {target} was not met: {percent:.2}% after {epochs}{why}");
        self.report(Event::Warning(Error::failed(message).fix("add --resume with more --epochs")));
    }

    fn warn_of_unequal_ranks(&self, weights_sha256: &str) {
        let differs = self.group.broadcast(weights_sha256.into()) != weights_sha256.as_bytes();
        let mut unequal = [f64::from(u8::from(differs))];
        self.group.sum(&mut unequal);
        if unequal[0] > 0.0 {
            let message = format!("{} of the ranks ended with weights that differ from rank 0's", unequal[0]);
            self.report(Event::Warning(
                Error::failed(message).fix("test the all-reduce with `hpurun check -n N`"),
            ));
        }
    }

    /// Intel's example writes to the working folder. A Pod's is lost with it, so the run folder has the original.
    fn save_model(&self, engine: &mut dyn Engine, state: State) -> Result<()> {
        let next_learning_rate = schedule::learning_rate(&self.job.options, self.position.epochs);
        let file = TorchFile { state, epoch: self.position.epochs };
        let bytes = engine.write_torch_file(&file, self.position.steps, next_learning_rate)?;
        let write = |path: &Path| {
            if let Some(old) = files::write_keeping_old(path, &bytes)? {
                self.note(format!("the earlier {} is now {}", path.display(), old.display()));
            }
            Ok::<_, Error>(())
        };
        write(&self.job.out.join(SAVED_MODEL_FILE))?;
        match write(SAVED_MODEL_FILE.as_ref()) {
            Ok(()) => {
                self.note(format!("saved {SAVED_MODEL_FILE} in the run folder and the current directory"))
            }
            Err(error) => self.note(format!("saved {SAVED_MODEL_FILE} in the run folder only: {error}")),
        }
        Ok(())
    }
}
