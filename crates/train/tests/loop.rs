//! The loop and its checkpoints, under an engine that needs no torch: its weights are a digest of all that it was fed.

#![cfg(test)]

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use hpurun_core::engine::{Assignment, Event, Finished};
use hpurun_core::{
    DataSource, Dataset, Device, EngineKind, Mode, Model, Precision, Result, Topology, TrainOptions,
};
use hpurun_train::model::TensorSpec;
use hpurun_train::{Alone, Batch, Engine, EngineInfo, Requests, Session, State, TorchFile};
use tempfile::TempDir;

const SIGTERM: usize = 15;

struct Digesting<'a> {
    state: State,
    requests: &'a Requests,
    /// Steps and test passes until a signal comes.
    calls_left: usize,
    loss: f64,
}

impl Digesting<'_> {
    fn count_call(&mut self) {
        self.calls_left = self.calls_left.wrapping_sub(1);
        if self.calls_left == 0 {
            self.requests.stop.store(SIGTERM, Ordering::SeqCst);
        }
    }
}

impl Engine for Digesting<'_> {
    fn info(&mut self) -> Result<EngineInfo> {
        Ok(EngineInfo { device_name: String::new(), torch_version: String::new() })
    }

    fn load(&mut self, state: &State) -> Result<()> {
        self.state.0.extend(state.0.clone());
        Ok(())
    }

    fn export(&mut self, _: &[TensorSpec]) -> Result<State> {
        Ok(self.state.clone())
    }

    fn step(&mut self, batch: &Batch, learning_rate: f64, dropout_seed: u64) -> Result<()> {
        let mut carried =
            batch.images.iter().sum::<f32>() + learning_rate as f32 + (dropout_seed % 1000) as f32;
        for name in ["optimizer.acc_delta.fc2.bias", "fc2.bias"] {
            let value = &mut self.state.0.get_mut(name).unwrap().values[0];
            *value = (*value * 3.0 + carried) % 997.0;
            carried = *value;
        }
        self.count_call();
        Ok(())
    }

    fn last_loss(&mut self) -> Result<f64> {
        Ok(self.loss)
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    /// Always right.
    fn predict(&mut self, batch: &Batch) -> Result<Vec<f32>> {
        self.count_call();
        Ok(batch
            .labels
            .iter()
            .flat_map(|&label| (0..10).map(move |class| f32::from(class == label)))
            .collect())
    }

    fn device_peak_bytes(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }

    fn read_torch_file(&mut self, _: &Path) -> Result<TorchFile> {
        unreachable!()
    }

    fn write_torch_file(&mut self, _: &TorchFile, _: u64, _: f64) -> Result<Vec<u8>> {
        unreachable!()
    }
}

/// Two epochs of two steps and two test passes.
fn job(out: &TempDir) -> Assignment {
    let options = TrainOptions {
        engine: EngineKind::Torch,
        model: Model::Cnn,
        data: DataSource { dataset: Dataset::Sample, folder: None, mirrors: Vec::new() },
        precision: Precision::Fp32,
        batch_size: 3,
        test_batch_size: 2,
        epochs: 2,
        learning_rate: 1.0,
        gamma: 0.7,
        seed: 1,
        dropout: true,
        log_interval: 1,
        max_steps: Some(2),
        max_test_examples: Some(4),
        target_accuracy: None,
        patience: 2,
        checkpoint_every: None,
        resume: true,
        start_from: None,
        save_model: false,
        graphs: false,
        measure_communication: false,
        trace: false,
    };
    Assignment {
        options,
        device: Device::Cpu,
        mode: Mode::Eager,
        topology: Topology::ALONE,
        launcher: String::new(),
        first_host: None,
        out: out.path().to_owned(),
        python: None,
    }
}

fn run_with(job: &Assignment, calls_left: usize, loss: f64) -> Result<(Finished, Vec<Event>)> {
    let (requests, events) = (Requests::default(), RefCell::new(Vec::new()));
    let mut engine = Digesting { state: State::default(), requests: &requests, calls_left, loss };
    let finished =
        Session::open(job, &Alone, &requests, &|event| events.borrow_mut().push(event))?.run(&mut engine)?;
    Ok((finished, events.into_inner()))
}

fn run(job: &Assignment) -> Result<(Finished, Vec<Event>)> {
    run_with(job, usize::MAX, 1.0)
}

fn checkpoints(out: &TempDir) -> Vec<PathBuf> {
    let mut folders: Vec<_> =
        fs::read_dir(out.path().join("checkpoints")).unwrap().map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    folders
}

#[test]
fn wherever_a_run_is_stopped_its_resume_ends_the_same() {
    let (whole, _) = run(&job(&TempDir::new().unwrap())).unwrap();
    for calls in 1..=7 {
        let out = TempDir::new().unwrap();
        let (stopped, _) = run_with(&job(&out), calls, 1.0).unwrap();
        assert_eq!((stopped.signal, stopped.test), (Some(SIGTERM as i32), None), "after {calls} calls");
        let (resumed, _) = run(&job(&out)).unwrap();
        assert_eq!((resumed.steps, resumed.epochs, &resumed.weights_sha256), (4, 2, &whole.weights_sha256));
    }
}

#[test]
fn a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used() {
    let out = TempDir::new().unwrap();
    let (whole, _) = run(&job(&out)).unwrap();
    type Damage = fn(Vec<u8>) -> Vec<u8>;
    let damages: [(&str, Damage); 4] = [
        ("model.safetensors", |bytes| bytes[..1000].to_vec()),
        ("optimizer.safetensors", |mut bytes| {
            bytes[99_999] ^= 1;
            bytes
        }),
        ("checkpoint.json", |_| Vec::new()),
        ("checkpoint.json", |bytes| {
            String::from_utf8(bytes).unwrap().replace("\"steps\": 4", "\"steps\": 5").into()
        }),
    ];
    for (round, (name, damage)) in damages.into_iter().enumerate() {
        let path = out.path().join("checkpoints/step-00000004-epoch-0002").join(name);
        fs::write(&path, damage(fs::read(&path).unwrap())).unwrap();
        let (resumed, events) = run(&job(&out)).unwrap();
        assert_eq!(resumed.weights_sha256, whole.weights_sha256);
        assert!(
            matches!(&events[0], Event::Warning(warning) if warning.message.contains(name)),
            "{events:?}"
        );
        assert_eq!(checkpoints(&out).len(), 3 + round);
    }
}

#[test]
fn what_cannot_be_resumed_is_left_as_it_is() {
    let out = TempDir::new().unwrap();
    let mut job = job(&out);
    job.options.epochs = 1;
    run(&job).unwrap();
    let before = checkpoints(&out);
    let description = before[0].join("checkpoint.json");
    let text = fs::read_to_string(&description).unwrap();
    for (content, cause) in [
        (text.replace("\"format\": 1", "\"format\": 2"), "has format 2"),
        ("{".into(), "no checkpoint can be read"),
    ] {
        fs::write(&description, content).unwrap();
        assert!(run(&job).unwrap_err().message.contains(cause));
        assert_eq!(checkpoints(&out), before);
    }
}

#[test]
fn three_checkpoints_are_kept_and_a_met_target_ends_the_run() {
    let out = TempDir::new().unwrap();
    let mut job = job(&out);
    (job.options.epochs, job.options.target_accuracy, job.options.patience) = (9, Some(1.0), 4);
    for _ in 0..2 {
        assert_eq!(run(&job).unwrap().0.epochs, 4);
        assert_eq!(checkpoints(&out).len(), 3);
    }
}

#[test]
fn a_diverged_run_fails_and_saves_nothing() {
    let out = TempDir::new().unwrap();
    let error = run_with(&job(&out), usize::MAX, f64::NAN).unwrap_err();
    assert_eq!(error.message, "training has diverged: the loss is NaN at step 1");
    assert!(!out.path().join("checkpoints").exists());
}

/// The description was written by format 1, after one step. If this fails, stored runs no longer resume exactly.
#[test]
fn a_checkpoint_of_format_1_resumes() {
    let out = TempDir::new().unwrap();
    run_with(&job(&out), 1, 1.0).unwrap();
    fs::write(checkpoints(&out)[0].join("checkpoint.json"), include_str!("checkpoint-format-1.json"))
        .unwrap();
    let (finished, events) = run(&job(&out)).unwrap();
    assert_eq!(events[0], Event::Note { message: "resuming after step 1".into() });
    assert_eq!(finished.steps, 4);
}
