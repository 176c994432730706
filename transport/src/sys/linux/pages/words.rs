//! Memory that both ends of a connection write. Invariant: it is accessed only as aligned atomics.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use ringway_ring::Memory;
use rustix::thread::futex;

use super::range::{Pages, out_of_bounds};
use crate::sys::linux::mapping::{Mapping, MappingAccess};

/// The size and the alignment of a word.
pub(super) const WORD: usize = size_of::<AtomicU64>();

/// Loads a little-endian word. Unlike an acquire load, this is allowed on a read-only mapping.
#[inline]
pub(super) fn load_relaxed_then_fence(word: &AtomicU64, order: Ordering) -> u64 {
    let value = word.load(Ordering::Relaxed);
    if order != Ordering::Relaxed {
        fence(order);
    }
    u64::from_le(value)
}

/// `LEN` bytes of atomic words. The length is a constant, so checks of constant offsets cost nothing.
#[derive(Clone)]
pub(crate) struct SharedWords<const LEN: usize>(Pages);

impl<const LEN: usize> SharedWords<LEN> {
    /// Cuts `N` views from the start of a mapping.
    ///
    /// # Panics
    /// If the mapping is too short, or was not made with `Writers::Both`.
    pub(crate) fn split<const N: usize>(mapping: Mapping) -> [Self; N] {
        const { assert!(LEN.is_multiple_of(WORD)) };
        assert_eq!(mapping.access(), MappingAccess::BothWrite);
        let pages = Pages::new(mapping);
        std::array::from_fn(|index| Self(pages.part(index * LEN..(index + 1) * LEN)))
    }

    #[inline]
    pub(crate) fn pages(&self) -> &Pages {
        &self.0
    }

    /// # Panics
    /// If `offset` is out of bounds or not a multiple of 8.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        if offset >= LEN || !offset.is_multiple_of(WORD) {
            out_of_bounds();
        }
        // SAFETY: the view starts a multiple of `WORD` into a page, so the word is aligned and in
        // bounds. The mapping is writable, and no other kind of view accepts it.
        unsafe { AtomicU64::from_ptr(self.0.start.add(offset).as_ptr().cast()) }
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

    /// Wakes every thread that waits on the word at `offset`, in any process.
    pub(crate) fn wake(&self, offset: usize) {
        let _ = futex::wake(self.futex(offset), futex::Flags::empty(), i32::MAX as u32);
    }
}

impl<const LEN: usize> Memory for SharedWords<LEN> {
    #[inline]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        load_relaxed_then_fence(self.word(offset), order)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::linux::mapping::Writers;

    #[test]
    #[should_panic(expected = "an offset outside its memory")]
    fn a_misaligned_word_is_refused() {
        let [words] = SharedWords::<64>::split(Mapping::shared(64, Writers::Both).unwrap().0);
        words.word(60);
    }
}
