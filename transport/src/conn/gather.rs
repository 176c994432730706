//! Copying a message, or a stream's bytes, out of several slices.

use std::io::IoSlice;

/// The bytes of some slices that have not been copied yet.
pub(crate) struct Gather<'a> {
    /// What is left of the slice that is being copied.
    part: &'a [u8],
    later_parts: std::slice::Iter<'a, IoSlice<'a>>,
}

impl<'a> Gather<'a> {
    #[inline]
    pub(crate) fn new(parts: &'a [IoSlice<'a>]) -> Self {
        Self { part: &[], later_parts: parts.iter() }
    }

    /// The bytes in all of `parts`. Slices can repeat, so the sum saturates.
    #[inline]
    pub(crate) fn total_len(parts: &[IoSlice<'_>]) -> usize {
        parts.iter().fold(0, |total: usize, part| total.saturating_add(part.len()))
    }

    /// Fills `to` with the next bytes. There must be that many left.
    #[inline]
    pub(crate) fn copy_to(&mut self, mut to: &mut [u8]) {
        while !to.is_empty() {
            if self.part.is_empty() {
                self.part = self.later_parts.next().expect("counted by the caller");
            }
            let len = self.part.len().min(to.len());
            to[..len].copy_from_slice(&self.part[..len]);
            self.part = &self.part[len..];
            to = &mut to[len..];
        }
    }
}
