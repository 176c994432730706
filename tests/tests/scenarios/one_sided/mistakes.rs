//! A user's mistake fails that call alone, with a clear error and nothing written.

use ringway::ErrorKind::{self, *};
use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, scenario};

use super::support::*;

#[scenario]
#[expect(clippy::reversed_empty_ranges, reason = "it is one of the mistakes")]
fn a_wrong_transfer_fails_alone_and_writes_nothing(t: &Target) {
    const LEN: usize = 8 * PAGE;
    let pages = |indices: &[usize]| Layout::pages(PAGE, indices);
    for memory in Memory::BOTH {
        let (owner, peer) = endpoints(t);
        let (arena, mine) = (memory.region(1, 2 * LEN), region(2, LEN));
        let _grant = owner.grant("half", &arena, 0..LEN, widest_access(t)).unwrap();
        let remote = peer.remote_timeout("half", HANG_TIMEOUT).unwrap();
        let can_write = remote.access() == Access::ReadWrite;
        for (there, here, words) in [
            (pages(&[0, 8]), pages(&[0, 1]), "32768..36864 is outside the grant \"half\""),
            (pages(&[0, 1]), pages(&[0, 8]), "32768..36864 is outside the region"),
            (pages(&[0, 1]), pages(&[0]), "differ in length: 8192 bytes at the peer and 4096 here"),
            (pages(&[usize::MAX]), pages(&[0]), "no region can have"),
            (pages(&[0]), pages(&[usize::MAX / 2]), "no region can have"),
            (pages(&[1 << 32]), pages(&[0]), "17592186044416..17592186048512 is outside the grant"),
            (Layout::pages(0, &[0]), Layout::pages(0, &[0]), "page size of 0"),
            (Layout::ranges([0..4, 9..5]), Layout::from(0..4), "ends before it starts"),
            (pages(&[3, 1, 3]), pages(&[3, 1, 3]), "overlap"),
            (Layout::ranges([0..9, 8..10]), Layout::ranges([8..10, 0..9]), "overlap"),
        ] {
            assert_fails(peer.read(&remote, &there, &mine, &here), InvalidInput, &[words]);
            if can_write {
                assert_fails(peer.write(&remote, &there, &mine, &here), InvalidInput, &[words]);
            }
        }
        let guard = mine.lock(PAGE..PAGE + 1).unwrap();
        let both = pages(&[0, 1]);
        assert_fails(peer.read(&remote, &both, &mine, &both), InUse, &["4096..8192", "guard"]);
        drop(guard);
        assert_pattern(&mine.lock(..).unwrap(), 2, LEN);
        assert_pattern(&contents(&arena), 1, 2 * LEN);

        // A source may name a page twice.
        peer.read(&remote, &pages(&[0, 0]), &mine, &both).unwrap().wait().unwrap();
        assert_pattern(&mine.lock(PAGE..2 * PAGE).unwrap(), 1, PAGE);
    }
}

#[scenario]
fn a_handle_works_only_at_its_rights_on_its_endpoint_and_until_it_is_revoked(t: &Target) {
    for memory in Memory::BOTH {
        let (owner, peer) = endpoints(t);
        let (arena, mine) = (memory.region(1, PAGE), region(2, PAGE));
        let all = whole(&mine);
        let (grant, remote) = grant_all(&owner, &peer, &arena, Access::Read);
        assert_fails(peer.write(&remote, &all, &mine, &all), PermissionDenied, &["only reading"]);
        assert_fails(owner.read(&remote, &all, &mine, &all), InvalidInput, &["another endpoint"]);
        assert_fails(owner.grant("all", &arena, 0..1, Access::Read), InUse, &["\"all\""]);

        grant.revoke().unwrap();
        assert!(peer.try_remote("all").unwrap().is_none());
        // The old handle is not revived by a grant of the same name.
        let (_grant, again) = grant_all(&owner, &peer, &arena, Access::Read);
        assert_fails(peer.read(&remote, &all, &mine, &all), PermissionDenied, &["revoked"]);
        assert_pattern(&mine.lock(..).unwrap(), 2, PAGE);
        peer.read(&again, &all, &mine, &all).unwrap().wait().unwrap();
        assert_pattern(&mine.lock(..).unwrap(), 1, PAGE);
    }
}

#[scenario]
fn a_wrong_grant_fails_alone_and_holds_nothing(t: &Target) {
    let (owner, peer) = endpoints(t);
    let arena = region(1, 2 * PAGE);
    let refused = |name: &str, bytes: Layout, kind: ErrorKind, words: &str| {
        assert_fails(owner.grant(name, &arena, bytes, Access::Read), kind, &[words]);
    };
    refused("a", Layout::pages(PAGE, &[2]), InvalidInput, "outside the region");
    refused(&"n".repeat(256), Layout::from(0..1), TooLarge, "255");
    refused("a", Layout::pages(1, &vec![0; (1 << 20) + 1]), TooLarge, "1048576");
    let guard = arena.lock(PAGE..).unwrap();
    refused("a", whole(&arena), InUse, "guard");
    drop(guard);
    assert!(!is_held(&arena, 0..2 * PAGE));

    let name = "é\n".repeat(85);
    let _grant = owner.grant(&name, &arena, 0..0, Access::Read).unwrap();
    assert!(peer.remote_timeout(&name, HANG_TIMEOUT).unwrap().layout().is_empty());
    assert_fails(peer.remote_timeout("none", std::time::Duration::from_millis(5)), TimedOut, &[]);
}

#[scenario(on(rdma), because = "elsewhere the owner can check each write")]
fn no_memory_is_opened_to_writes_in_send_receive_mode_or_for_an_untrusted_peer(t: &Target) {
    let is_send_receive = widest_access(t) == Access::Read;
    let (owner, peer) = endpoints_with(t, &t.config().untrusted(!is_send_receive));
    let (arena, mine) = (region(1, PAGE), Region::new(PAGE).unwrap());
    let reason = if is_send_receive { "SendReceive" } else { "untrusted" };
    assert_fails(owner.grant("all", &arena, 0..1, Access::ReadWrite), PermissionDenied, &[reason]);
    let (_grant, remote) = grant_all(&owner, &peer, &arena, Access::Read);
    peer.read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap().wait().unwrap();
    assert_pattern(&mine.lock(..).unwrap(), 1, PAGE);
}

#[scenario]
fn a_peer_that_is_no_endpoint_gives_a_clear_error(t: &Target) {
    let (a, mut b) = t.pair();
    let endpoint = Endpoint::new(a).unwrap();
    b.send(b"an ordinary message").unwrap();
    assert_fails(endpoint.remote_timeout("kv", HANG_TIMEOUT), Incompatible, &["Endpoint::new"]);

    let (a, mut b) = t.pair();
    b.finish().unwrap();
    let endpoint = Endpoint::new(a).unwrap();
    assert_fails(endpoint.recv_notice_timeout(HANG_TIMEOUT), Closed, &["Endpoint::new"]);
}

#[scenario]
fn a_connection_that_cannot_become_an_endpoint_comes_back(t: &Target) {
    let (a, mut b) = t.pair_with(&t.config().max_message_size(8));
    let (error, mut a) = Endpoint::new(a).unwrap_err().into_parts();
    assert_fails(Err::<(), _>(error), InvalidInput, &["max_message_size"]);
    a.send(b"works").unwrap();
    assert_eq!(&b.recv().unwrap().unwrap()[..], b"works");

    let (mut a, _b) = t.pair();
    a.land_ahead(a.pool().alloc(8).unwrap()).unwrap();
    assert_fails(Endpoint::new(a), InvalidInput, &["take_landing"]);

    let (mut a, _b) = t.pair();
    a.finish().unwrap();
    assert_fails(Endpoint::new(a), Closed, &["finished"]);
}
