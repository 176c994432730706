//! [`Layout`]: a list of byte ranges, and the questions that are asked about one.
#![forbid(unsafe_code)]

use std::borrow::Borrow;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use crate::error::{Error, Result};

/// A bitmap finds repeated pages unless it needs more bits than this for each page. Clearing that many
/// costs less than a page's share of a sort.
const MAX_BITS_PER_PAGE: usize = 2048;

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
    Pages { size: usize, indices: Vec<usize> },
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
        Self::from_pages(page_size, indices.to_vec())
    }

    /// These byte ranges. Empty ones are left out.
    pub fn ranges(ranges: impl IntoIterator<Item = impl Borrow<Range<usize>>>) -> Self {
        let mut parts = SmallVec::<[Range<usize>; 1]>::new();
        let mut len = 0usize;
        let mut end = 0;
        let mut defect = None;
        for range in ranges {
            let range = range.borrow();
            if range.start > range.end {
                defect = Some("a range that ends before it starts");
            } else if !range.is_empty() {
                len = len.saturating_add(range.len());
                end = end.max(range.end);
                parts.push(range.clone());
            }
        }
        if defect.is_none()
            && let Some(size) = common_page_size(&parts)
        {
            return Self::from_pages(size, parts.iter().map(|range| range.start / size).collect());
        }
        Self::new(Parts::Ranges(parts), len, end, defect)
    }

    fn from_pages(size: usize, indices: Vec<usize>) -> Self {
        let len = indices.len().saturating_mul(size);
        let last = indices.iter().copied().max();
        let end = last.map_or(0, |last| last.saturating_add(1).saturating_mul(size));
        let defect = (size == 0).then_some("a page size of 0");
        Self::new(Parts::Pages { size, indices }, len, end, defect)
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
                let start = indices[index].saturating_mul(*size);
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

/// All `indices` are below `limit`.
fn has_repeats(indices: &[usize], limit: usize) -> bool {
    let mut seen = vec![0u64; limit.div_ceil(64)];
    for &index in indices {
        let word = &mut seen[index / 64];
        let before = *word;
        *word |= 1 << (index % 64);
        if *word == before {
            return true;
        }
    }
    false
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
