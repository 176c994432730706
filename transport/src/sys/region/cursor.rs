//! A position in a [`Layout`], and walking two layouts side by side. Neighbouring parts are merged.
//!
//! Invariant: a cursor gives only ranges of its layout.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::layout::{Layout, Parts};

#[derive(Clone)]
pub(crate) struct Cursor {
    layout: Layout,
    /// The current part, and how many of its bytes have been passed.
    index: usize,
    offset: usize,
    remaining: usize,
}

impl Cursor {
    /// `layout` must have passed its `check`.
    pub(crate) fn new(layout: Layout) -> Self {
        Self { remaining: layout.len(), layout, index: 0, offset: 0 }
    }

    /// The bytes that have not been passed.
    #[inline]
    pub(crate) fn remaining(&self) -> usize {
        self.remaining
    }

    /// The rest of the current part. There must be one.
    #[inline]
    fn current(&self) -> Range<usize> {
        let part = self.layout.part(self.index);
        part.start + self.offset..part.end
    }

    /// Passes `len` bytes of `current`, which is the result of that method.
    #[inline]
    fn advance_within(&mut self, current: &Range<usize>, len: usize) {
        self.remaining -= len;
        if len == current.len() {
            self.index += 1;
            self.offset = 0;
        } else {
            self.offset += len;
        }
    }

    /// # Panics
    /// If fewer than `len` bytes remain.
    pub(super) fn advance(&mut self, mut len: usize) {
        assert!(len <= self.remaining, "advanced past the end");
        if let Parts::Pages { size, .. } = self.layout.parts() {
            self.index += (self.offset + len) / size;
            self.offset = (self.offset + len) % size;
            self.remaining -= len;
            return;
        }
        while let Some(range) = self.next_range(len) {
            len -= range.len();
        }
    }

    /// A cursor for the next `len` bytes, which this one passes.
    pub(super) fn split_front(&mut self, len: usize) -> Self {
        let front = Self { remaining: len, ..self.clone() };
        self.advance(len);
        front
    }

    /// Passes the next contiguous bytes, up to `max_len` of them. `None` if that is no bytes.
    #[inline]
    pub(crate) fn next_range(&mut self, max_len: usize) -> Option<Range<usize>> {
        let mut wanted = max_len.min(self.remaining);
        if wanted == 0 {
            return None;
        }
        let mut current = self.current();
        let start = current.start;
        loop {
            let len = wanted.min(current.len());
            let end = current.start + len;
            self.advance_within(&current, len);
            wanted -= len;
            if wanted > 0 {
                current = self.current();
            }
            if wanted == 0 || current.start != end {
                return Some(start..end);
            }
        }
    }

    /// The page size and the indices from here on, if this is at the start of a page.
    #[inline]
    fn whole_pages(&self) -> Option<(usize, &[u32])> {
        match self.layout.parts() {
            Parts::Pages { size, indices } if self.offset == 0 => {
                Some((*size, &indices[self.index..]))
            }
            _ => None,
        }
    }
}

/// Where `for_each_pair` stops.
#[derive(Clone, Copy)]
pub(in crate::sys) struct PairLimits {
    pub(in crate::sys) pairs: usize,
    pub(in crate::sys) bytes: usize,
}

/// Advances both cursors, and calls `each` with the two offsets and the length of each run of bytes that is
/// contiguous in both. Returns the number of calls.
#[inline(always)]
pub(in crate::sys) fn for_each_pair(
    local: &mut Cursor,
    remote: &mut Cursor,
    limits: PairLimits,
    mut each: impl FnMut(usize, usize, usize),
) -> usize {
    let mut bytes = limits.bytes.min(local.remaining).min(remote.remaining);
    let mut pairs = 0;
    if let (Some((size, local_pages)), Some((remote_size, remote_pages))) =
        (local.whole_pages(), remote.whole_pages())
        && size == remote_size
    {
        let count = bytes / size;
        let passed;
        (pairs, passed) = for_each_run(
            &local_pages[..count],
            &remote_pages[..count],
            size,
            limits.pairs,
            &mut each,
        );
        for cursor in [&mut *local, &mut *remote] {
            cursor.index += passed;
            cursor.remaining -= passed * size;
        }
        bytes -= passed * size;
    }
    while bytes > 0 && pairs < limits.pairs {
        let (local_start, remote_start, len) = next_pair(local, remote, bytes);
        each(local_start, remote_start, len);
        bytes -= len;
        pairs += 1;
    }
    pairs
}

/// `for_each_pair` for two lists of as many pages of `size` bytes. Returns the calls, and the pages passed.
#[inline(always)]
fn for_each_run(
    local: &[u32],
    remote: &[u32],
    size: usize,
    max_runs: usize,
    each: &mut impl FnMut(usize, usize, usize),
) -> (usize, usize) {
    let count = local.len().min(max_runs);
    // Pages merge only if both lists have neighbours. One page alone is left to the loop below, which sees
    // whether those after it continue it.
    if count > 1 && !(has_neighbours(&local[..count]) && has_neighbours(&remote[..count])) {
        for (&local, &remote) in local[..count].iter().zip(&remote[..count]) {
            each(local as usize * size, remote as usize * size, size);
        }
        return (count, count);
    }
    let mut runs = 0;
    let mut passed = 0;
    while runs < max_runs && passed < local.len() {
        let (local_page, remote_page) = (local[passed] as usize, remote[passed] as usize);
        let pages = local[passed..].iter().zip(&remote[passed..]).enumerate();
        let len = pages
            .take_while(|&(step, (&here, &there))| {
                here as usize == local_page + step && there as usize == remote_page + step
            })
            .count();
        each(local_page * size, remote_page * size, len * size);
        passed += len;
        runs += 1;
    }
    (runs, passed)
}

/// Whether some page follows the one before it. It has no early exit, and so is vectorised.
#[inline]
fn has_neighbours(pages: &[u32]) -> bool {
    let steps = pages.iter().zip(&pages[1..]).map(|(before, page)| page.wrapping_sub(*before));
    steps.fold(0, |any, step| any | if step == 1 { u32::MAX } else { 0 }) != 0
}

/// One step of `for_each_pair` for layouts of any shape. Both cursors have `max_len` bytes or more.
fn next_pair(local: &mut Cursor, remote: &mut Cursor, max_len: usize) -> (usize, usize, usize) {
    let (local_start, remote_start) = (local.current().start, remote.current().start);
    let mut len = 0;
    while len < max_len {
        let (here, there) = (local.current(), remote.current());
        if here.start != local_start + len || there.start != remote_start + len {
            break;
        }
        let step = here.len().min(there.len()).min(max_len - len);
        local.advance_within(&here, step);
        remote.advance_within(&there, step);
        len += step;
    }
    (local_start, remote_start, len)
}
