//! A message of unknown length, which starts in the ring and moves to a pool buffer if it outgrows the
//! room there. Invariant: once a write has failed, the message is never sent.

use super::tx::{Flush, Tx, Urgency};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::Buf;
use crate::timeout::Timeout;

/// The ring room to reserve at first, so that a short message is not moved for want of a few bytes.
const INITIAL_ROOM: usize = 1024;

#[derive(Default)]
pub(crate) struct Draft {
    /// The bytes written so far.
    pub(crate) len: usize,
    /// Holds the message once it has left the ring.
    buf: Option<Buf>,
    /// Set if another message must be sent first, so that this one cannot be built in the ring.
    pub(crate) avoids_ring: bool,
    write_error: Option<Error>,
}

/// What `Draft::finish` leaves for its caller to send, since sending it may have to wait.
pub(crate) enum Unsent {
    /// The message was in the ring, and has been sent.
    Nothing,
    /// The message is short enough to be copied into the ring. `None` is the empty message.
    Short(Option<Buf>),
    /// The message is too long for the ring, and goes zero-copy.
    Large(Buf),
}

impl Draft {
    pub(crate) fn write(&mut self, tx: &mut Tx, bytes: &[u8], timeout: Timeout) -> Result<usize> {
        let start = self.len;
        match self.grow(tx, start + bytes.len(), timeout) {
            Ok(message) => message[start..].copy_from_slice(bytes),
            Err(error) => {
                self.write_error = Some(error.clone());
                return Err(error);
            }
        }
        self.len += bytes.len();
        Ok(bytes.len())
    }

    /// Sends the message if it is in the ring, and else returns it. It never waits.
    pub(crate) fn finish(self, tx: &mut Tx) -> Result<Unsent> {
        if let Some(error) = self.write_error {
            return Err(error);
        }
        let Some(mut buf) = self.buf else {
            if self.len == 0 {
                return Ok(Unsent::Short(None));
            }
            tx.commit(self.len, Urgency::Normal, Flush::OnSend)?;
            return Ok(Unsent::Nothing);
        };
        buf.truncate(self.len);
        Ok(if self.len <= tx.ring_limit { Unsent::Short(Some(buf)) } else { Unsent::Large(buf) })
    }

    /// Makes room for `new_len` bytes, and returns that room. It starts with the bytes written so far.
    fn grow<'a>(
        &'a mut self,
        tx: &'a mut Tx,
        new_len: usize,
        timeout: Timeout,
    ) -> Result<&'a mut [u8]> {
        tx.end.common.fork_generation.check()?;
        if self.buf.is_none() && !self.avoids_ring {
            if self.len == 0 {
                match tx.reserve(new_len.max(INITIAL_ROOM.min(tx.ring_limit)), timeout) {
                    Err(error) if error.kind() != ErrorKind::Full => return Err(error),
                    // If the ring is full, `fits` decides whether a pool buffer is needed.
                    _ => {}
                }
            }
            if tx.fits(new_len) {
                return Ok(tx.payload_mut(new_len));
            }
        }
        if self.buf.as_ref().is_none_or(|buf| buf.len() < new_len) {
            tx.check_len(new_len)?;
            let pool = &tx.end.common.pool;
            let doubled_len = new_len.max(2 * self.len).min(tx.end.common.params.max_message);
            let mut larger = pool.try_alloc(doubled_len).or_else(|_| tx.alloc(new_len, timeout))?;
            if self.len > 0 {
                let written = self.buf.as_deref().unwrap_or_else(|| tx.payload(self.len));
                larger[..self.len].copy_from_slice(&written[..self.len]);
                tx.count_copy();
            }
            self.buf = Some(larger);
        }
        Ok(&mut self.buf.as_mut().expect("made above")[..new_len])
    }
}
