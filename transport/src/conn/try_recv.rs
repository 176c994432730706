//! The three outcomes of a receive that does not wait.

use crate::error::{Error, Result};

/// What a `try_` call on the receiving side found. No further variant will be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum TryRecv<T> {
    /// A message.
    Message(T),
    /// No message has arrived yet.
    Empty,
    /// The sender has finished, and everything has been received.
    Closed,
}

impl<T> TryRecv<T> {
    /// The message, if there is one.
    #[inline]
    pub fn message(self) -> Option<T> {
        if let Self::Message(message) = self { Some(message) } else { None }
    }

    /// Applies `f` to the message, if there is one.
    #[inline(always)]
    pub fn map<U>(self, f: impl FnOnce(T) -> U) -> TryRecv<U> {
        match self {
            Self::Message(message) => TryRecv::Message(f(message)),
            Self::Empty => TryRecv::Empty,
            Self::Closed => TryRecv::Closed,
        }
    }

    /// Converts to the result of a call that has waited, for which `Empty` means `TimedOut`.
    #[inline(always)]
    pub(crate) fn or_timed_out(self) -> Result<Option<T>> {
        if matches!(self, Self::Empty) { Err(Error::TIMED_OUT) } else { Ok(self.message()) }
    }
}
