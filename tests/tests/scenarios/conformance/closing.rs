//! Every way for a connection to end, and what the peer then reads.

use std::thread::sleep;
use std::time::{Duration, Instant};

use ringway::{Connection, ErrorKind, Wait};
use ringway_tests::*;

use super::support::*;

/// Short and large lengths in turn. A few such messages can be sent while the peer reads nothing.
fn short_or_large(number: u64) -> usize {
    if number.is_multiple_of(2) { 50 } else { LARGE }
}

fn send_until_refused(mut send: impl FnMut() -> ringway::Result<()>) -> ErrorKind {
    loop {
        if let Err(error) = send() {
            return error.kind();
        }
    }
}

#[scenario]
fn finishing_closes_one_direction_only(t: &Target) {
    let (mut a, mut b) = t.pair();
    send_all(&mut a, 0..6, short_or_large);
    a.finish().unwrap();
    a.finish().unwrap();
    assert!(a.send(b"late").is_err() && a.reserve(LARGE).is_err());
    expect_all(&mut b, 0..6, short_or_large);
    assert_ends(b.recv());
    assert_ends(b.recv());
    stream(&mut b, &mut a, t.scale(5000), mixed_len);
    b.close().unwrap();
    assert_ends(a.recv());
    a.close().unwrap();
}

#[scenario]
fn closing_a_sender_leaves_its_receiver_working(t: &Target) {
    let (a, mut b) = t.pair();
    let (mut tx, mut rx) = a.into_split();
    tx.send(&pattern(0, 50)).unwrap();
    tx.close_timeout(HANG_TIMEOUT).unwrap();
    expect(&mut b, 0, 50);
    assert_ends(b.recv());
    send_all(&mut b, 0..2, short_or_large);
    for n in 0..2 {
        assert_pattern(&unwrap_message(rx.recv()), n, short_or_large(n));
    }
    assert_eq!((rx.stats().messages_received, rx.stats().messages_sent), (2, 0));
}

#[scenario]
fn a_dropped_connection_still_delivers_a_full_backlog(t: &Target) {
    for len in [2000, LARGE] {
        let (mut a, mut b) = t.pair_with(&t.config().linger(SHORT_WAIT));
        let sent = send_until_full(&mut a, len);
        drop(a);
        // The linger time is only for `close` and the exit.
        sleep(5 * SHORT_WAIT);
        expect_all(&mut b, 0..sent, |_| len);
        assert_ends(b.recv());
    }
}

#[scenario]
fn what_was_closed_can_be_read_after_the_sender_is_gone(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|_, mut conn| {
        send_all(&mut conn, 0..20, |_| 100);
        conn.close().unwrap();
    });
    conn.send(b"never read").unwrap_or_else(|error| assert_eq!(error.kind(), ErrorKind::Closed));
    peer.join();
    expect_all(&mut conn, 0..20, |_| 100);
    assert_ends(conn.recv());
    assert_eq!(send_until_refused(|| conn.send(b"too late")), ErrorKind::Closed);
    conn.close().unwrap();
}

#[scenario]
fn closing_with_unread_input_loses_no_output(t: &Target) {
    for round in 0..14 {
        let (mut a, mut b) = t.pair();
        send_all(&mut b, 0..round % 7, short_or_large);
        let close = move || {
            send_all(&mut a, 0..30, mixed_len);
            a.close().unwrap();
        };
        run_both(close, || {
            expect_all(&mut b, 0..30, mixed_len);
            assert_ends(b.recv());
        });
        b.close().unwrap();
    }
}

#[scenario]
fn both_ends_can_close_at_once_with_everything_unread(t: &Target) {
    for round in 0..t.scale(100).max(10) as u64 {
        let (mut a, mut b) = t.pair();
        send_all(&mut a, 0..round % 5, short_or_large);
        send_all(&mut b, 0..(round + 2) % 4, short_or_large);
        run_both(move || a.close().unwrap(), || b.close().unwrap());
    }
}

#[scenario]
fn an_end_that_closes_straight_after_the_handshake_still_delivers(t: &Target) {
    let listener = t.listen();
    for round in 0..t.scale(200).max(12) as u64 {
        let send_or_receive = |mut conn: Connection, is_sender: bool| {
            if is_sender {
                return send_all(&mut conn, 0..round / 2 % 3, short_or_large);
            }
            expect_all(&mut conn, 0..round / 2 % 3, short_or_large);
            assert_ends(conn.recv());
        };
        let connect = || Connection::connect_with(listener.local_addr(), &t.config()).unwrap();
        run_both(
            || send_or_receive(connect(), round % 2 == 0),
            || send_or_receive(listener.accept().unwrap(), round % 2 == 1),
        );
    }
}

#[scenario]
fn dropping_a_receiver_wakes_and_refuses_its_sender(t: &Target) {
    for len in [2000, LARGE] {
        let (mut a, b) = t.pair();
        let (mut tx, rx) = b.into_split();
        send_until_full(&mut a, len);
        let leave = move || {
            sleep(SHORT_WAIT);
            drop(rx);
        };
        let refusal = run_both(leave, || send_until_refused(|| a.send(&vec![0; len])));
        assert_eq!(refusal, ErrorKind::Closed);
        let refused = a.send_buf(filled_buf(a.pool(), 1, LARGE)).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Closed);
        assert_pattern(&refused.into_inner(), 1, LARGE);
        eventually("the unread buffers are back", || a.pool().stats().used_bytes == 0);
        tx.send(&pattern(2, len)).unwrap();
        expect(&mut a, 2, len);
        a.close().unwrap();
    }
}

#[scenario]
fn after_an_abort_the_peer_reads_a_prefix_and_then_the_loss(t: &Target) {
    let aborts: [fn(Connection); 3] = [
        Connection::abort,
        |conn| {
            let (tx, mut rx) = conn.into_split();
            tx.abort();
            assert_fails(rx.recv(), ErrorKind::Aborted, &[]);
        },
        |conn| {
            let (mut tx, rx) = conn.into_split();
            rx.abort();
            assert_fails(tx.send(b"late"), ErrorKind::Aborted, &[]);
            assert_fails(tx.close(), ErrorKind::Aborted, &[]);
        },
    ];
    for abort in aborts {
        let (mut a, mut b) = t.pair();
        send_all(&mut a, 0..6, short_or_large);
        let (count, end) = run_both(move || abort(a), || read_prefix(&mut b, short_or_large));
        assert!(count <= 6 && end == ErrorKind::PeerLost, "{end:?} after {count}");
        let peer = b.info().peer_addr.to_string();
        assert_fails(b.recv(), ErrorKind::PeerLost, &[&peer]);
        assert_fails(b.send(b"anyone?"), ErrorKind::PeerLost, &[&peer]);
        assert_fails(b.close(), ErrorKind::PeerLost, &[]);
    }
}

#[scenario]
fn an_abort_wakes_blocked_halves_at_both_ends(t: &Target) {
    for wait in [Wait::Sleep, Wait::Spin] {
        let (a, mut b) = t.pair_with(&t.config().wait(wait));
        let (tx, mut rx) = a.into_split();
        let (mut their_tx, mut their_rx) = b.split();
        std::thread::scope(|scope| {
            scope.spawn(|| assert_fails(rx.recv(), ErrorKind::Aborted, &[]));
            scope.spawn(|| assert_fails(their_rx.recv(), ErrorKind::PeerLost, &[]));
            sleep(SHORT_WAIT);
            tx.abort();
        });
        assert_fails(their_tx.send(b"anyone?"), ErrorKind::PeerLost, &[]);

        let (a, mut b) = t.pair_with(&t.config().wait(wait));
        let flood = || assert_eq!(send_until_refused(|| b.send(&[0; 2000])), ErrorKind::PeerLost);
        run_both(flood, || {
            sleep(5 * SHORT_WAIT);
            a.abort();
        });
    }
}

#[scenario]
fn a_close_gives_up_on_a_peer_that_takes_nothing(t: &Target) {
    for by_linger in [true, false] {
        let linger = if by_linger { 10 * SHORT_WAIT } else { Duration::MAX };
        let (mut a, mut b) = t.pair_with(&t.config().linger(linger));
        a.send(&pattern(0, stuck_len(t))).unwrap();
        let start = Instant::now();
        let closed = if by_linger { a.close() } else { a.close_timeout(10 * SHORT_WAIT) };
        if t.is_shm() {
            // Shared memory outlives its sender, so the message counts as delivered.
            closed.unwrap();
            expect(&mut b, 0, stuck_len(t));
            assert_ends(b.recv());
        } else {
            assert_fails(closed, ErrorKind::Undelivered, &["linger"]);
            assert!(start.elapsed() >= 10 * SHORT_WAIT, "it gave up early");
            assert_eq!(read_prefix(&mut b, |_| stuck_len(t)).1, ErrorKind::PeerLost);
        }
    }
}

#[scenario]
fn a_close_outwaits_the_linger_time_while_the_peer_reads(t: &Target) {
    let linger = Duration::from_secs(2);
    let (mut a, mut b) = t.pair_with(&t.config().linger(linger).max_in_flight(64 * MIB));
    let len = stuck_len(t) / 4;
    send_all(&mut a, 0..6, |_| len);
    run_both(
        move || a.close().unwrap(),
        || {
            for number in 0..6 {
                // After a peek no payload is fetched ahead, so delivery goes at the pace of this
                // loop.
                unwrap_message(b.peek());
                sleep(linger / 5);
                expect(&mut b, number, len);
            }
            assert_ends(b.recv());
        },
    );
}

#[scenario]
fn a_message_outlives_its_connection_and_its_sender(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|_, mut conn| {
        send_all(&mut conn, 0..4, short_or_large);
        conn.close().unwrap();
    });
    let kept: Vec<_> = (0..4).map(|_| unwrap_message(conn.recv())).collect();
    drop(conn);
    peer.join();
    let check = move || {
        for (n, kept) in (0..).zip(kept) {
            assert_pattern(&kept, n, short_or_large(n));
        }
    };
    std::thread::spawn(check).join().unwrap();
}

#[scenario]
fn an_owned_message_is_not_overwritten_after_its_connection_fails(t: &Target) {
    let pool = ringway::Pool::new();
    let (mut a, mut b) = t.pair_of(&t.config().pool(&pool), &t.config());
    a.send_buf(filled_buf(&pool, 1, LARGE)).unwrap();
    let kept = unwrap_message(b.recv());
    b.abort();
    assert_fails(a.recv(), ErrorKind::PeerLost, &[]);
    drop(a);
    sleep(SHORT_WAIT);
    let reused: Vec<_> = (0..4).map(|_| filled_buf(&pool, 2, LARGE)).collect();
    assert_pattern(&kept, 1, LARGE);
    drop((kept, reused));
    eventually("the buffer is back", || pool.stats().used_bytes == 0);
}

#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn a_normal_exit_waits_for_delivery(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|t, mut conn| {
        conn.send(&pattern(0, stuck_len(t))).unwrap();
        drop(conn);
        t.send_line("exiting");
    });
    peer.recv_line();
    sleep(10 * SHORT_WAIT);
    expect(&mut conn, 0, stuck_len(t));
    assert_ends(conn.recv());
    peer.join();
}

#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn an_exit_waits_no_longer_than_the_linger_time(t: &Target) {
    let listener = t.listen();
    let peer = t.peer().arg(listener.local_addr()).spawn(|t| {
        let mut conn = Connection::connect_with(&t.arg, &t.config().linger(SHORT_WAIT)).unwrap();
        conn.send(&pattern(0, stuck_len(t))).unwrap();
    });
    let mut conn = listener.accept().unwrap();
    peer.join();
    if t.is_shm() {
        expect(&mut conn, 0, stuck_len(t));
        assert_ends(conn.recv());
    } else {
        assert_eq!(read_prefix(&mut conn, |_| stuck_len(t)).1, ErrorKind::PeerLost);
    }
}

#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn an_exit_that_never_finished_its_sender_is_a_loss(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|t, mut conn| {
        send_all(&mut conn, 0..3, |_| 50);
        t.recv_line();
        std::mem::forget(conn);
    });
    expect_all(&mut conn, 0..3, |_| 50);
    peer.send_line("exit");
    assert_fails(conn.recv(), ErrorKind::PeerLost, &[]);
    peer.join();
}
