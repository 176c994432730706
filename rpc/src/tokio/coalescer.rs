//! Decides which of an async client's calls share a flush.
//!
//! Replies that arrive together wake their callers together, and those callers are likely to call again.
//! So a call is left unflushed while other woken callers are yet to run. Any other call is flushed at once.
//!
//! Invariant: while a call is unflushed the driver task is scheduled, so no call depends on another caller.

use super::time_slice::TimeSlice;

/// How many turns the driver waits for another call. On a thread of its own it takes about one a
/// microsecond, and a caller on another thread may need a few to get the client's lock.
const MAX_IDLE_TURNS: u32 = 16;

#[derive(Default)]
pub(super) struct Coalescer {
    /// The callers that have been woken, and have not taken their results yet.
    woken_callers: usize,
    /// Each unflushed call is a step.
    unflushed: TimeSlice,
    /// The turns that the driver has taken since the last unflushed call was started.
    idle_turns: u32,
}

impl Coalescer {
    pub(super) fn add_woken_callers(&mut self, count: usize) {
        self.woken_callers += count;
    }

    pub(super) fn remove_woken_caller(&mut self) {
        self.woken_callers = self.woken_callers.saturating_sub(1);
    }

    /// Counts a call that has been written to the connection, and returns whether its flush may wait.
    /// `sent_calls` is the number of calls that wait for a reply, flushed or not.
    pub(super) fn add_call(&mut self, sent_calls: usize) -> bool {
        // With half of the calls at each end, the client and the server work at the same time.
        let has_half = 2 * (self.unflushed.steps() + 1) >= sent_calls + self.woken_callers;
        if self.woken_callers == 0 || has_half {
            return false;
        }
        self.idle_turns = 0;
        self.unflushed.add_step()
    }

    /// Whether the driver, which calls this once in each turn, may leave the flush to its next turn.
    pub(super) fn expects_more_calls(&mut self) -> bool {
        if !self.has_unflushed_calls() {
            return false;
        }
        self.idle_turns += 1;
        if self.idle_turns > MAX_IDLE_TURNS {
            // The callers that are left may never run, and later calls must not wait for them.
            self.woken_callers = 0;
        }
        self.woken_callers > 0
    }

    pub(super) fn has_unflushed_calls(&self) -> bool {
        self.unflushed.steps() > 0
    }

    pub(super) fn record_flush(&mut self) {
        *self = Self { woken_callers: self.woken_callers, ..Self::default() };
    }
}
