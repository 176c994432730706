//! Learns which methods keep their thread for long. Their calls wait for a turn, and the others run as they are read.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

/// From this time on, waiting for a turn adds less than a tenth to a call. Below it, a default window of calls
/// takes 13 ms at most.
const SLOW_CALL: Duration = Duration::from_micros(50);

/// What a slow call adds to its method's score. A quick one takes 1 away, and a method is slow above this. So one
/// call that was preempted changes nothing.
const SLOW_POINTS: u8 = 16;
const MAX_SCORE: u8 = 4 * SLOW_POINTS;

/// A connection times one in this many calls of methods with no score. It is prime, so that methods which are
/// called in rotation are all timed.
pub(super) const CALLS_PER_SAMPLE: u32 = 127;

/// Methods whose numbers differ by a multiple of this share a score.
const RECORDS: usize = 256;

/// The scores are only hints, so accesses are relaxed and an update may be lost.
pub(crate) struct SlowMethods([AtomicU8; RECORDS]);

impl SlowMethods {
    /// Each starts with a score, so that its first call is timed.
    pub(super) fn new() -> Self {
        Self([const { AtomicU8::new(1) }; RECORDS])
    }

    #[inline]
    fn score(&self, method: u16) -> &AtomicU8 {
        &self.0[usize::from(method) % RECORDS]
    }

    #[inline]
    pub(crate) fn contains(&self, method: u16) -> bool {
        self.score(method).load(Relaxed) > SLOW_POINTS
    }

    /// Whether no recent call of `method` was slow, so that its calls need only be sampled.
    #[inline]
    pub(crate) fn is_unscored(&self, method: u16) -> bool {
        self.score(method).load(Relaxed) == 0
    }

    /// Records how long a call of `method` has kept its thread.
    pub(crate) fn record(&self, method: u16, time: Duration) {
        let score = self.score(method);
        let old = score.load(Relaxed);
        let new =
            if time < SLOW_CALL { old.saturating_sub(1) } else { MAX_SCORE.min(old + SLOW_POINTS) };
        // Most calls change nothing, and a store would take the cache line from other threads.
        if new != old {
            score.store(new, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_is_slow_after_two_slow_calls_close_together_and_until_many_quick_ones() {
        let methods = SlowMethods::new();
        let quick_calls = |count| (0..count).for_each(|_| methods.record(1, Duration::ZERO));
        for _ in 0..3 {
            quick_calls(SLOW_POINTS);
            methods.record(1, Duration::MAX);
            assert!(!methods.contains(1));
        }
        quick_calls(SLOW_POINTS - 1);
        methods.record(1, SLOW_CALL);
        assert!(methods.contains(1) && !methods.contains(2));
        (0..100).for_each(|_| methods.record(1, SLOW_CALL));
        quick_calls(MAX_SCORE - SLOW_POINTS);
        assert!(!methods.contains(1));
    }
}
