//! Cards that are small, or are pulled under traffic.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use ringway::{Connection, ErrorKind};
use ringway_card_model::{Fabric, Profile};
use ringway_tests::traffic::{Sizes, Traffic, flood_both_ways};
use ringway_tests::{PATIENCE, Target, assert_fails, is_full_run, seed};

pub(crate) fn a_small_card_clamps_depths_and_names_what_runs_out(t: &Target) {
    let config = t.config().ring_size(1 << 20);
    let pair_on = |fabric: &Fabric| {
        Connection::pair_with(format!("rdma://{}:0", fabric.card(0).ipv4()), &config)
    };
    let mut small = Profile::connectx_roce();
    small.max_qp_wr = 8;
    let fabric = Fabric::new(small.clone(), seed());
    assert_fails(pair_on(&fabric), ErrorKind::ResourceLimit, &["max_qp_wr is 8"]);
    fabric.assert_no_leaks(PATIENCE);

    (small.max_qp, small.max_qp_wr, small.max_cqe) = (3, 64, 100);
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
    fabric.assert_no_leaks(PATIENCE);
}

pub(crate) fn a_card_pulled_at_any_point_wakes_everyone_and_works_on_its_return(t: &Target) {
    let (card, mut rng) = (t.fabric().card(0), Rng::with_seed(seed()));
    for _ in 0..if is_full_run() { 200 } else { 5 } {
        let listener = t.listen();
        let (survivor, pulled) = t.pair_with(&t.config().liveness(Duration::from_secs(2)));
        let stream = Traffic::new(rng.u64(..), Sizes::Mixed);
        thread::scope(|scope| {
            scope.spawn(|| assert_fails(listener.accept(), ErrorKind::DeviceRemoved, &[]));
            for (end, kind) in [(pulled, ErrorKind::DeviceRemoved), (survivor, ErrorKind::PeerLost)]
            {
                let ((mut tx, mut rx), mut sent, mut got) =
                    (end.into_split(), stream.clone(), stream.clone());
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
