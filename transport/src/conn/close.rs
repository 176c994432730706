//! Seeing a connection out, on the background thread.
//!
//! Invariant: once the sender has finished, delivery goes on for as long as both processes live.
//! Only a waiting `close`, or the process's exit, puts the linger time on it.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ringway_ring::Half;

use super::End;
use crate::background::{ExitHold, Task, TaskStatus, is_exiting, wake};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{WaitSet, earlier};
use crate::sys::lock;

/// No descriptor tells of an acknowledgement, so delivery is looked at after a quarter of the time
/// that it has taken so far, within these bounds.
const FIRST_LOOK: Duration = Duration::from_micros(100);
const LOOK_WHILE_AWAITED: Duration = Duration::from_millis(50);
const LOOK_OTHERWISE: Duration = Duration::from_secs(1);
/// How often a task may panic before its back end is left as it is. The first may be anywhere, which
/// leaves two tries to hang up.
const MAX_PANICS: u32 = 3;

#[derive(Default)]
pub(super) struct Ending {
    state: Mutex<State>,
    settled: Condvar,
}

#[derive(Default)]
struct State {
    /// Which halves are closed, by `Half`.
    closed: [bool; 2],
    close: Close,
    /// Whether what has been closed so far was delivered.
    outcome: Option<Result<()>>,
    waker: Option<Waker>,
    hold: Option<ExitHold>,
}

/// How far the application's `close` has come.
#[derive(Clone, Default)]
enum Close {
    #[default]
    NotCalled,
    /// With its own deadline, if it has one.
    Waiting(Option<Instant>),
    /// Its outcome, which stays when the other half closes before the caller has seen it.
    Done(Result<()>),
}

impl End {
    /// A half has said its last to the back end.
    pub(super) fn close_half(&self, half: Half) {
        let mut state = lock(&self.ending.state);
        state.closed[half as usize] = true;
        if state.closed[Half::Send as usize] {
            state.outcome = None;
            state.hold.get_or_insert_with(|| ExitHold::new(&self.common.task_handle));
        }
        self.common.task_handle.schedule();
    }

    /// Puts the linger time on delivery, after the sender has finished. `timeout` bounds it further.
    pub(crate) fn begin_close(&self, timeout: Option<Duration>) -> Result<()> {
        self.common.fork_generation.check()?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut state = lock(&self.ending.state);
        state.close = state.outcome.clone().map_or(Close::Waiting(deadline), Close::Done);
        self.common.task_handle.schedule();
        Ok(())
    }

    /// The outcome, after `begin_close`.
    pub(crate) fn poll_close(&self, waker: &Waker) -> Poll<Result<()>> {
        // The background thread takes this lock, so wakers are cloned and dropped outside it.
        let waker = waker.clone();
        let mut state = lock(&self.ending.state);
        if let Close::Done(outcome) = &state.close {
            return Poll::Ready(outcome.clone());
        }
        let earlier_waker = state.waker.replace(waker);
        drop(state);
        drop(earlier_waker);
        Poll::Pending
    }

    pub(crate) fn close(&self, timeout: Option<Duration>) -> Result<()> {
        self.begin_close(timeout)?;
        let mut state = lock(&self.ending.state);
        loop {
            if let Close::Done(outcome) = &state.close {
                return outcome.clone();
            }
            state = self.ending.settled.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// A connection's background task.
pub(super) struct ConnTask {
    end: Arc<End>,
    /// The back end's progress, and when it last changed.
    progress: Option<(u64, Instant)>,
    /// When the linger time began to count.
    lingering: Option<Instant>,
    hung_up: bool,
    panics: u32,
}

impl ConnTask {
    pub(super) fn new(end: Arc<End>) -> Self {
        Self { end, progress: None, lingering: None, hung_up: false, panics: 0 }
    }

    /// The outcome, or when to look again.
    fn look_at_delivery(&mut self, close: &Close) -> Result<Result<()>, Instant> {
        let (common, now) = (&self.end.common, Instant::now());
        let undelivered =
            common.fault().is_none().then(|| self.end.driver.delivery_progress()).flatten();
        let Some(progress) = undelivered else { return Ok(self.outcome()) };
        self.progress = self.progress.filter(|(known, _)| *known == progress);
        let (_, since) = *self.progress.get_or_insert((progress, now));
        if !matches!(close, Close::Waiting(_)) && !is_exiting() {
            return Err(now + ((now - since) / 4).clamp(FIRST_LOOK, LOOK_OTHERWISE));
        }
        let still = now - since.max(*self.lingering.get_or_insert(now));
        let timed_out = matches!(close, Close::Waiting(Some(deadline)) if *deadline <= now);
        if still < self.end.linger && !timed_out {
            return Err(now + (still / 4).clamp(FIRST_LOOK, LOOK_WHILE_AWAITED));
        }
        let text = format!(
            "closed with messages undelivered: the peer took nothing for {still:.1?} \
             (Config::linger is {:?})",
            self.end.linger
        );
        common.fail(Error::new(ErrorKind::Undelivered, text));
        Ok(self.outcome())
    }

    /// A peer that has closed in order wants nothing more, so nothing is owed to it.
    fn outcome(&self) -> Result<()> {
        let common = &self.end.common;
        let excused = |fault: &Error| {
            common.has_peer_stopped()
                && matches!(fault.kind(), ErrorKind::PeerLost | ErrorKind::Undelivered)
        };
        common.fault().filter(|fault| !excused(fault)).cloned().map_or(Ok(()), Err)
    }

    /// Publishes an outcome, unless another half has closed since it was found.
    fn settle(&mut self, closed: [bool; 2], outcome: Result<()>) {
        let mut state = lock(&self.end.ending.state);
        if state.closed == closed {
            if matches!(state.close, Close::Waiting(_)) {
                state.close = Close::Done(outcome.clone());
            }
            state.outcome = Some(outcome);
            state.hold = None;
            (self.progress, self.lingering) = (None, None);
            let waker = state.waker.take();
            drop(state);
            self.end.ending.settled.notify_all();
            if let Some(waker) = waker {
                wake(waker);
            }
        }
    }
}

impl Task for ConnTask {
    fn run(&mut self, waits: &mut WaitSet) -> TaskStatus {
        let end = self.end.clone();
        let (closed, close, settled) = {
            let state = lock(&end.ending.state);
            (state.closed, state.close.clone(), state.outcome.is_some())
        };
        let mut over = closed == [true; 2] && settled;
        let (mut deadline, mut outcome) = (None, None);
        if !over && end.common.fault().is_none() {
            deadline = end.driver.run_background(waits);
        }
        if closed[Half::Send as usize] && !settled {
            match self.look_at_delivery(&close) {
                Ok(found) => (outcome, over) = (Some(found), closed == [true; 2]),
                Err(again) => deadline = earlier(deadline, Some(again)),
            }
        }
        if over || end.common.fault().is_some() {
            *waits = WaitSet::default();
            // A fault that came after the look above has kicked us, so no deadline is needed for it.
            deadline = None;
            if !self.hung_up {
                match end.driver.shut_down(waits) {
                    TaskStatus::Wait(again) => deadline = again,
                    TaskStatus::Done => self.hung_up = true,
                }
            }
        }
        // Last, so that the device's resources are free by the time `close` returns.
        if let Some(outcome) = outcome {
            self.settle(closed, outcome);
        }
        if over && self.hung_up { TaskStatus::Done } else { TaskStatus::Wait(deadline) }
    }

    /// With the connection failed, the next run asks nothing of the back end but to hang up, and then
    /// gives `close` and the exit their outcome.
    fn handle_panic(&mut self, error: Error) -> TaskStatus {
        self.end.common.fail(error);
        self.panics += 1;
        self.hung_up |= self.panics >= MAX_PANICS;
        TaskStatus::Wait(Some(Instant::now()))
    }
}

#[cfg(test)]
mod tests;
