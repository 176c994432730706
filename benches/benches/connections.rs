//! Round trips and streams on each back end, between two threads, from 8 B to 64 MiB. Each size
//! runs in place, and as `SIZE, plain` with `send` and `recv`.
//!
//! `RINGWAY_BENCH_ADDRESS=rdma://192.0.2.1:0 cargo bench` measures that address, in both RDMA modes,
//! in place of shared memory and TCP. `RINGWAY_BENCH_MAX` lowers the largest size, in bytes.
#![allow(missing_docs, reason = "Criterion's macros make public items")]

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ringway::{Config, Connection, RdmaMode};
use ringway_benches::{Result, recv_in_place, recv_owned, send_copy, send_in_place, size_name};

const SIZES: [usize; 8] = [8, 64, 1 << 10, 32 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20];

#[derive(Clone, Copy)]
enum Path {
    /// `send` and `recv`.
    Plain,
    /// `reserve` and `recv_ref`.
    InPlace,
}

/// One end of a connection.
struct End {
    conn: Connection,
    /// Where the plain path builds its messages.
    buffer: Vec<u8>,
}

impl End {
    fn send(&mut self, path: Path, len: usize, serial: u64) -> Result {
        match path {
            Path::Plain => send_copy(&mut self.conn, &mut self.buffer[..len], serial),
            Path::InPlace => send_in_place(&mut self.conn, len, serial),
        }
    }

    fn receive(&mut self, path: Path, len: usize, serial: u64) -> Result {
        match path {
            Path::Plain => recv_owned(&mut self.conn, len, serial),
            Path::InPlace => recv_in_place(&mut self.conn, len, serial),
        }
    }
}

/// The length of the messages that only signal the start or the end of a run.
const SIGNAL_LEN: usize = 8;

#[derive(Clone, Copy)]
enum Workload {
    /// Each message is echoed.
    RoundTrip,
    /// Only the last message is answered.
    Stream,
}

/// Times `count` messages.
fn run(
    [near, far]: &mut [End; 2],
    path: Path,
    workload: Workload,
    len: usize,
    count: u64,
) -> Result<Duration> {
    let answer_len = |serial| match workload {
        Workload::RoundTrip => Some(len),
        Workload::Stream => (serial + 1 == count).then_some(SIGNAL_LEN),
    };
    std::thread::scope(|scope| {
        let peer = scope.spawn(|| -> Result {
            far.send(path, SIGNAL_LEN, 0)?;
            for serial in 0..count {
                far.receive(path, len, serial)?;
                if let Some(len) = answer_len(serial) {
                    far.send(path, len, serial)?;
                }
            }
            Ok(())
        });
        near.receive(path, SIGNAL_LEN, 0)?;
        let start = Instant::now();
        for serial in 0..count {
            near.send(path, len, serial)?;
            if let Some(len) = answer_len(serial) {
                near.receive(path, len, serial)?;
            }
        }
        let time = start.elapsed();
        peer.join().expect("the peer does not panic")?;
        Ok(time)
    })
}

fn connections(criterion: &mut Criterion) {
    let default = |name: &'static str, address: &str| (name, address.to_owned(), Config::default());
    let targets = match std::env::var("RINGWAY_BENCH_ADDRESS") {
        Ok(address) if address.starts_with("rdma://") => {
            let config = Config::default().rdma_mode(RdmaMode::SendReceive);
            vec![default("rdma write ring", &address), ("rdma send-receive", address, config)]
        }
        Ok(address) => vec![default("given", &address)],
        Err(_) => vec![default("shm", "shm://"), default("tcp", "tcp://127.0.0.1:0")],
    };
    let max = std::env::var("RINGWAY_BENCH_MAX")
        .map_or(usize::MAX, |max| max.parse().expect("a number of bytes"));
    for (name, address, config) in targets {
        let conns: [Connection; 2] = Connection::pair_with(address, &config).unwrap().into();
        let mut ends = conns.map(|conn| End { conn, buffer: vec![0; SIZES[SIZES.len() - 1]] });
        for (title, workload) in [("round trip", Workload::RoundTrip), ("stream", Workload::Stream)]
        {
            let mut group = criterion.benchmark_group(format!("{name}/{title}"));
            group
                .sample_size(20)
                .warm_up_time(Duration::from_millis(300))
                .measurement_time(Duration::from_secs(1));
            for len in SIZES.into_iter().filter(|&len| len <= max) {
                group.throughput(match workload {
                    Workload::RoundTrip => Throughput::Elements(1),
                    Workload::Stream => Throughput::Bytes(len as u64),
                });
                for (suffix, path) in [(", plain", Path::Plain), ("", Path::InPlace)] {
                    group.bench_function(size_name(len) + suffix, |bencher| {
                        bencher.iter_custom(|count| {
                            run(&mut ends, path, workload, len, count).unwrap()
                        });
                    });
                }
            }
        }
    }
}

criterion_group!(benches, connections);
criterion_main!(benches);
