//! Clients and servers in a forked child.

use std::fmt::Debug;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, mpsc};

use ringway_rpc::{
    Backoff, Client, ErrorKind, InPlace, Request, Result, Router, Server, ServerOptions,
};
use ringway_tests::fork::in_child;
use ringway_tests::{HANG_TIMEOUT, Target, scenario};

use crate::calls::numbered;
use crate::service::*;

#[track_caller]
fn assert_forked(result: Result<impl Debug>) {
    let error = assert_rpc_fails(result, ErrorKind::Transport);
    assert_eq!(error.transport().map(ringway::Error::kind), Some(ringway::ErrorKind::Forked));
}

async fn promptly<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(HANG_TIMEOUT, future).await.expect("it hangs")
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_sends_none_of_its_parents_calls(t: &Target) {
    t.alone(|t| {
        let service = Service::start(t, Flavor::Reactor);
        let options = options(t).window(1).reconnect(Backoff::default());
        let mut client = Client::connect_with(&service.address, &options).unwrap();

        // The parent has lost its connection, and a call waits for the next.
        assert_rpc_fails(client.call(Request::new(HANG_UP, b"")), ErrorKind::Transport);
        let sent = client.start(numbered(HOLD, 1));
        client = in_child(client, |mut client| assert_forked(client.wait(sent)));
        ringway_tests::eventually("it has been sent", || {
            client.try_drain(|_, _| panic!("it is held"));
            !service.state.held.lock().unwrap().is_empty()
        });
        let held = service.state.take_held(1);

        let waiting = client.start(numbered(COUNT, 0));
        client = in_child(client, drop);
        client = in_child(client, |mut client| {
            assert!(client.cancel(sent));
            assert_forked(client.wait(waiting));
            assert_forked(client.call(numbered(COUNT, 0)));
            assert_forked(client.notify(numbered(COUNT, 0)));
            assert_forked(client.close());
        });

        assert_eq!(service.state.counted.load(SeqCst), 0);
        assert!(!held[0].is_cancelled());
        for held_call in held {
            held_call.release();
        }
        assert_eq!(number(&client.wait(sent).unwrap()), 1);
        client.wait(waiting).unwrap();
        assert_eq!(service.state.counted.load(SeqCst), 1);
    });
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_use_its_parents_async_client(t: &Target) {
    t.alone(|t| {
        let service = Service::start(t, Flavor::Reactor);
        let home = runtime();
        let options = options(t).window(1).reconnect(Backoff::default());
        let connecting = ringway_rpc::tokio::Client::connect_with(&service.address, &options);
        let client = home.block_on(connecting).unwrap();
        let call = client.call(numbered(HOLD, 1));
        let held = service.state.take_held(1);

        let try_all = |(mut client, call): (
            ringway_rpc::tokio::Client,
            ringway_rpc::tokio::ResponseFuture,
        )| {
            runtime().block_on(promptly(async {
                assert_forked(call.await);
                assert_forked(client.call(numbered(ECHO, 2)).await);
                assert_forked(client.notify(numbered(COUNT, 0)).await);
                let ready = std::future::poll_fn(|cx| {
                    tower_service::Service::<Request>::poll_ready(&mut client, cx)
                });
                assert_forked(ready.await);
                assert!(
                    !client.is_connected() && client.info().is_none() && client.stats().is_none()
                );
                let attached = Request::new(ECHO, b"").attach(client.pool().try_alloc(1).unwrap());
                assert_forked(client.call(attached).await);
                assert_forked(client.close().await);
            }));
        };
        let (client, call) = in_child(in_child((client, call), drop), try_all);
        assert!(!held[0].is_cancelled());
        for held_call in held {
            held_call.release();
        }
        assert_eq!(number(&home.block_on(promptly(call)).unwrap()), 1);

        // Another thread is inside the client at the fork, as it is while a body is written.
        let call = client.call(numbered(ECHO, 3));
        assert_eq!(number(&home.block_on(client.call(numbered(ECHO, 4))).unwrap()), 4);
        let (enter, entered) = mpsc::channel();
        let (leave, left) = mpsc::channel::<()>();
        let theirs = client.clone();
        let writer = std::thread::spawn(move || {
            let body = InPlace::new(8, |to| {
                to.copy_from_slice(&5u64.to_le_bytes());
                enter.send(()).unwrap();
                left.recv().unwrap_err();
            });
            theirs.call(Request::new(ECHO, body))
        });
        entered.recv().unwrap();
        let (_client, call) = in_child(in_child((client, call), drop), try_all);
        drop(leave);
        assert_eq!(number(&home.block_on(promptly(writer.join().unwrap())).unwrap()), 5);
        assert_eq!(number(&home.block_on(call).unwrap()), 3);
    });
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_stop_its_parents_server_or_answer_for_it(t: &Target) {
    t.alone(|t| {
        let (deferred, responders) = mpsc::channel();
        let deferred = Mutex::new(deferred);
        let router = Router::new().raw(HOLD, move |_, answer| {
            deferred.lock().unwrap().send(answer.defer()).unwrap();
            Ok(())
        });
        let server_options = ServerOptions::default().config(&t.config());
        let mut server = Server::bind_with(&t.address, router, &server_options).unwrap();
        let mut client = Client::connect_with(server.local_addr(), &options(t)).unwrap();
        let call = client.start(numbered(HOLD, 1));
        let mut responder = responders.recv_timeout(HANG_TIMEOUT).unwrap();

        server = in_child(server, drop);
        server = in_child(server, |server| assert_forked(server.shutdown()));
        responder = in_child(responder, drop);
        responder = in_child(responder, |responder| {
            assert!(responder.is_cancelled());
            assert_forked(responder.send("from the child"));
        });

        responder.send("from the parent").unwrap();
        assert_eq!(&client.wait(call).unwrap()[..], b"from the parent");
        let mut second = Client::connect_with(server.local_addr(), &options(t)).unwrap();
        assert_rpc_fails(second.call(numbered(ECHO, 0)), ErrorKind::UnknownMethod);
        server.shutdown().unwrap();
    });
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_serve_with_its_parents_async_server(t: &Target) {
    use ringway_rpc::tokio::{Client, Router, Server};
    t.alone(|t| {
        let home = runtime();
        let server_options = ServerOptions::default().config(&t.config());
        let mut server = home.block_on(Server::bind_with(&t.address, &server_options)).unwrap();
        server = in_child(server, drop);
        server = in_child(server, |server| {
            assert_forked(runtime().block_on(promptly(server.serve(Router::new()))));
        });

        let address = server.local_addr();
        home.spawn(server.serve(Router::new()));
        home.block_on(async {
            let client = Client::connect_with(address, &options(t)).await.unwrap();
            assert_rpc_fails(client.call(numbered(ECHO, 0)).await, ErrorKind::UnknownMethod);
        });
    });
}
