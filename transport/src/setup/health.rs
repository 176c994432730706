//! How long a listener's clients have waited for its application, and the list of this process's listeners.
//!
//! A request counts from when it is queued until it is answered, so one that the application has taken and
//! sits on counts too.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crate::address::Address;
use crate::sys::linux::process::{ForkGeneration, PerProcess};
use crate::sys::lock;
use crate::wire::health::Health;

/// The requests of one listener that have not been answered.
#[derive(Default)]
pub(super) struct Unanswered(Mutex<UnansweredState>);

#[derive(Default)]
struct UnansweredState {
    /// By id, which is the order of arrival.
    arrivals: BTreeMap<u64, Instant>,
    last_id: u64,
}

impl Unanswered {
    pub(super) fn add(self: &Arc<Self>) -> UnansweredEntry {
        let mut state = lock(&self.0);
        state.last_id += 1;
        let id = state.last_id;
        state.arrivals.insert(id, Instant::now());
        UnansweredEntry { list: self.clone(), id, fork_generation: ForkGeneration::current() }
    }

    pub(super) fn health(&self) -> Health {
        let state = lock(&self.0);
        let longest_wait = state.arrivals.values().next().map_or(Duration::ZERO, Instant::elapsed);
        Health { waiting_requests: state.arrivals.len(), longest_wait }
    }
}

/// Counts one request until it is dropped.
pub(super) struct UnansweredEntry {
    list: Arc<Unanswered>,
    id: u64,
    fork_generation: ForkGeneration,
}

impl Drop for UnansweredEntry {
    fn drop(&mut self) {
        // In a forked child, one of the parent's threads may have held the lock at the fork.
        if self.fork_generation.is_current() {
            lock(&self.list.0).arrivals.remove(&self.id);
        }
    }
}

/// Keeps a listener in [`listeners`] until it is dropped.
pub(super) struct ListenerEntry {
    address: Address,
    unanswered: Arc<Unanswered>,
}

static LISTENERS: PerProcess<Vec<Weak<ListenerEntry>>> = PerProcess::new();

impl ListenerEntry {
    pub(super) fn new(address: Address, unanswered: Arc<Unanswered>) -> Arc<Self> {
        let entry = Arc::new(Self { address, unanswered });
        let mut entries = lock(LISTENERS.get());
        entries.retain(|entry| entry.strong_count() > 0);
        entries.push(Arc::downgrade(&entry));
        entry
    }
}

/// This process's listeners, oldest first.
pub(crate) fn listeners() -> Vec<(Address, Health)> {
    let entries: Vec<_> = lock(LISTENERS.get()).iter().filter_map(Weak::upgrade).collect();
    entries.iter().map(|entry| (entry.address.clone(), entry.unanswered.health())).collect()
}
