//! Being watched by an event loop: what is ready, and which descriptors tell when more will be.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use ringway_ring::{Half, Sleep, WakeOn};

use super::wait::Blocking;
use super::{Rx, Tx};
use crate::error::Result;
use crate::sys::linux::poll::{Epoll, EventFd, WaitSet};
use crate::sys::lock;

/// A set of things to wait for, or of things that are ready. Combine them with `|`.
///
/// The end of a connection, orderly or not, makes everything ready: the next call reports it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Interest(u8);

impl Interest {
    /// Nothing.
    pub const NONE: Self = Self(0);
    /// A message can be received, a request accepted, or a connect finished.
    pub const READABLE: Self = Self(1);
    /// The send that was last refused would now succeed. If none was, a short one would.
    pub const WRITABLE: Self = Self(2);
    /// An urgent message waits, or the sender has stalled for lack of room.
    pub const URGENT: Self = Self(4);
    /// A pool buffer has come back since this was last reported.
    pub const COMPLETED: Self = Self(8);

    const RECEIVING: Self = Self(Self::READABLE.0 | Self::URGENT.0);
    const SENDING: Self = Self(Self::WRITABLE.0 | Self::COMPLETED.0);

    /// Whether the set has all of `other`.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether the set has nothing.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The set less `other`.
    #[inline]
    #[must_use]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// `one`, if it is in this set and `test` then holds.
    #[inline]
    pub(crate) fn select_if(self, one: Self, test: impl FnOnce() -> bool) -> Self {
        if self.contains(one) && test() { one } else { Self::NONE }
    }
}

impl BitOr for Interest {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Interest {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Interest {
    type Output = Self;

    #[inline]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl fmt::Debug for Interest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["READABLE", "WRITABLE", "URGENT", "COMPLETED"].into_iter().enumerate();
        let set: Vec<_> = names.filter(|(bit, _)| self.0 >> bit & 1 != 0).map(|(_, n)| n).collect();
        f.write_str(&if set.is_empty() { "NONE".into() } else { set.join(" | ") })
    }
}

/// The one interface under descriptors, the poller, the reactor and tokio. No call blocks.
pub(crate) trait EventSource {
    /// What is ready now, of `interest`. It arms nothing.
    fn ready(&mut self, interest: Interest) -> Interest;
    /// Arms, adds its descriptors to `waits`, and looks once more. If that finds nothing, one of the
    /// descriptors has an event by the time something of `interest` is ready. The arming is good for
    /// one wake-up, and until the next blocking call.
    fn park(&mut self, interest: Interest, waits: &mut WaitSet) -> Interest;
    /// Withdraws `park`, which spares the peer a needless wake-up.
    fn unpark(&mut self);
    /// Whether `ready` makes no system call, so that spinning on it beats a descriptor.
    fn is_cheap(&self) -> bool;
}

impl EventSource for Tx {
    #[inline]
    fn ready(&mut self, interest: Interest) -> Interest {
        interest.select_if(Interest::WRITABLE, || self.is_writable())
            | interest.select_if(Interest::COMPLETED, || self.has_new_returns())
    }

    fn park(&mut self, interest: Interest, waits: &mut WaitSet) -> Interest {
        if !(interest & Interest::SENDING).is_empty()
            && self.end.common.fork_generation.is_current()
        {
            self.sleeper().arm(Sleep::Polling, WakeOn::Anything);
            self.sleeper().add_wait_fds(waits);
        }
        self.ready(interest)
    }

    fn unpark(&mut self) {
        if self.end.common.fork_generation.is_current() {
            self.sleeper().disarm();
        }
    }

    fn is_cheap(&self) -> bool {
        self.end.properties().is_cheap_to_poll
    }
}

impl EventSource for Rx {
    #[inline]
    fn ready(&mut self, interest: Interest) -> Interest {
        // In this order: either look may reap, and urgent news makes it readable too.
        interest.select_if(Interest::URGENT, || self.has_urgent())
            | interest.select_if(Interest::READABLE, || self.is_readable())
    }

    fn park(&mut self, interest: Interest, waits: &mut WaitSet) -> Interest {
        if !(interest & Interest::RECEIVING).is_empty()
            && self.end.common.fork_generation.is_current()
        {
            let wake_on = if interest.contains(Interest::READABLE) {
                WakeOn::Anything
            } else {
                WakeOn::Urgent
            };
            self.sleeper().arm(Sleep::Polling, wake_on);
            self.sleeper().add_wait_fds(waits);
        }
        self.ready(interest)
    }

    fn unpark(&mut self) {
        if self.end.common.fork_generation.is_current() {
            self.sleeper().disarm();
        }
    }

    fn is_cheap(&self) -> bool {
        self.end.properties().is_cheap_to_poll
    }
}

/// The one descriptor that a user's event loop watches, for one half or for both. It is readable
/// while a half was ready when it was last armed, or has had an event since.
pub(crate) struct ReadinessFd {
    epoll: Epoll,
    nudge: Arc<EventFd>,
    state: Mutex<ReadinessFdState>,
}

#[derive(Default)]
struct ReadinessFdState {
    /// By `Half`: its descriptors, and whether it was ready.
    halves: [(WaitSet, bool); 2],
    watched: WaitSet,
    nudged: bool,
}

impl ReadinessFd {
    /// It starts readable, so a loop that has not armed yet is woken to do so.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let (epoll, nudge) = (Epoll::new()?, EventFd::new()?);
        epoll.add(&*nudge, 0)?;
        nudge.raise();
        let state = Mutex::new(ReadinessFdState { nudged: true, ..ReadinessFdState::default() });
        Ok(Arc::new(Self { epoll, nudge, state }))
    }

    /// Makes it readable until this half is shown again.
    fn nudge(&self, half: Half) {
        let mut state = lock(&self.state);
        (state.halves[half as usize].1, state.nudged) = (true, true);
        self.nudge.raise();
    }

    pub(crate) fn update(&self, half: Half, waits: WaitSet, ready: bool) -> Result<()> {
        let mut state = lock(&self.state);
        state.halves[half as usize] = (waits, ready);
        let mut wanted = state.halves[0].0.clone();
        wanted.extend(&state.halves[1].0);
        let updated = self.epoll.update(0, &mut state.watched, &wanted);
        let nudged = updated.is_err() || state.halves.iter().any(|(_, ready)| *ready);
        if nudged {
            // Every time, which gives an edge-triggered loop its edge.
            self.nudge.raise();
        } else if state.nudged {
            self.nudge.clear();
        }
        state.nudged = nudged;
        updated
    }
}

impl AsFd for ReadinessFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// A half's part in a beacon.
#[derive(Default)]
pub(crate) struct ArmState {
    pub(crate) readiness_fd: Option<Arc<ReadinessFd>>,
    /// What the user last armed.
    interest: Interest,
}

/// A half that a user's event loop can watch.
pub(crate) trait Armable: EventSource {
    const HALF: Half;

    fn arm_state(&mut self) -> &mut ArmState;

    fn readiness_fd(&mut self) -> Result<&Arc<ReadinessFd>> {
        let readiness_fd = &mut self.arm_state().readiness_fd;
        match readiness_fd {
            Some(readiness_fd) => Ok(readiness_fd),
            None => Ok(readiness_fd.insert(ReadinessFd::new()?)),
        }
    }

    fn arm(&mut self, interest: Interest) -> Result<Interest> {
        let readiness_fd = self.readiness_fd()?.clone();
        self.arm_state().interest = interest;
        let mut waits = WaitSet::default();
        let ready = self.park(interest, &mut waits);
        readiness_fd.update(Self::HALF, waits, !ready.is_empty())?;
        Ok(ready)
    }

    /// A `try_` call came back empty-handed. As on a socket, that is enough to be woken next time.
    #[inline]
    fn rearm(&mut self, refused: Interest) {
        if self.arm_state().readiness_fd.is_some() {
            let last = self.arm_state().interest;
            let urgent_only =
                last & Interest::RECEIVING == Interest::URGENT && Self::HALF == Half::Receive;
            // After an error the beacon is readable, and the user's own `arm` reports it.
            let _ = self.arm(if urgent_only { last } else { last | refused });
        }
    }

    /// Wakes the loop to arm again, if it had armed this half.
    fn nudge(&mut self) {
        let own = if Self::HALF == Half::Send { Interest::SENDING } else { Interest::RECEIVING };
        if let ArmState { readiness_fd: Some(readiness_fd), interest } = self.arm_state()
            && !(*interest & own).is_empty()
        {
            readiness_fd.nudge(Self::HALF);
        }
    }
}
