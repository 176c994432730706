//! The send queue's slots, the credits that we hold, and the credits that we owe the peer.
//!
//! A data send needs three things, which are counted separately: ring bytes, one of the peer's
//! receives, and a send-queue slot. Invariant: once `can_send_data` has been true, the next data send
//! has a receive and a slot, whatever other requests are made in between. So have the deferred frames.

mod abort;
mod chains;
mod deferred;

use std::collections::VecDeque;
use std::ops::Range;

use ringway_ring::{Credit, CreditLimits, Flags, Immediate, PendingCredits};

pub(crate) use self::abort::ABORT_REASON_IMMEDIATE;
pub(super) use self::deferred::DeferredFrames;
use super::sizes::{RESERVED_SLOTS, SIGNAL_PERIOD, Sizes};
use super::work::{SendOpcode, SendRequest};
use crate::error::{Error, Result};
use crate::wire::handshake::{Params, RdmaMode};

/// The receive credits that a data send needs: its own, and one that is kept to report a stall with.
pub(super) const CREDITS_FOR_DATA: u32 = 2;

/// What the completion of one signaled request frees.
struct Signaled {
    /// `SendQueue::requests` after this request.
    requests: u64,
    /// `SendQueue::sent_to` after this request.
    position: u64,
}

/// A *position* counts the bytes of the send ring since the connection began, skipped ones included.
pub(crate) struct SendQueue {
    limits: CreditLimits,
    data_opcode: SendOpcode,
    peer_ring_len: usize,

    /// How many requests have been made, and how many of them are known to have completed.
    requests: u64,
    completed_requests: u64,
    depth: u64,
    /// The signaled requests that have not completed, oldest first.
    signaled: VecDeque<Signaled>,
    /// The next send is signaled once `requests` or `sent_to` has reached these.
    signal_at_requests: u64,
    signal_at_position: u64,
    /// An eighth of the send ring: the most bytes that go without a signaled request.
    signal_bytes: u64,

    /// How many more data sends the peer has receives for.
    recv_credits: u32,
    /// The positions up to which bytes have been sent, have completed, and have been read by the peer.
    sent_to: u64,
    completed_to: u64,
    credited_to: u64,

    /// Frames that wait to share a data send with those that follow.
    deferred: Option<DeferredFrames>,
    /// Frames have been deferred since the last `end_congestion`.
    is_congested: bool,
    /// `requests` after the last send of deferred frames.
    last_deferred_request: u64,
    /// What we owe the peer. The immediate of the next send returns it.
    pub(super) pending_credits: PendingCredits,
    /// Flags that wait for a control send.
    pending_flags: Flags,
    /// The flags of all control sends so far.
    sent_flags: Flags,
    /// `requests` after the last control send that had a flag.
    last_flags_request: u64,
    /// The driver has been told to poll until the control send that is due finds a slot.
    is_retry_requested: bool,

    /// On the accepting side, the sends that wait until the client's queue pair can receive. Sent
    /// earlier, they would be dropped, and repeated only after half a second. `None` when all are out.
    held_back: Option<VecDeque<SendRequest>>,
    is_peer_ready: bool,
    pub(super) peer_wants_stall_reports: bool,
    /// Counts the credits and heartbeats from the peer, which show that it is reading.
    pub(super) peer_progress: u64,
    send_completions: u64,
    /// `send_completions` at the last `count_probe_period`, and how many such calls in a row have found it
    /// unchanged while a completion was due.
    completions_at_last_probe: u64,
    silent_periods: u32,
}

impl SendQueue {
    /// `depth` is that of the queue pair, which was made before `params` were agreed.
    pub(crate) fn new(params: Params, depth: u32, is_peer_ready: bool) -> Self {
        let limits = CreditLimits::new(params.receives.into());
        let has_ring = params.mode == RdmaMode::WriteRing;
        let signal_bytes = Sizes::new(params).send_ring_len as u64 / 8;
        Self {
            limits,
            data_opcode: if has_ring {
                SendOpcode::WriteWithImmediate
            } else {
                SendOpcode::SendWithImmediate
            },
            peer_ring_len: params.ring_size,
            requests: 0,
            completed_requests: 0,
            depth: depth.into(),
            signaled: VecDeque::with_capacity(depth as usize),
            signal_at_requests: SIGNAL_PERIOD.into(),
            signal_at_position: signal_bytes,
            signal_bytes,
            recv_credits: limits.receives(),
            sent_to: 0,
            completed_to: 0,
            // In send/receive mode the peer has no ring, so ring credit never limits a send.
            credited_to: if has_ring { 0 } else { u64::MAX },
            deferred: None,
            is_congested: false,
            last_deferred_request: 0,
            pending_credits: PendingCredits::new(params.ring_size, limits),
            pending_flags: Flags::NONE,
            sent_flags: Flags::NONE,
            last_flags_request: 0,
            is_retry_requested: false,
            held_back: if is_peer_ready { None } else { Some(VecDeque::new()) },
            is_peer_ready,
            peer_wants_stall_reports: false,
            peer_progress: 0,
            send_completions: 0,
            completions_at_last_probe: 0,
            silent_periods: 0,
        }
    }

    #[inline]
    fn free_slots(&self) -> u64 {
        self.depth - (self.requests - self.completed_requests)
    }

    /// Whether there are credits and slots for `count` data sends.
    #[inline]
    fn has_room_for(&self, count: u32) -> bool {
        self.recv_credits >= CREDITS_FOR_DATA + count - 1
            && self.free_slots() >= (RESERVED_SLOTS + count).into()
    }

    /// The credits, and the slots, that are kept for deferred frames.
    #[inline]
    fn kept_for_deferred(&self) -> u32 {
        self.deferred.is_some().into()
    }

    #[inline]
    pub(super) fn can_send_data(&self) -> bool {
        self.has_room_for(1 + self.kept_for_deferred())
    }

    /// Whether a request other than a data send may take a slot. The last slot is kept for the data
    /// send that `can_send_data` has allowed.
    pub(super) fn has_spare_slot(&self) -> bool {
        self.free_slots() > (1 + self.kept_for_deferred()).into()
    }

    /// Whether a data send of no bytes is possible, and would leave `keep` receive credits.
    pub(super) fn can_send_empty(&self, keep: u32) -> bool {
        self.recv_credits > keep + self.kept_for_deferred() && self.has_spare_slot()
    }

    /// The position before which the send ring may be written again.
    #[inline]
    pub(super) fn freed_to(&self) -> u64 {
        self.completed_to.min(self.credited_to)
    }

    /// Spends a receive credit on the `bytes` of the send ring, which end at `position`. Returns `None`
    /// if the request is held back until the peer is ready.
    #[inline(always)]
    pub(super) fn send_data(
        &mut self,
        bytes: Range<usize>,
        position: u64,
        flags: Flags,
    ) -> Option<SendRequest> {
        self.recv_credits -= 1;
        self.sent_to = position;
        let request = SendRequest {
            // Never an empty write: Soft-RoCE fails a read that is repeated after one.
            opcode: if bytes.is_empty() { SendOpcode::SendWithImmediate } else { self.data_opcode },
            bytes,
            immediate: self.return_credits(flags),
            // Ring bytes are freed only by a completion, so large sends are signaled more often.
            is_signaled: self.take_slot(position >= self.signal_at_position),
            is_solicited: flags.any(Flags::URGENT),
        };
        self.hold_back_or_return(request)
    }

    /// A data send of no bytes: a stall report or a heartbeat. The caller has checked `can_send_empty`.
    #[inline(never)]
    pub(super) fn send_empty(&mut self, flags: Flags) -> Option<SendRequest> {
        self.send_data(0..0, self.sent_to, flags)
    }

    /// Has `flags` sent to the peer by the next control send, which `poll_send` makes.
    pub(crate) fn queue_flags(&mut self, flags: Flags) {
        self.pending_flags = self.pending_flags | flags;
    }

    /// Whether flags or credits are waiting for a control send.
    #[inline]
    fn is_control_due(&self) -> bool {
        self.pending_flags != Flags::NONE || self.pending_credits.are_due()
    }

    /// The next send that can go now: one that was held back, the deferred frames once the peer has caught
    /// up, or else a control send that is due.
    #[inline]
    pub(crate) fn poll_send(&mut self) -> Option<SendRequest> {
        if self.held_back.is_some()
            && let Some(request) = self.release_held_back()
        {
            return Some(request);
        }
        if self.deferred.is_some()
            && !self.is_nearly_stalled()
            && let Some(request) = self.send_deferred()
        {
            return Some(request);
        }
        if self.is_control_due() && self.has_spare_slot() { self.send_control() } else { None }
    }

    /// After `poll_send` has returned `None`: whether a control send found no slot. The driver must then
    /// poll for completions until `keep_retrying` returns false. It is told so only once.
    #[inline]
    pub(crate) fn take_retry_request(&mut self) -> bool {
        let is_new = self.is_control_due() && !self.is_retry_requested;
        self.is_retry_requested |= is_new;
        is_new
    }

    /// Whether the driver must go on polling for a control send. A data send may have returned the credits
    /// instead, and then the next control send that finds no slot needs a retry request of its own.
    pub(crate) fn keep_retrying(&mut self) -> bool {
        self.is_retry_requested = self.is_control_due();
        self.is_retry_requested
    }

    /// A control send spends no credit, since the peer keeps receives in reserve for it.
    #[inline(never)]
    fn send_control(&mut self) -> Option<SendRequest> {
        self.is_retry_requested = false;
        let flags = std::mem::take(&mut self.pending_flags);
        let has_flags = flags != Flags::NONE;
        let request = SendRequest {
            opcode: SendOpcode::SendWithImmediate,
            bytes: 0..0,
            immediate: self.return_credits(flags | Flags::CONTROL),
            is_signaled: self.take_slot(has_flags),
            is_solicited: has_flags,
        };
        if has_flags {
            self.last_flags_request = self.requests;
            self.sent_flags = self.sent_flags | flags;
        }
        self.hold_back_or_return(request)
    }

    /// Call this before each `probe`. Returns for how many whole probe periods no completion has come,
    /// although one was due.
    pub(crate) fn count_probe_period(&mut self) -> u32 {
        let is_due = !self.signaled.is_empty() && self.held_back.is_none();
        let is_silent = is_due && self.send_completions == self.completions_at_last_probe;
        self.completions_at_last_probe = self.send_completions;
        self.silent_periods = if is_silent { self.silent_periods.saturating_add(1) } else { 0 };
        self.silent_periods
    }

    /// The liveness probe, if one is needed. An empty RDMA write needs no key and no receive, and the
    /// peer's device acknowledges it even while the peer's process is stopped. On a dead link it fails
    /// when its retries run out.
    pub(crate) fn probe(&mut self) -> Option<SendRequest> {
        // A signaled request that has not completed serves as a probe too. If it is a read, an empty
        // write must not follow it: see `send_data`.
        if !self.signaled.is_empty() || self.held_back.is_some() || !self.has_spare_slot() {
            return None;
        }
        Some(SendRequest {
            opcode: SendOpcode::Write,
            bytes: 0..0,
            immediate: 0,
            is_signaled: self.take_slot(true),
            is_solicited: false,
        })
    }

    /// The immediate for a send: `flags`, and all the credits that we owe.
    #[inline(always)]
    fn return_credits(&mut self, flags: Flags) -> u32 {
        Immediate::new(self.pending_credits.repay(), flags).bits()
    }

    /// Takes a send-queue slot for a request, and returns whether the request must be signaled.
    #[inline(always)]
    pub(super) fn take_slot(&mut self, needs_completion: bool) -> bool {
        self.requests += 1;
        let is_signaled = needs_completion || self.requests >= self.signal_at_requests;
        if is_signaled {
            self.record_signaled();
        }
        is_signaled
    }

    #[inline(never)]
    fn record_signaled(&mut self) {
        self.signaled.push_back(Signaled { requests: self.requests, position: self.sent_to });
        self.signal_at_requests = self.requests + u64::from(SIGNAL_PERIOD);
        self.signal_at_position = self.sent_to + self.signal_bytes;
    }

    #[inline(always)]
    fn hold_back_or_return(&mut self, request: SendRequest) -> Option<SendRequest> {
        let Some(held_back) = &mut self.held_back else { return Some(request) };
        held_back.push_back(request);
        None
    }

    #[cold]
    fn release_held_back(&mut self) -> Option<SendRequest> {
        if !self.is_peer_ready {
            return None;
        }
        let request = self.held_back.as_mut()?.pop_front();
        if request.is_none() {
            self.held_back = None;
        }
        request
    }

    /// The peer's queue pair can receive, so `poll_send` now returns the sends that were held back.
    pub(crate) fn handle_peer_ready(&mut self) {
        self.is_peer_ready = true;
    }

    pub(crate) fn is_peer_ready(&self) -> bool {
        self.is_peer_ready
    }

    /// The oldest signaled request has completed, which frees its slot and those of all before it.
    pub(super) fn handle_completion(&mut self) {
        self.send_completions += 1;
        if let Some(signaled) = self.signaled.pop_front() {
            self.completed_requests = signaled.requests;
            self.completed_to = signaled.position;
        }
    }

    /// The peer has returned receives and ring bytes.
    pub(super) fn handle_credit(&mut self, credit: Credit) -> Result<()> {
        let has_ring = self.credited_to != u64::MAX;
        let credited_to = self.credited_to.saturating_add(credit.ring_bytes(self.peer_ring_len));
        let recv_credits = self.recv_credits + credit.receives;
        if recv_credits > self.limits.receives() || (has_ring && credited_to > self.sent_to) {
            return Err(Self::excess_credit());
        }
        self.credited_to = credited_to;
        self.recv_credits = recv_credits;
        self.peer_progress += 1;
        Ok(())
    }

    #[cold]
    pub(crate) fn excess_credit() -> Error {
        Error::protocol("credit for more than it was sent")
    }

    /// Whether a finish or a stop flag, and so perhaps data before it, has not reached the peer yet.
    pub(crate) fn has_unacknowledged_flags(&self) -> bool {
        self.pending_flags != Flags::NONE || self.completed_requests < self.last_flags_request
    }

    /// A number that grows whenever bytes reach the peer or the peer shows that it is reading.
    pub(crate) fn progress(&self) -> u64 {
        self.completed_to + self.peer_progress
    }

    /// The bytes of the peer's memory that we have filled or will, and that the peer has not returned.
    pub(crate) fn backlog(&self, params: Params) -> u64 {
        let sent = match Sizes::new(params).recv_buffer_len {
            0 => self.sent_to - self.freed_to(),
            // Each send takes a whole receive buffer, however short it is.
            len => u64::from(self.limits.receives() - self.recv_credits) * len as u64,
        };
        sent + self.deferred_len() as u64
    }

    /// How many descriptors may be in flight. The peer may release each with a control send of its own.
    pub(crate) fn max_descriptors(&self) -> usize {
        self.limits.descriptors() as usize
    }

    pub(crate) fn requests(&self) -> u64 {
        self.requests
    }

    pub(crate) fn send_completions(&self) -> u64 {
        self.send_completions
    }
}
