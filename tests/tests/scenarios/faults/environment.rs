//! Tight limits, small mounts and other users.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use ringway::{Connection, ErrorKind, Listener};
use ringway_tests::footprint::Footprint;
use ringway_tests::limits::SoftLimit;
use ringway_tests::traffic::{Sizes, Traffic, flood_both_ways};
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, is_full_run, not_run, open_descriptors,
    pattern, scenario, seed,
};
use rustix::process::{self, Resource};

fn exchange((a, b): &mut (Connection, Connection), len: usize) {
    a.send(&pattern(1, len)).unwrap();
    let message = b.recv_timeout(HANG_TIMEOUT).unwrap().unwrap();
    b.send(&message).unwrap();
    assert_pattern(&a.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), 1, len);
}

#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn running_out_of_fds_names_the_limit_and_spares_open_connections(t: &Target) {
    t.alone(|t| {
        let mut open = t.pair();
        let before = Footprint::settled();
        // The limit rises by one each time, so that each call that makes a file descriptor fails in
        // its turn.
        for limit in open_descriptors().. {
            let shortage = SoftLimit::new(Resource::Nofile, limit);
            let made = Connection::pair_with(&t.address, &t.config());
            exchange(&mut open, 100);
            drop(shortage);
            let Err(error) = made else { break };
            assert!(
                matches!(error.kind(), ErrorKind::ResourceLimit | ErrorKind::Refused),
                "{error:?}"
            );
            assert!(error.to_string().contains(&format!("descriptors is {limit}")), "{error:?}");
            before.assert_regained();
        }
    });
}

#[scenario(on(sockets, tls, device), because = "it tests loading the real libraries")]
fn a_first_exchange_works_in_every_new_process(t: &Target) {
    let rounds = if is_full_run() { 200 } else { t.scale(20) };
    for _ in 0..rounds {
        t.alone(|t| exchange(&mut t.pair(), 100_000));
    }
}

#[scenario(on(shm), because = "only shared memory might use /dev/shm")]
fn a_full_shared_memory_mount_does_not_matter(t: &Target) {
    let script = "mount -t tmpfs -o size=1m none /dev/shm
        head -c 1m /dev/zero >/dev/shm/filler; exec \"$@\"";
    let wrapper = ["unshare", "-rm", "sh", "-ec", script, "sh"];
    if !Command::new(wrapper[0]).args(&wrapper[1..]).status().is_ok_and(|status| status.success()) {
        return not_run("it needs a mount namespace of its own");
    }
    t.peer().under(&wrapper).alone(|t| {
        fs::write("/dev/shm/more", [0]).unwrap_err();
        let pair = t.pair_with(&t.config().ring_size(8 << 20));
        flood_both_ways(pair, &Traffic::new(seed(), Sizes::Mixed), 1000);
    });
}

#[scenario(on(shm), because = "it tests the modes of a socket file")]
fn a_killed_client_of_another_user_leaves_nothing_behind(t: &Target) {
    if !process::geteuid().is_root() {
        return not_run("it needs root, to become a second user");
    }
    t.alone(|t| {
        let folder = format!("/tmp/ringway-users-{}", std::process::id());
        fs::create_dir(&folder).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
        let path = format!("{folder}/socket");
        let listener = Listener::bind(format!("shm://{path}")).unwrap();
        let client = || t.peer().unprivileged().arg(listener.local_addr());

        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        client().alone(|t| {
            assert_fails(Connection::connect(&t.arg), ErrorKind::PermissionDenied, &[&t.arg]);
        });
        fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
        let before = Footprint::settled();
        let rounds = if is_full_run() { 100 } else { 20 };
        for _ in 0..rounds {
            let peer = client().spawn(|t| {
                let mut conn = Connection::connect(&t.arg).unwrap();
                let held = conn.recv().unwrap().unwrap();
                conn.send(&held).unwrap();
                t.recv_line();
            });
            let mut conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
            conn.send(&pattern(1, 1 << 20)).unwrap();
            let held = conn.recv().unwrap().unwrap();
            peer.kill();
            assert_fails(conn.recv(), ErrorKind::PeerLost, &[]);
            assert_pattern(&held, 1, 1 << 20);
        }
        before.assert_regained();
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:ringway"));
        drop(listener);
        fs::remove_dir(&folder).expect("a file was left behind");
    });
}

#[scenario(on(device), because = "it tests the kernel's own limit")]
fn too_little_locked_memory_is_explained_and_leaks_nothing(t: &Target) {
    let listener = t.listen();
    let peer = t.peer().memlock(64 << 10).arg(listener.local_addr()).spawn(|t| {
        let refused = || {
            let connected = Connection::connect_with(&t.arg, &t.config());
            assert_fails(connected, ErrorKind::LockedMemory, &["65536", "ulimit -l", "ring_size"]);
        };
        refused();
        let before = Footprint::settled();
        for _ in 0..5 {
            refused();
        }
        assert_eq!(before.assert_regained().pinned_kib, 0);
        // A smaller ring, the remedy that needs no privileges, works. The limit does not bound what
        // can be received.
        let mut conn = Connection::connect_with(&t.arg, &t.config().ring_size(8 << 10)).unwrap();
        assert_pattern(&conn.recv().unwrap().unwrap(), 1, 200_000);
        conn.send(b"it came").unwrap();
    });
    let mut conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    conn.send(&pattern(1, 200_000)).unwrap();
    assert_eq!(&conn.recv().unwrap().unwrap()[..], b"it came");
    peer.join();
}
