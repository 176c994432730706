//! A Rust value that Python's threads share, and that any of them may close.
//!
//! A call holds the lock for one slice of its wait at most, or else as `idle.rs` says. So a signal's handler and
//! other threads get their turn.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use ringway::{ForkGuard, Result};

use crate::error::{closed, timed_out};

/// For a value that one thread uses at a time.
pub(crate) type Handle<T> = Closable<Mutex<Option<T>>>;

/// For a value that threads use at once.
pub(crate) type SharedHandle<T> = Closable<RwLock<Option<T>>>;

pub(crate) trait Lock {
    type Value;

    fn new(value: Self::Value) -> Self;
    /// Waits for the lock.
    fn replace(&self, value: Option<Self::Value>) -> Option<Self::Value>;
    fn forget_if_locked(&mut self);
}

macro_rules! impl_lock {
    ($lock:ident, $exclusive:ident) => {
        impl<T> Lock for $lock<Option<T>> {
            type Value = T;

            fn new(value: T) -> Self {
                $lock::new(Some(value))
            }

            fn replace(&self, value: Option<T>) -> Option<T> {
                std::mem::replace(&mut self.$exclusive(), value)
            }

            fn forget_if_locked(&mut self) {
                if self.is_locked() {
                    std::mem::forget(self.get_mut().take());
                }
            }
        }
    };
}

impl_lock!(Mutex, lock);
impl_lock!(RwLock, write);

pub(crate) struct Closable<L: Lock> {
    lock: L,
    /// Keeps calls from taking the lock again while `take` waits for it. It publishes no data.
    is_closed: AtomicBool,
    /// In a forked child the lock may be held for good.
    fork_guard: ForkGuard,
    /// What errors call it.
    name: &'static str,
}

impl<L: Lock> Closable<L> {
    pub(crate) fn new(name: &'static str, value: L::Value) -> Self {
        Self {
            lock: L::new(value),
            is_closed: AtomicBool::new(false),
            fork_guard: ForkGuard::new(),
            name,
        }
    }

    #[inline(always)]
    pub(crate) fn check_open(&self) -> Result<()> {
        self.fork_guard.check()?;
        if self.is_closed() { Err(closed(self.name)) } else { Ok(()) }
    }

    #[inline(always)]
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Makes all further calls fail. It never blocks.
    pub(crate) fn mark_closed(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Closes it, and returns the value unless that has been taken or is the parent process's. It may wait for
    /// another thread's call, so release the GIL first.
    pub(crate) fn take(&self) -> Option<L::Value> {
        self.mark_closed();
        self.fork_guard.check().ok()?;
        self.lock.replace(None)
    }

    /// Undoes `take`.
    pub(crate) fn put_back(&self, value: L::Value) {
        self.lock.replace(Some(value));
        self.is_closed.store(false, Relaxed);
    }
}

impl<L: Lock> Drop for Closable<L> {
    fn drop(&mut self) {
        // It is locked if another thread was in the middle of a call when this process was forked.
        self.lock.forget_if_locked();
    }
}

impl<T> Handle<T> {
    /// Runs `call` with the value, and with what is left of `time` once other threads are done with it.
    #[inline(always)]
    pub(crate) fn with<R>(
        &self,
        time: Duration,
        call: impl FnOnce(&mut T, Duration) -> Result<R>,
    ) -> Result<R> {
        self.check_open()?;
        let (mut value, time) = match self.lock.try_lock() {
            Some(value) => (value, time),
            None if time.is_zero() => return Err(timed_out()),
            None => {
                let start = Instant::now();
                let value = self.lock.try_lock_for(time).ok_or_else(timed_out)?;
                (value, time.saturating_sub(start.elapsed()))
            }
        };
        call(value.as_mut().ok_or_else(|| closed(self.name))?, time)
    }
}

impl<T> SharedHandle<T> {
    /// Runs `call` with the value, beside other threads. It waits `time` at most for `with_mut` or `take`.
    pub(crate) fn with<R>(&self, time: Duration, call: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        self.check_open()?;
        let value = self.lock.try_read_for(time).ok_or_else(timed_out)?;
        call(value.as_ref().ok_or_else(|| closed(self.name))?)
    }

    /// Runs `call` with the value alone. It waits `time` at most for other threads.
    pub(crate) fn with_mut<R>(
        &self,
        time: Duration,
        call: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        self.check_open()?;
        let mut value = self.lock.try_write_for(time).ok_or_else(timed_out)?;
        call(value.as_mut().ok_or_else(|| closed(self.name))?)
    }
}
