//! Listening, and answering requests.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::Connection;
use crate::address::Address;
use crate::config::{Config, check_user_data};
use crate::error::{Error, ErrorKind, Result};
use crate::link::{self, Knock, Lobby, inherited};
use crate::os::poll::{READABLE, WaitSet};
use crate::os::process::Birth;
use crate::patience::Patience;
use crate::service::Job;
use crate::wire::handshake::{Greeting, MAX_REPLY_DATA, Verdict};
use crate::wire::named_features::NamedFeatures;

/// A client that gave up, sent garbage, came by a path that the settings rule out, or does not agree
/// on a required feature.
const CLIENT_FAULTS: [ErrorKind; 4] =
    [ErrorKind::PeerLost, ErrorKind::Protocol, ErrorKind::Unavailable, ErrorKind::Incompatible];

/// Takes connections at one address. Handshakes run in the background, so a client that stalls delays
/// nobody, and one that is not Ringway is turned away unseen. Several threads may accept at once.
///
/// Dropping it frees the address at once, and refuses the requests that wait.
///
/// ```
/// use ringway::{Config, Connection, ErrorKind, Listener};
///
/// let listener = Listener::bind("shm://")?;
/// let address = listener.local_addr();
/// let client = std::thread::spawn(move || {
///     Connection::connect_with(address, &Config::default().user_data("guest"))
/// });
/// let request = listener.request()?;
/// assert_eq!(request.user_data(), b"guest");
/// request.reject(b"members only")?;
///
/// let error = client.join().unwrap().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Rejected);
/// assert_eq!(error.rejection(), Some(&b"members only"[..]));
/// # Ok::<(), ringway::Error>(())
/// ```
pub struct Listener {
    lobby: Arc<Lobby>,
    address: Address,
    config: Config,
    job: Job,
    pub(super) birth: Birth,
}

impl Listener {
    /// Listens at an [`Address`]. It blocks only to resolve a host name, and in one case after a fork:
    /// if this process has just dropped an inherited listener at the address, as after `daemon(3)`, it
    /// waits up to 3 s for the parent to exit.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a malformed address, or RDMA on loopback;
    /// [`InUse`](ErrorKind::InUse); [`Unavailable`](ErrorKind::Unavailable) if this machine lacks what
    /// the address needs.
    pub fn bind(address: impl AsRef<str>) -> Result<Self> {
        Self::bind_with(address, &Config::default())
    }

    /// Like [`bind`](Self::bind), with settings for every connection that it accepts.
    ///
    /// # Errors
    /// As for `bind`, and for a bad setting.
    pub fn bind_with(address: impl AsRef<str>, config: &Config) -> Result<Self> {
        let asked: Address = address.as_ref().parse()?;
        config.check()?;
        let job = Job::new()?;
        let lobby = Lobby::new(config, &job)?;
        let listen = || link::listen(&asked, config, &lobby, &job);
        let address =
            inherited::bind_after_parent(&asked, listen).map_err(|error| error.about(&asked))?;
        tracing::debug!(%address, "listening");
        Ok(Self { lobby, address, config: config.clone(), job, birth: Birth::here() })
    }

    /// Where it listens, with the port or the name that was picked. `connect` takes it as it is.
    pub fn local_addr(&self) -> Address {
        self.address.clone()
    }

    /// Blocks for the next client, and accepts it.
    ///
    /// # Errors
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) or [`LockedMemory`](ErrorKind::LockedMemory) fails
    /// one connection, whose client is told why; go on accepting. Only
    /// [`DeviceRemoved`](ErrorKind::DeviceRemoved) ends the listener. An RDMA listener that was bound
    /// before the process changed its user can take no client, and gives
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) every second from the first that calls.
    pub fn accept(&self) -> Result<Connection> {
        self.accept_within(Patience::Forever)?.ok_or(Error::TIMED_OUT)
    }

    /// Like [`accept`](Self::accept), but gives `None` in place of blocking.
    ///
    /// # Errors
    /// As for `accept`.
    pub fn try_accept(&self) -> Result<Option<Connection>> {
        self.accept_within(Patience::None)
    }

    /// Like [`accept`](Self::accept), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `accept`, and [`TimedOut`](ErrorKind::TimedOut).
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Connection> {
        self.accept_within(Patience::For(timeout))?.ok_or(Error::TIMED_OUT)
    }

    /// Blocks for the next client, and shows its request before it is answered.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub fn request(&self) -> Result<Request> {
        self.request_within(&mut Patience::Forever)?.ok_or(Error::TIMED_OUT)
    }

    /// Like [`request`](Self::request), but gives `None` in place of blocking.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub fn try_request(&self) -> Result<Option<Request>> {
        self.request_within(&mut Patience::None)
    }

    /// Like [`request`](Self::request), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for [`accept_timeout`](Self::accept_timeout).
    pub fn request_timeout(&self, timeout: Duration) -> Result<Request> {
        self.request_within(&mut Patience::For(timeout))?.ok_or(Error::TIMED_OUT)
    }

    fn accept_within(&self, mut patience: Patience) -> Result<Option<Connection>> {
        while let Some(request) = self.request_within(&mut patience)? {
            match request.accept() {
                // The client's own doing is no reason to end the application's loop.
                Err(error) if CLIENT_FAULTS.contains(&error.kind()) => {}
                accepted => return accepted.map(Some),
            }
        }
        Ok(None)
    }

    fn request_within(&self, patience: &mut Patience) -> Result<Option<Request>> {
        self.birth.check()?;
        loop {
            if let Some(knock) = self.lobby.take().map_err(|error| error.about(&self.address))? {
                let features = self.config.features.clone();
                return Ok(Some(Request { knock, features, config: self.config.clone() }));
            }
            if patience.is_spent() {
                return Ok(None);
            }
            let mut waits = WaitSet::default();
            self.watch(&mut waits);
            waits.wait(patience.deadline());
        }
    }

    pub(super) fn has_news(&self) -> bool {
        !self.birth.is_here() || self.lobby.has_news()
    }

    pub(super) fn remind(&self) -> bool {
        self.lobby.remind()
    }

    pub(super) fn watch(&self, waits: &mut WaitSet) {
        waits.add(self.lobby.signal.clone(), READABLE);
    }
}

/// Readable exactly while a request waits. A level-triggered loop need not arm it.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lobby.signal.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.birth.is_here() {
            self.job.cancel();
        } else {
            self.lobby.release_inherited();
            inherited::note_dropped(&self.address);
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A client that waits for its answer. No call blocks, and dropping it refuses the client.
pub struct Request {
    knock: Knock,
    /// The listener's, which an RDMA client has been told before its request arrives.
    features: NamedFeatures,
    pub(crate) config: Config,
}

impl Request {
    /// Exactly the bytes that the client set with [`Config::user_data`].
    pub fn user_data(&self) -> &[u8] {
        &self.knock.request.data
    }

    /// The client's address; see [`Info::peer_addr`](crate::Info::peer_addr).
    pub fn peer_addr(&self) -> &Address {
        &self.knock.peer
    }

    /// Gives this connection other settings than the listener's, such as a shared pool. The
    /// [features](Config::offer_feature) stay the listener's.
    #[must_use]
    pub fn config(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// Replaces what the connection will show as its peer's data.
    pub(super) fn set_user_data(&mut self, data: &[u8]) {
        self.knock.request.data = data.into();
    }

    /// Says yes.
    ///
    /// # Errors
    /// [`PeerLost`](ErrorKind::PeerLost) if the client has given up,
    /// [`Incompatible`](ErrorKind::Incompatible) if one end requires a feature that the other lacks, or
    /// as for [`Listener::accept`].
    pub fn accept(self) -> Result<Connection> {
        self.accept_with(&[])
    }

    /// Says yes, with up to [`MAX_REPLY_DATA`] bytes that the client finds in
    /// [`Info::peer_data`](crate::Info::peer_data).
    ///
    /// # Errors
    /// As for [`accept`](Self::accept), and [`TooLarge`](ErrorKind::TooLarge), which refuses the client.
    pub fn accept_with(self, reply: &[u8]) -> Result<Connection> {
        check_user_data("a reply", reply, MAX_REPLY_DATA)?;
        self.config.check()?;
        Ok(Connection::new(self.knock.admit(reply, &self.features, &self.config)?, &self.config))
    }

    /// Says no, with up to [`MAX_REPLY_DATA`] bytes that the client finds in [`Error::rejection`].
    ///
    /// # Errors
    /// [`TooLarge`](ErrorKind::TooLarge), which refuses the client without the reason.
    pub fn reject(mut self, reason: &[u8]) -> Result<()> {
        self.knock.birth.check()?;
        check_user_data("a rejection", reason, MAX_REPLY_DATA)?;
        self.knock.deny(&Greeting::denial(Verdict::Reject, reason));
        Ok(())
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(self.peer_addr()).finish()
    }
}
