//! Messages of every size, sent in every way that differs on the wire. The parent sends.

use ringway::{Connection, Interest, MAX_HEADER, Poller, Pool, Wait};

use crate::payload::{
    LARGE, LONGEST, check, close_both_ends, expect_message, filled_buf, large_len, payload,
};
use crate::side::Side;

/// Every short length, and those around the ring's limit, through a ring that wraps many times.
pub(crate) fn small(side: &mut Side) {
    for ring in [4 << 10, 128 << 10] {
        let mut conn = side.connect_with(&side.config().ring_size(ring));
        let limit = conn.info().max_ring_message_size;
        let lens = (0..side.scale(1000)).chain(limit - 9..limit + 3).enumerate();
        if side.is_parent() {
            for (number, len) in lens.clone() {
                conn.send(payload(number, len)).unwrap();
            }
            let mut batch = conn.batch();
            for (number, len) in lens {
                batch.send(payload(number, len)).unwrap();
            }
            batch.flush().unwrap();
        } else {
            for (number, len) in lens.clone().chain(lens) {
                expect_message(&mut conn, number, len);
            }
        }
        close_both_ends(conn);
    }
}

/// Each end wakes the other for every message: the parent from a blocking call, and the child from a
/// poller. On shared memory the first uses a futex, and the second a socket.
pub(crate) fn round_trips(side: &mut Side) {
    let mut conn = side.connect_with(&side.config().wait(Wait::Sleep));
    let lens = [0, 64, 5000, LARGE].into_iter().cycle().take(side.scale(200)).enumerate();
    if side.is_parent() {
        for (number, len) in lens {
            conn.send(payload(number, len)).unwrap();
            expect_message(&mut conn, number, len);
        }
        return close_both_ends(conn);
    }
    let mut poller = Poller::with_wait(Wait::Sleep).unwrap();
    let key = poller.insert(conn, Interest::READABLE);
    for _ in lens {
        poller.wait(&mut Vec::new(), None).unwrap();
        let conn = poller.get_mut::<Connection>(key).unwrap();
        let message = conn.recv().unwrap().unwrap();
        conn.send(&message).unwrap();
    }
    close_both_ends(poller.remove(key).unwrap());
}

/// A receiver that waits only for urgent events is woken by an urgent message, and by a full ring.
pub(crate) fn urgent(side: &mut Side) {
    let mut conn = side.connect_with(&side.config().ring_size(4 << 10).wait(Wait::Sleep));
    if side.is_parent() {
        conn.send(payload(0, 10)).unwrap();
        conn.send_urgent(payload(1, 10)).unwrap();
        side.barrier();
        for number in 0..100 {
            conn.send(payload(number, 400)).unwrap();
        }
    } else {
        conn.wait_urgent().unwrap();
        expect_message(&mut conn, 0, 10);
        expect_message(&mut conn, 1, 10);
        side.barrier();
        conn.wait_urgent().unwrap();
        for number in 0..100 {
            expect_message(&mut conn, number, 400);
        }
    }
    close_both_ends(conn);
}

/// Many sizes, by each pairing of three ways to send and four to receive.
pub(crate) fn large(side: &mut Side) {
    let mut conn = side.connect();
    for number in 0..side.scale(240) {
        let len = if number == 7 { LONGEST } else { large_len(number) };
        let header = payload(number, if number % 3 == 2 { MAX_HEADER - number } else { 0 });
        if side.is_parent() {
            match number % 3 {
                0 => conn.send(payload(number, len)).unwrap(),
                1 => conn.send_buf(filled_buf(conn.pool(), number, len)).unwrap(),
                _ => {
                    // A slice, so that the payload does not start where its buffer does.
                    let shared = filled_buf(conn.pool(), number - 1, len + 1).freeze();
                    let ticket = conn.send_shared(header, &shared.slice(1..)).unwrap();
                    conn.wait_complete(ticket).unwrap();
                }
            }
            continue;
        }
        let preview = conn.peek().unwrap().unwrap();
        assert_eq!((preview.header, preview.len), (header, len));
        match number % 4 {
            0 => conn.land_in(conn.pool().alloc(len).unwrap()).unwrap(),
            1 => {
                expect_message(&mut conn, number, len);
                continue;
            }
            _ => {}
        }
        check(&conn.recv().unwrap().unwrap(), number, len);
    }
    close_both_ends(conn);
}

/// The receiver holds far more bytes in owned messages than `max_in_flight`. The sender is neither
/// stopped nor able to overwrite those messages, and they outlive the connection.
pub(crate) fn owned(side: &mut Side) {
    let mut conn = side.connect_with(&side.config().max_in_flight(1 << 20));
    let mut owned = Vec::new();
    for number in 0..side.scale(150) {
        if side.is_parent() {
            conn.send(payload(number, large_len(number))).unwrap();
            continue;
        }
        owned.push((number, conn.recv().unwrap().unwrap()));
        if number % 4 == 3 {
            // Out of order, as an application would.
            let (number, message) = owned.swap_remove(owned.len() / 2);
            check(&message, number, large_len(number));
        }
    }
    close_both_ends(conn);
    side.barrier();
    for (number, message) in owned {
        check(&message, number, large_len(number));
    }
}

/// Each buffer of a shared pool goes to several connections, one of which joins late, and is
/// reclaimed once all have read it.
pub(crate) fn fan_out(side: &mut Side) {
    let pool = Pool::new();
    let config = side.config().pool(&pool);
    let mut conns = vec![side.connect_with(&config), side.connect_with(&config)];
    for number in 0..side.scale(60) {
        if number == 3 {
            conns.push(side.connect_with(&config));
        }
        let len = large_len(number);
        if side.is_parent() {
            let shared = filled_buf(&pool, number, len).freeze();
            for conn in &mut conns {
                conn.send_shared(&[], &shared).unwrap();
            }
            shared.reclaim().unwrap().fill(0);
        } else {
            for conn in &mut conns {
                check(&conn.recv().unwrap().unwrap(), number, len);
            }
        }
    }
    for conn in conns {
        close_both_ends(conn);
    }
}

/// Both ends trim their pools between messages, while the receiver holds some owned messages. There
/// are more rounds than the 256 chunks that a descriptor can name on shared memory.
pub(crate) fn trim(side: &mut Side) {
    let mut conn = side.connect();
    let mut owned = Vec::new();
    for round in 0..side.scale(300) {
        for number in [2 * round, 2 * round + 1] {
            let len = large_len(number) / if round % 10 == 0 { 1 } else { 4 };
            if side.is_parent() {
                conn.send(payload(number, len)).unwrap();
                continue;
            }
            let message = conn.recv().unwrap().unwrap();
            check(&message, number, len);
            if number % 50 == 0 {
                owned.push((number, len, message));
            }
        }
        // Two rounds in three trim with nothing in flight.
        if round % 3 != 0 {
            side.barrier();
        }
        conn.pool().trim();
    }
    // The last trim is followed only by a small message and the end.
    conn.send(payload(0, 10)).unwrap();
    expect_message(&mut conn, 0, 10);
    close_both_ends(conn);
    for (number, len, message) in owned {
        check(&message, number, len);
    }
}
