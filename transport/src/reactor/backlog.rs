//! Messages that were accepted and have not found room yet. Invariant: each leaves in order, or is
//! counted as lost.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::handle::{Mailbox, Outgoing};
use crate::conn::Tx;
use crate::error::{Error, ErrorKind, Result};
use crate::timeout::Timeout;

/// Nothing tells when the system has memory or descriptors again, so it is asked this often.
pub(super) const SHORTAGE_RETRY: Duration = Duration::from_millis(10);
/// A shortage of the system's that lasts this long is taken to be for good. By then every pool has
/// given back its idle memory several times over, at the default timeout.
pub(super) const SHORTAGE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Backlog {
    queue: VecDeque<Outgoing>,
    /// So many at the front came from handles. The rest are the handler's own.
    mailed: usize,
    /// Handles may have queued more.
    pub(super) has_mail: bool,
    lost: usize,
    /// Since when the first message has been refused.
    stuck: Option<Instant>,
    /// Since when it has lacked something whose return wakes nobody.
    short_since: Option<Instant>,
    /// When to try again, in that case.
    pub(super) retry: Option<Instant>,
}

impl Backlog {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// How many the handler itself has put here.
    #[inline]
    pub(super) fn own(&self) -> usize {
        self.queue.len() - self.mailed
    }

    pub(super) fn stuck_since(&self) -> Option<Instant> {
        self.stuck
    }

    pub(super) fn push(&mut self, message: &[u8]) {
        self.queue.push_back(Outgoing::Bytes(message.to_vec()));
    }

    /// Takes in what handles have queued, unless older messages still wait.
    pub(super) fn collect(&mut self, mailbox: &Mailbox) {
        if self.queue.is_empty() && std::mem::take(&mut self.has_mail) {
            self.mailed = mailbox.take_messages(&mut self.queue);
        }
    }

    /// Sends what there is room for. An error is a message that can never go.
    pub(super) fn send(&mut self, tx: &mut Tx, mailbox: &Mailbox) -> Result<()> {
        let before = self.queue.len();
        let refusal = loop {
            let sent = match self.queue.front() {
                None => break None,
                Some(Outgoing::Bytes(bytes)) => tx.queue(bytes, Timeout::Zero),
                Some(Outgoing::Shared(header, payload)) => {
                    tx.send_shared(header, payload, Timeout::Zero).map(drop)
                }
            };
            match sent {
                Ok(()) => self.queue.pop_front(),
                Err(error) => break Some(error),
            };
        };
        let released = self.mailed.min(before - self.queue.len());
        if released > 0 {
            self.mailed -= released;
            mailbox.release(released);
        }
        (self.stuck, self.retry) = (self.stuck.filter(|_| self.queue.len() == before), None);
        let short_since = self.short_since.take().filter(|_| self.queue.len() == before);
        let Some(error) = refusal else { return Ok(()) };
        let now = Instant::now();
        self.stuck.get_or_insert(now);
        let since = short_since.unwrap_or(now);
        match error.kind() {
            ErrorKind::Full => {}
            // The peer's own messages can still be read.
            _ if !tx.end.common.is_open() => self.give_up(mailbox, &error),
            _ if tx.awaits_memory(&error) => {}
            // The message has been accepted, so it outwaits what would fail a send at once.
            kind if now - since < patience_for(kind, tx) => {
                self.short_since = Some(since);
                self.retry = Some(now + SHORTAGE_RETRY);
            }
            _ => return Err(error),
        }
        Ok(())
    }

    /// Shuts the mailbox, and counts all that waits as lost.
    pub(super) fn give_up(&mut self, mailbox: &Mailbox, reason: &Error) {
        mailbox.shut(|| reason.clone());
        mailbox.take_messages(&mut self.queue);
        *self = Self { lost: self.lost + self.queue.len(), ..Self::default() };
    }

    /// The connection's outcome, with any loss added to it.
    pub(super) fn account(&self, outcome: Result<()>) -> Result<()> {
        let text = format!("{} queued messages were never sent", self.lost);
        match outcome {
            outcome if self.lost == 0 => outcome,
            Ok(()) => Err(Error::new(ErrorKind::Undelivered, format!("the peer closed; {text}"))),
            Err(error) => Err(error.clone().explained(error.kind(), text)),
        }
    }
}

fn patience_for(kind: ErrorKind, tx: &Tx) -> Duration {
    match kind {
        // The application holds the pool, or connections hold the locked memory.
        ErrorKind::PoolExhausted | ErrorKind::LockedMemory => tx.end.linger,
        ErrorKind::ResourceLimit => SHORTAGE_LIMIT,
        _ => Duration::ZERO,
    }
}
