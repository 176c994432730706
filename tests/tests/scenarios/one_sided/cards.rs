//! What one-sided access asks of a card: its rights, registrations and doorbells, and what it does when the card
//! is slow or fails.

use std::time::Duration;

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::{ErrorKind, Pool, TryRecv};
use ringway_card_model::raw_verbs::{
    IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE,
};
use ringway_card_model::{Card, Timing};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, pattern, scenario, seed};

use super::support::*;

/// The rights of each registration of `region` on `card`, oldest first.
fn registrations(card: Card, region: &Region) -> Vec<i32> {
    let rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    let of_region = card.regions().into_iter().filter(|mr| mr.address == region.as_ptr().addr());
    of_region.map(|mr| mr.access & rights).collect()
}

#[scenario(on(model), because = "only the model shows registrations")]
fn a_region_is_registered_once_for_each_access_level_and_pool(t: &Target) {
    let config = t.config().pool(&Pool::new());
    // Clients are on card 1.
    let card = t.fabric().card(1);
    let pairs = [(); 2].map(|()| {
        let (client, server) = t.pair_of(&config, &t.config());
        (Endpoint::new(client).unwrap(), Endpoint::new(server).unwrap())
    });
    let (mine, theirs) = (region(1, PAGE), region(2, PAGE));
    let mut expected = vec![IBV_ACCESS_LOCAL_WRITE];
    for (client, server) in &pairs {
        let (_grant, remote) = grant_all(server, client, &theirs, Access::Read);
        client.read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap().wait().unwrap();
    }
    assert_eq!(registrations(card, &mine), expected);

    expected.push(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
    if widest_access(t) == Access::ReadWrite {
        expected.push(expected[1] | IBV_ACCESS_REMOTE_WRITE);
    }
    for access in [Access::Read, widest_access(t), Access::Read] {
        for (client, server) in &pairs {
            grant_all(client, server, &mine, access).0.revoke().unwrap();
        }
    }
    assert_eq!(registrations(card, &mine), expected);
    let before = card.regions().len();
    drop(mine);
    assert_eq!(card.regions().len(), before - expected.len());
}

#[scenario(on(model), because = "only the model counts doorbells")]
fn scattered_pages_share_doorbells_and_neighbours_share_a_request(t: &Target) {
    const COUNT: usize = 1000;
    let mut random = fastrand::Rng::with_seed(seed());
    let (client, server) = endpoints(t);
    let (arena, mine) = (region(1, COUNT * 256), Region::new(COUNT * 256).unwrap());
    let (_grant, remote) = grant_all(&server, &client, &arena, Access::Read);
    let cost_of = |pages: &[usize]| {
        let before = t.fabric().card(1).counters();
        let pages = Layout::pages(256, pages);
        client.read(&remote, &pages, &mine, &pages).unwrap().wait().unwrap();
        let after = t.fabric().card(1).counters();
        (after.read_requests - before.read_requests, after.post_send_calls - before.post_send_calls)
    };
    let (requests, doorbells) = cost_of(&random_pages(&mut random, COUNT, COUNT));
    assert!(
        requests > 990 && doorbells * 32 <= COUNT as u64,
        "{requests} in {doorbells} doorbells"
    );
    assert_eq!(cost_of(&Vec::from_iter((500..COUNT).chain(0..400))).0, 2);
}

#[scenario(on(model), because = "only the model's time can be stopped")]
fn a_transfer_holds_its_pages_until_its_last_completion_or_the_queue_pairs_end(t: &Target) {
    const LEN: usize = 300 * PAGE;
    let pages = Layout::pages(PAGE, &Vec::from_iter((0..300).rev()));
    let (client, server) = endpoints(t);
    let (arena, mine) = (region(1, LEN), Region::new(LEN).unwrap());
    let (grant, remote) = grant_all(&server, &client, &arena, Access::Read);
    t.fabric().set_timing(Timing::Manual);
    let read = client.read(&remote, &pages, &mine, &pages).unwrap();
    assert_fails(read.wait_timeout(Duration::from_millis(5)), ErrorKind::TimedOut, &[]);
    drop(read);
    assert!(is_held(&mine, 0..1));
    ringway_tests::eventually("the read has completed", || {
        t.fabric().step();
        mine.lock(..).map(|guard| assert_pattern(&guard, 1, LEN)).is_ok()
    });

    let read = client.read(&remote, &pages, &mine, &pages).unwrap();
    client.abort();
    assert_fails(read.wait_timeout(HANG_TIMEOUT), ErrorKind::Aborted, &[]);
    assert!(t.fabric().card(1).queue_pairs().is_empty());
    assert!(!is_held(&mine, 0..LEN));
    grant.revoke_timeout(HANG_TIMEOUT).unwrap();
    assert!(t.fabric().card(0).queue_pairs().is_empty());
}

#[scenario(on(model), because = "only the model's time can be stopped")]
fn a_revocation_is_acknowledged_only_after_the_last_transfer(t: &Target) {
    const PAGES: usize = 600;
    let pages = Layout::pages(PAGE, &Vec::from_iter((0..PAGES).rev()));
    let (client, server) = endpoints(t);
    let (arena, mine) = (region(1, PAGES * PAGE), Region::new(PAGES * PAGE).unwrap());
    let (grant, remote) = grant_all(&server, &client, &arena, Access::Read);
    t.fabric().set_timing(Timing::Manual);
    // It has more pages than the send queue takes, so the revocation arrives before the last are posted.
    let read = client.read(&remote, &pages, &mine, &pages).unwrap();
    ringway_tests::eventually("the grant is revoked", || {
        t.fabric().step();
        grant.try_revoke().unwrap()
    });
    assert!(read.try_wait().unwrap());
    assert_pattern(&mine.lock(..).unwrap(), 1, PAGES * PAGE);
    t.fabric().set_timing(Timing::Seeded);
}

#[scenario(on(model), because = "only the model lets a message overtake a read")]
fn a_notice_waits_for_the_completion_of_an_earlier_read(t: &Target) {
    let (client, server) = endpoints(t);
    let (arena, mine) = (Region::new(PAGE).unwrap(), Region::new(PAGE).unwrap());
    let (_grant, remote) = grant_all(&server, &client, &arena, Access::Read);
    t.fabric().set_timing(Timing::Manual);
    for round in 1..=40 {
        arena.write_at(0, &pattern(round, PAGE)).unwrap();
        let read = client.read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap();
        client.notify(b"read").unwrap();
        ringway_tests::eventually("the notice has arrived", || {
            t.fabric().step();
            matches!(server.try_recv_notice().unwrap(), TryRecv::Message(_))
        });
        arena.write_at(0, &[0; PAGE]).unwrap();
        t.fabric().settle();
        read.wait().unwrap();
        assert_pattern(&mine.lock(..).unwrap(), round, PAGE);
    }
    t.fabric().set_timing(Timing::Seeded);
}

#[scenario(on(model), because = "only the model fails on request")]
fn a_card_that_fails_in_a_transfer_fails_it_and_frees_its_pages(t: &Target) {
    let pages = Layout::pages(PAGE, &Vec::from_iter((0..300).rev()));
    let faults: [(fn(&Target), _); 3] = [
        (|t| t.fabric().fail("ibv_post_send", 2, libc::ENOMEM), ErrorKind::Other),
        (|t| t.fabric().card(0).silence(true), ErrorKind::PeerLost),
        (|t| t.fabric().card(1).remove(), ErrorKind::DeviceRemoved),
    ];
    for (fault, kind) in faults {
        let (client, server) = endpoints_with(t, &t.config().liveness(Duration::from_secs(3)));
        let (arena, mine) = (region(1, 300 * PAGE), Region::new(300 * PAGE).unwrap());
        let (grant, remote) = grant_all(&server, &client, &arena, Access::Read);
        fault(t);
        let read = client.read(&remote, &pages, &mine, &pages);
        assert_fails(read.and_then(|read| read.wait_timeout(HANG_TIMEOUT)), kind, &[]);
        assert!(!is_held(&mine, 0..mine.len()));
        grant.revoke_timeout(HANG_TIMEOUT).unwrap();
        t.fabric().card(0).silence(false);
    }
}

#[scenario(on(model), fewer_cards, because = "only the model's time can be slowed")]
fn a_close_outwaits_the_linger_time_while_the_peers_transfers_make_progress(t: &Target) {
    // At one send queue's worth in each step, this takes over twice the linger time.
    const COUNT: usize = 20_000;
    let (owner, peer) = endpoints_with(t, &t.config().linger(Duration::from_secs(1)));
    let (arena, mine) = (region(1, COUNT), Region::new(COUNT).unwrap());
    let (_grant, remote) = grant_all(&owner, &peer, &arena, Access::Read);
    t.fabric().set_timing(Timing::Manual);
    let bytes = Layout::pages(1, &Vec::from_iter((0..COUNT).rev()));
    let read = peer.read(&remote, &bytes, &mine, &bytes).unwrap();
    let closing = std::thread::spawn(|| owner.close());
    while !read.try_wait().unwrap() {
        std::thread::sleep(Duration::from_millis(20));
        t.fabric().settle();
    }
    t.fabric().set_timing(Timing::Seeded);
    t.fabric().settle();
    closing.join().unwrap().unwrap();
    assert_pattern(&mine.lock(..).unwrap(), 1, COUNT);
}
