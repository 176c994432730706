//! A raw TCP client.

use std::fs::File;
use std::io::{Read, Write};

use ringway::{Connection, ErrorKind};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, pattern, scenario};

use super::handshake::connect_raw;
use super::padding::assert_padding_is_zero;
use super::wire::{
    DATA, ListenerUnderTest, assert_valid_frame_then_protocol_error, descriptor, frame,
    garbled_frames, handshake, valid_frame,
};

fn connect(tested: &ListenerUnderTest, request: &[u8]) -> (File, Connection) {
    let mut socket = connect_raw(&tested.listener);
    socket.write_all(request).unwrap();
    let conn = tested.listener.accept_timeout(HANG_TIMEOUT).unwrap();
    socket.read_exact(&mut [0; 32]).unwrap();
    (socket, conn)
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn garbage_in_the_stream_ends_that_connection_alone(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    let own = [("zeros", vec![0; 16]), ("a pad", frame(3, b"")), ("an empty stop", frame(5, b""))];
    for (case, garbage) in garbled_frames().into_iter().chain(own) {
        let (mut socket, conn) = connect(&tested, &handshake(0));
        socket.write_all(&[valid_frame(), garbage].concat()).unwrap();
        assert_valid_frame_then_protocol_error(conn, case);
        assert!(
            !matches!(socket.read(&mut [0]), Ok(1)),
            "{case}: the peer was told of an orderly end"
        );
    }
    tested.assert_unharmed();
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_frame_over_the_maximum_is_not_delivered(t: &Target) {
    let tested = ListenerUnderTest::new(t, &t.config().max_message_size(5));
    for len in [6, 1000] {
        let (mut socket, conn) = connect(&tested, &handshake(0));
        socket.write_all(&[valid_frame(), frame(DATA, &vec![1; len])].concat()).unwrap();
        assert_valid_frame_then_protocol_error(conn, "a message over the maximum");
    }
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn padding_is_zero_whatever_the_ring_held(t: &Target) {
    let tested = ListenerUnderTest::new(t, &t.config());
    let (mut socket, mut conn) = connect(&tested, &handshake(0));
    assert_padding_is_zero(&mut conn, |len| {
        let mut frame = vec![0; len];
        socket.read_exact(&mut frame).unwrap();
        frame
    });
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_stream_cut_at_any_byte_gives_whole_messages_and_an_error(t: &Target) {
    let tested = ListenerUnderTest::new(t, &t.config());
    let small = frame(DATA, &pattern(0, 64));
    let stream = [small.clone(), descriptor(64, 0, 0, 0), pattern(1, 64)].concat();
    for cut in 0..=stream.len() {
        let (mut socket, mut conn) = connect(&tested, &handshake(0));
        socket.write_all(&stream[..cut]).unwrap();
        drop(socket);
        for seed in 0..u64::from(cut >= small.len()) + u64::from(cut == stream.len()) {
            assert_pattern(&conn.recv().unwrap().unwrap(), seed, 64);
        }
        assert_fails(conn.recv(), ErrorKind::PeerLost, &[]);
    }
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn sizes_that_a_peer_asks_for_are_capped_before_anything_is_allocated(t: &Target) {
    let tested = ListenerUnderTest::new(t, &t.config().max_message_size(1 << 20));
    let mut greedy = handshake(0);
    greedy[20..].copy_from_slice(&[30, 20, 40, 0, 255, 255, 0, 0, 255, 255, 255, 255]);
    let (mut socket, mut conn) = connect(&tested, &greedy);
    let info = conn.info();
    let sizes = [info.ring_size, info.max_message_size, info.max_in_flight];
    assert_eq!(sizes, [128 << 10, 1 << 20, 16 << 20]);
    assert!(conn.stats().ring_bytes < 512 << 10);
    socket.write_all(&descriptor(1 << 30, 0, 0, 0)).unwrap();
    assert_fails(conn.recv(), ErrorKind::Protocol, &["1073741824", "1048576"]);
    assert_eq!(conn.pool().stats().growths, 0);
}
