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

/// A handle to a server's counters, from `Server::stats`. Each method reads the present value. It is cheap to
/// clone, and does not keep the server running.
#[derive(Clone)]
pub struct ServerStats(pub(crate) Arc<ServerState>);

impl ServerStats {
    /// Connections that are open.
    pub fn connections(&self) -> u64 {
        lock(&self.0.counters.connections).open.len() as u64
    }

    /// Clients that were refused, by the hook or for overload.
    pub fn refused_connections(&self) -> u64 {
        self.0.counters.refused_connections.load(Relaxed)
    }

    /// Calls that have arrived, of every kind.
    pub fn calls(&self) -> u64 {
        let connections = lock(&self.0.counters.connections);
        let of_open: u64 = connections.open.values().map(|count| count.0.load(Relaxed)).sum();
        connections.calls_of_closed + of_open
    }

    /// Calls that were answered with an error, the overloaded ones included.
    pub fn failed_calls(&self) -> u64 {
        self.0.counters.failed_calls.load(Relaxed)
    }

    /// Calls that the server itself refused as [`Overloaded`](crate::ErrorKind::Overloaded).
    pub fn overloaded_calls(&self) -> u64 {
        self.0.counters.overloaded_calls.load(Relaxed)
    }

    /// Calls that have been read, and wait for their turn.
    pub fn waiting_calls(&self) -> u64 {
        self.0.counters.waiting_calls.load(Relaxed)
    }

    /// Calls without streams that are in tasks or responders.
    pub fn pending_calls(&self) -> u64 {
        self.0.load.total.calls.load(Relaxed) as u64
    }

    /// What those calls and the streams count towards [`max_total_bytes`](crate::ServerOptions::max_total_bytes).
    pub fn pending_bytes(&self) -> u64 {
        let total = &self.0.load.total;
        (total.bytes.load(Relaxed) + total.stream_bytes.load(Relaxed)) as u64
    }

    /// Calls with streams that are open.
    pub fn streams(&self) -> u64 {
        self.0.load.total.streams.load(Relaxed) as u64
    }
}

impl fmt::Debug for ServerStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerStats")
            .field("connections", &self.connections())
            .field("refused_connections", &self.refused_connections())
            .field("calls", &self.calls())
            .field("failed_calls", &self.failed_calls())
            .field("overloaded_calls", &self.overloaded_calls())
            .field("waiting_calls", &self.waiting_calls())
            .field("pending_calls", &self.pending_calls())
            .field("pending_bytes", &self.pending_bytes())
            .field("streams", &self.streams())
            .finish()
    }
}
