//! The free byte ranges of a pool's chunks.
//!
//! Invariant: no two extents of one chunk are adjacent.

use std::collections::{BTreeMap, BTreeSet};

/// A free range of the chunk in `slot`. The order of the fields is the order of a best-fit search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Extent {
    pub(super) len: usize,
    pub(super) slot: u32,
    pub(super) offset: usize,
}

/// The free extents, indexed by length for a best fit, and by offset to find neighbours.
#[derive(Default)]
pub(super) struct Extents {
    by_len: BTreeSet<Extent>,
    /// Maps the slot and offset of each extent to its length.
    by_offset: BTreeMap<(u32, usize), usize>,
}

impl Extents {
    /// Adds a free range, and merges it with its neighbours.
    pub(super) fn insert(&mut self, mut extent: Extent) {
        let slot = extent.slot;
        let before = self.by_offset.range((slot, 0)..(slot, extent.offset)).next_back();
        if let Some((&(_, offset), &len)) = before
            && offset + len == extent.offset
        {
            self.remove(Extent { len, slot, offset });
            extent = Extent { len: len + extent.len, slot, offset };
        }
        let end = extent.offset + extent.len;
        if let Some(&len) = self.by_offset.get(&(slot, end)) {
            self.remove(Extent { len, slot, offset: end });
            extent.len += len;
        }
        self.add(extent);
    }

    /// Removes `len` bytes from the shortest extent that holds them, among the slots for which
    /// `is_allowed` holds.
    pub(super) fn take(&mut self, len: usize, is_allowed: impl Fn(u32) -> bool) -> Option<Extent> {
        let shortest = Extent { len, slot: 0, offset: 0 };
        let found = *self.by_len.range(shortest..).find(|extent| is_allowed(extent.slot))?;
        self.remove(found);
        if found.len > len {
            self.add(Extent { len: found.len - len, slot: found.slot, offset: found.offset + len });
        }
        Some(Extent { len, ..found })
    }

    /// Removes all extents of the chunk in `slot`.
    pub(super) fn remove_slot(&mut self, slot: u32) {
        while let Some((&(_, offset), &len)) =
            self.by_offset.range((slot, 0)..=(slot, usize::MAX)).next()
        {
            self.remove(Extent { len, slot, offset });
        }
    }

    fn add(&mut self, extent: Extent) {
        self.by_len.insert(extent);
        self.by_offset.insert((extent.slot, extent.offset), extent.len);
    }

    fn remove(&mut self, extent: Extent) {
        self.by_len.remove(&extent);
        self.by_offset.remove(&(extent.slot, extent.offset));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_merge_again_in_any_order() {
        const LEN: usize = 4096;
        let mut rng = fastrand::Rng::with_seed(1);
        let whole = |slot| Extent { len: LEN, slot, offset: 0 };
        let mut extents = Extents::default();
        for slot in 0..3 {
            extents.insert(whole(slot));
        }
        let mut in_use = [[false; LEN]; 3];
        let mut taken = Vec::new();
        let mut mark = |extent: Extent, used: bool| {
            for byte in &mut in_use[extent.slot as usize][extent.offset..][..extent.len] {
                assert_ne!(std::mem::replace(byte, used), used);
            }
        };
        for _ in 0..20_000 {
            if rng.bool() {
                if let Some(extent) = extents.take(rng.usize(1..600), |slot| slot != 1) {
                    assert_ne!(extent.slot, 1);
                    mark(extent, true);
                    taken.push(extent);
                }
            } else if !taken.is_empty() {
                let extent = taken.swap_remove(rng.usize(..taken.len()));
                mark(extent, false);
                extents.insert(extent);
            }
        }
        for extent in taken {
            extents.insert(extent);
        }
        extents.remove_slot(1);
        assert_eq!(Vec::from_iter(extents.by_len), [whole(0), whole(2)]);
    }
}
