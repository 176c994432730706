//! How a call waits. Python runs a signal's handler only when it is asked to, so a wait is cut into slices, with
//! the GIL released in each and a check for signals between them.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDelta;
use ringway::{Error, ErrorKind, Result, TryRecv};
use rustix::event::{PollFd, PollFlags, poll};

use crate::error::{OrRaise, Raise, timed_out};

/// The longest that a signal, or a `close` from another thread, goes unnoticed.
pub(crate) const SLICE: Duration = Duration::from_millis(20);

/// The slice of a wait that needs no slices.
const LONG_SLICE: Duration = Duration::from_secs(3600);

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
pub(crate) fn would_wait(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Full | ErrorKind::Interrupted)
}

/// What a `try_` receive has found, as a timed receive would give it.
pub(crate) fn received<T>(found: TryRecv<T>) -> Result<Option<T>> {
    match found {
        TryRecv::Empty => Err(timed_out()),
        found => Ok(found.message()),
    }
}

/// Repeats `attempt` with the GIL released, for as long as it times out and `timeout` allows. `attempt` gets
/// the time that it may wait.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    timeout: Timeout,
    attempt: impl FnMut(Duration) -> Result<T> + Send,
) -> PyResult<T> {
    wait_in_slices(py, timeout, || Ok(SLICE), attempt)
}

/// Like `wait`, for what a thread may wait for all day. Only the main thread runs signal handlers, so any other
/// is given a long time after its first slice. `attempt` must then return by itself when its object is closed.
pub(crate) fn wait_idly<T: Send>(
    py: Python<'_>,
    timeout: Timeout,
    attempt: impl FnMut(Duration) -> Result<T> + Send,
) -> PyResult<T> {
    let later_slice = || Ok(if is_main_thread(py)? { SLICE } else { LONG_SLICE });
    wait_in_slices(py, timeout, later_slice, attempt)
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    static THREADING: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let threading =
        THREADING.get_or_try_init(py, || py.import("threading").map(Bound::unbind))?.bind(py);
    threading
        .call_method0("main_thread")?
        .getattr("ident")?
        .eq(threading.call_method0("get_ident")?)
}

/// `later_slice` gives the length of all slices but the first.
fn wait_in_slices<T: Send>(
    py: Python<'_>,
    timeout: Timeout,
    later_slice: impl FnOnce() -> PyResult<Duration>,
    mut attempt: impl FnMut(Duration) -> Result<T> + Send,
) -> PyResult<T> {
    let (mut longest, mut later_slice) = (SLICE, Some(later_slice));
    let deadline = timeout.and_then(|Seconds(time)| Instant::now().checked_add(time));
    loop {
        py.check_signals()?;
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let slice = left.map_or(longest, |left| left.min(longest));
        let outcome = py.detach(|| match attempt(slice) {
            // A wait for locked memory reports that even if only its time has run out. An attempt with no time
            // tells the two apart.
            Err(error) if error.kind() == ErrorKind::LockedMemory => attempt(Duration::ZERO),
            outcome => outcome,
        });
        match outcome {
            Err(error) if would_wait(&error) => {
                if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                    return Err(raise_timed_out(py, error));
                }
                longest = later_slice.take().map_or(Ok(longest), |slice| slice())?;
            }
            outcome => return outcome.or_raise(py),
        }
    }
}

/// An interrupt is only ever one thread's request for another's lock.
fn raise_timed_out(py: Python<'_>, error: Error) -> PyErr {
    if error.kind() == ErrorKind::Interrupted { timed_out() } else { error }.raise(py)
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
