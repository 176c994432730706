//! An endpoint, and its grants and transfers.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use ringway::rma::{self, Access};
use ringway::{Info, Interest, Pollable, Result};

use super::layout::{AnyLayout, Layout};
use super::region::Region;
use crate::connection::Connection;
use crate::error::{OrRaise, timed_out};
use crate::exit::{self, End, Ending};
use crate::handle::SharedHandle;
use crate::job::Job;
use crate::kept::Kept;
use crate::outgoing::ByteString;
use crate::records;
use crate::wait::{Seconds, Timeout, received, try_then_wait, wait_to_copy};

impl End for SharedHandle<rma::Endpoint> {
    fn end(&self, ending: Ending) {
        match (self.take(), ending) {
            (Some(endpoint), Ending::Abort) => endpoint.abort(),
            (endpoint, _) => drop(endpoint),
        }
    }
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Endpoint {
    endpoint: Arc<SharedHandle<rma::Endpoint>>,
    info: Info,
    kept: Kept<Option<Vec<u8>>>,
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(py: Python<'_>, connection: &Connection) -> PyResult<Self> {
        let endpoint = connection.convert(py, rma::Endpoint::new)?;
        let info = endpoint.info().clone();
        let endpoint = exit::register(py, SharedHandle::new("endpoint", endpoint));
        Ok(Self { endpoint, info, kept: Kept::default() })
    }

    fn grant(
        &self,
        py: Python<'_>,
        name: &str,
        region: &Region,
        layout: AnyLayout,
        writable: bool,
    ) -> PyResult<Grant> {
        let access = if writable { Access::ReadWrite } else { Access::Read };
        // On RDMA this may register the region, which takes long.
        let grant = py.detach(|| {
            self.endpoint.with(|endpoint| endpoint.grant(name, &region.0, &layout.0, access))
        });
        grant.map(Grant).or_raise(py)
    }

    fn remote(&self, py: Python<'_>, name: &str, timeout: Timeout) -> PyResult<Remote> {
        let find = |endpoint: &rma::Endpoint, time| match time {
            Duration::ZERO => endpoint.try_remote(name)?.ok_or_else(timed_out),
            time => endpoint.remote_timeout(name, time),
        };
        try_then_wait(py, timeout, |time| self.endpoint.with(|endpoint| find(endpoint, time)))
            .map(Remote)
    }

    fn transfer(
        &self,
        is_write: bool,
        remote: &Bound<'_, Remote>,
        there: AnyLayout,
        region: &Region,
        here: AnyLayout,
        timeout: Timeout,
    ) -> PyResult<Transfer> {
        let (py, remote) = (remote.py(), &remote.get().0);
        let (there, region, here) = (&there.0, &region.0, &here.0);
        let start = |endpoint: &rma::Endpoint, time| match (is_write, time) {
            (false, Duration::ZERO) => endpoint.try_read(remote, there, region, here),
            (false, time) => endpoint.read_timeout(remote, there, region, here, time),
            (true, Duration::ZERO) => endpoint.try_write(remote, there, region, here),
            (true, time) => endpoint.write_timeout(remote, there, region, here, time),
        };
        wait_to_copy(py, here.len(), timeout, |time| {
            self.endpoint.with(|endpoint| start(endpoint, time))
        })
        .map(Transfer)
    }

    fn notify(&self, py: Python<'_>, notice: ByteString, timeout: Timeout) -> PyResult<()> {
        try_then_wait(py, timeout, |time| {
            self.endpoint.with(|endpoint| match time {
                Duration::ZERO => endpoint.try_notify(&notice.0),
                time => endpoint.notify_timeout(&notice.0, time),
            })
        })
    }

    fn recv_notice(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Option<Vec<u8>>> {
        let receive = |time| {
            self.endpoint.with(|endpoint| match time {
                Duration::ZERO => received(endpoint.try_recv_notice()?),
                time => endpoint.recv_notice_timeout(time),
            })
        };
        self.kept.or_receive(py, || try_then_wait(py, timeout, receive))
    }

    #[getter]
    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        records::info(py, &self.info)
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.endpoint.with_mut(|endpoint| Ok(endpoint.descriptor()?.as_raw_fd())).or_raise(py)
    }

    /// Arms the descriptor for completions, and for what is asked. Returns whether any of that is ready.
    fn arm(&self, py: Python<'_>, notices: bool, room: bool) -> PyResult<bool> {
        let mut interest = Interest::COMPLETED;
        if notices {
            interest |= Interest::READABLE;
        }
        if room {
            interest |= Interest::WRITABLE;
        }
        self.endpoint.with_mut(|endpoint| Ok(!endpoint.arm(interest)?.is_empty())).or_raise(py)
    }

    fn close(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Job> {
        self.endpoint.mark_closed();
        let endpoint = self.endpoint.clone();
        Job::spawn(py, move || match (endpoint.take(), timeout) {
            (Some(endpoint), Some(Seconds(time))) => endpoint.close_timeout(time),
            (Some(endpoint), None) => endpoint.close(),
            (None, _) => Ok(()),
        })
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.endpoint.end(Ending::Abort));
    }
}

/// Bytes that the peer has granted, from `Endpoint.remote`.
#[pyclass(frozen, module = "ringway.rma")]
pub(crate) struct Remote(rma::Remote);

#[pymethods]
impl Remote {
    /// Whether they may be written.
    #[getter]
    fn writable(&self) -> bool {
        self.0.access() == Access::ReadWrite
    }

    /// Which bytes of the peer's region they are.
    #[getter]
    fn layout(&self) -> Layout {
        Layout(self.0.layout().clone())
    }
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Grant(rma::Grant);

#[pymethods]
impl Grant {
    fn revoke(&self, py: Python<'_>, timeout: Timeout) -> PyResult<()> {
        try_then_wait(py, timeout, |time| match time {
            Duration::ZERO => finished(self.0.try_revoke()),
            time => self.0.revoke_timeout(time),
        })
    }
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Transfer(rma::Transfer);

#[pymethods]
impl Transfer {
    fn wait(&self, py: Python<'_>, timeout: Timeout) -> PyResult<()> {
        try_then_wait(py, timeout, |time| match time {
            Duration::ZERO => finished(self.0.try_wait()),
            time => self.0.wait_timeout(time),
        })
    }

    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.try_wait().or_raise(py)
    }
}

/// `TimedOut` in place of `false`.
fn finished(is_finished: Result<bool>) -> Result<()> {
    if is_finished? { Ok(()) } else { Err(timed_out()) }
}
