//! What a connection's handle holds: its halves, and the slot that may borrow them between two calls.
//!
//! Invariant: while there is a slot, nothing else refers to the halves.

use std::ops::Range;
use std::ptr::NonNull;

use ringway::{Connection, Receiver, Sender, Slot};

use crate::boundary::{Failure, Result};

#[derive(Debug, Default)]
#[allow(clippy::large_enum_variant, reason = "it is boxed, and mostly a whole connection")]
pub(crate) enum Halves {
    Both(Connection),
    Sender(Sender),
    Receiver(Receiver),
    /// They have been moved out, by a call that puts them back or uses up the handle.
    #[default]
    Taken,
}

/// Evaluates `$body` with `$half` bound to the halves, if they are one of the listed variants. Those
/// have the same calls, but no trait in common. Otherwise it returns a failure.
macro_rules! with_halves {
    ($halves:expr, [$($variant:ident),+], |$half:ident| $body:expr) => {
        match $halves {
            $($crate::connection::Halves::$variant($half) => $body,)+
            other => return Err(other.wrong_half()),
        }
    };
}
pub(crate) use with_halves;

impl Halves {
    /// The failure of a call that needs a half which these lack.
    #[cold]
    pub(crate) fn wrong_half(&self) -> Failure {
        Failure::invalid(match self {
            Self::Sender(_) => "this is only the sending half of a connection",
            Self::Receiver(_) => "this is only the receiving half of a connection",
            Self::Both(_) | Self::Taken => "after RINGWAY_PANIC a connection can only be freed",
        })
    }
}

#[derive(Debug)]
pub(crate) struct State {
    slot: Option<Slot<'static>>,
    /// A box, as a pointer so that borrowing the `State` does not claim what `slot` has borrowed.
    halves: NonNull<Halves>,
}

// SAFETY: it owns the halves as a box would, and they and a slot are `Send`.
unsafe impl Send for State where Halves: Send {}
// SAFETY: `&State` gives only `&Halves`.
unsafe impl Sync for State where Halves: Sync {}

impl State {
    pub(crate) fn new(halves: Halves) -> Self {
        Self { slot: None, halves: NonNull::from(Box::leak(Box::new(halves))) }
    }

    /// The memory of the halves themselves.
    #[inline(always)]
    pub(crate) fn addresses(&self) -> Range<usize> {
        let start = self.halves.addr().get();
        start..start + size_of::<Halves>()
    }

    #[inline(always)]
    fn check_no_slot(&self) -> Result {
        if self.slot.is_some() {
            return Err(Failure::invalid("a message is reserved; commit or cancel it first"));
        }
        Ok(())
    }

    pub(crate) fn halves(&self) -> Result<&Halves> {
        self.check_no_slot()?;
        // SAFETY: no slot borrows them, and `self` is borrowed for as long.
        Ok(unsafe { self.halves.as_ref() })
    }

    #[inline(always)]
    pub(crate) fn halves_mut(&mut self) -> Result<&mut Halves> {
        self.check_no_slot()?;
        // SAFETY: no slot borrows them, and `self` is borrowed exclusively for as long.
        Ok(unsafe { self.halves.as_mut() })
    }

    /// Keeps the slot that `reserve` makes.
    #[inline(always)]
    pub(crate) fn reserve(
        &mut self,
        reserve: impl FnOnce(&mut Halves) -> Result<Slot<'_>>,
    ) -> Result<&mut [u8]> {
        self.check_no_slot()?;
        // SAFETY: no slot borrows them yet. The new one is dropped before they are used again or
        // freed, and `take_slot` lends it only for as long as `self` is borrowed.
        let slot = reserve(unsafe { self.halves.as_mut() })?;
        Ok(self.slot.insert(slot))
    }

    #[inline(always)]
    pub(crate) fn reserved_len(&self) -> Option<usize> {
        self.slot.as_deref().map(<[u8]>::len)
    }

    #[inline(always)]
    pub(crate) fn take_slot(&mut self) -> Option<Slot<'_>> {
        self.slot.take()
    }

    /// Cancels any slot, and moves the halves out.
    pub(crate) fn take_halves(&mut self) -> Result<Halves> {
        self.slot = None;
        self.halves_mut().map(std::mem::take)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.slot = None;
        // SAFETY: it is the box of `new`, and nothing borrows it now.
        drop(unsafe { Box::from_raw(self.halves.as_ptr()) });
    }
}
