//! The output for people.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use ringway::monitor::ConnectionSnapshot;

use super::sample::{ConnectionSample, Rates, Sample};
use crate::bench::report::{nanos, scaled};
use crate::text::{bytes, escape, ranges, table};

pub(super) fn write_list(out: &mut impl Write, samples: &[Sample<'_>]) -> io::Result<()> {
    if samples.is_empty() {
        return Ok(());
    }
    let header = [
        "PID",
        "USER",
        "PROGRAM",
        "LISTENERS",
        "CONNECTIONS",
        "TX MSG/S",
        "TX",
        "RX MSG/S",
        "RX",
        "BACKLOG",
        "MEMORY",
    ];
    let rows = samples.iter().map(|sample| {
        let process = sample.snapshot;
        let [sent, bytes_sent, received, bytes_received, ..] = rate_cells(sample.rates());
        [
            process.pid.to_string(),
            process.uid.to_string(),
            process.program.clone(),
            process.listeners.len().to_string(),
            process.connections.len().to_string(),
            sent,
            bytes_sent,
            received,
            bytes_received,
            bytes(sample.backlog_bytes()),
            bytes(process.memory_bytes()),
        ]
    });
    table(out, header, rows)
}

/// With `top`, shows only that many connections, the busiest first.
pub(super) fn write_process(
    out: &mut impl Write,
    sample: &Sample<'_>,
    top: Option<usize>,
) -> io::Result<()> {
    let process = sample.snapshot;
    writeln!(
        out,
        "{} (process {}, user {}, Ringway {}): {}, {}, {} in rings and pools",
        escape(&process.program),
        process.pid,
        process.uid,
        escape(&process.version),
        count(process.listeners.len(), "listener"),
        count(process.connections.len(), "connection"),
        bytes(process.memory_bytes()),
    )?;
    if process.omitted > 0 {
        writeln!(
            out,
            "{} more listeners, connections and pools did not fit in its answer",
            process.omitted
        )?;
    }
    write_listeners(out, sample)?;
    write_connections(out, sample, top)?;
    write_pools(out, sample)
}

fn write_listeners(out: &mut impl Write, sample: &Sample<'_>) -> io::Result<()> {
    if sample.snapshot.listeners.is_empty() {
        return Ok(());
    }
    let rows = sample.snapshot.listeners.iter().map(|listener| {
        let waiting = listener.health.waiting_requests;
        let longest = if waiting == 0 { "-".into() } else { time(listener.health.longest_wait) };
        [listener.address.clone(), waiting.to_string(), longest]
    });
    writeln!(out)?;
    table(out, ["LISTENER", "WAITING", "LONGEST WAIT"], rows)
}

fn write_connections(
    out: &mut impl Write,
    sample: &Sample<'_>,
    top: Option<usize>,
) -> io::Result<()> {
    if sample.connections.is_empty() {
        return Ok(());
    }
    let mut shown: Vec<_> = sample.connections.iter().collect();
    if let Some(top) = top {
        let traffic = |conn: &ConnectionSample<'_>| {
            conn.rates.map_or(0.0, |rates| rates.bytes_sent + rates.bytes_received)
        };
        let backlog = |conn: &ConnectionSample<'_>| conn.snapshot.stats.backlog_bytes;
        shown.sort_by(|a, b| traffic(b).total_cmp(&traffic(a)).then(backlog(b).cmp(&backlog(a))));
        shown.truncate(top);
    }
    let header = [
        "ID", "PEER", "BACK END", "AGE", "TX MSG/S", "TX", "RX MSG/S", "RX", "BACKLOG", "STALLS/S",
        "SLEEPS/S", "MEMORY",
    ];
    writeln!(out)?;
    table(out, header, shown.iter().map(|conn| connection_row(conn)))?;
    let hidden = sample.connections.len() - shown.len();
    if hidden > 0 {
        writeln!(out, "and {hidden} more; --top sets how many are shown")?;
    }
    write_passed_over(out, &shown)
}

fn connection_row(conn: &ConnectionSample<'_>) -> [String; 12] {
    let [sent, bytes_sent, received, bytes_received, stalls, sleeps] = rate_cells(conn.rates);
    [
        conn.snapshot.id.to_string(),
        peer(conn.snapshot),
        conn.snapshot.backend.clone(),
        time(conn.snapshot.age),
        sent,
        bytes_sent,
        received,
        bytes_received,
        bytes(conn.snapshot.stats.backlog_bytes),
        stalls,
        sleeps,
        bytes(conn.memory_bytes),
    ]
}

/// On shared memory every peer has the listener's address, so the process tells them apart.
fn peer(conn: &ConnectionSnapshot) -> String {
    let mut notes = Vec::new();
    if let Some(peer) = conn.peer_credentials {
        notes.push(peer.pid.map_or(format!("user {}", peer.uid), |pid| format!("pid {pid}")));
    }
    if conn.has_failed {
        notes.push("failed".into());
    }
    if notes.is_empty() {
        return conn.peer_addr.clone();
    }
    format!("{} ({})", conn.peer_addr, notes.join(", "))
}

/// Writes each reason once, with the connections that it applies to.
fn write_passed_over(out: &mut impl Write, shown: &[&ConnectionSample<'_>]) -> io::Result<()> {
    let mut ids_by_reason = BTreeMap::<_, Vec<_>>::new();
    for conn in shown {
        for reason in &conn.snapshot.passed_over {
            // `ranges` adds 1 to an id.
            let id = usize::try_from(conn.snapshot.id).unwrap_or(usize::MAX).min(usize::MAX - 1);
            ids_by_reason.entry(reason).or_default().push(id);
        }
    }
    for (reason, mut ids) in ids_by_reason {
        ids.sort_unstable();
        writeln!(out, "ID {}: {}", ranges(&ids), escape(reason))?;
    }
    Ok(())
}

fn write_pools(out: &mut impl Write, sample: &Sample<'_>) -> io::Result<()> {
    if sample.other_pools.is_empty() {
        return Ok(());
    }
    let rows = sample.other_pools.iter().map(|(pool, connection_count)| {
        [
            pool.id.to_string(),
            if pool.is_shared { "shared" } else { "private" }.into(),
            connection_count.to_string(),
            bytes(pool.stats.used_bytes),
            bytes(pool.limit_bytes),
            bytes(pool.stats.reserved_bytes),
        ]
    });
    writeln!(out)?;
    table(out, ["POOL", "KIND", "CONNECTIONS", "IN USE", "LIMIT", "MEMORY"], rows)
}

/// In the order of the fields of `Rates`.
fn rate_cells(rates: Option<Rates>) -> [String; 6] {
    let Some(rates) = rates else { return ["-"; 6].map(String::from) };
    let cell = |rate: f64, unit: &str| match rate {
        0.0 => "0".into(),
        _ => scaled(rate, unit).trim_end().into(),
    };
    [
        cell(rates.messages_sent, ""),
        cell(rates.bytes_sent, "B/s"),
        cell(rates.messages_received, ""),
        cell(rates.bytes_received, "B/s"),
        cell(rates.stalls, ""),
        cell(rates.sleeps, ""),
    ]
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn time(time: Duration) -> String {
    match time.as_secs() {
        0..120 => nanos(time.as_nanos() as f64),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}
