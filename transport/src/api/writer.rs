//! Messages that a serializer writes.

use std::{fmt, io};

use crate::conn::{Draft, Tx, Unsent, Urgency};
use crate::error::Result;
use crate::timeout::Timeout;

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
    draft: Draft,
}

impl<'a> MessageWriter<'a> {
    pub(crate) fn new(tx: &'a mut Tx) -> Self {
        Self { tx, draft: Draft::default() }
    }

    /// Sends what has been written. It blocks only if the message is empty or has left the ring.
    ///
    /// # Errors
    /// As for [`send`](crate::Sender::send), or the error of a write that failed: a message that
    /// lacks a part is never sent.
    pub fn send(self) -> Result<()> {
        match self.draft.finish(self.tx)? {
            Unsent::Nothing => Ok(()),
            Unsent::Short(buf) => {
                self.tx.send(buf.as_deref().unwrap_or(&[]), Urgency::Normal, Timeout::Never)
            }
            Unsent::Large(buf) => Ok(self.tx.send_buf(buf, Timeout::Never)?),
        }
    }
}

impl io::Write for MessageWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.draft.write(self.tx, bytes, Timeout::Never)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for MessageWriter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageWriter").field("len", &self.draft.len).finish()
    }
}
