//! One process's part in a round: how it connects, what it counts, and how its calls must end.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use ringway::{Address, Config, Connection, ErrorKind, Listener, Pool, Result};
use ringway_tests::certificates::Certificates;
use ringway_tests::eventually;

use crate::STALL;
use crate::options::Options;
use crate::peer::Control;
use crate::round::{Role, Round, WORKLOADS};

const SECRET: &[u8] = b"the secret of the soak test";

pub(crate) type Counts = BTreeMap<&'static str, u64>;

/// What a process keeps for all its rounds. Each array has an entry without the secret, and one with it.
pub(crate) struct Setup {
    address: Address,
    source: Option<IpAddr>,
    configs: [Config; 2],
    listeners: [Listener; 2],
}

impl Setup {
    pub(crate) fn new(options: &Options, certificates: &Certificates) -> Result<Self> {
        let address = options.address.clone();
        let mut config = Config::default().connect_timeout(STALL);
        if address.as_str().starts_with("tls://") {
            config = certificates.apply(config);
        }
        let configs = [config.clone(), config.secret(SECRET)];
        let bind = |config| Listener::bind_with(&address, config);
        let listeners = [bind(&configs[0])?, bind(&configs[1])?];
        Ok(Self { address, source: options.source, configs, listeners })
    }
}

pub(crate) struct Side<'a> {
    pub(crate) round: Round,
    pub(crate) role: Role,
    setup: &'a Setup,
    control: &'a Control,
    started: OnceLock<()>,
    killed_at: OnceLock<Instant>,
    counts: Mutex<Counts>,
    /// The longest time from the kill to a call's error.
    slowest_error: Mutex<Duration>,
}

impl<'a> Side<'a> {
    pub(crate) fn new(round: Round, role: Role, setup: &'a Setup, control: &'a Control) -> Self {
        let (started, killed_at, counts, slowest_error) = Default::default();
        Self { round, role, setup, control, started, killed_at, counts, slowest_error }
    }

    /// Runs the workload, and panics on any fault.
    pub(crate) fn run(&self) {
        if let Err(error) = (WORKLOADS[self.round.workload].run)(self) {
            panic!("the {:?} failed with {:?}: {error}", self.role, error.kind());
        }
    }

    pub(crate) fn into_results(self) -> (Counts, Duration) {
        (self.counts.into_inner().unwrap(), self.slowest_error.into_inner().unwrap())
    }

    pub(crate) fn config(&self) -> Config {
        let base = self.setup.configs[usize::from(self.round.has_secret())].clone();
        let config = self.round.config(base, self.role);
        match self.setup.source {
            Some(source) if self.role == Role::Client => config.source(source),
            _ => config,
        }
    }

    pub(crate) fn bind_address(&self) -> &Address {
        &self.setup.address
    }

    /// Tells the client where to connect.
    pub(crate) fn announce(&self, address: Address) {
        self.control.send(address);
    }

    /// Waits for the listener to `announce` its address.
    pub(crate) fn announced_address(&self) -> String {
        self.control.recv()
    }

    /// A plain connection to the other process.
    pub(crate) fn connection(&self) -> Result<Connection> {
        if self.role == Role::Client {
            return Connection::connect_with(self.announced_address(), &self.config());
        }
        let listener = &self.setup.listeners[usize::from(self.round.has_secret())];
        self.announce(listener.local_addr());
        listener.request()?.config(&self.config()).accept()
    }

    pub(crate) fn count(&self, name: &'static str, amount: u64) {
        *self.counts.lock().unwrap().entry(name).or_default() += amount;
    }

    /// Says that the workload is under way, so that the peer may be killed.
    pub(crate) fn mark_started(&self) {
        self.started.get_or_init(|| ());
    }

    /// Calls `kill` when the workload has been under way for `delay`.
    pub(crate) fn kill_after(&self, delay: Duration, kill: impl FnOnce()) {
        self.started.wait();
        std::thread::sleep(delay);
        self.killed_at.get_or_init(Instant::now);
        kill();
    }

    pub(crate) fn is_peer_killed(&self) -> bool {
        self.killed_at.get().is_some()
    }

    /// Panics unless `end` is `PeerLost` after a kill, or `Ok` in a round that has none.
    #[track_caller]
    pub(crate) fn check_end(&self, end: Result<()>) {
        match (end, self.killed_at.get()) {
            (Ok(()), _) => assert!(!self.round.is_endless(), "a clean end in place of PeerLost"),
            (Err(error), Some(killed_at)) if error.kind() == ErrorKind::PeerLost => {
                let mut slowest = self.slowest_error.lock().unwrap();
                *slowest = killed_at.elapsed().max(*slowest);
            }
            (Err(error), _) => panic!("the {:?} ended with {:?}: {error}", self.role, error.kind()),
        }
    }

    /// Panics unless `done` is `count`, in a round that has no kill.
    #[track_caller]
    pub(crate) fn check_total(&self, done: u64, count: u64) {
        assert!(self.round.is_endless() || done == count, "{done} of {count} came");
    }
}

/// Waits until no buffer of `pool` is held or in flight. Panics if one stays so.
#[track_caller]
pub(crate) fn assert_unused(pool: &Pool) {
    eventually("the pool has all its memory back", || pool.stats().used_bytes == 0);
}
