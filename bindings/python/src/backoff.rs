//! Deciding whether to try a brief wait that often saves time, and is otherwise in vain.
//!
//! It is in vain if the peer is slow, or needs this process's GIL or event loop. So after each such wait, twice as
//! many are skipped.

const MAX_SKIPPED_WAITS: u32 = 256;

#[derive(Default)]
pub(crate) struct Backoff {
    waits_to_skip: u32,
    /// What `waits_to_skip` was last set to, or 0 if the last wait has helped.
    last_skip: u32,
}

impl Backoff {
    #[inline]
    pub(crate) fn should_try(&mut self) -> bool {
        let skipped = self.waits_to_skip.checked_sub(1);
        self.waits_to_skip = skipped.unwrap_or(0);
        skipped.is_none()
    }

    #[inline]
    pub(crate) fn record(&mut self, has_helped: bool) {
        self.last_skip =
            if has_helped { 0 } else { (2 * self.last_skip).clamp(1, MAX_SKIPPED_WAITS) };
        self.waits_to_skip = self.last_skip;
    }
}
