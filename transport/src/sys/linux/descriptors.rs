//! Keeping the library's own use of file descriptors within `ulimit -n`: quotas for fds that it can do
//! without, and spare fds for those that it cannot.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getrlimit};

use super::process::PerProcess;
use crate::sys::lock;

/// The process's limit on open fds.
pub(crate) fn descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// A fraction of the fd limit, for the whole process.
pub(crate) struct Quota {
    /// The quota is the limit divided by this.
    divisor: u64,
    /// How many permits exist. Accesses are relaxed, since the count publishes no other data.
    taken: AtomicU64,
}

/// For fds that are only kept in case they are needed again: 64 of the usual 1,024.
pub(crate) static OPTIONAL: Quota = Quota { divisor: 16, taken: AtomicU64::new(0) };

/// For files that are passed over a socket while an earlier one is still unread there. The kernel lets a
/// user have as many unread files as `ulimit -n`. A connection takes two fds, so the other half of that
/// limit covers the first unread file of every connection.
pub(crate) static UNREAD: Quota = Quota { divisor: 2, taken: AtomicU64::new(0) };

impl Quota {
    pub(crate) fn has_room(&self) -> bool {
        self.taken.load(Ordering::Relaxed) < descriptor_limit() as u64 / self.divisor
    }
}

/// Counts one fd against a quota until it is dropped.
pub(crate) struct Permit(&'static Quota);

impl Permit {
    /// Gives `None` if the quota is used up.
    pub(crate) fn new(quota: &'static Quota) -> Option<Self> {
        quota.has_room().then(|| Self::regardless(quota))
    }

    /// Counts an fd whether or not there is room.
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

/// Enough to pass one chunk's file and to receive another at the same time.
const SPARE_COUNT: usize = 2;

/// Placeholder fds that are closed to make room for a chunk's file, so that open connections still carry
/// large messages when the process has no other fd free.
static SPARES: PerProcess<Vec<OwnedFd>> = PerProcess::new();

pub(crate) fn refill_spares() {
    let mut spares = lock(SPARES.get());
    while spares.len() < SPARE_COUNT {
        // If no fd is free, the next call tries again.
        let Ok(spare) = eventfd(0, EventfdFlags::CLOEXEC) else { return };
        spares.push(spare);
    }
}

/// Closes one spare fd. Returns false if no spare is left.
pub(crate) fn release_spare() -> bool {
    lock(SPARES.get()).pop().is_some()
}
