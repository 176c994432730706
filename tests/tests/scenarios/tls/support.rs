//! Helpers that the scenarios of TLS share.

use ringway::{Config, Connection, Listener, Result};
use ringway_tests::{HANG_TIMEOUT, Target};

/// The host and port of a listener, for a raw socket.
pub(super) fn place_of(listener: &Listener) -> String {
    listener.local_addr().as_str().split_once("://").unwrap().1.into()
}

/// Connects to `address`, which leads to `listener`. Returns the client's end and the listener's.
pub(super) fn connect(
    listener: &Listener,
    address: &str,
    config: &Config,
) -> (Connection, Connection) {
    std::thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept_timeout(HANG_TIMEOUT).unwrap());
        (Connection::connect_with(address, config).unwrap(), server.join().unwrap())
    })
}

/// The outcome of a client that `listener` must keep from its application.
pub(super) fn connect_in_vain(
    listener: &Listener,
    address: &str,
    config: &Config,
) -> Result<Connection> {
    let outcome = Connection::connect_with(address, config);
    assert!(listener.try_accept().unwrap().is_none());
    outcome
}

#[track_caller]
pub(super) fn next_message(conn: &mut Connection) -> Vec<u8> {
    conn.recv_timeout(HANG_TIMEOUT).unwrap().expect("the peer has not finished").to_vec()
}

#[track_caller]
pub(super) fn assert_works(a: &mut Connection, b: &mut Connection) {
    a.send(b"ping").unwrap();
    assert_eq!(next_message(b), b"ping");
    b.send(b"pong").unwrap();
    assert_eq!(next_message(a), b"pong");
}

/// Checks that a client with the target's own settings is served.
#[track_caller]
pub(super) fn assert_serves(t: &Target, listener: &Listener) {
    let (mut a, mut b) = connect(listener, listener.local_addr().as_str(), &t.config());
    assert_works(&mut a, &mut b);
}
