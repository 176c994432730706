//! Queue pairs: their life, their settings, and what happens when they fail.

use std::collections::VecDeque;
use std::time::Instant;

use ringway_verbs_sys::*;
use smallvec::SmallVec;

use super::cq::{Completion, Slots};
use super::device::Place;
use super::{Kind, Outcome, World};
use crate::raw::{self, Key, Shared};
use crate::{QueuePair, Rule};

pub(super) type Entries = SmallVec<[ibv_sge; 2]>;

pub(crate) struct Qp {
    pub(super) c: Shared<ibv_qp>,
    pub(crate) settings: QueuePair,
    pub(super) cap: ibv_qp_cap,
    pub(super) signals_all: bool,
    pub(super) number: u32,
    pub(super) place: Place,
    pub(super) send_cq: Key,
    pub(super) recv_cq: Key,
    /// The QP at the other end, for as long as it exists.
    pub(super) peer: Option<Key>,
    pub(super) path: Option<Path>,
    /// Its card was removed, so it does nothing any more.
    pub(super) unplugged: bool,

    /// The sends numbered from `freed`. Always `freed <= acked <= delivered <= posted()`.
    pub(super) sends: VecDeque<Send>,
    pub(super) freed: u64,
    pub(super) acked: u64,
    pub(super) delivered: u64,
    /// The card's copy of inline data, a stretch for each slot.
    pub(super) inline: Vec<u8>,
    /// Among the undelivered sends: how many need a receive, and how many are reads.
    pub(super) receives_needed: usize,
    pub(super) reads_pending: usize,
    pub(super) stall: Option<Stall>,

    pub(super) receives: VecDeque<Receive>,
    pub(super) receive_slots_used: u32,
}

/// Where a connected QP sends to.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) place: Place,
    pub(super) gid: ibv_gid,
    pub(super) qp_number: u32,
}

#[derive(Clone)]
pub(super) struct Send {
    pub(super) wr_id: u64,
    pub(super) opcode: u32,
    pub(super) flags: u32,
    pub(super) immediate: u32,
    pub(super) local: Entries,
    /// The remote address and key, and the length of the whole message.
    pub(super) remote: ibv_sge,
    /// Of the local bytes when they were posted, if the card reads them later.
    pub(super) digest: Option<u64>,
    /// The status that it will fail with when its turn comes.
    pub(super) doomed: Option<u32>,
}

pub(super) struct Receive {
    pub(super) wr_id: u64,
    pub(super) local: Entries,
}

/// The oldest send gets no further, and will fail with `status` if that lasts.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    pub(super) status: u32,
    pub(super) until: Option<Instant>,
}

impl Send {
    pub(super) fn is_read(&self) -> bool {
        self.opcode == IBV_WR_RDMA_READ
    }

    pub(super) fn is_send(&self) -> bool {
        matches!(self.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM)
    }

    pub(super) fn needs_receive(&self) -> bool {
        self.is_send() || self.opcode == IBV_WR_RDMA_WRITE_WITH_IMM
    }
}

impl Qp {
    pub(super) fn posted(&self) -> u64 {
        self.freed + self.sends.len() as u64
    }

    pub(super) fn send(&mut self, number: u64) -> &mut Send {
        &mut self.sends[(number - self.freed) as usize]
    }

    pub(super) fn is_ready(&self) -> bool {
        self.settings.state == IBV_QPS_RTS && !self.unplugged
    }

    /// Whether the card may still use this local key.
    pub(super) fn needs(&self, lkey: u32) -> bool {
        let sends = self.sends.iter().skip((self.acked - self.freed) as usize).map(|s| &s.local);
        let mut entries = sends.chain(self.receives.iter().map(|r| &r.local)).flatten();
        self.settings.state != IBV_QPS_ERR && !self.unplugged && entries.any(|e| e.lkey == lkey)
    }
}

/// As mlx5 lays them out: 16 bytes for each entry, after 32 of header in a send, which takes a
/// multiple of 64.
fn ring_bytes(cap: &ibv_qp_cap) -> usize {
    let send = (32 + (16 * cap.max_send_sge).max(cap.max_inline_data + 4)).next_multiple_of(64);
    let receive = 16 * cap.max_recv_sge.max(1);
    raw::pages(0, (send * cap.max_send_wr + receive * cap.max_recv_wr) as usize).len()
}

impl World {
    pub(crate) fn create_qp(&mut self, id: Key, pd: Key, attr: &ibv_qp_init_attr) -> Outcome {
        const VERB: &str = "rdma_create_qp";
        self.begin_on_device(VERB, id, Kind::Id)?;
        let (send_cq, recv_cq, cap) = (attr.send_cq as Key, attr.recv_cq as Key, attr.cap);
        if [pd, send_cq, recv_cq].contains(&0) || !attr.srq.is_null() || attr.qp_type != IBV_QPT_RC
        {
            let detail = "only RC QPs with their own PD and CQs and no SRQ";
            return self.refuse(id, Rule::Unsupported, libc::EOPNOTSUPP, detail);
        }
        let context = get!(self.ids[id].c, verbs) as Key;
        for (part, kind) in [(pd, Kind::Pd), (send_cq, Kind::Cq), (recv_cq, Kind::Cq)] {
            self.check(VERB, part, kind)?;
            if self.context_of(part) != context {
                return Err(libc::EINVAL);
            }
        }
        let place = self.ids[id].place.ok_or(libc::EINVAL)?;
        let profile = &self.cards[place.card].profile;
        if self.ids[id].qp.is_some()
            || cap.max_send_wr.max(cap.max_recv_wr) > profile.max_qp_wr
            || cap.max_send_sge.max(cap.max_recv_sge) > profile.max_sge
            || cap.max_inline_data > profile.max_inline
        {
            return Err(libc::EINVAL);
        }
        self.room_in(&self.qps, context, profile.max_qp)?;
        self.pin(place.card, ring_bytes(&cap))?;

        // Numbers have 24 bits, and the lowest are special.
        let number = 0x100 + (self.objects_made % 0xff_0000) as u32;
        let c = Shared::new(ibv_qp {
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
        let key = c.key();
        self.register_in(key, Kind::Qp, context);
        self.cqs[send_cq].qps.push(key);
        if recv_cq != send_cq {
            self.cqs[recv_cq].qps.push(key);
        }
        self.ids[id].qp = Some(key);
        set!(self.ids[id].c, qp = c.ptr());
        set!(self.ids[id].c, pd = pd as _);
        let settings = QueuePair {
            state: IBV_QPS_INIT,
            domain: pd,
            send_depth: cap.max_send_wr,
            receive_depth: cap.max_recv_wr,
            max_inline: cap.max_inline_data,
            ..Default::default()
        };
        let qp = Qp {
            c,
            settings,
            cap,
            signals_all: attr.sq_sig_all != 0,
            number,
            place,
            send_cq,
            recv_cq,
            peer: None,
            path: None,
            unplugged: false,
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
        self.qps.add(key, qp);
        Ok(())
    }

    pub(crate) fn qp_of_id(&self, id: Key) -> Option<Key> {
        self.ids.0.get(&id)?.qp
    }

    pub(crate) fn destroy_qp(&mut self, id: Key) -> Outcome {
        self.check("rdma_destroy_qp", id, Kind::Id)?;
        let Some(key) = self.ids[id].qp.take() else {
            return self.refuse(
                id,
                Rule::UseAfterDestroy,
                libc::EINVAL,
                "rdma_destroy_qp with no QP",
            );
        };
        set!(self.ids[id].c, qp = std::ptr::null_mut());
        self.expect_acked("rdma_destroy_qp", key);
        self.forget_async_events(key);
        self.unplug_qp(key);
        let qp = self.qps.take(key);
        for cq in [qp.send_cq, qp.recv_cq] {
            self.cqs[cq].qps.retain(|&other| other != key);
            self.cqs[cq].entries.retain(|entry| entry.qp != key);
        }
        self.cards[qp.place.card].pinned -= ring_bytes(&qp.cap);
        self.bury(key, qp.c);
        Ok(())
    }

    /// Stops a QP without a word to anybody.
    pub(super) fn unplug_qp(&mut self, key: Key) {
        self.clock.cancel(key);
        self.qps[key].unplugged = true;
        if let Some(peer) = self.qps[key].peer.take() {
            self.qps[peer].peer = None;
            self.nudge_if_stalled(peer);
        }
    }

    pub(crate) fn query_qp(&mut self, key: Key) -> Outcome<(ibv_qp_attr, ibv_qp_init_attr)> {
        self.begin_on_device("ibv_query_qp", key, Kind::Qp)?;
        let qp = &self.qps[key];
        let settings = qp.settings;
        set!(qp.c, state = settings.state);
        let mut ah_attr = ibv_ah_attr { port_num: qp.place.port, ..Default::default() };
        match qp.path.filter(|_| self.cards[qp.place.card].profile.reports_path) {
            Some(path) if self.port_at(qp.place).is_ethernet() => {
                ah_attr.is_global = 1;
                ah_attr.grh.dgid = path.gid;
                ah_attr.grh.sgid_index = settings.gid_index;
                ah_attr.grh.traffic_class = settings.tos;
            }
            Some(path) => ah_attr.dlid = self.port_at(path.place).lid,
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
            port_num: qp.place.port,
            timeout: settings.ack_timeout,
            retry_cnt: settings.retry_count,
            rnr_retry: settings.rnr_retry_count,
            ..Default::default()
        };
        let init = ibv_qp_init_attr {
            qp_context: get!(qp.c, qp_context),
            send_cq: qp.send_cq as _,
            recv_cq: qp.recv_cq as _,
            cap: qp.cap,
            qp_type: IBV_QPT_RC,
            sq_sig_all: qp.signals_all.into(),
            ..Default::default()
        };
        Ok((attr, init))
    }

    pub(crate) fn modify_qp(&mut self, key: Key, attr: &ibv_qp_attr, mask: i32) -> Outcome {
        self.begin_on_device("ibv_modify_qp", key, Kind::Qp)?;
        let state =
            if mask & IBV_QP_STATE == 0 { self.qps[key].settings.state } else { attr.qp_state };
        match (state, mask & !IBV_QP_STATE) {
            (IBV_QPS_ERR, 0) => self.move_to_error(key),
            // Any receiver-not-ready is a violation, so its timer does not matter.
            (IBV_QPS_RTS, IBV_QP_MIN_RNR_TIMER) if self.qps[key].is_ready() => {}
            (_, IBV_QP_MIN_RNR_TIMER) => return Err(libc::EINVAL),
            _ => {
                let detail = format!("ibv_modify_qp to state {state} with mask {mask:#x}");
                return self.refuse(key, Rule::Unsupported, libc::EINVAL, detail);
            }
        }
        Ok(())
    }

    /// Fails a QP from user space, which therefore knows.
    pub(super) fn move_to_error(&mut self, key: Key) {
        set!(self.qps[key].c, state = IBV_QPS_ERR);
        self.fail_qp(key, IBV_WC_WR_FLUSH_ERR);
    }

    /// Puts a QP in error. Its oldest unfinished send gets `status`, and all else is flushed, even
    /// sends that have arrived.
    pub(super) fn fail_qp(&mut self, key: Key, mut status: u32) {
        let qp = &mut self.qps[key];
        if qp.unplugged {
            return;
        }
        qp.settings.state = IBV_QPS_ERR;
        (qp.delivered, qp.receives_needed, qp.reads_pending, qp.stall) = (qp.posted(), 0, 0, None);
        while self.qps[key].acked < self.qps[key].delivered {
            let qp = &mut self.qps[key];
            qp.acked += 1;
            let (frees, send) = (Slots::SendsBefore(qp.acked), qp.send(qp.acked - 1));
            send.digest = None;
            let wr_id = send.wr_id;
            let wc = self.bare_completion(key, wr_id, status);
            self.complete(Completion { qp: key, wc, frees }, false);
            status = IBV_WC_WR_FLUSH_ERR;
        }
        while self.fail_receive(key, IBV_WC_WR_FLUSH_ERR) {}
        if let Some(peer) = self.qps[key].peer {
            self.nudge_if_stalled(peer);
        }
    }

    /// Completes the oldest receive with an error. False if there is none.
    pub(super) fn fail_receive(&mut self, qp: Key, status: u32) -> bool {
        let Some(receive) = self.qps[qp].receives.pop_front() else { return false };
        let wc = self.bare_completion(qp, receive.wr_id, status);
        self.complete(Completion { qp, wc, frees: Slots::OneReceive }, false);
        true
    }
}
