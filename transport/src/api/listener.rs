//! Listening, and answering requests. The docs of `setup` follow a request from its arrival to here.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Weak;
use std::time::Duration;

use super::connection::Connection;
use super::interrupter::{Interrupter, Interruptible};
use crate::address::Address;
use crate::backend::Credentials;
use crate::config::{Config, check_user_data};
use crate::error::{Error, ErrorKind, Result};
use crate::monitor;
use crate::setup::{AcceptQueue, BoundListener, Incoming, Interruption};
use crate::timeout::Timeout;
use crate::wire::handshake::MAX_USER_DATA;

/// The errors of accepting that are the client's fault: it gave up, sent garbage, came by a path that
/// the settings rule out, or does not agree on a required feature.
const CLIENT_FAULTS: [ErrorKind; 4] =
    [ErrorKind::PeerLost, ErrorKind::Protocol, ErrorKind::Unavailable, ErrorKind::Incompatible];

/// Takes connections at one address. Handshakes run in the background, so a client that stalls delays
/// nobody, and one that is not Ringway is refused without being shown. Several threads may accept at once.
///
/// Dropping it frees the address at once, and refuses the requests that wait. Only on RDMA is the address kept while a
/// client still fetches a [long answer](Request::accept_with).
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
    pub(crate) bound: BoundListener,
    config: Config,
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
        let bound = BoundListener::bind(&address.as_ref().parse()?, config)?;
        monitor::start_from_environment();
        Ok(Self { bound, config: config.clone() })
    }

    /// Where it listens, with the port or the name that was picked. `connect` takes it as it is.
    pub fn local_addr(&self) -> Address {
        self.bound.address.clone()
    }

    /// Blocks for the next client, and accepts it.
    ///
    /// # Errors
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) or [`LockedMemory`](ErrorKind::LockedMemory) fails
    /// one connection, whose client is told why; go on accepting. Only
    /// [`DeviceRemoved`](ErrorKind::DeviceRemoved) ends the listener. An RDMA listener that was bound
    /// before the process changed its user can take no client, and gives
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) every second once a client has tried.
    pub fn accept(&self) -> Result<Connection> {
        self.accept_within(Timeout::Never)?.ok_or(Error::TIMED_OUT)
    }

    /// Like [`accept`](Self::accept), but gives `None` in place of blocking.
    ///
    /// # Errors
    /// As for `accept`.
    pub fn try_accept(&self) -> Result<Option<Connection>> {
        self.accept_within(Timeout::Zero)
    }

    /// Like [`accept`](Self::accept), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `accept`, and [`TimedOut`](ErrorKind::TimedOut).
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Connection> {
        self.accept_within(Timeout::After(timeout))?.ok_or(Error::TIMED_OUT)
    }

    /// Blocks for the next client, and shows its request before it is answered.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub fn request(&self) -> Result<Request> {
        self.request_within(&mut Timeout::Never)?.ok_or(Error::TIMED_OUT)
    }

    /// Like [`request`](Self::request), but gives `None` in place of blocking.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub fn try_request(&self) -> Result<Option<Request>> {
        self.request_within(&mut Timeout::Zero)
    }

    /// Like [`request`](Self::request), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for [`accept_timeout`](Self::accept_timeout).
    pub fn request_timeout(&self, timeout: Duration) -> Result<Request> {
        self.request_within(&mut Timeout::After(timeout))?.ok_or(Error::TIMED_OUT)
    }

    /// A handle by which another thread ends a blocked `accept` or `request`, for example to shut down.
    ///
    /// [`interrupt`](Interrupter::interrupt) makes one call fail with [`Interrupted`](ErrorKind::Interrupted): one
    /// that is waiting, or else the next that has to wait. [`abort`](Interrupter::abort) makes all such calls fail
    /// with [`Aborted`](ErrorKind::Aborted), from now on. Clients are refused only when the listener is dropped.
    pub fn interrupter(&self) -> Interrupter {
        Interrupter::new(self.bound.fork_generation, ListenerTarget(self.bound.accept_queue()))
    }

    fn accept_within(&self, mut timeout: Timeout) -> Result<Option<Connection>> {
        while let Some(request) = self.request_within(&mut timeout)? {
            match request.accept() {
                // A client's fault must not end the application's accept loop.
                Err(error) if CLIENT_FAULTS.contains(&error.kind()) => {}
                accepted => return accepted.map(Some),
            }
        }
        Ok(None)
    }

    fn request_within(&self, timeout: &mut Timeout) -> Result<Option<Request>> {
        let Some(incoming) = self.bound.next_incoming(timeout)? else { return Ok(None) };
        Ok(Some(Request { incoming, config: self.config.clone() }))
    }
}

struct ListenerTarget(Weak<AcceptQueue>);

impl Interruptible for ListenerTarget {
    fn interrupt(&self) {
        if let Some(accept_queue) = self.0.upgrade() {
            accept_queue.interrupt(Interruption::One);
        }
    }

    fn abort_with(&self, _reason: &[u8]) {
        if let Some(accept_queue) = self.0.upgrade() {
            accept_queue.interrupt(Interruption::All);
        }
    }
}

/// Readable exactly while a request waits. A level-triggered loop need not arm it.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bound.as_fd()
    }
}

// Dropping `bound` does the work. This impl is part of the released API.
impl Drop for Listener {
    fn drop(&mut self) {}
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.bound.address).finish()
    }
}

/// A client that waits for its answer. No call blocks, and dropping it refuses the client.
pub struct Request {
    incoming: Incoming,
    pub(crate) config: Config,
}

impl Request {
    /// Exactly the bytes that the client set with [`Config::user_data`].
    pub fn user_data(&self) -> &[u8] {
        self.incoming.user_data()
    }

    /// The client's address; see [`Info::peer_addr`](crate::Info::peer_addr).
    pub fn peer_addr(&self) -> &Address {
        &self.incoming.peer
    }

    /// Who the client is, on shared memory; see [`Info::peer_credentials`](crate::Info::peer_credentials).
    pub fn peer_credentials(&self) -> Option<Credentials> {
        self.incoming.credentials
    }

    /// The client's certificates; see [`Info::peer_certificates`](crate::Info::peer_certificates).
    pub fn peer_certificates(&self) -> &[Vec<u8>] {
        self.incoming.certificates()
    }

    /// Fails if `data` is too long for this client. `place` is "a reply" or "a rejection".
    pub(crate) fn check_answer_data(&self, place: &str, data: &[u8]) -> Result<()> {
        check_user_data(place, data, MAX_USER_DATA)?;
        self.incoming.check_answer_data(place, data)
    }

    /// Gives this connection other settings than the listener's, such as a shared pool. The
    /// [features](Config::offer_feature), the [secret](Config::secret) and TLS stay the listener's. Accepting fails
    /// with [`InvalidInput`](ErrorKind::InvalidInput) if `config` has another secret, or TLS for a plain client.
    #[must_use]
    pub fn config(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// Accepts the client.
    ///
    /// # Errors
    /// [`PeerLost`](ErrorKind::PeerLost) if the client has given up,
    /// [`Incompatible`](ErrorKind::Incompatible) if one end requires a feature that the other lacks,
    /// [`Unavailable`](ErrorKind::Unavailable) if a client at `auto://` is to come back on a slower back end, or
    /// as for [`Listener::accept`].
    pub fn accept(self) -> Result<Connection> {
        self.accept_with(&[])
    }

    /// Accepts the client, with up to [`MAX_USER_DATA`] bytes that it finds in
    /// [`Info::peer_data`](crate::Info::peer_data). A client of release 0.1.0 takes
    /// [`MAX_REPLY_DATA`](crate::MAX_REPLY_DATA). More than that, or than 100 bytes with a secret, is a long answer. On
    /// RDMA the client fetches it in further round trips, and the listener must not have been dropped before this call.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept), and [`TooLarge`](ErrorKind::TooLarge), which refuses the client.
    pub fn accept_with(self, reply: &[u8]) -> Result<Connection> {
        self.check_answer_data("a reply", reply)?;
        let parts = self.incoming.accept(reply, &self.config)?;
        Ok(Connection::new(parts, &self.config))
    }

    /// Rejects the client, with bytes that it finds in [`Error::rejection`]. The limit is that of
    /// [`accept_with`](Self::accept_with).
    ///
    /// # Errors
    /// [`TooLarge`](ErrorKind::TooLarge), which refuses the client without the reason.
    pub fn reject(self, reason: &[u8]) -> Result<()> {
        self.check_answer_data("a rejection", reason)?;
        self.incoming.reject(reason)
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(self.peer_addr()).finish()
    }
}
