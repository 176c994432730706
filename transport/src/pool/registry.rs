//! The list of this process's pools. It cannot name `Pool`, which depends on it.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::sys::linux::process::{ForkGeneration, PerProcess};
use crate::sys::lock;

/// Always a `PoolState`.
type AnyPool = dyn Any + Send + Sync;

#[derive(Default)]
struct Registry {
    by_id: BTreeMap<u64, Weak<AnyPool>>,
    last_id: u64,
}

static POOLS: PerProcess<Registry> = PerProcess::new();

/// Keeps a pool in the list until it is dropped.
pub(super) struct RegistryEntry {
    pub(super) id: u64,
    fork_generation: ForkGeneration,
}

impl RegistryEntry {
    pub(super) fn new(pool: Weak<AnyPool>) -> Self {
        let mut registry = lock(POOLS.get());
        registry.last_id += 1;
        let id = registry.last_id;
        registry.by_id.insert(id, pool);
        Self { id, fork_generation: ForkGeneration::current() }
    }
}

impl Drop for RegistryEntry {
    fn drop(&mut self) {
        if self.fork_generation.is_current() {
            lock(POOLS.get()).by_id.remove(&self.id);
        }
    }
}

/// The pools that exist, by id.
pub(super) fn all() -> Vec<Arc<AnyPool>> {
    lock(POOLS.get()).by_id.values().filter_map(Weak::upgrade).collect()
}
