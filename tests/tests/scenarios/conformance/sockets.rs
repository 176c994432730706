//! What only shared memory and TCP have: stream handshakes, socket files, names and namespaces.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{self, Command};
use std::{env, fs};

use ringway::{Address, Connection, ErrorKind, Listener};
use ringway_tests::*;

use super::setup::assert_serves;
use super::support::*;

/// The start of a handshake message from a later version of the protocol.
pub(super) const VERSION_9: &[u8] = b"RWAY\x09\0\0\0";

fn abstract_name(address: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(address.replace("shm://", "ringway/")).unwrap()
}

fn connect_raw(t: &Target, address: &Address) -> fs::File {
    let socket: OwnedFd = match address.port() {
        Some(port) => TcpStream::connect((t.ip(), port)).unwrap().into(),
        None => UnixStream::connect_addr(&abstract_name(address.as_str())).unwrap().into(),
    };
    socket.into()
}

/// Reads until the peer closes or resets the socket.
fn read_until_closed(mut socket: fs::File) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = socket.read_to_end(&mut bytes);
    bytes
}

#[scenario(on(sockets), because = "the peer is a raw socket")]
fn stalled_and_non_ringway_clients_delay_nobody(t: &Target) {
    let listener = t.listen_with(&t.config().connect_timeout(std::time::Duration::MAX));
    let address = listener.local_addr();
    let _silent = connect_raw(t, &address);
    let mut half_sent = connect_raw(t, &address);
    half_sent.write_all(b"RWAY\x01").unwrap();
    for (opening, words) in [(&b"GET / HTTP/1.1\r\n"[..], "not Ringway"), (VERSION_9, "version 9")]
    {
        let mut outsider = connect_raw(t, &address);
        outsider.write_all(opening).unwrap();
        let answer = String::from_utf8_lossy(&read_until_closed(outsider)).into_owned();
        assert!(answer.starts_with("RWAY\x01") && answer.contains(words), "{answer:?}");
    }
    assert_serves(t, &listener, address.as_str());
    assert!(listener.try_request().unwrap().is_none());

    let short_timeout = t.listen_with(&t.config().connect_timeout(SHORT_WAIT));
    assert!(read_until_closed(connect_raw(t, &short_timeout.local_addr())).ends_with(b"in time"));
}

#[scenario(on(sockets), because = "the peer is a raw socket")]
fn a_listener_that_is_not_ringway_is_named(t: &Target) {
    type Accept = Box<dyn Fn() -> OwnedFd + Sync>;
    let (address, accept): (String, Accept) = if t.is_shm() {
        let address = format!("shm://stranger-{}", process::id());
        let listener = UnixListener::bind_addr(&abstract_name(&address)).unwrap();
        (address, Box::new(move || listener.accept().unwrap().0.into()))
    } else {
        let listener = TcpListener::bind((t.ip(), 0)).unwrap();
        let address = format!("tcp://{}", listener.local_addr().unwrap());
        (address, Box::new(move || listener.accept().unwrap().0.into()))
    };
    for (answer, words) in [
        (&b"SSH-2.0-x\r\n"[..], ["not Ringway", "SSH-2.0"]),
        (VERSION_9, ["version 9", "version 1"]),
    ] {
        let serve = || {
            let mut client = fs::File::from(accept());
            client.write_all(answer).unwrap();
            read_until_closed(client);
        };
        assert_fails(
            run_both(serve, || Connection::connect(&address)),
            ErrorKind::Incompatible,
            &words,
        );
    }
    let connected = run_both(|| drop(accept()), || Connection::connect(&address));
    assert_fails(connected, ErrorKind::Refused, &["hung up"]);
}

#[scenario(on(shm), because = "only shared memory has socket files")]
fn a_socket_file_serves_and_is_removed(t: &Target) {
    let path = env::temp_dir().join(format!("ringway-test-{}.sock", process::id()));
    let address = format!("shm://{}", path.display());
    fs::write(&path, "not a socket").unwrap();
    assert_fails(Listener::bind(&address), ErrorKind::InUse, &[]);
    assert_eq!(fs::read(&path).unwrap(), b"not a socket");
    fs::remove_file(&path).unwrap();

    let listener = Listener::bind(&address).unwrap();
    assert_fails(Listener::bind(&address), ErrorKind::InUse, &[]);
    assert_serves(t, &listener, &address);
    drop(listener);
    assert!(!path.exists());
}

#[scenario(on(tcp, tls), because = "`paths` has the same for RDMA")]
fn a_host_name_and_a_source_address_are_used(t: &Target) {
    let listener =
        Listener::bind_with(format!("{}://localhost:0", t.scheme()), &t.config()).unwrap();
    let port = listener.local_addr().port().unwrap();
    assert_serves(t, &listener, &format!("{}://localhost:{port}", t.scheme()));
    let config = t.config().source([127, 0, 0, 2].into()).traffic_class(0x68);
    let (_client, server) = t.pair_of(&config, &t.config());
    assert_eq!(server.info().peer_addr.host(), Some("127.0.0.2"));
}

#[scenario(on(tcp), because = "it makes no connection")]
fn rdma_never_falls_back_to_another_back_end(_: &Target) {
    // An address for documentation, which no device has.
    assert_fails(Listener::bind("rdma://203.0.113.1:0"), ErrorKind::Unavailable, &["203.0.113.1"]);
    for loopback in ["rdma://127.0.0.1:0", "rdma://[::1]:0", "rdma://localhost:0"] {
        assert_fails(Listener::bind(loopback), ErrorKind::InvalidInput, &["loopback"]);
    }
}

#[scenario(on(tcp), because = "only TCP crosses a plain veth link")]
fn messages_cross_between_two_network_namespaces(t: &Target) {
    const ISOLATED: [&str; 2] = ["unshare", "-rn"];
    fn ip(words: &str) {
        assert!(
            Command::new("ip").args(words.split(' ')).status().unwrap().success(),
            "ip {words}"
        );
    }
    let trial = Command::new("unshare").args(["-rn", "ip", "link", "add", "type", "veth"]).output();
    if !trial.is_ok_and(|output| output.status.success()) {
        return not_run("it needs `unshare -rn`, `ip` and veth devices");
    }
    t.peer().under(&ISOLATED).alone(|t| {
        // This namespace has no route out, so no name server is asked.
        let connected = Connection::connect("tcp://nowhere.invalid:7471");
        assert_fails(connected, ErrorKind::Unreachable, &["cannot resolve nowhere.invalid"]);
        assert_fails(Connection::connect("tcp://192.0.2.2:7471"), ErrorKind::Unreachable, &[]);

        let peer = t.peer().under(&["unshare", "-n"]).spawn(|t| {
            let address = t.recv_line();
            ip("address add 192.0.2.2/24 dev far");
            ip("link set far up");
            let mut conn = Connection::connect(address).unwrap();
            send_all(&mut conn, 0..10_000, mixed_len);
            expect(&mut conn, 1, 8 * MIB);
        });
        ip(&format!("link add near type veth peer name far netns {}", peer.pid()));
        ip("address add 192.0.2.1/24 dev near");
        ip("link set near up");
        let listener = Listener::bind("tcp://192.0.2.1:0").unwrap();
        peer.send_line(listener.local_addr());
        let mut conn = listener.accept().unwrap();
        assert_eq!(conn.info().peer_addr.host(), Some("192.0.2.2"));
        expect_all(&mut conn, 0..10_000, mixed_len);
        conn.send(&pattern(1, 8 * MIB)).unwrap();
        conn.close().unwrap();
        peer.join();
    });
}
