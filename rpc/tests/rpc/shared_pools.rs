//! Calls and replies while another connection has all of a shared pool in flight.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use ringway::Pool;
use ringway_rpc::{ErrorKind, Request, Response, Router};
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, eventually, pattern, scenario,
};

use crate::calls::{buffer, numbered};
use crate::either_client::{EitherClient, pairings};
use crate::service::*;

const LARGE: usize = 100_000;
/// Long enough for a sender to run into the shortage. If it is too slow for that, the test proves
/// less but still passes.
const A_WHILE: Duration = Duration::from_millis(50);

/// On TCP the limit is more than both socket buffers hold, so that the whole pool can be stuck in
/// flight.
fn limited_pool(t: &Target) -> Pool {
    Pool::with_limit(if t.is_tcp() { 32 << 20 } else { 1 << 20 })
}

/// Runs `body` while all of `pool` is in flight to a peer, which reads it after `A_WHILE`.
fn while_empty<T: Send>(t: &Target, pool: &Pool, body: impl FnOnce() -> T + Send) -> T {
    let (mut sender, mut reader) = t.pair_of(&t.config().pool(pool), &t.config());
    let mut all = None;
    eventually("the pool is idle", || {
        all = pool.try_alloc(pool.limit()).ok();
        all.is_some()
    });
    sender.send_buf(all.unwrap()).unwrap();
    assert_fails(pool.try_alloc(100), ringway::ErrorKind::PoolExhausted, &[]);
    thread::scope(|scope| {
        let outcome = scope.spawn(|| {
            t.enter();
            body()
        });
        thread::sleep(A_WHILE);
        assert_eq!(reader.recv_timeout(HANG_TIMEOUT).unwrap().unwrap().len(), pool.limit());
        outcome.join().unwrap()
    })
}

#[scenario(fewer_cards)]
fn calls_wait_for_a_shared_pool_that_is_briefly_empty(t: &Target) {
    for flavor in FLAVORS {
        let pool = limited_pool(t);
        let service = Service::start(t, Flavor::Reactor);
        let options = options(t).config(&t.config().pool(&pool));
        let mut client = EitherClient::connect(flavor, &service.address, &options);

        while_empty(t, &pool, || client.notify(Request::new(COUNT, vec![0; LARGE]))).unwrap();
        eventually("it has run", || service.state.counted.load(SeqCst) == 1);
        let reply = while_empty(t, &pool, || client.call(Request::new(ECHO, pattern(1, LARGE))));
        assert_pattern(&reply.unwrap(), 1, LARGE);
        for len in [100, LARGE] {
            let foreign = Request::new(ECHO, b"").attach(buffer(&Pool::new(), 2, len));
            let reply = while_empty(t, &pool, || client.call(foreign)).unwrap();
            assert_pattern(reply.attachment().unwrap(), 2, len);
        }
    }
}

#[scenario(fewer_cards)]
fn a_call_that_waits_for_memory_meets_its_deadline_and_holds_up_no_reply(t: &Target) {
    let pool = limited_pool(t);
    let service = Service::start(t, Flavor::Reactor);
    let config = t.config().pool(&pool);
    let options = options(t).config(&config);
    let mut client = ringway_rpc::Client::connect_with(&service.address, &options).unwrap();
    let mut shared = EitherClient::connect(Flavor::Tokio, &service.address, &options);
    let (mut sender, _unread) = t.pair_of(&config, &t.config());
    sender.send_buf(pool.alloc(pool.limit()).unwrap()).unwrap();
    let large = || Request::new(ECHO, pattern(1, LARGE));

    assert_rpc_fails(client.call(large().timeout(A_WHILE)), ErrorKind::DeadlineExceeded);
    assert_rpc_fails(shared.call(large().timeout(A_WHILE)), ErrorKind::DeadlineExceeded);
    let earlier = client.start(numbered(HOLD, 1));
    let waiting = client.start(large());
    assert_eq!(client.try_drain(|_, outcome| panic!("{outcome:?}")), 0);
    for held_call in service.state.take_held(1) {
        held_call.release();
    }
    assert_eq!(number(&client.wait(earlier).unwrap()), 1);
    assert!(client.cancel(waiting));
    assert_eq!(number(&client.call(numbered(ECHO, 2)).unwrap()), 2);
}

#[scenario(fewer_cards)]
fn replies_wait_for_a_shared_pool_that_is_briefly_empty(t: &Target) {
    const ATTACHED: u16 = 10;
    fn attached(body: &[u8]) -> Response<[u8; 0]> {
        Response::new([]).attach(buffer(&Pool::new(), 2, number(body) as usize))
    }
    for (client, server) in pairings().filter(|(client, server)| client == server) {
        let routers = (
            Router::new()
                .raw(SIZED, |_, answer| answer.send(pattern(1, LARGE)))
                .raw(ATTACHED, |call, answer| answer.send(attached(call.body()))),
            ringway_rpc::tokio::Router::new()
                .raw(SIZED, async |_| Ok(pattern(1, LARGE).into()))
                .raw(ATTACHED, async |call| Ok(attached(call.body()))),
        );
        let pool = limited_pool(t);
        let service = Service::of_with(t, server, &t.config().pool(&pool), routers);
        let mut client = EitherClient::connect(client, &service.address, &options(t));

        let reply = while_empty(t, &pool, || client.call(numbered(SIZED, 0)));
        assert_pattern(&reply.unwrap(), 1, LARGE);
        for len in [100, LARGE] {
            let reply = while_empty(t, &pool, || client.call(numbered(ATTACHED, len as u64)));
            assert_pattern(reply.unwrap().attachment().unwrap(), 2, len);
        }
    }
}
