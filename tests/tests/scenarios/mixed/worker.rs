//! One of the two processes: it makes a round's connections, gives each a thread, and meanwhile has
//! its own resources run out.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Instant;

use fastrand::Rng;
use ringway::{Connection, Pool};
use ringway_tests::{Peer, Target, time_limit};

use super::end::{Receiving, Sending, last_shortage};
use super::plan::{EndPlan, Plan, Style, random_time};
use super::report::Report;
use super::shortage::{self, Shortage};
use super::{blocking, polled, reactor, tasks};

/// The supervisor starts a round with a line: the seed, and then this word or the address to
/// connect to.
pub(super) const LISTEN: &str = "listen";
pub(super) const CONNECTED: &str = "connected";

pub(super) fn start(t: &Target) -> Peer {
    let launch = t.peer().one_heap();
    launch.nofile(shortage::DESCRIPTORS).memlock(shortage::LOCKED_BYTES).spawn(work)
}

fn work(t: &Target) {
    let _limit = shortage::limit_address_space();
    loop {
        let order = t.recv_line();
        let (seed, address) = order.split_once(' ').unwrap();
        let plan = Plan::new(t, seed.parse().unwrap());
        let side = usize::from(address != LISTEN);
        exit_on_panic(&plan, side);

        let shared_pool = Plan::shared_pool();
        let configs = plan.connections.iter().map(|ends| ends[side].config(&shared_pool));
        let conns: ringway::Result<Vec<_>> = if address == LISTEN {
            let listener = t.listen();
            t.send_line(listener.local_addr());
            configs.map(|config| listener.request()?.config(&config).accept()).collect()
        } else {
            configs.map(|config| Connection::connect_with(address, &config)).collect()
        };
        run_round(t, &plan, side, conns.unwrap());
    }
}

/// Makes any panic abort the process. A reactor would otherwise catch it and end only one
/// connection, and a backtrace needs resources that may have run out.
fn exit_on_panic(plan: &Plan, side: usize) {
    let plan = plan.clone();
    std::panic::set_hook(Box::new(move |panic| {
        let name = thread::current().name().unwrap_or_default().to_owned();
        eprintln!("RINGWAY_TEST_SEED={}, side {side}, thread {name:?} {panic}", plan.seed);
        eprintln!("victim: {:?}", plan.victim);
        for (number, ends) in plan.connections.iter().enumerate() {
            eprintln!("connection {number}: {ends:?}");
        }
        std::process::abort();
    }));
}

fn run_round(t: &Target, plan: &Plan, side: usize, conns: Vec<Connection>) {
    let pools: Vec<Pool> = conns.iter().map(|conn| conn.pool().clone()).collect();
    let mut running: Vec<usize> = (0..conns.len()).collect();
    // Threads and event loops are made before anything runs out.
    let start = Arc::new(Barrier::new(conns.len() + 1));
    let (reports, reported) = mpsc::channel();
    thread::scope(|scope| {
        for (number, conn) in conns.into_iter().enumerate() {
            let ends = &plan.connections[number];
            let start = start.clone();
            let reports = reports.clone();
            let run = move || {
                let report = run_end(conn, &ends[side], &ends[1 - side], start);
                reports.send((number, report)).unwrap();
            };
            let thread = thread::Builder::new().name(format!("connection {number}"));
            thread.spawn_scoped(scope, run).unwrap();
        }
        start.wait();
        t.send_line(CONNECTED);

        let mut rng = Rng::with_seed(plan.seed ^ side as u64).fork();
        let began = Instant::now();
        let mut shortage = None;
        while !running.is_empty() {
            // This fails before the watchdog does, and can say which connections hang.
            assert!(
                began.elapsed() < time_limit() / 2,
                "the connections {running:?} hang; {}",
                last_shortage()
            );
            // Turns with a shortage alternate with turns without one.
            if shortage.is_some() {
                shortage = None;
            } else {
                if rng.bool() {
                    pools[rng.usize(..pools.len())].trim();
                }
                shortage = Some(Shortage::begin(&mut rng));
            }
            match reported.recv_timeout(random_time(t, &mut rng, 5)) {
                Ok((number, report)) => {
                    running.retain(|&other| other != number);
                    t.send_line(report.encode(number));
                }
                Err(error) => assert_eq!(error, RecvTimeoutError::Timeout),
            }
        }
    });
}

fn run_end(conn: Connection, own: &EndPlan, peer: &EndPlan, start: Arc<Barrier>) -> Report {
    let output = Sending::new(own);
    let input = Receiving::new(own, peer);
    match own.style {
        Style::Blocking => blocking::run(conn, output, input, &start),
        Style::Poller => polled::run(conn, output, input, &start),
        Style::Reactor => reactor::run(conn, output, input, peer, start),
        Style::Tokio => tasks::run(conn, output, input, &start),
    }
}
