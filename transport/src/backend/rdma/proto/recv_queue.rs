//! The receive queue, and where the peer's frames have arrived: in the receive ring, or in
//! send/receive mode in the receives' buffers.
//!
//! Invariant: whatever the peer claims, the reader is given only bytes inside our memory, and they are
//! not returned to the peer before the reader has released them.

use std::collections::VecDeque;
use std::ops::Range;

use ringway_ring::{CreditLimits, FRAME_ALIGN, PendingCredits};

use super::sizes::Sizes;
use crate::error::{Error, Result};
use crate::wire::handshake::Params;

/// Receives are posted again in batches of this many, or of an eighth of the credits if that is fewer.
const REPOST_BATCH: u32 = 16;

/// Frames that lie next to each other in memory.
struct Segment {
    bytes: Range<usize>,
    frees: Frees,
}

/// What else becomes free when the reader has released the last byte of a [`Segment`].
#[derive(Clone, Copy)]
enum Frees {
    Nothing,
    /// The bytes between the segment and the end of the ring, which the peer has skipped.
    SkippedBytes(u32),
    /// The receive with this index, whose buffer holds the segment.
    Receive(u16),
}

pub(crate) struct RecvQueue {
    /// One of these two is 0: see [`Sizes`].
    ring_len: usize,
    buffer_len: usize,
    /// What the reader has not started on, oldest first: earlier laps of the ring, or receive buffers.
    segments: VecDeque<Segment>,
    /// What the reader has not started on in the ring's current lap. It comes after `segments`, and
    /// each RDMA write extends it.
    current_lap: Range<usize>,
    /// `Segment::frees` of the segment that the reader is in.
    reader_frees: Frees,
    /// How many ring bytes the peer may still write.
    peer_ring_credit: usize,
    /// The ring bytes that the reader has released, and that are not pending credits yet.
    released_bytes: usize,
    /// The indices of the receives that must be posted again.
    free_receives: Vec<u16>,
    /// How many of `free_receives` were consumed by data sends, and so give the peer a credit.
    free_data_receives: u32,
    repost_batch: u32,
    /// How many bytes of frames have arrived in all.
    arrived_bytes: u64,
}

impl RecvQueue {
    /// The receives were posted before `params` were agreed, so their buffers have the `allocated` length.
    pub(super) fn new(params: Params, allocated: Sizes) -> Self {
        let sizes = Sizes::new(params);
        let depth = sizes.recv_depth as usize;
        let credits = CreditLimits::new(params.receives.into()).receives();
        Self {
            ring_len: sizes.recv_ring_len,
            buffer_len: allocated.recv_buffer_len,
            segments: VecDeque::with_capacity(if sizes.recv_ring_len > 0 { 2 } else { depth }),
            current_lap: 0..0,
            reader_frees: Frees::Nothing,
            peer_ring_credit: sizes.recv_ring_len,
            released_bytes: 0,
            free_receives: Vec::with_capacity(depth),
            free_data_receives: 0,
            repost_batch: REPOST_BATCH.min(credits / 8),
            arrived_bytes: 0,
        }
    }

    /// A data send's receive holds nothing for the reader, or no longer does.
    #[inline]
    pub(super) fn free_data_receive(&mut self, index: u16) {
        self.free_receives.push(index);
        self.free_data_receives += 1;
    }

    /// A control send has consumed this receive. Posting it again gives the peer no credit.
    pub(super) fn free_control_receive(&mut self, index: u16) {
        self.free_receives.push(index);
    }

    /// The peer has skipped the rest of the ring, and its next write starts at offset 0.
    pub(super) fn handle_wrap(&mut self) -> Result<()> {
        if self.ring_len == 0 {
            return Ok(());
        }
        let skipped = self.ring_len - self.current_lap.end;
        self.peer_ring_credit = self.peer_ring_credit.checked_sub(skipped).ok_or_else(overrun)?;
        let bytes = std::mem::take(&mut self.current_lap);
        self.segments.push_back(Segment { bytes, frees: Frees::SkippedBytes(skipped as u32) });
        Ok(())
    }

    /// The receive with this `index` has completed with `len` bytes of frames, which is not 0.
    #[inline(always)]
    pub(super) fn handle_frames(&mut self, index: u16, len: usize) -> Result<()> {
        if !len.is_multiple_of(FRAME_ALIGN) {
            return Err(Error::protocol("a partial frame"));
        }
        self.arrived_bytes += len as u64;
        if len <= self.peer_ring_credit && self.current_lap.end + len <= self.ring_len {
            self.peer_ring_credit -= len;
            self.current_lap.end += len;
            self.free_data_receive(index);
        } else if len <= self.buffer_len {
            let start = usize::from(index) * self.buffer_len;
            let segment = Segment { bytes: start..start + len, frees: Frees::Receive(index) };
            self.segments.push_back(segment);
        } else {
            return Err(overrun());
        }
        Ok(())
    }

    pub(super) fn arrived_bytes(&self) -> u64 {
        self.arrived_bytes
    }

    /// The reader has finished with `len` more bytes of its segment.
    #[inline]
    pub(super) fn release_bytes(&mut self, len: usize) {
        if self.ring_len > 0 {
            self.released_bytes += len;
        }
    }

    /// The reader has finished with its segment.
    #[inline]
    pub(super) fn release_segment(&mut self) {
        match std::mem::replace(&mut self.reader_frees, Frees::Nothing) {
            Frees::Nothing => {}
            Frees::SkippedBytes(len) => self.released_bytes += len as usize,
            Frees::Receive(index) => self.free_data_receive(index),
        }
    }

    /// Whether a whole segment waits for the reader.
    #[inline]
    pub(crate) fn has_segment(&self) -> bool {
        !self.segments.is_empty()
    }

    /// The next segment, for a reader that has released its last one. A segment may be empty.
    #[inline]
    pub(crate) fn next_segment(&mut self) -> Option<Range<usize>> {
        if let Some(segment) = self.segments.pop_front() {
            self.reader_frees = segment.frees;
            return Some(segment.bytes);
        }
        if self.current_lap.is_empty() {
            return None;
        }
        let end = self.current_lap.end;
        Some(std::mem::replace(&mut self.current_lap, end..end))
    }

    /// Drops all unread frames. Their receives are posted again, so that the peer's sends still find one.
    pub(super) fn discard(&mut self) {
        self.release_segment();
        while self.next_segment().is_some() {
            self.release_segment();
        }
    }

    /// Whether enough is free to be worth taking the send lock for.
    ///
    /// A reader that stops calling can withhold this 64th of the ring, the 16th between two of its pauses,
    /// an eighth in pending credits, and its last frame. That is under half of the ring, which leaves the
    /// peer room for the longest frame and the skip before it.
    #[inline]
    pub(crate) fn should_return_credits(&self) -> bool {
        self.free_data_receives >= self.repost_batch || self.released_bytes > self.ring_len / 64
    }

    /// The indices of the receives that the driver must post.
    pub(crate) fn receives_to_post(&self) -> &[u16] {
        &self.free_receives
    }

    /// `receives_to_post` have been posted. We now owe the peer those and the released ring bytes.
    pub(super) fn move_to_pending_credits(&mut self, pending: &mut PendingCredits) {
        self.free_receives.clear();
        pending.receives += std::mem::take(&mut self.free_data_receives);
        let bytes = std::mem::take(&mut self.released_bytes);
        self.peer_ring_credit += bytes;
        pending.bytes += bytes as u64;
    }
}

#[cold]
fn overrun() -> Error {
    Error::protocol("more than there is room for")
}
