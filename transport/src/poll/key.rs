//! How a poll set names its sources, and reports them.

use crate::conn::Interest;

/// Names one source of a [`Poller`](crate::Poller). Once that is removed, the key names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub(super) index: u32,
    pub(super) generation: u32,
}

impl Key {
    /// A small number that no other present source has, to index a table with. It is used again
    /// after the source is removed.
    #[inline]
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// A source that [`Poller::wait`](crate::Poller::wait) found ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ready {
    /// Which source.
    pub key: Key,
    /// The part of its interest that is ready. It is never empty.
    pub ready: Interest,
}
