//! The receiving half of a connection, and how much of a receive is done with the GIL held.

use std::time::Duration;

use ringway::{Backend, Error, Receiver, Result};

use crate::backoff::Backoff;
use crate::message::Message;
use crate::wait::{MAX_QUICK_COPY, would_wait};

/// On shared memory a message is copied only while the application holds many, so the GIL is kept for longer ones.
const MAX_QUICK_SHM: usize = 4 << 20;

/// What an attempt to receive with the GIL held has found.
pub(crate) enum Quick {
    Received(Option<Message>),
    /// A message that cannot be taken here, since it may take long.
    Large,
    Empty,
}

impl Quick {
    #[inline]
    pub(crate) fn unless_timed_out(error: Error) -> Result<Self> {
        if would_wait(&error) { Ok(Self::Empty) } else { Err(error) }
    }
}

pub(crate) struct ReceiveHalf {
    pub(crate) receiver: Receiver,
    backoff: Backoff,
    /// A longer message is `Quick::Large`.
    max_quick_len: usize,
    /// Whether to check the next message's length before receiving it. That slows a stream of short ones, so on
    /// shared memory it begins with the first long one.
    peeks: bool,
}

impl ReceiveHalf {
    pub(crate) fn new(receiver: Receiver) -> Self {
        let (max_quick_len, peeks) = match receiver.info().backend {
            Backend::Shm => (MAX_QUICK_SHM, false),
            // The device does the copying, and after a peek it would not read ahead.
            Backend::Rdma => (usize::MAX, false),
            _ => (MAX_QUICK_COPY, true),
        };
        Self { receiver, backoff: Backoff::default(), max_quick_len, peeks }
    }

    #[inline(always)]
    pub(crate) fn recv(&mut self, time: Duration) -> Result<Option<Message>> {
        let Some(message) = self.receiver.recv_ref_timeout(time)? else { return Ok(None) };
        self.peeks |= message.len() > self.max_quick_len;
        Ok(Some(message.into()))
    }

    /// Receives a message that is quick to take, if one comes within `spin_time`.
    #[inline(always)]
    pub(crate) fn recv_quickly(&mut self, spin_time: Duration) -> Result<Quick> {
        let spins = !spin_time.is_zero() && self.backoff.should_try();
        let time = if spins { spin_time } else { Duration::ZERO };
        let found = if self.peeks {
            self.peek_and_recv(time)
        } else {
            self.recv(time).map(Quick::Received)
        };
        if spins {
            self.backoff.record(found.is_ok());
        }
        found
    }

    fn peek_and_recv(&mut self, time: Duration) -> Result<Quick> {
        match self.receiver.peek_timeout(time)? {
            Some(next) if next.len > self.max_quick_len => Ok(Quick::Large),
            _ => self.recv(Duration::ZERO).map(Quick::Received),
        }
    }
}
