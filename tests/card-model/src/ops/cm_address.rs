//! Binding and listening, and resolving addresses and routes.

use std::net::SocketAddr;

use ringway_verbs_sys::*;

use crate::objects::cm::{CmState, ConnParam, Id, is_wildcard};
use crate::objects::device::CardPort;
use crate::objects::table::ObjectKind;
use crate::raw::{Handle, VerbResult, c_address};
use crate::world::World;

/// Linux's default range of local ports.
const LOCAL_PORTS: std::ops::Range<u16> = 32768..61000;

/// The default of `net.rdma_ucm.max_backlog`.
const MAX_BACKLOG: usize = 1024;

impl World {
    /// Attaches an id to a card's port, and thereby to a fabric and to librdmacm's context.
    pub(super) fn attach(&mut self, handle: Handle, card_port: CardPort) {
        let card = &self.cards[card_port.card];
        let context = card.cm_context.expect("places are found on present cards");
        self.contexts[context].ref_count += 1;
        self.registry[handle].context = Some(context);
        self.registry[handle].fabric = Some(card.fabric);
        self.ids[handle].card_port = Some(card_port);
        if !self.ids[handle].is_passive {
            self.set_channel(handle, self.ids[handle].channel);
        }
    }

    /// Copies an id's addresses, device and GIDs into its `rdma_cm_id`.
    pub(super) fn update_c_struct(&mut self, handle: Handle) {
        let id = &self.ids[handle];
        if let Some(local) = id.local {
            set!(id.c_struct, route.addr.src_storage = c_address(local));
        }
        if let Some((_, remote)) = id.remote {
            set!(id.c_struct, route.addr.dst_storage = c_address(remote));
        }
        if let Some(card_port) = id.card_port {
            set!(id.c_struct, verbs = self.context_of(handle) as _);
            set!(id.c_struct, port_num = card_port.port);
            set!(id.c_struct, route.addr.addr.ibaddr.pkey = 0xffff);
            if let Some(own) = self.gid_of_id(handle) {
                set!(id.c_struct, route.addr.addr.ibaddr.sgid = own.gid);
            }
        }
        if let Some((remote_port, address)) = id.remote
            && let Some(entry) =
                self.cards[remote_port.card].gid_for(remote_port.port, address.ip(), id.gid_type)
        {
            set!(id.c_struct, route.addr.addr.ibaddr.dgid = entry.gid);
        }
    }

    pub(super) fn gid_of_id(&self, handle: Handle) -> Option<ibv_gid_entry> {
        let id = &self.ids[handle];
        self.cards[id.card_port?.card].gid_for(id.card_port?.port, id.local?.ip(), id.gid_type)
    }

    /// Starts a verb whose address, if it is a card's, says which fabric it counts against.
    fn begin_verb_with_address(
        &mut self,
        verb: &'static str,
        handle: Handle,
        address: SocketAddr,
    ) -> VerbResult {
        self.check(verb, handle, ObjectKind::Id)?;
        let addressed =
            self.port_with_address(address.ip()).map(|card_port| self.cards[card_port.card].fabric);
        self.count_call(addressed.or(self.registry[handle].fabric), verb)?;
        self.check_device_present(handle)
    }

    pub(crate) fn bind_addr(&mut self, handle: Handle, address: SocketAddr) -> VerbResult {
        self.begin_verb_with_address("rdma_bind_addr", handle, address)?;
        if self.ids[handle].state != CmState::Idle {
            return Err(libc::EINVAL);
        }
        self.bind(handle, address)?;
        self.update_c_struct(handle);
        Ok(())
    }

    fn bind(&mut self, handle: Handle, mut address: SocketAddr) -> VerbResult {
        let card_port = self.port_with_address(address.ip());
        if card_port.is_none() && !is_wildcard(address.ip()) {
            // The interface of a removed card is still there.
            let known =
                self.cards.iter().any(|card| card.addresses.as_flattened().contains(&address.ip()));
            return Err(if known { libc::ENODEV } else { libc::EADDRNOTAVAIL });
        }
        if address.port() == 0 {
            address.set_port(self.free_port()?);
        }
        let old_address = self.ids[handle].local.replace(address);
        let this = &self.ids[handle];
        let clashes = |other: &Id| {
            other.covers(address)
                || (!other.is_passive && other.local.is_some_and(|local| this.covers(local)))
        };
        let mut bound =
            Vec::from_iter(self.ids_bound_to(address.port()).filter(|&other| other != handle));
        if bound.iter().any(|&other| clashes(&self.ids[other])) {
            self.ids[handle].local = old_address;
            return Err(libc::EADDRINUSE);
        }
        bound.push(handle);
        self.bound_ids.insert(address.port(), bound);
        self.ids[handle].state = CmState::Bound;
        if let Some(card_port) = card_port {
            self.ids[handle].gid_type = self.port_at(card_port).default_gid_type();
            self.attach(handle, card_port);
        }
        Ok(())
    }

    /// The live ids that hold a port number. Those that a listener has accepted do not count.
    pub(super) fn ids_bound_to(&self, port: u16) -> impl Iterator<Item = Handle> {
        let is_bound =
            move |id: &Id| !id.is_passive && id.local.is_some_and(|local| local.port() == port);
        let candidates = self.bound_ids.get(&port).into_iter().flatten().copied();
        candidates.filter(move |handle| self.ids.0.get(handle).is_some_and(is_bound))
    }

    fn free_port(&mut self) -> VerbResult<u16> {
        for _ in LOCAL_PORTS {
            self.last_port_offset = (self.last_port_offset + 1) % LOCAL_PORTS.len() as u16;
            let port = LOCAL_PORTS.start + self.last_port_offset;
            if self.ids_bound_to(port).next().is_none() {
                return Ok(port);
            }
        }
        Err(libc::EADDRNOTAVAIL)
    }

    pub(crate) fn listen(&mut self, handle: Handle, backlog: i32) -> VerbResult {
        self.begin_kernel_verb("rdma_listen", handle, ObjectKind::Id)?;
        let id = &mut self.ids[handle];
        if id.state != CmState::Bound {
            return Err(libc::EINVAL);
        }
        id.state = CmState::Listening;
        id.backlog = if backlog > 0 { MAX_BACKLOG.min(backlog as usize) } else { MAX_BACKLOG };
        Ok(())
    }

    pub(crate) fn resolve_addr(
        &mut self,
        handle: Handle,
        source: Option<SocketAddr>,
        target: SocketAddr,
    ) -> VerbResult {
        self.begin_verb_with_address("rdma_resolve_addr", handle, target)?;
        match (self.ids[handle].state, source) {
            (CmState::Idle, Some(source)) => self.bind(handle, source)?,
            (CmState::Idle | CmState::Bound, _) => {}
            _ => return Err(libc::EINVAL),
        }
        let local = self.ids[handle].local;
        if local.is_some_and(|local| local.is_ipv4() != target.is_ipv4()) {
            return Err(libc::EINVAL);
        }
        let remote_port = self.port_with_address(target.ip());
        if let (None, Some(remote_port)) = (self.ids[handle].card_port, remote_port) {
            let fabric = self.cards[remote_port.card].fabric;
            let other = self
                .present_cards()
                .find(|(index, card)| card.fabric == fabric && *index != remote_port.card);
            let card = other.map_or(&self.cards[remote_port.card], |(_, card)| card);
            let ip = card.addresses[0][usize::from(target.ip().to_canonical().is_ipv6())];
            self.bind(handle, SocketAddr::new(ip, local.map_or(0, |local| local.port())))?;
        }
        let same_fabric = |local_port: CardPort, remote_port: CardPort| {
            self.cards[local_port.card].fabric == self.cards[remote_port.card].fabric
        };
        let status = match (self.ids[handle].card_port, remote_port) {
            (None, _) => -libc::ENODEV,
            (Some(local_port), _) if self.port_at(local_port).state != IBV_PORT_ACTIVE => {
                -libc::ENETUNREACH
            }
            (Some(_), _) if self.gid_of_id(handle).is_none() => -libc::ENODEV,
            (Some(local_port), Some(remote_port)) if same_fabric(local_port, remote_port) => {
                self.ids[handle].remote = Some((remote_port, target));
                self.ids[handle].state = CmState::Resolving;
                0
            }
            _ => -libc::ETIMEDOUT,
        };
        let kind = if status == 0 { RDMA_CM_EVENT_ADDR_RESOLVED } else { RDMA_CM_EVENT_ADDR_ERROR };
        self.push_cm_event(handle, kind, status, ConnParam::default());
        Ok(())
    }

    pub(crate) fn is_route_call_blocked(&self, handle: Handle) -> bool {
        let fabric = self.registry.0.get(&handle).and_then(|entry| entry.fabric);
        fabric.is_some_and(|fabric| self.fabrics[fabric].blocks_route_calls)
    }

    pub(crate) fn resolve_route(&mut self, handle: Handle) -> VerbResult {
        self.begin_kernel_verb("rdma_resolve_route", handle, ObjectKind::Id)?;
        let id = &mut self.ids[handle];
        let card_port =
            id.card_port.filter(|_| id.state == CmState::AddressResolved).ok_or(libc::EINVAL)?;
        id.route_tos = id.tos;
        let port = self.port_at(card_port);
        // On InfiniBand the subnet administrator supplies the route.
        if port.is_ethernet() || port.sm_lid != 0 {
            self.ids[handle].state = CmState::Resolving;
            self.push_cm_event(handle, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, ConnParam::default());
        } else {
            self.push_cm_event(
                handle,
                RDMA_CM_EVENT_ROUTE_ERROR,
                -libc::ETIMEDOUT,
                ConnParam::default(),
            );
        }
        Ok(())
    }
}
