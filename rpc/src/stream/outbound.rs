//! The items that a stream has yet to send, and its credit. It has no I/O and no lock.
//!
//! Invariant: an item is queued only while there is credit, so the queue is bounded by the peer's window.

use std::collections::VecDeque;

use ringway::SharedBuf;

use super::{CHUNK_LEN, Chunk, cost};
use crate::error::Result;
use crate::send::{Limits, QueuedMessage, too_large};
use crate::wire::{FIELD_PREFIX_LEN, HEADER_LEN, Header, Kind, Malformed};

pub(super) struct Outbound {
    /// Each starts with space for a header.
    chunks: VecDeque<Chunk<SharedBuf>>,
    /// The last item may take it below zero. It is zero until the call has been sent.
    credit: i64,
    limits: Limits,
}

impl Outbound {
    pub(super) fn new(limits: Limits) -> Self {
        Self { chunks: VecDeque::new(), credit: window_of(limits), limits }
    }

    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.credit > 0
    }

    pub(super) fn handle_credit(&mut self, credit: u32) -> Result<(), Malformed> {
        self.credit += i64::from(credit);
        if self.credit > window_of(self.limits) {
            return Err(Malformed("credit for items that it was never sent"));
        }
        Ok(())
    }

    /// Takes the credit for `item`, which starts with its length.
    #[inline]
    pub(super) fn spend(&mut self, item: &[u8], attachment: Option<&SharedBuf>) -> Result<()> {
        let max = self.limits.max_message.min(u32::MAX as usize);
        if HEADER_LEN + item.len() > max {
            let len = item.len() - FIELD_PREFIX_LEN;
            let header_len = HEADER_LEN + FIELD_PREFIX_LEN;
            return Err(too_large(
                format_args!("an item of {len} bytes and its header of {header_len} are"),
                max,
            ));
        }
        let attachment = attachment.map(|attachment| &attachment[..]);
        if let Some(len) = attachment.map(<[u8]>::len).filter(|&len| len > max) {
            return Err(too_large(format_args!("an attachment of {len} bytes is"), max));
        }
        self.credit -= cost(item.len(), attachment);
        Ok(())
    }

    /// Queues an item whose credit has been [spent](Self::spend).
    #[inline]
    pub(super) fn push(&mut self, item: &[u8], attachment: Option<SharedBuf>) {
        let chunk_len = CHUNK_LEN.min(self.limits.max_ring_message).min(self.limits.max_message);
        let mut capacity = HEADER_LEN + item.len();
        if attachment.is_none()
            && let Some(last) = self.chunks.back_mut()
        {
            if last.bytes.len() + item.len() <= chunk_len {
                return last.bytes.extend_from_slice(item);
            }
            // The chunk before is full, so this one is likely to fill too.
            capacity = capacity.max(chunk_len);
        }
        let mut bytes = Vec::with_capacity(capacity);
        bytes.resize(HEADER_LEN, 0);
        bytes.extend_from_slice(item);
        self.chunks.push_back(Chunk { bytes, attachment });
    }

    /// The next message for the stream `id`. Each is sent whole or not at all.
    pub(super) fn take_message(&mut self, id: u64) -> Option<QueuedMessage> {
        if let Some(attachment) = self.chunks.front_mut()?.attachment.take() {
            let header = Header::new(Kind::ItemAttachment, id);
            return Some(QueuedMessage::from_bytes(header, vec![0; HEADER_LEN], Some(attachment)));
        }
        let chunk = self.chunks.pop_front()?;
        Some(QueuedMessage::from_bytes(Header::new(Kind::Items, id), chunk.bytes, None))
    }

    pub(super) fn discard(&mut self) {
        self.chunks.clear();
    }
}

fn window_of(limits: Limits) -> i64 {
    limits.peer_stream_window.unwrap_or(0) as i64
}
