//! Round trips and streams on each back end, between two threads, from 8 B to 64 MiB.
//!
//! `RINGWAY_BENCH_ADDRESS=rdma://192.0.2.1:0 cargo bench` measures that address, in both RDMA modes,
//! in place of shared memory and TCP. `RINGWAY_BENCH_MAX` lowers the largest size, in bytes.
#![allow(missing_docs, reason = "Criterion's macros make public items")]

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ringway::{Config, Connection, RdmaMode};
use ringway_benches::{Result, check, fill, size_name};

const SIZES: [usize; 8] = [8, 64, 1 << 10, 32 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20];

fn send(conn: &mut Connection, len: usize, serial: u64) -> Result {
    let mut slot = conn.reserve(len)?;
    fill(&mut slot, serial);
    Ok(slot.send()?)
}

fn receive(conn: &mut Connection, len: usize, serial: u64) -> Result {
    check(&conn.recv_ref()?.ok_or("the peer has closed")?, len, serial);
    Ok(())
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
    [near, far]: &mut [Connection; 2],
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
            send(far, SIGNAL_LEN, 0)?;
            for serial in 0..count {
                receive(far, len, serial)?;
                if let Some(len) = answer_len(serial) {
                    send(far, len, serial)?;
                }
            }
            Ok(())
        });
        receive(near, SIGNAL_LEN, 0)?;
        let start = Instant::now();
        for serial in 0..count {
            send(near, len, serial)?;
            if let Some(len) = answer_len(serial) {
                receive(near, len, serial)?;
            }
        }
        let time = start.elapsed();
        peer.join().expect("the peer does not panic")?;
        Ok(time)
    })
}

fn connections(criterion: &mut Criterion) {
    let plain = |name: &'static str, address: &str| (name, address.to_owned(), Config::default());
    let targets = match std::env::var("RINGWAY_BENCH_ADDRESS") {
        Ok(address) if address.starts_with("rdma://") => {
            let config = Config::default().rdma_mode(RdmaMode::SendReceive);
            vec![plain("rdma write ring", &address), ("rdma send-receive", address, config)]
        }
        Ok(address) => vec![plain("given", &address)],
        Err(_) => vec![plain("shm", "shm://"), plain("tcp", "tcp://127.0.0.1:0")],
    };
    let max = std::env::var("RINGWAY_BENCH_MAX")
        .map_or(usize::MAX, |max| max.parse().expect("a number of bytes"));
    for (name, address, config) in targets {
        let mut ends = Connection::pair_with(address, &config).unwrap().into();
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
                group.bench_function(size_name(len), |bencher| {
                    bencher.iter_custom(|count| run(&mut ends, workload, len, count).unwrap());
                });
            }
        }
    }
}

criterion_group!(benches, connections);
criterion_main!(benches);
