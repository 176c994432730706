//! Exclusive access to a range of a mapping. Invariant: the range is writable, and no other view that
//! gives access overlaps it.

use std::mem::ManuallyDrop;
use std::ops::Range;

use super::range::{CACHE_LINE, Pages};
use crate::sys::linux::mapping::{Mapping, MappingAccess};

/// Mapped bytes with one owner, as a `Box<[u8]>` has.
pub(crate) struct OwnedPages(Pages);

impl OwnedPages {
    /// All of a mapping.
    ///
    /// # Panics
    /// If the mapping is read-only, or a peer can write it.
    pub(crate) fn new(mapping: Mapping) -> Self {
        assert_eq!(mapping.access(), MappingAccess::Exclusive);
        Self(Pages::new(mapping))
    }

    /// # Safety
    /// The mapping must be `MappingAccess::Exclusive`, and no other view may give access to `pages`.
    pub(super) unsafe fn from_pages(pages: Pages) -> Self {
        Self(pages)
    }

    /// Gives up the access without releasing a claim, so nobody can get access to the range again.
    pub(super) fn into_pages(self) -> Pages {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never used or dropped, so the field is moved out once.
        unsafe { std::ptr::read(&this.0) }
    }

    /// Narrows the view to `range`.
    pub(crate) fn into_part(self, range: Range<usize>) -> Self {
        Self(self.into_pages().part(range))
    }

    /// The bytes before `middle`, and the rest.
    pub(crate) fn split_at(self, middle: usize) -> (Self, Self) {
        let pages = self.into_pages();
        (Self(pages.part(0..middle)), Self(pages.part(middle..pages.len())))
    }

    #[inline]
    pub(crate) fn pages(&self) -> &Pages {
        &self.0
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(crate) fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: only this view gives access to the bytes, and a write needs `&mut self`.
        unsafe { self.0.raw_slice(range).as_ref() }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the bytes are writable, only this view gives access, and it is borrowed exclusively.
        unsafe { self.0.raw_slice(range).as_mut() }
    }

    /// In a forked child that shares these bytes with its parent, moves to a private copy of them that
    /// has the same offset in a cache line. Otherwise does nothing.
    ///
    /// # Panics
    /// If the system has no memory for the copy.
    #[cold]
    pub(crate) fn unshare_after_fork(&mut self) {
        if !self.0.mapping.is_shared_with_parent() {
            return;
        }
        let len = self.len();
        let skip = self.0.address() as usize % CACHE_LINE;
        let mapping = Mapping::private(skip + len.max(1)).unwrap_or_else(|error| panic!("{error}"));
        let mut copy = Self::new(mapping).into_part(skip..skip + len);
        // SAFETY: `self` is borrowed exclusively, so no slice of it is alive.
        unsafe { self.0.copy_out(0, copy.bytes_mut(0..len)) };
        *self = copy;
    }
}

impl Drop for OwnedPages {
    #[inline]
    fn drop(&mut self) {
        self.0.mapping.release_claim(self.0.start, self.0.len);
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;
    use crate::sys::linux::mapping::Writers;

    #[test]
    fn the_halves_of_a_split_are_disjoint() {
        let (mut front, mut back) = OwnedPages::new(Mapping::private(100).unwrap()).split_at(40);
        front.bytes_mut(0..40).fill(1);
        back.bytes_mut(0..60).fill(2);
        assert_eq!(front.bytes(0..front.len()), [1; 40]);
        assert_eq!(back.bytes(0..back.len()), [2; 60]);
    }

    #[test]
    #[should_panic(expected = "ReadOnly")]
    fn a_read_only_mapping_cannot_be_owned() {
        let (_ours, file) = Mapping::shared(64, Writers::Owner).unwrap();
        OwnedPages::new(Mapping::of_peer(file.as_fd(), 64..=64, Writers::Owner).unwrap());
    }

    #[test]
    #[should_panic(expected = "BothWrite")]
    fn a_mapping_that_the_peer_writes_cannot_be_owned() {
        OwnedPages::new(Mapping::shared(64, Writers::Both).unwrap().0);
    }
}
