//! What fails one call alone, and what ends one connection alone.

use ringway::{Connection, Pool};
use ringway_rpc::{Client, ErrorKind, InPlace, Request};
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, pattern, scenario};

use crate::calls::{buffer, numbered};
use crate::raw::message;
use crate::service::*;

#[scenario(fewer_cards)]
fn each_kind_of_failure_fails_its_own_call_alone(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        let mut client = service.client(t);
        let bystander = client.start(numbered(HOLD, 1));
        let mut call = |method, body: &[u8], kind| {
            assert_rpc_fails(client.call(Request::new(method, body)), kind)
        };

        let refusal = call(REFUSE, b"", ErrorKind::Application);
        assert_eq!((refusal.code(), refusal.message()), (Some(403), "non è permesso"));
        assert!(call(999, b"", ErrorKind::UnknownMethod).message().contains("999"));
        call(0, b"", ErrorKind::UnknownMethod);
        for undecodable in [&b""[..], &[0xff; 30], &[2, 2, 2]] {
            call(DIVIDE.number(), undecodable, ErrorKind::Codec);
        }
        for place in [&b""[..], b"while writing the reply"] {
            assert!(!call(PANIC, place, ErrorKind::Internal).message().contains("secret"));
        }
        if flavor == Flavor::Reactor {
            call(SILENT, b"", ErrorKind::Internal);
        }
        assert_eq!(
            assert_rpc_fails(client.invoke(DIVIDE, &(1, 0)), ErrorKind::Application).code(),
            Some(22)
        );
        let other_result = ringway_rpc::Method::<(i64, i64), (i64, i64)>::new(DIVIDE.number());
        assert_rpc_fails(client.invoke(other_result, &(1, 1)), ErrorKind::Codec);

        let held = service.state.take_held(1);
        let forgotten = client.start(numbered(HOLD, 2));
        drop(service.state.take_held(1));
        assert_rpc_fails(client.wait(forgotten), ErrorKind::Internal);
        for held_call in held {
            held_call.release();
        }
        assert_eq!(number(&client.wait(bystander).unwrap()), 1);
    }
}

#[scenario(fewer_cards)]
fn sizes_at_the_maximum_pass_and_those_over_it_fail_alone(t: &Target) {
    for (flavor, ours, theirs) in [
        (Flavor::Reactor, 100_000, 1 << 20),
        (Flavor::Reactor, 1 << 20, 24),
        (Flavor::Tokio, 1 << 20, 100_000),
    ] {
        let service = Service::with_config(t, flavor, &t.config().max_message_size(theirs));
        let options = options(t).config(&t.config().max_message_size(ours));
        let mut client = Client::connect_with(&service.address, &options).unwrap();
        let max = ours.min(theirs);
        let most = ours.min(theirs) - 16;
        for len in [most + 1, (1 << 32) + 8, usize::MAX] {
            let request = Request::new(ECHO, InPlace::new(len, |_| unreachable!()));
            let error = assert_rpc_fails(client.call(request), ErrorKind::TooLarge);
            assert!(error.message().contains(&max.to_string()), "{error}");
            assert_rpc_fails(client.call(numbered(SIZED, len as u64)), ErrorKind::TooLarge);
        }
        let request = Request::new(ECHO, b"").attach(buffer(&Pool::new(), 1, max + 1));
        assert_rpc_fails(client.call(request), ErrorKind::TooLarge);
        let request = Request::new(ECHO, b"").attach(buffer(client.pool(), 1, max));
        assert_pattern(client.call(request).unwrap().attachment().unwrap(), 1, max);
        for len in [most - 1, most] {
            assert_pattern(&client.call(Request::new(ECHO, pattern(1, len))).unwrap(), 1, len);
            assert_pattern(&client.call(numbered(SIZED, len as u64)).unwrap(), 1, len);
        }
        // An error's text is cut to fit.
        let refusal =
            assert_rpc_fails(client.call(Request::new(REFUSE, b"")), ErrorKind::Application);
        assert_eq!(refusal.message(), if most == 8 { "non è p" } else { "non è permesso" });
    }
}

#[scenario(fewer_cards)]
fn a_malformed_header_ends_its_own_connection_alone(t: &Target) {
    for flavor in FLAVORS {
        let service = Service::start(t, flavor);
        let mut bystander = service.client(t);
        let bad = [
            vec![],
            message(1, 1, ECHO, 1, b"")[..15].to_vec(),
            message(2, 1, ECHO, 1, b""),
            message(1, 9, 0, 1, b""),
            message(1, 4, 0, 1, b"a reply"),
            message(1, 7, 0, 1, b""),
            // The id of a call that is pending.
            message(1, 1, HOLD, 77, b""),
        ];
        for bytes in bad {
            let mut conn = Connection::connect_with(&service.address, &t.config()).unwrap();
            conn.send(&message(1, 1, HOLD, 77, b"")).unwrap();
            conn.send(&message(1, 3, 0, 12345, b"")).unwrap();
            conn.send(&message(1, 1, ECHO, 5, b"by hand")).unwrap();
            assert_eq!(conn.recv().unwrap().unwrap()[..], message(1, 4, 0, 5, b"by hand"));
            let held = service.state.take_held(1);

            conn.send(&bytes).unwrap();
            let end = conn.recv_timeout(HANG_TIMEOUT).unwrap_err();
            assert_eq!(end.kind(), ringway::ErrorKind::PeerLost);
            ringway_tests::eventually("its calls are cancelled", || held[0].is_cancelled());
            assert_eq!(number(&bystander.call(numbered(ECHO, 3)).unwrap()), 3);
        }
    }
}

#[scenario(fewer_cards)]
fn a_client_hangs_up_on_a_malformed_reply(t: &Target) {
    let listener = t.listen();
    let address = listener.local_addr();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            t.enter();
            for bytes in [b"HTTP/1.1 400 Bad Request".to_vec(), message(1, 1, ECHO, 0, b"")] {
                let mut conn = listener.accept().unwrap();
                conn.recv().unwrap();
                conn.send(&message(1, 4, 0, u64::MAX, b"for no call")).unwrap();
                conn.send(&bytes).unwrap();
                assert_eq!(conn.recv().unwrap_err().kind(), ringway::ErrorKind::PeerLost);
            }
        });
        let mut client = Client::connect_with(&address, &options(t)).unwrap();
        assert_rpc_fails(client.call(numbered(ECHO, 1)), ErrorKind::Protocol);
        assert_rpc_fails(client.call(numbered(ECHO, 2)), ErrorKind::Protocol);
        runtime().block_on(async {
            let client = ringway_rpc::tokio::Client::connect_with(&address, &options(t)).await;
            assert_rpc_fails(client.unwrap().call(numbered(ECHO, 1)).await, ErrorKind::Protocol);
        });
    });
}
