//! Sending with a time limit, which waits for memory that other connections hold. No descriptor tells of
//! that memory, so the blocking client waits here briefly, and reads its replies in between.

use std::time::{Duration, Instant};

use ringway::{Batch, Connection, ErrorKind, Pool, SharedBuf, Slot, Ticket};

use crate::port::{Port, Refusal};

pub(super) struct TimedPort<'a> {
    batch: Batch<'a>,
    until: Instant,
    /// What the latest send was allowed.
    timeout: Duration,
}

impl<'a> TimedPort<'a> {
    /// Its sends wait for `time` together. With none, they only tell what would be worth waiting for.
    pub(super) fn new(conn: &'a mut Connection, time: Duration) -> Self {
        Self { batch: conn.batch(), until: Instant::now() + time, timeout: time }
    }

    fn time_left(&mut self) -> Duration {
        self.timeout = self.until.saturating_duration_since(Instant::now());
        self.timeout
    }
}

impl Port for TimedPort<'_> {
    fn try_reserve(&mut self, len: usize) -> ringway::Result<Slot<'_>> {
        let timeout = self.time_left();
        self.batch.reserve_timeout(len, timeout)
    }

    fn try_send(&mut self, message: &[u8]) -> ringway::Result<()> {
        let timeout = self.time_left();
        self.batch.send_timeout(message, timeout)
    }

    fn try_send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> ringway::Result<Ticket> {
        let timeout = self.time_left();
        self.batch.send_shared_timeout(header, payload, timeout)
    }

    fn flush(&mut self) -> ringway::Result<()> {
        self.batch.flush()
    }

    fn pool(&self) -> &Pool {
        self.batch.pool()
    }

    fn refusal(&mut self, error: ringway::Error) -> Refusal {
        let has_waited = !self.timeout.is_zero() && self.until <= Instant::now();
        match error.kind() {
            ErrorKind::TimedOut => Refusal::NoMemory,
            // A send that has waited in vain for locked memory names that limit.
            ErrorKind::LockedMemory if has_waited => Refusal::NoMemory,
            _ => error.into(),
        }
    }
}
