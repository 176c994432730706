//! A connection's messages that were accepted, from the handler or from handles, and have not found room
//! yet. Invariant: each one is sent in order, or is counted as lost.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::mailbox::{Mailbox, QueuedMessage};
use crate::conn::Tx;
use crate::error::{Error, ErrorKind, Result};
use crate::timeout::Timeout;

/// No event tells when the system has memory or file descriptors again, so a send or a receive that
/// lacked them is tried again this often.
pub(super) const SHORTAGE_RETRY_PERIOD: Duration = Duration::from_millis(10);
/// Such a shortage counts as permanent after this long. By then every pool has given back its idle
/// memory several times over, at the default `Config::pool_idle_timeout`.
pub(super) const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct SendBacklog {
    queue: VecDeque<QueuedMessage>,
    /// This many at the front of `queue` came from the mailbox. The rest came from the handler.
    from_mailbox: usize,
    /// The mailbox may have messages that are not in `queue` yet.
    pub(super) must_check_mailbox: bool,
    lost: usize,
    /// Since when the first message has been refused, for any reason.
    blocked_since: Option<Instant>,
    /// Since when the first message has been refused for a shortage whose end no event tells of.
    shortage_since: Option<Instant>,
    /// When to try again during such a shortage.
    pub(super) retry_at: Option<Instant>,
}

impl SendBacklog {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether messages wait here, or may wait in the mailbox.
    pub(super) fn has_unsent(&self) -> bool {
        !self.queue.is_empty() || self.must_check_mailbox
    }

    /// How many messages the handler has queued with `Context::send`.
    #[inline]
    pub(super) fn handler_messages(&self) -> usize {
        self.queue.len() - self.from_mailbox
    }

    pub(super) fn blocked_since(&self) -> Option<Instant> {
        self.blocked_since
    }

    pub(super) fn push(&mut self, message: &[u8]) {
        self.queue.push_back(QueuedMessage::Bytes(message.to_vec()));
    }

    /// Takes the mailbox's messages, unless older messages still wait here.
    pub(super) fn refill(&mut self, mailbox: &Mailbox) {
        if self.queue.is_empty() && self.must_check_mailbox {
            self.must_check_mailbox = false;
            self.from_mailbox = mailbox.take_messages(&mut self.queue);
        }
    }

    /// Sends the messages that there is room for. Fails if the next one can never be sent.
    pub(super) fn send(&mut self, tx: &mut Tx, mailbox: &Mailbox) -> Result<()> {
        let len_before = self.queue.len();
        let outcome = self.send_until_refused(tx);
        let sent = len_before - self.queue.len();
        let sent_from_mailbox = self.from_mailbox.min(sent);
        if sent_from_mailbox > 0 {
            self.from_mailbox -= sent_from_mailbox;
            mailbox.mark_sent(sent_from_mailbox);
        }
        if sent > 0 {
            self.blocked_since = None;
            self.shortage_since = None;
        }
        // These two are set again below if the shortage goes on.
        self.retry_at = None;
        let shortage_since = self.shortage_since.take();

        let Err(error) = outcome else { return Ok(()) };
        let now = Instant::now();
        self.blocked_since.get_or_insert(now);
        let shortage_since = shortage_since.unwrap_or(now);
        match error.kind() {
            ErrorKind::Full => {}
            // This is not returned as a failure, since the peer's last messages can still be read.
            _ if !tx.end.common.is_open() => self.discard_all(mailbox, &error),
            // The pool wakes the mailbox when memory comes back.
            _ if tx.is_memory_wait(&error) => {}
            // A direct send would fail here. But this message has been accepted, so it waits.
            kind if now - shortage_since < shortage_timeout(kind, tx) => {
                self.shortage_since = Some(shortage_since);
                self.retry_at = Some(now + SHORTAGE_RETRY_PERIOD);
            }
            _ => return Err(error),
        }
        Ok(())
    }

    #[inline]
    fn send_until_refused(&mut self, tx: &mut Tx) -> Result<()> {
        while let Some(message) = self.queue.front() {
            match message {
                QueuedMessage::Bytes(bytes) => tx.queue(bytes, Timeout::Zero)?,
                QueuedMessage::Shared { header, payload } => {
                    tx.send_shared(header, payload, Timeout::Zero)?;
                }
            }
            self.queue.pop_front();
        }
        Ok(())
    }

    /// Closes the mailbox, and counts every message that waits here or there as lost.
    pub(super) fn discard_all(&mut self, mailbox: &Mailbox, reason: &Error) {
        mailbox.close(|| reason.clone());
        mailbox.take_messages(&mut self.queue);
        *self = Self { lost: self.lost + self.queue.len(), ..Self::default() };
    }

    /// Adds the number of lost messages to the connection's `result`. Any loss makes it an error.
    pub(super) fn report_losses(&self, result: Result<()>) -> Result<()> {
        if self.lost == 0 {
            return result;
        }
        let text = format!("{} queued messages were never sent", self.lost);
        match result {
            Ok(()) => Err(Error::new(ErrorKind::Undelivered, format!("the peer closed; {text}"))),
            Err(error) => Err(error.clone().with_advice(error.kind(), text)),
        }
    }
}

/// For how long a send that fails with `kind` is tried again.
fn shortage_timeout(kind: ErrorKind, tx: &Tx) -> Duration {
    match kind {
        // The application holds the pool's buffers, or other connections hold the locked memory.
        ErrorKind::PoolExhausted | ErrorKind::LockedMemory => tx.end.linger,
        ErrorKind::ResourceLimit => SHORTAGE_TIMEOUT,
        _ => Duration::ZERO,
    }
}
