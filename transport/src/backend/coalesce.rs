//! Send coalescing: a back end may *defer* the frames of a plain send, so that later ones share their write
//! or post. Each back end decides when that pays. This file has what keeps deferring safe.
//!
//! Invariants: deferred frames can be transmitted at any time, by any thread, with no help from the peer.
//! While any are deferred, the connection's background task is due within `FlushTimer::delay`, and holds the
//! exit.

use std::time::{Duration, Instant};

use super::common::CommonState;
use crate::sys::linux::speed::scaled;

/// The usual time from the last send until the background thread is woken for what is deferred.
const USUAL_DELAY: Duration = Duration::from_micros(100);

/// How soon the frames of a flush must leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transmit {
    /// They may be deferred.
    Soon,
    /// At once, behind any that are deferred.
    Now,
    /// Like `Now`, and they wake a receiver that sleeps through ordinary messages.
    Urgent,
}

/// What an exit is still waiting for, on a connection whose sender has not finished.
pub(crate) struct ExitProgress {
    /// A number that changes whenever delivery makes progress.
    pub(crate) progress: u64,
    /// Whether messages would be lost if the process ended now. If not, they would be lost only if the
    /// peer sent something afterwards.
    pub(crate) needs_process: bool,
}

/// One sending half's timer for its deferred frames. The lock that guards those frames guards it too.
pub(super) struct FlushTimer {
    is_enabled: bool,
    /// `USUAL_DELAY` on this machine, times `delay_factor`.
    delay: Duration,
    delay_factor: u32,
    /// When the background task will run. It is `None` if the task has run since the timer was last set.
    deadline: Option<Instant>,
}

impl FlushTimer {
    pub(super) fn new(common: &CommonState) -> Self {
        Self {
            is_enabled: common.coalesces_sends,
            delay: scaled(USUAL_DELAY),
            delay_factor: 1,
            deadline: None,
        }
    }

    /// Has the timer be set for `factor` times the usual delay from now on.
    #[inline]
    pub(super) fn set_delay_factor(&mut self, factor: u32) {
        if factor != self.delay_factor {
            if factor < self.delay_factor {
                // `start` then brings the task forward.
                self.deadline = None;
            }
            self.delay_factor = factor;
            self.delay = scaled(USUAL_DELAY) * factor;
        }
    }

    /// Call this before deferring frames. Returns false if they must be transmitted at once.
    #[inline]
    pub(super) fn start(&mut self, common: &CommonState) -> bool {
        if self.deadline.is_none() && self.is_enabled {
            self.is_enabled = common.hold_exit();
            if self.is_enabled {
                self.set(common, Instant::now());
            }
        }
        self.is_enabled
    }

    /// The sender is still sending at `now`. Keeps the background thread from waking for frames that the
    /// sender will transmit itself. Setting the timer is a system call, so it is done once in half the delay.
    #[inline]
    pub(super) fn postpone(&mut self, common: &CommonState, now: Instant) {
        if self.deadline.is_some_and(|deadline| deadline < now + self.delay / 2) {
            self.set(common, now);
        }
    }

    fn set(&mut self, common: &CommonState, now: Instant) {
        let deadline = now + self.delay;
        self.deadline = Some(deadline);
        common.task_handle.schedule_at(deadline);
    }

    /// When the background task is due. It changes whenever the timer is set.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The background task calls this whenever it runs, and transmits what is deferred.
    pub(super) fn reset(&mut self) {
        self.deadline = None;
    }

    /// Makes `start` return false from now on.
    pub(super) fn disable(&mut self) {
        self.is_enabled = false;
    }
}
