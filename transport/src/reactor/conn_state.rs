//! What the reactor knows of one connection, apart from the connection itself and the user's state.

use std::time::{Duration, Instant};

use super::Handle;
use super::backlog::{Backlog, SHORTAGE_LIMIT, SHORTAGE_RETRY};
use super::handle::closed_here;
use crate::conn::{Interest, Ticket};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::SharedBuf;
use crate::sys::linux::poll::earlier;

pub(super) enum Ending {
    Orderly,
    Failed(Error),
}

pub(super) struct ConnState {
    pub(super) handle: Handle,
    pub(super) backlog: Backlog,
    /// Payloads whose return the handler is to hear of.
    pub(super) in_flight: Vec<(Ticket, SharedBuf)>,
    pub(super) timer: Option<Instant>,
    /// When a close must be over, once the grace period is.
    pub(super) last_word: Option<Instant>,
    pub(super) ending: Option<Ending>,
    /// When the close was asked for. The linger time counts from no earlier.
    closed_at: Option<Instant>,
    pub(super) paused: bool,
    /// Since when the system has had no room for the next message to arrive, and when to try again.
    pub(super) receive_short_since: Option<Instant>,
    pub(super) receive_retry: Option<Instant>,
    /// A send lacks memory, and the mailbox is woken when some may have come back.
    pub(super) awaits_memory: bool,
    /// The handler is owed a `Writable`.
    pub(super) refused: bool,
    pub(super) kept_open: bool,
    pub(super) peer_finished: bool,
    /// Something here has changed, so the turn needs more than a flush to end it.
    pub(super) changed: bool,
}

impl ConnState {
    pub(super) fn new(handle: Handle) -> Self {
        Self {
            handle,
            backlog: Backlog::default(),
            in_flight: Vec::new(),
            timer: None,
            last_word: None,
            ending: None,
            closed_at: None,
            paused: false,
            receive_short_since: None,
            receive_retry: None,
            awaits_memory: false,
            refused: false,
            kept_open: false,
            peer_finished: false,
            changed: true,
        }
    }

    #[inline]
    pub(super) fn change(&mut self) -> &mut Self {
        self.changed = true;
        self
    }

    #[cold]
    pub(super) fn note(&mut self, refusal: &Error) {
        self.change().refused |= refusal.kind() == ErrorKind::Full;
    }

    /// Keeps a message of the handler's that found no room.
    #[cold]
    pub(super) fn overflow(&mut self, message: &[u8]) -> Result<()> {
        self.handle.0.check_copy(message.len())?;
        if self.backlog.own() >= self.handle.0.limit {
            self.note(&Error::FULL);
            return Err(Error::FULL);
        }
        self.change().backlog.push(message);
        Ok(())
    }

    /// A shortage leaves the message waiting, and any other error ends the connection.
    #[cold]
    pub(super) fn receive_failed(&mut self, error: Error) {
        let now = Instant::now();
        let since = self.receive_short_since.unwrap_or(now);
        if error.kind() != ErrorKind::ResourceLimit || now - since > SHORTAGE_LIMIT {
            return self.fail(error);
        }
        if self.receive_short_since.replace(since).is_none() {
            tracing::warn!(%error, "a message waits for room");
        }
        self.change().receive_retry = Some(now + SHORTAGE_RETRY);
    }

    pub(super) fn close(&mut self) {
        self.handle.0.shut(closed_here);
        // Handles may have queued more since the core last heard from them.
        self.backlog.has_mail = true;
        self.closed_at.get_or_insert_with(Instant::now);
        self.change().ending.get_or_insert(Ending::Orderly);
    }

    pub(super) fn abort(&mut self) {
        self.fail(Error::new(ErrorKind::Aborted, "this end aborted the connection"));
    }

    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        if !self.has_failed() {
            self.backlog.give_up(&self.handle.0, &error);
            self.change().ending = Some(Ending::Failed(error));
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.ending, Some(Ending::Failed(_)))
    }

    #[inline]
    pub(super) fn reads(&self) -> bool {
        !self.paused
            && self.receive_retry.is_none()
            && !self.peer_finished
            && self.ending.is_none()
            && self.backlog.own() == 0
    }

    /// What an open connection waits for. A `broken` one would report completions without end, which
    /// is wanted only after the peer's finish: nothing else then tells of its end.
    pub(super) fn interest(&self, broken: bool) -> Interest {
        let waits = self.refused || !self.backlog.is_empty() || self.backlog.has_mail;
        let listens = self.peer_finished || !(self.in_flight.is_empty() || broken);
        let when = |wanted: bool, interest| if wanted { interest } else { Interest::NONE };
        when(self.reads(), Interest::READABLE)
            | when(waits && self.backlog.retry.is_none() && !self.awaits_memory, Interest::WRITABLE)
            | when(listens, Interest::COMPLETED)
    }

    /// When a close stops waiting for the peer to make room.
    pub(super) fn patience_ends(&self, linger: Duration) -> Option<Instant> {
        let stuck = self.closed_at.zip(self.backlog.stuck_since()).map(|(a, b)| a.max(b));
        earlier(stuck.and_then(|since| since.checked_add(linger)), self.last_word)
    }

    /// When to look at an open connection even if nothing happens.
    pub(super) fn alarm(&self, linger: Duration) -> Option<Instant> {
        let retry = earlier(self.backlog.retry, self.receive_retry);
        earlier(earlier(self.timer, retry), self.patience_ends(linger))
    }
}

impl Drop for ConnState {
    fn drop(&mut self) {
        self.handle.0.shut(closed_here);
    }
}
