//! One-sided access under ordinary limits, and when something runs short.

use std::time::Duration;

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::{Connection, ErrorKind};
use ringway_tests::limits::SoftLimit;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, cpu_time, scenario};

use super::support::*;

#[scenario(on(sockets, tls, device), because = "the model has no users")]
fn it_works_without_root_and_says_when_a_region_is_over_the_locked_memory_limit(t: &Target) {
    t.peer().memlock(8 << 20).alone(|t| {
        let (owner, peer) = endpoints(t);
        let page = Layout::from(0..PAGE);
        // Each pair needs the locked memory of the one before.
        let pairs =
            [1, 2, 3].map(|seed| (seed, region(seed, 3 << 20), Region::new(3 << 20).unwrap()));
        for (seed, arena, mine) in &pairs {
            let (grant, remote) = grant_all(&owner, &peer, arena, Access::Read);
            peer.read(&remote, &page, mine, &page).unwrap().wait().unwrap();
            assert_pattern(&mine.lock(..PAGE).unwrap(), *seed, PAGE);
            grant.revoke().unwrap();
        }
        if t.is_rdma() {
            let (large, words) = (Region::new(9 << 20).unwrap(), ["ulimit", "as a whole"]);
            assert_fails(
                owner.grant("large", &large, 0..1, Access::Read),
                ErrorKind::LockedMemory,
                &words,
            );
            let (_grant, remote) = grant_all(&owner, &peer, &pairs[0].1, Access::Read);
            assert_fails(peer.read(&remote, &page, &large, &page), ErrorKind::LockedMemory, &words);
            assert!(!is_held(&large, 0..PAGE));
        }
    });
}

#[scenario(on(shm), because = "only shared memory maps a peer's region")]
fn a_region_that_cannot_be_mapped_yet_fails_only_the_calls_that_need_it(t: &Target) {
    const LEN: usize = 64 << 20;
    fn peer(t: &Target, conn: Connection) {
        let endpoint = Endpoint::new(conn).unwrap();
        let (mine, page) = (Region::new(PAGE).unwrap(), Layout::from(0..PAGE));
        let shortages: [fn() -> SoftLimit; 2] =
            [SoftLimit::no_descriptors, || SoftLimit::address_space(LEN / 2)];
        for (seed, shortage) in (1..).zip(shortages) {
            let limit = shortage();
            t.send_line("short");
            let name = String::from_utf8(next_notice(&endpoint)).unwrap();
            assert_fails(endpoint.remote(&name), ErrorKind::ResourceLimit, &["ulimit"]);
            let before = cpu_time();
            std::thread::sleep(Duration::from_millis(300));
            assert!(cpu_time() - before < Duration::from_millis(100));
            drop(limit);
            let remote = endpoint.remote(&name).unwrap();
            endpoint.read(&remote, &page, &mine, &page).unwrap().wait().unwrap();
            assert_pattern(&mine.lock(..).unwrap(), seed, PAGE);
        }
    }
    let (conn, peer) = t.peer().one_heap().connect(peer);
    let owner = Endpoint::new(conn).unwrap();
    let _grants = [1, 2].map(|seed| {
        peer.recv_line();
        let name = seed.to_string();
        let grant = owner.grant(&name, &region(seed, LEN), 0..PAGE, Access::Read).unwrap();
        owner.notify(name.as_bytes()).unwrap();
        grant
    });
    assert_eq!(owner.recv_notice_timeout(HANG_TIMEOUT).unwrap(), None);
    peer.join();
}

#[scenario(on(sockets), because = "the limit is the same everywhere, and RDMA is slow to reach it")]
fn grants_are_limited_in_number_and_in_ranges_and_a_revocation_makes_room(t: &Target) {
    let (owner, peer) = endpoints(t);
    let arena = Region::new(PAGE).unwrap();
    let grant = |name: &str, count| {
        owner.grant(name, &arena, Layout::pages(1, &vec![0; count]), Access::Read)
    };
    let widest = grant("widest", 1 << 20).unwrap();
    assert_fails(grant("one more", 1), ErrorKind::ResourceLimit, &["1048576"]);
    assert_eq!(peer.remote_timeout("widest", HANG_TIMEOUT).unwrap().layout().len(), 1 << 20);
    widest.revoke().unwrap();

    let grants = Vec::from_iter((0..1 << 16).map(|number| grant(&number.to_string(), 1).unwrap()));
    assert_fails(grant("one more", 1), ErrorKind::ResourceLimit, &["65536"]);
    grants[0].revoke().unwrap();
    let _last = grant("one more", 1).unwrap();
    peer.remote_timeout("one more", HANG_TIMEOUT).unwrap();
    owner.close().unwrap();
}

#[scenario(on(shm), because = "only there can a call that has waited for room go on to copy")]
fn a_copy_that_has_waited_for_room_completes(t: &Target) {
    const LEN: usize = 4 << 20;
    let (conn, owner) = t.peer().connect(|_, conn| {
        let endpoint = Endpoint::new(conn).unwrap();
        let _grants =
            [("served", Memory::Application), ("mapped", Memory::Library)].map(|(name, memory)| {
                endpoint.grant(name, &memory.region(1, LEN), 0..LEN, Access::ReadWrite).unwrap()
            });
        assert_eq!(endpoint.recv_notice().unwrap(), None);
    });
    let endpoint = Endpoint::new(conn).unwrap();
    let [served, mapped] = ["served", "mapped"].map(|name| endpoint.remote(name).unwrap());
    owner.stop();
    let (mine, byte, empty) = (Region::new(LEN).unwrap(), Layout::from(0..1), Layout::from(0..0));
    drop(endpoint.write(&served, &byte, &region(1, 1), &byte).unwrap());
    while endpoint.try_read(&mapped, &empty, &mine, &empty).is_ok() {}
    std::thread::scope(|scope| {
        let read = scope.spawn(|| endpoint.read(&mapped, mapped.layout(), &mine, &whole(&mine)));
        // Time for it to fall asleep.
        std::thread::sleep(Duration::from_millis(50));
        owner.resume();
        read.join().unwrap().unwrap().wait_timeout(HANG_TIMEOUT).unwrap();
    });
    endpoint.close().unwrap();
    owner.join();
}
