//! A test's handle on one card.

use std::net::IpAddr;

use crate::world::world;
use crate::{CompletionQueue, Counters, Port, QueuePair, Region};

/// One card of a [`Fabric`](crate::Fabric). Each card stands for a host of its own.
///
/// Ports count from 1. A method panics if it is given a port that the card lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card(pub(crate) usize);

impl Card {
    /// The device's name, such as `mlx5_3`.
    pub fn name(self) -> String {
        world().cards[self.0].name.clone()
    }

    /// The IPv4 address of port 1.
    pub fn ipv4(self) -> IpAddr {
        self.addresses(1)[0]
    }

    /// The IPv6 address of port 1.
    pub fn ipv6(self) -> IpAddr {
        self.addresses(1)[1]
    }

    /// The IPv4 and the IPv6 address of a port. No real interface has them.
    pub fn addresses(self, port: u8) -> [IpAddr; 2] {
        world().cards[self.0].addresses[usize::from(port) - 1]
    }

    /// Acts as `RLIMIT_MEMLOCK` for this card's regions and queues. A new card has no limit.
    pub fn limit_locked_memory(self, bytes: usize) {
        world().cards[self.0].memlock_limit = bytes;
    }

    /// Whether librdmacm has a context open on this card. After a removal that lasts until it rescans.
    pub fn is_open_in_rdma_cm(self) -> bool {
        world()
            .contexts
            .any(|context| context.card == self.0 && context.is_cm_context && !context.is_closed)
    }

    /// The bytes locked now, in whole pages: regions, with overlaps counted twice, and queues.
    pub fn pinned_bytes(self) -> usize {
        world().cards[self.0].pinned
    }

    /// Drops every packet to and from this card, or stops doing so. No event reports this: a
    /// request fails once its retries are used up, unless the link is back by then.
    pub fn silence(self, silent: bool) {
        let mut world = world();
        world.cards[self.0].is_silent = silent;
        let fabric = world.cards[self.0].fabric;
        world.make_fabric_progress(fabric);
    }

    /// Makes the card refuse every request that needs one of its memory regions, or stops doing so.
    /// This models a dying process: the kernel frees its keys first, and only then destroys its
    /// queue pairs and disconnects. A request that uses such a key is not a violation.
    pub fn lose_keys(self, lost: bool) {
        world().cards[self.0].has_lost_keys = lost;
    }

    /// Fails the QP with that index in [`queue_pairs`](Self::queue_pairs), as an E810 does after a fault
    /// that concerns no other: its oldest receive completes with `IBV_WC_FATAL_ERR`.
    pub fn break_queue_pair(self, index: usize) {
        let mut world = world();
        let qp = world.on_card(&world.qps, self.0)[index];
        world.break_qp(qp);
    }

    /// Removes the card. Its ids get `DEVICE_REMOVAL`, their peers a disconnect, and its contexts
    /// `IBV_EVENT_DEVICE_FATAL`. No work request is flushed.
    ///
    /// As in librdmacm, that library's own context is closed once `rdma_get_devices` has noticed
    /// the removal and no id or list holds the context. Using any of its objects after that is a
    /// violation.
    pub fn remove(self) {
        world().remove_card(self.0);
    }

    /// Puts a removed card back, with its old name and addresses but new contexts.
    pub fn add_again(self) {
        world().plug_in(self.0);
    }

    /// Changes a port, and raises the events that follow: up, down, and LID, subnet manager or GID
    /// change.
    pub fn change_port(self, port: u8, change: impl FnOnce(&mut Port)) {
        let mut settings = world().cards[self.0].port(port).clone();
        change(&mut settings);
        world().change_port(self.0, port, settings);
    }

    /// Raises an `IBV_EVENT_*` for a port on each open context, and changes nothing.
    pub fn raise(self, port: u8, event: u32) {
        world().raise_on_card(self.0, port, event);
    }

    /// What the card has done so far.
    pub fn counters(self) -> Counters {
        world().cards[self.0].counters
    }

    /// The live completion queues, oldest first.
    pub fn completion_queues(self) -> Vec<CompletionQueue> {
        let world = world();
        world.on_card(&world.cqs, self.0).into_iter().map(|cq| world.cqs[cq].settings).collect()
    }

    /// The live memory regions, oldest first.
    pub fn regions(self) -> Vec<Region> {
        let world = world();
        world.on_card(&world.mrs, self.0).into_iter().map(|mr| world.mrs[mr].region).collect()
    }

    /// The live queue pairs, oldest first.
    pub fn queue_pairs(self) -> Vec<QueuePair> {
        let world = world();
        world.on_card(&world.qps, self.0).into_iter().map(|qp| world.qps[qp].settings).collect()
    }
}
