//! A message of unknown length, which starts in the ring and moves to a pool buffer if it outgrows the
//! room there. Invariant: once a write has failed, the message is never sent.

use super::Tx;
use crate::error::{Error, ErrorKind, Result};
use crate::pool::Buf;
use crate::timeout::Timeout;

/// The ring room to start with, so that a short message is not moved for want of a few bytes.
const START: usize = 1024;

#[derive(Default)]
pub(crate) struct Draft {
    pub(crate) len: usize,
    /// Where the message is once it has left the ring.
    buf: Option<Buf>,
    /// Another message must go first, so this one cannot be built in the ring.
    pub(crate) avoids_ring: bool,
    failed: Option<Error>,
}

/// What is left to do to send a draft.
pub(crate) enum Rest {
    Nothing,
    /// It is short after all, or empty, and travels in the ring.
    Copy(Option<Buf>),
    Lend(Buf),
}

impl Draft {
    pub(crate) fn write(&mut self, tx: &mut Tx, bytes: &[u8], timeout: Timeout) -> Result<usize> {
        let start = self.len;
        match self.grow(tx, start + bytes.len(), timeout) {
            Ok(message) => message[start..].copy_from_slice(bytes),
            Err(error) => return Err(self.failed.insert(error).clone()),
        }
        self.len += bytes.len();
        Ok(bytes.len())
    }

    /// Sends the message if it is in the ring.
    pub(crate) fn finish(self, tx: &mut Tx) -> Result<Rest> {
        self.failed.map_or(Ok(()), Err)?;
        let Some(mut buf) = self.buf else {
            return match self.len {
                0 => Ok(Rest::Copy(None)),
                len => tx.commit(len, false, true).map(|()| Rest::Nothing),
            };
        };
        buf.truncate(self.len);
        Ok(if self.len <= tx.ring_limit { Rest::Copy(Some(buf)) } else { Rest::Lend(buf) })
    }

    /// Room for the message to have `len` bytes.
    fn grow<'a>(
        &'a mut self,
        tx: &'a mut Tx,
        len: usize,
        timeout: Timeout,
    ) -> Result<&'a mut [u8]> {
        tx.end.common.fork_generation.check()?;
        if self.buf.is_none() && !self.avoids_ring {
            if self.len == 0 {
                match tx.reserve(len.max(START.min(tx.ring_limit)), timeout) {
                    Err(error) if error.kind() != ErrorKind::Full => return Err(error),
                    _ => {}
                }
            }
            if tx.fits(len) {
                return Ok(tx.payload_mut(len));
            }
        }
        if self.buf.as_ref().is_none_or(|buf| buf.len() < len) {
            tx.check_len(len)?;
            let pool = &tx.end.common.pool;
            let ample = len.max(2 * self.len).min(tx.end.common.params.max_message);
            let mut larger = pool.try_alloc(ample).or_else(|_| pool.alloc_within(len, timeout))?;
            if self.len > 0 {
                let written = self.buf.as_deref().unwrap_or_else(|| tx.payload(self.len));
                larger[..self.len].copy_from_slice(&written[..self.len]);
                tx.count_copies(1);
            }
            self.buf = Some(larger);
        }
        Ok(&mut self.buf.as_mut().expect("made above")[..len])
    }
}
