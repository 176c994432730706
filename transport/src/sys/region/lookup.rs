//! A table lookup for each page of a list, in a few instructions. Every transfer makes several.
#![forbid(unsafe_code)]

/// How many pages share one check of the loop's end.
const UNROLLED: usize = 8;

/// A table whose length is a power of two, so that a mask does the work of a bounds check.
pub(super) struct Masked<'a> {
    entries: &'a mut [u32],
    mask: usize,
}

impl<'a> Masked<'a> {
    #[inline(always)]
    pub(super) fn new(entries: &'a mut [u32]) -> Self {
        assert!(entries.len().is_power_of_two());
        let mask = entries.len() - 1;
        Self { entries: &mut entries[..=mask], mask }
    }

    /// `index` is below the table's length.
    #[inline(always)]
    pub(super) fn at(&mut self, index: u32) -> &mut u32 {
        debug_assert!(index as usize <= self.mask);
        &mut self.entries[index as usize & self.mask]
    }
}

/// `Iterator::position`, unrolled. The compiler does not unroll a loop that may end early.
#[inline(always)]
pub(super) fn position(pages: &[u32], mut is_found: impl FnMut(u32) -> bool) -> Option<usize> {
    let (groups, rest) = pages.as_chunks::<UNROLLED>();
    for (number, group) in groups.iter().enumerate() {
        if let Some(within) = group.iter().position(|&page| is_found(page)) {
            return Some(number * UNROLLED + within);
        }
    }
    let within = rest.iter().position(|&page| is_found(page))?;
    Some(groups.len() * UNROLLED + within)
}
