//! Which objects exist, and whose they are.
//!
//! The C struct of a destroyed object is kept for a while, so that a stale pointer neither
//! crashes the test nor names a newer object.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use super::{Outcome, World};
use crate::raw::{Key, this_thread};
use crate::{Live, Rule};

/// Enough for hundreds of connections to come and go between a destroy and a stale use.
const GRAVES: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    List,
    Context,
    Pd,
    Mr,
    CompChannel,
    Cq,
    Qp,
    EventChannel,
    Id,
    CmEvent,
}

pub(crate) struct Entry {
    kind: Kind,
    age: u64,
    pub(super) fabric: Option<usize>,
    pub(super) context: Option<Key>,
    /// The threads that fetched its unacknowledged events, one entry for each event.
    pub(super) unacked: Vec<usize>,
}

pub(super) struct Grave {
    key: Key,
    fabric: Option<usize>,
    _memory: Box<dyn Send>,
}

/// The objects of one kind.
pub(crate) struct Table<T>(pub(super) BTreeMap<Key, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Index<Key> for Table<T> {
    type Output = T;

    fn index(&self, key: Key) -> &T {
        &self.0[&key]
    }
}

impl<T> IndexMut<Key> for Table<T> {
    fn index_mut(&mut self, key: Key) -> &mut T {
        self.0.get_mut(&key).expect("a live object")
    }
}

impl<T> Table<T> {
    pub(super) fn add(&mut self, key: Key, object: T) -> Key {
        self.0.insert(key, object);
        key
    }

    pub(super) fn take(&mut self, key: Key) -> T {
        self.0.remove(&key).expect("a live object")
    }

    pub(super) fn any(&self, matches: impl FnMut(&T) -> bool) -> bool {
        self.0.values().any(matches)
    }

    pub(super) fn select(&self, matches: impl Fn(&T) -> bool) -> Vec<Key> {
        self.0.iter().filter(|(_, object)| matches(object)).map(|(key, _)| *key).collect()
    }
}

impl World {
    pub(super) fn register(&mut self, key: Key, kind: Kind, fabric: Option<usize>) {
        self.objects_made += 1;
        let entry =
            Entry { kind, age: self.objects_made, fabric, context: None, unacked: Vec::new() };
        self.registry.add(key, entry);
    }

    pub(super) fn register_in(&mut self, key: Key, kind: Kind, context: Key) {
        self.register(key, kind, Some(self.cards[self.contexts[context].card].fabric));
        self.registry[key].context = Some(context);
    }

    pub(super) fn bury(&mut self, key: Key, memory: impl Send + 'static) {
        let fabric = self.registry.take(key).fabric;
        if self.graves.len() == GRAVES {
            self.graves.pop_front();
        }
        self.graves.push_back(Grave { key, fabric, _memory: Box::new(memory) });
    }

    pub(super) fn fabric_of_object(&self, key: Key) -> Option<usize> {
        match self.registry.0.get(&key) {
            Some(entry) => entry.fabric,
            None => self.graves.iter().find(|grave| grave.key == key)?.fabric,
        }
    }

    pub(super) fn context_of(&self, key: Key) -> Key {
        self.registry[key].context.expect("an object on a device")
    }

    pub(super) fn card_of(&self, key: Key) -> usize {
        self.contexts[self.context_of(key)].card
    }

    /// Checks that `key` names a usable object.
    pub(super) fn check(&mut self, verb: &str, key: Key, kind: Kind) -> Outcome {
        let Some(entry) = self.registry.0.get(&key).filter(|entry| entry.kind == kind) else {
            let detail = format!("{verb}: {key:#x} is no live {kind:?}");
            return self.refuse(key, Rule::UseAfterDestroy, libc::EINVAL, detail);
        };
        if entry.context.is_some_and(|context| self.contexts[context].closed) {
            let detail = format!("{verb}: the context of this {kind:?} has been closed");
            return self.refuse(key, Rule::ClosedContext, libc::EIO, detail);
        }
        Ok(())
    }

    /// Starts a verb that can fail: checks its object and counts the call.
    pub(crate) fn begin(&mut self, verb: &'static str, key: Key, kind: Kind) -> Outcome {
        self.check(verb, key, kind)?;
        self.count(self.registry[key].fabric, verb)
    }

    /// Starts a verb that enters the kernel, and so needs the device.
    pub(super) fn begin_on_device(&mut self, verb: &'static str, key: Key, kind: Kind) -> Outcome {
        self.begin(verb, key, kind)?;
        self.device_present(key)
    }

    pub(super) fn device_present(&self, key: Key) -> Outcome {
        match self.registry[key].context {
            Some(context) if self.contexts[context].removed => Err(libc::EIO),
            _ => Ok(()),
        }
    }

    /// Fails with `ENOMEM` if the card of `context` already has `limit` objects in `table`.
    pub(super) fn room_in<T>(&self, table: &Table<T>, context: Key, limit: u32) -> Outcome {
        let limit = limit as usize;
        let full = table.0.len() >= limit
            && self.on_card(table, self.contexts[context].card).len() >= limit;
        if full { Err(libc::ENOMEM) } else { Ok(()) }
    }

    /// The objects in `table` whose entry matches, oldest first, so that a seed repeats.
    pub(super) fn by_age<T>(&self, table: &Table<T>, matches: impl Fn(&Entry) -> bool) -> Vec<Key> {
        let mut keys: Vec<_> =
            table.0.keys().copied().filter(|&key| matches(&self.registry[key])).collect();
        keys.sort_by_key(|&key| self.registry[key].age);
        keys
    }

    pub(crate) fn on_card<T>(&self, table: &Table<T>, card: usize) -> Vec<Key> {
        self.by_age(table, |entry| entry.context.is_some_and(|c| self.contexts[c].card == card))
    }

    pub(crate) fn qps_of_fabric(&self, fabric: usize) -> Vec<Key> {
        self.by_age(&self.qps, |entry| entry.fabric == Some(fabric))
    }

    pub(super) fn note_fetched(&mut self, key: Key) {
        self.registry[key].unacked.push(this_thread());
    }

    pub(super) fn note_acked(&mut self, key: Key) {
        let Some(entry) = self.registry.0.get_mut(&key) else { return };
        if entry.unacked.is_empty() {
            return self.violate(key, Rule::TooManyAcks, "more events acknowledged than fetched");
        }
        let own = entry.unacked.iter().position(|&thread| thread == this_thread());
        entry.unacked.swap_remove(own.unwrap_or(0));
    }

    /// Whether another thread holds an event of this object, and so may be about to acknowledge it.
    pub(crate) fn event_held_elsewhere(&self, key: Key) -> bool {
        let threads = self.registry.0.get(&key).map_or(&[][..], |entry| &entry.unacked);
        threads.iter().any(|&thread| thread != this_thread())
    }

    pub(super) fn expect_acked(&mut self, verb: &str, key: Key) {
        let count = self.registry[key].unacked.len();
        if count > 0 {
            self.violate(key, Rule::UnackedEvent, format!("{verb} would wait for {count} events"));
        }
    }

    pub(crate) fn live(&self, fabric: usize) -> Live {
        let mut live = Live::default();
        for (&key, entry) in self.registry.0.iter().filter(|(_, e)| e.fabric == Some(fabric)) {
            *match entry.kind {
                Kind::Context if self.contexts[key].shared || self.contexts[key].closed => continue,
                Kind::Context => &mut live.contexts,
                Kind::List => &mut live.device_lists,
                Kind::Pd => &mut live.protection_domains,
                Kind::Mr => &mut live.regions,
                Kind::CompChannel => &mut live.completion_channels,
                Kind::Cq => &mut live.completion_queues,
                Kind::Qp => &mut live.queue_pairs,
                Kind::EventChannel => &mut live.event_channels,
                Kind::Id => &mut live.ids,
                Kind::CmEvent => &mut live.cm_events,
            } += 1;
        }
        live
    }
}
