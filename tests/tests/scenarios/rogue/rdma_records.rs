//! The records of an RDMA handshake, from raw peers that are older or wrong.

use std::net::SocketAddr;

use ringway::{Connection, ErrorKind, Listener};
use ringway_card_model::raw_verbs::*;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};

use super::rdma::{ROOMY, in_mode, send_request};
use super::wire::{ListenerUnderTest, OFFERED, RECORDS, handshake, with_byte};

/// A block with the feature `v`, and the user data `hi`.
const BLOCK: &[u8] = b"\x0e\x00\x01\x00\x04\x00\x00\x01v9\x02\x00\x02\x00hi";

pub(super) fn rejection(t: &Target, listener: &Listener, request: &[u8]) -> Vec<u8> {
    send_request(t, listener, request).id.expect(RDMA_CM_EVENT_REJECTED).data
}

/// Sends `block` as the first fragment of the records, and returns the request that presents the
/// ticket from the answer.
fn request_after(t: &Target, listener: &Listener, block: &[u8]) -> Vec<u8> {
    let ticket = fastrand::u64(..).to_le_bytes();
    let answer = rejection(t, listener, &[&b"RWAY\x01\x06\0\0"[..], &ticket, block].concat());
    assert_eq!(answer[..8], *b"RWAY\x01\x06\0\0");
    let request = with_byte(with_byte(in_mode(t, handshake(0)), 23, RECORDS), 7, 8);
    [&request[..], &answer[8..16]].concat()
}

#[track_caller]
pub(super) fn assert_refused(t: &Target, listener: &Listener, request: &[u8], words: &str) {
    let answer = rejection(t, listener, request);
    let text = String::from_utf8_lossy(&answer[32..]);
    assert!(answer[5] == 3 && text.contains(words), "{text}");
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn a_ticket_works_once_and_only_when_its_records_are_whole(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config().offer_feature("v", "1"));
    let listener = &tested.listener;
    let request = request_after(t, listener, BLOCK);
    assert_refused(t, listener, &with_byte(request.clone(), 32, !request[32]), "took too long");

    let client = send_request(t, listener, &request);
    let conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    client.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    assert_eq!(conn.info().peer_feature("v").unwrap(), b"9");
    assert_eq!(conn.info().peer_data, b"hi");
    assert_refused(t, listener, &request, "took too long");

    let unfinished = request_after(t, listener, &[100, 0]);
    assert_refused(t, listener, &unfinished, "before all of its records");
    assert_refused(t, listener, &with_byte(request, 7, 0), "malformed ticket");
    let too_long = [&b"RWAY\x01\x06"[..], &[0; 10], &[0xff; 2]].concat();
    assert_refused(t, listener, &too_long, "the limit is 8192");
    tested.assert_unharmed();
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn exchanges_of_records_are_bounded_in_number(t: &Target) {
    let listener = t.listen_with(&t.config().backlog(4));
    let requests = Vec::from_iter((0..5).map(|_| request_after(t, &listener, BLOCK)));
    assert_eq!(t.fabric().card(0).pinned_bytes(), 0);
    assert_refused(t, &listener, &requests[0], "Config::backlog");
    let _client = send_request(t, &listener, &requests[1]);
    assert_eq!(listener.request_timeout(HANG_TIMEOUT).unwrap().user_data(), b"hi");
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn a_listener_that_knows_no_records_gets_a_plain_request(t: &Target) {
    let raw_listener = Id::listen((t.ip(), 0)).unwrap();
    let address = format!("rdma://{}", SocketAddr::new(t.ip(), raw_listener.port()));
    let refuse_fragment = || {
        let (id, event) = raw_listener.incoming().unwrap();
        assert_eq!(event.data[5], 6);
        assert_eq!(verb!(rdma_reject(id.raw, handshake(3).as_ptr().cast(), 32)), 0);
    };
    std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            t.enter();
            let strict = t.config().require_feature("streams", "");
            let connected = Connection::connect_with(&address, &strict);
            assert_fails(connected, ErrorKind::Incompatible, &["the listener lacks", "streams"]);
            let config = t.config().offer_feature("v", "1").user_data("hi");
            let conn = Connection::connect_with(&address, &config).unwrap();
            assert_eq!(conn.info().peer_feature("v"), None);
            conn.abort();
        });
        refuse_fragment();
        refuse_fragment();
        let (id, event) = raw_listener.incoming().unwrap();
        assert_eq!([event.data[5], event.data[7], event.data[23]], [0, 2, OFFERED]);
        assert_eq!(event.data[32..34], *b"hi");
        let end = End::new(id, ROOMY).unwrap();
        end.accept(&in_mode(t, handshake(1))).unwrap();
        client.join().unwrap();
    });
}
