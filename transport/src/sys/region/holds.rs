//! Which bytes of a region are held, and for what.
//!
//! The pages of transfers are counted in a table, at a few instructions each. All else is counted by range.
//!
//! Invariant: no byte has two holds of kinds that conflict.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::layout::{Layout, Parts};
use super::page_counts::PageCounts;
use super::range_counts::RangeCounts;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HoldKind {
    /// Behind a `&mut [u8]`.
    Guard,
    /// Behind a `&[u8]`.
    SharedGuard,
    /// A transfer or a copy writes the bytes.
    Destination,
    /// A transfer or a copy reads the bytes.
    Source,
    ReadGrant,
    WriteGrant,
}

const KINDS: usize = HoldKind::WriteGrant as usize + 1;

impl HoldKind {
    /// The kinds that no byte with this hold may have. The relation is symmetric.
    fn conflicts(self) -> &'static [Self] {
        use HoldKind::*;
        match self {
            Guard => &[Guard, SharedGuard, Destination, Source, ReadGrant, WriteGrant],
            SharedGuard => &[Guard, Destination, WriteGrant],
            Destination => &[Guard, SharedGuard, Destination, Source],
            Source => &[Guard, Destination],
            ReadGrant => &[Guard],
            WriteGrant => &[Guard, SharedGuard],
        }
    }

    pub(super) fn allows_writes(self) -> bool {
        matches!(self, Self::Guard | Self::Destination | Self::WriteGrant)
    }

    #[cold]
    fn in_use(self, range: Range<usize>) -> Error {
        let holder = match self {
            Self::Guard | Self::SharedGuard => "a guard; drop that first",
            Self::Destination | Self::Source => "a transfer or a copy; wait for that first",
            Self::ReadGrant | Self::WriteGrant => "a grant, until its revocation has completed",
        };
        Error::new(ErrorKind::InUse, format_args!("bytes in {range:?} are held by {holder}"))
    }
}

/// Where a hold is counted.
#[derive(Clone, Copy)]
pub(super) enum Counted {
    ByPage,
    ByRange,
}

pub(super) struct Holds {
    pages: PageCounts,
    ranges: RangeCounts<KINDS>,
    /// How many holds of each kind `ranges` has.
    range_holds: [usize; KINDS],
}

impl Holds {
    pub(super) fn new(region_len: usize) -> Self {
        Self {
            pages: PageCounts::new(region_len),
            ranges: RangeCounts::default(),
            range_holds: [0; KINDS],
        }
    }

    /// Records a hold of `layout`, which lies inside the region. An error changes nothing.
    pub(super) fn add(&mut self, layout: &Layout, kind: HoldKind) -> Result<Counted> {
        if let Parts::Pages { size, indices } = layout.parts()
            && matches!(kind, HoldKind::Destination | HoldKind::Source)
            && self.pages.adopt_page_size(*size)
        {
            self.check_ranges(layout.iter(), kind)?;
            let Err(position) = self.pages.add(indices, kind == HoldKind::Destination) else {
                return Ok(Counted::ByPage);
            };
            if kind == HoldKind::Destination {
                layout.check_disjoint()?;
            }
            return Err(kind.in_use(layout.part(position)));
        }
        if kind == HoldKind::Destination {
            layout.check_disjoint()?;
        }
        let ranges = layout.disjoint_ranges();
        self.check_ranges(ranges.iter().cloned(), kind)?;
        self.check_pages(ranges, kind)?;
        for range in ranges {
            self.ranges.update(range, |counts| counts[kind as usize] += 1);
        }
        self.range_holds[kind as usize] += 1;
        Ok(Counted::ByRange)
    }

    /// Undoes one `add`, which returned `counted`.
    pub(super) fn remove(&mut self, layout: &Layout, kind: HoldKind, counted: Counted) {
        if let (Counted::ByPage, Parts::Pages { indices, .. }) = (counted, layout.parts()) {
            return self.pages.remove(indices, kind == HoldKind::Destination);
        }
        for range in layout.disjoint_ranges() {
            self.ranges.update(range, |counts| counts[kind as usize] -= 1);
        }
        self.range_holds[kind as usize] -= 1;
    }

    /// Fails if a hold in `self.ranges` conflicts.
    fn check_ranges(
        &self,
        ranges: impl Iterator<Item = Range<usize>>,
        kind: HoldKind,
    ) -> Result<()> {
        let conflict_in = |counts: &[usize; KINDS]| {
            kind.conflicts().iter().find(|&&other| counts[other as usize] > 0)
        };
        if conflict_in(&self.range_holds).is_none() {
            return Ok(());
        }
        for range in ranges {
            if let Some(other) = self.ranges.within(&range).find_map(conflict_in) {
                return Err(other.in_use(range));
            }
        }
        Ok(())
    }

    /// Fails if a hold in `self.pages` conflicts.
    fn check_pages(&self, ranges: &[Range<usize>], kind: HoldKind) -> Result<()> {
        if !kind.conflicts().contains(&HoldKind::Destination) {
            return Ok(());
        }
        let may_share = !kind.conflicts().contains(&HoldKind::Source);
        match ranges.iter().find(|range| !self.pages.is_available(range, may_share)) {
            Some(range) => Err(HoldKind::Destination.in_use(range.clone())),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::HoldKind::*;
    use super::*;

    const LEN: usize = 16 << 10;

    fn random_layout(random: &mut fastrand::Rng) -> Layout {
        let count = random.usize(0..4);
        if random.bool() {
            let size = [64, 256, 1000][random.usize(..3)];
            return Layout::pages(size, &Vec::from_iter((0..count).map(|_| random.usize(..16))));
        }
        Layout::ranges((0..count).map(|_| {
            let start = random.usize(..LEN / 8 - 100) * 8;
            start..start + random.usize(..100) * 8
        }))
    }

    fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
        a.start < b.end && b.start < a.end
    }

    /// The rules, as the documentation of `Region` states them.
    fn conflict(a: HoldKind, b: HoldKind) -> bool {
        let one_way = |a: HoldKind, b: HoldKind| match a {
            Guard => true,
            SharedGuard => b.allows_writes(),
            Destination => matches!(b, Destination | Source),
            _ => false,
        };
        one_way(a, b) || one_way(b, a)
    }

    #[test]
    fn a_hold_is_refused_exactly_if_it_shares_a_byte_with_one_that_conflicts() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut holds = Holds::new(LEN);
        let mut held: Vec<(Layout, HoldKind, Counted)> = Vec::new();
        for _ in 0..50_000 {
            if held.len() > random.usize(..12) {
                let (layout, kind, counted) = held.swap_remove(random.usize(..held.len()));
                holds.remove(&layout, kind, counted);
            }
            let layout = random_layout(&mut random);
            let kinds = [Guard, SharedGuard, Destination, Source, ReadGrant, WriteGrant];
            let kind = kinds[random.usize(..KINDS)];
            let ranges = Vec::from_iter(layout.iter());
            let overlaps_itself =
                (0..ranges.len()).any(|at| ranges[..at].iter().any(|a| overlap(a, &ranges[at])));
            let is_taken = held.iter().any(|(other, other_kind, _)| {
                conflict(kind, *other_kind)
                    && other.iter().any(|a| ranges.iter().any(|b| overlap(&a, b)))
            });
            let added = holds.add(&layout, kind);
            assert_eq!(added.is_err(), is_taken || (kind == Destination && overlaps_itself));
            held.extend(added.map(|counted| (layout, kind, counted)));
        }
        for (layout, kind, counted) in held {
            holds.remove(&layout, kind, counted);
        }
        assert!(holds.ranges.within(&(0..LEN)).next().is_none());
        assert!(holds.add(&Layout::from(0..LEN), Guard).is_ok());
    }
}
