//! One end of a connection, with its queue pair, and ways to connect two ends.

use std::net::IpAddr;
use std::ptr::null_mut;
use std::time::Instant;

use ringway_verbs_sys::*;

use super::calls::{HANG_TIMEOUT, non_null, outcome, readable, set_nonblocking};
use super::id::Id;
use crate::{c, verb};

/// The length of an [`End`]'s buffer: two pages.
pub const BYTES: usize = 8192;
/// Every access right that a memory region can have here.
pub const ALL_ACCESS: i32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

/// How an [`End`] is set up.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The depth of the send queue, and of the receive queue.
    pub queue: u32,
    /// The depth of the completion queue.
    pub cq: i32,
    /// The completion vector.
    pub vector: i32,
    /// The most inline bytes.
    pub inline: u32,
    /// The access flags of the buffer.
    pub access: i32,
    /// The most RDMA reads that this end starts at once.
    pub initiator_depth: u8,
    /// The most RDMA reads that this end serves at once.
    pub responder_resources: u8,
    /// The client's `RDMA_OPTION_ID_*` options, each with its value.
    pub options: &'static [(i32, u8)],
}

/// Small queues, which every profile allows.
pub const USUAL: Settings = Settings {
    queue: 8,
    cq: 16,
    vector: 0,
    inline: 64,
    access: ALL_ACCESS,
    initiator_depth: 2,
    responder_resources: 2,
    options: &[],
};

/// An id with a QP, one CQ with a channel, and a registered buffer of zeros.
#[derive(Debug)]
pub struct End {
    /// The rdma_cm id.
    pub id: Id,
    /// The protection domain.
    pub pd: *mut ibv_pd,
    /// The buffer's memory region.
    pub mr: *mut ibv_mr,
    /// The completion channel, which does not block.
    pub channel: *mut ibv_comp_channel,
    /// The completion queue of both sends and receives.
    pub cq: *mut ibv_cq,
    /// The queue pair.
    pub qp: *mut ibv_qp,
    buffer: *mut [u8; BYTES],
    settings: Settings,
}

impl End {
    /// Makes the queue pair and all that it needs on the device of `id`.
    pub fn new(id: Id, settings: Settings) -> Result<Self, i32> {
        let context = id.context();
        let buffer = Box::into_raw(Box::new([0; BYTES]));
        // Filled in step by step, so that `drop` frees what exists if a step fails.
        let mut end = Self {
            id,
            pd: null_mut(),
            mr: null_mut(),
            channel: null_mut(),
            cq: null_mut(),
            qp: null_mut(),
            buffer,
            settings,
        };
        end.pd = non_null(verb!(ibv_alloc_pd(context)))?;
        end.mr = non_null(verb!(ibv_reg_mr(end.pd, buffer.cast(), BYTES, settings.access)))?;
        end.channel = non_null(verb!(ibv_create_comp_channel(context)))?;
        set_nonblocking(end.fd());
        end.cq = non_null(verb!(ibv_create_cq(
            context,
            settings.cq,
            null_mut(),
            end.channel,
            settings.vector
        )))?;
        let cap = ibv_qp_cap {
            max_send_wr: settings.queue,
            max_recv_wr: settings.queue,
            max_send_sge: 2,
            max_recv_sge: 2,
            max_inline_data: settings.inline,
        };
        let mut attr = ibv_qp_init_attr {
            send_cq: end.cq,
            recv_cq: end.cq,
            cap,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        outcome(verb!(rdma_create_qp(end.id.raw, end.pd, &mut attr)))?;
        end.qp = c!((*end.id.raw).qp);
        Ok(end)
    }

    fn param(&self, data: &[u8]) -> rdma_conn_param {
        rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: data.len() as u8,
            responder_resources: self.settings.responder_resources,
            initiator_depth: self.settings.initiator_depth,
            retry_count: 6,
            ..Default::default()
        }
    }

    /// Sends a connect request with `data` as its private data.
    pub fn connect(&self, data: &[u8]) -> Result<(), i32> {
        outcome(verb!(rdma_connect(self.id.raw, &mut self.param(data))))
    }

    /// Accepts the request, with `data` as the private data.
    pub fn accept(&self, data: &[u8]) -> Result<(), i32> {
        outcome(verb!(rdma_accept(self.id.raw, &mut self.param(data))))
    }

    /// Calls `rdma_disconnect`.
    pub fn disconnect(&self) {
        outcome(verb!(rdma_disconnect(self.id.raw))).unwrap();
    }

    /// The completion channel's file descriptor.
    pub fn fd(&self) -> i32 {
        c!((*self.channel).fd)
    }

    /// Copies `bytes` into the buffer at offset `at`.
    pub fn fill(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= BYTES);
        c!(self.buffer.cast::<u8>().add(at).copy_from(bytes.as_ptr(), bytes.len()));
    }

    /// Copies `length` bytes out of the buffer, from offset `at`.
    pub fn bytes(&self, at: usize, length: usize) -> Vec<u8> {
        assert!(at + length <= BYTES);
        c!(std::slice::from_raw_parts(self.buffer.cast::<u8>().add(at), length)).to_vec()
    }

    /// A part of the buffer, for this end's own work requests.
    pub fn local(&self, at: u64, length: u32) -> ibv_sge {
        ibv_sge { addr: self.buffer as u64 + at, length, lkey: c!((*self.mr).lkey) }
    }

    /// An offset in the buffer, for the peer's work requests.
    pub fn remote(&self, at: u64) -> ibv_send_wr_rdma {
        ibv_send_wr_rdma { remote_addr: self.buffer as u64 + at, rkey: c!((*self.mr).rkey) }
    }

    /// Posts one send, whose id is also its immediate.
    pub fn try_post(
        &self,
        id: u32,
        (opcode, send_flags): (u32, u32),
        local: &[ibv_sge],
        remote: ibv_send_wr_rdma,
    ) -> i32 {
        let mut wr = ibv_send_wr {
            wr_id: id.into(),
            sg_list: local.as_ptr().cast_mut(),
            num_sge: local.len() as i32,
            opcode,
            send_flags,
            imm_data: id.to_be(),
            ..Default::default()
        };
        wr.wr.rdma = remote;
        c!(ibv_post_send(self.qp, &mut wr, &mut null_mut()))
    }

    /// Posts a signalled send.
    #[track_caller]
    pub fn post(&self, id: u32, opcode: u32, local: &[ibv_sge], remote: ibv_send_wr_rdma) {
        assert_eq!(self.try_post(id, (opcode, IBV_SEND_SIGNALED), local, remote), 0);
    }

    /// Posts a write of no bytes.
    pub fn probe(&self, id: u32, flags: u32) -> i32 {
        self.try_post(id, (IBV_WR_RDMA_WRITE, flags), &[], NOWHERE)
    }

    /// Posts a receive, and returns 0 or an `errno` value.
    pub fn try_receive(&self, id: u64, local: &[ibv_sge]) -> i32 {
        let mut wr = ibv_recv_wr {
            wr_id: id,
            next: null_mut(),
            sg_list: local.as_ptr().cast_mut(),
            num_sge: local.len() as i32,
        };
        c!(ibv_post_recv(self.qp, &mut wr, &mut null_mut()))
    }

    /// Posts a receive.
    #[track_caller]
    pub fn receive(&self, id: u64, local: &[ibv_sge]) {
        assert_eq!(self.try_receive(id, local), 0);
    }

    /// Polls the completion queue once.
    pub fn poll(&self) -> Option<ibv_wc> {
        let mut wc = ibv_wc::default();
        let count = c!(ibv_poll_cq(self.cq, 1, &mut wc));
        assert!(count >= 0, "the poll failed");
        (count == 1).then_some(wc)
    }

    /// Polls until a completion comes.
    #[track_caller]
    pub fn completion(&self) -> ibv_wc {
        let start = Instant::now();
        loop {
            if let Some(wc) = self.poll() {
                return wc;
            }
            assert!(start.elapsed() < HANG_TIMEOUT, "no completion came");
            std::thread::yield_now();
        }
    }

    /// Waits for a completion, which must have this id and status.
    #[track_caller]
    pub fn expect(&self, id: u64, status: u32) -> ibv_wc {
        let wc = self.completion();
        assert_eq!((wc.wr_id, wc.status), (id, status));
        wc
    }

    /// Asks for a completion event.
    pub fn arm(&self, solicited_only: bool) {
        assert_eq!(c!(ibv_req_notify_cq(self.cq, solicited_only.into())), 0);
    }

    /// Fetches a completion event, and leaves it unacknowledged.
    pub fn fetch_event(&self) -> Result<(), i32> {
        let mut cq = null_mut();
        outcome(verb!(ibv_get_cq_event(self.channel, &mut cq, &mut null_mut())))?;
        assert_eq!(cq, self.cq);
        Ok(())
    }

    /// Waits for a completion event, and acknowledges it.
    #[track_caller]
    pub fn sleep(&self) {
        assert!(readable(self.fd(), HANG_TIMEOUT), "no completion event came");
        self.fetch_event().unwrap();
        verb!(ibv_ack_cq_events(self.cq, 1));
    }

    /// The queue pair's state, path, MTU and timeout.
    pub fn query(&self) -> ibv_qp_attr {
        let mut attr = ibv_qp_attr::default();
        let mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_TIMEOUT;
        assert_eq!(verb!(ibv_query_qp(self.qp, &mut attr, mask, &mut Default::default())), 0);
        attr
    }

    /// The path as rdma_cm reports it. Not every driver's `ibv_query_qp` reports the path.
    pub fn path(&self) -> ibv_ah_attr {
        let mut attr = ibv_qp_attr { qp_state: IBV_QPS_RTR, ..Default::default() };
        assert_eq!(verb!(rdma_init_qp_attr(self.id.raw, &mut attr, &mut 0)), 0);
        attr.ah_attr
    }

    /// Destroys the queue pair, if it still exists.
    pub fn destroy_qp(&mut self) {
        if !self.qp.is_null() {
            verb!(rdma_destroy_qp(self.id.raw));
            self.qp = null_mut();
        }
    }

    /// Deregisters the buffer, if it is still registered.
    pub fn deregister(&mut self) {
        let mr = std::mem::take(&mut self.mr);
        if !mr.is_null() {
            verb!(ibv_dereg_mr(mr));
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.destroy_qp();
        if !self.cq.is_null() {
            verb!(ibv_destroy_cq(self.cq));
        }
        if !self.channel.is_null() {
            verb!(ibv_destroy_comp_channel(self.channel));
        }
        self.deregister();
        if !self.pd.is_null() {
            verb!(ibv_dealloc_pd(self.pd));
        }
        drop(c!(Box::from_raw(self.buffer)));
    }
}

/// The remote address of a work request that needs none.
pub const NOWHERE: ibv_send_wr_rdma = ibv_send_wr_rdma { remote_addr: 0, rkey: 0 };

/// A listener, and a client that is ready to connect to it.
pub fn listener_and_client(ip: IpAddr, settings: Settings) -> Result<(Id, End), i32> {
    let listener = Id::listen((ip, 0))?;
    let id = Id::towards((ip, listener.port()).into(), settings.options)?;
    Ok((listener, End::new(id, settings)?))
}

/// A client, and a server that has accepted it. Neither has fetched `ESTABLISHED`.
pub fn accepted(ip: IpAddr, client: Settings, server: Settings) -> Result<(End, End), i32> {
    let (listener, client) = listener_and_client(ip, client)?;
    client.connect(&[])?;
    let server = End::new(listener.incoming()?.0, server)?;
    server.accept(&[])?;
    Ok((client, server))
}

/// A connected client and server.
pub fn pair(ip: IpAddr, client: Settings, server: Settings) -> (End, End) {
    let (client, server) = accepted(ip, client, server).unwrap();
    client.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    server.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    (client, server)
}

/// Bytes that are never zero, and differ from place to place.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|i| (i % 251 + 1) as u8).collect()
}
