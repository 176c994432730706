//! Keeping a stream of large messages in the cache, where the peer reads them from our pool.
//!
//! A writer that is a little faster than its reader runs ahead until `Config::max_in_flight` stops it. Each
//! buffer has then left the cache before it is read, and again before it is filled. So a blocking send waits
//! for the reader much sooner, but only briefly. This is no limit: a reader that is slow or elsewhere still
//! gets all that `max_in_flight` allows.

use std::time::{Duration, Instant};

use ringway_ring::WakeOn;

use super::Tx;
use crate::conn::wait::Blocking;
use crate::error::Result;
use crate::timeout::Timeout;

/// How far a writer runs ahead before it waits: a share of a last-level cache that other programs use too.
const RUN_AHEAD_BYTES: usize = 4 << 20;

/// It may always run this many buffers ahead, so that the reader has the next one whatever their length.
const RUN_AHEAD_BUFFERS: usize = 2;

/// A reader that takes longer than this for a byte is not limited by memory, and gains nothing.
const SLOWEST_READ_NANOS_PER_BYTE: u64 = 1;

/// After a wait in vain this many sends go without one, and twice as many after each further such wait.
const MIN_SKIPPED_SENDS: u32 = 64;
const MAX_SKIPPED_SENDS: u32 = 4096;

#[derive(Default)]
pub(super) struct Pacing {
    /// How many more sends that are too far ahead go without a wait.
    sends_to_skip: u32,
    /// What `sends_to_skip` was last set to, or 0 if the last wait has helped.
    last_skip: u32,
}

impl Tx {
    /// Call this before filling a buffer of `len` bytes. Waits briefly if the peer is too far behind, unless that
    /// could use up the send's `timeout`.
    pub(super) fn pace(&mut self, len: usize, timeout: &mut Timeout) -> Result<()> {
        let may_wait = !matches!(*timeout, Timeout::Zero | Timeout::After(Duration::ZERO));
        if !may_wait || !self.end.properties().maps_peer_pool || !self.is_far_ahead(len) {
            return Ok(());
        }
        let longest_wait = Duration::from_nanos(len as u64 * SLOWEST_READ_NANOS_PER_BYTE);
        if timeout.deadline().is_some_and(|deadline| deadline <= Instant::now() + longest_wait) {
            return Ok(());
        }
        if self.pacing.sends_to_skip > 0 {
            self.pacing.sends_to_skip -= 1;
            return Ok(());
        }
        self.flush()?;
        let mut timeout = Timeout::After(longest_wait);
        let poll = |tx: &mut Self| {
            tx.end.release_completed();
            Ok((!tx.is_far_ahead(len)).then_some(()))
        };
        let has_caught_up = self.wait(&mut timeout, WakeOn::Anything, poll)?.is_some();
        let doubled = (2 * self.pacing.last_skip).clamp(MIN_SKIPPED_SENDS, MAX_SKIPPED_SENDS);
        let skip = if has_caught_up { 0 } else { doubled };
        self.pacing = Pacing { sends_to_skip: skip, last_skip: skip };
        Ok(())
    }

    fn is_far_ahead(&self, len: usize) -> bool {
        // This also covers a forked child, where the lock may be held for good.
        if !self.common.is_open() {
            return false;
        }
        let in_flight = self.common.in_flight();
        in_flight.count() > RUN_AHEAD_BUFFERS && in_flight.bytes() + len > RUN_AHEAD_BYTES
    }
}
