//! Executing posted work requests.
//!
//! Invariant: requests are delivered in order, and acknowledged in order some time later. Before
//! that, any bytes of any undelivered request may already be placed in memory: only a completion
//! promises anything.

use std::time::{Duration, Instant};

use ringway_verbs_sys::*;

use crate::objects::cq::{Completion, FreedSlots};
use crate::objects::memory::Access;
use crate::objects::qp::{SendWqe, Stall};
use crate::raw::{self, Handle, Spans};
use crate::world::World;
use crate::{Rule, Timing};

/// The pause between steps: long enough for another thread to race, short enough for quick tests.
const PAUSE_MICROS: std::ops::Range<u64> = 10..150;

/// The unit of the acknowledgement time-out, from the InfiniBand specification.
const ACK_TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);

/// The receiver-not-ready timer that rdma_cm sets.
const RNR_TIMER: Duration = Duration::from_millis(655);

/// The most bytes that are placed early at a time: a cache line.
const MAX_EARLY_BYTES: usize = 64;

impl World {
    /// Executes as much of a QP's work as its fabric's timing says.
    pub(super) fn make_progress(&mut self, handle: Handle) {
        match self.fabric_of(self.qps[handle].card_port.card).timing {
            Timing::Seeded => self.step(handle),
            Timing::Immediate => self.run(handle),
            Timing::Manual => {}
        }
    }

    pub(super) fn retry_if_stalled(&mut self, handle: Handle) {
        if self.qps[handle].stall.is_some() {
            self.make_progress(handle);
        }
    }

    /// Executes all of a QP's work that can be executed now.
    pub(crate) fn run(&mut self, handle: Handle) {
        self.advance(handle, u64::MAX, u64::MAX);
    }

    /// Executes a random part of a QP's work.
    pub(crate) fn step(&mut self, handle: Handle) {
        let qp = &self.qps[handle];
        let unfinished = qp.posted() - qp.acked;
        let undelivered = qp.posted() - qp.delivered;
        if !qp.is_ready() || unfinished == 0 {
            return;
        }
        if qp.stall.is_some() {
            return self.run(handle);
        }
        let random = &mut self.fabric_of(qp.card_port.card).random;
        // Each bound is twice the work that is left, so at least half of the steps do all of it.
        let deliveries = random.u64(..=undelivered * 2);
        let acks = random.u64(..=unfinished * 2);
        self.advance(handle, deliveries, acks);
        self.place_bytes_early(handle);
        self.schedule_step(handle);
    }

    /// With seeded timing, has the card's thread take the next step if the QP has work left.
    pub(super) fn schedule_step(&mut self, handle: Handle) {
        let qp = &self.qps[handle];
        if qp.is_ready() && qp.acked < qp.posted() && qp.stall.is_none() {
            let fabric = self.fabric_of(qp.card_port.card);
            if fabric.timing == Timing::Seeded {
                let pause = Duration::from_micros(fabric.random.u64(PAUSE_MICROS));
                self.set_timer(handle, Instant::now() + pause);
            }
        }
    }

    /// Delivers up to `deliveries` sends, and then acknowledges up to `acks`.
    fn advance(&mut self, handle: Handle, deliveries: u64, acks: u64) {
        let qp = &self.qps[handle];
        if !qp.is_ready() || qp.acked == qp.posted() {
            return;
        }
        if !self.path_is_up(handle) {
            return self.stall(handle, IBV_WC_RETRY_EXC_ERR);
        }
        let earlier_stall = self.qps[handle].stall.take();
        let mut failure = None;
        let first = self.qps[handle].delivered;
        for _ in 0..deliveries.min(self.qps[handle].posted() - first) {
            failure = self.deliver(handle).err();
            if failure.is_some() || !self.qps[handle].is_ready() {
                break;
            }
        }
        self.acknowledge(handle, if failure.is_some() { u64::MAX } else { acks });
        if !self.qps[handle].is_ready() {
            return;
        }
        match failure {
            Some(status @ (IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR)) => {
                if self.qps[handle].delivered == first {
                    self.qps[handle].stall = earlier_stall;
                }
                self.stall(handle, status);
            }
            Some(status) => self.fail_qp(handle, status),
            None => {}
        }
    }

    fn path_is_up(&self, handle: Handle) -> bool {
        let qp = &self.qps[handle];
        self.link_is_up(qp.card_port) && qp.path.is_some_and(|path| self.link_is_up(path.card_port))
    }

    /// Records that the oldest send is being retried, and fails it with `status` once its retries
    /// are used up.
    #[cold]
    fn stall(&mut self, handle: Handle, status: u32) {
        let qp = &mut self.qps[handle];
        let now = Instant::now();
        let settings = qp.settings;
        // An `ack_timeout` of 0 and an `rnr_retry_count` of 7 each mean for ever.
        let timeout = if status == IBV_WC_RETRY_EXC_ERR {
            let tries = u32::from(settings.retry_count) + 1;
            (settings.ack_timeout != 0)
                .then(|| ACK_TIMEOUT_UNIT * (1 << settings.ack_timeout) * tries)
        } else {
            (settings.rnr_retry_count != 7).then(|| RNR_TIMER * settings.rnr_retry_count.into())
        };
        let fresh = Stall { status, until: timeout.map(|timeout| now + timeout) };
        let stall = qp.stall.filter(|stall| stall.status == status).unwrap_or(fresh);
        qp.stall = Some(stall);
        match stall.until {
            Some(until) if until <= now => self.fail_qp(handle, status),
            Some(until) => self.set_timer(handle, until),
            None => {}
        }
    }

    fn ready_peer(&self, handle: Handle) -> Option<Handle> {
        self.qps[handle].peer.filter(|&peer| self.qps[peer].is_ready())
    }

    fn has_lost_keys(&self, handle: Handle) -> bool {
        self.cards[self.qps[handle].card_port.card].has_lost_keys
    }

    /// The requester's bytes of a send.
    fn requester_spans(&mut self, handle: Handle, number: u64, send: &SendWqe) -> Option<Spans> {
        if send.flags & IBV_SEND_INLINE != 0 {
            return Some(Spans::from_slice(&[self.inline_slot(
                handle,
                number,
                send.remote.length as usize,
            )]));
        }
        let access = if send.is_read() { Access::LocalWrite } else { Access::LocalRead };
        self.resolve(self.qps[handle].settings.domain, &send.local, access).ok()
    }

    /// The responder's bytes of a send. A send that consumes a receive's buffer must be the next to
    /// be delivered.
    fn responder_spans(&self, peer: Handle, send: &SendWqe) -> Result<Spans, Rule> {
        if send.remote.length > 0 && self.has_lost_keys(peer) {
            return Err(Rule::AccessAfterDeregistration);
        }
        let peer = &self.qps[peer];
        let domain = peer.settings.domain;
        if !send.is_send() {
            let access = if send.is_read() { Access::RemoteRead } else { Access::RemoteWrite };
            return self.resolve(domain, &[send.remote], access);
        }
        let sg_list = &peer.receives.front().ok_or(Rule::ReceiverNotReady)?.local;
        if sg_list.iter().map(|entry| u64::from(entry.length)).sum::<u64>()
            < send.remote.length.into()
        {
            return Err(Rule::ReceiveTooSmall);
        }
        self.resolve(domain, sg_list, Access::LocalWrite)
    }

    /// Delivers the next send, or returns the status that prevents its delivery.
    fn deliver(&mut self, handle: Handle) -> Result<(), u32> {
        let number = self.qps[handle].delivered;
        if self.fabric_of(self.qps[handle].card_port.card).timing != Timing::Immediate {
            self.check_unchanged(handle, number);
        }
        let send = self.qps[handle].send(number).clone();
        if let Some(status @ (IBV_WC_LOC_LEN_ERR | IBV_WC_LOC_PROT_ERR)) = send.error_status {
            return Err(status);
        }
        let requester = self.requester_spans(handle, number, &send).ok_or(IBV_WC_LOC_PROT_ERR)?;
        let peer = self.ready_peer(handle).ok_or(IBV_WC_RETRY_EXC_ERR)?;
        if send.error_status.is_some() {
            return Err(self.refuse_request(peer, &send, Rule::TooManyReads));
        }
        if send.needs_receive() && self.qps[peer].receives.is_empty() {
            return Err(IBV_WC_RNR_RETRY_EXC_ERR);
        }
        let responder = match self.responder_spans(peer, &send) {
            Ok(spans) => spans,
            Err(rule) => return Err(self.refuse_request(peer, &send, rule)),
        };
        transfer(&send, &requester, &responder, 0..send.remote.length as usize);

        let qp = &mut self.qps[handle];
        qp.delivered += 1;
        qp.reads_pending -= usize::from(send.is_read());
        if send.needs_receive() {
            qp.receives_needed -= 1;
            self.complete_receive(peer, &send);
        }
        Ok(())
    }

    /// Fails the responder, and returns the requester's status.
    #[cold]
    fn refuse_request(&mut self, peer: Handle, send: &SendWqe, rule: Rule) -> u32 {
        // A bad receive, and a read too many, were reported when they were posted.
        let status = match rule {
            Rule::TooManyReads => {
                self.raise_async_event(peer, IBV_EVENT_QP_REQ_ERR);
                IBV_WC_REM_INV_REQ_ERR
            }
            Rule::ReceiveTooSmall => {
                self.record_violation(
                    peer,
                    rule,
                    format!("a message of {} bytes", send.remote.length),
                );
                self.fail_receive(peer, IBV_WC_LOC_LEN_ERR);
                IBV_WC_REM_INV_REQ_ERR
            }
            _ if send.is_send() => {
                self.fail_receive(peer, IBV_WC_LOC_PROT_ERR);
                IBV_WC_REM_OP_ERR
            }
            _ => {
                if !self.has_lost_keys(peer) {
                    let detail = format!("opcode {} on remote {:x?}", send.opcode, send.remote);
                    self.record_violation(peer, rule, detail);
                }
                self.raise_async_event(peer, IBV_EVENT_QP_ACCESS_ERR);
                IBV_WC_REM_ACCESS_ERR
            }
        };
        self.fail_qp(peer, IBV_WC_WR_FLUSH_ERR);
        status
    }

    fn complete_receive(&mut self, peer: Handle, send: &SendWqe) {
        let receive = self.qps[peer].receives.pop_front().expect("checked by the caller");
        let mut wc = self.minimal_wc(peer, receive.wr_id, IBV_WC_SUCCESS);
        wc.opcode = if send.is_send() { IBV_WC_RECV } else { IBV_WC_RECV_RDMA_WITH_IMM };
        wc.byte_len = send.remote.length;
        wc.wc_flags &= IBV_WC_GRH;
        if send.opcode != IBV_WR_SEND {
            wc.wc_flags |= IBV_WC_WITH_IMM;
            wc.imm_data = send.imm_data;
        }
        let is_solicited = send.flags & IBV_SEND_SOLICITED != 0;
        self.complete(Completion { qp: peer, wc, frees: FreedSlots::OneReceive, is_solicited });
    }

    fn acknowledge(&mut self, handle: Handle, max_acks: u64) {
        for _ in 0..max_acks {
            let qp = &mut self.qps[handle];
            if qp.acked == qp.delivered {
                return;
            }
            qp.acked += 1;
            let end = qp.acked;
            let sq_sig_all = qp.sq_sig_all;
            let SendWqe { wr_id, opcode, flags, remote, .. } = *qp.send(end - 1);
            if opcode == IBV_WR_RDMA_READ {
                self.fetch_late(handle, end - 1);
            }
            if sq_sig_all || flags & IBV_SEND_SIGNALED != 0 {
                let mut wc = self.minimal_wc(handle, wr_id, IBV_WC_SUCCESS);
                wc.wc_flags = 0;
                wc.opcode = match opcode {
                    IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
                    IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => IBV_WC_SEND,
                    _ => IBV_WC_RDMA_WRITE,
                };
                if opcode == IBV_WR_RDMA_READ {
                    wc.byte_len = remote.length;
                }
                self.complete(Completion {
                    qp: handle,
                    wc,
                    frees: FreedSlots::SendsBefore(end),
                    is_solicited: false,
                });
            }
        }
    }

    /// Fetches the bytes of a read again as it completes, if a later request that needs a receive has been
    /// delivered, and no fence. That catches code which tells its peer of a read before the read's completion.
    fn fetch_late(&mut self, handle: Handle, number: u64) {
        let Some(peer) = self.ready_peer(handle) else { return };
        let qp = &mut self.qps[handle];
        let later = number + 1..qp.delivered;
        if !later.clone().any(|later| qp.send(later).needs_receive())
            || later.clone().any(|later| qp.send(later).flags & IBV_SEND_FENCE != 0)
        {
            return;
        }
        let send = qp.send(number).clone();
        if let Some(requester) = self.requester_spans(handle, number, &send)
            && let Ok(responder) = self.responder_spans(peer, &send)
        {
            transfer(&send, &requester, &responder, 0..send.remote.length as usize);
        }
    }

    /// Places a few bytes of some undelivered send ahead of the rest. They are often its last
    /// bytes, to catch code that polls memory instead of the CQ.
    fn place_bytes_early(&mut self, handle: Handle) {
        let Some(peer) = self.ready_peer(handle) else { return };
        if !self.path_is_up(handle) {
            return;
        }
        let qp = &mut self.qps[handle];
        let card = qp.card_port.card;
        let next = qp.delivered;
        let posted = qp.posted();
        // Nothing overtakes a fence, or a request that is going to fail.
        let barrier =
            |send: &SendWqe| send.error_status.is_some() || send.flags & IBV_SEND_FENCE != 0;
        let end = (next..posted).find(|&number| barrier(qp.send(number))).unwrap_or(posted);
        if next == end {
            return;
        }
        let random = &mut self.fabric_of(card).random;
        let number = random.u64(next..end);
        let at_end = random.bool();
        let send = self.qps[handle].send(number).clone();
        let length = send.remote.length as usize;
        if length < 2 || (send.is_send() && number != next) {
            return;
        }
        let Some(requester) = self.requester_spans(handle, number, &send) else { return };
        let Ok(responder) = self.responder_spans(peer, &send) else { return };
        let random = &mut self.fabric_of(card).random;
        let size = random.usize(1..=MAX_EARLY_BYTES.min(length / 2));
        let start = if at_end { length - size } else { random.usize(..=length - size) };
        transfer(&send, &requester, &responder, start..start + size);
    }
}

/// Copies the bytes `range` of a message, in the direction that its opcode says.
fn transfer(send: &SendWqe, requester: &Spans, responder: &Spans, range: std::ops::Range<usize>) {
    let (from, to) = if send.is_read() { (responder, requester) } else { (requester, responder) };
    raw::copy(from, to, range);
}
