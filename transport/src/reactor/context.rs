//! What a handler can do from inside a callback. Nothing here blocks.

use std::fmt;
use std::time::Instant;

use super::conn_state::{ConnState, Ending, SharedSend};
use super::control::Control;
use super::handle::Handle;
use super::mailbox::{AbortReason, closed_locally};
use crate::api::Slot;
use crate::backend::Info;
use crate::conn::{Flush, Ticket, Tx, Urgency};
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::pool::{Buf, Pool, SharedBuf};
use crate::stats::Stats;
use crate::timeout::Timeout;

/// The connection that an [`Event`](super::Event) is about. No call blocks.
///
/// Messages that are sent during one turn on the connection share one doorbell, which rings when the
/// turn ends. On shared memory, where it costs little, it may ring sooner too.
pub struct Context<'a, S> {
    /// `None` before the connection is established, and once it has finished sending.
    pub(super) tx: Option<&'a mut Tx>,
    pub(super) conn_state: &'a mut ConnState,
    pub(super) control: &'a Control<S>,
    pub(super) core: usize,
}

impl<S> Context<'_, S> {
    /// Sends a copy of `message`. If there is no room, or no memory for now, it waits in a bounded
    /// queue, and no further [`Message`](super::Event::Message) is shown until it has gone. So a handler
    /// that only answers needs no other back-pressure.
    ///
    /// If both ends can fill their rings unasked, one of them must go on reading: use
    /// [`try_send`](Self::try_send) there.
    ///
    /// # Errors
    /// As for `try_send`, but [`Full`](ErrorKind::Full) only at the
    /// [queue's limit](super::Builder::queue_limit).
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        let queue = |tx: &mut Tx| {
            tx.queue(message, Timeout::Zero).map_err(|error| map_memory_wait_to_full(tx, error))
        };
        match writable_tx(&mut self.tx, self.conn_state).and_then(queue) {
            Err(error) if error.kind() == ErrorKind::Full => {
                self.conn_state.push_to_backlog(message)
            }
            sent => sent,
        }
    }

    /// Sends a message with one copy, or not at all.
    ///
    /// # Errors
    /// [`Full`](ErrorKind::Full), after which [`Writable`](super::Event::Writable) comes, wherever a
    /// blocking send would wait: for room, or for memory that is in flight. Or as for
    /// [`Sender::send`](crate::Sender::send).
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<()> {
        self.try_send_with(|tx| tx.queue(message, Timeout::Zero))
    }

    /// Like [`try_send`](Self::try_send), and marks the message [urgent](crate::Sender::send_urgent).
    ///
    /// # Errors
    /// As for `try_send`.
    pub fn try_send_urgent(&mut self, message: &[u8]) -> Result<()> {
        self.try_send_with(|tx| tx.send(message, Urgency::Urgent, Timeout::Zero))
    }

    /// Reserves `len` bytes to build a message in, with no copy.
    ///
    /// # Errors
    /// As for [`try_send`](Self::try_send).
    #[inline]
    pub fn try_reserve(&mut self, len: usize) -> Result<Slot<'_>> {
        self.try_send_with(|tx| Slot::make_room(tx, len, Timeout::Zero))?;
        Ok(Slot::in_room(self.tx.as_mut().expect("it has just made room"), len, Flush::Later))
    }

    /// Sends a buffer of the connection's pool with no copy. It goes back to the pool afterwards.
    ///
    /// # Errors
    /// As for [`try_send`](Self::try_send). The buffer comes back in the error.
    pub fn try_send_buf(&mut self, buf: Buf) -> Result<(), Returned<Buf>> {
        let sent = match writable_tx(&mut self.tx, self.conn_state) {
            Ok(tx) => tx.send_buf(buf, Timeout::Zero).map_err(|refused| {
                let (error, buf) = refused.into_parts();
                Returned::new(map_memory_wait_to_full(tx, error), buf)
            }),
            Err(error) => Err(Returned::new(error, buf)),
        };
        sent.inspect_err(|refused| self.conn_state.record_send_error(refused.error()))
    }

    /// Sends as [`Sender::send_shared`](crate::Sender::send_shared) does. The payload comes back in
    /// [`SendCompleted`](super::Event::SendCompleted).
    ///
    /// # Errors
    /// As for [`try_send`](Self::try_send).
    pub fn try_send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> Result<Ticket> {
        let ticket = self.try_send_with(|tx| tx.send_shared(header, payload, Timeout::Zero))?;
        self.conn_state.in_flight.push(SharedSend { ticket, payload: payload.clone() });
        self.conn_state.is_dirty = true;
        Ok(ticket)
    }

    /// Rings the doorbell now, ahead of long work.
    ///
    /// # Errors
    /// If the connection has ended. `Closed` tells of that too.
    pub fn flush(&mut self) -> Result<()> {
        self.tx.as_mut().map_or(Ok(()), |tx| tx.flush())
    }

    /// Shows no more messages until [`resume_reading`](Self::resume_reading), which slows the peer
    /// down. The end of the peer's stream, orderly or not, waits behind them.
    pub fn pause_reading(&mut self) {
        self.conn_state.is_paused = true;
        self.conn_state.is_dirty = true;
    }

    /// Undoes [`pause_reading`](Self::pause_reading).
    pub fn resume_reading(&mut self) {
        self.conn_state.is_paused = false;
        self.conn_state.is_dirty = true;
    }

    /// Has [`Timer`](super::Event::Timer) come once at `when`, in place of any earlier setting.
    pub fn set_timer(&mut self, when: Option<Instant>) {
        self.conn_state.timer = when;
        self.conn_state.is_dirty = true;
    }

    /// Keeps the connection open for sending after [`Finished`](super::Event::Finished), until either
    /// end closes it.
    pub fn keep_open(&mut self) {
        self.conn_state.is_kept_open = true;
    }

    /// Discards input, sends what is queued, and closes in order, as
    /// [`Connection::close`](crate::Connection::close) does. `Closed` tells how that went.
    pub fn close(&mut self) {
        self.conn_state.close();
    }

    /// Ends the connection at once; see [`Connection::abort`](crate::Connection::abort).
    pub fn abort(&mut self) {
        self.abort_with(&[]);
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`](crate::Connection::abort_with).
    pub fn abort_with(&mut self, reason: &[u8]) {
        self.conn_state.abort(AbortReason::new(reason));
    }

    /// The connection's handle. Clone it for other threads, or for other connections' callbacks.
    pub fn handle(&self) -> &Handle {
        &self.conn_state.handle
    }

    /// What the two ends agreed on. It is there from `Established` on.
    pub fn info(&self) -> Option<&Info> {
        self.conn_state.handle.info()
    }

    /// The counters of both halves, from `Established` up to and including `Closed`. The backlog leaves out
    /// what waits for this turn's doorbell, or in the reactor's queue.
    pub fn stats(&self) -> Option<Stats> {
        self.conn_state.end.as_ref().map(|end| end.stats())
    }

    /// The connection's pool, from `Established` on. Allocate with [`Pool::try_alloc`] here.
    pub fn pool(&self) -> Option<&Pool> {
        self.conn_state.handle.pool()
    }

    /// Whether a large message's payload is still on its way; see
    /// [`Receiver::is_arriving`](crate::Receiver::is_arriving).
    pub fn is_arriving(&self) -> bool {
        self.tx.as_ref().is_some_and(|tx| tx.end.is_arriving())
    }

    /// The core that this callback runs on.
    pub fn core(&self) -> usize {
        self.core
    }

    /// The reactor, to connect or listen with.
    pub fn control(&self) -> &Control<S> {
        self.control
    }

    /// Runs `send` if the connection can take a message now, and records its error.
    #[inline]
    fn try_send_with<T>(&mut self, send: impl FnOnce(&mut Tx) -> Result<T>) -> Result<T> {
        writable_tx(&mut self.tx, self.conn_state)
            .and_then(|tx| send(tx).map_err(|error| map_memory_wait_to_full(tx, error)))
            .inspect_err(|error| self.conn_state.record_send_error(error))
    }
}

/// A lack of memory that will come back is reported as `Full`, like any other lack of room.
#[cold]
fn map_memory_wait_to_full(tx: &Tx, error: Error) -> Error {
    if tx.is_memory_wait(&error) { Error::FULL } else { error }
}

/// The sending half, unless the connection is not open, or older messages wait in the backlog.
#[inline]
fn writable_tx<'t>(tx: &'t mut Option<&mut Tx>, conn_state: &ConnState) -> Result<&'t mut Tx> {
    let is_established = tx.is_some();
    match tx {
        Some(tx) if conn_state.ending.is_none() && conn_state.backlog.is_empty() => Ok(tx),
        _ => Err(why_not_writable(is_established, conn_state)),
    }
}

#[cold]
fn why_not_writable(is_established: bool, conn_state: &ConnState) -> Error {
    match &conn_state.ending {
        Some(Ending::Failed(error)) => error.clone(),
        Some(Ending::Orderly) => closed_locally(),
        None if is_established => Error::FULL,
        None => Error::invalid("the connection is not established; wait, or send with its Handle"),
    }
}

impl<S> fmt::Debug for Context<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("handle", self.handle()).field("core", &self.core).finish()
    }
}
