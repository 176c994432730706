//! Offers of `auto://` that are used twice, lead elsewhere or are wrong.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::Duration;

use ringway::{Backend, Connection, ErrorKind, Listener};
use ringway_shm_peer::files;
use ringway_tests::{Target, assert_fails, eventually, scenario};

use super::handshake::{connect_raw, refusal};
use super::records::connect_to;
use super::wire::{RECORDS, handshake, read_step, step, with_byte};

const WANTS_SHM: &[u8] = b"\x04\x00\x01\x00\x01";

fn token_record(token: &[u8]) -> Vec<u8> {
    [b"\x07\x00\x10\x00", token].concat()
}

fn side_address(name: u64) -> String {
    format!("shm://auto-{name:016x}")
}

/// Asks for an offer of shared memory. Returns the side listener's address and the two tokens.
fn ask(mut main: &File) -> (String, Vec<u8>, Vec<u8>) {
    main.write_all(&step(WANTS_SHM)).unwrap();
    let offer = read_step(main);
    assert_eq!((&offer[..4], offer[36]), (&b"\x05\x00\x29\x00"[..], 1));
    let name = u64::from_le_bytes(offer[37..].try_into().unwrap());
    (side_address(name), offer[4..20].to_vec(), offer[20..36].to_vec())
}

fn present(address: &str, token: &[u8]) -> File {
    let mut side = File::from(OwnedFd::from(files::connect_raw(address)));
    side.write_all(&step(&token_record(token))).unwrap();
    side
}

#[scenario(on(tcp), because = "the peer is a raw socket")]
fn a_side_listener_admits_a_token_once_and_nothing_else(_: &Target) {
    let listener = Listener::bind("auto://127.0.0.1:0").unwrap();
    let main = connect_raw(&listener);
    let (address, client_token, listener_token) = ask(&main);
    assert_fails(Connection::connect(&address), ErrorKind::PermissionDenied, &["no offer"]);
    assert_fails(ringway::ping(&address), ErrorKind::PermissionDenied, &["no offer"]);
    assert!(refusal(present(&address, &listener_token)).contains("no offer"));
    assert_eq!(read_step(present(&address, &client_token)), token_record(&listener_token));
    assert!(refusal(present(&address, &client_token)).contains("no offer"));

    // An offer ends with its TCP handshake.
    let (_, second_token, _) = ask(&main);
    assert_ne!(second_token, client_token);
    (&main).write_all(b"not Ringway").unwrap();
    refusal(&main);
    // The ping is answered only after the acceptor has dropped that handshake.
    ringway::ping(listener.local_addr()).unwrap();
    assert!(refusal(present(&address, &second_token)).contains("no offer"));
    assert!(listener.try_request().unwrap().is_none());

    drop(listener);
    eventually("the side listener has gone", || {
        Connection::connect(&address).is_err_and(|error| error.kind() == ErrorKind::Refused)
    });
}

/// A raw listener's answers to a client that ends up on TCP, after an offer of the socket `name`.
fn answers_with_offer(name: u64) -> Vec<u8> {
    let offer = [&b"\x05\x00\x29\x00"[..], &[1; 16], &[2; 16], &[1], &name.to_le_bytes()].concat();
    let no_rdma = b"\x06\x00\x07\x00\x02\x1b[2Jno";
    [step(&offer), step(no_rdma), step(b""), with_byte(handshake(1), 23, RECORDS)].concat()
}

#[scenario(on(tcp), because = "the peer is a raw socket")]
fn an_offer_that_leads_to_another_listener_is_passed_over(t: &Target) {
    let config = t.config().connect_timeout(Duration::from_secs(4));
    let reasons_for = |name| {
        let info = connect_to("auto", &[&answers_with_offer(name)], &config).0.unwrap();
        assert_eq!((info.backend, &*info.passed_over[1].reason), (Backend::Tcp, "?[2Jno"));
        info.passed_over[0].reason.clone()
    };
    let [ordinary, false_one, silent] = [(); 3].map(|()| fastrand::u64(..));
    let bind_raw = |name| {
        let at = SocketAddr::from_abstract_name(format!("ringway/auto-{name:016x}")).unwrap();
        UnixListener::bind_addr(&at).unwrap()
    };

    let listener = Listener::bind(side_address(ordinary)).unwrap();
    assert!(reasons_for(ordinary).contains("no offer"));
    assert!(listener.try_request().unwrap().is_none());

    let raw_listener = bind_raw(false_one);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut socket = raw_listener.accept().unwrap().0;
            let presented = read_step(&socket);
            socket.write_all(&step(&presented)).unwrap();
        });
        assert!(reasons_for(false_one).contains("another listener"));
    });

    let _silent = bind_raw(silent);
    assert!(reasons_for(silent).contains("1s ran out"));
}
