//! Adding and removing cards, and the addresses and states of their ports.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ringway_verbs_sys::*;

use crate::objects::device::{CardPort, CardState};
use crate::raw::{CStruct, c_string_field};
use crate::world::World;
use crate::{Counters, Port, Profile};

impl World {
    pub(crate) fn add_card(
        &mut self,
        fabric: usize,
        profile: Profile,
        context_ops: fn() -> ibv_context_ops,
    ) -> usize {
        let card = self.cards.len();
        let addresses = profile.ports.iter().map(|_| self.new_addresses()).collect();
        self.cards.push(CardState {
            fabric,
            name: format!("{}_{card}", profile.driver),
            addresses,
            counters: Counters::default(),
            memlock_limit: usize::MAX,
            pinned: 0,
            is_silent: false,
            has_lost_keys: false,
            profile,
            cm_context: None,
            // Locally administered, with room below for the ports' numbers.
            guid: 0x0200_0000_0000_0000 | (card as u64 + 1) << 8,
            context_ops,
            devices: Vec::new(),
        });
        self.plug_in(card);
        card
    }

    /// New addresses for a port, from the ranges reserved for benchmarks (198.18.0.0/15) and
    /// documentation (2001:db8::/32).
    fn new_addresses(&mut self) -> [IpAddr; 2] {
        self.addresses_assigned += 1;
        let number = self.addresses_assigned;
        assert!(number < 1 << 17, "the model has run out of addresses");
        let v4 = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number);
        [v4.into(), Ipv6Addr::from_bits(0x2001_0db8_ca4d << 80 | u128::from(number)).into()]
    }

    pub(crate) fn plug_in(&mut self, index: usize) {
        let card = &mut self.cards[index];
        assert!(card.cm_context.is_none(), "the card has not been removed");
        let name = &card.name;
        let transport_type = card.profile.transport;
        let class = card.profile.sysfs.join("class");
        card.devices.push(CStruct::new(ibv_device {
            node_type: if transport_type == IBV_TRANSPORT_IB {
                IBV_NODE_CA
            } else {
                IBV_NODE_UNSPECIFIED
            },
            transport_type,
            name: c_string_field(name),
            dev_name: c_string_field(&format!("uverbs{index}")),
            // Named after the card, so that it is never the directory of a real device.
            dev_path: c_string_field(&format!("{}/infiniband_verbs/{name}", class.display())),
            ibdev_path: c_string_field(&format!("{}/infiniband/{name}", class.display())),
            ..Default::default()
        }));
        let is_cm_context = true;
        let context = self.new_context(index, is_cm_context).expect("a descriptor for the card");
        self.cards[index].cm_context = Some(context);
    }

    pub(crate) fn remove_card(&mut self, card: usize) {
        self.cards[card].cm_context.as_ref().expect("the card is already removed");
        // The ids come first, while the link still carries their last packets.
        for id in self.on_card(&self.ids, card) {
            self.handle_device_removal(id);
        }
        for qp in self.on_card(&self.qps, card) {
            self.detach_qp(qp);
        }
        self.raise_on_card(card, 0, IBV_EVENT_DEVICE_FATAL);
        for context in self.on_card(&self.contexts, card) {
            self.contexts[context].is_removed = true;
        }
        // The kernel wakes whoever waits on a channel, and that call then fails with `EIO`.
        for channel in self.on_card(&self.comp_channels, card) {
            self.comp_channels[channel].events.signal();
        }
        self.cards[card].cm_context = None;
    }

    /// Hides a fabric's cards, and closes the file descriptors that only the model holds.
    pub(crate) fn retire(&mut self, fabric: usize) {
        self.fabrics[fabric].is_retired = true;
        for context in self.contexts.0.values_mut() {
            if context.is_cm_context && self.cards[context.card].fabric == fabric {
                context.events = None;
            }
        }
    }

    /// The cards that are plugged in, on fabrics that have not been dropped.
    pub(super) fn present_cards(&self) -> impl Iterator<Item = (usize, &CardState)> {
        let cards = self.cards.iter().enumerate();
        cards.filter(|(_, card)| card.cm_context.is_some() && !self.fabrics[card.fabric].is_retired)
    }

    pub(super) fn port_with_address(&self, address: IpAddr) -> Option<CardPort> {
        let mut cards =
            self.present_cards().filter(|(_, card)| card.profile.transport == IBV_TRANSPORT_IB);
        cards.find_map(|(card, state)| {
            let index =
                state.addresses.iter().position(|pair| pair.contains(&address.to_canonical()))?;
            Some(CardPort { card, port: index as u8 + 1 })
        })
    }

    pub(super) fn port_at(&self, card_port: CardPort) -> &Port {
        self.cards[card_port.card].port(card_port.port)
    }

    pub(super) fn link_is_up(&self, card_port: CardPort) -> bool {
        !self.cards[card_port.card].is_silent && self.port_at(card_port).state == IBV_PORT_ACTIVE
    }

    pub(crate) fn change_port(&mut self, index: usize, port: u8, new: Port) {
        let card = &mut self.cards[index];
        let table = |card: &CardState| -> Vec<_> {
            card.gids(port)
                .iter()
                .map(|entry| (entry.gid, entry.gid_index, entry.gid_type))
                .collect()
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
        self.make_fabric_progress(self.cards[index].fabric);
    }
}
