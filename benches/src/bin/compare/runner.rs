//! Runs comparisons between two pinned processes, in short interleaved rounds. The first process is the
//! client, and sends the second, the peer, commands on its standard input.
//!
//! On a virtual machine two cores can move closer or further apart within seconds, which changes every
//! figure severalfold. So the floor's round trip is measured before and after each round. A round
//! during which it changed is dropped, and the others are grouped by it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use ringway_benches::{Result, pin, two_cores};

use crate::channels::Kind;
use crate::comparisons::{self, Comparison};
use crate::workload::{BoxedEndpoint, Workload};

/// The index of the floor's endpoint that probes the distance between the cores. No entry has it.
const PROBE: usize = usize::MAX;
/// The floor's round trips before and after a round may differ by this factor. Near and far cores
/// differ by more.
const MAX_DRIFT: f64 = 1.5;

pub(crate) struct Round {
    /// The floor's 64 B round trip: the mean of the probes before and after the round.
    pub(crate) floor_ns: f64,
    /// Nanoseconds per message, for each entry. NaN for an entry that is absent or skipped this round.
    pub(crate) times: Vec<f64>,
}

pub(crate) struct Measurement {
    pub(crate) comparison: Comparison,
    pub(crate) rounds: Vec<Round>,
    /// The nanoseconds of single round trips, for each entry.
    pub(crate) samples: Vec<Vec<f64>>,
}

/// This process's end of one entry.
struct ClientEnd {
    endpoint: BoxedEndpoint,
    /// The other end is in the peer process, and not in a thread or an external program.
    uses_peer: bool,
}

pub(crate) struct Runner {
    peer: Child,
    to_peer: ChildStdin,
    /// The peer prints an empty line when it has finished a command.
    from_peer: BufReader<ChildStdout>,
    cores: [usize; 2],
    /// By the index of their entry, or `PROBE`.
    ends: HashMap<usize, ClientEnd>,
}

/// The main function of the peer process. It gets the same arguments, and so knows the same comparisons.
pub(crate) fn run_peer_process() -> Result {
    let rdma = std::env::args().skip_while(|argument| argument != "--rdma").nth(1);
    let all = comparisons::all(rdma.as_deref());
    let mut ends: HashMap<usize, BoxedEndpoint> = HashMap::new();
    for command in std::io::stdin().lines() {
        match command?.split('\t').collect::<Vec<_>>()[..] {
            ["core", core] => {
                ends.retain(|&index, _| index == PROBE);
                pin(core.parse()?)?;
            }
            ["connect", index, kind, len, address] => {
                let mut kinds =
                    all.iter().flat_map(|comparison| &comparison.entries).map(|entry| &entry.kind);
                let kind = kinds.find(|known| format!("{known:?}") == kind).unwrap_or(&Kind::Floor);
                ends.insert(index.parse()?, kind.connect(len.parse()?, address)?);
            }
            ["run", index, workload, len, count] => {
                let workload =
                    if workload == "Stream" { Workload::Stream } else { Workload::RoundTrip };
                let end = ends.get_mut(&index.parse()?).ok_or("no such entry")?;
                end.run_server(workload, len.parse()?, count.parse()?)?;
            }
            _ => return Err("an unknown command".into()),
        }
        println!();
    }
    Ok(())
}

impl Runner {
    pub(crate) fn new() -> Result<Self> {
        let cores = two_cores()?;
        if cores[0] == cores[1] {
            return Err("the comparison needs two cores".into());
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--peer").args(std::env::args().skip(1));
        let mut peer = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let to_peer = peer.stdin.take().ok_or("no pipes")?;
        let from_peer = BufReader::new(peer.stdout.take().ok_or("no pipes")?);
        pin(cores[0])?;
        let mut runner = Self { peer, to_peer, from_peer, cores, ends: HashMap::new() };
        runner.open(PROBE, &Kind::Floor, 64)?;
        Ok(runner)
    }

    /// Waits until the peer has finished its command.
    fn wait_for_peer(&mut self) -> Result {
        let len = self.from_peer.read_line(&mut String::new())?;
        if len == 0 { Err("the peer has died".into()) } else { Ok(()) }
    }

    /// Sets up both ends of an entry, unless its transport is absent.
    fn open(&mut self, index: usize, kind: &Kind, len: usize) -> Result {
        let mut uses_peer = false;
        let endpoint = kind.listen(len, self.cores, |address| {
            uses_peer = true;
            Ok(writeln!(self.to_peer, "connect\t{index}\t{kind:?}\t{len}\t{address}")?)
        })?;
        if let Some(endpoint) = endpoint {
            self.ends.insert(index, ClientEnd { endpoint, uses_peer });
        }
        if uses_peer { self.wait_for_peer() } else { Ok(()) }
    }

    /// Runs `count` messages on one entry, and returns the nanoseconds per message, or NaN if the entry
    /// is absent. With `samples`, it records the time of each round trip instead, and returns NaN.
    fn run(
        &mut self,
        index: usize,
        workload: Workload,
        len: usize,
        count: u64,
        samples: Option<&mut Vec<f64>>,
    ) -> Result<f64> {
        let Some(end) = self.ends.get_mut(&index) else { return Ok(f64::NAN) };
        if end.uses_peer {
            let command = format!("run\t{index}\t{workload:?}\t{len}\t{count}\n");
            self.to_peer.write_all(command.as_bytes())?;
        }
        let time = match samples {
            Some(samples) => {
                end.endpoint.run_client_timed(len, count, samples).map(|()| f64::NAN)?
            }
            None => end.endpoint.run_client(workload, len, count)?,
        };
        if end.uses_peer {
            self.wait_for_peer()?;
        }
        Ok(time)
    }

    /// The floor's round trip now, or 0 where the distance between the cores means nothing.
    fn probe(&mut self, comparison: &Comparison) -> Result<f64> {
        if comparison.is_on_one_core || comparison.is_emulated {
            return Ok(0.0);
        }
        // The best of three, so that an interrupt is not taken for a change of distance.
        let mut best = f64::MAX;
        for _ in 0..3 {
            best = best.min(self.run(PROBE, Workload::RoundTrip, 64, 1000, None)?);
        }
        Ok(best)
    }

    /// Warms an entry up, and finds how many messages fill a turn.
    fn calibrate(&mut self, index: usize, comparison: &Comparison) -> Result<u64> {
        let turn = Duration::from_millis(if comparison.is_emulated { 400 } else { 15 });
        let len = comparison.entries[index].len;
        let mut count = 8;
        // The first messages are slow, since they allocate and map memory.
        self.run(index, comparison.workload, len, 2 * count, None)?;
        loop {
            let time = self.run(index, comparison.workload, len, count, None)?;
            let enough = (turn.as_nanos() as f64 / time) as u64;
            if enough <= 4 * count {
                return Ok(enough.max(16));
            }
            count = enough.min(16 * count);
        }
    }

    /// Replaces the open entries with those of `comparison`. Returns each one's messages per turn.
    fn prepare(&mut self, comparison: &Comparison) -> Result<Vec<u64>> {
        self.ends.retain(|&index, _| index == PROBE);
        let peer_core = if comparison.is_on_one_core { self.cores[0] } else { self.cores[1] };
        writeln!(self.to_peer, "core\t{peer_core}")?;
        self.wait_for_peer()?;
        let mut counts = Vec::new();
        for (index, entry) in comparison.entries.iter().enumerate() {
            self.open(index, &entry.kind, entry.len)?;
            // An external program takes long to start, so it gets more messages than Ringway, up to a limit.
            let count = match (entry.is_external(), comparison.is_emulated) {
                (true, true) => u64::min(counts[0], 4000),
                (true, false) => u64::min(3 * counts[0], 500_000),
                (false, _) => self.calibrate(index, comparison)?,
            };
            counts.push(count);
        }
        Ok(counts)
    }

    /// Gives each entry its turn in round `number`, and returns their nanoseconds per message.
    fn time_entries(
        &mut self,
        comparison: &Comparison,
        counts: &[u64],
        number: usize,
    ) -> Result<Vec<f64>> {
        let mut times = vec![f64::NAN; counts.len()];
        for step in 0..counts.len() {
            // A different entry goes first in each round.
            let index = (step + number) % counts.len();
            let entry = &comparison.entries[index];
            if !entry.is_external() || comparison.is_emulated || number.is_multiple_of(4) {
                times[index] =
                    self.run(index, comparison.workload, entry.len, counts[index], None)?;
            }
        }
        Ok(times)
    }

    pub(crate) fn measure(&mut self, comparison: Comparison) -> Result<Measurement> {
        let counts = self.prepare(&comparison)?;
        let mut rounds = Vec::new();
        let mut samples = vec![Vec::new(); counts.len()];
        let wanted_rounds = if comparison.is_emulated { 5 } else { 40 };
        let start = Instant::now();
        for number in 0..10 * wanted_rounds {
            let is_out_of_time = rounds.len() >= 5 && start.elapsed().as_secs() >= 20;
            if rounds.len() >= wanted_rounds || is_out_of_time {
                break;
            }
            let before = self.probe(&comparison)?;
            let times = self.time_entries(&comparison, &counts, number)?;
            if comparison.workload == Workload::RoundTrip {
                for (index, samples) in samples.iter_mut().enumerate() {
                    let len = comparison.entries[index].len;
                    self.run(index, Workload::RoundTrip, len, counts[index] / 4, Some(samples))?;
                }
            }
            let after = self.probe(&comparison)?;
            if before <= after * MAX_DRIFT && after <= before * MAX_DRIFT {
                rounds.push(Round { floor_ns: before.midpoint(after), times });
            }
        }
        Ok(Measurement { comparison, rounds, samples })
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // The peer exits quietly at the end of its input. The pipe cannot be moved out of `self`, so
        // it is closed by replacing it.
        if let Ok(null) = std::fs::File::open("/dev/null") {
            self.to_peer = std::os::fd::OwnedFd::from(null).into();
        }
        let _ = self.peer.wait();
    }
}
