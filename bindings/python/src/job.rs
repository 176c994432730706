//! Running a call that has no timeout and no descriptor, such as a close, on a thread of its own. Python's wait
//! for that thread can be interrupted or cancelled, and the call then goes on unobserved.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use ringway::{Error, ErrorKind};

use crate::error::{OrRaise, Raise, timed_out};
use crate::handle::Handle;
use crate::wait::try_then_wait;

/// Converts a call's result, once a thread with the GIL has it.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

struct Pending {
    receiver: Receiver<Outcome>,
    /// What has been received and not yet taken.
    outcome: Option<Outcome>,
}

impl Pending {
    fn take(&mut self, time: Duration) -> ringway::Result<Outcome> {
        match self.outcome.take().map_or_else(|| self.receiver.recv_timeout(time), Ok) {
            Ok(outcome) => Ok(outcome),
            Err(RecvTimeoutError::Timeout) => Err(timed_out()),
            Err(RecvTimeoutError::Disconnected) => {
                Err(Error::new(ErrorKind::Other, "the call has no result"))
            }
        }
    }
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Job(Handle<Pending>);

impl Job {
    pub(crate) fn spawn<T, E>(
        py: Python<'_>,
        call: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> PyResult<Self>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        E: Raise + Send + 'static,
    {
        Self::spawn_then(py, call, |_, value| value)
    }

    /// Like `spawn`, for a result that needs the GIL to become an object. The thread that takes it runs `finish`.
    pub(crate) fn spawn_then<T, U, E>(
        py: Python<'_>,
        call: impl FnOnce() -> Result<T, E> + Send + 'static,
        finish: impl FnOnce(Python<'_>, T) -> U + Send + 'static,
    ) -> PyResult<Self>
    where
        T: Send + 'static,
        U: for<'py> IntoPyObject<'py>,
        E: Raise + Send + 'static,
    {
        let (sender, receiver) = mpsc::channel::<Outcome>();
        let body = move || {
            let result = call();
            // If nobody waits any more, the result is dropped.
            let _ = sender.send(Box::new(|py| finish(py, result.or_raise(py)?).into_py_any(py)));
        };
        let spawned = std::thread::Builder::new().name("ringway-call".into()).spawn(body);
        spawned.map_err(Error::from).or_raise(py)?;
        Ok(Self(Handle::new("call", Pending { receiver, outcome: None })))
    }
}

#[pymethods]
impl Job {
    /// Gives the result, once.
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let outcome = try_then_wait(py, None, |time| self.0.with(time, Pending::take))?;
        outcome(py)
    }

    /// Raises `TimeoutError` unless `wait` would return at once.
    fn check_done(&self, py: Python<'_>) -> PyResult<()> {
        let checked = self.0.with(Duration::ZERO, |pending, time| {
            pending.outcome = Some(pending.take(time)?);
            Ok(())
        });
        checked.or_raise(py)
    }
}
