//! One run of a workload, as both processes know it.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use ringway::{Config, RdmaMode, Result, Wait};
use ringway_tests::traffic::{Sizes, Traffic};

use crate::side::Side;
use crate::{STALL, messages, one_sided, pubsub, rpc};

pub(crate) struct Workload {
    pub(crate) name: &'static str,
    /// Runs one role. It gives each result that a kill must turn into an error to `Side::check_end`, so any
    /// error that it returns is a fault.
    pub(crate) run: fn(&Side<'_>) -> Result<()>,
    /// About how long its longest rounds should last.
    pub(crate) round_time: Duration,
}

const SHORT: Duration = Duration::from_millis(75);

pub(crate) const WORKLOADS: [Workload; 4] = [
    Workload { name: "messages", run: messages::run, round_time: Duration::from_millis(300) },
    Workload { name: "one-sided", run: one_sided::run, round_time: SHORT },
    Workload { name: "pubsub", run: pubsub::run, round_time: SHORT },
    Workload { name: "rpc", run: rpc::run, round_time: SHORT },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Listener,
    Client,
}

impl Role {
    pub(crate) fn other(self) -> Self {
        if self == Self::Listener { Self::Client } else { Self::Listener }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Round {
    /// An index into `WORKLOADS`.
    pub(crate) workload: usize,
    /// How many rounds of that workload came before.
    pub(crate) turn: u64,
    pub(crate) seed: u64,
    /// How many messages, grants, samples or calls it has. `u64::MAX` if a kill ends it.
    pub(crate) count: u64,
}

impl Round {
    pub(crate) fn encode(self) -> String {
        format!("{} {} {} {}", self.workload, self.turn, self.seed, self.count)
    }

    pub(crate) fn decode(line: &str) -> Option<Self> {
        let mut numbers = line.split(' ').map(|word| word.parse::<u64>().ok());
        let mut next = || numbers.next().flatten();
        Some(Self { workload: next()? as usize, turn: next()?, seed: next()?, count: next()? })
    }

    /// The role of the first process.
    pub(crate) fn first_role(self) -> Role {
        if self.turn.is_multiple_of(2) { Role::Client } else { Role::Listener }
    }

    pub(crate) fn has_secret(self) -> bool {
        self.turn % 4 >= 2
    }

    pub(crate) fn is_endless(self) -> bool {
        self.count == u64::MAX
    }

    pub(crate) fn sizes(self) -> Sizes {
        if self.seed.is_multiple_of(4) { Sizes::Mixed } else { Sizes::MostlySmall }
    }

    /// The payloads that `from` sends.
    pub(crate) fn traffic(self, from: Role) -> Traffic {
        Traffic::new(self.seed ^ from as u64, self.sizes()).with_pauses().with_extra_paths()
    }

    pub(crate) fn rdma_mode(self) -> RdmaMode {
        if self.seed & 4 == 0 { RdmaMode::WriteRing } else { RdmaMode::SendReceive }
    }

    pub(crate) fn is_untrusting(self, role: Role) -> bool {
        self.seed >> 8 & 7 == role as u64
    }

    /// `base` with this round's random settings.
    pub(crate) fn config(self, base: Config, role: Role) -> Config {
        let mut rng = Rng::with_seed(self.seed);
        base.ring_size([4 << 10, 32 << 10, 128 << 10, 128 << 10, 1 << 20][rng.usize(..5)])
            .rdma_mode(self.rdma_mode())
            .max_in_flight(1 << rng.u32(16..=21))
            .wait(if rng.usize(..8) == role as usize { Wait::Sleep } else { Wait::Adaptive })
            .coalesce_sends(rng.usize(..16) != role as usize)
            .untrusted(self.is_untrusting(role))
            .linger(STALL)
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workload, turn, seed, .. } = self;
        let kill = if self.is_endless() { " and a kill" } else { "" };
        write!(f, "round {turn} of {}, with the seed {seed}{kill}", WORKLOADS[*workload].name)
    }
}
