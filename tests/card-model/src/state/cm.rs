//! The connection manager's channels, ids, addresses and events.
//!
//! As in librdmacm, what an event means for an id's public fields and its QP takes effect only
//! when the event is fetched.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use ringway_verbs_sys::*;

use super::device::Place;
use super::handshake::{Offer, Packet};
use super::{Kind, Outcome, World};
use crate::Rule;
use crate::mailbox::{Fetched, Mailbox};
use crate::raw::{Key, Shared, c_address};

/// Linux's default range of local ports.
const LOCAL_PORTS: std::ops::Range<u16> = 32768..61000;
/// The default of `net.rdma_ucm.max_backlog`.
const MAX_BACKLOG: usize = 1024;
/// About what the kernel picks on RoCE: 0.54 s.
const DEFAULT_ACK_TIMEOUT: u8 = 17;

thread_local! {
    /// The fabric of the connect request that this thread has just fetched.
    static ANSWERING: Cell<Option<usize>> = const { Cell::new(None) };
}

pub(super) struct EventChannel {
    c: Shared<rdma_event_channel>,
    pub(super) events: Mailbox<Event>,
}

pub(super) struct Event {
    pub(super) id: Key,
    /// The id that it counts against: the listener, for a connect request.
    pub(super) owner: Key,
    pub(super) kind: u32,
    pub(super) status: i32,
    /// What the peer sent.
    pub(super) offer: Offer,
}

pub(super) struct FetchedEvent {
    c: Shared<rdma_cm_event>,
    owner: Key,
    private_data: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    Bound,
    Listening,
    Resolving,
    AddressResolved,
    RouteResolved,
    /// The request is out.
    Connecting,
    /// The reply has come, and its event has not been fetched.
    Answered,
    /// Made by a request, and neither accepted nor rejected.
    Requested,
    Accepted,
    Connected,
    /// It has asked to disconnect.
    Leaving,
    /// The peer has asked to disconnect.
    Left,
    Closed,
}

pub(super) struct Id {
    pub(super) c: Shared<rdma_cm_id>,
    pub(super) channel: Key,
    pub(super) stage: Stage,
    pub(super) place: Option<Place>,
    pub(super) local: Option<SocketAddr>,
    pub(super) remote: Option<(Place, SocketAddr)>,
    /// Its port is its listener's.
    pub(super) incoming: bool,
    pub(super) qp: Option<Key>,
    pub(super) peer: Option<Key>,
    pub(super) backlog: usize,
    pub(super) v6_only: bool,
    /// The traffic class asked for, and the one in force when the route was resolved.
    pub(super) tos: u8,
    pub(super) route_tos: u8,
    pub(super) gid_type: u32,
    pub(super) ack_timeout: u8,
    /// The connect request, on both sides.
    pub(super) request: Offer,
    /// Packets on their way here, each with its time of arrival.
    pub(super) inbox: VecDeque<(Instant, Packet)>,
    /// When it gives up waiting for an answer.
    pub(super) deadline: Option<Instant>,
}

impl Id {
    /// Whether it is bound to a port and address that cover `address`.
    pub(super) fn covers(&self, address: SocketAddr) -> bool {
        let bound = self.local.filter(|local| !self.incoming && local.port() == address.port());
        bound.is_some_and(|local| match local.ip() {
            ip if !is_wildcard(ip) => ip.to_canonical() == address.ip().to_canonical(),
            IpAddr::V4(_) => address.is_ipv4(),
            IpAddr::V6(_) => address.is_ipv6() || !self.v6_only,
        })
    }
}

/// The kernel takes a bind to loopback for a wildcard.
fn is_wildcard(ip: IpAddr) -> bool {
    ip.is_unspecified() || ip.is_loopback()
}

impl World {
    pub(crate) fn create_event_channel(&mut self) -> Outcome<Key> {
        let fabric = ANSWERING.take().filter(|&f| !self.fabrics[f].retired).or(self.own_fabric());
        self.count(fabric, "rdma_create_event_channel")?;
        self.present_cards().next().ok_or(libc::ENODEV)?;
        let events = Mailbox::new()?;
        let c = Shared::new(rdma_event_channel { fd: events.fd() });
        self.register(c.key(), Kind::EventChannel, fabric);
        Ok(self.event_channels.add(c.key(), EventChannel { c, events }))
    }

    pub(crate) fn destroy_event_channel(&mut self, key: Key) -> Outcome {
        self.check("rdma_destroy_event_channel", key, Kind::EventChannel)?;
        if self.ids.any(|id| id.channel == key) {
            let detail = "rdma_destroy_event_channel before its ids";
            return self.refuse(key, Rule::DestroyOrder, libc::EBUSY, detail);
        }
        let channel = self.event_channels.take(key);
        self.bury(key, channel.c);
        Ok(())
    }

    pub(crate) fn create_id(&mut self, channel: Key, user: usize, space: u32) -> Outcome<Key> {
        if channel == 0 || space != RDMA_PS_TCP {
            let detail = "only ids with a channel, in RDMA_PS_TCP";
            return self.refuse(channel, Rule::Unsupported, libc::EINVAL, detail);
        }
        self.begin("rdma_create_id", channel, Kind::EventChannel)?;
        Ok(self.new_id(channel, user))
    }

    pub(super) fn new_id(&mut self, channel: Key, user: usize) -> Key {
        let c = Shared::new(rdma_cm_id {
            channel: channel as _,
            context: user as _,
            ps: RDMA_PS_TCP,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        });
        self.register(c.key(), Kind::Id, self.own_fabric().or(self.registry[channel].fabric));
        let id = Id {
            c,
            channel,
            stage: Stage::Idle,
            place: None,
            local: None,
            remote: None,
            incoming: false,
            qp: None,
            peer: None,
            backlog: 0,
            v6_only: false,
            tos: 0,
            route_tos: 0,
            gid_type: 0,
            ack_timeout: DEFAULT_ACK_TIMEOUT,
            request: Offer::default(),
            inbox: VecDeque::new(),
            deadline: None,
        };
        self.ids.add(id.c.key(), id)
    }

    pub(crate) fn destroy_id(&mut self, key: Key) -> Outcome {
        self.begin("rdma_destroy_id", key, Kind::Id)?;
        self.expect_acked("rdma_destroy_id", key);
        if self.ids[key].qp.is_some() {
            self.violate(key, Rule::DestroyOrder, "rdma_destroy_id before its QP");
        }
        self.discard_id(key);
        Ok(())
    }

    fn discard_id(&mut self, key: Key) {
        self.hang_up(key);
        let id = self.ids.take(key);
        let unread = self.event_channels[id.channel].events.extract(|event| event.owner == key);
        unread
            .into_iter()
            .filter(|event| event.id != key)
            .for_each(|event| self.discard_id(event.id));
        if let Some(context) = self.registry[key].context {
            self.release_context(context);
        }
        self.bury(key, id.c);
    }

    pub(crate) fn migrate_id(&mut self, key: Key, to: Key) -> Outcome {
        self.begin("rdma_migrate_id", key, Kind::Id)?;
        self.check("rdma_migrate_id", to, Kind::EventChannel)?;
        self.expect_acked("rdma_migrate_id", key);
        let from = self.ids[key].channel;
        self.set_channel(key, to);
        for event in self.event_channels[from].events.extract(|event| event.owner == key) {
            self.set_channel(event.id, to);
            self.event_channels[to].events.push(event);
        }
        Ok(())
    }

    /// A channel that belongs to no fabric yet joins that of its id.
    fn set_channel(&mut self, key: Key, channel: Key) {
        self.ids[key].channel = channel;
        set!(self.ids[key].c, channel = channel as _);
        self.registry[channel].fabric = self.registry[channel].fabric.or(self.registry[key].fabric);
    }

    pub(crate) fn set_option(&mut self, key: Key, level: i32, name: i32, value: &[u8]) -> Outcome {
        self.begin_on_device("rdma_set_option", key, Kind::Id)?;
        let id = &mut self.ids[key];
        match (level, name, value) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[tos]) => id.tos = tos,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[exponent @ 0..32]) => {
                id.ack_timeout = exponent
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) if id.stage == Stage::Idle => {
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, [_, _, _, _])
                if matches!(id.stage, Stage::Idle | Stage::Bound) =>
            {
                id.v6_only = value != [0; 4];
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => {
                return Err(libc::EINVAL);
            }
            _ => return Err(libc::ENOSYS),
        }
        Ok(())
    }

    /// Ties an id to a port, and so to a fabric and to librdmacm's context.
    pub(super) fn attach(&mut self, key: Key, place: Place) {
        let card = &self.cards[place.card];
        let context = card.shared_context.expect("places are found on present cards");
        self.contexts[context].holders += 1;
        self.registry[key].context = Some(context);
        self.registry[key].fabric = Some(card.fabric);
        self.ids[key].place = Some(place);
        if !self.ids[key].incoming {
            self.set_channel(key, self.ids[key].channel);
        }
    }

    /// Fills in the public fields that say where an id is.
    fn publish(&mut self, key: Key) {
        let id = &self.ids[key];
        if let Some(local) = id.local {
            set!(id.c, route.addr.src_storage = c_address(local));
        }
        if let Some((_, remote)) = id.remote {
            set!(id.c, route.addr.dst_storage = c_address(remote));
        }
        if let Some(place) = id.place {
            set!(id.c, verbs = self.context_of(key) as _);
            set!(id.c, port_num = place.port);
            set!(id.c, route.addr.addr.ibaddr.pkey = 0xffff);
            if let Some(own) = self.gid_of_id(key) {
                set!(id.c, route.addr.addr.ibaddr.sgid = own.gid);
            }
        }
        let far = id
            .remote
            .and_then(|(at, to)| self.cards[at.card].gid_for(at.port, to.ip(), id.gid_type));
        if let Some(far) = far {
            set!(id.c, route.addr.addr.ibaddr.dgid = far.gid);
        }
    }

    pub(super) fn gid_of_id(&self, key: Key) -> Option<ibv_gid_entry> {
        let id = &self.ids[key];
        self.cards[id.place?.card].gid_for(id.place?.port, id.local?.ip(), id.gid_type)
    }

    /// Starts a verb whose address, if it is a card's, says which fabric it counts against.
    fn begin_towards(&mut self, verb: &'static str, key: Key, address: SocketAddr) -> Outcome {
        self.check(verb, key, Kind::Id)?;
        let addressed = self.place_of(address.ip()).map(|place| self.cards[place.card].fabric);
        self.count(addressed.or(self.registry[key].fabric), verb)?;
        self.device_present(key)
    }

    pub(crate) fn bind_addr(&mut self, key: Key, address: SocketAddr) -> Outcome {
        self.begin_towards("rdma_bind_addr", key, address)?;
        if self.ids[key].stage != Stage::Idle {
            return Err(libc::EINVAL);
        }
        self.bind(key, address)?;
        self.publish(key);
        Ok(())
    }

    fn bind(&mut self, key: Key, mut address: SocketAddr) -> Outcome {
        let place = self.place_of(address.ip());
        if place.is_none() && !is_wildcard(address.ip()) {
            // The interface of a removed card is still there.
            let known =
                self.cards.iter().any(|card| card.addresses.as_flattened().contains(&address.ip()));
            return Err(if known { libc::ENODEV } else { libc::EADDRNOTAVAIL });
        }
        if address.port() == 0 {
            address.set_port(self.free_port()?);
        }
        let before = self.ids[key].local.replace(address);
        let this = &self.ids[key];
        let clashes = |other: &Id| {
            other.covers(address)
                || (!other.incoming && other.local.is_some_and(|a| this.covers(a)))
        };
        if self.ids.any(|other| other.c.key() != key && clashes(other)) {
            self.ids[key].local = before;
            return Err(libc::EADDRINUSE);
        }
        self.ids[key].stage = Stage::Bound;
        if let Some(place) = place {
            self.ids[key].gid_type = self.port_at(place).default_gid_type();
            self.attach(key, place);
        }
        Ok(())
    }

    fn free_port(&mut self) -> Outcome<u16> {
        for _ in LOCAL_PORTS {
            self.ports_made = (self.ports_made + 1) % LOCAL_PORTS.len() as u16;
            let port = LOCAL_PORTS.start + self.ports_made;
            if !self.ids.any(|id| id.local.is_some_and(|local| local.port() == port)) {
                return Ok(port);
            }
        }
        Err(libc::EADDRNOTAVAIL)
    }

    pub(crate) fn listen(&mut self, key: Key, backlog: i32) -> Outcome {
        self.begin_on_device("rdma_listen", key, Kind::Id)?;
        let id = &mut self.ids[key];
        if id.stage != Stage::Bound {
            return Err(libc::EINVAL);
        }
        id.stage = Stage::Listening;
        id.backlog = if backlog > 0 { MAX_BACKLOG.min(backlog as usize) } else { MAX_BACKLOG };
        Ok(())
    }

    pub(crate) fn resolve_addr(
        &mut self,
        key: Key,
        source: Option<SocketAddr>,
        target: SocketAddr,
    ) -> Outcome {
        self.begin_towards("rdma_resolve_addr", key, target)?;
        match (self.ids[key].stage, source) {
            (Stage::Idle, Some(source)) => self.bind(key, source)?,
            (Stage::Idle | Stage::Bound, _) => {}
            _ => return Err(libc::EINVAL),
        }
        let local = self.ids[key].local;
        if local.is_some_and(|local| local.is_ipv4() != target.is_ipv4()) {
            return Err(libc::EINVAL);
        }
        let far = self.place_of(target.ip());
        if let (None, Some(far)) = (self.ids[key].place, far) {
            let fabric = self.cards[far.card].fabric;
            let other = self
                .present_cards()
                .find(|(index, card)| card.fabric == fabric && *index != far.card);
            let card = other.map_or(&self.cards[far.card], |(_, card)| card);
            let ip = card.addresses[0][usize::from(target.ip().to_canonical().is_ipv6())];
            self.bind(key, SocketAddr::new(ip, local.map_or(0, |local| local.port())))?;
        }
        let same_fabric =
            |near: Place, far: Place| self.cards[near.card].fabric == self.cards[far.card].fabric;
        let status = match (self.ids[key].place, far) {
            (None, _) => -libc::ENODEV,
            (Some(near), _) if self.port_at(near).state != IBV_PORT_ACTIVE => -libc::ENETUNREACH,
            (Some(_), _) if self.gid_of_id(key).is_none() => -libc::ENODEV,
            (Some(near), Some(far)) if same_fabric(near, far) => {
                self.ids[key].remote = Some((far, target));
                self.ids[key].stage = Stage::Resolving;
                0
            }
            _ => -libc::ETIMEDOUT,
        };
        let kind = if status == 0 { RDMA_CM_EVENT_ADDR_RESOLVED } else { RDMA_CM_EVENT_ADDR_ERROR };
        self.report(key, kind, status, Offer::default());
        Ok(())
    }

    pub(crate) fn resolve_route(&mut self, key: Key) -> Outcome {
        self.begin_on_device("rdma_resolve_route", key, Kind::Id)?;
        let id = &mut self.ids[key];
        let place = id.place.filter(|_| id.stage == Stage::AddressResolved).ok_or(libc::EINVAL)?;
        id.route_tos = id.tos;
        let port = self.port_at(place);
        // On InfiniBand the subnet administrator supplies the route.
        if port.is_ethernet() || port.sm_lid != 0 {
            self.ids[key].stage = Stage::Resolving;
            self.report(key, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, Offer::default());
        } else {
            self.report(key, RDMA_CM_EVENT_ROUTE_ERROR, -libc::ETIMEDOUT, Offer::default());
        }
        Ok(())
    }

    pub(super) fn report(&mut self, id: Key, kind: u32, status: i32, offer: Offer) {
        let channel = self.ids[id].channel;
        self.event_channels[channel].events.push(Event { id, owner: id, kind, status, offer });
    }

    pub(crate) fn fetch_cm_event(&mut self, channel: Key) -> Outcome<Fetched<Key>> {
        self.begin("rdma_get_cm_event", channel, Kind::EventChannel)?;
        let events = &mut self.event_channels[channel].events;
        let Some(mut event) = events.pop() else { return Ok(Fetched::Empty(events.fd())) };
        let (key, owner) = (event.id, event.owner);
        let resolving = self.ids[key].stage == Stage::Resolving;
        match event.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED if resolving => {
                self.ids[key].stage = Stage::AddressResolved
            }
            RDMA_CM_EVENT_ROUTE_RESOLVED if resolving => self.ids[key].stage = Stage::RouteResolved,
            RDMA_CM_EVENT_CONNECT_REQUEST => ANSWERING.set(self.registry[key].fabric),
            RDMA_CM_EVENT_CONNECT_RESPONSE => (event.kind, event.status) = self.take_reply(key),
            RDMA_CM_EVENT_REJECTED => {
                self.ids[key].qp.into_iter().for_each(|qp| self.move_to_error(qp))
            }
            _ => {}
        }
        if matches!(event.kind, RDMA_CM_EVENT_ADDR_RESOLVED | RDMA_CM_EVENT_CONNECT_REQUEST) {
            self.publish(key);
        }
        let c = Shared::new(rdma_cm_event {
            id: key as _,
            listen_id: if owner == key { 0 } else { owner } as _,
            event: event.kind,
            status: event.status,
            ..Default::default()
        });
        set!(c, param.conn = event.offer.as_seen_by_peer());
        self.register(c.key(), Kind::CmEvent, self.registry[key].fabric);
        self.note_fetched(owner);
        let fetched = FetchedEvent { c, owner, private_data: event.offer.private_data };
        Ok(Fetched::Event(self.cm_events.add(fetched.c.key(), fetched)))
    }

    pub(crate) fn ack_cm_event(&mut self, key: Key) -> Outcome {
        self.check("rdma_ack_cm_event", key, Kind::CmEvent)?;
        let mut event = self.cm_events.take(key);
        self.note_acked(event.owner);
        // The real ones are freed now, so whoever reads on must not find them intact.
        event.private_data.fill(0xdd);
        set!(event.c, event = u32::MAX);
        set!(event.c, id = std::ptr::null_mut());
        self.bury(key, event);
        Ok(())
    }
}
