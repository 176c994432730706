//! Calls while the process is short of file descriptors or of pool memory.

use std::time::Duration;

use ringway::Pool;
use ringway_rpc::{Client, ErrorKind, Request, ServerOptions};
use ringway_tests::limits::SoftLimit;
use ringway_tests::{Target, assert_pattern, pattern, scenario};

use crate::calls::{buffer, numbered};
use crate::either_client::{EitherClient, pairings};
use crate::service::*;

const LARGE: usize = 100_000;
/// Long enough for the other end to run into a shortage. If it is too slow for that, the test
/// proves less but still passes.
pub(super) const A_WHILE: Duration = Duration::from_millis(100);

#[scenario(on(shm), because = "only shared memory takes its fds late")]
fn a_client_waits_for_room_with_no_fd_free(t: &Target) {
    t.alone(|t| {
        let config = t.config().ring_size(4096);
        let one_at_a_time = ServerOptions::default().config(&config).max_pending(1);
        let service = Service::at(t, &t.address, Flavor::Reactor, one_at_a_time);
        let mut client = Client::connect_with(&service.address, &options(t)).unwrap();
        let first = client.start(numbered(HOLD, 1));
        let held = service.state.take_held(1);

        let _shortage = SoftLimit::no_descriptors();
        let ids: Vec<_> =
            (0..20).map(|n| client.start(Request::new(ECHO, pattern(n, 500)))).collect();
        assert_rpc_fails(
            client.call(numbered(ECHO, 0).timeout(A_WHILE)),
            ErrorKind::DeadlineExceeded,
        );
        for held_call in held {
            held_call.release();
        }
        assert_eq!(number(&client.wait(first).unwrap()), 1);
        for (id, n) in ids.into_iter().zip(0..) {
            assert_pattern(&client.wait(id).unwrap(), n, 500);
        }
    });
}

#[scenario(fewer_cards)]
fn a_message_too_large_for_the_pool_fails_its_own_call_alone(t: &Target) {
    let config = t.config().ring_size(4096).pool_limit(4096);
    let long_refusal = || ringway_rpc::Error::application(7, "no ".repeat(10_000));
    for (client, server) in pairings() {
        let routers = (
            ringway_rpc::Router::new()
                .raw(SIZED, |_, answer| answer.send(pattern(1, LARGE)))
                .raw(REFUSE, move |_, _| Err(long_refusal())),
            ringway_rpc::tokio::Router::new()
                .raw(SIZED, async |_| Ok(pattern(1, LARGE).into()))
                .raw(
                    REFUSE,
                    move |_| async move { Err::<ringway_rpc::Response, _>(long_refusal()) },
                ),
        );
        let service = Service::of_with(t, server, &config, routers);
        let mut client =
            EitherClient::connect(client, &service.address, &options(t).config(&config));

        let foreign = Request::new(SIZED, vec![]).attach(buffer(&Pool::new(), 1, LARGE));
        for request in [Request::new(SIZED, pattern(1, LARGE)), foreign] {
            for outcome in [client.notify(request.clone()), client.call(request).map(drop)] {
                let error = assert_rpc_fails(outcome, ErrorKind::Transport);
                assert_eq!(error.transport().unwrap().kind(), ringway::ErrorKind::PoolExhausted);
            }
        }
        let error = assert_rpc_fails(client.call(numbered(SIZED, 0)), ErrorKind::Internal);
        assert!(error.message().contains("pool"), "{error}");
        let error = assert_rpc_fails(client.call(numbered(REFUSE, 0)), ErrorKind::Application);
        assert_eq!(error.code(), Some(7));
        assert!(error.message().starts_with("no no no"), "{error}");
        assert_rpc_fails(client.call(numbered(ECHO, 0)), ErrorKind::UnknownMethod);
    }
}
