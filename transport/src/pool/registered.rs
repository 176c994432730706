//! The record of the domains in which one piece of memory may be registered.
//!
//! Invariant: dropping the record deregisters the memory from all of them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::domain::Domain;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;

pub(crate) struct RegisteredIn {
    id: u64,
    /// The domains that have been asked to register the memory.
    domains: Mutex<Vec<Weak<Domain>>>,
    fork_generation: ForkGeneration,
}

impl RegisteredIn {
    pub(crate) fn new() -> Self {
        // Relaxed: ids need only be unique.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            domains: Mutex::default(),
            fork_generation: ForkGeneration::current(),
        }
    }

    /// The id under which the domains know the memory. No other record of this process ever has it.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn has_domain(&self) -> bool {
        !lock(&self.domains).is_empty()
    }

    /// Records that `domain` may have memory regions with this id.
    pub(super) fn add_domain(&self, domain: &Arc<Domain>) {
        let mut domains = lock(&self.domains);
        let domain = Arc::downgrade(domain);
        domains.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&domain));
        domains.push(domain);
    }
}

impl Drop for RegisteredIn {
    fn drop(&mut self) {
        if self.fork_generation.is_current() {
            for domain in lock(&self.domains).iter().filter_map(Weak::upgrade) {
                domain.deregister_chunk(self.id);
            }
        }
    }
}
