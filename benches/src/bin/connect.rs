//! How long connecting takes on one host, and whether `auto://` then runs as fast as `shm://`.
//!
//! `cargo run --release -p ringway-benches --bin connect`
//!
//! The listeners are in a second process. The variants take turns, and each figure is a median.

use std::io::{BufRead, BufReader, Lines};
use std::process::{ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use ringway::{Backend, Config, Connection, Listener};
use ringway_benches::{Result, pin, two_cores};

/// Each listener's address, and whether it has a secret.
const VARIANTS: [(&str, bool); 5] = [
    ("shm://", false),
    ("auto://127.0.0.1:0", false),
    ("tcp://127.0.0.1:0", false),
    ("shm://", true),
    ("auto://127.0.0.1:0", true),
];
const CONNECTS: usize = 500;
/// Lets the last connection close, and both ends fall asleep, as they are before a real client comes.
const PAUSE: Duration = Duration::from_millis(2);
const ROUNDS: usize = 200;
const ROUND_TRIPS: u32 = 5_000;
const STREAMED: u32 = 100_000;
/// The first byte of a message says whether it is to be echoed.
const ECHOED: [u8; 64] = [1; 64];
const NOT_ECHOED: [u8; 64] = [0; 64];

fn config(has_secret: bool) -> Config {
    if has_secret {
        Config::default().secret(b"any bytes, at least 16 of them")
    } else {
        Config::default()
    }
}

/// Prints the address of each variant, and serves them until standard input ends.
fn serve() -> Result {
    let [_, core] = two_cores()?;
    for (address, has_secret) in VARIANTS {
        let listener = Listener::bind_with(address, &config(has_secret))?;
        println!("{}", listener.local_addr());
        thread::spawn(move || -> Result {
            pin(core)?;
            loop {
                let mut conn = listener.accept()?;
                while let Some(message) = conn.recv()? {
                    if message[0] == ECHOED[0] {
                        conn.send(&message)?;
                    }
                }
            }
        });
    }
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}

fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}

fn time_connects(addresses: &[String]) -> Result {
    let mut micros = VARIANTS.map(|_| Vec::new());
    for _ in 0..CONNECTS {
        for (index, (_, has_secret)) in VARIANTS.into_iter().enumerate() {
            thread::sleep(PAUSE);
            let start = Instant::now();
            let conn = Connection::connect_with(&addresses[index], &config(has_secret))?;
            micros[index].push(start.elapsed().as_secs_f64() * 1e6);
            assert_eq!(conn.info().backend == Backend::Tcp, addresses[index].starts_with("tcp"));
        }
    }
    for ((address, has_secret), micros) in VARIANTS.into_iter().zip(&mut micros) {
        let secret = if has_secret { " with a secret" } else { "" };
        let first = micros[0];
        let [median, p99] = [50, 99].map(|percent| percentile(micros, percent));
        println!(
            "connect to {address}{secret}: median {median:.0} µs, p99 {p99:.0} µs, first {first:.0} µs"
        );
    }
    Ok(())
}

/// The seconds for `echoes` round trips, of which the first follows `streamed` one-way messages.
fn time_messages(conn: &mut Connection, streamed: u32, echoes: u32) -> Result<f64> {
    let start = Instant::now();
    for _ in 0..streamed {
        conn.send(&NOT_ECHOED)?;
    }
    for _ in 0..echoes {
        conn.send(&ECHOED)?;
        conn.recv()?.ok_or("the peer has closed")?;
    }
    Ok(start.elapsed().as_secs_f64())
}

fn compare_with_shm(shm: &str, auto: &str) -> Result {
    pin(two_cores()?[0])?;
    for (name, streamed, echoes) in [("round trips", 0, ROUND_TRIPS), ("stream", STREAMED, 1)] {
        let mut ratios = Vec::new();
        for _ in 0..ROUNDS {
            // New connections in each round, since the place of a ring in memory changes its speed.
            let time =
                |address| time_messages(&mut Connection::connect(address)?, streamed, echoes);
            ratios.push(time(auto)? / time(shm)?);
        }
        println!(
            "64 B {name} on auto://: {:.2} times as long as on shm://",
            percentile(&mut ratios, 50)
        );
    }
    Ok(())
}

fn read_addresses(lines: Lines<BufReader<ChildStdout>>) -> Result<Vec<String>> {
    let addresses: Vec<_> = lines.take(VARIANTS.len()).collect::<std::io::Result<_>>()?;
    if addresses.len() < VARIANTS.len() {
        return Err("the server has failed".into());
    }
    Ok(addresses)
}

fn main() -> Result {
    if std::env::args().nth(1).as_deref() == Some("--serve") {
        return serve();
    }
    let mut command = Command::new(std::env::current_exe()?);
    let mut server = command.arg("--serve").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let addresses =
        read_addresses(BufReader::new(server.stdout.take().expect("piped above")).lines())?;
    time_connects(&addresses)?;
    compare_with_shm(&addresses[0], &addresses[1])?;
    // This closes the server's standard input first.
    server.wait()?;
    Ok(())
}
