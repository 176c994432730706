//! The subscriber's side of the protocol on one connection. A lossless subscriber takes each sample straight
//! from the connection, and `lossy.rs` has the rest.

use std::time::{Duration, Instant};

use ringway::{Connection, Result, TryRecv};

use super::lossy::LossyReader;
use super::reader::{Reader, evicted, receive};
use super::reporter::REPORT_PERIOD;
use crate::deadline::earlier;
use crate::delivery::Delivery;
use crate::record::{Malformed, Record};
use crate::sample::Sample;

pub(super) struct Session {
    pub(super) reader: Reader,
    /// `None` for a lossless subscriber.
    lossy: Option<LossyReader>,
}

impl Session {
    pub(super) fn new(reader: Reader, delivery: Delivery, max_queue_bytes: usize) -> Self {
        let lossy = (!delivery.is_lossless()).then(|| LossyReader::new(delivery, max_queue_bytes));
        Self { reader, lossy }
    }

    /// The next sample. It waits for `timeout` at most, where `None` is for ever, and may give `Empty`
    /// sooner. Any error but `ResourceLimit` ends the session.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        conn: &mut Connection,
        timeout: Option<Duration>,
    ) -> Result<TryRecv<Sample>> {
        match &mut self.lossy {
            Some(lossy) => lossy.poll(&mut self.reader, conn, timeout),
            None => poll_lossless(&mut self.reader, conn, timeout),
        }
    }

    /// Call this when `poll` has given `Empty`.
    pub(super) fn report_if_due(&mut self, conn: &mut Connection) {
        if self.reader.reporter.due_at().is_some() {
            self.reader.reporter.report_if_due(conn, Instant::now());
        }
    }

    /// When `poll` must be called even if nothing arrives.
    pub(super) fn due_at(&self) -> Option<Instant> {
        earlier(self.catch_up_deadline(), self.reader.reporter.due_at())
    }

    /// Whether `poll` may have something to give with nothing more arriving.
    pub(super) fn has_result(&self) -> bool {
        self.lossy.as_ref().is_some_and(LossyReader::has_result)
    }

    pub(super) fn catch_up_deadline(&self) -> Option<Instant> {
        self.lossy.as_ref()?.catch_up.deadline()
    }

    /// Ends any catch-up, and gives the sample that it has held back.
    pub(super) fn give_up_catch_up(&mut self) -> Option<Sample> {
        let lossy = self.lossy.as_mut()?;
        if lossy.catch_up.give_up() { lossy.pop(&mut self.reader) } else { None }
    }
}

#[inline(always)]
fn poll_lossless(
    reader: &mut Reader,
    conn: &mut Connection,
    timeout: Option<Duration>,
) -> Result<TryRecv<Sample>> {
    reader.reporter.tick(conn);
    let timeout = earlier(timeout, reader.reporter.due_at().map(|_| REPORT_PERIOD));
    let message = match receive(conn, timeout)? {
        TryRecv::Message(message) => message,
        TryRecv::Empty => return Ok(TryRecv::Empty),
        TryRecv::Closed => return Ok(TryRecv::Closed),
    };
    let (trailer, payload_len) = match Record::parse(message.header(), &message)? {
        Record::Sample { trailer, payload_len } if trailer.missed == 0 => (trailer, payload_len),
        Record::Subscribed => return Ok(TryRecv::Empty),
        Record::Evicted { reason } => return Err(evicted(reason)),
        _ => return Err(Malformed("a record of lost samples to a lossless subscriber").into()),
    };
    reader.last_sequence = trailer.sequence;
    let topic_len = trailer.topic.len();
    Ok(TryRecv::Message(reader.give_out(Sample::new(message, payload_len, topic_len), 0)))
}
