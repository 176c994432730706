//! A server's counters. They publish no other data, so every access is `Relaxed`.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::state::ServerState;
use crate::lock;

#[derive(Default)]
pub(super) struct Counters {
    connections: Mutex<Connections>,
    pub(super) refused_connections: AtomicU64,
    pub(super) failed_calls: AtomicU64,
    pub(super) overloaded_calls: AtomicU64,
    pub(super) waiting_calls: AtomicU64,
}

#[derive(Default)]
struct Connections {
    /// By the connection's id.
    open: HashMap<u64, Arc<CallCount>>,
    calls_of_closed: u64,
}

/// The calls of one connection. Each has its own cache line and one writer, so counting costs next to nothing.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct CallCount(AtomicU64);

impl CallCount {
    #[inline]
    pub(super) fn add_call(&self) {
        self.0.store(self.0.load(Relaxed) + 1, Relaxed);
    }
}

impl Counters {
    pub(super) fn add_connection(&self, id: u64) -> Arc<CallCount> {
        lock(&self.connections).open.entry(id).or_default().clone()
    }

    pub(super) fn remove_connection(&self, id: u64) {
        let mut connections = lock(&self.connections);
        if let Some(count) = connections.open.remove(&id) {
            connections.calls_of_closed += count.0.load(Relaxed);
        }
    }
}

/// A server's counters at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStats {
    /// Connections that are open.
    pub connections: u64,
    /// Clients that were refused, by the hook or for overload.
    pub refused_connections: u64,
    /// Calls that have arrived, of every kind.
    pub calls: u64,
    /// Calls that were answered with an error, the overloaded ones included.
    pub failed_calls: u64,
    /// Calls that the server itself refused as [`Overloaded`](crate::ErrorKind::Overloaded).
    pub overloaded_calls: u64,
    /// Calls that have been read, and wait for their turn.
    pub waiting_calls: u64,
    /// Calls without streams that are in tasks or responders.
    pub pending_calls: u64,
    /// What those calls and the streams count towards [`max_total_bytes`](crate::ServerOptions::max_total_bytes).
    pub pending_bytes: u64,
    /// Calls with streams that are open.
    pub streams: u64,
}

/// Reads a server's counters from any thread or task. It is cheap to clone, and does not keep the server
/// running.
#[derive(Clone)]
pub struct Monitor(pub(crate) Arc<ServerState>);

impl Monitor {
    /// The counters now.
    pub fn stats(&self) -> ServerStats {
        let counters = &self.0.counters;
        let total = &self.0.load.total;
        let connections = lock(&counters.connections);
        let calls_of_open: u64 = connections.open.values().map(|count| count.0.load(Relaxed)).sum();
        ServerStats {
            connections: connections.open.len() as u64,
            refused_connections: counters.refused_connections.load(Relaxed),
            calls: connections.calls_of_closed + calls_of_open,
            failed_calls: counters.failed_calls.load(Relaxed),
            overloaded_calls: counters.overloaded_calls.load(Relaxed),
            waiting_calls: counters.waiting_calls.load(Relaxed),
            pending_calls: total.calls.load(Relaxed) as u64,
            pending_bytes: (total.bytes.load(Relaxed) + total.stream_bytes.load(Relaxed)) as u64,
            streams: total.streams.load(Relaxed) as u64,
        }
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
