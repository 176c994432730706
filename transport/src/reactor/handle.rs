//! One connection, as other threads reach it.
//!
//! Invariant: a message is accepted only while the mailbox is open, and the core empties the mailbox
//! after it shuts it. So each one is either sent, or counted in the connection's `Closed`.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Wake;
use std::time::Duration;

use super::control::Doorbell;
use crate::backend::Info;
use crate::conn::{Tx, check_len, check_zero_copy_send};
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::poll::Key;
use crate::pool::{Pool, Queued, SharedBuf};
use crate::sys::linux::poll::remaining;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;
use crate::timeout::Timeout;

thread_local! {
    /// Whether this is a reactor's thread, which must never wait for a queue.
    pub(super) static IN_REACTOR: Cell<bool> = const { Cell::new(false) };
}

/// A message that waits for room.
pub(super) enum Outgoing {
    Bytes(Vec<u8>),
    Shared(Vec<u8>, Queued),
}

/// What handles have asked for, besides sending.
#[derive(Clone, Copy, Default)]
pub(super) struct Wishes {
    pub(super) notify: bool,
    pub(super) close: bool,
    pub(super) abort: bool,
}

#[derive(Default)]
struct Mail {
    queue: VecDeque<Outgoing>,
    /// Accepted and not yet sent, wherever they are.
    count: usize,
    waiters: usize,
    wishes: Wishes,
    /// Why no more is accepted.
    shut: Option<Error>,
    home: Option<(Arc<Doorbell>, Key)>,
    /// The core has been told, and has not looked yet.
    rung: bool,
}

impl Mail {
    fn ring(&mut self) {
        if let Some((doorbell, key)) = self.home.as_ref().filter(|_| !self.rung) {
            doorbell.ring(*key);
            self.rung = true;
        }
    }
}

pub(super) struct Mailbox {
    id: u64,
    pub(super) limit: usize,
    facts: OnceLock<(Info, Pool)>,
    mail: Mutex<Mail>,
    room: Condvar,
    /// A child has no core to read the mail, and may have inherited the lock in a locked state.
    fork_generation: ForkGeneration,
}

impl Mailbox {
    pub(super) fn new(id: u64, limit: usize) -> Arc<Self> {
        let (facts, mail, room) = Default::default();
        Arc::new(Self { id, limit, facts, mail, room, fork_generation: ForkGeneration::current() })
    }

    /// Says where the connection lives, and has that core look at it.
    pub(super) fn settle(&self, doorbell: Arc<Doorbell>, key: Key) {
        let mut mail = lock(&self.mail);
        (mail.home, mail.rung) = (Some((doorbell, key)), false);
        mail.ring();
    }

    pub(super) fn establish(&self, tx: &Tx) {
        self.facts.get_or_init(|| (tx.end.info.clone(), tx.end.common.pool.clone()));
    }

    /// Like `take_wishes`, for a connection that can act on no other wish yet.
    pub(super) fn is_aborted(&self) -> bool {
        let mut mail = lock(&self.mail);
        mail.rung = false;
        mail.wishes.abort
    }

    pub(super) fn take_wishes(&self) -> Wishes {
        let mut mail = lock(&self.mail);
        mail.rung = false;
        std::mem::take(&mut mail.wishes)
    }

    /// Moves the messages behind those in `queue`, and returns how many.
    pub(super) fn take_messages(&self, queue: &mut VecDeque<Outgoing>) -> usize {
        let mut mail = lock(&self.mail);
        let count = mail.queue.len();
        queue.append(&mut mail.queue);
        count
    }

    pub(super) fn release(&self, sent: usize) {
        let mut mail = lock(&self.mail);
        mail.count -= sent;
        if mail.waiters > 0 {
            self.room.notify_all();
        }
    }

    pub(super) fn shut(&self, reason: impl FnOnce() -> Error) {
        if self.fork_generation.is_current() {
            lock(&self.mail).shut.get_or_insert_with(reason);
            self.room.notify_all();
        }
    }

    fn wish(&self, wish: impl FnOnce(&mut Wishes)) {
        if self.fork_generation.is_current() {
            let mut mail = lock(&self.mail);
            wish(&mut mail.wishes);
            mail.ring();
        }
    }

    /// Waits for room, and gives the lock under which there is some.
    fn admit(&self, timeout: Timeout) -> Result<MutexGuard<'_, Mail>> {
        self.fork_generation.check()?;
        let mut timeout = if IN_REACTOR.get() { Timeout::Zero } else { timeout };
        let mut mail = lock(&self.mail);
        loop {
            mail.shut.clone().map_or(Ok(()), Err)?;
            if mail.count < self.limit {
                return Ok(mail);
            }
            if timeout.has_expired() {
                return Err(if timeout == Timeout::Zero { Error::FULL } else { Error::TIMED_OUT });
            }
            mail.waiters += 1;
            let left = remaining(timeout.deadline()).unwrap_or(Duration::MAX);
            mail = self.room.wait_timeout(mail, left).unwrap_or_else(PoisonError::into_inner).0;
            mail.waiters -= 1;
        }
    }

    pub(super) fn check_len(&self, len: usize) -> Result<()> {
        let Some((info, _)) = self.facts.get() else { return Ok(()) };
        check_len(len, info.max_message_size, &info.peer_addr)
    }

    /// Refuses a message that could never be copied into the connection's ring or pool.
    pub(super) fn check_copy(&self, len: usize) -> Result<()> {
        self.check_len(len)?;
        match self.facts.get() {
            Some((info, pool)) if len > info.max_ring_message_size && !pool.could_hold(len) => pool
                .fork_generation()
                .check()
                .and_then(|()| Err(pool.exhausted(len).about(&info.peer_addr))),
            _ => Ok(()),
        }
    }
}

/// Has the core look at the connection.
impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.wish(|_| {});
    }
}

pub(super) fn closed_here() -> Error {
    Error::new(ErrorKind::Closed, "this end has closed the connection")
}

/// Reaches one connection of a reactor from any thread. Clones share one bounded queue.
///
/// What a send accepts goes out in order, before any orderly close. If the connection ends first, its
/// [`Closed`](super::Event::Closed) event is an error that counts the messages. Sends may begin
/// before the connection is established. Dropping a handle does nothing.
///
/// On a reactor's own thread no call blocks: all act as their `try_` forms. In a forked child sends
/// fail with [`Forked`](ErrorKind::Forked), and the other calls do nothing.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Mailbox>);

impl Handle {
    /// Queues a message, which the reactor copies once. It blocks while the queue is full.
    ///
    /// # Errors
    /// [`TooLarge`](ErrorKind::TooLarge), [`Closed`](ErrorKind::Closed), or whatever else has ended
    /// the connection. The message comes back in the error.
    pub fn send(&self, message: impl Into<Vec<u8>>) -> Result<(), Returned<Vec<u8>>> {
        self.post_bytes(message.into(), Timeout::Never)
    }

    /// Like [`send`](Self::send), but never blocks.
    ///
    /// # Errors
    /// As for `send`, and [`Full`](ErrorKind::Full).
    pub fn try_send(&self, message: impl Into<Vec<u8>>) -> Result<(), Returned<Vec<u8>>> {
        self.post_bytes(message.into(), Timeout::Zero)
    }

    /// Like [`send`](Self::send), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `send`, and [`TimedOut`](ErrorKind::TimedOut).
    pub fn send_timeout(
        &self,
        message: impl Into<Vec<u8>>,
        timeout: Duration,
    ) -> Result<(), Returned<Vec<u8>>> {
        self.post_bytes(message.into(), Timeout::After(timeout))
    }

    /// Queues a payload of the connection's [`pool`](Self::pool), which is not copied, with a header
    /// as in [`Sender::send_shared`](crate::Sender::send_shared). It blocks while the queue is full.
    /// No [`SendCompleted`](super::Event::SendCompleted) follows; [`SharedBuf::reclaim`] waits for it.
    ///
    /// # Errors
    /// As for [`send`](Self::send), and [`ForeignBuffer`](ErrorKind::ForeignBuffer).
    pub fn send_shared(&self, header: &[u8], payload: &SharedBuf) -> Result<()> {
        self.post_shared(header, payload, Timeout::Never)
    }

    /// Like [`send_shared`](Self::send_shared), but never blocks.
    ///
    /// # Errors
    /// As for `send_shared`, and [`Full`](ErrorKind::Full).
    pub fn try_send_shared(&self, header: &[u8], payload: &SharedBuf) -> Result<()> {
        self.post_shared(header, payload, Timeout::Zero)
    }

    /// Like [`send_shared`](Self::send_shared), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `send_shared`, and [`TimedOut`](ErrorKind::TimedOut).
    pub fn send_shared_timeout(
        &self,
        header: &[u8],
        payload: &SharedBuf,
        timeout: Duration,
    ) -> Result<()> {
        self.post_shared(header, payload, Timeout::After(timeout))
    }

    /// Has the handler called with [`Notified`](super::Event::Notified), unless the connection ends
    /// first. It never blocks, and several calls may count as one.
    pub fn notify(&self) {
        self.0.wish(|wishes| wishes.notify = true);
    }

    /// Closes in order, behind what is queued. It never blocks.
    pub fn close(&self) {
        self.0.shut(closed_here);
        self.0.wish(|wishes| wishes.close = true);
    }

    /// Ends the connection at once; see [`Connection::abort`](crate::Connection::abort).
    pub fn abort(&self) {
        self.0.shut(closed_here);
        self.0.wish(|wishes| wishes.abort = true);
    }

    /// Whether sends are refused for good.
    pub fn is_closed(&self) -> bool {
        !self.0.fork_generation.is_current() || lock(&self.0.mail).shut.is_some()
    }

    /// A number that no other connection of this reactor has, or ever will.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// What the two ends agreed on. It is there from [`Established`](super::Event::Established) on.
    pub fn info(&self) -> Option<&Info> {
        self.0.facts.get().map(|(info, _)| info)
    }

    /// The connection's pool. It is there from [`Established`](super::Event::Established) on.
    pub fn pool(&self) -> Option<&Pool> {
        self.0.facts.get().map(|(_, pool)| pool)
    }

    fn post_bytes(&self, bytes: Vec<u8>, timeout: Timeout) -> Result<(), Returned<Vec<u8>>> {
        match self.0.check_copy(bytes.len()).and_then(|()| self.0.admit(timeout)) {
            Ok(mail) => post(mail, Outgoing::Bytes(bytes)),
            Err(error) => return Err(Returned::new(error, bytes)),
        }
        Ok(())
    }

    fn post_shared(&self, header: &[u8], payload: &SharedBuf, timeout: Timeout) -> Result<()> {
        self.0.check_len(payload.len())?;
        check_zero_copy_send(header.len(), payload.pool(), self.pool().unwrap_or(payload.pool()))?;
        let message = Outgoing::Shared(header.to_vec(), Queued::new(payload));
        self.0.admit(timeout).map(|mail| post(mail, message))
    }
}

fn post(mut mail: MutexGuard<'_, Mail>, message: Outgoing) {
    mail.queue.push_back(message);
    mail.count += 1;
    mail.ring();
}

/// Two handles are equal if they name the same connection.
impl PartialEq for Handle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Handle {}

impl std::hash::Hash for Handle {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.id()).finish()
    }
}
