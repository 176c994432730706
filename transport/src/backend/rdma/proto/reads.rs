//! The RDMA reads that fetch large payloads from the peer's pool, in the order of their descriptors.
//!
//! The driver keeps one buffer for each payload here, in the same order. Invariant: a payload stays
//! here until its last read has completed or the queue pair is gone.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use ringway_ring::Flags;

use super::send_queue::{CREDITS_FOR_DATA, SendQueue};
use super::work::{ReadRequest, ReadTarget, RemoteAddress, SendRequest};

/// The most payloads that are fetched ahead of the reader into pool buffers, and the most reads in flight
/// for them. It is enough to hide the round trip between two reads, and each further payload would lock a
/// buffer.
const PREFETCH_DEPTH: u8 = 4;
/// The longest read, which every device supports. It also bounds the bytes that are fetched ahead into
/// pool buffers.
const MAX_READ_LEN: usize = 4 << 20;
/// How often the peer is told that a long payload is still being read, so that its linger time does not
/// run out.
pub(super) const HEARTBEAT_PERIOD: Duration = Duration::from_millis(100);

/// What the two devices allow this end's reads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReadLimits {
    /// The most reads in flight, as agreed with the peer at connect. It is at least 1. Atomics count
    /// against it too.
    pub(crate) depth: u8,
    /// The most bytes in the last read of a payload.
    pub(crate) max_last_len: usize,
}

/// The progress of one large payload.
struct PayloadRead {
    len: usize,
    source: RemoteAddress,
    target: ReadTarget,
    /// How many bytes reads have been made for, and how many of them have arrived.
    requested: usize,
    received: usize,
}

/// Bytes at the start of the bounce buffer, which the driver must copy before it posts another read.
pub(crate) struct BounceCopy {
    /// As in [`ReadRequest`].
    pub(crate) payload: usize,
    pub(crate) bytes: Range<usize>,
}

pub(crate) struct Reads {
    /// The payloads that have been started and not taken, oldest first.
    payloads: VecDeque<PayloadRead>,
    /// How many of the first `payloads` have arrived whole and have been released to the peer.
    complete: usize,
    /// The lengths of the reads in flight, oldest first.
    in_flight: VecDeque<usize>,
    bounce_buffer_len: usize,
    is_bounce_buffer_busy: bool,
    limits: ReadLimits,
    /// When the first incomplete payload began to arrive, or its last heartbeat was sent.
    last_heartbeat: Option<Instant>,
    is_cancelled: bool,
}

impl Reads {
    pub(super) fn new(bounce_buffer_len: usize, limits: ReadLimits) -> Self {
        Self {
            payloads: VecDeque::new(),
            complete: 0,
            in_flight: VecDeque::new(),
            bounce_buffer_len,
            is_bounce_buffer_busy: false,
            limits,
            last_heartbeat: None,
            is_cancelled: false,
        }
    }

    /// Queues the payload of the next descriptor.
    pub(crate) fn start(&mut self, len: usize, source: RemoteAddress, target: ReadTarget) {
        self.payloads.push_back(PayloadRead { len, source, target, requested: 0, received: 0 });
    }

    /// Whether one more payload may be started before the reader has asked for it.
    pub(crate) fn can_prefetch(&self) -> bool {
        let bytes: usize = self.payloads.iter().map(|payload| payload.len).sum();
        self.payloads.len() < PREFETCH_DEPTH.into() && bytes < MAX_READ_LEN
    }

    /// Like `can_prefetch`, for a payload that goes to a buffer of the application and so takes no memory.
    pub(crate) fn can_prefetch_into_landing_buffer(&self) -> bool {
        self.payloads.len() < self.limits.depth.max(PREFETCH_DEPTH).into()
    }

    /// How many payloads have been started and not taken.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.payloads.len()
    }

    /// How many of the oldest payloads `take` can return.
    pub(crate) fn complete(&self) -> usize {
        self.complete
    }

    #[inline]
    pub(super) fn has_incomplete(&self) -> bool {
        self.complete < self.payloads.len()
    }

    /// The next read, if there is one to make and a slot for it.
    pub(super) fn poll_read(&mut self, send_queue: &mut SendQueue) -> Option<ReadRequest> {
        // Only further payloads raise the depth. More reads for one long payload would gain nothing, and
        // would delay the sends behind them.
        let depth = self.payloads.len().max(PREFETCH_DEPTH.into()).min(self.limits.depth.into());
        let has_room = self.in_flight.len() < depth && send_queue.has_spare_slot();
        if self.is_cancelled || !has_room {
            return None;
        }
        let index = self.payloads.iter().position(|payload| payload.requested < payload.len)?;
        let payload = &mut self.payloads[index];
        let max_len = match payload.target {
            ReadTarget::Payload => MAX_READ_LEN,
            ReadTarget::BounceBuffer if self.is_bounce_buffer_busy => return None,
            ReadTarget::BounceBuffer => {
                self.is_bounce_buffer_busy = true;
                self.bounce_buffer_len
            }
        };
        let mut len = payload.len - payload.requested;
        if len > self.limits.max_last_len {
            len -= self.limits.max_last_len;
        }
        let bytes = payload.requested..payload.requested + len.min(max_len);
        payload.requested = bytes.end;
        self.in_flight.push_back(bytes.len());
        send_queue.take_slot(true);
        let source = payload.source.offset_by(bytes.start);
        Some(ReadRequest { payload: index, bytes, target: payload.target, source })
    }

    /// The oldest read has completed.
    pub(super) fn handle_completion(&mut self) -> Option<BounceCopy> {
        let len = self.in_flight.pop_front()?;
        let index =
            self.payloads.iter().position(|payload| payload.received < payload.requested)?;
        let payload = &mut self.payloads[index];
        let bytes = payload.received..payload.received + len;
        payload.received = bytes.end;
        if payload.target == ReadTarget::Payload {
            return None;
        }
        self.is_bounce_buffer_busy = false;
        Some(BounceCopy { payload: index, bytes })
    }

    /// Marks the payloads that have arrived whole as complete, and returns how many that are. The peer is
    /// owed a descriptor credit for each.
    pub(super) fn collect_complete(&mut self) -> u32 {
        let mut count = 0;
        while self.first_incomplete().is_some_and(|payload| payload.received == payload.len) {
            self.complete += 1;
            self.last_heartbeat = None;
            count += 1;
        }
        count
    }

    #[inline]
    fn first_incomplete(&self) -> Option<&PayloadRead> {
        self.payloads.get(self.complete)
    }

    /// Whether a payload has arrived in part. Only then does `poll_heartbeat` need to be called, so the
    /// driver reads no clock otherwise.
    #[inline]
    pub(crate) fn has_partial_payload(&self) -> bool {
        self.first_incomplete().is_some_and(|payload| payload.received > 0)
    }

    /// The empty data send that tells the peer that a long payload is still being read, if one is due.
    pub(crate) fn poll_heartbeat(
        &mut self,
        send_queue: &mut SendQueue,
        now: Instant,
    ) -> Option<SendRequest> {
        let last = *self.last_heartbeat.get_or_insert(now);
        // The sending half's window may be open, and count on these credits.
        if now - last <= HEARTBEAT_PERIOD || !send_queue.can_send_empty(CREDITS_FOR_DATA) {
            return None;
        }
        self.last_heartbeat = Some(now);
        send_queue.send_empty(Flags::NONE)
    }

    /// Removes the oldest payload if it is complete, and returns where its reads went.
    pub(crate) fn take(&mut self) -> Option<ReadTarget> {
        self.complete = self.complete.checked_sub(1)?;
        self.payloads.pop_front().map(|payload| payload.target)
    }

    /// Makes no more reads. Once none is in flight, it drops all payloads and returns true.
    pub(super) fn cancel(&mut self) -> bool {
        self.is_cancelled = true;
        if !self.in_flight.is_empty() {
            return false;
        }
        self.payloads.clear();
        self.complete = 0;
        true
    }

    /// The queue pair is gone. Only the complete payloads stay.
    pub(crate) fn handle_teardown(&mut self) {
        self.in_flight.clear();
        self.payloads.truncate(self.complete);
    }
}
