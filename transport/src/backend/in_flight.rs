//! The pool buffers that one end has sent and that the peer has not released.
//!
//! Invariant: a buffer stays here, owned and registered, for as long as the peer or a device may
//! read it. A buffer is *in transit* until the peer has received its descriptor.

use std::collections::VecDeque;

use crate::error::{Error, Result};
use crate::pool::{InFlightState, MrRef, Payload, Pool, PoolCounter, PoolUserEntry};
use crate::sys::linux::descriptors::{Permit, UNREAD};

struct InFlightBuf {
    /// Declared before `payload` so that it is dropped first, since dropping `payload` may free the
    /// chunk.
    mr: Option<MrRef>,
    payload: Payload,
    /// Buffers are numbered from 0 in the order of sending.
    number: u64,
    /// Which counter of a shared pool includes this buffer. `InTransit` means both counters.
    counter: Option<PoolCounter>,
}

impl InFlightBuf {
    fn mark_received(&mut self) {
        if matches!(self.counter, Some(PoolCounter::InTransit)) {
            self.payload.remove_from_counter(PoolCounter::InTransit);
            self.counter = Some(PoolCounter::InFlight);
        }
    }

    #[inline]
    fn remove_from_counters(&mut self) {
        if self.counter.is_some() {
            self.mark_received();
            self.payload.remove_from_counter(PoolCounter::InFlight);
        }
    }

    fn into_payload(self) -> Payload {
        drop(self.mr);
        self.payload
    }
}

/// The bytes that a payload counts as against a connection's share of a pool. A size class holds up
/// to a quarter more than was asked for. That excess is left out, so that the share agrees with
/// `max_in_flight`.
pub(crate) fn weight(payload: &Payload) -> usize {
    let charged = payload.charged_bytes();
    (charged / 5 * 4).max(payload.bytes().len().min(charged))
}

/// One end's in-flight buffers, by the slot that their descriptors name.
#[derive(Default)]
pub(crate) struct InFlight {
    slots: Vec<Option<InFlightBuf>>,
    /// One bit for each slot that is taken.
    used_slots: u64,
    /// The sum of the payloads' lengths.
    bytes: usize,
    /// How many buffers have ever been inserted, which is also the next buffer's number.
    sent: u64,
    /// Whether any buffer has ever been added to a pool's counters.
    uses_pool_counters: bool,
    /// How many buffers the peer has received, and may be keeping. Only shared memory counts them.
    received: u64,
    /// Shared memory: the release word as it was last seen. See `shm::release`.
    pub(super) last_release_word: u64,
    /// Shared memory: the numbers of the buffers whose chunk's file is still unread on the socket.
    /// A file that was passed behind another one holds a permit of the `UNREAD` quota.
    unread_files: VecDeque<(u64, Option<Permit>)>,
    pub(crate) pool_user_entry: PoolUserEntry,
}

impl InFlight {
    pub(crate) fn count(&self) -> usize {
        self.used_slots.count_ones() as usize
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many buffers have been released.
    pub(crate) fn released_count(&self) -> u64 {
        self.sent - self.count() as u64
    }

    /// A number that grows whenever a buffer is received or released.
    pub(crate) fn progress(&self) -> u64 {
        self.released_count() + self.received
    }

    /// The greatest `InFlightState` among the buffers.
    pub(crate) fn state(&self) -> InFlightState {
        if self.used_slots == 0 {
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

    /// Whether one more buffer of `len` bytes is within the limits on bytes and on slots.
    #[inline]
    pub(crate) fn has_room_for(&self, len: usize, max_in_flight: usize, slots: usize) -> bool {
        self.count() < slots
            && (self.bytes + len <= max_in_flight || self.may_exceed_limit(max_in_flight))
    }

    /// A message may exceed `max_in_flight` when no other is in transit. Buffers that the peer
    /// keeps must not block the sender for ever, and a correct peer keeps less than
    /// `max_in_flight`, plus one message of any size.
    fn may_exceed_limit(&self, max_in_flight: usize) -> bool {
        let largest = self.iter().map(|(_, entry)| entry.payload.bytes().len()).max().unwrap_or(0);
        self.state() != InFlightState::InTransit && self.bytes - largest < max_in_flight
    }

    /// Whether one more buffer, whose [`weight`] is `added_weight`, is within the connection's
    /// share of a pool that is under pressure. One buffer may always be in transit, and buffers
    /// that peers keep do not count against the share.
    #[cold]
    pub(crate) fn is_within_share(&self, pool: &Pool, added_weight: usize) -> bool {
        let entries_in_transit = || self.iter().filter(|(_, entry)| entry.number >= self.received);
        let mut charged = 0;
        let mut in_transit = 0;
        for (slot, entry) in entries_in_transit() {
            // Payloads that share a buffer count once.
            let mut before = entries_in_transit().take_while(|(other, _)| *other < slot);
            if !before.any(|(_, other)| other.payload.shares_buffer_with(&entry.payload)) {
                charged += entry.payload.charged_bytes();
                in_transit += weight(&entry.payload);
            }
        }
        added_weight == 0
            || in_transit == 0
            || in_transit + added_weight <= pool.fair_share(charged)
    }

    /// Whether an in-flight payload already holds the buffer of `payload`.
    pub(crate) fn holds_buffer_of(&self, payload: &Payload) -> bool {
        self.iter().any(|(_, entry)| entry.payload.shares_buffer_with(payload))
    }

    /// Whether the application has, or could have, a view of an in-flight buffer.
    pub(super) fn has_shared_payloads(&self) -> bool {
        self.iter().any(|(_, entry)| matches!(entry.payload, Payload::Shared(_)))
    }

    pub(super) fn received(&self) -> u64 {
        self.received
    }

    /// Records the peer's count of the descriptors that it has received.
    #[inline]
    pub(super) fn set_received(&mut self, received: u64) -> Result<()> {
        if !(self.received..=self.sent).contains(&received) {
            return Err(Error::protocol("a count of descriptors that it was not sent"));
        }
        if received == self.received {
            return Ok(());
        }
        self.received = received;
        if self.uses_pool_counters {
            for entry in self.slots.iter_mut().flatten() {
                if entry.number < received {
                    entry.mark_received();
                }
            }
        }
        while self.unread_files.front().is_some_and(|(number, _)| *number < received) {
            self.unread_files.pop_front();
        }
        Ok(())
    }

    /// Whether one more file may be passed before the peer has read the earlier ones.
    pub(super) fn may_pass_file(&self) -> bool {
        self.unread_files.is_empty() || UNREAD.has_room()
    }

    /// Records that a chunk's file was passed for the buffer with this number.
    #[cold]
    pub(crate) fn record_passed_file(&mut self, number: u64) {
        let permit =
            if self.unread_files.is_empty() { None } else { Some(Permit::regardless(&UNREAD)) };
        self.unread_files.push_back((number, permit));
    }

    /// The lowest free slot.
    #[inline]
    pub(crate) fn next_free_slot(&self) -> u8 {
        self.used_slots.trailing_ones() as u8
    }

    /// Adds a buffer in the free slot `slot`, and returns the buffer's number.
    #[inline]
    pub(crate) fn insert(&mut self, slot: u8, payload: Payload, mr: Option<MrRef>) -> u64 {
        let index = usize::from(slot);
        let number = self.sent;
        if self.slots.len() <= index {
            self.slots.resize_with(index + 1, || None);
        }
        self.used_slots |= 1 << slot;
        self.bytes += payload.bytes().len();
        self.sent += 1;
        let counter = payload.buf().pool().is_shared().then_some(PoolCounter::InTransit);
        if counter.is_some() {
            self.uses_pool_counters = true;
            payload.add_to_counter(PoolCounter::InFlight);
            payload.add_to_counter(PoolCounter::InTransit);
        }
        self.slots[index] = Some(InFlightBuf { mr, payload, number, counter });
        number
    }

    pub(super) fn bytes_of(&self, slot: u8) -> &[u8] {
        self.slots[usize::from(slot)].as_ref().map_or(&[], |entry| entry.payload.bytes())
    }

    /// Releases the buffers whose bits are set in `slots`. Returns false, and releases none, if a
    /// bit names an empty slot.
    #[inline]
    pub(super) fn release(&mut self, slots: u64) -> bool {
        if slots & !self.used_slots != 0 {
            return false;
        }
        self.remove(slots, |place| {
            // Dropping the application's memory runs its code, which must not happen under a lock.
            if let Some(entry) = place.take_if(|entry| entry.payload.buf().is_application_memory())
            {
                entry.into_payload().discard();
            }
        });
        true
    }

    /// Removes every buffer although the peer may still read them, so their memory is never used
    /// again.
    pub(super) fn write_off(&mut self) {
        self.remove(self.used_slots, |place| {
            if let Some(entry) = place.take() {
                entry.into_payload().write_off();
            }
        });
    }

    /// Empties the slots whose bits are set in `slots`. `take` may move each buffer out. Otherwise
    /// the buffer is dropped in place, which saves a move.
    #[inline]
    fn remove(&mut self, mut slots: u64, take: impl Fn(&mut Option<InFlightBuf>)) {
        self.used_slots &= !slots;
        if self.used_slots == 0 {
            // A buffer can be released before its descriptor is counted as received.
            self.unread_files.clear();
        }
        while slots != 0 {
            let place = &mut self.slots[slots.trailing_zeros() as usize];
            if let Some(entry) = place {
                self.bytes -= entry.payload.bytes().len();
                entry.remove_from_counters();
            }
            take(place);
            *place = None;
            slots &= slots - 1;
        }
    }

    /// Releases the oldest buffer. Returns false if there is none.
    pub(super) fn release_oldest(&mut self) -> bool {
        let oldest = self.iter().min_by_key(|(_, entry)| entry.number).map(|(slot, _)| slot);
        let Some(slot) = oldest else { return false };
        self.release(1 << slot)
    }

    /// Releases the buffers whose number is `number` or higher.
    pub(super) fn release_from(&mut self, number: u64) {
        let late = self.iter().filter(|(_, entry)| entry.number >= number);
        self.release(late.fold(0, |slots, (slot, _)| slots | 1 << slot));
    }

    fn iter(&self) -> impl Iterator<Item = (usize, &InFlightBuf)> {
        self.slots.iter().enumerate().filter_map(|(slot, entry)| Some((slot, entry.as_ref()?)))
    }
}
