//! Who is at the other end of shared memory, and who may connect to a socket file.

use std::os::unix::fs::PermissionsExt;

use ringway::{Backend, Connection, ErrorKind, Listener};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, not_run, scenario};
use rustix::process::{getegid, geteuid};

use super::support::AUTO;

const NOBODY: u32 = 65534;

#[scenario(fewer_cards, one_device_mode)]
fn only_shared_memory_has_credentials(t: &Target) {
    let (client, server) = t.pair();
    let ours = (geteuid().as_raw(), getegid().as_raw(), Some(std::process::id()));
    for end in [client, server] {
        let theirs = end.info().peer_credentials.map(|peer| (peer.uid, peer.gid, peer.pid));
        assert_eq!(theirs, t.is_shm().then_some(ours));
        assert_eq!(end.info().passed_over, []);
    }
}

#[scenario(on(shm), because = "only shared memory has a socket file")]
fn a_socket_files_mode_decides_who_connects_and_info_says_who_did(t: &Target) {
    if !geteuid().is_root() {
        return not_run("it needs root, to have a peer of another user");
    }
    let path = format!("/tmp/ringway-mode-{}.sock", std::process::id());
    let address = format!("shm://{path}");
    let bind = |mode| Listener::bind_with(&address, &t.config().socket_file_mode(mode));
    assert_fails(bind(660), ErrorKind::InvalidInput, &["octal"]);

    let listener = bind(0o600).unwrap();
    t.peer().unprivileged().arg(&address).alone(|t| {
        assert_fails(Connection::connect(&t.arg), ErrorKind::PermissionDenied, &[]);
    });
    drop(listener);

    let listener = bind(0o666).unwrap();
    assert_eq!(std::fs::metadata(&path).unwrap().permissions().mode() & 0o7777, 0o666);
    let peer = t.peer().unprivileged().arg(&address).spawn(|t| {
        let listener = Connection::connect(&t.arg).unwrap().info().peer_credentials.unwrap();
        assert_eq!((listener.uid, listener.pid), (0, Some(std::os::unix::process::parent_id())));
        t.send_line(getegid().as_raw());
    });
    let request = listener.request_timeout(HANG_TIMEOUT).unwrap();
    let client = request.peer_credentials().unwrap();
    let conn = request.accept().unwrap();
    assert_eq!(conn.info().peer_credentials, Some(client));
    assert_eq!((client.uid, client.pid), (NOBODY, Some(peer.pid())));
    assert_eq!(client.gid.to_string(), peer.recv_line());
    peer.join();
}

#[scenario(on(tcp), because = "it names its own address")]
fn auto_shares_no_memory_with_another_user(t: &Target) {
    if !geteuid().is_root() {
        return not_run("it needs root, to have a peer of another user");
    }
    let listener = Listener::bind(AUTO).unwrap();
    let peer = t.peer().unprivileged().arg(listener.local_addr()).spawn(|t| {
        Connection::connect(&t.arg).unwrap().close().unwrap();
    });
    let conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    assert_eq!(conn.info().backend, Backend::Tcp);
    assert_eq!(
        conn.info().passed_over[0].to_string(),
        "not shm: the listener runs as another user"
    );
    peer.join();
}
