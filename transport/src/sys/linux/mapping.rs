//! Mapped memory. Invariant: every byte of a region can be touched for as long as it lives, whatever
//! a peer does, because shared files are sealed against shrinking before they are mapped.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::process::ForkGeneration;
use crate::error::{Error, ErrorContext, ErrorKind, Result};

/// The usual huge page. It is always asked for by size: where the default is 1 GiB, a small chunk would
/// take a whole one, and could not be unmapped.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Who may write a shared region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writers {
    Owner,
    Both,
}

pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    writable: bool,
    /// A mapping of a file, which a fork does not copy.
    shared: bool,
    /// Whoever keeps the memory alive, if it is not a mapping of ours.
    owner: Option<Box<dyn Any + Send + Sync>>,
    fork_generation: ForkGeneration,
}

// SAFETY: a region is an address range that belongs to no thread. It gives no access by itself.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory of this process alone.
    pub(crate) fn private(len: usize) -> Result<Self> {
        let map = |flags| {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
            unsafe { mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE | flags) }
        };
        let huge = if len.is_multiple_of(HUGE_PAGE) {
            map(MapFlags::HUGETLB | MapFlags::HUGE_2MB)
        } else {
            Err(Errno::INVAL)
        };
        let start = huge.or_else(|_| map(MapFlags::empty()));
        let start = start.map_err(|cause| memory_error(format_args!("map {len} bytes"), cause))?;
        Ok(Self::mapped(start.cast(), len, true))
    }

    /// Zeroed memory, allocated now, and the sealed file through which a peer can map it.
    pub(crate) fn shared(len: usize, writers: Writers) -> Result<(Self, OwnedFd)> {
        // Beyond this limit `ftruncate` raises SIGXFSZ, which kills the process.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| len as u64 > limit)
        {
            let text = format!(
                "cannot allocate {len} bytes of shared memory: the limit on a file's size is {limit} \
                 bytes; raise it with `ulimit -f`"
            );
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        let make = |flags| -> Result<_, Errno> {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | flags;
            let file = fs::memfd_create("ringway", flags)?;
            fs::ftruncate(&file, len as u64)?;
            // In steps: a signal undoes the step that it interrupts.
            for at in (0..len).step_by(HUGE_PAGE) {
                let (at, step) = (at as u64, HUGE_PAGE.min(len - at) as u64);
                retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), at, step))?;
            }
            let mapping = Self::map(file.as_fd(), len, true)?;
            fs::fcntl_add_seals(&file, seals(writers))?;
            Ok((mapping, file))
        };
        let huge = if len.is_multiple_of(HUGE_PAGE) {
            make(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
        } else {
            Err(Errno::INVAL)
        };
        huge.or_else(|_| make(MemfdFlags::empty())).map_err(|cause| {
            memory_error(format_args!("allocate {len} bytes of shared memory"), cause)
        })
    }

    /// Maps a peer's file whole, if it is sealed and its length is acceptable.
    pub(crate) fn of_peer(
        file: BorrowedFd<'_>,
        lens: std::ops::RangeInclusive<usize>,
        writers: Writers,
    ) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(file).unwrap_or(SealFlags::empty());
        if !sealed.contains(seals(writers)) {
            return Err(Error::protocol("a descriptor that is not sealed shared memory"));
        }
        let len = fs::fstat(file).cannot("examine the peer's memory")?.st_size as usize;
        if !lens.contains(&len) {
            return Err(Error::protocol(format_args!("shared memory of {len} bytes")));
        }
        Self::map(file, len, writers == Writers::Both).map_err(|cause| match cause {
            Errno::NOMEM | Errno::NFILE => memory_error(format_args!("map {len} bytes"), cause),
            _ => Error::protocol(format_args!("memory that cannot be mapped ({cause})")),
        })
    }

    /// Takes in memory that the application owns.
    ///
    /// # Safety
    /// `memory` must be initialised, writable and touched by nobody else until `owner` is dropped.
    pub(crate) unsafe fn adopt(memory: NonNull<[u8]>, owner: Box<dyn Any + Send + Sync>) -> Self {
        Self {
            start: memory.cast(),
            len: memory.len(),
            writable: true,
            shared: false,
            owner: Some(owner),
            fork_generation: ForkGeneration::current(),
        }
    }

    fn map(file: BorrowedFd<'_>, len: usize, writable: bool) -> Result<Self, Errno> {
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { mm::mmap(null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        let mut mapping = Self::mapped(start.cast(), len, writable);
        mapping.shared = true;
        Ok(mapping)
    }

    fn mapped(start: *mut u8, len: usize, writable: bool) -> Self {
        if len >= HUGE_PAGE {
            // SAFETY: this advice changes no contents. A system without huge pages refuses it.
            let _ = unsafe { mm::madvise(start.cast(), len, Advice::LinuxHugepage) };
        }
        Self {
            start: NonNull::new(start).expect("mmap gave null"),
            len,
            writable,
            shared: false,
            owner: None,
            fork_generation: ForkGeneration::current(),
        }
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(super) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_shared_with_parent(&self) -> bool {
        self.shared && !self.fork_generation.is_current()
    }

    /// Takes a file's pages out of this process's resident memory. They come back when they are read.
    pub(super) fn evict(&self) {
        if self.shared {
            // SAFETY: on a shared mapping of a file this advice changes no contents. If it is refused,
            // the pages stay.
            let _ =
                unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxDontNeed) };
        }
    }
}

/// Whether a file has holes, which whoever reads them first must pay for. `Mapping::shared` leaves none.
pub(crate) fn is_sparse(file: BorrowedFd<'_>) -> Result<bool> {
    let stat = fs::fstat(file).cannot("examine the peer's memory")?;
    Ok((stat.st_blocks as u64).saturating_mul(512) < stat.st_size as u64)
}

/// The kernel has one number for a lack of memory, of address space and of mappings.
#[cold]
fn memory_error(action: std::fmt::Arguments<'_>, cause: Errno) -> Error {
    let error = Error::os(action, cause);
    if cause != Errno::NOMEM {
        return error;
    }
    let address_space = match getrlimit(Resource::As).current {
        Some(limit) => format!("of address space (`ulimit -v` allows {limit} bytes), "),
        None => String::new(),
    };
    let advice = format!(
        "the process is out {address_space}of mappings (the sysctl vm.max_map_count) or of memory"
    );
    error.explained(ErrorKind::ResourceLimit, advice)
}

fn seals(writers: Writers) -> SealFlags {
    let size = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    // This seal spares the mappings that exist, so the owner goes on writing.
    if writers == Writers::Owner { size | SealFlags::FUTURE_WRITE } else { size }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Older kernels keep registered pages out of a forked child, which may have reused the address.
        if self.owner.is_none() && self.fork_generation.is_current() {
            // SAFETY: the mapping is ours, and every view of it holds this region alive.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
