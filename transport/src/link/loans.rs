//! The pool buffers that one end has sent and not got back. Invariant: a buffer stays here, owned
//! and registered, for as long as the peer or a device may read it.

use crate::pool::{Lent, Payload, Pin};

struct Loan {
    /// Dropped before the payload, which may free the chunk.
    _pin: Option<Pin>,
    payload: Payload,
    /// Loans are numbered from 0 in the order of sending.
    number: u64,
}

#[derive(Default)]
pub(crate) struct Loans {
    slots: Vec<Option<Loan>>,
    /// One bit for each slot that is taken.
    used: u64,
    bytes: usize,
    made: u64,
    /// How many the peer has received and may be keeping. Only shared memory has such loans.
    pub(super) received: u64,
    /// Shared memory: the peer's word of releases, as it was last seen.
    pub(super) flips: u64,
}

impl Loans {
    pub(crate) fn count(&self) -> usize {
        self.used.count_ones() as usize
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many have come back.
    pub(crate) fn returned(&self) -> u64 {
        self.made - self.count() as u64
    }

    /// A number that grows when a loan is received or comes back.
    pub(crate) fn progress(&self) -> u64 {
        self.returned() + self.received
    }

    pub(crate) fn lent(&self) -> Lent {
        match self.iter().map(|(_, loan)| loan.number).max() {
            None => Lent::Nothing,
            Some(last) if last < self.received => Lent::Received,
            Some(_) => Lent::OnItsWay,
        }
    }

    pub(crate) fn is_out(&self, number: u64) -> bool {
        self.iter().any(|(_, loan)| loan.number == number)
    }

    /// Whether one more of `len` bytes is within the limits.
    #[inline]
    pub(crate) fn admit(&self, len: usize, allowance: usize, slots: usize) -> bool {
        self.count() < slots && (self.bytes + len <= allowance || self.may_go_alone(allowance))
    }

    /// A long message may go when none is on its way. What the peer keeps must not stop us for good,
    /// and an honest peer keeps less than the allowance, plus one message of any size.
    fn may_go_alone(&self, allowance: usize) -> bool {
        let largest = self.iter().map(|(_, loan)| loan.payload.bytes().len()).max().unwrap_or(0);
        self.lent() != Lent::OnItsWay && self.bytes - largest < allowance
    }

    /// The slot that the next loan gets, if no loan ends before.
    #[inline]
    pub(crate) fn vacancy(&self) -> u8 {
        self.used.trailing_ones() as u8
    }

    /// Returns the loan's number.
    #[inline]
    pub(crate) fn insert(&mut self, slot: u8, payload: Payload, pin: Option<Pin>) -> u64 {
        let (index, number) = (usize::from(slot), self.made);
        if self.slots.len() <= index {
            self.slots.resize_with(index + 1, || None);
        }
        self.used |= 1 << slot;
        self.bytes += payload.bytes().len();
        self.made += 1;
        self.slots[index] = Some(Loan { _pin: pin, payload, number });
        number
    }

    pub(super) fn bytes_of(&self, slot: u8) -> &[u8] {
        self.slots[usize::from(slot)].as_ref().map_or(&[], |loan| loan.payload.bytes())
    }

    /// Ends the loans whose bits are set. Returns false, and ends none, if a bit names no loan.
    #[inline]
    pub(super) fn end(&mut self, mut slots: u64) -> bool {
        if slots & !self.used != 0 {
            return false;
        }
        self.used &= !slots;
        while slots != 0 {
            let loan = self.slots[slots.trailing_zeros() as usize].take();
            self.bytes -= loan.map_or(0, |loan| loan.payload.bytes().len());
            slots &= slots - 1;
        }
        true
    }

    /// Ends the oldest loan. Returns false if there is none.
    pub(super) fn end_oldest(&mut self) -> bool {
        let oldest = self.iter().min_by_key(|(_, loan)| loan.number).map(|(slot, _)| slot);
        oldest.is_some_and(|slot| self.end(1 << slot))
    }

    /// Ends the loans from this number on.
    pub(super) fn end_from(&mut self, number: u64) {
        let late = self.iter().filter(|(_, loan)| loan.number >= number);
        self.end(late.fold(0, |slots, (slot, _)| slots | 1 << slot));
    }

    fn iter(&self) -> impl Iterator<Item = (usize, &Loan)> {
        self.slots.iter().enumerate().filter_map(|(slot, loan)| Some((slot, loan.as_ref()?)))
    }
}
