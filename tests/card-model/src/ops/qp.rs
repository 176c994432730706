//! Creating, querying, modifying and destroying queue pairs, and the error state.

use std::collections::VecDeque;

use ringway_verbs_sys::*;

use crate::objects::cq::{Completion, FreedSlots};
use crate::objects::qp::Qp;
use crate::objects::table::ObjectKind;
use crate::raw::{self, CStruct, Handle, VerbResult};
use crate::world::World;
use crate::{QueueLayout, QueuePair, Rule};

/// The bytes of a scatter/gather entry, and of the length in front of inline data.
const SGE_BYTES: u32 = 16;
const INLINE_LENGTH_BYTES: u32 = 4;

/// What a provider makes of the sizes that a QP asks for.
struct QueueSizes {
    max_inline: u32,
    locked_bytes: usize,
}

impl QueueSizes {
    fn new(layout: QueueLayout, cap: &ibv_qp_cap, names_operations: bool) -> Self {
        let (send_entry, max_inline) = match layout {
            QueueLayout::Mlx5 => {
                let header = if names_operations { 32 } else { 192 };
                let data =
                    (SGE_BYTES * cap.max_send_sge).max(INLINE_LENGTH_BYTES + cap.max_inline_data);
                let entry = (header + data).next_multiple_of(64);
                (entry, entry - header - INLINE_LENGTH_BYTES)
            }
            QueueLayout::Fixed => (128, cap.max_inline_data),
        };
        let recv_entry = (SGE_BYTES * cap.max_recv_sge.max(1)).next_power_of_two();
        let bytes = (send_entry * cap.max_send_wr).next_power_of_two()
            + (recv_entry * cap.max_recv_wr).next_power_of_two();
        Self { max_inline, locked_bytes: raw::pages(0, bytes as usize).len() }
    }
}

impl World {
    /// Returns the capabilities that were granted.
    pub(crate) fn create_qp(
        &mut self,
        id: Handle,
        attr: &ibv_qp_init_attr_ex,
    ) -> VerbResult<ibv_qp_cap> {
        const VERB: &str = "rdma_create_qp";
        self.begin_kernel_verb(VERB, id, ObjectKind::Id)?;
        let send_cq = attr.send_cq as Handle;
        let recv_cq = attr.recv_cq as Handle;
        let pd = if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 { 0 } else { attr.pd as Handle };
        let mut cap = attr.cap;
        if [pd, send_cq, recv_cq].contains(&0) || !attr.srq.is_null() || attr.qp_type != IBV_QPT_RC
        {
            let detail = "only RC QPs with their own PD and CQs and no SRQ";
            return self.fail_with_violation(id, Rule::Unsupported, libc::EOPNOTSUPP, detail);
        }
        let context = get!(self.ids[id].c_struct, verbs) as Handle;
        for (part, kind) in
            [(pd, ObjectKind::Pd), (send_cq, ObjectKind::Cq), (recv_cq, ObjectKind::Cq)]
        {
            self.check(VERB, part, kind)?;
            if self.context_of(part) != context {
                return Err(libc::EINVAL);
            }
        }
        let card_port = self.ids[id].card_port.ok_or(libc::EINVAL)?;
        let profile = &self.cards[card_port.card].profile;
        if self.ids[id].qp.is_some()
            || cap.max_send_wr.max(cap.max_recv_wr) > profile.max_qp_wr
            || cap.max_send_sge.max(cap.max_recv_sge) > profile.max_sge
        {
            return Err(libc::EINVAL);
        }
        let names_operations = attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
        if names_operations && profile.queue_layout != QueueLayout::Mlx5 {
            return Err(libc::EOPNOTSUPP);
        }
        if cap.max_inline_data > profile.max_inline {
            return Err(profile.inline_errno);
        }
        let sizes = QueueSizes::new(profile.queue_layout, &cap, names_operations);
        cap.max_inline_data = sizes.max_inline;
        self.check_object_limit(&self.qps, context, profile.max_qp)?;
        self.pin(card_port.card, sizes.locked_bytes)?;

        // QP numbers have 24 bits, and the lowest numbers are reserved.
        let number = 0x100 + (self.objects_created % 0xff_0000) as u32;
        let c_struct = CStruct::new(ibv_qp {
            context: context as _,
            qp_context: attr.qp_context,
            pd: pd as _,
            send_cq: attr.send_cq,
            recv_cq: attr.recv_cq,
            qp_num: number,
            state: IBV_QPS_INIT,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        });
        let handle = c_struct.handle();
        self.register_in(handle, ObjectKind::Qp, context);
        self.cqs[send_cq].qps.push(handle);
        if recv_cq != send_cq {
            self.cqs[recv_cq].qps.push(handle);
        }
        self.ids[id].qp = Some(handle);
        set!(self.ids[id].c_struct, qp = c_struct.ptr());
        set!(self.ids[id].c_struct, pd = pd as _);
        let settings = QueuePair {
            state: IBV_QPS_INIT,
            domain: pd,
            send_depth: cap.max_send_wr,
            receive_depth: cap.max_recv_wr,
            max_inline: cap.max_inline_data,
            ..Default::default()
        };
        let qp = Qp {
            c_struct,
            settings,
            cap,
            operations: if names_operations { attr.send_ops_flags } else { u64::MAX },
            locked_bytes: sizes.locked_bytes,
            sq_sig_all: attr.sq_sig_all != 0,
            number,
            card_port,
            send_cq,
            recv_cq,
            peer: None,
            path: None,
            is_detached: false,
            sends: VecDeque::with_capacity(cap.max_send_wr as usize),
            freed: 0,
            acked: 0,
            delivered: 0,
            inline: vec![0; (cap.max_send_wr * cap.max_inline_data) as usize],
            receives_needed: 0,
            reads_pending: 0,
            stall: None,
            receives: VecDeque::with_capacity(cap.max_recv_wr as usize),
            receive_slots_used: 0,
        };
        self.qps.add(handle, qp);
        self.pds[pd].children += 1;
        Ok(cap)
    }

    pub(crate) fn qp_of_id(&self, id: Handle) -> Option<Handle> {
        self.ids.0.get(&id)?.qp
    }

    pub(crate) fn destroy_qp(&mut self, id: Handle) -> VerbResult {
        self.check("rdma_destroy_qp", id, ObjectKind::Id)?;
        let Some(handle) = self.ids[id].qp.take() else {
            return self.fail_with_violation(
                id,
                Rule::UseAfterDestroy,
                libc::EINVAL,
                "rdma_destroy_qp with no QP",
            );
        };
        set!(self.ids[id].c_struct, qp = std::ptr::null_mut());
        self.check_events_acked("rdma_destroy_qp", handle);
        self.forget_async_events(handle);
        self.detach_qp(handle);
        let qp = self.qps.take(handle);
        for cq in [qp.send_cq, qp.recv_cq] {
            self.cqs[cq].qps.retain(|&other| other != handle);
            self.cqs[cq].entries.retain(|entry| entry.qp != handle);
        }
        self.cards[qp.card_port.card].pinned -= qp.locked_bytes;
        self.pds[qp.settings.domain].children -= 1;
        self.quarantine(handle, qp.c_struct);
        Ok(())
    }

    /// Stops a QP, with no completion, event or packet.
    pub(super) fn detach_qp(&mut self, handle: Handle) {
        self.timers.cancel(handle);
        self.qps[handle].is_detached = true;
        if let Some(peer) = self.qps[handle].peer.take() {
            self.qps[peer].peer = None;
            self.retry_if_stalled(peer);
        }
    }

    pub(crate) fn query_qp(
        &mut self,
        handle: Handle,
    ) -> VerbResult<(ibv_qp_attr, ibv_qp_init_attr)> {
        self.begin_kernel_verb("ibv_query_qp", handle, ObjectKind::Qp)?;
        let qp = &self.qps[handle];
        let settings = qp.settings;
        set!(qp.c_struct, state = settings.state);
        let mut ah_attr = ibv_ah_attr { port_num: qp.card_port.port, ..Default::default() };
        match qp.path.filter(|_| self.cards[qp.card_port.card].profile.reports_path) {
            Some(path) if self.port_at(qp.card_port).is_ethernet() => {
                ah_attr.is_global = 1;
                ah_attr.grh.dgid = path.gid;
                ah_attr.grh.sgid_index = settings.gid_index;
                ah_attr.grh.traffic_class = settings.tos;
            }
            Some(path) => ah_attr.dlid = self.port_at(path.card_port).lid,
            None => {}
        }
        let attr = ibv_qp_attr {
            qp_state: settings.state,
            cur_qp_state: settings.state,
            path_mtu: settings.mtu,
            dest_qp_num: qp.path.map_or(0, |path| path.qp_number),
            cap: qp.cap,
            ah_attr,
            max_rd_atomic: settings.initiator_depth,
            max_dest_rd_atomic: settings.responder_resources,
            port_num: qp.card_port.port,
            timeout: settings.ack_timeout,
            retry_cnt: settings.retry_count,
            rnr_retry: settings.rnr_retry_count,
            ..Default::default()
        };
        let init = ibv_qp_init_attr {
            qp_context: get!(qp.c_struct, qp_context),
            send_cq: qp.send_cq as _,
            recv_cq: qp.recv_cq as _,
            cap: qp.cap,
            qp_type: IBV_QPT_RC,
            sq_sig_all: qp.sq_sig_all.into(),
            ..Default::default()
        };
        Ok((attr, init))
    }

    pub(crate) fn modify_qp(
        &mut self,
        handle: Handle,
        attr: &ibv_qp_attr,
        mask: i32,
    ) -> VerbResult {
        self.begin_kernel_verb("ibv_modify_qp", handle, ObjectKind::Qp)?;
        let state =
            if mask & IBV_QP_STATE == 0 { self.qps[handle].settings.state } else { attr.qp_state };
        match (state, mask & !IBV_QP_STATE) {
            (IBV_QPS_ERR, 0) => self.move_to_error(handle),
            // Every receiver-not-ready is a violation, so the RNR timer does not matter.
            (IBV_QPS_RTS, IBV_QP_MIN_RNR_TIMER) if self.qps[handle].is_ready() => {}
            (_, IBV_QP_MIN_RNR_TIMER) => return Err(libc::EINVAL),
            _ => {
                let detail = format!("ibv_modify_qp to state {state} with mask {mask:#x}");
                return self.fail_with_violation(handle, Rule::Unsupported, libc::EINVAL, detail);
            }
        }
        Ok(())
    }

    /// Moves a QP to the error state from user space, which also updates the cached `qp->state`.
    pub(super) fn move_to_error(&mut self, handle: Handle) {
        set!(self.qps[handle].c_struct, state = IBV_QPS_ERR);
        self.fail_qp(handle, IBV_WC_WR_FLUSH_ERR);
    }

    /// Moves a QP to the error state. Its oldest unacknowledged send completes with `status`. Every
    /// other request is flushed, even a send that has been delivered.
    pub(super) fn fail_qp(&mut self, handle: Handle, mut status: u32) {
        let qp = &mut self.qps[handle];
        if qp.is_detached {
            return;
        }
        qp.settings.state = IBV_QPS_ERR;
        qp.delivered = qp.posted();
        qp.receives_needed = 0;
        qp.reads_pending = 0;
        qp.stall = None;
        while self.qps[handle].acked < self.qps[handle].delivered {
            let qp = &mut self.qps[handle];
            qp.acked += 1;
            let frees = FreedSlots::SendsBefore(qp.acked);
            let send = qp.send(qp.acked - 1);
            send.checksum = None;
            let wr_id = send.wr_id;
            let wc = self.minimal_wc(handle, wr_id, status);
            self.complete(Completion { qp: handle, wc, frees, is_solicited: false });
            status = IBV_WC_WR_FLUSH_ERR;
        }
        while self.fail_receive(handle, IBV_WC_WR_FLUSH_ERR) {}
        if let Some(peer) = self.qps[handle].peer {
            self.retry_if_stalled(peer);
        }
    }

    /// Fails a QP for a fault inside the card, which its oldest receive reports.
    pub(crate) fn break_qp(&mut self, handle: Handle) {
        self.raise_async_event(handle, IBV_EVENT_QP_FATAL);
        self.fail_receive(handle, IBV_WC_FATAL_ERR);
        self.fail_qp(handle, IBV_WC_WR_FLUSH_ERR);
    }

    /// Completes the oldest receive with an error. Returns false if there is no receive.
    pub(super) fn fail_receive(&mut self, qp: Handle, status: u32) -> bool {
        let Some(receive) = self.qps[qp].receives.pop_front() else { return false };
        let wc = self.minimal_wc(qp, receive.wr_id, status);
        self.complete(Completion { qp, wc, frees: FreedSlots::OneReceive, is_solicited: false });
        true
    }
}
