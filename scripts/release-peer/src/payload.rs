//! Messages whose bytes depend only on their number and length. They use no crate's random numbers,
//! since the two builds may have different versions of that crate.

use std::sync::LazyLock;

use ringway::{Buf, Connection, Pool};

/// Over a quarter of the default ring, so it travels in a pool buffer.
pub(crate) const LARGE: usize = 100_000;
/// More than the smallest chunk of a pool.
pub(crate) const LONGEST: usize = 3 << 20;
/// A message starts at one of this many offsets in `NOISE`. It is a prime.
const START_OFFSETS: usize = 65_521;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; (START_OFFSETS + LONGEST).next_multiple_of(8)];
    for (index, word) in noise.chunks_exact_mut(8).enumerate() {
        word.copy_from_slice(&hash(index).to_le_bytes());
    }
    noise
});

/// One round of SplitMix64's mixing.
fn hash(number: usize) -> u64 {
    let bits = (number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_right(31)
}

/// A length from 32 KiB to 1 MiB, with each power of two as likely as the next.
pub(crate) fn large_len(number: usize) -> usize {
    let least = (32 << 10) << (number % 5);
    least + 1 + hash(number) as usize % least
}

pub(crate) fn payload(number: usize, len: usize) -> &'static [u8] {
    &NOISE[number % START_OFFSETS..][..len]
}

pub(crate) fn filled_buf(pool: &Pool, number: usize, len: usize) -> Buf {
    let mut buf = pool.alloc(len).unwrap();
    buf.copy_from_slice(payload(number, len));
    buf
}

#[track_caller]
pub(crate) fn check(message: &[u8], number: usize, len: usize) {
    assert_eq!(message.len(), len, "the length of message {number}");
    assert!(message == payload(number, len), "message {number} of {len} bytes is wrong");
}

#[track_caller]
pub(crate) fn expect_message(conn: &mut Connection, number: usize, len: usize) {
    check(&conn.recv_ref().unwrap().expect("the peer finished early"), number, len);
}

#[track_caller]
pub(crate) fn expect_end(conn: &mut Connection) {
    assert!(conn.recv().unwrap().is_none(), "a message too many");
}

/// Ends a connection in order at both ends, with nothing left unread.
#[track_caller]
pub(crate) fn close_both_ends(mut conn: Connection) {
    conn.finish().unwrap();
    expect_end(&mut conn);
    conn.close().unwrap();
}
