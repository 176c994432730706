//! Runs comparisons between this process and the peer, in short interleaved rounds.
//!
//! On a virtual machine two cores can move closer or further apart within seconds, which changes every
//! figure severalfold. So the floor's round trip is measured before and after each round, and a round
//! during which it changed is dropped.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ringway_benches::{Result, quantile, two_cores};

use crate::comparisons::Comparison;
use crate::measurement::{Measurement, Round, is_same_distance};
use crate::peer::Peer;
use crate::placement::Placement;
use crate::turn::{PROBE, Turn};
use crate::workload::{BoxedEndpoint, Endpoint, Readings, Workload};

const FEWEST_ROUNDS: usize = 5;

struct Schedule {
    rounds: usize,
    /// After this time a comparison ends, if it has `FEWEST_ROUNDS`.
    time_limit: Duration,
    /// The one-sided requests in a turn.
    requests: u64,
    /// The length of one entry's turn in a round.
    turn: Duration,
    /// The fewest messages in a stream's turn, so that its start and end count for little.
    shortest_stream: u64,
    /// An external program takes long to start, so it runs once in this many rounds.
    external_period: usize,
    /// An external program gets this many times the messages of Ringway, up to `external_limit`.
    external_factor: u64,
    external_limit: u64,
}

impl Schedule {
    const HOST: Self = Self {
        rounds: 40,
        time_limit: Duration::from_secs(20),
        requests: 5,
        turn: Duration::from_millis(15),
        shortest_stream: 64,
        external_period: 5,
        external_factor: 3,
        external_limit: 500_000,
    };
    const RDMA: Self = Self {
        rounds: FEWEST_ROUNDS,
        time_limit: Duration::from_secs(20),
        requests: 3,
        turn: Duration::from_millis(400),
        shortest_stream: 16,
        external_period: 1,
        external_factor: 1,
        external_limit: 4000,
    };
    /// Filling the arenas takes several seconds more.
    const ONE_SIDED_HOST: Self = Self { time_limit: Duration::from_secs(10), ..Self::HOST };

    fn of(comparison: &Comparison) -> Self {
        if comparison.is_rdma() {
            Self::RDMA
        } else if comparison.workload.is_one_sided() {
            Self::ONE_SIDED_HOST
        } else {
            Self::HOST
        }
    }
}

/// This process's end of one entry.
struct ClientEnd {
    endpoint: BoxedEndpoint,
    /// The other end is in the peer process, and not in an external program.
    uses_peer: bool,
}

pub(crate) struct Runner {
    /// By the index of their entry, or `PROBE`. They are dropped before `peer`, which ends its wait
    /// for a message.
    ends: HashMap<usize, ClientEnd>,
    peer: Peer,
    cores: [usize; 2],
}

impl Runner {
    pub(crate) fn new() -> Result<Self> {
        let cores = two_cores()?;
        if cores[0] == cores[1] {
            return Err("the comparison needs two cores".into());
        }
        Ok(Self { ends: HashMap::new(), peer: Peer::start()?, cores })
    }

    /// Sets up both ends of an entry, unless its transport is absent. Neither is pinned meanwhile.
    fn open(&mut self, comparison: &Comparison, index: usize) -> Result {
        let turn = Turn::of(comparison, index);
        Placement::Free.apply(self.cores, self.cores[0])?;
        let mut uses_peer = false;
        let endpoint = turn.kind.listen(turn.len, self.cores, |address| {
            uses_peer = true;
            self.peer.connect(index, address)
        })?;
        if let Some(endpoint) = endpoint {
            self.ends.insert(index, ClientEnd { endpoint, uses_peer });
        }
        if uses_peer {
            self.peer.wait()?;
        }
        Ok(())
    }

    /// Gives an entry a turn, in which `client` runs this end. Returns the turn's figures, of which an
    /// absent entry has none.
    fn run_with(
        &mut self,
        comparison: &Comparison,
        index: usize,
        count: u64,
        client: impl FnOnce(&mut dyn Endpoint, &Turn) -> Result<Readings>,
    ) -> Result<Vec<f64>> {
        let Some(end) = self.ends.get_mut(&index) else { return Ok(Vec::new()) };
        let turn = Turn::of(comparison, index);
        turn.placement.apply(self.cores, self.cores[0])?;
        if end.uses_peer {
            self.peer.run(index, count)?;
        }
        let ours = client(&mut *end.endpoint, &turn)?;
        let theirs = if end.uses_peer { self.peer.wait()? } else { Readings::new() };
        Ok(turn.workload.figures(ours, theirs))
    }

    fn run(&mut self, comparison: &Comparison, index: usize, count: u64) -> Result<Vec<f64>> {
        self.run_with(comparison, index, count, |end, turn| {
            end.run_client(turn.workload, turn.len, count)
        })
    }

    /// The floor's round trip now, where the distance between the cores means something.
    fn probe(&mut self, comparison: &Comparison) -> Result<Option<f64>> {
        if !comparison.has_distance() {
            return Ok(None);
        }
        // The best of three, so that an interrupt is not taken for a change of distance.
        let mut best = f64::MAX;
        for _ in 0..3 {
            best = best.min(self.run(comparison, PROBE, 1000)?[0]);
        }
        Ok(Some(best))
    }

    /// Warms an entry up, and finds how many messages fill a turn.
    fn calibrate(&mut self, comparison: &Comparison, index: usize) -> Result<u64> {
        let schedule = Schedule::of(comparison);
        if comparison.workload.is_one_sided() {
            self.run(comparison, index, schedule.requests)?;
            return Ok(schedule.requests);
        }
        let mut count = 8;
        // The first messages are slow, since they allocate and map memory.
        self.run(comparison, index, 2 * count)?;
        if let Some(count) = comparison.workload.fixed_count() {
            return Ok(count);
        }
        let is_stream = comparison.workload == Workload::Stream;
        let least = if is_stream { schedule.shortest_stream } else { 16 };
        // A stall in one short turn must not shorten all the others, so the fastest turn counts.
        let mut fastest = f64::MAX;
        let mut full_turns = 0;
        loop {
            fastest = self.run(comparison, index, count)?.into_iter().fold(fastest, f64::min);
            let enough = ((schedule.turn.as_nanos() as f64 / fastest) as u64).max(least);
            full_turns += usize::from(enough <= 4 * count);
            if full_turns == 2 {
                return Ok(enough);
            }
            count = enough.min(16 * count);
        }
    }

    /// Replaces the open entries with those of `comparison`. Returns each one's messages per turn.
    fn prepare(&mut self, comparison: &Comparison) -> Result<Vec<u64>> {
        let schedule = Schedule::of(comparison);
        self.peer.select(comparison)?;
        self.ends.clear();
        self.peer.wait()?;
        self.open(comparison, PROBE)?;
        let mut counts: Vec<u64> = Vec::new();
        for (index, entry) in comparison.entries.iter().enumerate() {
            self.open(comparison, index)?;
            counts.push(if entry.is_external() {
                (schedule.external_factor * counts[0]).min(schedule.external_limit)
            } else {
                self.calibrate(comparison, index)?
            });
        }
        Ok(counts)
    }

    /// Gives each entry its turn in round `number`, and returns their figures. Single round trips and
    /// bursts are added to `samples`.
    fn run_round(
        &mut self,
        comparison: &Comparison,
        counts: &[u64],
        number: usize,
        samples: &mut [Vec<f64>],
    ) -> Result<Vec<f64>> {
        let has_externals = number.is_multiple_of(Schedule::of(comparison).external_period);
        let mut figures = vec![f64::NAN; counts.len()];
        for step in 0..counts.len() {
            // A different entry goes first in each round.
            let index = (step + number) % counts.len();
            if comparison.entries[index].is_external() && !has_externals {
                continue;
            }
            let of_turn = self.run(comparison, index, counts[index])?;
            figures[index] = quantile(&of_turn, 0.5);
            let timed = counts[index] / 4;
            samples[index].extend(match comparison.workload {
                Workload::Burst(_) => of_turn,
                Workload::RoundTrip => self.run_with(comparison, index, timed, |end, turn| {
                    end.run_client_timed(turn.len, timed)
                })?,
                _ => Vec::new(),
            });
        }
        Ok(figures)
    }

    pub(crate) fn measure(&mut self, comparison: Comparison) -> Result<Measurement> {
        let counts = self.prepare(&comparison)?;
        let mut rounds = Vec::new();
        let mut samples = vec![Vec::new(); counts.len()];
        let Schedule { rounds: wanted_rounds, time_limit, .. } = Schedule::of(&comparison);
        let start = Instant::now();
        for number in 0..10 * wanted_rounds {
            let is_out_of_time = rounds.len() >= FEWEST_ROUNDS && start.elapsed() >= time_limit;
            if rounds.len() >= wanted_rounds || is_out_of_time {
                break;
            }
            let before = self.probe(&comparison)?;
            let figures = self.run_round(&comparison, &counts, number, &mut samples)?;
            let probes = before.zip(self.probe(&comparison)?);
            if probes.is_none_or(|(a, b)| is_same_distance(a, b)) {
                rounds.push(Round { floor_ns: probes.map(|(a, b)| a.midpoint(b)), figures });
            }
        }
        Ok(Measurement { comparison, rounds, samples })
    }
}
