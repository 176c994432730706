//! The counts behind [`Stats`], which a half writes and any thread may read.
//!
//! Invariant: each counter has one writer, the thread that holds its half. So a load and a store add to it,
//! with no locked instruction.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::stats::Stats;

/// A count that publishes nothing else, so its accesses are relaxed.
#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    #[inline(always)]
    pub(super) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(super) fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }
}

/// The sending half's counts. A message is in exactly one of the first two, so that the hot path need not
/// count its copy separately.
#[derive(Default)]
pub(super) struct SendCounters {
    /// The messages that the library copied into the ring.
    pub(super) copied_messages: Counter,
    /// The messages that were built in place, or sent by descriptor.
    pub(super) in_place_messages: Counter,
    pub(super) bytes: Counter,
    /// The copies other than those of `copied_messages`.
    pub(super) other_copies: Counter,
    pub(super) stalls: Counter,
    pub(super) sleeps: Counter,
}

impl SendCounters {
    pub(super) fn stats(&self) -> Stats {
        let copied_messages = self.copied_messages.get();
        Stats {
            messages_sent: copied_messages + self.in_place_messages.get(),
            bytes_sent: self.bytes.get(),
            copies: copied_messages + self.other_copies.get(),
            stalls: self.stalls.get(),
            sleeps: self.sleeps.get(),
            ..Stats::default()
        }
    }
}

/// The receiving half's counts.
#[derive(Default)]
pub(super) struct RecvCounters {
    pub(super) messages: Counter,
    pub(super) bytes: Counter,
    pub(super) copies: Counter,
    pub(super) sleeps: Counter,
}

impl RecvCounters {
    #[inline(always)]
    pub(super) fn tally(&self) -> Tally<'_> {
        Tally { counters: self, messages: self.messages.get(), bytes: self.bytes.get() }
    }

    pub(super) fn add_to(&self, stats: Stats) -> Stats {
        Stats {
            messages_received: self.messages.get(),
            bytes_received: self.bytes.get(),
            copies: stats.copies + self.copies.get(),
            sleeps: stats.sleeps + self.sleeps.get(),
            ..stats
        }
    }
}

/// Counts a run of received messages. It keeps the totals in registers, so that a tight loop only stores them.
pub(super) struct Tally<'a> {
    counters: &'a RecvCounters,
    messages: u64,
    bytes: u64,
}

impl Tally<'_> {
    #[inline(always)]
    pub(super) fn count(&mut self, len: usize) {
        self.messages += 1;
        self.bytes += len as u64;
        self.counters.messages.0.store(self.messages, Ordering::Relaxed);
        self.counters.bytes.0.store(self.bytes, Ordering::Relaxed);
    }
}
