//! The buffers that the application has given for the next messages to land in.
//!
//! Invariant: the nth buffer belongs to the nth message that has not been consumed. Buffers are lent to the
//! back end strictly in that order, so the lent ones are always the oldest, and taking back any other
//! changes the buffer of no payload that has begun to land.

use std::collections::VecDeque;

use crate::conn::checks::short_buffer_error;
use crate::error::{Error, Result, Returned};
use crate::pool::Buf;

/// The most landing buffers of one connection. It is far more than can be filled at once, and stops a
/// program that gives buffers and never receives.
const MAX_BUFFERS: usize = 1024;

#[derive(Default)]
pub(super) struct LandingQueue {
    /// How many buffers the back end has taken, for messages that have not been consumed.
    lent: usize,
    /// The buffers that come after those, oldest first. No device can touch them.
    idle: VecDeque<Buf>,
    /// Whether the oldest buffer, lent or idle, is from `land_in`. All others are from `land_ahead`.
    is_first_from_land_in: bool,
}

impl LandingQueue {
    fn len(&self) -> usize {
        self.lent + self.idle.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether any buffer is from `land_ahead`.
    pub(super) fn has_buffers_ahead(&self) -> bool {
        self.len() > usize::from(self.is_first_from_land_in)
    }

    /// Adds the buffer of `land_in`, which has the next message's length. The queue must be empty.
    pub(super) fn push_for_next_message(&mut self, buf: Buf) {
        debug_assert!(self.is_empty());
        self.idle.push_back(buf);
        self.is_first_from_land_in = true;
    }

    /// Adds a buffer of `land_ahead`.
    pub(super) fn push(&mut self, buf: Buf) -> Result<(), Returned<Buf>> {
        if self.len() == MAX_BUFFERS {
            let text = format!(
                "{MAX_BUFFERS} landing buffers wait already, which is the limit; receive a message \
                 before giving another"
            );
            return Err(Returned::new(Error::invalid(text), buf));
        }
        self.idle.push_back(buf);
        Ok(())
    }

    /// Sets the next message's buffer, if it has one, to the message's length. Fails if it is too short.
    pub(super) fn fit_next_message(&mut self, len: usize) -> Result<()> {
        if self.lent > 0 {
            return Ok(());
        }
        if self.is_first_from_land_in && self.idle[0].len() != len {
            // The peer has rewritten the frame since `land_in`.
            drop(self.pop_idle());
        }
        match self.idle.front_mut() {
            Some(buf) if len > buf.capacity() => {
                return Err(short_buffer_error(buf.capacity(), len));
            }
            Some(buf) => buf.set_len(len),
            None => {}
        }
        Ok(())
    }

    /// Whether a buffer can be lent for the message that has `earlier` messages before it.
    pub(super) fn can_lend(&self, earlier: usize) -> bool {
        self.lent == earlier && !self.idle.is_empty()
    }

    /// Calls `start` with the oldest idle buffer, set to `len` bytes, or with `None` if there is none that
    /// can hold so many. The buffer is lent if `start` takes it.
    pub(super) fn lend<T>(&mut self, len: usize, start: impl FnOnce(&mut Option<Buf>) -> T) -> T {
        match self.idle.front_mut() {
            Some(buf) if len <= buf.capacity() => buf.set_len(len),
            _ => return start(&mut None),
        }
        let mut offered = self.idle.pop_front();
        let result = start(&mut offered);
        match offered {
            Some(buf) => self.idle.push_front(buf),
            None => self.lent += 1,
        }
        result
    }

    /// The connection has failed. `unfinished` has the back end's buffers, of which the lent ones come first.
    pub(super) fn restore_lent(&mut self, mut unfinished: Vec<Buf>) {
        unfinished.truncate(self.lent);
        self.lent = 0;
        self.is_first_from_land_in = false;
        for buf in unfinished.into_iter().rev() {
            self.idle.push_front(buf);
        }
    }

    /// The next message is being consumed. Returns its buffer, unless that was lent and so holds the payload.
    pub(super) fn consume(&mut self) -> Option<Buf> {
        if self.lent == 0 {
            return self.pop_idle();
        }
        self.lent -= 1;
        self.is_first_from_land_in = false;
        None
    }

    /// Removes the oldest buffer that is not lent.
    pub(super) fn pop_idle(&mut self) -> Option<Buf> {
        if self.lent == 0 {
            self.is_first_from_land_in = false;
        }
        self.idle.pop_front()
    }
}
