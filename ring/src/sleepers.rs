//! Sleep and wake for two halves that share one completion queue.
//!
//! A half sleeps on the completion channel and on a signal of its own, such as an eventfd. All calls
//! are made under one lock.
//!
//! Invariant: while a half is armed, either the completion queue is armed or an event waits in the
//! channel. Whoever polls a completion for a sleeping half raises that half's signal.

use core::fmt;

use crate::WakeOn;

/// One half of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    /// The half that sends.
    Send = 0,
    /// The half that receives.
    Receive = 1,
}

/// Which halves to wake, after one poll of the completion queue.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Wakeups {
    /// The sending half may be able to make progress.
    pub send: bool,
    /// Something arrived for the receiving half.
    pub receive: bool,
    /// Wake even a half that sleeps with [`WakeOn::Urgent`].
    pub urgent: bool,
}

impl Wakeups {
    /// Wakes every sleeper, as the end of the connection must.
    pub const ALL: Self = Self { send: true, receive: true, urgent: true };
}

// The output keeps the names of release 0.1.0.
impl fmt::Debug for Wakeups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("News")
            .field("send", &self.send)
            .field("receive", &self.receive)
            .field("urgent", &self.urgent)
            .finish()
    }
}

/// A completion queue, its completion channel, and the signal of each half.
pub trait Completions {
    /// Empties the completion channel.
    fn take_events(&mut self);
    /// Arms the queue for one event at the next completion, as `ibv_req_notify_cq` does.
    /// Completions that are already in the queue raise no event.
    fn request_event(&mut self, wake_on: WakeOn);
    /// Polls the queue until it is empty, and records the completions of both halves.
    fn reap(&mut self) -> Wakeups;
    /// Raises the signal of `half` if `raised` is true, and clears it otherwise.
    fn signal(&mut self, half: Half, raised: bool);
}

/// Which halves are asleep, and whose signal is raised.
#[derive(Default)]
pub struct Sleepers {
    /// For each `Half`: what it is armed for, or `None` while it is awake.
    wake_on: [Option<WakeOn>; 2],
    /// For each `Half`: whether its signal has been raised and not yet cleared.
    raised: [bool; 2],
}

// The output keeps the names of release 0.1.0.
impl fmt::Debug for Sleepers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sleepers")
            .field("wishes", &self.wake_on)
            .field("raised", &self.raised)
            .finish()
    }
}

impl Sleepers {
    /// Records that `half` is about to sleep. The caller must check for work once more before it
    /// sleeps.
    pub fn arm(&mut self, queue: &mut impl Completions, half: Half, wake_on: WakeOn) {
        if self.raised[half as usize] {
            self.raised[half as usize] = false;
            queue.signal(half, false);
        }
        self.wake_on[half as usize] = Some(wake_on);
        // An event taken here may have been meant for the other half, so the queue is armed again
        // for what either half wants.
        queue.take_events();
        let wants_anything = self.wake_on.contains(&Some(WakeOn::Anything));
        queue.request_event(if wants_anything { WakeOn::Anything } else { WakeOn::Urgent });
        self.reap(queue, Some(half));
    }

    /// Records that `half` is awake.
    pub fn disarm(&mut self, half: Half) {
        self.wake_on[half as usize] = None;
    }

    /// Polls the completion queue for both halves, and wakes those that sleep, except `caller`.
    #[inline]
    pub fn reap(&mut self, queue: &mut impl Completions, caller: Option<Half>) {
        let wakeups = queue.reap();
        if self.wake_on != [None, None] {
            self.announce(queue, wakeups, caller);
        }
    }

    /// Wakes the sleeping halves that `wakeups` names, except `caller`.
    #[cold]
    pub fn announce(
        &mut self,
        queue: &mut impl Completions,
        wakeups: Wakeups,
        caller: Option<Half>,
    ) {
        for (half, has_work) in [(Half::Send, wakeups.send), (Half::Receive, wakeups.receive)] {
            let Some(wake_on) = self.wake_on[half as usize] else { continue };
            let is_wanted = wakeups.urgent || wake_on == WakeOn::Anything;
            if has_work && caller != Some(half) && is_wanted {
                self.disarm(half);
                self.raised[half as usize] = true;
                queue.signal(half, true);
            }
        }
    }
}
