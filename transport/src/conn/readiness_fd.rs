//! The one file descriptor that an event loop of the user's own watches, for one half or for both.
//!
//! Invariant: the descriptor is readable while a half was ready when it was last armed, or has had an
//! event since.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};

use ringway_ring::Half;

use crate::error::Result;
use crate::sys::linux::poll::{Epoll, EventFd, WaitSet};
use crate::sys::lock;

/// An epoll instance, which stays the same while the halves' own file descriptors change.
pub(crate) struct ReadinessFd {
    epoll: Epoll,
    /// Always registered in `epoll`. Raising it makes `epoll` readable with no event from a back end.
    event_fd: Arc<EventFd>,
    state: Mutex<State>,
    /// Indexed by `Half`.
    wakers: [Waker; 2],
}

struct HalfWaker {
    readiness_fd: Weak<ReadinessFd>,
    half: Half,
}

impl Wake for HalfWaker {
    fn wake(self: Arc<Self>) {
        if let Some(readiness_fd) = self.readiness_fd.upgrade() {
            readiness_fd.wake(self.half);
        }
    }
}

#[derive(Default)]
struct State {
    /// Indexed by `Half`.
    halves: [HalfState; 2],
    /// The halves' file descriptors that are registered in the epoll instance.
    registered: WaitSet,
    /// Whether `ReadinessFd::event_fd` is raised.
    is_raised: bool,
}

/// What a half reported when it was last armed.
#[derive(Default)]
struct HalfState {
    waits: WaitSet,
    is_ready: bool,
    /// Whether it has been woken since its arming began.
    is_woken: bool,
}

impl ReadinessFd {
    /// The descriptor starts readable, so a loop that has not armed yet is woken to do so.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let epoll = Epoll::new()?;
        let event_fd = EventFd::new()?;
        epoll.add(&*event_fd, 0)?;
        event_fd.raise();
        let state = Mutex::new(State { is_raised: true, ..State::default() });
        Ok(Arc::new_cyclic(|this| {
            let waker = |half| Arc::new(HalfWaker { readiness_fd: this.clone(), half }).into();
            Self { epoll, event_fd, state, wakers: [Half::Send, Half::Receive].map(waker) }
        }))
    }

    /// Forgets the earlier wake-ups of `half`, which is about to be armed, and returns the waker for that.
    pub(super) fn fresh_waker(&self, half: Half) -> &Waker {
        lock(&self.state).halves[half as usize].is_woken = false;
        &self.wakers[half as usize]
    }

    /// Makes the descriptor readable until `half` is armed again.
    pub(super) fn wake(&self, half: Half) {
        let mut state = lock(&self.state);
        state.halves[half as usize].is_woken = true;
        state.is_raised = true;
        self.event_fd.raise();
    }

    /// Replaces the file descriptors and the readiness of `half`. An error leaves the descriptor readable.
    pub(crate) fn update(&self, half: Half, waits: WaitSet, is_ready: bool) -> Result<()> {
        let mut state = lock(&self.state);
        state.halves[half as usize].waits = waits;
        state.halves[half as usize].is_ready = is_ready;
        let mut wanted = state.halves[0].waits.clone();
        wanted.extend(&state.halves[1].waits);
        let updated = self.epoll.update(0, &mut state.registered, &wanted);
        let must_raise =
            updated.is_err() || state.halves.iter().any(|half| half.is_ready || half.is_woken);
        if must_raise {
            // Raise it even if it is raised already, which gives an edge-triggered loop its edge.
            self.event_fd.raise();
        } else if state.is_raised {
            self.event_fd.clear();
        }
        state.is_raised = must_raise;
        updated
    }
}

impl AsFd for ReadinessFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
