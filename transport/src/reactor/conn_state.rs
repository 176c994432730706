//! What the reactor knows of one connection, apart from the connection itself and the user's state.
//! Callbacks change it through their `Context`, and `lifecycle.rs` acts on it afterwards.
//!
//! Invariant: a callback that changes what the connection waits for sets `is_dirty`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handle::Handle;
use super::mailbox::{AbortReason, closed_locally};
use super::send_backlog::{SHORTAGE_RETRY_PERIOD, SHORTAGE_TIMEOUT, SendBacklog};
use crate::conn::{End, Interest, Ticket};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::SharedBuf;
use crate::sys::linux::poll::earlier;

/// How a connection is going to end.
pub(super) enum Ending {
    Orderly,
    Failed(Error),
}

/// A payload from `Context::try_send_shared`, for which the handler gets a `SendCompleted`.
pub(super) struct SharedSend {
    pub(super) ticket: Ticket,
    pub(super) payload: SharedBuf,
}

pub(super) struct ConnState {
    pub(super) handle: Handle,
    /// `None` until the connection is established. It outlasts the connection, for `Context::stats`.
    pub(super) end: Option<Arc<End>>,
    pub(super) backlog: SendBacklog,
    pub(super) in_flight: Vec<SharedSend>,
    /// From `Context::set_timer`.
    pub(super) timer: Option<Instant>,
    /// When the close must have finished. It is set when a shutdown's grace period ends.
    pub(super) shutdown_deadline: Option<Instant>,
    /// `None` until the connection has been closed or has failed.
    pub(super) ending: Option<Ending>,
    /// What the peer is told if the connection has failed.
    pub(super) abort_reason: AbortReason,
    close_requested_at: Option<Instant>,
    /// From `Context::pause_reading`.
    pub(super) is_paused: bool,
    /// Since when the system has had no memory or file descriptor for the next incoming message.
    pub(super) receive_shortage_since: Option<Instant>,
    /// When to try again during such a shortage.
    pub(super) receive_retry_at: Option<Instant>,
    /// A send lacks memory, and the pool wakes the mailbox when some may have come back.
    pub(super) is_awaiting_memory: bool,
    /// A send of the handler's has failed with `Full`, so a `Writable` event must follow.
    pub(super) needs_writable_event: bool,
    /// From `Context::keep_open`.
    pub(super) is_kept_open: bool,
    pub(super) has_peer_finished: bool,
    /// Something here has changed, so this turn must end with `ConnEntry::advance`, and not only with a
    /// flush.
    pub(super) is_dirty: bool,
}

impl ConnState {
    pub(super) fn new(handle: Handle) -> Self {
        Self {
            handle,
            end: None,
            backlog: SendBacklog::default(),
            in_flight: Vec::new(),
            timer: None,
            shutdown_deadline: None,
            ending: None,
            abort_reason: AbortReason::default(),
            close_requested_at: None,
            is_paused: false,
            receive_shortage_since: None,
            receive_retry_at: None,
            is_awaiting_memory: false,
            needs_writable_event: false,
            is_kept_open: false,
            has_peer_finished: false,
            is_dirty: true,
        }
    }

    #[cold]
    pub(super) fn record_send_error(&mut self, error: &Error) {
        self.needs_writable_event |= error.kind() == ErrorKind::Full;
        self.is_dirty = true;
    }

    /// Copies a message of the handler's that found no room into the backlog.
    #[cold]
    pub(super) fn push_to_backlog(&mut self, message: &[u8]) -> Result<()> {
        self.handle.mailbox().check_copy(message.len())?;
        if self.backlog.handler_messages() >= self.handle.mailbox().queue_limit {
            self.record_send_error(&Error::FULL);
            return Err(Error::FULL);
        }
        self.backlog.push(message);
        self.is_dirty = true;
        Ok(())
    }

    /// After a shortage the receive is tried again. Any other error ends the connection.
    #[cold]
    pub(super) fn record_receive_error(&mut self, error: Error) {
        let now = Instant::now();
        let since = self.receive_shortage_since.unwrap_or(now);
        if error.kind() != ErrorKind::ResourceLimit || now - since > SHORTAGE_TIMEOUT {
            return self.fail(error);
        }
        if self.receive_shortage_since.is_none() {
            tracing::warn!(%error, "a message waits for room");
        }
        self.receive_shortage_since = Some(since);
        self.receive_retry_at = Some(now + SHORTAGE_RETRY_PERIOD);
        self.is_dirty = true;
    }

    pub(super) fn close(&mut self) {
        self.handle.mailbox().close(closed_locally);
        // Handles may have queued more since the core last read the mailbox.
        self.backlog.must_check_mailbox = true;
        self.close_requested_at.get_or_insert_with(Instant::now);
        self.ending.get_or_insert(Ending::Orderly);
        self.is_dirty = true;
    }

    pub(super) fn abort(&mut self, reason: AbortReason) {
        if !self.has_failed() {
            self.abort_reason = reason;
        }
        self.fail(Error::new(ErrorKind::Aborted, "this end aborted the connection"));
    }

    /// The first failure stays. It overrides an orderly close that has not finished.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        if !self.has_failed() {
            self.backlog.discard_all(self.handle.mailbox(), &error);
            self.ending = Some(Ending::Failed(error));
            self.is_dirty = true;
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.ending, Some(Ending::Failed(_)))
    }

    /// Whether the handler may be given another message. It is not while its own sends are queued, which
    /// is the back-pressure of `Context::send`.
    #[inline]
    pub(super) fn is_reading(&self) -> bool {
        !self.is_paused
            && self.receive_retry_at.is_none()
            && !self.has_peer_finished
            && self.ending.is_none()
            && self.backlog.handler_messages() == 0
    }

    /// What an open connection waits for. `has_fault` says that its back end has reported its end.
    pub(super) fn interest(&self, has_fault: bool) -> Interest {
        let mut interest = Interest::NONE;
        if self.is_reading() {
            interest |= Interest::READABLE;
        }
        let wants_to_send = self.needs_writable_event || self.backlog.has_unsent();
        let is_short_of_memory = self.backlog.retry_at.is_some() || self.is_awaiting_memory;
        if wants_to_send && !is_short_of_memory {
            interest |= Interest::WRITABLE;
        }
        // After a fault `COMPLETED` is always ready, so waiting for it would spin. But once the peer has
        // finished we no longer read, and that readiness is the only sign of the connection's end.
        let awaits_completions = !self.in_flight.is_empty() && !has_fault;
        if awaits_completions || self.has_peer_finished {
            interest |= Interest::COMPLETED;
        }
        interest
    }

    /// When a close stops waiting for the peer to make room for the backlog. The `linger` time counts
    /// from the close or from the backlog's last progress, whichever is later.
    pub(super) fn close_deadline(&self, linger: Duration) -> Option<Instant> {
        let linger_end = match (self.close_requested_at, self.backlog.blocked_since()) {
            (Some(closed), Some(blocked)) => closed.max(blocked).checked_add(linger),
            _ => None,
        };
        earlier(linger_end, self.shutdown_deadline)
    }

    /// When an open connection needs a turn even if it has no event.
    pub(super) fn next_deadline(&self, linger: Duration) -> Option<Instant> {
        let retry_at = earlier(self.backlog.retry_at, self.receive_retry_at);
        earlier(earlier(self.timer, retry_at), self.close_deadline(linger))
    }
}

impl Drop for ConnState {
    fn drop(&mut self) {
        self.handle.mailbox().close(closed_locally);
    }
}
