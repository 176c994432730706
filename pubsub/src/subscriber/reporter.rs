//! A subscriber's reports, which acknowledge checkpoints and tell the publisher its lag.

use std::time::{Duration, Instant};

use ringway::{Connection, ErrorKind};
use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::record::Report;

/// The time between reports that acknowledge nothing.
pub(super) const REPORT_PERIOD: Duration = Duration::from_millis(20);

pub(super) struct Reporter {
    pub(super) current: Report,
    sent: Report,
    /// When `current` is next sent, if it has changed.
    due_at: Instant,
    /// The coarse clock at the last `tick`. It changes every few milliseconds, and is far quicker to read
    /// than the precise one.
    last_tick: Timespec,
}

impl Reporter {
    pub(super) fn new() -> Self {
        Self {
            current: Report::default(),
            sent: Report::default(),
            due_at: Instant::now(),
            last_tick: Timespec::default(),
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
        let tick = clock_gettime(ClockId::MonotonicCoarse);
        if tick != self.last_tick {
            self.last_tick = tick;
            self.report_if_due(conn, Instant::now());
        }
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
