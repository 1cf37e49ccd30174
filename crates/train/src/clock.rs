//! Timing of training alone: warm-up is kept apart, and checkpoints and tests are left out.

use std::time::{Duration, Instant};

use hpurun_core::engine::Timing;

/// Enough for lazy mode and `torch.compile` to have built their graphs.
const MAX_WARMUP_STEPS: u64 = 5;

/// The caller waits for the device before each [`Clock::stop`].
pub(crate) struct Clock {
    warmup_steps: u64,
    timing: Timing,
    running: Option<Interval>,
}

struct Interval {
    since: Instant,
    steps: u64,
    images: u64,
    data_time: Duration,
}

impl Clock {
    pub fn new(steps_to_do: u64) -> Self {
        let warmup_steps = (steps_to_do / 2).clamp(1, MAX_WARMUP_STEPS);
        Self { warmup_steps, timing: Timing::default(), running: None }
    }

    pub fn start(&mut self) {
        let interval = Interval { since: Instant::now(), steps: 0, images: 0, data_time: Duration::ZERO };
        self.running.get_or_insert(interval);
    }

    /// Counts a step, and says whether it was the last of the warm-up, after which the clock must be stopped.
    pub fn count(&mut self, images: usize, data_time: Duration) -> bool {
        let Some(interval) = &mut self.running else { return false };
        interval.steps += 1;
        interval.images += images as u64;
        interval.data_time += data_time;
        self.timing.warmup_steps + interval.steps == self.warmup_steps
    }

    /// Returns the seconds since [`Clock::start`].
    pub fn stop(&mut self) -> f64 {
        let Some(interval) = self.running.take() else { return 0.0 };
        let seconds = interval.since.elapsed().as_secs_f64();
        let timing = &mut self.timing;
        if timing.warmup_steps < self.warmup_steps {
            timing.warmup_steps += interval.steps;
            timing.warmup_seconds += seconds;
        } else {
            timing.timed_steps += interval.steps;
            timing.timed_seconds += seconds;
            timing.timed_images += interval.images;
            timing.data_seconds += interval.data_time.as_secs_f64();
        }
        seconds
    }

    pub fn timing(&self) -> &Timing {
        &self.timing
    }
}
