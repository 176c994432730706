//! The one file descriptor that an event loop of the user's own watches, for one half or for both.
//!
//! Invariant: the descriptor is readable while a half was ready when it was last armed, or has had an
//! event since.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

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
}

impl ReadinessFd {
    /// The descriptor starts readable, so a loop that has not armed yet is woken to do so.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let epoll = Epoll::new()?;
        let event_fd = EventFd::new()?;
        epoll.add(&*event_fd, 0)?;
        event_fd.raise();
        let state = Mutex::new(State { is_raised: true, ..State::default() });
        Ok(Arc::new(Self { epoll, event_fd, state }))
    }

    /// Makes the descriptor readable until the next `update` of `half`.
    pub(super) fn set_ready(&self, half: Half) {
        let mut state = lock(&self.state);
        state.halves[half as usize].is_ready = true;
        state.is_raised = true;
        self.event_fd.raise();
    }

    /// Replaces the file descriptors and the readiness of `half`. An error leaves the descriptor readable.
    pub(crate) fn update(&self, half: Half, waits: WaitSet, is_ready: bool) -> Result<()> {
        let mut state = lock(&self.state);
        state.halves[half as usize] = HalfState { waits, is_ready };
        let mut wanted = state.halves[0].waits.clone();
        wanted.extend(&state.halves[1].waits);
        let updated = self.epoll.update(0, &mut state.registered, &wanted);
        let must_raise = updated.is_err() || state.halves.iter().any(|half| half.is_ready);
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
