//! The items that a stream has yet to send, and its credit. It has no I/O and no lock.
//!
//! Invariant: an item is queued only while there is credit, so the queue is bounded by the peer's window.

use std::collections::VecDeque;

use ringway::SharedBuf;

use super::{CHUNK_LEN, Chunk, cost};
use crate::error::Result;
use crate::send::{Limits, QueuedMessage, too_large};
use crate::wire::{FIELD_PREFIX_LEN, HEADER_LEN, Header, Kind, Malformed, push_field};

/// A quarter of the default window, as for credit.
const CHUNKS_PER_BATCH: usize = 4;

pub(crate) struct Outbound {
    /// Each starts with space for a header.
    chunks: VecDeque<Chunk<SharedBuf>>,
    /// The last item may take it below zero. It is zero until the call has been sent.
    credit: i64,
    /// The cost of what has left the queue, and has not come back as credit. The peer can return no more.
    in_flight: i64,
    max_message: usize,
    /// The longest chunk of several items, with its header.
    chunk_len: usize,
}

impl Outbound {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            chunks: VecDeque::new(),
            credit: limits.peer_stream_window.unwrap_or(0) as i64,
            in_flight: 0,
            max_message: limits.max_message.min(u32::MAX as usize),
            chunk_len: CHUNK_LEN.min(limits.max_ring_message).min(limits.max_message),
        }
    }

    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.credit > 0
    }

    /// Whether so much is queued that a sender should let the connection's task run. Both ends then work at once.
    pub(super) fn has_batch(&self) -> bool {
        self.chunks.len() >= CHUNKS_PER_BATCH
    }

    pub(super) fn chunk_len(&self) -> usize {
        self.chunk_len
    }

    pub(super) fn handle_credit(&mut self, credit: u32) -> Result<(), Malformed> {
        if i64::from(credit) > self.in_flight {
            return Err(Malformed("credit for items that it was never sent"));
        }
        self.in_flight -= i64::from(credit);
        self.credit += i64::from(credit);
        Ok(())
    }

    /// Takes all the credit, for a sender that writes its items to the connection itself.
    pub(super) fn take_credit(&mut self) -> usize {
        let taken = self.credit.max(0);
        self.credit -= taken;
        self.in_flight += taken;
        taken as usize
    }

    /// Puts back what is left of [`take_credit`](Self::take_credit).
    pub(super) fn put_back_credit(&mut self, credit: usize) {
        self.credit += credit as i64;
        self.in_flight -= credit as i64;
    }

    /// Queues `item`, unless it is too large. Returns whether that completes a [batch](Self::has_batch).
    #[inline(always)]
    pub(super) fn push(&mut self, item: &[u8], attachment: &mut Option<SharedBuf>) -> Result<bool> {
        let len = FIELD_PREFIX_LEN + item.len();
        if attachment.is_none()
            && let Some(last) = self.chunks.back_mut()
            && last.bytes.len() + len <= self.chunk_len
        {
            push_field(&mut last.bytes, item);
            self.credit -= cost(len, None);
            return Ok(false);
        }
        self.push_to_new_chunk(item, attachment.take()).map(|()| self.has_batch())
    }

    #[inline(never)]
    fn push_to_new_chunk(&mut self, item: &[u8], attachment: Option<SharedBuf>) -> Result<()> {
        const OVERHEAD: usize = HEADER_LEN + FIELD_PREFIX_LEN;
        let (len, max) = (item.len(), self.max_message);
        if OVERHEAD + len > max {
            return Err(too_large(
                format_args!("an item of {len} bytes and its header of {OVERHEAD} are"),
                max,
            ));
        }
        if let Some(len) = attachment.as_ref().map(|buf| buf.len()).filter(|&len| len > max) {
            return Err(too_large(format_args!("an attachment of {len} bytes is"), max));
        }
        // If the chunk before is full, this one is likely to fill too.
        let is_filling = attachment.is_none() && !self.chunks.is_empty();
        let mut bytes =
            new_chunk(if is_filling { self.chunk_len.max(OVERHEAD + len) } else { OVERHEAD + len });
        push_field(&mut bytes, item);
        self.push_chunk(Chunk { bytes, attachment });
        Ok(())
    }

    /// Queues items that fit in one message.
    pub(super) fn push_chunk(&mut self, chunk: Chunk<SharedBuf>) {
        self.credit -= cost(chunk.bytes.len() - HEADER_LEN, chunk.attachment.as_deref());
        self.chunks.push_back(chunk);
    }

    /// The next message for the stream `id`. Each is sent whole or not at all.
    pub(super) fn take_message(&mut self, id: u64) -> Option<QueuedMessage> {
        if let Some(attachment) = self.chunks.front_mut()?.attachment.take() {
            self.in_flight += cost(0, Some(&attachment));
            let header = Header::new(Kind::ItemAttachment, id);
            return Some(QueuedMessage::from_bytes(
                header,
                new_chunk(HEADER_LEN),
                Some(attachment),
            ));
        }
        let chunk = self.chunks.pop_front()?;
        self.in_flight += cost(chunk.bytes.len() - HEADER_LEN, None);
        Some(QueuedMessage::from_bytes(Header::new(Kind::Items, id), chunk.bytes, None))
    }

    pub(super) fn discard(&mut self) {
        self.chunks.clear();
    }
}

/// The bytes of an outgoing chunk with no items.
pub(super) fn new_chunk(capacity: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(capacity);
    bytes.resize(HEADER_LEN, 0);
    bytes
}
