//! [`Config`] and its validation. The setters accept any value; `Config::check` refuses bad ones
//! when a connection or a listener is made.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::address::{Address, Backend, Scheme};
use crate::backend::tcp::TlsSettings;
use crate::completions::CompletionGroup;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::RoceVersion;
use crate::pool::{DEFAULT_IDLE_TIMEOUT, DEFAULT_LIMIT, Pool};
use crate::wire::handshake::{
    BUFFER_SIZES, MAX_IN_FLIGHT_SIZES, MAX_USER_DATA, RING_SIZES, RdmaMode,
};
use crate::wire::named_features::{Feature, NamedFeatures};
use crate::wire::records::check_features;
use crate::wire::secret::Secret;
use crate::wire::user_data::UserData;

/// How a blocking call waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Spins for as long as that has recently paid off, and then sleeps. [`Config::spin_time`] is the
    /// limit, 100 µs by default.
    #[default]
    Adaptive,
    /// Never sleeps: the lowest latency after a pause, at the cost of a whole core.
    Spin,
    /// Sleeps at once: the least CPU, at the cost of a wake-up on every message.
    Sleep,
}

/// Which completion vector an RDMA connection uses.
#[derive(Clone, Debug)]
pub(crate) enum Vector {
    /// Assigned round-robin, from a random start.
    Any,
    Fixed(u32),
    /// The vector that `fabric::vector_for_core` assigns to `cores[index]`.
    ForCore {
        cores: Arc<[usize]>,
        index: usize,
    },
}

/// Settings for a connection, or for all that a listener accepts. They are checked when they are
/// used, and a bad one gives [`InvalidInput`](ErrorKind::InvalidInput), or for user data and features
/// [`TooLarge`](ErrorKind::TooLarge).
///
/// Where two ends set different sizes, both use the smaller; [`Info`](crate::Info) tells the result.
///
/// ```
/// use ringway::{Config, Connection, Wait};
///
/// let config = Config::default().ring_size(1 << 20).wait(Wait::Sleep);
/// let (a, _b) = Connection::pair_with("shm://", &config)?;
/// assert_eq!(a.info().ring_size, 1 << 20);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) ring_size: usize,
    pub(crate) receive_buffer_size: usize,
    pub(crate) max_message_size: usize,
    pub(crate) max_in_flight: usize,
    pub(crate) pool: Option<Pool>,
    pub(crate) pool_limit: usize,
    pub(crate) pool_idle_timeout: Option<Duration>,
    pub(crate) pool_huge_pages: bool,
    pub(crate) rdma_mode: RdmaMode,
    pub(crate) relaxed_ordering: bool,
    pub(crate) wait: Wait,
    pub(crate) spin_time: Option<Duration>,
    pub(crate) coalesce_sends: bool,
    pub(crate) untrusted: bool,
    pub(crate) user_data: UserData,
    pub(crate) features: NamedFeatures,
    pub(crate) secret: Option<Secret>,
    pub(crate) tls: TlsSettings,
    pub(crate) min_backend: Backend,
    pub(crate) socket_file_mode: Option<u32>,
    pub(crate) backlog: Option<usize>,
    pub(crate) connect_timeout: Duration,
    pub(crate) liveness: Duration,
    pub(crate) linger: Duration,
    pub(crate) source: Option<IpAddr>,
    pub(crate) device: Option<String>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) roce_version: Option<RoceVersion>,
    pub(crate) vector: Vector,
    /// The completion queues to share on RDMA, in place of one for the connection alone.
    pub(crate) completion_group: Option<CompletionGroup>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            ring_size: 128 << 10,
            receive_buffer_size: 4 << 10,
            max_message_size: 1 << 30,
            max_in_flight: 16 << 20,
            pool: None,
            pool_limit: DEFAULT_LIMIT,
            pool_idle_timeout: Some(DEFAULT_IDLE_TIMEOUT),
            pool_huge_pages: false,
            rdma_mode: RdmaMode::default(),
            relaxed_ordering: true,
            wait: Wait::default(),
            spin_time: None,
            coalesce_sends: true,
            untrusted: false,
            user_data: UserData::default(),
            features: NamedFeatures::default(),
            secret: None,
            tls: TlsSettings::default(),
            min_backend: Backend::Tcp,
            socket_file_mode: None,
            backlog: None,
            connect_timeout: Duration::from_secs(10),
            liveness: Duration::from_secs(10),
            linger: Duration::from_secs(10),
            source: None,
            device: None,
            traffic_class: None,
            roce_version: None,
            vector: Vector::Any,
            completion_group: None,
        }
    }
}

impl Config {
    /// The bytes in each direction's ring: a power of two from 4 KiB to 1 GiB, 128 KiB by default.
    /// Messages of up to a quarter of it travel in the ring, and longer ones in pool buffers.
    pub fn ring_size(self, bytes: usize) -> Self {
        Self { ring_size: bytes, ..self }
    }

    /// The longest message in either direction: 1 GiB by default, and under 4 GiB.
    pub fn max_message_size(self, bytes: usize) -> Self {
        Self { max_message_size: bytes, ..self }
    }

    /// The pool bytes that may be in flight to the peer at once: a power of two from 4 KiB, 16 MiB
    /// by default, and reduced to at most half of the pool's limit. A longer message may always be
    /// sent while nothing else is in flight.
    pub fn max_in_flight(self, bytes: usize) -> Self {
        Self { max_in_flight: bytes, ..self }
    }

    /// Uses `pool` in place of a private one, so that its buffers can go to many peers without a
    /// copy. Those peers must trust each other: each can read all of the pool.
    ///
    /// On RDMA they share a protection domain, so one can also write the receive ring of another's
    /// connection, even with [`untrusted`](Self::untrusted). [`RdmaMode::SendReceive`] prevents that,
    /// since it lets no peer write any memory.
    pub fn pool(self, pool: &Pool) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }

    /// The limit of each connection's private pool: 4 GiB by default.
    pub fn pool_limit(self, bytes: usize) -> Self {
        Self { pool_limit: bytes, ..self }
    }

    /// How long a private pool keeps memory that is not used before giving it back to the system:
    /// 10 s by default, and not zero. `None` keeps it. A shared pool has
    /// [`set_idle_timeout`](Pool::set_idle_timeout).
    pub fn pool_idle_timeout(self, timeout: Option<Duration>) -> Self {
        Self { pool_idle_timeout: timeout, ..self }
    }

    /// Whether a private pool takes reserved huge pages. It is off by default. A shared pool has
    /// [`set_huge_pages`](Pool::set_huge_pages), which says more.
    pub fn pool_huge_pages(self, enabled: bool) -> Self {
        Self { pool_huge_pages: enabled, ..self }
    }

    /// How blocking calls wait.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    /// The longest that a blocking or async call spins with [`Wait::Adaptive`] before it sleeps: 100 µs
    /// by default, or more under emulation. Messages that come closer together than this need no wake-up,
    /// and cost a whole core. A poller and a reactor serve many connections, and keep the default.
    pub fn spin_time(self, time: Duration) -> Self {
        Self { spin_time: Some(time), ..self }
    }

    /// Whether the sends of a burst may share a TCP write, or on RDMA a post while the peer is behind.
    /// It is on by default. Unless you [`flush`](crate::Sender::flush), the last messages of a burst may
    /// then be left to a background thread, which sends them after about 100 µs if a core is free, or after
    /// up to 16 times that if the thread has been sending a long burst to many TCP connections in turn. A
    /// process that is killed before then loses them. Turned off, each send is a write or a post of its own,
    /// which makes a stream of small messages many times slower.
    pub fn coalesce_sends(self, coalesce: bool) -> Self {
        Self { coalesce_sends: coalesce, ..self }
    }

    /// Drops the assumption that the peer does not change a message after sending it. Bytes that
    /// the peer could still write are then copied before the application sees them: all messages on
    /// shared memory, and ring messages in RDMA's write-ring mode.
    ///
    /// On shared memory the kernel must be able to seal our memory against the peer's writes, as Linux
    /// can from 5.1 on. Otherwise binding and connecting fail with [`Unavailable`](ErrorKind::Unavailable).
    pub fn untrusted(self, untrusted: bool) -> Self {
        Self { untrusted, ..self }
    }

    /// Bytes for the listener to see before it accepts: [`MAX_USER_DATA`] at most. Logs and
    /// `Debug` output show only their length.
    ///
    /// More than [`MAX_REQUEST_DATA`](crate::MAX_REQUEST_DATA) takes one more round trip, or on RDMA one for
    /// every 40 bytes, and fails with [`TooLarge`](ErrorKind::TooLarge) at a listener of release 0.1.0.
    pub fn user_data(self, data: impl AsRef<[u8]>) -> Self {
        Self { user_data: data.as_ref().into(), ..self }
    }

    /// Offers a feature of your own protocol, with a value such as a version. If the peer offers the
    /// same name, each end finds the other's value with [`Info::peer_feature`](crate::Info::peer_feature).
    /// A peer of release 0.1.0 has no features. Offering a name again replaces it.
    ///
    /// A name is 1 to 48 ASCII letters, digits and `-_./`; those that begin with `ringway` are kept for
    /// this project's crates. All features together take 1 KiB at most, where each counts its name, its
    /// value and 6 bytes. A client that offers any takes one more round trip to connect, or on RDMA one
    /// for every 40 bytes.
    ///
    /// ```
    /// use ringway::{Config, Connection, Listener};
    ///
    /// let config = Config::default().offer_feature("compression", "zstd,lz4");
    /// let listener = Listener::bind_with("shm://", &config)?;
    /// let address = listener.local_addr();
    /// let server = std::thread::spawn(move || listener.accept());
    ///
    /// let config = Config::default().offer_feature("compression", "lz4").offer_feature("tracing", "");
    /// let client = Connection::connect_with(address, &config)?;
    /// assert_eq!(client.info().peer_feature("compression"), Some(&b"zstd,lz4"[..]));
    /// assert_eq!(client.info().peer_feature("tracing"), None);
    /// # server.join().unwrap()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn offer_feature(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.features.insert(name, Feature { value: value.as_ref().into(), required: false });
        self
    }

    /// Like [`offer_feature`](Self::offer_feature), and makes no connection with a peer that lacks the
    /// feature. Connecting then fails with [`Incompatible`](ErrorKind::Incompatible) and the feature's
    /// name, whichever end requires it, and [`Listener::accept`](crate::Listener::accept) goes on to
    /// the next client.
    pub fn require_feature(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.features.insert(name, Feature { value: value.as_ref().into(), required: true });
        self
    }

    /// Connects only to peers that have the same secret, of at least 16 bytes. With any other, connecting
    /// fails with [`PermissionDenied`](ErrorKind::PermissionDenied), and a listener's application never sees
    /// the client. Logs and `Debug` output do not show it.
    ///
    /// Each end proves the secret without sending it, which takes two more round trips and costs nothing
    /// afterwards. It encrypts nothing, and does not stop someone who relays the handshake; TLS does both. Use
    /// random bytes, since someone who records a handshake can test guesses against it.
    ///
    /// ```
    /// use ringway::{Config, Connection, ErrorKind, Listener};
    ///
    /// let config = Config::default().secret(b"any bytes, at least 16 of them");
    /// let listener = Listener::bind_with("tcp://127.0.0.1:0", &config)?;
    /// let error = Connection::connect(listener.local_addr()).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: Some(Secret::new(secret.as_ref())), ..self }
    }

    /// The slowest back end to use. From the best down they are shared memory, RDMA and TCP, which is the default.
    /// So `Backend::Rdma` means "never TCP".
    ///
    /// With `auto://`, a client that finds nothing good enough fails with [`Unavailable`](ErrorKind::Unavailable)
    /// and the reasons, and a listener refuses slower clients as [`Incompatible`](ErrorKind::Incompatible). An
    /// address that names a slower back end is [`InvalidInput`](ErrorKind::InvalidInput).
    ///
    /// ```
    /// use ringway::{Backend, Config, Connection};
    ///
    /// let config = Config::default().min_backend(Backend::Rdma);
    /// let (client, _server) = Connection::pair_with("auto://127.0.0.1:0", &config)?;
    /// assert_eq!(client.info().backend, Backend::Shm);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn min_backend(self, backend: Backend) -> Self {
        Self { min_backend: backend, ..self }
    }

    /// The permissions of the socket file of a listener at `shm:///path`, such as `0o660`. A client needs the
    /// right to write. By default they follow from the process's umask.
    pub fn socket_file_mode(self, mode: u32) -> Self {
        Self { socket_file_mode: Some(mode), ..self }
    }

    /// How many requests a listener keeps waiting, and how many unfinished handshakes. A further request
    /// is refused, and a further handshake displaces the one that has been silent longest.
    ///
    /// Without this setting, clients wait within their [`connect_timeout`](Self::connect_timeout),
    /// as on a socket. On shared memory and TCP the listener queues 64 requests and leaves the rest
    /// in the kernel's queue. On RDMA it queues 4,096.
    pub fn backlog(self, requests: usize) -> Self {
        Self { backlog: Some(requests), ..self }
    }

    /// How long connecting may take, and how long a listener waits for a client's part of the
    /// handshake: 10 s by default.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: timeout, ..self }
    }

    /// The time within which a dead host or link is noticed: 10 s by default, from 2 s to an hour.
    /// A dead process is noticed at once, and a slow or stopped one is not dead.
    pub fn liveness(self, time: Duration) -> Self {
        Self { liveness: time, ..self }
    }

    /// How long `close`, or the process's exit, waits for a peer that makes no progress: 10 s by
    /// default.
    pub fn linger(self, time: Duration) -> Self {
        Self { linger: time, ..self }
    }

    /// The local address to connect from, on RDMA and TCP. On RDMA it selects device, port and GID.
    pub fn source(self, address: IpAddr) -> Self {
        Self { source: Some(address), ..self }
    }

    /// The traffic-class byte of outgoing packets (the DSCP shifted left by 2), on RoCE and TCP. On
    /// InfiniBand it is the QoS class.
    ///
    /// On RDMA the client's class holds for both directions, and a listener's has no effect.
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic_class: Some(class), ..self }
    }

    /// RDMA: how small messages move.
    pub fn rdma_mode(self, mode: RdmaMode) -> Self {
        Self { rdma_mode: mode, ..self }
    }

    /// RDMA: whether the card may write memory with PCIe relaxed ordering, which some hosts need for
    /// the link's full rate. It is on by default, and messages arrive whole and in order either way. Turn it
    /// off on a host that is slower with it. Connections that share a pool and differ in this setting
    /// register the pool's memory twice.
    pub fn relaxed_ordering(self, enabled: bool) -> Self {
        Self { relaxed_ordering: enabled, ..self }
    }

    /// RDMA in send/receive mode: the size of each posted receive, a power of two from 512 bytes to
    /// 1 MiB, 4 KiB by default, and cut to an eighth of the ring. A message that does not fit in one,
    /// with its 8-byte header, travels in a pool buffer.
    pub fn receive_buffer_size(self, bytes: usize) -> Self {
        Self { receive_buffer_size: bytes, ..self }
    }

    /// RDMA: the device to use, such as `mlx5_0`. By default it follows from the address.
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// RDMA: fails with [`Unavailable`](ErrorKind::Unavailable), before any data moves, unless the
    /// connection uses this RoCE version. The system chooses the version; the error says how.
    pub fn require_roce_version(self, version: RoceVersion) -> Self {
        Self { roce_version: Some(version), ..self }
    }

    /// RDMA: the completion vector, and so the interrupt, that wakes this connection. By default
    /// vectors are assigned round-robin, from a random one in each process.
    pub fn completion_vector(self, vector: u32) -> Self {
        Self { vector: Vector::Fixed(vector), ..self }
    }

    /// Fails for the first setting that is out of range, or for a pool or a poller from before a fork.
    pub(crate) fn check(&self) -> Result<()> {
        check_size("ring_size", self.ring_size, RING_SIZES)?;
        check_size("receive_buffer_size", self.receive_buffer_size, BUFFER_SIZES)?;
        check_size("max_in_flight", self.max_in_flight, MAX_IN_FLIGHT_SIZES)?;
        check_range("max_message_size", self.max_message_size, 0..=u32::MAX as usize)?;
        check_range("backlog", self.max_queued(), 1..=1 << 20)?;
        // TCP's keep-alive counts in whole seconds, and needs one to idle and one to probe.
        check_range("liveness", self.liveness, Duration::from_secs(2)..=Duration::from_secs(3600))?;
        if self.connect_timeout.is_zero() {
            return Err(Error::invalid("Config::connect_timeout must not be zero"));
        }
        if self.pool_idle_timeout == Some(Duration::ZERO) {
            return Err(Error::invalid("Config::pool_idle_timeout must not be zero"));
        }
        if let Some(pool) = &self.pool {
            pool.fork_generation().check()?;
        }
        if let Some(group) = &self.completion_group {
            group.fork_generation().check()?;
        }
        if let Some(mode) = self.socket_file_mode.filter(|&mode| mode > 0o777) {
            return Err(Error::invalid(format_args!(
                "Config::socket_file_mode is {mode:#o}; it must be 0o777 at most, written in octal as 0o660"
            )));
        }
        if let Some(secret) = &self.secret {
            secret.check()?;
        }
        check_features(&self.features)?;
        check_user_data("a request", &self.user_data, MAX_USER_DATA)
    }

    /// Fails if `address` names a back end that these settings rule out.
    pub(crate) fn check_address(&self, address: &Address) -> Result<()> {
        address.check_zone()?;
        if address.scheme() != Scheme::Auto && address.backend().is_worse_than(self.min_backend) {
            return Err(Error::invalid(format_args!(
                "Config::min_backend is {}, and this address is slower",
                self.min_backend
            )));
        }
        self.check_encryption(address)
    }

    /// Fails if TLS is set, and `address` would put messages on the network in the clear.
    pub(crate) fn check_encryption(&self, address: &Address) -> Result<()> {
        if self.tls.is_set() && matches!(address.scheme(), Scheme::Tcp | Scheme::Rdma) {
            return Err(Error::invalid(
                "TLS is set, and this address is not encrypted; use tls:// or auto://",
            ));
        }
        Ok(())
    }

    /// The most requests, or exchanges of records on RDMA, that a listener keeps.
    pub(crate) fn max_queued(&self) -> usize {
        // The default of the sysctl net.core.somaxconn, which bounds a socket's queue.
        self.backlog.unwrap_or(4096)
    }
}

fn check_range<T: PartialOrd + std::fmt::Debug>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (min, max) = range.into_inner();
    Err(Error::invalid(format_args!("Config::{name} is {value:?}; it must be {min:?} to {max:?}")))
}

fn check_size(name: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    check_range(name, value, range)?;
    if value.is_power_of_two() {
        return Ok(());
    }
    let next = value.next_power_of_two();
    Err(Error::invalid(format_args!(
        "Config::{name} is {value}; it must be a power of two, such as {next}"
    )))
}

/// Fails if `data` is longer than `limit`. `place` names what would carry the data, such as "a
/// request".
pub(crate) fn check_user_data(place: &str, data: &[u8], limit: usize) -> Result<()> {
    if data.len() <= limit {
        return Ok(());
    }
    let text = format!(
        "{} bytes of user data are too many for {place}, which holds {limit}; send the rest as a \
         message",
        data.len()
    );
    Err(Error::new(ErrorKind::TooLarge, text))
}
