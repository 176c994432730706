//! The counters that connections and pools report.

/// What a connection, or one half of it, has done so far. A half leaves the other's counts at zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Messages sent.
    pub messages_sent: u64,
    /// Payload bytes sent.
    pub bytes_sent: u64,
    /// Messages received.
    pub messages_received: u64,
    /// Payload bytes received.
    pub bytes_received: u64,
    /// Times that the library copied a payload. The kernel's copies on TCP are not counted.
    pub copies: u64,
    /// Times that this end notified the peer: RDMA posts of every kind, TCP writes, or system calls
    /// to wake a sleeping shared-memory receiver.
    pub doorbells: u64,
    /// RDMA send-queue completions polled.
    pub send_completions: u64,
    /// Sends that found no room at first.
    pub stalls: u64,
    /// Times that a blocking call went to sleep.
    pub sleeps: u64,
    /// Ring and pool bytes that were sent and that the peer has not released. The peer returns ring
    /// space in steps, so this can be up to half of the ring too high. In send/receive mode each
    /// unread post counts as a whole buffer.
    pub backlog_bytes: u64,
    /// Pool buffers that were sent and that the peer has not released.
    pub buffers_in_flight: u64,
    /// Memory of this end's rings and receive buffers, without its pool. On RDMA it is locked.
    pub ring_bytes: u64,
}

/// The state of a [`Pool`](crate::Pool).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Memory taken from the system. This is what the pool's limit bounds.
    pub reserved_bytes: u64,
    /// The part of `reserved_bytes` that is in buffers which are held or in flight.
    pub used_bytes: u64,
    /// Times that the pool took a chunk from the system.
    pub growths: u64,
    /// Times that the pool registered memory with an RDMA device.
    pub registrations: u64,
}
