//! The ways to make a connection.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use ringway::{Address, Credentials, Pollable};

use crate::connection::Established;
use crate::error::{OrRaise, closed, timed_out};
use crate::handle::Handle;
use crate::idle::IdleWait;
use crate::job::Job;
use crate::kept::Kept;
use crate::outgoing::ByteString;
use crate::records;
use crate::settings::Config;
use crate::wait::{Timeout, sleep_on, wait, wait_idly};

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Connecting {
    attempt: Handle<ringway::Connecting>,
    config: Config,
}

#[pymethods]
impl Connecting {
    #[new]
    fn new(py: Python<'_>, address: &str, config: &Config) -> PyResult<Self> {
        let attempt =
            py.detach(|| ringway::Connecting::start_with(address, &config.inner)).or_raise(py)?;
        Ok(Self { attempt: Handle::new("attempt to connect", attempt), config: config.clone() })
    }

    fn wait(&self, py: Python<'_>) -> PyResult<Established> {
        // The outer result is the wait's. The connect's own `TimedOut` must end it.
        let outcome = wait(py, None, |time| {
            self.attempt.with(time, |attempt, time| {
                let deadline = Instant::now() + time;
                attempt.descriptor()?;
                loop {
                    if let Some(outcome) = attempt.try_wait().transpose() {
                        return Ok(outcome);
                    }
                    let left =
                        deadline.checked_duration_since(Instant::now()).ok_or_else(timed_out)?;
                    sleep_on(attempt.descriptor()?, left);
                }
            })
        })?;
        Ok(Established::new(outcome.or_raise(py)?, &self.config))
    }

    /// Like `wait`, but `None` in place of waiting.
    fn try_wait(&self, py: Python<'_>) -> PyResult<Option<Established>> {
        let made = py.detach(|| self.attempt.with(Duration::ZERO, |attempt, _| attempt.try_wait()));
        Ok(made.or_raise(py)?.map(|connection| Established::new(connection, &self.config)))
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.attempt
            .with(Duration::ZERO, |attempt, _| Ok(attempt.descriptor()?.as_raw_fd()))
            .or_raise(py)
    }

    /// Gives up at once, whoever still refers to this.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.attempt.take()));
    }
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Listener {
    listener: Handle<ringway::Listener>,
    idle_wait: IdleWait,
    descriptor: RawFd,
    kept_connections: Kept<ringway::Connection>,
    kept_requests: Kept<ringway::Request>,
    #[pyo3(get)]
    address: String,
    config: Config,
}

/// It is a job since it may have to resolve a host name.
#[pyfunction]
pub(crate) fn listen(py: Python<'_>, address: String, config: &Config) -> PyResult<Job> {
    let config = config.clone();
    Job::spawn(py, move || {
        ringway::Listener::bind_with(address, &config.inner).map(|listener| Listener {
            address: listener.local_addr().to_string(),
            descriptor: listener.as_fd().as_raw_fd(),
            listener: Handle::new("listener", listener),
            idle_wait: IdleWait::default(),
            kept_connections: Kept::default(),
            kept_requests: Kept::default(),
            config,
        })
    })
}

impl Listener {
    fn wait<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Timeout,
        kept: &Kept<T>,
        take: fn(&ringway::Listener, Duration) -> ringway::Result<T>,
    ) -> PyResult<T> {
        let attempt = |time| {
            self.listener.with(time, |listener, time| {
                take(listener, self.idle_wait.allow(time, || listener.interrupter()))
            })
        };
        kept.or_receive(py, || wait_idly(py, timeout, attempt))
    }
}

#[pymethods]
impl Listener {
    fn accept(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Established> {
        let connection =
            self.wait(py, timeout, &self.kept_connections, ringway::Listener::accept_timeout)?;
        Ok(Established::new(connection, &self.config))
    }

    fn request(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Request> {
        let request =
            self.wait(py, timeout, &self.kept_requests, ringway::Listener::request_timeout)?;
        Ok(Request {
            user_data: request.user_data().into(),
            peer_addr: request.peer_addr().clone(),
            credentials: request.peer_credentials(),
            certificates: request.peer_certificates().into(),
            request: Handle::new(REQUEST, request),
            config: self.config.clone(),
        })
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.listener.check_open().or_raise(py).map(|()| self.descriptor)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.idle_wait.keep_awake(|| drop(self.listener.take())));
    }

    #[getter]
    fn closed(&self) -> bool {
        self.listener.is_closed()
    }
}

const REQUEST: &str = "request";

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Request {
    request: Handle<ringway::Request>,
    config: Config,
    #[pyo3(get)]
    user_data: Vec<u8>,
    peer_addr: Address,
    credentials: Option<Credentials>,
    certificates: Vec<Vec<u8>>,
}

impl Request {
    fn take(&self) -> ringway::Result<ringway::Request> {
        self.request.check_open()?;
        self.request.take().ok_or_else(|| closed(REQUEST))
    }
}

#[pymethods]
impl Request {
    fn accept(
        &self,
        py: Python<'_>,
        reply: ByteString,
        config: Option<&Config>,
    ) -> PyResult<Established> {
        let config = config.unwrap_or(&self.config);
        let connection = py.detach(|| self.take()?.config(&config.inner).accept_with(&reply.0));
        Ok(Established::new(connection.or_raise(py)?, config))
    }

    fn reject(&self, py: Python<'_>, reason: ByteString) -> PyResult<()> {
        py.detach(|| self.take()?.reject(&reason.0)).or_raise(py)
    }

    #[getter]
    fn peer_addr(&self) -> &str {
        self.peer_addr.as_str()
    }

    #[getter]
    fn peer_credentials<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        records::credentials(py, self.credentials)
    }

    #[getter]
    fn peer_certificates<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        records::certificates(py, &self.certificates).map(Bound::into_any)
    }
}

#[pyfunction]
pub(crate) fn pair(py: Python<'_>, address: String, config: &Config) -> PyResult<Job> {
    let config = config.clone();
    Job::spawn(py, move || {
        ringway::Connection::pair_with(address, &config.inner)
            .map(|(a, b)| (Established::new(a, &config), Established::new(b, &config)))
    })
}

#[pyfunction]
pub(crate) fn rendezvous(
    py: Python<'_>,
    local: String,
    remote: String,
    config: &Config,
) -> PyResult<Job> {
    let config = config.clone();
    Job::spawn(py, move || {
        ringway::Connection::rendezvous_with(local, remote, &config.inner)
            .map(|connection| Established::new(connection, &config))
    })
}
