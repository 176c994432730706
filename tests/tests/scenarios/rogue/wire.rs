//! Ringway's records, written by hand so that they can be written wrongly, and the honest connection
//! that must not notice.

use ringway::{Config, Connecting, Connection, ErrorKind, Listener};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, pattern};

pub(super) const RING: usize = 4096;
pub(super) const MAX_MESSAGE: u64 = 1 << 20;

pub(super) const DATA: u64 = 1;
pub(super) const DESCRIPTOR: u64 = 2;

/// A sound request, or with `verdict` 1 a sound yes.
pub(super) fn greeting(verdict: u8) -> Vec<u8> {
    let sizes = [RING.ilog2() as u8, 9, 20, 0, 8, 0, 0, 0];
    let max_message = (MAX_MESSAGE as u32).to_le_bytes();
    [&b"RWAY"[..], &[1, verdict, 0, 0], &[0; 12], &sizes, &max_message].concat()
}

pub(super) fn changed(mut record: Vec<u8>, offset: usize, byte: u8) -> Vec<u8> {
    record[offset] = byte;
    record
}

/// Greetings with one thing wrong: magic, version, verdict, mode, and each size.
pub(super) fn garbled_greetings(verdict: u8) -> impl Iterator<Item = Vec<u8>> {
    let wrongs = [(0, b'G'), (4, 2), (5, 1 - verdict), (5, 9), (6, 7), (20, 63), (21, 12), (24, 0)];
    wrongs.into_iter().map(move |(offset, byte)| changed(greeting(verdict), offset, byte))
}

/// A header that claims `len` bytes, and `payload` with its padding.
fn claim(kind: u64, len: u64, payload: &[u8]) -> Vec<u8> {
    let mut frame = [&(kind << 32 | len).to_le_bytes()[..], payload].concat();
    frame.resize(frame.len().next_multiple_of(16), 0);
    frame
}

pub(super) fn frame(kind: u64, payload: &[u8]) -> Vec<u8> {
    claim(kind, payload.len() as u64, payload)
}

/// A frame with a descriptor. `tail` holds the slot, then the flags.
pub(super) fn descriptor(len: u64, address: u64, key: u32, tail: u32) -> Vec<u8> {
    frame(
        DESCRIPTOR,
        &[len, address, u64::from(tail) << 32 | u64::from(key)].map(u64::to_le_bytes).concat(),
    )
}

/// Frames that no back end may take.
pub(super) fn garbled_frames() -> Vec<(&'static str, Vec<u8>)> {
    vec![
        ("an unknown kind", frame(9, b"")),
        ("a reserved bit", frame(DATA | 1 << 20, b"")),
        ("all ones", vec![0xff; 16]),
        ("a frame longer than the ring", claim(DATA, RING as u64 + 1, b"")),
        ("a frame of 4 GiB", claim(DATA, u32::MAX.into(), b"")),
        ("a short descriptor", frame(DESCRIPTOR, &[0; 8])),
        ("a descriptor with a long header", frame(DESCRIPTOR, &[0; 24 + 257])),
        ("a message over the maximum", descriptor(MAX_MESSAGE + 1, 0, 0, 0)),
        ("a length of 2^63", descriptor(1 << 63, 0, 0, 0)),
        ("an address that wraps", descriptor(64, u64::MAX - 8, 0, 0)),
        ("a slot that does not exist", descriptor(64, 0, 0, 64)),
        ("an unknown flag", descriptor(64, 0, 0, 2 << 8)),
    ]
}

/// A listener under test, with an honest connection from before the mischief.
pub(super) struct Victim {
    pub(super) listener: Listener,
    config: Config,
    honest: (Connection, Connection),
}

impl Victim {
    pub(super) fn new(t: &Target, config: &Config) -> Self {
        let listener = t.listen_with(config);
        let honest = Self::admit(&listener, &t.config());
        Self { listener, config: t.config(), honest }
    }

    fn admit(listener: &Listener, config: &Config) -> (Connection, Connection) {
        let mut client = Connecting::start_with(listener.local_addr(), config).unwrap();
        let mut server = None;
        ringway_tests::eventually("an honest client is accepted", || {
            assert!(client.try_wait().unwrap().is_none());
            server = listener.try_accept().unwrap();
            server.is_some()
        });
        (client.wait().unwrap(), server.unwrap())
    }

    /// The old connection works, and so does a new one, which is the next to be accepted.
    pub(super) fn assert_unharmed(&mut self) {
        for (a, b) in [&mut self.honest, &mut Self::admit(&self.listener, &self.config)] {
            for len in [10, 100_000] {
                a.send(&pattern(1, len)).unwrap();
                assert_pattern(&b.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), 1, len);
            }
        }
    }
}

/// The frame that comes before the garbage, and must still be delivered.
pub(super) fn prelude() -> Vec<u8> {
    frame(DATA, b"sound")
}

#[track_caller]
pub(super) fn assert_prelude_then_protocol_error(mut conn: Connection, case: &str) {
    assert_eq!(&conn.recv_timeout(HANG_TIMEOUT).expect(case).expect(case)[..], b"sound", "{case}");
    println!("{case}");
    for _ in 0..2 {
        assert_fails(conn.recv_timeout(HANG_TIMEOUT), ErrorKind::Protocol, &["the peer sent"]);
    }
    assert_fails(conn.send(b"more"), ErrorKind::Protocol, &[]);
}
