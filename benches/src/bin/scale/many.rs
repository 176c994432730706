//! What a thousand connections cost a server, when they are idle and when they are all busy.

use std::time::{Duration, Instant};

use ringway::{Config, Connection, Interest, Poller, TryRecv};
use ringway_benches::{Result, check};

use crate::harness::{LEN, SMALLEST_RING, TURN, Variant, compare, echo, message, ping_pong};
use crate::servers::{Server, Setup};

const MANY: usize = 1000;
/// The default of `Config::ring_size`.
const DEFAULT_RING: usize = 128 << 10;

fn connect(server: &Server, count: usize, ring_size: usize) -> Result<Vec<Connection>> {
    let config = Config::default().ring_size(ring_size);
    (0..count).map(|_| Ok(Connection::connect_with(&server.address, &config)?)).collect()
}

pub(crate) fn run_idle(setup: &Setup) -> Result {
    for kind in ["reactor", "poller"] {
        let empty = Server::start(setup, kind)?;
        let full = Server::start(setup, kind)?;
        let mut idle_conns = connect(&full, MANY, SMALLEST_RING)?;
        for conn in &mut idle_conns {
            echo(conn, 0)?;
        }
        let mut variants = [
            ("alone", ping_pong(&empty.address)?),
            ("among 1,000 idle", ping_pong(&full.address)?),
        ];
        compare(&format!("Round trip of one busy connection, on a {kind}"), TURN, &mut variants)?;
        drop(variants);
        // Two periods of the liveness check.
        let share = full.cpu_share(Duration::from_millis(2500))?;
        println!("  1,000 idle connections use {:.3}% of a core", 100.0 * share);
    }
    Ok(())
}

pub(crate) fn run_busy(setup: &Setup) -> Result {
    for ring_size in [SMALLEST_RING, DEFAULT_RING] {
        let few = Server::start(setup, "reactor")?;
        let many = Server::start(setup, "reactor")?;
        let kib_before = many.status_kib("VmRSS")?;
        let fds_before = many.fd_count()?;
        let mut variants = [
            ("10 connections", all_busy(connect(&few, 10, ring_size)?)?),
            ("1,000 connections", all_busy(connect(&many, MANY, ring_size)?)?),
        ];
        let title = format!("Time per echo with all connections busy, ring_size({ring_size})");
        compare(&title, 4 * TURN, &mut variants)?;
        // `variants` still holds the connections, so the server is measured with them open.
        let memory = (many.status_kib("VmRSS")? - kib_before) / MANY as f64;
        let fds = (many.fd_count()? - fds_before) / MANY as f64;
        println!("  each end has {memory:.1} KiB resident and {fds:.1} descriptors");
    }
    Ok(())
}

/// Keeps one message in flight on each connection.
fn all_busy(connections: Vec<Connection>) -> Result<Variant<'static>> {
    let mut poller = Poller::new()?;
    let mut events = Vec::new();
    let insert = |conn| poller.insert(conn, Interest::READABLE);
    let keys: Vec<_> = connections.into_iter().map(insert).collect();
    Ok(Box::new(move |time| {
        let start = Instant::now();
        let mut count = 0;
        let mut in_flight = keys.len();
        for &key in &keys {
            poller.get_mut::<Connection>(key).ok_or("lost")?.send(&message(key.index() as u64))?;
        }
        while in_flight > 0 {
            poller.wait(&mut events, None)?;
            let has_time_left = start.elapsed() < time;
            for key in events.iter().map(|event| event.key) {
                let conn = poller.get_mut::<Connection>(key).ok_or("lost")?;
                let (mut tx, mut rx) = conn.split();
                let TryRecv::Message(answer) = rx.try_recv_ref()? else {
                    return Err("no answer".into());
                };
                check(&answer, LEN, key.index() as u64);
                count += 1;
                if has_time_left {
                    tx.send(&answer)?;
                } else {
                    in_flight -= 1;
                }
            }
        }
        Ok(start.elapsed().as_nanos() as f64 / f64::from(count))
    }))
}
