//! Posting work requests, and freeing their slots.
//!
//! Invariant: a request is checked when it is posted, since a card could execute it at that very
//! moment. Whether it is a violation therefore does not depend on the timing.

use ringway_verbs_sys::*;

use crate::objects::memory::Access;
use crate::objects::qp::{RecvWqe, SendWqe, SgList};
use crate::raw::{self, Handle, Span, VerbResult};
use crate::world::World;
use crate::{Rule, Timing};

/// A send work request, with the data that its pointers lead to.
pub(crate) struct SendRequest<'a> {
    pub(crate) wr: &'a ibv_send_wr,
    pub(crate) remote: ibv_send_wr_rdma,
    pub(crate) sg_list: &'a [ibv_sge],
    /// The bytes of an inline request; none otherwise.
    pub(crate) inline: &'a [Span],
}

/// To some cards an entry of length 0 means 2 GiB.
fn has_empty_entry(sg_list: &[ibv_sge]) -> bool {
    sg_list.iter().any(|entry| entry.length == 0)
}

/// The `IBV_QP_EX_WITH_*` bits are in the order of the opcodes, up to `IBV_WR_RDMA_READ`.
fn operation_bit(opcode: u32) -> u64 {
    1 << opcode
}

impl World {
    pub(crate) fn post_send(&mut self, handle: Handle, request: &SendRequest<'_>) -> VerbResult {
        let SendRequest { wr, sg_list, .. } = *request;
        let length: usize = sg_list.iter().map(|entry| entry.length as usize).sum();
        self.check_send_limits(handle, request, length)?;

        let inline = wr.send_flags & IBV_SEND_INLINE != 0;
        let ibv_send_wr_rdma { remote_addr, rkey } = request.remote;
        let mut send = SendWqe {
            wr_id: wr.wr_id,
            opcode: wr.opcode,
            flags: wr.send_flags,
            imm_data: wr.imm_data,
            local: if inline { SgList::new() } else { SgList::from_slice(sg_list) },
            remote: ibv_sge { addr: remote_addr, length: length as u32, lkey: rkey },
            checksum: None,
            error_status: None,
        };
        if inline {
            let slot = self.inline_slot(handle, self.qps[handle].posted(), length);
            raw::copy(request.inline, &[slot], 0..length);
        }
        if self.qps[handle].is_ready() {
            self.check_local_access(handle, &mut send, length);
            self.check_peer_is_ready(handle, &mut send);
        }

        let qp = &mut self.qps[handle];
        let counters = &mut self.cards[qp.card_port.card].counters;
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
    fn check_send_limits(
        &mut self,
        handle: Handle,
        request: &SendRequest<'_>,
        length: usize,
    ) -> VerbResult {
        let qp = &self.qps[handle];
        let wr = request.wr;
        let cap = qp.cap;
        let count = request.sg_list.len();
        let inline = wr.send_flags & IBV_SEND_INLINE != 0;
        let (rule, errno, detail) = if qp.settings.state == IBV_QPS_INIT {
            (Rule::SendBeforeReady, libc::EINVAL, "a send on a QP that is not connected".into())
        } else if wr.opcode > IBV_WR_RDMA_READ {
            (Rule::Unsupported, libc::EINVAL, format!("opcode {}", wr.opcode))
        } else if qp.operations & operation_bit(wr.opcode) == 0 {
            (
                Rule::BadRequest,
                libc::EINVAL,
                format!("opcode {}, which the QP did not name", wr.opcode),
            )
        } else if has_empty_entry(request.sg_list) {
            (Rule::BadRequest, libc::EINVAL, "an entry of length 0 in a send".into())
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
        self.fail_with_violation(handle, rule, errno, detail)
    }

    /// Checks the length and the local keys of a send, and takes the checksum of its bytes.
    fn check_local_access(&mut self, handle: Handle, send: &mut SendWqe, length: usize) {
        if length > self.cards[self.qps[handle].card_port.card].profile.max_message as usize {
            self.record_violation(handle, Rule::BadRequest, format!("a message of {length} bytes"));
            send.error_status = Some(IBV_WC_LOC_LEN_ERR);
            return;
        }
        let access = if send.is_read() { Access::LocalWrite } else { Access::LocalRead };
        match self.resolve_or_report(handle, &send.local, access) {
            None => send.error_status = Some(IBV_WC_LOC_PROT_ERR),
            Some(spans) if send.is_read() || spans.is_empty() => {}
            Some(spans) => send.checksum = Some(raw::checksum(&spans)),
        }
    }

    /// Checks that the responder could take this send now.
    fn check_peer_is_ready(&mut self, handle: Handle, send: &mut SendWqe) {
        let qp = &self.qps[handle];
        let Some(peer) = qp.peer.map(|peer| &self.qps[peer]) else { return };
        let depth = qp.settings.initiator_depth;
        let granted = peer.settings.responder_resources;
        let reads = (qp.reads_pending + 1).min(depth.into());
        let needed = qp.receives_needed + 1;
        let ready = peer.receives.len();
        match peer.settings.state {
            IBV_QPS_ERR => {}
            IBV_QPS_INIT => {
                let detail = "a send before the connecting side has fetched ESTABLISHED";
                self.record_violation(handle, Rule::PeerNotReady, detail);
            }
            _ if send.is_read() && (depth == 0 || reads > granted.into()) => {
                let detail = format!("{reads} reads in flight, depth {depth}, granted {granted}");
                self.record_violation(handle, Rule::TooManyReads, detail);
                send.error_status = Some(IBV_WC_REM_INV_REQ_ERR);
            }
            _ if send.needs_receive() && needed > ready => {
                let detail = format!("{needed} messages under way, and {ready} receives posted");
                self.record_violation(handle, Rule::ReceiverNotReady, detail);
            }
            _ => {}
        }
    }

    /// The card's copy of the inline bytes of send number `number`.
    pub(super) fn inline_slot(&mut self, handle: Handle, number: u64, length: usize) -> Span {
        let qp = &mut self.qps[handle];
        let slot = (number % u64::from(qp.cap.max_send_wr)) as usize;
        let bytes = &mut qp.inline[slot * qp.cap.max_inline_data as usize..][..length];
        // SAFETY: the vector never grows, and destroying the QP needs the lock.
        unsafe { Span::new(bytes.as_mut_ptr() as usize, length) }
    }

    pub(crate) fn post_recv(
        &mut self,
        handle: Handle,
        wr_id: u64,
        sg_list: &[ibv_sge],
    ) -> VerbResult {
        let qp = &self.qps[handle];
        if sg_list.len() > qp.cap.max_recv_sge as usize {
            let detail = format!("{} entries in a receive, with {:?}", sg_list.len(), qp.cap);
            return self.fail_with_violation(handle, Rule::BadRequest, libc::EINVAL, detail);
        }
        if has_empty_entry(sg_list) {
            let detail = "an entry of length 0 in a receive";
            return self.fail_with_violation(handle, Rule::BadRequest, libc::EINVAL, detail);
        }
        if qp.receive_slots_used == qp.cap.max_recv_wr {
            let detail = format!("all {} slots are posted or unpolled", qp.cap.max_recv_wr);
            return self.fail_with_violation(
                handle,
                Rule::ReceiveQueueOverflow,
                libc::ENOMEM,
                detail,
            );
        }
        self.resolve_or_report(handle, sg_list, Access::LocalWrite);
        let qp = &mut self.qps[handle];
        self.cards[qp.card_port.card].counters.receive_requests += 1;
        qp.receive_slots_used += 1;
        qp.receives.push_back(RecvWqe { wr_id, local: SgList::from_slice(sg_list) });
        Ok(())
    }

    /// Ends a call of `ibv_post_send`.
    pub(crate) fn sends_posted(&mut self, handle: Handle) {
        let card = self.qps[handle].card_port.card;
        self.cards[card].counters.post_send_calls += 1;
        self.flush_late_posts(handle);
        let fabric = self.fabric_of(card);
        if fabric.timing == Timing::Seeded && fabric.random.bool() {
            self.schedule_step(handle);
        } else {
            self.make_progress(handle);
        }
    }

    /// Ends a call of `ibv_post_recv`.
    pub(crate) fn receives_posted(&mut self, handle: Handle) {
        self.cards[self.qps[handle].card_port.card].counters.post_recv_calls += 1;
        self.flush_late_posts(handle);
        if let Some(peer) = self.qps[handle].peer {
            self.retry_if_stalled(peer);
        }
    }

    /// Flushes the requests that were posted to a QP in the error state, if this kind of card does
    /// so.
    fn flush_late_posts(&mut self, handle: Handle) {
        let qp = &self.qps[handle];
        let uses_cached_state = self.cards[qp.card_port.card].profile.flushes_by_cached_state;
        if qp.settings.state == IBV_QPS_ERR
            && (!uses_cached_state || get!(qp.c_struct, state) == IBV_QPS_ERR)
        {
            self.fail_qp(handle, IBV_WC_WR_FLUSH_ERR);
        }
    }

    /// Frees the slots of the sends before `end`. Only now may their buffers change.
    pub(super) fn free_sends(&mut self, handle: Handle, end: u64) {
        while self.qps[handle].freed < end {
            self.check_unchanged(handle, self.qps[handle].freed);
            let qp = &mut self.qps[handle];
            qp.sends.pop_front();
            qp.freed += 1;
        }
    }

    /// Records a violation, once, if the bytes of send number `number` have changed since the post.
    pub(super) fn check_unchanged(&mut self, handle: Handle, number: u64) {
        let qp = &self.qps[handle];
        let send = &qp.sends[(number - qp.freed) as usize];
        let Some(checksum) = send.checksum else { return };
        let spans = self.resolve(qp.settings.domain, &send.local, Access::LocalRead);
        if spans.is_ok_and(|spans| raw::checksum(&spans) != checksum) {
            let detail = format!("wr_id {:#x}, {:x?}", send.wr_id, send.local);
            self.record_violation(handle, Rule::BufferChanged, detail);
            self.qps[handle].send(number).checksum = None;
        }
    }
}
