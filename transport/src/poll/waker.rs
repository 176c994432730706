//! Waking a poller from another thread: the protocol of `wake_state.rs`, with an eventfd to end the
//! poller's sleep.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::task::Wake;

use super::wake_state::WakeState;
use crate::error::Result;
use crate::sys::linux::poll::EventFd;

/// Ends a [`Poller`](crate::Poller)'s wait from any thread. Clones wake the same poller.
#[derive(Clone)]
pub struct Waker(Arc<WakerInner>);

struct WakerInner {
    state: WakeState<AtomicU8>,
    eventfd: Arc<EventFd>,
}

impl Wake for WakerInner {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.state.wake(|| self.eventfd.raise());
    }
}

impl Waker {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(Arc::new(WakerInner { state: WakeState::new(), eventfd: EventFd::new()? })))
    }

    /// A waker with a state of its own, which ends the same sleep.
    pub(super) fn sibling(&self) -> Self {
        Self(Arc::new(WakerInner { state: WakeState::new(), eventfd: self.0.eventfd.clone() }))
    }

    pub(super) fn to_std(&self) -> std::task::Waker {
        self.0.clone().into()
    }

    /// Makes the current wait return, or else the next. It never blocks, and several calls may count
    /// as one. What this thread did before the call is visible after that wait.
    pub fn wake(&self) {
        self.0.wake_by_ref();
    }

    /// The poller's sleep must watch this, and clear it when it is readable.
    pub(super) fn eventfd(&self) -> &EventFd {
        &self.0.eventfd
    }

    #[inline]
    pub(super) fn state(&self) -> &WakeState<AtomicU8> {
        &self.0.state
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waker").finish_non_exhaustive()
    }
}
