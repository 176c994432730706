//! Deadlines under tokio's test clock, and in a runtime other than the client's own.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use ringway_rpc::tokio::{Client, Router, Server};
use ringway_rpc::{Backoff, ErrorKind, Response};
use ringway_tests::{HANG_TIMEOUT, Target, scenario};
use tokio::sync::oneshot;
use tokio::time;

use crate::calls::numbered;
use crate::service::*;

/// Far longer than a test may run, so a day passes only on tokio's paused clock.
const DAY: Duration = Duration::from_secs(24 * 3600);
/// Also longer than a test may run, but short enough to be sent to the server as a deadline.
const HOUR: Duration = Duration::from_secs(3600);

/// `ECHO` answers after 10 ms, and `HOLD` never.
async fn bind(t: &Target) -> (Server, Router) {
    let options = ringway_rpc::ServerOptions::default().config(&t.config()).grace(HOUR);
    let router = Router::new()
        .raw(ECHO, async |call| {
            time::sleep(Duration::from_millis(10)).await;
            let left = call.deadline().map(|at| at.saturating_duration_since(Instant::now()));
            assert!(left.is_none_or(|left| left <= HANG_TIMEOUT), "it is on the system's clock");
            Ok(Response::new(call.into_payload()))
        })
        .raw(HOLD, async |_| std::future::pending::<ringway_rpc::Result<Response>>().await);
    (Server::bind_with(&t.address, &options).await.unwrap(), router)
}

#[scenario(on(sockets), because = "timers are alike on every back end")]
fn calls_are_answered_after_tokios_clock_has_jumped(t: &Target) {
    runtime().block_on(async {
        let (server, router) = bind(t).await;
        let address = server.local_addr();
        tokio::spawn(server.serve(router));
        let client =
            Client::connect_with(address, &options(t).timeout(HANG_TIMEOUT)).await.unwrap();
        time::pause();
        time::advance(DAY).await;
        time::resume();
        let request = || numbered(ECHO, 1);
        let deadline = Instant::now() + HANG_TIMEOUT;
        for request in [request(), request().timeout(HANG_TIMEOUT), request().deadline(deadline)] {
            assert_eq!(number(&client.call(request).await.unwrap()), 1);
        }
    });
}

#[scenario(on(sockets), because = "timers are alike on every back end")]
fn a_deadline_passes_with_tokios_clock(t: &Target) {
    // This server answers nothing by itself, not even at the deadline.
    let service = Service::start(t, Flavor::Reactor);
    runtime().block_on(async {
        let client = Client::connect_with(&service.address, &options(t)).await.unwrap();
        let _hold = hold_clock();
        time::advance(DAY).await;
        let mut call = pin!(client.call(numbered(HOLD, 1).timeout(HOUR)));
        time::advance(HOUR / 2).await;
        client.call(numbered(ECHO, 2)).await.unwrap();
        assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        time::advance(HOUR / 2 + Duration::from_secs(1)).await;
        assert_rpc_fails(call.await, ErrorKind::DeadlineExceeded);
    });
}

#[scenario(on(sockets), because = "timers are alike on every back end")]
fn reconnecting_and_shutting_down_keep_tokios_time(t: &Target) {
    runtime().block_on(async {
        let (server, router) = bind(t).await;
        let address = server.local_addr();
        let (stop, stopped) = oneshot::channel::<()>();
        let serving =
            tokio::spawn(server.serve_with_shutdown(router, async { drop(stopped.await) }));
        let backoff = Backoff::default().pauses(HOUR, HOUR).attempts(3);
        let client = Client::connect_with(address, &options(t).reconnect(backoff)).await.unwrap();
        let held = client.call(numbered(HOLD, 1));
        client.call(numbered(ECHO, 2)).await.unwrap();

        // From here on the clock advances by itself whenever the runtime is idle.
        time::pause();
        time::advance(DAY).await;
        let start = time::Instant::now();
        drop(stop);
        assert_rpc_fails(serving.await.unwrap(), ErrorKind::DeadlineExceeded);
        assert!(start.elapsed() >= HOUR);
        assert_rpc_fails(held.await, ErrorKind::Transport);

        let start = time::Instant::now();
        assert_rpc_fails(client.call(numbered(ECHO, 3)).await, ErrorKind::Transport);
        assert!(start.elapsed() >= HOUR, "two pauses, each of half an hour at least");
    });
}

#[scenario(on(sockets), because = "timers are alike on every back end")]
fn a_call_ends_on_time_while_its_clients_runtime_stands_still(t: &Target) {
    let service = Service::start(t, Flavor::Reactor);
    let brief = Duration::from_millis(20);
    let home = runtime();
    let other = runtime();
    let options = options(t).window(1).timeout(brief);
    let client = home.block_on(Client::connect_with(&service.address, &options)).unwrap();
    other.block_on(async {
        let start = Instant::now();
        let ends = async {
            assert_rpc_fails(client.call(numbered(HOLD, 1)).await, ErrorKind::DeadlineExceeded);
            let _fills_the_window = client.call(numbered(HOLD, 2).timeout(DAY));
            let _waits = client.call(numbered(HOLD, 3).timeout(DAY));
            assert_rpc_fails(client.call(numbered(ECHO, 4)).await, ErrorKind::DeadlineExceeded);
            assert_rpc_fails(client.notify(numbered(COUNT, 0)).await, ErrorKind::DeadlineExceeded);
        };
        time::timeout(HANG_TIMEOUT, ends).await.expect("a call has outlived its timeout");
        assert!(start.elapsed() >= 3 * brief);
    });
    let call = client.call(numbered(ECHO, 3).timeout(HANG_TIMEOUT));
    assert_eq!(number(&home.block_on(call).unwrap()), 3);
}

#[scenario(on(sockets), because = "timers are alike on every back end")]
fn a_server_ends_if_the_runtime_that_bound_it_has_shut_down(t: &Target) {
    let (server, router) = runtime().block_on(bind(t));
    let served =
        runtime().block_on(async { time::timeout(HANG_TIMEOUT, server.serve(router)).await });
    let error =
        assert_rpc_fails(served.expect("it serves nobody, and does not end"), ErrorKind::Transport);
    assert!(error.message().contains("runtime"), "{error}");
}
