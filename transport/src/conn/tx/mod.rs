//! The sending half. This file has the path of a ring message: `reserve`, write, commit and flush.
//!
//! | File | Its job |
//! |---|---|
//! | `room.rs` | Waiting for ring space and for room in flight, in a blocking call or an event loop |
//! | `zero_copy.rs` | Sending a pool buffer by descriptor |
//! | `memory.rs`, `shortage.rs` | Waiting for pool memory or locked memory; deciding whether to wait |
//! | `pacing.rs` | Keeping a stream of large messages in the cache |
//! | `ticket.rs` | Asking whether the peer has released a buffer |
//!
//! Invariant: nothing is committed until every check that can refuse the message has passed, so a send
//! that fails delivers nothing.

mod memory;
mod pacing;
mod room;
mod shortage;
mod ticket;
mod zero_copy;

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use ringway_ring::{FRAME_ALIGN, HEADER_LEN, Half, Header, Kind, Writer, frame_size};

use self::pacing::Pacing;
use self::shortage::Shortage;
pub use self::ticket::Ticket;
use super::readiness::ArmState;
use super::{End, Gather, Need, Waiter, check_len};
use crate::backend::{AnySendBackend, CommonState, OneSidedPort, Transmit};
use crate::error::{ErrorKind, Result};
use crate::pool::{Buf, MrRef, PendingSend};
use crate::stats::Stats;
use crate::sys::linux::pages::{CACHE_LINE, SendRing, WRITE_AHEAD};
use crate::timeout::Timeout;

/// Whether a message wakes a receiver that sleeps through ordinary messages.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    Normal,
    Urgent,
}

impl Urgency {
    #[inline(always)]
    pub(crate) fn is_urgent(self) -> bool {
        self == Self::Urgent
    }

    /// How soon a single message must leave: `ordinary`, unless it is urgent.
    #[inline(always)]
    fn transmit(self, ordinary: Transmit) -> Transmit {
        if self.is_urgent() { Transmit::Urgent } else { ordinary }
    }
}

#[inline(always)]
fn data_header(len: usize, urgency: Urgency) -> Header {
    Header::new(Kind::Data, len as u32).urgent(urgency.is_urgent())
}

/// When a ring message is flushed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flush {
    /// At the next flush of the batch, or at the end of the reactor's turn.
    Later,
    OnSend,
}

/// A pool buffer that can be sent with no further wait, as long as nothing else is sent first.
pub(crate) struct StagedBuf {
    mr: Option<MrRef>,
    pub(crate) buf: Buf,
    /// On a shared pool, makes other senders wait for `buf` to be freed. It must be dropped after `buf`.
    _pending: Option<PendingSend>,
}

pub(crate) struct Tx {
    writer: Writer,
    ring: SendRing,
    /// The longest message that travels in the ring.
    pub(crate) ring_limit: usize,
    /// The same as `end.common`, with one load less on the hot path.
    common: Arc<CommonState>,
    send_backend: AnySendBackend,
    pub(crate) end: Arc<End>,
    /// The buffer of a slot that is too long for the ring.
    pub(crate) staged: Option<StagedBuf>,
    /// What the last refused send lacked. `Interest::WRITABLE` is ready once this need is met.
    pub(crate) unmet_need: Need,
    shortage: Shortage,
    pacing: Pacing,
    /// `InFlight::released_count` as it was when `Interest::COMPLETED` was last checked.
    releases_reported: u64,
    is_finished: bool,
    pub(crate) waiter: Waiter,
    arm_state: ArmState,
}

impl Tx {
    pub(super) fn new(
        end: Arc<End>,
        send_backend: AnySendBackend,
        ring: SendRing,
        waiter: Waiter,
    ) -> Self {
        Self {
            writer: Writer::default(),
            ring,
            ring_limit: end.info.max_ring_message_size,
            common: end.common.clone(),
            send_backend,
            end,
            staged: None,
            unmet_need: Need::SMALLEST_FRAME,
            shortage: Shortage::default(),
            pacing: Pacing::default(),
            releases_reported: 0,
            is_finished: false,
            waiter,
            arm_state: ArmState::default(),
        }
    }

    /// Sends a copy of `bytes`.
    #[inline(always)]
    pub(crate) fn send(&mut self, bytes: &[u8], urgency: Urgency, timeout: Timeout) -> Result<()> {
        let fits_ring = self.reserve(bytes.len(), timeout)?;
        if !fits_ring {
            // A copy, so that only this rare path has to keep the timeout in memory.
            let mut timeout = timeout;
            return self.send_large_copy(&[IoSlice::new(bytes)], urgency, &mut timeout);
        }
        self.append(bytes, urgency);
        self.transmit(urgency.transmit(Transmit::Soon))
    }

    /// Sends a copy of `parts` as one message.
    #[inline]
    pub(crate) fn send_vectored(
        &mut self,
        parts: &[IoSlice<'_>],
        mut timeout: Timeout,
    ) -> Result<()> {
        let len = Gather::total_len(parts);
        let fits_ring = self.reserve(len, timeout)?;
        if !fits_ring {
            return self.send_large_copy(parts, Urgency::Normal, &mut timeout);
        }
        Gather::new(parts).copy_to(self.payload_mut(len));
        self.end_frame(data_header(len, Urgency::Normal));
        self.count_copied_message(len);
        self.transmit(Transmit::Soon)
    }

    /// Like `send`, but a ring message waits for `flush`.
    #[inline(always)]
    pub(crate) fn queue(&mut self, bytes: &[u8], timeout: Timeout) -> Result<()> {
        let fits_ring = self.reserve(bytes.len(), timeout)?;
        if !fits_ring {
            // A copy, as in `send`.
            let mut timeout = timeout;
            return self.send_large_copy(&[IoSlice::new(bytes)], Urgency::Normal, &mut timeout);
        }
        self.append(bytes, Urgency::Normal);
        Ok(())
    }

    /// Makes room in the ring for a message, or returns false if it is too long to travel there.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, len: usize, timeout: Timeout) -> Result<bool> {
        if len > self.ring_limit {
            return Ok(false);
        }
        let size = frame_size(len);
        self.send_backend.prefetch_frame(&self.writer, &self.ring, size);
        if !(self.writer.fits(size) && self.is_open()) {
            // A copy, as in `send`.
            let mut timeout = timeout;
            self.wait_for_room(Need::Frame(size), &mut timeout)?;
        }
        Ok(true)
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        self.common.is_open() && !self.send_backend.has_peer_stopped()
    }

    #[inline(always)]
    fn append(&mut self, bytes: &[u8], urgency: Urgency) {
        let header = data_header(bytes.len(), urgency);
        let start = self.writer.offset();
        let frame = self.ring.bytes_mut(start..start + header.size());
        if !self.send_backend.has_shared_rings() {
            // This does the work of `clear_padding` with no further bounds check, since the payload and the
            // header are written afterwards.
            frame[header.size() - FRAME_ALIGN..].fill(0);
        }
        frame[HEADER_LEN..][..bytes.len()].copy_from_slice(bytes);
        self.writer.commit(&self.ring.headers(), header);
        self.count_copied_message(bytes.len());
    }

    /// Whether a reserved message can grow to `len` bytes where it is.
    #[inline]
    pub(crate) fn fits(&self, len: usize) -> bool {
        len <= self.ring_limit && self.writer.fits(frame_size(len))
    }

    /// The first `len` bytes of the room that `reserve` made.
    #[inline(always)]
    pub(crate) fn payload(&self, len: usize) -> &[u8] {
        let start = self.writer.payload_offset();
        self.ring.bytes(start..start + len)
    }

    #[inline(always)]
    pub(crate) fn payload_mut(&mut self, len: usize) -> &mut [u8] {
        let start = self.writer.payload_offset();
        self.ring.bytes_mut(start..start + len)
    }

    /// Call this before the application writes a message that it reserved in an earlier call. In a forked
    /// child a shared ring is still the parent's, so the child must write to a private copy.
    #[inline(always)]
    pub(crate) fn copy_ring_after_fork(&mut self) {
        if !self.common.fork_generation.is_current() {
            self.ring.unshare_after_fork();
        }
    }

    /// Sends or queues the message that the caller has built in place.
    #[inline(always)]
    pub(crate) fn commit(&mut self, len: usize, urgency: Urgency, flush: Flush) -> Result<()> {
        // The connection may have ended since `reserve`.
        if !self.common.is_open() {
            return Err(self.common.send_error());
        }
        let is_mid_batch = self.writer.pending() > 0;
        self.end_frame(data_header(len, urgency));
        self.count_in_place_message(len);
        if flush == Flush::OnSend {
            return self.transmit(urgency.transmit(Transmit::Soon));
        }
        // More messages of the batch are likely to follow, so prefetch their cache lines.
        if is_mid_batch && self.writer.fits(WRITE_AHEAD + CACHE_LINE) {
            self.ring.pages().prepare_to_write(self.writer.offset() + WRITE_AHEAD);
        }
        Ok(())
    }

    #[inline(always)]
    fn count_copied_message(&self, len: usize) {
        let sent = &self.end.sent;
        sent.copied_messages.add(1);
        sent.bytes.add(len as u64);
    }

    #[inline(always)]
    fn count_in_place_message(&self, len: usize) {
        let sent = &self.end.sent;
        sent.in_place_messages.add(1);
        sent.bytes.add(len as u64);
    }

    /// Ends the frame whose payload has been written.
    #[inline(always)]
    fn end_frame(&mut self, header: Header) {
        // A shared-memory peer can read the whole ring, so clearing the padding would hide nothing.
        if !self.send_backend.has_shared_rings() {
            self.clear_padding(header);
        }
        self.writer.commit(&self.ring.headers(), header);
    }

    /// Zeroes the frame's padding. The padding goes on the wire, and would otherwise leak what an earlier
    /// lap of the ring or an unsent slot left there.
    #[inline(always)]
    fn clear_padding(&mut self, header: Header) {
        let start = self.writer.payload_offset() + header.payload_len();
        if self.writer.fits(header.size() + FRAME_ALIGN) {
            // This is one store of a fixed size. What it clears beyond the frame is still in our window.
            self.ring.bytes_mut(start..start + FRAME_ALIGN).fill(0);
        } else {
            self.ring.bytes_mut(start..self.writer.offset() + header.size()).fill(0);
        }
    }

    /// Counts a copy of a payload, other than the one that `send` or `queue` makes into the ring.
    #[inline]
    pub(crate) fn count_copy(&mut self) {
        self.end.sent.other_copies.add(1);
    }

    /// Flushes the queued messages, if there are any.
    #[inline]
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.flush_queued(Transmit::Now)
    }

    /// Like `flush`, but the back end may defer the messages as it may a single one.
    #[inline]
    pub(crate) fn flush_soon(&mut self) -> Result<()> {
        self.flush_queued(Transmit::Soon)
    }

    /// Like `flush`, and also transmits the messages that the back end has deferred.
    pub(crate) fn flush_all(&mut self) -> Result<()> {
        self.common.fork_generation.check()?;
        self.flush()?;
        self.end.driver.transmit_deferred()
    }

    #[inline]
    fn flush_queued(&mut self, when: Transmit) -> Result<()> {
        if self.writer.pending() == 0 {
            return Ok(());
        }
        if !self.common.is_open() {
            return Err(self.common.send_error());
        }
        self.transmit(when)
    }

    #[inline(always)]
    fn transmit(&mut self, when: Transmit) -> Result<()> {
        self.send_backend.flush(&mut self.writer, &mut self.ring, when)
    }

    /// The back end's part of one-sided access. It may be asked for only once.
    pub(crate) fn one_sided_port(&self) -> Result<OneSidedPort> {
        self.send_backend.one_sided_port()
    }

    pub(crate) fn check_len(&self, len: usize) -> Result<()> {
        check_len(len, self.common.params.max_message, &self.common.peer)
    }

    /// Ends the stream, unless that has been done. It never blocks.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.common.fork_generation.check()?;
        if !self.is_finished {
            self.is_finished = true;
            // A failure is recorded in `common`, and after a failure the peer must not see a finish.
            let _ = self.flush_all();
            if self.common.fault().is_none() && self.writer.pending() == 0 {
                self.send_backend.get().finish(&mut self.writer, &mut self.ring);
            }
            self.common.close_for_sending();
            self.end.close_half(Half::Send);
        }
        if self.common.fault().is_none() {
            return Ok(());
        }
        // `Closed` means that the peer closed in order, which is no failure of a finish.
        let error = self.common.send_error();
        if error.kind() == ErrorKind::Closed { Ok(()) } else { Err(error) }
    }

    /// Finishes, and blocks until the peer can read everything.
    pub(crate) fn close(&mut self, timeout: Option<Duration>) -> Result<()> {
        // `End::close` reports any failure again.
        let _ = self.finish();
        self.end.close(timeout)
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.end.send_stats();
        if self.common.fork_generation.is_current() {
            stats.backlog_bytes += self.writer.pending() as u64;
        }
        stats
    }
}

impl Drop for Tx {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.is_finished {
            // A stream that a panic has cut short must not end in order.
            self.end.abort();
        }
        // A drop cannot report an error.
        let _ = self.finish();
    }
}
