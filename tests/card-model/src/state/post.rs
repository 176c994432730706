//! Taking work requests in, and giving their slots back.
//!
//! A request is judged when it is posted, since a card could carry it out at that very moment.
//! So a violation does not depend on the timing.

use ringway_verbs_sys::*;

use super::memory::Access;
use super::qp::{Entries, Receive, Send};
use super::{Outcome, World};
use crate::raw::{self, Key, Span};
use crate::{Rule, Timing};

/// A send request, with what its pointers lead to.
pub(crate) struct SendRequest<'a> {
    pub(crate) wr: &'a ibv_send_wr,
    pub(crate) remote: ibv_send_wr_rdma,
    pub(crate) entries: &'a [ibv_sge],
    /// The bytes of an inline request; none otherwise.
    pub(crate) inline: &'a [Span],
}

impl World {
    pub(crate) fn post_send(&mut self, key: Key, request: &SendRequest<'_>) -> Outcome {
        let SendRequest { wr, entries, .. } = *request;
        let length: usize = entries.iter().map(|entry| entry.length as usize).sum();
        self.admit_send(key, request, length)?;

        let inline = wr.send_flags & IBV_SEND_INLINE != 0;
        let ibv_send_wr_rdma { remote_addr, rkey } = request.remote;
        let mut send = Send {
            wr_id: wr.wr_id,
            opcode: wr.opcode,
            flags: wr.send_flags,
            immediate: wr.imm_data,
            local: if inline { Entries::new() } else { Entries::from_slice(entries) },
            remote: ibv_sge { addr: remote_addr, length: length as u32, lkey: rkey },
            digest: None,
            doomed: None,
        };
        if inline {
            let slot = self.inline_slot(key, self.qps[key].posted(), length);
            raw::copy(request.inline, &[slot], 0..length);
        }
        if self.qps[key].is_ready() {
            self.judge_local(key, &mut send, length);
            self.judge_against_peer(key, &mut send);
        }

        let qp = &mut self.qps[key];
        let counters = &mut self.cards[qp.place.card].counters;
        counters.send_requests += 1;
        counters.inline_requests += u64::from(inline);
        counters.read_requests += u64::from(send.is_read());
        counters.bytes += length as u64;
        qp.receives_needed += usize::from(send.needs_receive());
        qp.reads_pending += usize::from(send.is_read());
        qp.sends.push_back(send);
        Ok(())
    }

    /// The checks that a provider makes before it writes a request to the queue.
    fn admit_send(&mut self, key: Key, request: &SendRequest<'_>, length: usize) -> Outcome {
        let (qp, wr) = (&self.qps[key], request.wr);
        let (cap, count) = (qp.cap, request.entries.len());
        let inline = wr.send_flags & IBV_SEND_INLINE != 0;
        let (rule, errno, detail) = if qp.settings.state == IBV_QPS_INIT {
            (Rule::SendBeforeReady, libc::EINVAL, "a send on a QP that is not connected".into())
        } else if wr.opcode > IBV_WR_RDMA_READ {
            (Rule::Unsupported, libc::EINVAL, format!("opcode {}", wr.opcode))
        } else if count > cap.max_send_sge as usize {
            (Rule::BadRequest, libc::EINVAL, format!("{count} entries in a send, with {cap:?}"))
        } else if inline && (length > cap.max_inline_data as usize || wr.opcode == IBV_WR_RDMA_READ)
        {
            (Rule::BadRequest, libc::EINVAL, format!("{length} bytes inline, with {cap:?}"))
        } else if qp.sends.len() == cap.max_send_wr as usize {
            let detail = format!("no polled completion has freed any of {} slots", cap.max_send_wr);
            (Rule::SendQueueOverflow, libc::ENOMEM, detail)
        } else {
            return Ok(());
        };
        self.refuse(key, rule, errno, detail)
    }

    fn judge_local(&mut self, key: Key, send: &mut Send, length: usize) {
        if length > self.cards[self.qps[key].place.card].profile.max_message as usize {
            self.violate(key, Rule::BadRequest, format!("a message of {length} bytes"));
            send.doomed = Some(IBV_WC_LOC_LEN_ERR);
            return;
        }
        let access = if send.is_read() { Access::LocalWrite } else { Access::LocalRead };
        match self.resolve_or_report(key, &send.local, access) {
            None => send.doomed = Some(IBV_WC_LOC_PROT_ERR),
            Some(spans) if send.is_read() || spans.is_empty() => {}
            Some(spans) => send.digest = Some(raw::digest(&spans)),
        }
    }

    fn judge_against_peer(&mut self, key: Key, send: &mut Send) {
        let qp = &self.qps[key];
        let Some(peer) = qp.peer.map(|peer| &self.qps[peer]) else { return };
        let (depth, granted) = (qp.settings.initiator_depth, peer.settings.responder_resources);
        let reads = (qp.reads_pending + 1).min(depth.into());
        let (needed, ready) = (qp.receives_needed + 1, peer.receives.len());
        match peer.settings.state {
            IBV_QPS_ERR => {}
            IBV_QPS_INIT => {
                let detail = "a send before the connecting side has fetched ESTABLISHED";
                self.violate(key, Rule::PeerNotReady, detail);
            }
            _ if send.is_read() && (depth == 0 || reads > granted.into()) => {
                let detail = format!("{reads} reads in flight, depth {depth}, granted {granted}");
                self.violate(key, Rule::TooManyReads, detail);
                send.doomed = Some(IBV_WC_REM_INV_REQ_ERR);
            }
            _ if send.needs_receive() && needed > ready => {
                let detail = format!("{needed} messages under way, and {ready} receives posted");
                self.violate(key, Rule::ReceiverNotReady, detail);
            }
            _ => {}
        }
    }

    /// The card's copy of the inline bytes of a send.
    pub(super) fn inline_slot(&mut self, key: Key, number: u64, length: usize) -> Span {
        let qp = &mut self.qps[key];
        let slot = (number % u64::from(qp.cap.max_send_wr)) as usize;
        let bytes = &mut qp.inline[slot * qp.cap.max_inline_data as usize..][..length];
        // SAFETY: the vector never grows, and destroying the QP needs the lock.
        unsafe { Span::new(bytes.as_mut_ptr() as usize, length) }
    }

    pub(crate) fn post_recv(&mut self, key: Key, wr_id: u64, entries: &[ibv_sge]) -> Outcome {
        let qp = &self.qps[key];
        if entries.len() > qp.cap.max_recv_sge as usize {
            let detail = format!("{} entries in a receive, with {:?}", entries.len(), qp.cap);
            return self.refuse(key, Rule::BadRequest, libc::EINVAL, detail);
        }
        if qp.receive_slots_used == qp.cap.max_recv_wr {
            let detail = format!("all {} slots are posted or unpolled", qp.cap.max_recv_wr);
            return self.refuse(key, Rule::ReceiveQueueOverflow, libc::ENOMEM, detail);
        }
        self.resolve_or_report(key, entries, Access::LocalWrite);
        let qp = &mut self.qps[key];
        self.cards[qp.place.card].counters.receive_requests += 1;
        qp.receive_slots_used += 1;
        qp.receives.push_back(Receive { wr_id, local: Entries::from_slice(entries) });
        Ok(())
    }

    /// Ends a call of `ibv_post_send`.
    pub(crate) fn sends_posted(&mut self, key: Key) {
        let card = self.qps[key].place.card;
        self.cards[card].counters.post_send_calls += 1;
        self.flush_late_posts(key);
        let fabric = self.fabric_of(card);
        if fabric.timing == Timing::Seeded && fabric.random.bool() {
            self.plan_step(key);
        } else {
            self.nudge(key);
        }
    }

    /// Ends a call of `ibv_post_recv`.
    pub(crate) fn receives_posted(&mut self, key: Key) {
        self.cards[self.qps[key].place.card].counters.post_recv_calls += 1;
        self.flush_late_posts(key);
        if let Some(peer) = self.qps[key].peer {
            self.nudge_if_stalled(peer);
        }
    }

    fn flush_late_posts(&mut self, key: Key) {
        let qp = &self.qps[key];
        let by_cache = self.cards[qp.place.card].profile.flushes_by_cached_state;
        if qp.settings.state == IBV_QPS_ERR && (!by_cache || get!(qp.c, state) == IBV_QPS_ERR) {
            self.fail_qp(key, IBV_WC_WR_FLUSH_ERR);
        }
    }

    /// Frees the slots of the sends before `end`. Only now may their buffers change.
    pub(super) fn free_sends(&mut self, key: Key, end: u64) {
        while self.qps[key].freed < end {
            self.check_unchanged(key, self.qps[key].freed);
            let qp = &mut self.qps[key];
            qp.sends.pop_front();
            qp.freed += 1;
        }
    }

    pub(super) fn check_unchanged(&mut self, key: Key, number: u64) {
        let qp = &self.qps[key];
        let send = &qp.sends[(number - qp.freed) as usize];
        let Some(digest) = send.digest else { return };
        let spans = self.resolve(qp.settings.domain, &send.local, Access::LocalRead);
        if spans.is_ok_and(|spans| raw::digest(&spans) != digest) {
            let detail = format!("wr_id {:#x}, {:x?}", send.wr_id, send.local);
            self.violate(key, Rule::BufferChanged, detail);
            self.qps[key].send(number).digest = None;
        }
    }
}
