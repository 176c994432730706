//! The constructors of [`Connection`]. They are not in `connection.rs` because they use [`Connecting`]
//! and [`Listener`], which themselves produce connections.

use super::connecting::Connecting;
use super::connection::Connection;
use super::listener::Listener;
use crate::backend::ConnParts;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::setup;
use crate::sys::linux::poll::{SharedFd, WaitSet};

impl Connection {
    /// Connects to a listener at an [`Address`](crate::Address). It blocks until the listener's
    /// application has accepted, for 10 s at most. [`Connecting`] does the same without blocking.
    ///
    /// # Errors
    /// [`Refused`](crate::ErrorKind::Refused) if nobody listens,
    /// [`Rejected`](crate::ErrorKind::Rejected), [`TimedOut`](crate::ErrorKind::TimedOut),
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if this machine lacks what the address needs,
    /// and others. Only with `auto://` does one back end stand in for another.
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

    /// Makes two connected ends in this thread, for tests. A listener is bound at `address` for a
    /// moment; give for example `shm://` or `tcp://127.0.0.1:0`. The first end is the one that connected.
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
        let mut connecting = Connecting::start_with(listener.local_addr(), config)?;
        loop {
            if let Some(accepted) = listener.try_accept()? {
                return Ok((connecting.wait()?, accepted));
            }
            let mut waits = WaitSet::default();
            listener.bound.add_waits(&mut waits);
            if connecting.step_or_sleep(waits)?.is_some() {
                return Err(Error::invalid("another listener answered at the pair's address"));
            }
        }
    }

    /// Connects two peers. Each calls this with its own address and the other's, in any order or at
    /// once, and both get the same single connection. Each must be able to reach the other. It blocks
    /// for [`Config::connect_timeout`] at most, and listens at `local` only meanwhile.
    ///
    /// ```
    /// use ringway::Connection;
    ///
    /// let [a, b] = ["a", "b"].map(|name| format!("shm://{name}-{}", std::process::id()));
    /// let (mut left, mut right) = std::thread::scope(|scope| {
    ///     let right = scope.spawn(|| Connection::rendezvous(&b, &a).unwrap());
    ///     (Connection::rendezvous(&a, &b).unwrap(), right.join().unwrap())
    /// });
    /// left.send(b"hello")?;
    /// assert_eq!(&right.recv()?.unwrap()[..], b"hello");
    /// # Ok::<(), ringway::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if the other does not come,
    /// [`Incompatible`](crate::ErrorKind::Incompatible) if an ordinary listener is at `remote` or a side
    /// lacks a feature that the other requires, or as for [`Listener::bind`] and [`connect`](Self::connect).
    pub fn rendezvous(local: impl AsRef<str>, remote: impl AsRef<str>) -> Result<Self> {
        Self::rendezvous_with(local, remote, &Config::default())
    }

    /// Like [`rendezvous`](Self::rendezvous), with settings. Each side finds the other's
    /// [`Config::user_data`] in [`Info::peer_data`](crate::Info::peer_data). Anyone who can reach
    /// `local` can read it too.
    ///
    /// # Errors
    /// As for `rendezvous`.
    pub fn rendezvous_with(
        local: impl AsRef<str>,
        remote: impl AsRef<str>,
        config: &Config,
    ) -> Result<Self> {
        Self::rendezvous_until(local.as_ref(), remote.as_ref(), config, None)
    }

    /// Like `rendezvous_with`, but gives up as soon as `cancel` is readable.
    pub(crate) fn rendezvous_until(
        local: &str,
        remote: &str,
        config: &Config,
        cancel: Option<SharedFd>,
    ) -> Result<Self> {
        let close = |parts: ConnParts, config: &Config| drop(Self::new(parts, config));
        let parts = setup::rendezvous(local, remote, config, cancel, close)?;
        Ok(Self::new(parts, config))
    }
}
