//! A chunk: one mapping of a pool, and on shared memory one file.
//!
//! Invariant: a chunk is deregistered from every device before its memory is freed.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use super::exporters::{Exporter, Exporters};
use super::maintenance::{retry_on_fd_shortage, retry_on_memory_shortage};
use super::registered::RegisteredIn;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::descriptors::{Permit, refill_spares};
use crate::sys::linux::mapping::{Mapping, PageSize, Writers};
use crate::sys::linux::pages::{ClaimablePages, OwnedPages, Pages};
use crate::sys::lock;

/// The file that a shared-memory peer maps. It is sealed against the peer's writes.
struct ChunkFile {
    fd: OwnedFd,
    /// Lets a private pool keep `fd` open after passing it, in case the pool gets a second peer.
    permit: Option<Permit>,
    /// The file has been passed to a peer.
    is_passed: bool,
}

/// Who allocated a chunk's memory.
#[derive(PartialEq, Eq)]
enum Owner {
    Pool,
    /// The memory is from `Pool::register`.
    Application,
}

pub(crate) struct Chunk {
    exporters: Exporters,
    /// Declared before `memory`, which it must not outlive.
    pub(super) registered_in: RegisteredIn,
    memory: ClaimablePages,
    owner: Owner,
    /// `None` if the chunk never had a file, or if the file has been closed.
    file: Mutex<Option<ChunkFile>>,
}

impl Chunk {
    /// A chunk of anonymous memory, which no peer can map.
    pub(super) fn private(len: usize, page_size: PageSize) -> Result<Arc<Self>> {
        let mapping = retry_on_memory_shortage(|| Mapping::private_with(len, page_size))?;
        Ok(Self::new(mapping, None, Owner::Pool))
    }

    /// A chunk with a file, which a shared-memory peer can map.
    pub(super) fn shared(
        len: usize,
        page_size: PageSize,
        mut permit: Option<Permit>,
    ) -> Result<Arc<Self>> {
        let (mapping, fd) = retry_on_fd_shortage(|| {
            let result =
                retry_on_memory_shortage(|| Mapping::shared_with(len, Writers::Owner, page_size));
            if result.is_err() {
                // After any shortage, the file is not kept open longer than it must be.
                permit = None;
            }
            result
        })?;
        Ok(Self::new(mapping, Some(ChunkFile { fd, permit, is_passed: false }), Owner::Pool))
    }

    /// A chunk of the application's own memory.
    pub(super) fn adopt(mapping: Mapping) -> Arc<Self> {
        Self::new(mapping, None, Owner::Application)
    }

    fn new(mapping: Mapping, file: Option<ChunkFile>, owner: Owner) -> Arc<Self> {
        let registered_in = RegisteredIn::new();
        Arc::new(Self {
            exporters: Exporters::new(registered_in.id()),
            registered_in,
            memory: ClaimablePages::new(mapping),
            owner,
            file: Mutex::new(file),
        })
    }

    /// An id that no other chunk of this process ever has.
    pub(crate) fn id(&self) -> u64 {
        self.registered_in.id()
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

    pub(super) fn is_application_memory(&self) -> bool {
        self.owner == Owner::Application
    }

    #[inline]
    pub(crate) fn offset_of(&self, address: u64) -> usize {
        (address - self.pages().address()) as usize
    }

    /// The offsets of `bytes`, which must lie in this chunk.
    #[inline]
    pub(crate) fn range_of(&self, bytes: &[u8]) -> Range<usize> {
        let start = self.offset_of(bytes.as_ptr().addr() as u64);
        start..start + bytes.len()
    }

    pub(crate) fn has_file(&self) -> bool {
        lock(&self.file).is_some()
    }

    /// Calls `send` to pass the chunk's file to the peer of `exporter`, and remembers to tell
    /// `exporter` when the chunk is freed. Fails if the chunk has no file.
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
        file.is_passed = true;
        self.exporters.add(exporter);
        Ok(())
    }

    /// Closes the file unless it has a permit. A private pool calls this after passing the file.
    pub(super) fn close_file_unless_permitted(&self) {
        let has_closed = lock(&self.file).take_if(|file| file.permit.is_none()).is_some();
        if has_closed {
            refill_spares();
        }
    }

    /// Closes the file if the peer has it. A private pool calls this when file descriptors run out.
    pub(super) fn close_file_if_passed(&self) {
        lock(&self.file).take_if(|file| file.is_passed);
    }

    /// Whether any device has been asked to register the chunk.
    pub(crate) fn has_domain(&self) -> bool {
        self.registered_in.has_domain()
    }
}
