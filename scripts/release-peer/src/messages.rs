//! Messages of every size, by every way that looks different on the wire. The parent sends.

use ringway::{Connection, Interest, MAX_HEADER, Poller, Pool, Wait};

use crate::payload::{BIG, LONGEST, big_len, check, end, expect, filled, payload};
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
                expect(&mut conn, number, len);
            }
        }
        end(conn);
    }
}

/// Each end wakes the other for every message: the parent in a blocking call, and the child in a
/// poller. On shared memory those are different signals.
pub(crate) fn round_trips(side: &mut Side) {
    let mut conn = side.connect_with(&side.config().wait(Wait::Sleep));
    let lens = [0, 64, 5000, BIG].into_iter().cycle().take(side.scale(200)).enumerate();
    if side.is_parent() {
        for (number, len) in lens {
            conn.send(payload(number, len)).unwrap();
            expect(&mut conn, number, len);
        }
        return end(conn);
    }
    let mut poller = Poller::with_wait(Wait::Sleep).unwrap();
    let key = poller.insert(conn, Interest::READABLE);
    for _ in lens {
        poller.wait(&mut Vec::new(), None).unwrap();
        let conn = poller.get_mut::<Connection>(key).unwrap();
        let message = conn.recv().unwrap().unwrap();
        conn.send(&message).unwrap();
    }
    end(poller.remove(key).unwrap());
}

/// A receiver that waits only for urgent news is woken by an urgent message, and by a full ring.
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
        expect(&mut conn, 0, 10);
        expect(&mut conn, 1, 10);
        side.barrier();
        conn.wait_urgent().unwrap();
        for number in 0..100 {
            expect(&mut conn, number, 400);
        }
    }
    end(conn);
}

/// Many sizes, by each pairing of three ways to send and four to receive.
pub(crate) fn big(side: &mut Side) {
    let mut conn = side.connect();
    for number in 0..side.scale(240) {
        let len = if number == 7 { LONGEST } else { big_len(number) };
        let header = payload(number, if number % 3 == 2 { MAX_HEADER - number } else { 0 });
        if side.is_parent() {
            match number % 3 {
                0 => conn.send(payload(number, len)).unwrap(),
                1 => conn.send_buf(filled(conn.pool(), number, len)).unwrap(),
                _ => {
                    // A slice, so that the payload does not start where its buffer does.
                    let shared = filled(conn.pool(), number - 1, len + 1).freeze();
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
                expect(&mut conn, number, len);
                continue;
            }
            _ => {}
        }
        check(&conn.recv().unwrap().unwrap(), number, len);
    }
    end(conn);
}

/// The receiver keeps far more than may be in flight. That neither stops the sender nor lets it
/// overwrite them, and they outlive the connection.
pub(crate) fn kept(side: &mut Side) {
    let mut conn = side.connect_with(&side.config().max_in_flight(1 << 20));
    let mut kept = Vec::new();
    for number in 0..side.scale(150) {
        if side.is_parent() {
            conn.send(payload(number, big_len(number))).unwrap();
            continue;
        }
        kept.push((number, conn.recv().unwrap().unwrap()));
        if number % 4 == 3 {
            // Out of order, as an application would.
            let (number, message) = kept.swap_remove(kept.len() / 2);
            check(&message, number, big_len(number));
        }
    }
    end(conn);
    side.barrier();
    for (number, message) in kept {
        check(&message, number, big_len(number));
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
        let len = big_len(number);
        if side.is_parent() {
            let shared = filled(&pool, number, len).freeze();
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
    conns.into_iter().for_each(end);
}

/// Both ends give their idle memory back between messages, and the receiver keeps some of those.
/// The rounds outnumber the 256 chunks that a descriptor can name on shared memory.
pub(crate) fn trim(side: &mut Side) {
    let mut conn = side.connect();
    let mut kept = Vec::new();
    for round in 0..side.scale(300) {
        for number in [2 * round, 2 * round + 1] {
            let len = big_len(number) / if round % 10 == 0 { 1 } else { 4 };
            if side.is_parent() {
                conn.send(payload(number, len)).unwrap();
                continue;
            }
            let message = conn.recv().unwrap().unwrap();
            check(&message, number, len);
            if number % 50 == 0 {
                kept.push((number, len, message));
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
    expect(&mut conn, 0, 10);
    end(conn);
    for (number, len, message) in kept {
        check(&message, number, len);
    }
}
