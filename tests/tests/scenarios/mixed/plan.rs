//! What happens in one round. Invariant: it follows from the seed alone, and ends if the library
//! keeps its contract: every end reads for as long as it keeps its receiver.

use std::time::Duration;

use fastrand::Rng;
use ringway::{Config, Pool, Wait};

use ringway_tests::Target;
use ringway_tests::traffic::{Sizes, Traffic};

/// A close that timed out would hide a hang, so its timeout is longer than the watchdog's.
const NEVER: Duration = Duration::from_secs(3600);
/// Messages in flight can fill these pools. The owned messages that the ends hold, of 512 KiB at
/// most, never do.
const PRIVATE_POOL_LIMIT: usize = 4 << 20;
const SHARED_POOL_LIMIT: usize = 8 << 20;

/// How an end waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    Blocking,
    Poller,
    Reactor,
    Tokio,
}

/// What an end does with its sender after the last message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// Calls `finish`, and `close` once receiving is over.
    Finish,
    Close,
    Drop,
    Abort,
}

#[derive(Clone, Debug)]
pub(super) struct EndPlan {
    pub(super) seed: u64,
    pub(super) style: Style,
    pub(super) sizes: Sizes,
    pub(super) sends: u64,
    /// The end drops its receiver after so many messages. With `None` it reads to the end.
    pub(super) leaves_after: Option<u64>,
    pub(super) ending: Ending,
    pub(super) shares_pool: bool,
    config: Config,
}

impl EndPlan {
    fn new(t: &Target, rng: &mut Rng) -> Self {
        use {Ending::*, Style::*};
        let (sizes, most) = match rng.u8(..4) {
            0 => (Sizes::MostlySmall, 10_000),
            _ => (Sizes::Mixed, 1000),
        };
        let idle_times = [None, Some(Duration::from_millis(2)), Some(Duration::from_secs(10))];
        let config = t
            .config()
            .ring_size(rng.choice([4 << 10, 32 << 10, 128 << 10, 128 << 10]).unwrap())
            .receive_buffer_size(1 << rng.u32(9..=14))
            .max_in_flight(1 << rng.u32(16..=24))
            .pool_limit(if rng.bool() { PRIVATE_POOL_LIMIT } else { 1 << 30 })
            .pool_idle_timeout(rng.choice(idle_times).unwrap())
            .wait(if rng.bool() { Wait::Sleep } else { Wait::Adaptive })
            .untrusted(rng.u8(..4) == 0)
            .connect_timeout(NEVER)
            .linger(NEVER);
        Self {
            seed: rng.u64(..),
            style: rng.choice([Blocking, Poller, Reactor, Tokio]).unwrap(),
            sizes,
            sends: rng.u64(..=t.scale(most) as u64),
            leaves_after: (rng.u8(..6) == 0).then(|| rng.u64(..=t.scale(500) as u64)),
            ending: rng.choice([Finish, Finish, Close, Close, Drop, Drop, Abort]).unwrap(),
            shares_pool: rng.u8(..3) == 0,
            config,
        }
    }

    pub(super) fn config(&self, shared: &Pool) -> Config {
        if self.shares_pool { self.config.clone().pool(shared) } else { self.config.clone() }
    }

    /// The messages that this end sends.
    pub(super) fn traffic(&self) -> Traffic {
        Traffic::new(self.seed, self.sizes).with_pauses()
    }
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) seed: u64,
    /// For each connection, the listener's end and the client's.
    pub(super) connections: Vec<[EndPlan; 2]>,
    /// The side whose process is killed.
    pub(super) victim: Option<usize>,
}

impl Plan {
    pub(super) fn new(t: &Target, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed).fork();
        let mut connections: Vec<_> = (0..rng.usize(2..=4))
            .map(|_| [EndPlan::new(t, &mut rng), EndPlan::new(t, &mut rng)])
            .collect();
        let victim = (rng.u8(..4) == 0).then(|| rng.usize(..2));
        if victim.is_some() {
            // The first connection never ends, so the kill meets traffic in both directions however
            // fast the machine is.
            for end in &mut connections[0] {
                end.sends = u64::MAX;
                end.leaves_after = None;
            }
        }
        Self { seed, connections, victim }
    }

    pub(super) fn shared_pool() -> Pool {
        Pool::with_limit(SHARED_POOL_LIMIT)
    }
}

/// A random time of up to `millis` milliseconds, or ten times that on a device, which is usually
/// emulated.
pub(super) fn random_time(t: &Target, rng: &mut Rng, millis: u64) -> Duration {
    Duration::from_micros(rng.u64(..millis * 1000)) * if t.is_rdma() { 10 } else { 1 }
}
