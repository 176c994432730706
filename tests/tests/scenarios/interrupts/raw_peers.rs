//! Reasons as they are on the wire, with a hand-written peer that connects to the test's own listener.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use ringway::{Connection, ErrorKind, Listener, RdmaMode};
use ringway_card_model::raw_verbs::*;
use ringway_shm_peer::files::{connect_raw, recv_files, ring_with, send_files};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, scenario};

use super::support::assert_reason;

/// The feature bit, as it stands in byte 23 of a handshake.
const ABORT_REASON: u8 = 1 << 3;

/// Offsets in the words of the direction from the client. Those of the other direction are 1,024 higher.
const REASON_LEN: u64 = 760;
const REASON_BYTES: u64 = 768;

const REASON_IMMEDIATE: u32 = 1 << 29;

/// A request for the smallest rings.
fn request(t: &Target, features: u8) -> Vec<u8> {
    let mode = u8::from(t.mode() == Some(RdmaMode::SendReceive));
    let sizes = [12, 9, 20, features, 8, 0, 0, 0];
    [&b"RWAY"[..], &[1, 0, mode, 0], &[0; 12], &sizes, &(1u32 << 20).to_le_bytes()].concat()
}

/// The raw client's two sockets, the shared words, and the listener's end.
fn connect_shm(
    t: &Target,
    listener: &Listener,
    features: u8,
) -> ((UnixStream, File), File, Connection) {
    let socket = connect_raw(listener.local_addr().as_str());
    send_files(&socket, &request(t, features), &[ring_with(&[])]);
    let conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    let [_ring, words, back] = recv_files(&socket, 32).try_into().unwrap();
    ((socket, back), words, conn)
}

fn connect_rdma(t: &Target, listener: &Listener, features: u8) -> (End, Connection) {
    let to = SocketAddr::new(t.ip(), listener.local_addr().port().unwrap());
    let end = End::new(Id::towards(to, &[]).unwrap(), USUAL).unwrap();
    end.receive(0, &[end.local(0, 512)]);
    end.connect(&request(t, features)).unwrap();
    let conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    end.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    (end, conn)
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_reason_in_the_shared_words_is_checked(t: &Target) {
    let listener = t.listen();
    let abort_with = |features, len: u64| {
        let (sockets, words, mut conn) = connect_shm(t, &listener, features);
        words.write_all_at(&[b'x'; 256], REASON_BYTES).unwrap();
        words.write_all_at(&len.to_le_bytes(), REASON_LEN).unwrap();
        drop(sockets);
        conn.recv_timeout(HANG_TIMEOUT)
    };
    assert_reason(&abort_with(ABORT_REASON, 256).unwrap_err(), &[b'x'; 256]);
    for lie in [257, 1 << 32, u64::MAX] {
        assert_fails(abort_with(ABORT_REASON, lie), ErrorKind::Protocol, &["abort reason", "256"]);
    }
    for len in [3, u64::MAX] {
        let error = assert_fails(abort_with(0, len), ErrorKind::PeerLost, &[]);
        assert_eq!(error.abort_reason(), None);
    }
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_reason_is_written_to_the_shared_words_only_if_that_was_agreed(t: &Target) {
    let listener = t.listen();
    for (features, expected) in [(ABORT_REASON, *b"\x03\0\0\0\0\0\0\0why\0"), (0, [0; 12])] {
        let (_sockets, words, conn) = connect_shm(t, &listener, features);
        conn.abort_with(b"why");
        let mut written = [0; 12];
        words.read_exact_at(&mut written, 1024 + REASON_LEN).unwrap();
        assert_eq!(written, expected);
    }
}

#[scenario(on(model), because = "the peer is written for the model")]
fn a_reason_in_a_send_is_checked(t: &Target) {
    let listener = t.listen();
    let abort_with = |features, immediate, len| {
        let (end, mut conn) = connect_rdma(t, &listener, features);
        end.fill(0, &[b'x'; 512]);
        let bytes = [end.local(0, len)];
        let bytes = if len > 0 { &bytes[..] } else { &[] };
        end.post(immediate, IBV_WR_SEND_WITH_IMM, bytes, NOWHERE);
        conn.recv_timeout(HANG_TIMEOUT)
    };
    assert_reason(&abort_with(ABORT_REASON, REASON_IMMEDIATE, 256).unwrap_err(), &[b'x'; 256]);
    for (features, immediate, len) in [
        (ABORT_REASON, REASON_IMMEDIATE, 0),
        (ABORT_REASON, REASON_IMMEDIATE, 257),
        (ABORT_REASON, REASON_IMMEDIATE | 1, 3),
        (0, REASON_IMMEDIATE, 3),
    ] {
        let sent = abort_with(features, immediate, len);
        assert_eq!(assert_fails(sent, ErrorKind::Protocol, &[]).abort_reason(), None);
    }
    // In write-ring mode the device itself refuses the long one.
    t.fabric().take_violations();
}

#[scenario(on(model), because = "the peer is written for the model")]
fn a_reason_is_sent_only_if_that_was_agreed(t: &Target) {
    let listener = t.listen();
    for (features, expected) in [(ABORT_REASON, &b"why\0"[..]), (0, &[0; 4])] {
        let (end, conn) = connect_rdma(t, &listener, features);
        end.fill(0, &[0; 4]);
        conn.abort_with(b"why");
        // It is a rejection if the abort has overtaken the end of rdma_cm's handshake.
        eventually("the client is disconnected", || end.id.has_event());
        assert_eq!(end.bytes(0, 4), expected);
        if features == ABORT_REASON {
            let arrival = end.completion();
            assert_eq!((u32::from_be(arrival.imm_data), arrival.byte_len), (REASON_IMMEDIATE, 3));
        }
    }
}
