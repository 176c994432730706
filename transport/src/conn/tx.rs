//! The sending half. Invariant: nothing is committed until all that can refuse a message has passed,
//! so a send that fails delivers nothing.

use std::sync::Arc;
use std::time::Duration;

use ringway_ring::{FRAME_ALIGN, Half, Header, Kind, WakeOn, Writer, frame_size};

use super::readiness::{ArmState, Armable};
use super::shortage::Shortage;
use super::wait::Blocking;
use super::{End, Interest, Staged, Waiter};
use crate::address::Address;
use crate::backend::{AnySendBackend, CommonState, Sleeper};
use crate::error::{Error, ErrorKind, Result};
use crate::stats::Stats;
use crate::sys::linux::pages::{CACHE_LINE, SendRing, WRITE_AHEAD};
use crate::timeout::Timeout;
use crate::wire::descriptor::Descriptor;

/// What a send is waiting for.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// Ring space for a frame of this size.
    Frame(usize),
    /// Ring space for a descriptor, allowance for its payload, and so much of the connection's share of
    /// the pool.
    Descriptor { frame: usize, len: usize, weight: usize },
    /// The loans' progress to pass this.
    Progress(u64),
}

impl Need {
    const LEAST: Self = Self::Frame(FRAME_ALIGN);

    pub(crate) fn descriptor(header_len: usize, len: usize) -> Self {
        Self::weighted_descriptor(header_len, len, len)
    }

    pub(super) fn weighted_descriptor(header_len: usize, len: usize, weight: usize) -> Self {
        Self::Descriptor { frame: frame_size(Descriptor::LEN + header_len), len, weight }
    }
}

pub(crate) struct Tx {
    pub(super) writer: Writer,
    pub(super) ring: SendRing,
    /// The longest message that travels in the ring.
    pub(crate) ring_limit: usize,
    pub(super) common: Arc<CommonState>,
    pub(super) send_backend: AnySendBackend,
    /// Its `copies` holds the difference from one copy per message, which the hot path need not count.
    pub(super) stats: Stats,
    pub(crate) end: Arc<End>,
    /// The buffer of a slot that is too long for the ring.
    pub(crate) staged: Option<Staged>,
    /// What the last refused send lacked.
    pub(crate) wanted: Need,
    pub(super) shortage: Shortage,
    pub(super) returns_reported: u64,
    finished: bool,
    pub(crate) waiter: Waiter,
    watch: ArmState,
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
            stats: Stats::default(),
            end,
            staged: None,
            wanted: Need::LEAST,
            shortage: Shortage::default(),
            returns_reported: 0,
            finished: false,
            waiter,
            watch: ArmState::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, bytes: &[u8], urgent: bool, timeout: Timeout) -> Result<()> {
        if !self.reserve(bytes.len(), timeout)? {
            return self.send_copy(bytes, urgent, &mut { timeout });
        }
        self.append(bytes, urgent);
        self.send_backend.flush(&mut self.writer, &mut self.ring, urgent)
    }

    /// Like `send`, but a ring message waits for `flush`.
    #[inline(always)]
    pub(crate) fn queue(&mut self, bytes: &[u8], timeout: Timeout) -> Result<()> {
        if !self.reserve(bytes.len(), timeout)? {
            return self.send_copy(bytes, false, &mut { timeout });
        }
        self.append(bytes, false);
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
            self.admit(Need::Frame(size), &mut { timeout })?;
        }
        Ok(true)
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        self.common.is_open() && !self.send_backend.has_peer_stopped()
    }

    #[inline(always)]
    fn append(&mut self, bytes: &[u8], urgent: bool) {
        self.payload_mut(bytes.len()).copy_from_slice(bytes);
        self.commit_frame(bytes.len(), urgent);
    }

    /// Whether a reserved message can grow to `len` bytes where it is.
    #[inline]
    pub(crate) fn fits(&self, len: usize) -> bool {
        len <= self.ring_limit && self.writer.fits(frame_size(len))
    }

    /// The place of the message that was reserved.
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

    /// To be called before the application writes a message that it reserved in an earlier call. In a
    /// forked child a shared ring is still the parent's, so the child writes to a copy.
    #[inline(always)]
    pub(crate) fn copy_ring_after_fork(&mut self) {
        if !self.common.fork_generation.is_current() {
            self.ring.unshare_after_fork();
        }
    }

    /// Sends or queues the message that the caller has built in place.
    #[inline(always)]
    pub(crate) fn commit(&mut self, len: usize, urgent: bool, flush: bool) -> Result<()> {
        // Any time may have passed since it was reserved.
        if !self.common.is_open() {
            return Err(self.common.send_error());
        }
        let follows = self.writer.pending() > 0;
        self.commit_frame(len, urgent);
        self.count_copies(-1);
        if flush {
            return self.send_backend.flush(&mut self.writer, &mut self.ring, urgent);
        }
        if follows && self.writer.fits(WRITE_AHEAD + CACHE_LINE) {
            self.ring.pages().prepare_to_write(self.writer.offset() + WRITE_AHEAD);
        }
        Ok(())
    }

    #[inline(always)]
    fn commit_frame(&mut self, len: usize, urgent: bool) {
        self.end_frame(Header::new(Kind::Data, len as u32).urgent(urgent));
        self.stats.messages_sent += 1;
        self.stats.bytes_sent += len as u64;
    }

    /// Ends the frame whose payload has been written.
    #[inline(always)]
    pub(super) fn end_frame(&mut self, header: Header) {
        // A shared-memory peer can read the whole ring in any case.
        if !self.send_backend.has_shared_rings() {
            self.clear_padding(header);
        }
        self.writer.commit(&self.ring.headers(), header);
    }

    /// The padding goes on the wire, and holds what an earlier lap or an unsent slot left there.
    #[inline(always)]
    fn clear_padding(&mut self, header: Header) {
        let start = self.writer.payload_offset() + header.payload_len();
        if self.writer.fits(header.size() + FRAME_ALIGN) {
            // One store of a fixed size. What it clears beyond the frame is in our own window.
            self.ring.bytes_mut(start..start + FRAME_ALIGN).fill(0);
        } else {
            self.ring.bytes_mut(start..self.writer.offset() + header.size()).fill(0);
        }
    }

    #[inline]
    pub(crate) fn count_copies(&mut self, more: i64) {
        self.stats.copies = self.stats.copies.wrapping_add_signed(more);
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> Result<()> {
        if self.writer.pending() == 0 {
            return Ok(());
        }
        if !self.common.is_open() {
            return Err(self.common.send_error());
        }
        self.send_backend.flush(&mut self.writer, &mut self.ring, false)
    }

    /// Waits until `need` is met.
    #[inline(never)]
    pub(crate) fn admit(&mut self, need: Need, timeout: &mut Timeout) -> Result<()> {
        if self.has_room(need)? {
            return Ok(());
        }
        self.stats.stalls += 1;
        self.flush()?;
        self.send_backend.get().report_stall(&mut self.writer);
        let look = |tx: &mut Self| Ok(tx.look_for_room(need)?.then_some(()));
        if self.wait(timeout, WakeOn::Anything, look)?.is_some() {
            return Ok(());
        }
        self.wanted = need;
        // Nobody sees what this arming finds, so a buffer that has come back must stay unreported.
        let reported = self.returns_reported;
        self.rearm(Interest::WRITABLE);
        self.returns_reported = reported;
        Err(if *timeout == Timeout::Zero { Error::FULL } else { Error::TIMED_OUT })
    }

    pub(crate) fn check_len(&self, len: usize) -> Result<()> {
        check_len(len, self.common.params.max_message, &self.common.peer)
    }

    fn look_for_room(&mut self, need: Need) -> Result<bool> {
        let room = self.has_room(need)?;
        if !room {
            // The receiver may have asked for such reports only since the last look.
            self.send_backend.get().report_stall(&mut self.writer);
        }
        Ok(room)
    }

    #[inline]
    fn has_room(&mut self, need: Need) -> Result<bool> {
        if !self.is_open() {
            return Err(self.closed());
        }
        let size = match need {
            Need::Frame(size) => size,
            Need::Descriptor { frame, len, weight } if self.may_lend(len, weight) => frame,
            Need::Descriptor { .. } => return self.no_room(),
            Need::Progress(seen) => {
                return if self.loan_progress() > seen { Ok(true) } else { self.no_room() };
            }
        };
        if self.writer.fits(size)
            || self.send_backend.get().make_room(&mut self.writer, &mut self.ring, size)?
        {
            return Ok(true);
        }
        self.no_room()
    }

    /// The look for room may itself have reaped the news of the end, and nobody will repeat it.
    fn no_room(&mut self) -> Result<bool> {
        if self.is_open() { Ok(false) } else { Err(self.closed()) }
    }

    #[cold]
    fn closed(&self) -> Error {
        if self.common.fork_generation.is_current() {
            // Has the back end record a stop that only its flag shows so far.
            self.end.driver.release_completed();
        }
        self.common.send_error()
    }

    pub(super) fn is_writable(&mut self) -> bool {
        let writable = self.look_for_room(self.wanted).unwrap_or(true);
        if writable {
            self.wanted = Need::LEAST;
        }
        writable
    }

    pub(crate) fn finish(&mut self) -> Result<()> {
        self.common.fork_generation.check()?;
        if !std::mem::replace(&mut self.finished, true) {
            // A failure is recorded in `common`, and after one the peer must not see a finish.
            let _ = self.flush();
            if self.common.fault().is_none() && self.writer.pending() == 0 {
                self.send_backend.get().finish(&mut self.writer, &mut self.ring);
            }
            self.common.close_for_sending();
            self.end.close_half(Half::Send);
        }
        match self.common.fault().map(|_| self.common.send_error()) {
            Some(error) if error.kind() != ErrorKind::Closed => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) fn close(&mut self, timeout: Option<Duration>) -> Result<()> {
        // The outcome repeats any failure.
        let _ = self.finish();
        self.end.close(timeout)
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.stats;
        stats.copies = stats.copies.wrapping_add(stats.messages_sent);
        stats.sleeps = self.waiter.sleeps;
        if self.common.fork_generation.is_current() {
            self.end.driver.release_completed();
            self.end.driver.fill_stats(&mut stats);
            stats.backlog_bytes = self.send_backend.get_ref().backlog(&self.writer);
            let in_flight = self.common.in_flight();
            stats.backlog_bytes += in_flight.bytes() as u64;
            stats.buffers_in_flight = in_flight.count() as u64;
        }
        stats
    }
}

pub(crate) fn check_len(len: usize, limit: usize, peer: &Address) -> Result<()> {
    if len <= limit {
        return Ok(());
    }
    let text = format!(
        "a message of {len} bytes is over this connection's maximum of {limit}, the smaller of \
             the two ends' Config::max_message_size; raise both, or split the message"
    );
    Err(Error::new(ErrorKind::TooLarge, text).with_subject(peer))
}

impl Drop for Tx {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.finished {
            // A stream that a panic has cut short must not look whole.
            self.end.abort();
        }
        // Nobody is left to tell.
        let _ = self.finish();
    }
}

impl Blocking for Tx {
    #[inline]
    fn waiter(&mut self) -> &mut Waiter {
        &mut self.waiter
    }

    fn sleeper(&mut self) -> &mut dyn Sleeper {
        self.send_backend.get()
    }

    fn lose_arming(&mut self) {
        self.nudge();
    }
}

impl Armable for Tx {
    const HALF: Half = Half::Send;

    #[inline]
    fn arm_state(&mut self) -> &mut ArmState {
        &mut self.watch
    }
}
