//! Endpoints in a poller, in an event loop of the user's own, in tasks and on several threads.

use std::time::Duration;

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::{ErrorKind, Interest, Pollable, Poller, TryRecv};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, scenario};
use rustix::event::{PollFd, PollFlags, poll};

use super::support::*;

fn is_readable(endpoint: &mut Endpoint, timeout: Duration) -> bool {
    let descriptor = endpoint.descriptor().unwrap();
    let timeout = timeout.try_into().unwrap();
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

#[scenario]
fn the_descriptor_is_readable_for_notices_grants_transfers_room_and_the_end(t: &Target) {
    let (owner, mut peer) = endpoints(t);
    assert!(is_readable(&mut peer, Duration::ZERO), "it starts readable");
    assert_eq!(peer.try_recv_notice().unwrap(), TryRecv::Empty);
    assert!(!is_readable(&mut peer, Duration::ZERO));
    owner.notify(b"hello").unwrap();
    assert!(is_readable(&mut peer, HANG_TIMEOUT));
    assert_eq!(peer.try_recv_notice().unwrap(), TryRecv::Message(b"hello".to_vec()));

    let (arena, mine) = (Memory::Application.region(1, 1 << 20), Region::new(1 << 20).unwrap());
    assert!(peer.arm(Interest::COMPLETED).unwrap().is_empty());
    let _grant = owner.grant("all", &arena, whole(&arena), Access::Read).unwrap();
    assert!(is_readable(&mut peer, HANG_TIMEOUT));
    assert_eq!(peer.arm(Interest::COMPLETED).unwrap(), Interest::COMPLETED);
    assert!(peer.arm(Interest::COMPLETED).unwrap().is_empty(), "it is reported once");
    let remote = peer.try_remote("all").unwrap().unwrap();
    let read = peer.try_read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap();
    assert!(is_readable(&mut peer, HANG_TIMEOUT));
    assert!(read.try_wait().unwrap());

    if !t.is_device() {
        peer.arm(Interest::NONE).unwrap();
        let sent = (0..).take_while(|_| peer.try_notify(&[0; 500_000]).is_ok()).count();
        assert!(!is_readable(&mut peer, Duration::ZERO));
        (0..sent).for_each(|_| drop(next_notice(&owner)));
        assert!(is_readable(&mut peer, HANG_TIMEOUT));
        peer.try_notify(&[0; 500_000]).unwrap();
    }

    assert!(peer.arm(Interest::READABLE).unwrap().is_empty());
    owner.abort();
    assert!(is_readable(&mut peer, HANG_TIMEOUT));
    assert_fails(peer.try_recv_notice(), ErrorKind::PeerLost, &[]);
}

#[scenario(fewer_cards)]
fn a_poller_serves_several_endpoints_and_loses_no_wake_up(t: &Target) {
    let rounds = t.scale(1000);
    let arena = Memory::Application.region(1, PAGE);
    let mut poller = Poller::new().unwrap();
    let config = t.config().share_completion_queue(&poller);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            let (client, server) = t.pair_of(&t.config(), &config);
            let (client, server) = (Endpoint::new(client).unwrap(), Endpoint::new(server).unwrap());
            let (grant, remote) = grant_all(&server, &client, &arena, Access::Read);
            poller.insert(server, Interest::READABLE);
            scope.spawn(move || {
                let (mine, _grant) = (Region::new(PAGE).unwrap(), grant);
                for round in 0..rounds {
                    drop(client.read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap());
                    client.notify(&round.to_le_bytes()).unwrap();
                    assert_eq!(next_notice(&client), round.to_le_bytes());
                    assert_pattern(&mine.lock(..).unwrap(), 1, PAGE);
                }
            });
        }
        let mut ready = Vec::new();
        while !poller.is_empty() {
            poller.wait(&mut ready, Some(HANG_TIMEOUT)).unwrap();
            assert!(!ready.is_empty());
            for key in ready.iter().map(|ready| ready.key) {
                let endpoint: &mut Endpoint = poller.get_mut(key).unwrap();
                match endpoint.try_recv_notice().unwrap() {
                    TryRecv::Message(notice) => endpoint.try_notify(&notice).unwrap(),
                    TryRecv::Empty => panic!("it was reported as readable"),
                    TryRecv::Closed => drop(poller.remove::<Endpoint>(key)),
                }
            }
        }
    });
}

#[scenario]
fn threads_that_never_spin_wait_for_transfers_and_revocations_and_lose_no_wake_up(t: &Target) {
    let (owner, peer) = endpoints_with(t, &t.config().wait(ringway::Wait::Sleep));
    let (arena, mine) = (Memory::Application.region(1, PAGE), Region::new(3 * PAGE).unwrap());
    for _ in 0..t.scale(1000) {
        let (grant, remote) = grant_all(&owner, &peer, &arena, Access::Read);
        std::thread::scope(|scope| {
            for page in 0..3 {
                let here = Layout::pages(PAGE, &[page]);
                let read = peer.read(&remote, remote.layout(), &mine, &here).unwrap();
                scope.spawn(move || read.wait_timeout(HANG_TIMEOUT).unwrap());
            }
            grant.revoke_timeout(HANG_TIMEOUT).unwrap();
        });
    }
    assert_pattern(&mine.lock(2 * PAGE..).unwrap(), 1, PAGE);
}

#[scenario]
fn tasks_grant_transfer_notify_and_close_on_one_thread_and_may_be_cancelled(t: &Target) {
    use ringway::tokio::{Connection, rma::Endpoint};
    const LEN: usize = 5 << 20;
    let (a, b) = t.pair();
    let (arena, mine, access) = (region(1, LEN), Region::new(LEN).unwrap(), widest_access(t));
    let owner = async move {
        let endpoint = Endpoint::new(Connection::from(a)).unwrap();
        let grant = endpoint.grant("all", &arena, 0..LEN, access).await.unwrap();
        assert_eq!(endpoint.recv_notice().await.unwrap().unwrap(), b"done");
        grant.revoke().await.unwrap();
        assert_eq!(arena.lock(..).unwrap()[..2] == *b"hi", access == Access::ReadWrite);
        assert_eq!(endpoint.recv_notice().await.unwrap(), None);
    };
    let peer = async move {
        let endpoint = Endpoint::new(Connection::from(b)).unwrap();
        let soon = Duration::from_millis(5);
        assert_fails(endpoint.recv_notice_timeout(soon).await, ErrorKind::TimedOut, &[]);
        let remote = endpoint.remote("all").await.unwrap();
        let read = endpoint.read(&remote, remote.layout(), &mine, &whole(&mine)).await.unwrap();
        // Whether or not this is cancelled, the transfer goes on.
        let _ = read.wait_timeout(Duration::ZERO).await;
        read.wait().await.unwrap();
        assert_pattern(&mine.lock(..).unwrap(), 1, LEN);
        if access == Access::ReadWrite {
            mine.write_at(0, b"hi").unwrap();
            drop(endpoint.write(&remote, &(0..2).into(), &mine, &(0..2).into()).await.unwrap());
        }
        endpoint.notify(b"done").await.unwrap();
        endpoint.close().await.unwrap();
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for task in [runtime.spawn(owner), runtime.spawn(peer)] {
        runtime.block_on(task).unwrap();
    }
}

#[scenario(on(tcp, tls), because = "it needs an owner that serves, and can be stopped")]
fn room_for_a_transfer_is_reported_while_a_notice_has_none(t: &Target) {
    let (conn, owner) = t.peer().connect(|t, conn| {
        let endpoint = Endpoint::new(conn).unwrap();
        let _grant = endpoint.grant("all", &region(1, 1), 0..1, Access::ReadWrite).unwrap();
        t.recv_line();
    });
    let mut endpoint = Endpoint::new(conn).unwrap();
    let remote = endpoint.remote("all").unwrap();
    let (mine, byte) = (region(1, 1), remote.layout());
    owner.stop();
    while endpoint.try_notify(&[0; 500_000]).is_ok() {}
    while endpoint.try_write(&remote, byte, &mine, byte).is_ok() {}
    assert!(endpoint.arm(Interest::WRITABLE).unwrap().is_empty());
    owner.resume();
    assert!(is_readable(&mut endpoint, HANG_TIMEOUT));
    assert_eq!(endpoint.arm(Interest::WRITABLE).unwrap(), Interest::WRITABLE);
    assert!(endpoint.arm(Interest::WRITABLE).unwrap().is_empty(), "the notice still has no room");
    owner.send_line("done");
    owner.join();
}

struct PanickingWaker;

impl std::task::Wake for PanickingWaker {
    fn wake(self: std::sync::Arc<Self>) {
        std::panic::resume_unwind(Box::new(()));
    }
}

#[scenario(on(sockets), because = "the back end plays no part")]
fn a_waker_that_panics_harms_no_endpoint(t: &Target) {
    let (a, b) = endpoints(t);
    let b = ringway::tokio::rma::Endpoint::from(b);
    let waker = std::sync::Arc::new(PanickingWaker).into();
    let mut waiting = Box::pin(b.remote("never"));
    assert!(waiting.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
    for _ in 0..2 {
        a.grant("all", &region(1, 1), 0..1, Access::Read).unwrap().revoke().unwrap();
        a.notify(b"still there").unwrap();
    }
}
