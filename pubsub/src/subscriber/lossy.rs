//! A lossy subscriber's receive. It moves all that has arrived to a queue, which drops what is superseded,
//! and then gives out the queue's first sample, unless `catch_up.rs` says that newer ones are on their way.

use std::time::{Duration, Instant};

use ringway::{Connection, ErrorKind, Result, TryRecv};

use super::catch_up::{CatchUp, Read};
use super::reader::{Reader, evicted, receive};
use crate::deadline::earlier;
use crate::delivery::Delivery;
use crate::queue::{Queue, queued_size};
use crate::record::Record;
use crate::sample::Sample;

/// The most records that are read with no check of the time, so that a publisher cannot hold the thread with
/// them. It is more than a default window has.
const MAX_RECORDS_PER_READ: usize = 4096;

/// Why reading has stopped.
#[derive(PartialEq)]
enum Stop {
    Empty,
    /// More may have arrived.
    Enough,
    Closed,
}

pub(super) struct LossyReader {
    queue: Queue<Sample>,
    pub(super) catch_up: CatchUp,
    /// How the connection has ended. That is reported once `queue` is empty.
    outcome: Option<Result<()>>,
}

impl LossyReader {
    pub(super) fn new(delivery: Delivery, max_queue_bytes: usize) -> Self {
        let queue = Queue::new(delivery, max_queue_bytes);
        Self { queue, catch_up: CatchUp::new(Instant::now()), outcome: None }
    }

    pub(super) fn has_result(&self) -> bool {
        self.outcome.is_some() || (!self.queue.is_empty() && self.catch_up.deadline().is_none())
    }

    /// As `Session::poll`.
    pub(super) fn poll(
        &mut self,
        reader: &mut Reader,
        conn: &mut Connection,
        timeout: Option<Duration>,
    ) -> Result<TryRecv<Sample>> {
        let now = Instant::now();
        reader.reporter.report_if_due(conn, now);
        let is_paused = self.catch_up.is_paused(now) && !self.queue.is_empty();
        let mut is_ready = is_paused || self.read(reader, conn, now, Some(Duration::ZERO))?;
        if !is_ready && timeout != Some(Duration::ZERO) {
            let due_at = earlier(self.catch_up.deadline(), reader.reporter.due_at());
            let until_due = due_at.map(|due_at| due_at.saturating_duration_since(now));
            is_ready = self.read(reader, conn, now, earlier(timeout, until_due))?;
        }
        if !is_ready {
            return Ok(TryRecv::Empty);
        }
        match (self.pop(reader), &self.outcome) {
            (Some(sample), _) => Ok(TryRecv::Message(sample)),
            (None, Some(Err(error))) => Err(error.clone()),
            (None, _) => Ok(TryRecv::Closed),
        }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, reader: &mut Reader) -> Option<Sample> {
        let (sample, missed) = self.queue.pop()?;
        Some(reader.give_out(sample, missed))
    }

    /// Reads what has arrived, and waits for `timeout` if nothing has. Returns whether a sample or the
    /// outcome can be given out.
    #[inline(always)]
    fn read(
        &mut self,
        reader: &mut Reader,
        conn: &mut Connection,
        now: Instant,
        timeout: Option<Duration>,
    ) -> Result<bool> {
        if self.outcome.is_some() {
            return Ok(true);
        }
        let checkpoints = reader.reporter.current.checkpoints;
        let stop = self.read_records(reader, conn, timeout);
        reader.reporter.current.dropped = self.queue.dropped();
        match stop {
            Ok(Stop::Closed) => self.outcome = Some(Ok(())),
            Ok(stop) => {
                let read = Read {
                    called_at: now,
                    has_waited: timeout != Some(Duration::ZERO),
                    checkpoints,
                    has_unread: stop == Stop::Enough || conn.is_arriving(),
                    has_sample: !self.queue.is_empty(),
                };
                return Ok(self.catch_up.decide(read, Instant::now));
            }
            // The next message still waits, and the memory of the samples before it may be what it needs.
            Err(error) if error.kind() == ErrorKind::ResourceLimit && self.queue.is_empty() => {
                return Err(error);
            }
            Err(error) if error.kind() == ErrorKind::ResourceLimit => {}
            Err(error) => self.outcome = Some(Err(error)),
        }
        self.catch_up.give_up();
        Ok(true)
    }

    fn read_records(
        &mut self,
        reader: &mut Reader,
        conn: &mut Connection,
        mut timeout: Option<Duration>,
    ) -> Result<Stop> {
        let checkpoints_before = reader.reporter.current.checkpoints;
        for _ in 0..MAX_RECORDS_PER_READ {
            let message = match receive(conn, timeout.replace(Duration::ZERO))? {
                TryRecv::Message(message) => message,
                TryRecv::Empty => return Ok(Stop::Empty),
                TryRecv::Closed => return Ok(Stop::Closed),
            };
            let (trailer, payload_len) = match Record::parse(message.header(), &message)? {
                Record::Sample { trailer, payload_len } => (trailer, payload_len),
                Record::Behind => {
                    self.catch_up.handle_behind();
                    continue;
                }
                Record::Subscribed => continue,
                Record::Evicted { reason } => return Err(evicted(reason)),
            };
            self.catch_up.handle_sample(&trailer, reader.reporter.current.checkpoints);
            reader.last_sequence = trailer.sequence;
            let is_checkpoint = trailer.is_checkpoint;
            let topic_len = trailer.topic.len();
            let size = queued_size(trailer.topic, payload_len);
            let vacancy = self.queue.make_room(trailer.topic, size, trailer.missed);
            vacancy.fill(Sample::new(message, payload_len, topic_len));
            if is_checkpoint {
                reader.reporter.current.checkpoints += 1;
                reader.reporter.current.dropped = self.queue.dropped();
                reader.reporter.report(conn);
            }
            if self.catch_up.was_current_since(checkpoints_before) {
                break;
            }
        }
        Ok(Stop::Enough)
    }
}
