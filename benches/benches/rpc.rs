//! Calls of 32 bytes with ringway-rpc, raw and typed, one at a time, pipelined, and from tokio tasks.
//!
//! `RINGWAY_BENCH_ADDRESS` measures that address in place of shared memory and TCP.
#![allow(missing_docs, reason = "Criterion's macros make public items")]

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ringway::reactor::Reactor;
use ringway_benches::{pin, two_cores};
use ringway_rpc::{Call, Client, Method, Request, Response, Router, Server, ServerOptions};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

const RAW: u16 = 1;
const TYPED: Method<[u8; 32], [u8; 32]> = Method::new(2);
const BODY: [u8; 32] = [7; 32];
const DEPTH: usize = 128;

fn pipelined(client: &mut Client, count: u64) -> Duration {
    let start = Instant::now();
    let mut unsent = count as usize;
    while unsent > 0 || client.open_calls() > 0 {
        let room = unsent.min(DEPTH - client.open_calls());
        let mut batch = client.batch();
        for _ in 0..room {
            batch.start(Request::new(RAW, BODY));
        }
        drop(batch);
        unsent -= room;
        client.drain(|_, reply| assert_eq!(*reply.unwrap(), BODY));
    }
    start.elapsed()
}

/// Makes `count` calls from `DEPTH` tasks, each of which makes one at a time.
async fn in_tasks(client: &ringway_rpc::tokio::Client, count: u64) -> Duration {
    let start = Instant::now();
    let mut tasks = JoinSet::new();
    for first in 0..DEPTH as u64 {
        let client = client.clone();
        tasks.spawn(async move {
            for _ in (first..count).step_by(DEPTH) {
                assert_eq!(*client.call(Request::new(RAW, BODY)).await.unwrap(), BODY);
            }
        });
    }
    tasks.join_all().await;
    start.elapsed()
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Starts a tokio server on `core`, which serves until the process ends.
fn start_tokio_server(address: &str, core: usize) -> ringway::Address {
    let runtime = runtime();
    let server = runtime.block_on(ringway_rpc::tokio::Server::bind(address)).unwrap();
    let address = server.local_addr();
    let echo = async |call: Call| Ok(Response::new(call.into_payload()));
    std::thread::spawn(move || {
        pin(core).unwrap();
        runtime.block_on(server.serve(ringway_rpc::tokio::Router::new().raw(RAW, echo))).unwrap();
    });
    address
}

fn rpc(criterion: &mut Criterion) {
    let targets = match std::env::var("RINGWAY_BENCH_ADDRESS") {
        Ok(address) => vec![("given", address)],
        Err(_) => vec![("shm", "shm://".into()), ("tcp", "tcp://127.0.0.1:0".into())],
    };
    let [client_core, server_core] = two_cores().unwrap();
    let router = Router::new().raw(RAW, |call, answer| answer.send(call.body())).typed(TYPED, Ok);
    let options = ServerOptions::default().reactor(Reactor::builder().cores([server_core]));
    // The servers start before this thread is pinned, since a reactor may use only the cores of the
    // thread that starts it.
    let bind = |(name, address): (_, String)| {
        (name, Server::bind_with(&address, router.clone(), &options).unwrap(), address)
    };
    let servers: Vec<_> = targets.into_iter().map(bind).collect();
    pin(client_core).unwrap();
    for (name, server, address) in servers {
        let mut client = Client::connect(server.local_addr()).unwrap();
        let mut group = criterion.benchmark_group(format!("{name}/rpc"));
        group
            .sample_size(20)
            .warm_up_time(Duration::from_millis(300))
            .measurement_time(Duration::from_secs(1))
            .throughput(Throughput::Elements(1));
        group.bench_function("raw call", |bencher| {
            bencher.iter(|| {
                client.call_ref(Request::new(RAW, BODY), |reply| assert_eq!(*reply, BODY)).unwrap()
            });
        });
        group.bench_function("typed call", |bencher| {
            bencher.iter(|| assert_eq!(client.invoke(TYPED, &BODY).unwrap(), BODY));
        });
        group.bench_function("pipelined", |bencher| {
            bencher.iter_custom(|count| pipelined(&mut client, count))
        });

        // A given address may name one port, so the first server has to leave it.
        drop(client);
        server.shutdown().unwrap();
        let address = start_tokio_server(&address, server_core);
        let runtime = runtime();
        let client = runtime.block_on(ringway_rpc::tokio::Client::connect(address)).unwrap();
        group.bench_function("tokio tasks", |bencher| {
            bencher.iter_custom(|count| runtime.block_on(in_tasks(&client, count)))
        });
    }
}

criterion_group!(benches, rpc);
criterion_main!(benches);
