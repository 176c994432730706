//! Encrypting and writing.
//!
//! Invariant: plaintext counts as written only when the kernel has all of its ciphertext. Until then it stays
//! in the caller's queue, so the background flush, `close` and the exit need not know of the ciphertext.

use std::sync::Mutex;

use rustix::io::Errno;

use super::state::State;
use crate::backend::tcp::channel::is_temporary;
use crate::sys::linux::gather::IoVec;
use crate::sys::lock;

/// The most plaintext in one TLS record.
pub(super) const RECORD_LEN: usize = 16 << 10;

/// The plaintext whose records share a system call. The last batch of a write is up to twice as long, since a
/// short rest is not worth a call of its own. No more than that waits in rustls.
const BATCH_LEN: usize = 4 * RECORD_LEN;

/// The most plaintext that one call writes. A reader that keeps up never lets the socket fill, and a long
/// message would then hold the thread. Linux's send buffer takes as much at most, by default.
const MAX_WRITE_LEN: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Output {
    /// The plaintext of one record, gathered from the caller's parts.
    record: Vec<u8>,
    /// How many of the bytes that the next `write` starts with have been encrypted already.
    encrypted_len: usize,
}

impl Output {
    /// As `Channel::write`. `state` is unlocked between batches, so that another thread can read.
    pub(super) fn write(
        &mut self,
        state: &Mutex<State>,
        parts: &[IoVec<'_>],
    ) -> Result<usize, Errno> {
        let offered: usize = parts.iter().map(IoVec::len).sum();
        let mut source = Source { parts, offset: 0 };
        source.advance(self.encrypted_len, |_, _, _| {});
        let mut written = 0;
        while written < offered.min(MAX_WRITE_LEN) {
            let mut state = lock(state);
            if self.encrypted_len == 0 {
                let rest = offered - written;
                let len = if rest < 2 * BATCH_LEN { rest } else { BATCH_LEN };
                self.encrypt(&mut state, &mut source, len)?;
            }
            match state.flush() {
                Ok(()) => written += std::mem::take(&mut self.encrypted_len),
                Err(cause) if is_temporary(cause) && written > 0 => break,
                Err(cause) => return Err(cause),
            }
        }
        // Less is offered than was encrypted only by a caller that has given up the rest of its stream.
        Ok(written.min(offered))
    }

    fn encrypt(
        &mut self,
        state: &mut State,
        source: &mut Source<'_>,
        len: usize,
    ) -> Result<(), Errno> {
        while self.encrypted_len < len {
            self.record.clear();
            source.advance(RECORD_LEN, |part, offset, len| {
                part.append_to(offset..offset + len, &mut self.record);
            });
            state.encrypt(&self.record)?;
            self.encrypted_len += self.record.len();
        }
        Ok(())
    }

    /// Whether the ciphertext that rustls holds is, or is in front of, that of an unfinished `write`.
    pub(super) fn is_in_write(&self) -> bool {
        self.encrypted_len > 0
    }
}

/// The bytes of `parts`, from `offset` in the first.
struct Source<'a> {
    parts: &'a [IoVec<'a>],
    offset: usize,
}

impl Source<'_> {
    /// Passes `len` bytes at most, and calls `each` with the part, the offset and the length of each run.
    fn advance(&mut self, mut len: usize, mut each: impl FnMut(&IoVec<'_>, usize, usize)) {
        while let [part, rest @ ..] = self.parts
            && len > 0
        {
            let run = len.min(part.len() - self.offset);
            each(part, self.offset, run);
            len -= run;
            self.offset += run;
            if self.offset == part.len() {
                *self = Self { parts: rest, offset: 0 };
            }
        }
    }
}
