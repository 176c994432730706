//! Carrying out posted work.
//!
//! Requests are delivered in order, and acknowledged in order some time later. Before that, any
//! piece of any undelivered request may already land: only a completion promises anything.

use std::time::{Duration, Instant};

use ringway_verbs_sys::*;

use super::World;
use super::cq::{Completion, Slots};
use super::memory::Access;
use super::qp::{Send, Stall};
use crate::raw::{self, Key, Spans};
use crate::{Rule, Timing};

/// The pause between steps: long enough for another thread to race, short enough for quick tests.
const PAUSE_MICROS: std::ops::Range<u64> = 10..150;

/// The unit of the acknowledgement time-out, from the InfiniBand specification.
const ACK_TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);

/// The receiver-not-ready timer that rdma_cm sets.
const RNR_TIMER: Duration = Duration::from_millis(655);

/// The largest piece that lands early: a cache line.
const PIECE: usize = 64;

impl World {
    /// Moves a QP on as its fabric's timing says.
    pub(super) fn nudge(&mut self, key: Key) {
        match self.fabric_of(self.qps[key].place.card).timing {
            Timing::Seeded => self.step(key),
            Timing::Immediate => self.run(key),
            Timing::Manual => {}
        }
    }

    pub(super) fn nudge_if_stalled(&mut self, key: Key) {
        if self.qps[key].stall.is_some() {
            self.nudge(key);
        }
    }

    /// Does all that can be done now.
    pub(crate) fn run(&mut self, key: Key) {
        self.advance(key, u64::MAX, u64::MAX);
    }

    /// Does a random part of it.
    pub(crate) fn step(&mut self, key: Key) {
        let qp = &self.qps[key];
        let (unfinished, undelivered) = (qp.posted() - qp.acked, qp.posted() - qp.delivered);
        if !qp.is_ready() || unfinished == 0 {
            return;
        }
        if qp.stall.is_some() {
            return self.run(key);
        }
        let random = &mut self.fabric_of(qp.place.card).random;
        // Two steps in three do some of the work, and most of those all of it.
        let (deliveries, acks) = (random.u64(..=undelivered * 2), random.u64(..=unfinished * 2));
        self.advance(key, deliveries, acks);
        self.land_a_piece(key);
        self.plan_step(key);
    }

    pub(super) fn plan_step(&mut self, key: Key) {
        let qp = &self.qps[key];
        if qp.is_ready() && qp.acked < qp.posted() && qp.stall.is_none() {
            let fabric = self.fabric_of(qp.place.card);
            if fabric.timing == Timing::Seeded {
                let pause = Duration::from_micros(fabric.random.u64(PAUSE_MICROS));
                self.clock.wake(key, Instant::now() + pause);
            }
        }
    }

    fn advance(&mut self, key: Key, deliveries: u64, acks: u64) {
        let qp = &self.qps[key];
        if !qp.is_ready() || qp.acked == qp.posted() {
            return;
        }
        if !self.path_is_up(key) {
            return self.stall(key, IBV_WC_RETRY_EXC_ERR);
        }
        let before = self.qps[key].stall.take();
        let mut obstacle = None;
        let first = self.qps[key].delivered;
        for _ in 0..deliveries.min(self.qps[key].posted() - first) {
            obstacle = self.deliver(key).err();
            if obstacle.is_some() || !self.qps[key].is_ready() {
                break;
            }
        }
        self.acknowledge(key, if obstacle.is_some() { u64::MAX } else { acks });
        match obstacle.filter(|_| self.qps[key].is_ready()) {
            Some(status @ (IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR)) => {
                if self.qps[key].delivered == first {
                    self.qps[key].stall = before;
                }
                self.stall(key, status);
            }
            Some(status) => self.fail_qp(key, status),
            None => {}
        }
    }

    fn path_is_up(&self, key: Key) -> bool {
        let qp = &self.qps[key];
        self.link_is_up(qp.place) && qp.path.is_some_and(|path| self.link_is_up(path.place))
    }

    /// Notes that the oldest send gets no further, and fails it once its retries are used up.
    #[cold]
    fn stall(&mut self, key: Key, status: u32) {
        let (qp, now) = (&mut self.qps[key], Instant::now());
        let settings = qp.settings;
        let patience = if status == IBV_WC_RETRY_EXC_ERR {
            let tries = u32::from(settings.retry_count) + 1;
            (settings.ack_timeout != 0)
                .then(|| ACK_TIMEOUT_UNIT * (1 << settings.ack_timeout) * tries)
        } else {
            (settings.rnr_retry_count != 7).then(|| RNR_TIMER * settings.rnr_retry_count.into())
        };
        let fresh = Stall { status, until: patience.map(|patience| now + patience) };
        let stall = qp.stall.filter(|stall| stall.status == status).unwrap_or(fresh);
        qp.stall = Some(stall);
        match stall.until {
            Some(until) if until <= now => self.fail_qp(key, status),
            Some(until) => self.clock.wake(key, until),
            None => {}
        }
    }

    fn ready_peer(&self, key: Key) -> Option<Key> {
        self.qps[key].peer.filter(|&peer| self.qps[peer].is_ready())
    }

    fn has_lost_keys(&self, key: Key) -> bool {
        self.cards[self.qps[key].place.card].keys_lost
    }

    /// The requester's bytes of a send.
    fn near_bytes(&mut self, key: Key, number: u64, send: &Send) -> Option<Spans> {
        if send.flags & IBV_SEND_INLINE != 0 {
            return Some(Spans::from_slice(&[self.inline_slot(
                key,
                number,
                send.remote.length as usize,
            )]));
        }
        let access = if send.is_read() { Access::LocalWrite } else { Access::LocalRead };
        self.resolve(self.qps[key].settings.domain, &send.local, access).ok()
    }

    /// The responder's bytes of a send, which must be next in line if it lands in a receive.
    fn far_bytes(&self, peer: Key, send: &Send) -> Result<Spans, Rule> {
        if send.remote.length > 0 && self.has_lost_keys(peer) {
            return Err(Rule::AccessAfterDeregistration);
        }
        let (peer, domain) = (&self.qps[peer], self.qps[peer].settings.domain);
        if !send.is_send() {
            let access = if send.is_read() { Access::RemoteRead } else { Access::RemoteWrite };
            return self.resolve(domain, &[send.remote], access);
        }
        let entries = &peer.receives.front().ok_or(Rule::ReceiverNotReady)?.local;
        if entries.iter().map(|entry| u64::from(entry.length)).sum::<u64>()
            < send.remote.length.into()
        {
            return Err(Rule::ReceiveTooSmall);
        }
        self.resolve(domain, entries, Access::LocalWrite)
    }

    /// Delivers the next send, or returns the status that stands in its way.
    fn deliver(&mut self, key: Key) -> Result<(), u32> {
        let number = self.qps[key].delivered;
        if self.fabric_of(self.qps[key].place.card).timing != Timing::Immediate {
            self.check_unchanged(key, number);
        }
        let send = self.qps[key].send(number).clone();
        if let Some(status @ (IBV_WC_LOC_LEN_ERR | IBV_WC_LOC_PROT_ERR)) = send.doomed {
            return Err(status);
        }
        let near = self.near_bytes(key, number, &send).ok_or(IBV_WC_LOC_PROT_ERR)?;
        let peer = self.ready_peer(key).ok_or(IBV_WC_RETRY_EXC_ERR)?;
        if send.doomed.is_some() {
            return Err(self.refuse_request(peer, &send, Rule::TooManyReads));
        }
        if send.needs_receive() && self.qps[peer].receives.is_empty() {
            return Err(IBV_WC_RNR_RETRY_EXC_ERR);
        }
        let far =
            self.far_bytes(peer, &send).map_err(|rule| self.refuse_request(peer, &send, rule))?;
        transfer(&send, &near, &far, 0..send.remote.length as usize);

        let qp = &mut self.qps[key];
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
    fn refuse_request(&mut self, peer: Key, send: &Send, rule: Rule) -> u32 {
        // A bad receive, and a read too many, were reported when they were posted.
        let status = match rule {
            Rule::TooManyReads => {
                self.raise_on(peer, IBV_EVENT_QP_REQ_ERR);
                IBV_WC_REM_INV_REQ_ERR
            }
            Rule::ReceiveTooSmall => {
                self.violate(peer, rule, format!("a message of {} bytes", send.remote.length));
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
                    self.violate(peer, rule, detail);
                }
                self.raise_on(peer, IBV_EVENT_QP_ACCESS_ERR);
                IBV_WC_REM_ACCESS_ERR
            }
        };
        self.fail_qp(peer, IBV_WC_WR_FLUSH_ERR);
        status
    }

    fn complete_receive(&mut self, peer: Key, send: &Send) {
        let receive = self.qps[peer].receives.pop_front().expect("checked by the caller");
        let mut wc = self.bare_completion(peer, receive.wr_id, IBV_WC_SUCCESS);
        wc.opcode = if send.is_send() { IBV_WC_RECV } else { IBV_WC_RECV_RDMA_WITH_IMM };
        wc.byte_len = send.remote.length;
        wc.wc_flags &= IBV_WC_GRH;
        if send.opcode != IBV_WR_SEND {
            wc.wc_flags |= IBV_WC_WITH_IMM;
            wc.imm_data = send.immediate;
        }
        let solicited = send.flags & IBV_SEND_SOLICITED != 0;
        self.complete(Completion { qp: peer, wc, frees: Slots::OneReceive }, solicited);
    }

    fn acknowledge(&mut self, key: Key, most: u64) {
        for _ in 0..most {
            let qp = &mut self.qps[key];
            if qp.acked == qp.delivered {
                return;
            }
            qp.acked += 1;
            let (end, signals_all) = (qp.acked, qp.signals_all);
            let Send { wr_id, opcode, flags, remote, .. } = *qp.send(end - 1);
            if signals_all || flags & IBV_SEND_SIGNALED != 0 {
                let mut wc = self.bare_completion(key, wr_id, IBV_WC_SUCCESS);
                wc.wc_flags = 0;
                (wc.opcode, wc.byte_len) = match opcode {
                    IBV_WR_RDMA_READ => (IBV_WC_RDMA_READ, remote.length),
                    IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => (IBV_WC_SEND, wc.byte_len),
                    _ => (IBV_WC_RDMA_WRITE, wc.byte_len),
                };
                self.complete(Completion { qp: key, wc, frees: Slots::SendsBefore(end) }, false);
            }
        }
    }

    /// Lands a few bytes of some undelivered send ahead of the rest: often its last ones, to fool
    /// whoever watches memory instead of the CQ.
    fn land_a_piece(&mut self, key: Key) -> Option<()> {
        let peer = self.ready_peer(key).filter(|_| self.path_is_up(key))?;
        let qp = &mut self.qps[key];
        let (card, next, posted) = (qp.place.card, qp.delivered, qp.posted());
        // Nothing overtakes a fence, or a request that is going to fail.
        let barrier = |send: &Send| send.doomed.is_some() || send.flags & IBV_SEND_FENCE != 0;
        let end = (next..posted).find(|&number| barrier(qp.send(number))).unwrap_or(posted);
        let random = &mut self.fabric_of(card).random;
        let (number, at_end) = ((next < end).then(|| random.u64(next..end))?, random.bool());
        let send = self.qps[key].send(number).clone();
        let length = send.remote.length as usize;
        if length < 2 || (send.is_send() && number != next) {
            return None;
        }
        let (near, far) = (self.near_bytes(key, number, &send)?, self.far_bytes(peer, &send).ok()?);
        let random = &mut self.fabric_of(card).random;
        let size = random.usize(1..=PIECE.min(length / 2));
        let start = if at_end { length - size } else { random.usize(..=length - size) };
        transfer(&send, &near, &far, start..start + size);
        Some(())
    }
}

fn transfer(send: &Send, near: &Spans, far: &Spans, range: std::ops::Range<usize>) {
    let (from, to) = if send.is_read() { (far, near) } else { (near, far) };
    raw::copy(from, to, range);
}
