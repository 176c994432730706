//! Calls on shared memory, TCP and an RDMA device.

#[macro_use]
mod scenarios;

mod faults;

use ringway::Wait;
use ringway_rpc::{
    Backoff, Client, ClientOptions, ErrorKind, InPlace, Request, Router, ServerOptions,
};
use ringway_tests::{Peer, Target, allocations, eventually, scenarios};
use scenarios::service::{ECHO, Flavor, HOLD, Service, fails, number, options, runtime};

common_scenarios!([sockets, device]);
scenarios!([sockets, device]: pending_calls_fail_once_when_the_server_is_killed_and_new_ones_work);
scenarios!([shm]: a_raw_call_allocates_nothing_at_either_end);

/// A server in a process of its own, which says when it holds a window of calls.
fn spawn_server(t: &Target, address: &str) -> (Peer, String) {
    let peer = t.peer().arg(address).spawn(|t| {
        let service =
            Service::at(t, &t.arg, Flavor::Reactor, ServerOptions::default().config(&t.config()));
        t.tell(&service.address);
        let _held = service.state.take(t.hear().parse().unwrap());
        t.tell("held");
        t.hear();
    });
    let address = peer.hear();
    (peer, address)
}

fn pending_calls_fail_once_when_the_server_is_killed_and_new_ones_work(t: &Target) {
    let (server, address) = spawn_server(t, &t.address);
    let options = options(t).window(80).reconnect(Backoff::default().attempts(60));
    let mut client = Client::connect_with(&address, &options).unwrap();
    let runtime = runtime();
    let shared =
        runtime.block_on(ringway_rpc::tokio::Client::connect_with(&address, &options)).unwrap();

    let mut ids: Vec<_> = (0..100).map(|_| client.start(Request::new(HOLD, b"old"))).collect();
    let futures: Vec<_> = (0..100).map(|_| shared.call(Request::new(HOLD, b"old"))).collect();
    // A window may be more than the connection holds, and this client sends only when it is called.
    eventually("its window is full", || {
        assert_eq!(client.try_drain(|_, _| ()), 0);
        client.stats().unwrap().messages_sent == 80
    });
    runtime.block_on(async {
        server.tell(160);
        let killer = tokio::task::spawn_blocking(|| {
            server.hear();
            server.kill();
        });
        for future in futures {
            fails(future.await, ErrorKind::Transport);
        }
        killer.await.unwrap();
    });
    while client.open_calls() > 0 {
        client.drain(|id, outcome| {
            let error = fails(outcome, ErrorKind::Transport);
            assert_eq!(error.transport().unwrap().kind(), ringway::ErrorKind::PeerLost);
            ids.remove(ids.iter().position(|&open| open == id).expect("a call failed twice"));
        });
    }
    assert_eq!(ids, []);

    // This one starts while nobody listens.
    let first = client.start(Request::new(ECHO, b"new"));
    assert_eq!(client.try_drain(|_, _| ()), 0);
    let (server, _) = spawn_server(t, &address);
    assert_eq!(&client.wait(first).unwrap()[..], b"new");
    for n in 0..100u64 {
        let request = Request::new(ECHO, n.to_le_bytes());
        assert_eq!(number(&runtime.block_on(shared.call(request.clone())).unwrap()), n);
        assert_eq!(number(&client.call(request).unwrap()), n);
    }
    server.tell(0);
    assert_eq!(server.hear(), "held", "no old call was sent again");
}

fn a_raw_call_allocates_nothing_at_either_end(t: &Target) {
    t.alone(|t| {
        // Going to sleep in epoll may allocate, and is no part of a call.
        let core = rustix::thread::sched_getcpu();
        let spinning = ringway::reactor::Reactor::builder().cores([core]).wait(Wait::Spin);
        let service =
            Service::at(t, &t.address, Flavor::Reactor, ServerOptions::default().reactor(spinning));
        let mut client = service.client(t);
        let mut round = || {
            let request = || Request::new(ECHO, [7; 32]);
            assert_eq!(client.call(request()).unwrap().len(), 32);
            let timed = Request::new(ECHO, InPlace::new(500, |to| to.fill(1)));
            let timed = timed.timeout(ringway_tests::PATIENCE);
            assert_eq!(client.call_ref(timed, |reply| reply.len()).unwrap(), 500);
            let ids = [(); 8].map(|()| client.start(request()));
            assert!(ids.into_iter().rev().all(|id| client.wait(id).is_ok()));
            let mut batch = client.batch();
            (0..64).for_each(|_| _ = batch.start(request()));
            drop(batch);
            while client.drain(|_, reply| assert_eq!(reply.unwrap().len(), 32)) > 0 {}
        };
        (0..200).for_each(|_| round());
        let before = allocations();
        (0..200).for_each(|_| round());
        assert_eq!(allocations() - before, 0);
    });
}

#[test]
fn bad_settings_and_addresses_are_refused_at_once() {
    let second = std::time::Duration::from_secs(1);
    let backoffs = [Backoff::default().attempts(0), Backoff::default().pauses(2 * second, second)];
    let bad = backoffs.map(|backoff| ClientOptions::default().reconnect(backoff));
    for options in bad.into_iter().chain([ClientOptions::default().window(0)]) {
        fails(Client::connect_with("shm://unused", &options), ErrorKind::InvalidInput);
    }
    fails(Client::connect("pigeon://loft"), ErrorKind::InvalidInput);
    let options = ServerOptions::default().max_pending(0);
    fails(
        ringway_rpc::Server::bind_with("shm://", Router::new(), &options),
        ErrorKind::InvalidInput,
    );
}

#[test]
#[should_panic(expected = "method 1 has two handlers")]
fn a_method_cannot_have_two_handlers() {
    drop(Router::new().raw(1, |_, _| Ok(())).raw(1, |_, _| Ok(())));
}
