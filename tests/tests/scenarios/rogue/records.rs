//! The records of a handshake, from peers that are newer, older or wrong.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ringway::{Config, Connection, ErrorKind, Listener};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};

use super::handshake::{dial, refusal};
use super::wire::{Victim, changed, greeting};
use ringway_shm_peer::files::{pass, ring_with};

const RECORDS: u8 = 1 << 1;
const CONTINUE: u8 = 5;

fn with_records(greeting: Vec<u8>) -> Vec<u8> {
    changed(greeting, 23, RECORDS)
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
fn asked(t: &Target, listener: &Listener, request: &[u8]) -> File {
    let mut socket = dial(listener);
    if t.is_shm() {
        let copy = UnixStream::from(OwnedFd::from(socket.try_clone().unwrap()));
        pass(&copy, request, &[ring_with(&[])]);
    } else {
        socket.write_all(request).unwrap();
    }
    assert_eq!(read::<32>(&socket)[5], CONTINUE);
    socket
}

#[scenario(on(sockets), because = "the peer is a raw socket")]
fn a_newer_clients_unknown_bits_and_records_are_skipped(t: &Target) {
    let listener = t.listen_with(&t.config().offer_feature("v", "ours").offer_feature("w", ""));
    let request = changed(changed(greeting(0), 23, 0x80 | RECORDS), 27, 0xff);
    let mut socket = asked(t, &listener, &request);
    let unknown = [&b"\xff\x7f\x00\x10"[..], &[0xff; 4096]].concat();
    socket.write_all(&block(&[&unknown[..], b"\x01\x00\x04\x00\x00\x01v9"].concat())).unwrap();

    let conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    assert_eq!(conn.info().peer_feature("v").unwrap(), b"9");
    let answer = read::<32>(&socket);
    assert_eq!([answer[5], answer[23], answer[26], answer[27]], [1, RECORDS, 0, 0]);
    assert_eq!(&read::<13>(&socket), b"\x0b\x00\x01\x00\x07\x00\x00\x01vours");
}

#[scenario(on(sockets), because = "the peer is a raw socket")]
fn garbled_or_late_records_are_turned_away_unseen(t: &Target) {
    let mut victim = Victim::new(t, &t.config());
    for (records, words) in [
        (block(b"\x01\x00\x09\x00cut"), "malformed record"),
        (block(b"\x01\x00\x03\x00\x00\x01\x1b"), "malformed record"),
        (8193u16.to_le_bytes().into(), "the limit is 8192"),
    ] {
        let mut socket = asked(t, &victim.listener, &with_records(greeting(0)));
        socket.write_all(&records).unwrap();
        let reason = refusal(socket);
        assert!(reason.contains(words), "{reason}");
    }
    let _silent = asked(t, &victim.listener, &with_records(greeting(0)));
    victim.assert_unharmed();

    let listener = t.listen_with(&t.config().connect_timeout(Duration::from_secs(2)));
    assert!(refusal(asked(t, &listener, &with_records(greeting(0)))).contains("in time"));
    assert!(listener.try_request().unwrap().is_none());
}

/// Connects to a raw listener that sends `answer`. Gives the outcome, and all that the client sent.
fn connect_to(answer: Vec<u8>, config: &Config) -> (ringway::Result<Option<Vec<u8>>>, Vec<u8>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    let poser = std::thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        let mut heard = read::<32>(&socket).to_vec();
        socket.write_all(&answer).unwrap();
        // It ends with a reset, or when the client closes.
        let _ = socket.read_to_end(&mut heard);
        heard
    });
    let outcome = Connection::connect_with(address, config).map(|conn| {
        let value = conn.info().peer_feature("v").map(Vec::from);
        conn.abort();
        value
    });
    (outcome, poser.join().unwrap())
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_listener_that_knows_no_records_is_sent_none(t: &Target) {
    let (outcome, heard) = connect_to(greeting(1), &t.config());
    assert_eq!((outcome.unwrap(), heard.len(), heard[23]), (None, 32, 0));

    let (outcome, heard) = connect_to(greeting(1), &t.config().offer_feature("v", "1"));
    assert_eq!((outcome.unwrap(), heard.len(), heard[23]), (None, 32, RECORDS));

    let (outcome, _) = connect_to(greeting(1), &t.config().require_feature("streams", ""));
    assert_fails(outcome, ErrorKind::Incompatible, &["the listener lacks", "streams"]);
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_listeners_wrong_records_fail_the_connect(t: &Target) {
    let config = t.config().offer_feature("v", "1");
    let (ask, yes) = (with_records(greeting(CONTINUE)), with_records(greeting(1)));
    let sound = block(b"\x01\x00\x04\x00\x00\x01v2");
    let (outcome, heard) = connect_to([&ask[..], &yes, &sound].concat(), &config);
    assert_eq!(outcome.unwrap().unwrap(), b"2");
    assert_eq!(heard[32..], block(b"\x01\x00\x04\x00\x00\x01v1"));

    for (case, answer) in [
        ("records that were not asked for", [&yes[..], &sound].concat()),
        ("asked twice", [&ask[..], &ask].concat()),
        ("no records after asking", [&ask[..], &greeting(1)].concat()),
        (
            "a name that was not offered",
            [&ask[..], &yes, &block(b"\x01\x00\x03\x00\x00\x01w")].concat(),
        ),
        ("too long", [&ask[..], &yes, &[0xff; 2]].concat()),
    ] {
        println!("{case}");
        assert_fails(connect_to(answer, &config).0, ErrorKind::Protocol, &[]);
    }
    for answer in [ask, yes] {
        assert_fails(connect_to(answer, &t.config()).0, ErrorKind::Protocol, &[]);
    }
}
