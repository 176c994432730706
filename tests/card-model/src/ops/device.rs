//! Device lists, contexts, queries and asynchronous events.

use ringway_verbs_sys::*;

use crate::Rule;
use crate::event_queue::{EventQueue, Fetched};
use crate::objects::device::{CardState, Context, DeviceList};
use crate::objects::table::ObjectKind;
use crate::raw::{CStruct, Handle, VerbResult, c_string_field};
use crate::world::World;

impl World {
    /// The cards that the calling thread's lists show.
    fn visible_cards(&self) -> impl Iterator<Item = &CardState> {
        let own = self.thread_fabric();
        let cards = self.present_cards().map(|(_, card)| card);
        cards.filter(move |card| own.is_none_or(|fabric| fabric == card.fabric))
    }

    fn new_list(&mut self, mut items: Vec<Handle>) -> (Handle, usize) {
        let count = items.len();
        items.push(0);
        let handle = items.as_ptr() as Handle;
        self.register(handle, ObjectKind::List, self.thread_fabric());
        (self.lists.add(handle, DeviceList(items)), count)
    }

    pub(crate) fn list_devices(&mut self) -> VerbResult<(Handle, usize)> {
        self.count_call_on_thread("ibv_get_device_list")?;
        let devices = self
            .visible_cards()
            .filter_map(|card| card.devices.last())
            .map(CStruct::handle)
            .collect();
        Ok(self.new_list(devices))
    }

    /// `rdma_get_devices`, which makes librdmacm rescan the devices. A rescan that finds no device
    /// at all fails, and closes nothing.
    pub(crate) fn list_contexts(&mut self) -> VerbResult<(Handle, usize)> {
        self.count_call_on_thread("rdma_get_devices")?;
        let contexts: Vec<_> = self.visible_cards().filter_map(|card| card.cm_context).collect();
        if contexts.is_empty() {
            return Err(libc::ENODEV);
        }
        let own = self.thread_fabric();
        for context in self
            .contexts
            .0
            .values_mut()
            .filter(|context| context.is_cm_context && context.is_removed)
        {
            context.is_removal_seen |=
                own.is_none_or(|fabric| fabric == self.cards[context.card].fabric);
            context.close_if_abandoned();
        }
        for &context in &contexts {
            self.contexts[context].ref_count += 1;
        }
        Ok(self.new_list(contexts))
    }

    pub(crate) fn free_list(&mut self, list: Handle) -> VerbResult {
        self.check("freeing a device list", list, ObjectKind::List)?;
        let items = self.lists.take(list);
        for item in &items.0 {
            if self.contexts.0.contains_key(item) {
                self.release_context(*item);
            }
        }
        self.quarantine(list, items);
        Ok(())
    }

    pub(super) fn release_context(&mut self, context: Handle) {
        self.contexts[context].ref_count -= 1;
        self.contexts[context].close_if_abandoned();
    }

    fn card_of_device(&self, device: Handle) -> Option<usize> {
        self.cards.iter().rposition(|card| card.devices.iter().any(|own| own.handle() == device))
    }

    pub(crate) fn device_guid(&self, device: Handle) -> u64 {
        self.card_of_device(device).map_or(0, |card| self.cards[card].guid.to_be())
    }

    pub(crate) fn open_device(&mut self, device: Handle) -> VerbResult<Handle> {
        let index = self.card_of_device(device).ok_or(libc::EINVAL)?;
        self.count_call(Some(self.cards[index].fabric), "ibv_open_device")?;
        let card = &self.cards[index];
        if card.cm_context.is_none() || card.devices.last().map(CStruct::handle) != Some(device) {
            return Err(libc::ENODEV);
        }
        let is_cm_context = false;
        self.new_context(index, is_cm_context)
    }

    pub(super) fn new_context(&mut self, card: usize, is_cm_context: bool) -> VerbResult<Handle> {
        let events = EventQueue::new()?;
        let c_struct = CStruct::new(ibv_context {
            device: self.cards[card].devices.last().expect("plugged in").ptr(),
            ops: (self.cards[card].context_ops)(),
            cmd_fd: -1,
            async_fd: events.fd(),
            num_comp_vectors: self.cards[card].profile.comp_vectors as i32,
            ..Default::default()
        });
        let context = Context {
            c_struct,
            card,
            is_cm_context,
            is_removed: false,
            is_closed: false,
            is_removal_seen: false,
            ref_count: 0,
            events: Some(events),
        };
        let handle = self.contexts.add(context.c_struct.handle(), context);
        self.register_in(handle, ObjectKind::Context, handle);
        Ok(handle)
    }

    pub(crate) fn close_device(&mut self, handle: Handle) -> VerbResult {
        self.begin_verb("ibv_close_device", handle, ObjectKind::Context)?;
        if self.contexts[handle].is_cm_context {
            return self.fail_with_violation(
                handle,
                Rule::DestroyOrder,
                libc::EINVAL,
                "closing librdmacm's context",
            );
        }
        if self.registry.select(|entry| entry.context == Some(handle)) == [handle] {
            let context = self.contexts.take(handle);
            self.quarantine(handle, context.c_struct);
        } else {
            self.record_violation(handle, Rule::DestroyOrder, "ibv_close_device with objects left");
            self.contexts[handle].close();
        }
        Ok(())
    }

    pub(crate) fn query_device(&mut self, context: Handle) -> VerbResult<ibv_device_attr> {
        self.begin_kernel_verb("ibv_query_device", context, ObjectKind::Context)?;
        let CardState { profile, guid, .. } = &self.cards[self.card_of(context)];
        Ok(ibv_device_attr {
            fw_ver: c_string_field("model"),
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

    pub(crate) fn query_port(&mut self, context: Handle, port: u8) -> VerbResult<ibv_port_attr> {
        self.begin_kernel_verb("ibv_query_port", context, ObjectKind::Context)?;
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
        context: Handle,
        port: u32,
        index: u32,
    ) -> VerbResult<Option<ibv_gid_entry>> {
        self.begin_kernel_verb(verb, context, ObjectKind::Context)?;
        let card = &self.cards[self.card_of(context)];
        if index >= card.checked_port(port)?.gid_table_len {
            return Err(libc::EINVAL);
        }
        Ok(card.gids(port as u8).into_iter().find(|entry| entry.gid_index == index))
    }

    pub(crate) fn raise_on_card(&mut self, card: usize, port: u8, event: u32) {
        for context in self.contexts.0.values_mut() {
            if context.card == card
                && !context.is_removed
                && let Some(events) = &mut context.events
            {
                events.push((event, port.into()));
            }
        }
    }

    /// Raises an asynchronous event about a QP or CQ.
    pub(super) fn raise_async_event(&mut self, object: Handle, event: u32) {
        let context = self.context_of(object);
        if let Some(events) = &mut self.contexts[context].events {
            events.push((event, object));
        }
    }

    /// Drops the unfetched asynchronous events of a QP or CQ that is being destroyed.
    pub(super) fn forget_async_events(&mut self, object: Handle) {
        let context = self.context_of(object);
        if let Some(events) = &mut self.contexts[context].events {
            events.extract(|&(_, element)| element == object);
        }
    }

    pub(crate) fn fetch_async_event(
        &mut self,
        handle: Handle,
    ) -> VerbResult<Fetched<(u32, usize)>> {
        self.begin_verb("ibv_get_async_event", handle, ObjectKind::Context)?;
        let context = &mut self.contexts[handle];
        let events = context.events.as_mut().ok_or(libc::EIO)?;
        let event = events.pop();
        if context.is_removed {
            events.signal();
        }
        let Some((event, element)) = event else {
            return if context.is_removed {
                Err(libc::EIO)
            } else {
                Ok(Fetched::Empty(events.fd()))
            };
        };
        if self.registry.0.contains_key(&element) {
            self.record_event_fetched(element);
        }
        Ok(Fetched::Event((event, element)))
    }

    pub(crate) fn ack_async_event(&mut self, element: Handle) {
        self.record_event_acked(element);
    }
}
