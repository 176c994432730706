//! What the messages hold, and the ways to send and receive one.
//!
//! Every byte depends on the message's number and on its own offset, so one pass finds a message that
//! is lost, repeated, stale, shifted or damaged. The compiler vectorises both writing and checking.

use clap::ValueEnum;
use ringway::{Connection, TryRecv};

/// 2^64 over the golden ratio: odd, and its multiples differ in every byte.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
/// The step from word to word: another odd number with no zero byte.
const STEP: u64 = 0x0123_4567_89ab_cdef;
/// Messages for each doorbell on the batch path: enough that the doorbell no longer counts.
pub(crate) const BATCH: u64 = 32;

/// Writes the pattern of message `number`.
#[inline]
pub(crate) fn fill(message: &mut [u8], number: u64) {
    let mut value = number.wrapping_add(1).wrapping_mul(SPREAD);
    let (words, tail) = message.as_chunks_mut();
    for word in words {
        *word = value.to_le_bytes();
        value = value.wrapping_add(STEP);
    }
    if !tail.is_empty() {
        tail.copy_from_slice(&value.to_le_bytes()[..tail.len()]);
    }
}

/// Whether `message` is what [`fill`] makes of `len` bytes.
#[inline]
pub(crate) fn is_intact(message: &[u8], len: usize, number: u64) -> bool {
    let mut value = number.wrapping_add(1).wrapping_mul(SPREAD);
    let (words, tail) = message.as_chunks();
    let mut wrong = 0;
    for word in words {
        wrong |= u64::from_le_bytes(*word) ^ value;
        value = value.wrapping_add(STEP);
    }
    wrong == 0
        && message.len() == len
        && (tail.is_empty() || *tail == value.to_le_bytes()[..tail.len()])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum SendPath {
    /// Build each message in place, with no copy
    Reserve,
    /// Build it elsewhere, and have the library copy it
    Send,
    /// Build in place, and ring one doorbell for 32 messages
    Batch,
    /// Build it in a pool buffer, and send that
    Pooled,
    /// As send, and receive owned messages with `recv`. All other paths borrow them
    Plain,
}

impl SendPath {
    /// Waits for a message, and passes it to `read`. `None` means that the peer has closed.
    #[inline(always)]
    pub(crate) fn recv<T>(
        self,
        conn: &mut Connection,
        read: impl FnOnce(&[u8]) -> T,
    ) -> ringway::Result<Option<T>> {
        Ok(match self {
            Self::Plain => conn.recv()?.map(|message| read(&message)),
            _ => conn.recv_ref()?.map(|message| read(&message)),
        })
    }

    /// Passes a message to `read`, if one has arrived.
    #[inline]
    pub(crate) fn try_recv<T>(
        self,
        conn: &mut Connection,
        read: impl FnOnce(&[u8]) -> T,
    ) -> ringway::Result<TryRecv<T>> {
        Ok(match self {
            Self::Plain => conn.try_recv()?.map(|message| read(&message)),
            _ => conn.try_recv_ref()?.map(|message| read(&message)),
        })
    }

    /// Waits for messages, and passes them to `read`: one on the plain path, and else all that have arrived.
    #[inline]
    pub(crate) fn drain(
        self,
        conn: &mut Connection,
        mut read: impl FnMut(&[u8]),
    ) -> ringway::Result<Option<usize>> {
        match self {
            Self::Plain => Ok(self.recv(conn, &mut read)?.map(|()| 1)),
            _ => conn.drain(read),
        }
    }

    /// Passes the messages that have arrived to `read`. The plain path stops after [`BATCH`] of them,
    /// so that other connections get their turn.
    pub(crate) fn try_drain(
        self,
        conn: &mut Connection,
        mut read: impl FnMut(&[u8]),
    ) -> ringway::Result<TryRecv<usize>> {
        if self != Self::Plain {
            return conn.try_drain(read);
        }
        let first = self.try_recv(conn, &mut read)?;
        if first != TryRecv::Message(()) {
            return Ok(first.map(|()| 0));
        }
        let mut count = 1;
        while count < BATCH as usize && self.try_recv(conn, &mut read)? == TryRecv::Message(()) {
            count += 1;
        }
        Ok(TryRecv::Message(count))
    }
}

/// Makes and sends messages of one length by one path.
pub(crate) struct MessageWriter {
    pub(crate) len: usize,
    pub(crate) path: SendPath,
    /// Where [`SendPath::Send`] and [`SendPath::Plain`] build their messages.
    scratch: Vec<u8>,
}

impl MessageWriter {
    pub(crate) fn new(len: usize, path: SendPath) -> Self {
        let copies = matches!(path, SendPath::Send | SendPath::Plain);
        Self { len, path, scratch: vec![0; if copies { len } else { 0 }] }
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, conn: &mut Connection, number: u64) -> ringway::Result<()> {
        match self.path {
            SendPath::Reserve | SendPath::Batch => {
                let mut slot = conn.reserve(self.len)?;
                fill(&mut slot, number);
                slot.send()
            }
            SendPath::Send | SendPath::Plain => {
                fill(&mut self.scratch, number);
                conn.send(&self.scratch)
            }
            SendPath::Pooled => {
                let mut buf = conn.pool().alloc(self.len)?;
                fill(&mut buf, number);
                Ok(conn.send_buf(buf)?)
            }
        }
    }

    /// Sends `count` messages, numbered from `first`.
    pub(crate) fn send_many(
        &mut self,
        conn: &mut Connection,
        first: u64,
        count: u64,
    ) -> ringway::Result<()> {
        if self.path != SendPath::Batch {
            for number in first..first + count {
                self.send(conn, number)?;
            }
            return Ok(());
        }
        let mut batch = conn.batch();
        for n in 0..count {
            let mut slot = batch.reserve(self.len)?;
            fill(&mut slot, first + n);
            slot.send()?;
            if n % BATCH == BATCH - 1 {
                batch.flush()?;
            }
        }
        batch.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_number_or_length_is_found() {
        for len in [1, 7, 8, 9, 64, 100] {
            let mut message = vec![0; len];
            assert!(!is_intact(&message, len, 0));
            fill(&mut message, 5);
            assert!(is_intact(&message, len, 5));
            assert!(!is_intact(&message, len, 6) && !is_intact(&message[..len - 1], len, 5));
            for at in 0..len {
                message[at] ^= 1;
                assert!(!is_intact(&message, len, 5), "byte {at} of {len}");
                message[at] ^= 1;
            }
        }
    }
}
