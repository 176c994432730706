//! The records of a handshake, from peers that are newer, older or wrong.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ringway::{Config, Connection, ErrorKind, Listener};
use ringway_shm_peer::files::{ring_with, send_files};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};

use super::handshake::{connect_raw, refusal};
use super::wire::{ListenerUnderTest, ONE_SIDED, RECORDS, handshake, with_byte};

const CONTINUE: u8 = 5;

fn with_records(handshake: Vec<u8>) -> Vec<u8> {
    with_byte(handshake, 23, RECORDS)
}

fn block(records: &[u8]) -> Vec<u8> {
    [&(records.len() as u16).to_le_bytes()[..], records].concat()
}

fn read<const N: usize>(mut socket: impl Read) -> [u8; N] {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

/// A raw client that has been asked for its records.
fn client_asked_for_records(t: &Target, listener: &Listener, request: &[u8]) -> File {
    let mut socket = connect_raw(listener);
    if t.is_shm() {
        let copy = UnixStream::from(OwnedFd::from(socket.try_clone().unwrap()));
        send_files(&copy, request, &[ring_with(&[])]);
    } else {
        socket.write_all(request).unwrap();
    }
    assert_eq!(read::<32>(&socket)[5], CONTINUE);
    socket
}

#[scenario(on(sockets), because = "the peer is a raw socket")]
fn a_newer_clients_unknown_bits_and_records_are_skipped(t: &Target) {
    let listener = t.listen_with(&t.config().offer_feature("v", "ours").offer_feature("w", ""));
    let request = with_byte(with_byte(handshake(0), 23, 0x80 | RECORDS), 27, 0xff);
    let mut socket = client_asked_for_records(t, &listener, &request);
    let unknown = [&b"\xff\x7f\x00\x10"[..], &[0xff; 4096]].concat();
    socket.write_all(&block(&[&unknown[..], b"\x01\x00\x04\x00\x00\x01v9"].concat())).unwrap();

    let conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    assert_eq!(conn.info().peer_feature("v").unwrap(), b"9");
    let answer = read::<32>(&socket);
    assert_eq!([answer[5], answer[23], answer[26], answer[27]], [1, RECORDS, 0, 0]);
    assert_eq!(&read::<13>(&socket), b"\x0b\x00\x01\x00\x07\x00\x00\x01vours");
}

#[scenario(on(sockets), because = "the peer is a raw socket")]
fn garbled_or_late_records_never_reach_the_application(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    for (records, words) in [
        (block(b"\x01\x00\x09\x00cut"), "malformed record"),
        (block(b"\x01\x00\x03\x00\x00\x01\x1b"), "malformed record"),
        (8193u16.to_le_bytes().into(), "the limit is 8192"),
    ] {
        let mut socket = client_asked_for_records(t, &tested.listener, &with_records(handshake(0)));
        socket.write_all(&records).unwrap();
        let reason = refusal(socket);
        assert!(reason.contains(words), "{reason}");
    }
    let _silent = client_asked_for_records(t, &tested.listener, &with_records(handshake(0)));
    tested.assert_unharmed();

    let listener = t.listen_with(&t.config().connect_timeout(Duration::from_secs(2)));
    assert!(
        refusal(client_asked_for_records(t, &listener, &with_records(handshake(0))))
            .contains("in time")
    );
    assert!(listener.try_request().unwrap().is_none());
}

/// Connects to a raw listener that sends `answer`. Returns the outcome, and all that the client sent.
fn connect_to(answer: Vec<u8>, config: &Config) -> (ringway::Result<Option<Vec<u8>>>, Vec<u8>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    let raw_listener = std::thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        let mut received = read::<32>(&socket).to_vec();
        socket.write_all(&answer).unwrap();
        // The read ends with a reset, or when the client closes.
        let _ = socket.read_to_end(&mut received);
        received
    });
    let outcome = Connection::connect_with(address, config).map(|conn| {
        let value = conn.info().peer_feature("v").map(Vec::from);
        conn.abort();
        value
    });
    (outcome, raw_listener.join().unwrap())
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_listener_that_knows_no_records_is_sent_none(t: &Target) {
    let (outcome, received) = connect_to(handshake(1), &t.config());
    assert_eq!((outcome.unwrap(), received.len(), received[23]), (None, 32, ONE_SIDED));

    let (outcome, received) = connect_to(handshake(1), &t.config().offer_feature("v", "1"));
    assert_eq!((outcome.unwrap(), received.len(), received[23]), (None, 32, ONE_SIDED | RECORDS));

    let (outcome, _) = connect_to(handshake(1), &t.config().require_feature("streams", ""));
    assert_fails(outcome, ErrorKind::Incompatible, &["the listener lacks", "streams"]);
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_listeners_wrong_records_fail_the_connect(t: &Target) {
    let config = t.config().offer_feature("v", "1");
    let continue_message = with_records(handshake(CONTINUE));
    let acceptance = with_records(handshake(1));
    let valid = block(b"\x01\x00\x04\x00\x00\x01v2");
    let (outcome, received) =
        connect_to([&continue_message[..], &acceptance, &valid].concat(), &config);
    assert_eq!(outcome.unwrap().unwrap(), b"2");
    assert_eq!(received[32..], block(b"\x01\x00\x04\x00\x00\x01v1"));

    for (case, answer) in [
        ("records that were not asked for", [&acceptance[..], &valid].concat()),
        ("asked twice", [&continue_message[..], &continue_message].concat()),
        ("no records after asking", [&continue_message[..], &handshake(1)].concat()),
        (
            "a name that was not offered",
            [&continue_message[..], &acceptance, &block(b"\x01\x00\x03\x00\x00\x01w")].concat(),
        ),
        ("too long", [&continue_message[..], &acceptance, &[0xff; 2]].concat()),
    ] {
        println!("{case}");
        assert_fails(connect_to(answer, &config).0, ErrorKind::Protocol, &[]);
    }
    for answer in [continue_message, acceptance] {
        assert_fails(connect_to(answer, &t.config()).0, ErrorKind::Protocol, &[]);
    }
}
