//! How a call waits. Python runs a signal's handler only when it is asked to, so a wait is cut into slices, with
//! the GIL released in each and a check for signals between them.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDelta;
use ringway::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, poll};

use crate::error::{OrRaise, Raise};

/// The longest that a signal, or a `close` from another thread, goes unnoticed.
pub(crate) const SLICE: Duration = Duration::from_millis(20);

/// Up to this many bytes are copied with the GIL held. That takes microseconds, while getting the GIL back from
/// a busy thread takes milliseconds.
pub(crate) const MAX_QUICK_COPY: usize = 256 << 10;

/// A time that Python gave in seconds, or as a `timedelta`. Infinity is `Duration::MAX`.
#[derive(Clone, Copy)]
pub(crate) struct Seconds(pub(crate) Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let seconds: f64 = match object.extract() {
            Ok(seconds) => seconds,
            Err(_) if object.is_instance_of::<PyDelta>() => {
                object.call_method0("total_seconds")?.extract()?
            }
            Err(error) => return Err(error),
        };
        if seconds.is_nan() || seconds < 0.0 {
            return Err(PyValueError::new_err(format!(
                "a time must be zero or more seconds, and not {seconds}"
            )));
        }
        Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
    }
}

/// `None` is no limit.
pub(crate) type Timeout = Option<Seconds>;

pub(crate) fn is_zero(timeout: Timeout) -> bool {
    timeout.is_some_and(|Seconds(time)| time.is_zero())
}

/// Whether `error` says only that the call would have had to wait longer.
fn would_wait(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Full)
}

/// Repeats `attempt` with the GIL released, for as long as it times out and `timeout` allows. `attempt` gets
/// the time that it may wait.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    timeout: Timeout,
    mut attempt: impl FnMut(Duration) -> Result<T> + Send,
) -> PyResult<T> {
    let deadline = timeout.and_then(|Seconds(time)| Instant::now().checked_add(time));
    loop {
        py.check_signals()?;
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let slice = left.map_or(SLICE, |left| left.min(SLICE));
        let outcome = py.detach(|| match attempt(slice) {
            // A wait for locked memory reports that even if only its time has run out. An attempt with no time
            // tells the two apart.
            Err(error) if error.kind() == ErrorKind::LockedMemory => attempt(Duration::ZERO),
            outcome => outcome,
        });
        match outcome {
            Err(error) if would_wait(&error) => {
                if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                    return Err(error.raise(py));
                }
            }
            outcome => return outcome.or_raise(py),
        }
    }
}

/// Like `wait`, but the first attempt keeps the GIL, and gets no time to wait.
#[inline(always)]
pub(crate) fn try_then_wait<T: Send>(
    py: Python<'_>,
    timeout: Timeout,
    mut attempt: impl FnMut(Duration) -> Result<T> + Send,
) -> PyResult<T> {
    match attempt(Duration::ZERO) {
        Err(error) if would_wait(&error) && !is_zero(timeout) => wait(py, timeout, attempt),
        outcome => outcome.or_raise(py),
    }
}

/// `try_then_wait` or `wait`, whichever suits an attempt that copies `len` bytes.
#[inline(always)]
pub(crate) fn wait_to_copy<T: Send>(
    py: Python<'_>,
    len: usize,
    timeout: Timeout,
    attempt: impl FnMut(Duration) -> Result<T> + Send,
) -> PyResult<T> {
    if len <= MAX_QUICK_COPY {
        try_then_wait(py, timeout, attempt)
    } else {
        wait(py, timeout, attempt)
    }
}

/// Runs `copy`, which moves `len` bytes, with the GIL released if that takes long.
pub(crate) fn copy<T: Send>(py: Python<'_>, len: usize, copy: impl FnOnce() -> T + Send) -> T {
    if len <= MAX_QUICK_COPY { copy() } else { py.detach(copy) }
}

/// Sleeps until `descriptor` is readable, or for `time`. It may return early.
pub(crate) fn sleep_on(descriptor: BorrowedFd<'_>, time: Duration) {
    // After an error, such as a signal's, the caller tries its call again.
    let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], time.try_into().ok().as_ref());
}
