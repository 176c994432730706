//! The interrupts that are pending for one end, and how they reach a call that sleeps.
//!
//! Invariant: a call registers its waker and checks for an interrupt under the lock that `raise` takes. So it
//! either finds the interrupt, or is woken by it.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use ringway_ring::Half;

use crate::error::{Error, Result};
use crate::sys::lock;

/// Whose calls an interrupter is for.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    Half(Half),
    /// One call of either half, or while it is split one call of each.
    Connection,
}

// The bits of a set of scopes.
const SEND: u8 = 1;
const RECEIVE: u8 = 2;
const CONNECTION: u8 = 4;

impl Scope {
    fn bit(self) -> u8 {
        match self {
            Self::Half(Half::Send) => SEND,
            Self::Half(Half::Receive) => RECEIVE,
            Self::Connection => CONNECTION,
        }
    }
}

/// The scopes that include `half`.
fn scopes_of(half: Half) -> u8 {
    Scope::Half(half).bit() | CONNECTION
}

#[derive(Default)]
pub(super) struct Interrupts {
    /// The scopes that have an interrupt pending. It changes only under `state`'s lock, and a call that spins
    /// reads it with no lock. It publishes nothing else, so its accesses are relaxed.
    pending: AtomicU8,
    /// The scopes that have had an interrupter. Making one borrows the halves in its scope, which orders it
    /// before their next call, so accesses are relaxed.
    enabled: AtomicU8,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_split: bool,
    /// For each half, what ends its present sleep. These wakers are the library's own, and never block.
    wakers: [Option<Waker>; 2],
}

impl Interrupts {
    /// Records that `scope` has an interrupter.
    pub(super) fn enable(&self, scope: Scope) {
        self.enabled.fetch_or(scope.bit(), Ordering::Relaxed);
    }

    pub(super) fn is_enabled(&self, half: Half) -> bool {
        self.enabled.load(Ordering::Relaxed) & scopes_of(half) != 0
    }

    /// Makes an interrupt pending, and wakes the calls that may take it.
    pub(super) fn raise(&self, scope: Scope) {
        let state = lock(&self.state);
        let scopes = match scope {
            Scope::Connection if state.is_split => SEND | RECEIVE,
            _ => scope.bit(),
        };
        self.pending.fetch_or(scopes, Ordering::Relaxed);
        for half in [Half::Send, Half::Receive] {
            if let Some(waker) = &state.wakers[half as usize]
                && self.is_pending(half)
            {
                waker.wake_by_ref();
            }
        }
    }

    /// While the halves have an owner each, an interrupt of the connection, even a pending one, is one for each.
    pub(super) fn set_split(&self, is_split: bool) {
        let mut state = lock(&self.state);
        state.is_split = is_split;
        if is_split && self.pending.load(Ordering::Relaxed) & CONNECTION != 0 {
            self.pending.store(SEND | RECEIVE, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(super) fn is_pending(&self, half: Half) -> bool {
        self.pending.load(Ordering::Relaxed) & scopes_of(half) != 0
    }

    /// Takes the interrupts that are pending for `half`, and fails if there was one.
    #[inline]
    pub(super) fn check(&self, half: Half) -> Result<()> {
        if self.is_pending(half) { self.take(half, &lock(&self.state)) } else { Ok(()) }
    }

    /// `check` for a caller that holds the lock.
    #[cold]
    fn take(&self, half: Half, _: &State) -> Result<()> {
        let was_pending = self.pending.fetch_and(!scopes_of(half), Ordering::Relaxed);
        if was_pending & scopes_of(half) == 0 { Ok(()) } else { Err(Error::INTERRUPTED) }
    }

    /// Like `check`, and if no interrupt is pending calls `sleep`, which `waker` must end even if it is called
    /// first. The next check takes the interrupt that has ended the sleep.
    pub(super) fn sleep(&self, half: Half, waker: Waker, sleep: impl FnOnce()) -> Result<()> {
        let mut state = lock(&self.state);
        self.take(half, &state)?;
        state.wakers[half as usize] = Some(waker);
        drop(state);
        sleep();
        lock(&self.state).wakers[half as usize] = None;
        Ok(())
    }
}

/// A waker that ends the calling thread's `thread::park`.
pub(super) fn thread_waker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(Unpark(thread::current())).into()
}
