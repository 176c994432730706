//! Turning Ringway's errors into the exceptions of `ringway._errors`.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBytes;
use ringway::{Error, ErrorKind};

/// An error that Python can be given.
pub(crate) trait Raise {
    fn raise(&self, py: Python<'_>) -> PyErr;
}

impl Raise for Error {
    #[cold]
    fn raise(&self, py: Python<'_>) -> PyErr {
        static FROM_KIND: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let reason = self.rejection().or(self.abort_reason()).map(|bytes| PyBytes::new(py, bytes));
        let arguments =
            (format!("{:?}", self.kind()), self.to_string(), self.raw_os_error(), reason);
        let made = FROM_KIND.import(py, "ringway._errors", "from_kind");
        made.and_then(|make| make.call1(arguments)).map_or_else(|error| error, PyErr::from_value)
    }
}

impl Raise for ringway_rpc::Error {
    #[cold]
    fn raise(&self, py: Python<'_>) -> PyErr {
        static FROM_KIND: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let kind = format!("{:?}", self.kind());
        let cause = self.transport().map(|cause| cause.raise(py).into_value(py));
        let arguments = (kind, self.message(), self.code(), self.may_have_run(), cause);
        let made = FROM_KIND.import(py, "ringway._rpc_errors", "from_kind");
        made.and_then(|make| make.call1(arguments)).map_or_else(|error| error, PyErr::from_value)
    }
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T, E: Raise> OrRaise<T> for Result<T, E> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| error.raise(py))
    }
}

pub(crate) fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "the time ran out")
}

/// The error of a handle that the application has closed. `name` is such as "connection".
#[cold]
pub(crate) fn closed(name: &str) -> Error {
    Error::new(ErrorKind::Closed, format_args!("this {name} is closed"))
}

#[cold]
pub(crate) fn invalid(py: Python<'_>, text: impl std::fmt::Display) -> PyErr {
    Error::new(ErrorKind::InvalidInput, text).raise(py)
}
