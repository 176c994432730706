//! The test's own process: it starts the workers, stops and kills them, and checks their reports.

use std::time::Instant;

use fastrand::Rng;
use ringway_tests::{Peer, Target, is_full_run, run_time, scenario, seed};

use super::plan::{Plan, random_time};
use super::report::{self, Report};
use super::worker;

/// Runs rounds with the seeds from `RINGWAY_TEST_SEED` upwards, so the seed of a round that has failed
/// makes it the first.
#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn mixed_traffic_keeps_the_contract_through_shortages_stops_and_kills(t: &Target) {
    let rounds = match (is_full_run(), t.is_rdma()) {
        (true, _) => t.scale(5000) as u64,
        (false, true) => 8,
        (false, false) => 60,
    };
    let start = Instant::now();
    let is_over = |round| run_time().map_or(round == rounds, |time| start.elapsed() >= time);
    let mut supervisor = Supervisor { t, workers: [None, None], totals: Totals::default() };
    for round in (0..).take_while(|&round| !is_over(round)) {
        supervisor.run_round(&Plan::new(t, seed().wrapping_add(round)));
    }
    eprintln!("{:?}: {:?}", t.kind, supervisor.totals);
    assert!(supervisor.totals.messages > 0);
}

#[derive(Debug, Default)]
struct Totals {
    connections: usize,
    messages: u64,
    /// Calls that failed for a shortage, and were made again.
    shortages: u64,
    stops: u64,
    kills: u64,
}

struct Supervisor<'a> {
    t: &'a Target,
    /// The worker that listens, and the worker that connects. Each lasts until it is killed.
    workers: [Option<Peer>; 2],
    totals: Totals,
}

impl Supervisor<'_> {
    fn run_round(&mut self, plan: &Plan) {
        let workers = std::mem::take(&mut self.workers);
        let workers = workers.map(|worker| worker.unwrap_or_else(|| worker::start(self.t)));
        workers[0].send_line(format_args!("{} {}", plan.seed, worker::LISTEN));
        workers[1].send_line(format_args!("{} {}", plan.seed, workers[0].recv_line()));
        for worker in &workers {
            assert_eq!(worker.recv_line(), worker::CONNECTED);
        }

        let mut rng = Rng::with_seed(plan.seed);
        for _ in 0..rng.u32(..4) {
            let worker = &workers[rng.usize(..2)];
            std::thread::sleep(random_time(self.t, &mut rng, 10));
            worker.stop();
            std::thread::sleep(random_time(self.t, &mut rng, 20));
            worker.resume();
            self.totals.stops += 1;
        }

        let mut reports = vec![[None, None]; plan.connections.len()];
        let mut collect = |worker: &Peer, side: usize, count: usize| {
            for _ in 0..count {
                let (connection, report) = Report::decode(&worker.recv_line());
                self.totals.messages += report.received;
                self.totals.shortages += report.shortages;
                reports[connection][side] = Some(report);
            }
        };
        let mut workers = workers.map(Some);
        if let Some(side) = plan.victim {
            let victim = workers[side].take().unwrap();
            // Some of the victim's connections end before the kill. The first connection never
            // ends.
            collect(&victim, side, rng.usize(..plan.connections.len()));
            std::thread::sleep(random_time(self.t, &mut rng, 10));
            victim.kill();
            self.totals.kills += 1;
        }
        for (side, worker) in workers.iter().enumerate() {
            if let Some(worker) = worker {
                collect(worker, side, plan.connections.len());
            }
        }
        for (connection, reports) in reports.iter().enumerate() {
            report::check_reports(plan, connection, reports);
        }
        self.totals.connections += reports.len();
        self.workers = workers;
    }
}
