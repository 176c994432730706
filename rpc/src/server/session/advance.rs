//! Sends a session's answers and the items of its streams, and decides what its driver waits for.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Cancel, NextStep, RecvStatus, ServerSession, ShutdownTimes};
use crate::clock::earliest;
use crate::send::QueuedMessage;
use crate::shortage::RETRY_INTERVAL;
use crate::sink::{MessageSink, SendError, Stall};
use crate::stream::MultiplexerEvent;
use crate::wire::Kind;

/// How long a connection must be idle before a shutdown closes it. Calls that the client sent before
/// it received `Closing` arrive in this time: it is many round trips on any back end, and too short
/// for a person to notice.
const QUIET_PERIOD: Duration = Duration::from_millis(20);

/// How often a connection that is not being read is checked for its client's death.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

impl<C: Cancel> ServerSession<C> {
    /// Sends what is ready, and decides what the driver does next.
    #[inline(never)]
    pub(crate) fn advance(&mut self, sink: &mut impl MessageSink, status: RecvStatus) -> NextStep {
        let is_idle =
            self.outbox.is_empty() && self.waiting.is_idle() && !self.multiplexer.has_output();
        if is_idle
            && self.has_room_to_read()
            && !self.must_abort
            && !self.is_stalled
            && self.shutdown.is_none()
        {
            return NextStep::Wait { reads: true, stall: None, until: None };
        }
        let mut until = self.check_waiting_calls();
        let stall = self.send_all(sink);
        let has_room = self.has_room_to_read();
        if !has_room && stall.is_none() && self.can_reply {
            // The driver is not reading, so only a send can find that the client has died.
            if let Err(SendError::Disconnected(error)) =
                sink.try_reserve(0).map(drop).map_err(SendError::from)
            {
                self.stop_replying(Some(error));
                return self.advance(sink, status);
            }
            until = earliest(until, Some(self.clock.now() + PROBE_INTERVAL));
        }
        if self.must_abort {
            return NextStep::Abort;
        }
        if self.is_over_limit {
            // Nothing tells this connection when another one's calls end.
            until = earliest(until, Some(self.clock.now() + RETRY_INTERVAL));
        }
        self.set_stalled(self.is_over_limit || (!has_room && !self.can_reply));
        let can_start = !self.waiting.is_empty() && !self.is_over_limit && self.outbox.is_empty();
        self.waiting.set_in_line(can_start);
        // Items that wait for room do not stop the reading, since the client may never take them.
        let reads = has_room && self.outbox.is_empty();
        match self.advance_shutdown(reads, status) {
            Ok(shutdown_time) => {
                NextStep::Wait { reads, stall, until: earliest(until, shutdown_time) }
            }
            Err(last_step) => last_step,
        }
    }

    /// Returns when the shutdown must be advanced again, or else the step that ends the connection.
    fn advance_shutdown(
        &mut self,
        reads: bool,
        status: RecvStatus,
    ) -> Result<Option<Instant>, NextStep> {
        let Some(ShutdownTimes { grace_end, quiet_end }) = &mut self.shutdown else {
            return Ok(None);
        };
        let is_idle = reads
            && !status.is_arriving
            && !self.reassembler.awaits_body()
            && self.waiting.is_empty()
            && self.awaited.is_empty()
            && self.streams.is_empty()
            && self.pending_one_way == 0;
        let now = self.clock.now();
        *quiet_end = is_idle.then(|| quiet_end.unwrap_or(now + QUIET_PERIOD));
        let has_passed = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        if has_passed(*grace_end) && !is_idle {
            self.must_abort = true;
            return Err(NextStep::GraceExpired);
        }
        if has_passed(*grace_end) || (status.is_drained && has_passed(*quiet_end)) {
            return Err(NextStep::Close);
        }
        Ok(earliest(*grace_end, *quiet_end))
    }

    /// Sends the answers, and then the items of streams.
    fn send_all(&mut self, sink: &mut impl MessageSink) -> Option<Stall> {
        loop {
            let stall = self.send_outbox(sink);
            if stall.is_some() || self.must_abort || !self.multiplexer.has_output() {
                return stall;
            }
            self.multiplexer.read_notices();
            match self.multiplexer.send(sink, self.limits) {
                MultiplexerEvent::Idle => return None,
                MultiplexerEvent::Stalled(stall) => return Some(stall),
                MultiplexerEvent::Disconnected(error) => self.stop_replying(Some(error)),
                MultiplexerEvent::Answer(answer) => {
                    self.remove_stream(answer.header.id);
                    self.outbox.push_back(answer);
                }
                MultiplexerEvent::Rejected(id, error) => self.fail_stream(id, error),
            }
        }
    }

    fn send_outbox(&mut self, sink: &mut impl MessageSink) -> Option<Stall> {
        while !self.must_abort
            && let Some(message) = self.outbox.front_mut()
        {
            match message.send(sink, self.limits) {
                Ok(()) => {
                    if message.header.kind == Kind::Failure {
                        self.admitted.server.counters.failed_calls.fetch_add(1, Relaxed);
                    }
                    self.outbox.pop_front();
                }
                Err(SendError::Full) => return Some(Stall::Room(message.room_needed())),
                Err(SendError::NoMemory) => return Some(Stall::Memory),
                Err(SendError::Rejected(error)) if message.header.kind == Kind::Reply => {
                    *message =
                        QueuedMessage::failure(message.header.id, &error, self.limits.max_message);
                }
                Err(SendError::Rejected(error)) => {
                    // A failure that fits in the ring needs no pool memory. If even that is rejected,
                    // only an abort keeps the caller from waiting for ever.
                    let was_truncated = message.truncate_text(self.limits.max_ring_message);
                    if !was_truncated {
                        tracing::warn!(%error, "ending a connection that cannot report a failure");
                        self.must_abort = true;
                    }
                }
                Err(SendError::Disconnected(error)) => self.stop_replying(Some(error)),
            }
        }
        None
    }
}
