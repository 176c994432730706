//! What a snapshot holds.

use std::time::Duration;

use crate::backend::Credentials;
use crate::stats::{PoolStats, Stats};
use crate::wire::health::Health;

/// The listeners, connections and pools of one process, each oldest first.
///
/// Every text is at most 512 bytes long, and has its control characters escaped. Addresses and back ends are
/// text, since the process may run a later release that has more of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The process, in the caller's PID namespace.
    pub pid: u32,
    /// Its effective user, in the caller's user namespace.
    pub uid: u32,
    /// The file name that its program was started by.
    pub program: String,
    /// Its release of Ringway.
    pub version: String,
    /// Its monotonic clock. For a rate, divide by the difference between two snapshots.
    pub taken_at: Duration,
    /// Its listeners.
    pub listeners: Vec<ListenerSnapshot>,
    /// Its connections. One that has been dropped is listed until the library has finished closing it.
    pub connections: Vec<ConnectionSnapshot>,
    /// Its pools, shared and private, each once.
    pub pools: Vec<PoolSnapshot>,
    /// How many listeners, connections and pools are missing from the lists. The answer to a
    /// [`query`](super::query) holds at most 100,000 of each, and 64 MiB.
    pub omitted: u64,
}

impl Snapshot {
    /// The memory of all rings and pools. It leaves out the regions of one-sided access, and what is
    /// mapped from peers' pools.
    pub fn memory_bytes(&self) -> u64 {
        let rings = self.connections.iter().map(|conn| conn.stats.ring_bytes);
        let pools = self.pools.iter().map(|pool| pool.stats.reserved_bytes);
        rings.chain(pools).fold(0, u64::saturating_add)
    }
}

/// One listener in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListenerSnapshot {
    /// Where it listens.
    pub address: String,
    /// The requests that wait for the application.
    pub health: Health,
}

/// One connection in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionSnapshot {
    /// A number that the process gives to no other connection.
    pub id: u64,
    /// The time since it was opened.
    pub age: Duration,
    /// What carries the messages, as a [`Backend`](crate::Backend) prints.
    pub backend: String,
    /// This end's address.
    pub local_addr: String,
    /// The other end's address.
    pub peer_addr: String,
    /// Who the peer is, on shared memory. The numbers are those of the described process's namespaces.
    pub peer_credentials: Option<Credentials>,
    /// With `auto://`, why each better back end was not used, as a [`PassedOver`](crate::PassedOver) prints.
    pub passed_over: Vec<String>,
    /// Whether it has ended with an error, such as a lost peer or an abort.
    pub has_failed: bool,
    /// The counters of both halves.
    pub stats: Stats,
    /// The [`id`](PoolSnapshot::id) of its pool.
    pub pool_id: u64,
}

/// One pool in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolSnapshot {
    /// A number that the process gives to no other pool.
    pub id: u64,
    /// Whether several connections may use it. If not, it is the private pool of one, which it outlives
    /// while the application holds its buffers.
    pub is_shared: bool,
    /// The most memory that it takes.
    pub limit_bytes: u64,
    /// Its state.
    pub stats: PoolStats,
}
