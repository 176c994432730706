//! A mapping from which owned ranges are cut at run time. Invariant: every [`OwnedPages`] of the
//! mapping lies inside a claim of its own, and claims never overlap.

use std::ops::Range;

use super::owned::OwnedPages;
use super::range::Pages;
use crate::sys::linux::mapping::{Mapping, MappingAccess};

pub(crate) struct ClaimablePages(Pages);

impl ClaimablePages {
    /// # Panics
    /// If the mapping is read-only, or a peer can write it.
    pub(crate) fn new(mapping: Mapping) -> Self {
        assert_eq!(mapping.access(), MappingAccess::Exclusive);
        Self(Pages::new(mapping))
    }

    #[inline]
    pub(crate) fn pages(&self) -> &Pages {
        &self.0
    }

    /// Exclusive access to `range` until the result is dropped, or `None` if another claim overlaps
    /// it. This takes a lock and may allocate, so it is not for per-message paths.
    pub(crate) fn claim(&self, range: Range<usize>) -> Option<OwnedPages> {
        let pages = self.0.part(range);
        if !pages.mapping.try_claim(pages.start, pages.len) {
            return None;
        }
        // SAFETY: `new` checked the access and consumed the mapping, so claims are the only way to its
        // bytes, and no other claim overlaps this one.
        Some(unsafe { OwnedPages::from_pages(pages) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claimable() -> ClaimablePages {
        ClaimablePages::new(Mapping::private(300).unwrap())
    }

    #[test]
    fn a_claim_that_overlaps_another_is_refused() {
        let chunk = claimable();
        let _middle = chunk.claim(100..200).unwrap();
        for range in [100..200, 0..101, 199..300, 120..130, 0..300] {
            assert!(chunk.claim(range.clone()).is_none(), "{range:?}");
        }
        assert!(chunk.claim(0..100).is_some() && chunk.claim(200..300).is_some());
    }

    #[test]
    fn a_range_can_be_claimed_again_after_its_owner_is_dropped() {
        let chunk = claimable();
        chunk.claim(100..200).unwrap().bytes_mut(0..100).fill(7);
        assert_eq!(chunk.claim(0..300).unwrap().bytes(100..200), [7; 100]);
    }

    #[test]
    fn dropping_a_part_or_an_empty_claim_releases_nothing() {
        let chunk = claimable();
        let (front, _back) = chunk.claim(100..200).unwrap().split_at(50);
        drop(front);
        drop(chunk.claim(100..100).unwrap());
        assert!(chunk.claim(150..200).is_none());
    }
}
