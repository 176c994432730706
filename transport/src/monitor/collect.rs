//! Taking a snapshot of this process.

use std::path::Path;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::text::printable;
use super::types::{ConnectionSnapshot, ListenerSnapshot, PoolSnapshot, Snapshot};
use crate::conn::{self, End};
use crate::pool::Pool;
use crate::setup;

/// Describes this process, whether or not it has opted in. A forked child has none of its parent's listeners,
/// connections and pools.
///
/// Traffic goes on meanwhile, so the counters are not all from the same instant.
pub fn snapshot() -> Snapshot {
    // The ends keep their pools alive until those are listed, so that each `pool_id` is found.
    let ends = conn::connections();
    let pools = Pool::all();
    let listeners = setup::listeners().into_iter();
    Snapshot {
        pid: std::process::id(),
        uid: rustix::process::geteuid().as_raw(),
        program: program(),
        version: env!("CARGO_PKG_VERSION").into(),
        taken_at: Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default(),
        listeners: listeners
            .map(|(address, health)| ListenerSnapshot {
                address: printable(address.as_str()),
                health,
            })
            .collect(),
        connections: ends.into_iter().map(|end| describe_connection(&end)).collect(),
        pools: pools.iter().map(describe_pool).collect(),
        omitted: 0,
    }
}

/// Unlike reading /proc/self/comm, this needs no free file descriptor.
fn program() -> String {
    let path = std::env::args_os().next().unwrap_or_default();
    printable(Path::new(&path).file_name().unwrap_or_default().as_encoded_bytes())
}

fn describe_connection(end: &End) -> ConnectionSnapshot {
    let info = &end.info;
    ConnectionSnapshot {
        id: end.id,
        age: end.opened_at.elapsed(),
        backend: info.backend.to_string(),
        local_addr: printable(info.local_addr.as_str()),
        peer_addr: printable(info.peer_addr.as_str()),
        peer_credentials: info.peer_credentials,
        passed_over: info.passed_over.iter().map(|passed| printable(passed.to_string())).collect(),
        // The error's text stays out, since it can hold the application's reason for an abort.
        has_failed: end.common.fault().is_some(),
        stats: end.stats(),
        pool_id: end.common.pool.id(),
    }
}

fn describe_pool(pool: &Pool) -> PoolSnapshot {
    PoolSnapshot {
        id: pool.id(),
        is_shared: pool.is_shared(),
        limit_bytes: pool.limit() as u64,
        stats: pool.stats(),
    }
}
