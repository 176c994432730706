//! Where a scenario runs: a back end, its address and its settings.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ringway::{Config, Connecting, Connection, Listener, Poller, RdmaMode};
use ringway_card_model::{Fabric, Profile};

use super::control::ControlChannel;
use super::settings::{HANG_TIMEOUT, seed};
use crate::certificates::Certificates;

/// The environment variable in which a peer's process gets its parent's certificates.
pub(super) const CERTIFICATES_VARIABLE: &str = "RINGWAY_TEST_CERTIFICATES";

fn shared_certificates() -> &'static Certificates {
    static CERTIFICATES: OnceLock<Certificates> = OnceLock::new();
    CERTIFICATES.get_or_init(|| match std::env::var(CERTIFICATES_VARIABLE) {
        Ok(encoded) => Certificates::decode(&encoded),
        Err(_) => Certificates::generate(),
    })
}

/// What carries the messages.
#[derive(Clone, Copy, Debug)]
pub enum TargetKind {
    /// Shared memory.
    Shm,
    /// TCP on IPv4 loopback.
    Tcp,
    /// TCP on IPv6 loopback.
    Tcp6,
    /// TLS on IPv4 loopback, with a certificate at each end.
    Tls,
    /// The RDMA device whose address is in `RINGWAY_TEST_RDMA`.
    Device(RdmaMode),
    /// Two model cards. Listeners are on card 0, and clients on card 1.
    Model(fn() -> Profile, RdmaMode, Queues),
}

/// Which completion queues the connections on the model use, outside a reactor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Queues {
    /// Each has its own.
    Own,
    /// They share those of a poller that has been dropped, so each call must poll and arm for all.
    Shared,
}

/// One test's back end.
#[derive(Clone, Debug)]
pub struct Target {
    /// What carries the messages.
    pub kind: TargetKind,
    /// An address to listen at, which picks a free name or port.
    pub address: String,
    /// In a peer, what [`PeerBuilder::arg`](crate::PeerBuilder::arg) was given.
    pub arg: String,
    /// The test's full name, by which a child process finds it.
    pub(super) test: &'static str,
    /// In a peer, the channel to the test that started it.
    pub(super) parent: Option<ControlChannel>,
    base_config: Config,
    ip: Option<IpAddr>,
    fabric: Option<Arc<Fabric>>,
    may_leak: Arc<AtomicBool>,
}

impl Target {
    pub(super) fn new(kind: TargetKind, test: &'static str) -> Self {
        let mut fabric = None;
        let (scheme, ip) = match kind {
            TargetKind::Shm => ("shm", None),
            TargetKind::Tcp => ("tcp", Some(Ipv4Addr::LOCALHOST.into())),
            TargetKind::Tcp6 => ("tcp", Some(Ipv6Addr::LOCALHOST.into())),
            TargetKind::Tls => ("tls", Some(Ipv4Addr::LOCALHOST.into())),
            TargetKind::Device(_) => {
                let ip = std::env::var("RINGWAY_TEST_RDMA").ok().and_then(|ip| ip.parse().ok());
                ("rdma", Some(ip.expect("RINGWAY_TEST_RDMA holds no IP address: run scripts/test")))
            }
            TargetKind::Model(profile, ..) => {
                let fabric = fabric.insert(Arc::new(Fabric::new(profile(), seed())));
                ("rdma", Some(fabric.card(0).ipv4()))
            }
        };
        let place = ip.map_or(String::new(), |ip| SocketAddr::new(ip, 0).to_string());
        let address = format!("{scheme}://{place}");
        let may_leak = Arc::default();
        let mut base_config = Config::default();
        if matches!(kind, TargetKind::Model(.., Queues::Shared)) {
            base_config = base_config.share_completion_queue(&Poller::new().unwrap());
        }
        if matches!(kind, TargetKind::Tls) {
            base_config = shared_certificates().apply(base_config);
        }
        Self {
            kind,
            address,
            arg: String::new(),
            test,
            parent: None,
            base_config,
            ip,
            fabric,
            may_leak,
        }
    }

    /// The default settings, with this target's RDMA mode or certificates. Its [`Queues`] apply too.
    pub fn config(&self) -> Config {
        self.base_config.clone().rdma_mode(self.mode().unwrap_or_default())
    }

    /// The RDMA mode, on a device or the model.
    pub fn mode(&self) -> Option<RdmaMode> {
        match self.kind {
            TargetKind::Device(mode) | TargetKind::Model(_, mode, _) => Some(mode),
            _ => None,
        }
    }

    /// Whether this is shared memory.
    pub fn is_shm(&self) -> bool {
        matches!(self.kind, TargetKind::Shm)
    }

    /// Whether this is TCP, with or without TLS.
    pub fn is_tcp(&self) -> bool {
        matches!(self.kind, TargetKind::Tcp | TargetKind::Tcp6 | TargetKind::Tls)
    }

    /// Whether this is TLS.
    pub fn is_tls(&self) -> bool {
        matches!(self.kind, TargetKind::Tls)
    }

    /// The scheme of this target's addresses, such as `tcp`.
    pub fn scheme(&self) -> &str {
        self.address.split_once(':').expect("an address has a scheme").0
    }

    /// The certificates in the settings of the TLS target, which its peers have too.
    pub fn certificates(&self) -> &'static Certificates {
        shared_certificates()
    }

    /// Whether this is RDMA, on a device or the model.
    pub fn is_rdma(&self) -> bool {
        self.mode().is_some()
    }

    /// Whether this is the card model, where a peer is a thread.
    pub fn is_model(&self) -> bool {
        self.fabric.is_some()
    }

    /// Whether this is a real RDMA device, which is usually emulated and slow.
    pub fn is_device(&self) -> bool {
        matches!(self.kind, TargetKind::Device(_))
    }

    /// The IP address of listeners. It panics on shared memory.
    pub fn ip(&self) -> IpAddr {
        self.ip.expect("shared memory has no IP address")
    }

    /// The model's cards. It panics on other targets.
    pub fn fabric(&self) -> &Fabric {
        self.fabric.as_ref().expect("only the model has a fabric")
    }

    /// A count that suits this target: `count` on sockets, a tenth of it on the model, and a fiftieth
    /// on a device, which is usually emulated.
    pub fn scale(&self, count: usize) -> usize {
        match self.kind {
            TargetKind::Device(_) => count.div_ceil(50),
            TargetKind::Model(..) => count.div_ceil(10),
            _ => count,
        }
    }

    /// A listener with the default settings.
    pub fn listen(&self) -> Listener {
        self.listen_with(&self.config())
    }

    /// A listener with settings, which should start from [`config`](Self::config).
    pub fn listen_with(&self, config: &Config) -> Listener {
        Listener::bind_with(&self.address, config).unwrap()
    }

    /// A client and a server end in this thread, with the default settings.
    pub fn pair(&self) -> (Connection, Connection) {
        self.pair_with(&self.config())
    }

    /// A client and a server end with the same settings.
    pub fn pair_with(&self, config: &Config) -> (Connection, Connection) {
        Connection::pair_with(&self.address, config).unwrap()
    }

    /// A client and a server end, each with settings of its own.
    pub fn pair_of(&self, client: &Config, server: &Config) -> (Connection, Connection) {
        let listener = self.listen_with(server);
        let connecting = Connecting::start_with(listener.local_addr(), client).unwrap();
        std::thread::scope(|scope| {
            let server = scope.spawn(|| {
                self.enter();
                listener.accept_timeout(HANG_TIMEOUT).unwrap()
            });
            (connecting.wait().unwrap(), server.join().unwrap())
        })
    }

    /// In a peer, sends a line that the parent gets from [`Peer::recv_line`](crate::Peer::recv_line).
    pub fn send_line(&self, text: impl std::fmt::Display) {
        self.parent.as_ref().expect("only a peer has a parent").send_line(text);
    }

    /// In a peer, waits for a line from [`Peer::send_line`](crate::Peer::send_line).
    pub fn recv_line(&self) -> String {
        self.parent.as_ref().expect("only a peer has a parent").recv_line()
    }

    /// On the model, makes the calling thread belong to this target's fabric.
    pub fn enter(&self) {
        if let Some(fabric) = &self.fabric {
            fabric.enter();
        }
    }

    /// Skips the check, after a scenario on the model, that every verbs object is gone.
    pub fn allow_leaks(&self) {
        // Read by the same test after its threads have been joined, so no ordering is needed.
        self.may_leak.store(true, Relaxed);
    }

    /// On the model, checks that no rule of verbs was broken and that every verbs object is gone.
    pub(super) fn check_model(&self) {
        let Some(fabric) = &self.fabric else { return };
        assert_eq!(fabric.take_violations(), [], "with RINGWAY_TEST_SEED={}", seed());
        if !self.may_leak.load(Relaxed) {
            fabric.assert_no_leaks(HANG_TIMEOUT);
        }
        assert_eq!(fabric.take_violations(), [], "with RINGWAY_TEST_SEED={}", seed());
    }
}
