//! The protocol's inputs and outputs: completions and work requests, as plain values.

use std::ops::Range;

/// A successful work completion.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Completion {
    /// A signaled [`SendRequest`] has completed, and with it all requests that were posted before it.
    Send,
    /// The oldest [`ReadRequest`] has completed, and with it all requests that were posted before it.
    Read,
    /// A request of the peer's has consumed the receive with this `index`. `is_write` tells an RDMA
    /// write with immediate from a send with immediate.
    Recv { index: u16, len: usize, immediate: u32, is_write: bool },
}

/// A request for the send queue. Requests must be posted in the order in which they are returned.
#[derive(Debug)]
pub(crate) enum WorkRequest {
    Send(SendRequest),
    Read(ReadRequest),
}

/// A send or an RDMA write from the send ring.
#[derive(Debug)]
pub(crate) struct SendRequest {
    pub(crate) opcode: SendOpcode,
    /// Offsets in the send ring. An RDMA write goes to the same offsets in the peer's ring.
    pub(crate) bytes: Range<usize>,
    pub(crate) immediate: u32,
    pub(crate) is_signaled: bool,
    /// Whether it wakes a peer that has armed its completion queue for solicited completions only.
    pub(crate) is_solicited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendOpcode {
    SendWithImmediate,
    WriteWithImmediate,
    /// An RDMA write with no immediate, which consumes none of the peer's receives.
    Write,
}

/// An RDMA read of a part of a large message's payload. It is always signaled.
#[derive(Debug)]
pub(crate) struct ReadRequest {
    /// The payload's index among those that have been started and not taken, oldest first.
    pub(crate) payload: usize,
    /// Offsets in the payload.
    pub(crate) bytes: Range<usize>,
    pub(crate) target: ReadTarget,
    /// Where `bytes.start` is in the peer's memory.
    pub(crate) source: RemoteAddress,
}

/// Where an RDMA read puts its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReadTarget {
    /// In their place in the payload's buffer.
    Payload,
    /// At the start of the bounce buffer, since the payload's buffer could not be registered.
    BounceBuffer,
}

/// A byte of the peer's registered memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemoteAddress {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

impl RemoteAddress {
    /// The peer chose the address, so the sum may wrap. The peer's device then refuses the request.
    #[inline]
    pub(crate) fn offset_by(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), key: self.key }
    }
}
