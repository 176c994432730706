//! `N` counts for each byte, stored only where they change.
//!
//! Invariant: no entry has the same counts as the bytes before it, so a map of zeros is empty.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

/// Each entry has the counts from its offset up to the next entry's.
#[derive(Default)]
pub(super) struct RangeCounts<const N: usize>(BTreeMap<usize, [usize; N]>);

impl<const N: usize> RangeCounts<N> {
    /// The counts that occur in `range`, from its end backwards. It may leave out zeros.
    pub(super) fn within(
        &self,
        range: &Range<usize>,
    ) -> impl Iterator<Item = &[usize; N]> + use<'_, N> {
        let start = range.start;
        let mut has_reached_start = false;
        self.0.range(..range.end).rev().map_while(move |(&offset, counts)| {
            let is_within = !has_reached_start;
            has_reached_start = offset <= start;
            is_within.then_some(counts)
        })
    }

    /// Changes the counts of all bytes in `range`, which is not empty. `change` must keep different counts
    /// different.
    pub(super) fn update(&mut self, range: &Range<usize>, change: impl Fn(&mut [usize; N])) {
        let before = self.counts_before(range.start);
        let mut last = self.counts_before(range.end);
        let after = *self.0.entry(range.end).or_insert(last);
        let mut first = *self.0.entry(range.start).or_insert(before);
        for (_, counts) in self.0.range_mut(range.clone()) {
            change(counts);
        }
        change(&mut first);
        change(&mut last);
        if first == before {
            self.0.remove(&range.start);
        }
        if last == after {
            self.0.remove(&range.end);
        }
    }

    fn counts_before(&self, offset: usize) -> [usize; N] {
        self.0.range(..offset).next_back().map_or([0; N], |(_, counts)| *counts)
    }
}
