//! A connection: both halves in one. Its constructors are in `connect.rs`.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::interrupter::Interrupter;
use super::receiver::{ReceiveHalf, Receiver};
use super::sender::{SendHalf, Sender};
use crate::backend::ConnParts;
use crate::config::Config;
use crate::conn::{self, Armable, Flush, Rx, Scope, Tx, Urgency};
use crate::error::{Error, Result, Returned};
use crate::stats::Stats;
use crate::timeout::Timeout;

/// A two-way channel for messages, which arrive whole, once and in order, or else the connection ends
/// with an error.
///
/// Dropping it never blocks. The peer reads all that was sent and then `None`; the background thread
/// goes on delivering, and a normal exit waits for it, up to the linger time. A drop during a panic
/// [aborts](Self::abort), so that the peer does not mistake a truncated stream for a complete one.
///
/// ```
/// use ringway::{Connection, Listener};
///
/// let listener = Listener::bind("shm://")?;
/// let address = listener.local_addr();
/// let echo = std::thread::spawn(move || {
///     let (mut tx, mut rx) = listener.accept()?.into_split();
///     while let Some(message) = rx.recv_ref()? {
///         tx.send(&message)?;
///     }
///     tx.close()
/// });
///
/// let mut conn = Connection::connect(address)?;
/// conn.send(b"hello")?;
/// assert_eq!(&conn.recv()?.unwrap()[..], b"hello");
/// conn.close()?;
/// echo.join().unwrap()?;
/// # Ok::<(), ringway::Error>(())
/// ```
pub struct Connection {
    pub(crate) tx: Tx,
    pub(crate) rx: Rx,
}

impl Connection {
    pub(crate) fn new(parts: ConnParts, config: &Config) -> Self {
        crate::monitor::start_from_environment();
        let (tx, rx) = conn::open(parts, config);
        Self { tx, rx }
    }

    /// Drops the readiness descriptor that the two halves share, and the interests that were armed.
    pub(crate) fn reset_readiness(&mut self) {
        self.rx.reset_readiness();
        self.tx.reset_readiness();
    }

    sending_calls!();
    receiving_calls!();
    common_calls!(tx);

    /// A handle with which another thread can interrupt a blocked call, or abort the connection.
    pub fn interrupter(&self) -> Interrupter {
        Interrupter::of_connection(&self.tx.end, Scope::Connection)
    }

    /// The counters of both halves.
    pub fn stats(&self) -> Stats {
        self.rx.add_stats(self.tx.stats())
    }

    /// Borrows the two halves, to send while a message is borrowed, or to use them from two scoped
    /// threads.
    #[inline]
    pub fn split(&mut self) -> (SendHalf<'_>, ReceiveHalf<'_>) {
        (SendHalf { tx: &mut self.tx }, ReceiveHalf { rx: &mut self.rx })
    }

    /// Splits into two owned halves. Each gets a [file descriptor](crate::Pollable) of its own.
    pub fn into_split(self) -> (Sender, Receiver) {
        self.tx.end.set_split(true);
        self.into_halves()
    }

    /// Joins the two halves of [`into_split`](Self::into_split) again, for example to make an
    /// [`Endpoint`](crate::rma::Endpoint). Their [file descriptors](crate::Pollable) are closed.
    ///
    /// ```
    /// use ringway::Connection;
    ///
    /// let (a, b) = Connection::pair("shm://")?;
    /// let ((a_tx, a_rx), (b_tx, b_rx)) = (a.into_split(), b.into_split());
    /// let (a_tx, b_rx) = Connection::from_split(a_tx, b_rx).unwrap_err().into_inner();
    ///
    /// Connection::from_split(a_tx, a_rx)?.send(b"whole again")?;
    /// assert_eq!(&Connection::from_split(b_tx, b_rx)?.recv()?.unwrap()[..], b"whole again");
    /// # Ok::<(), ringway::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if they are of different connections. They come back in
    /// the error.
    #[expect(clippy::result_large_err, reason = "the halves come back")]
    pub fn from_split(
        sender: Sender,
        receiver: Receiver,
    ) -> Result<Self, Returned<(Sender, Receiver)>> {
        if !Arc::ptr_eq(&sender.tx.end, &receiver.rx.end) {
            let error = Error::invalid("these halves are of different connections");
            return Err(Returned::new(error, (sender, receiver)));
        }
        let mut connection = Self { tx: sender.tx, rx: receiver.rx };
        connection.tx.end.set_split(false);
        connection.reset_readiness();
        Ok(connection)
    }

    /// Like `into_split`, for halves that keep one owner.
    pub(super) fn into_halves(mut self) -> (Sender, Receiver) {
        self.reset_readiness();
        (Sender { tx: self.tx }, Receiver { rx: self.rx })
    }

    /// Finishes sending, discards input, and blocks until the peer can read everything without us, or
    /// has closed in order itself. That is no proof that its application has read anything; only a
    /// reply is.
    ///
    /// # Errors
    /// [`Undelivered`](crate::ErrorKind::Undelivered) if the peer makes no progress for the
    /// [linger](Config::linger) time, or whatever else has ended the connection.
    pub fn close(mut self) -> Result<()> {
        self.rx.stop();
        self.tx.close(None)
    }

    /// Like [`close`](Self::close), but gives up after `timeout` even if the peer is making progress.
    ///
    /// # Errors
    /// As for `close`.
    pub fn close_timeout(mut self, timeout: Duration) -> Result<()> {
        self.rx.stop();
        self.tx.close(Some(timeout))
    }

    /// Ends the connection at once, without blocking. The peer reads a prefix of what was sent, and
    /// then [`PeerLost`](crate::ErrorKind::PeerLost), unless this end had finished before.
    pub fn abort(self) {
        self.tx.end.abort();
    }

    /// Like [`abort`](Self::abort), and tells the peer why: its error has the first 256 bytes of `reason` as
    /// [`Error::abort_reason`](crate::Error::abort_reason). The rest is cut off, and an empty reason is none.
    ///
    /// An abort never waits, so the reason may be lost. The peer then sees a plain abort, as one of release
    /// 0.1.0 always does.
    pub fn abort_with(self, reason: &[u8]) {
        self.tx.end.abort_with(reason);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.info().peer_addr).finish()
    }
}
