//! Asking whether the peer has released the payload of one zero-copy send.

use ringway_ring::WakeOn;

use super::Tx;
use crate::conn::wait::Blocking;
use crate::error::{Error, Result};
use crate::timeout::Timeout;

/// Names one send of a [`SharedBuf`](crate::SharedBuf) on one connection, to ask later whether the
/// peer has released it. Tickets are ordered as their sends were, and mean nothing on another
/// connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(super) u64);

impl Tx {
    /// Whether the payload has been released. In a forked child it never is.
    pub(crate) fn is_complete(&self, ticket: Ticket) -> bool {
        if !self.common.fork_generation.is_current() {
            return false;
        }
        let is_in_flight = || self.common.in_flight().contains(ticket.0);
        if !is_in_flight() {
            return true;
        }
        self.end.driver.release_completed();
        !is_in_flight()
    }

    /// `Some` once the payload has been released. The end of a connection releases most payloads. For
    /// those that it does not release, this returns the connection's fault.
    pub(crate) fn poll_ticket(&mut self, ticket: Ticket) -> Result<Option<()>> {
        self.common.fork_generation.check()?;
        // Read the fault first, so that `is_complete` sees a payload which that fault has released.
        let fault = self.common.fault().cloned();
        if self.is_complete(ticket) {
            return Ok(Some(()));
        }
        match fault {
            Some(fault) => Err(fault),
            None => Ok(None),
        }
    }

    pub(crate) fn wait_complete(&mut self, ticket: Ticket, mut timeout: Timeout) -> Result<()> {
        if self.poll_ticket(ticket)?.is_some() {
            return Ok(());
        }
        let poll = |tx: &mut Self| tx.poll_ticket(ticket);
        self.wait(&mut timeout, WakeOn::Anything, poll)?.ok_or(Error::TIMED_OUT)
    }
}
