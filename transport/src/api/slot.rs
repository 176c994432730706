//! Messages that are built in place.

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use crate::conn::{Staged, Tx};
use crate::error::Result;
use crate::patience::Patience;
use crate::pool::Buf;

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
    pub(crate) fn new(
        tx: &'a mut Tx,
        len: usize,
        flushes: bool,
        patience: Patience,
    ) -> Result<Self> {
        Self::make_room(tx, len, patience)?;
        Ok(Self::in_room(tx, len, flushes))
    }

    #[inline(always)]
    pub(super) fn make_room(tx: &mut Tx, len: usize, patience: Patience) -> Result<()> {
        if tx.reserve(len, patience)? { Ok(()) } else { tx.stage_slot(len, patience) }
    }

    /// To be called straight after `make_room`.
    #[inline(always)]
    pub(super) fn in_room(tx: &'a mut Tx, len: usize, flushes: bool) -> Self {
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

/// One message of unknown length, as an [`io::Write`]; from [`writer`](crate::Sender::writer).
///
/// It starts in the ring, and moves to a pool buffer if it outgrows the room there; each move is a
/// counted copy. Writing blocks as [`reserve`](crate::Sender::reserve) does, and `flush` does nothing.
/// Dropping it sends nothing.
///
/// ```
/// use std::io::Write;
///
/// let (mut a, mut b) = ringway::Connection::pair("shm://")?;
/// let mut writer = a.writer();
/// write!(writer, "{} + {} = {}", 1, 2, 1 + 2)?;
/// writer.send()?;
/// assert_eq!(&b.recv()?.unwrap()[..], b"1 + 2 = 3");
/// # Ok::<(), ringway::Error>(())
/// ```
#[must_use = "a writer sends nothing until `send` is called"]
pub struct MessageWriter<'a> {
    tx: &'a mut Tx,
    len: usize,
    /// Where the message is once it has left the ring.
    buf: Option<Buf>,
    /// A write has failed, so the message has a hole.
    failed: Option<crate::Error>,
}

impl<'a> MessageWriter<'a> {
    /// The ring room to start with, so that a short message is not moved for want of a few bytes.
    const START: usize = 1024;

    pub(crate) fn new(tx: &'a mut Tx) -> Self {
        Self { tx, len: 0, buf: None, failed: None }
    }

    /// Sends what has been written. It blocks only if the message has left the ring.
    ///
    /// # Errors
    /// As for [`send`](crate::Sender::send), or the error of a write that failed: a message with a
    /// hole is never sent.
    pub fn send(self) -> Result<()> {
        self.failed.map_or(Ok(()), Err)?;
        match self.buf {
            None if self.len == 0 => self.tx.send(&[], false, Patience::Forever),
            None => self.tx.commit(self.len, false, true),
            // It met the ring's end, and is short after all.
            Some(buf) if self.len <= self.tx.ring_limit => {
                self.tx.send(&buf[..self.len], false, Patience::Forever)
            }
            Some(mut buf) => {
                buf.truncate(self.len);
                Ok(self.tx.send_buf(buf, Patience::Forever)?)
            }
        }
    }

    /// Room for the message to have `len` bytes.
    fn grow(&mut self, len: usize) -> Result<&mut [u8]> {
        if self.len == 0 && self.buf.is_none() {
            self.tx.reserve(len.max(Self::START.min(self.tx.ring_limit)), Patience::Forever)?;
        }
        if self.buf.is_none() && self.tx.fits(len) {
            return Ok(self.tx.payload_mut(len));
        }
        if self.buf.as_ref().is_none_or(|buf| buf.len() < len) {
            self.tx.check_len(len)?;
            let common = &self.tx.end.common;
            let ample = len.max(2 * self.len).min(common.terms.max_message);
            let mut larger = common.pool.try_alloc(ample).or_else(|_| common.pool.alloc(len))?;
            let written =
                self.buf.as_ref().map_or_else(|| self.tx.payload(self.len), |buf| &buf[..self.len]);
            larger[..self.len].copy_from_slice(written);
            self.tx.count_copies((self.len > 0).into());
            self.buf = Some(larger);
        }
        Ok(&mut self.buf.as_mut().expect("made above")[..len])
    }
}

impl io::Write for MessageWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let start = self.len;
        match self.grow(start + bytes.len()) {
            Ok(message) => message[start..].copy_from_slice(bytes),
            Err(error) => return Err(self.failed.insert(error).clone().into()),
        }
        self.len += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for MessageWriter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageWriter").field("len", &self.len).finish()
    }
}
