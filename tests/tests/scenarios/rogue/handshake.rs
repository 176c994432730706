//! Handshake messages that are wrong, are late or never come, on either kind of socket.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use ringway::{Connection, ErrorKind, Listener};
use ringway_shm_peer::files as shm;
use ringway_tests::{Target, eventually, pattern, scenario};
use rustix::net::{RecvFlags, recv};

use super::wire::{ListenerUnderTest, garbled_handshakes, handshake, with_byte};

/// A raw socket to one of our listeners.
pub(super) fn connect_raw(listener: &Listener) -> File {
    let address = listener.local_addr();
    let socket: OwnedFd = match address.host().zip(address.port()) {
        Some(place) => TcpStream::connect(place).unwrap().into(),
        None => shm::connect_raw(address.as_str()).into(),
    };
    socket.into()
}

/// Reads the listener's refusal, and returns its reason.
pub(super) fn refusal(mut socket: impl Read) -> String {
    let mut answer = [0; 32];
    socket.read_exact(&mut answer).unwrap();
    assert_eq!(&answer[..6], b"RWAY\x01\x03");
    let mut reason = vec![0; answer[7].into()];
    socket.read_exact(&mut reason).unwrap();
    String::from_utf8_lossy(&reason).into()
}

#[scenario(on(sockets), because = "the peer is a raw socket")]
fn a_garbled_request_never_reaches_the_application(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    let too_much_data = [with_byte(handshake(0), 7, 25), vec![0; 25]].concat();
    let others = [b"GET / HTTP/1.1\r\n\r\n".into(), too_much_data, pattern(1, 100)];
    for request in garbled_handshakes(0).chain(others).chain([with_byte(handshake(0), 6, 1)]) {
        let mut socket = connect_raw(&tested.listener);
        socket.write_all(&request).unwrap();
        let reason = refusal(socket);
        assert!(reason.contains("the peer"), "{reason}");
    }
    for len in 0..32 {
        connect_raw(&tested.listener).write_all(&handshake(0)[..len]).unwrap();
    }
    tested.assert_unharmed();
}

#[scenario(on(sockets), because = "the peer is a raw socket")]
fn unfinished_handshakes_are_bounded_in_number_and_time(t: &Target) {
    let stall = |tested: &ListenerUnderTest| {
        let mut socket = connect_raw(&tested.listener);
        socket.write_all(b"RWAY").unwrap();
        socket
    };
    let is_answered =
        |socket: &&File| recv(socket, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT).is_ok();
    let mut tested =
        ListenerUnderTest::new(t, &t.config().backlog(8).connect_timeout(Duration::MAX));
    let stalled = Vec::from_iter((0..50).map(|_| stall(&tested)));
    eventually("only 8 are kept", || stalled.iter().filter(is_answered).count() == 42);
    assert!(refusal(&stalled[0]).contains("Config::backlog"));
    tested.assert_unharmed();

    // A client that sends byte by byte gets no more time than a silent one.
    let listener = t.listen_with(&t.config().connect_timeout(Duration::from_millis(200)));
    let silent = connect_raw(&listener);
    let mut slow = connect_raw(&listener);
    for byte in &handshake(0)[..31] {
        if is_answered(&&slow) || slow.write_all(&[*byte]).is_err() {
            break;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    assert!([silent, slow].map(refusal).iter().all(|reason| reason.contains("in time")));
}

#[scenario(on(sockets), because = "the peer is a raw socket")]
fn a_garbled_answer_fails_the_connect(t: &Target) {
    // A ring of 1 GiB is more than the client offered.
    for answer in
        garbled_handshakes(1).chain([with_byte(handshake(1), 20, 30), b"220 ready".into()])
    {
        let (address, accept): (_, Box<dyn FnOnce() -> OwnedFd + Send>) = if t.is_shm() {
            let (address, listener) = shm::listen_raw();
            (address, Box::new(move || listener.accept().unwrap().0.into()))
        } else {
            let listener = TcpListener::bind((t.ip(), 0)).unwrap();
            let address = format!("tcp://{}", listener.local_addr().unwrap());
            (address, Box::new(move || listener.accept().unwrap().0.into()))
        };
        let raw_listener = std::thread::spawn(move || {
            let mut socket = File::from(accept());
            socket.read_exact(&mut [0; 32]).unwrap();
            socket.write_all(&answer).unwrap();
            socket
        });
        let error = Connection::connect(address).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Incompatible), "{error:?}");
        raw_listener.join().unwrap();
    }
}
