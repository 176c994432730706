//! Bounds the time of a run of steps that are usually far shorter than a reading of the clock is worth.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// The most steps between two readings of the clock, in case they become slower.
const STEPS_PER_READING: usize = 128;

/// How long calls may hold up one another, or other tasks, for the sake of sharing a write or a task.
/// It is about ten TCP writes, and a tenth of the resolution of tokio's timers.
pub(crate) const TIME_SLICE: Duration = Duration::from_micros(100);

/// Counts steps, and reads the clock only when their number has doubled. So a run of equal steps
/// takes at most about twice `TIME_SLICE`, or two steps.
#[derive(Default)]
pub(crate) struct TimeSlice {
    steps: usize,
    /// The step at which the clock is next read.
    next_reading: usize,
    is_ended: bool,
    /// When the first step ended.
    start: Option<Instant>,
}

impl TimeSlice {
    #[cfg(feature = "tokio")]
    pub(crate) fn steps(&self) -> usize {
        self.steps
    }

    /// Counts a step that has just ended. Returns whether there is time for another.
    #[inline(always)]
    pub(crate) fn add_step(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.steps += 1;
        if self.steps < self.next_reading {
            return true;
        }
        self.next_reading = self.steps + self.steps.min(STEPS_PER_READING);
        self.has_time(now)
    }

    #[inline(never)]
    fn has_time(&mut self, now: impl FnOnce() -> Instant) -> bool {
        let now = now();
        !self.is_ended && now - *self.start.get_or_insert(now) < TIME_SLICE
    }

    /// Makes the next step the last.
    pub(crate) fn end(&mut self) {
        self.is_ended = true;
        self.next_reading = 0;
    }

    /// Counts a step on the system's clock. Returns whether that ended the slice, and then starts the next.
    #[inline(always)]
    pub(crate) fn is_over_after_step(&mut self) -> bool {
        let is_over = !self.add_step(Instant::now);
        if is_over {
            *self = Self::default();
        }
        is_over
    }
}

/// Returns `Pending`, and has the task polled again after the other tasks have run.
pub(crate) fn yield_now<T>(cx: &Context<'_>) -> Poll<T> {
    cx.waker().wake_by_ref();
    Poll::Pending
}
