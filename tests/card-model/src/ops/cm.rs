//! The connection manager's event channels, ids and events.
//!
//! Invariant: as in librdmacm, an event changes an id's public fields and its QP only when the
//! event is fetched.

use std::cell::Cell;
use std::collections::VecDeque;

use ringway_verbs_sys::*;

use crate::Rule;
use crate::event_queue::{EventQueue, Fetched};
use crate::objects::cm::{CmState, ConnParam, Event, EventChannel, FetchedEvent, Id};
use crate::objects::table::ObjectKind;
use crate::raw::{CStruct, Handle, VerbResult};
use crate::world::World;

/// The exponent of about the time-out that the kernel picks on RoCE: 0.54 s.
const DEFAULT_ACK_TIMEOUT: u8 = 17;

thread_local! {
    /// The fabric of the connect request that this thread has just fetched.
    static REQUEST_FABRIC: Cell<Option<usize>> = const { Cell::new(None) };
}

impl World {
    pub(crate) fn create_event_channel(&mut self) -> VerbResult<Handle> {
        let fabric = REQUEST_FABRIC
            .take()
            .filter(|&fabric| !self.fabrics[fabric].is_retired)
            .or(self.thread_fabric());
        self.count_call(fabric, "rdma_create_event_channel")?;
        self.present_cards().next().ok_or(libc::ENODEV)?;
        let events = EventQueue::new()?;
        let c_struct = CStruct::new(rdma_event_channel { fd: events.fd() });
        self.register(c_struct.handle(), ObjectKind::EventChannel, fabric);
        Ok(self.event_channels.add(c_struct.handle(), EventChannel { c_struct, events }))
    }

    pub(crate) fn destroy_event_channel(&mut self, handle: Handle) -> VerbResult {
        self.check("rdma_destroy_event_channel", handle, ObjectKind::EventChannel)?;
        if self.ids.any(|id| id.channel == handle) {
            let detail = "rdma_destroy_event_channel before its ids";
            return self.fail_with_violation(handle, Rule::DestroyOrder, libc::EBUSY, detail);
        }
        let channel = self.event_channels.take(handle);
        self.quarantine(handle, channel.c_struct);
        Ok(())
    }

    pub(crate) fn create_id(
        &mut self,
        channel: Handle,
        user_context: usize,
        port_space: u32,
    ) -> VerbResult<Handle> {
        if channel == 0 || port_space != RDMA_PS_TCP {
            let detail = "only ids with a channel, in RDMA_PS_TCP";
            return self.fail_with_violation(channel, Rule::Unsupported, libc::EINVAL, detail);
        }
        self.begin_verb("rdma_create_id", channel, ObjectKind::EventChannel)?;
        Ok(self.new_id(channel, user_context))
    }

    pub(super) fn new_id(&mut self, channel: Handle, user_context: usize) -> Handle {
        let c_struct = CStruct::new(rdma_cm_id {
            channel: channel as _,
            context: user_context as _,
            ps: RDMA_PS_TCP,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        });
        self.register(
            c_struct.handle(),
            ObjectKind::Id,
            self.thread_fabric().or(self.registry[channel].fabric),
        );
        let id = Id {
            c_struct,
            channel,
            state: CmState::Idle,
            card_port: None,
            local: None,
            remote: None,
            is_passive: false,
            qp: None,
            peer: None,
            backlog: 0,
            v6_only: false,
            tos: 0,
            route_tos: 0,
            gid_type: 0,
            ack_timeout: DEFAULT_ACK_TIMEOUT,
            request: ConnParam::default(),
            packets: VecDeque::new(),
            deadline: None,
        };
        self.ids.add(id.c_struct.handle(), id)
    }

    pub(crate) fn destroy_id(&mut self, handle: Handle) -> VerbResult {
        self.begin_verb("rdma_destroy_id", handle, ObjectKind::Id)?;
        self.check_events_acked("rdma_destroy_id", handle);
        if self.ids[handle].qp.is_some() {
            self.record_violation(handle, Rule::DestroyOrder, "rdma_destroy_id before its QP");
        }
        self.discard_id(handle);
        Ok(())
    }

    fn discard_id(&mut self, handle: Handle) {
        self.tear_down_connection(handle);
        let id = self.ids.take(handle);
        let unread = self.event_channels[id.channel].events.extract(|event| event.owner == handle);
        // The ids of a listener's unfetched connect requests go with the listener.
        for event in unread {
            if event.id != handle {
                self.discard_id(event.id);
            }
        }
        if let Some(context) = self.registry[handle].context {
            self.release_context(context);
        }
        self.quarantine(handle, id.c_struct);
    }

    pub(crate) fn migrate_id(&mut self, handle: Handle, to: Handle) -> VerbResult {
        self.begin_verb("rdma_migrate_id", handle, ObjectKind::Id)?;
        self.check("rdma_migrate_id", to, ObjectKind::EventChannel)?;
        self.check_events_acked("rdma_migrate_id", handle);
        let from = self.ids[handle].channel;
        self.set_channel(handle, to);
        for event in self.event_channels[from].events.extract(|event| event.owner == handle) {
            self.set_channel(event.id, to);
            self.event_channels[to].events.push(event);
        }
        Ok(())
    }

    /// A channel that belongs to no fabric yet joins that of its id.
    pub(super) fn set_channel(&mut self, handle: Handle, channel: Handle) {
        self.ids[handle].channel = channel;
        set!(self.ids[handle].c_struct, channel = channel as _);
        self.registry[channel].fabric =
            self.registry[channel].fabric.or(self.registry[handle].fabric);
    }

    pub(crate) fn set_option(
        &mut self,
        handle: Handle,
        level: i32,
        name: i32,
        value: &[u8],
    ) -> VerbResult {
        self.begin_kernel_verb("rdma_set_option", handle, ObjectKind::Id)?;
        let id = &mut self.ids[handle];
        match (level, name, value) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[tos]) => id.tos = tos,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[exponent @ 0..32]) => {
                id.ack_timeout = exponent
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _])
                if id.state == CmState::Idle => {}
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, [_, _, _, _])
                if matches!(id.state, CmState::Idle | CmState::Bound) =>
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

    pub(super) fn push_cm_event(
        &mut self,
        id: Handle,
        kind: u32,
        status: i32,
        conn_param: ConnParam,
    ) {
        let channel = self.ids[id].channel;
        self.event_channels[channel].events.push(Event { id, owner: id, kind, status, conn_param });
    }

    pub(crate) fn fetch_cm_event(&mut self, channel: Handle) -> VerbResult<Fetched<Handle>> {
        self.begin_verb("rdma_get_cm_event", channel, ObjectKind::EventChannel)?;
        let events = &mut self.event_channels[channel].events;
        let Some(mut event) = events.pop() else { return Ok(Fetched::Empty(events.fd())) };
        let handle = event.id;
        let owner = event.owner;
        let resolving = self.ids[handle].state == CmState::Resolving;
        match event.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED if resolving => {
                self.ids[handle].state = CmState::AddressResolved
            }
            RDMA_CM_EVENT_ROUTE_RESOLVED if resolving => {
                self.ids[handle].state = CmState::RouteResolved
            }
            RDMA_CM_EVENT_CONNECT_REQUEST => REQUEST_FABRIC.set(self.registry[handle].fabric),
            RDMA_CM_EVENT_CONNECT_RESPONSE => (event.kind, event.status) = self.take_reply(handle),
            RDMA_CM_EVENT_REJECTED => {
                if let Some(qp) = self.ids[handle].qp {
                    self.move_to_error(qp);
                }
            }
            _ => {}
        }
        if matches!(event.kind, RDMA_CM_EVENT_ADDR_RESOLVED | RDMA_CM_EVENT_CONNECT_REQUEST) {
            self.update_c_struct(handle);
        }
        let c_struct = CStruct::new(rdma_cm_event {
            id: handle as _,
            listen_id: if owner == handle { 0 } else { owner } as _,
            event: event.kind,
            status: event.status,
            ..Default::default()
        });
        set!(c_struct, param.conn = event.conn_param.as_seen_by_peer());
        self.register(c_struct.handle(), ObjectKind::CmEvent, self.registry[handle].fabric);
        self.record_event_fetched(owner);
        let fetched = FetchedEvent { c_struct, owner, private_data: event.conn_param.private_data };
        Ok(Fetched::Event(self.cm_events.add(fetched.c_struct.handle(), fetched)))
    }

    pub(crate) fn ack_cm_event(&mut self, handle: Handle) -> VerbResult {
        self.check("rdma_ack_cm_event", handle, ObjectKind::CmEvent)?;
        let mut event = self.cm_events.take(handle);
        self.record_event_acked(event.owner);
        // librdmacm frees the event now, so code that still reads it must not find it intact.
        event.private_data.fill(0xdd);
        set!(event.c_struct, event = u32::MAX);
        set!(event.c_struct, id = std::ptr::null_mut());
        self.quarantine(handle, event);
        Ok(())
    }
}
