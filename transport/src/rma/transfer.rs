//! [`Transfer`]: the handle on a read or a write that has started.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::shared::Shared;
use crate::conn::Interest;
use crate::error::{Error, Result};
use crate::timeout::Timeout;

/// A read or a write that has started. Any thread may wait for it.
///
/// Dropping it cancels nothing. The transfer goes on, and its local bytes stay held until it has completed or
/// can no longer touch them.
#[must_use = "it goes on if this is dropped, but nothing then says that it has completed"]
pub struct Transfer {
    pub(crate) shared: Arc<Shared>,
    pub(super) number: u64,
}

impl Transfer {
    /// Blocks until the transfer has completed. Its local bytes are then free, after an error too.
    ///
    /// # Errors
    /// [`PeerLost`](crate::ErrorKind::PeerLost), or whatever else has ended the connection first. Any part of
    /// the destination may have been written.
    pub fn wait(&self) -> Result<()> {
        self.wait_within(Timeout::Never).map(drop)
    }

    /// Like [`wait`](Self::wait), but never blocks. Returns whether the transfer has completed.
    ///
    /// # Errors
    /// As for `wait`.
    pub fn try_wait(&self) -> Result<bool> {
        Ok(self.wait_within(Timeout::Zero)?.is_some())
    }

    /// Like [`wait`](Self::wait), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `wait`, and [`TimedOut`](crate::ErrorKind::TimedOut), after which the transfer goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait_within(Timeout::After(timeout))?.ok_or(Error::TIMED_OUT)
    }

    fn wait_within(&self, mut timeout: Timeout) -> Result<Option<()>> {
        let number = self.number;
        self.shared
            .wait(&mut timeout, Interest::COMPLETED, |engine| engine.transfer_outcome(number))
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transfer").field(&self.number).finish()
    }
}
