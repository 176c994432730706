//! Bounds the time of a run of steps that are usually far shorter than a reading of the clock is worth.

use std::time::{Duration, Instant};

use super::wait::now;

/// How long calls may hold up one another, or other tasks, for the sake of sharing a write or a task.
/// It is about ten TCP writes, and a tenth of the resolution of tokio's timers.
pub(super) const TIME_SLICE: Duration = Duration::from_micros(100);

/// Counts steps, and reads tokio's clock only when their number has doubled. So a run of equal steps
/// takes at most about twice `TIME_SLICE`, or two steps.
#[derive(Default)]
pub(super) struct TimeSlice {
    steps: usize,
    /// When the first step ended.
    start: Option<Instant>,
}

impl TimeSlice {
    pub(super) fn steps(&self) -> usize {
        self.steps
    }

    /// Counts a step that has just ended. Returns whether there is time for another.
    #[inline]
    pub(super) fn add_step(&mut self) -> bool {
        self.steps += 1;
        if !self.steps.is_power_of_two() {
            return true;
        }
        let now = now();
        now - *self.start.get_or_insert(now) < TIME_SLICE
    }
}
