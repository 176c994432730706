//! The connection manager's ids, events and packets.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use ringway_verbs_sys::*;

use crate::event_queue::EventQueue;
use crate::objects::device::CardPort;
use crate::raw::{CStruct, Handle, VerbResult};

pub(crate) struct EventChannel {
    pub(crate) c_struct: CStruct<rdma_event_channel>,
    pub(crate) events: EventQueue<Event>,
}

/// An rdma_cm event that has not been fetched.
pub(crate) struct Event {
    pub(crate) id: Handle,
    /// The id whose destruction waits for this event's acknowledgement: the listener for a connect
    /// request, else `id`.
    pub(crate) owner: Handle,
    pub(crate) kind: u32,
    pub(crate) status: i32,
    /// What the peer sent.
    pub(crate) conn_param: ConnParam,
}

/// An rdma_cm event that has been fetched and not acknowledged.
pub(crate) struct FetchedEvent {
    pub(crate) c_struct: CStruct<rdma_cm_event>,
    pub(crate) owner: Handle,
    pub(crate) private_data: Vec<u8>,
}

/// The state of an id. The states of a handshake follow those of InfiniBand's connection manager.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CmState {
    Idle,
    Bound,
    Listening,
    Resolving,
    AddressResolved,
    RouteResolved,
    /// The connect request has been sent.
    RequestSent,
    /// The reply has come, and its event has not been fetched.
    ReplyReceived,
    /// The id was created by a connect request, which is neither accepted nor rejected.
    RequestReceived,
    /// The request has been accepted, and the client's ready-to-use packet has not come.
    ReplySent,
    Established,
    /// This id has asked to disconnect.
    DisconnectSent,
    /// The peer has asked to disconnect.
    DisconnectReceived,
    Closed,
}

pub(crate) struct Id {
    pub(crate) c_struct: CStruct<rdma_cm_id>,
    pub(crate) channel: Handle,
    pub(crate) state: CmState,
    pub(crate) card_port: Option<CardPort>,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) remote: Option<(CardPort, SocketAddr)>,
    /// The id was created by a connect request, and shares its listener's port number.
    pub(crate) is_passive: bool,
    pub(crate) qp: Option<Handle>,
    pub(crate) peer: Option<Handle>,
    pub(crate) backlog: usize,
    pub(crate) v6_only: bool,
    /// The traffic class asked for, and the one in force when the route was resolved.
    pub(crate) tos: u8,
    pub(crate) route_tos: u8,
    pub(crate) gid_type: u32,
    pub(crate) ack_timeout: u8,
    /// The connect request, on both sides.
    pub(crate) request: ConnParam,
    /// Packets on their way here, each with its time of arrival.
    pub(crate) packets: VecDeque<(Instant, Packet)>,
    /// When the id stops waiting for an answer.
    pub(crate) deadline: Option<Instant>,
}

impl Id {
    /// Whether the id is bound to a port number and an IP address that cover `address`.
    pub(crate) fn covers(&self, address: SocketAddr) -> bool {
        let bound = self.local.filter(|local| !self.is_passive && local.port() == address.port());
        bound.is_some_and(|local| match local.ip() {
            ip if !is_wildcard(ip) => ip.to_canonical() == address.ip().to_canonical(),
            IpAddr::V4(_) => address.is_ipv4(),
            IpAddr::V6(_) => address.is_ipv6() || !self.v6_only,
        })
    }
}

/// The kernel takes a bind to loopback for a wildcard.
pub(crate) fn is_wildcard(ip: IpAddr) -> bool {
    ip.is_unspecified() || ip.is_loopback()
}

/// The parameters of a connect, accept or reject, as their sender gave them.
#[derive(Clone, Default)]
pub(crate) struct ConnParam {
    pub(crate) private_data: Vec<u8>,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
}

/// The connection manager's messages (REQ, REP, RTU, REJ, DREQ and DREP), and the end of the
/// time-wait state.
pub(crate) enum Packet {
    /// A request has no id to go to yet, so it waits in its sender's `packets`.
    Request,
    Reply(ConnParam),
    ReadyToUse,
    Reject(i32, ConnParam),
    DisconnectRequest,
    DisconnectReply,
    TimeWaitOver,
}

impl ConnParam {
    /// The parameters in the peer's event, where the two read depths change places.
    pub(crate) fn as_seen_by_peer(&self) -> rdma_conn_param {
        let data = &self.private_data;
        rdma_conn_param {
            private_data: if data.is_empty() { std::ptr::null() } else { data.as_ptr().cast() },
            private_data_len: data.len() as u8,
            responder_resources: self.initiator_depth,
            initiator_depth: self.responder_resources,
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            ..Default::default()
        }
    }

    /// Checks the parameters against the limits, and pads the private data to `data_len`. A read
    /// depth of `RDMA_MAX_RESP_RES` becomes its value in `defaults`: `responder_resources`, then
    /// `initiator_depth`.
    pub(crate) fn validate(
        mut self,
        data_len: usize,
        max_reads: u8,
        defaults: [u8; 2],
    ) -> VerbResult<Self> {
        for (count, default) in
            [&mut self.responder_resources, &mut self.initiator_depth].into_iter().zip(defaults)
        {
            if *count == RDMA_MAX_RESP_RES {
                *count = default.min(max_reads);
            } else if *count > max_reads {
                return Err(libc::EINVAL);
            }
        }
        if self.private_data.len() > data_len {
            return Err(libc::EINVAL);
        }
        self.private_data.resize(data_len, 0);
        self.retry_count = self.retry_count.min(7);
        self.rnr_retry_count = self.rnr_retry_count.min(7);
        Ok(self)
    }
}
