//! The connection manager's packets between two ids, and its state machine.
//!
//! Invariant: an id receives its packets in the order of sending, and only while both links are up.

use std::time::{Duration, Instant};

use ringway_verbs_sys::*;

use crate::Timing;
use crate::objects::cm::{CmState, ConnParam, Event, Packet};
use crate::raw::Handle;
use crate::world::{CM_TRIES, World};

/// The bytes of private data in each packet on InfiniBand and RoCE. Shorter data arrives padded to
/// this length.
pub(super) const REQUEST_BYTES: usize = 56;
pub(super) const REPLY_BYTES: usize = 196;
pub(super) const REJECT_BYTES: usize = 148;

/// The reasons for a rejection, from the InfiniBand specification.
pub(super) const REJECT_TIMEOUT: i32 = 4;
const REJECT_INVALID_SERVICE_ID: i32 = 8;
pub(super) const REJECT_CONSUMER_DEFINED: i32 = 28;

/// How long a packet takes. The upper end lets several data packets overtake it.
const LATENCY_MICROS: std::ops::Range<u64> = 0..600;
/// The time until `TIMEWAIT_EXIT`. It is far shorter than on a real link, so that tests see the
/// event.
const TIME_WAIT: Duration = Duration::from_millis(20);

pub(super) fn rejection(status: i32) -> Packet {
    Packet::Reject(
        status,
        ConnParam { private_data: vec![0; REJECT_BYTES], ..ConnParam::default() },
    )
}

impl World {
    /// Moves an id to `state`, in which it waits for an answer until the fabric's `cm_timeout`.
    pub(super) fn await_answer(&mut self, handle: Handle, state: CmState) {
        let deadline = Instant::now() + self.fabric_of(self.card_of(handle)).cm_timeout;
        self.ids[handle].state = state;
        self.ids[handle].deadline = Some(deadline);
        self.set_timer(handle, deadline);
    }

    /// Closes an id, and starts its time-wait state.
    pub(super) fn close(&mut self, handle: Handle) {
        let id = &mut self.ids[handle];
        id.state = CmState::Closed;
        id.deadline = None;
        let time = Instant::now() + TIME_WAIT;
        id.packets = [(time, Packet::TimeWaitOver)].into();
        self.set_timer(handle, time);
    }

    pub(super) fn send_to_peer(&mut self, handle: Handle, packet: Packet, delay: Duration) {
        if let Some(peer) = self.ids[handle].peer {
            self.send_to(peer, packet, delay);
        }
    }

    pub(super) fn send_to(&mut self, handle: Handle, packet: Packet, mut delay: Duration) {
        let fabric = self.fabric_of(self.card_of(handle));
        if fabric.timing == Timing::Seeded && fabric.random.bool() {
            delay += Duration::from_micros(fabric.random.u64(LATENCY_MICROS));
        }
        self.ids[handle].packets.push_back((Instant::now() + delay, packet));
        self.process_packets(handle);
    }

    /// Receives the packets that have arrived, and times out if an answer is overdue.
    pub(super) fn process_packets(&mut self, handle: Handle) {
        let now = Instant::now();
        loop {
            let id = &self.ids[handle];
            let ends = id.card_port.zip(id.remote);
            let is_path_up = ends.is_some_and(|(local_port, (remote_port, _))| {
                self.link_is_up(local_port) && self.link_is_up(remote_port)
            });
            if !is_path_up {
                break;
            }
            let Some(&(time, _)) = id.packets.front() else { break };
            if time > now {
                self.set_timer(handle, time);
                break;
            }
            let (_, packet) = self.ids[handle].packets.pop_front().expect("just seen");
            self.receive(handle, packet);
        }
        match self.ids[handle].deadline {
            Some(deadline) if deadline > now => self.set_timer(handle, deadline),
            Some(_) => {
                let id = &mut self.ids[handle];
                let kind = match id.state {
                    CmState::DisconnectSent => RDMA_CM_EVENT_DISCONNECTED,
                    _ => RDMA_CM_EVENT_UNREACHABLE,
                };
                id.state = CmState::Closed;
                id.deadline = None;
                self.push_cm_event(handle, kind, -libc::ETIMEDOUT, ConnParam::default());
            }
            None => {}
        }
    }

    /// The connection manager's state machine: applies one packet to an id.
    pub(super) fn receive(&mut self, handle: Handle, packet: Packet) {
        use CmState::*;
        let no_param = ConnParam::default();
        let (state, kind, status, conn_param) = match (packet, self.ids[handle].state) {
            (Packet::Request, RequestSent) => return self.find_listener(handle),
            (Packet::Reply(conn_param), RequestSent) => {
                (ReplyReceived, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, conn_param)
            }
            (Packet::ReadyToUse, ReplySent) => {
                (Established, RDMA_CM_EVENT_ESTABLISHED, 0, no_param)
            }
            // An id gets no event before it is accepted. The accept then fails.
            (Packet::Reject(..), RequestReceived) => {
                self.ids[handle].state = Closed;
                return;
            }
            (
                Packet::Reject(status, conn_param),
                RequestSent | ReplyReceived | ReplySent | Established | DisconnectSent,
            ) => (Closed, RDMA_CM_EVENT_REJECTED, status, conn_param),
            (Packet::DisconnectRequest, ReplyReceived | ReplySent | Established) => {
                (DisconnectReceived, RDMA_CM_EVENT_DISCONNECTED, 0, no_param)
            }
            (Packet::DisconnectRequest | Packet::DisconnectReply, DisconnectSent) => {
                self.close(handle);
                (Closed, RDMA_CM_EVENT_DISCONNECTED, 0, no_param)
            }
            (Packet::TimeWaitOver, Closed) => (Closed, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, no_param),
            _ => return,
        };
        self.ids[handle].state = state;
        self.ids[handle].deadline = None;
        self.push_cm_event(handle, kind, status, conn_param);
    }

    /// Delivers the request of `client` to the listener at its target address.
    fn find_listener(&mut self, client: Handle) {
        let id = &self.ids[client];
        let (Some(local_port), Some(source), Some((remote_port, target))) =
            (id.card_port, id.local, id.remote)
        else {
            return;
        };
        let card = &self.cards[remote_port.card];
        // A removed card, or one without this RoCE version, never sees the packet.
        if card.cm_context.is_none()
            || card.gid_for(remote_port.port, target.ip(), id.gid_type).is_none()
        {
            return;
        }
        let request = id.request.clone();
        let route_tos = id.route_tos;
        let gid_type = id.gid_type;
        let listener = self.ids_bound_to(target.port()).find(|&handle| {
            self.ids[handle].state == CmState::Listening && self.ids[handle].covers(target)
        });
        let Some(owner) = listener else {
            return self.receive(client, rejection(REJECT_INVALID_SERVICE_ID));
        };
        let listener = &self.ids[owner];
        let channel = listener.channel;
        let user_context = get!(listener.c_struct, context) as usize;
        let unread =
            self.event_channels[channel].events.iter().filter(|event| event.owner == owner).count();
        if unread >= listener.backlog {
            // The request is dropped silently, and the client sends it again later.
            let resend_time =
                Instant::now() + self.fabric_of(remote_port.card).cm_timeout / CM_TRIES;
            return self.ids[client].packets.push_back((resend_time, Packet::Request));
        }

        let handle = self.new_id(channel, user_context);
        let id = &mut self.ids[handle];
        id.state = CmState::RequestReceived;
        id.is_passive = true;
        id.peer = Some(client);
        id.local = Some(target);
        id.remote = Some((local_port, source));
        id.request = request.clone();
        id.route_tos = route_tos;
        id.gid_type = gid_type;
        self.attach(handle, remote_port);
        self.ids[client].peer = Some(handle);
        let event = Event {
            id: handle,
            owner,
            kind: RDMA_CM_EVENT_CONNECT_REQUEST,
            status: 0,
            conn_param: request,
        };
        self.event_channels[channel].events.push(event);
    }
}
