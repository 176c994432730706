//! Urgent messages, and waiting for one while ordinary messages pile up.

use ringway::TryRecv;
use ringway_tests::*;

use super::support::*;

#[scenario]
fn an_urgent_wait_sleeps_through_ordinary_messages(t: &Target) {
    let (mut a, mut b) = t.pair();
    for round in 0..3 {
        send_all(&mut a, 0..3, |_| 10);
        assert!(
            b.wait_urgent_timeout(SHORT_WAIT).is_err(),
            "an ordinary message woke it in round {round}"
        );
        let send_urgent = || {
            std::thread::sleep(SHORT_WAIT * round);
            if round == 1 {
                let mut slot = a.reserve(10).unwrap();
                fill(&mut slot, 3);
                slot.send_urgent().unwrap();
            } else {
                a.send_urgent(&pattern(3, 10)).unwrap();
            }
        };
        run_both(send_urgent, || b.wait_urgent().unwrap());
        assert!(
            b.wait_urgent_timeout(std::time::Duration::ZERO).is_ok(),
            "the wait consumed the urgency"
        );
        expect_all(&mut b, 0..4, |_| 10);
    }
    run_both(move || drop(a), || b.wait_urgent().unwrap());
    assert_ends(b.recv());
}

#[scenario]
fn an_urgent_wait_ends_when_the_sender_has_no_room(t: &Target) {
    for len in [8, 2000, LARGE] {
        let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(256 * KIB));
        let count =
            if t.is_device() { 300 } else { (MIB / len).clamp(300, t.scale(20_000)) } as u64;
        let send = || {
            send_all(&mut a, 0..count, |_| len);
            a.finish().unwrap();
        };
        let mut next = 0;
        run_both(send, || {
            while next < count {
                b.wait_urgent().unwrap();
                while let TryRecv::Message(message) = b.try_recv_ref().unwrap() {
                    assert_pattern(&message, next, len);
                    next += 1;
                }
            }
        });
    }
}
