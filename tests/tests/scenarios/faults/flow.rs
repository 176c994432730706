//! Flow control and wake-ups, in the places where libraries of this kind are known to stall.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringway::{Connection, ErrorKind, Wait};
use ringway_tests::traffic::{Sizes, Traffic, flood_both_ways};
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, is_full_run, pattern, scenario, seed,
};

/// A count of messages: `usual`, or a million in a full run, scaled to the target.
fn many(t: &Target, usual: usize) -> u64 {
    t.scale(if is_full_run() { 1_000_000 } else { usual }) as u64
}

#[scenario(fewer_cards)]
fn no_wake_up_is_lost_whatever_the_pause(t: &Target) {
    fn spin_briefly(rng: &mut Rng) {
        let until = Instant::now() + Duration::from_nanos(rng.u64(..50_000) >> rng.u8(..6));
        while Instant::now() < until {}
    }
    // With this liveness time no probe ends a stall. A sleeper polls once more when its timeout
    // expires, so only the elapsed time shows a lost wake-up.
    let (mut a, mut b) = t.pair_with(&t.config().wait(Wait::Sleep).liveness(HANG_TIMEOUT * 120));
    let echo = thread::spawn(move || {
        let mut rng = Rng::with_seed(seed() + 1);
        while let Some(message) = b.recv().unwrap() {
            spin_briefly(&mut rng);
            b.send(&message).unwrap();
        }
    });
    let mut rng = Rng::with_seed(seed());
    for round in 0..many(t, 10_000) {
        let start = Instant::now();
        a.send(&round.to_le_bytes()).unwrap();
        spin_briefly(&mut rng);
        assert_eq!(a.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], round.to_le_bytes());
        assert!(start.elapsed() < HANG_TIMEOUT, "round {round} stalled");
    }
    assert!(a.stats().sleeps > 0);
    drop(a);
    echo.join().unwrap();
}

#[scenario(fewer_cards)]
fn full_windows_wait_unharmed_for_a_late_reader(t: &Target) {
    let config = t.config().ring_size(16 << 10);
    let mut pairs: Vec<_> = (0..32).map(|_| (t.pair_with(&config), 0)).collect();
    // Small messages use up the receives and the queues, and large ones the bytes.
    let len = |index: usize| if index.is_multiple_of(2) && !t.is_tcp() { 8 } else { 2000 };
    for (index, ((tx, _), sent)) in pairs.iter_mut().enumerate() {
        let full =
            (0..).try_for_each(|_| tx.try_send(&pattern(*sent, len(index))).map(|()| *sent += 1));
        assert_fails(full, ErrorKind::Full, &[]);
        assert_eq!(tx.pool().stats().reserved_bytes, 0);
    }
    thread::sleep(Duration::from_millis(if is_full_run() { 5000 } else { 200 }));
    for (index, ((tx, mut rx), sent)) in pairs.into_iter().enumerate() {
        drop(tx);
        for n in 0..sent {
            assert_pattern(&rx.recv_ref().unwrap().unwrap(), n, len(index));
        }
        assert!(rx.recv().unwrap().is_none());
    }
}

#[scenario(fewer_cards)]
fn large_messages_from_many_senders_pass_while_the_receiver_sends(t: &Target) {
    // On RDMA eight messages at once must fit in an ordinary user's locked memory, and not take an
    // emulator too long.
    let len = if t.is_rdma() && !is_full_run() { 256 << 10 } else { 8 << 20 };
    let config = t.config().ring_size(64 << 10);
    let (far, mut near): (Vec<_>, Vec<_>) = (0..4).map(|_| t.pair_with(&config)).unzip();
    thread::scope(|scope| {
        for (id, connection) in (0..).step_by(2).zip(far) {
            let (mut tx, mut rx) = connection.into_split();
            scope.spawn(move || {
                for n in id..id + 2 {
                    tx.send(&pattern(n, len)).unwrap();
                }
            });
            scope.spawn(move || {
                for n in id..id + 2 {
                    assert_pattern(&rx.recv().unwrap().unwrap(), n, len);
                }
            });
        }
        for turn in 0..2 {
            for (id, connection) in (0..).step_by(2).zip(&mut near) {
                let (mut tx, mut rx) = connection.split();
                let message = rx.recv_ref().unwrap().unwrap();
                assert_pattern(&message, id + turn, len);
                tx.send(&message).unwrap();
            }
        }
    });
}

#[scenario(fewer_cards)]
fn two_ends_that_only_send_are_refused_and_lose_nothing(t: &Target) {
    const LEN: usize = 1000;
    let (a, b) = t.pair_with(&t.config().ring_size(8 << 10));
    let filled = [a, b].map(|mut end| {
        let mut sent = 0;
        let mut until_refused = |send: &mut dyn FnMut(&[u8]) -> ringway::Result<()>| {
            (0..).try_for_each(|_| send(&pattern(sent, LEN)).map(|()| sent += 1))
        };
        let full = until_refused(&mut |message| end.try_send(message));
        assert_fails(full, ErrorKind::Full, &[]);
        let late =
            until_refused(&mut |message| end.send_timeout(message, Duration::from_millis(50)));
        assert_fails(late, ErrorKind::TimedOut, &[]);
        loop {
            let mut buf = end.pool().alloc(LEN).unwrap();
            buf.copy_from_slice(&pattern(sent, LEN));
            let Err(refused) = end.try_send_buf(buf) else {
                sent += 1;
                continue;
            };
            assert_eq!(refused.error().kind(), ErrorKind::Full);
            assert_pattern(&refused.into_inner(), sent, LEN);
            break (end, sent);
        }
    });
    // With a reader on each side, each end goes on to several times the count that blocked it.
    let total = filled[0].1.max(filled[1].1) * if t.is_tcp() { 2 } else { 10 };
    thread::scope(|scope| {
        for (end, sent) in filled {
            let (mut tx, mut rx) = end.into_split();
            scope.spawn(move || {
                for n in sent..total {
                    tx.send(&pattern(n, LEN)).unwrap();
                }
            });
            scope.spawn(move || {
                for n in 0..total {
                    assert_pattern(&rx.recv().unwrap().unwrap(), n, LEN);
                }
                assert!(rx.recv().unwrap().is_none());
            });
        }
    });
}

#[scenario(fewer_cards)]
fn the_smallest_window_flooded_both_ways_keeps_moving(t: &Target) {
    let config = t.config().ring_size(4 << 10).max_in_flight(4 << 10).receive_buffer_size(512);
    let small = Traffic::new(seed(), Sizes::MostlySmall);
    flood_both_ways(t.pair_with(&config), &small, many(t, 50_000));
    let mixed = Traffic::new(seed(), Sizes::Mixed);
    flood_both_ways(t.pair_with(&config), &mixed, many(t, 50_000) / 50);
}

#[scenario(fewer_cards)]
fn a_large_message_arrives_while_its_sender_makes_no_call(t: &Target) {
    // On TCP, far more than the kernel takes at once.
    fn len(t: &Target) -> usize {
        if t.is_rdma() { 1 << 20 } else { 16 << 20 }
    }
    let (mut conn, peer) = t.peer().connect(|t, mut conn: Connection| {
        conn.send(&pattern(1, len(t))).unwrap();
        t.recv_line();
        assert_pattern(&conn.recv().unwrap().unwrap(), 2, len(t));
    });
    conn.send(&pattern(2, len(t))).unwrap();
    assert_pattern(&conn.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), 1, len(t));
    peer.send_line("it came");
    peer.join();
}
