//! Waking a poller from another thread, with a system call only if it sleeps.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::error::Result;
use crate::sys::linux::poll::EventFd;

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const WOKEN: u8 = 2;

/// Ends a [`Poller`](crate::Poller)'s wait from any thread. Clones wake the same poller.
#[derive(Clone)]
pub struct Waker(Arc<Shared>);

struct Shared {
    /// Every change is a read-modify-write of this one word, so they are in one order.
    state: AtomicU8,
    signal: Arc<EventFd>,
}

impl Waker {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(Arc::new(Shared { state: AtomicU8::new(AWAKE), signal: EventFd::new()? })))
    }

    /// Makes the current wait return, or else the next. It never blocks, and several calls may count
    /// as one. What this thread did before the call is visible after that wait.
    pub fn wake(&self) {
        // Pairs with the acquire swap in `take`.
        if self.0.state.swap(WOKEN, Ordering::Release) == ASLEEP {
            self.0.signal.raise();
        }
    }

    pub(super) fn signal(&self) -> &EventFd {
        &self.0.signal
    }

    /// Whether `wake` was called since this last said so.
    #[inline]
    pub(super) fn take(&self) -> bool {
        let state = &self.0.state;
        state.load(Ordering::Relaxed) == WOKEN && state.swap(AWAKE, Ordering::Acquire) == WOKEN
    }

    /// Runs `sleep`, which the signal must end, unless a wake-up has come already.
    pub(super) fn unless_woken(&self, sleep: impl FnOnce()) {
        let change = |from, to| {
            self.0.state.compare_exchange(from, to, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        };
        if change(AWAKE, ASLEEP) {
            sleep();
            change(ASLEEP, AWAKE);
        }
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waker").finish_non_exhaustive()
    }
}
