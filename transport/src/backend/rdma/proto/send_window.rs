//! The part of the send ring that the next frames may be written to.
//!
//! Invariant: the writer's window is open only while the [`SendQueue`] can send it. So a message that
//! has been accepted never waits for a later call, or for the peer.

use std::ops::Range;

use ringway_ring::{Flags, Space, Writer};

use super::send_queue::{DeferredFrames, SendQueue};
use super::sizes::Sizes;
use super::work::SendRequest;
use crate::wire::handshake::Params;

/// A send starts with at least this much room before the end of the ring, so that the wrap does not
/// split a batch of small messages into two sends.
const BATCH_ROOM: usize = 4096;

/// While it defers frames, the sender polls for credits once in this many flushes.
const DEFERRALS_PER_POLL: u32 = 16;

pub(crate) struct SendWindow {
    space: Space,
    /// In send/receive mode, the length of the peer's receive buffers, which no send may exceed.
    max_send_len: Option<usize>,
    /// `BATCH_ROOM`, or an eighth of the ring if that is less.
    batch_room: usize,
    /// `Flags::WRAP` if the next send starts at offset 0 of a new lap, else `Flags::NONE`.
    wrap_flag: Flags,
    has_sent_since_stall_report: bool,
    /// `SendQueue::is_nearly_stalled` at the last `open`. If this is false, no frames are deferred.
    is_nearly_stalled: bool,
    deferrals: u32,
}

impl SendWindow {
    pub(crate) fn new(params: Params) -> Self {
        let sizes = Sizes::new(params);
        Self {
            space: Space::carried(sizes.send_ring_len),
            max_send_len: Some(sizes.recv_buffer_len).filter(|&len| len > 0),
            batch_room: BATCH_ROOM.min(sizes.send_ring_len / 8),
            wrap_flag: Flags::NONE,
            has_sent_since_stall_report: false,
            is_nearly_stalled: false,
            deferrals: 0,
        }
    }

    /// Opens the window as far as `queue` allows, and returns whether a frame of `size` bytes fits.
    #[inline]
    pub(crate) fn open(&mut self, queue: &SendQueue, writer: &mut Writer, size: usize) -> bool {
        let deferred_len = queue.deferred_len();
        self.is_nearly_stalled = deferred_len > 0 || queue.is_nearly_stalled();
        let starts_send = writer.pending() == 0 && deferred_len == 0;
        if writer.pending() == 0 && !queue.can_send_data() {
            writer.limit(0);
            return false;
        }
        self.space.free_to(writer, queue.freed_to()).expect("checked when it was credited");
        let should_wrap = |size| self.space.should_wrap(writer, size);
        if starts_send && (should_wrap(size) || should_wrap(self.batch_room.max(size))) {
            self.space.wrap(writer);
            self.wrap_flag = Flags::WRAP;
        }
        self.space.widen(writer, 0);
        if let Some(len) = self.max_send_len {
            writer.limit(len - deferred_len);
        }
        writer.fits(size)
    }

    /// Whether the next send would start with little room or few credits. The driver then polls for
    /// completions first, since more may be waiting there.
    #[inline]
    pub(crate) fn is_nearly_full(&self, writer: &Writer) -> bool {
        writer.pending() == 0 && (self.is_nearly_stalled || !writer.fits(self.batch_room))
    }

    /// Whether frames may be deferred now or already are, so that `send_with_deferred` must replace `send`.
    #[inline(always)]
    pub(crate) fn is_nearly_stalled(&self) -> bool {
        self.is_nearly_stalled
    }

    /// The request that sends `frames`, which `Writer::seal` has just returned. It is `None` if `queue`
    /// holds it back. The caller posts it, and then calls `reopen`.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        queue: &mut SendQueue,
        writer: &Writer,
        frames: Range<usize>,
        is_urgent: bool,
    ) -> Option<SendRequest> {
        queue.send_data(frames, self.space.position(writer), self.take_flags(is_urgent))
    }

    /// Like `send`, and the request starts with the deferred frames if there are any.
    pub(crate) fn send_with_deferred(
        &mut self,
        queue: &mut SendQueue,
        writer: &Writer,
        frames: Range<usize>,
        is_urgent: bool,
    ) -> Option<SendRequest> {
        if queue.deferred_len() == 0 {
            return self.send(queue, writer, frames, is_urgent);
        }
        let position = self.space.position(writer);
        queue.defer(DeferredFrames { bytes: frames, position, flags: self.take_flags(is_urgent) });
        queue.send_deferred()
    }

    /// Defers `frames`, if `SendQueue::should_defer`, and opens the window for more. Returns whether it has
    /// closed the window instead, so that the next message has to poll for completions first.
    pub(crate) fn defer(
        &mut self,
        queue: &mut SendQueue,
        writer: &mut Writer,
        frames: Range<usize>,
    ) -> bool {
        let position = self.space.position(writer);
        queue.defer(DeferredFrames { bytes: frames, position, flags: self.take_flags(false) });
        self.open(queue, writer, 0);
        self.deferrals = self.deferrals.wrapping_add(1);
        let is_poll_due = self.deferrals.is_multiple_of(DEFERRALS_PER_POLL);
        if is_poll_due {
            writer.limit(0);
        }
        is_poll_due
    }

    /// The flags for the frames that have just been sealed.
    #[inline(always)]
    fn take_flags(&mut self, is_urgent: bool) -> Flags {
        self.has_sent_since_stall_report = true;
        let flags = std::mem::take(&mut self.wrap_flag);
        if is_urgent { flags | Flags::URGENT } else { flags }
    }

    /// After `send`: opens the window for the next send, or closes it so that the next message has to
    /// poll for completions first.
    #[inline(always)]
    pub(crate) fn reopen(&mut self, queue: &SendQueue, writer: &mut Writer) {
        if let Some(len) = self.max_send_len {
            self.space.widen(writer, 0);
            writer.limit(len);
        }
        if queue.is_nearly_stalled() || !writer.fits(self.batch_room) {
            self.open_or_close(queue, writer);
        }
    }

    #[inline(never)]
    fn open_or_close(&mut self, queue: &SendQueue, writer: &mut Writer) {
        self.open(queue, writer, 0);
        if self.is_nearly_full(writer) {
            writer.limit(0);
        }
    }

    /// Whether `report_stall` might return a request. It needs no `SendQueue`, and so no lock.
    pub(crate) fn has_sent_since_stall_report(&self) -> bool {
        self.has_sent_since_stall_report
    }

    /// A message has been refused for lack of room. Returns the request that wakes a peer that sleeps
    /// through ordinary messages, if the peer has asked for that.
    pub(crate) fn report_stall(
        &mut self,
        queue: &mut SendQueue,
        writer: &mut Writer,
    ) -> Option<SendRequest> {
        let is_wanted = self.has_sent_since_stall_report && queue.peer_wants_stall_reports;
        if !is_wanted || !queue.can_send_empty(0) {
            return None;
        }
        self.has_sent_since_stall_report = false;
        let request = queue.send_empty(Flags::URGENT);
        // The report may have spent the credit that the open window counted on.
        self.open(queue, writer, 0);
        request
    }
}
