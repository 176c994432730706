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

/// How many calls go untimed after one that had to wait. Timing them all would add about 6% to their cost.
const UNTIMED_CALLS: u8 = 15;

/// Methods whose numbers differ by a multiple of this share a record.
const RECORDS: usize = 256;

/// The records are only hints, so accesses are relaxed and an update may be lost.
pub(super) struct QuickMethods([Record; RECORDS]);

#[derive(Default)]
struct Record {
    /// A quick call adds one, and a slow one takes one away for each `QUICK_POLL` that it took.
    score: AtomicU8,
    /// Counts down from `UNTIMED_CALLS`.
    untimed_calls: AtomicU8,
}

impl QuickMethods {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| Record::default()))
    }

    fn record_of(&self, method: u16) -> &Record {
        &self.0[usize::from(method) % RECORDS]
    }

    pub(super) fn contains(&self, method: u16) -> bool {
        self.record_of(method).score.load(Relaxed) >= QUICK_SCORE
    }

    /// Counts a call of a method that is not quick, and returns whether to time its first poll.
    pub(super) fn should_time(&self, method: u16) -> bool {
        let untimed_calls = &self.record_of(method).untimed_calls;
        let Some(left) = untimed_calls.load(Relaxed).checked_sub(1) else { return true };
        untimed_calls.store(left, Relaxed);
        false
    }

    /// Records a handler's first poll: how long it took to answer, or `None` if it has to wait.
    pub(super) fn record(&self, method: u16, time: Option<Duration>) {
        let Record { score, untimed_calls } = self.record_of(method);
        let old = score.load(Relaxed);
        let new = match time {
            Some(time) if time < QUICK_POLL => MAX_SCORE.min(old + 1),
            Some(time) => old.saturating_sub(time.div_duration_f32(QUICK_POLL) as u8),
            None => {
                untimed_calls.store(UNTIMED_CALLS, Relaxed);
                0
            }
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
            let untimed = (0..100).filter(|_| !methods.should_time(1)).count();
            assert_eq!(untimed, if setback.is_none() { UNTIMED_CALLS.into() } else { 0 });
        }
    }
}
