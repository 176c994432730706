//! A range of a mapping, with no access to its bytes. Invariant: the range lies inside the mapping.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, compiler_fence};

use ringway_ring::HEADER_LEN;

use crate::sys::linux::mapping::{Mapping, MappingAccess};

/// The bytes in a cache line of x86-64 and of most aarch64 processors.
pub(crate) const CACHE_LINE: usize = 64;
/// How many bytes ahead a streaming writer prefetches: a dozen small messages. Without the prefetch,
/// the fence after a send and a full store buffer both wait for those cache lines. Between distant
/// cores it doubles a stream's rate.
pub(crate) const WRITE_AHEAD: usize = 1024;

/// The offset of a ring in its mapping. It aligns payloads to 16, and puts a frame of 64 bytes in one
/// cache line. Measured: with the header in the line before, a round trip took 1.3 times as long.
const RING_START: usize = 16 - HEADER_LEN;

/// Runs the given prefetch instruction of x86-64 or of aarch64. On other targets it does nothing.
macro_rules! prefetch {
    ($x86:literal, $arm:literal, $line:expr) => {
        let _line = $line;
        #[cfg(target_arch = "x86_64")]
        prefetch!($x86, _line);
        #[cfg(target_arch = "aarch64")]
        prefetch!($arm, _line);
    };
    ($instruction:literal, $line:ident) => {
        // SAFETY: a prefetch never faults and changes no memory.
        unsafe {
            std::arch::asm!(
                concat!($instruction, " [{}]"),
                in(reg) $line,
                options(readonly, nostack, preserves_flags),
            );
        }
    };
}

/// Keeps a range mapped and names its address. Rust code cannot read or write through it.
#[derive(Clone)]
pub(crate) struct Pages {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    pub(super) mapping: Arc<Mapping>,
}

// SAFETY: `Mapping` is `Send` and `Sync`. The views that dereference `start` follow the borrow rules.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub(in crate::sys) fn new(mapping: Mapping) -> Self {
        Self { start: mapping.start(), len: mapping.len(), mapping: Arc::new(mapping) }
    }

    /// The length of a mapping that holds a ring of `size` bytes.
    pub(crate) const fn ring_mapping_len(size: usize) -> usize {
        RING_START + size
    }

    /// Where a ring of `size` bytes lies in its mapping.
    pub(crate) const fn ring_range(size: usize) -> Range<usize> {
        RING_START..RING_START + size
    }

    #[inline]
    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        Self { start: self.start_of(&range), len: range.len(), mapping: self.mapping.clone() }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The address of the first byte, as a device knows it.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.mapping.access() != MappingAccess::ReadOnly
    }

    /// The first byte, for an application that takes over the duty to keep the rules.
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Fills the page tables of `range` in the whole mapping, if it is a file's.
    pub(crate) fn populate(&self, range: Range<usize>) {
        self.mapping.populate(range);
    }

    /// Takes the whole mapping out of this process's resident memory, if it is a file's.
    pub(crate) fn evict(&self) {
        self.mapping.evict();
    }

    /// Prefetches the cache line at `offset` for writing.
    #[inline]
    pub(crate) fn prepare_to_write(&self, offset: usize) {
        prefetch!("prefetchw", "prfm pstl1keep,", self.start.as_ptr().wrapping_add(offset));
    }

    /// Prefetches the cache line at `offset` for reading.
    #[inline]
    pub(crate) fn prepare_to_read(&self, offset: usize) {
        prefetch!("prefetcht0", "prfm pldl1keep,", self.start.as_ptr().wrapping_add(offset));
    }

    /// A pointer to the first byte of `range`.
    ///
    /// # Panics
    /// If `range` is not inside this view.
    #[inline]
    pub(in crate::sys) fn start_of(&self, range: &Range<usize>) -> NonNull<u8> {
        // With a panic of its own, each check compiles to one comparison and one branch.
        if range.start > range.end {
            reversed_range();
        }
        if range.end > self.len {
            out_of_bounds();
        }
        // SAFETY: checked to be inside the view, which is inside the mapping.
        unsafe { self.start.add(range.start) }
    }

    /// The bytes at `range`, which are mapped and initialised.
    #[inline]
    pub(super) fn raw_slice(&self, range: Range<usize>) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start_of(&range), range.end - range.start)
    }

    /// Copies bytes that a peer may be changing, without forming a reference to them.
    ///
    /// # Safety
    /// No `&mut [u8]` may cover these pages during the call.
    #[inline]
    pub(super) unsafe fn copy_out(&self, offset: usize, to: &mut [u8]) {
        let from = self.start_of(&(offset..offset + to.len()));
        // SAFETY: the source is in bounds, and the caller rules out that `to` overlaps it. A racing
        // write by another process or a device changes which bytes we get, and any bytes are valid.
        unsafe { from.as_ptr().copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
        // Keeps the compiler from reading the source again in place of the copy.
        compiler_fence(Ordering::SeqCst);
    }
}

#[cold]
#[inline(never)]
pub(super) fn out_of_bounds() -> ! {
    panic!("an offset outside its memory")
}

#[cold]
#[inline(never)]
fn reversed_range() -> ! {
    panic!("a range that ends before it starts")
}
