//! The soak test: two processes send both ways, over one connection after another, and check every
//! byte. It fails on any error, on a stall, and unless memory and descriptors stay flat in both.
//! `scripts/soak --help` tells how to run it.

use std::error::Error;
use std::io::{BufRead, BufReader, Read};
use std::net::IpAddr;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringway::{Config, Connection, Listener, RdmaMode, Wait};
use ringway_tests::footprint::Footprint;
use ringway_tests::traffic::{Sizes, Traffic};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// Set in the second process, to the address that it listens at.
const SERVE: &str = "RINGWAY_SOAK_SERVE";
/// Connections before the footprint is noted: enough to have used every setting and path.
const WARM_UP: u64 = 24;
/// Connections grow until the longest last about this long.
const ROUND: Duration = Duration::from_millis(300);
/// A connection that lasts this long has hung, even on a crowded machine.
const STALL: Duration = Duration::from_secs(300);
const REPORT: Duration = Duration::from_secs(30);

struct Options {
    address: String,
    messages: u64,
    time: Duration,
    seed: u64,
    source: Option<IpAddr>,
}

impl Options {
    fn parse(mut args: impl Iterator<Item = String>) -> Outcome<Self> {
        let (mut address, mut seed, mut source) = ("shm://".to_owned(), fastrand::u64(..), None);
        let (mut messages, mut seconds) = (None, None);
        while let Some(arg) = args.next() {
            let mut value = || args.next().ok_or(format!("{arg} needs a value"));
            match &*arg {
                "--messages" => messages = Some(value()?.replace('_', "").parse()?),
                "--seconds" => seconds = Some(value()?.parse()?),
                "--seed" => seed = value()?.parse()?,
                "--source" => source = Some(value()?.parse()?),
                _ if arg.starts_with('-') => return Err(format!("no option {arg}").into()),
                _ => address = arg.parse::<ringway::Address>()?.to_string(),
            }
        }
        let seconds = seconds.unwrap_or(if messages.is_some() { u64::MAX } else { 10 });
        let (messages, time) = (messages.unwrap_or(u64::MAX), Duration::from_secs(seconds));
        Ok(Self { address, messages, time, seed, source })
    }
}

/// What one connection carries. The client sends it as its user data.
#[derive(Clone, Copy)]
struct Round {
    seed: u64,
    /// Messages from the client, and from the listener.
    counts: [u32; 2],
}

impl Round {
    fn encode(self) -> Vec<u8> {
        [&self.seed.to_le_bytes()[..], &self.counts.map(u32::to_le_bytes).concat()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (seed, rest) = bytes.split_first_chunk()?;
        let (up, down) = rest.split_first_chunk()?;
        let counts = [*up, down.try_into().ok()?].map(u32::from_le_bytes);
        Some(Self { seed: u64::from_le_bytes(*seed), counts })
    }

    fn sizes(seed: u64) -> Sizes {
        if seed.is_multiple_of(4) { Sizes::Mixed } else { Sizes::MostlySmall }
    }

    fn config(self, side: usize) -> Config {
        let mut rng = Rng::with_seed(self.seed);
        let ring = [4 << 10, 32 << 10, 128 << 10, 128 << 10, 1 << 20][rng.usize(..5)];
        let mode = if rng.bool() { RdmaMode::WriteRing } else { RdmaMode::SendReceive };
        let (sleepers, doubters) = (rng.usize(..8), rng.usize(..8));
        Config::default()
            .ring_size(ring)
            .rdma_mode(mode)
            .max_in_flight(1 << rng.u32(16..=21))
            .wait(if sleepers == side { Wait::Sleep } else { Wait::Adaptive })
            .untrusted(doubters == side)
            .connect_timeout(STALL)
            .linger(STALL)
    }

    /// Plays one side, and gives the bytes that went both ways.
    fn play(self, connection: Connection, side: usize) -> Outcome<u64> {
        let stream = |from| Traffic::new(self.seed ^ from as u64, Self::sizes(self.seed));
        let (mut out, mut back) = (stream(side).with_pauses(), stream(1 - side).with_pauses());
        let (mut tx, mut rx) = connection.into_split();
        let sender = std::thread::spawn(move || {
            out.send_until(&mut tx, self.counts[side].into())?;
            // Otherwise it is dropped, and the background thread delivers.
            if self.seed & 16 == 0 {
                tx.close()?;
            }
            Ok::<_, ringway::Error>(out.bytes)
        });
        back.receive_all(&mut rx)?;
        if back.done != u64::from(self.counts[1 - side]) {
            return Err(format!("{} of {} messages came", back.done, self.counts[1 - side]).into());
        }
        Ok(back.bytes + sender.join().map_err(|_| "the sender panicked")??)
    }
}

/// Notes the footprint after the warm-up, and holds the process to it at the end.
#[derive(Default)]
struct Gauge {
    rounds: u64,
    warm: Option<Footprint>,
}

impl Gauge {
    fn count(&mut self) {
        self.rounds += 1;
        if self.rounds == WARM_UP {
            self.warm = Some(Footprint::settled());
        }
    }

    fn judge(self, name: &str) -> Outcome {
        let warm = self.warm.ok_or("the run was too short to judge memory and descriptors")?;
        eprintln!("{name}: from {warm}\n{name}: to   {}", warm.assert_regained());
        Ok(())
    }
}

fn serve(address: &str) -> Outcome {
    // The first process holds the other end of our input, so this one never outlives it.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1);
    });
    let (listener, mut gauge) = (Listener::bind(address)?, Gauge::default());
    println!("{}", listener.local_addr());
    loop {
        let request = listener.request()?;
        let Some(round) = Round::decode(request.user_data()) else { break };
        round.play(request.config(&round.config(1)).accept()?, 1)?;
        gauge.count();
    }
    gauge.judge("listener")
}

fn drive(options: &Options) -> Outcome {
    let mut peer = Command::new(std::env::current_exe()?);
    peer.env(SERVE, &options.address).stdin(Stdio::piped()).stdout(Stdio::piped());
    let (mut peer, mut address) = (peer.spawn()?, String::new());
    let _leash = peer.stdin.take();
    let mut told = BufReader::new(peer.stdout.take().expect("piped"));
    if told.read_line(&mut address)? == 0 {
        return Err("the listener did not start".into());
    }
    let connect = |config: Config| {
        let config = options.source.into_iter().fold(config, Config::source);
        Connection::connect_with(address.trim(), &config)
    };
    println!("soaking {} with --seed {}", address.trim(), options.seed);

    let (alive, signs) = mpsc::channel();
    std::thread::spawn(move || {
        let stalled = std::iter::repeat_with(|| signs.recv_timeout(STALL)).find_map(Result::err);
        if stalled == Some(RecvTimeoutError::Timeout) {
            eprintln!("soak: a connection has hung for {STALL:?}");
            std::process::exit(1);
        }
    });

    let (mut rng, mut gauge) = (Rng::with_seed(options.seed), Gauge::default());
    let (start, mut reported) = (Instant::now(), Instant::now());
    // The most messages in one round, for mostly small ones and for mixed ones.
    let (mut most, mut messages, mut bytes) = ([4096, 64], 0, 0);
    loop {
        let over = gauge.rounds > WARM_UP
            && (messages >= options.messages || start.elapsed() >= options.time);
        if over || reported.elapsed() >= REPORT {
            let (seconds, gib) = (start.elapsed().as_secs(), bytes as f64 / f64::from(1 << 30));
            let rounds = gauge.rounds;
            println!("{seconds} s: {messages} messages, {gib:.2} GiB, {rounds} connections");
            reported = Instant::now();
        }
        if over {
            break;
        }
        let (seed, began) = (rng.u64(..), Instant::now());
        let mixed = Round::sizes(seed) == Sizes::Mixed;
        let most = &mut most[usize::from(mixed)];
        let mut counts = [rng.u32(..=*most), rng.u32(..=*most) >> rng.u32(..8)];
        rng.shuffle(&mut counts);
        let round = Round { seed, counts };
        bytes += round.play(connect(round.config(0).user_data(round.encode()))?, 0)?;
        messages += u64::from(counts[0] + counts[1]);
        let short = began.elapsed() < if mixed { ROUND / 4 } else { ROUND };
        *most = if short { *most + *most / 4 } else { *most - *most / 4 }.clamp(16, 1 << 24);
        gauge.count();
        alive.send(())?;
    }
    // A request with no round in it tells the listener to finish, and is refused.
    let _ = connect(Config::default());
    if !peer.wait()?.success() {
        return Err("the listener failed".into());
    }
    gauge.judge("client")?;
    println!("passed");
    Ok(())
}

fn main() -> ExitCode {
    let outcome = match std::env::var(SERVE) {
        Ok(address) => serve(&address),
        Err(_) => Options::parse(std::env::args().skip(1)).and_then(|options| drive(&options)),
    };
    outcome.inspect_err(|error| eprintln!("soak: {error}")).map_or(ExitCode::FAILURE, |()| 0.into())
}
