//! A connection: both halves in one.

use std::fmt;
use std::time::Duration;

use super::{Connecting, Listener, ReceiveHalf, Receiver, SendHalf, Sender};
use crate::backend::ConnParts;
use crate::config::Config;
use crate::conn::{self, Rx, Tx};
use crate::error::Result;
use crate::stats::Stats;

/// A two-way channel for messages, which arrive whole, once and in order, or else the connection ends
/// with an error.
///
/// Dropping it never blocks. The peer reads all that was sent and then `None`; the background thread
/// goes on delivering, and a normal exit waits for it, up to the linger time. A drop during a panic
/// [aborts](Self::abort), so that the peer does not take a stream that was cut short for a whole one.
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
        let (tx, rx) = conn::open(parts, config);
        Self { tx, rx }
    }

    /// Connects to a listener at an [`Address`](crate::Address). It blocks until the listener's
    /// application has accepted, for 10 s at most. [`Connecting`] does the same without blocking.
    ///
    /// # Errors
    /// [`Refused`](crate::ErrorKind::Refused) if nobody listens,
    /// [`Rejected`](crate::ErrorKind::Rejected), [`TimedOut`](crate::ErrorKind::TimedOut),
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if this machine lacks what the address needs,
    /// and others. No back end ever stands in for another.
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::connect_with(address, &Config::default())
    }

    /// Like [`connect`](Self::connect), with settings.
    ///
    /// # Errors
    /// As for `connect`.
    pub fn connect_with(address: impl AsRef<str>, config: &Config) -> Result<Self> {
        Connecting::start_with(address, config)?.wait()
    }

    /// Makes two connected ends in this thread, for tests. `address` is where a listener stands for a
    /// moment, such as `shm://` or `tcp://127.0.0.1:0`. The first end is the one that connected.
    ///
    /// # Errors
    /// As for [`Listener::bind`] and [`connect`](Self::connect).
    pub fn pair(address: impl AsRef<str>) -> Result<(Self, Self)> {
        Self::pair_with(address, &Config::default())
    }

    /// Like [`pair`](Self::pair), with the same settings for both ends.
    ///
    /// # Errors
    /// As for `pair`.
    pub fn pair_with(address: impl AsRef<str>, config: &Config) -> Result<(Self, Self)> {
        let listener = Listener::bind_with(address, config)?;
        Connecting::start_with(listener.local_addr(), config)?.wait_with(&listener)
    }

    sending_calls!();
    receiving_calls!();
    common_calls!(tx);

    /// The counters of both halves.
    pub fn stats(&self) -> Stats {
        self.rx.add_stats(self.tx.stats())
    }

    /// Lends the two halves, to send while a message is borrowed, or from two scoped threads.
    #[inline]
    pub fn split(&mut self) -> (SendHalf<'_>, ReceiveHalf<'_>) {
        (SendHalf { tx: &mut self.tx }, ReceiveHalf { rx: &mut self.rx })
    }

    /// Gives the two halves away. Each gets a [descriptor](crate::Pollable) of its own.
    pub fn into_split(mut self) -> (Sender, Receiver) {
        self.forget_descriptor();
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
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.info().peer_addr).finish()
    }
}
