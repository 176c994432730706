//! Messages that are built in place.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::conn::{Staged, Tx};
use crate::error::Result;
use crate::timeout::Timeout;

/// Room for one message, from [`reserve`](crate::Sender::reserve), aligned to 16 bytes. It holds
/// whatever this end sent from there before. Dropping it sends nothing.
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
    /// Whether the message is in `tx.staged`, and not in the ring.
    pooled: bool,
    /// False in a batch.
    flushes: bool,
}

impl<'a> Slot<'a> {
    #[inline(always)]
    pub(crate) fn new(tx: &'a mut Tx, len: usize, flushes: bool, timeout: Timeout) -> Result<Self> {
        Self::make_room(tx, len, timeout)?;
        Ok(Self::in_room(tx, len, flushes))
    }

    #[inline(always)]
    pub(crate) fn make_room(tx: &mut Tx, len: usize, timeout: Timeout) -> Result<()> {
        if tx.reserve(len, timeout)? { Ok(()) } else { tx.stage_slot(len, &mut { timeout }) }
    }

    /// To be called straight after `make_room`.
    #[inline(always)]
    pub(crate) fn in_room(tx: &'a mut Tx, len: usize, flushes: bool) -> Self {
        Self { pooled: len > tx.ring_limit, tx, len, flushes }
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
        self.finish(false)
    }

    /// Like [`send`](Self::send), and marks the message [urgent](crate::Sender::send_urgent). In a
    /// batch it also flushes.
    ///
    /// # Errors
    /// As for `send`.
    pub fn send_urgent(self) -> Result<()> {
        self.finish(true)
    }

    #[inline(always)]
    fn finish(self, urgent: bool) -> Result<()> {
        if self.pooled {
            return self.tx.send_slot(self.len, urgent);
        }
        self.tx.commit(self.len, urgent, self.flushes || urgent)
    }
}

fn staged_bytes(staged: Option<&Staged>) -> &[u8] {
    &staged.expect("staged until the slot is dropped").buf
}

impl Deref for Slot<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        if self.pooled {
            &staged_bytes(self.tx.staged.as_ref())[..self.len]
        } else {
            self.tx.payload(self.len)
        }
    }
}

impl DerefMut for Slot<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        if !self.pooled {
            self.tx.copy_ring_after_fork();
            return self.tx.payload_mut(self.len);
        }
        &mut self.tx.staged.as_mut().expect("staged until the slot is dropped").buf[..self.len]
    }
}

impl Drop for Slot<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.pooled {
            self.tx.unstage();
        }
    }
}

impl fmt::Debug for Slot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").field("len", &self.len).finish()
    }
}
