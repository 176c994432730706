//! Who is calling, and the statuses that a caller can act on.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ringway_rpc::tokio as asynchronous;
use ringway_rpc::{Error, ErrorKind, Method, Request};
use ringway_tests::{HANG_TIMEOUT, Target, eventually, scenario};
use tower::ServiceBuilder;

use crate::calls::numbered;
use crate::either_client::{EitherClient, pairings};
use crate::service::*;

struct User {
    name: String,
    calls: AtomicU64,
}

/// Answers with the shared greeting, the caller's name, the number of its earlier calls, and its connection.
const GREET: Method<(), (String, u64, u64)> = Method::new(30);

fn greet(greeting: &str, user: Option<&User>, connection: u64) -> (String, u64, u64) {
    let user = user.unwrap();
    (format!("{greeting}, {}", user.name), user.calls.fetch_add(1, SeqCst), connection)
}

#[scenario(fewer_cards, one_device_mode)]
fn hooks_admit_or_refuse_and_see_the_end_of_each_connection(t: &Target) {
    for flavor in FLAVORS {
        let (ended_tx, ended) = mpsc::channel();
        let server_options = server_options(t)
            .on_connect(|peer| match peer.user_data() {
                b"" => Err(Error::unauthenticated("é".repeat(500))),
                b"panic" => panic_silently(),
                name => Ok(User { name: String::from_utf8_lossy(name).into(), calls: 0.into() }),
            })
            .on_disconnect(move |peer| {
                let user = peer.state::<User>().unwrap();
                ended_tx.send((peer.connection_id(), user.calls.load(SeqCst))).unwrap();
            });
        let service = Service::extended(t, flavor, server_options, |(on_reactor, on_tokio)| {
            (
                on_reactor.typed_with(GREET, "Hello", |greeting, call, ()| {
                    Ok(greet(greeting, call.state(), call.connection_id()))
                }),
                on_tokio.typed_with(
                    GREET,
                    Arc::<str>::from("Hello"),
                    async |greeting, call, ()| {
                        Ok(greet(&greeting, call.state(), call.connection_id()))
                    },
                ),
            )
        });
        let connect = |name: &str| {
            let options = options(t).config(&t.config().user_data(name.as_bytes()));
            EitherClient::connect_any(flavor, &[&service.address], &options)
        };
        let refusal = assert_rpc_fails(connect("").map(drop), ErrorKind::Unauthenticated);
        assert_eq!(refusal.message(), "é".repeat(50));
        assert_rpc_fails(connect("panic").map(drop), ErrorKind::Internal);

        let mut clients = ["Ada", "Bob"].map(|name| connect(name).unwrap());
        let mut greet = |index: usize| {
            GREET.result(&clients[index].call(GREET.request(&()).unwrap()).unwrap()).unwrap()
        };
        let [ada, bob, ada_again] = [0, 1, 0].map(&mut greet);
        assert_eq!((&*ada.0, ada.1, &*bob.0, bob.1), ("Hello, Ada", 0, "Hello, Bob", 0));
        assert_eq!((ada_again.1, ada_again.2), (1, ada.2));
        let monitor = service.monitor.clone();
        assert_eq!(
            (
                monitor.stats().connections,
                monitor.stats().refused_connections,
                monitor.stats().calls
            ),
            (2, 2, 3)
        );

        let [first, _second] = clients;
        drop(first);
        assert_eq!(ended.recv_timeout(HANG_TIMEOUT), Ok((ada.2, 2)));
        service.shutdown().unwrap();
        assert_eq!(Vec::from_iter(ended.try_iter()), [(bob.2, 1)]);
        assert_eq!((monitor.stats().connections, monitor.stats().calls), (0, 3));
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn each_status_reaches_the_caller_as_its_kind(t: &Target) {
    const FAIL: Method<usize, ()> = Method::new(30);
    let statuses = || {
        [
            (Error::overloaded("why"), ErrorKind::Overloaded),
            (Error::unavailable("why"), ErrorKind::Unavailable),
            (Error::unauthenticated("why"), ErrorKind::Unauthenticated),
            (Error::permission_denied("why"), ErrorKind::PermissionDenied),
            (Error::not_found("why"), ErrorKind::NotFound),
            (Error::invalid_argument("why"), ErrorKind::InvalidArgument),
        ]
    };
    for (client, server) in pairings() {
        let fail = move |index: usize| Err(statuses()[index].0.clone());
        let service = Service::extended(t, server, server_options(t), |(on_reactor, on_tokio)| {
            (
                on_reactor.typed(FAIL, fail),
                on_tokio.typed(FAIL, move |index| std::future::ready(fail(index))),
            )
        });
        let mut client = EitherClient::connect(client, &service.address, &options(t));
        for (index, (_, kind)) in statuses().into_iter().enumerate() {
            let error = assert_rpc_fails(client.call(FAIL.request(&index).unwrap()), kind);
            assert_eq!(
                (error.message(), error.may_have_run()),
                ("why", kind != ErrorKind::Overloaded)
            );
        }
        eventually("they are counted", || service.monitor.stats().failed_calls == 6);
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn towers_timeout_and_load_shed_errors_become_statuses(t: &Target) {
    runtime().block_on(async {
        let router = asynchronous::Router::new().raw(HOLD, async |_| {
            std::future::pending::<ringway_rpc::Result<ringway_rpc::Response>>().await
        });
        let layers = ServiceBuilder::new()
            .load_shed()
            .concurrency_limit(1)
            .timeout(Duration::from_secs(3600));
        let server = asynchronous::Server::bind_with(&t.address, &server_options(t)).await.unwrap();
        let client =
            asynchronous::Client::connect_lazy([server.local_addr()], &options(t)).unwrap();
        tokio::spawn(server.serve(layers.service(router)));
        let first = client.call(numbered(HOLD, 1));
        assert_rpc_fails(client.call(Request::new(HOLD, b"")).await, ErrorKind::Overloaded);
        tokio::time::pause();
        assert_rpc_fails(first.await, ErrorKind::DeadlineExceeded);
    });
}
