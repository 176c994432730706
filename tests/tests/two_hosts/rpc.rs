//! Remote procedure calls from one host to the other.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ringway_rpc::{Client, ClientOptions, Error, ErrorKind, Method, Request, Router, Server};
use ringway_tests::{Target, assert_pattern, fill, pattern, scenario};

use crate::host::Host;
use crate::route::{Cable, Route, Side};

const DIVIDE: Method<(i64, i64), i64> = Method::new(1);
/// Its body and its attachment are patterns of the number of calls before it. The reply is the pattern of
/// that number's complement, as long as the two together.
const NUMBERED: u16 = 2;
const CALLS: u64 = 100;

/// Starts a server for `router` on the host `server`, and a client on the other. Each host gets its own.
pub(crate) fn connect(
    host: &Host,
    route: Route,
    server: Side,
    router: Router,
) -> (Option<Server>, Option<Client>) {
    if host.side == server {
        let server = Server::bind(route.address(server, 0), router).unwrap();
        host.share_port(server.local_addr().port());
        return (Some(server), None);
    }
    let address = route.address(server, host.share_port(None));
    let options = ClientOptions::default().config(&route.config());
    let client = Client::connect_with(address, &options).unwrap();
    route.assert_taken(host.side, &client.info().unwrap());
    (None, Some(client))
}

/// The lengths of a call's body and of its attachment, if it has one.
fn lengths(number: u64) -> (usize, Option<usize>) {
    let body = if number % 50 == 20 { 200_000 } else { (1 << (number % 13)) - 1 };
    (body, (number % 50 == 30).then_some(300_000))
}

fn reply_len(number: u64) -> usize {
    let (body, attachment) = lengths(number);
    body + attachment.unwrap_or(0)
}

fn router(served: &'static AtomicU64) -> Router {
    Router::new()
        .typed(DIVIDE, |(a, b)| a.checked_div(b).ok_or_else(|| Error::application(22, "by zero")))
        .raw(NUMBERED, |call, answer| {
            let number = served.fetch_add(1, SeqCst);
            let (body, attachment) = lengths(number);
            assert_pattern(call.body(), number, body);
            assert_pattern(call.attachment().unwrap_or(&[]), number, attachment.unwrap_or(0));
            answer.send(&pattern(!number, reply_len(number))[..])
        })
}

fn make_calls(mut client: Client) {
    assert_eq!(client.invoke(DIVIDE, &(42, 6)).unwrap(), 7);
    let refused = client.invoke(DIVIDE, &(1, 0)).unwrap_err();
    assert_eq!((refused.code(), refused.message()), (Some(22), "by zero"));
    let unknown = client.call(Request::new(99, &b""[..])).unwrap_err();
    assert_eq!(unknown.kind(), ErrorKind::UnknownMethod);

    let mut pending = HashMap::new();
    for number in 0..CALLS {
        let (body, attachment) = lengths(number);
        let mut request = Request::new(NUMBERED, pattern(number, body));
        if let Some(len) = attachment {
            let mut buf = client.pool().alloc(len).unwrap();
            fill(&mut buf, number);
            request = request.attach(buf);
        }
        pending.insert(client.start(request), number);
    }
    while client.open_calls() > 0 {
        client.drain(|id, reply| {
            let number = pending.remove(&id).expect("a call has one reply");
            assert_pattern(&reply.unwrap(), !number, reply_len(number));
        });
    }
    assert!(pending.is_empty(), "{pending:?}");
    client.close().unwrap();
}

#[scenario(on(device), one_device_mode, because = "it needs two hosts")]
fn each_transport_carries_calls_replies_and_errors(t: &Target) {
    static SERVED: AtomicU64 = AtomicU64::new(0);
    t.peer().memlock(8 << 20).nofile(1024).alone(|_| {
        let host = Host::join();
        for route in Cable::Second.routes() {
            let (server, client) = connect(&host, route, Side::A, router(&SERVED));
            client.into_iter().for_each(make_calls);
            host.meet("the calls are made");
            if let Some(server) = server {
                server.shutdown().unwrap();
                assert_eq!(SERVED.swap(0, SeqCst), CALLS);
            }
        }
    });
}
