//! Mistakes in setting up a client or a server, which need no connection to show.

use ringway_rpc::{Backoff, Client, ClientOptions, ErrorKind, Router, ServerOptions};

use crate::service::assert_rpc_fails;

#[test]
fn bad_settings_and_addresses_are_refused_at_once() {
    let second = std::time::Duration::from_secs(1);
    let backoffs = [Backoff::default().attempts(0), Backoff::default().pauses(2 * second, second)];
    let bad = backoffs.map(|backoff| ClientOptions::default().reconnect(backoff));
    for options in bad.into_iter().chain([ClientOptions::default().window(0)]) {
        assert_rpc_fails(Client::connect_with("shm://unused", &options), ErrorKind::InvalidInput);
    }
    assert_rpc_fails(Client::connect("pigeon://loft"), ErrorKind::InvalidInput);
    let options = ServerOptions::default().max_pending(0);
    assert_rpc_fails(
        ringway_rpc::Server::bind_with("shm://", Router::new(), &options),
        ErrorKind::InvalidInput,
    );
}

#[test]
#[should_panic(expected = "method 1 has two handlers")]
fn a_method_cannot_have_two_handlers() {
    drop(Router::new().raw(1, |_, _| Ok(())).raw(1, |_, _| Ok(())));
}
