//! [`Handle`]: one connection, as other threads reach it. Every call goes through its `Mailbox`.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::mailbox::{AbortReason, Mailbox, QueuedMessage, closed_locally};
use crate::backend::Info;
use crate::conn::check_zero_copy_send;
use crate::error::{Result, Returned};
use crate::pool::{Pool, QueuedBuf, SharedBuf};
use crate::timeout::Timeout;

/// Reaches one connection of a reactor from any thread. Clones share one bounded queue.
///
/// What a send accepts goes out in order, before any orderly close. If the connection ends first, its
/// [`Closed`](super::Event::Closed) event is an error that counts the messages. Sends may begin
/// before the connection is established. Dropping a handle does nothing.
///
/// On a reactor's own thread no call blocks: all act as their `try_` forms. In a forked child sends
/// fail with [`Forked`](crate::ErrorKind::Forked), and the other calls do nothing.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Mailbox>);

impl Handle {
    /// Queues a message, which the reactor copies once. It blocks while the queue is full.
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge), [`Closed`](crate::ErrorKind::Closed), or whatever else has ended
    /// the connection. The message comes back in the error.
    pub fn send(&self, message: impl Into<Vec<u8>>) -> Result<(), Returned<Vec<u8>>> {
        self.push_bytes(message.into(), Timeout::Never)
    }

    /// Like [`send`](Self::send), but never blocks.
    ///
    /// # Errors
    /// As for `send`, and [`Full`](crate::ErrorKind::Full).
    pub fn try_send(&self, message: impl Into<Vec<u8>>) -> Result<(), Returned<Vec<u8>>> {
        self.push_bytes(message.into(), Timeout::Zero)
    }

    /// Like [`send`](Self::send), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `send`, and [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn send_timeout(
        &self,
        message: impl Into<Vec<u8>>,
        timeout: Duration,
    ) -> Result<(), Returned<Vec<u8>>> {
        self.push_bytes(message.into(), Timeout::After(timeout))
    }

    /// Queues a payload of the connection's [`pool`](Self::pool), which is not copied, with a header
    /// as in [`Sender::send_shared`](crate::Sender::send_shared). It blocks while the queue is full.
    /// No [`SendCompleted`](super::Event::SendCompleted) follows; [`SharedBuf::reclaim`] waits for it.
    ///
    /// # Errors
    /// As for [`send`](Self::send), and [`ForeignBuffer`](crate::ErrorKind::ForeignBuffer).
    pub fn send_shared(&self, header: &[u8], payload: &SharedBuf) -> Result<()> {
        self.push_shared(header, payload, Timeout::Never)
    }

    /// Like [`send_shared`](Self::send_shared), but never blocks.
    ///
    /// # Errors
    /// As for `send_shared`, and [`Full`](crate::ErrorKind::Full).
    pub fn try_send_shared(&self, header: &[u8], payload: &SharedBuf) -> Result<()> {
        self.push_shared(header, payload, Timeout::Zero)
    }

    /// Like [`send_shared`](Self::send_shared), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `send_shared`, and [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn send_shared_timeout(
        &self,
        header: &[u8],
        payload: &SharedBuf,
        timeout: Duration,
    ) -> Result<()> {
        self.push_shared(header, payload, Timeout::After(timeout))
    }

    /// Has the handler called with [`Notified`](super::Event::Notified), unless the connection ends
    /// first. It never blocks, and several calls may count as one.
    pub fn notify(&self) {
        self.mailbox().record_call(|calls| calls.notify = true);
    }

    /// Closes in order, behind what is queued. It never blocks.
    pub fn close(&self) {
        self.mailbox().close(closed_locally);
        self.mailbox().record_call(|calls| calls.close = true);
    }

    /// Ends the connection at once; see [`Connection::abort`](crate::Connection::abort).
    pub fn abort(&self) {
        self.abort_with(&[]);
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`](crate::Connection::abort_with).
    pub fn abort_with(&self, reason: &[u8]) {
        let reason = AbortReason::new(reason);
        self.mailbox().close(closed_locally);
        self.mailbox().record_call(|calls| _ = calls.abort.get_or_insert(reason));
    }

    /// Whether sends are refused for good.
    pub fn is_closed(&self) -> bool {
        self.mailbox().is_closed()
    }

    /// A number that no other connection of this reactor has, or ever will.
    pub fn id(&self) -> u64 {
        self.mailbox().id
    }

    /// What the two ends agreed on. It is there from [`Established`](super::Event::Established) on.
    pub fn info(&self) -> Option<&Info> {
        self.mailbox().info()
    }

    /// The connection's pool. It is there from [`Established`](super::Event::Established) on.
    pub fn pool(&self) -> Option<&Pool> {
        self.mailbox().pool()
    }

    pub(super) fn mailbox(&self) -> &Arc<Mailbox> {
        &self.0
    }

    fn push_bytes(&self, bytes: Vec<u8>, timeout: Timeout) -> Result<(), Returned<Vec<u8>>> {
        match self.mailbox().check_copy(bytes.len()).and_then(|()| self.mailbox().reserve(timeout))
        {
            Ok(permit) => permit.push(QueuedMessage::Bytes(bytes)),
            Err(error) => return Err(Returned::new(error, bytes)),
        }
        Ok(())
    }

    fn push_shared(&self, header: &[u8], payload: &SharedBuf, timeout: Timeout) -> Result<()> {
        self.mailbox().check_len(payload.len())?;
        // Until the connection is established its pool is unknown, and the send checks it later.
        let conn_pool = self.pool().unwrap_or(payload.pool());
        check_zero_copy_send(header.len(), payload.pool(), conn_pool)?;
        let message =
            QueuedMessage::Shared { header: header.to_vec(), payload: QueuedBuf::new(payload) };
        self.mailbox().reserve(timeout)?.push(message);
        Ok(())
    }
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
