//! The reason for an abort reaches the peer, whatever either end is doing.

use std::time::Duration;

use ringway::{ByteStream, Connection, Error, ErrorKind};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, pattern, scenario};

use super::support::{SHORT_WAIT, SMALL, assert_reason, fill, receive_until_error, while_blocked};

const REASON: &[u8] = b"out of disk";

#[scenario]
fn a_reason_follows_the_messages_and_is_escaped_in_the_text(t: &Target) {
    let reason = b"bad \x1b[31m\n\xff";
    let (mut a, mut b) = t.pair();
    a.send(b"first").unwrap();
    assert_eq!(&b.recv().unwrap().unwrap()[..], b"first");
    let received = while_blocked(t, || b.recv(), || a.abort_with(reason));
    let error = assert_fails(received, ErrorKind::PeerLost, &[r"aborted", r"bad \x1b[31m\n\xff"]);
    assert_reason(&error, reason);
    assert_eq!(error.rejection(), None);
    assert_reason(&Error::from(std::io::Error::from(error)), reason);
    assert_reason(&b.recv().unwrap_err(), reason);
    assert_reason(&b.send(b"more").unwrap_err(), reason);
    assert_reason(&b.close().unwrap_err(), reason);
}

#[scenario]
fn a_long_reason_is_cut_and_an_empty_one_is_none(t: &Target) {
    // The smallest rings and receive buffers, which must still take the longest reason.
    let config = t.config().ring_size(4096).receive_buffer_size(512);
    for len in [0, 1, 9, 255, 256, 257, 100_000] {
        let (a, mut b) = t.pair_with(&config);
        a.abort_with(&pattern(1, len));
        let error = assert_fails(b.recv(), ErrorKind::PeerLost, &[]);
        let expected = pattern(1, len.min(256));
        assert_eq!(error.abort_reason(), (len > 0).then_some(&expected[..]));
    }
}

#[scenario(on(shm, rdma), because = "on TCP a full socket holds the reason back")]
fn a_reason_passes_a_full_ring_to_a_peer_that_makes_no_call(t: &Target) {
    // Empty messages use up the credits, and longer ones the ring or the buffers in flight.
    for len in [0, SMALL, 100_000] {
        let (mut a, mut b) = t.pair_with(&t.config().ring_size(4096).coalesce_sends(false));
        // With this the sender spends its last credit, to report its stall.
        assert_fails(b.wait_urgent_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
        fill(&mut a, len);
        a.abort_with(REASON);
        std::thread::sleep(SHORT_WAIT);
        assert_reason(&receive_until_error(&mut b), REASON);
    }
}

#[scenario]
fn a_reason_reaches_a_peer_that_only_sends(t: &Target) {
    let (a, mut b) = t.pair_with(&t.config().ring_size(4096));
    fill(&mut b, SMALL);
    let blocked = while_blocked(t, || b.send(&[0; SMALL]), || a.abort_with(REASON));
    assert_reason(&blocked.unwrap_err(), REASON);

    let (mut a, b) = t.pair();
    let (mut tx, rx) = b.into_split();
    drop(rx);
    let stream = || std::iter::repeat_with(|| tx.send(&[0; SMALL])).find_map(Result::err).unwrap();
    let receive_and_abort = || {
        (0..t.scale(1000)).for_each(|_| drop(a.recv().unwrap()));
        a.abort_with(REASON);
    };
    assert_reason(&while_blocked(t, stream, receive_and_abort), REASON);
}

#[scenario]
fn a_reason_reaches_the_direction_that_is_still_open(t: &Target) {
    let (mut a, mut b) = t.pair();
    a.finish().unwrap();
    assert!(b.recv().unwrap().is_none());
    a.abort_with(REASON);
    assert_reason(
        &std::iter::repeat_with(|| b.send(b"more")).find_map(Result::err).unwrap(),
        REASON,
    );

    let (a, mut b) = t.pair();
    let (tx, rx) = a.into_split();
    drop(rx);
    tx.abort_with(REASON);
    assert_reason(&b.recv().unwrap_err(), REASON);
}

#[scenario(fewer_cards, one_device_mode)]
fn every_handle_aborts_with_a_reason(t: &Target) {
    use ringway::tokio;
    fn into_async(conn: Connection) -> tokio::Connection {
        conn.into()
    }
    let aborts: [fn(Connection); 8] = [
        |conn| conn.into_split().0.abort_with(REASON),
        |conn| {
            let (_tx, rx) = conn.into_split();
            rx.abort_with(REASON);
        },
        |conn| ByteStream::new(conn).abort_with(REASON),
        |conn| {
            conn.interrupter().abort_with(REASON);
            conn.abort_with(b"only the first reason counts");
        },
        |conn| into_async(conn).abort_with(REASON),
        |conn| into_async(conn).into_split().0.abort_with(REASON),
        |conn| {
            let (_tx, rx) = into_async(conn).into_split();
            rx.abort_with(REASON);
        },
        |conn| tokio::ByteStream::new(into_async(conn)).abort_with(REASON),
    ];
    for abort in aborts {
        let (a, mut b) = t.pair();
        abort(a);
        assert_reason(&b.recv().unwrap_err(), REASON);
    }
}

#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn a_reason_arrives_although_the_process_exits_at_once(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|_, conn| {
        conn.interrupter().abort_with(REASON);
        std::process::exit(0);
    });
    assert!(peer.wait().success());
    assert_reason(&conn.recv().unwrap_err(), REASON);
}

#[scenario(on(model), because = "only the model delays rdma_cm's events")]
fn a_reason_waits_until_a_new_client_can_receive(t: &Target) {
    t.fabric().delay_established(Duration::from_millis(50));
    let listener = t.listen();
    let connect = || Connection::connect_with(listener.local_addr(), &t.config());
    let accept_and_abort = || listener.accept_timeout(HANG_TIMEOUT).unwrap().abort_with(REASON);
    let mut client = while_blocked(t, connect, accept_and_abort).unwrap();
    assert_reason(&client.recv().unwrap_err(), REASON);
}

#[scenario(on(model), because = "only the model cuts a link")]
fn a_reason_on_a_dead_link_is_given_up(t: &Target) {
    let queue_pairs =
        || (0..2).map(|card| t.fabric().card(card).queue_pairs().len()).sum::<usize>();
    let (mut a, mut b) = t.pair_with(&t.config().liveness(Duration::from_secs(3600)));
    // Once this has crossed, nothing of the handshake is left to time out.
    a.send(b"established").unwrap();
    b.recv().unwrap();
    let interrupter = a.interrupter();
    assert_eq!(queue_pairs(), 2);
    t.fabric().card(0).silence(true);
    let received = while_blocked(t, || a.recv(), || interrupter.abort_with(REASON));
    assert_fails(received, ErrorKind::Aborted, &[]);
    eventually("the aborted end is torn down", || queue_pairs() < 2);
    t.fabric().card(0).silence(false);
}
