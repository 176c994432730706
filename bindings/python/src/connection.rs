//! A connection, as a Python object. Its halves have a lock each, so one thread can send while another receives.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use ringway::{Backend, Info, Pollable, Receiver, Result, Returned, Sender, SharedBuf};

use crate::error::{OrRaise, Raise, timed_out};
use crate::exit::{self, End, Ending};
use crate::handle::Handle;
use crate::idle::IdleWait;
use crate::job::Job;
use crate::kept::Kept;
use crate::message::Message;
use crate::outgoing::{ByteString, Bytes, Outgoing};
use crate::pacing::Pacing;
use crate::pool::Pool;
use crate::receiving::{Quick, ReceiveHalf};
use crate::records;
use crate::settings::Config;
use crate::wait::{Seconds, Timeout, copy, is_zero, try_then_wait, wait_idly, wait_to_copy};

const NAME: &str = "connection";

/// The longest that a blocking receive on shared memory polls with the GIL held. That is a few round trips.
const BLOCKING_SPIN_TIME: Duration = Duration::from_micros(2);

/// A new connection, on its way into one of the package's classes.
#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Established {
    connection: Handle<ringway::Connection>,
    spin_time: Duration,
}

impl Established {
    pub(crate) fn new(connection: ringway::Connection, config: &Config) -> Self {
        Self { connection: Handle::new(NAME, connection), spin_time: config.spin_time() }
    }
}

struct Halves {
    sending: Handle<Sender>,
    receiving: Handle<ReceiveHalf>,
    idle_receive: IdleWait,
    /// So that `alloc` waits for neither half.
    pool: Handle<ringway::Pool>,
}

impl Halves {
    fn mark_closed(&self) {
        self.sending.mark_closed();
        self.receiving.mark_closed();
        self.pool.mark_closed();
    }

    fn take(&self) -> (Option<Sender>, Option<ReceiveHalf>) {
        self.mark_closed();
        self.pool.take();
        (self.sending.take(), self.idle_receive.keep_awake(|| self.receiving.take()))
    }

    fn abort(&self, reason: &[u8]) {
        if let (Some(mut sender), _receiver) = self.take() {
            // The end of a burst would have arrived if it had been sent a moment earlier.
            let _ = sender.flush();
            sender.abort_with(reason);
        }
    }
}

impl End for Halves {
    fn end(&self, ending: Ending) {
        match ending {
            Ending::InOrder => drop(self.take()),
            Ending::Abort => self.abort(&[]),
        }
    }
}

/// The calls that `ringway.Connection` and `ringway.aio.Connection` are built on.
#[pyclass(frozen, subclass, weakref, module = "ringway._native")]
pub(crate) struct Connection {
    halves: Arc<Halves>,
    info: Info,
    spin_time: Duration,
    pacing: Pacing,
    kept: Kept<Option<Message>>,
}

impl Connection {
    /// Gives the whole connection to `convert`. If that fails, this goes on working.
    pub(crate) fn convert<T: Send>(
        &self,
        py: Python<'_>,
        convert: impl FnOnce(ringway::Connection) -> Result<T, Returned<ringway::Connection>> + Send,
    ) -> PyResult<T> {
        let Halves { sending, receiving, pool, .. } = &*self.halves;
        sending.check_open().or_raise(py)?;
        let converted = py.detach(|| {
            let (Some(sender), Some(ReceiveHalf { receiver, .. })) = self.halves.take() else {
                return Err(crate::error::closed(NAME));
            };
            convert(ringway::Connection::from_split(sender, receiver)?).map_err(|returned| {
                let (error, connection) = returned.into_parts();
                pool.put_back(connection.pool().clone());
                let (sender, receiver) = connection.into_split();
                sending.put_back(sender);
                receiving.put_back(ReceiveHalf::new(receiver));
                error
            })
        });
        converted.or_raise(py)
    }

    #[inline(always)]
    fn send_copy(&self, py: Python<'_>, bytes: &Bytes<'_>, timeout: Timeout) -> PyResult<()> {
        wait_to_copy(py, bytes.len(), timeout, |time| {
            self.halves.sending.with(time, |sender, time| match bytes.as_slice() {
                Some(bytes) => sender.send_timeout(bytes, time),
                None => send_parts(sender, bytes, time),
            })
        })
    }

    fn send_pooled(&self, py: Python<'_>, shared: &SharedBuf, timeout: Timeout) -> PyResult<()> {
        let sending = &self.halves.sending;
        if timeout.is_none() {
            self.pacing.wait_for_reader(py, sending, shared.len());
        }
        // The kernel copies it on TCP, and RDMA may have to register it.
        let work = if self.info.backend == Backend::Shm { 0 } else { shared.len() };
        let ticket = wait_to_copy(py, work, timeout, |time| {
            sending.with(time, |sender, time| sender.send_shared_timeout(&[], shared, time))
        })?;
        self.pacing.record_send(py, ticket);
        Ok(())
    }

    #[inline(always)]
    fn receive(
        &self,
        py: Python<'_>,
        spin_time: Duration,
        timeout: Timeout,
        writable: bool,
    ) -> PyResult<Option<Message>> {
        let found = if self.kept.has_any() {
            self.halves.receiving.check_open().map(|()| Quick::Large)
        } else {
            self.halves.receiving.with(Duration::ZERO, |half, _| half.recv_quickly(spin_time))
        };
        match found.or_else(Quick::unless_timed_out).or_raise(py)? {
            Quick::Received(message) if !writable => Ok(message),
            Quick::Empty if is_zero(timeout) => Err(timed_out().raise(py)),
            found => self.receive_slowly(py, found, timeout, writable),
        }
    }

    #[inline(never)]
    fn receive_slowly(
        &self,
        py: Python<'_>,
        found: Quick,
        timeout: Timeout,
        writable: bool,
    ) -> PyResult<Option<Message>> {
        let convert = |message: Message| {
            if writable && message.read_only_bytes().is_some() {
                copy(py, message.__len__(), || message.into_writable())
            } else {
                message
            }
        };
        let message = self.kept.or_receive(py, || match found {
            Quick::Received(message) => Ok(message.map(convert)),
            Quick::Empty | Quick::Large => Ok(self.wait_for_message(py, timeout)?.map(convert)),
        })?;
        // One that was kept may be from a call that did not ask for that.
        Ok(message.map(convert))
    }

    fn wait_for_message(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Option<Message>> {
        let Halves { receiving, idle_receive, .. } = &*self.halves;
        wait_idly(py, timeout, |time| {
            receiving.with(time, |half, time| {
                half.recv(idle_receive.allow(time, || half.receiver.interrupter()))
            })
        })
    }

    fn with_receiver<T: Send>(
        &self,
        py: Python<'_>,
        call: impl Fn(&mut Receiver) -> Result<T> + Sync,
    ) -> PyResult<T> {
        let Halves { receiving, idle_receive, .. } = &*self.halves;
        try_then_wait(py, None, |time| {
            idle_receive.keep_awake(|| receiving.with(time, |half, _| call(&mut half.receiver)))
        })
    }
}

fn send_parts(sender: &mut Sender, bytes: &Bytes<'_>, time: Duration) -> Result<()> {
    if let Some(parts) = bytes.as_slices() {
        return sender.send_vectored_timeout(&parts, time);
    }
    let mut slot = sender.reserve_timeout(bytes.len(), time)?;
    bytes.copy_to(&mut slot);
    slot.send()
}

#[pymethods]
impl Connection {
    #[new]
    fn new(py: Python<'_>, established: &Established) -> PyResult<Self> {
        let connection =
            established.connection.take().ok_or_else(|| crate::error::closed(NAME)).or_raise(py)?;
        let (info, pool) = (connection.info().clone(), connection.pool().clone());
        let (sender, receiver) = connection.into_split();
        let halves = exit::register(
            py,
            Halves {
                sending: Handle::new(NAME, sender),
                receiving: Handle::new(NAME, ReceiveHalf::new(receiver)),
                idle_receive: IdleWait::default(),
                pool: Handle::new(NAME, pool),
            },
        );
        Ok(Self {
            halves,
            info,
            spin_time: established.spin_time,
            pacing: Pacing::default(),
            kept: Kept::default(),
        })
    }

    /// Sends one message. It waits while the peer has no room. After any error of Ringway's nothing has been sent.
    ///
    /// `data` is anything with the buffer protocol or DLPack, whose bytes are copied once, in C order. A list or
    /// a tuple of those is joined into one message. A `Buffer` from `alloc` is consumed, and not copied.
    #[pyo3(signature = (data, timeout=None))]
    fn send(&self, py: Python<'_>, data: &Bound<'_, PyAny>, timeout: Timeout) -> PyResult<()> {
        let outgoing = Outgoing::new(data)?;
        match &outgoing {
            Outgoing::Copied(bytes) => self.send_copy(py, bytes, timeout)?,
            Outgoing::Pooled(claim) => self.send_pooled(py, &claim.shared, timeout)?,
        }
        outgoing.mark_sent();
        Ok(())
    }

    /// Waits for the next message. `None` means that the peer has finished, and everything has been received.
    ///
    /// After `timeout` seconds it raises `TimeoutError`, and has consumed nothing. With `writable=True` the
    /// message is in memory of your own, which may cost a copy.
    #[pyo3(signature = (timeout=None, *, writable=false))]
    fn recv(&self, py: Python<'_>, timeout: Timeout, writable: bool) -> PyResult<Option<Message>> {
        let spin_time = match (self.info.backend, timeout) {
            (Backend::Shm, None) => self.spin_time.min(BLOCKING_SPIN_TIME),
            (Backend::Shm, Some(Seconds(time))) => self.spin_time.min(BLOCKING_SPIN_TIME).min(time),
            _ => Duration::ZERO,
        };
        self.receive(py, spin_time, timeout, writable)
    }

    /// `recv` with a timeout of zero, for a task that would otherwise wait in its event loop.
    fn _recv_soon(&self, py: Python<'_>, writable: bool) -> PyResult<Option<Message>> {
        self.receive(py, self.spin_time, Some(Seconds(Duration::ZERO)), writable)
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Message>> {
        self.recv(py, None, false)
    }

    /// Ends this direction: the peer receives all that was sent, and then `None`. Receiving goes on.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.halves.sending.call(py, Sender::finish)
    }

    /// Transmits the end of a burst at once. It arrives without this too, unless `os._exit`, `exec` or a
    /// signal ends the process within about 100 microseconds.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.halves.sending.call(py, Sender::flush)
    }

    /// Ends both directions at once. The peer receives a prefix of what was sent, and then gets
    /// `PeerLostError`, with the first 256 bytes of `reason`.
    #[pyo3(signature = (reason=None))]
    fn abort(&self, py: Python<'_>, reason: Option<ByteString>) {
        py.detach(|| self.halves.abort(&reason.unwrap_or_default().0));
    }

    #[pyo3(signature = (timeout=None))]
    fn _close(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Job> {
        self.halves.mark_closed();
        let halves = self.halves.clone();
        Job::spawn(py, move || {
            let (sender, receiver) = halves.take();
            drop(receiver);
            match (sender, timeout) {
                (Some(sender), Some(Seconds(time))) => sender.close_timeout(time),
                (Some(sender), None) => sender.close(),
                (None, _) => Ok(()),
            }
        })
    }

    /// Whether it has been closed or aborted at this end.
    #[getter]
    fn closed(&self) -> bool {
        self.halves.sending.is_closed()
    }

    /// The pool whose buffers it sends with no copy.
    #[getter]
    fn pool(&self, py: Python<'_>) -> PyResult<Pool> {
        self.halves.pool.call(py, |pool| Ok(Pool(pool.clone())))
    }

    /// What the two ends agreed on, and the path that they use.
    #[getter]
    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        records::info(py, &self.info)
    }

    /// The peer's value for a feature that both ends have offered, or else `None`.
    fn peer_feature(&self, name: &str) -> Option<&[u8]> {
        self.info.peer_feature(name)
    }

    /// Its counters.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let sent = self.halves.sending.call(py, |sender| Ok(sender.stats()))?;
        records::stats(py, &sent, &self.with_receiver(py, |receiver| Ok(receiver.stats()))?)
    }

    /// A file descriptor for `select` and its like. When it is readable, call `recv(timeout=0)` until that
    /// raises `TimeoutError`. It may be readable with no message. Never read it.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.with_receiver(py, |receiver| Ok(receiver.descriptor()?.as_raw_fd()))
    }

    /// It is readable when a send that has timed out is worth repeating.
    fn _send_fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.halves.sending.call(py, |sender| Ok(sender.descriptor()?.as_raw_fd()))
    }
}
