//! Steps that many scenarios share. Message number `n` holds the pattern of seed `n`.

use std::fmt::Debug;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use ringway::{Buf, Config, Connection, ErrorKind, Pool, Result};

use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, fill, pattern};

pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;
/// The length of a large message: too long for the default ring, and no multiple of any alignment.
pub(super) const LARGE: usize = 40_001;
/// For a wait that is meant to time out.
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(20);

/// Unwraps the result of a receive that must have given a message.
#[track_caller]
pub(super) fn unwrap_message<T>(received: Result<Option<T>>) -> T {
    received.unwrap().expect("the stream ended early")
}

#[track_caller]
pub(super) fn assert_ends(received: Result<Option<impl Debug>>) {
    assert!(matches!(received, Ok(None)), "expected the orderly end, got {received:?}");
}

#[track_caller]
pub(super) fn expect(conn: &mut Connection, number: u64, len: usize) {
    assert_pattern(&unwrap_message(conn.recv_ref()), number, len);
}

#[track_caller]
pub(super) fn send_all(conn: &mut Connection, numbers: Range<u64>, len: impl Fn(u64) -> usize) {
    for number in numbers {
        conn.send(&pattern(number, len(number))).unwrap();
    }
}

#[track_caller]
pub(super) fn expect_all(conn: &mut Connection, numbers: Range<u64>, len: impl Fn(u64) -> usize) {
    for number in numbers {
        expect(conn, number, len(number));
    }
}

/// Sends from one thread while another receives.
pub(super) fn stream(
    from: &mut Connection,
    to: &mut Connection,
    count: usize,
    len: impl Fn(u64) -> usize + Sync,
) {
    run_both(|| send_all(from, 0..count as u64, &len), || expect_all(to, 0..count as u64, &len));
}

/// Runs `other` on a thread of its own, beside `here`.
pub(super) fn run_both<T>(other: impl FnOnce() + Send, here: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        scope.spawn(other);
        here()
    })
}

/// Checks that no stray message is queued, and that a short and a large message pass in each
/// direction.
#[track_caller]
pub(super) fn assert_works(a: &mut Connection, b: &mut Connection) {
    for len in [9, LARGE].map(|len| len.min(a.info().max_message_size)) {
        a.send(&pattern(77, len)).unwrap();
        expect(b, 77, len);
        b.send(&pattern(78, len)).unwrap();
        expect(a, 78, len);
    }
}

/// The length of message `number`: mostly short, sometimes 0, and now and then large.
pub(super) fn mixed_len(number: u64) -> usize {
    let mut rng = fastrand::Rng::with_seed(number);
    let most = match rng.u8(..64) {
        0 => 100 * KIB,
        1..8 => 5 * KIB,
        8..24 => 300,
        _ => 40,
    };
    rng.usize(..most)
}

/// Sends messages from number 0 until there is no room, and returns how many.
pub(super) fn send_until_full(conn: &mut Connection, len: usize) -> u64 {
    for number in 0.. {
        assert!(number as usize * len < 64 * MIB, "nothing holds the sender back");
        if let Err(error) = conn.send_timeout(&pattern(number, len), 5 * SHORT_WAIT) {
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            return number;
        }
    }
    unreachable!()
}

/// Reads messages from number 0 until an error, which it returns with their count.
#[track_caller]
pub(super) fn read_prefix(conn: &mut Connection, len: impl Fn(u64) -> usize) -> (u64, ErrorKind) {
    for number in 0.. {
        match conn.recv_ref_timeout(HANG_TIMEOUT) {
            Ok(message) => assert_pattern(&message.expect("no orderly end"), number, len(number)),
            Err(error) => return (number, error.kind()),
        }
    }
    unreachable!()
}

pub(super) fn filled_buf(pool: &Pool, number: u64, len: usize) -> Buf {
    let mut buf = pool.alloc(len).unwrap();
    fill(&mut buf, number);
    buf
}

pub(super) fn smallest_ring(t: &Target) -> Config {
    t.config().ring_size(4 * KIB).max_in_flight(4 * KIB)
}

/// The length of a message that stays in flight for as long as the peer reads nothing.
pub(super) fn stuck_len(t: &Target) -> usize {
    // More than both of TCP's socket buffers hold.
    if t.is_tcp() { 24 * MIB } else { 4 * LARGE }
}

pub(super) fn copies(a: &Connection, b: &Connection) -> u64 {
    a.stats().copies + b.stats().copies
}

/// Checks a receiver's copies of one message. TCP may read the start of a large payload along with the
/// frames before it, and counts moving that as a copy.
#[track_caller]
pub(super) fn assert_copied(t: &Target, copies: u64, expected: bool) {
    assert!(copies == u64::from(expected) || t.is_tcp() && copies == 1, "{copies} copies");
}

/// Prints a measurement, which `--nocapture` shows.
pub(super) fn report(t: &Target, figure: std::fmt::Arguments<'_>) {
    let place = t.mode().map_or(t.address.clone(), |mode| format!("{} {mode:?}", t.address));
    eprintln!("measured on {place}: {figure}");
}
