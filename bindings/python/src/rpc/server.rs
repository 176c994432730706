//! A server whose calls Python takes from a queue. Its reactor thread only defers them, so the server's own limits
//! on pending calls bound that queue.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use ringway::reactor::Reactor;
use ringway_rpc::{Error, InPlace, Monitor, Responder, Response, Router, ServerOptions};
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{metadata_dict, metadata_entries};
use crate::error::{OrRaise, invalid, timed_out};
use crate::exit::{self, End, Ending};
use crate::handle::Handle;
use crate::job::Job;
use crate::message::Message;
use crate::outgoing::{Bytes, Outgoing};
use crate::pool::Pool;
use crate::records;
use crate::settings::{Config, number};
use crate::wait::{Seconds, Timeout, copy, is_zero, wait_idly, would_wait};

/// A call that a server has received. It is a `Message`, whose bytes are the body.
#[pyclass(frozen, extends = Message, module = "ringway.rpc")]
pub(crate) struct Call {
    call: Arc<ringway_rpc::Call>,
    responder: Handle<Responder>,
}

#[pymethods]
impl Call {
    /// The number of the method.
    #[getter]
    fn method(&self) -> u16 {
        self.call.method()
    }

    /// The attachment, with no copy, or `None`.
    #[getter]
    fn attachment(this: &Bound<'_, Self>) -> PyResult<Option<Message>> {
        this.as_super().get().check_not_forked(this.py())?;
        let call = &this.get().call;
        let part = |_| Message::part_of(call, |call| call.attachment().unwrap_or_default());
        Ok(call.attachment().map(part))
    }

    /// The named values that came beside it.
    #[getter]
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        metadata_dict(py, self.call.metadata())
    }

    /// The seconds until its deadline, or `None` if it has none.
    #[getter]
    fn time_left(&self) -> Option<f64> {
        self.call
            .deadline()
            .map(|deadline| deadline.saturating_duration_since(Instant::now()).as_secs_f64())
    }

    /// Whether an answer is no longer wanted: the client has cancelled or is gone, or the deadline has passed.
    #[getter]
    fn cancelled(&self) -> bool {
        self.responder
            .with(Duration::ZERO, |responder, _| Ok(responder.is_cancelled()))
            .unwrap_or(true)
    }

    /// A number that is the same for all calls of one connection.
    #[getter]
    fn connection_id(&self) -> u64 {
        self.call.connection_id()
    }

    /// Who is calling, and by what path.
    #[getter]
    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        records::info(py, self.call.info())
    }

    /// The pool whose buffers can be attached to the reply with no copy.
    #[getter]
    fn pool(&self) -> Pool {
        Pool(self.call.pool().clone())
    }

    fn _reply(
        &self,
        body: &Bound<'_, PyAny>,
        attachment: Option<&Bound<'_, PyAny>>,
        metadata: Option<&Bound<'_, PyMapping>>,
    ) -> PyResult<()> {
        let (py, body) = (body.py(), Bytes::new(body)?);
        let attachment = attachment.map(Outgoing::new).transpose()?;
        let mut response = Response::new(InPlace::new(body.len(), |to| body.copy_to(to)));
        if let Some(attachment) = &attachment {
            response = response.attach(attachment.to_shared(py, self.call.pool())?);
        }
        for (name, value) in metadata_entries(metadata)? {
            response = response.with_metadata(&name, value.0);
        }
        let Some(responder) = self.responder.take() else { return Ok(()) };
        copy(py, body.len(), || responder.send(response)).or_raise(py)?;
        attachment.into_iter().for_each(Outgoing::mark_sent);
        Ok(())
    }

    /// `kind` is the name of an `ErrorKind`. With one that a handler cannot give, the caller gets `Internal`.
    fn _fail(&self, kind: &str, text: &str, code: u32) {
        let Some(responder) = self.responder.take() else { return };
        responder.fail(match kind {
            "Application" => Error::application(code, text),
            "InvalidArgument" => Error::invalid_argument(text),
            "NotFound" => Error::not_found(text),
            "Overloaded" => Error::overloaded(text),
            "PermissionDenied" => Error::permission_denied(text),
            "Unauthenticated" => Error::unauthenticated(text),
            "Unavailable" => Error::unavailable(text),
            _ => return,
        });
    }
}

type Deferred = (ringway_rpc::Call, Responder);

/// The reactor's end of the queue. It is dropped when the server has stopped.
struct CallSender {
    /// It is `None` only during the drop.
    calls: Option<Sender<Deferred>>,
    readiness_fd: Option<Arc<OwnedFd>>,
}

impl CallSender {
    fn push(&self, call: Deferred) {
        // If the queue is gone, the responder is dropped, which fails the call.
        if let Some(calls) = &self.calls {
            let _ = calls.send(call);
        }
        self.wake();
    }

    fn wake(&self) {
        // It fails only if it is raised already.
        let _ = self
            .readiness_fd
            .as_ref()
            .map(|readiness_fd| rustix::io::write(readiness_fd, &1u64.to_ne_bytes()));
    }
}

impl Drop for CallSender {
    fn drop(&mut self) {
        self.calls = None;
        self.wake();
    }
}

/// What handlers take their calls from. It does not keep the server running.
#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct CallReceiver {
    calls: Handle<Receiver<Deferred>>,
    /// For an event loop. It is raised after each call is queued, and at the end.
    readiness_fd: Option<Arc<OwnedFd>>,
}

#[pymethods]
impl CallReceiver {
    /// The next call, or `None` when the server has stopped.
    fn next(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Option<Py<Call>>> {
        let take = |time| {
            self.calls.with(time, |calls, time| {
                let mut received = calls.recv_timeout(time);
                if let (Err(RecvTimeoutError::Timeout), Some(readiness_fd)) =
                    (&received, &self.readiness_fd)
                {
                    // It fails if it was not raised.
                    let _ = rustix::io::read(readiness_fd, &mut [0; 8]);
                    received = calls.recv_timeout(Duration::ZERO);
                }
                match received {
                    Err(RecvTimeoutError::Timeout) => Err(timed_out()),
                    received => Ok(received.ok()),
                }
            })
        };
        let deferred = match take(Duration::ZERO) {
            Err(error) if would_wait(&error) && !is_zero(timeout) => wait_idly(py, timeout, take)?,
            taken => taken.or_raise(py)?,
        };
        let Some((call, responder)) = deferred else { return Ok(None) };
        let call = Arc::new(call);
        let body = PyClassInitializer::from(Message::part_of(&call, ringway_rpc::Call::body));
        Py::new(py, body.add_subclass(Call { call, responder: Handle::new("call", responder) }))
            .map(Some)
    }

    fn fileno(&self) -> Option<RawFd> {
        self.readiness_fd.as_ref().map(AsRawFd::as_raw_fd)
    }
}

impl End for Handle<ringway_rpc::Server> {
    fn end(&self, _: Ending) {
        self.take();
    }
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Server {
    server: Arc<Handle<ringway_rpc::Server>>,
    monitor: Monitor,
    #[pyo3(get)]
    address: String,
}

/// One thread receives far more calls than Python can answer. The processes of one machine take different cores.
fn reactor_core() -> std::io::Result<Option<usize>> {
    let allowed = sched_getaffinity(None)?;
    let index = std::process::id() % allowed.count();
    Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(index as usize))
}

fn server_options(config: &Config, limits: &Bound<'_, PyDict>) -> PyResult<ServerOptions> {
    let reactor = Reactor::builder().cores(reactor_core()?).wait(config.wait);
    let mut options = ServerOptions::default().config(&config.inner).reactor(reactor);
    for (name, value) in limits.iter().filter(|(_, value)| !value.is_none()) {
        options = match name.extract()? {
            "grace" => options.grace(value.extract::<Seconds>()?.0),
            "max_pending" => options.max_pending(number(&value)?),
            "max_running" => options.max_running(number(&value)?),
            "max_total_bytes" => options.max_total_bytes(number(&value)?),
            "max_total_calls" => options.max_total_calls(number(&value)?),
            other => {
                return Err(invalid(limits.py(), format_args!("there is no limit called {other}")));
            }
        };
    }
    Ok(options)
}

/// The job gives the server and its queue.
#[pyfunction]
pub(crate) fn serve(
    address: String,
    methods: Vec<Bound<'_, PyAny>>,
    config: &Config,
    limits: &Bound<'_, PyDict>,
    is_async: bool,
) -> PyResult<Job> {
    if methods.is_empty() {
        return Err(invalid(limits.py(), "a server needs at least one handler"));
    }
    let options = server_options(config, limits)?;
    let readiness_fd = is_async.then(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
    let readiness_fd = readiness_fd.transpose().map_err(std::io::Error::from)?.map(Arc::new);
    let (sender, calls) = mpsc::channel();
    let sender = Arc::new(CallSender { calls: Some(sender), readiness_fd: readiness_fd.clone() });
    let mut router = Router::new();
    for method in &methods {
        let sender = sender.clone();
        router = router.raw(number(method)?, move |call, answer| {
            sender.push((call.into_owned(), answer.defer()));
            Ok(())
        });
    }
    let bind = move || ringway_rpc::Server::bind_with(address, router, &options);
    Job::spawn_then(limits.py(), bind, |py, server| {
        let server = Server {
            monitor: server.monitor(),
            address: server.local_addr().to_string(),
            server: exit::register(py, Handle::new("server", server)),
        };
        (server, CallReceiver { calls: Handle::new("server", calls), readiness_fd })
    })
}

#[pymethods]
impl Server {
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.server.check_open().or_raise(py)?;
        records::server_stats(py, &self.monitor.stats())
    }

    fn close(&self, py: Python<'_>) -> PyResult<Job> {
        self.server.mark_closed();
        let server = self.server.clone();
        Job::spawn(py, move || server.take().map_or(Ok(()), ringway_rpc::Server::shutdown))
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.server.end(Ending::Abort));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if !self.server.is_closed() {
            exit::end_on_drop(&*self.server);
        }
    }
}
