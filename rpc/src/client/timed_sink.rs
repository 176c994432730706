//! A sink whose sends wait, for a limited time, for memory that other connections hold. No file
//! descriptor reports that memory as free, so the blocking client cannot poll for it. It waits here
//! briefly instead, and reads its replies in between.

use std::time::{Duration, Instant};

use ringway::{Batch, Connection, ErrorKind, Pool, SharedBuf, Slot, Ticket};

use crate::sink::{MessageSink, SendError};

pub(super) struct TimedSink<'a> {
    batch: Batch<'a>,
    until: Instant,
    /// The timeout that the most recent send was given.
    last_timeout: Duration,
}

impl<'a> TimedSink<'a> {
    /// All sends together wait for at most `time`. With a `time` of zero they never wait, but their
    /// errors still tell a temporary shortage from a permanent one.
    pub(super) fn new(conn: &'a mut Connection, time: Duration) -> Self {
        Self { batch: conn.batch(), until: Instant::now() + time, last_timeout: time }
    }

    fn next_timeout(&mut self) -> Duration {
        self.last_timeout = self.until.saturating_duration_since(Instant::now());
        self.last_timeout
    }
}

impl MessageSink for TimedSink<'_> {
    fn try_reserve(&mut self, len: usize) -> ringway::Result<Slot<'_>> {
        let timeout = self.next_timeout();
        self.batch.reserve_timeout(len, timeout)
    }

    fn try_send(&mut self, message: &[u8]) -> ringway::Result<()> {
        let timeout = self.next_timeout();
        self.batch.send_timeout(message, timeout)
    }

    fn try_send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> ringway::Result<Ticket> {
        let timeout = self.next_timeout();
        self.batch.send_shared_timeout(header, payload, timeout)
    }

    fn flush(&mut self) -> ringway::Result<()> {
        self.batch.flush()
    }

    fn pool(&self) -> &Pool {
        self.batch.pool()
    }

    fn classify_error(&mut self, error: ringway::Error) -> SendError {
        let has_waited = !self.last_timeout.is_zero() && self.until <= Instant::now();
        match error.kind() {
            ErrorKind::TimedOut => SendError::NoMemory,
            // A send that times out waiting for locked memory reports `LockedMemory`, not `TimedOut`.
            ErrorKind::LockedMemory if has_waited => SendError::NoMemory,
            _ => error.into(),
        }
    }
}
