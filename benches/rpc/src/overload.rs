//! Offers a server with handlers of 1 ms more calls than it can take, each with a deadline of 50 ms. A second,
//! polite client calls meanwhile at a twentieth of the capacity.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ringway::reactor::Reactor;
use ringway_benches::{Result, quantile};
use ringway_rpc::tokio::Client;
use ringway_rpc::{ErrorKind, Request, Responder, Response, Router, Server, ServerOptions};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::runtime;
use crate::server_process::{ServerProcess, wait_for_client};

const WORK: Duration = Duration::from_millis(1);
const DEADLINE: Duration = Duration::from_millis(50);
const LOAD_TIME: Duration = Duration::from_secs(3);
const ADDRESSES: [&str; 2] = ["shm://", "tcp://127.0.0.1:0"];

/// Where the work is done: in a reactor's handler; in a worker thread behind one, with `max_running`; in a
/// handler on one or two of tokio's threads; and behind a semaphore in a task, with `max_running`.
const SERVERS: [&str; 5] =
    ["reactor", "reactor-worker", "tokio", "tokio-threads", "tokio-semaphore"];

fn work() -> Response<[u8; 0]> {
    std::thread::sleep(WORK);
    Response::new([])
}

pub fn serve(kind: &str, core: usize) -> Result {
    let mut options = ServerOptions::default().reactor(Reactor::builder().cores([core]));
    if matches!(kind, "reactor-worker" | "tokio-semaphore") {
        options = options.max_running(2);
    }
    if kind.starts_with("reactor") {
        let (to_worker, calls) = mpsc::channel::<Responder>();
        std::thread::spawn(move || calls.iter().try_for_each(|responder| responder.send(work())));
        let router = match kind {
            "reactor" => Router::new().raw(1, |_, answer| answer.send(work())),
            _ => Router::new().raw(1, move |_, answer| {
                to_worker.send(answer.defer()).map_err(ringway_rpc::Error::unavailable)
            }),
        };
        let server = Server::bind_with(ADDRESSES[0], router, &options)?;
        println!("{}\n{}", server.local_addr(), server.listen(ADDRESSES[1])?);
        return runtime()?.block_on(wait_for_client());
    }
    let runtime = match kind {
        "tokio-threads" => {
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?
        }
        _ => runtime()?,
    };
    let resource = (kind == "tokio-semaphore").then(|| Arc::new(Semaphore::new(1)));
    let router = ringway_rpc::tokio::Router::new().raw(1, move |_| {
        let resource = resource.clone();
        async move {
            let Some(resource) = resource else { return Ok(work()) };
            let _permit = resource.acquire().await;
            tokio::task::spawn_blocking(work).await.map_err(ringway_rpc::Error::unavailable)
        }
    });
    runtime.block_on(async {
        let mut server = ringway_rpc::tokio::Server::bind_with(ADDRESSES[0], &options).await?;
        println!("{}\n{}", server.local_addr(), server.listen(ADDRESSES[1]).await?);
        tokio::spawn(server.serve(router));
        wait_for_client().await
    })
}

/// The calls a second that the server answers when it always has some, and none has a deadline.
async fn capacity(client: &Client) -> Result<f64> {
    const CALLS: usize = 500;
    let start = Instant::now();
    for call in Vec::from_iter((0..CALLS).map(|_| client.call(Request::new(1, [])))) {
        call.await?;
    }
    Ok(CALLS as f64 / start.elapsed().as_secs_f64())
}

/// Calls at `rate`, however slowly the answers come. Returns each call's error, if any, and its milliseconds.
async fn offer(client: &Client, rate: f64) -> Vec<(Option<ErrorKind>, f64)> {
    let mut calls = JoinSet::new();
    let start = Instant::now();
    while start.elapsed() < LOAD_TIME {
        while (calls.len() as f64) < rate * start.elapsed().as_secs_f64() {
            let call_start = Instant::now();
            let call = client.call(Request::new(1, []).timeout(DEADLINE));
            calls.spawn(async move {
                let error = call.await.err().map(|error| error.kind());
                let time = call_start.elapsed();
                (
                    error.or((time > DEADLINE).then_some(ErrorKind::DeadlineExceeded)),
                    time.as_secs_f64() * 1e3,
                )
            });
        }
        tokio::time::sleep(Duration::from_micros(1)).await;
    }
    calls.join_all().await
}

async fn measure_one(name: &str, server: &ServerProcess, address: &str) -> Result {
    let [greedy, polite] = [Client::connect(address).await?, Client::connect(address).await?];
    let capacity = capacity(&greedy).await?;
    for factor in [2.0, 10.0] {
        let memory_before = server.memory()?;
        let (calls, polite_calls) =
            tokio::join!(offer(&greedy, factor * capacity), offer(&polite, capacity / 20.0));
        let growth = server.memory()?.saturating_sub(memory_before);
        let start = Instant::now();
        greedy.call(Request::new(1, [])).await?;
        let next_call = start.elapsed().as_secs_f64() * 1e3;

        let times = |calls: &[(Option<ErrorKind>, f64)], kind| {
            Vec::from_iter(calls.iter().filter(|(error, _)| *error == kind).map(|(_, time)| *time))
        };
        let [answered, polite_answered] =
            [&calls, &polite_calls].map(|calls| times(calls, None).len() as f64);
        let refused = times(&calls, Some(ErrorKind::Overloaded));
        println!(
            "{name:<22}{capacity:>9.0}{factor:>6}{:>9.2}{:>9.3}{:>8.1}{:>8.1}{:>8.3}{next_call:>10.1}{growth:>10}",
            (answered + polite_answered) / (capacity * LOAD_TIME.as_secs_f64()),
            refused.len() as f64 / (calls.len() as f64 - answered),
            quantile(&refused, 0.5),
            quantile(&refused, 0.99),
            polite_answered / polite_calls.len() as f64,
        );
    }
    Ok(())
}

pub fn measure(cores: [usize; 2]) -> Result {
    println!(
        "load: times the capacity. in time: share of the capacity. refused: share of the other calls that failed as\n\
         overloaded, with p50 and p99 of their time in ms. polite: share of its calls in time. next call: in ms, after\n\
         the load. growth: of the server's memory, in KiB.\n"
    );
    println!(
        "{:<22} capacity  load  in time  refused     p50     p99  polite next call    growth",
        ""
    );
    for kind in SERVERS {
        let (server, addresses) = ServerProcess::start::<2>(kind, cores)?;
        for address in addresses {
            runtime()?.block_on(measure_one(
                &format!("{kind}, {}", &address[..3]),
                &server,
                &address,
            ))?;
        }
    }
    Ok(())
}
