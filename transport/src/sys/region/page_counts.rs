//! A count for each page of a region. It serves one page size at a time.
//!
//! Invariant: while it has no hold, all counts are zero.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::lookup::{Masked, position};

/// For smaller pages the counts would take over 1.5% of the region's size.
const MIN_PAGE_SIZE: usize = 256;
/// The count of a page that has an exclusive hold. Any other is the number of shared holds.
const EXCLUSIVE: u32 = u32::MAX;

pub(super) struct PageCounts {
    region_len: usize,
    page_size: usize,
    counts: Vec<u32>,
    holds: usize,
}

impl PageCounts {
    pub(super) fn new(region_len: usize) -> Self {
        Self { region_len, page_size: 0, counts: Vec::new(), holds: 0 }
    }

    /// Returns whether pages of `size` can be counted now.
    pub(super) fn adopt_page_size(&mut self, size: usize) -> bool {
        if size < MIN_PAGE_SIZE || (size != self.page_size && self.holds > 0) {
            return false;
        }
        let pages = self.region_len.div_ceil(size).next_power_of_two();
        if pages > self.counts.len() {
            // Zeroed memory comes from the system only as it is touched.
            let Ok(counts) = bytemuck::try_zeroed_vec(pages) else { return false };
            self.counts = counts;
        }
        self.page_size = size;
        true
    }

    /// Counts a hold of `pages`. Or changes nothing, and returns the position of the first that is taken.
    pub(super) fn add(&mut self, pages: &[u32], is_exclusive: bool) -> Result<(), usize> {
        let counts = &mut self.counts[..];
        let taken = if is_exclusive {
            update_while(counts, pages, |count| (count == 0).then_some(EXCLUSIVE))
        } else {
            update_while(counts, pages, |count| (count < EXCLUSIVE - 1).then(|| count + 1))
        };
        self.holds += 1;
        let Some(position) = taken else { return Ok(()) };
        self.remove(&pages[..position], is_exclusive);
        Err(position)
    }

    pub(super) fn remove(&mut self, pages: &[u32], is_exclusive: bool) {
        if is_exclusive {
            update_while(&mut self.counts, pages, |_| Some(0));
        } else {
            update_while(&mut self.counts, pages, |count| Some(count - 1));
        }
        self.holds -= 1;
    }

    /// Whether no page that `range` touches is held. With `may_share`, shared holds do not count.
    pub(super) fn is_available(&self, range: &Range<usize>, may_share: bool) -> bool {
        if self.holds == 0 {
            return true;
        }
        let counts = &self.counts[range.start / self.page_size..range.end.div_ceil(self.page_size)];
        let max_count = if may_share { EXCLUSIVE - 1 } else { 0 };
        counts.iter().all(|&count| count <= max_count)
    }
}

/// Replaces the count of each page, and stops at the position for which `update` returns `None`.
#[inline(always)]
fn update_while(
    counts: &mut [u32],
    pages: &[u32],
    update: impl Fn(u32) -> Option<u32>,
) -> Option<usize> {
    let mut counts = Masked::new(counts);
    position(pages, |page| {
        let count = counts.at(page);
        update(*count).map(|updated| *count = updated).is_none()
    })
}
