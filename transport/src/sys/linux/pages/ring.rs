//! The memory of rings: payloads as slices, and frame headers as atomic words.
//!
//! Invariant: a ring is not empty, and starts and ends at a multiple of 8.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use ringway_ring::Memory;

use super::owned::OwnedPages;
use super::peer::PeerPages;
use super::range::{Pages, out_of_bounds};
use super::words::{WORD, load_relaxed_then_fence};

fn assert_whole_words(ring: &Pages) {
    let is_aligned = (ring.address() as usize | ring.len()).is_multiple_of(WORD);
    assert!(is_aligned && ring.len() > 0, "a ring must consist of whole words");
}

/// The word of `ring` that contains `offset`. It is aligned and in bounds if the ring has passed
/// `assert_whole_words`.
#[inline]
fn word_at(ring: &Pages, offset: usize) -> *mut u64 {
    debug_assert!(offset.is_multiple_of(WORD));
    // Rounding down is cheaper than a check, and as safe.
    let offset = offset & !(WORD - 1);
    if offset >= ring.len() {
        out_of_bounds();
    }
    ring.start.as_ptr().wrapping_add(offset).cast()
}

/// Where outgoing frames are built. A peer, a device or the kernel reads them from there.
pub(crate) struct SendRing(OwnedPages);

impl SendRing {
    pub(crate) fn new(pages: OwnedPages) -> Self {
        assert_whole_words(pages.pages());
        Self(pages)
    }

    #[inline]
    pub(crate) fn pages(&self) -> &Pages {
        self.0.pages()
    }

    #[inline]
    pub(crate) fn bytes(&self, range: Range<usize>) -> &[u8] {
        self.0.bytes(range)
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        self.0.bytes_mut(range)
    }

    /// The ring as words, for a `Writer` to store frame headers in.
    #[inline]
    pub(crate) fn headers(&mut self) -> impl Memory {
        Headers(self.0.pages())
    }

    /// See [`OwnedPages::unshare_after_fork`], which keeps the alignment.
    #[inline]
    pub(crate) fn unshare_after_fork(&mut self) {
        self.0.unshare_after_fork();
    }
}

/// The pages of a [`SendRing`] that is borrowed exclusively.
struct Headers<'a>(&'a Pages);

impl Headers<'_> {
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned, in bounds and writable. No slice of the ring is alive while the
        // ring is borrowed exclusively.
        unsafe { AtomicU64::from_ptr(word_at(self.0, offset)) }
    }
}

impl Memory for Headers<'_> {
    #[inline]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        u64::from_le(self.word(offset).load(order))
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

/// Where incoming frames are read. A peer or a device writes them, or else the holder of both the ring
/// and its [`RecvRingKey`]. Reading is the same in either case, so the receive path has no branch.
pub(crate) struct RecvRing(Pages);

impl RecvRing {
    /// A ring that a peer or a device writes.
    pub(crate) fn new(pages: &PeerPages) -> Self {
        assert_whole_words(pages.pages());
        Self(pages.pages().clone())
    }

    /// A ring that this process fills through [`bytes_mut`](Self::bytes_mut).
    pub(crate) fn with_key(pages: OwnedPages) -> (Self, RecvRingKey) {
        let pages = pages.into_pages();
        assert_whole_words(&pages);
        (Self(pages.clone()), RecvRingKey(pages))
    }

    #[inline]
    pub(crate) fn pages(&self) -> &Pages {
        &self.0
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Borrows bytes that the reader has not yet given back to their writer.
    #[inline]
    pub(crate) fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: a write from this process needs `&mut self`, and a peer is trusted as by `PeerPages`.
        unsafe { self.0.raw_slice(range).as_ref() }
    }

    /// Copies bytes that the peer may be changing, without forming a reference to them.
    #[inline]
    pub(crate) fn copy_out(&self, offset: usize, to: &mut [u8]) {
        // SAFETY: a `&mut [u8]` of the ring needs `&mut self`.
        unsafe { self.0.copy_out(offset, to) }
    }

    /// # Panics
    /// If `key` was not made together with this ring.
    #[inline]
    pub(crate) fn bytes_mut<'a>(
        &'a mut self,
        key: &'a mut RecvRingKey,
        range: Range<usize>,
    ) -> &'a mut [u8] {
        assert!(key.0.start == self.0.start, "the key of another ring");
        // SAFETY: rings are not empty and no other ring overlaps an `OwnedPages`, so this ring and `key`
        // came from the same one. They are its only views, and both are borrowed exclusively.
        unsafe { self.0.raw_slice(range).as_mut() }
    }
}

/// A `Reader` only loads, so the methods that write panic.
impl Memory for RecvRing {
    #[inline]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        // SAFETY: the word is aligned and in bounds. It is only loaded, which slices of the ring allow,
        // and only with relaxed ordering, which a read-only mapping allows.
        let word = unsafe { AtomicU64::from_ptr(word_at(&self.0, offset)) };
        load_relaxed_then_fence(word, order)
    }

    fn store(&self, _: usize, _: u64, _: Ordering) {
        unreachable!("a store to a receive ring")
    }

    fn swap(&self, _: usize, _: u64, _: Ordering) -> u64 {
        unreachable!("a store to a receive ring")
    }
}

/// The second owner of a [`RecvRing`]. Either owner can read, and writing takes both. With the key in a
/// mutex, other threads can read the ring under that mutex, and the ring's holder reads with no lock.
pub(crate) struct RecvRingKey(Pages);

impl RecvRingKey {
    pub(crate) fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: a write needs `&mut self`.
        unsafe { self.0.raw_slice(range).as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::linux::mapping::Mapping;

    fn owned() -> OwnedPages {
        OwnedPages::new(Mapping::private(64).unwrap())
    }

    #[test]
    #[should_panic(expected = "the key of another ring")]
    fn a_receive_ring_is_written_only_with_its_own_key() {
        let (mut ring, _key) = RecvRing::with_key(owned());
        let (_other_ring, mut other_key) = RecvRing::with_key(owned());
        ring.bytes_mut(&mut other_key, 0..8);
    }

    #[test]
    #[should_panic(expected = "whole words")]
    fn a_misaligned_ring_is_refused() {
        SendRing::new(owned().into_part(4..36));
    }
}
