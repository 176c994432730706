//! Frames that wait to share one data send.
//!
//! A sender posts each message at once until it is about to run out of credits or slots. From then until the
//! peer has caught up, its messages would only wait, so they gather and go in as few sends as they fit in.

use std::ops::Range;

use ringway_ring::Flags;

pub(super) struct DeferredFrames {
    /// Offsets in the send ring.
    pub(super) bytes: Range<usize>,
    /// The position after the last frame.
    pub(super) position: u64,
    pub(super) flags: Flags,
}

impl DeferredFrames {
    /// These frames together with `earlier`, which must end where they start.
    pub(super) fn after(self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        debug_assert_eq!(earlier.bytes.end, self.bytes.start);
        Self {
            bytes: earlier.bytes.start..self.bytes.end,
            flags: earlier.flags | self.flags,
            ..self
        }
    }
}
