//! A bounds-checked view of a [`Mapping`], which it keeps alive.
//!
//! No offset, however wrong, reaches outside the view, and no slice ever covers a whole ring. Who
//! may touch which bytes *when* is decided by the ring's cursors and the pool's free lists: callers
//! lend only a range that these have given to them alone. Bytes that an untrusted peer can write are
//! never lent; they go through [`Pages::copy_out`].

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ringway_ring::{HEADER_LEN, Memory};
use rustix::thread::futex;

use super::mapping::Mapping;

pub(crate) const CACHE_LINE: usize = 64;
/// How far ahead a streaming writer asks for cache lines: a dozen small messages. The fence after a send
/// waits for them, and so does a full store buffer. Between distant cores this doubles a stream's rate.
pub(crate) const WRITE_AHEAD: usize = 1024;

/// Where a ring starts in its region: payloads are then aligned to 16, and a frame of 64 bytes lies in
/// one cache line. Measured: with its header in the line before, a round trip took 1.3 times as long.
const RING_START: usize = 16 - HEADER_LEN;

/// The instruction for x86-64 or for aarch64. Elsewhere it does nothing.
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

#[derive(Clone)]
pub(crate) struct Pages {
    start: NonNull<u8>,
    len: usize,
    mapping: Arc<Mapping>,
}

// SAFETY: the region is `Send` and `Sync`, and the module's rule keeps accesses apart.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

/// Names a region without keeping it mapped.
pub(crate) struct WeakMapping(Weak<Mapping>);

impl WeakMapping {
    /// The bytes at `range`, if the region is still mapped and has them.
    #[inline]
    pub(crate) fn part(&self, range: Range<usize>) -> Option<Pages> {
        let mapping = self.0.upgrade().filter(|mapping| range.end <= mapping.len())?;
        let whole = Pages { start: mapping.start(), len: mapping.len(), mapping };
        Some(Pages { start: whole.at(&range), len: range.len(), mapping: whole.mapping })
    }
}

impl Pages {
    pub(crate) fn new(mapping: Mapping) -> Self {
        Self { start: mapping.start(), len: mapping.len(), mapping: Arc::new(mapping) }
    }

    pub(crate) fn weak_mapping(&self) -> WeakMapping {
        WeakMapping(Arc::downgrade(&self.mapping))
    }

    /// The length of a region that holds a ring of `size` bytes.
    pub(crate) const fn ring_mapping_len(size: usize) -> usize {
        RING_START + size
    }

    /// The ring of `size` bytes in this region.
    pub(crate) fn ring(&self, size: usize) -> Self {
        self.part(RING_START..RING_START + size)
    }

    #[inline]
    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        Self { start: self.at(&range), len: range.len(), mapping: self.mapping.clone() }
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

    #[inline]
    fn at(&self, range: &Range<usize>) -> NonNull<u8> {
        if range.start > range.end || range.end > self.len {
            out_of_bounds();
        }
        // SAFETY: checked to be inside the view, which is inside the region.
        unsafe { self.start.add(range.start) }
    }

    #[inline]
    pub(crate) fn lend(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the bytes are in bounds and initialised, and by the module's rule nobody writes
        // them while they are lent.
        unsafe { std::slice::from_raw_parts(self.at(&range).as_ptr(), range.end - range.start) }
    }

    #[inline]
    pub(crate) fn lend_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        debug_assert!(self.mapping.is_writable());
        // SAFETY: as in `lend`, and nobody else reads them either.
        unsafe { std::slice::from_raw_parts_mut(self.at(&range).as_ptr(), range.end - range.start) }
    }

    /// Copies bytes that a peer may be changing, without forming a reference to them.
    #[inline]
    pub(crate) fn copy_out(&self, offset: usize, to: &mut [u8]) {
        let from = self.at(&(offset..offset + to.len()));
        // SAFETY: the source is in bounds, and cannot overlap an exclusive borrow. A racing write
        // by another process or a device changes which bytes we get, and any bytes are valid.
        unsafe { from.as_ptr().copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
        // Keeps the compiler from reading the source again in place of the copy.
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    }

    /// Whether this is a forked child, and writing here would change the parent's memory.
    pub(crate) fn is_shared_with_parent(&self) -> bool {
        self.mapping.is_shared_with_parent()
    }

    /// The same bytes, equally aligned, in memory of this process alone.
    ///
    /// # Panics
    /// If the system has no memory for them.
    #[cold]
    pub(crate) fn private_copy(&self) -> Self {
        let skip = self.address() as usize % CACHE_LINE;
        let mapping =
            Mapping::private(skip + self.len.max(1)).unwrap_or_else(|error| panic!("{error}"));
        let mut copy = Self::new(mapping).part(skip..skip + self.len);
        self.copy_out(0, copy.lend_mut(0..self.len));
        copy
    }

    /// Takes the whole region out of this process's resident memory, if it is a file's.
    pub(crate) fn evict(&self) {
        self.mapping.evict();
    }

    /// Asks for the cache line at `offset`, to write it soon.
    #[inline]
    pub(crate) fn prepare_to_write(&self, offset: usize) {
        prefetch!("prefetchw", "prfm pstl1keep,", self.start.as_ptr().wrapping_add(offset));
    }

    /// Asks for the cache line at `offset`, to read it soon.
    #[inline]
    pub(crate) fn prepare_to_read(&self, offset: usize) {
        prefetch!("prefetcht0", "prfm pldl1keep,", self.start.as_ptr().wrapping_add(offset));
    }

    /// The word at `offset`. Views that are used for words start and end on word boundaries.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        debug_assert!((self.address() as usize | self.len | offset).is_multiple_of(8));
        if offset >= self.len {
            out_of_bounds();
        }
        // SAFETY: in bounds and aligned, and accessed only as an atomic while it serves as a word.
        unsafe { AtomicU64::from_ptr(self.start.add(offset).as_ptr().cast()) }
    }

    fn futex(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the low half of a word on these little-endian targets. Only the kernel reads it
        // at this width.
        unsafe { AtomicU32::from_ptr(self.word(offset).as_ptr().cast()) }
    }

    /// Sleeps while the word at `offset` holds `value`. It may return early for no reason.
    pub(crate) fn wait(&self, offset: usize, value: u32, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let _ = futex::wait(self.futex(offset), futex::Flags::empty(), value, timeout.as_ref());
    }

    /// Wakes whoever waits on the word at `offset`, in any process.
    pub(crate) fn wake(&self, offset: usize) {
        let _ = futex::wake(self.futex(offset), futex::Flags::empty(), i32::MAX as u32);
    }
}

#[cold]
#[inline(never)]
fn out_of_bounds() -> ! {
    panic!("an offset outside its memory")
}

impl Memory for Pages {
    #[inline]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        // A peer's ring is mapped read-only, where only a relaxed load is allowed.
        let word = self.word(offset).load(Ordering::Relaxed);
        if order != Ordering::Relaxed {
            std::sync::atomic::fence(order);
        }
        u64::from_le(word)
    }

    #[inline]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).store(value.to_le(), order);
    }

    #[inline]
    fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64 {
        u64::from_le(self.word(offset).swap(value.to_le(), order))
    }
}
