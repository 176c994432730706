//! Sending pool buffers. A descriptor goes in the ring, and the buffer is in flight until the peer
//! releases it. A large message is never cut into fragments.
//!
//! Invariant: a buffer is recorded in `InFlight` before its descriptor is written, so it outlives every
//! read by the peer or a device.

use std::io::IoSlice;
use std::sync::{Arc, Weak};

use ringway_ring::{Header, Kind};

use super::shortage::PoolLimit;
use super::{StagedBuf, Ticket, Tx, Urgency};
use crate::backend::{Transmit, weight};
use crate::conn::{End, Gather, Need, check_zero_copy_send};
use crate::error::{Result, Returned};
use crate::pool::{Buf, MrRef, Payload, PendingSend, PoolUser, SharedBuf};
use crate::timeout::Timeout;
use crate::wire::descriptor::Descriptor;

/// A buffer is worth replacing by a copy if it takes `WASTEFUL_FACTOR` times its payload's length from the
/// pool, and `WASTEFUL_BYTES` (a page) more. Size classes and a writer's doubling waste less than that.
const WASTEFUL_FACTOR: usize = 4;
const WASTEFUL_BYTES: usize = 4 << 10;

impl Tx {
    /// Copies a message that is too long for the ring into a pool buffer, and sends that buffer.
    #[inline(never)]
    pub(super) fn send_large_copy(
        &mut self,
        parts: &[IoSlice<'_>],
        urgency: Urgency,
        timeout: &mut Timeout,
    ) -> Result<()> {
        let mut staged = self.stage(0, Gather::total_len(parts), timeout)?;
        Gather::new(parts).copy_to(&mut staged.buf);
        self.send_staged(&[], staged, urgency)?;
        self.count_copy();
        Ok(())
    }

    /// Puts a buffer of `len` bytes in `self.staged`, for a slot that is too long for the ring.
    #[inline(never)]
    pub(crate) fn stage_slot(&mut self, len: usize, timeout: &mut Timeout) -> Result<()> {
        // Free the buffer of a forgotten slot first, since it may be all that the pool has.
        self.staged = None;
        self.staged = Some(self.stage(0, len, timeout)?);
        Ok(())
    }

    /// Sends the first `len` bytes of `self.staged`.
    #[inline(never)]
    pub(crate) fn send_slot(&mut self, len: usize, urgency: Urgency) -> Result<()> {
        let mut staged = self.staged.take().expect("staged by the slot");
        self.common.fork_generation.check()?;
        staged.buf.truncate(len);
        if let Some(mut smaller) = self.alloc_smaller_if_wasteful(&staged.buf, len)
            && let Ok(mr) = self.register_range(&smaller)
        {
            smaller.copy_from_slice(&staged.buf);
            return self.send_copied_buf(&[], smaller, mr, urgency).map(drop);
        }
        self.send_staged(&[], staged, urgency).map(drop)
    }

    #[inline(never)]
    pub(crate) fn unstage(&mut self) {
        self.staged = None;
    }

    /// Waits for room for a large message, and returns a registered buffer for it.
    fn stage(&mut self, header_len: usize, len: usize, timeout: &mut Timeout) -> Result<StagedBuf> {
        self.check_len(len)?;
        self.pace(len, timeout)?;
        self.acquire_memory(Need::descriptor(header_len, len), len, timeout, |tx, limit| {
            let pool = &tx.common.pool;
            let pending = pool.is_shared().then(|| PendingSend::staged(pool));
            let buf = match pool.try_alloc(len) {
                Ok(buf) if tx.can_send_zero_copy(&buf) => buf,
                Err(error) if limit == PoolLimit::Enforce => return Err(error),
                // The limit may be exceeded, or the peer cannot be given the buffer that the pool had.
                _ => pool.alloc_beyond_limit(len)?,
            };
            Ok(StagedBuf { mr: tx.register_range(&buf)?, buf, _pending: pending })
        })
    }

    #[inline]
    fn can_send_zero_copy(&self, buf: &Buf) -> bool {
        self.send_backend.get_ref().can_send_zero_copy(buf.chunk(), buf)
    }

    #[inline]
    fn register_range(&mut self, buf: &Buf) -> Result<Option<MrRef>> {
        self.send_backend.get().register_range(buf.chunk(), buf.range())
    }

    /// Allocates a buffer to copy `len` bytes of `buf` into, if the pool is under pressure and `buf` takes
    /// far more of it than `len`.
    #[inline]
    fn alloc_smaller_if_wasteful(&self, buf: &Buf, len: usize) -> Option<Buf> {
        let pool = &self.common.pool;
        let is_wasteful = buf.charged_bytes() >= WASTEFUL_FACTOR * len + WASTEFUL_BYTES;
        if !(is_wasteful && pool.is_under_pressure(0)) {
            return None;
        }
        pool.refresh_counters();
        if !pool.is_under_pressure(0) {
            return None;
        }
        let smaller = pool.try_alloc(len).ok()?;
        self.can_send_zero_copy(&smaller).then_some(smaller)
    }

    /// Sends a buffer that the payload was copied into, and counts that copy.
    fn send_copied_buf(
        &mut self,
        header: &[u8],
        copy: Buf,
        mr: Option<MrRef>,
        urgency: Urgency,
    ) -> Result<Ticket> {
        let ticket = self.send_descriptor(header, &mut Some(Payload::Owned(copy)), mr, urgency)?;
        self.count_copy();
        Ok(ticket)
    }

    fn send_staged(
        &mut self,
        header: &[u8],
        staged: StagedBuf,
        urgency: Urgency,
    ) -> Result<Ticket> {
        self.send_descriptor(header, &mut Some(Payload::Owned(staged.buf)), staged.mr, urgency)
    }

    /// An error returns the buffer. But if the connection fails once the buffer is in flight, a device may
    /// still read it. Then the message counts as sent, and the next call fails.
    pub(crate) fn send_buf(&mut self, buf: Buf, timeout: Timeout) -> Result<(), Returned<Buf>> {
        let mut payload = Some(Payload::Owned(buf));
        match (self.send_payload(&[], &mut payload, timeout), payload) {
            (Err(error), Some(Payload::Owned(buf))) => Err(Returned::new(error, buf)),
            // A copy was sent in its place.
            (_, Some(original)) => {
                original.discard();
                Ok(())
            }
            (_, None) => Ok(()),
        }
    }

    pub(crate) fn send_shared(
        &mut self,
        header: &[u8],
        payload: &SharedBuf,
        timeout: Timeout,
    ) -> Result<Ticket> {
        self.send_payload(header, &mut Some(Payload::Shared(payload.clone())), timeout)
    }

    /// Sends `payload` zero-copy, and takes it. If a copy is sent instead, or the send is refused, `payload`
    /// stays with the caller.
    fn send_payload(
        &mut self,
        header: &[u8],
        payload: &mut Option<Payload>,
        mut timeout: Timeout,
    ) -> Result<Ticket> {
        let offered = payload.as_ref().expect("the caller passes a payload");
        let chunk = offered.buf().chunk();
        let bytes = offered.bytes();
        let len = bytes.len();
        self.check_len(len)?;
        check_zero_copy_send(header.len(), offered.buf().pool(), &self.common.pool)
            .map_err(|error| error.with_subject(&self.common.peer))?;
        // In a forked child the pool's locks may be held for ever.
        self.common.fork_generation.check()?;
        if !self.send_backend.get_ref().can_send_zero_copy(chunk, bytes) {
            let mut staged = self.stage(header.len(), len, &mut timeout)?;
            staged.buf.copy_from_slice(bytes);
            return self.send_copied_buf(header, staged.buf, staged.mr, Urgency::Normal);
        }
        let mut need = Need::descriptor(header.len(), len);
        if self.common.pool.is_shared() {
            if !offered.is_in_flight()
                && let Some(mut smaller) = self.alloc_smaller_if_wasteful(offered.buf(), len)
            {
                let mr = self
                    .acquire_memory(need, len, &mut timeout, |tx, _| tx.register_range(&smaller))?;
                smaller.copy_from_slice(bytes);
                return self.send_copied_buf(header, smaller, mr, Urgency::Normal);
            }
            // A buffer that this connection has in flight already takes no more of the pool. Finding that
            // out takes a lock, and matters only under pressure.
            let weight = weight(offered);
            let is_in_flight_here = offered.is_in_flight()
                && self.common.pool.is_under_pressure(weight)
                && self.common.in_flight().holds_buffer_of(offered);
            let weight = if is_in_flight_here { 0 } else { weight };
            need = Need::weighted_descriptor(header.len(), len, weight);
        }
        let mr = self.acquire_memory(need, len, &mut timeout, |tx, _| {
            tx.send_backend.get().register_range(chunk, chunk.range_of(bytes))
        })?;
        self.send_descriptor(header, payload, mr, Urgency::Normal)
    }

    /// Moves `payload` into `InFlight`, and writes and flushes its descriptor. The caller has made room for
    /// both.
    fn send_descriptor(
        &mut self,
        header: &[u8],
        payload: &mut Option<Payload>,
        mr: Option<MrRef>,
        urgency: Urgency,
    ) -> Result<Ticket> {
        let offered = payload.as_ref().expect("the caller passes a payload");
        let len = offered.bytes().len();
        let mut in_flight = self.common.in_flight();
        // Check this under the lock. A failure releases the buffers in flight only once, so a buffer that
        // was added afterwards would never be released.
        if !self.common.is_open() {
            return Err(self.common.send_error());
        }
        let slot = in_flight.next_free_slot();
        let location = self.send_backend.get().locate_payload(offered, mr.as_ref(), slot)?;
        let number = in_flight.insert(slot, payload.take().expect("checked above"), mr);
        if location.is_new_chunk {
            in_flight.record_passed_file(number);
        }
        let pool_user = || -> Weak<dyn PoolUser> { Arc::<End>::downgrade(&self.end) };
        in_flight.pool_user_entry.record_send(&self.common.pool, pool_user);
        drop(in_flight);

        let frame_len = Descriptor::LEN + header.len();
        let (record, rest) = self.payload_mut(frame_len).split_at_mut(Descriptor::LEN);
        record.copy_from_slice(&Descriptor { len, location, slot }.encode());
        rest.copy_from_slice(header);
        self.end_frame(Header::new(Kind::Descriptor, frame_len as u32).urgent(urgency.is_urgent()));
        self.count_in_place_message(len);
        self.transmit(urgency.transmit(Transmit::Now)).map(|()| Ticket(number))
    }
}
