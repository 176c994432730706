//! Servers at several addresses, and the ways in which a client gets its connection.

use std::time::Duration;

use ringway::{Address, Connection};
use ringway_rpc::tokio as asynchronous;
use ringway_rpc::{Backoff, Client, Error, ErrorKind, Method, Request, Router, Server};
use ringway_tests::{Target, scenario};

use crate::calls::numbered;
use crate::either_client::EitherClient;
use crate::service::*;
use crate::streams;

/// An address at which nobody listens.
fn vacant_address() -> Address {
    format!("shm://vacant-{}", fastrand::u64(..)).parse().unwrap()
}

#[scenario(fewer_cards, one_device_mode)]
fn one_server_serves_several_addresses(t: &Target) {
    const BACKEND: Method<(), String> = Method::new(1);
    let check = |addresses: [Address; 2]| {
        for (address, options) in addresses.iter().zip([Default::default(), options(t)]) {
            let backend = Client::connect_with(address, &options).unwrap().invoke(BACKEND, &());
            assert_eq!(backend.unwrap(), address.backend().to_string());
        }
    };
    let router =
        Router::new().typed_with(BACKEND, (), |(), call, ()| Ok(call.info().backend.to_string()));
    let server = Server::bind("shm://", router).unwrap();
    check([server.local_addr(), server.listen_with(&t.address, &t.config()).unwrap()]);
    assert_rpc_fails(server.listen(server.local_addr()), ErrorKind::Transport);
    assert_eq!(server.stats().calls, 2);

    let runtime = runtime();
    let mut server = runtime.block_on(asynchronous::Server::bind("shm://")).unwrap();
    let addresses = [
        server.local_addr(),
        runtime.block_on(server.listen_with(&t.address, &t.config())).unwrap(),
    ];
    let router = asynchronous::Router::new()
        .typed_with(BACKEND, (), async |(), call, ()| Ok(call.info().backend.to_string()));
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            t.enter();
            let _stop = stop;
            check(addresses);
        });
        runtime
            .block_on(server.serve_with_shutdown(router, async { drop(stopped.await) }))
            .unwrap();
    });
}

#[scenario(on(shm, tcp), because = "it tests the RPC layer alone")]
fn a_client_takes_the_first_address_that_works_and_fails_over(t: &Target) {
    for flavor in FLAVORS {
        let [first, second] = [(); 2].map(|()| Service::start(t, Flavor::Reactor));
        let vacant = vacant_address();
        let addresses = [&vacant, &first.address.clone(), &second.address.clone()];
        let options = options(t).reconnect(Backoff::default().attempts(1));
        let mut client = EitherClient::connect_any(flavor, &addresses, &options).unwrap();
        client.call(numbered(ECHO, 1)).unwrap();
        assert_rpc_fails(client.call(Request::new(HANG_UP, b"")), ErrorKind::Transport);
        assert_eq!((first.monitor.stats().calls, second.monitor.stats().calls), (2, 0));
        first.shutdown().unwrap();
        assert_rpc_fails(client.call(Request::new(HANG_UP, b"")), ErrorKind::Transport);
        assert_eq!(second.monitor.stats().calls, 1);
        second.shutdown().unwrap();

        let errors = [
            client.call(numbered(ECHO, 1)).map(drop),
            EitherClient::connect_any(flavor, &addresses, &options).map(drop),
        ];
        for error in errors.map(|error| assert_rpc_fails(error, ErrorKind::Transport)) {
            assert!(
                addresses.iter().all(|address| error.message().contains(address.as_str())),
                "{error}"
            );
        }
        assert_rpc_fails(
            EitherClient::connect_any(flavor, &[], &options).map(drop),
            ErrorKind::InvalidInput,
        );
    }
    assert_rpc_fails(
        Client::connect_lazy(["shm://a", "nonsense://"], &options(t)),
        ErrorKind::InvalidInput,
    );
}

#[scenario(on(shm), because = "its server must come to a known address")]
fn a_lazy_client_says_why_its_time_ran_out_and_works_once_the_server_is_up(t: &Target) {
    for flavor in FLAVORS {
        let address = vacant_address();
        let options = options(t).reconnect(Backoff::default().attempts(u32::MAX));
        let mut client = EitherClient::connect_lazy(flavor, &[&address], &options).unwrap();
        let mut error = Error::unavailable("");
        // The first deadline may pass before the first attempt has ended.
        while error.transport().is_none() {
            let timed = client.call(numbered(ECHO, 1).timeout(Duration::from_millis(30)));
            error = assert_rpc_fails(timed, ErrorKind::DeadlineExceeded);
            assert!(
                error.message().contains("with no connection") && !error.may_have_run(),
                "{error}"
            );
        }
        let cause = error.transport().unwrap();
        assert!(
            cause.kind() == ringway::ErrorKind::Refused
                && error.message().contains(&cause.to_string())
        );

        let service = Service::at(t, address.as_str(), flavor, server_options(t));
        assert_eq!(number(&client.call(numbered(ECHO, 2)).unwrap()), 2);
        drop(service);

        let refusing =
            server_options(t).on_connect(|_| Err::<(), _>(Error::permission_denied("never")));
        let service = Service::at(t, &t.address, flavor, refusing);
        let mut client = EitherClient::connect_lazy(flavor, &[&service.address], &options).unwrap();
        assert_rpc_fails(client.call(numbered(ECHO, 3)), ErrorKind::PermissionDenied);
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn a_client_can_be_made_from_a_connection(t: &Target) {
    let (service, _) = streams::serve(t, Flavor::Reactor, server_options(t));
    let connect =
        || Connection::connect_with(&service.address, &options(t).connection_config()).unwrap();
    for flavor in FLAVORS {
        let mut client = EitherClient::from_connection(flavor, connect(), &options(t)).unwrap();
        let mut stream = client.open(Request::new(streams::MIRROR, b""));
        stream.send(&mut client, b"item").unwrap();
        assert_eq!(stream.recv(&mut client).unwrap().unwrap(), b"item");
        let reconnecting = options(t).reconnect(Backoff::default());
        let refused = EitherClient::from_connection(flavor, connect(), &reconnecting);
        assert_rpc_fails(refused.map(drop), ErrorKind::InvalidInput);
    }
}
