//! A shared-memory peer's region, mapped here.
//!
//! Invariant: no reference ever covers a peer's region, so nothing that the peer writes can break ours.

use std::sync::Arc;

use super::cursor::{Cursor, PairLimits, for_each_pair};
use super::span::Span;
use crate::sys::linux::callbacks::Callbacks;
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::{CACHE_LINE, Pages};

/// How much is mapped in by one system call. Other threads cannot map or unmap memory during that call.
const POPULATE_STEP: usize = 4 << 20;

/// How many cache lines of the next page are prefetched. That hides its page-table walks behind the copy of this
/// one. With scattered pages of 4 KiB, more lines gain less.
const PREFETCHED_LINES: usize = 2;

static POPULATE_CALLS: Callbacks = Callbacks::new("ringway-map");

pub(crate) struct PeerRegion(Pages);

impl PeerRegion {
    pub(crate) fn new(mapping: Mapping) -> Arc<Self> {
        Arc::new(Self(Pages::new(mapping)))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.0.is_writable()
    }

    /// Has another thread fill the page tables. A page fault takes longer than the copy of its page.
    pub(crate) fn populate_in_background(self: &Arc<Self>) {
        let region = Arc::downgrade(self);
        let len = self.len();
        POPULATE_CALLS.push(move || {
            for start in (0..len).step_by(POPULATE_STEP) {
                let Some(region) = region.upgrade() else { return };
                region.0.populate(start..len.min(start + POPULATE_STEP));
            }
        });
    }

    /// Copies up to `max_len` bytes, into `local` if that is writable and else out of it. Both advance.
    ///
    /// # Panics
    /// If `remote` leaves this region, or this region would be written and is read-only.
    pub(crate) fn copy(&self, local: &mut Span, remote: &mut Cursor, max_len: usize) {
        let is_read = local.is_writable();
        assert!(is_read || self.is_writable());
        let (ours, cursor) = local.pages_and_cursor();
        let limits = PairLimits { pairs: usize::MAX, bytes: max_len };
        let (source, target) = if is_read { (&self.0, ours) } else { (ours, &self.0) };
        let copy = |(from, to, len): (usize, usize, usize)| {
            let from = source.start_of(&(from..from + len));
            let to = target.start_of(&(to..to + len));
            // SAFETY: both ranges are in bounds of different mappings, and the target is writable. The span
            // keeps references away from a local target, and `&mut [u8]` from a local source.
            unsafe { from.copy_to_nonoverlapping(to, len) };
        };
        // Each piece is copied only once the next is known, and has been prefetched.
        let mut previous = (0, 0, 0);
        for_each_pair(cursor, remote, limits, |here, there, len| {
            let (from, to) = if is_read { (there, here) } else { (here, there) };
            for line in 0..PREFETCHED_LINES {
                source.prepare_to_read(from + line * CACHE_LINE);
                target.prepare_to_write(to + line * CACHE_LINE);
            }
            copy(std::mem::replace(&mut previous, (from, to, len)));
        });
        copy(previous);
    }
}
