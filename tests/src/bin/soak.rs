//! The soak test: two processes send both ways, over one connection after another, and check every
//! byte. It fails on any error, on a stall, and unless memory and file descriptors stay flat in both.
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
/// The count of messages per connection is adjusted until the longest connections last about this
/// long.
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
        let mut address = "shm://".to_owned();
        let mut seed = fastrand::u64(..);
        let mut source = None;
        let mut messages = None;
        let mut seconds = None;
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
        let messages = messages.unwrap_or(u64::MAX);
        let time = Duration::from_secs(seconds);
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
        let sleeping_side = rng.usize(..8);
        let untrusting_side = rng.usize(..8);
        Config::default()
            .ring_size(ring)
            .rdma_mode(mode)
            .max_in_flight(1 << rng.u32(16..=21))
            .wait(if sleeping_side == side { Wait::Sleep } else { Wait::Adaptive })
            .untrusted(untrusting_side == side)
            .connect_timeout(STALL)
            .linger(STALL)
    }

    /// Sends and receives as `side`, which is 0 for the client. Returns the bytes that went both
    /// ways.
    fn run_side(self, connection: Connection, side: usize) -> Outcome<u64> {
        let stream = |from| Traffic::new(self.seed ^ from as u64, Self::sizes(self.seed));
        let mut out = stream(side).with_pauses();
        let mut back = stream(1 - side).with_pauses();
        let (mut tx, mut rx) = connection.into_split();
        let sender = std::thread::spawn(move || {
            out.send_until(&mut tx, self.counts[side].into())?;
            // In the other rounds the sender is dropped, and the background thread delivers the
            // rest.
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

/// Records the footprint after the warm-up, and checks at the end that the process has not grown.
#[derive(Default)]
struct LeakCheck {
    rounds: u64,
    warm: Option<Footprint>,
}

impl LeakCheck {
    fn count(&mut self) {
        self.rounds += 1;
        if self.rounds == WARM_UP {
            self.warm = Some(Footprint::settled());
        }
    }

    fn assert_no_growth(self, name: &str) -> Outcome {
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
    let listener = Listener::bind(address)?;
    let mut leak_check = LeakCheck::default();
    println!("{}", listener.local_addr());
    loop {
        let request = listener.request()?;
        let Some(round) = Round::decode(request.user_data()) else { break };
        round.run_side(request.config(&round.config(1)).accept()?, 1)?;
        leak_check.count();
    }
    leak_check.assert_no_growth("listener")
}

fn drive(options: &Options) -> Outcome {
    let mut peer = Command::new(std::env::current_exe()?);
    peer.env(SERVE, &options.address).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut peer = peer.spawn()?;
    let mut address = String::new();
    // `wait` would close the listener's input, which makes the listener exit with an error.
    let _listener_input = peer.stdin.take();
    let mut listener_output = BufReader::new(peer.stdout.take().expect("piped"));
    if listener_output.read_line(&mut address)? == 0 {
        return Err("the listener did not start".into());
    }
    let connect = |config: Config| {
        let config = match options.source {
            Some(source) => config.source(source),
            None => config,
        };
        Connection::connect_with(address.trim(), &config)
    };
    println!("soaking {} with --seed {}", address.trim(), options.seed);

    let (heartbeat, heartbeats) = mpsc::channel();
    std::thread::spawn(move || {
        let stalled =
            std::iter::repeat_with(|| heartbeats.recv_timeout(STALL)).find_map(Result::err);
        if stalled == Some(RecvTimeoutError::Timeout) {
            eprintln!("soak: a connection has hung for {STALL:?}");
            std::process::exit(1);
        }
    });

    let mut rng = Rng::with_seed(options.seed);
    let mut leak_check = LeakCheck::default();
    let start = Instant::now();
    let mut reported = Instant::now();
    // The most messages in one round, for mostly small ones and for mixed ones.
    let mut most = [4096, 64];
    let mut messages = 0;
    let mut bytes = 0;
    loop {
        let over = leak_check.rounds > WARM_UP
            && (messages >= options.messages || start.elapsed() >= options.time);
        if over || reported.elapsed() >= REPORT {
            let seconds = start.elapsed().as_secs();
            let gib = bytes as f64 / f64::from(1 << 30);
            let rounds = leak_check.rounds;
            println!("{seconds} s: {messages} messages, {gib:.2} GiB, {rounds} connections");
            reported = Instant::now();
        }
        if over {
            break;
        }
        let seed = rng.u64(..);
        let began = Instant::now();
        let mixed = Round::sizes(seed) == Sizes::Mixed;
        let most = &mut most[usize::from(mixed)];
        let mut counts = [rng.u32(..=*most), rng.u32(..=*most) >> rng.u32(..8)];
        rng.shuffle(&mut counts);
        let round = Round { seed, counts };
        bytes += round.run_side(connect(round.config(0).user_data(round.encode()))?, 0)?;
        messages += u64::from(counts[0] + counts[1]);
        let short = began.elapsed() < if mixed { ROUND / 4 } else { ROUND };
        *most = if short { *most + *most / 4 } else { *most - *most / 4 }.clamp(16, 1 << 24);
        leak_check.count();
        heartbeat.send(())?;
    }
    // A request with no round in it tells the listener to finish, and is refused.
    let _ = connect(Config::default());
    if !peer.wait()?.success() {
        return Err("the listener failed".into());
    }
    leak_check.assert_no_growth("client")?;
    println!("passed");
    Ok(())
}

fn main() -> ExitCode {
    let outcome = match std::env::var(SERVE) {
        Ok(address) => serve(&address),
        Err(_) => Options::parse(std::env::args().skip(1)).and_then(|options| drive(&options)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("soak: {error}");
            ExitCode::FAILURE
        }
    }
}
