//! Moving the bytes of a hold, by a copy or through a socket. No reference to them is ever formed.
//!
//! Invariant: a span's cursor gives only bytes of its hold, and that hold is no guard's.

use std::sync::Arc;
use std::sync::atomic::{Ordering, compiler_fence};

use super::cursor::Cursor;
use super::holds::HoldKind;
use super::layout::Layout;
use super::memory::Hold;
use crate::sys::linux::gather::{IoVec, IoVecMut};
use crate::sys::linux::pages::Pages;

/// The bytes that have yet to be moved. They stay held until the last span of their hold is dropped.
pub(crate) struct Span {
    hold: Arc<Hold>,
    cursor: Cursor,
}

impl Span {
    /// All bytes of `hold`.
    pub(crate) fn new(hold: Hold) -> Self {
        let layout = hold.layout().clone();
        Self::within(&Arc::new(hold), layout).expect("a layout covers itself")
    }

    /// The bytes of `layout`, if `hold` has them all.
    ///
    /// # Panics
    /// If it is a guard's hold.
    pub(crate) fn within(hold: &Arc<Hold>, layout: Layout) -> Option<Self> {
        assert!(!matches!(hold.kind(), HoldKind::Guard | HoldKind::SharedGuard));
        let is_within = layout.check().is_ok() && hold.layout().first_outside(&layout).is_none();
        is_within.then(|| Self { hold: hold.clone(), cursor: Cursor::new(layout) })
    }

    #[inline]
    pub(crate) fn remaining(&self) -> usize {
        self.cursor.remaining()
    }

    /// Whether bytes may be moved into it. Those of any span may be read.
    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.hold.kind().allows_writes()
    }

    /// Passes `len` bytes that the kernel has moved.
    pub(crate) fn advance(&mut self, len: usize) {
        self.cursor.advance(len);
    }

    /// A span of the next `len` bytes, which this one passes.
    pub(crate) fn split_front(&mut self, len: usize) -> Self {
        Self { hold: self.hold.clone(), cursor: self.cursor.split_front(len) }
    }

    pub(in crate::sys) fn hold(&self) -> &Arc<Hold> {
        &self.hold
    }

    /// The whole region, and this span's position in it. The caller may only advance the cursor.
    #[inline]
    pub(in crate::sys) fn pages_and_cursor(&mut self) -> (&Pages, &mut Cursor) {
        (self.hold.pages(), &mut self.cursor)
    }

    /// Copies its next bytes to the start of `to`, passes them, and returns how many that are.
    pub(crate) fn copy_to(&mut self, to: &mut [u8]) -> usize {
        let mut copied = 0;
        while let Some(range) = self.cursor.next_range(to.len() - copied) {
            let from = self.hold.pages().start_of(&range).as_ptr();
            // SAFETY: both ranges are in bounds. No guard has the source, so `to` does not overlap it. A
            // racing write under a grant changes only which bytes we get, and any bytes are valid.
            unsafe { from.copy_to_nonoverlapping(to[copied..].as_mut_ptr(), range.len()) };
            copied += range.len();
        }
        // Keeps the compiler from reading the source again in place of the copy.
        compiler_fence(Ordering::SeqCst);
        copied
    }

    /// Copies the start of `from` to its next bytes, passes them, and returns how many that are.
    pub(crate) fn copy_from(&mut self, from: &[u8]) -> usize {
        assert!(self.is_writable());
        let mut copied = 0;
        while let Some(range) = self.cursor.next_range(from.len() - copied) {
            let to = self.hold.pages().start_of(&range).as_ptr();
            // SAFETY: both ranges are in bounds, and the target is writable. No guard of either kind has
            // it, so no reference covers it.
            unsafe { to.copy_from_nonoverlapping(from[copied..].as_ptr(), range.len()) };
            copied += range.len();
        }
        copied
    }

    /// Its next contiguous parts, for the kernel to read. It does not pass them.
    pub(crate) fn sources(&self) -> impl Iterator<Item = IoVec<'_>> {
        let mut cursor = self.cursor.clone();
        std::iter::from_fn(move || cursor.next_range(usize::MAX))
            .map(|range| IoVec::from_pages(self.hold.pages(), range))
    }

    /// Like `sources`, for the kernel to write.
    pub(crate) fn targets(&self) -> impl Iterator<Item = IoVecMut<'_>> {
        assert!(self.is_writable());
        // SAFETY: the bytes are writable, and no reference covers them while the hold lives.
        self.sources().map(|source| unsafe { IoVecMut::new(source) })
    }
}
