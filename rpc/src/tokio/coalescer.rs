//! Decides which of an async client's calls share a flush.
//!
//! Replies that arrive together wake their callers together, and those callers are likely to call again.
//! So a call is left unflushed while other woken callers are yet to run.
//!
//! The later calls of a burst, with no reply in between, go as plain sends, which the transport coalesces.
//! Their caller may go on to compute for long, and only the transport can flush without the runtime.
//! Any other call is flushed at once.
//!
//! Invariant: while a call is unflushed the driver task is scheduled, so no call depends on another caller.

use super::wait::now;
use crate::time_slice::TimeSlice;

/// How many turns the driver waits for another call. On a thread of its own it takes about one a
/// microsecond, and a caller on another thread may need a few to get the client's lock.
const MAX_IDLE_TURNS: u32 = 16;

/// The calls at the start of a burst that are flushed one by one, so that a few calls cost no turn of
/// the driver.
const CALLS_BEFORE_BURST: usize = 2;

#[derive(Default)]
pub(super) struct Coalescer {
    /// The callers that have been woken, and have not taken their results yet.
    woken_callers: usize,
    /// Each unflushed call is a step.
    unflushed: TimeSlice,
    /// The turns that the driver has taken since the last unflushed call was started.
    idle_turns: u32,
    /// The calls since the driver's last turn that found no woken callers.
    burst_calls: usize,
}

impl Coalescer {
    pub(super) fn add_woken_callers(&mut self, count: usize) {
        self.woken_callers += count;
    }

    pub(super) fn remove_woken_caller(&mut self) {
        self.woken_callers = self.woken_callers.saturating_sub(1);
    }

    /// Counts a call that is about to start, and returns whether it should go as a plain send.
    pub(super) fn add_to_burst(&mut self) -> bool {
        if self.woken_callers > 0 || self.has_unflushed_calls() {
            return false;
        }
        self.burst_calls += 1;
        self.is_in_burst()
    }

    /// Whether the transport may have deferred calls, which the driver should flush.
    pub(super) fn is_in_burst(&self) -> bool {
        self.burst_calls > CALLS_BEFORE_BURST
    }

    /// The driver calls this in each turn. Returns whether there was a burst.
    pub(super) fn end_burst(&mut self) -> bool {
        let was_in_burst = self.is_in_burst();
        self.burst_calls = 0;
        was_in_burst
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
        self.unflushed.add_step(now)
    }

    /// Whether the driver, which asks once in each turn while calls are unflushed, may leave them so.
    pub(super) fn expects_more_calls(&mut self) -> bool {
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
        self.unflushed = TimeSlice::default();
    }
}
