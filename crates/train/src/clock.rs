//! Timing of training alone: warm-up is kept apart, and checkpoints and tests are left out.

use std::time::{Duration, Instant};

use hpurun_core::engine::Timing;

/// Enough for lazy mode and `torch.compile` to have built their graphs.
const MOST_WARMUP_STEPS: u64 = 5;

/// The caller waits for the device before each [`Clock::stop`].
pub(crate) struct Clock {
    warmup_steps: u64,
    timing: Timing,
    running: Option<Stretch>,
}

struct Stretch {
    since: Instant,
    steps: u64,
    images: u64,
    data_time: Duration,
}

impl Clock {
    pub fn new(steps_to_do: u64) -> Self {
        Self {
            warmup_steps: (steps_to_do / 2).clamp(1, MOST_WARMUP_STEPS),
            timing: Timing::default(),
            running: None,
        }
    }

    pub fn start(&mut self) {
        self.running.get_or_insert(Stretch {
            since: Instant::now(),
            steps: 0,
            images: 0,
            data_time: Duration::ZERO,
        });
    }

    /// Counts a step, and says whether it was the last of the warm-up, after which the clock must be stopped.
    pub fn count(&mut self, images: usize, data_time: Duration) -> bool {
        let Some(stretch) = &mut self.running else { return false };
        stretch.steps += 1;
        stretch.images += images as u64;
        stretch.data_time += data_time;
        self.timing.warmup_steps + stretch.steps == self.warmup_steps
    }

    /// Returns the seconds since [`Clock::start`].
    pub fn stop(&mut self) -> f64 {
        let Some(stretch) = self.running.take() else { return 0.0 };
        let seconds = stretch.since.elapsed().as_secs_f64();
        let timing = &mut self.timing;
        if timing.warmup_steps < self.warmup_steps {
            timing.warmup_steps += stretch.steps;
            timing.warmup_seconds += seconds;
        } else {
            timing.timed_steps += stretch.steps;
            timing.timed_seconds += seconds;
            timing.timed_images += stretch.images;
            timing.data_seconds += stretch.data_time.as_secs_f64();
        }
        seconds
    }

    pub fn timing(&self) -> &Timing {
        &self.timing
    }
}
