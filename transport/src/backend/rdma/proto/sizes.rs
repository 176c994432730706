//! The queue depths and memory sizes that follow from a connection's parameters.

use ringway_ring::CreditLimits;

use crate::wire::handshake::{Params, RdmaMode};

/// At least one request in this many is signaled. Its completion frees the send-queue slots of all
/// requests before it.
pub(super) const SIGNAL_PERIOD: u32 = 16;
/// The send-queue slots that data sends leave free for control sends and reads.
pub(super) const RESERVED_SLOTS: u32 = 4;
/// The send-queue slots beyond one for each of the peer's receives.
const EXTRA_SLOTS: u32 = SIGNAL_PERIOD + 2 * RESERVED_SLOTS;
/// The send queue's depth for the smallest rings, where saving memory matters more than speed. Device
/// drivers add an entry and round up to a power of two.
const SMALLEST_SEND_DEPTH: u32 = 31;

// Otherwise the send queue could fill up with requests of which none is signaled.
const _: () = assert!(SMALLEST_SEND_DEPTH > EXTRA_SLOTS);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// The send queue's depth.
    pub(crate) send_depth: u32,
    /// The receive queue's depth: the peer's receive credits, and the reserve for its control sends.
    pub(crate) recv_depth: u32,
    pub(crate) send_ring_len: usize,
    /// The ring that the peer writes into. It is 0 in send/receive mode.
    pub(crate) recv_ring_len: usize,
    /// The buffer of each receive. It is 0 in write-ring mode, where a receive takes no frames.
    pub(crate) recv_buffer_len: usize,
    pub(crate) bounce_buffer_len: usize,
}

impl Sizes {
    pub(crate) fn new(params: Params) -> Self {
        let limits = CreditLimits::new(params.receives.into());
        let has_ring = params.mode == RdmaMode::WriteRing;
        let recv_depth = limits.receives() + limits.reserve(has_ring);
        let is_small = recv_depth <= SMALLEST_SEND_DEPTH;
        // RDMA writes need the same offsets in both rings. A send frees its bytes as soon as it
        // completes, so half the size is enough.
        let send_ring_len = if has_ring { params.ring_size } else { params.ring_size / 2 };
        Self {
            send_depth: if is_small { SMALLEST_SEND_DEPTH } else { recv_depth + EXTRA_SLOTS },
            recv_depth,
            send_ring_len,
            recv_ring_len: if has_ring { params.ring_size } else { 0 },
            recv_buffer_len: if has_ring { 0 } else { params.buffer_size },
            bounce_buffer_len: (send_ring_len / 8).clamp(4 << 10, 1 << 20),
        }
    }

    /// The memory that the peer's frames arrive in: the receive ring, or all the receive buffers.
    pub(crate) fn recv_memory_len(&self) -> usize {
        self.recv_ring_len + self.recv_buffer_len * self.recv_depth as usize
    }

    /// The most completions that can wait at once. A queue pair that fails reports its unsignaled
    /// requests too.
    pub(crate) fn max_completions(&self) -> u32 {
        self.send_depth + self.recv_depth
    }

    /// Whether the queues should be as small as the device can make them.
    pub(crate) fn is_small(&self) -> bool {
        self.send_depth == SMALLEST_SEND_DEPTH
    }
}
