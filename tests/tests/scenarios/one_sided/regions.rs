//! What a region's holds allow and refuse, and when its memory is freed.

use std::ptr::NonNull;
use std::sync::mpsc;
use std::time::Duration;

use ringway::ErrorKind::*;
use ringway::rma::{Access, Endpoint, Grant, Layout, Region};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, open_descriptors, scenario};

use super::support::*;

#[test]
fn guards_exclude_each_other_and_the_copying_calls() {
    let region = Region::new(100).unwrap();
    let mut guard = region.lock(10..20).unwrap();
    guard.fill(1);
    assert_fails(region.lock(19..=19), InUse, &["19..20", "guard"]);
    assert_fails(region.lock_shared(..11), InUse, &[]);
    assert_fails(region.read_at(15, &mut [0]), InUse, &[]);
    region.write_at(20, &[2]).unwrap();
    drop(guard);

    let shared = [region.lock_shared(..21).unwrap(), region.lock_shared(19..).unwrap()];
    assert_eq!((&shared[0][9..11], &shared[1][..3]), (&[0, 1][..], &[1, 2, 0][..]));
    region.read_at(19, &mut [0; 2]).unwrap();
    assert_fails(region.write_at(0, &[3]), InUse, &[]);
    assert_fails(region.lock(99..), InUse, &[]);
    assert!(region.lock(50..50).unwrap().is_empty());

    // A guard keeps the memory, and not the other way round.
    drop(region);
    assert_eq!(shared[0][10], 1);
}

#[test]
fn sizes_and_ranges_that_cannot_be_are_an_error() {
    assert_fails(Region::new(0), InvalidInput, &["at least one byte"]);
    assert_fails(Region::new(1 << 50), ResourceLimit, &["this machine has"]);
    let region = Region::new(100).unwrap();
    assert_fails(region.lock(0..101), InvalidInput, &["outside the region of 100 bytes"]);
    assert_fails(region.lock(101..), InvalidInput, &[]);
    assert_fails(region.lock(..=usize::MAX), InvalidInput, &[]);
    assert_fails(region.write_at(usize::MAX - 1, &[0; 4]), InvalidInput, &[]);
    assert_fails(region.read_at(usize::MAX, &mut [0; 4]), InvalidInput, &[]);
}

#[scenario(fewer_cards)]
fn a_grant_refuses_guards_and_allows_the_copying_calls(t: &Target) {
    let (owner, _peer) = endpoints(t);
    let arena = Region::new(2 * PAGE).unwrap();
    let readable = owner.grant("read", &arena, 0..PAGE, Access::Read).unwrap();
    assert_fails(arena.lock(0..1), InUse, &["grant"]);
    drop(arena.lock_shared(..).unwrap());
    arena.write_at(0, b"x").unwrap();
    if widest_access(t) == Access::ReadWrite {
        let shared = arena.lock_shared(0..1).unwrap();
        assert_fails(owner.grant("write", &arena, whole(&arena), Access::ReadWrite), InUse, &[]);
        drop(shared);
        let _writable = owner.grant("write", &arena, whole(&arena), Access::ReadWrite).unwrap();
        assert_fails(arena.lock_shared(PAGE..), InUse, &["grant"]);
        assert_eq!(contents(&arena)[0], b'x');
    }
    drop(readable);
    wait_until_free(&arena);
}

#[scenario(on(sockets, tls, device), because = "a peer on the model is no process")]
fn granted_bytes_stay_held_while_the_peer_cannot_acknowledge(t: &Target) {
    let (conn, peer) = t.peer().connect(|_, conn| {
        let endpoint = Endpoint::new(conn).unwrap();
        endpoint.remote("3").unwrap();
        endpoint.notify(b"ready").unwrap();
        assert_eq!(endpoint.recv_notice().unwrap(), None);
    });
    let owner = Endpoint::new(conn).unwrap();
    let arena = Region::new(4).unwrap();
    let [timed_out, tried, dropped, forgotten] = [0, 1, 2, 3]
        .map(|at| owner.grant(&at.to_string(), &arena, at..at + 1, Access::Read).unwrap());
    next_notice(&owner);
    peer.stop();
    drop(dropped);
    std::mem::forget(forgotten);
    assert!(!tried.try_revoke().unwrap());
    assert_fails(timed_out.revoke_timeout(Duration::from_millis(50)), TimedOut, &[]);
    assert!((0..4).all(|at| is_held(&arena, at..at + 1)));

    peer.resume();
    timed_out.revoke().unwrap();
    assert!(!is_held(&arena, 0..3) && is_held(&arena, 3..4));
    owner.close().unwrap();
    assert!(!is_held(&arena, 0..4));
    peer.join();
}

#[scenario(
    on(sockets, tls),
    because = "a device serves a stopped owner; `cards` has this for RDMA"
)]
fn a_dropped_transfer_holds_its_bytes_until_it_has_completed(t: &Target) {
    let (conn, owner) = t.peer().connect(|_, conn| {
        let endpoint = Endpoint::new(conn).unwrap();
        let arena = Memory::Application.region(1, 4 * PAGE);
        let _grant = endpoint.grant("all", &arena, whole(&arena), Access::ReadWrite).unwrap();
        assert_eq!(endpoint.recv_notice().unwrap(), None);
    });
    let endpoint = Endpoint::new(conn).unwrap();
    let remote = endpoint.remote_timeout("all", HANG_TIMEOUT).unwrap();
    owner.stop();
    let mine = Region::new(4 * PAGE).unwrap();
    let [first, second] = [0, 1].map(|page| Layout::pages(PAGE, &[page]));
    let read = endpoint.read(&remote, &first, &mine, &first).unwrap();
    assert_fails(read.wait_timeout(Duration::from_millis(20)), TimedOut, &[]);
    drop(read);
    drop(endpoint.write(&remote, &second, &mine, &second).unwrap());
    assert_fails(mine.lock_shared(0..1), InUse, &["transfer"]);
    assert_fails(mine.lock(PAGE..), InUse, &["transfer"]);
    assert_fails(endpoint.read(&remote, &first, &mine, &second), InUse, &["transfer"]);
    assert_fails(endpoint.write(&remote, &second, &mine, &first), InUse, &["transfer"]);
    drop(mine.lock_shared(PAGE..).unwrap());

    let empty = Layout::from(0..0);
    let started = (2..).take_while(|_| endpoint.try_read(&remote, &empty, &mine, &empty).is_ok());
    assert_eq!(started.last(), Some(1023));
    assert_fails(endpoint.try_write(&remote, &empty, &mine, &empty), Full, &[]);
    let soon = Duration::from_millis(5);
    assert_fails(endpoint.read_timeout(&remote, &empty, &mine, &empty, soon), TimedOut, &[]);

    owner.resume();
    wait_until_free(&mine);
    ringway_tests::assert_pattern(&mine.lock(..PAGE).unwrap(), 1, PAGE);
    endpoint.close().unwrap();
    owner.join();
}

/// Says when it is dropped, after it has made a call that takes its endpoint's lock.
struct Owner {
    _bytes: Vec<u8>,
    other_grant: Grant,
    dropped: mpsc::Sender<()>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.other_grant.revoke().unwrap();
        self.dropped.send(()).unwrap();
    }
}

#[scenario(fewer_cards)]
fn the_owner_of_granted_memory_is_dropped_after_the_revocation_and_may_use_the_endpoint(
    t: &Target,
) {
    let (owner, peer) = endpoints(t);
    let other_grant = owner.grant("other", &region(1, 1), 0..1, Access::Read).unwrap();
    let (dropped, was_dropped) = mpsc::channel();
    let mut bytes = vec![7; PAGE];
    let memory = NonNull::from(bytes.as_mut_slice());
    // SAFETY: the vector owns the memory, and is given away with it.
    let arena = unsafe { Region::register(memory, Owner { _bytes: bytes, other_grant, dropped }) };
    let (grant, remote) = grant_all(&owner, &peer, &arena, Access::Read);
    drop(arena);
    let mine = Region::new(PAGE).unwrap();
    peer.read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap().wait().unwrap();
    assert_eq!(contents(&mine), [7; PAGE]);
    assert!(was_dropped.try_recv().is_err());
    drop(grant);
    was_dropped.recv_timeout(HANG_TIMEOUT).unwrap();
}

/// The permissions of this process's mappings of memory files that have `len` bytes.
fn mappings(len: usize) -> Vec<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let of_region = |line: &str| {
        let mut fields = line.split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (end - start == len && line.contains("memfd:ringway"))
            .then(|| fields.next().unwrap().to_owned())
    };
    let mut found: Vec<_> = maps.lines().filter_map(of_region).collect();
    found.sort();
    found
}

#[scenario(on(shm), because = "only shared memory maps a peer's region")]
fn a_peer_maps_a_region_once_at_its_rights_until_it_is_freed_and_an_untrusted_one_never(
    t: &Target,
) {
    const LEN: usize = 37 * PAGE;
    t.alone(|t| {
        let (owner, peer) = endpoints(t);
        let arena = Region::new(LEN).unwrap();
        grant_all(&owner, &peer, &arena, Access::Read).0.revoke().unwrap();
        let descriptors = open_descriptors();
        for _ in 0..10 {
            grant_all(&owner, &peer, &arena, Access::Read).0.revoke().unwrap();
        }
        assert_eq!(mappings(LEN), ["r--s", "rw-s"]);
        assert_eq!(open_descriptors(), descriptors);
        drop(arena);
        eventually("the peer has unmapped it", || mappings(LEN).is_empty());

        let (owner, peer) = endpoints_with(t, &t.config().untrusted(true));
        let arena = Region::new(LEN).unwrap();
        let (_grant, remote) = grant_all(&owner, &peer, &arena, Access::ReadWrite);
        let page = Layout::from(0..PAGE);
        peer.write(&remote, &page, &region(1, PAGE), &page).unwrap().wait().unwrap();
        ringway_tests::assert_pattern(&contents(&arena)[..PAGE], 1, PAGE);
        assert_eq!(mappings(LEN), ["rw-s"]);
    });
}
