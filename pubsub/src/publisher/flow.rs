//! The publisher's side of the protocol with one subscriber: sending records, and reading reports.

use std::time::Duration;

use ringway::{Connection, Error, ErrorKind, Info, Result, TryRecv};

use super::outgoing::{Outgoing, Payload, reserve};
use super::window::Window;
use crate::delivery::Delivery;
use crate::record::{BEHIND_RECORD, Malformed, Report, Trailer};

/// The most reports that one call reads, so that a subscriber cannot hold a thread with them. An honest one
/// sends about 50 between two of the thread's sweeps.
const MAX_REPORTS_PER_CALL: usize = 256;

/// What the queue that a sample comes from knows about it.
#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    pub(super) missed: u64,
    pub(super) has_more: bool,
}

#[derive(Default)]
pub(super) struct Flow {
    /// `None` for a lossless subscriber, and once the publisher closes.
    window: Option<Window>,
    /// The subscriber's last report.
    pub(super) report: Report,
    /// Whether the last record told the subscriber that newer samples wait here.
    has_announced_backlog: bool,
    /// The pool buffers that were sent since the last sweep.
    pub(super) recent_buffers: u64,
    /// Whether a send has lacked locked memory since the last sweep.
    pub(super) has_lacked_locked_memory: bool,
}

impl Flow {
    pub(super) fn new(delivery: Delivery, info: &Info) -> Self {
        Self { window: (!delivery.is_lossless()).then(|| Window::new(info)), ..Self::default() }
    }

    /// Lets everything be sent that the connection can take.
    pub(super) fn remove_window(&mut self) {
        self.window = None;
    }

    #[inline(always)]
    pub(super) fn is_window_open(&self) -> bool {
        self.window.as_ref().is_none_or(|window| window.is_open(self.report.checkpoints))
    }

    /// Whether a sample may be sent, after reading the subscriber's reports if that is necessary.
    #[inline(always)]
    pub(super) fn may_send(&mut self, conn: &mut Connection) -> Result<bool> {
        if !self.is_window_open() {
            self.read_reports(conn)?;
        }
        Ok(self.is_window_open())
    }

    /// Sends a sample. `timeout` is as for `Payload::send`.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        conn: &mut Connection,
        sample: Outgoing<'_>,
        backlog: Backlog,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let Outgoing { topic, sequence, payload } = sample;
        let is_pooled = matches!(payload, Payload::Pooled(_));
        let cost = self.cost(topic, payload.len(), is_pooled);
        let Backlog { missed, has_more } = backlog;
        let is_checkpoint = self.is_checkpoint(cost);
        payload.send(
            conn,
            &Trailer { topic, sequence, missed, is_checkpoint, has_more },
            timeout,
        )?;
        self.record_send(cost, has_more);
        self.recent_buffers += u64::from(is_pooled);
        Ok(())
    }

    /// Has `fill` write a sample of `len` bytes in the connection's ring, and sends it. Gives `fill` back if
    /// there is no room.
    #[inline(always)]
    pub(super) fn send_in_place<F: FnOnce(&mut [u8])>(
        &mut self,
        conn: &mut Connection,
        topic: &[u8],
        len: usize,
        fill: F,
    ) -> Result<(), F> {
        let cost = self.cost(topic, len, false);
        let trailer =
            Trailer { topic, is_checkpoint: self.is_checkpoint(cost), ..Trailer::default() };
        let Ok(mut slot) = reserve(conn, len, &trailer, None) else { return Err(fill) };
        fill(&mut slot[..len]);
        // This fails only if the connection has ended, which the next send finds too.
        let _ = slot.send();
        self.record_send(cost, false);
        Ok(())
    }

    #[inline(always)]
    fn cost(&self, topic: &[u8], payload_len: usize, is_pooled: bool) -> usize {
        self.window.as_ref().map_or(0, |window| window.cost(topic, payload_len, is_pooled))
    }

    #[inline(always)]
    fn is_checkpoint(&self, cost: usize) -> bool {
        self.window.as_ref().is_some_and(|window| window.is_checkpoint(cost))
    }

    #[inline(always)]
    fn record_send(&mut self, cost: usize, has_more: bool) {
        if let Some(window) = &mut self.window {
            window.record_send(cost);
            self.has_announced_backlog = has_more;
        }
    }

    /// Tells a lossy subscriber that newer samples wait here, unless it knows. If the connection has no room
    /// even for that, a later call tries again.
    pub(super) fn announce_backlog(&mut self, conn: &mut Connection) {
        if self.window.is_some() && !self.has_announced_backlog {
            let sent = conn.try_send(BEHIND_RECORD).and_then(|()| conn.flush());
            self.has_announced_backlog = sent.is_ok();
        }
    }

    /// Reads the reports that have arrived. Fails with `Closed` if the subscriber has left.
    #[inline(never)]
    pub(super) fn read_reports(&mut self, conn: &mut Connection) -> Result<()> {
        for _ in 0..MAX_REPORTS_PER_CALL {
            // A peek fetches no payload, so a long message takes no memory here.
            match conn.try_peek()? {
                TryRecv::Message(next) if next.len <= Report::MAX_LEN => {}
                TryRecv::Message(_) => return Err(Malformed("an overlong report").into()),
                TryRecv::Empty => break,
                TryRecv::Closed => {
                    return Err(Error::new(ErrorKind::Closed, "the subscriber has left"));
                }
            }
            let Some(message) = conn.try_recv_ref()?.message() else { break };
            let report = Report::parse(&message)?;
            if self.window.as_ref().is_some_and(|window| report.checkpoints > window.checkpoints())
            {
                return Err(Malformed("a report of checkpoints that were never sent").into());
            }
            if report.received < self.report.received {
                return Err(Malformed("a report of fewer samples than before").into());
            }
            self.report = report;
        }
        Ok(())
    }
}
