//! Messages arrive whole, once and in order, by every way of sending and receiving them.

use std::io::Write;

use ringway::{Connection, ErrorKind, TryRecv, Wait};

use super::support::*;
use ringway_tests::*;

#[scenario(also_ipv6)]
fn mixed_sizes_come_back_from_an_echoing_peer(t: &Target) {
    let (conn, peer) = t.peer().connect(|_, conn| {
        let (mut tx, mut rx) = conn.into_split();
        while let Some(message) = rx.recv_ref().unwrap() {
            tx.send(&message).unwrap();
        }
        tx.close().unwrap();
    });
    let ((mut tx, mut rx), count) = (conn.into_split(), t.scale(30_000) as u64);
    together(
        move || (0..count).for_each(|n| tx.send(&pattern(n, mixed(n))).unwrap()),
        || (0..count).for_each(|n| assert_pattern(&got(rx.recv()), n, mixed(n))),
    );
    assert_ends(rx.recv());
    peer.join();
}

#[scenario]
fn no_wake_up_is_lost_with_any_way_of_waiting(t: &Target) {
    for (wait, rounds) in [(Wait::Sleep, 4000), (Wait::Adaptive, 2000), (Wait::Spin, 50)] {
        // With the longest liveness time, no probe comes to the rescue.
        let config = t.config().wait(wait).liveness(std::time::Duration::from_secs(3600));
        let ((mut a, mut b), rounds) = (t.pair_with(&config), t.scale(rounds) as u64);
        let echo = || {
            for n in 0..rounds {
                expect(&mut b, n, mixed(n));
                send_all(&mut b, n..n + 1, mixed);
            }
        };
        together(echo, || {
            for n in 0..rounds {
                send_all(&mut a, n..n + 1, mixed);
                expect(&mut a, n, mixed(n));
            }
        });
        assert!(wait != Wait::Spin || a.stats().sleeps + b.stats().sleeps == 0);
    }
}

#[scenario]
fn four_sleeping_halves_stream_through_the_smallest_ring(t: &Target) {
    let (mut a, mut b) = t.pair_with(&smallest_ring(t).wait(Wait::Sleep));
    assert_eq!(a.info().ring_size, 4 * KIB);
    let count = t.scale(10_000) as u64;
    let both_ways = |conn: &mut Connection| {
        let (mut tx, mut rx) = conn.split();
        together(
            || (0..count).for_each(|n| tx.send(&pattern(n, mixed(n))).unwrap()),
            || (0..count).for_each(|n| assert_pattern(&got(rx.recv_ref()), n, mixed(n))),
        );
    };
    together(|| both_ways(&mut a), || both_ways(&mut b));
}

#[scenario]
fn empty_messages_count(t: &Target) {
    let (mut a, mut b) = t.pair();
    stream(&mut a, &mut b, t.scale(20_000), |_| 0);
    a.reserve(0).unwrap().send().unwrap();
    a.writer().send().unwrap();
    a.send_buf(a.pool().alloc(0).unwrap()).unwrap();
    expect_all(&mut b, 0..3, |_| 0);
    a.send_shared(b"only a header", &a.pool().alloc(0).unwrap().freeze()).unwrap();
    let message = got(b.recv());
    assert_eq!((message.header(), message.len()), (&b"only a header"[..], 0));
    a.finish().unwrap();
    assert_ends(b.recv());
}

#[scenario]
fn every_size_around_the_pool_boundary_arrives_aligned(t: &Target) {
    for config in [t.config(), smallest_ring(t)] {
        let (mut a, mut b) = t.pair_with(&config);
        let limit = a.info().max_ring_message_size;
        let reach = if t.is_device() { 9 } else { 70 };
        for len in (0..2 * reach).chain(limit - reach..limit + reach) {
            let (number, align) = (len as u64, if len > limit { 64 } else { 16 });
            let mut slot = a.reserve(len).unwrap();
            assert_eq!(slot.as_ptr().addr() % align, 0, "a slot of {len}");
            fill(&mut slot, number);
            slot.send().unwrap();
            let check = |bytes: &[u8]| {
                assert_pattern(bytes, number, len);
                assert_eq!(bytes.as_ptr().addr() % align, 0, "a message of {len}");
            };
            check(&got(b.recv_ref()));
            a.send(&pattern(number, len)).unwrap();
            check(&got(b.recv()));
        }
    }
}

#[scenario]
fn every_size_meets_the_wrap(t: &Target) {
    let (mut a, mut b) = t.pair_with(&smallest_ring(t));
    // A prime step walks through the sizes, and so through the offsets at which they wrap.
    let sizes = a.info().max_ring_message_size as u64 + 1;
    stream(&mut a, &mut b, t.scale(30_000), |n| ((n * 37 + n / sizes) % sizes) as usize);
}

#[scenario]
fn a_sent_message_arrives_with_no_further_call(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|t, mut conn| {
        for (number, len) in [(0, 5), (1, stuck_len(t))] {
            conn.send(&pattern(number, len)).unwrap();
            t.recv_line();
        }
    });
    for (number, len) in [(0, 5), (1, stuck_len(t))] {
        expect(&mut conn, number, len);
        peer.send_line("arrived");
    }
    peer.join();
}

#[scenario]
fn receives_that_find_nothing_consume_nothing(t: &Target) {
    let (mut a, mut b) = t.pair();
    assert!(matches!(b.try_recv(), Ok(TryRecv::Empty)));
    assert!(matches!(b.try_recv_ref(), Ok(TryRecv::Empty)));
    assert!(matches!(b.try_peek(), Ok(TryRecv::Empty)));
    assert!(matches!(b.try_drain(|_| unreachable!()), Ok(TryRecv::Empty)));
    let start = std::time::Instant::now();
    assert_fails(b.recv_timeout(MOMENT), ErrorKind::TimedOut, &[]);
    assert_fails(b.recv_ref_timeout(MOMENT), ErrorKind::TimedOut, &[]);
    assert_fails(b.peek_timeout(MOMENT), ErrorKind::TimedOut, &[]);
    assert_fails(b.drain_timeout(MOMENT, |_| unreachable!()), ErrorKind::TimedOut, &[]);
    assert!(start.elapsed() >= 4 * MOMENT, "a timeout ran out early");

    // Each try is given up while the payload is on its way.
    a.send(&pattern(0, stuck_len(t))).unwrap();
    let mut message = None;
    eventually("a try finds it", || {
        message = b.try_recv().unwrap().message();
        message.is_some()
    });
    assert_pattern(&message.unwrap(), 0, stuck_len(t));

    send_all(&mut a, 1..4, |_| 10);
    a.finish().unwrap();
    assert_eq!(got(b.peek_timeout(HANG_TIMEOUT)).len, 10);
    assert_eq!(b.try_peek().unwrap().message().unwrap().len, 10);
    assert_pattern(&b.try_recv_ref().unwrap().message().unwrap().into_owned(), 1, 10);
    assert_pattern(&got(b.recv_timeout(std::time::Duration::MAX)), 2, 10);
    assert_eq!(got(b.drain_timeout(HANG_TIMEOUT, |bytes| assert_pattern(bytes, 3, 10))), 1);
    assert_ends(b.recv_ref_timeout(HANG_TIMEOUT));
    assert!(matches!(b.try_recv(), Ok(TryRecv::Closed)));
    assert!(matches!(b.try_drain(|_| unreachable!()), Ok(TryRecv::Closed)));
    assert_ends(b.peek());
}

#[scenario]
fn refused_sends_deliver_nothing(t: &Target) {
    use ErrorKind::{Full, TimedOut};
    type Call = fn(&mut Connection, &[u8]) -> ringway::Result<()>;
    fn commit(mut slot: ringway::Slot<'_>, bytes: &[u8]) -> ringway::Result<()> {
        slot.copy_from_slice(bytes);
        slot.send()
    }
    fn pooled(conn: &Connection, bytes: &[u8]) -> ringway::Buf {
        let mut buf = conn.pool().alloc(bytes.len()).unwrap();
        buf.copy_from_slice(bytes);
        buf
    }
    let calls: [(ErrorKind, Call); 14] = [
        (Full, |c, m| c.try_send(m)),
        (Full, |c, m| c.try_send_urgent(m)),
        (Full, |c, m| commit(c.try_reserve(m.len())?, m)),
        (Full, |c, m| c.batch().try_send(m)),
        (Full, |c, m| commit(c.batch().try_reserve(m.len())?, m)),
        (Full, |c, m| Ok(c.try_send_buf(pooled(c, m))?)),
        (Full, |c, m| c.try_send_shared(&[], &pooled(c, m).freeze()).map(drop)),
        (TimedOut, |c, m| c.send_timeout(m, MOMENT)),
        (TimedOut, |c, m| c.send_urgent_timeout(m, MOMENT)),
        (TimedOut, |c, m| commit(c.reserve_timeout(m.len(), MOMENT)?, m)),
        (TimedOut, |c, m| c.batch().send_timeout(m, MOMENT)),
        (TimedOut, |c, m| commit(c.batch().reserve_timeout(m.len(), MOMENT)?, m)),
        (TimedOut, |c, m| Ok(c.send_buf_timeout(pooled(c, m), MOMENT)?)),
        (TimedOut, |c, m| c.send_shared_timeout(&[], &pooled(c, m).freeze(), MOMENT).map(drop)),
    ];
    for len in [2000, BIG] {
        let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(256 * KIB));
        let mut sent = 0;
        for (kind, call) in calls {
            let refusal = loop {
                assert!(sent as usize * len < 64 * MIB, "nothing holds the sender back");
                match call(&mut a, &pattern(sent, len)) {
                    Ok(()) => sent += 1,
                    refusal => break refusal,
                }
            };
            assert_fails(refusal, kind, &[]);
        }
        assert_eq!(a.stats().messages_sent, sent);
        assert!(a.stats().stalls >= calls.len() as u64 && a.stats().backlog_bytes > 0);
        expect_all(&mut b, 0..sent, |_| len);
        assert_works(&mut a, &mut b);
    }
}

#[scenario]
fn a_slow_reader_slows_only_its_own_sender(t: &Target) {
    let ((mut a, mut b), (mut c, mut d)) = (t.pair(), t.pair());
    let sent = fill_up(&mut a, 2000);
    together(
        || send_all(&mut a, sent..sent + 100, |_| 2000),
        || {
            assert_works(&mut c, &mut d);
            expect_all(&mut b, 0..sent + 100, |_| 2000);
        },
    );
}

#[scenario]
fn two_ends_that_only_send_both_block_and_lose_nothing(t: &Target) {
    let (mut a, mut b) = t.pair();
    let (from_a, from_b) = (fill_up(&mut a, 2000), fill_up(&mut b, 2000));
    expect_all(&mut b, 0..from_a, |_| 2000);
    expect_all(&mut a, 0..from_b, |_| 2000);
    assert_works(&mut a, &mut b);
}

#[scenario]
fn a_slot_can_be_cut_dropped_or_forgotten(t: &Target) {
    let (mut a, mut b) = t.pair();
    for len in [100, BIG] {
        a.reserve(len).unwrap().fill(0xff);
        std::mem::forget(a.reserve(len).unwrap());
        let mut slot = a.reserve(len).unwrap();
        slot.fill(0xff);
        slot.truncate(len + 1);
        assert_eq!(slot.len(), len);
        slot.truncate(3);
        fill(&mut slot, 1);
        slot.send().unwrap();
        expect(&mut b, 1, 3);
        // What was cut off must not pass for a frame.
        assert_fails(b.recv_timeout(MOMENT), ErrorKind::TimedOut, &[]);
    }
    assert_works(&mut a, &mut b);
}

#[scenario]
fn a_forgotten_borrow_neither_repeats_nor_stalls(t: &Target) {
    let ((mut a, mut b), count) = (t.pair_with(&smallest_ring(t)), t.scale(2000) as u64);
    let forget_each = || {
        for n in 0..count {
            let message = got(b.recv_ref());
            assert_pattern(&message, n, mixed(n));
            std::mem::forget(message);
        }
    };
    together(|| send_all(&mut a, 0..count, mixed), forget_each);
}

#[scenario]
fn a_borrowed_message_stays_whole_while_the_sender_presses_on(t: &Target) {
    for len in [2000, BIG] {
        let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(256 * KIB));
        a.send(&pattern(1 << 40, len)).unwrap();
        let borrowed = got(b.recv_ref());
        let sent = fill_up(&mut a, len);
        assert_pattern(&borrowed, 1 << 40, len);
        drop(borrowed);
        expect_all(&mut b, 0..sent, |_| len);
    }
}

#[scenario]
fn a_batch_longer_than_the_ring_is_drained_in_order(t: &Target) {
    for config in [t.config(), smallest_ring(t)] {
        let ((mut a, mut b), count) = (t.pair_with(&config), t.scale(20_000) as u64);
        let send = || {
            let mut batch = a.batch();
            for n in 0..count {
                if n % 3 == 0 {
                    let mut slot = batch.reserve(mixed(n)).unwrap();
                    fill(&mut slot, n);
                    slot.send().unwrap();
                } else {
                    batch.send(&pattern(n, mixed(n))).unwrap();
                }
                if n % 1000 == 1 {
                    batch.flush().unwrap();
                }
            }
        };
        let mut next = 0;
        together(send, || {
            while next < count {
                let before = next;
                let drained = got(b.drain(|bytes| {
                    assert_pattern(bytes, next, mixed(next));
                    next += 1;
                }));
                assert_eq!(drained as u64, next - before);
            }
        });
        let (sent, received) = (a.stats(), b.stats());
        let bytes = (0..count).map(mixed).sum::<usize>() as u64;
        assert_eq!((sent.messages_sent, sent.bytes_sent), (count, bytes));
        assert_eq!((received.messages_received, received.bytes_received), (count, bytes));
    }
}

#[scenario]
fn a_writer_grows_from_the_ring_into_the_pool(t: &Target) {
    let (mut a, mut b) = t.pair_with(&t.config().max_message_size(200 * KIB));
    let (limit, mut rng) = (a.info().max_ring_message_size, fastrand::Rng::with_seed(seed()));
    let edges = [1, 1024, 1025, limit - 1, limit, limit + 1, 200 * KIB];
    for (n, len) in (0..).zip(edges.into_iter().chain((0..t.scale(2000) as u64).map(mixed))) {
        let mut writer = a.writer();
        for piece in pattern(n, len).chunks(rng.usize(1..3000)) {
            writer.write_all(piece).unwrap();
        }
        writer.send().unwrap();
        expect(&mut b, n, len);
    }
    a.writer().write_all(b"dropped").unwrap();
    let mut writer = a.writer();
    writer.write_all(b"the start").unwrap();
    assert_fails(writer.write_all(&vec![0; 200 * KIB]), ErrorKind::TooLarge, &["204800"]);
    assert_fails(writer.send(), ErrorKind::TooLarge, &[]);
    assert_works(&mut a, &mut b);
}

#[scenario]
fn an_urgent_wait_sleeps_through_ordinary_messages(t: &Target) {
    let (mut a, mut b) = t.pair();
    for round in 0..3 {
        send_all(&mut a, 0..3, |_| 10);
        assert!(
            b.wait_urgent_timeout(MOMENT).is_err(),
            "an ordinary message woke it in round {round}"
        );
        let press = || {
            std::thread::sleep(MOMENT * round);
            if round == 1 {
                let mut slot = a.reserve(10).unwrap();
                fill(&mut slot, 3);
                slot.send_urgent().unwrap();
            } else {
                a.send_urgent(&pattern(3, 10)).unwrap();
            }
        };
        together(press, || b.wait_urgent().unwrap());
        assert!(
            b.wait_urgent_timeout(std::time::Duration::ZERO).is_ok(),
            "the wait consumed the urgency"
        );
        expect_all(&mut b, 0..4, |_| 10);
    }
    together(move || drop(a), || b.wait_urgent().unwrap());
    assert_ends(b.recv());
}

#[scenario]
fn an_urgent_wait_ends_when_the_sender_has_no_room(t: &Target) {
    for len in [8, 2000, BIG] {
        let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(256 * KIB));
        let count =
            if t.is_device() { 300 } else { (MIB / len).clamp(300, t.scale(20_000)) } as u64;
        let send = || {
            send_all(&mut a, 0..count, |_| len);
            a.finish().unwrap();
        };
        let mut next = 0;
        together(send, || {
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

#[scenario]
fn distrust_copies_only_what_the_peer_could_write(t: &Target) {
    let (mut a, mut b) = t.pair_of(&t.config(), &t.config().untrusted(true));
    let writes = t.mode() == Some(ringway::RdmaMode::WriteRing);
    for (len, copied) in [(100, t.is_shm() || writes), (BIG, t.is_shm())] {
        let before = b.stats().copies;
        a.send(&pattern(1, len)).unwrap();
        expect(&mut b, 1, len);
        assert_copied(t, b.stats().copies - before, copied);
    }
    stream(&mut a, &mut b, t.scale(5000), mixed);
}
