//! Sending pool buffers: a descriptor goes in the ring, and the buffer is on loan until the peer is
//! done with it. A big message is never cut into fragments.

use std::time::Instant;

use ringway_ring::{Header, Kind, Wish};

use super::wait::Blocking;
use super::{Need, Tx};
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::patience::Patience;
use crate::pool::{Borrower, Buf, Lent, Payload, Pin, Pool, SharedBuf, may_free_locked_memory};
use crate::wire::descriptor::{Descriptor, MAX_HEADER};

/// Names one send of a [`SharedBuf`](crate::SharedBuf) on one connection, to ask later whether the
/// peer is done with it. Tickets are ordered as their sends were, and mean nothing on another
/// connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// A buffer that can be lent with no further wait, as long as nothing else is sent first.
pub(crate) struct Staged {
    pin: Option<Pin>,
    pub(crate) buf: Buf,
}

impl Tx {
    /// Sends a message that is too long for the ring.
    #[inline(never)]
    pub(super) fn send_copy(
        &mut self,
        bytes: &[u8],
        urgent: bool,
        patience: &mut Patience,
    ) -> Result<()> {
        let mut staged = self.stage(0, bytes.len(), patience)?;
        staged.buf.copy_from_slice(bytes);
        self.send_staged(&[], staged, urgent)?;
        self.count_copies(1);
        Ok(())
    }

    #[inline(never)]
    pub(crate) fn stage_slot(&mut self, len: usize, patience: &mut Patience) -> Result<()> {
        self.staged = Some(self.stage(0, len, patience)?);
        Ok(())
    }

    #[inline(never)]
    pub(crate) fn send_slot(&mut self, len: usize, urgent: bool) -> Result<()> {
        let mut staged = self.staged.take().expect("staged by the slot");
        staged.buf.truncate(len);
        self.send_staged(&[], staged, urgent).map(drop)
    }

    #[inline(never)]
    pub(crate) fn unstage(&mut self) {
        self.staged = None;
    }

    /// Waits for room for a big message, and gives a buffer for it.
    fn stage(&mut self, header_len: usize, len: usize, patience: &mut Patience) -> Result<Staged> {
        self.check_len(len)?;
        self.obtain(header_len, len, patience, |tx, patience| {
            let pool = &tx.common.pool;
            let buf = pool.alloc_within(len, patience).or_else(|error| {
                let kept = error.kind() == ErrorKind::PoolExhausted
                    && tx.common.loans().lent() == Lent::Received;
                if kept && len <= pool.limit() { pool.beyond_limit(len) } else { Err(error) }
            })?;
            Ok(Staged { pin: tx.outlet.get().pin(&buf)?, buf })
        })
    }

    fn send_staged(&mut self, header: &[u8], staged: Staged, urgent: bool) -> Result<Ticket> {
        self.hand_over(header, &mut Some(Payload::Own(staged.buf)), staged.pin, urgent)
    }

    /// On error the buffer comes back, unless the connection failed while it was being handed over:
    /// then a device may still read it, the message counts as sent, and the next call fails.
    pub(crate) fn send_buf(&mut self, buf: Buf, patience: Patience) -> Result<(), Returned<Buf>> {
        let mut payload = Some(Payload::Own(buf));
        match (self.lend(&[], &mut payload, patience), payload) {
            (Err(error), Some(Payload::Own(buf))) => Err(Returned::new(error, buf)),
            _ => Ok(()),
        }
    }

    pub(crate) fn send_shared(
        &mut self,
        header: &[u8],
        payload: &SharedBuf,
        patience: Patience,
    ) -> Result<Ticket> {
        self.lend(header, &mut Some(Payload::Shared(payload.clone())), patience)
    }

    /// Takes `payload` if it is lent where it lies.
    fn lend(
        &mut self,
        header: &[u8],
        payload: &mut Option<Payload>,
        mut patience: Patience,
    ) -> Result<Ticket> {
        let offered = payload.as_ref().expect("something to lend");
        let len = offered.bytes().len();
        self.check_len(len)?;
        check_loan(header.len(), offered.buf().pool(), &self.common.pool)
            .map_err(|error| error.about(&self.common.peer))?;
        if !self.outlet.get_ref().can_lend(offered) {
            let mut staged = self.stage(header.len(), len, &mut patience)?;
            staged.buf.copy_from_slice(offered.bytes());
            return self.send_staged(header, staged, false).inspect(|_| self.count_copies(1));
        }
        let pin = self
            .obtain(header.len(), len, &mut patience, |tx, _| tx.outlet.get().pin(offered.buf()))?;
        self.hand_over(header, payload, pin, false)
    }

    /// Waits for room for a loan, and then for memory that `get` is short of, if any is in flight.
    #[inline]
    fn obtain<T>(
        &mut self,
        header_len: usize,
        len: usize,
        patience: &mut Patience,
        mut get: impl FnMut(&mut Self, Patience) -> Result<T>,
    ) -> Result<T> {
        // A batch rings its doorbell before it would block, and the pool can block too.
        self.flush()?;
        let mut since = None;
        loop {
            self.admit(Need::loan(header_len, len), patience)?;
            let (progress, out) = {
                let loans = self.common.loans();
                (loans.progress(), loans.count() > 0)
            };
            // Our own buffers announce their return. Only other connections' need the pool's naps.
            let error = match get(self, if out { Patience::None } else { *patience }) {
                Ok(got) => return Ok(got),
                Err(error) => error,
            };
            let may_pass = match error.kind() {
                ErrorKind::PoolExhausted => out && len <= self.common.pool.limit(),
                ErrorKind::LockedMemory => may_free_locked_memory(len),
                _ => false,
            };
            let since = *since.get_or_insert_with(Instant::now);
            if may_pass && out {
                self.admit(Need::Progress(progress), patience)?;
            } else if !may_pass || since.elapsed() > self.end.linger || !patience.nap(since) {
                return Err(error.about(&self.common.peer));
            }
        }
    }

    fn hand_over(
        &mut self,
        header: &[u8],
        payload: &mut Option<Payload>,
        pin: Option<Pin>,
        urgent: bool,
    ) -> Result<Ticket> {
        let offered = payload.as_ref().expect("something to lend");
        let len = offered.bytes().len();
        let mut loans = self.common.loans();
        // Under the lock: after a failure the loans are ended once, and a later one would stay.
        if !self.common.is_open() {
            return Err(self.common.send_error());
        }
        let slot = loans.vacancy();
        let place = self.outlet.get().place(offered, pin.as_ref(), slot)?;
        let number = loans.insert(slot, payload.take().expect("checked above"), pin);
        drop(loans);

        let frame_len = Descriptor::LEN + header.len();
        let (record, rest) = self.payload_mut(frame_len).split_at_mut(Descriptor::LEN);
        record.copy_from_slice(&Descriptor { len, place, slot }.encode());
        rest.copy_from_slice(header);
        self.end_frame(Header::new(Kind::Descriptor, frame_len as u32).urgent(urgent));
        self.stats.messages_sent += 1;
        self.stats.bytes_sent += len as u64;
        self.count_copies(-1);
        self.outlet.flush(&mut self.writer, urgent).map(|()| Ticket(number))
    }

    pub(super) fn may_lend(&self, len: usize) -> bool {
        let (allowance, slots) = (self.common.terms.allowance, self.outlet.get_ref().max_loans());
        let admitted = || self.common.loans().admit(len, allowance, slots);
        admitted() || {
            self.end.driver.reclaim();
            admitted()
        }
    }

    pub(super) fn loan_progress(&self) -> u64 {
        self.end.reclaim();
        self.common.loans().progress()
    }

    pub(super) fn has_new_returns(&mut self) -> bool {
        if !self.common.birth.is_here() {
            return true;
        }
        self.end.reclaim();
        let returned = self.common.loans().returned();
        std::mem::replace(&mut self.returns_reported, returned) != returned
            || self.common.fault().is_some()
    }

    /// `Some` once the payload is let go of. The end of a connection lets go of most.
    pub(crate) fn look_at(&mut self, ticket: Ticket) -> Result<Option<()>> {
        self.common.birth.check()?;
        // Read first, so that a payload which that has freed is not missed.
        let fault = self.common.fault().cloned();
        if self.is_complete(ticket) { Ok(Some(())) } else { fault.map_or(Ok(None), Err) }
    }

    pub(crate) fn wait_complete(&mut self, ticket: Ticket, mut patience: Patience) -> Result<()> {
        match self.look_at(ticket)? {
            Some(()) => Ok(()),
            None => self
                .wait(&mut patience, Wish::Anything, |tx| tx.look_at(ticket))?
                .ok_or(Error::TIMED_OUT),
        }
    }

    pub(crate) fn is_complete(&self, ticket: Ticket) -> bool {
        let is_out = || self.common.loans().is_out(ticket.0);
        self.common.birth.is_here()
            && !(is_out() && self.end.reclaim() != Lent::Nothing && is_out())
    }
}

#[inline]
pub(crate) fn check_loan(header_len: usize, pool: &Pool, ours: &Pool) -> Result<()> {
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
