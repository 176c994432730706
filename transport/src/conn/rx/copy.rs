//! Receiving by a copy into the application's own bytes.

use super::{Received, Rx};
use crate::conn::checks::short_buffer_error;
use crate::conn::{Armable, TryRecv};
use crate::error::Result;
use crate::timeout::Timeout;

impl Rx {
    /// Consumes the next message into the start of `to`, and returns its length. A longer message stays.
    #[inline]
    pub(crate) fn take_into(&mut self, to: &mut [u8], timeout: Timeout) -> Result<TryRecv<usize>> {
        let capacity = to.len();
        let mut received = self.take_fast_within(capacity);
        if received.is_none() && self.may_have_more(timeout) {
            received = self.take_fast_within(capacity);
        }
        let taken = match received {
            Some(received) => TryRecv::Message(received),
            None => {
                let mut timeout = timeout;
                self.wait_for_message(&mut timeout, |rx| rx.try_take_within(capacity))?
            }
        };
        Ok(taken.map(|received| self.copy_to(received, to)))
    }

    /// Like `take_fast`, and leaves a message of over `capacity` bytes.
    #[inline]
    fn take_fast_within(&mut self, capacity: usize) -> Option<Received> {
        if !self.fast_path.is_current() {
            return None;
        }
        // The header is read only once, since a peer could change it.
        let mut reader = self.reader.clone();
        let range = reader.take_data(&self.ring).filter(|range| range.len() <= capacity)?;
        self.reader = reader;
        self.count_message(range.len());
        Some(Received::Ring(range))
    }

    /// Like `try_take`, and fails for a message of over `capacity` bytes.
    fn try_take_within(&mut self, capacity: usize) -> Result<TryRecv<Received>> {
        let found = self.find_next()?;
        if let TryRecv::Message(next) = found
            && self.payload_len(next) > capacity
        {
            // No file descriptor will have another event for this message.
            self.wake_event_loop();
            return Err(short_buffer_error(capacity, self.payload_len(next)));
        }
        self.take_found(found)
    }

    #[inline]
    fn copy_to(&mut self, received: Received, to: &mut [u8]) -> usize {
        self.end.received.copies.add(1);
        let mut copy = |payload: &[u8]| {
            to[..payload.len()].copy_from_slice(payload);
            payload.len()
        };
        match received {
            Received::Ring(range) => copy(self.ring.bytes(range)),
            Received::Held => copy(self.held.take().expect("just taken").payload()),
        }
    }
}
