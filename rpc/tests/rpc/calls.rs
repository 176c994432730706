//! Calls that go well, with the blocking client and each server.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use ringway::{Buf, Pool};
use ringway_rpc::{Client, ErrorKind, InPlace, Request, Response, Router, ServerOptions};
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_pattern, eventually, fill, is_full_run, pattern, scenario,
};

use crate::service::*;

pub(crate) fn buffer(pool: &Pool, seed: u64, len: usize) -> Buf {
    let mut buf = pool.alloc(len).unwrap();
    fill(&mut buf, seed);
    buf
}

pub(crate) fn numbered(method: u16, n: u64) -> Request<[u8; 8]> {
    Request::new(method, n.to_le_bytes())
}

#[scenario(fewer_cards)]
fn bodies_of_every_size_come_back_whole_and_aligned(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        let mut client = service.client(t);
        let ring = client.info().unwrap().max_ring_message_size;
        for len in [0, 1, 112, 113, ring - 16, ring - 15, 300_000] {
            let reply = client.call(Request::new(ECHO, pattern(1, len))).unwrap();
            assert_pattern(&reply, 1, len);
            assert_eq!((reply.as_ptr().addr() % 16, reply.attachment()), (0, None));

            let copies = client.stats().unwrap().copies;
            let request = Request::new(ECHO, InPlace::new(len, |to| fill(to, 2)));
            client.call_ref(request, |reply| assert_pattern(&reply, 2, len)).unwrap();
            assert!(!t.is_shm() || client.stats().unwrap().copies == copies);
        }
        assert_eq!(client.invoke(DIVIDE, &(-42, 6)).unwrap(), -7);
    }
}

#[scenario(fewer_cards)]
fn attachments_travel_both_ways_with_a_body_of_any_size(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        let mut client = service.client(t);
        for (body, attached) in
            [(0, 0), (5, 200_000), (240, 1), (241, 0), (241, 70_000), (50_000, 9)]
        {
            for pool in [client.pool().clone(), Pool::new()] {
                let request =
                    Request::new(ECHO, pattern(1, body)).attach(buffer(&pool, 2, attached));
                let reply = client.call(request).unwrap();
                assert_pattern(&reply, 1, body);
                assert_pattern(reply.attachment().unwrap(), 2, attached);
                assert_pattern(&reply.into_attachment().unwrap(), 2, attached);
            }
        }
        let copies = client.stats().unwrap().copies;
        let request = Request::new(ECHO, b"").attach(buffer(client.pool(), 3, 200_000));
        assert_pattern(client.call(request).unwrap().attachment().unwrap(), 3, 200_000);
        assert!(!t.is_shm() || client.stats().unwrap().copies == copies);
    }
}

#[scenario(fewer_cards)]
fn a_fallback_sees_each_call_with_its_method_and_its_connection(t: &Target) {
    fn who(id: u64, method: u16, user_data: &[u8]) -> Vec<u8> {
        [&id.to_le_bytes()[..], &method.to_le_bytes(), user_data].concat()
    }
    let blocking = Router::new()
        .raw(ECHO, |_, answer| answer.send("own"))
        .fallback(|c, answer| answer.send(who(c.connection_id(), c.method(), &c.info().peer_data)));
    let asynchronous =
        ringway_rpc::tokio::Router::new().raw(ECHO, async |_| Ok(Response::new("own"))).fallback(
            async |c| Ok(Response::new(who(c.connection_id(), c.method(), &c.info().peer_data))),
        );
    for flavor in FLAVORS {
        let service = Service::of(t, flavor, (blocking.clone(), asynchronous.clone()));
        let named = |name: &str| options(t).config(&t.config().user_data(name));
        let mut first = Client::connect_with(&service.address, &named("first")).unwrap();
        assert_eq!(&first.call(Request::new(ECHO, b"")).unwrap()[..], b"own");
        let id = number(&first.call(Request::new(50, b"")).unwrap());
        assert_eq!(first.call(Request::new(51, b"")).unwrap()[..], who(id, 51, b"first"));

        runtime().block_on(async {
            let options = named("second");
            let second = ringway_rpc::tokio::Client::connect_with(&service.address, &options);
            let second = second.await.unwrap();
            let reply = second.call(Request::new(52, b"")).await.unwrap();
            assert_ne!(number(&reply), id);
            assert_eq!(reply[..], who(number(&reply), 52, b"second"));
            assert_eq!(second.info().unwrap().backend, first.info().unwrap().backend);
            let stats = second.stats().unwrap();
            assert_eq!((stats.messages_sent, stats.messages_received), (1, 1));
            second.close().await.unwrap();
            assert!(second.info().is_none() && second.stats().is_none());
        });
    }
}

#[scenario(fewer_cards)]
fn replies_come_in_any_order(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        let mut client = service.client(t);
        let ids: Vec<_> = (0..20).map(|n| client.start(numbered(HOLD, n))).collect();
        let mut held = service.state.take_held(20);
        assert_eq!(number(&client.call(numbered(ECHO, 99)).unwrap()), 99);
        for last in held.drain(10..).rev() {
            let n = number(&last.body);
            last.release();
            let check = |id, reply: ringway_rpc::Result<ringway_rpc::PayloadRef<'_>>| {
                assert_eq!((id, number(&reply.unwrap())), (ids[n as usize], n));
            };
            assert_eq!(client.drain(check), 1);
        }
        // Replies that come while the client waits for another reply are kept.
        for held_call in held {
            held_call.release();
        }
        assert_eq!(number(&client.wait(ids[9]).unwrap()), 9);
        while client.drain(|id, reply| assert_eq!(ids[number(&reply.unwrap()) as usize], id)) > 0 {}
        assert_eq!(client.open_calls(), 0);
        assert_rpc_fails(client.wait(ids[9]), ErrorKind::InvalidInput);
    }
}

#[scenario(fewer_cards)]
fn calls_beyond_the_window_wait_and_cancelling_them_sends_nothing(t: &Target) {
    let service = Service::start(t, Flavor::Reactor);
    let mut client = Client::connect_with(&service.address, &options(t).window(3)).unwrap();
    let ids: Vec<_> = (0..10).map(|n| client.start(numbered(HOLD, n))).collect();
    let held = service.state.take_held(3);
    assert!(ids[3..9].iter().all(|&id| client.cancel(id) && !client.cancel(id)));
    let late = Request::new(HOLD, b"").timeout(Duration::from_millis(5));
    assert_rpc_fails(client.call(late), ErrorKind::DeadlineExceeded);
    assert_eq!(client.stats().unwrap().messages_sent, 3);

    for held_call in held {
        held_call.release();
    }
    assert_eq!(number(&client.wait(ids[2]).unwrap()), 2);
    assert_eq!(number(&service.state.take_held(1)[0].body), 9);
    assert_eq!(client.stats().unwrap().messages_sent, 4);
}

#[scenario(fewer_cards)]
fn a_cancellation_reaches_the_server_and_a_late_reply_is_dropped(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        let mut client = Client::connect_with(&service.address, &options(t).window(1)).unwrap();
        let id = client.start(numbered(HOLD, 1));
        let held = service.state.take_held(1).remove(0);
        assert!(!held.is_cancelled() && client.cancel(id));
        eventually("the server knows", || held.is_cancelled());
        held.release();
        // Each cancelled call is answered before its cancellation arrives, and the next call reuses
        // its place in the window.
        for n in 0..50 {
            let id = client.start(numbered(ECHO, u64::MAX));
            client.cancel(id);
            assert_eq!(number(&client.call(numbered(ECHO, n)).unwrap()), n);
        }
    }
}

#[scenario(fewer_cards)]
fn a_deadline_fails_the_call_and_reaches_the_server(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        let short = Duration::from_millis(200);
        let mut client =
            Client::connect_with(&service.address, &options(t).timeout(short)).unwrap();
        let start = Instant::now();
        let id = client.start(Request::new(HOLD, b""));
        let held = service.state.take_held(1).remove(0);
        assert!((start + short..=Instant::now() + short).contains(&held.deadline.unwrap()));
        // The client makes no call here, so the server must notice the deadline by itself.
        eventually("the server gives up", || held.is_cancelled());
        assert_rpc_fails(client.wait(id), ErrorKind::DeadlineExceeded);
        assert!(start.elapsed() >= short);

        let sent = client.stats().unwrap().messages_sent;
        assert_rpc_fails(
            client.call(numbered(COUNT, 0).deadline(start)),
            ErrorKind::DeadlineExceeded,
        );
        assert_eq!(client.stats().unwrap().messages_sent, sent);
        for timeout in [HANG_TIMEOUT, Duration::MAX] {
            assert_eq!(number(&client.call(numbered(ECHO, 5).timeout(timeout)).unwrap()), 5);
        }
    }
}

#[scenario(fewer_cards)]
fn one_way_calls_all_run_in_order_though_the_client_leaves(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::with_config(t, flavor, &t.config().ring_size(4096));
        let mut client = service.client(t);
        let count = t.scale(5_000) as u64;
        client.notify(Request::new(PANIC, b"")).unwrap();
        client.notify(Request::new(999, b"")).unwrap();
        for n in 0..count {
            client.notify(numbered(COUNT, n)).unwrap();
        }
        client.call(Request::new(ECHO, b"")).unwrap();
        assert_eq!(client.stats().unwrap().messages_received, 1);
        // The client leaves without reading these replies, and the server must go on reading.
        for n in count..count + 20 {
            client.start(Request::new(ECHO, b""));
            client.notify(numbered(COUNT, n)).unwrap();
        }
        client.close().unwrap();
        eventually("all have run", || service.state.counted.load(SeqCst) == count + 20);
    }
}

#[scenario(fewer_cards)]
fn a_server_stops_reading_at_its_limit_of_pending_calls(t: &Target) {
    for flavor in FLAVORS {
        let limited = ServerOptions::default().config(&t.config()).max_pending(4);
        let service = Service::at(t, &t.address, flavor, limited);
        let mut client = service.client(t);
        let mut other = service.client(t);
        for n in 0..4 {
            client.notify(numbered(HOLD, n)).unwrap();
        }
        for n in 4..12 {
            _ = client.start(numbered(HOLD, n));
        }
        for _ in 0..3 {
            for _ in 0..5 {
                drop(other.call(Request::new(ECHO, b"")).unwrap());
            }
            for held_call in service.state.take_held(4) {
                held_call.release();
            }
        }
        while client.drain(|_, reply| assert!(number(&reply.unwrap()) >= 4)) > 0 {}
    }
}

#[scenario(fewer_cards)]
fn floods_of_large_calls_through_the_smallest_buffers_never_deadlock(t: &Target) {
    let config = t.config().ring_size(4096).max_in_flight(4096);
    let count = t.scale(if is_full_run() { 250_000 } else { 1_500 }) as u64;
    let size = |n: u64| [8, 1_000, 1_008, 300, 5_000, 70_000, 900][n as usize % 7];
    for (flavor, window) in FLAVORS.into_iter().flat_map(|flavor| [(flavor, 1), (flavor, 256)]) {
        let service = Service::with_config(t, flavor, &config);
        let options = options(t).config(&config).window(window);
        let mut client = Client::connect_with(&service.address, &options).unwrap();
        let mut open = std::collections::HashMap::new();
        let mut started = 0;
        while started < count || !open.is_empty() {
            while started < count && open.len() < 60 {
                let mut request = Request::new(ECHO, pattern(started, size(started)));
                if started % 5 == 0 {
                    request = request.attach(buffer(client.pool(), !started, 20_000));
                }
                open.insert(client.start(request), started);
                started += 1;
            }
            client.drain(|id, reply| {
                let n = open.remove(&id).unwrap();
                let reply = reply.unwrap();
                assert_pattern(&reply, n, size(n));
                assert_eq!(reply.attachment().is_some(), n % 5 == 0);
                if let Some(attached) = reply.attachment() {
                    assert_pattern(attached, !n, 20_000);
                }
            });
        }
    }
}
