//! A subscriber's reports, which acknowledge checkpoints and tell the publisher its lag.

use std::time::{Duration, Instant};

use ringway::{Connection, ErrorKind};

use crate::record::Report;

/// The time between reports that acknowledge nothing.
pub(super) const REPORT_PERIOD: Duration = Duration::from_millis(20);

/// While samples come quickly, the clock is read once for this many. That takes under a nanosecond for each.
const MAX_SAMPLES_PER_CLOCK_READ: u32 = 64;

/// Samples come quickly if the clock is read again within this time.
const QUICK: Duration = Duration::from_millis(1);

pub(super) struct Reporter {
    pub(super) current: Report,
    sent: Report,
    /// When `current` is next sent, if it has changed.
    due_at: Instant,
    last_clock_read: Instant,
    samples_per_clock_read: u32,
    calls_until_clock_read: u32,
}

impl Reporter {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            current: Report::default(),
            sent: Report::default(),
            due_at: now,
            last_clock_read: now,
            samples_per_clock_read: 1,
            calls_until_clock_read: 1,
        }
    }

    /// When a receive call must be made so that a report is sent, if one is needed.
    #[inline]
    pub(super) fn due_at(&self) -> Option<Instant> {
        (self.current != self.sent).then_some(self.due_at)
    }

    /// `report_if_due` for a caller that has not read the clock, and calls this for each sample.
    #[inline(always)]
    pub(super) fn tick(&mut self, conn: &mut Connection) {
        self.calls_until_clock_read -= 1;
        if self.calls_until_clock_read == 0 {
            self.read_clock(conn);
        }
    }

    #[inline(never)]
    fn read_clock(&mut self, conn: &mut Connection) {
        let now = Instant::now();
        let is_quick = now - self.last_clock_read < QUICK;
        self.last_clock_read = now;
        self.samples_per_clock_read = if is_quick {
            MAX_SAMPLES_PER_CLOCK_READ.min(2 * self.samples_per_clock_read)
        } else {
            1
        };
        self.calls_until_clock_read = self.samples_per_clock_read;
        self.report_if_due(conn, now);
    }

    #[inline]
    pub(super) fn report_if_due(&mut self, conn: &mut Connection, now: Instant) {
        if self.due_at <= now && self.current != self.sent {
            self.report(conn);
        }
    }

    #[inline(never)]
    pub(super) fn report(&mut self, conn: &mut Connection) {
        let sent = conn.try_send(bytemuck::bytes_of(&self.current)).and_then(|()| conn.flush());
        // After any other error the connection has ended, and a receive says how.
        if !sent.is_err_and(|error| error.kind() == ErrorKind::Full) {
            self.sent = self.current;
        }
        self.due_at = Instant::now() + REPORT_PERIOD;
    }
}
