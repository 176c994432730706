//! Connecting and disconnecting: the packets that two ids exchange, in order, over their links.

use std::time::{Duration, Instant};

use ringway_verbs_sys::*;

use super::cm::{Event, Stage};
use super::qp::Path;
use super::{CM_TRIES, Kind, Outcome, World};
use crate::raw::Key;
use crate::{Rule, Timing};

/// The private data of each packet on InfiniBand and RoCE. It always arrives at this length.
const REQUEST_BYTES: usize = 56;
const REPLY_BYTES: usize = 196;
const REJECT_BYTES: usize = 148;

/// The reasons for a rejection, from the InfiniBand specification.
const GAVE_UP: i32 = 4;
const NO_LISTENER: i32 = 8;
const REFUSED: i32 = 28;

/// How long a packet takes. The upper end lets several data packets overtake it.
const FLIGHT_MICROS: std::ops::Range<u64> = 0..600;
/// Far shorter than on a real link, so that tests meet the event.
const TIME_WAIT: Duration = Duration::from_millis(20);

/// The parameters of a connect, accept or reject, as their sender gave them.
#[derive(Clone, Default)]
pub(crate) struct Offer {
    pub(crate) private_data: Vec<u8>,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
}

pub(super) enum Packet {
    /// Has no id to go to yet, so it waits in its sender's inbox.
    Request,
    Reply(Offer),
    ReadyToUse,
    Reject(i32, Offer),
    DisconnectRequest,
    DisconnectReply,
    TimeWaitOver,
}

impl Offer {
    pub(super) fn as_seen_by_peer(&self) -> rdma_conn_param {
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

    /// Checks it against the limits, pads its data, and replaces "as many as possible".
    fn settle(mut self, bytes: usize, max_reads: u8, most: [u8; 2]) -> Outcome<Self> {
        for (count, most) in
            [&mut self.responder_resources, &mut self.initiator_depth].into_iter().zip(most)
        {
            if *count == RDMA_MAX_RESP_RES {
                *count = most.min(max_reads);
            } else if *count > max_reads {
                return Err(libc::EINVAL);
            }
        }
        if self.private_data.len() > bytes {
            return Err(libc::EINVAL);
        }
        self.private_data.resize(bytes, 0);
        self.retry_count = self.retry_count.min(7);
        self.rnr_retry_count = self.rnr_retry_count.min(7);
        Ok(self)
    }
}

fn rejection(status: i32) -> Packet {
    Packet::Reject(status, Offer { private_data: vec![0; REJECT_BYTES], ..Offer::default() })
}

impl World {
    /// Starts a connect or accept. Returns the id's QP and its card's limit on reads.
    fn begin_handshake(
        &mut self,
        verb: &'static str,
        key: Key,
        stage: Stage,
    ) -> Outcome<(Key, u8)> {
        self.begin_on_device(verb, key, Kind::Id)?;
        if self.ids[key].stage != stage {
            return Err(libc::EINVAL);
        }
        match self.ids[key].qp {
            Some(qp) if self.qps[qp].settings.state != IBV_QPS_INIT => Err(libc::EINVAL),
            Some(qp) => Ok((qp, self.cards[self.card_of(key)].profile.max_reads)),
            None => self.refuse(key, Rule::Unsupported, libc::EINVAL, format!("{verb} with no QP")),
        }
    }

    pub(crate) fn connect(&mut self, key: Key, offer: Offer) -> Outcome {
        let (_, max_reads) = self.begin_handshake("rdma_connect", key, Stage::RouteResolved)?;
        self.ids[key].request = offer.settle(REQUEST_BYTES, max_reads, [max_reads; 2])?;
        self.await_answer(key, Stage::Connecting);
        self.send_to(key, Packet::Request, Duration::ZERO);
        Ok(())
    }

    /// The local part of the path that an id gives its QP. The kernel tells it from the request or
    /// its answer on, until a disconnect begins.
    pub(crate) fn path_of_id(&mut self, key: Key, state: u32) -> Outcome<ibv_qp_attr> {
        use Stage::{Accepted, Answered, Connected, Requested};
        self.begin_on_device("rdma_init_qp_attr", key, Kind::Id)?;
        let id = &self.ids[key];
        let known = matches!(id.stage, Requested | Answered | Accepted | Connected);
        let Some((far, _)) = id.remote.filter(|_| known && state == IBV_QPS_RTR) else {
            return Err(libc::EINVAL);
        };
        let client = id.qp.filter(|_| !id.incoming).map_or(far, |qp| self.qps[qp].place);
        let port = self.port_at(client);
        let mut attr = ibv_qp_attr { qp_state: state, path_mtu: port.mtu, ..Default::default() };
        attr.ah_attr.port_num = id.place.map_or(0, |place| place.port);
        if port.is_ethernet() {
            attr.ah_attr.grh.traffic_class = id.route_tos;
            attr.ah_attr.grh.sgid_index = self.gid_of_id(key).unwrap_or_default().gid_index as u8;
        }
        Ok(attr)
    }

    pub(crate) fn accept(&mut self, key: Key, offer: Offer) -> Outcome {
        let (qp, max_reads) = self.begin_handshake("rdma_accept", key, Stage::Requested)?;
        let request = self.ids[key].request.clone();
        let most = [request.initiator_depth, request.responder_resources];
        let reply = offer.settle(REPLY_BYTES, max_reads, most)?;
        // The client may have gone, with its rejection still on the way.
        let client = self.ids[key].peer.and_then(|peer| Some((peer, self.ids[peer].qp?)));

        self.configure(key, qp, &reply, &request, client.map(|(_, qp)| qp));
        if let Some((peer, peer_qp)) = client {
            self.configure(peer, peer_qp, &request, &reply, Some(qp));
            // The reply lowers the client's depth to what was granted; nothing lowers the server's.
            self.qps[peer_qp].settings.initiator_depth =
                request.initiator_depth.min(reply.responder_resources);
        }
        self.make_ready(qp);
        self.await_answer(key, Stage::Accepted);
        self.send_to_peer(key, Packet::Reply(reply), Duration::ZERO);
        Ok(())
    }

    fn configure(&mut self, key: Key, qp: Key, own: &Offer, other: &Offer, peer: Option<Key>) {
        let id = &self.ids[key];
        let (far, address) = id.remote.expect("set before any handshake");
        let far_gid = self.cards[far.card].gid_for(far.port, address.ip(), id.gid_type);
        let qp_number = peer.map_or(0, |peer| self.qps[peer].number);
        let gid_index = self.gid_of_id(key).unwrap_or_default().gid_index as u8;
        let mtu = self.port_at(if id.incoming { far } else { self.qps[qp].place }).mtu;

        let qp = &mut self.qps[qp];
        qp.peer = peer;
        qp.path = Some(Path { place: far, gid: far_gid.unwrap_or_default().gid, qp_number });
        qp.settings = crate::QueuePair {
            tos: id.route_tos,
            ack_timeout: id.ack_timeout,
            retry_count: id.request.retry_count,
            rnr_retry_count: other.rnr_retry_count,
            initiator_depth: own.initiator_depth,
            responder_resources: own.responder_resources,
            gid_index,
            mtu,
            ..qp.settings
        };
    }

    fn make_ready(&mut self, qp: Key) {
        self.qps[qp].settings.state = IBV_QPS_RTS;
        set!(self.qps[qp].c, state = IBV_QPS_RTS);
        if let Some(peer) = self.qps[qp].peer {
            self.nudge_if_stalled(peer);
        }
    }

    /// What librdmacm does when it fetches a reply. Returns the event and status to show.
    pub(super) fn take_reply(&mut self, key: Key) -> (u32, i32) {
        let Some(qp) = self.ids[key].qp else { return (RDMA_CM_EVENT_CONNECT_RESPONSE, 0) };
        if self.ids[key].stage != Stage::Answered || self.qps[qp].settings.state != IBV_QPS_INIT {
            self.move_to_error(qp);
            return (RDMA_CM_EVENT_CONNECT_ERROR, -libc::EINVAL);
        }
        self.make_ready(qp);
        self.ids[key].stage = Stage::Connected;
        let delay = self.fabric_of(self.card_of(key)).established_delay;
        self.send_to_peer(key, Packet::ReadyToUse, delay);
        (RDMA_CM_EVENT_ESTABLISHED, 0)
    }

    pub(crate) fn reject(&mut self, key: Key, private_data: Vec<u8>) -> Outcome {
        self.begin_on_device("rdma_reject", key, Kind::Id)?;
        let offer = Offer { private_data, ..Offer::default() }.settle(REJECT_BYTES, 0, [0; 2])?;
        if self.ids[key].stage != Stage::Requested {
            return Err(libc::EINVAL);
        }
        self.ids[key].stage = Stage::Closed;
        self.send_to_peer(key, Packet::Reject(REFUSED, offer), Duration::ZERO);
        Ok(())
    }

    pub(crate) fn notify(&mut self, key: Key, event: u32) -> Outcome {
        self.begin_on_device("rdma_notify", key, Kind::Id)?;
        match (event, self.ids[key].stage) {
            (IBV_EVENT_COMM_EST, Stage::Accepted) => {
                self.ids[key].inbox.retain(|(_, packet)| !matches!(packet, Packet::ReadyToUse));
                self.receive(key, Packet::ReadyToUse);
                self.serve_id(key);
                Ok(())
            }
            (IBV_EVENT_COMM_EST, Stage::Connected) => Err(libc::EISCONN),
            _ => Err(libc::EINVAL),
        }
    }

    pub(crate) fn disconnect(&mut self, key: Key) -> Outcome {
        self.begin_on_device("rdma_disconnect", key, Kind::Id)?;
        if let Some(qp) = self.ids[key].qp {
            self.move_to_error(qp);
        }
        match self.ids[key].stage {
            Stage::Connected => {
                self.await_answer(key, Stage::Leaving);
                self.send_to_peer(key, Packet::DisconnectRequest, Duration::ZERO);
            }
            Stage::Left => {
                self.close(key);
                self.send_to_peer(key, Packet::DisconnectReply, Duration::ZERO);
            }
            // Before ESTABLISHED the kernel sends nothing, and says nothing either.
            Stage::Connecting | Stage::Answered | Stage::Requested | Stage::Accepted => {}
            Stage::Leaving | Stage::Closed => {}
            _ => return Err(libc::EINVAL),
        }
        Ok(())
    }

    /// What the kernel tells the peer when an id goes away.
    pub(super) fn hang_up(&mut self, key: Key) {
        let id = &mut self.ids[key];
        let farewell = match std::mem::replace(&mut id.stage, Stage::Closed) {
            Stage::Connecting => Some(rejection(GAVE_UP)),
            Stage::Answered | Stage::Requested | Stage::Accepted => Some(rejection(REFUSED)),
            Stage::Connected => Some(Packet::DisconnectRequest),
            Stage::Left => Some(Packet::DisconnectReply),
            _ => None,
        };
        id.inbox.clear();
        id.deadline = None;
        self.clock.cancel(key);
        if let Some(peer) = self.ids[key].peer.take() {
            self.ids[peer].peer = None;
            farewell.into_iter().for_each(|packet| self.send_to(peer, packet, Duration::ZERO));
        }
    }

    pub(super) fn lose_device(&mut self, key: Key) {
        if self.device_present(key).is_ok() {
            let id = &self.ids[key];
            let never_accepted = id.incoming && id.qp.is_none_or(|qp| self.qps[qp].path.is_none());
            self.hang_up(key);
            self.ids[key].local = self.ids[key].local.filter(|_| self.ids[key].remote.is_some());
            if !never_accepted {
                self.report(key, RDMA_CM_EVENT_DEVICE_REMOVAL, 0, Offer::default());
            }
        }
    }

    fn await_answer(&mut self, key: Key, stage: Stage) {
        let deadline = Instant::now() + self.fabric_of(self.card_of(key)).cm_timeout;
        self.ids[key].stage = stage;
        self.ids[key].deadline = Some(deadline);
        self.clock.wake(key, deadline);
    }

    fn close(&mut self, key: Key) {
        let id = &mut self.ids[key];
        (id.stage, id.deadline) = (Stage::Closed, None);
        let time = Instant::now() + TIME_WAIT;
        id.inbox = [(time, Packet::TimeWaitOver)].into();
        self.clock.wake(key, time);
    }

    fn send_to_peer(&mut self, key: Key, packet: Packet, delay: Duration) {
        if let Some(peer) = self.ids[key].peer {
            self.send_to(peer, packet, delay);
        }
    }

    fn send_to(&mut self, key: Key, packet: Packet, mut delay: Duration) {
        let fabric = self.fabric_of(self.card_of(key));
        if fabric.timing == Timing::Seeded && fabric.random.bool() {
            delay += Duration::from_micros(fabric.random.u64(FLIGHT_MICROS));
        }
        self.ids[key].inbox.push_back((Instant::now() + delay, packet));
        self.serve_id(key);
    }

    /// Takes in the packets that have arrived, and gives up if an answer is overdue.
    pub(super) fn serve_id(&mut self, key: Key) {
        let now = Instant::now();
        loop {
            let id = &self.ids[key];
            let ends = id.place.zip(id.remote);
            let up =
                ends.is_some_and(|(near, (far, _))| self.link_is_up(near) && self.link_is_up(far));
            match id.inbox.front().filter(|_| up) {
                Some(&(time, _)) if time > now => break self.clock.wake(key, time),
                Some(_) => {
                    let (_, packet) = self.ids[key].inbox.pop_front().expect("just seen");
                    self.receive(key, packet);
                }
                None => break,
            }
        }
        match self.ids[key].deadline {
            Some(deadline) if deadline > now => self.clock.wake(key, deadline),
            Some(_) => {
                let id = &mut self.ids[key];
                let kind = match id.stage {
                    Stage::Leaving => RDMA_CM_EVENT_DISCONNECTED,
                    _ => RDMA_CM_EVENT_UNREACHABLE,
                };
                (id.stage, id.deadline) = (Stage::Closed, None);
                self.report(key, kind, -libc::ETIMEDOUT, Offer::default());
            }
            None => {}
        }
    }

    fn receive(&mut self, key: Key, packet: Packet) {
        use Stage::*;
        let none = Offer::default();
        let (stage, kind, status, offer) = match (packet, self.ids[key].stage) {
            (Packet::Request, Connecting) => return self.find_listener(key),
            (Packet::Reply(offer), Connecting) => {
                (Answered, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, offer)
            }
            (Packet::ReadyToUse, Accepted) => (Connected, RDMA_CM_EVENT_ESTABLISHED, 0, none),
            // An id hears nothing before it is accepted; the accept then fails.
            (Packet::Reject(..), Requested) => return self.ids[key].stage = Closed,
            (
                Packet::Reject(status, offer),
                Connecting | Answered | Accepted | Connected | Leaving,
            ) => (Closed, RDMA_CM_EVENT_REJECTED, status, offer),
            (Packet::DisconnectRequest, Answered | Accepted | Connected) => {
                (Left, RDMA_CM_EVENT_DISCONNECTED, 0, none)
            }
            (Packet::DisconnectRequest | Packet::DisconnectReply, Leaving) => {
                self.close(key);
                (Closed, RDMA_CM_EVENT_DISCONNECTED, 0, none)
            }
            (Packet::TimeWaitOver, Closed) => (Closed, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, none),
            _ => return,
        };
        (self.ids[key].stage, self.ids[key].deadline) = (stage, None);
        self.report(key, kind, status, offer);
    }

    /// Hands the request of `client` to whoever listens at its target.
    fn find_listener(&mut self, client: Key) {
        let id = &self.ids[client];
        let (Some(near), Some(source), Some((far, target))) = (id.place, id.local, id.remote)
        else {
            return;
        };
        let card = &self.cards[far.card];
        // A removed card, or one without this RoCE version, never sees the packet.
        if card.shared_context.is_none()
            || card.gid_for(far.port, target.ip(), id.gid_type).is_none()
        {
            return;
        }
        let (request, route_tos, gid_type) = (id.request.clone(), id.route_tos, id.gid_type);
        let listeners = self.ids.select(|id| id.stage == Stage::Listening && id.covers(target));
        let Some(&owner) = listeners.first() else {
            return self.receive(client, rejection(NO_LISTENER));
        };
        let listener = &self.ids[owner];
        let (channel, user) = (listener.channel, get!(listener.c, context) as usize);
        let unread =
            self.event_channels[channel].events.iter().filter(|e| e.owner == owner).count();
        if unread >= listener.backlog {
            // Dropped without a word, and sent again later.
            let again = Instant::now() + self.fabric_of(far.card).cm_timeout / CM_TRIES;
            return self.ids[client].inbox.push_back((again, Packet::Request));
        }

        let key = self.new_id(channel, user);
        let id = &mut self.ids[key];
        (id.stage, id.incoming, id.peer) = (Stage::Requested, true, Some(client));
        (id.local, id.remote) = (Some(target), Some((near, source)));
        (id.request, id.route_tos, id.gid_type) = (request.clone(), route_tos, gid_type);
        self.attach(key, far);
        self.ids[client].peer = Some(key);
        let event = Event {
            id: key,
            owner,
            kind: RDMA_CM_EVENT_CONNECT_REQUEST,
            status: 0,
            offer: request,
        };
        self.event_channels[channel].events.push(event);
    }
}
