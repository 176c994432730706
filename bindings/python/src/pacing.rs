//! Keeping a stream of large pool buffers in the cache.
//!
//! Python's `max_in_flight` is large, so a sender that is a little faster than its reader would cycle through
//! hundreds of megabytes. Ringway paces only the sends that it copies. This does the same for buffers that Python
//! fills: a send waits briefly until an earlier buffer is back. It is no limit, so a slow reader still gets all
//! that `max_in_flight` allows.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;
use ringway::{Sender, Ticket};

use crate::backoff::Backoff;
use crate::handle::{Handle, lock};
use crate::wait::SLICE;

/// With shorter buffers, all that can be in flight fit in a last-level cache.
const MIN_PACED_LEN: usize = 512 << 10;

/// A reader that takes longer than this for a byte is not limited by memory, and gains nothing.
const SLOWEST_READ_NANOS_PER_BYTE: u64 = 1;

#[derive(Default)]
struct State {
    /// Of the last two buffers, the older first. The reader may still hold one while it takes the next.
    tickets: [Option<Ticket>; 2],
    backoff: Backoff,
}

/// It is locked only with the GIL held.
#[derive(Default)]
pub(crate) struct Pacing(Mutex<State>);

impl Pacing {
    /// Call this before sending a buffer of `len` bytes. The send itself reports any error.
    pub(crate) fn wait_for_reader(&self, py: Python<'_>, sending: &Handle<Sender>, len: usize) {
        let Some(ticket) = lock(&self.0).tickets[0].filter(|_| len >= MIN_PACED_LEN) else {
            return;
        };
        let is_back = sending.with(Duration::ZERO, |sender, _| Ok(sender.is_complete(ticket)));
        if is_back.unwrap_or(true) || !lock(&self.0).backoff.should_try() {
            return;
        }
        let time = Duration::from_nanos(len as u64 * SLOWEST_READ_NANOS_PER_BYTE).min(SLICE);
        let waited = py.detach(|| {
            sending.with(time, |sender, time| sender.wait_complete_timeout(ticket, time))
        });
        lock(&self.0).backoff.record(waited.is_ok());
    }

    pub(crate) fn record_send(&self, _: Python<'_>, ticket: Ticket) {
        let tickets = &mut lock(&self.0).tickets;
        *tickets = [tickets[1], Some(ticket)];
    }
}
