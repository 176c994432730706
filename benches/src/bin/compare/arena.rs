//! Two pinned processes, and short interleaved rounds between them.
//!
//! On a virtual machine two cores can move closer or further apart within seconds, which changes every
//! figure severalfold. So the floor's round trip is measured around each round, a round during which
//! it moved is dropped, and rounds are grouped by it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use ringway_benches::{Result, pin, two_cores};

use crate::channels::{Boxed, Kind};
use crate::matches::{self, Match};
use crate::work::Work;

/// The probe's place among the contestants.
const PROBE: usize = usize::MAX;
/// The floor's round trips before and after a round may differ by this factor.
const STEADY: f64 = 1.5;

pub(crate) struct Round {
    /// The floor's 64 B round trip around it.
    pub(crate) floor: f64,
    /// Nanoseconds per message by entry. NaN for one that is absent, or sat the round out.
    pub(crate) times: Vec<f64>,
}

pub(crate) struct Outcome {
    pub(crate) contest: Match,
    pub(crate) rounds: Vec<Round>,
    /// Single round trips by entry.
    pub(crate) samples: Vec<Vec<f64>>,
}

pub(crate) struct Arena {
    child: Child,
    orders: ChildStdin,
    answers: BufReader<ChildStdout>,
    cores: [usize; 2],
    /// Each with whether the other process takes part.
    ends: HashMap<usize, (Boxed, bool)>,
}

/// The second process. It is given the same arguments, and so knows the same matches.
pub(crate) fn follow() -> Result {
    let rdma = std::env::args().skip_while(|argument| argument != "--rdma").nth(1);
    let all = rdma.as_deref().map_or_else(matches::on_one_host, matches::over_rdma);
    let mut ends: HashMap<usize, Boxed> = HashMap::new();
    for order in std::io::stdin().lines() {
        match order?.split('\t').collect::<Vec<_>>()[..] {
            ["core", core] => {
                ends.retain(|&place, _| place == PROBE);
                pin(core.parse()?)?;
            }
            ["join", place, kind, len, invitation] => {
                let mut kinds =
                    all.iter().flat_map(|contest| &contest.entries).map(|entry| &entry.kind);
                let kind = kinds.find(|known| format!("{known:?}") == kind).unwrap_or(&Kind::Floor);
                ends.insert(place.parse()?, kind.join(len.parse()?, invitation)?);
            }
            ["run", place, work, len, count] => {
                let work = if work == "Stream" { Work::Stream } else { Work::RoundTrip };
                let end = ends.get_mut(&place.parse()?).ok_or("no such contestant")?;
                end.follow(work, len.parse()?, count.parse()?)?;
            }
            _ => return Err("an unknown order".into()),
        }
        println!();
    }
    Ok(())
}

impl Arena {
    pub(crate) fn new() -> Result<Self> {
        let cores = two_cores()?;
        if cores[0] == cores[1] {
            return Err("the comparison needs two cores".into());
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--peer").args(std::env::args().skip(1));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (orders, answers) = child.stdin.take().zip(child.stdout.take()).ok_or("no pipes")?;
        pin(cores[0])?;
        let mut arena =
            Self { child, orders, answers: BufReader::new(answers), cores, ends: HashMap::new() };
        arena.open(PROBE, &Kind::Floor, 64)?;
        Ok(arena)
    }

    fn await_peer(&mut self) -> Result {
        if self.answers.read_line(&mut String::new())? == 0 {
            Err("the peer has died".into())
        } else {
            Ok(())
        }
    }

    fn open(&mut self, place: usize, kind: &Kind, len: usize) -> Result {
        let mut invited = false;
        let end = kind.host(len, self.cores, |invitation| {
            invited = true;
            Ok(writeln!(self.orders, "join\t{place}\t{kind:?}\t{len}\t{invitation}")?)
        })?;
        self.ends.extend(end.map(|end| (place, (end, invited))));
        if invited { self.await_peer() } else { Ok(()) }
    }

    /// With `samples`, it times each round trip and not the whole.
    fn run(
        &mut self,
        place: usize,
        work: Work,
        len: usize,
        count: u64,
        samples: Option<&mut Vec<f64>>,
    ) -> Result<f64> {
        let Some(&mut (ref mut end, followed)) = self.ends.get_mut(&place) else {
            return Ok(f64::NAN);
        };
        if followed {
            self.orders
                .write_all(format!("run\t{place}\t{work:?}\t{len}\t{count}\n").as_bytes())?;
        }
        let time = match samples {
            Some(samples) => end.lead_timed(len, count, samples).map(|()| f64::NAN)?,
            None => end.lead(work, len, count)?,
        };
        if followed { self.await_peer().map(|()| time) } else { Ok(time) }
    }

    fn probe(&mut self, contest: &Match) -> Result<f64> {
        if contest.one_core || contest.emulated {
            return Ok(0.0);
        }
        // The best of three, since an interrupt is no move.
        (0..3).try_fold(f64::MAX, |best, _| {
            Ok(best.min(self.run(PROBE, Work::RoundTrip, 64, 1000, None)?))
        })
    }

    /// Warms an entry up, and finds how many messages fill a turn.
    fn calibrate(&mut self, place: usize, contest: &Match, turn: Duration) -> Result<u64> {
        let (entry, mut count) = (&contest.entries[place], 8);
        // The first messages pay for their memory.
        self.run(place, contest.work, entry.len, 2 * count, None)?;
        loop {
            let time = self.run(place, contest.work, entry.len, count, None)?;
            let enough = (turn.as_nanos() as f64 / time) as u64;
            if enough <= 4 * count {
                return Ok(enough.max(16));
            }
            count = enough.min(16 * count);
        }
    }

    pub(crate) fn hold(&mut self, contest: Match) -> Result<Outcome> {
        self.ends.retain(|&place, _| place == PROBE);
        writeln!(self.orders, "core\t{}", self.cores[usize::from(!contest.one_core)])?;
        self.await_peer()?;
        let turn = Duration::from_millis(if contest.emulated { 400 } else { 15 });
        let is_outside = |place: usize| matches!(contest.entries[place].kind, Kind::Outside(_));
        let mut counts = Vec::new();
        for (place, entry) in contest.entries.iter().enumerate() {
            self.open(place, &entry.kind, entry.len)?;
            // A program takes long to start, so it gets more messages than Ringway, up to a limit.
            let limit = if contest.emulated { 4000 } else { 500_000 };
            counts.push(if is_outside(place) {
                u64::min(if contest.emulated { 1 } else { 3 } * counts[0], limit)
            } else {
                self.calibrate(place, &contest, turn)?
            });
        }

        let (mut rounds, mut samples) = (Vec::new(), vec![Vec::new(); counts.len()]);
        let (wanted, start) = (if contest.emulated { 5 } else { 40 }, Instant::now());
        let mut number = 0;
        while rounds.len() < wanted
            && (rounds.len() < 5 || start.elapsed().as_secs() < 20)
            && number < 10 * wanted
        {
            let (before, mut times) = (self.probe(&contest)?, vec![f64::NAN; counts.len()]);
            for step in 0..counts.len() {
                // Each goes first in turn.
                let place = (step + number) % counts.len();
                if !is_outside(place) || contest.emulated || number % 4 == 0 {
                    times[place] = self.run(
                        place,
                        contest.work,
                        contest.entries[place].len,
                        counts[place],
                        None,
                    )?;
                }
            }
            for (place, samples) in
                samples.iter_mut().enumerate().filter(|_| contest.work == Work::RoundTrip)
            {
                self.run(
                    place,
                    contest.work,
                    contest.entries[place].len,
                    counts[place] / 4,
                    Some(samples),
                )?;
            }
            let after = self.probe(&contest)?;
            if before <= after * STEADY && after <= before * STEADY {
                rounds.push(Round { floor: before.midpoint(after), times });
            }
            number += 1;
        }
        Ok(Outcome { contest, rounds, samples })
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // An unknown order would print an error; the end of its input ends it quietly.
        if let Ok(null) = std::fs::File::open("/dev/null") {
            self.orders = std::os::fd::OwnedFd::from(null).into();
        }
        let _ = self.child.wait();
    }
}
