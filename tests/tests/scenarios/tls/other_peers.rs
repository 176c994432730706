//! Peers that do not use TLS, or do not finish its handshake.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use ringway::tls::rustls::ClientConnection;
use ringway::{Config, Connection, ErrorKind, Listener};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};

use super::support::*;

/// Reads until the listener hangs up, and returns what it has sent.
fn read_until_hang_up(mut socket: TcpStream) -> Vec<u8> {
    socket.set_read_timeout(Some(HANG_TIMEOUT)).unwrap();
    let mut bytes = Vec::new();
    if let Err(error) = socket.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    bytes
}

#[scenario(on(tls), because = "it is about TLS at one end only")]
fn a_client_without_tls_is_told_that_the_listener_uses_it(t: &Target) {
    let listener = t.listen();
    let address = format!("tcp://{}", place_of(&listener));
    let outcome = connect_in_vain(&listener, &address, &Config::default());
    assert_fails(outcome, ErrorKind::Incompatible, &["the listener uses TLS", "tls://"]);
    assert_serves(t, &listener);
}

#[scenario(on(tls), because = "it is about TLS at one end only")]
fn a_client_with_tls_is_told_that_the_listener_lacks_it(t: &Target) {
    let listener = Listener::bind("tcp://127.0.0.1:0").unwrap();
    let outcome =
        connect_in_vain(&listener, &format!("tls://{}", place_of(&listener)), &t.config());
    assert_fails(outcome, ErrorKind::Incompatible, &["the listener does not", "tls://"]);
}

#[scenario(on(tls), because = "the peer is a raw socket")]
fn a_listener_that_speaks_something_else_gets_no_user_data(t: &Target) {
    let listener = TcpListener::bind((t.ip(), 0)).unwrap();
    let address = format!("tls://{}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
        read_until_hang_up(socket)
    });
    let outcome = Connection::connect_with(address, &t.config().user_data(b"a password"));
    assert_fails(outcome, ErrorKind::Incompatible, &["does not speak TLS"]);
    let sent = server.join().unwrap();
    assert!(!sent.is_empty() && !sent.windows(10).any(|window| window == b"a password"));
}

#[scenario(on(tls), because = "the peer is a raw socket")]
fn clients_that_stall_in_the_tls_handshake_delay_nobody_and_are_dropped_in_time(t: &Target) {
    let config = t.certificates().client_config().into();
    let mut hello = Vec::new();
    let mut session = ClientConnection::new(config, t.ip().into()).unwrap();
    session.write_tls(&mut hello).unwrap();
    let stall = |listener: &Listener| {
        [0, 1, hello.len() / 2, hello.len()].map(|len| {
            let mut socket = TcpStream::connect(place_of(listener)).unwrap();
            socket.write_all(&hello[..len]).unwrap();
            socket
        })
    };

    let patient = t.listen_with(&t.config().connect_timeout(Duration::MAX));
    let _stalled = stall(&patient);
    assert_serves(t, &patient);

    let impatient = t.listen_with(&t.config().connect_timeout(Duration::from_millis(50)));
    for socket in stall(&impatient) {
        read_until_hang_up(socket);
    }
    assert!(impatient.try_accept().unwrap().is_none());
}

#[scenario(on(tls), because = "the peer is a raw socket")]
fn a_client_hello_over_64_kib_is_not_waited_for(t: &Target) {
    let listener = t.listen_with(&t.config().connect_timeout(Duration::MAX));
    let record = |body: &[u8]| [&[22, 3, 1], &(body.len() as u16).to_be_bytes()[..], body].concat();
    // One says that it is too long, and one only becomes so with its records' headers.
    for (claimed_len, records) in [([1, 0, 0], 0), ([0, 255, 255], 12_000)] {
        let start = record(&[&[1], &claimed_len[..]].concat());
        let mut socket = TcpStream::connect(place_of(&listener)).unwrap();
        // The listener may hang up before it has all.
        let _ = socket.write_all(&[start, record(&[0]).repeat(records)].concat());
        read_until_hang_up(socket);
    }
    assert_serves(t, &listener);
}
