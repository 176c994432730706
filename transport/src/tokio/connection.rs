//! An async connection: both halves in one. Its constructors are in `connect.rs`.

use std::fmt;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::receiver::{ReceiveHalf, Receiver};
use super::sender::{SendHalf, Sender};
use crate::api::{Message, MessageRef, Preview, Slot};
use crate::conn::{Flush, TryRecv, Urgency};
use crate::error::Result;
use crate::stats::Stats;
use crate::timeout::Timeout;

/// The async counterpart of [`Connection`](crate::Connection), with the same contract. Dropping it never
/// blocks, and what was sent is still delivered.
pub struct Connection {
    pub(super) outbound: Outbound,
    pub(super) inbound: Inbound,
}

impl Connection {
    /// Converts a blocking connection, and registers both halves with the current runtime at once. A failure
    /// aborts the connection.
    pub(super) fn register(connection: crate::Connection) -> Result<Self> {
        let mut connection = Self::from(connection);
        let Self { inbound, outbound } = &mut connection;
        if let Err(error) = inbound.waiter.register().and(outbound.waiter.register()) {
            outbound.tx.end.abort();
            return Err(error);
        }
        Ok(connection)
    }

    async_sending_calls!();
    async_receiving_calls!();

    /// The counters of both halves.
    pub fn stats(&self) -> Stats {
        self.inbound.rx.add_stats(self.outbound.tx.stats())
    }

    /// Borrows the two halves, to send and receive at once, or to send while a message is borrowed.
    #[inline]
    pub fn split(&mut self) -> (SendHalf<'_>, ReceiveHalf<'_>) {
        (SendHalf { outbound: &mut self.outbound }, ReceiveHalf { inbound: &mut self.inbound })
    }

    /// Splits into two owned halves, for two tasks.
    pub fn into_split(self) -> (Sender, Receiver) {
        (Sender { outbound: self.outbound }, Receiver { inbound: self.inbound })
    }

    /// Finishes sending, discards input, and waits until the peer can read everything without us. If
    /// it is cancelled, delivery goes on in the background, within the linger time.
    ///
    /// # Errors
    /// As for the blocking [`close`](crate::Connection::close).
    pub async fn close(self) -> Result<()> {
        drop(self.inbound);
        self.outbound.close(None).await
    }

    /// Like [`close`](Self::close), but gives up after `timeout`.
    /// Cancelling it is like cancelling `close`.
    ///
    /// # Errors
    /// As for `close`.
    pub async fn close_timeout(self, timeout: Duration) -> Result<()> {
        drop(self.inbound);
        self.outbound.close(Some(timeout)).await
    }

    /// Ends the connection at once; see the blocking [`abort`](crate::Connection::abort).
    pub fn abort(self) {
        self.outbound.tx.end.abort();
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`](crate::Connection::abort_with).
    pub fn abort_with(self, reason: &[u8]) {
        self.outbound.tx.end.abort_with(reason);
    }
}

/// The conversion needs no runtime. Each half belongs to the runtime in which it first waits.
impl From<crate::Connection> for Connection {
    fn from(connection: crate::Connection) -> Self {
        Self { outbound: Outbound::new(connection.tx), inbound: Inbound::new(connection.rx) }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.info().peer_addr).finish()
    }
}
