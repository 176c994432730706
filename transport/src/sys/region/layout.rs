//! [`Layout`]: a list of byte ranges, and the questions that are asked about one.
#![forbid(unsafe_code)]

use std::borrow::Borrow;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::lookup::{Masked, position};
use crate::error::{Error, Result};

/// A bitmap finds repeated pages unless it needs more bits than this for each page. Clearing that many
/// costs less than a page's share of a sort.
const MAX_BITS_PER_PAGE: usize = 2048;

const NO_PAGE_SIZE: &str = "a page size of 0";

/// Some bytes of a region, in the order in which a transfer moves them.
///
/// Offsets count from the start of the region. The two layouts of a transfer must have the same length,
/// and need not have the same shape. A layout is checked when it is used, and is cheap to clone.
///
/// ```
/// use ringway::rma::Layout;
///
/// let pages = Layout::pages(4096, &[9, 2]);
/// let ranges = Layout::ranges([0..100, 5000..13_092]);
/// assert_eq!(pages.len(), ranges.len());
/// assert_eq!(pages.iter().last(), Some(8192..12_288));
/// ```
#[derive(Clone)]
pub struct Layout(Arc<Inner>);

struct Inner {
    parts: Parts,
    /// This and `end` saturate, and no region is that long.
    len: usize,
    end: usize,
    /// Why the layout cannot be used.
    defect: Option<&'static str>,
    sorted: OnceLock<Sorted>,
}

/// Unless the layout has a defect, no part is empty.
pub(super) enum Parts {
    /// The indices are below 2^31, which lets the loops over them use vector instructions.
    Pages {
        size: usize,
        indices: Vec<u32>,
    },
    Ranges(SmallVec<[Range<usize>; 1]>),
}

/// The same bytes as disjoint ranges in ascending order, of which no two touch.
struct Sorted {
    ranges: Vec<Range<usize>>,
    has_overlap: bool,
}

impl Layout {
    /// The pages with these indices. Page `i` is the `page_size` bytes at `i * page_size`, and any size
    /// will do.
    pub fn pages(page_size: usize, indices: &[usize]) -> Self {
        if let Some(indices) = narrow(indices) {
            return Self::from_pages(page_size, indices);
        }
        let bytes = |index: usize| index.saturating_mul(page_size);
        let ranges = indices.iter().map(|&index| bytes(index)..bytes(index.saturating_add(1)));
        Self::from_ranges(ranges.collect(), (page_size == 0).then_some(NO_PAGE_SIZE))
    }

    /// These byte ranges. Empty ones are left out.
    pub fn ranges(ranges: impl IntoIterator<Item = impl Borrow<Range<usize>>>) -> Self {
        let mut parts = SmallVec::<[Range<usize>; 1]>::new();
        let mut defect = None;
        for range in ranges {
            let range = range.borrow();
            if range.start > range.end {
                defect = Some("a range that ends before it starts");
            } else if !range.is_empty() {
                parts.push(range.clone());
            }
        }
        if defect.is_none()
            && let Some(size) = common_page_size(&parts)
            && let Some(indices) =
                narrow(&Vec::from_iter(parts.iter().map(|range| range.start / size)))
        {
            return Self::from_pages(size, indices);
        }
        Self::from_ranges(parts, defect)
    }

    fn from_ranges(ranges: SmallVec<[Range<usize>; 1]>, defect: Option<&'static str>) -> Self {
        let len = ranges.iter().map(Range::len).fold(0, usize::saturating_add);
        let end = ranges.iter().map(|range| range.end).fold(0, usize::max);
        Self::new(Parts::Ranges(ranges), len, end, defect)
    }

    fn from_pages(size: usize, indices: Vec<u32>) -> Self {
        let len = indices.len().saturating_mul(size);
        // The x86-64 baseline can compare only signed vectors.
        let last = indices.iter().map(|&index| index as i32).fold(0, i32::max) as usize;
        let end = if indices.is_empty() { 0 } else { (last + 1).saturating_mul(size) };
        Self::new(Parts::Pages { size, indices }, len, end, (size == 0).then_some(NO_PAGE_SIZE))
    }

    fn new(parts: Parts, len: usize, end: usize, defect: Option<&'static str>) -> Self {
        let overflow = (len == usize::MAX || end == usize::MAX)
            .then_some("an offset or a length that no region can have");
        let defect = defect.or(overflow);
        Self(Arc::new(Inner { parts, len, end, defect, sorted: OnceLock::new() }))
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The range of each page, or the ranges, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        (0..self.count()).map(|index| self.part(index))
    }

    /// The number of pages or ranges.
    pub(crate) fn count(&self) -> usize {
        match self.parts() {
            Parts::Pages { indices, .. } => indices.len(),
            Parts::Ranges(ranges) => ranges.len(),
        }
    }

    #[inline]
    pub(super) fn part(&self, index: usize) -> Range<usize> {
        match self.parts() {
            Parts::Pages { size, indices } => {
                let start = (indices[index] as usize).saturating_mul(*size);
                start..start.saturating_add(*size)
            }
            Parts::Ranges(ranges) => ranges[index].clone(),
        }
    }

    #[inline]
    pub(super) fn parts(&self) -> &Parts {
        &self.0.parts
    }

    /// The offset after its highest byte.
    #[inline]
    pub(crate) fn end(&self) -> usize {
        self.0.end
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match self.0.defect {
            None => Ok(()),
            Some(defect) => Err(Error::invalid(format_args!("the layout has {defect}"))),
        }
    }

    /// The same bytes as disjoint ranges in ascending order.
    pub(super) fn disjoint_ranges(&self) -> &[Range<usize>] {
        match self.parts() {
            Parts::Ranges(ranges) if ranges.len() <= 1 => ranges,
            _ => &self.sorted().ranges,
        }
    }

    fn sorted(&self) -> &Sorted {
        self.0.sorted.get_or_init(|| {
            let mut ranges: Vec<_> = self.iter().collect();
            ranges.sort_unstable_by_key(|range| range.start);
            let mut has_overlap = false;
            ranges.dedup_by(|next, merged| {
                has_overlap |= next.start < merged.end;
                let is_touching = next.start <= merged.end;
                if is_touching {
                    merged.end = merged.end.max(next.end);
                }
                is_touching
            });
            Sorted { ranges, has_overlap }
        })
    }

    /// Fails if it names a byte twice, which the destination of a transfer must not.
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        let has_overlap = match self.parts() {
            _ if self.count() <= 1 => false,
            Parts::Pages { size, indices }
                if self.end() / size / MAX_BITS_PER_PAGE <= indices.len() =>
            {
                has_repeats(indices, self.end() / size)
            }
            _ => self.sorted().has_overlap,
        };
        if has_overlap {
            return Err(Error::invalid("the pages or ranges of the destination overlap"));
        }
        Ok(())
    }

    /// The first page or range of `other` that has a byte which this layout lacks.
    pub(crate) fn first_outside(&self, other: &Self) -> Option<Range<usize>> {
        if Arc::ptr_eq(&self.0, &other.0) {
            return None;
        }
        let ours = self.disjoint_ranges();
        if ours.first().is_some_and(|first| first.start == 0 && other.end() <= first.end) {
            return None;
        }
        other.iter().find(|range| {
            let candidates = &ours[..ours.partition_point(|our| our.start <= range.start)];
            candidates.last().is_none_or(|our| our.end < range.end)
        })
    }
}

/// The size of the pages that `ranges` are, if there are several and they are pages.
fn common_page_size(ranges: &[Range<usize>]) -> Option<usize> {
    let [first, _, ..] = ranges else { return None };
    let size = first.len();
    let is_page = |range: &Range<usize>| range.len() == size && range.start.is_multiple_of(size);
    ranges.iter().all(is_page).then_some(size)
}

/// `None` unless all are below 2^31.
fn narrow(indices: &[usize]) -> Option<Vec<u32>> {
    let mut all_bits = 0;
    let narrowed = Vec::from_iter(indices.iter().map(|&index| {
        all_bits |= index;
        index as u32
    }));
    i32::try_from(all_bits).is_ok().then_some(narrowed)
}

/// All `indices` are below `limit`.
fn has_repeats(indices: &[u32], limit: usize) -> bool {
    let mut seen = vec![0u32; limit.div_ceil(32).next_power_of_two()];
    let mut seen = Masked::new(&mut seen);
    let first_repeat = position(indices, |index| {
        let word = seen.at(index / 32);
        let bit = 1 << (index % 32);
        let is_repeat = *word & bit != 0;
        *word |= bit;
        is_repeat
    });
    first_repeat.is_some()
}

impl From<Range<usize>> for Layout {
    fn from(range: Range<usize>) -> Self {
        Self::ranges([range])
    }
}

impl From<&Layout> for Layout {
    fn from(layout: &Layout) -> Self {
        layout.clone()
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout").field("ranges", &self.count()).field("len", &self.len()).finish()
    }
}
