//! Large messages, and the buffers that carry them.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

use ringway::{Connection, ErrorKind, MAX_HEADER, Pool};
use ringway_tests::*;

use super::support::*;

#[scenario]
fn a_pooled_message_is_never_copied(t: &Target) {
    let (mut a, mut b) = t.pair();
    for (n, len) in (0..).zip([1, 64, LARGE, 300 * KIB]) {
        let mut buf = filled_buf(a.pool(), n, len + 10);
        buf.truncate(len);
        a.send_buf(buf).unwrap();
        let message = unwrap_message(b.recv());
        assert_pattern(&message, n, len);
        assert_eq!(message.as_ptr().addr() % 64, 0);
        let place = message.as_ptr();
        assert_eq!(bytes::Bytes::from(message).as_ptr(), place);
    }
    let mut slot = a.reserve(100).unwrap();
    fill(&mut slot, 9);
    slot.send().unwrap();
    expect(&mut b, 9, 100);
    // On TCP a short payload is read along with its neighbours, and then moved.
    assert!(copies(&a, &b) == 0 || t.is_tcp() && a.stats().copies == 0, "{:?}", b.stats());
    eventually("every buffer is back", || a.pool().stats().used_bytes == 0);
    assert_eq!(a.stats().buffers_in_flight, 0);

    let before = a.stats().copies;
    send_all(&mut a, 0..2, |n| [100, LARGE][n as usize]);
    assert_eq!(a.stats().copies - before, 2, "`send` copies once");
}

#[scenario]
fn a_shared_buffer_goes_with_a_header_and_comes_back(t: &Target) {
    let (mut a, mut b) = t.pair();
    let len = stuck_len(t);
    let whole = pattern(1, stuck_len(t));
    let shared = filled_buf(a.pool(), 1, len).freeze();
    let place = shared.as_ptr();
    let header = pattern(2, MAX_HEADER + 1);
    assert_fails(a.send_shared(&header, &shared), ErrorKind::TooLarge, &[&MAX_HEADER.to_string()]);
    let first = a.send_shared(&header[..MAX_HEADER], &shared).unwrap();
    assert!(!a.is_complete(first));
    let refused = shared.try_reclaim().unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InUse);
    let refused = refused.into_inner().reclaim_timeout(SHORT_WAIT).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::TimedOut);
    let shared = refused.into_inner();

    let message = unwrap_message(b.recv_ref());
    assert_eq!(
        (message.header(), message.header().as_ptr().addr() % 16),
        (&header[..MAX_HEADER], 0)
    );
    assert_pattern(&message, 1, len);
    drop(message);
    eventually("the ticket is complete", || a.is_complete(first));
    for range in [64..5000, 3..LARGE, len..len] {
        assert!(a.send_shared(b"part", &shared.slice(range.clone())).unwrap() > first);
        let part = unwrap_message(b.recv());
        assert!(part[..] == whole[range] && part.header() == b"part");
        assert_eq!(part.as_ptr().addr() % 64, 0);
    }
    let view = shared.clone();
    let refused = shared.reclaim().unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InUse);
    drop(refused);
    a.send_shared(&[], &view).unwrap();
    let buf = run_both(|| expect(&mut b, 1, len), || view.reclaim().unwrap());
    assert_eq!((buf.as_ptr(), buf.len()), (place, len));
}

#[scenario]
fn a_payload_lands_where_the_receiver_chooses(t: &Target) {
    let (mut a, mut b) = t.pair();
    let refused = |b: &mut Connection, buf, kind| assert_fails(b.land_in(buf), kind, &[]);
    let own = |b: &Connection, len| b.pool().alloc(len).unwrap();
    let buf = own(&b, 64);
    refused(&mut b, buf, ErrorKind::InvalidInput);
    let lens = [300 * KIB, 300 * KIB + 1, 100, 200 * KIB];
    for (n, len) in (0..).zip(lens) {
        match len {
            100 => a.send(&pattern(n, len)).unwrap(),
            _ => _ = a.send_shared(b"tensor", &filled_buf(a.pool(), n, len).freeze()).unwrap(),
        }
    }
    for (n, len) in (0..).zip(lens) {
        let preview = unwrap_message(b.peek());
        let header = if len == 100 { &b""[..] } else { b"tensor" };
        assert_eq!((preview.header, preview.len), (header, len));
        let small = own(&b, 1);
        let buf = own(&b, 2 * len);
        let second = own(&b, len);
        refused(&mut b, small, ErrorKind::TooLarge);
        refused(&mut b, Pool::new().alloc(len).unwrap(), ErrorKind::ForeignBuffer);
        let place = buf.as_ptr();
        let before = b.stats().copies;
        b.land_in(buf).unwrap();
        refused(&mut b, second, ErrorKind::InvalidInput);
        let message = unwrap_message(b.recv());
        assert_eq!(message.header(), header);
        let buf = message.into_buf().unwrap();
        assert_pattern(&buf, n, len);
        assert_eq!(buf.as_ptr(), place);
        assert_copied(t, b.stats().copies - before, t.is_shm() || len == 100);
        // After one large payload, TCP expects another, and does not read ahead.
        assert!(n != 1 || t.is_shm() || b.stats().copies == before);
        b.send_buf(buf).unwrap();
        expect(&mut a, n, len);
    }
}

#[scenario]
fn the_applications_own_memory_is_sent_and_landed_in(t: &Target) {
    let (mut a, mut b) = t.pair();
    let owners = Arc::new(());
    let adopt = |pool: &Pool, mut memory: Vec<u8>| {
        // Misaligned, as a slice of an application's data may be.
        let place = NonNull::from(&mut memory[1..]);
        // SAFETY: the vector owns the memory, and is given away with it.
        unsafe { pool.register(place, (memory, owners.clone())) }
    };
    let mut source = adopt(a.pool(), vec![0; 4 * LARGE + 1]);
    fill(&mut source, 1);
    a.send_buf(source).unwrap();
    assert_eq!(a.stats().copies, u64::from(t.is_shm()));
    unwrap_message(b.peek());
    let destination = adopt(b.pool(), vec![0; 4 * LARGE + 1]);
    let place = destination.as_ptr();
    b.land_in(destination).unwrap();
    let message = unwrap_message(b.recv());
    assert_pattern(&message, 1, 4 * LARGE);
    assert_eq!(message.as_ptr(), place);
    assert_copied(t, b.stats().copies, t.is_shm());
    drop(message);
    eventually("both owners are dropped", || {
        a.stats().buffers_in_flight == 0 && Arc::strong_count(&owners) == 1
    });
}

#[scenario]
fn a_landing_can_be_abandoned_half_way(t: &Target) {
    for abort in [false, true] {
        let (mut a, mut b) = t.pair();
        let pool = b.pool().clone();
        let len = stuck_len(t);
        a.send(&pattern(1, len)).unwrap();
        unwrap_message(b.peek());
        b.land_in(pool.alloc(len).unwrap()).unwrap();
        drop(b.try_recv().unwrap());
        if abort {
            b.abort()
        } else {
            drop(b)
        }
        eventually("the buffer is back", || pool.stats().used_bytes == 0);
        let reused = filled_buf(&pool, 2, len);
        assert_eq!(a.recv().is_err(), abort);
        assert_pattern(&reused, 2, len);
    }
}

#[scenario]
fn a_foreign_buffer_is_handed_back(t: &Target) {
    let (mut a, mut b) = t.pair();
    assert_ne!(a.pool(), b.pool());
    let refused = a.send_buf(filled_buf(b.pool(), 1, LARGE)).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ForeignBuffer);
    let shared = refused.into_inner().freeze();
    assert_fails(a.send_shared(&[], &shared), ErrorKind::ForeignBuffer, &["Config::pool"]);
    b.send_buf(shared.try_reclaim().unwrap()).unwrap();
    expect(&mut a, 1, LARGE);
    assert_works(&mut a, &mut b);
}

#[scenario]
fn a_message_over_either_ends_maximum_is_refused(t: &Target) {
    for (most, client_is_strict) in [(0, true), (100, false), (LARGE, true), (LARGE, false)] {
        let strict = t.config().max_message_size(most);
        let usual = t.config();
        let (mut a, mut b) =
            if client_is_strict { t.pair_of(&strict, &usual) } else { t.pair_of(&usual, &strict) };
        let words = [&most.to_string(), &(most + 1).to_string(), "max_message_size"];
        for end in [&mut a, &mut b] {
            assert_eq!(end.info().max_message_size, most);
            assert_fails(end.send(&vec![0; most + 1]), ErrorKind::TooLarge, &words);
            assert_fails(end.batch().send(&vec![0; most + 1]), ErrorKind::TooLarge, &words);
            assert_fails(end.reserve(usize::MAX), ErrorKind::TooLarge, &[]);
            let refused = end.send_buf(filled_buf(end.pool(), 1, most + 1)).unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::TooLarge);
            assert_pattern(&refused.into_inner(), 1, most + 1);
        }
        assert_works(&mut a, &mut b);
    }
}

#[scenario]
fn an_exhausted_pool_fails_sends_but_never_receives(t: &Target) {
    let (mut a, mut b) = t.pair_of(&t.config().pool_limit(256 * KIB), &t.config());
    let words = ["262144", "pool_limit"];
    assert_fails(a.send(&vec![0; 257 * KIB]), ErrorKind::PoolExhausted, &words);
    assert_fails(a.pool().alloc(usize::MAX), ErrorKind::PoolExhausted, &words);
    let all = a.pool().alloc(256 * KIB).unwrap();
    assert_fails(a.pool().alloc(1), ErrorKind::PoolExhausted, &words);
    assert_fails(a.send(&pattern(0, LARGE)), ErrorKind::PoolExhausted, &words);
    stream(&mut b, &mut a, 4, |n| 100 * KIB * n as usize);
    drop(all);
    assert_works(&mut a, &mut b);
    // Each of these sizes needs most of the pool, so chunks must be freed and made again.
    stream(&mut a, &mut b, 12, |n| [LARGE, 200 * KIB, 130 * KIB][n as usize % 3]);
    eventually("the pool gives all back", || {
        a.pool().trim();
        a.pool().stats().reserved_bytes == 0
    });
    assert_works(&mut a, &mut b);
}

#[scenario]
fn an_allocation_waits_for_a_buffer_in_flight(t: &Target) {
    let len = stuck_len(t).next_power_of_two();
    let (mut a, mut b) = t.pair_of(&t.config().pool_limit(len), &t.config());
    a.send_buf(filled_buf(a.pool(), 1, len)).unwrap();
    assert_fails(a.pool().try_alloc(len), ErrorKind::PoolExhausted, &[]);
    assert_fails(a.pool().alloc_timeout(len, SHORT_WAIT), ErrorKind::TimedOut, &[]);
    run_both(|| expect(&mut b, 1, len), || a.pool().alloc(len).unwrap().fill(0));
}

#[scenario]
fn a_reader_that_keeps_everything_never_stalls_the_sender(t: &Target) {
    let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(256 * KIB));
    let count = t.scale(2000) as u64;
    let kept: Vec<_> = run_both(
        || send_all(&mut a, 0..count, |n| mixed_len(n) + n as usize % 2 * LARGE),
        || (0..count).map(|_| unwrap_message(b.recv())).collect(),
    );
    let bytes: usize = kept.iter().map(|message| message.len()).sum();
    let [sender, reader] = [&a, &b].map(|end| end.pool().stats().reserved_bytes as usize);
    // Size classes round up, and each has a chunk that is not yet full.
    assert!(sender <= 4 * MIB && reader <= 2 * bytes + 2 * MIB, "{sender}, {reader} for {bytes}");
    for (n, message) in (0..).zip(kept) {
        assert_pattern(&message, n, mixed_len(n) + n as usize % 2 * LARGE);
    }
}

#[scenario]
fn one_buffer_fans_out_to_fifty_peers_although_one_is_stopped(t: &Target) {
    const MAX_IN_FLIGHT: usize = 16 * KIB;
    const FRAME: usize = MAX_IN_FLIGHT / 4;
    let pool = Pool::with_limit(4 * MAX_IN_FLIGHT);
    let listener = t.listen_with(&t.config().pool(&pool).max_in_flight(MAX_IN_FLIGHT));
    let start = |connections: usize| {
        let peer = t.peer().arg(listener.local_addr()).spawn(|t| {
            let connect = |_| Connection::connect_with(&t.arg, &t.config()).unwrap();
            let mut conns: Vec<_> = (0..t.recv_line().parse().unwrap()).map(connect).collect();
            for n in 0..t.recv_line().parse().unwrap() {
                for conn in &mut conns {
                    expect(conn, n, FRAME);
                }
            }
        });
        peer.send_line(connections);
        (peer, Vec::from_iter((0..connections).map(|_| listener.accept().unwrap())))
    };
    let (stopped_peer, mut stopped) = start(1);
    let (readers, mut others) = start(49);
    if !t.is_model() {
        stopped_peer.stop();
    }
    // More frames than the pool holds, so the stopped peer must not keep them all in flight.
    let frames = 20;
    let mut taken = 0;
    for n in 0..frames {
        let frame = filled_buf(&pool, n, FRAME).freeze();
        if taken == n {
            taken += u64::from(stopped[0].try_send_shared(&[], &frame).is_ok());
        }
        for conn in &mut others {
            _ = conn.send_shared(&[], &frame).unwrap();
        }
        if n == 0 {
            assert_eq!(pool.stats().used_bytes as usize, FRAME);
            readers.send_line(frames);
        }
    }
    readers.join();
    assert_eq!(others.iter().map(|conn| conn.stats().copies).sum::<u64>(), 0);
    eventually("at most max_in_flight is in flight", || {
        pool.stats().used_bytes as usize <= MAX_IN_FLIGHT
    });
    assert!(
        taken > 0 && (t.is_tcp() || taken as usize <= MAX_IN_FLIGHT / FRAME),
        "it took {taken}"
    );
    if !t.is_model() {
        stopped_peer.resume();
    }
    stopped_peer.send_line(taken);
    stopped_peer.join();
    eventually("every buffer is back", || pool.stats().used_bytes == 0);
}

/// The message is 1 GiB. On a device that takes a full run, and `RDMA_VM_MEM=4G` in the guest;
/// otherwise it is 9 MiB there, which is still more than the receiver may lock.
#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn the_largest_message_reaches_a_receiver_that_is_not_root(t: &Target) {
    fn send(t: &Target) {
        let len = if t.is_device() && !is_full_run() { 9 * MIB } else { 1024 * MIB };
        let listener = t.listen();
        let peer = t.peer().arg(listener.local_addr()).memlock(8 * MIB as u64).spawn(|t| {
            assert!(!rustix::process::geteuid().is_root());
            let mut conn = Connection::connect_with(&t.arg, &t.config()).unwrap();
            let sum = checksum(&unwrap_message(conn.recv()));
            conn.send(&sum.to_le_bytes()).unwrap();
        });
        let mut conn = listener.accept().unwrap();
        let message = pattern(1, len);
        let sum = checksum(&message);
        let start = Instant::now();
        match conn.send(&message) {
            Err(error) if error.kind() == ErrorKind::LockedMemory => {
                return not_run(&error.to_string());
            }
            sent => sent.unwrap(),
        }
        drop(message);
        assert_eq!(unwrap_message(conn.recv())[..], sum.to_le_bytes());
        report(t, format_args!("{len} bytes sent and checksummed in {:.1?}", start.elapsed()));
        peer.join();
    }
    // Both ends of an `shm://name` must be the same user.
    if t.is_shm() { t.peer().unprivileged().alone(send) } else { send(t) }
}

#[scenario]
fn a_sender_can_wait_until_one_payload_is_back(t: &Target) {
    let (mut a, mut b) = t.pair_with(&t.config().wait(ringway::Wait::Sleep));
    // On TCP, more than the kernel's socket buffers take.
    let payload = a.pool().alloc(if t.is_tcp() { 64 << 20 } else { 64 << 10 }).unwrap().freeze();
    let ticket = a.send_shared(&[], &payload).unwrap();
    let brief = std::time::Duration::from_millis(20);
    assert_fails(a.wait_complete_timeout(ticket, brief), ErrorKind::TimedOut, &[]);
    run_both(|| drop(b.recv().unwrap()), || a.wait_complete(ticket)).unwrap();
    payload.try_reclaim().unwrap();
}
