//! Metadata on calls and replies.

use ringway::Connection;
use ringway_rpc::{ErrorKind, Metadata, Request, Response};
use ringway_tests::{Target, assert_pattern, pattern, scenario};

use crate::calls::{buffer, numbered};
use crate::either_client::{EitherClient, pairings};
use crate::raw::{self, field, message};
use crate::service::*;

/// Answers with the call's body. Its metadata is the call's, and as `padding` as many bytes as the call's
/// `pad` says.
const REFLECT: u16 = 30;

fn reflect(body: &[u8], metadata: &Metadata) -> Response {
    let add = |response: Response, (name, value)| match name {
        "pad" => response.with_metadata("padding", vec![0; number(value) as usize]),
        _ => response.with_metadata(name, value),
    };
    metadata.iter().fold(Response::new(body.to_vec()), add).with_metadata("server", "yes")
}

fn serve(t: &Target, flavor: Flavor) -> Service {
    Service::extended(t, flavor, server_options(t), |(on_reactor, on_tokio)| {
        (
            on_reactor
                .raw(REFLECT, |call, answer| answer.send(reflect(call.body(), call.metadata()))),
            on_tokio.raw(REFLECT, async |call| Ok(reflect(call.body(), call.metadata()))),
        )
    })
}

#[scenario(fewer_cards, one_device_mode)]
fn metadata_goes_both_ways_and_too_much_fails_one_call(t: &Target) {
    const MOST: usize = (16 << 10) - 8;
    for (client, server) in pairings() {
        let service = serve(t, server);
        let mut client = EitherClient::connect(client, &service.address, &options(t));
        let request = Request::new(REFLECT, pattern(1, 1000))
            .with_metadata("token", [0, 255])
            .with_metadata("é", "");
        assert!(!format!("{:?}", request.metadata()).contains("255"));
        let reply = client.call(request.attach(buffer(&client.pool(), 2, 5000))).unwrap();
        assert_pattern(&reply, 1, 1000);
        let entries = Vec::from_iter(reply.metadata().iter());
        assert_eq!(entries, [("token", &[0, 255][..]), ("é", b""), ("server", b"yes")]);

        let with_value = |len| numbered(ECHO, 1).with_metadata("", vec![0; len]);
        assert!(client.call(with_value(MOST)).unwrap().metadata().is_empty());
        assert!(
            !assert_rpc_fails(client.call(with_value(MOST + 1)), ErrorKind::TooLarge)
                .may_have_run()
        );
        let padded = Request::new(REFLECT, b"").with_metadata("pad", (MOST as u64).to_le_bytes());
        assert!(assert_rpc_fails(client.call(padded), ErrorKind::TooLarge).may_have_run());
        assert_eq!(client.call(Request::new(REFLECT, b"")).unwrap().metadata().iter().count(), 1);
    }
}

#[scenario(on(shm, tcp), because = "it tests the RPC layer alone")]
fn a_peers_oversized_metadata_fails_that_call_alone(t: &Target) {
    let oversized =
        |id| message(1, raw::METADATA, 0, id, &[field(b"name"), field(&[0; 16 << 10])].concat());
    let listener =
        ringway::Listener::bind_with(&t.address, &options(t).connection_config()).unwrap();
    for flavor in FLAVORS {
        let service = serve(t, flavor);
        let mut conn = raw::connect(t, &service.address);
        conn.send(&oversized(1)).unwrap();
        for (id, kind, code) in [(1, raw::FAILURE, raw::STATUS_TOO_LARGE), (2, raw::REPLY, 0)] {
            conn.send(&message(1, raw::CALL, ECHO, id, b"")).unwrap();
            assert_eq!(raw::next_header(&mut conn), (kind, code, id));
        }

        let address = listener.local_addr();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut client = EitherClient::connect(flavor, &address, &options(t));
                assert_rpc_fails(client.call(numbered(ECHO, 1)), ErrorKind::TooLarge);
                client.call(numbered(ECHO, 1)).unwrap();
            });
            let mut conn = listener.accept().unwrap();
            for is_oversized in [true, false] {
                let (_, _, id) = raw::next_header(&mut conn);
                if is_oversized {
                    conn.send(&oversized(id)).unwrap();
                }
                conn.send(&message(1, raw::REPLY, 0, id, b"")).unwrap();
            }
        });
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn without_the_feature_plain_calls_work_and_the_rest_is_incompatible(t: &Target) {
    for (client, server) in pairings() {
        let service = serve(t, server);
        let conn = Connection::connect_with(&service.address, &t.config()).unwrap();
        let mut client = EitherClient::from_connection(client, conn, &options(t)).unwrap();
        let refused = client.call(numbered(ECHO, 1).with_metadata("a", "b"));
        assert!(
            assert_rpc_fails(refused, ErrorKind::Incompatible)
                .message()
                .contains("\"ringway-rpc\"")
        );
        assert_rpc_fails(client.open(numbered(ECHO, 1)).recv(&mut client), ErrorKind::Incompatible);
        assert!(client.call(Request::new(REFLECT, b"")).unwrap().metadata().is_empty());
        assert_eq!(service.monitor.stats().calls, 1);
    }
}
