//! Keeping what a call has received while a signal was waiting to be handled.
//!
//! Python would run the signal's handler as soon as the call returns, and its exception would discard the result.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;

use crate::handle::lock;

/// Only a thread with the GIL uses it.
pub(crate) struct Kept<T> {
    values: Mutex<VecDeque<T>>,
    /// Spares a receive the lock.
    has_any: AtomicBool,
}

impl<T> Default for Kept<T> {
    fn default() -> Self {
        Self { values: Mutex::default(), has_any: AtomicBool::new(false) }
    }
}

impl<T> Kept<T> {
    #[inline(always)]
    pub(crate) fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    /// Gives what has been kept, or else what `receive` gives. If a handler raises, that is kept instead.
    pub(crate) fn or_receive(
        &self,
        py: Python<'_>,
        receive: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        if self.has_any() {
            let mut values = lock(&self.values);
            self.has_any.store(values.len() > 1, Relaxed);
            return Ok(values.pop_front().expect("it has one"));
        }
        let value = receive()?;
        if let Err(error) = py.check_signals() {
            lock(&self.values).push_back(value);
            self.has_any.store(true, Relaxed);
            return Err(error);
        }
        Ok(value)
    }
}
