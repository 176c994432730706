//! Many messages for one doorbell.

use std::fmt;
use std::time::Duration;

use super::slot::Slot;
use crate::conn::{Flush, Ticket, Tx};
use crate::error::Result;
use crate::pool::{Pool, SharedBuf};
use crate::timeout::Timeout;

/// Queues messages, and rings the doorbell once: on [`flush`](Self::flush), on drop, and before it
/// would block or refuse. That is one post on RDMA, one write on TCP, and one fence on shared memory.
///
/// A message too long for the ring goes out at once, behind those that are queued.
///
/// ```
/// let (mut a, mut b) = ringway::Connection::pair("shm://")?;
/// let mut batch = a.batch();
/// for n in 0..100u32 {
///     batch.send(&n.to_le_bytes())?;
/// }
/// batch.flush()?;
/// assert_eq!(b.drain(|message| assert_eq!(message.len(), 4))?, Some(100));
/// # Ok::<(), ringway::Error>(())
/// ```
pub struct Batch<'a> {
    tx: &'a mut Tx,
}

impl<'a> Batch<'a> {
    #[inline]
    pub(crate) fn new(tx: &'a mut Tx) -> Self {
        Self { tx }
    }

    /// Queues a message, with one copy. It blocks while there is no room.
    ///
    /// # Errors
    /// As for [`Sender::send`](crate::Sender::send).
    #[inline(always)]
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.tx.queue(message, Timeout::Never)
    }

    /// Like [`send`](Self::send), but never blocks.
    ///
    /// # Errors
    /// As for [`Sender::try_send`](crate::Sender::try_send).
    #[inline(always)]
    pub fn try_send(&mut self, message: &[u8]) -> Result<()> {
        self.tx.queue(message, Timeout::Zero)
    }

    /// Like [`send`](Self::send), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for [`Sender::send_timeout`](crate::Sender::send_timeout).
    pub fn send_timeout(&mut self, message: &[u8], timeout: Duration) -> Result<()> {
        self.tx.queue(message, Timeout::After(timeout))
    }

    /// Reserves room to build a message in, with no copy. Its `send` queues it.
    ///
    /// # Errors
    /// As for [`Sender::reserve`](crate::Sender::reserve).
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Result<Slot<'_>> {
        Slot::new(self.tx, len, Flush::Later, Timeout::Never)
    }

    /// Like [`reserve`](Self::reserve), but never blocks.
    ///
    /// # Errors
    /// As for [`Sender::try_reserve`](crate::Sender::try_reserve).
    #[inline(always)]
    pub fn try_reserve(&mut self, len: usize) -> Result<Slot<'_>> {
        Slot::new(self.tx, len, Flush::Later, Timeout::Zero)
    }

    /// Like [`reserve`](Self::reserve), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for [`Sender::reserve_timeout`](crate::Sender::reserve_timeout).
    pub fn reserve_timeout(&mut self, len: usize, timeout: Duration) -> Result<Slot<'_>> {
        Slot::new(self.tx, len, Flush::Later, Timeout::After(timeout))
    }

    /// Sends `payload` with no copy, and `header` beside it. It goes out at once, behind the messages
    /// that are queued. It blocks while too much is in flight.
    ///
    /// # Errors
    /// As for [`Sender::send_shared`](crate::Sender::send_shared).
    pub fn send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> Result<Ticket> {
        self.tx.send_shared(header, payload, Timeout::Never)
    }

    /// Like [`send_shared`](Self::send_shared), but never blocks.
    ///
    /// # Errors
    /// As for [`Sender::try_send_shared`](crate::Sender::try_send_shared).
    pub fn try_send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> Result<Ticket> {
        self.tx.send_shared(header, payload, Timeout::Zero)
    }

    /// Like [`send_shared`](Self::send_shared), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for [`Sender::send_shared_timeout`](crate::Sender::send_shared_timeout).
    pub fn send_shared_timeout(
        &mut self,
        header: &[u8],
        payload: &SharedBuf,
        timeout: Duration,
    ) -> Result<Ticket> {
        self.tx.send_shared(header, payload, Timeout::After(timeout))
    }

    /// The connection's pool.
    pub fn pool(&self) -> &Pool {
        &self.tx.end.common.pool
    }

    /// Sends what is queued. It never blocks, and the batch can go on.
    ///
    /// # Errors
    /// If the connection has ended. Dropping the batch leaves that error to the next call.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.tx.flush()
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
