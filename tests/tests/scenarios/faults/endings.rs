//! Telling how a peer has ended: by dying, or by dropping its receiver.

use ringway::ErrorKind;
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, is_full_run, pattern, scenario, seed,
};

fn len_of(number: u64) -> usize {
    fastrand::Rng::with_seed(number).usize(40_000..200_000)
}

/// The kernel frees a dying process's keys before its queue pair, so the reads that are under way fail
/// as if the peer had named memory that it does not have.
#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn a_peer_that_dies_while_its_payloads_are_read_is_lost(t: &Target) {
    let mut rng = fastrand::Rng::with_seed(seed());
    let rounds = if is_full_run() { 100 } else { 4 };
    for round in 0..rounds {
        let (mut conn, peer) = t.peer().connect(|t, mut conn| {
            std::thread::spawn(move || (0..).try_for_each(|n| conn.send(&pattern(n, len_of(n)))));
            // The peer exits with the connection open.
            t.recv_line();
        });
        let dies_after = rng.u64(5..30);
        let end: ringway::Result<()> = (0..).try_for_each(|number| {
            match (number == dies_after, round % 2) {
                (true, 0) => peer.signal(libc::SIGKILL),
                (true, _) => peer.send_line("exit"),
                (false, _) => {}
            }
            let message = conn.recv_timeout(HANG_TIMEOUT)?.expect("no orderly end");
            assert_pattern(&message, number, len_of(number));
            Ok(())
        });
        assert_fails(end, ErrorKind::PeerLost, &[]);
        peer.wait();
    }
}

#[scenario(fewer_cards)]
fn a_dropped_receiver_is_noticed_behind_messages_that_are_not_read(t: &Target) {
    #[derive(Clone, Copy, Debug)]
    enum OurReceiver {
        Idle,
        ReadsOne,
        Dropped,
    }
    let config = t.config().liveness(std::time::Duration::from_secs(2));
    let cases = [
        (10, 10, OurReceiver::Idle),
        (30_000, 10, OurReceiver::Idle),
        (10, 1_000_001, OurReceiver::Idle),
        (10, 10, OurReceiver::ReadsOne),
        (10, 10, OurReceiver::Dropped),
    ];
    for (before, after, ours) in cases {
        let (a, b) = t.pair_with(&config);
        let (mut tx, mut rx) = a.into_split();
        let (mut their_tx, their_rx) = b.into_split();
        their_tx.send(&pattern(1, before)).unwrap();
        drop(their_rx);
        their_tx.send(&pattern(2, after)).unwrap();
        if matches!(ours, OurReceiver::ReadsOne) {
            assert_pattern(&rx.recv().unwrap().unwrap(), 1, before);
        }
        let rx = (!matches!(ours, OurReceiver::Dropped)).then_some(rx);
        ringway_tests::eventually(&format!("sends fail ({before}, {after}, {ours:?})"), || {
            tx.send(b"unwanted").is_err()
        });
        assert_fails(tx.send(b"unwanted"), ErrorKind::Closed, &[]);
        if let Some(mut rx) = rx {
            if matches!(ours, OurReceiver::Idle) {
                assert_pattern(&rx.recv().unwrap().unwrap(), 1, before);
            }
            assert_pattern(&rx.recv().unwrap().unwrap(), 2, after);
        }
    }
}
