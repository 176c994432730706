//! Just enough raw verbs to write short tests, for the model and for real devices alike.
//!
//! Nothing here keeps a test from breaking the rules: the model is there to notice.

// Each test binary uses its own part.
#![allow(dead_code)]

use std::net::{IpAddr, SocketAddr};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

pub(crate) use ringway_verbs_sys::*;

/// Only catches hangs.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const BYTES: usize = 8192;
pub(crate) const ALL_ACCESS: i32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

/// Calls a function of the table.
macro_rules! verb {
    ($name:ident($($argument:expr),*)) => {{
        let function = ringway_verbs_sys::api().unwrap().$name;
        // SAFETY: tests pass valid pointers, or stale ones that the model never follows.
        unsafe { function($($argument),*) }
    }};
}

/// Reads through a pointer that a verb returned, or calls an inline verb.
macro_rules! c {
    ($access:expr) => {{
        // SAFETY: the object is live, or is one that the model keeps readable.
        unsafe { $access }
    }};
}

#[macro_use]
pub(crate) mod scenarios;

pub(crate) fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

/// The outcome of a call that returns -1 and sets `errno`.
pub(crate) fn outcome(result: i32) -> Result<(), i32> {
    if result == 0 { Ok(()) } else { Err(errno()) }
}

pub(crate) fn made<T>(object: *mut T) -> Result<*mut T, i32> {
    if object.is_null() { Err(errno()) } else { Ok(object) }
}

pub(crate) fn readable(fd: i32, patience: Duration) -> bool {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    c!(libc::poll(&mut entry, 1, patience.as_millis() as i32)) == 1
}

pub(crate) fn set_nonblocking(fd: i32) {
    assert_eq!(c!(libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK)), 0);
}

pub(crate) struct Event {
    pub(crate) status: i32,
    pub(crate) id: *mut rdma_cm_id,
    pub(crate) data: Vec<u8>,
    pub(crate) param: rdma_conn_param,
}

/// An id on a channel of its own.
pub(crate) struct Id {
    pub(crate) raw: *mut rdma_cm_id,
    pub(crate) channel: *mut rdma_event_channel,
}

impl Id {
    pub(crate) fn new() -> Result<Self, i32> {
        let mut id = Self { raw: null_mut(), channel: made(verb!(rdma_create_event_channel()))? };
        outcome(verb!(rdma_create_id(id.channel, &mut id.raw, null_mut(), RDMA_PS_TCP)))?;
        Ok(id)
    }

    pub(crate) fn listen(address: impl Into<SocketAddr>) -> Result<Self, i32> {
        let (id, address) = (Self::new()?, socket2::SockAddr::from(address.into()));
        outcome(verb!(rdma_bind_addr(id.raw, address.as_ptr() as _)))?;
        outcome(verb!(rdma_listen(id.raw, 0)))?;
        Ok(id)
    }

    pub(crate) fn port(&self) -> u16 {
        let address = c!(&raw const (*self.raw).route.addr.src_storage).cast::<libc::sockaddr_in>();
        u16::from_be(c!((*address).sin_port))
    }

    pub(crate) fn resolve_addr(&self, target: SocketAddr) -> Result<(), i32> {
        let target = socket2::SockAddr::from(target);
        outcome(verb!(rdma_resolve_addr(self.raw, null_mut(), target.as_ptr() as _, 5000)))
    }

    pub(crate) fn towards(target: SocketAddr, options: &[(i32, u8)]) -> Result<Self, i32> {
        let id = Self::new()?;
        for &(name, mut value) in options {
            outcome(verb!(rdma_set_option(
                id.raw,
                RDMA_OPTION_ID,
                name,
                (&raw mut value).cast(),
                1
            )))?;
        }
        id.resolve_addr(target)?;
        id.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        outcome(verb!(rdma_resolve_route(id.raw, 5000)))?;
        id.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        Ok(id)
    }

    /// Waits for a request, and moves its id to a fresh channel.
    pub(crate) fn incoming(&self) -> Result<(Self, Event), i32> {
        let event = self.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
        let mut id = Self { raw: event.id, channel: null_mut() };
        id.channel = made(verb!(rdma_create_event_channel()))?;
        outcome(verb!(rdma_migrate_id(id.raw, id.channel)))?;
        Ok((id, event))
    }

    pub(crate) fn context(&self) -> *mut ibv_context {
        c!((*self.raw).verbs)
    }

    pub(crate) fn has_event(&self) -> bool {
        readable(c!((*self.channel).fd), Duration::ZERO)
    }

    /// Waits for an event, and leaves it unacknowledged.
    #[track_caller]
    pub(crate) fn fetch(&self) -> *mut rdma_cm_event {
        assert!(readable(c!((*self.channel).fd), PATIENCE), "no event came");
        let mut event = null_mut();
        outcome(verb!(rdma_get_cm_event(self.channel, &mut event))).unwrap();
        event
    }

    #[track_caller]
    pub(crate) fn expect(&self, wanted: u32) -> Event {
        let raw = self.fetch();
        let (rdma_cm_event { id, event: kind, status, .. }, param) = c!((*raw, (*raw).param.conn));
        let data = (0..param.private_data_len.into())
            .map(|i| c!(*param.private_data.cast::<u8>().add(i)))
            .collect();
        assert_eq!(verb!(rdma_ack_cm_event(raw)), 0);
        assert_eq!(kind, wanted, "status {status}");
        Event { status, id, data, param }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            verb!(rdma_destroy_id(self.raw));
        }
        if !self.channel.is_null() {
            verb!(rdma_destroy_event_channel(self.channel));
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) queue: u32,
    pub(crate) cq: i32,
    pub(crate) vector: i32,
    pub(crate) inline: u32,
    pub(crate) access: i32,
    pub(crate) initiator_depth: u8,
    pub(crate) responder_resources: u8,
    /// The client's options.
    pub(crate) options: &'static [(i32, u8)],
}

pub(crate) const USUAL: Settings = Settings {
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
pub(crate) struct End {
    pub(crate) id: Id,
    pub(crate) pd: *mut ibv_pd,
    pub(crate) mr: *mut ibv_mr,
    pub(crate) channel: *mut ibv_comp_channel,
    pub(crate) cq: *mut ibv_cq,
    pub(crate) qp: *mut ibv_qp,
    buffer: *mut [u8; BYTES],
    settings: Settings,
}

impl End {
    pub(crate) fn new(id: Id, settings: Settings) -> Result<Self, i32> {
        let (context, buffer) = (id.context(), Box::into_raw(Box::new([0; BYTES])));
        let (pd, mr, channel, cq, qp) =
            (null_mut(), null_mut(), null_mut(), null_mut(), null_mut());
        let mut end = Self { id, pd, mr, channel, cq, qp, buffer, settings };
        end.pd = made(verb!(ibv_alloc_pd(context)))?;
        end.mr = made(verb!(ibv_reg_mr(end.pd, buffer.cast(), BYTES, settings.access)))?;
        end.channel = made(verb!(ibv_create_comp_channel(context)))?;
        set_nonblocking(end.fd());
        end.cq = made(verb!(ibv_create_cq(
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

    pub(crate) fn connect(&self, data: &[u8]) -> Result<(), i32> {
        outcome(verb!(rdma_connect(self.id.raw, &mut self.param(data))))
    }

    pub(crate) fn accept(&self, data: &[u8]) -> Result<(), i32> {
        outcome(verb!(rdma_accept(self.id.raw, &mut self.param(data))))
    }

    pub(crate) fn disconnect(&self) {
        outcome(verb!(rdma_disconnect(self.id.raw))).unwrap();
    }

    pub(crate) fn fd(&self) -> i32 {
        c!((*self.channel).fd)
    }

    pub(crate) fn fill(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= BYTES);
        c!(self.buffer.cast::<u8>().add(at).copy_from(bytes.as_ptr(), bytes.len()));
    }

    pub(crate) fn bytes(&self, at: usize, length: usize) -> Vec<u8> {
        assert!(at + length <= BYTES);
        c!(std::slice::from_raw_parts(self.buffer.cast::<u8>().add(at), length)).to_vec()
    }

    pub(crate) fn local(&self, at: u64, length: u32) -> ibv_sge {
        ibv_sge { addr: self.buffer as u64 + at, length, lkey: c!((*self.mr).lkey) }
    }

    pub(crate) fn remote(&self, at: u64) -> ibv_send_wr_rdma {
        ibv_send_wr_rdma { remote_addr: self.buffer as u64 + at, rkey: c!((*self.mr).rkey) }
    }

    /// Posts one send, whose id is also its immediate.
    pub(crate) fn try_post(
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
    pub(crate) fn post(&self, id: u32, opcode: u32, local: &[ibv_sge], remote: ibv_send_wr_rdma) {
        assert_eq!(self.try_post(id, (opcode, IBV_SEND_SIGNALED), local, remote), 0);
    }

    /// Posts a write of no bytes.
    pub(crate) fn probe(&self, id: u32, flags: u32) -> i32 {
        self.try_post(id, (IBV_WR_RDMA_WRITE, flags), &[], NOWHERE)
    }

    pub(crate) fn try_receive(&self, id: u64, local: &[ibv_sge]) -> i32 {
        let mut wr = ibv_recv_wr {
            wr_id: id,
            next: null_mut(),
            sg_list: local.as_ptr().cast_mut(),
            num_sge: local.len() as i32,
        };
        c!(ibv_post_recv(self.qp, &mut wr, &mut null_mut()))
    }

    #[track_caller]
    pub(crate) fn receive(&self, id: u64, local: &[ibv_sge]) {
        assert_eq!(self.try_receive(id, local), 0);
    }

    pub(crate) fn poll(&self) -> Option<ibv_wc> {
        let mut wc = ibv_wc::default();
        let count = c!(ibv_poll_cq(self.cq, 1, &mut wc));
        assert!(count >= 0, "the poll failed");
        (count == 1).then_some(wc)
    }

    #[track_caller]
    pub(crate) fn completion(&self) -> ibv_wc {
        let start = Instant::now();
        loop {
            if let Some(wc) = self.poll() {
                return wc;
            }
            assert!(start.elapsed() < PATIENCE, "no completion came");
            std::thread::yield_now();
        }
    }

    /// Waits for a completion, which must have this id and status.
    #[track_caller]
    pub(crate) fn expect(&self, id: u64, status: u32) -> ibv_wc {
        let wc = self.completion();
        assert_eq!((wc.wr_id, wc.status), (id, status));
        wc
    }

    pub(crate) fn arm(&self, solicited_only: bool) {
        assert_eq!(c!(ibv_req_notify_cq(self.cq, solicited_only.into())), 0);
    }

    /// Fetches a completion event, and leaves it unacknowledged.
    pub(crate) fn fetch_event(&self) -> Result<(), i32> {
        let mut cq = null_mut();
        outcome(verb!(ibv_get_cq_event(self.channel, &mut cq, &mut null_mut())))?;
        assert_eq!(cq, self.cq);
        Ok(())
    }

    #[track_caller]
    pub(crate) fn sleep(&self) {
        assert!(readable(self.fd(), PATIENCE), "no completion event came");
        self.fetch_event().unwrap();
        verb!(ibv_ack_cq_events(self.cq, 1));
    }

    pub(crate) fn query(&self) -> ibv_qp_attr {
        let (mut attr, mask) =
            (ibv_qp_attr::default(), IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_TIMEOUT);
        assert_eq!(verb!(ibv_query_qp(self.qp, &mut attr, mask, &mut Default::default())), 0);
        attr
    }

    /// The path as rdma_cm tells it, which not every driver's `ibv_query_qp` does.
    pub(crate) fn path(&self) -> ibv_ah_attr {
        let mut attr = ibv_qp_attr { qp_state: IBV_QPS_RTR, ..Default::default() };
        assert_eq!(verb!(rdma_init_qp_attr(self.id.raw, &mut attr, &mut 0)), 0);
        attr.ah_attr
    }

    pub(crate) fn destroy_qp(&mut self) {
        if !std::mem::take(&mut self.qp).is_null() {
            verb!(rdma_destroy_qp(self.id.raw));
        }
    }

    pub(crate) fn deregister(&mut self) {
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

pub(crate) const NOWHERE: ibv_send_wr_rdma = ibv_send_wr_rdma { remote_addr: 0, rkey: 0 };

/// A listener, and a client that is ready to connect to it.
pub(crate) fn approach(ip: IpAddr, settings: Settings) -> Result<(Id, End), i32> {
    let listener = Id::listen((ip, 0))?;
    let id = Id::towards((ip, listener.port()).into(), settings.options)?;
    Ok((listener, End::new(id, settings)?))
}

/// A client, and a server that has accepted it. Neither has fetched `ESTABLISHED`.
pub(crate) fn accepted(ip: IpAddr, client: Settings, server: Settings) -> Result<(End, End), i32> {
    let (listener, client) = approach(ip, client)?;
    client.connect(&[])?;
    let server = End::new(listener.incoming()?.0, server)?;
    server.accept(&[])?;
    Ok((client, server))
}

/// A connected client and server.
pub(crate) fn pair(ip: IpAddr, client: Settings, server: Settings) -> (End, End) {
    let (client, server) = accepted(ip, client, server).unwrap();
    client.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    server.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    (client, server)
}

/// Bytes that are never zero, and differ from place to place.
pub(crate) fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|i| (i % 251 + 1) as u8).collect()
}
