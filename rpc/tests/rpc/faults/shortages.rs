//! Calls while the process is short of descriptors or of pool memory.

use std::time::Duration;

use ringway::Pool;
use ringway_rpc::{Client, ErrorKind, Request, ServerOptions};
use ringway_tests::{Target, assert_pattern, pattern, scenario};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::calls::{buffer, numbered};
use crate::either_client::{EitherClient, pairings};
use crate::service::*;

const BIG: usize = 100_000;
/// Long enough for the other end to meet a shortage. If it does not, the test only proves less.
pub(super) const A_WHILE: Duration = Duration::from_millis(100);

/// A limit of the process, which is low for as long as this lives.
pub(super) struct LoweredLimit(Resource, Rlimit);

impl LoweredLimit {
    pub(super) fn new(resource: Resource, limit: u64) -> Self {
        let usual = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(limit), ..usual }).unwrap();
        Self(resource, usual)
    }

    /// The standard streams take all three. `poll` refuses more descriptors than the limit.
    pub(super) fn no_descriptors() -> Self {
        Self::new(Resource::Nofile, 3)
    }
}

impl Drop for LoweredLimit {
    fn drop(&mut self) {
        setrlimit(self.0, self.1).unwrap();
    }
}

#[scenario(on(shm), because = "only shared memory takes its fds late")]
fn a_client_waits_for_room_with_no_descriptor_free(t: &Target) {
    t.alone(|t| {
        let config = t.config().ring_size(4096);
        let one_at_a_time = ServerOptions::default().config(&config).max_pending(1);
        let service = Service::at(t, &t.address, Flavor::Reactor, one_at_a_time);
        let mut client = Client::connect_with(&service.address, &options(t)).unwrap();
        let first = client.start(numbered(HOLD, 1));
        let held = service.state.take(1);

        let _shortage = LoweredLimit::no_descriptors();
        let ids: Vec<_> =
            (0..20).map(|n| client.start(Request::new(ECHO, pattern(n, 500)))).collect();
        fails(client.call(numbered(ECHO, 0).timeout(A_WHILE)), ErrorKind::DeadlineExceeded);
        held.into_iter().for_each(Held::release);
        assert_eq!(number(&client.wait(first).unwrap()), 1);
        for (id, n) in ids.into_iter().zip(0..) {
            assert_pattern(&client.wait(id).unwrap(), n, 500);
        }
    });
}

#[scenario(fewer_cards)]
fn what_no_pool_has_room_for_fails_its_own_call_alone(t: &Target) {
    let config = t.config().ring_size(4096).pool_limit(4096);
    let long_refusal = || ringway_rpc::Error::application(7, "no ".repeat(10_000));
    for (client, server) in pairings() {
        let routers = (
            ringway_rpc::Router::new()
                .raw(SIZED, |_, answer| answer.send(pattern(1, BIG)))
                .raw(REFUSE, move |_, _| Err(long_refusal())),
            ringway_rpc::tokio::Router::new().raw(SIZED, async |_| Ok(pattern(1, BIG).into())).raw(
                REFUSE,
                move |_| async move { Err::<ringway_rpc::Response, _>(long_refusal()) },
            ),
        );
        let service = Service::of_with(t, server, &config, routers);
        let mut client =
            EitherClient::connect(client, &service.address, &options(t).config(&config));

        let foreign = Request::new(SIZED, vec![]).attach(buffer(&Pool::new(), 1, BIG));
        for request in [Request::new(SIZED, pattern(1, BIG)), foreign] {
            for outcome in [client.notify(request.clone()), client.call(request).map(drop)] {
                let error = fails(outcome, ErrorKind::Transport);
                assert_eq!(error.transport().unwrap().kind(), ringway::ErrorKind::PoolExhausted);
            }
        }
        let error = fails(client.call(numbered(SIZED, 0)), ErrorKind::Internal);
        assert!(error.message().contains("pool"), "{error}");
        let error = fails(client.call(numbered(REFUSE, 0)), ErrorKind::Application);
        assert_eq!(error.code(), Some(7));
        assert!(error.message().starts_with("no no no"), "{error}");
        fails(client.call(numbered(ECHO, 0)), ErrorKind::UnknownMethod);
    }
}
