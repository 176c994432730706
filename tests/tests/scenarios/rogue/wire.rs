//! Ringway's wire formats, written by hand so that they can be written wrongly, and a listener with
//! a well-behaved connection that must not be affected.

use std::io::Read;

use ringway::{Config, Connecting, Connection, ErrorKind, Listener};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, pattern};

/// Feature bits, as they stand in byte 23 of a handshake.
pub(super) const RECORDS: u8 = 1 << 1;
pub(super) const ONE_SIDED: u8 = 1 << 2;
/// What a client offers on TCP and RDMA: one-sided access, abort reasons and long answers.
pub(super) const OFFERED: u8 = ONE_SIDED | 1 << 3 | 1 << 4;

/// The kinds of handshake message, as they stand in byte 5.
pub(super) const REFUSE: u8 = 3;
pub(super) const STEP: u8 = 5;

pub(super) const RING: usize = 4096;
pub(super) const MAX_MESSAGE: u64 = 1 << 20;

pub(super) const DATA: u64 = 1;
pub(super) const DESCRIPTOR: u64 = 2;

/// A valid handshake message. Its `status` is 0 in a request, and 1 in an acceptance.
pub(super) fn handshake(status: u8) -> Vec<u8> {
    let sizes = [RING.ilog2() as u8, 9, 20, 0, 8, 0, 0, 0];
    let max_message = (MAX_MESSAGE as u32).to_le_bytes();
    [&b"RWAY"[..], &[1, status, 0, 0], &[0; 12], &sizes, &max_message].concat()
}

pub(super) fn with_byte(mut record: Vec<u8>, offset: usize, byte: u8) -> Vec<u8> {
    record[offset] = byte;
    record
}

pub(super) fn block(payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u16).to_le_bytes()[..], payload].concat()
}

/// A step, as it is on a socket.
pub(super) fn step(payload: &[u8]) -> Vec<u8> {
    [with_byte(handshake(STEP), 23, RECORDS), block(payload)].concat()
}

pub(super) fn read<const N: usize>(mut socket: impl Read) -> [u8; N] {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

/// Reads a step from a socket, and returns its payload.
pub(super) fn read_step(mut socket: impl Read) -> Vec<u8> {
    assert_eq!(read::<32>(&mut socket)[5], STEP);
    let mut payload = vec![0; u16::from_le_bytes(read(&mut socket)).into()];
    socket.read_exact(&mut payload).unwrap();
    payload
}

/// Handshake messages with one thing wrong: the magic, the version, the status, the mode, or one of
/// the sizes.
pub(super) fn garbled_handshakes(status: u8) -> impl Iterator<Item = Vec<u8>> {
    let wrongs = [(0, b'G'), (4, 2), (5, 1 - status), (5, 9), (6, 7), (20, 63), (21, 12), (24, 0)];
    wrongs.into_iter().map(move |(offset, byte)| with_byte(handshake(status), offset, byte))
}

/// A header that claims `len` bytes, and `payload` with its padding.
fn frame_with_len(kind: u64, len: u64, payload: &[u8]) -> Vec<u8> {
    let mut frame = [&(kind << 32 | len).to_le_bytes()[..], payload].concat();
    frame.resize(frame.len().next_multiple_of(16), 0);
    frame
}

pub(super) fn frame(kind: u64, payload: &[u8]) -> Vec<u8> {
    frame_with_len(kind, payload.len() as u64, payload)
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
        ("a frame longer than the ring", frame_with_len(DATA, RING as u64 + 1, b"")),
        ("a frame of 4 GiB", frame_with_len(DATA, u32::MAX.into(), b"")),
        ("a short descriptor", frame(DESCRIPTOR, &[0; 8])),
        ("a descriptor with a long header", frame(DESCRIPTOR, &[0; 24 + 257])),
        ("a message over the maximum", descriptor(MAX_MESSAGE + 1, 0, 0, 0)),
        ("a length of 2^63", descriptor(1 << 63, 0, 0, 0)),
        ("an address that wraps", descriptor(64, u64::MAX - 8, 0, 0)),
        ("a slot that does not exist", descriptor(64, 0, 0, 64)),
        ("an unknown flag", descriptor(64, 0, 0, 2 << 8)),
    ]
}

/// A listener, with a well-behaved connection that was made before any raw peer came.
pub(super) struct ListenerUnderTest {
    pub(super) listener: Listener,
    config: Config,
    well_behaved: (Connection, Connection),
}

impl ListenerUnderTest {
    pub(super) fn new(t: &Target, config: &Config) -> Self {
        let listener = t.listen_with(config);
        let well_behaved = Self::connect_and_accept(&listener, &t.config());
        Self { listener, config: t.config(), well_behaved }
    }

    fn connect_and_accept(listener: &Listener, config: &Config) -> (Connection, Connection) {
        let mut client = Connecting::start_with(listener.local_addr(), config).unwrap();
        let mut server = None;
        ringway_tests::eventually("a well-behaved client is accepted", || {
            assert!(client.try_wait().unwrap().is_none());
            server = listener.try_accept().unwrap();
            server.is_some()
        });
        (client.wait().unwrap(), server.unwrap())
    }

    /// The old connection works, and so does a new one, which is the next to be accepted.
    pub(super) fn assert_unharmed(&mut self) {
        for (a, b) in
            [&mut self.well_behaved, &mut Self::connect_and_accept(&self.listener, &self.config)]
        {
            for len in [10, 100_000] {
                a.send(&pattern(1, len)).unwrap();
                assert_pattern(&b.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), 1, len);
            }
        }
    }
}

/// A valid frame that comes before the garbage, and must still be delivered.
pub(super) fn valid_frame() -> Vec<u8> {
    frame(DATA, b"valid")
}

#[track_caller]
pub(super) fn assert_valid_frame_then_protocol_error(mut conn: Connection, case: &str) {
    assert_eq!(&conn.recv_timeout(HANG_TIMEOUT).expect(case).expect(case)[..], b"valid", "{case}");
    println!("{case}");
    for _ in 0..2 {
        assert_fails(conn.recv_timeout(HANG_TIMEOUT), ErrorKind::Protocol, &["the peer sent"]);
    }
    assert_fails(conn.send(b"more"), ErrorKind::Protocol, &[]);
}
