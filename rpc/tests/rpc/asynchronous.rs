//! The client for tokio.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::{Duration, Instant};

use ringway::Pool;
use ringway_rpc::tokio::Client;
use ringway_rpc::{Backoff, ClientOptions, ErrorKind, Request, ServerOptions};
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, is_full_run, pattern, scenario, seed};
use tokio::task::{JoinSet, yield_now};

use crate::calls::{buffer, numbered};
use crate::service::*;

async fn connect(service: &Service, options: ClientOptions) -> Client {
    Client::connect_with(&service.address, &options).await.unwrap()
}

async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < HANG_TIMEOUT, "waited in vain until {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

async fn take(service: &Service) -> HeldCall {
    eventually("the call is held", || !service.state.held.lock().unwrap().is_empty()).await;
    service.state.take_held(1).remove(0)
}

#[scenario(fewer_cards)]
fn tasks_share_an_async_client(t: &Target) {
    let config = t.config().ring_size(4096).max_in_flight(4096);
    let calls = t.scale(200) as u64;
    let mut threads = tokio::runtime::Builder::new_multi_thread();
    let target = t.clone();
    let threads = threads.worker_threads(2).on_thread_start(move || target.enter());
    let runtime = threads.enable_all().build().unwrap();
    for flavor in FLAVORS {
        let service = Service::with_config(t, flavor, &config);
        runtime.block_on(async {
            let client = connect(&service, options(t).config(&config).window(8)).await;
            let mut tasks = JoinSet::new();
            for (task, len) in (0..12).zip([0, 900, 20_000].into_iter().cycle()) {
                let client = client.clone();
                tasks.spawn(async move {
                    for seed in task * calls..(task + 1) * calls {
                        let request = Request::new(ECHO, pattern(seed, len));
                        assert_pattern(&client.call(request).await.unwrap(), seed, len);
                    }
                });
            }
            tasks.join_all().await;
            assert_eq!(client.invoke(DIVIDE, &(9, 3)).await.unwrap(), 3);
            assert_rpc_fails(client.invoke(DIVIDE, &(9, 0)).await, ErrorKind::Application);
            client.notify(numbered(COUNT, 0)).await.unwrap();
            client.close().await.unwrap();
            assert_rpc_fails(client.call(numbered(ECHO, 0)).await, ErrorKind::Transport);
            eventually("the one-way call has run", || service.state.counted.load(SeqCst) == 1)
                .await;
        });
    }
}

#[scenario(fewer_cards)]
fn dropping_a_future_cancels_its_call(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        runtime().block_on(async {
            let client = connect(&service, options(t).window(1)).await;
            let sent = client.call(numbered(HOLD, 1));
            let waiting = client.call(numbered(COUNT, 0));
            let held = take(&service).await;
            let late = numbered(COUNT, 0).timeout(Duration::from_millis(20));
            assert_rpc_fails(client.call(late).await, ErrorKind::DeadlineExceeded);
            drop((waiting, sent));
            eventually("the server knows", || held.is_cancelled()).await;
            assert_eq!(number(&client.call(numbered(ECHO, 2)).await.unwrap()), 2);
            assert_eq!(service.state.counted.load(SeqCst), 0);

            // A call keeps the connection open, and nothing else does.
            let last = client.call(numbered(HOLD, 3));
            drop(client);
            take(&service).await.release();
            assert_eq!(number(&last.await.unwrap()), 3);
        });
    }
}

#[scenario(fewer_cards)]
fn calls_dropped_at_random_get_no_wrong_reply_and_leak_nothing(t: &Target) {
    let rounds = t.scale(if is_full_run() { 100_000 } else { 4_000 }) as u64;
    let sizes = |n: u64| ([8, 300, 2_000][n as usize % 3], [0, 0, 100, 6_000][n as usize % 4]);
    for flavor in FLAVORS {
        let ours = Pool::new();
        let theirs = Pool::new();
        let mut random = fastrand::Rng::with_seed(seed());
        let config = t.config().ring_size(4096).max_in_flight(16 << 10);
        let service = Service::with_config(t, flavor, &config.clone().pool(&theirs));
        runtime().block_on(async {
            let client = connect(&service, options(t).config(&config.pool(&ours)).window(8)).await;
            let mut open = Vec::new();
            for n in 0..rounds {
                let mut request = Request::new(ECHO, pattern(n, sizes(n).0));
                if sizes(n).1 > 0 {
                    request = request.attach(buffer(&ours, !n, sizes(n).1));
                }
                open.push((n, client.call(request)));
                for _ in 0..random.u8(..3) {
                    yield_now().await;
                }
                if open.len() > random.usize(..16) {
                    let (n, call) = open.swap_remove(random.usize(..open.len()));
                    match random.u8(..8) {
                        0..4 => drop(call),
                        // Only a call whose reply has no pool buffer is forgotten, since that
                        // buffer would leak.
                        4 if n % 12 == 0 => std::mem::forget(call),
                        _ => {
                            let reply = call.await.unwrap();
                            assert_pattern(&reply, n, sizes(n).0);
                            assert_pattern(reply.attachment().unwrap_or(&[]), !n, sizes(n).1);
                        }
                    }
                }
                // If a buffer had been freed while in flight, this would overwrite its message.
                ours.alloc(6_000).unwrap().fill(0xEE);
            }
            drop(open);
            client.close().await.unwrap();
        });
        service.shutdown().unwrap();
        let in_use = || ours.stats().used_bytes + theirs.stats().used_bytes;
        ringway_tests::eventually("every buffer is back", || in_use() == 0);
    }
}

#[scenario(fewer_cards)]
fn an_async_client_reconnects_to_a_new_server(t: &Target) {
    let service = Service::start(t, Flavor::Tokio);
    let runtime = runtime();
    let address = service.address.clone();
    let unlimited_retries = options(t).reconnect(Backoff::default().attempts(u32::MAX));
    let client = runtime.block_on(connect(&service, unlimited_retries));
    let plain = runtime.block_on(connect(&service, options(t)));
    service.shutdown().unwrap();
    runtime.block_on(async {
        assert_rpc_fails(plain.call(numbered(ECHO, 1)).await, ErrorKind::ShuttingDown);
        eventually("the client has noticed", || !client.is_connected()).await;
        let timed = numbered(ECHO, 1).timeout(Duration::from_millis(50));
        assert_rpc_fails(client.call(timed).await, ErrorKind::DeadlineExceeded);
    });
    let call = client.call(Request::new(ECHO, b"").attach(buffer(&client.pool(), 1, 5_000)));
    let options = ServerOptions::default().config(&t.config());
    let _service = Service::at(t, address.as_ref(), Flavor::Reactor, options);
    assert_pattern(runtime.block_on(call).unwrap().attachment().unwrap(), 1, 5_000);

    // With its runtime gone, a client fails its calls and does not hang.
    let orphan = client.call(numbered(HOLD, 1));
    drop(runtime);
    assert_rpc_fails(self::runtime().block_on(orphan), ErrorKind::Transport);
}

#[scenario(fewer_cards)]
fn an_async_client_is_a_tower_service_that_is_ready_while_its_window_has_room(t: &Target) {
    let service = Service::start(t, Flavor::Tokio);
    runtime().block_on(async {
        let mut client = connect(&service, options(t).window(1)).await;
        let mut twin = client.clone();
        let mut ready = poll_fn(|cx| tower_service::Service::<Request>::poll_ready(&mut twin, cx));
        (&mut ready).await.unwrap();
        let call = tower_service::Service::call(&mut client, numbered(HOLD, 4));
        let held = take(&service).await;
        assert!(poll_fn(|cx| Poll::Ready(Pin::new(&mut ready).poll(cx).is_pending())).await);
        held.release();
        ready.await.unwrap();
        assert_eq!(number(&call.await.unwrap()), 4);
    });
}
