//! Helpers that the scenarios of queries share.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use ringway::Result;
use ringway::monitor::{self, Snapshot};
use ringway_tests::{HANG_TIMEOUT, Peer, PeerBuilder, Target, not_run};

pub(super) const NOBODY: u32 = 65534;

/// The answer to a client of another user.
pub(super) const REFUSAL: &[u8] = b"RWST\x08\0\0\0\x06\0\0\0\0\0\0\0";

/// Runs `scenario` in a network namespace of its own, where it finds only the processes that it starts.
pub(super) fn isolated(t: &Target, scenario: fn(&Target)) {
    if !rustix::process::geteuid().is_root() {
        return not_run("only root can make a network namespace and change its user");
    }
    t.peer().under(&["unshare", "--net"]).alone(scenario);
}

pub(super) fn query(pid: u32) -> Result<Snapshot> {
    monitor::query(pid, HANG_TIMEOUT)
}

/// In a peer: says that it is ready, and waits to be killed.
pub(super) fn stay(t: &Target) {
    t.send_line("ready");
    t.recv_line();
}

/// Starts `body`, and waits until that has sent a line.
pub(super) fn ready(peer: PeerBuilder<'_>, body: fn(&Target)) -> Peer {
    let peer = peer.spawn(body);
    peer.recv_line();
    peer
}

/// A peer that has opted in, and has one listener.
pub(super) fn opted_in(peer: PeerBuilder<'_>) -> Peer {
    ready(peer, |t| {
        let _listener = t.listen();
        monitor::start().unwrap();
        stay(t);
    })
}

pub(super) fn usual_address(pid: u32) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("ringway-stat/{pid}")).unwrap()
}

pub(super) fn raw_client(pid: u32) -> UnixStream {
    UnixStream::connect_addr(&usual_address(pid)).unwrap()
}

/// What process `pid` sends to a client that makes no check of its own.
pub(super) fn raw_answer(pid: u32) -> Vec<u8> {
    let mut client = raw_client(pid);
    // A process that refuses may have hung up already.
    let _ = client.write_all(&[1]);
    let mut answer = Vec::new();
    client.read_to_end(&mut answer).unwrap();
    answer
}
