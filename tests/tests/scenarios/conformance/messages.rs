//! Messages arrive whole, once and in order, by every way of sending and receiving them.

use std::io::Write;

use ringway::{Connection, ErrorKind, TryRecv, Wait};
use ringway_tests::*;

use super::support::*;

#[scenario(also_ipv6)]
fn mixed_sizes_come_back_from_an_echoing_peer(t: &Target) {
    let (conn, peer) = t.peer().connect(|_, conn| {
        let (mut tx, mut rx) = conn.into_split();
        while let Some(message) = rx.recv_ref().unwrap() {
            tx.send(&message).unwrap();
        }
        tx.close().unwrap();
    });
    let (mut tx, mut rx) = conn.into_split();
    let count = t.scale(30_000) as u64;
    run_both(
        move || {
            for n in 0..count {
                tx.send(&pattern(n, mixed_len(n))).unwrap();
            }
        },
        || {
            for n in 0..count {
                assert_pattern(&unwrap_message(rx.recv()), n, mixed_len(n));
            }
        },
    );
    assert_ends(rx.recv());
    peer.join();
}

#[scenario]
fn no_wake_up_is_lost_with_any_way_of_waiting(t: &Target) {
    for (wait, rounds) in [(Wait::Sleep, 4000), (Wait::Adaptive, 2000), (Wait::Spin, 50)] {
        // With the longest liveness time, no probe wakes a sleeper whose wake-up was lost.
        let config = t.config().wait(wait).liveness(std::time::Duration::from_secs(3600));
        let (mut a, mut b) = t.pair_with(&config);
        let rounds = t.scale(rounds) as u64;
        let echo = || {
            for n in 0..rounds {
                expect(&mut b, n, mixed_len(n));
                send_all(&mut b, n..n + 1, mixed_len);
            }
        };
        run_both(echo, || {
            for n in 0..rounds {
                send_all(&mut a, n..n + 1, mixed_len);
                expect(&mut a, n, mixed_len(n));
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
        run_both(
            || {
                for n in 0..count {
                    tx.send(&pattern(n, mixed_len(n))).unwrap();
                }
            },
            || {
                for n in 0..count {
                    assert_pattern(&unwrap_message(rx.recv_ref()), n, mixed_len(n));
                }
            },
        );
    };
    run_both(|| both_ways(&mut a), || both_ways(&mut b));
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
    let message = unwrap_message(b.recv());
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
            let number = len as u64;
            let align = if len > limit { 64 } else { 16 };
            let mut slot = a.reserve(len).unwrap();
            assert_eq!(slot.as_ptr().addr() % align, 0, "a slot of {len}");
            fill(&mut slot, number);
            slot.send().unwrap();
            let check = |bytes: &[u8]| {
                assert_pattern(bytes, number, len);
                assert_eq!(bytes.as_ptr().addr() % align, 0, "a message of {len}");
            };
            check(&unwrap_message(b.recv_ref()));
            a.send(&pattern(number, len)).unwrap();
            check(&unwrap_message(b.recv()));
        }
    }
}

#[scenario]
fn every_size_arrives_across_the_rings_wrap(t: &Target) {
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
    assert_fails(b.recv_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
    assert_fails(b.recv_ref_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
    assert_fails(b.peek_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
    assert_fails(b.drain_timeout(SHORT_WAIT, |_| unreachable!()), ErrorKind::TimedOut, &[]);
    assert!(start.elapsed() >= 4 * SHORT_WAIT, "a timeout ran out early");

    // Each `try_recv` but the last returns while the payload is still arriving.
    a.send(&pattern(0, stuck_len(t))).unwrap();
    let mut message = None;
    eventually("a try finds it", || {
        message = b.try_recv().unwrap().message();
        message.is_some()
    });
    assert_pattern(&message.unwrap(), 0, stuck_len(t));

    send_all(&mut a, 1..4, |_| 10);
    a.finish().unwrap();
    assert_eq!(unwrap_message(b.peek_timeout(HANG_TIMEOUT)).len, 10);
    assert_eq!(b.try_peek().unwrap().message().unwrap().len, 10);
    assert_pattern(&b.try_recv_ref().unwrap().message().unwrap().into_owned(), 1, 10);
    assert_pattern(&unwrap_message(b.recv_timeout(std::time::Duration::MAX)), 2, 10);
    assert_eq!(
        unwrap_message(b.drain_timeout(HANG_TIMEOUT, |bytes| assert_pattern(bytes, 3, 10))),
        1
    );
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
        (TimedOut, |c, m| c.send_timeout(m, SHORT_WAIT)),
        (TimedOut, |c, m| c.send_urgent_timeout(m, SHORT_WAIT)),
        (TimedOut, |c, m| commit(c.reserve_timeout(m.len(), SHORT_WAIT)?, m)),
        (TimedOut, |c, m| c.batch().send_timeout(m, SHORT_WAIT)),
        (TimedOut, |c, m| commit(c.batch().reserve_timeout(m.len(), SHORT_WAIT)?, m)),
        (TimedOut, |c, m| Ok(c.send_buf_timeout(pooled(c, m), SHORT_WAIT)?)),
        (TimedOut, |c, m| c.send_shared_timeout(&[], &pooled(c, m).freeze(), SHORT_WAIT).map(drop)),
    ];
    for len in [2000, LARGE] {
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
    let (mut a, mut b) = t.pair();
    let (mut c, mut d) = t.pair();
    let sent = send_until_full(&mut a, 2000);
    run_both(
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
    let from_a = send_until_full(&mut a, 2000);
    let from_b = send_until_full(&mut b, 2000);
    expect_all(&mut b, 0..from_a, |_| 2000);
    expect_all(&mut a, 0..from_b, |_| 2000);
    assert_works(&mut a, &mut b);
}

#[scenario]
fn a_slot_can_be_cut_dropped_or_forgotten(t: &Target) {
    let (mut a, mut b) = t.pair();
    for len in [100, LARGE] {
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
        // The bytes that were cut off must not be taken for a frame.
        assert_fails(b.recv_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
    }
    assert_works(&mut a, &mut b);
}

#[scenario]
fn a_forgotten_borrowed_message_neither_repeats_nor_stalls(t: &Target) {
    let (mut a, mut b) = t.pair_with(&smallest_ring(t));
    let count = t.scale(2000) as u64;
    let forget_each = || {
        for n in 0..count {
            let message = unwrap_message(b.recv_ref());
            assert_pattern(&message, n, mixed_len(n));
            std::mem::forget(message);
        }
    };
    run_both(|| send_all(&mut a, 0..count, mixed_len), forget_each);
}

#[scenario]
fn a_borrowed_message_stays_whole_while_the_sender_fills_the_ring(t: &Target) {
    for len in [2000, LARGE] {
        let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(256 * KIB));
        a.send(&pattern(1 << 40, len)).unwrap();
        let borrowed = unwrap_message(b.recv_ref());
        let sent = send_until_full(&mut a, len);
        assert_pattern(&borrowed, 1 << 40, len);
        drop(borrowed);
        expect_all(&mut b, 0..sent, |_| len);
    }
}

#[scenario]
fn a_batch_longer_than_the_ring_is_drained_in_order(t: &Target) {
    for config in [t.config(), smallest_ring(t)] {
        let (mut a, mut b) = t.pair_with(&config);
        let count = t.scale(20_000) as u64;
        let send = || {
            let mut batch = a.batch();
            for n in 0..count {
                if n % 3 == 0 {
                    let mut slot = batch.reserve(mixed_len(n)).unwrap();
                    fill(&mut slot, n);
                    slot.send().unwrap();
                } else {
                    batch.send(&pattern(n, mixed_len(n))).unwrap();
                }
                if n % 1000 == 1 {
                    batch.flush().unwrap();
                }
            }
        };
        let mut next = 0;
        run_both(send, || {
            while next < count {
                let before = next;
                let drained = unwrap_message(b.drain(|bytes| {
                    assert_pattern(bytes, next, mixed_len(next));
                    next += 1;
                }));
                assert_eq!(drained as u64, next - before);
            }
        });
        let sent = a.stats();
        let received = b.stats();
        let bytes = (0..count).map(mixed_len).sum::<usize>() as u64;
        assert_eq!((sent.messages_sent, sent.bytes_sent), (count, bytes));
        assert_eq!((received.messages_received, received.bytes_received), (count, bytes));
    }
}

#[scenario]
fn a_writer_grows_from_the_ring_into_the_pool(t: &Target) {
    let (mut a, mut b) = t.pair_with(&t.config().max_message_size(200 * KIB));
    let limit = a.info().max_ring_message_size;
    let mut rng = fastrand::Rng::with_seed(seed());
    let edges = [1, 1024, 1025, limit - 1, limit, limit + 1, 200 * KIB];
    for (n, len) in (0..).zip(edges.into_iter().chain((0..t.scale(2000) as u64).map(mixed_len))) {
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
fn untrusted_mode_copies_only_what_the_peer_could_write(t: &Target) {
    let (mut a, mut b) = t.pair_of(&t.config(), &t.config().untrusted(true));
    let writes = t.mode() == Some(ringway::RdmaMode::WriteRing);
    for (len, copied) in [(100, t.is_shm() || writes), (LARGE, t.is_shm())] {
        let before = b.stats().copies;
        a.send(&pattern(1, len)).unwrap();
        expect(&mut b, 1, len);
        assert_copied(t, b.stats().copies - before, copied);
    }
    stream(&mut a, &mut b, t.scale(5000), mixed_len);
}
