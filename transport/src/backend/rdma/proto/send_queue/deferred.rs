//! Frames that wait to share one data send.
//!
//! A sender posts each message at once until it is about to run out of credits or slots. From then until it
//! pauses, the connection is *congested*. While the peer is behind, messages would only wait, so they gather
//! and go in as few sends as they fit in.

use std::ops::Range;

use ringway_ring::Flags;

use super::SendQueue;
use crate::backend::rdma::proto::work::SendRequest;

/// The data sends that must be possible for frames to be deferred: one for them, and one for the frames that
/// the writer may be adding when another thread posts them.
const SENDS_FOR_DEFERRING: u32 = 2;

pub(crate) struct DeferredFrames {
    /// Offsets in the send ring.
    pub(crate) bytes: Range<usize>,
    /// The position after the last frame.
    pub(crate) position: u64,
    pub(crate) flags: Flags,
}

impl DeferredFrames {
    /// These frames together with `earlier`, which must end where they start.
    fn after(self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        debug_assert_eq!(earlier.bytes.end, self.bytes.start);
        Self {
            bytes: earlier.bytes.start..self.bytes.end,
            flags: earlier.flags | self.flags,
            ..self
        }
    }
}

impl SendQueue {
    /// Whether the sender is about to wait for a credit or a slot, or would be if it had not deferred.
    #[inline]
    pub(crate) fn is_nearly_stalled(&self) -> bool {
        !self.has_room_for(SENDS_FOR_DEFERRING + 1) || (self.is_congested && self.is_peer_behind())
    }

    /// Whether the next frames should wait for others to share a send with.
    pub(crate) fn should_defer(&self) -> bool {
        self.is_nearly_stalled() && self.has_room_for(SENDS_FOR_DEFERRING)
    }

    /// Adds frames to the deferred ones, which they must follow directly.
    pub(crate) fn defer(&mut self, frames: DeferredFrames) {
        self.deferred = Some(frames.after(self.deferred.take()));
        self.is_congested = true;
    }

    #[inline]
    pub(crate) fn deferred_len(&self) -> usize {
        self.deferred.as_ref().map_or(0, |deferred| deferred.bytes.len())
    }

    /// The request that sends the deferred frames, if there are any.
    #[inline(never)]
    pub(crate) fn send_deferred(&mut self) -> Option<SendRequest> {
        let DeferredFrames { bytes, position, flags } = self.deferred.take()?;
        // It is signaled, so that an exit can wait for it.
        self.signal_at_requests = 0;
        self.last_deferred_request = self.requests + 1;
        self.send_data(bytes, position, flags)
    }

    /// Like `send_deferred`, and the frames that follow are deferred only if the window fills again.
    pub(crate) fn end_congestion(&mut self) -> Option<SendRequest> {
        self.is_congested = false;
        self.send_deferred()
    }

    /// A peer that has read everything keeps back less than half of the credits.
    #[inline]
    fn is_peer_behind(&self) -> bool {
        self.recv_credits <= self.limits.receives() / 2
    }

    /// Whether frames that were deferred have not reached the peer yet.
    pub(crate) fn has_unacknowledged_deferred(&self) -> bool {
        self.deferred.is_some() || self.completed_requests < self.last_deferred_request
    }
}
