//! The connections that have passed one file to their shared-memory peers.
//!
//! Invariant: dropping the list tells each of them that the memory has been freed.

use std::sync::{Mutex, Weak};

use super::weak_list::push_pruned;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;

/// A connection whose shared-memory peer has mapped a chunk, or a region of one-sided access.
pub(crate) trait Exporter: Send + Sync {
    /// The memory with this id has been freed, so the peer can unmap it.
    fn retire(&self, id: u64);
}

pub(crate) struct Exporters {
    /// The id of the chunk or the region.
    id: u64,
    list: Mutex<Vec<Weak<dyn Exporter>>>,
    fork_generation: ForkGeneration,
}

impl Exporters {
    pub(crate) fn new(id: u64) -> Self {
        Self { id, list: Mutex::default(), fork_generation: ForkGeneration::current() }
    }

    pub(crate) fn add(&self, exporter: Weak<dyn Exporter>) {
        push_pruned(&mut lock(&self.list), exporter);
    }
}

impl Drop for Exporters {
    fn drop(&mut self) {
        if self.fork_generation.is_current() {
            for exporter in lock(&self.list).iter().filter_map(Weak::upgrade) {
                exporter.retire(self.id);
            }
        }
    }
}
