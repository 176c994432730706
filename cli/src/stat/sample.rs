//! What is worked out from two snapshots of a process: rates, and each connection's memory.
//!
//! The numbers are another process's, so no sum or difference of them may overflow.

use std::collections::HashMap;
use std::time::Duration;

use ringway::Stats;
use ringway::monitor::{ConnectionSnapshot, PoolSnapshot, Snapshot};

/// How much each counter grows in a second.
#[derive(Clone, Copy, Default)]
pub(super) struct Rates {
    pub(super) messages_sent: f64,
    pub(super) bytes_sent: f64,
    pub(super) messages_received: f64,
    pub(super) bytes_received: f64,
    pub(super) stalls: f64,
    pub(super) sleeps: f64,
}

impl Rates {
    fn between(earlier: &Stats, now: &Stats, time: Duration) -> Self {
        let rate = |counter: fn(&Stats) -> u64| {
            counter(now).saturating_sub(counter(earlier)) as f64 / time.as_secs_f64()
        };
        Self {
            messages_sent: rate(|stats| stats.messages_sent),
            bytes_sent: rate(|stats| stats.bytes_sent),
            messages_received: rate(|stats| stats.messages_received),
            bytes_received: rate(|stats| stats.bytes_received),
            stalls: rate(|stats| stats.stalls),
            sleeps: rate(|stats| stats.sleeps),
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            messages_sent: self.messages_sent + other.messages_sent,
            bytes_sent: self.bytes_sent + other.bytes_sent,
            messages_received: self.messages_received + other.messages_received,
            bytes_received: self.bytes_received + other.bytes_received,
            stalls: self.stalls + other.stalls,
            sleeps: self.sleeps + other.sleeps,
        }
    }
}

/// A snapshot, with what has happened since an earlier one.
pub(super) struct Sample<'a> {
    pub(super) snapshot: &'a Snapshot,
    /// The time between the two. `None` if there is no earlier one, and then there are no rates.
    pub(super) interval: Option<Duration>,
    pub(super) connections: Vec<ConnectionSample<'a>>,
    /// The pools that are not counted with a connection, each with the number of its connections.
    pub(super) other_pools: Vec<(&'a PoolSnapshot, usize)>,
}

pub(super) struct ConnectionSample<'a> {
    pub(super) snapshot: &'a ConnectionSnapshot,
    pub(super) rates: Option<Rates>,
    /// Its rings, and its pool if that is private.
    pub(super) memory_bytes: u64,
}

impl<'a> Sample<'a> {
    pub(super) fn new(earlier: Option<&Snapshot>, now: &'a Snapshot) -> Self {
        let interval = earlier
            .and_then(|earlier| now.taken_at.checked_sub(earlier.taken_at))
            .filter(|interval| !interval.is_zero());
        let earlier_stats: HashMap<_, _> = earlier
            .iter()
            .flat_map(|old| &old.connections)
            .map(|old| (old.id, &old.stats))
            .collect();

        let mut user_counts = HashMap::new();
        for conn in &now.connections {
            *user_counts.entry(conn.pool_id).or_insert(0) += 1;
        }
        let mut private_bytes = HashMap::new();
        let mut other_pools = Vec::new();
        for pool in &now.pools {
            let user_count = user_counts.get(&pool.id).copied().unwrap_or(0);
            if user_count == 1 && !pool.is_shared {
                private_bytes.insert(pool.id, pool.stats.reserved_bytes);
            } else if pool.is_shared || pool.stats.reserved_bytes > 0 {
                other_pools.push((pool, user_count));
            }
        }

        let connections = now.connections.iter().map(|conn| {
            let rates = interval.map(|interval| match earlier_stats.get(&conn.id) {
                Some(old) => Rates::between(old, &conn.stats, interval),
                // It is new, unless the earlier snapshot omitted it.
                None => Rates::between(&Stats::default(), &conn.stats, interval.max(conn.age)),
            });
            let pool_bytes = private_bytes.get(&conn.pool_id).copied().unwrap_or(0);
            let memory_bytes = conn.stats.ring_bytes.saturating_add(pool_bytes);
            ConnectionSample { snapshot: conn, rates, memory_bytes }
        });
        Self { snapshot: now, interval, connections: connections.collect(), other_pools }
    }

    /// The sum over the connections that exist now.
    pub(super) fn rates(&self) -> Option<Rates> {
        let each = self.connections.iter().filter_map(|conn| conn.rates);
        self.interval.map(|_| each.fold(Rates::default(), Rates::plus))
    }

    pub(super) fn backlog_bytes(&self) -> u64 {
        let each = self.snapshot.connections.iter().map(|conn| conn.stats.backlog_bytes);
        each.fold(0, u64::saturating_add)
    }
}
