//! Many messages for one doorbell, from a task.

use std::fmt;

use super::outbound::Outbound;
use crate::api::Slot;
use crate::error::Result;
use crate::patience::Patience;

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
        self.outbound.with(message.len(), |tx| tx.queue(message, Patience::None)).await
    }

    /// Like [`send`](Self::send), but never waits.
    ///
    /// # Errors
    /// As for [`Sender::try_send`](super::Sender::try_send).
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<()> {
        self.outbound.now()?.queue(message, Patience::None)
    }

    /// Lends room to build a message in, whose `send` queues it. It waits for room. Cancel safe.
    ///
    /// # Errors
    /// As for [`Sender::reserve`](super::Sender::reserve).
    #[inline]
    pub async fn reserve(&mut self, len: usize) -> Result<Slot<'_>> {
        self.outbound.with(len, |tx| Slot::make_room(tx, len, Patience::None)).await?;
        Ok(Slot::in_room(&mut self.outbound.tx, len, false))
    }

    /// Like [`reserve`](Self::reserve), but never waits.
    ///
    /// # Errors
    /// As for [`Sender::try_reserve`](super::Sender::try_reserve).
    #[inline]
    pub fn try_reserve(&mut self, len: usize) -> Result<Slot<'_>> {
        Slot::new(self.outbound.now()?, len, false, Patience::None)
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
