//! Cards, contexts and device lists.

use std::net::IpAddr;

use ringway_verbs_sys::*;

use crate::event_queue::EventQueue;
use crate::profile::gid_of;
use crate::raw::{CStruct, Handle, VerbResult};
use crate::{Counters, Port, Profile};

pub(crate) struct CardState {
    pub(crate) fabric: usize,
    pub(crate) name: String,
    pub(crate) addresses: Vec<[IpAddr; 2]>,
    pub(crate) counters: Counters,
    pub(crate) memlock_limit: usize,
    pub(crate) pinned: usize,
    pub(crate) is_silent: bool,
    pub(crate) has_lost_keys: bool,
    pub(crate) profile: Profile,
    /// librdmacm's context, while the card is plugged in.
    pub(crate) cm_context: Option<Handle>,
    pub(crate) guid: u64,
    /// Returns the inline verbs of the card's contexts.
    pub(crate) context_ops: fn() -> ibv_context_ops,
    /// One `ibv_device` for each time that the card was plugged in.
    pub(crate) devices: Vec<CStruct<ibv_device>>,
}

/// A port of a card.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CardPort {
    pub(crate) card: usize,
    pub(crate) port: u8,
}

pub(crate) struct Context {
    pub(crate) c_struct: CStruct<ibv_context>,
    pub(crate) card: usize,
    /// The context is librdmacm's own, and did not come from `ibv_open_device`.
    pub(crate) is_cm_context: bool,
    pub(crate) is_removed: bool,
    pub(crate) is_closed: bool,
    /// librdmacm has seen that the device is gone.
    pub(crate) is_removal_seen: bool,
    /// How many ids and lists keep librdmacm's context open.
    pub(crate) ref_count: usize,
    /// The asynchronous events: each one's type, and its QP, CQ or port number.
    pub(crate) events: Option<EventQueue<(u32, usize)>>,
}

/// A null-terminated array of devices, or of librdmacm's contexts.
pub(crate) struct DeviceList(pub(crate) Vec<Handle>);

impl CardState {
    pub(crate) fn port(&self, number: u8) -> &Port {
        &self.profile.ports[usize::from(number) - 1]
    }

    pub(crate) fn gids(&self, port: u8) -> Vec<ibv_gid_entry> {
        self.port(port).gids(port, self.guid, self.addresses[usize::from(port) - 1])
    }

    /// The GID table entry that a connection of this GID type from this address uses.
    pub(crate) fn gid_for(
        &self,
        port: u8,
        address: IpAddr,
        gid_type: u32,
    ) -> Option<ibv_gid_entry> {
        let fits = |gid| gid_type == IBV_GID_TYPE_IB || gid == gid_of(address);
        self.gids(port).into_iter().find(|entry| entry.gid_type == gid_type && fits(entry.gid))
    }

    pub(crate) fn checked_port(&self, number: u32) -> VerbResult<&Port> {
        self.profile.ports.get((number as usize).wrapping_sub(1)).ok_or(libc::EINVAL)
    }
}

impl Context {
    pub(crate) fn close(&mut self) {
        self.is_closed = true;
        self.events = None;
    }

    pub(crate) fn close_if_abandoned(&mut self) {
        if self.is_removal_seen && self.ref_count == 0 {
            self.close();
        }
    }
}
