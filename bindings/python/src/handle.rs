//! A Rust value that Python's threads share, and that any of them may close.
//!
//! A call has the value for one slice of its wait at most, or else as `idle.rs` says. So a signal's handler and
//! other threads get their turn.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::time::Duration;

use pyo3::prelude::*;
use ringway::{ForkGuard, Result};

use crate::error::{closed, timed_out};
use crate::timed_mutex::TimedMutex;
use crate::wait::try_then_wait;

/// A panic leaves this crate's state whole, so poisoning is ignored.
#[inline(always)]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a value that one thread uses at a time.
pub(crate) type Handle<T> = Closable<TimedMutex<T>>;

/// For a value that threads use at once.
pub(crate) type SharedHandle<T> = Closable<RwLock<Option<T>>>;

pub(crate) trait Holder {
    type Value;

    fn new(value: Self::Value) -> Self;
    /// Waits until no thread uses the value.
    fn replace(&self, value: Option<Self::Value>) -> Option<Self::Value>;
}

pub(crate) struct Closable<H> {
    holder: H,
    /// Keeps calls from starting while `take` waits for the value. It publishes no data.
    is_closed: AtomicBool,
    /// In a forked child the holder may be locked for good.
    fork_guard: ForkGuard,
    /// What errors call it.
    name: &'static str,
}

impl<H: Holder> Closable<H> {
    pub(crate) fn new(name: &'static str, value: H::Value) -> Self {
        Self {
            holder: H::new(value),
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
    pub(crate) fn take(&self) -> Option<H::Value> {
        self.mark_closed();
        self.fork_guard.check().ok()?;
        self.holder.replace(None)
    }

    /// Undoes `take`.
    pub(crate) fn put_back(&self, value: H::Value) {
        self.holder.replace(Some(value));
        self.is_closed.store(false, Relaxed);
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
        let (mut guard, time) = self.holder.lock_within(time).ok_or_else(timed_out)?;
        call(guard.value.as_mut().ok_or_else(|| closed(self.name))?, time)
    }

    /// Runs `call`, which must not wait, once other threads are done with the value.
    pub(crate) fn call<R: Send>(
        &self,
        py: Python<'_>,
        call: impl Fn(&mut T) -> Result<R> + Sync,
    ) -> PyResult<R>
    where
        T: Send,
    {
        try_then_wait(py, None, |time| self.with(time, |value, _| call(value)))
    }
}

impl<T> SharedHandle<T> {
    /// Runs `call` with the value, beside other threads.
    pub(crate) fn with<R>(&self, call: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        self.check_open()?;
        let value = self.holder.read().unwrap_or_else(PoisonError::into_inner);
        call(value.as_ref().ok_or_else(|| closed(self.name))?)
    }

    /// Runs `call` with the value alone. It waits for the slices of other threads.
    pub(crate) fn with_mut<R>(&self, call: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        self.check_open()?;
        let mut value = self.holder.write().unwrap_or_else(PoisonError::into_inner);
        call(value.as_mut().ok_or_else(|| closed(self.name))?)
    }
}

impl<T> Holder for RwLock<Option<T>> {
    type Value = T;

    fn new(value: T) -> Self {
        Self::new(Some(value))
    }

    fn replace(&self, value: Option<T>) -> Option<T> {
        std::mem::replace(&mut self.write().unwrap_or_else(PoisonError::into_inner), value)
    }
}
