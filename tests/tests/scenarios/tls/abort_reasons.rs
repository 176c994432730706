//! An abort's reason in a stream of bytes, where it must pass unread messages and may split none.

use std::time::Duration;

use ringway::rma::Endpoint;
use ringway::{Connection, Error, ErrorKind, Result};
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, eventually, pattern, scenario,
};

use super::support::next_message;

#[track_caller]
fn assert_reason<T: std::fmt::Debug>(result: Result<T>, reason: &[u8]) {
    assert_eq!(assert_fails(result, ErrorKind::PeerLost, &[]).abort_reason(), Some(reason));
}

/// Calls `send` until it fails for another reason than a lack of room.
fn first_error(mut send: impl FnMut() -> Result<()>) -> Error {
    let mut error = None;
    eventually("a send fails", || {
        error = send().err().filter(|error| error.kind() != ErrorKind::Full);
        error.is_some()
    });
    error.unwrap()
}

/// Sends until the peer's socket, ours and the ring are all full. Returns the number of messages.
fn fill(conn: &mut Connection, len: usize) -> u64 {
    let is_sent =
        |&index: &u64| conn.send_timeout(&pattern(index, len), Duration::from_millis(50)).is_ok();
    (0..).take_while(is_sent).count() as u64
}

#[scenario(on(tcp, tls), because = "only these send the reason as a frame")]
fn a_reason_of_any_length_follows_the_messages_and_is_found_without_reading_them(t: &Target) {
    for len in [1, 15, 16, 17, 256] {
        for is_only_sending in [false, true] {
            let (mut a, mut b) = t.pair_with(&t.config().ring_size(4096));
            let messages = [pattern(1, 10), pattern(2, 5001), pattern(3, 1000)];
            messages.iter().for_each(|message| a.send(message).unwrap());
            let reason = pattern(4, len);
            a.abort_with(&reason);
            if is_only_sending {
                assert_reason::<()>(Err(first_error(|| b.try_send(b"anyone?"))), &reason);
            }
            for message in messages {
                assert_eq!(next_message(&mut b), message);
            }
            assert_reason(b.recv_timeout(HANG_TIMEOUT), &reason);
        }
    }
}

#[scenario(on(tcp, tls), because = "only these send the reason as a frame")]
fn a_reason_reaches_a_sender_that_has_dropped_its_receiver(t: &Target) {
    let (mut a, b) = t.pair();
    let (mut tx, rx) = b.into_split();
    drop(rx);
    tx.send(b"one").unwrap();
    next_message(&mut a);
    a.abort_with(b"enough");
    assert_reason::<()>(Err(first_error(|| tx.try_send(b"more"))), b"enough");
}

#[scenario(on(tcp, tls), because = "only these queue the reason behind the messages")]
fn a_reason_behind_a_full_socket_neither_splits_a_message_nor_keeps_the_connection(t: &Target) {
    for len in [1000, 300_000] {
        for is_reading in [false, true] {
            let (mut a, mut b) = t.pair();
            let count = fill(&mut a, len);
            a.abort_with(b"stuck");
            if !is_reading {
                assert_eq!(first_error(|| b.try_send(b"anyone?")).kind(), ErrorKind::PeerLost);
            }
            let mut received = 0;
            let error = loop {
                match b.recv_timeout(HANG_TIMEOUT) {
                    Ok(message) => assert_pattern(&message.unwrap(), received, len),
                    Err(error) => break error,
                }
                received += 1;
            };
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            if let Some(reason) = error.abort_reason() {
                assert_eq!((reason, received), (&b"stuck"[..], count));
            }
        }
    }
}

#[scenario(on(tcp, tls), because = "only there does an endpoint leave frames behind")]
fn an_endpoint_learns_the_reason_of_a_peer_that_never_became_one(t: &Target) {
    let (a, b) = t.pair();
    let endpoint = Endpoint::new(b).unwrap();
    a.abort_with(b"messages only");
    assert_reason(endpoint.recv_notice_timeout(HANG_TIMEOUT), b"messages only");
}
