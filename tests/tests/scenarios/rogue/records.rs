//! The steps before a request, from peers that are newer, older or wrong.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ringway::{Backend, Config, Connection, ErrorKind, Listener, MAX_USER_DATA};
use ringway_shm_peer::files::{ring_with, send_files};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};

use super::handshake::{connect_raw, refusal};
use super::wire::{
    ListenerUnderTest, OFFERED, RECORDS, REFUSE, STEP, block, handshake, read, read_step, step,
    with_byte,
};

const FEATURE_V1: &[u8] = b"\x01\x00\x04\x00\x00\x01v1";

/// A raw client that has sent `bytes`.
fn client_after(listener: &Listener, bytes: &[u8]) -> File {
    let mut socket = connect_raw(listener);
    socket.write_all(bytes).unwrap();
    socket
}

/// Sends a request, which on shared memory passes a ring.
pub(super) fn send_request(t: &Target, mut socket: &File, request: &[u8]) {
    if t.is_shm() {
        let copy = UnixStream::from(OwnedFd::from(socket.try_clone().unwrap()));
        send_files(&copy, request, &[ring_with(&[])]);
    } else {
        socket.write_all(request).unwrap();
    }
}

#[scenario(on(shm, tcp), because = "the peer is a raw socket")]
fn a_newer_clients_unknown_bits_and_records_are_skipped(t: &Target) {
    let listener = t.listen_with(&t.config().offer_feature("v", "ours").offer_feature("w", ""));
    let unknown = [&b"\xff\x7f\x00\x10"[..], &[0xff; 4096]].concat();
    let socket = client_after(&listener, &step(&[&unknown, FEATURE_V1].concat()));
    assert_eq!(read_step(&socket), b"\x01\x00\x07\x00\x00\x01vours");
    send_request(t, &socket, &with_byte(with_byte(handshake(0), 23, 0x80 | RECORDS), 27, 0xff));

    let conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    assert_eq!(conn.info().peer_feature("v").unwrap(), b"1");
    let answer = read::<32>(&socket);
    assert_eq!([answer[5], answer[23], answer[26], answer[27]], [1, RECORDS, 0, 0]);
}

#[scenario(on(shm, tcp), because = "the peer is a raw socket")]
fn garbled_endless_or_late_steps_never_reach_the_application(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    for (bytes, words) in [
        (step(b"\x01\x00\x09\x00cut"), "malformed record"),
        (step(b"\x01\x00\x03\x00\x00\x01\x1b"), "malformed record"),
        ([&handshake(STEP)[..], &8193u16.to_le_bytes()].concat(), "the limit is 8192"),
        (step(&[&b"\x07\x00\x10\x00"[..], &[0; 16]].concat()), "no offer"),
    ] {
        let reason = refusal(client_after(&tested.listener, &bytes));
        assert!(reason.contains(words), "{reason}");
    }
    let endless = client_after(&tested.listener, &step(b"").repeat(9));
    (0..8).for_each(|_| drop(read_step(&endless)));
    assert!(refusal(endless).contains("more than 8 steps"));
    let _silent = client_after(&tested.listener, &handshake(STEP));
    tested.assert_unharmed();

    let listener = t.listen_with(&t.config().connect_timeout(Duration::from_secs(2)));
    let late = client_after(&listener, &step(FEATURE_V1));
    read_step(&late);
    assert!(refusal(late).contains("in time"));
    assert!(listener.try_request().unwrap().is_none());
}

#[scenario(on(shm, tcp), because = "the peer is a raw socket")]
fn a_full_listener_keeps_the_client_that_goes_on_with_its_steps(t: &Target) {
    let listener = t.listen_with(&t.config().backlog(2));
    let make_step = |mut socket: &File| {
        socket.write_all(&step(b"")).unwrap();
        read_step(socket);
    };
    let [oldest, silent] = [(); 2].map(|()| connect_raw(&listener));
    [&oldest, &silent, &oldest].into_iter().for_each(make_step);
    let _newest = connect_raw(&listener);
    assert!(refusal(silent).contains("Config::backlog"));
    make_step(&oldest);
}

#[scenario(on(tcp), because = "the peers are raw sockets, and shared memory has the same acceptor")]
fn clients_that_send_one_byte_at_a_time_keep_nobody_out(t: &Target) {
    // It has room for 16 unfinished handshakes, and never times one out.
    let server = t.peer().nofile(128).spawn(|t| {
        let listener = t.listen_with(&t.config().connect_timeout(Duration::MAX));
        t.send_line(listener.local_addr());
        listener.accept_timeout(HANG_TIMEOUT).unwrap().close().unwrap();
    });
    let address = server.recv_line();
    let place = address.strip_prefix("tcp://").unwrap();
    let slow = Vec::from_iter((0..40).map(|_| TcpStream::connect(place).unwrap()));
    std::thread::scope(|scope| {
        let config = t.config().connect_timeout(HANG_TIMEOUT);
        let honest = scope.spawn(move || Connection::connect_with(&address, &config));
        for byte in step(&[0; 8000]).into_iter().take_while(|_| !honest.is_finished()) {
            // The write fails for those that have been evicted.
            slow.iter().for_each(|mut socket| drop(socket.write(&[byte])));
            std::thread::sleep(Duration::from_millis(100));
        }
        honest.join().unwrap().unwrap();
    });
    server.join();
}

#[scenario(on(shm, tcp), because = "the peer is a raw socket")]
fn a_client_of_the_first_release_is_sent_no_long_answer(t: &Target) {
    let listener = t.listen();
    let socket = connect_raw(&listener);
    send_request(t, &socket, &handshake(0));
    let request = listener.request_timeout(HANG_TIMEOUT).unwrap();
    assert_fails(request.accept_with(&[0; 117]), ErrorKind::TooLarge, &["0.1.0", "116"]);
    refusal(socket);
}

/// Connects to a raw listener that sends one of `answers` to each socket that it accepts. Returns the outcome,
/// and all that the client sent on the last socket.
pub(super) fn connect_to(
    scheme: &str,
    answers: &[&[u8]],
    config: &Config,
) -> (ringway::Result<ringway::Info>, Vec<u8>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("{scheme}://{}", listener.local_addr().unwrap());
    std::thread::scope(|scope| {
        let raw_listener = scope.spawn(|| {
            let serve = |answer: &&[u8]| {
                let mut socket = listener.accept().unwrap().0;
                let mut received = read::<32>(&socket).to_vec();
                socket.write_all(answer).unwrap();
                if answer[5] != REFUSE {
                    // The read ends with a reset, or when the client closes.
                    let _ = socket.read_to_end(&mut received);
                }
                received
            };
            answers.iter().map(serve).collect::<Vec<_>>().pop().unwrap()
        });
        let outcome = Connection::connect_with(address, config).map(|conn| {
            let info = conn.info().clone();
            conn.abort();
            info
        });
        (outcome, raw_listener.join().unwrap())
    })
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_listener_that_knows_no_records_gets_a_plain_request_or_none(t: &Target) {
    let (refusal, acceptance) = (&handshake(REFUSE)[..], &handshake(1)[..]);
    let (outcome, received) = connect_to("tcp", &[acceptance], &t.config());
    assert_eq!(
        (outcome.unwrap().backend, received.len(), received[23]),
        (Backend::Tcp, 32, OFFERED)
    );

    let config = t.config().offer_feature("v", "1").user_data("hi");
    for scheme in ["tcp", "auto"] {
        let (outcome, received) = connect_to(scheme, &[refusal, acceptance], &config);
        let info = outcome.unwrap();
        assert_eq!(
            (info.peer_feature("v"), received[23], &received[32..]),
            (None, OFFERED, &b"hi"[..])
        );
        assert_eq!(info.passed_over.len(), if scheme == "auto" { 2 } else { 0 });
    }

    for (config, kind, words) in [
        (
            t.config().require_feature("streams", ""),
            ErrorKind::Incompatible,
            "lacks the feature streams",
        ),
        (t.config().user_data([0; 25]), ErrorKind::TooLarge, "0.1.0"),
        (
            t.config().require_feature("streams", "").user_data([0; 25]),
            ErrorKind::Incompatible,
            "lacks the feature streams",
        ),
        (t.config().secret([0; 16]), ErrorKind::PermissionDenied, "0.1.0"),
    ] {
        assert_fails(connect_to("tcp", &[refusal], &config).0, kind, &[words]);
    }
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_listeners_wrong_records_fail_the_connect(t: &Target) {
    let config = t.config().offer_feature("v", "1");
    let acceptance = with_byte(handshake(1), 23, RECORDS);
    let valid = step(b"\x01\x00\x04\x00\x00\x01v2");
    let (outcome, received) = connect_to("tcp", &[&[&valid[..], &acceptance].concat()], &config);
    assert_eq!(outcome.unwrap().peer_feature("v").unwrap(), b"2");
    assert_eq!(read_step(&received[..]), FEATURE_V1);

    let long_acceptance = with_byte(handshake(1), 23, RECORDS | 1 << 4);
    for (case, answer) in [
        ("an acceptance of a step", acceptance.clone()),
        ("a step in answer to the request", valid.repeat(2)),
        ("an acceptance without records", [valid.clone(), handshake(1)].concat()),
        (
            "a name that was not offered",
            [step(b"\x01\x00\x03\x00\x00\x01w"), acceptance.clone()].concat(),
        ),
        ("a step that is too long", [handshake(STEP), vec![0xff; 2]].concat()),
        ("an answer that is too long", [valid.clone(), long_acceptance, vec![0xff; 2]].concat()),
    ] {
        println!("{case}");
        assert_fails(connect_to("tcp", &[&answer], &config).0, ErrorKind::Protocol, &[]);
    }
    for answer in [valid, acceptance] {
        assert_fails(connect_to("tcp", &[&answer], &t.config()).0, ErrorKind::Protocol, &[]);
    }
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_listener_cannot_answer_with_more_than_the_most_user_data(t: &Target) {
    for acceptance_or_rejection in [1, 2] {
        let long_answer = with_byte(handshake(acceptance_or_rejection), 23, 1 << 4);
        let answer = [long_answer, block(&[7; MAX_USER_DATA + 1])].concat();
        let (outcome, _) = connect_to("tcp", &[&answer], &t.config());
        assert_fails(outcome, ErrorKind::Protocol, &["too much user data"]);
    }
}
