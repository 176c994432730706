//! How any number of blocking calls sleep on one completion channel, with one eventfd between them.
//!
//! It is the leader/followers pattern. The leader sleeps on the channel and the eventfd, and the followers
//! sleep until the leader wakes. Then all of them check for work, and one becomes the next leader.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Wake;
use std::time::Instant;

use super::wake_slot::WakeSlot;
use crate::error::Result;
use crate::sys::linux::poll::{EventFd, READABLE, SharedFd, WaitSet, remaining};
use crate::sys::lock;
use crate::sys::verbs::channel::CompletionChannel;
use crate::sys::verbs::cm::CmId;

/// As a waker, it ends the sleep of all its callers.
pub(crate) struct ChannelWait {
    channel_fd: SharedFd,
    eventfd: Arc<EventFd>,
    state: Mutex<State>,
    leader_woke: Condvar,
}

#[derive(Default)]
struct State {
    has_leader: bool,
    followers: usize,
    /// Whether the eventfd is raised. It is only while there is a leader.
    is_raised: bool,
}

impl ChannelWait {
    /// Makes a completion channel on the device of `id`, and the means to sleep on it.
    pub(crate) fn with_new_channel(id: &Arc<CmId>) -> Result<(Arc<Self>, Arc<CompletionChannel>)> {
        let eventfd = EventFd::new()?;
        let channel = CompletionChannel::new(id, &eventfd)?;
        let wait = Self {
            channel_fd: channel.fd().clone(),
            eventfd,
            state: Mutex::default(),
            leader_woke: Condvar::new(),
        };
        Ok((Arc::new(wait), channel))
    }

    pub(crate) fn add_channel_fd(&self, waits: &mut WaitSet) {
        waits.add(self.channel_fd.clone(), READABLE);
    }

    /// Sleeps until the channel has an event, `slot` is woken or the deadline comes. `slot` has been armed
    /// with this as its waker. It may return sooner.
    pub(crate) fn block(&self, slot: &WakeSlot, deadline: Option<Instant>) {
        let mut state = lock(&self.state);
        // A wake-up that this does not see takes the lock later, and finds a leader.
        if !slot.is_armed() {
            return;
        }
        if state.has_leader {
            state.followers += 1;
            let timeout = remaining(deadline).unwrap_or(std::time::Duration::MAX);
            let woken = self.leader_woke.wait_timeout(state, timeout);
            woken.unwrap_or_else(PoisonError::into_inner).0.followers -= 1;
            return;
        }
        state.has_leader = true;
        drop(state);

        let mut waits = WaitSet::default();
        self.add_channel_fd(&mut waits);
        waits.add(self.eventfd.clone(), READABLE);
        waits.wait(deadline);

        let mut state = lock(&self.state);
        state.has_leader = false;
        if std::mem::take(&mut state.is_raised) {
            self.eventfd.clear();
        }
        if state.followers > 0 {
            self.leader_woke.notify_all();
        }
    }
}

impl Wake for ChannelWait {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if state.has_leader && !state.is_raised {
            state.is_raised = true;
            self.eventfd.raise();
        }
    }
}
