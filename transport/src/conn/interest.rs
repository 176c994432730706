//! [`Interest`]: the events that an event loop waits for on a source.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign};

/// A set of events to wait for, or of events that are ready. Combine them with `|`.
///
/// The end of a connection, orderly or not, makes everything ready: the next call reports it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Interest(u8);

impl Interest {
    /// Nothing.
    pub const NONE: Self = Self(0);
    /// A message can be received, a request accepted, or a connect finished.
    pub const READABLE: Self = Self(1);
    /// The send that was last refused would now succeed. If none was, a short one would.
    pub const WRITABLE: Self = Self(2);
    /// An urgent message waits, or the sender has stalled for lack of room.
    pub const URGENT: Self = Self(4);
    /// The peer has released a pool buffer since this event was last reported. An
    /// [`Endpoint`](crate::rma::Endpoint#impl-Pollable-for-Endpoint) reports its own completions.
    pub const COMPLETED: Self = Self(8);

    /// The events of the receiving half.
    pub(super) const RECEIVING: Self = Self(Self::READABLE.0 | Self::URGENT.0);
    /// The events of the sending half.
    pub(super) const SENDING: Self = Self(Self::WRITABLE.0 | Self::COMPLETED.0);

    /// Whether the set has all of `other`.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether the set is empty.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The set without the events of `other`.
    #[inline]
    #[must_use]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Returns `event` if it is in this set and `is_ready` returns true, else `NONE`. `is_ready` is
    /// called only if `event` is in the set.
    #[inline]
    pub(crate) fn select_if(self, event: Self, is_ready: impl FnOnce() -> bool) -> Self {
        if self.contains(event) && is_ready() { event } else { Self::NONE }
    }
}

impl BitOr for Interest {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Interest {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Interest {
    type Output = Self;

    #[inline]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl fmt::Debug for Interest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let events = [
            (Self::READABLE, "READABLE"),
            (Self::WRITABLE, "WRITABLE"),
            (Self::URGENT, "URGENT"),
            (Self::COMPLETED, "COMPLETED"),
        ];
        if self.is_empty() {
            return f.write_str("NONE");
        }
        let present = events.into_iter().filter(|(event, _)| self.contains(*event));
        let names: Vec<_> = present.map(|(_, name)| name).collect();
        f.write_str(&names.join(" | "))
    }
}
