//! The timers of QPs and ids, which the card's thread serves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::raw::Handle;

/// When to process each QP or id again. A needless timer does no harm.
#[derive(Default)]
pub(crate) struct Timers {
    pub(crate) by_time: BTreeSet<(Instant, Handle)>,
    pub(crate) by_object: BTreeMap<Handle, Instant>,
    pub(crate) is_thread_started: bool,
}

impl Timers {
    /// Sets the timer of `handle` to `time`. Returns false, and changes nothing, if the timer already
    /// expires by then.
    pub(crate) fn set(&mut self, handle: Handle, time: Instant) -> bool {
        if self.by_object.get(&handle).is_some_and(|&planned| planned <= time) {
            return false;
        }
        self.cancel(handle);
        self.by_object.insert(handle, time);
        self.by_time.insert((time, handle));
        true
    }

    pub(crate) fn cancel(&mut self, handle: Handle) {
        if let Some(time) = self.by_object.remove(&handle) {
            self.by_time.remove(&(time, handle));
        }
    }
}
