//! One piece of a pool's memory. Invariant: no device can reach it by the time it is freed.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::domain::Domain;
use super::maintenance::{retry_on_fd_shortage, retry_on_memory_shortage};
use super::weak_list::push_pruned;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::descriptors::{Permit, refill_spares};
use crate::sys::linux::mapping::{Mapping, Writers};
use crate::sys::linux::pages::{ClaimablePages, OwnedPages, Pages};
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;

/// A connection whose shared-memory peer has mapped a chunk.
pub(crate) trait Exporter: Send + Sync {
    /// The chunk with this id is gone, so the peer can unmap it.
    fn retire(&self, chunk: u64);
}

/// What a shared-memory peer maps. It is sealed against the peer's writes.
struct File {
    fd: OwnedFd,
    /// Lets a private pool keep it open after its peer has it, in case a second peer comes.
    permit: Option<Permit>,
    passed: bool,
}

pub(crate) struct Chunk {
    id: u64,
    memory: ClaimablePages,
    /// The memory belongs to the application, from `Pool::register`.
    adopted: bool,
    file: Mutex<Option<File>>,
    exporters: Mutex<Vec<Weak<dyn Exporter>>>,
    /// The domains that have been asked to register it.
    domains: Mutex<Vec<Arc<Domain>>>,
    fork_generation: ForkGeneration,
}

impl Chunk {
    pub(super) fn private(len: usize) -> Result<Arc<Self>> {
        Ok(Self::new(retry_on_memory_shortage(|| Mapping::private(len))?, None, false))
    }

    pub(super) fn shared(len: usize, mut permit: Option<Permit>) -> Result<Arc<Self>> {
        let (mapping, fd) = retry_on_fd_shortage(|| {
            // After any shortage the file is not kept longer than it must be.
            retry_on_memory_shortage(|| Mapping::shared(len, Writers::Owner))
                .inspect_err(|_| permit = None)
        })?;
        Ok(Self::new(mapping, Some(File { fd, permit, passed: false }), false))
    }

    pub(super) fn adopt(mapping: Mapping) -> Arc<Self> {
        Self::new(mapping, None, true)
    }

    fn new(mapping: Mapping, file: Option<File>, adopted: bool) -> Arc<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: LAST_ID.fetch_add(1, Ordering::Relaxed),
            memory: ClaimablePages::new(mapping),
            adopted,
            file: Mutex::new(file),
            exporters: Mutex::default(),
            domains: Mutex::default(),
            fork_generation: ForkGeneration::current(),
        })
    }

    /// Unique in this process, and never used again.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn pages(&self) -> &Pages {
        self.memory.pages()
    }

    /// Exclusive access to `range`, until the result is dropped.
    ///
    /// # Panics
    /// If a block already has any of those bytes.
    pub(super) fn claim(&self, range: Range<usize>) -> OwnedPages {
        self.memory.claim(range).expect("blocks of a chunk do not overlap")
    }

    pub(super) fn is_adopted(&self) -> bool {
        self.adopted
    }

    #[inline]
    pub(crate) fn offset_of(&self, address: u64) -> usize {
        (address - self.pages().address()) as usize
    }

    /// Where `bytes`, which lie in this chunk, are.
    #[inline]
    pub(crate) fn range_of(&self, bytes: &[u8]) -> Range<usize> {
        let start = self.offset_of(bytes.as_ptr().addr() as u64);
        start..start + bytes.len()
    }

    pub(crate) fn has_file(&self) -> bool {
        lock(&self.file).is_some()
    }

    /// Has `send` pass the file to the peer of `exporter`. Fails if there is no file.
    pub(crate) fn export(
        &self,
        exporter: Weak<dyn Exporter>,
        send: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut file = lock(&self.file);
        let Some(file) = file.as_mut() else {
            return Err(Error::new(ErrorKind::Other, "the buffer's chunk has no file to pass"));
        };
        send(file.fd.as_fd())?;
        file.passed = true;
        push_pruned(&mut lock(&self.exporters), exporter);
        Ok(())
    }

    /// For a private pool that has just passed the file: closes it unless it has a permit.
    pub(super) fn close_file_unless_permitted(&self) {
        if lock(&self.file).take_if(|file| file.permit.is_none()).is_some() {
            refill_spares();
        }
    }

    /// For a private pool when descriptors have run out.
    pub(super) fn close_file_if_passed(&self) {
        lock(&self.file).take_if(|file| file.passed);
    }

    /// Whether any device has been asked to register it.
    pub(crate) fn has_domain(&self) -> bool {
        !lock(&self.domains).is_empty()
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
        if !self.fork_generation.is_current() {
            return;
        }
        for domain in lock(&self.domains).iter() {
            domain.forget(self.id);
        }
        for exporter in lock(&self.exporters).iter().filter_map(Weak::upgrade) {
            exporter.retire(self.id);
        }
    }
}
