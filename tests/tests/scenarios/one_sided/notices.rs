//! Notices arrive once, in order, and after the transfers before them.

use std::time::Duration;

use ringway::rma::{Access, Layout, Region};
use ringway::{ErrorKind, TryRecv};
use ringway_tests::{Target, assert_fails, assert_pattern, fill, pattern, scenario};

use super::support::*;

#[scenario]
fn notices_of_any_length_arrive_once_and_in_order(t: &Target) {
    let (a, b) = endpoints(t);
    assert_eq!(b.try_recv_notice().unwrap(), TryRecv::Empty);
    assert_fails(b.recv_notice_timeout(Duration::from_millis(5)), ErrorKind::TimedOut, &[]);
    assert_fails(a.notify(&vec![0; (1 << 20) + 1]), ErrorKind::TooLarge, &["1048576"]);
    let lens = [0, 1, 15, 16, 17, 4088, 100_000, 1 << 20];
    let rounds = if t.is_device() { 1 } else { 10 };
    let notices = || (0..).zip(lens.repeat(rounds));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for (seed, len) in notices() {
                a.notify(&pattern(seed, len)).unwrap();
            }
        });
        for (seed, len) in notices() {
            assert_pattern(&next_notice(&b), seed, len);
        }
    });
    assert_eq!(b.recv_notice().unwrap(), None);
    assert_eq!(b.try_recv_notice().unwrap(), TryRecv::Closed);
}

#[scenario]
fn a_notice_comes_only_after_earlier_transfers_have_taken_effect(t: &Target) {
    // Long enough for a notice to overtake it, and on sockets for a copy to take several steps.
    let pages = if t.is_rdma() { 200 } else { 800 };
    let len = pages * PAGE;
    let backwards = Layout::pages(PAGE, &Vec::from_iter((0..pages).rev()));
    for memory in Memory::BOTH {
        let (owner, peer) = endpoints(t);
        let (arena, mine) = (memory.region(0, len), Region::new(len).unwrap());
        let (_grant, remote) = grant_all(&owner, &peer, &arena, widest_access(t));
        for round in 1..=t.scale(30) as u64 {
            arena.write_at(0, &pattern(round, len)).unwrap();
            let read = peer.try_read(&remote, &backwards, &mine, &backwards).unwrap();
            peer.notify(b"read").unwrap();
            next_notice(&owner);
            arena.write_at(0, &[0; PAGE]).unwrap();
            read.wait().unwrap();
            assert_pattern(&mine.lock(..).unwrap(), round, len);

            if remote.access() == Access::ReadWrite {
                fill(&mut mine.lock(..).unwrap(), 100 + round);
                let write = peer.try_write(&remote, &backwards, &mine, &backwards).unwrap();
                peer.notify(b"written").unwrap();
                next_notice(&owner);
                assert_pattern(&contents(&arena), 100 + round, len);
                write.wait().unwrap();
            }
        }
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn unread_notices_stop_their_sender_and_nothing_else(t: &Target) {
    const LEN: usize = 100_000;
    let (a, b) = endpoints(t);
    let mut count = 0;
    for endpoint in [&a, &b] {
        count = (0..).take_while(|&seed| endpoint.try_notify(&pattern(seed, LEN)).is_ok()).count();
        assert_eq!(count, (4 << 20) / (LEN + 64));
        assert_fails(endpoint.try_notify(&[0; LEN]), ErrorKind::Full, &[]);
        let soon = Duration::from_millis(5);
        assert_fails(endpoint.notify_timeout(&[0; LEN], soon), ErrorKind::TimedOut, &[]);
    }
    for memory in Memory::BOTH {
        let (arena, mine) = (memory.region(1, PAGE), Region::new(PAGE).unwrap());
        let (grant, remote) = grant_all(&a, &b, &arena, Access::Read);
        b.read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap().wait().unwrap();
        grant.revoke().unwrap();
        assert_pattern(&mine.lock(..).unwrap(), 1, PAGE);
    }
    for seed in 0..count as u64 {
        assert_pattern(&next_notice(&b), seed, LEN);
    }
    a.notify(&pattern(99, LEN)).unwrap();
    assert_pattern(&next_notice(&b), 99, LEN);
}
