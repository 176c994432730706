//! The verbs that connect, accept, reject and disconnect. `cm_packets` carries what they send.

use std::time::Duration;

use ringway_verbs_sys::*;

use super::cm_packets::{
    REJECT_BYTES, REJECT_CONSUMER_DEFINED, REJECT_TIMEOUT, REPLY_BYTES, REQUEST_BYTES, rejection,
};
use crate::objects::cm::{CmState, ConnParam, Packet};
use crate::objects::qp::Path;
use crate::objects::table::ObjectKind;
use crate::raw::{Handle, VerbResult};
use crate::world::World;
use crate::{QueuePair, Rule};

impl World {
    /// Starts a connect or accept. Returns the id's QP and its card's limit on reads.
    fn begin_handshake(
        &mut self,
        verb: &'static str,
        handle: Handle,
        state: CmState,
    ) -> VerbResult<(Handle, u8)> {
        self.begin_kernel_verb(verb, handle, ObjectKind::Id)?;
        if self.ids[handle].state != state {
            return Err(libc::EINVAL);
        }
        match self.ids[handle].qp {
            Some(qp) if self.qps[qp].settings.state != IBV_QPS_INIT => Err(libc::EINVAL),
            Some(qp) => Ok((qp, self.cards[self.card_of(handle)].profile.max_reads)),
            None => self.fail_with_violation(
                handle,
                Rule::Unsupported,
                libc::EINVAL,
                format!("{verb} with no QP"),
            ),
        }
    }

    pub(crate) fn connect(&mut self, handle: Handle, conn_param: ConnParam) -> VerbResult {
        let (_, max_reads) =
            self.begin_handshake("rdma_connect", handle, CmState::RouteResolved)?;
        self.ids[handle].request = conn_param.validate(REQUEST_BYTES, max_reads, [max_reads; 2])?;
        self.await_answer(handle, CmState::RequestSent);
        self.send_to(handle, Packet::Request, Duration::ZERO);
        Ok(())
    }

    /// The local part of the path that an id gives its QP. The kernel reports the path from the
    /// arrival of the request or its reply until a disconnect begins.
    pub(crate) fn path_of_id(&mut self, handle: Handle, state: u32) -> VerbResult<ibv_qp_attr> {
        use CmState::{Established, ReplyReceived, ReplySent, RequestReceived};
        self.begin_kernel_verb("rdma_init_qp_attr", handle, ObjectKind::Id)?;
        let id = &self.ids[handle];
        let has_path =
            matches!(id.state, RequestReceived | ReplyReceived | ReplySent | Established);
        let Some((remote_port, _)) = id.remote.filter(|_| has_path && state == IBV_QPS_RTR) else {
            return Err(libc::EINVAL);
        };
        let client =
            id.qp.filter(|_| !id.is_passive).map_or(remote_port, |qp| self.qps[qp].card_port);
        let port = self.port_at(client);
        let mut attr = ibv_qp_attr { qp_state: state, path_mtu: port.mtu, ..Default::default() };
        attr.ah_attr.port_num = id.card_port.map_or(0, |card_port| card_port.port);
        if port.is_ethernet() {
            attr.ah_attr.grh.traffic_class = id.route_tos;
            attr.ah_attr.grh.sgid_index =
                self.gid_of_id(handle).unwrap_or_default().gid_index as u8;
        }
        Ok(attr)
    }

    pub(crate) fn accept(&mut self, handle: Handle, conn_param: ConnParam) -> VerbResult {
        let (qp, max_reads) =
            self.begin_handshake("rdma_accept", handle, CmState::RequestReceived)?;
        let request = self.ids[handle].request.clone();
        let defaults = [request.initiator_depth, request.responder_resources];
        let reply = conn_param.validate(REPLY_BYTES, max_reads, defaults)?;
        // The client may have gone, with its rejection still on the way.
        let client = self.ids[handle].peer.and_then(|peer| Some((peer, self.ids[peer].qp?)));

        self.configure_qp(handle, qp, &reply, &request, client.map(|(_, qp)| qp));
        if let Some((peer, peer_qp)) = client {
            self.configure_qp(peer, peer_qp, &request, &reply, Some(qp));
            // The reply lowers the client's `initiator_depth` to what was granted. Nothing lowers
            // the server's.
            self.qps[peer_qp].settings.initiator_depth =
                request.initiator_depth.min(reply.responder_resources);
        }
        self.move_to_rts(qp);
        self.await_answer(handle, CmState::ReplySent);
        self.send_to_peer(handle, Packet::Reply(reply), Duration::ZERO);
        Ok(())
    }

    /// Gives the QP of the id `handle` its path and the parameters of both sides.
    fn configure_qp(
        &mut self,
        handle: Handle,
        qp: Handle,
        own: &ConnParam,
        other: &ConnParam,
        peer: Option<Handle>,
    ) {
        let id = &self.ids[handle];
        let (remote_port, address) = id.remote.expect("set before any handshake");
        let far_gid =
            self.cards[remote_port.card].gid_for(remote_port.port, address.ip(), id.gid_type);
        let qp_number = peer.map_or(0, |peer| self.qps[peer].number);
        let gid_index = self.gid_of_id(handle).unwrap_or_default().gid_index as u8;
        let mtu =
            self.port_at(if id.is_passive { remote_port } else { self.qps[qp].card_port }).mtu;
        let own_ack_timeout = self.cards[self.card_of(handle)].profile.own_ack_timeout;

        let qp = &mut self.qps[qp];
        qp.peer = peer;
        qp.path =
            Some(Path { card_port: remote_port, gid: far_gid.unwrap_or_default().gid, qp_number });
        qp.settings = QueuePair {
            tos: id.route_tos,
            ack_timeout: own_ack_timeout.unwrap_or(id.ack_timeout),
            retry_count: id.request.retry_count,
            rnr_retry_count: other.rnr_retry_count,
            initiator_depth: own.initiator_depth,
            responder_resources: own.responder_resources,
            gid_index,
            mtu,
            ..qp.settings
        };
    }

    fn move_to_rts(&mut self, qp: Handle) {
        self.qps[qp].settings.state = IBV_QPS_RTS;
        set!(self.qps[qp].c_struct, state = IBV_QPS_RTS);
        if let Some(peer) = self.qps[qp].peer {
            self.retry_if_stalled(peer);
        }
    }

    /// What librdmacm does when it fetches a reply. Returns the event and status to show.
    pub(super) fn take_reply(&mut self, handle: Handle) -> (u32, i32) {
        let Some(qp) = self.ids[handle].qp else { return (RDMA_CM_EVENT_CONNECT_RESPONSE, 0) };
        if self.ids[handle].state != CmState::ReplyReceived
            || self.qps[qp].settings.state != IBV_QPS_INIT
        {
            self.move_to_error(qp);
            return (RDMA_CM_EVENT_CONNECT_ERROR, -libc::EINVAL);
        }
        self.move_to_rts(qp);
        self.ids[handle].state = CmState::Established;
        let delay = self.fabric_of(self.card_of(handle)).established_delay;
        self.send_to_peer(handle, Packet::ReadyToUse, delay);
        (RDMA_CM_EVENT_ESTABLISHED, 0)
    }

    pub(crate) fn reject(&mut self, handle: Handle, private_data: Vec<u8>) -> VerbResult {
        self.begin_kernel_verb("rdma_reject", handle, ObjectKind::Id)?;
        let conn_param =
            ConnParam { private_data, ..ConnParam::default() }.validate(REJECT_BYTES, 0, [0; 2])?;
        if self.ids[handle].state != CmState::RequestReceived {
            return Err(libc::EINVAL);
        }
        self.ids[handle].state = CmState::Closed;
        self.send_to_peer(
            handle,
            Packet::Reject(REJECT_CONSUMER_DEFINED, conn_param),
            Duration::ZERO,
        );
        Ok(())
    }

    pub(crate) fn notify(&mut self, handle: Handle, event: u32) -> VerbResult {
        self.begin_kernel_verb("rdma_notify", handle, ObjectKind::Id)?;
        match (event, self.ids[handle].state) {
            (IBV_EVENT_COMM_EST, CmState::ReplySent) => {
                self.ids[handle]
                    .packets
                    .retain(|(_, packet)| !matches!(packet, Packet::ReadyToUse));
                self.receive(handle, Packet::ReadyToUse);
                self.process_packets(handle);
                Ok(())
            }
            (IBV_EVENT_COMM_EST, CmState::Established) => Err(libc::EISCONN),
            _ => Err(libc::EINVAL),
        }
    }

    pub(crate) fn disconnect(&mut self, handle: Handle) -> VerbResult {
        self.begin_kernel_verb("rdma_disconnect", handle, ObjectKind::Id)?;
        if let Some(qp) = self.ids[handle].qp {
            self.move_to_error(qp);
        }
        match self.ids[handle].state {
            CmState::Established => {
                self.await_answer(handle, CmState::DisconnectSent);
                self.send_to_peer(handle, Packet::DisconnectRequest, Duration::ZERO);
            }
            CmState::DisconnectReceived => {
                self.close(handle);
                self.send_to_peer(handle, Packet::DisconnectReply, Duration::ZERO);
            }
            // Before `ESTABLISHED` the kernel sends nothing, and reports no error either.
            CmState::RequestSent
            | CmState::ReplyReceived
            | CmState::RequestReceived
            | CmState::ReplySent => {}
            CmState::DisconnectSent | CmState::Closed => {}
            _ => return Err(libc::EINVAL),
        }
        Ok(())
    }

    /// Closes an id that is going away, and sends its peer the packet that the kernel would.
    pub(super) fn tear_down_connection(&mut self, handle: Handle) {
        let id = &mut self.ids[handle];
        let last_packet = match std::mem::replace(&mut id.state, CmState::Closed) {
            CmState::RequestSent => Some(rejection(REJECT_TIMEOUT)),
            CmState::ReplyReceived | CmState::RequestReceived | CmState::ReplySent => {
                Some(rejection(REJECT_CONSUMER_DEFINED))
            }
            CmState::Established => Some(Packet::DisconnectRequest),
            CmState::DisconnectReceived => Some(Packet::DisconnectReply),
            _ => None,
        };
        id.packets.clear();
        id.deadline = None;
        self.timers.cancel(handle);
        if let Some(peer) = self.ids[handle].peer.take() {
            self.ids[peer].peer = None;
            if let Some(packet) = last_packet {
                self.send_to(peer, packet, Duration::ZERO);
            }
        }
    }

    pub(super) fn handle_device_removal(&mut self, handle: Handle) {
        if self.check_device_present(handle).is_ok() {
            let id = &self.ids[handle];
            let never_accepted =
                id.is_passive && id.qp.is_none_or(|qp| self.qps[qp].path.is_none());
            self.tear_down_connection(handle);
            if self.ids[handle].remote.is_none() {
                self.ids[handle].local = None;
            }
            if !never_accepted {
                self.push_cm_event(handle, RDMA_CM_EVENT_DEVICE_REMOVAL, 0, ConnParam::default());
            }
        }
    }
}
