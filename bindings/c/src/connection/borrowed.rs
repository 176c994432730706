//! The message that C has borrowed, and giving its memory back.
//!
//! Its `MessageRef` is forgotten, since sends may follow. The receiver drops a forgotten message's pool
//! buffer whenever it searches for a message, which a receive skips if the next one is in the ring.

use std::time::Duration;

use ringway::{Backend, Info, MessageRef};

use super::{Halves, with_halves};
use crate::boundary::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Borrowed {
    /// There is none, or the descriptor has been armed since. A search might then take the socket's
    /// bytes, and with them the event loop's wake-up.
    #[default]
    None,
    /// Mostly a message in the ring, but it may be a short one in a pool buffer.
    Small,
    /// A message that is certainly in a pool buffer.
    Large,
}

impl Borrowed {
    #[inline(always)]
    pub(super) fn new(message: MessageRef<'_>, ring_limit: usize) -> Self {
        let is_large = message.len() > ring_limit || !message.header().is_empty();
        std::mem::forget(message);
        if is_large { Self::Large } else { Self::Small }
    }

    /// Comes before each receive. Only on shared memory does the sender wait for the buffer.
    #[inline(always)]
    pub(super) fn before_receive(&mut self, halves: &mut Halves, info: &Info) -> Result {
        if *self == Self::Large && info.backend == Backend::Shm {
            self.give_back(halves)?;
        }
        Ok(())
    }

    /// Comes before the descriptor is armed for receiving, after which `give_back` must not search. Arming
    /// searches by itself, except on shared memory if the next message is in the ring.
    pub(super) fn before_arm(&mut self, halves: &mut Halves, info: &Info) -> Result {
        if std::mem::take(self) != Self::None && info.backend == Backend::Shm {
            drop_pool_buffer(halves)?;
        }
        Ok(())
    }

    /// Consumes nothing. Any error of the connection repeats in the next receive.
    #[inline(never)]
    pub(super) fn give_back(&mut self, halves: &mut Halves) -> Result {
        with_halves!(halves, [Both, Receiver], |rx| match std::mem::take(self) {
            Self::None => {}
            Self::Small => drop(rx.try_peek()),
            Self::Large => drop_pool_buffer(halves)?,
        });
        Ok(())
    }
}

/// It makes no peek, after which RDMA would fetch no payload ahead.
fn drop_pool_buffer(halves: &mut Halves) -> Result {
    with_halves!(halves, [Both, Receiver], |rx| drop(rx.wait_urgent_timeout(Duration::ZERO)));
    Ok(())
}
