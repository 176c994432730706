//! Keeping the library's own use of descriptors within `ulimit -n`.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getrlimit};

use super::process::PerProcess;
use crate::sys::lock;

/// The process's limit on open descriptors.
pub(crate) fn descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// A part of the descriptor limit, for the whole process. The count orders nothing.
pub(crate) struct Quota {
    divisor: u64,
    taken: AtomicU64,
}

/// Descriptors that are only kept in case they are needed again: 64 of the usual 1,024.
pub(crate) static OPTIONAL: Quota = Quota { divisor: 16, taken: AtomicU64::new(0) };

/// Files that wait unread on a socket behind another. The kernel lets a user have as many unread as
/// `ulimit -n`. A connection takes two descriptors, so the other half covers one file for each.
pub(crate) static UNREAD: Quota = Quota { divisor: 2, taken: AtomicU64::new(0) };

impl Quota {
    pub(crate) fn has_room(&self) -> bool {
        self.taken.load(Ordering::Relaxed) < descriptor_limit() as u64 / self.divisor
    }
}

/// One descriptor's place in a quota.
pub(crate) struct Permit(&'static Quota);

impl Permit {
    pub(crate) fn new(quota: &'static Quota) -> Option<Self> {
        quota.has_room().then(|| Self::regardless(quota))
    }

    /// Counts a descriptor whether or not there is room.
    pub(crate) fn regardless(quota: &'static Quota) -> Self {
        quota.taken.fetch_add(1, Ordering::Relaxed);
        Self(quota)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Ordering::Relaxed);
    }
}

/// One to pass a chunk and one to receive one at the same time.
const SPARE_COUNT: usize = 2;

/// Descriptors that hold a place for a chunk's file, so that open connections carry big messages while
/// the process has no other descriptor free.
static SPARES: PerProcess<Vec<OwnedFd>> = PerProcess::new();

pub(crate) fn refill_spares() {
    let mut spares = lock(SPARES.get());
    while spares.len() < SPARE_COUNT {
        // With none free, the next call tries again.
        let Ok(spare) = eventfd(0, EventfdFlags::CLOEXEC) else { return };
        spares.push(spare);
    }
}

/// Frees one descriptor. Returns false if no spare is left.
pub(crate) fn release_spare() -> bool {
    lock(SPARES.get()).pop().is_some()
}
