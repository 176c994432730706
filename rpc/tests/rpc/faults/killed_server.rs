//! Calls whose server is killed.

use ringway_rpc::{Backoff, Client, ErrorKind, Request, ServerOptions};
use ringway_tests::{Peer, Target, eventually, scenario};

use crate::service::*;

/// Starts a server in a process of its own. When it is sent a number, it waits for that many `HOLD`
/// calls and then sends back a line.
fn spawn_server(t: &Target, address: &str) -> (Peer, String) {
    let peer = t.peer().arg(address).spawn(|t| {
        let service =
            Service::at(t, &t.arg, Flavor::Reactor, ServerOptions::default().config(&t.config()));
        t.send_line(&service.address);
        let _held = service.state.take_held(t.recv_line().parse().unwrap());
        t.send_line("held");
        t.recv_line();
    });
    let address = peer.recv_line();
    (peer, address)
}

#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn pending_calls_fail_once_when_the_server_is_killed_and_new_ones_work(t: &Target) {
    let (server, address) = spawn_server(t, &t.address);
    let options = options(t).window(80).reconnect(Backoff::default().attempts(60));
    let mut client = Client::connect_with(&address, &options).unwrap();
    let runtime = runtime();
    let shared =
        runtime.block_on(ringway_rpc::tokio::Client::connect_with(&address, &options)).unwrap();

    let mut ids: Vec<_> = (0..100).map(|_| client.start(Request::new(HOLD, b"old"))).collect();
    let futures: Vec<_> = (0..100).map(|_| shared.call(Request::new(HOLD, b"old"))).collect();
    // A window of calls may be more than the connection holds, and the blocking client sends the
    // rest only inside its own methods.
    eventually("its window is full", || {
        assert_eq!(client.try_drain(|_, _| ()), 0);
        client.stats().unwrap().messages_sent == 80
    });
    runtime.block_on(async {
        server.send_line(160);
        let killer = tokio::task::spawn_blocking(|| {
            server.recv_line();
            server.kill();
        });
        for future in futures {
            assert_rpc_fails(future.await, ErrorKind::Transport);
        }
        killer.await.unwrap();
    });
    while client.open_calls() > 0 {
        client.drain(|id, outcome| {
            let error = assert_rpc_fails(outcome, ErrorKind::Transport);
            assert_eq!(error.transport().unwrap().kind(), ringway::ErrorKind::PeerLost);
            ids.remove(ids.iter().position(|&open| open == id).expect("a call failed twice"));
        });
    }
    assert_eq!(ids, []);

    // This call starts while no server is listening.
    let first = client.start(Request::new(ECHO, b"new"));
    assert_eq!(client.try_drain(|_, _| ()), 0);
    let (server, _) = spawn_server(t, &address);
    assert_eq!(&client.wait(first).unwrap()[..], b"new");
    for n in 0..100u64 {
        let request = Request::new(ECHO, n.to_le_bytes());
        assert_eq!(number(&runtime.block_on(shared.call(request.clone())).unwrap()), n);
        assert_eq!(number(&client.call(request).unwrap()), n);
    }
    server.send_line(0);
    assert_eq!(server.recv_line(), "held", "no old call was sent again");
}
