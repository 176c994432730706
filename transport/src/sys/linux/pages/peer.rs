//! Read access to memory that only a peer or a device writes. Invariant: no view that can write
//! overlaps it.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::owned::OwnedPages;
use super::range::Pages;
use crate::sys::linux::mapping::{Mapping, MappingAccess};

#[derive(Clone)]
pub(crate) struct PeerPages(Pages);

impl PeerPages {
    /// All of a mapping: a peer's file, or private memory that a device will write.
    ///
    /// # Panics
    /// If both ends can write the mapping. That is for [`SharedWords`](super::SharedWords).
    pub(crate) fn new(mapping: Mapping) -> Self {
        assert_ne!(mapping.access(), MappingAccess::BothWrite);
        Self(Pages::new(mapping))
    }

    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }

    pub(crate) fn downgrade(&self) -> WeakPeerPages {
        let Pages { start, len, mapping } = &self.0;
        WeakPeerPages { start: *start, len: *len, mapping: Arc::downgrade(mapping) }
    }

    #[inline]
    pub(crate) fn pages(&self) -> &Pages {
        &self.0
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Borrows bytes that the protocol keeps a trusted peer or a device from writing meanwhile.
    #[inline]
    pub(crate) fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: no view can write these addresses, and the peer is trusted not to.
        unsafe { self.0.raw_slice(range).as_ref() }
    }

    /// Copies bytes that the peer may be changing, without forming a reference to them.
    #[inline]
    pub(crate) fn copy_out(&self, offset: usize, to: &mut [u8]) {
        // SAFETY: no view gives a `&mut [u8]` of these addresses.
        unsafe { self.0.copy_out(offset, to) }
    }
}

/// Gives up writing for good, so that a device can write the bytes.
impl From<OwnedPages> for PeerPages {
    fn from(owned: OwnedPages) -> Self {
        Self(owned.into_pages())
    }
}

/// Names a [`PeerPages`] without keeping it mapped.
pub(crate) struct WeakPeerPages {
    start: NonNull<u8>,
    len: usize,
    mapping: Weak<Mapping>,
}

// SAFETY: `start` is used only to make a `PeerPages`, which is `Send` and `Sync`.
unsafe impl Send for WeakPeerPages {}
// SAFETY: as above.
unsafe impl Sync for WeakPeerPages {}

impl WeakPeerPages {
    /// The bytes at `range`, if the view is still mapped and reaches that far.
    #[inline]
    pub(crate) fn part(&self, range: Range<usize>) -> Option<PeerPages> {
        if range.end > self.len {
            return None;
        }
        let mut pages =
            Pages { start: self.start, len: self.len, mapping: self.mapping.upgrade()? };
        // Narrowed in place, since `Pages::part` would count another reference.
        pages.start = pages.start_of(&range);
        pages.len = range.len();
        Some(PeerPages(pages))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weak_view_reaches_only_its_own_range_and_only_while_mapped() {
        let (front, owned) = OwnedPages::new(Mapping::private(128).unwrap()).split_at(64);
        let weak = PeerPages::from(front).downgrade();
        assert!(weak.part(0..64).is_some());
        assert!(weak.part(0..65).is_none());
        drop(owned);
        assert!(weak.part(0..64).is_none());
    }
}
