//! The part of the receive memory that the reader may read: only what completions have announced.

use std::ops::Range;

use ringway_ring::Reader;

use super::recv_queue::RecvQueue;
use crate::wire::handshake::Params;

pub(crate) struct RecvWindow {
    /// The reader's offset when the window was last opened.
    opened_at: usize,
    /// How many bytes of frames the reader had read before that.
    read_before: u64,
    /// The reader pauses after this many bytes, so that they can be returned to the peer. See
    /// [`RecvQueue::should_return_credits`].
    pause_after: usize,
}

impl RecvWindow {
    pub(crate) fn new(params: Params) -> Self {
        Self { opened_at: 0, read_before: 0, pause_after: params.ring_size / 16 }
    }

    /// Frees all that `reader` has read, and returns the next frames if any have arrived. The caller must
    /// call `open` next.
    #[inline(always)]
    pub(crate) fn release(
        &mut self,
        queue: &mut RecvQueue,
        reader: &Reader,
    ) -> Option<Range<usize>> {
        let len = reader.offset() - self.opened_at;
        self.read_before += len as u64;
        queue.release_bytes(len);
        let unread = reader.rest();
        if !unread.is_empty() {
            return Some(unread);
        }
        queue.release_segment();
        queue.next_segment()
    }

    /// Moves `reader` to `frames`. With `None` its window stays empty.
    #[inline(always)]
    pub(crate) fn open(&mut self, reader: &mut Reader, frames: Option<Range<usize>>) {
        let frames = frames.unwrap_or(reader.rest());
        self.opened_at = frames.start;
        reader.open(frames, self.pause_after);
    }

    /// How many bytes of frames `reader` has read in all.
    pub(crate) fn bytes_read(&self, reader: &Reader) -> u64 {
        self.read_before + (reader.offset() - self.opened_at) as u64
    }
}
