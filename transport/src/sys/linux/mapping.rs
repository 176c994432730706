//! Mapped memory. Invariant: every byte of a mapping can be touched for as long as the mapping lives,
//! whatever a peer does, because shared files are sealed against shrinking before they are mapped.
//!
//! A [`Mapping`] gives no access to its bytes. The views in [`pages`](super::pages) do.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Mutex;

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::process::ForkGeneration;
pub(crate) use super::seals::Writers;
use super::seals::{is_sealed, seal};
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::sys::lock;

/// The usual huge page. It is always asked for by size: where the default is 1 GiB, a small chunk would
/// take a whole one, and could not be unmapped.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Who can write the bytes of one mapping. It decides which views accept the mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MappingAccess {
    /// They can be written only through this mapping.
    Exclusive,
    /// They cannot be written through this mapping.
    ReadOnly,
    BothWrite,
}

/// What keeps a mapping's memory alive.
enum Backing {
    Anonymous(ManuallyDrop<MmapRaw>),
    /// A shared mapping of a file, which a fork does not copy.
    File(ManuallyDrop<MmapRaw>),
    /// The application's memory, which is valid until its owner is dropped.
    Adopted {
        _owner: Box<dyn Any + Send + Sync>,
    },
}

pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    access: MappingAccess,
    backing: Backing,
    /// The start address and the length of each claimed range. They are disjoint and not empty.
    claims: Mutex<BTreeMap<usize, usize>>,
    fork_generation: ForkGeneration,
}

// SAFETY: a mapping is an address range that belongs to no thread. It gives no access by itself.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory of this process alone.
    pub(crate) fn private(len: usize) -> Result<Self> {
        Self::private_with(len, PageSize::Normal)
    }

    /// Like `private`, in pages of the `preferred` size if the system has enough of them.
    pub(crate) fn private_with(len: usize, preferred: PageSize) -> Result<Self> {
        let mmap = with_best_page_size(len, preferred, |page_size| match page_size {
            PageSize::Normal => {
                Ok(MmapOptions::new().len(len).map_anon().map_err(errno_of)?.into())
            }
            PageSize::Huge => map_huge_pages(len),
        });
        let mmap = mmap.map_err(|cause| memory_error(format_args!("map {len} bytes"), cause))?;
        Ok(Self::from_mmap(mmap, Backing::Anonymous, MappingAccess::Exclusive))
    }

    /// Zeroed memory, allocated now, and the sealed file through which a peer can map it.
    pub(crate) fn shared(len: usize, writers: Writers) -> Result<(Self, OwnedFd)> {
        Self::shared_with(len, writers, PageSize::Normal)
    }

    /// Like `shared`, in pages of the `preferred` size if the system has enough of them.
    pub(crate) fn shared_with(
        len: usize,
        writers: Writers,
        preferred: PageSize,
    ) -> Result<(Self, OwnedFd)> {
        // Beyond this limit `ftruncate` raises SIGXFSZ, which kills the process.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| len as u64 > limit)
        {
            let text = format!(
                "cannot allocate {len} bytes of shared memory: the limit on a file's size is {limit} \
                 bytes; raise it with `ulimit -f`"
            );
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        let access = match writers {
            Writers::Owner => MappingAccess::Exclusive,
            Writers::Both => MappingAccess::BothWrite,
        };
        let made = with_best_page_size(len, preferred, |page_size| {
            let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            if page_size == PageSize::Huge {
                flags |= MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
            }
            let file = fs::memfd_create("ringway", flags)?;
            fs::ftruncate(&file, len as u64)?;
            // In steps: a signal undoes the step that it interrupts.
            for offset in (0..len).step_by(HUGE_PAGE) {
                let step = HUGE_PAGE.min(len - offset) as u64;
                retry_on_intr(|| {
                    fs::fallocate(&file, FallocateFlags::empty(), offset as u64, step)
                })?;
            }
            let mapping = Self::map_file(file.as_fd(), len, access)?;
            seal(file.as_fd(), writers)?;
            Ok((mapping, file))
        });
        made.map_err(|cause| {
            memory_error(format_args!("allocate {len} bytes of shared memory"), cause)
        })
    }

    /// Maps a peer's file whole, if it is sealed and its length is acceptable.
    pub(crate) fn of_peer(
        file: BorrowedFd<'_>,
        lens: std::ops::RangeInclusive<usize>,
        writers: Writers,
    ) -> Result<Self> {
        let len = sealed_len(file, lens, writers)?;
        let access = match writers {
            Writers::Owner => MappingAccess::ReadOnly,
            Writers::Both => MappingAccess::BothWrite,
        };
        Self::map_peer_file(file, len, access)
    }

    /// Maps the file of a peer's region whole, if its size is sealed and at most `max_len`.
    pub(crate) fn of_peer_region(
        file: BorrowedFd<'_>,
        max_len: usize,
        is_writable: bool,
    ) -> Result<Self> {
        let len = sealed_len(file, 1..=max_len, Writers::Both)?;
        // The peer can punch holes in this file, and touching a hole among huge pages may raise SIGBUS.
        if !fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC as fs::FsWord) {
            return Err(Error::protocol("a region that is not ordinary shared memory"));
        }
        let access = if is_writable { MappingAccess::BothWrite } else { MappingAccess::ReadOnly };
        Self::map_peer_file(file, len, access)
    }

    fn map_peer_file(file: BorrowedFd<'_>, len: usize, access: MappingAccess) -> Result<Self> {
        Self::map_file(file, len, access).map_err(|cause| match cause {
            Errno::NOMEM | Errno::NFILE => memory_error(format_args!("map {len} bytes"), cause),
            _ => Error::protocol(format_args!("memory that cannot be mapped ({cause})")),
        })
    }

    /// Takes in memory that the application owns.
    ///
    /// # Safety
    /// `memory` must be initialised, writable and touched by nobody else until `owner` is dropped.
    pub(crate) unsafe fn adopt(memory: NonNull<[u8]>, owner: Box<dyn Any + Send + Sync>) -> Self {
        Self::new(memory, Backing::Adopted { _owner: owner }, MappingAccess::Exclusive)
    }

    /// Takes in memory that the application owns, and that is never written through this mapping.
    ///
    /// # Safety
    /// `memory` must be initialised, and written by nobody until `owner` is dropped.
    pub(crate) unsafe fn adopt_read_only(
        memory: NonNull<[u8]>,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self::new(memory, Backing::Adopted { _owner: owner }, MappingAccess::ReadOnly)
    }

    fn map_file(file: BorrowedFd<'_>, len: usize, access: MappingAccess) -> Result<Self, Errno> {
        let mmap = match access {
            MappingAccess::ReadOnly => MmapOptions::new().len(len).map_raw_read_only(&file),
            _ => MmapOptions::new().len(len).map_raw(&file),
        };
        Ok(Self::from_mmap(mmap.map_err(errno_of)?, Backing::File, access))
    }

    fn from_mmap(
        mmap: MmapRaw,
        backing: fn(ManuallyDrop<MmapRaw>) -> Backing,
        access: MappingAccess,
    ) -> Self {
        if mmap.len() >= HUGE_PAGE {
            // A system without transparent huge pages refuses this.
            let _ = mmap.advise(Advice::HugePage);
        }
        let start = NonNull::new(mmap.as_mut_ptr()).expect("mmap gave null");
        let memory = NonNull::slice_from_raw_parts(start, mmap.len());
        Self::new(memory, backing(ManuallyDrop::new(mmap)), access)
    }

    fn new(memory: NonNull<[u8]>, backing: Backing, access: MappingAccess) -> Self {
        Self {
            start: memory.cast(),
            len: memory.len(),
            access,
            backing,
            claims: Mutex::default(),
            fork_generation: ForkGeneration::current(),
        }
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(super) fn access(&self) -> MappingAccess {
        self.access
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whether this is a forked child, and writing here would change the parent's memory.
    pub(super) fn is_shared_with_parent(&self) -> bool {
        matches!(self.backing, Backing::File(_)) && !self.fork_generation.is_current()
    }

    /// Takes a file's pages out of this process's resident memory. They come back when they are read.
    pub(super) fn evict(&self) {
        if let Backing::File(mmap) = &self.backing {
            // SAFETY: on a shared mapping of a file this advice changes no contents. If it is refused,
            // the pages stay.
            let _ = unsafe { mmap.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }

    /// Fills the page tables of a file's `range`, so that a first touch takes no page fault.
    pub(super) fn populate(&self, range: std::ops::Range<usize>) {
        if let Backing::File(mmap) = &self.backing {
            // Linux before 5.14 refuses this, and the first touches are then slower.
            let _ = mmap.advise_range(Advice::PopulateRead, range.start, range.len());
        }
    }

    /// Records a claim of `len` bytes at `start`, or returns false if another claim overlaps them.
    pub(super) fn try_claim(&self, start: NonNull<u8>, len: usize) -> bool {
        if len == 0 {
            return true;
        }
        let start = start.addr().get();
        let mut claims = lock(&self.claims);
        // Claims are disjoint, so of those that start before the new one ends, the last reaches furthest.
        let last = claims.range(..start + len).next_back();
        if last.is_some_and(|(last_start, last_len)| last_start + last_len > start) {
            return false;
        }
        claims.insert(start, len);
        true
    }

    /// Removes the claim of exactly these bytes, if there is one. A claim that was split stays for good.
    #[inline(never)]
    pub(super) fn release_claim(&self, start: NonNull<u8>, len: usize) {
        // In a forked child, a thread that the child lacks may hold the lock.
        if !self.fork_generation.is_current() {
            return;
        }
        let start = start.addr().get();
        let mut claims = lock(&self.claims);
        if claims.get(&start) == Some(&len) {
            claims.remove(&start);
        }
    }
}

/// The length of a peer's file, if the file is sealed and its length is acceptable.
fn sealed_len(
    file: BorrowedFd<'_>,
    lens: std::ops::RangeInclusive<usize>,
    writers: Writers,
) -> Result<usize> {
    if !is_sealed(file, writers) {
        return Err(Error::protocol("a descriptor that is not sealed shared memory"));
    }
    let len = fs::fstat(file).cannot("examine the peer's memory")?.st_size as usize;
    if !lens.contains(&len) {
        return Err(Error::protocol(format_args!("shared memory of {len} bytes")));
    }
    Ok(len)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PageSize {
    /// The kernel may still use transparent huge pages.
    Normal,
    /// From those that the administrator has reserved.
    Huge,
}

/// Tries `make` with huge pages if they are `preferred` and `len` is a whole number of them, and then with
/// normal pages.
fn with_best_page_size<T>(
    len: usize,
    preferred: PageSize,
    make: impl Fn(PageSize) -> Result<T, Errno>,
) -> Result<T, Errno> {
    if preferred == PageSize::Huge
        && len > 0
        && len.is_multiple_of(HUGE_PAGE)
        && let Ok(made) = make(PageSize::Huge)
    {
        return Ok(made);
    }
    make(PageSize::Normal)
}

/// Private huge pages, all allocated now. A cgroup's limit is charged only when a page is allocated, and
/// a first touch beyond that limit would raise SIGBUS.
fn map_huge_pages(len: usize) -> Result<MmapRaw, Errno> {
    let mut options = MmapOptions::new();
    options.len(len).huge(Some(HUGE_PAGE.ilog2() as u8)).populate();
    let mmap = MmapRaw::from(options.map_anon().map_err(errno_of)?);
    // `MAP_POPULATE` reports no failure, so each page is checked.
    let is_present = |offset| {
        let mut state = 0;
        // SAFETY: the call writes one byte for each page of the range, which has one page.
        let result =
            unsafe { libc::mincore(mmap.as_mut_ptr().wrapping_add(offset).cast(), 1, &mut state) };
        result == 0 && state & 1 == 1
    };
    if (0..len).step_by(HUGE_PAGE).all(is_present) { Ok(mmap) } else { Err(Errno::NOMEM) }
}

/// The only error of memmap2's own is for a length over `isize::MAX`, to which mmap says `ENOMEM`.
fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::NOMEM)
}

/// Whether a file has holes, which whoever reads them first must pay for. `Mapping::shared` leaves none.
pub(crate) fn is_sparse(file: BorrowedFd<'_>) -> Result<bool> {
    let stat = fs::fstat(file).cannot("examine the peer's memory")?;
    Ok((stat.st_blocks as u64).saturating_mul(512) < stat.st_size as u64)
}

/// Explains `ENOMEM`, which the kernel gives for a lack of memory, of address space or of mappings.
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
    error.with_advice(ErrorKind::ResourceLimit, advice)
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Older kernels keep registered pages out of a forked child, which may have reused the address.
        if let Backing::Anonymous(mmap) | Backing::File(mmap) = &mut self.backing
            && self.fork_generation.is_current()
        {
            // SAFETY: `mmap` is not used again, and every view holds this mapping alive, so none is left.
            unsafe { ManuallyDrop::drop(mmap) };
        }
    }
}
