//! Sending pool buffers: a descriptor goes in the ring, and the buffer is on loan until the peer is
//! done with it. A big message is never cut into fragments.

use std::sync::{Arc, Weak};

use ringway_ring::{Header, Kind, WakeOn};

use super::shortage::Limit;
use super::wait::Blocking;
use super::{End, Need, Tx};
use crate::backend::weight;
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::pool::{Buf, MrRef, Payload, PendingSend, Pool, PoolUser, SharedBuf};
use crate::timeout::Timeout;
use crate::wire::descriptor::{Descriptor, MAX_HEADER};

/// A buffer is worth replacing by a copy if it pins this many times what it carries, and a page more.
/// Size classes and a writer's doubling stay below it.
const WASTEFUL_FACTOR: usize = 4;
const WASTEFUL_BYTES: usize = 4 << 10;

/// Names one send of a [`SharedBuf`](crate::SharedBuf) on one connection, to ask later whether the
/// peer is done with it. Tickets are ordered as their sends were, and mean nothing on another
/// connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// A buffer that can be lent with no further wait, as long as nothing else is sent first.
pub(crate) struct Staged {
    mr: Option<MrRef>,
    pub(crate) buf: Buf,
    /// On a shared pool, has other senders wait for this buffer. It is dropped after it.
    _pending: Option<PendingSend>,
}

impl Tx {
    /// Sends a message that is too long for the ring.
    #[inline(never)]
    pub(super) fn send_copy(
        &mut self,
        bytes: &[u8],
        urgent: bool,
        timeout: &mut Timeout,
    ) -> Result<()> {
        let mut staged = self.stage(0, bytes.len(), timeout)?;
        staged.buf.copy_from_slice(bytes);
        self.send_staged(&[], staged, urgent)?;
        self.count_copies(1);
        Ok(())
    }

    #[inline(never)]
    pub(crate) fn stage_slot(&mut self, len: usize, timeout: &mut Timeout) -> Result<()> {
        // The buffer of a slot that was forgotten may be all that the pool has.
        self.staged = None;
        self.staged = Some(self.stage(0, len, timeout)?);
        Ok(())
    }

    #[inline(never)]
    pub(crate) fn send_slot(&mut self, len: usize, urgent: bool) -> Result<()> {
        let mut staged = self.staged.take().expect("staged by the slot");
        self.common.fork_generation.check()?;
        staged.buf.truncate(len);
        if let Some(mut smaller) = self.smaller_buffer(&staged.buf, len)
            && let Ok(mr) = self.register_range(&smaller)
        {
            smaller.copy_from_slice(&staged.buf);
            return self.hand_over_copy(&[], smaller, mr, urgent).map(drop);
        }
        self.send_staged(&[], staged, urgent).map(drop)
    }

    #[inline(never)]
    pub(crate) fn unstage(&mut self) {
        self.staged = None;
    }

    /// Waits for room for a big message, and gives a buffer for it.
    fn stage(&mut self, header_len: usize, len: usize, timeout: &mut Timeout) -> Result<Staged> {
        self.check_len(len)?;
        self.obtain(Need::descriptor(header_len, len), len, timeout, |tx, limit| {
            let pool = &tx.common.pool;
            let pending = pool.is_shared().then(|| PendingSend::staged(pool));
            let buf = match pool.try_alloc(len) {
                Ok(buf) if tx.can_send_zero_copy(&buf) => buf,
                Err(error) if limit == Limit::Keep => return Err(error),
                _ => pool.alloc_beyond_limit(len)?,
            };
            Ok(Staged { mr: tx.register_range(&buf)?, buf, _pending: pending })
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

    /// A buffer to copy `len` bytes of `buf` into, if the pool is short and `buf` pins far more.
    #[inline]
    fn smaller_buffer(&self, buf: &Buf, len: usize) -> Option<Buf> {
        let pool = &self.common.pool;
        let wasteful = buf.charged_bytes() >= WASTEFUL_FACTOR * len + WASTEFUL_BYTES;
        if !(wasteful && pool.is_under_pressure(0)) {
            return None;
        }
        pool.refresh_counters();
        pool.is_under_pressure(0)
            .then(|| pool.try_alloc(len).ok())?
            .filter(|smaller| self.can_send_zero_copy(smaller))
    }

    fn hand_over_copy(
        &mut self,
        header: &[u8],
        copy: Buf,
        mr: Option<MrRef>,
        urgent: bool,
    ) -> Result<Ticket> {
        let ticket = self.hand_over(header, &mut Some(Payload::Owned(copy)), mr, urgent)?;
        self.count_copies(1);
        Ok(ticket)
    }

    fn send_staged(&mut self, header: &[u8], staged: Staged, urgent: bool) -> Result<Ticket> {
        self.hand_over(header, &mut Some(Payload::Owned(staged.buf)), staged.mr, urgent)
    }

    /// On error the buffer comes back, unless the connection failed while it was being handed over:
    /// then a device may still read it, the message counts as sent, and the next call fails.
    pub(crate) fn send_buf(&mut self, buf: Buf, timeout: Timeout) -> Result<(), Returned<Buf>> {
        let mut payload = Some(Payload::Owned(buf));
        match (self.lend(&[], &mut payload, timeout), payload) {
            (Err(error), Some(Payload::Owned(buf))) => Err(Returned::new(error, buf)),
            (_, Some(copied)) => {
                copied.discard();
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
        self.lend(header, &mut Some(Payload::Shared(payload.clone())), timeout)
    }

    /// Takes `payload` if it is lent where it lies.
    fn lend(
        &mut self,
        header: &[u8],
        payload: &mut Option<Payload>,
        mut timeout: Timeout,
    ) -> Result<Ticket> {
        let offered = payload.as_ref().expect("something to lend");
        let (chunk, bytes) = (offered.buf().chunk(), offered.bytes());
        let len = bytes.len();
        self.check_len(len)?;
        check_zero_copy_send(header.len(), offered.buf().pool(), &self.common.pool)
            .map_err(|error| error.with_subject(&self.common.peer))?;
        // In a forked child the pool's locks may be held for good.
        self.common.fork_generation.check()?;
        if !self.send_backend.get_ref().can_send_zero_copy(chunk, bytes) {
            let mut staged = self.stage(header.len(), len, &mut timeout)?;
            staged.buf.copy_from_slice(bytes);
            return self.hand_over_copy(header, staged.buf, staged.mr, false);
        }
        let mut need = Need::descriptor(header.len(), len);
        if self.common.pool.is_shared() {
            if !offered.is_in_flight()
                && let Some(mut smaller) = self.smaller_buffer(offered.buf(), len)
            {
                let mr =
                    self.obtain(need, len, &mut timeout, |tx, _| tx.register_range(&smaller))?;
                smaller.copy_from_slice(bytes);
                return self.hand_over_copy(header, smaller, mr, false);
            }
            let pinned_already =
                offered.is_in_flight() && self.common.in_flight().holds_buffer_of(offered);
            need = Need::weighted_descriptor(
                header.len(),
                len,
                if pinned_already { 0 } else { weight(offered) },
            );
        }
        let mr = self.obtain(need, len, &mut timeout, |tx, _| {
            tx.send_backend.get().register_range(chunk, chunk.range_of(bytes))
        })?;
        self.hand_over(header, payload, mr, false)
    }

    fn hand_over(
        &mut self,
        header: &[u8],
        payload: &mut Option<Payload>,
        mr: Option<MrRef>,
        urgent: bool,
    ) -> Result<Ticket> {
        let offered = payload.as_ref().expect("something to lend");
        let len = offered.bytes().len();
        let mut in_flight = self.common.in_flight();
        // Under the lock: after a failure the loans are ended once, and a later one would stay.
        if !self.common.is_open() {
            return Err(self.common.send_error());
        }
        let slot = in_flight.next_free_slot();
        let location = self.send_backend.get().locate_payload(offered, mr.as_ref(), slot)?;
        let number = in_flight.insert(slot, payload.take().expect("checked above"), mr);
        if location.is_new_chunk {
            in_flight.record_passed_file(number);
        }
        let borrower = || -> Weak<dyn PoolUser> { Arc::<End>::downgrade(&self.end) };
        in_flight.pool_user_entry.record_send(&self.common.pool, borrower);
        drop(in_flight);

        let frame_len = Descriptor::LEN + header.len();
        let (record, rest) = self.payload_mut(frame_len).split_at_mut(Descriptor::LEN);
        record.copy_from_slice(&Descriptor { len, location, slot }.encode());
        rest.copy_from_slice(header);
        self.end_frame(Header::new(Kind::Descriptor, frame_len as u32).urgent(urgent));
        self.stats.messages_sent += 1;
        self.stats.bytes_sent += len as u64;
        self.count_copies(-1);
        self.send_backend.flush(&mut self.writer, &mut self.ring, urgent).map(|()| Ticket(number))
    }

    pub(super) fn may_lend(&self, len: usize, weight: usize) -> bool {
        let (max_in_flight, slots) =
            (self.common.params.max_in_flight, self.send_backend.get_ref().max_descriptors());
        let admitted = || self.common.in_flight().has_room_for(len, max_in_flight, slots);
        let pool = &self.common.pool;
        let within_share = || {
            !pool.is_under_pressure(weight) || self.common.in_flight().is_within_share(pool, weight)
        };
        if admitted() && within_share() {
            return true;
        }
        self.end.driver.release_completed();
        admitted()
            && (within_share() || {
                pool.refresh_counters();
                within_share()
            })
    }

    pub(super) fn loan_progress(&self) -> u64 {
        self.end.reclaim();
        self.common.in_flight().progress()
    }

    pub(super) fn has_new_returns(&mut self) -> bool {
        if !self.common.fork_generation.is_current() {
            return true;
        }
        self.end.reclaim();
        let returned = self.common.in_flight().released_count();
        std::mem::replace(&mut self.returns_reported, returned) != returned
            || self.common.fault().is_some()
    }

    /// `Some` once the payload is let go of. The end of a connection lets go of most.
    pub(crate) fn poll_ticket(&mut self, ticket: Ticket) -> Result<Option<()>> {
        self.common.fork_generation.check()?;
        // Read first, so that a payload which that has freed is not missed.
        let fault = self.common.fault().cloned();
        if self.is_complete(ticket) { Ok(Some(())) } else { fault.map_or(Ok(None), Err) }
    }

    pub(crate) fn wait_complete(&mut self, ticket: Ticket, mut timeout: Timeout) -> Result<()> {
        match self.poll_ticket(ticket)? {
            Some(()) => Ok(()),
            None => self
                .wait(&mut timeout, WakeOn::Anything, |tx| tx.poll_ticket(ticket))?
                .ok_or(Error::TIMED_OUT),
        }
    }

    pub(crate) fn is_complete(&self, ticket: Ticket) -> bool {
        let is_out = || self.common.in_flight().contains(ticket.0);
        self.common.fork_generation.is_current()
            && (!is_out() || {
                self.end.driver.release_completed();
                !is_out()
            })
    }
}

#[inline]
pub(crate) fn check_zero_copy_send(header_len: usize, pool: &Pool, ours: &Pool) -> Result<()> {
    if header_len > MAX_HEADER || pool != ours { Err(unfit(header_len)) } else { Ok(()) }
}

#[cold]
fn unfit(header_len: usize) -> Error {
    if header_len > MAX_HEADER {
        let text = format!(
            "a header of {header_len} bytes is over the limit of {MAX_HEADER}; send the rest as a \
             message of its own"
        );
        return Error::new(ErrorKind::TooLarge, text);
    }
    foreign()
}

#[cold]
pub(super) fn foreign() -> Error {
    let text = "the buffer is from another pool; allocate from this connection's `pool()`, give \
        both connections one pool with Config::pool, or `send` the bytes, which copies them";
    Error::new(ErrorKind::ForeignBuffer, text)
}
