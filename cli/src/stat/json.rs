//! The output for programs. Keys are only ever added.

use ringway::Error;
use ringway::monitor::{ListenerSnapshot, PoolSnapshot};
use serde_json::{Value, json};

use super::sample::{ConnectionSample, Rates, Sample};

pub(super) fn list(samples: &[Sample<'_>], failures: &[(u32, Error)]) -> Value {
    let unanswered =
        failures.iter().map(|(pid, error)| json!({ "pid": pid, "error": error.to_string() }));
    json!({
        "processes": Value::from_iter(samples.iter().map(summary)),
        "unanswered": Value::from_iter(unanswered),
    })
}

pub(super) fn process(sample: &Sample<'_>) -> Value {
    let mut process = summary(sample);
    process["listeners"] = sample.snapshot.listeners.iter().map(listener).collect();
    process["connections"] = sample.connections.iter().map(connection).collect();
    process["pools"] = sample.snapshot.pools.iter().map(pool).collect();
    process
}

fn summary(sample: &Sample<'_>) -> Value {
    let process = sample.snapshot;
    json!({
        "pid": process.pid,
        "uid": process.uid,
        "program": process.program,
        "version": process.version,
        "listener_count": process.listeners.len(),
        "connection_count": process.connections.len(),
        "omitted": process.omitted,
        "seconds": sample.interval.map(|interval| interval.as_secs_f64()),
        "per_second": sample.rates().map(rates),
        "backlog_bytes": sample.backlog_bytes(),
        "memory_bytes": process.memory_bytes(),
    })
}

fn rates(rates: Rates) -> Value {
    json!({
        "messages_sent": rates.messages_sent,
        "bytes_sent": rates.bytes_sent,
        "messages_received": rates.messages_received,
        "bytes_received": rates.bytes_received,
        "stalls": rates.stalls,
        "sleeps": rates.sleeps,
    })
}

fn listener(listener: &ListenerSnapshot) -> Value {
    json!({
        "address": listener.address,
        "waiting_requests": listener.health.waiting_requests,
        "longest_wait_seconds": listener.health.longest_wait.as_secs_f64(),
    })
}

fn connection(sample: &ConnectionSample<'_>) -> Value {
    let conn = sample.snapshot;
    let credentials = conn
        .peer_credentials
        .map(|peer| json!({ "pid": peer.pid, "uid": peer.uid, "gid": peer.gid }));
    json!({
        "id": conn.id,
        "age_seconds": conn.age.as_secs_f64(),
        "backend": conn.backend,
        "local": conn.local_addr,
        "peer": conn.peer_addr,
        "peer_credentials": credentials,
        "passed_over": conn.passed_over,
        "failed": conn.has_failed,
        "pool": conn.pool_id,
        "memory_bytes": sample.memory_bytes,
        "per_second": sample.rates.map(rates),
        "stats": {
            "messages_sent": conn.stats.messages_sent,
            "bytes_sent": conn.stats.bytes_sent,
            "messages_received": conn.stats.messages_received,
            "bytes_received": conn.stats.bytes_received,
            "copies": conn.stats.copies,
            "doorbells": conn.stats.doorbells,
            "send_completions": conn.stats.send_completions,
            "stalls": conn.stats.stalls,
            "sleeps": conn.stats.sleeps,
            "backlog_bytes": conn.stats.backlog_bytes,
            "buffers_in_flight": conn.stats.buffers_in_flight,
            "ring_bytes": conn.stats.ring_bytes,
        },
    })
}

fn pool(pool: &PoolSnapshot) -> Value {
    json!({
        "id": pool.id,
        "shared": pool.is_shared,
        "limit_bytes": pool.limit_bytes,
        "reserved_bytes": pool.stats.reserved_bytes,
        "used_bytes": pool.stats.used_bytes,
        "growths": pool.stats.growths,
        "registrations": pool.stats.registrations,
    })
}
