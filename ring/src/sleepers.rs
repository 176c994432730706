//! Sleep and wake for two halves that share one completion queue.
//!
//! A half sleeps on the queue's channel and on a signal of its own. All calls are made under one
//! lock. Invariant: while a half is listed, the queue is armed or an event waits in the channel; and
//! whoever reaps that half's news signals it.

use crate::WakeOn;

/// One half of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    /// The half that sends.
    Send = 0,
    /// The half that receives.
    Receive = 1,
}

/// Whom the completions of one reaping concern.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wakeups {
    /// The sending half may be able to go on.
    pub send: bool,
    /// Something came for the receiving half.
    pub receive: bool,
    /// It must wake even a half that wishes for urgent news alone.
    pub urgent: bool,
}

impl Wakeups {
    /// News that wakes everyone, such as the end of the connection.
    pub const ALL: Self = Self { send: true, receive: true, urgent: true };
}

/// A completion queue, its channel, and the two signals.
pub trait Completions {
    /// Empties the channel.
    fn take_events(&mut self);
    /// Asks for one event at the next completion. Those already in the queue raise none.
    fn request_event(&mut self, wake_on: WakeOn);
    /// Empties the queue, and records what it held for both halves.
    fn reap(&mut self) -> Wakeups;
    /// Raises or clears a half's own signal.
    fn signal(&mut self, half: Half, raised: bool);
}

/// Who is asleep, and whose signal is raised.
#[derive(Debug, Default)]
pub struct Sleepers {
    wake_on: [Option<WakeOn>; 2],
    raised: [bool; 2],
}

impl Sleepers {
    /// Lists `half` as asleep. The caller must look for work once more before it sleeps.
    pub fn arm(&mut self, queue: &mut impl Completions, half: Half, wake_on: WakeOn) {
        if core::mem::take(&mut self.raised[half as usize]) {
            queue.signal(half, false);
        }
        self.wake_on[half as usize] = Some(wake_on);
        // The event may have been the other half's, so the new request must serve it too.
        queue.take_events();
        let anything = self.wake_on.contains(&Some(WakeOn::Anything));
        queue.request_event(if anything { WakeOn::Anything } else { WakeOn::Urgent });
        self.reap(queue, Some(half));
    }

    /// Takes `half` off the list.
    pub fn disarm(&mut self, half: Half) {
        self.wake_on[half as usize] = None;
    }

    /// Reaps for both halves, and wakes those that sleep, except the one that calls.
    #[inline]
    pub fn reap(&mut self, queue: &mut impl Completions, caller: Option<Half>) {
        let news = queue.reap();
        if self.wake_on != [None, None] {
            self.announce(queue, news, caller);
        }
    }

    /// Wakes the sleepers whom `news` concerns, except the one that calls.
    #[cold]
    pub fn announce(&mut self, queue: &mut impl Completions, news: Wakeups, caller: Option<Half>) {
        for (half, concerned) in [(Half::Send, news.send), (Half::Receive, news.receive)] {
            let Some(wake_on) = self.wake_on[half as usize] else { continue };
            if concerned && caller != Some(half) && (news.urgent || wake_on == WakeOn::Anything) {
                self.disarm(half);
                self.raised[half as usize] = true;
                queue.signal(half, true);
            }
        }
    }
}
