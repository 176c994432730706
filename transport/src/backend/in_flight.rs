//! The pool buffers that one end has sent and not got back. Invariant: a buffer stays here, owned
//! and registered, for as long as the peer or a device may read it.

use std::collections::VecDeque;

use crate::error::{Error, Result};
use crate::pool::{InFlightState, MrRef, Payload, Pool, PoolCounter, PoolUserEntry};
use crate::sys::linux::descriptors::{Permit, UNREAD};

struct InFlightBuf {
    /// Dropped before the payload, which may free the chunk.
    mr: Option<MrRef>,
    payload: Payload,
    /// Loans are numbered from 0 in the order of sending.
    number: u64,
    /// Which of a shared pool's tallies it is in. A loan on its way is in both.
    tally: Option<PoolCounter>,
}

impl InFlightBuf {
    fn mark_received(&mut self) {
        if matches!(self.tally, Some(PoolCounter::InTransit)) {
            self.payload.remove_from_counter(PoolCounter::InTransit);
            self.tally = Some(PoolCounter::InFlight);
        }
    }

    #[inline]
    fn leave_tallies(&mut self) {
        if self.tally.is_some() {
            self.mark_received();
            self.payload.remove_from_counter(PoolCounter::InFlight);
        }
    }

    fn into_payload(self) -> Payload {
        drop(self.mr);
        self.payload
    }
}

/// What a payload counts as against a connection's share of a pool. A size class holds up to a quarter
/// more than was asked for, which is left out so that the share and the allowance agree.
pub(crate) fn weight(payload: &Payload) -> usize {
    let pins = payload.charged_bytes();
    (pins / 5 * 4).max(payload.bytes().len().min(pins))
}

#[derive(Default)]
pub(crate) struct InFlight {
    slots: Vec<Option<InFlightBuf>>,
    /// One bit for each slot that is taken.
    used: u64,
    bytes: usize,
    made: u64,
    /// Whether any loan has been in a pool's tallies.
    tallied: bool,
    /// How many the peer has received and may be keeping. Only shared memory has such loans.
    received: u64,
    /// Shared memory: the peer's word of releases, as it was last seen.
    pub(super) last_release_word: u64,
    /// Shared memory: the loans whose chunk's file waits unread on the socket. One that was passed
    /// behind another counts against the quota.
    unread_files: VecDeque<(u64, Option<Permit>)>,
    pub(crate) pool_user_entry: PoolUserEntry,
}

impl InFlight {
    pub(crate) fn count(&self) -> usize {
        self.used.count_ones() as usize
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many have come back.
    pub(crate) fn released_count(&self) -> u64 {
        self.made - self.count() as u64
    }

    /// A number that grows when a loan is received or comes back.
    pub(crate) fn progress(&self) -> u64 {
        self.released_count() + self.received
    }

    pub(crate) fn lent(&self) -> InFlightState {
        if self.used == 0 {
            InFlightState::Nothing
        } else if self.iter().any(|(_, entry)| entry.number >= self.received) {
            InFlightState::InTransit
        } else {
            InFlightState::Received
        }
    }

    pub(crate) fn contains(&self, number: u64) -> bool {
        self.iter().any(|(_, entry)| entry.number == number)
    }

    /// Whether one more of `len` bytes is within the limits.
    #[inline]
    pub(crate) fn has_room_for(&self, len: usize, max_in_flight: usize, slots: usize) -> bool {
        self.count() < slots
            && (self.bytes + len <= max_in_flight || self.may_go_alone(max_in_flight))
    }

    /// A long message may go when none is on its way. What the peer keeps must not stop us for good,
    /// and an honest peer keeps less than the allowance, plus one message of any size.
    fn may_go_alone(&self, max_in_flight: usize) -> bool {
        let largest = self.iter().map(|(_, entry)| entry.payload.bytes().len()).max().unwrap_or(0);
        self.lent() != InFlightState::InTransit && self.bytes - largest < max_in_flight
    }

    /// Whether one more of this [`weight`] is within the connection's share of a pool that is short. One
    /// may always be on its way, and what peers keep does not count against it.
    #[cold]
    pub(crate) fn is_within_share(&self, pool: &Pool, more: usize) -> bool {
        let unreceived = || self.iter().filter(|(_, entry)| entry.number >= self.received);
        let mut pinned = 0;
        let mut on_its_way = 0;
        for (slot, entry) in unreceived() {
            let mut before = unreceived().take_while(|(other, _)| *other < slot);
            if !before.any(|(_, other)| other.payload.shares_buffer_with(&entry.payload)) {
                pinned += entry.payload.charged_bytes();
                on_its_way += weight(&entry.payload);
            }
        }
        more == 0 || on_its_way == 0 || on_its_way + more <= pool.fair_share(pinned)
    }

    /// Whether a loan pins the buffer of `payload` already.
    pub(crate) fn holds_buffer_of(&self, payload: &Payload) -> bool {
        self.iter().any(|(_, entry)| entry.payload.shares_buffer_with(payload))
    }

    /// Whether the application has a view of a buffer that is on loan, or could have.
    pub(super) fn has_shared_payloads(&self) -> bool {
        self.iter().any(|(_, entry)| matches!(entry.payload, Payload::Shared(_)))
    }

    pub(super) fn received(&self) -> u64 {
        self.received
    }

    /// Takes the peer's count of the descriptors that it has taken.
    #[inline]
    pub(super) fn set_received(&mut self, received: u64) -> Result<()> {
        if !(self.received..=self.made).contains(&received) {
            return Err(Error::protocol("a count of descriptors that it was not sent"));
        }
        if std::mem::replace(&mut self.received, received) == received {
            return Ok(());
        }
        if self.tallied {
            let in_flight = self.slots.iter_mut().flatten();
            in_flight.filter(|entry| entry.number < received).for_each(InFlightBuf::mark_received);
        }
        while self.unread_files.front().is_some_and(|(number, _)| *number < received) {
            self.unread_files.pop_front();
        }
        Ok(())
    }

    /// Whether one more file may be passed before the peer has taken those that wait.
    pub(super) fn may_pass_file(&self) -> bool {
        self.unread_files.is_empty() || UNREAD.has_room()
    }

    #[cold]
    pub(crate) fn record_passed_file(&mut self, number: u64) {
        let permit = (!self.unread_files.is_empty()).then(|| Permit::regardless(&UNREAD));
        self.unread_files.push_back((number, permit));
    }

    /// The slot that the next loan gets, if no loan ends before.
    #[inline]
    pub(crate) fn next_free_slot(&self) -> u8 {
        self.used.trailing_ones() as u8
    }

    /// Returns the loan's number.
    #[inline]
    pub(crate) fn insert(&mut self, slot: u8, payload: Payload, mr: Option<MrRef>) -> u64 {
        let (index, number) = (usize::from(slot), self.made);
        if self.slots.len() <= index {
            self.slots.resize_with(index + 1, || None);
        }
        self.used |= 1 << slot;
        self.bytes += payload.bytes().len();
        self.made += 1;
        let tally = payload.buf().pool().is_shared().then_some(PoolCounter::InTransit);
        if tally.is_some() {
            self.tallied = true;
            payload.add_to_counter(PoolCounter::InFlight);
            payload.add_to_counter(PoolCounter::InTransit);
        }
        self.slots[index] = Some(InFlightBuf { mr, payload, number, tally });
        number
    }

    pub(super) fn bytes_of(&self, slot: u8) -> &[u8] {
        self.slots[usize::from(slot)].as_ref().map_or(&[], |entry| entry.payload.bytes())
    }

    /// Ends the loans whose bits are set. Returns false, and ends none, if a bit names no loan.
    #[inline]
    pub(super) fn release(&mut self, slots: u64) -> bool {
        let sound = slots & !self.used == 0;
        if sound {
            self.remove(slots, |place| {
                if let Some(entry) =
                    place.take_if(|entry| entry.payload.buf().is_application_memory())
                {
                    entry.into_payload().discard();
                }
            });
        }
        sound
    }

    /// Ends every loan although the peer may still read them, so their memory is never used again.
    pub(super) fn write_off(&mut self) {
        self.remove(self.used, |place| {
            if let Some(entry) = place.take() {
                entry.into_payload().write_off();
            }
        });
    }

    /// A loan that `take` leaves in its place is dropped there, which spares moving it.
    #[inline]
    fn remove(&mut self, mut slots: u64, take: impl Fn(&mut Option<InFlightBuf>)) {
        self.used &= !slots;
        if self.used == 0 {
            // A buffer can come back before its descriptor is counted as taken.
            self.unread_files.clear();
        }
        while slots != 0 {
            let place = &mut self.slots[slots.trailing_zeros() as usize];
            if let Some(entry) = place {
                self.bytes -= entry.payload.bytes().len();
                entry.leave_tallies();
            }
            take(place);
            *place = None;
            slots &= slots - 1;
        }
    }

    /// Ends the oldest loan. Returns false if there is none.
    pub(super) fn release_oldest(&mut self) -> bool {
        let oldest = self.iter().min_by_key(|(_, entry)| entry.number).map(|(slot, _)| slot);
        oldest.is_some_and(|slot| self.release(1 << slot))
    }

    /// Ends the loans from this number on.
    pub(super) fn release_from(&mut self, number: u64) {
        let late = self.iter().filter(|(_, entry)| entry.number >= number);
        self.release(late.fold(0, |slots, (slot, _)| slots | 1 << slot));
    }

    fn iter(&self) -> impl Iterator<Item = (usize, &InFlightBuf)> {
        self.slots.iter().enumerate().filter_map(|(slot, entry)| Some((slot, entry.as_ref()?)))
    }
}
