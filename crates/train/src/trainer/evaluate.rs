//! Scoring the test set. The engine gives logits, and the counting is done here, exactly.

use hpurun_core::Result;
use hpurun_core::engine::{Event, Test};
use hpurun_data::CLASSES;

use super::Session;
use crate::model::{self, Role};
use crate::schedule::{self, ShortBatch};
use crate::{Batch, Engine};

impl Session<'_> {
    /// `None` if the run is stopping.
    pub(super) fn test(&mut self, engine: &mut dyn Engine, epoch: u32) -> Result<Option<Test>> {
        let options = &self.job.options;
        self.share_statistics(engine)?;
        let examples = self.data.test.labels.len().min(options.max_test_examples.unwrap_or(usize::MAX));
        let pad = self.schedule.short_batch != ShortBatch::Run;
        let mut totals = [0.0; 3];
        let shards = schedule::test_shards(examples, options.test_batch_size, self.group.topology(), pad);
        for (pass, shard) in shards.into_iter().enumerate() {
            if pass > 0 {
                self.agree_on_requests();
            }
            if self.stopping.is_some() {
                return Ok(None);
            }
            let indices: Vec<_> = shard.positions.collect();
            if indices.is_empty() {
                continue;
            }
            let logits =
                engine.predict(&Batch::gather(options.model, &self.data.test, &indices, shard.rows, 1.0))?;
            for (logits, index) in logits.chunks_exact(CLASSES).zip(indices) {
                let (correct, loss) = score(logits, self.data.test.labels[index].into());
                totals = [totals[0] + 1.0, totals[1] + f64::from(u8::from(correct)), totals[2] + loss];
            }
        }
        self.group.sum(&mut totals);
        let [examples, correct, loss] = totals;
        let test = Test {
            epoch,
            step: self.position.steps,
            examples: examples as u64,
            correct: correct as u64,
            loss: self.finite(loss / examples)?,
            train_seconds: self.position.train_seconds,
        };
        self.report(Event::Test(test.clone()));
        Ok(Some(test))
    }

    /// Each rank keeps its own batch-norm statistics. Rank 0's are saved, so those are the ones to score.
    fn share_statistics(&self, engine: &mut dyn Engine) -> Result<()> {
        let mut statistics = model::tensors(self.job.options.model);
        statistics.retain(|tensor| tensor.role == Role::Statistic);
        if statistics.is_empty() || self.schedule.ranks == 1 {
            return Ok(());
        }
        let own = engine.export(&statistics)?;
        engine.load(&self.broadcast_state(own)?)
    }
}

/// Whether the first of the largest logits is the label's, and the cross-entropy.
fn score(logits: &[f32], label: usize) -> (bool, f64) {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|&logit| f64::from(logit - largest).exp()).sum();
    (
        logits.iter().position(|&logit| logit == largest) == Some(label),
        total.ln() + f64::from(largest - logits[label]),
    )
}
