//! A peer that breaks the protocol of one-sided access. It writes its records by hand.

use std::io::{Read, Write};
use std::net::TcpStream;

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::{Connection, ErrorKind};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, scenario};

use super::wire::{DATA, ONE_SIDED, frame, handshake, with_byte};
use crate::one_sided::support::{
    Memory, PAGE, contents, next_notice, wait_until_free, widest_access,
};

const HELLO: &[u8] = b"RWAY one-sided 1";

const GRANT: u32 = 1;
const REVOKE: u32 = 2;
const REVOKED: u32 = 3;
const RETIRE: u32 = 4;
const NOTICE: u32 = 5;
const NOTICE_CREDIT: u32 = 6;
const READ: u32 = 7;
const DATA_RECORD: u32 = 8;
const WRITE: u32 = 9;
const WRITTEN: u32 = 10;
const CLOSE: u32 = 11;

fn header(kind: u32, body_len: usize, value: u64) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &(body_len as u32).to_le_bytes(), &value.to_le_bytes()].concat()
}

fn record(kind: u32, value: u64, body: &[u8]) -> Vec<u8> {
    [&header(kind, body.len(), value), body].concat()
}

fn range(start: usize, len: usize) -> Vec<u8> {
    [start, len].map(usize::to_le_bytes).concat()
}

/// A grant of the first page for reading and writing.
fn grant(id: u64, path: u8, name: &str) -> Vec<u8> {
    let head = [&[0; 12][..], &[path, 3, name.len() as u8, 0]].concat();
    record(GRANT, id, &[&head, name.as_bytes(), &range(0, PAGE)].concat())
}

/// The stream of records to an endpoint.
enum RawPeer {
    Messages(Box<Connection>),
    Socket(TcpStream),
}

impl RawPeer {
    /// Connects to a listener with the given feature bits on TCP, and as any client does elsewhere.
    fn connect(t: &Target, features: u8) -> (Self, Connection) {
        if !t.is_tcp() {
            let (raw, tested) = t.pair();
            return (Self::Messages(Box::new(raw)), tested);
        }
        let listener = t.listen();
        let mut socket =
            TcpStream::connect((t.ip(), listener.local_addr().port().unwrap())).unwrap();
        socket.write_all(&with_byte(handshake(0), 23, features)).unwrap();
        let tested = listener.accept_timeout(HANG_TIMEOUT).unwrap();
        socket.read_exact(&mut [0; 32]).unwrap();
        (Self::Socket(socket), tested)
    }

    fn with_endpoint(t: &Target) -> (Self, Endpoint) {
        let (mut raw, tested) = Self::connect(t, ONE_SIDED);
        raw.send(&if t.is_tcp() { frame(DATA, HELLO) } else { HELLO.to_vec() });
        (raw, Endpoint::new(tested).unwrap())
    }

    /// The endpoint may hang up at any point.
    fn send(&mut self, bytes: &[u8]) {
        match self {
            Self::Messages(conn) => _ = bytes.chunks(4000).try_for_each(|part| conn.send(part)),
            Self::Socket(socket) => _ = socket.write_all(bytes),
        }
    }
}

#[scenario(on(sockets, model), fewer_cards, because = "the device adds nothing")]
fn a_record_that_breaks_the_rules_ends_the_endpoint_and_touches_nothing(t: &Target) {
    let write = |id, start, len| [record(WRITE, id, &range(start, len)), vec![0xee; len]].concat();
    let cases = [
        ("an unknown kind", record(99, 0, b"")),
        ("a notice over the limit", header(NOTICE, (1 << 20) + 1, 0)),
        ("a grant of 4 GiB", header(GRANT, u32::MAX as usize, 0)),
        ("notices beyond their credit", record(NOTICE, 0, &vec![0; 1 << 20]).repeat(4)),
        ("credit for nothing", record(NOTICE_CREDIT, 1, b"")),
        ("a read that leaves its grant", record(READ, 0, &range(PAGE - 1, 2))),
        ("a read of a grant that does not exist", record(READ, 7, &range(0, 1))),
        ("a range that wraps", record(READ, 0, &range(usize::MAX, 2))),
        ("a write under a grant for reading", write(0, 0, 8)),
        ("a write that leaves its grant", write(1, 2 * PAGE - 4, 8)),
        ("data that nobody asked for", record(DATA_RECORD, 8, b"")),
        ("the end of a write that nobody sent", record(WRITTEN, u64::MAX, b"")),
        ("an early acknowledgement", record(REVOKED, 0, b"")),
        ("the revocation of nothing", record(REVOKE, 0, b"")),
        ("the end of a file that was never granted", record(RETIRE, 0, b"")),
        ("a grant out of order", grant(1, 0, "a")),
        ("a name twice", [grant(0, 0, "a"), grant(1, 0, "a")].concat()),
        ("a grant without its file", grant(0, 1, "a")),
        ("too many grants", (0..=1 << 16).flat_map(|id| grant(id, 0, &id.to_string())).collect()),
    ];
    for (case, bytes) in cases {
        println!("{case}");
        let (mut raw, endpoint) = RawPeer::with_endpoint(t);
        let arena = Memory::Application.region(1, 3 * PAGE);
        let _grants = [
            endpoint.grant("read", &arena, 0..PAGE, Access::Read).unwrap(),
            endpoint.grant("write", &arena, PAGE..2 * PAGE, widest_access(t)).unwrap(),
        ];
        raw.send(&record(NOTICE, 0, b"valid"));
        raw.send(&bytes);
        assert_fails(
            endpoint.remote_timeout("none", HANG_TIMEOUT),
            ErrorKind::Protocol,
            &["the peer sent"],
        );
        assert_eq!(next_notice(&endpoint), b"valid");
        wait_until_free(&arena);
        assert_pattern(&contents(&arena), 1, 3 * PAGE);
    }
}

#[scenario(on(sockets), because = "on RDMA no read is served")]
fn a_peer_that_asks_and_never_reads_is_cut_off(t: &Target) {
    let (mut raw, endpoint) = RawPeer::with_endpoint(t);
    let arena = Memory::Application.region(1, 1 << 20);
    let _grant = endpoint.grant("all", &arena, 0..1 << 20, Access::Read).unwrap();
    raw.send(&record(READ, 0, &range(0, 1 << 20)).repeat(400));
    assert_fails(endpoint.recv_notice_timeout(HANG_TIMEOUT), ErrorKind::Protocol, &["256 reads"]);
}

#[scenario(on(sockets), because = "on RDMA no read is served")]
fn an_answer_of_the_wrong_length_or_after_the_close_fails_the_transfer_and_writes_nothing(
    t: &Target,
) {
    let too_long = [record(DATA_RECORD, 9, b""), vec![0xee; 9]].concat();
    for answer in [too_long, [record(CLOSE, 0, b""), record(NOTICE, 0, b"")].concat()] {
        let (mut raw, endpoint) = RawPeer::with_endpoint(t);
        raw.send(&grant(0, 0, "a"));
        let remote = endpoint.remote_timeout("a", HANG_TIMEOUT).unwrap();
        let (mine, eight) = (Region::new(16).unwrap(), Layout::from(0..8));
        let read = endpoint.read(&remote, &eight, &mine, &eight).unwrap();
        raw.send(&answer);
        assert_fails(read.wait_timeout(HANG_TIMEOUT), ErrorKind::Protocol, &[]);
        assert_eq!(mine.lock(..).unwrap()[..], [0; 16]);
    }
}

#[scenario(
    on(tcp),
    because = "the check is the same everywhere, and `scripts/checks/releases` has the rest"
)]
fn a_peer_without_the_feature_is_refused_and_its_connection_goes_on(t: &Target) {
    let (mut raw, conn) = RawPeer::connect(t, 0);
    let (error, mut conn) = Endpoint::new(conn).unwrap_err().into_parts();
    assert_fails(Err::<(), _>(error), ErrorKind::Incompatible, &["one-sided access", "0.1.0"]);
    raw.send(&frame(DATA, b"works"));
    assert_eq!(&conn.recv().unwrap().unwrap()[..], b"works");
}

#[scenario(
    on(shm),
    because = "the check is the same everywhere, and a ring is the smallest buffer"
)]
fn credit_for_notices_that_were_never_read_lets_no_more_pile_up(t: &Target) {
    let (mut raw, endpoint) = RawPeer::with_endpoint(t);
    let notice = vec![0; 1 << 20];
    let error = (0..20).find_map(|_| {
        let error = endpoint.notify_timeout(&notice, HANG_TIMEOUT).err();
        raw.send(&record(NOTICE_CREDIT, (1 << 20) + 64, b""));
        error
    });
    assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::Protocol));
}
