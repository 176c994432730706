//! Echoes 32 bytes between two pinned processes with ringway-rpc, the raw connection, tonic and tarpc.
//!
//! The machine's speed drifts, so the contenders take turns in short rounds, and each ratio is the
//! median of the rounds' own. Rounds are grouped by the raw round trip before and after them, which
//! tells whether the two cores shared a cache. A last table shows how late timers fire beside a busy
//! connection.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use ringway::reactor::Reactor;
use ringway::{Connection, Listener};
use ringway_benches::{Result, quantile};
use ringway_rpc::{Client, Response, Router, Server, ServerOptions};
use tokio::runtime::Runtime;

use crate::echo::{Caller, call_in_turn};
use crate::server_process::{ServerProcess, wait_for_client};
use crate::{lateness, others, ours, runtime};

/// The numbers of calls in flight.
const DEPTHS: [u64; 3] = [1, 16, 128];
/// One contender's time in a round: long compared with a wake-up, and short compared with the drift.
const TURN: Duration = Duration::from_millis(10);
/// Between the raw round trips of near cores, about 150 ns, and far ones, about 460 ns.
const NEAR: Duration = Duration::from_nanos(280);

/// Makes `count` calls with `depth` of them in flight. The arguments are `depth` and `count`.
type Run<'a> = Box<dyn FnMut(u64, u64) -> Result + 'a>;

/// Prints each server's address, and serves until standard input ends. Idle servers sleep.
pub fn serve(core: usize) -> Result {
    let listener = Listener::bind("shm://")?;
    println!("{}", listener.local_addr());
    std::thread::spawn(move || {
        // The client connects once for a depth of 1, and once for the greater depths.
        for serve_raw in [ours::echo_singly, ours::echo_in_batches] {
            let conn = listener.accept().expect("the client connects");
            std::thread::spawn(move || serve_raw(conn));
        }
    });
    let router = Router::new().raw(ours::ECHO, |call, answer| answer.send(call.body()));
    let options = ServerOptions::default().reactor(Reactor::builder().cores([core]));
    let shm = Server::bind_with("shm://", router.clone(), &options)?;
    let tcp = Server::bind_with("tcp://127.0.0.1:0", router, &options)?;
    println!("{}\n{}", shm.local_addr(), tcp.local_addr());
    runtime()?.block_on(async {
        let echo = async |call: ringway_rpc::Call| Ok(Response::new(call.into_payload()));
        let router = ringway_rpc::tokio::Router::new()
            .raw(ours::ECHO, echo)
            .typed(lateness::MEASURE, async |()| Ok(lateness::measure().await));
        for address in ["shm://", "tcp://127.0.0.1:0"] {
            let server = ringway_rpc::tokio::Server::bind(address).await?;
            let listener = ringway::tokio::Listener::bind(address).await?;
            println!("{}\n{}", server.local_addr(), listener.local_addr());
            tokio::spawn(server.serve(router.clone()));
            tokio::spawn(lateness::serve_raw(listener));
        }
        println!("{}\n{}", others::serve_tonic().await?, others::serve_tarpc().await?);
        wait_for_client().await
    })
}

/// Runs `depth` futures, each of which makes one call at a time.
fn concurrently(runtime: &Runtime, caller: impl Caller) -> Run<'_> {
    Box::new(move |depth, count| {
        let lanes = (0..depth).map(|first| call_in_turn(caller.clone(), first, depth, count));
        runtime.block_on(try_join_all(lanes)).map(drop)
    })
}

/// Runs `depth` tasks that share `client`, each of which makes one call at a time.
fn in_tasks<'a>(runtime: &'a Runtime, client: &'a ringway_rpc::tokio::Client) -> Run<'a> {
    Box::new(|depth, count| runtime.block_on(ours::in_tasks(client, depth, count)))
}

/// Takes one turn, and returns the calls a second. `count` is adapted to fill the next turn.
fn rate(run: &mut Run<'_>, depth: u64, count: &mut u64) -> Result<f64> {
    // This untimed run wakes the server, and lets the previous contender's fall asleep.
    run(depth, *count / 8 + depth)?;
    let start = Instant::now();
    run(depth, *count)?;
    let rate = *count as f64 / start.elapsed().as_secs_f64();
    *count = ((rate * TURN.as_secs_f64()) as u64).max(4 * depth);
    Ok(rate)
}

fn report(names: &[&str], depth: u64, cores: &str, rounds: &[&Vec<f64>]) {
    let median = |of: &dyn Fn(&[f64]) -> f64| {
        quantile(&rounds.iter().map(|rates| of(rates)).collect::<Vec<_>>(), 0.5)
    };
    println!("\ndepth {depth}, {cores} cores, {} rounds", rounds.len());
    println!("{:<26}{:>12}{:>10}{:>16}", "", "calls/s", "ns/call", "rpc's rate over");
    for (index, name) in names.iter().enumerate() {
        let rate = median(&|rates| rates[index]);
        let ratio = median(&|rates| rates[1] / rates[index]);
        println!("{name:<26}{rate:>12.0}{:>10.0}{ratio:>16.2}", 1e9 / rate);
    }
    if depth == 1 {
        println!(
            "rpc's round trip is {:.2} times the raw one",
            median(&|rates| rates[0] / rates[1])
        );
    }
}

pub fn compare(rounds: usize, cores: [usize; 2]) -> Result {
    let (_server, addresses) = ServerProcess::start::<9>("unary", cores)?;
    let [raw, shm, tcp, tokio_shm, tokio_raw_shm, tokio_tcp, tokio_raw_tcp, tonic, tarpc] =
        &addresses;

    let runtime = runtime()?;
    let mut raw = [Connection::connect(raw)?, Connection::connect(raw)?];
    let blocking = |address| -> Result<Run<'_>> {
        let mut client = Client::connect(address)?;
        Ok(Box::new(move |depth, count| ours::rpc(&mut client, depth, count)))
    };
    let tokio_shm = runtime.block_on(ringway_rpc::tokio::Client::connect(tokio_shm))?;
    let tokio_tcp = runtime.block_on(ringway_rpc::tokio::Client::connect(tokio_tcp))?;
    let contenders: [(&str, Run<'_>); 8] = [
        (
            "raw connection, shm",
            Box::new(|depth, count| ours::raw(&mut raw[usize::from(depth > 1)], depth, count)),
        ),
        ("ringway-rpc, shm", blocking(shm)?),
        ("ringway-rpc, tcp", blocking(tcp)?),
        ("ringway-rpc, tokio, shm", concurrently(&runtime, tokio_shm.clone())),
        ("ringway-rpc, tasks, shm", in_tasks(&runtime, &tokio_shm)),
        ("ringway-rpc, tasks, tcp", in_tasks(&runtime, &tokio_tcp)),
        ("tonic, tcp", concurrently(&runtime, runtime.block_on(others::connect_tonic(tonic))?)),
        ("tarpc, tcp", concurrently(&runtime, runtime.block_on(others::connect_tarpc(tarpc))?)),
    ];
    let (names, mut runs): (Vec<_>, Vec<_>) = contenders.into_iter().unzip();
    for depth in DEPTHS {
        let mut counts = vec![4 * depth; runs.len()];
        let mut results = Vec::new();
        let is_near =
            |raw: &mut Run<'_>| Result::Ok(rate(raw, 1, &mut 2_000)? * NEAR.as_secs_f64() > 1.0);
        // The first two rounds only calibrate `counts`.
        for _ in 0..rounds + 2 {
            let before = is_near(&mut runs[0])?;
            let turns =
                runs.iter_mut().zip(&mut counts).map(|(run, count)| rate(run, depth, count));
            let rates = turns.collect::<Result<Vec<_>>>()?;
            results.push(([before, is_near(&mut runs[0])?], rates));
        }
        for (cores, near) in [("near", true), ("far", false)] {
            let alike = results[2..].iter().filter(|(state, _)| *state == [near; 2]);
            let alike: Vec<_> = alike.map(|(_, rates)| rates).collect();
            if !alike.is_empty() {
                report(&names, depth, cores, &alike);
            }
        }
    }
    drop(runs);
    let targets = [("shm", &tokio_shm, &tokio_raw_shm[..]), ("tcp", &tokio_tcp, tokio_raw_tcp)];
    runtime.block_on(lateness::report_all(targets))
}
