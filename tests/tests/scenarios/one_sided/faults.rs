//! Memory is never reused under a transfer, whatever is dropped, stopped or killed.

use std::time::Duration;

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::{Connection, ErrorKind};
use ringway_tests::abandon::abandon_transfers;
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, is_full_run, scenario, seed,
};

use super::support::*;

const MARKER: u8 = 0xee;

#[scenario]
fn pages_that_lock_has_given_back_are_never_touched_by_an_abandoned_transfer(t: &Target) {
    let rounds = t.scale(if is_full_run() { 100_000 } else { 600 });
    for memory in Memory::BOTH {
        abandon_transfers(endpoints(t), |len| memory.region(0, len), widest_access(t), rounds);
    }
}

/// Repeats the widest transfer that the grant "all" allows, with two in flight, until the connection ends.
fn transfer_for_ever(_: &Target, conn: Connection) {
    let endpoint = Endpoint::new(conn).unwrap();
    let remote = endpoint.remote("all").unwrap();
    let all = remote.layout();
    let regions = [(); 2].map(|()| Region::new(all.len()).unwrap());
    let mut previous: Option<ringway::rma::Transfer> = None;
    endpoint.notify(b"starting").unwrap();
    let error = regions.iter().cycle().find_map(|mine| {
        let started = match remote.access() {
            Access::Read => endpoint.read(&remote, all, mine, all),
            _ => endpoint.write(&remote, all, mine, all),
        };
        started.and_then(|next| previous.replace(next).map_or(Ok(()), |last| last.wait())).err()
    });
    assert_eq!(error.unwrap().kind(), ErrorKind::PeerLost);
    for mine in &regions {
        wait_until_free(mine);
        assert!(!mine.lock(..).unwrap().contains(&MARKER), "the marker has reached the peer");
    }
}

fn zeros(memory: Memory, len: usize) -> Region {
    let region = memory.region(0, len);
    region.lock(..).unwrap().fill(0);
    region
}

#[scenario(on(sockets, tls, device), because = "a peer on the model is no process")]
fn a_peer_that_is_stopped_in_a_transfer_never_touches_what_its_owner_reuses_after_an_abort(
    t: &Target,
) {
    let mut random = fastrand::Rng::with_seed(seed());
    let len = if t.is_device() { 256 << 10 } else { 4 << 20 };
    for round in 0..if is_full_run() { 200 } else { 4 } {
        let memory = Memory::BOTH[round % 2];
        let access = [widest_access(t), Access::Read][round / 2 % 2];
        let (conn, peer) = t.peer().connect(transfer_for_ever);
        let owner = Endpoint::new(conn).unwrap();
        let arena = zeros(memory, len);
        let _grant = owner.grant("all", &arena, 0..len, access).unwrap();
        next_notice(&owner);
        std::thread::sleep(Duration::from_micros(random.u64(..5000)));
        peer.stop();
        owner.abort();
        if t.is_shm() && matches!(memory, Memory::Library) {
            std::thread::sleep(Duration::from_millis(50));
            assert!(is_held(&arena, 0..len), "the peer may be in the middle of a copy");
            peer.resume();
        }
        wait_until_free(&arena);
        let mut guard = arena.lock(..).unwrap();
        guard.fill(MARKER);
        peer.resume();
        peer.join();
        assert!(guard.iter().all(|&byte| byte == MARKER));
    }
}

#[scenario(on(sockets, tls, device), because = "a peer on the model is no process")]
fn a_revocation_completes_when_the_peer_is_killed_in_a_transfer(t: &Target) {
    let mut random = fastrand::Rng::with_seed(seed());
    for round in 0..if is_full_run() { 1000 } else { t.scale(20).max(2) } {
        let (conn, peer) = t.peer().connect(transfer_for_ever);
        let owner = Endpoint::new(conn).unwrap();
        let arena = zeros(Memory::BOTH[round % 2], 1 << 20);
        let access = [Access::Read, widest_access(t)][round / 2 % 2];
        let grant = owner.grant("all", &arena, whole(&arena), access).unwrap();
        next_notice(&owner);
        std::thread::sleep(Duration::from_micros(random.u64(..5000)));
        peer.stop();
        assert!(!grant.try_revoke().unwrap());
        peer.kill();
        grant.revoke_timeout(HANG_TIMEOUT).unwrap();
        assert!(!is_held(&arena, 0..arena.len()));
        assert_fails(owner.recv_notice(), ErrorKind::PeerLost, &[]);
    }
}

#[scenario(on(sockets, tls, device), because = "a peer on the model is no process")]
fn the_handles_of_a_killed_owner_reach_neither_its_memory_nor_its_successors(t: &Target) {
    fn own(_: &Target, conn: Connection) {
        let endpoint = Endpoint::new(conn).unwrap();
        let arena = region(1, PAGE);
        let _grant = endpoint.grant("all", &arena, 0..PAGE, Access::Read).unwrap();
        assert_eq!(endpoint.recv_notice().unwrap(), None);
    }
    let start = || {
        let (conn, owner) = t.peer().connect(own);
        let endpoint = Endpoint::new(conn).unwrap();
        let remote = endpoint.remote_timeout("all", HANG_TIMEOUT).unwrap();
        (endpoint, remote, owner)
    };
    let (mine, all) = (region(2, PAGE), Layout::from(0..PAGE));
    let (old, old_remote, owner) = start();
    owner.kill();
    let read =
        old.read(&old_remote, &all, &mine, &all).and_then(|read| read.wait_timeout(HANG_TIMEOUT));
    assert_fails(read, ErrorKind::PeerLost, &[]);

    let (new, new_remote, owner) = start();
    assert_fails(old.read(&old_remote, &all, &mine, &all), ErrorKind::PeerLost, &[]);
    assert_fails(
        new.read(&old_remote, &all, &mine, &all),
        ErrorKind::InvalidInput,
        &["another endpoint"],
    );
    assert_pattern(&mine.lock(..).unwrap(), 2, PAGE);
    new.read(&new_remote, &all, &mine, &all).unwrap().wait().unwrap();
    assert_pattern(&mine.lock(..).unwrap(), 1, PAGE);
    new.close().unwrap();
    owner.join();
}

#[scenario]
fn a_revocation_under_traffic_lets_started_transfers_complete_and_no_later_one_start(t: &Target) {
    const LEN: usize = 100 * PAGE;
    let pages = Layout::pages(PAGE, &Vec::from_iter((0..100).rev()));
    for round in 0..t.scale(100).max(2) {
        let (owner, peer) = endpoints(t);
        let arena = Memory::BOTH[round % 2].region(1, LEN);
        let (grant, remote) = grant_all(&owner, &peer, &arena, Access::Read);
        let targets = [(); 4].map(|()| Region::new(LEN).unwrap());
        let transfers =
            targets.each_ref().map(|mine| peer.try_read(&remote, &pages, mine, &pages).unwrap());
        grant.revoke_timeout(HANG_TIMEOUT).unwrap();
        arena.lock(..).unwrap().fill(MARKER);
        for (transfer, mine) in transfers.iter().zip(&targets) {
            assert!(transfer.try_wait().unwrap());
            assert_pattern(&mine.lock(..).unwrap(), 1, LEN);
        }
    }
}
