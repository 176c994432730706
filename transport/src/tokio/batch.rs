//! Many messages for one doorbell, from a task.

use std::fmt;
use std::time::Duration;

use super::outbound::Outbound;
use super::runtime::with_timeout;
use crate::api::Slot;
use crate::conn::{Flush, Ticket, Urgency};
use crate::error::Result;
use crate::pool::{Pool, SharedBuf};
use crate::timeout::Timeout;

/// Queues messages, and rings the doorbell once: on [`flush`](Self::flush), on drop, and before it
/// would wait for room or refuse. Flush it before awaiting anything else.
pub struct Batch<'a> {
    pub(super) outbound: &'a mut Outbound,
}

impl Batch<'_> {
    /// Queues a message, with one copy. It waits for room. Cancel safe.
    ///
    /// # Errors
    /// As for [`Sender::send`](super::Sender::send).
    #[inline]
    pub async fn send(&mut self, message: &[u8]) -> Result<()> {
        self.outbound.send(message, Urgency::Normal, Flush::Later).await
    }

    /// Like [`send`](Self::send), but never waits.
    ///
    /// # Errors
    /// As for [`Sender::try_send`](super::Sender::try_send).
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<()> {
        self.outbound.ready_tx()?.queue(message, Timeout::Zero)
    }

    /// Like [`send`](Self::send), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for [`Sender::send_timeout`](super::Sender::send_timeout).
    pub async fn send_timeout(&mut self, message: &[u8], timeout: Duration) -> Result<()> {
        self.outbound.send_timeout(timeout, message, Urgency::Normal, Flush::Later).await
    }

    /// Reserves room to build a message in. The slot's `send` queues the message. It waits for room. Cancel
    /// safe.
    ///
    /// # Errors
    /// As for [`Sender::reserve`](super::Sender::reserve).
    #[inline]
    pub async fn reserve(&mut self, len: usize) -> Result<Slot<'_>> {
        self.outbound.reserve(len, Flush::Later).await
    }

    /// Like [`reserve`](Self::reserve), but never waits.
    ///
    /// # Errors
    /// As for [`Sender::try_reserve`](super::Sender::try_reserve).
    #[inline]
    pub fn try_reserve(&mut self, len: usize) -> Result<Slot<'_>> {
        Slot::new(self.outbound.ready_tx()?, len, Flush::Later, Timeout::Zero)
    }

    /// Like [`reserve`](Self::reserve), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for [`Sender::reserve_timeout`](super::Sender::reserve_timeout).
    pub async fn reserve_timeout(&mut self, len: usize, timeout: Duration) -> Result<Slot<'_>> {
        with_timeout(timeout, self.reserve(len)).await
    }

    /// Sends `payload` with no copy, and `header` beside it. It goes out at once, behind the messages
    /// that are queued. It waits for room. Cancel safe.
    ///
    /// # Errors
    /// As for [`Sender::send_shared`](super::Sender::send_shared).
    pub async fn send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> Result<Ticket> {
        self.outbound.send_shared(header, payload).await
    }

    /// Like [`send_shared`](Self::send_shared), but never waits.
    ///
    /// # Errors
    /// As for [`Sender::try_send_shared`](super::Sender::try_send_shared).
    pub fn try_send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> Result<Ticket> {
        self.outbound.ready_tx()?.send_shared(header, payload, Timeout::Zero)
    }

    /// Like [`send_shared`](Self::send_shared), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for [`Sender::send_shared_timeout`](super::Sender::send_shared_timeout).
    pub async fn send_shared_timeout(
        &mut self,
        header: &[u8],
        payload: &SharedBuf,
        timeout: Duration,
    ) -> Result<Ticket> {
        with_timeout(timeout, self.send_shared(header, payload)).await
    }

    /// The connection's pool.
    pub fn pool(&self) -> &Pool {
        &self.outbound.tx.end.common.pool
    }

    /// Sends what is queued. It never waits, and the batch can go on.
    ///
    /// # Errors
    /// If the connection has ended. Dropping the batch leaves that error to the next call.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.outbound.tx.flush()
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        // The error stays with the connection.
        let _ = self.flush();
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").finish_non_exhaustive()
    }
}
