//! Queue pairs and their work queue entries.

use std::collections::VecDeque;
use std::time::Instant;

use ringway_verbs_sys::*;
use smallvec::SmallVec;

use crate::QueuePair;
use crate::objects::device::CardPort;
use crate::raw::{CStruct, Handle};

pub(crate) type SgList = SmallVec<[ibv_sge; 2]>;

pub(crate) struct Qp {
    pub(crate) c_struct: CStruct<ibv_qp>,
    pub(crate) settings: QueuePair,
    pub(crate) cap: ibv_qp_cap,
    /// The `IBV_QP_EX_WITH_*` bits of the requests that may be posted.
    pub(crate) operations: u64,
    pub(crate) locked_bytes: usize,
    pub(crate) sq_sig_all: bool,
    pub(crate) number: u32,
    pub(crate) card_port: CardPort,
    pub(crate) send_cq: Handle,
    pub(crate) recv_cq: Handle,
    /// The QP at the other end, for as long as it exists.
    pub(crate) peer: Option<Handle>,
    pub(crate) path: Option<Path>,
    /// The QP's card was removed or the QP is being destroyed, so the QP does nothing any more.
    pub(crate) is_detached: bool,

    /// The send queue. Sends are numbered from 0 in the order of posting, and the first one here
    /// has the number `freed`. Always `freed <= acked <= delivered <= posted()`.
    pub(crate) sends: VecDeque<SendWqe>,
    /// How many sends have had their slot freed by a polled completion.
    pub(crate) freed: u64,
    /// How many sends have been acknowledged or flushed.
    pub(crate) acked: u64,
    /// How many sends have been executed at the responder, or flushed.
    pub(crate) delivered: u64,
    /// The card's copy of inline data: `max_inline_data` bytes for each slot.
    pub(crate) inline: Vec<u8>,
    /// Among the undelivered sends: how many need a receive, and how many are reads.
    pub(crate) receives_needed: usize,
    pub(crate) reads_pending: usize,
    pub(crate) stall: Option<Stall>,

    pub(crate) receives: VecDeque<RecvWqe>,
    /// The receives that are posted, or completed and not yet polled.
    pub(crate) receive_slots_used: u32,
}

/// Where a connected QP sends to.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) card_port: CardPort,
    pub(crate) gid: ibv_gid,
    pub(crate) qp_number: u32,
}

/// A work queue entry of the send queue.
#[derive(Clone)]
pub(crate) struct SendWqe {
    pub(crate) wr_id: u64,
    pub(crate) opcode: u32,
    pub(crate) flags: u32,
    pub(crate) imm_data: u32,
    pub(crate) local: SgList,
    /// The remote address and key, and the length of the whole message.
    pub(crate) remote: ibv_sge,
    /// The checksum of the local bytes when they were posted, if the card reads them later.
    pub(crate) checksum: Option<u64>,
    /// The status that the send will fail with when its turn comes.
    pub(crate) error_status: Option<u32>,
}

/// A work queue entry of the receive queue.
pub(crate) struct RecvWqe {
    pub(crate) wr_id: u64,
    pub(crate) local: SgList,
}

/// The oldest send is being retried. It fails with `status` at `until`, or is retried for ever.
#[derive(Clone, Copy)]
pub(crate) struct Stall {
    pub(crate) status: u32,
    pub(crate) until: Option<Instant>,
}

impl SendWqe {
    pub(crate) fn is_read(&self) -> bool {
        self.opcode == IBV_WR_RDMA_READ
    }

    pub(crate) fn is_send(&self) -> bool {
        matches!(self.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM)
    }

    pub(crate) fn needs_receive(&self) -> bool {
        self.is_send() || self.opcode == IBV_WR_RDMA_WRITE_WITH_IMM
    }
}

impl Qp {
    pub(crate) fn posted(&self) -> u64 {
        self.freed + self.sends.len() as u64
    }

    pub(crate) fn send(&mut self, number: u64) -> &mut SendWqe {
        &mut self.sends[(number - self.freed) as usize]
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.settings.state == IBV_QPS_RTS && !self.is_detached
    }

    /// Whether the card may still use this local key.
    pub(crate) fn needs(&self, lkey: u32) -> bool {
        let sends =
            self.sends.iter().skip((self.acked - self.freed) as usize).map(|send| &send.local);
        let mut entries = sends.chain(self.receives.iter().map(|receive| &receive.local)).flatten();
        self.settings.state != IBV_QPS_ERR
            && !self.is_detached
            && entries.any(|entry| entry.lkey == lkey)
    }
}
