//! Where a scenario runs: a back end, its address and its settings.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ringway::{Config, Connecting, Connection, Listener, RdmaMode};
use ringway_card_model::{Fabric, Profile};

use super::peer::{Launch, Line};
use super::run::{PATIENCE, seed};

/// What carries the messages.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// Shared memory.
    Shm,
    /// TCP on IPv4 loopback.
    Tcp,
    /// TCP on IPv6 loopback.
    Tcp6,
    /// The RDMA device whose address is in `RINGWAY_TEST_RDMA`.
    Device(RdmaMode),
    /// Two model cards. Listeners are on card 0, and clients on card 1.
    Model(fn() -> Profile, RdmaMode),
}

/// One test's back end.
#[derive(Clone, Debug)]
pub struct Target {
    /// What carries the messages.
    pub kind: Kind,
    /// An address to listen at, which picks a free name or port.
    pub address: String,
    /// In a peer, what [`Launch::arg`] was given.
    pub arg: String,
    /// The test's full name, by which a child process finds it.
    pub(super) test: &'static str,
    pub(super) parent: Option<Line>,
    ip: Option<IpAddr>,
    fabric: Option<Arc<Fabric>>,
    may_leak: Arc<AtomicBool>,
}

impl Target {
    pub(super) fn new(kind: Kind, test: &'static str) -> Self {
        let mut fabric = None;
        let (scheme, ip) = match kind {
            Kind::Shm => ("shm", None),
            Kind::Tcp => ("tcp", Some(Ipv4Addr::LOCALHOST.into())),
            Kind::Tcp6 => ("tcp", Some(Ipv6Addr::LOCALHOST.into())),
            Kind::Device(_) => {
                let ip = std::env::var("RINGWAY_TEST_RDMA").ok().and_then(|ip| ip.parse().ok());
                ("rdma", Some(ip.expect("RINGWAY_TEST_RDMA holds no IP address: run scripts/test")))
            }
            Kind::Model(profile, _) => {
                let fabric = fabric.insert(Arc::new(Fabric::new(profile(), seed())));
                ("rdma", Some(fabric.card(0).ipv4()))
            }
        };
        let place = ip.map_or(String::new(), |ip| SocketAddr::new(ip, 0).to_string());
        let (address, may_leak) = (format!("{scheme}://{place}"), Arc::default());
        Self { kind, address, arg: String::new(), test, parent: None, ip, fabric, may_leak }
    }

    /// The default settings, with this target's RDMA mode.
    pub fn config(&self) -> Config {
        Config::default().rdma_mode(self.mode().unwrap_or_default())
    }

    /// The RDMA mode, on a device or the model.
    pub fn mode(&self) -> Option<RdmaMode> {
        match self.kind {
            Kind::Device(mode) | Kind::Model(_, mode) => Some(mode),
            _ => None,
        }
    }

    /// Whether this is shared memory.
    pub fn is_shm(&self) -> bool {
        matches!(self.kind, Kind::Shm)
    }

    /// Whether this is TCP.
    pub fn is_tcp(&self) -> bool {
        matches!(self.kind, Kind::Tcp | Kind::Tcp6)
    }

    /// Whether this is RDMA, on a device or the model.
    pub fn is_rdma(&self) -> bool {
        self.mode().is_some()
    }

    /// Whether this is the card model, where a peer is a thread.
    pub fn is_model(&self) -> bool {
        self.fabric.is_some()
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
            Kind::Device(_) => count.div_ceil(50),
            Kind::Model(..) => count.div_ceil(10),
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
                listener.accept_timeout(PATIENCE).unwrap()
            });
            (connecting.wait().unwrap(), server.join().unwrap())
        })
    }

    /// Prepares a peer: a second process, or a thread on the model.
    pub fn peer(&self) -> Launch<'_> {
        Launch::new(self)
    }

    /// Runs `scenario` in a process where nothing else runs, on the model too, and waits for it. This
    /// is for counting descriptors, allocations or CPU time, and for changing limits.
    pub fn alone(&self, scenario: fn(&Target)) {
        self.peer().alone(scenario);
    }

    /// In a peer, sends a line that the parent gets from [`Peer::hear`](crate::Peer::hear).
    pub fn tell(&self, text: impl std::fmt::Display) {
        self.parent.as_ref().expect("only a peer has a parent").tell(text);
    }

    /// In a peer, waits for a line from [`Peer::tell`](crate::Peer::tell).
    pub fn hear(&self) -> String {
        self.parent.as_ref().expect("only a peer has a parent").hear()
    }

    /// On the model, makes the calling thread belong to this target's fabric.
    pub fn enter(&self) {
        self.fabric.iter().for_each(|fabric| fabric.enter());
    }

    /// Skips the check, after a scenario on the model, that every verbs object is gone.
    pub fn allow_leaks(&self) {
        // Read by the same test after its threads have been joined, so no ordering is needed.
        self.may_leak.store(true, Relaxed);
    }

    pub(super) fn check_model(&self) {
        let Some(fabric) = &self.fabric else { return };
        assert_eq!(fabric.take_violations(), [], "with RINGWAY_TEST_SEED={}", seed());
        if !self.may_leak.load(Relaxed) {
            fabric.assert_no_leaks(PATIENCE);
        }
        assert_eq!(fabric.take_violations(), [], "with RINGWAY_TEST_SEED={}", seed());
    }
}
