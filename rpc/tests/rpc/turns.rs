//! What the calls of one turn share, on a tokio runtime with one thread. Where the time that a turn may
//! take would change a count, tokio's clock is paused.

use std::collections::HashSet;
use std::future::{Ready, ready};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ringway::Address;
use ringway_rpc::tokio::{Client, Router, Server};
use ringway_rpc::{Call, Error, ErrorKind, Response, Result, ServerOptions};
use ringway_tests::{Target, scenario};
use tokio::task::{JoinSet, yield_now};
use tower_service::Service as TowerService;

use crate::calls::numbered;
use crate::service::*;

/// Serves `service` in the current runtime.
async fn serve<S>(t: &Target, service: S) -> Address
where
    S: TowerService<Call, Response = Response, Error = Error, Future: Send>,
    S: Clone + Send + 'static,
{
    let options = ServerOptions::default().config(&t.config());
    let server = Server::bind_with(&t.address, &options).await.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve(service));
    address
}

/// A client of a server whose `ECHO` calls `observe`, and is ready at once.
async fn client_of(t: &Target, observe: impl Fn() + Send + Sync + 'static) -> Client {
    let router = Router::new().raw(ECHO, move |call| {
        observe();
        ready(Ok(Response::new(call.into_payload())))
    });
    Client::connect_with(serve(t, router).await, &options(t).window(1000)).await.unwrap()
}

/// Starts all the calls, and then awaits them.
async fn call_at_once(client: &Client, count: u64) {
    let calls: Vec<_> = (0..count).map(|n| (n, client.call(numbered(ECHO, n)))).collect();
    for (n, call) in calls {
        assert_eq!(number(&call.await.unwrap()), n);
    }
}

fn writes(client: &Client) -> u64 {
    client.stats().unwrap().doorbells
}

#[scenario(fewer_cards, one_device_mode)]
fn handlers_that_are_ready_at_once_get_no_tasks(t: &Target) {
    runtime().block_on(async {
        let tasks = Arc::new(Mutex::new(HashSet::new()));
        let seen = tasks.clone();
        let client = client_of(t, move || _ = seen.lock().unwrap().insert(tokio::task::id())).await;
        call_at_once(&client, 100).await;
        assert_eq!(tasks.lock().unwrap().len(), 1);
    });
}

#[scenario(on(tcp, tls), because = "only there is a flush always a write")]
fn callers_that_are_woken_together_share_their_writes(t: &Target) {
    const TASKS: u64 = 128;
    const ROUNDS: u64 = 20;
    runtime().block_on(async {
        let client = client_of(t, || ()).await;
        let _hold = hold_clock();
        let mut tasks = JoinSet::new();
        for _ in 0..TASKS {
            let client = client.clone();
            tasks.spawn(async move {
                for n in 0..ROUNDS {
                    assert_eq!(number(&client.call(numbered(ECHO, n)).await.unwrap()), n);
                }
            });
        }
        tasks.join_all().await;
        // No reply has woken the callers of the first round.
        assert!(writes(&client) <= TASKS + TASKS * ROUNDS / 16, "{}", writes(&client));
    });
}

#[scenario(on(tcp, tls), because = "only there is a flush always a write")]
fn a_burst_of_calls_shares_writes_and_is_sent_while_the_runtime_stands_still(t: &Target) {
    const CALLS: usize = 200;
    let service = Service::start(t, Flavor::Reactor);
    let runtime = runtime();
    let client = runtime.block_on(Client::connect_with(&service.address, &options(t))).unwrap();
    let _calls = [(); CALLS].map(|()| client.call(numbered(HOLD, 0)));
    service.state.take_held(CALLS);
    assert!(writes(&client) < CALLS as u64, "each call had a write of its own");
}

#[scenario(on(tcp, tls), because = "only there is a flush always a write")]
fn a_woken_caller_that_never_runs_holds_up_no_call_and_delays_only_one(t: &Target) {
    runtime().block_on(async {
        let client = client_of(t, || ()).await;
        let mut neglected = [0; 8].map(|n| Box::pin(client.call(numbered(ECHO, n))));
        for call in &mut neglected {
            assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        // The neglected replies come before this one, so the next call waits for their callers.
        client.call(numbered(ECHO, 0)).await.unwrap();
        for round in 0..5 {
            let before = writes(&client);
            let call = client.call(numbered(ECHO, round));
            assert_eq!(writes(&client) - before, u64::from(round > 0), "round {round}");
            assert_eq!(number(&call.await.unwrap()), round);
        }
    });
}

#[scenario(on(tcp, tls), because = "only there is a reply invisible until it is flushed")]
fn the_replies_of_a_turn_share_a_write(t: &Target) {
    const CALLS: usize = 32;
    let runtime = runtime();
    let client = Arc::new(Mutex::new(None::<ringway_rpc::Client>));
    let replies_seen = Arc::new(Mutex::new(Vec::new()));
    let (shared_client, seen) = (client.clone(), replies_seen.clone());
    let router = Router::new().raw(ECHO, move |_| {
        let mut client = shared_client.lock().unwrap();
        seen.lock().unwrap().push(client.as_mut().unwrap().try_drain(|_, _| ()));
        ready(Ok(Response::new([])))
    });
    runtime.block_on(async {
        let address = serve(t, router).await;
        let options = options(t);
        let connect = move || ringway_rpc::Client::connect_with(address, &options).unwrap();
        let mut connected = tokio::task::spawn_blocking(connect).await.unwrap();
        let _hold = hold_clock();
        let mut batch = connected.batch();
        for _ in 0..CALLS {
            batch.start(numbered(ECHO, 0));
        }
        drop(batch);
        *client.lock().unwrap() = Some(connected);
        while replies_seen.lock().unwrap().len() < CALLS {
            yield_now().await;
        }
    });
    assert_eq!(*replies_seen.lock().unwrap(), [0; CALLS]);
}

/// The most handlers that run between two of the runtime's checks of its timers and I/O.
async fn longest_run_of_handlers(t: &Target, calls: u64, handler_time: Duration) -> usize {
    let run = Arc::new(AtomicUsize::new(0));
    let counted = run.clone();
    let observe = move || {
        counted.fetch_add(1, SeqCst);
        std::thread::sleep(handler_time);
    };
    let client = client_of(t, observe).await;
    let calling = tokio::spawn(async move { call_at_once(&client, calls).await });
    let mut longest = 0;
    while !calling.is_finished() {
        // This returns after the next of those checks.
        yield_now().await;
        longest = longest.max(run.swap(0, SeqCst));
    }
    calling.await.unwrap();
    longest
}

#[scenario(on(sockets), because = "turns are alike on every back end")]
fn a_flooded_server_lets_the_runtime_check_its_timers(t: &Target) {
    runtime().block_on(async {
        let quick = longest_run_of_handlers(t, 1000, Duration::ZERO).await;
        assert!(quick <= 64, "{quick}");
        let slow = longest_run_of_handlers(t, 20, Duration::from_millis(1)).await;
        assert!(slow <= 2, "{slow}");
    });
}

/// A service that is not ready when it is first asked. For the first call it panics instead, and for
/// the second it fails.
struct Hesitant {
    clones: Arc<AtomicUsize>,
    number: usize,
    times_asked: u32,
}

impl Clone for Hesitant {
    fn clone(&self) -> Self {
        let number = self.clones.fetch_add(1, SeqCst);
        Self { clones: self.clones.clone(), number, times_asked: 0 }
    }
}

impl TowerService<Call> for Hesitant {
    type Response = Response;
    type Error = Error;
    type Future = Ready<Result<Response>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.times_asked += 1;
        // The first clone is the connection's.
        match self.number {
            1 => panic_silently(),
            2 => Poll::Ready(Err(Error::application(7, "not now"))),
            _ if self.times_asked > 1 => Poll::Ready(Ok(())),
            _ => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn call(&mut self, call: Call) -> Self::Future {
        assert!(self.times_asked > 1, "it was called before it was ready");
        ready(Ok(Response::new(call.body().to_vec())))
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn a_service_that_panics_fails_or_waits_before_it_is_ready_affects_one_call(t: &Target) {
    runtime().block_on(async {
        let service = Hesitant { clones: Arc::default(), number: 0, times_asked: 0 };
        let client = Client::connect_with(serve(t, service).await, &options(t)).await.unwrap();
        assert_rpc_fails(client.call(numbered(ECHO, 1)).await, ErrorKind::Internal);
        assert_rpc_fails(client.call(numbered(ECHO, 2)).await, ErrorKind::Application);
        call_at_once(&client, 3).await;
    });
}
