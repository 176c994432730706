//! A client that threads and tasks share.
//!
//! Of the threads that wait for a reply, one is the leader. It receives for all of them, and sleeps on the
//! connection without the client's lock, so the others can start calls meanwhile. They wait for the mailbox.
//!
//! Invariant: the mailbox is locked after the client, and never before it.

use std::collections::HashMap;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use ringway_rpc::{Backoff, Body, ClientOptions, ErrorKind, Payload, Request};

use super::{metadata_dict, metadata_entries};
use crate::error::{OrRaise, timed_out};
use crate::exit::{self, End, Ending};
use crate::handle::{Handle, lock};
use crate::job::Job;
use crate::message::Message;
use crate::outgoing::{Bytes, Outgoing};
use crate::pool::Pool;
use crate::settings::{Config, Size, number};
use crate::wait::{SLICE, Seconds, Timeout, sleep_on, wait, wait_to_copy};

type Outcome = ringway_rpc::Result<Payload>;

#[pyclass(frozen, eq, hash, module = "ringway._native")]
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct CallId(ringway_rpc::CallId);

/// The reply to a call. It is a `Message`, whose bytes are the body.
#[pyclass(frozen, extends = Message, module = "ringway.rpc")]
pub(crate) struct Reply(Arc<Payload>);

impl Reply {
    fn new(py: Python<'_>, outcome: Outcome) -> PyResult<Py<Self>> {
        let payload = Arc::new(outcome.or_raise(py)?);
        let body = PyClassInitializer::from(Message::part_of(&payload, |payload| payload));
        Py::new(py, body.add_subclass(Self(payload)))
    }
}

#[pymethods]
impl Reply {
    /// The attachment, with no copy, or `None`.
    #[getter]
    fn attachment(this: &Bound<'_, Self>) -> PyResult<Option<Message>> {
        this.as_super().get().check_not_forked(this.py())?;
        let payload = &this.get().0;
        let part =
            |_| Message::part_of(payload, |payload| payload.attachment().unwrap_or_default());
        Ok(payload.attachment().map(part))
    }

    /// The named values that came beside it.
    #[getter]
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        metadata_dict(py, self.0.metadata())
    }
}

#[derive(Default)]
struct Mailbox {
    ended: HashMap<ringway_rpc::CallId, Outcome>,
    has_leader: bool,
}

impl End for Handle<ringway_rpc::Client> {
    fn end(&self, _: Ending) {
        self.take();
    }
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Client {
    client: Arc<Handle<ringway_rpc::Client>>,
    mailbox: Mutex<Mailbox>,
    mailbox_changed: Condvar,
    spin_time: Duration,
}

#[pyfunction]
pub(crate) fn connect_client(
    py: Python<'_>,
    addresses: Vec<String>,
    config: &Config,
    timeout: Timeout,
    window: Option<Size>,
    reconnect: bool,
) -> PyResult<Job> {
    let mut options = ClientOptions::default().config(&config.inner);
    if let Some(Seconds(time)) = timeout {
        options = options.timeout(time);
    }
    if let Some(Size(calls)) = window {
        options = options.window(calls);
    }
    if reconnect {
        options = options.reconnect(Backoff::default());
    }
    let spin_time = config.spin_time();
    let connect = move || ringway_rpc::Client::connect_any(addresses, &options);
    Job::spawn_then(py, connect, move |py, client| Client {
        client: exit::register(py, Handle::new("client", client)),
        mailbox: Mutex::default(),
        mailbox_changed: Condvar::new(),
        spin_time,
    })
}

/// A request as Python gives it: the method, the body, the attachment, the metadata and the timeout.
#[derive(FromPyObject)]
struct Arguments<'py>(
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    Option<Bound<'py, PyAny>>,
    Option<Bound<'py, PyMapping>>,
    Timeout,
);

/// A body that is copied from Python's memory straight into the connection.
struct BytesBody<'a>(&'a Bytes<'a>);

impl Body for BytesBody<'_> {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn write_to(self, to: &mut [u8]) {
        self.0.copy_to(to);
    }
}

impl Client {
    /// Passes the request to `send`, which must not wait. Its inner error is final, and consumes nothing.
    fn send<T: Send>(
        &self,
        Arguments(method, body, attachment, metadata, timeout): Arguments<'_>,
        send: impl Fn(&mut ringway_rpc::Client, Request<BytesBody<'_>>) -> ringway_rpc::Result<T> + Sync,
    ) -> PyResult<T> {
        let py = method.py();
        let (method, body) = (number(&method)?, Bytes::new(&body)?);
        let metadata = metadata_entries(metadata.as_ref())?;
        let attachment = attachment.as_ref().map(Outgoing::new).transpose()?;
        let shared =
            attachment.as_ref().map(|each| each.to_shared(py, &self.pool(py)?.0)).transpose()?;
        let sent = wait_to_copy(py, body.len(), None, |time| {
            let mut request = Request::new(method, BytesBody(&body));
            if let Some(shared) = &shared {
                request = request.attach(shared.clone());
            }
            if let Some(Seconds(time)) = timeout {
                request = request.timeout(time);
            }
            for (name, value) in &metadata {
                request = request.with_metadata(name, &value.0);
            }
            self.client.with(time, |client, _| Ok(send(client, request)))
        })?;
        let sent = sent.or_raise(py)?;
        attachment.into_iter().for_each(Outgoing::mark_sent);
        Ok(sent)
    }

    /// Moves the outcomes of the calls that have ended into the mailbox. Returns whether that has any news.
    fn collect(&self, client: &mut ringway_rpc::Client) -> bool {
        let count = client.try_drain(|id, outcome| {
            let outcome = outcome.map(ringway_rpc::PayloadRef::into_owned);
            lock(&self.mailbox).ended.insert(id, outcome);
        });
        count > 0
    }

    /// The leader's work. It returns when a call has ended, or at `deadline`.
    fn lead(&self, deadline: Instant) -> ringway::Result<()> {
        let spin_end = deadline.min(Instant::now() + self.spin_time);
        while !self.client.with(SLICE, |client, _| Ok(self.collect(client)))? {
            let now = Instant::now();
            if now >= deadline {
                break;
            } else if now >= spin_end {
                let (descriptor, time) = self.client.with(SLICE, |client, _| Ok(arm(client)))?;
                let time = time.unwrap_or(SLICE).min(deadline - now);
                match descriptor {
                    Some(descriptor) => sleep_on(descriptor.as_fd(), time),
                    None => std::thread::sleep(time),
                }
            }
        }
        Ok(())
    }

    fn wait_for(&self, id: ringway_rpc::CallId, time: Duration) -> ringway::Result<Outcome> {
        // In a forked child the mailbox may be locked for good.
        self.client.check_open()?;
        let deadline = Instant::now() + time;
        let mut mailbox = lock(&self.mailbox);
        loop {
            if let Some(outcome) = mailbox.ended.remove(&id) {
                return Ok(outcome);
            } else if Instant::now() >= deadline {
                return Err(timed_out());
            } else if mailbox.has_leader {
                let time = deadline.saturating_duration_since(Instant::now());
                let waited = self.mailbox_changed.wait_timeout(mailbox, time);
                (mailbox, _) = waited.unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            mailbox.has_leader = true;
            drop(mailbox);
            let led = self.lead(deadline);
            mailbox = lock(&self.mailbox);
            mailbox.has_leader = false;
            self.mailbox_changed.notify_all();
            led?;
        }
    }
}

/// What to sleep on, and for how long at most. The descriptor is a duplicate, since the client closes its own
/// when the connection ends. With no descriptor to spare, the caller polls.
fn arm(client: &mut ringway_rpc::Client) -> (Option<OwnedFd>, Option<Duration>) {
    let polling = (None, Some(Duration::from_millis(1)));
    let Ok(wakeup) = client.arm() else { return polling };
    let Ok(descriptor) = wakeup.descriptor.map(|each| each.try_clone_to_owned()).transpose() else {
        return polling;
    };
    (descriptor, wakeup.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())))
}

#[pymethods]
impl Client {
    fn start(&self, request: Arguments<'_>) -> PyResult<CallId> {
        self.send(request, |client, request| Ok(CallId(client.start(request))))
    }

    /// Makes a call, and waits for its reply. An exception from a signal's handler cancels it.
    fn call(&self, py: Python<'_>, request: Arguments<'_>) -> PyResult<Py<Reply>> {
        let id = self.start(request)?;
        match wait(py, None, |time| self.wait_for(id.0, time)) {
            Ok(outcome) => Reply::new(py, outcome),
            Err(error) => {
                self.cancel(py, &id);
                Err(error)
            }
        }
    }

    /// It raises `TimeoutError` if the call would have had to wait.
    fn try_notify(&self, request: Arguments<'_>) -> PyResult<()> {
        self.send(request, |client, request| match client.try_notify(request) {
            Err(error) if error.kind() == ErrorKind::Full => Err(timed_out().into()),
            outcome => outcome,
        })
    }

    fn cancel(&self, py: Python<'_>, id: &CallId) {
        // It fails only if the client is closed, which has cancelled the call.
        let _ = py.detach(|| {
            self.client.with(Duration::from_secs(1), |client, _| {
                client.cancel(id.0);
                lock(&self.mailbox).ended.remove(&id.0);
                Ok(())
            })
        });
    }

    /// For an event loop: each call that has ended, with its reply or its exception.
    fn drain(&self, py: Python<'_>) -> PyResult<Vec<(CallId, Py<PyAny>)>> {
        self.client.call(py, |client| Ok(self.collect(client)))?;
        let ended = std::mem::take(&mut lock(&self.mailbox).ended);
        let to_object = |outcome| {
            Reply::new(py, outcome)
                .map_or_else(|error| error.into_value(py).into_any(), Py::into_any)
        };
        Ok(ended.into_iter().map(|(id, outcome)| (CallId(id), to_object(outcome))).collect())
    }

    /// For an event loop: a descriptor that the caller must close, and the seconds until the next `drain`.
    fn arm(&self, py: Python<'_>) -> PyResult<(Option<RawFd>, Option<f64>)> {
        let (descriptor, time) = self.client.call(py, |client| Ok(arm(client)))?;
        Ok((descriptor.map(IntoRawFd::into_raw_fd), time.as_ref().map(Duration::as_secs_f64)))
    }

    #[getter]
    fn pool(&self, py: Python<'_>) -> PyResult<Pool> {
        self.client.call(py, |client| Ok(Pool(client.pool().clone())))
    }

    fn close(&self, py: Python<'_>) -> PyResult<Job> {
        self.client.mark_closed();
        let client = self.client.clone();
        Job::spawn(py, move || client.take().map_or(Ok(()), ringway_rpc::Client::close))
    }

    /// Ends it without waiting for the delivery of one-way calls.
    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.client.end(Ending::Abort));
    }
}
