//! Which objects exist and which fabric each belongs to, and the checks that start every verb.
//!
//! The C struct of a destroyed object stays allocated for a while, in quarantine, so that a stale
//! pointer neither crashes the test nor names a newer object.

use crate::objects::table::{ObjectKind, Quarantined, RegistryEntry, Table};
use crate::raw::{Handle, VerbResult, this_thread};
use crate::world::World;
use crate::{Live, Rule};

/// Enough for hundreds of connections to come and go between a destroy and a stale use.
const QUARANTINE_LEN: usize = 8192;

impl World {
    pub(super) fn register(&mut self, handle: Handle, kind: ObjectKind, fabric: Option<usize>) {
        self.objects_created += 1;
        let entry = RegistryEntry {
            kind,
            creation_order: self.objects_created,
            fabric,
            context: None,
            unacked: Vec::new(),
        };
        self.registry.add(handle, entry);
    }

    /// Registers an object that belongs to `context`.
    pub(super) fn register_in(&mut self, handle: Handle, kind: ObjectKind, context: Handle) {
        self.register(handle, kind, Some(self.cards[self.contexts[context].card].fabric));
        self.registry[handle].context = Some(context);
    }

    /// Unregisters a destroyed object, and keeps `memory` allocated until `QUARANTINE_LEN` more
    /// objects have been destroyed.
    pub(super) fn quarantine(&mut self, handle: Handle, memory: impl Send + 'static) {
        let fabric = self.registry.take(handle).fabric;
        if self.quarantined.len() == QUARANTINE_LEN {
            self.quarantined.pop_front();
        }
        self.quarantined.push_back(Quarantined { handle, fabric, _memory: Box::new(memory) });
    }

    pub(super) fn context_of(&self, handle: Handle) -> Handle {
        self.registry[handle].context.expect("an object on a device")
    }

    pub(super) fn card_of(&self, handle: Handle) -> usize {
        self.contexts[self.context_of(handle)].card
    }

    /// Checks that `handle` names a usable object.
    pub(super) fn check(&mut self, verb: &str, handle: Handle, kind: ObjectKind) -> VerbResult {
        let Some(entry) = self.registry.0.get(&handle).filter(|entry| entry.kind == kind) else {
            let detail = format!("{verb}: {handle:#x} is no live {kind:?}");
            return self.fail_with_violation(handle, Rule::UseAfterDestroy, libc::EINVAL, detail);
        };
        if entry.context.is_some_and(|context| self.contexts[context].is_closed) {
            let detail = format!("{verb}: the context of this {kind:?} has been closed");
            return self.fail_with_violation(handle, Rule::ClosedContext, libc::EIO, detail);
        }
        Ok(())
    }

    /// Starts a verb that can fail: checks its object and counts the call.
    pub(crate) fn begin_verb(
        &mut self,
        verb: &'static str,
        handle: Handle,
        kind: ObjectKind,
    ) -> VerbResult {
        self.check(verb, handle, kind)?;
        self.count_call(self.registry[handle].fabric, verb)
    }

    /// Starts a verb that enters the kernel, and therefore fails once the device is removed.
    pub(super) fn begin_kernel_verb(
        &mut self,
        verb: &'static str,
        handle: Handle,
        kind: ObjectKind,
    ) -> VerbResult {
        self.begin_verb(verb, handle, kind)?;
        self.check_device_present(handle)
    }

    pub(super) fn check_device_present(&self, handle: Handle) -> VerbResult {
        match self.registry[handle].context {
            Some(context) if self.contexts[context].is_removed => Err(libc::EIO),
            _ => Ok(()),
        }
    }

    /// Fails with `ENOMEM` if the card of `context` already has `limit` objects in `table`.
    pub(super) fn check_object_limit<T>(
        &self,
        table: &Table<T>,
        context: Handle,
        limit: u32,
    ) -> VerbResult {
        let limit = limit as usize;
        let full = table.0.len() >= limit
            && self.on_card(table, self.contexts[context].card).len() >= limit;
        if full { Err(libc::ENOMEM) } else { Ok(()) }
    }

    /// The objects in `table` whose entry matches, oldest first. Addresses differ from run to run,
    /// and this order lets a seed repeat.
    pub(super) fn oldest_first<T>(
        &self,
        table: &Table<T>,
        matches: impl Fn(&RegistryEntry) -> bool,
    ) -> Vec<Handle> {
        let mut handles: Vec<_> =
            table.0.keys().copied().filter(|&handle| matches(&self.registry[handle])).collect();
        handles.sort_by_key(|&handle| self.registry[handle].creation_order);
        handles
    }

    pub(crate) fn on_card<T>(&self, table: &Table<T>, card: usize) -> Vec<Handle> {
        self.oldest_first(table, |entry| {
            entry.context.is_some_and(|context| self.contexts[context].card == card)
        })
    }

    pub(crate) fn qps_of_fabric(&self, fabric: usize) -> Vec<Handle> {
        self.oldest_first(&self.qps, |entry| entry.fabric == Some(fabric))
    }

    pub(super) fn record_event_fetched(&mut self, handle: Handle) {
        self.registry[handle].unacked.push(this_thread());
    }

    pub(super) fn record_event_acked(&mut self, handle: Handle) {
        let Some(entry) = self.registry.0.get_mut(&handle) else { return };
        if entry.unacked.is_empty() {
            return self.record_violation(
                handle,
                Rule::TooManyAcks,
                "more events acknowledged than fetched",
            );
        }
        let own = entry.unacked.iter().position(|&thread| thread == this_thread());
        entry.unacked.swap_remove(own.unwrap_or(0));
    }

    /// Whether another thread holds an event of this object, and may be about to acknowledge that
    /// event.
    pub(crate) fn event_held_elsewhere(&self, handle: Handle) -> bool {
        let threads = self.registry.0.get(&handle).map_or(&[][..], |entry| &entry.unacked);
        threads.iter().any(|&thread| thread != this_thread())
    }

    /// Records a violation if the object has unacknowledged events, for which the real `verb` would
    /// wait.
    pub(super) fn check_events_acked(&mut self, verb: &str, handle: Handle) {
        let count = self.registry[handle].unacked.len();
        if count > 0 {
            self.record_violation(
                handle,
                Rule::UnackedEvent,
                format!("{verb} would wait for {count} events"),
            );
        }
    }

    pub(crate) fn live(&self, fabric: usize) -> Live {
        let mut live = Live::default();
        for (&handle, entry) in
            self.registry.0.iter().filter(|(_, entry)| entry.fabric == Some(fabric))
        {
            let count = match entry.kind {
                ObjectKind::Context
                    if self.contexts[handle].is_cm_context || self.contexts[handle].is_closed =>
                {
                    continue;
                }
                ObjectKind::Context => &mut live.contexts,
                ObjectKind::List => &mut live.device_lists,
                ObjectKind::Pd => &mut live.protection_domains,
                ObjectKind::Mr => &mut live.regions,
                ObjectKind::CompChannel => &mut live.completion_channels,
                ObjectKind::Cq => &mut live.completion_queues,
                ObjectKind::Qp => &mut live.queue_pairs,
                ObjectKind::EventChannel => &mut live.event_channels,
                ObjectKind::Id => &mut live.ids,
                ObjectKind::CmEvent => &mut live.cm_events,
            };
            *count += 1;
        }
        live
    }
}
