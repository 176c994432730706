//! What event loops and many connections cost.
//!
//! `cargo run --release -p ringway-benches --bin scale -- [loops|idle|rate|pool] [ADDRESS]`
//!
//! This process is the client on one core, and each server is a process on another. The distance
//! between two cores can change within seconds, so rivals take short turns, and each ratio is the
//! median of the ratios within a round.

mod pool;
mod servers;

use std::time::{Duration, Instant};

use ringway::{Config, Connection, Interest, Poller, TryRecv};
use ringway_benches::{Result, check, fill, pin, quantile, two_cores};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use servers::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const LEN: usize = 64;
const CROWD: usize = 1000;
const SMALLEST_RING: usize = 4096;
const ROUNDS: usize = 41;
const TURN: Duration = Duration::from_millis(8);
/// Lets the last rival's server fall asleep, and this one's wake up.
const WARM_UP: Duration = Duration::from_millis(2);

/// Works for about the given time, and returns the nanoseconds per message and answer.
type Rival<'a> = Box<dyn FnMut(Duration) -> Result<f64> + 'a>;

type Part = fn(&Bench) -> Result;

struct Bench {
    address: String,
    server_core: usize,
}

fn main() -> Result {
    let limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit })?;
    let args: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, kind, address, core] = &args[..]
        && flag == "--serve"
    {
        return servers::serve(kind, address, core.parse()?);
    }
    let (addresses, chosen): (Vec<_>, Vec<_>) = args.iter().partition(|arg| arg.contains("://"));
    let parts: [(_, Part); 4] =
        [("loops", loops), ("idle", idle), ("rate", rate), ("pool", pool::shared)];
    if let Some(unknown) = chosen.iter().find(|arg| parts.iter().all(|(name, _)| name != *arg)) {
        return Err(
            format!("no part is called {unknown}; there are loops, idle, rate and pool").into()
        );
    }
    let [client_core, server_core] = two_cores()?;
    let address = addresses.first().map_or("shm://", |address| address).into();
    let bench = Bench { address, server_core };
    pin(client_core)?;
    let wanted = |name: &str| chosen.is_empty() || chosen.iter().any(|arg| *arg == name);
    parts.iter().filter(|(name, _)| wanted(name)).try_for_each(|(_, part)| part(&bench))
}

impl Bench {
    fn server(&self, kind: &str) -> Result<Server> {
        Server::start(kind, &self.address, self.server_core)
    }
}

fn connect(server: &Server, count: usize, ring_size: usize) -> Result<Vec<Connection>> {
    let config = Config::default().ring_size(ring_size);
    (0..count).map(|_| Ok(Connection::connect_with(&server.address, &config)?)).collect()
}

fn in_a_task(task: impl Future<Output = Result> + Send + 'static) -> Result {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(runtime.spawn(task))?
}

/// Repeats a block for a time, and gives the nanoseconds that each repeat took.
macro_rules! timed {
    ($time:expr, |$serial:ident| $body:block) => {{
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < $time {
            for $serial in count..count + 64 $body
            count += 64;
        }
        start.elapsed().as_nanos() as f64 / count as f64
    }};
}

fn message(serial: u64) -> [u8; LEN] {
    let mut message = [0; LEN];
    fill(&mut message, serial);
    message
}

fn ping_pong(server: &Server) -> Result<Rival<'static>> {
    let mut conn = Connection::connect(&server.address)?;
    Ok(Box::new(move |time| {
        Ok(timed!(time, |serial| {
            conn.send(&message(serial))?;
            check(&conn.recv_ref()?.ok_or("closed")?, LEN, serial);
        }))
    }))
}

/// Prints each rival's time, and its ratio to the first.
fn race(title: &str, turn: Duration, mut rivals: Vec<(&str, Rival<'_>)>) -> Result {
    let mut times = vec![Vec::new(); rivals.len()];
    for _ in 0..ROUNDS {
        for ((_, rival), times) in rivals.iter_mut().zip(&mut times) {
            rival(WARM_UP.max(turn / 4))?;
            times.push(rival(turn)?);
        }
    }
    println!("{title}");
    for ((name, _), own) in rivals.iter().zip(&times) {
        let ratios: Vec<_> = own.iter().zip(&times[0]).map(|(own, first)| own / first).collect();
        let [low, ratio, high] = [0.25, 0.5, 0.75].map(|share| quantile(&ratios, share));
        let time = quantile(own, 0.5);
        println!("  {name:<22} {time:>8.0} ns  x {ratio:.2}  (quartiles {low:.2} to {high:.2})");
    }
    Ok(())
}

fn loops(bench: &Bench) -> Result {
    let kinds = ["direct", "reactor", "poller"];
    let servers = kinds.iter().map(|kind| bench.server(kind)).collect::<Result<Vec<_>>>()?;
    let rivals = kinds.into_iter().zip(&servers).map(|(kind, at)| Ok((kind, ping_pong(at)?)));
    race("Round trip, by the server's loop", TURN, rivals.collect::<Result<_>>()?)?;

    let (ours, theirs) = (bench.server("tokio")?, bench.server("unix")?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut conn = Some(runtime.block_on(ringway::tokio::Connection::connect(&ours.address))?);
    let mut stream = Some(runtime.block_on(tokio::net::UnixStream::connect(&theirs.address))?);
    let over_ringway = |time| {
        let mut own = conn.take().ok_or("lost")?;
        let (own, nanos) = runtime.block_on(runtime.spawn(async move {
            let nanos = timed!(time, |serial| {
                own.send(&message(serial)).await?;
                check(&own.recv_ref().await?.ok_or("closed")?, LEN, serial);
            });
            Result::Ok((own, nanos))
        }))??;
        conn = Some(own);
        Ok(nanos)
    };
    let over_unix = |time| {
        let mut own = stream.take().ok_or("lost")?;
        let (own, nanos) = runtime.block_on(runtime.spawn(async move {
            let mut answer = [0; LEN];
            let nanos = timed!(time, |serial| {
                own.write_all(&message(serial)).await?;
                own.read_exact(&mut answer).await?;
                check(&answer, LEN, serial);
            });
            Result::Ok((own, nanos))
        }))??;
        stream = Some(own);
        Ok(nanos)
    };
    let rivals: Vec<(_, Rival<'_>)> =
        vec![("UnixStream", Box::new(over_unix)), ("ringway::tokio", Box::new(over_ringway))];
    race("Round trip, with tokio at both ends", TURN, rivals)
}

fn idle(bench: &Bench) -> Result {
    for kind in ["reactor", "poller"] {
        let (alone, crowded) = (bench.server(kind)?, bench.server(kind)?);
        let mut crowd = connect(&crowded, CROWD, SMALLEST_RING)?;
        for conn in &mut crowd {
            conn.send(&message(0))?;
            check(&conn.recv_ref()?.ok_or("closed")?, LEN, 0);
        }
        let rivals =
            vec![("alone", ping_pong(&alone)?), ("among 1,000 idle", ping_pong(&crowded)?)];
        race(&format!("Round trip of one busy connection, on a {kind}"), TURN, rivals)?;
        // Two periods of the liveness check.
        let share = crowded.load(Duration::from_millis(2500))?;
        println!("  1,000 idle connections use {:.3}% of a core", 100.0 * share);
    }
    Ok(())
}

/// Keeps one message in flight on each connection.
fn all_at_once(connections: Vec<Connection>) -> Result<Rival<'static>> {
    let (mut poller, mut found) = (Poller::new()?, Vec::new());
    let insert = |conn| poller.insert(conn, Interest::READABLE);
    let keys: Vec<_> = connections.into_iter().map(insert).collect();
    Ok(Box::new(move |time| {
        let (start, mut count, mut in_flight) = (Instant::now(), 0, keys.len());
        for &key in &keys {
            poller.get_mut::<Connection>(key).ok_or("lost")?.send(&message(key.index() as u64))?;
        }
        while in_flight > 0 {
            poller.wait(&mut found, None)?;
            let goes_on = start.elapsed() < time;
            for key in found.iter().map(|found| found.key) {
                let conn = poller.get_mut::<Connection>(key).ok_or("lost")?;
                let (mut tx, mut rx) = conn.split();
                let TryRecv::Message(answer) = rx.try_recv_ref()? else { Err("no answer")? };
                check(&answer, LEN, key.index() as u64);
                count += 1;
                if goes_on { tx.send(&answer)? } else { in_flight -= 1 }
            }
        }
        Ok(start.elapsed().as_nanos() as f64 / f64::from(count))
    }))
}

fn rate(bench: &Bench) -> Result {
    for ring_size in [SMALLEST_RING, 128 << 10] {
        let (few, many) = (bench.server("reactor")?, bench.server("reactor")?);
        let before = (many.resident_kib()?, many.descriptors()?);
        let mut rivals = vec![("10 connections", all_at_once(connect(&few, 10, ring_size)?)?)];
        rivals.push(("1,000 connections", all_at_once(connect(&many, CROWD, ring_size)?)?));
        // Kept, so that the server is measured with its connections open.
        let lent = rivals.iter_mut().map(|(name, rival)| (*name, Box::new(rival) as Rival<'_>));
        let title = format!("Time per echo with all connections busy, ring_size({ring_size})");
        race(&title, 4 * TURN, lent.collect())?;
        let memory = (many.resident_kib()? - before.0) / CROWD as f64;
        let descriptors = (many.descriptors()? - before.1) / CROWD as f64;
        println!("  each end has {memory:.1} KiB resident and {descriptors:.1} descriptors");
    }
    Ok(())
}
