//! A connection's task on the background thread. It runs the back end's background work, checks delivery
//! after the sender has finished, and shuts the back end down. `close.rs` lists the steps of a close.
//!
//! Invariant: once the sender has finished, delivery goes on for as long as both processes live. The
//! linger time limits it only while a `close` call waits, or the process exits. A sender that has coalesced
//! sends may be far ahead of its peer, so the exit waits for it even if it has not finished.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::close::{CloseCall, CloseSnapshot};
use super::end::End;
use crate::backend::ExitProgress;
use crate::background::{Task, TaskStatus, is_exiting};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{WaitSet, earlier};

/// No file descriptor reports an acknowledgement, so delivery is checked on a timer. The interval is a
/// quarter of the time that delivery has made no progress, and at least this.
const MIN_CHECK_INTERVAL: Duration = Duration::from_micros(100);
/// The longest interval while a `close` call or the process's exit waits.
const MAX_CHECK_INTERVAL_WHILE_AWAITED: Duration = Duration::from_millis(50);
/// The longest interval while nobody waits.
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long an exit waits for an unfinished sender's peer that makes no progress, whatever the linger time.
/// It is also all that it waits for bytes that the kernel can deliver by itself.
const MIN_EXIT_STALL: Duration = Duration::from_millis(100);

/// After this many panics the task leaves its back end as it is. The first panic may come from any call,
/// which leaves two tries for `Driver::shut_down`.
const MAX_PANICS: u32 = 3;

pub(super) struct ConnTask {
    end: Arc<End>,
    /// The last measure of the driver's progress, and when it was first seen.
    progress: Option<(u64, Instant)>,
    /// When the linger time began to count.
    linger_start: Option<Instant>,
    is_shut_down: bool,
    panics: u32,
}

enum Delivery {
    Done(Result<()>),
    CheckAgainAt(Instant),
}

fn next_check(now: Instant, stalled_for: Duration, max_interval: Duration) -> Instant {
    now + (stalled_for / 4).clamp(MIN_CHECK_INTERVAL, max_interval)
}

impl ConnTask {
    pub(super) fn new(end: Arc<End>) -> Self {
        Self { end, progress: None, linger_start: None, is_shut_down: false, panics: 0 }
    }

    /// Checks whether the peer can read all that was sent. Fails the connection if the linger time or the
    /// deadline of `call` has run out.
    fn check_delivery(&mut self, call: &CloseCall) -> Delivery {
        let now = Instant::now();
        if self.end.common.fault().is_some() {
            return Delivery::Done(self.outcome());
        }
        let Some(progress) = self.end.driver.delivery_progress() else {
            return Delivery::Done(self.outcome());
        };
        let last_progress_at = self.record_progress(progress, now);
        let check_again = |stalled_for, max_interval| {
            Delivery::CheckAgainAt(next_check(now, stalled_for, max_interval))
        };

        let is_awaited = matches!(call, CloseCall::Waiting { .. }) || is_exiting();
        if !is_awaited {
            self.linger_start = None;
            return check_again(now - last_progress_at, MAX_CHECK_INTERVAL);
        }
        let linger_start = *self.linger_start.get_or_insert(now);
        let stalled_for = now - last_progress_at.max(linger_start);
        let has_timed_out =
            matches!(call, CloseCall::Waiting { deadline: Some(deadline) } if *deadline <= now);
        if stalled_for < self.end.linger && !has_timed_out {
            return check_again(stalled_for, MAX_CHECK_INTERVAL_WHILE_AWAITED);
        }
        let text = format!(
            "closed with messages undelivered: the peer took nothing for {stalled_for:.1?} \
             (Config::linger is {:?})",
            self.end.linger
        );
        self.end.common.fail(Error::new(ErrorKind::Undelivered, text));
        Delivery::Done(self.outcome())
    }

    /// When `progress` was first seen.
    fn record_progress(&mut self, progress: u64, now: Instant) -> Instant {
        let first_seen = match self.progress {
            Some((known, first_seen)) if known == progress => first_seen,
            _ => now,
        };
        self.progress = Some((progress, first_seen));
        first_seen
    }

    /// For a sender that has not finished: returns when to check again whether the exit may go ahead, or
    /// `None` if it may now. Giving up must not fail the connection, since that would drop what the kernel
    /// can still deliver.
    fn check_exit(&mut self) -> Option<Instant> {
        let ExitProgress { progress, needs_process } = self.end.driver.exit_progress()?;
        let now = Instant::now();
        let stalled_for = now - self.record_progress(progress, now);
        let max_stall =
            if needs_process { self.end.linger.max(MIN_EXIT_STALL) } else { MIN_EXIT_STALL };
        let next_check = next_check(now, stalled_for, MAX_CHECK_INTERVAL_WHILE_AWAITED);
        (stalled_for < max_stall).then_some(next_check)
    }

    /// The connection's fault, if any. A peer that has closed in order wants no more messages, so losing
    /// that peer, or failing to deliver to it, is no error.
    fn outcome(&self) -> Result<()> {
        let common = &self.end.common;
        let Some(fault) = common.fault() else { return Ok(()) };
        let is_harmless = common.has_peer_stopped()
            && matches!(fault.kind(), ErrorKind::PeerLost | ErrorKind::Undelivered);
        if is_harmless { Ok(()) } else { Err(fault.clone()) }
    }
}

impl Task for ConnTask {
    fn run(&mut self, waits: &mut WaitSet) -> TaskStatus {
        let end = self.end.clone();
        let CloseSnapshot { closed, call, has_outcome } = end.close_state.snapshot();
        let mut is_fully_closed = closed.both() && has_outcome;
        let mut deadline = None;
        if !is_fully_closed && end.common.fault().is_none() {
            deadline = end.driver.run_background(waits);
        }

        if end.common.holds_exit() {
            // A sender that has finished holds the exit through `CloseState`.
            if closed.send || end.common.fault().is_some() {
                end.common.release_exit();
            } else if is_exiting() {
                match self.check_exit() {
                    Some(time) => deadline = earlier(deadline, Some(time)),
                    None => end.common.release_exit(),
                }
            }
        }

        let mut new_outcome = None;
        if closed.send && !has_outcome {
            match self.check_delivery(&call) {
                Delivery::Done(outcome) => {
                    new_outcome = Some(outcome);
                    is_fully_closed = closed.both();
                }
                Delivery::CheckAgainAt(time) => deadline = earlier(deadline, Some(time)),
            }
        }

        if is_fully_closed || end.common.fault().is_some() {
            *waits = WaitSet::default();
            // A fault that came after `check_delivery` has scheduled this task again, so the next check
            // needs no deadline.
            deadline = None;
            if !self.is_shut_down {
                match end.shut_down(waits) {
                    TaskStatus::Wait(next_run) => deadline = next_run,
                    TaskStatus::Done => self.is_shut_down = true,
                }
            }
        }

        if self.is_shut_down {
            end.finish_shutdown();
        }

        // Publish last, so that the device's resources are free by the time `close` returns.
        if let Some(outcome) = new_outcome {
            let is_published = end.close_state.publish(closed, outcome);
            if is_published {
                self.progress = None;
                self.linger_start = None;
            }
        }
        if is_fully_closed && self.is_shut_down {
            TaskStatus::Done
        } else {
            TaskStatus::Wait(deadline)
        }
    }

    /// Fails the connection. The next run then calls the back end only to shut it down, and publishes the
    /// outcome that `close` and the process's exit wait for.
    fn handle_panic(&mut self, error: Error) -> TaskStatus {
        self.end.common.fail(error);
        self.panics += 1;
        if self.panics >= MAX_PANICS {
            self.is_shut_down = true;
        }
        TaskStatus::Wait(Some(Instant::now()))
    }
}

#[cfg(test)]
mod tests;
