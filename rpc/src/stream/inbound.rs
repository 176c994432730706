//! The items that have arrived on a stream, and the peer's credit. It has no I/O and no lock.
//!
//! Invariant: the stored items cost less than the window plus one message and its attachment.

use std::collections::VecDeque;
use std::ops::Deref;

use super::{CHUNK_LEN, Chunk, cost};
use crate::wire::{Malformed, take_field};

/// `A` is an attachment.
pub(crate) struct Inbound<A> {
    chunks: VecDeque<Chunk<A>>,
    /// The attachment of the item that comes next.
    next_attachment: Option<A>,
    window: i64,
    /// What the peer may still send. Its last message may take this below zero.
    peer_credit: i64,
    /// The cost of the items that have been taken, and not yet returned as credit.
    owed: i64,
}

impl<A: Deref<Target = [u8]>> Inbound<A> {
    pub(crate) fn new(window: usize) -> Self {
        let window = window as i64;
        Self {
            chunks: VecDeque::new(),
            next_attachment: None,
            window,
            peer_credit: window,
            owed: 0,
        }
    }

    fn check_credit(&self) -> Result<(), Malformed> {
        if self.peer_credit > 0 { Ok(()) } else { Err(Malformed("items beyond its credit")) }
    }

    pub(crate) fn handle_attachment(&mut self, attachment: A) -> Result<(), Malformed> {
        self.check_credit()?;
        match self.next_attachment.replace(attachment) {
            Some(_) => Err(Malformed("two attachments for one item")),
            None => Ok(()),
        }
    }

    /// Copies `items`, and checks the copy, since a peer on shared memory can still change them.
    #[inline(always)]
    pub(crate) fn handle_items(&mut self, items: &[u8]) -> Result<(), Malformed> {
        self.check_credit()?;
        let attachment = self.next_attachment.take();
        self.peer_credit -= cost(items.len(), attachment.as_deref());
        let fits =
            self.chunks.back().is_some_and(|last| last.bytes.len() + items.len() <= CHUNK_LEN);
        if attachment.is_some() || !fits {
            self.chunks.push_back(Chunk { bytes: Vec::new(), attachment });
        }
        let bytes = &mut self.chunks.back_mut().expect("one has room").bytes;
        let start = bytes.len();
        if start > 0 {
            // Messages come faster than they are taken, so more are likely to follow.
            bytes.reserve(CHUNK_LEN - start);
        }
        bytes.extend_from_slice(items);
        let mut rest = &bytes[start..];
        while take_field(&mut rest).is_some() {}
        if rest.is_empty() {
            return Ok(());
        }
        bytes.truncate(start);
        Err(Malformed("an item that is cut short"))
    }

    /// Whether an attachment has come, and its item not yet.
    pub(crate) fn awaits_item(&self) -> bool {
        self.next_attachment.is_some()
    }

    pub(crate) fn take_chunk(&mut self) -> Option<Chunk<A>> {
        let chunk = self.chunks.pop_front()?;
        self.owed += cost(chunk.bytes.len(), chunk.attachment.as_deref());
        Some(chunk)
    }

    /// Drops the items that have come, as if they had been taken.
    pub(crate) fn discard(&mut self) {
        while self.take_chunk().is_some() {}
    }

    /// Credit returns in steps of a quarter of the window, so the peer seldom runs out.
    pub(crate) fn is_credit_due(&self) -> bool {
        self.owed > self.window / 4
    }

    /// The credit to send now.
    pub(crate) fn take_credit(&mut self) -> Option<u32> {
        let credit = self.is_credit_due().then(|| u32::try_from(self.owed).unwrap_or(u32::MAX))?;
        self.owed -= i64::from(credit);
        self.peer_credit += i64::from(credit);
        Some(credit)
    }
}
