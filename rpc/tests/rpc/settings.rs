//! Setting up a client or a server.

use ringway::{Backend, Config};
use ringway_rpc::tokio as asynchronous;
use ringway_rpc::{Backoff, Client, ClientOptions, ErrorKind, Method, Router, ServerOptions};

use crate::service::assert_rpc_fails;

#[test]
fn bad_settings_and_addresses_are_refused_at_once() {
    let server = ServerOptions::default;
    for options in [
        server().max_running(0),
        server().max_total_calls(0),
        server().max_total_bytes(0),
        server().max_total_streams(0),
        server().stream_window(0),
        server().stream_window(usize::MAX),
    ] {
        assert_rpc_fails(
            ringway_rpc::Server::bind_with("shm://", Router::new(), &options),
            ErrorKind::InvalidInput,
        );
    }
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

#[test]
fn both_clients_and_both_servers_take_auto_and_a_secret() {
    const DOUBLE: Method<u32, u32> = Method::new(1);
    const ADDRESS: &str = "auto://127.0.0.1:0";
    let config = Config::default().secret(b"any bytes, at least 16 of them");
    let server_options = ServerOptions::default().config(&config);
    let client_options = ClientOptions::default().config(&config);
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();

    let router = Router::new().typed(DOUBLE, |n| Ok(2 * n));
    let reactor_server = ringway_rpc::Server::bind_with(ADDRESS, router, &server_options).unwrap();
    let tokio_server =
        runtime.block_on(asynchronous::Server::bind_with(ADDRESS, &server_options)).unwrap();
    let addresses = [reactor_server.local_addr(), tokio_server.local_addr()];
    runtime
        .spawn(tokio_server.serve(asynchronous::Router::new().typed(DOUBLE, async |n| Ok(2 * n))));

    for address in addresses {
        assert!(Client::connect(&address).unwrap_err().to_string().contains("permission denied"));
        let mut client = Client::connect_with(&address, &client_options).unwrap();
        assert_eq!(
            (client.invoke(DOUBLE, &21).unwrap(), client.info().unwrap().backend),
            (42, Backend::Shm)
        );
        runtime.block_on(async {
            let client =
                asynchronous::Client::connect_with(&address, &client_options).await.unwrap();
            assert_eq!(client.invoke(DOUBLE, &4).await.unwrap(), 8);
        });
    }
}
