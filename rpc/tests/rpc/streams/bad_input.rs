//! Peers that break the rules of streams.

use ringway::Listener;
use ringway_rpc::{ErrorKind, Request};
use ringway_tests::{HANG_TIMEOUT, Target, scenario};

use super::*;
use crate::calls::numbered;
use crate::either_client::EitherClient;
use crate::raw::{
    self, CREDIT, END, ITEM_ATTACHMENT, ITEMS, METADATA, OPEN, field, message, with_detail,
};

const WINDOW: usize = 100;

/// Sequences that neither end may send on the stream `id`.
fn bad_sequences(id: u64) -> Vec<Vec<Vec<u8>>> {
    let items = |body: &[u8]| message(1, ITEMS, 0, id, body);
    vec![
        vec![items(b"")],
        vec![items(b"\x01\0\0")],
        vec![items(&[&field(b"whole")[..], b"\xff\xff\xff\xffcut"].concat())],
        vec![items(&field(&[0; WINDOW])), items(&field(b"beyond the credit"))],
        vec![with_detail(message(1, CREDIT, 0, id, b""), u32::MAX)],
        vec![message(1, CREDIT, 0, id, b"")],
        vec![message(1, ITEM_ATTACHMENT, 0, id, b"")],
        vec![message(1, END, 2, id, b"")],
        vec![message(1, END, 0, id, b""), items(&field(b"after the end"))],
        vec![message(1, OPEN, STUCK, id, b"")],
        vec![message(1, METADATA, 0, id + 1, &field(b"a name with no value"))],
    ]
}

#[scenario(on(shm, tcp), because = "it tests the RPC layer alone")]
fn a_malformed_stream_message_ends_its_own_connection_alone(t: &Target) {
    for flavor in FLAVORS {
        let (service, handlers) = serve(t, flavor, server_options(t).stream_window(WINDOW));
        let mut bystander = service.client(t);
        for sequence in bad_sequences(7) {
            let mut conn = raw::connect(t, &service.address);
            conn.send(&message(1, ITEMS, 0, 99, &field(b"for no call"))).unwrap();
            conn.send(&message(1, OPEN, STUCK, 7, b"")).unwrap();
            assert_eq!(
                conn.recv().unwrap().unwrap()[..],
                message(1, ITEMS, 0, 7, &field(b"first"))
            );
            sequence.iter().for_each(|bytes| conn.send(bytes).unwrap());
            let end = conn.recv_timeout(HANG_TIMEOUT).unwrap_err();
            assert_eq!(end.kind(), ringway::ErrorKind::PeerLost, "{sequence:?}");
            handlers.assert_all_freed(&service);
            assert_eq!(number(&bystander.call(numbered(ECHO, 3)).unwrap()), 3);
        }
    }
}

#[scenario(on(shm, tcp), because = "it tests the RPC layer alone")]
fn a_client_hangs_up_on_a_malformed_stream_message(t: &Target) {
    let listener = Listener::bind_with(&t.address, &options(t).connection_config()).unwrap();
    let address = listener.local_addr();
    for flavor in FLAVORS {
        for sequence in bad_sequences(0) {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let mut conn = listener.accept().unwrap();
                    assert_eq!(raw::next_header(&mut conn), (OPEN, STUCK, 0));
                    assert_eq!(raw::next_header(&mut conn).0, raw::CALL);
                    // The client may hang up before the last.
                    sequence.iter().for_each(|bytes| drop(conn.send(bytes)));
                    assert_eq!(conn.recv().unwrap_err().kind(), ringway::ErrorKind::PeerLost);
                });
                let mut client =
                    EitherClient::connect(flavor, &address, &options(t).stream_window(WINDOW));
                let mut stream = client.open(Request::new(STUCK, b""));
                assert_rpc_fails(client.call(numbered(ECHO, 1)), ErrorKind::Protocol);
                let end = std::iter::repeat_with(|| stream.recv(&mut client)).find(Result::is_err);
                assert_rpc_fails(end.unwrap(), ErrorKind::Protocol);
            });
        }
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn a_client_that_gives_credit_without_reading_cannot_fill_the_server(t: &Target) {
    const WINDOW: u32 = 256 << 10;
    for flavor in FLAVORS {
        let (service, handlers) = serve(t, flavor, server_options(t));
        let mut conn = raw::connect(t, &service.address);
        conn.send(&message(1, OPEN, NUMBERS, 7, &u64::MAX.to_le_bytes())).unwrap();
        eventually("the window is used up", || {
            handlers.sent.load(SeqCst) >= u64::from(WINDOW) / 68
        });
        // The ring holds only half of it.
        conn.send(&with_detail(message(1, CREDIT, 0, 7, b""), WINDOW)).unwrap();
        eventually("the server has hung up", || service.monitor.stats().connections == 0);
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn a_client_that_opens_and_cancels_without_reading_cannot_fill_the_server(t: &Target) {
    t.alone(|t| {
        let (service, handlers) = serve(t, Flavor::Reactor, server_options(t));
        let mut conn = raw::connect(t, &service.address);
        conn.send(&message(1, OPEN, NUMBERS, 0, &u64::MAX.to_le_bytes())).unwrap();
        eventually("the ring is full", || handlers.sent.load(SeqCst) >= (256 << 10) / 68);
        let mut open_and_cancel = |ids: std::ops::RangeInclusive<u64>| {
            for id in ids.clone() {
                conn.send(&message(1, OPEN, 999, id, b"")).unwrap();
                conn.send(&message(1, 3, 0, id, b"")).unwrap();
            }
            eventually("they are read", || service.monitor.stats().calls == ids.end() + 1);
            let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
            statm.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
        };
        let [before, after] = [1..=5000, 5001..=55_000].map(&mut open_and_cancel);
        assert!(after < before + (4 << 20), "from {before} to {after} bytes");
    });
}
