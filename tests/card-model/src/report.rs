//! What the model tells a test: broken rules, live objects, counts and settings.

/// A rule of verbs programming. On hardware, breaking one fails always or only sometimes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// A request that needs a receive was posted before the peer had one for it.
    ReceiverNotReady,
    /// A message was longer than the receive that it consumed.
    ReceiveTooSmall,
    /// A completion found its CQ full.
    CqOverrun,
    /// A send was posted while every slot was taken.
    SendQueueOverflow,
    /// A receive was posted while every slot was taken.
    ReceiveQueueOverflow,
    /// A key that never existed, is of the wrong kind, or belongs to another protection domain.
    BadKey,
    /// An access beyond its region.
    OutOfBounds,
    /// An access that the region's flags forbid.
    AccessDenied,
    /// A region was used after deregistration, or deregistered while a request needed it.
    AccessAfterDeregistration,
    /// Memory was unmapped before it was deregistered.
    UnmappedWhileRegistered,
    /// The bytes of a send changed between the post and the poll of a completion that covers it.
    BufferChanged,
    /// More reads were in flight than the responder granted. Reads beyond the initiator's own
    /// depth only wait their turn, as on hardware.
    TooManyReads,
    /// A send was posted before its own QP was ready to send.
    SendBeforeReady,
    /// A send was posted before the peer's QP was ready to receive.
    PeerNotReady,
    /// A request exceeded what its QP was created for, or was malformed.
    BadRequest,
    /// An object was destroyed or moved with events fetched and not acknowledged, which would hang.
    UnackedEvent,
    /// An event was acknowledged that was not outstanding.
    TooManyAcks,
    /// A completion channel's descriptor was read directly.
    RawChannelRead,
    /// An object was destroyed before one that depends on it, or by somebody who does not own it.
    DestroyOrder,
    /// A pointer named no live object of the right type.
    UseAfterDestroy,
    /// An object was used after its context had been closed.
    ClosedContext,
    /// Something that not every card has, or that the model leaves out.
    Unsupported,
}

/// One violation of a [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// Which rule.
    pub rule: Rule,
    /// What happened, in words.
    pub detail: String,
}

/// How many objects of each kind exist. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Live {
    /// Lists from `ibv_get_device_list` and `rdma_get_devices`, made on the fabric's threads.
    pub device_lists: usize,
    /// Contexts from `ibv_open_device`. Those of librdmacm do not count.
    pub contexts: usize,
    /// Protection domains.
    pub protection_domains: usize,
    /// Memory regions.
    pub regions: usize,
    /// Completion channels.
    pub completion_channels: usize,
    /// Completion queues.
    pub completion_queues: usize,
    /// Queue pairs.
    pub queue_pairs: usize,
    /// Event channels of the connection manager.
    pub event_channels: usize,
    /// Connection manager ids.
    pub ids: usize,
    /// Connection manager events that were fetched and not acknowledged.
    pub cm_events: usize,
}

/// What one card has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Calls of `ibv_post_send`, that is, doorbells.
    pub post_send_calls: u64,
    /// Requests taken by those calls.
    pub send_requests: u64,
    /// Those of the requests that were inline.
    pub inline_requests: u64,
    /// Those of the requests that were reads.
    pub read_requests: u64,
    /// The lengths of all those requests, summed.
    pub bytes: u64,
    /// Send completions added to a CQ, failed ones included.
    pub send_completions: u64,
    /// Calls of `ibv_post_recv`.
    pub post_recv_calls: u64,
    /// Receives taken by those calls.
    pub receive_requests: u64,
    /// Receive completions added to a CQ, failed ones included.
    pub receive_completions: u64,
    /// Events raised on completion channels, that is, interrupts.
    pub cq_events: u64,
}

/// A live completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompletionQueue {
    /// How many entries it holds at most.
    pub depth: usize,
    /// The completion vector that it was created with.
    pub vector: u32,
}

/// A live memory region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// Its first byte.
    pub address: usize,
    /// Its length in bytes.
    pub length: usize,
    /// Its `IBV_ACCESS_*` flags.
    pub access: i32,
    /// Equal for regions and QPs of one protection domain.
    pub domain: usize,
}

/// A live queue pair. The fields that the handshake sets are zero until the connection is accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuePair {
    /// An `IBV_QPS_*` value.
    pub state: u32,
    /// Equal for regions and QPs of one protection domain.
    pub domain: usize,
    /// The depth of the send queue.
    pub send_depth: u32,
    /// The depth of the receive queue.
    pub receive_depth: u32,
    /// The most bytes in an inline request.
    pub max_inline: u32,
    /// The traffic class, which the connecting side sets for both.
    pub tos: u8,
    /// The exponent of the acknowledgement time-out.
    pub ack_timeout: u8,
    /// How often a request is repeated when no acknowledgement comes.
    pub retry_count: u8,
    /// How often a request is repeated when the peer has no receive; 7 is for ever.
    pub rnr_retry_count: u8,
    /// How many of its own reads may be in flight.
    pub initiator_depth: u8,
    /// How many of the peer's reads may be in flight.
    pub responder_resources: u8,
    /// The index of its source GID.
    pub gid_index: u8,
    /// The path MTU, an `IBV_MTU_*` value.
    pub mtu: u32,
}
