//! Cards, their ports, and the contexts that are open on them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ringway_verbs_sys::*;

use super::{Kind, Outcome, World};
use crate::mailbox::{Fetched, Mailbox};
use crate::profile::gid_of;
use crate::raw::{Key, Shared, c_text};
use crate::{Counters, Port, Profile, Rule, entry};

pub(crate) struct CardState {
    pub(crate) fabric: usize,
    pub(crate) name: String,
    pub(crate) addresses: Vec<[IpAddr; 2]>,
    pub(crate) counters: Counters,
    pub(crate) lock_limit: usize,
    pub(crate) pinned: usize,
    pub(crate) silent: bool,
    pub(crate) keys_lost: bool,
    pub(super) profile: Profile,
    /// librdmacm's context, while the card is plugged in.
    pub(super) shared_context: Option<Key>,
    guid: u64,
    /// One for each time that it was plugged in.
    devices: Vec<Shared<ibv_device>>,
}

/// A port of a card.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) card: usize,
    pub(super) port: u8,
}

pub(super) struct Context {
    c: Shared<ibv_context>,
    pub(super) card: usize,
    /// It is librdmacm's.
    pub(super) shared: bool,
    pub(super) removed: bool,
    pub(super) closed: bool,
    /// librdmacm has seen that the device is gone.
    missed: bool,
    /// The ids and lists that keep a shared context open.
    pub(super) holders: usize,
    /// Each event's type, and its QP, CQ or port number.
    events: Option<Mailbox<(u32, usize)>>,
}

/// A null-terminated array of devices or of shared contexts.
pub(super) struct List(Vec<Key>);

impl CardState {
    pub(crate) fn port(&self, number: u8) -> &Port {
        &self.profile.ports[usize::from(number) - 1]
    }

    fn gids(&self, port: u8) -> Vec<ibv_gid_entry> {
        self.port(port).gids(port, self.guid, self.addresses[usize::from(port) - 1])
    }

    /// The entry that a connection of this type from this address uses.
    pub(super) fn gid_for(
        &self,
        port: u8,
        address: IpAddr,
        gid_type: u32,
    ) -> Option<ibv_gid_entry> {
        let fits = |gid| gid_type == IBV_GID_TYPE_IB || gid == gid_of(address);
        self.gids(port).into_iter().find(|entry| entry.gid_type == gid_type && fits(entry.gid))
    }

    fn checked_port(&self, number: u32) -> Outcome<&Port> {
        self.profile.ports.get((number as usize).wrapping_sub(1)).ok_or(libc::EINVAL)
    }
}

impl World {
    pub(crate) fn add_card(&mut self, fabric: usize, profile: Profile) -> usize {
        let card = self.cards.len();
        let addresses = profile.ports.iter().map(|_| self.new_addresses()).collect();
        self.cards.push(CardState {
            fabric,
            name: format!("{}_{card}", profile.driver),
            addresses,
            counters: Counters::default(),
            lock_limit: usize::MAX,
            pinned: 0,
            silent: false,
            keys_lost: false,
            profile,
            shared_context: None,
            // Locally administered, with room below for the ports' numbers.
            guid: 0x0200_0000_0000_0000 | (card as u64 + 1) << 8,
            devices: Vec::new(),
        });
        self.plug_in(card);
        card
    }

    /// From the ranges set aside for benchmarks (198.18.0.0/15) and documentation (2001:db8::/32).
    fn new_addresses(&mut self) -> [IpAddr; 2] {
        self.addresses_made += 1;
        let n = self.addresses_made;
        assert!(n < 1 << 17, "the model has run out of addresses");
        let v4 = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + n);
        [v4.into(), Ipv6Addr::from_bits(0x2001_0db8_ca4d << 80 | u128::from(n)).into()]
    }

    pub(crate) fn plug_in(&mut self, index: usize) {
        let card = &mut self.cards[index];
        assert!(card.shared_context.is_none(), "the card has not been removed");
        let (name, class) = (&card.name, card.profile.sysfs.join("class"));
        card.devices.push(Shared::new(ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_text(name),
            dev_name: c_text(&format!("uverbs{index}")),
            dev_path: c_text(&format!("{}/infiniband_verbs/uverbs{index}", class.display())),
            ibdev_path: c_text(&format!("{}/infiniband/{name}", class.display())),
            ..Default::default()
        }));
        let context = self.new_context(index, true).expect("a descriptor for the card");
        self.cards[index].shared_context = Some(context);
    }

    pub(crate) fn remove_card(&mut self, card: usize) {
        self.cards[card].shared_context.as_ref().expect("the card is already removed");
        // First, while the link still carries their farewells.
        self.on_card(&self.ids, card).into_iter().for_each(|id| self.lose_device(id));
        self.on_card(&self.qps, card).into_iter().for_each(|qp| self.unplug_qp(qp));
        self.raise_on_card(card, 0, IBV_EVENT_DEVICE_FATAL);
        for context in self.on_card(&self.contexts, card) {
            self.contexts[context].removed = true;
        }
        // The kernel wakes whoever waits on a channel, to be told EIO.
        for channel in self.on_card(&self.comp_channels, card) {
            self.comp_channels[channel].events.ring();
        }
        self.cards[card].shared_context = None;
    }

    /// Hides a fabric's cards, and gives back the descriptors that only the model holds.
    pub(crate) fn retire(&mut self, fabric: usize) {
        self.fabrics[fabric].retired = true;
        for context in self.contexts.0.values_mut() {
            if context.shared && self.cards[context.card].fabric == fabric {
                context.events = None;
            }
        }
    }

    pub(super) fn present_cards(&self) -> impl Iterator<Item = (usize, &CardState)> {
        let cards = self.cards.iter().enumerate();
        cards
            .filter(|(_, card)| card.shared_context.is_some() && !self.fabrics[card.fabric].retired)
    }

    /// The cards that the calling thread's lists show.
    fn visible_cards(&self) -> impl Iterator<Item = &CardState> {
        let own = self.own_fabric();
        let cards = self.present_cards().map(|(_, card)| card);
        cards.filter(move |card| own.is_none_or(|fabric| fabric == card.fabric))
    }

    pub(super) fn place_of(&self, address: IpAddr) -> Option<Place> {
        self.present_cards().find_map(|(card, state)| {
            let index =
                state.addresses.iter().position(|pair| pair.contains(&address.to_canonical()))?;
            Some(Place { card, port: index as u8 + 1 })
        })
    }

    pub(super) fn port_at(&self, place: Place) -> &Port {
        self.cards[place.card].port(place.port)
    }

    pub(super) fn link_is_up(&self, place: Place) -> bool {
        !self.cards[place.card].silent && self.port_at(place).state == IBV_PORT_ACTIVE
    }

    pub(crate) fn change_port(&mut self, index: usize, port: u8, new: Port) {
        let card = &mut self.cards[index];
        let table = |card: &CardState| -> Vec<_> {
            card.gids(port).iter().map(|e| (e.gid, e.gid_index, e.gid_type)).collect()
        };
        let old_table = table(card);
        let old = std::mem::replace(&mut card.profile.ports[usize::from(port) - 1], new.clone());
        let (was_up, is_up) = (old.state == IBV_PORT_ACTIVE, new.state == IBV_PORT_ACTIVE);
        let changes = [
            (was_up && !is_up, IBV_EVENT_PORT_ERR),
            (!was_up && is_up, IBV_EVENT_PORT_ACTIVE),
            (old.lid != new.lid, IBV_EVENT_LID_CHANGE),
            (old.sm_lid != new.sm_lid, IBV_EVENT_SM_CHANGE),
            (old_table != table(card), IBV_EVENT_GID_CHANGE),
        ];
        for (_, event) in changes.into_iter().filter(|(happened, _)| *happened) {
            self.raise_on_card(index, port, event);
        }
        self.nudge_fabric(self.cards[index].fabric);
    }

    fn new_list(&mut self, mut items: Vec<Key>) -> (Key, usize) {
        let count = items.len();
        items.push(0);
        let key = items.as_ptr() as Key;
        self.register(key, Kind::List, self.own_fabric());
        (self.lists.add(key, List(items)), count)
    }

    pub(crate) fn list_devices(&mut self) -> Outcome<(Key, usize)> {
        self.count_on_thread("ibv_get_device_list")?;
        let devices =
            self.visible_cards().filter_map(|card| card.devices.last()).map(Shared::key).collect();
        Ok(self.new_list(devices))
    }

    /// librdmacm's rescan. One that finds no device at all fails, and closes nothing.
    pub(crate) fn list_contexts(&mut self) -> Outcome<(Key, usize)> {
        self.count_on_thread("rdma_get_devices")?;
        let contexts: Vec<_> =
            self.visible_cards().filter_map(|card| card.shared_context).collect();
        if contexts.is_empty() {
            return Err(libc::ENODEV);
        }
        let own = self.own_fabric();
        for context in self.contexts.0.values_mut().filter(|c| c.shared && c.removed) {
            context.missed |= own.is_none_or(|fabric| fabric == self.cards[context.card].fabric);
            context.close_if_abandoned();
        }
        contexts.iter().for_each(|&context| self.contexts[context].holders += 1);
        Ok(self.new_list(contexts))
    }

    pub(crate) fn free_list(&mut self, list: Key) -> Outcome {
        self.check("freeing a device list", list, Kind::List)?;
        let items = self.lists.take(list);
        for item in &items.0 {
            if self.contexts.0.contains_key(item) {
                self.release_context(*item);
            }
        }
        self.bury(list, items);
        Ok(())
    }

    pub(super) fn release_context(&mut self, context: Key) {
        self.contexts[context].holders -= 1;
        self.contexts[context].close_if_abandoned();
    }

    fn card_of_device(&self, device: Key) -> Option<usize> {
        self.cards.iter().rposition(|card| card.devices.iter().any(|d| d.key() == device))
    }

    pub(crate) fn device_guid(&self, device: Key) -> u64 {
        self.card_of_device(device).map_or(0, |card| self.cards[card].guid.to_be())
    }

    pub(crate) fn open_device(&mut self, device: Key) -> Outcome<Key> {
        let index = self.card_of_device(device).ok_or(libc::EINVAL)?;
        self.count(Some(self.cards[index].fabric), "ibv_open_device")?;
        let card = &self.cards[index];
        if card.shared_context.is_none() || card.devices.last().map(Shared::key) != Some(device) {
            return Err(libc::ENODEV);
        }
        self.new_context(index, false)
    }

    fn new_context(&mut self, card: usize, shared: bool) -> Outcome<Key> {
        let events = Mailbox::new()?;
        let c = Shared::new(ibv_context {
            device: self.cards[card].devices.last().expect("plugged in").ptr(),
            ops: entry::context_ops(),
            cmd_fd: -1,
            async_fd: events.fd(),
            num_comp_vectors: self.cards[card].profile.comp_vectors as i32,
            ..Default::default()
        });
        let (removed, closed, missed, events) = (false, false, false, Some(events));
        let context = Context { c, card, shared, removed, closed, missed, holders: 0, events };
        let key = self.contexts.add(context.c.key(), context);
        self.register_in(key, Kind::Context, key);
        Ok(key)
    }

    pub(crate) fn close_device(&mut self, key: Key) -> Outcome {
        self.begin("ibv_close_device", key, Kind::Context)?;
        if self.contexts[key].shared {
            return self.refuse(
                key,
                Rule::DestroyOrder,
                libc::EINVAL,
                "closing librdmacm's context",
            );
        }
        if self.registry.select(|entry| entry.context == Some(key)) == [key] {
            let context = self.contexts.take(key);
            self.bury(key, context.c);
        } else {
            self.violate(key, Rule::DestroyOrder, "ibv_close_device with objects left");
            self.contexts[key].close();
        }
        Ok(())
    }

    pub(crate) fn query_device(&mut self, context: Key) -> Outcome<ibv_device_attr> {
        self.begin_on_device("ibv_query_device", context, Kind::Context)?;
        let CardState { profile, guid, .. } = &self.cards[self.card_of(context)];
        Ok(ibv_device_attr {
            fw_ver: c_text("model"),
            node_guid: guid.to_be(),
            sys_image_guid: guid.to_be(),
            max_mr_size: profile.max_mr_size,
            page_size_cap: !0xfff,
            vendor_id: profile.vendor_id,
            vendor_part_id: profile.vendor_part_id,
            max_qp: profile.max_qp as i32,
            max_qp_wr: profile.max_qp_wr as i32,
            max_sge: profile.max_sge as i32,
            max_sge_rd: profile.max_sge as i32,
            max_cq: profile.max_cq as i32,
            max_cqe: profile.max_cqe as i32,
            max_mr: profile.max_mr as i32,
            max_pd: profile.max_pd as i32,
            max_qp_rd_atom: profile.max_reads.into(),
            max_qp_init_rd_atom: profile.max_reads.into(),
            max_pkeys: 1,
            phys_port_cnt: profile.ports.len() as u8,
            ..Default::default()
        })
    }

    pub(crate) fn query_port(&mut self, context: Key, port: u8) -> Outcome<ibv_port_attr> {
        self.begin_on_device("ibv_query_port", context, Kind::Context)?;
        let card = &self.cards[self.card_of(context)];
        let port = card.checked_port(port.into())?;
        Ok(ibv_port_attr {
            state: port.state,
            max_mtu: IBV_MTU_4096,
            active_mtu: port.mtu,
            gid_tbl_len: port.gid_table_len as i32,
            port_cap_flags: port.capabilities,
            max_msg_sz: card.profile.max_message,
            pkey_tbl_len: 1,
            lid: port.lid,
            sm_lid: port.sm_lid,
            active_width: port.width,
            active_speed: port.speed,
            // InfiniBand's physical states Disabled and LinkUp.
            phys_state: if port.state == IBV_PORT_DOWN { 3 } else { 5 },
            link_layer: port.link_layer,
            flags: if port.is_ethernet() { IBV_QPF_GRH_REQUIRED } else { 0 },
            ..Default::default()
        })
    }

    /// An entry of the GID table, or `None` for a hole.
    pub(crate) fn query_gid(
        &mut self,
        verb: &'static str,
        context: Key,
        port: u32,
        index: u32,
    ) -> Outcome<Option<ibv_gid_entry>> {
        self.begin_on_device(verb, context, Kind::Context)?;
        let card = &self.cards[self.card_of(context)];
        if index >= card.checked_port(port)?.gid_table_len {
            return Err(libc::EINVAL);
        }
        Ok(card.gids(port as u8).into_iter().find(|entry| entry.gid_index == index))
    }

    pub(crate) fn raise_on_card(&mut self, card: usize, port: u8, event: u32) {
        let contexts = self.contexts.0.values_mut().filter(|c| c.card == card && !c.removed);
        contexts.filter_map(|c| c.events.as_mut()).for_each(|to| to.push((event, port.into())));
    }

    /// Raises an asynchronous event about a QP or CQ.
    pub(super) fn raise_on(&mut self, object: Key, event: u32) {
        let context = self.context_of(object);
        self.contexts[context].events.iter_mut().for_each(|to| to.push((event, object)));
    }

    /// Drops the unfetched asynchronous events of a QP or CQ that is being destroyed.
    pub(super) fn forget_async_events(&mut self, object: Key) {
        let context = self.context_of(object);
        if let Some(events) = &mut self.contexts[context].events {
            events.extract(|&(_, about)| about == object);
        }
    }

    pub(crate) fn fetch_async_event(&mut self, key: Key) -> Outcome<Fetched<(u32, usize)>> {
        self.begin("ibv_get_async_event", key, Kind::Context)?;
        let context = &mut self.contexts[key];
        let events = context.events.as_mut().ok_or(libc::EIO)?;
        let event = events.pop();
        if context.removed {
            events.ring();
        }
        let Some((event, about)) = event else {
            return if context.removed { Err(libc::EIO) } else { Ok(Fetched::Empty(events.fd())) };
        };
        if self.registry.0.contains_key(&about) {
            self.note_fetched(about);
        }
        Ok(Fetched::Event((event, about)))
    }

    pub(crate) fn ack_async_event(&mut self, about: Key) {
        self.note_acked(about);
    }
}

impl Context {
    fn close(&mut self) {
        self.closed = true;
        self.events = None;
    }

    fn close_if_abandoned(&mut self) {
        if self.missed && self.holders == 0 {
            self.close();
        }
    }
}
