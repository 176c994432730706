//! One piece of a pool's memory. Invariant: no device can reach it by the time it is freed.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::domain::Domain;
use crate::error::Result;
use crate::os::lock;
use crate::os::pages::Pages;
use crate::os::process::Birth;
use crate::os::region::{Region, Writers};

pub(crate) struct Chunk {
    id: u64,
    pages: Pages,
    /// What a shared-memory peer maps. It is sealed against the peer's writes.
    file: Option<OwnedFd>,
    /// The domains in which it has been registered.
    domains: Mutex<Vec<Arc<Domain>>>,
    /// Whether the last try to register it failed. It is a hint, and orders nothing.
    pub(super) unlockable: AtomicBool,
    birth: Birth,
}

impl Chunk {
    pub(super) fn allocate(len: usize, shareable: bool) -> Result<Arc<Self>> {
        if shareable {
            Region::shared(len, Writers::Owner).map(|(region, file)| Self::new(region, Some(file)))
        } else {
            Region::private(len).map(|region| Self::new(region, None))
        }
    }

    pub(super) fn new(region: Region, file: Option<OwnedFd>) -> Arc<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let id = LAST_ID.fetch_add(1, Ordering::Relaxed);
        let (pages, birth) = (Pages::new(region), Birth::here());
        Arc::new(Self {
            id,
            pages,
            file,
            domains: Mutex::default(),
            unlockable: false.into(),
            birth,
        })
    }

    /// Unique in this process, and never used again.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn pages(&self) -> &Pages {
        &self.pages
    }

    pub(crate) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// Whether any device has been asked to register it.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_met_a_device(&self) -> bool {
        self.unlockable.load(Ordering::Relaxed) || !lock(&self.domains).is_empty()
    }

    pub(super) fn remember(&self, domain: &Arc<Domain>) {
        let mut domains = lock(&self.domains);
        // A domain that only this chunk still names is closed.
        domains.retain(|known| Arc::strong_count(known) > 1 && !Arc::ptr_eq(known, domain));
        domains.push(domain.clone());
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.birth.is_here() {
            lock(&self.domains).iter().for_each(|domain| domain.forget(self.id));
        }
    }
}
