//! Closing, dropping and aborting an endpoint, and forking beside one.

use std::time::Duration;

use ringway::ErrorKind::*;
use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway_tests::fork::in_child;
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, cpu_time, eventually, open_descriptors,
    scenario,
};

use super::support::*;

#[scenario]
fn a_close_completes_the_transfers_of_both_ends_and_frees_all_grants(t: &Target) {
    const LEN: usize = 3 << 20;
    for memory in Memory::BOTH {
        let (a, b) = endpoints(t);
        let arena = memory.region(1, LEN);
        let (of_a, at_b) = grant_all(&a, &b, &arena, Access::Read);
        let (of_b, at_a) = grant_all(&b, &a, &arena, Access::Read);
        let targets = [(); 2].map(|()| Region::new(LEN).unwrap());
        let all = whole(&arena);
        let transfers = [
            a.try_read(&at_a, &all, &targets[0], &all).unwrap(),
            b.try_read(&at_b, &all, &targets[1], &all).unwrap(),
        ];
        a.notify(b"last").unwrap();
        a.close().unwrap();

        assert!(transfers.iter().all(|transfer| transfer.try_wait().unwrap()));
        assert!(of_a.try_revoke().unwrap() && of_b.try_revoke().unwrap());
        for region in [&arena, &targets[0], &targets[1]] {
            assert_pattern(&region.lock(..).unwrap(), 1, LEN);
        }
        assert_eq!(next_notice(&b), b"last");
        assert_eq!(b.recv_notice().unwrap(), None);
        assert_fails(b.read(&at_b, &all, &targets[1], &all), Closed, &["peer has closed"]);
        assert_fails(b.notify(b""), Closed, &[]);
        assert_fails(b.remote("all"), Closed, &[]);
        assert_fails(b.grant("new", &arena, 0..1, Access::Read), Closed, &[]);
        b.close().unwrap();
    }
}

#[scenario(on(sockets, tls, device), because = "a peer on the model is no process")]
fn an_exit_waits_for_a_dropped_endpoints_transfers_and_notices(t: &Target) {
    const LEN: usize = 5 << 20;
    let (conn, peer) = t.peer().connect(|_, conn| {
        let endpoint = Endpoint::new(conn).unwrap();
        let remote = endpoint.remote("all").unwrap();
        let (mine, all) = (region(1, LEN), remote.layout());
        drop(match remote.access() {
            Access::Read => endpoint.try_read(&remote, all, &mine, all),
            _ => endpoint.try_write(&remote, all, &mine, all),
        });
        endpoint.notify(b"done").unwrap();
    });
    let owner = Endpoint::new(conn).unwrap();
    let arena =
        Memory::Application.region(if widest_access(t) == Access::Read { 1 } else { 2 }, LEN);
    let _grant = owner.grant("all", &arena, 0..LEN, widest_access(t)).unwrap();
    peer.join();
    assert_eq!(next_notice(&owner), b"done");
    assert_eq!(owner.recv_notice().unwrap(), None);
    assert_pattern(&arena.lock(..).unwrap(), 1, LEN);
}

#[scenario(fewer_cards)]
fn a_close_gives_up_on_a_peer_that_never_answers(t: &Target) {
    let (a, _b) = t.pair_with(&t.config().linger(Duration::from_millis(100)));
    assert_fails(Endpoint::new(a).unwrap().close(), Undelivered, &["Config::linger"]);
    let (a, _b) = t.pair();
    assert_fails(
        Endpoint::new(a).unwrap().close_timeout(Duration::from_millis(5)),
        Undelivered,
        &[],
    );
}

#[scenario]
fn an_abort_or_a_panic_ends_both_ends_and_frees_all_grants(t: &Target) {
    for (memory, panics) in [(Memory::Library, false), (Memory::Application, true)] {
        let (a, b) = endpoints(t);
        let (arena, mine) = (memory.region(1, PAGE), region(2, PAGE));
        let (of_a, at_b) = grant_all(&a, &b, &arena, Access::Read);
        let (of_b, _) = grant_all(&b, &a, &arena, Access::Read);
        if panics {
            let unwind = move || {
                let _dropped = a;
                std::panic::resume_unwind(Box::new(()))
            };
            std::thread::spawn(unwind).join().unwrap_err();
        } else {
            a.abort();
        }
        assert_fails(b.recv_notice_timeout(HANG_TIMEOUT), PeerLost, &[]);
        assert_fails(b.read(&at_b, &whole(&mine), &mine, &whole(&mine)), PeerLost, &[]);
        of_a.revoke_timeout(HANG_TIMEOUT).unwrap();
        of_b.revoke_timeout(HANG_TIMEOUT).unwrap();
        assert!(!is_held(&arena, 0..PAGE));
        assert_pattern(&mine.lock(..).unwrap(), 2, PAGE);
        assert_fails(b.close(), PeerLost, &[]);
    }
}

fn endpoint_threads() -> usize {
    let names =
        std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path().join("comm"));
    names
        .filter(|name| std::fs::read_to_string(name).is_ok_and(|name| name == "ringway-rma\n"))
        .count()
}

#[scenario(fewer_cards, one_device_mode)]
fn idle_endpoints_use_no_processor_and_ended_ones_leave_nothing(t: &Target) {
    t.alone(|t| {
        let used_pair = || {
            let (a, b) = endpoints(t);
            let (arena, mine) = (region(1, PAGE), Region::new(PAGE).unwrap());
            let (grant, remote) = grant_all(&a, &b, &arena, Access::Read);
            b.read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap().wait().unwrap();
            (a, b, grant)
        };
        let pairs = [(); 4].map(|()| used_pair());
        std::thread::sleep(Duration::from_millis(100));
        let before = cpu_time();
        std::thread::sleep(Duration::from_millis(500));
        assert!(cpu_time() - before < Duration::from_millis(100));
        let descriptors = open_descriptors();
        drop(pairs);

        for round in 0..t.scale(100).max(8) {
            let (a, b, _grant) = used_pair();
            if round % 2 == 0 { a.abort() } else { drop(b) }
        }
        eventually("the threads have ended", || endpoint_threads() == 0);
        eventually("the file descriptors are closed", || open_descriptors() < descriptors - 16);
    });
}

#[scenario(on(sockets, tls), because = "a child cannot use RDMA")]
fn a_forked_child_gets_forked_from_every_handle_and_harms_nothing(t: &Target) {
    t.alone(|t| {
        let (a, b) = endpoints(t);
        let (arena, mine) = (region(1, PAGE), Region::new(PAGE).unwrap());
        let (grant, remote) = grant_all(&a, &b, &arena, Access::Read);
        let all = Layout::from(0..PAGE);
        let transfer = b.read(&remote, &all, &mine, &all).unwrap();
        transfer.wait().unwrap();
        let (_a, b, _grant, mine, _) =
            in_child((a, b, grant, mine, transfer), |(a, b, grant, mine, transfer)| {
                assert_fails(mine.lock(..), Forked, &[]);
                assert_fails(b.read(&remote, &all, &mine, &all), Forked, &[]);
                assert_fails(b.grant("x", &mine, 0..1, Access::Read), Forked, &[]);
                assert_fails(b.notify(b""), Forked, &[]);
                assert_fails(b.recv_notice(), Forked, &[]);
                assert_fails(transfer.wait(), Forked, &[]);
                assert_fails(grant.revoke(), Forked, &[]);
                assert_fails(b.close(), Forked, &[]);
                a.abort();
            });
        let guard = in_child(mine.lock(..).unwrap(), |mut guard| {
            std::panic::set_hook(Box::new(|_| {}));
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| guard.fill(0))).unwrap_err();
        });
        assert_pattern(&guard, 1, PAGE);
        drop(guard);
        mine.lock(..).unwrap().fill(0);
        b.read(&remote, &all, &mine, &all).unwrap().wait().unwrap();
        assert_pattern(&mine.lock(..).unwrap(), 1, PAGE);
    });
}
