//! The state of closing, which the application's threads share with the connection's background task.
//!
//! 1. `Tx::finish` and `Rx::stop` each tell the back end, and then call `close_half`.
//! 2. Once the sending half is closed, the task (`task.rs`) checks delivery until it has an outcome.
//! 3. A `close` call starts the linger time with `begin`, and then waits or polls for that outcome.
//! 4. Once both halves are closed and the outcome is known, the task shuts the back end down.
//!
//! Invariant: the process's exit is held from the sending half's close until an outcome is published.

use std::sync::{Condvar, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::Instant;

use ringway_ring::Half;

use crate::background::{ExitHold, TaskHandle, wake};
use crate::error::Result;
use crate::sys::lock;

#[derive(Default)]
pub(super) struct CloseState {
    inner: Mutex<Inner>,
    /// Notified whenever an outcome is published, and for an interrupt.
    changed: Condvar,
}

#[derive(Default)]
struct Inner {
    closed: ClosedHalves,
    call: CloseCall,
    /// Whether all that was sent has been delivered. The close of a further half resets it.
    outcome: Option<Result<()>>,
    /// The waker of the last `poll_outcome`.
    waker: Option<Waker>,
    exit_hold: Option<ExitHold>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct ClosedHalves {
    pub(super) send: bool,
    receive: bool,
}

impl ClosedHalves {
    pub(super) fn both(self) -> bool {
        self.send && self.receive
    }
}

/// How far the application's `close` call has come.
#[derive(Clone, Default)]
pub(super) enum CloseCall {
    #[default]
    NotCalled,
    /// `deadline` is the call's own, from its timeout.
    Waiting { deadline: Option<Instant> },
    /// The call's outcome. It stays even if the other half closes before the caller has seen it.
    Done(Result<()>),
}

/// The state as the background task finds it at the start of a run.
pub(super) struct CloseSnapshot {
    pub(super) closed: ClosedHalves,
    pub(super) call: CloseCall,
    pub(super) has_outcome: bool,
}

impl CloseState {
    /// Records that `half` will make no more calls to the back end.
    pub(super) fn close_half(&self, half: Half, task_handle: &TaskHandle) {
        let mut inner = lock(&self.inner);
        match half {
            Half::Send => inner.closed.send = true,
            Half::Receive => inner.closed.receive = true,
        }
        if inner.closed.send {
            inner.outcome = None;
            inner.exit_hold.get_or_insert_with(|| ExitHold::new(task_handle));
        }
        task_handle.schedule();
    }

    /// Records that a `close` call waits for the outcome, until `deadline` at the latest.
    pub(super) fn begin(&self, deadline: Option<Instant>, task_handle: &TaskHandle) {
        let mut inner = lock(&self.inner);
        inner.call = match &inner.outcome {
            Some(outcome) => CloseCall::Done(outcome.clone()),
            None => CloseCall::Waiting { deadline },
        };
        task_handle.schedule();
    }

    /// Polls for the outcome, after `begin`.
    pub(super) fn poll_outcome(&self, waker: &Waker) -> Poll<Result<()>> {
        // The background thread takes this lock, so wakers are cloned and dropped outside it.
        let waker = waker.clone();
        let mut inner = lock(&self.inner);
        if let CloseCall::Done(outcome) = &inner.call {
            return Poll::Ready(outcome.clone());
        }
        let earlier_waker = inner.waker.replace(waker);
        drop(inner);
        drop(earlier_waker);
        Poll::Pending
    }

    /// Blocks for the outcome, after `begin`. Returns `None` if `is_interrupted` holds first.
    pub(super) fn wait_for_outcome(&self, is_interrupted: impl Fn() -> bool) -> Option<Result<()>> {
        let mut inner = lock(&self.inner);
        loop {
            if let CloseCall::Done(outcome) = &inner.call {
                return Some(outcome.clone());
            }
            if is_interrupted() {
                return None;
            }
            inner = self.changed.wait(inner).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Has `wait_for_outcome` check `is_interrupted` again.
    pub(super) fn wake_caller(&self) {
        if matches!(lock(&self.inner).call, CloseCall::Waiting { .. }) {
            self.changed.notify_all();
        }
    }

    /// Undoes `begin`, so that neither the linger time nor the call's deadline limits delivery.
    pub(super) fn cancel_call(&self) {
        lock(&self.inner).call = CloseCall::NotCalled;
    }

    pub(super) fn snapshot(&self) -> CloseSnapshot {
        let inner = lock(&self.inner);
        let has_outcome = inner.outcome.is_some();
        CloseSnapshot { closed: inner.closed, call: inner.call.clone(), has_outcome }
    }

    /// Publishes the outcome that was found while the halves in `closed` were closed, and wakes the
    /// caller of `close`. Returns false, and does nothing, if another half has closed since.
    pub(super) fn publish(&self, closed: ClosedHalves, outcome: Result<()>) -> bool {
        let mut inner = lock(&self.inner);
        if inner.closed != closed {
            return false;
        }
        if matches!(inner.call, CloseCall::Waiting { .. }) {
            inner.call = CloseCall::Done(outcome.clone());
        }
        inner.outcome = Some(outcome);
        inner.exit_hold = None;
        let waker = inner.waker.take();
        drop(inner);
        self.changed.notify_all();
        if let Some(waker) = waker {
            wake(waker);
        }
        true
    }

    #[cfg(test)]
    pub(super) fn holds_exit(&self) -> bool {
        lock(&self.inner).exit_hold.is_some()
    }
}
