//! Cards that are small, or are removed under traffic.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use ringway::{Connection, ErrorKind};
use ringway_card_model::{Fabric, Profile};
use ringway_tests::traffic::{Sizes, Traffic, flood_both_ways};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, is_full_run, scenario, seed};

#[scenario(on(model), fewer_cards, because = "only the model can break a card")]
fn a_small_card_clamps_depths_and_names_what_runs_out(t: &Target) {
    let config = t.config().ring_size(1 << 20);
    let pair_on = |fabric: &Fabric| {
        Connection::pair_with(format!("rdma://{}:0", fabric.card(0).ipv4()), &config)
    };
    let mut small = Profile::connectx_roce();
    small.max_qp_wr = 8;
    let fabric = Fabric::new(small.clone(), seed());
    assert_fails(pair_on(&fabric), ErrorKind::ResourceLimit, &["max_qp_wr is 8"]);
    fabric.assert_no_leaks(HANG_TIMEOUT);

    small.max_qp = 3;
    small.max_qp_wr = 64;
    small.max_cqe = 100;
    let fabric = Fabric::new(small, seed());
    let pairs = [(); 3].map(|()| pair_on(&fabric).unwrap());
    let error = pair_on(&fabric).unwrap_err();
    assert!(
        error.to_string().contains("queue pair") && error.to_string().contains("max_qp"),
        "{error:?}"
    );
    for pair in pairs {
        flood_both_ways(pair, &Traffic::new(seed(), Sizes::MostlySmall), 2000);
    }
    fabric.assert_no_leaks(HANG_TIMEOUT);
}

#[scenario(on(model), because = "only the model can break a card")]
fn a_card_removed_under_traffic_fails_each_end_by_kind_and_works_on_its_return(t: &Target) {
    let card = t.fabric().card(0);
    let mut rng = Rng::with_seed(seed());
    let rounds = if is_full_run() { 200 } else { 5 };
    for _ in 0..rounds {
        let listener = t.listen();
        let (survivor, removed) = t.pair_with(&t.config().liveness(Duration::from_secs(2)));
        let stream = Traffic::new(rng.u64(..), Sizes::Mixed);
        thread::scope(|scope| {
            scope.spawn(|| assert_fails(listener.accept(), ErrorKind::DeviceRemoved, &[]));
            for (end, kind) in
                [(removed, ErrorKind::DeviceRemoved), (survivor, ErrorKind::PeerLost)]
            {
                let (mut tx, mut rx) = end.into_split();
                let mut sent = stream.clone();
                let mut got = stream.clone();
                scope.spawn(move || assert_fails(sent.send_until(&mut tx, u64::MAX), kind, &[]));
                scope.spawn(move || assert_fails(got.receive_all(&mut rx), kind, &[]));
            }
            thread::sleep(Duration::from_micros(rng.u64(..20_000) >> rng.u8(..6)));
            card.remove();
        });
        card.add_again();
    }
    flood_both_ways(t.pair(), &Traffic::new(seed(), Sizes::Mixed), 50);
}

/// A killed process loses its remote keys before its queue pair. That must count as a lost peer,
/// whether an RDMA read or a send meets the missing key.
#[scenario(on(model), fewer_cards, because = "only the model can break a card")]
fn a_peer_that_loses_its_keys_before_it_hangs_up_is_lost(t: &Target) {
    for reads in [true, false] {
        let (mut dying, mut conn) = t.pair_with(&t.config().liveness(4 * HANG_TIMEOUT));
        if reads {
            dying.send(&[1; 100_000]).unwrap();
            conn.peek().unwrap();
        }
        t.fabric().card(1).lose_keys(true);
        if !reads {
            conn.send(b"into its ring or its receive").unwrap();
        }
        let meanwhile = conn.recv_timeout(Duration::from_millis(50));
        assert!(meanwhile.is_err_and(|error| error.kind() != ErrorKind::Protocol));
        dying.abort();
        assert_fails(conn.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
        assert_fails(conn.close(), ErrorKind::PeerLost, &[]);
        t.fabric().card(1).lose_keys(false);
    }
}

#[scenario(on(model), fewer_cards, because = "only the model can break a card")]
fn a_connection_event_that_lacks_memory_is_read_later(t: &Target) {
    let (mut a, mut b) = t.pair();
    // With this liveness time only the event tells of the abort.
    let (aborting, mut left) = t.pair_with(&t.config().liveness(Duration::from_secs(3600)));
    for nth in 1..=3 {
        t.fabric().fail("rdma_get_cm_event", nth, libc::ENOMEM);
    }
    aborting.abort();
    assert_fails(left.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
    assert_eq!(t.fabric().cancel_failures(), 0);
    b.send(b"it works").unwrap();
    assert_eq!(&a.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], b"it works");
}

/// If file descriptors run short while libibverbs lists the devices, some look removed. librdmacm would then
/// open them again, and give up for good on one for which there is still no file descriptor.
#[scenario(on(roce_write), because = "it makes model cards of its own")]
fn devices_are_listed_again_only_once_sysfs_shows_a_removal(t: &Target) {
    let mut profile = Profile::connectx_roce();
    profile.sysfs = std::env::temp_dir().join(format!("ringway-sysfs-{}", std::process::id()));
    let fabric = Fabric::new(profile.clone(), seed());
    let entry = |card| profile.sysfs.join("class/infiniband_verbs").join(fabric.card(card).name());
    for card in 0..2 {
        std::fs::create_dir_all(entry(card)).unwrap();
    }
    let address = format!("rdma://{}:0", fabric.card(0).ipv4());
    drop(Connection::pair_with(address, &t.config()).unwrap());
    fabric.assert_no_leaks(HANG_TIMEOUT);

    // The card goes first, so that its context shows whether the devices have been listed.
    fabric.card(0).remove();
    // The library checks every two seconds.
    thread::sleep(Duration::from_millis(2100));
    assert!(fabric.card(0).is_open_in_rdma_cm());
    std::fs::remove_dir_all(&profile.sysfs).unwrap();
    ringway_tests::eventually("the card is released", || !fabric.card(0).is_open_in_rdma_cm());
    t.enter();
}
