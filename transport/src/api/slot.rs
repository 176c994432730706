//! Messages that are built in place.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::conn::{Flush, Tx, Urgency};
use crate::error::Result;
use crate::timeout::Timeout;

/// Room for one message, from [`reserve`](crate::Sender::reserve), aligned to 16 bytes. It is not
/// zeroed, and holds whatever this end sent from that memory before.
///
/// Dropping it sends nothing.
///
/// ```
/// let (mut a, mut b) = ringway::Connection::pair("shm://")?;
/// let mut slot = a.reserve(64)?;
/// slot[..5].copy_from_slice(b"hello");
/// slot.truncate(5);
/// slot.send()?;
/// assert_eq!(&b.recv()?.unwrap()[..], b"hello");
/// # Ok::<(), ringway::Error>(())
/// ```
#[must_use = "a slot sends nothing until `send` is called"]
pub struct Slot<'a> {
    tx: &'a mut Tx,
    len: usize,
    /// Whether the message is in the pool buffer `tx.staged`, and not in the ring.
    is_staged: bool,
    flush: Flush,
}

impl<'a> Slot<'a> {
    #[inline(always)]
    pub(crate) fn new(tx: &'a mut Tx, len: usize, flush: Flush, timeout: Timeout) -> Result<Self> {
        Self::make_room(tx, len, timeout)?;
        Ok(Self::in_room(tx, len, flush))
    }

    /// Reserves `len` bytes in the ring, or stages a pool buffer if the message is large.
    #[inline(always)]
    pub(crate) fn make_room(tx: &mut Tx, len: usize, timeout: Timeout) -> Result<()> {
        let fits_ring = tx.reserve(len, timeout)?;
        if fits_ring {
            return Ok(());
        }
        // A copy, so that only this rare path has to keep the timeout in memory.
        let mut timeout = timeout;
        tx.stage_slot(len, &mut timeout)
    }

    /// The slot for the room that `make_room` has just made. The two are separate for callers that
    /// retry `make_room`, and so cannot let it borrow `tx` for `'a`.
    #[inline(always)]
    pub(crate) fn in_room(tx: &'a mut Tx, len: usize, flush: Flush) -> Self {
        Self { is_staged: len > tx.ring_limit, tx, len, flush }
    }

    /// Shortens the message to `len` bytes. It does nothing if the message is no longer than that.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Sends the message, with no copy. It never blocks, since the room is reserved.
    ///
    /// # Errors
    /// If the connection has ended since.
    #[inline(always)]
    pub fn send(self) -> Result<()> {
        self.finish(Urgency::Normal)
    }

    /// Like [`send`](Self::send), and marks the message [urgent](crate::Sender::send_urgent). In a
    /// batch it also flushes.
    ///
    /// # Errors
    /// As for `send`.
    pub fn send_urgent(self) -> Result<()> {
        self.finish(Urgency::Urgent)
    }

    #[inline(always)]
    fn finish(self, urgency: Urgency) -> Result<()> {
        if self.is_staged {
            return self.tx.send_slot(self.len, urgency);
        }
        let flush = if urgency.is_urgent() { Flush::OnSend } else { self.flush };
        self.tx.commit(self.len, urgency, flush)
    }
}

impl Deref for Slot<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        if self.is_staged {
            &self.tx.staged.as_ref().expect("staged until the slot is dropped").buf[..self.len]
        } else {
            self.tx.payload(self.len)
        }
    }
}

impl DerefMut for Slot<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        if !self.is_staged {
            self.tx.copy_ring_after_fork();
            return self.tx.payload_mut(self.len);
        }
        &mut self.tx.staged.as_mut().expect("staged until the slot is dropped").buf[..self.len]
    }
}

impl Drop for Slot<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_staged {
            self.tx.unstage();
        }
    }
}

impl fmt::Debug for Slot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").field("len", &self.len).finish()
    }
}
