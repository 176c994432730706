//! Learns which of a connection's methods answer faster than a task could be spawned for them.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

/// About what a task costs on a runtime with several threads. A handler that takes longer gains from
/// running in parallel with others.
const QUICK_POLL: Duration = Duration::from_micros(2);

/// The score from which a method counts as quick. It is half of the highest, so that one cache miss
/// or page fault does not change the verdict.
const QUICK_SCORE: u8 = 32;
const MAX_SCORE: u8 = 2 * QUICK_SCORE;

/// Methods whose numbers differ by a multiple of this share a score.
const SCORES: usize = 256;

/// A score for each method. A quick call adds one, and a slow one takes one away for each `QUICK_POLL`
/// that it took. The scores are only hints, so accesses are relaxed and an update may be lost.
pub(super) struct QuickMethods([AtomicU8; SCORES]);

impl QuickMethods {
    pub(super) fn new() -> Self {
        Self([const { AtomicU8::new(0) }; SCORES])
    }

    fn score(&self, method: u16) -> &AtomicU8 {
        &self.0[usize::from(method) % SCORES]
    }

    pub(super) fn contains(&self, method: u16) -> bool {
        self.score(method).load(Relaxed) >= QUICK_SCORE
    }

    /// Records a handler's first poll: how long it took to answer, or `None` if it has to wait.
    pub(super) fn record(&self, method: u16, time: Option<Duration>) {
        let score = self.score(method);
        let old = score.load(Relaxed);
        let new = match time {
            Some(time) if time < QUICK_POLL => MAX_SCORE.min(old + 1),
            Some(time) => old.saturating_sub(time.div_duration_f32(QUICK_POLL) as u8),
            None => 0,
        };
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
    fn a_method_is_quick_only_after_many_quick_calls_and_until_a_slow_one() {
        for setback in [None, Some(100 * QUICK_POLL), Some(Duration::MAX)] {
            let methods = QuickMethods::new();
            for call in 0..1000 {
                assert_eq!(methods.contains(1), call >= u32::from(QUICK_SCORE));
                methods.record(1, Some(QUICK_POLL / 2));
            }
            methods.record(1, Some(10 * QUICK_POLL));
            assert!(methods.contains(1) && !methods.contains(2));
            methods.record(1, setback);
            assert!(!methods.contains(1));
        }
    }
}
