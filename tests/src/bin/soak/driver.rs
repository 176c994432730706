//! The first process: it chooses the rounds, kills its peers, and prints the counts.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringway_tests::certificates::Certificates;
use ringway_tests::traffic::Sizes;

use crate::options::Options;
use crate::peer::{Control, Peer};
use crate::round::{Round, WORKLOADS};
use crate::side::{Counts, Setup, Side};
use crate::watch::{self, LeakCheck};
use crate::{DONE, Outcome};

const REPORT: Duration = Duration::from_secs(30);
/// The longest that a workload runs before its kill: enough to fill every window. RDMA may be emulated.
const KILL_DELAY: Duration = Duration::from_millis(30);
const RDMA_KILL_DELAY: Duration = Duration::from_millis(200);

/// What this process has seen of one workload.
#[derive(Default)]
struct Tally {
    rounds: u64,
    kills: u64,
    counts: Counts,
    slowest_error: Duration,
}

struct Driver<'a> {
    options: &'a Options,
    setup: &'a Setup,
    rng: Rng,
    tallies: [Tally; WORKLOADS.len()],
    start: Instant,
    reported: Instant,
}

pub(crate) fn drive(options: &Options) -> Outcome {
    println!("soaking {} with --seed {}", options.address, options.seed);
    let certificates = Certificates::generate();
    let setup = &Setup::new(options, &certificates)?;
    let (rng, start) = (Rng::with_seed(options.seed), Instant::now());
    let tallies = Default::default();
    let mut driver = Driver { options, setup, rng, tallies, start, reported: start };

    let mut peer = Peer::spawn(&certificates)?;
    let leak_check = driver.run_rounds(&peer);
    peer.control.send(DONE);
    if !peer.child.wait()?.success() {
        return Err("the second process failed".into());
    }
    // `peer.control` stays open until the leak check, as it was open at the end of the warm-up.
    let mut next = None;
    for left in (0..options.kills).rev() {
        let victim = next.take().map_or_else(|| Peer::spawn(&certificates), Ok)?;
        // It starts up during this round.
        next = (left > 0).then(|| Peer::spawn(&certificates)).transpose()?;
        driver.run_and_kill(victim)?;
    }
    driver.report();
    leak_check.assert_no_growth("first process");
    println!("passed");
    Ok(())
}

/// Has the second process start `round`, and returns this one's side of it.
fn begin<'a>(round: Round, setup: &'a Setup, control: &'a Control) -> Side<'a> {
    watch::begin(round);
    control.send(round.encode());
    Side::new(round, round.first_role(), setup, control)
}

impl Driver<'_> {
    /// Runs rounds that end in order, until the warm-up is over and a limit is reached.
    fn run_rounds(&mut self, peer: &Peer) -> LeakCheck {
        let mut leak_check = LeakCheck::default();
        // The highest count for a round of each workload, with mostly small payloads and with mixed ones.
        let mut most = [[64; 2]; WORKLOADS.len()];
        while !leak_check.is_warm() || !self.has_reached_limit() {
            let mut round = self.next_round();
            let is_mixed = round.sizes() == Sizes::Mixed;
            let most = &mut most[round.workload][usize::from(is_mixed)];
            // Not from `self.rng`, so that the rounds' seeds do not depend on the machine's speed.
            round.count = Rng::with_seed(!round.seed).u64(..=*most);
            let began = Instant::now();
            let side = begin(round, self.setup, &peer.control);
            side.run();
            assert_eq!(peer.control.recv(), DONE);
            let time = WORKLOADS[round.workload].round_time / if is_mixed { 4 } else { 1 };
            let is_short = began.elapsed() < time;
            *most = if is_short { *most + *most / 4 } else { *most - *most / 4 }.clamp(4, 1 << 24);
            self.record(side);
            leak_check.count_round();
        }
        leak_check
    }

    fn run_and_kill(&mut self, mut victim: Peer) -> Outcome {
        let round = self.next_round();
        let is_rdma = self.options.address.as_str().starts_with("rdma://");
        let longest = if is_rdma { RDMA_KILL_DELAY } else { KILL_DELAY };
        let delay = longest.mul_f64(self.rng.f64().powi(2));
        let side = begin(round, self.setup, &victim.control);
        std::thread::scope(|scope| {
            scope.spawn(|| side.kill_after(delay, || victim.child.kill().expect("our own child")));
            side.run();
        });
        let status = victim.child.wait()?;
        assert_eq!(status.signal(), Some(libc::SIGKILL), "the second process ended by itself");
        self.record(side);
        Ok(())
    }

    fn has_reached_limit(&self) -> bool {
        let messages = self.tallies.iter().filter_map(|tally| tally.counts.get("messages"));
        messages.sum::<u64>() >= self.options.messages || self.start.elapsed() >= self.options.time
    }

    /// An endless round of the workload whose turn it is.
    fn next_round(&mut self) -> Round {
        let turns = self.options.workloads.iter().map(|&each| (self.tallies[each].rounds, each));
        let (turn, workload) = turns.min().expect("there is a workload");
        Round { workload, turn, seed: self.rng.u64(..), count: u64::MAX }
    }

    fn record(&mut self, side: Side<'_>) {
        let tally = &mut self.tallies[side.round.workload];
        tally.rounds += 1;
        tally.kills += u64::from(side.is_peer_killed());
        let (counts, slowest_error) = side.into_results();
        tally.slowest_error = tally.slowest_error.max(slowest_error);
        for (name, count) in counts {
            *tally.counts.entry(name).or_default() += count;
        }
        if self.reported.elapsed() >= REPORT {
            self.report();
        }
    }

    fn report(&mut self) {
        let seconds = self.start.elapsed().as_secs();
        for &workload in &self.options.workloads {
            let Tally { rounds, kills, counts, slowest_error } = &self.tallies[workload];
            print!("{seconds} s, {}: {rounds} rounds, {kills} kills", WORKLOADS[workload].name);
            for (name, count) in counts {
                print!(", {count} {name}");
            }
            if *kills > 0 {
                print!(", PeerLost within {} ms", slowest_error.as_millis() + 1);
            }
            println!();
        }
        self.reported = Instant::now();
    }
}
