//! A peer that passes sockets whose last close blocks. Each lingers until the test ends, so a thread
//! that closes one hangs the test.

use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ringway::{Connecting, Connection, ErrorKind, Interest, Pollable};
use ringway_shm_peer::files::{connect_raw, listen_raw, recv_files, ring_with, send_files};
use ringway_tests::footprint::Footprint;
use ringway_tests::limits::SoftLimit;
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, eventually, not_run, open_descriptors, scenario,
};
use rustix::net::{self, SendAncillaryMessage, SendFlags, sockopt};

use super::handshake::refusal;
use super::wire::{ListenerUnderTest, descriptor, handshake};

/// The far ends of lingering sockets. Dropping them lets every close finish.
#[derive(Default)]
struct LingeringSockets {
    far_ends: Vec<TcpStream>,
}

impl LingeringSockets {
    fn socket(&mut self) -> OwnedFd {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        sockopt::set_socket_recv_buffer_size(&listener, 4096).unwrap();
        let mut near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        self.far_ends.push(listener.accept().unwrap().0);
        sockopt::set_socket_send_buffer_size(&near, 16 << 10).unwrap();
        near.set_nonblocking(true).unwrap();
        while near.write(&[0; 4096]).is_ok() {}
        sockopt::set_socket_linger(&near, Some(Duration::from_secs(3600))).unwrap();
        near.into()
    }

    /// Sends a request that has a lingering socket in place of its ring. The request is complete
    /// only after our copy of that socket is closed, so the listener's close is the last.
    fn request(&mut self, tested: &ListenerUnderTest) -> UnixStream {
        let mut socket = connect_raw(tested.listener.local_addr().as_str());
        send_files(&socket, &handshake(0)[..1], &[self.socket()]);
        socket.write_all(&handshake(0)[1..]).unwrap();
        socket
    }
}

/// Connects a raw client. Returns its socket to the listener, the socket that the listener passed
/// back, and the listener's end.
fn connect(tested: &ListenerUnderTest, frames: &[u8]) -> (UnixStream, UnixStream, Connection) {
    let socket = connect_raw(tested.listener.local_addr().as_str());
    send_files(&socket, &handshake(0), &[ring_with(frames)]);
    let conn = tested.listener.accept_timeout(HANG_TIMEOUT).unwrap();
    let back = OwnedFd::from(recv_files(&socket, 32).pop().unwrap());
    (socket, back.into(), conn)
}

fn first_message_in_a_new_chunk() -> Vec<u8> {
    descriptor(64, 0, 0, 1 << 8)
}

/// The count of open file descriptors once the well-behaved connection has all that it needs.
fn settled_descriptors(tested: &mut ListenerUnderTest) -> usize {
    tested.assert_unharmed();
    Footprint::settled();
    open_descriptors()
}

fn closing_threads() -> usize {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.filter_map(|task| std::fs::read(task.ok()?.path().join("comm")).ok());
    names.filter(|name| name == b"ringway-close\n").count()
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn a_lingering_socket_in_a_request_blocks_nobody(t: &Target) {
    t.alone(|t| {
        let mut lingering = LingeringSockets::default();
        let mut tested = ListenerUnderTest::new(t, &t.config());
        let before = settled_descriptors(&mut tested);

        // The background thread refuses this request.
        let mut socket = connect_raw(tested.listener.local_addr().as_str());
        send_files(&socket, b"R", &[lingering.socket()]);
        socket.write_all(b"ubbish").unwrap();
        assert!(refusal(socket).contains("not Ringway"));
        tested.assert_unharmed();

        let socket = lingering.request(&tested);
        let request = tested.listener.request_timeout(HANG_TIMEOUT).unwrap();
        assert_fails(request.accept(), ErrorKind::Protocol, &[]);
        drop(socket);

        // This socket lies unread behind a valid request.
        let socket = connect_raw(tested.listener.local_addr().as_str());
        send_files(&socket, &handshake(0), &[ring_with(&[])]);
        send_files(&socket, &[0], &[lingering.socket()]);
        drop(tested.listener.request_timeout(HANG_TIMEOUT).unwrap());
        drop(socket);

        tested.assert_unharmed();
        eventually("all are freed", || open_descriptors() <= before + lingering.far_ends.len());
    });
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn a_lingering_socket_in_an_answer_blocks_nobody(t: &Target) {
    t.alone(|_| {
        let mut lingering = LingeringSockets::default();
        for count in [1, 3, 8] {
            let (address, listener) = listen_raw();
            let connecting = Connecting::start(address).unwrap();
            let socket = listener.accept().unwrap().0;
            send_files(
                &socket,
                &handshake(1),
                &Vec::from_iter((0..count).map(|_| lingering.socket())),
            );
            assert_fails(connecting.wait(), ErrorKind::Protocol, &[]);
        }
    });
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn a_lingering_socket_passed_to_a_connection_blocks_nobody(t: &Target) {
    t.alone(|t| {
        let mut lingering = LingeringSockets::default();
        let mut tested = ListenerUnderTest::new(t, &t.config());
        let before = settled_descriptors(&mut tested);

        // In place of a chunk's file, and then among more files than one `recvmsg` has room for.
        for count in [1, 16] {
            let (socket, _back, mut conn) = connect(&tested, &first_message_in_a_new_chunk());
            send_files(&socket, &[0], &Vec::from_iter((0..count).map(|_| lingering.socket())));
            assert_fails(conn.recv(), ErrorKind::Protocol, &[]);
        }
        // Unread in both sockets when the connection ends, with or without a sleep before.
        for sleeps in [false, true] {
            let (socket, back, mut conn) = connect(&tested, &[]);
            while conn.try_send(&[0; 500]).is_ok() {}
            send_files(&socket, &[0], &[lingering.socket()]);
            send_files(&back, &[0], &[lingering.socket()]);
            if sleeps {
                conn.arm(Interest::READABLE | Interest::WRITABLE).unwrap();
            }
            conn.abort();
        }
        tested.assert_unharmed();
        eventually("all are freed", || open_descriptors() <= before + lingering.far_ends.len());

        // With an out-of-band byte, which an ordinary read skips.
        let (socket, _back, mut conn) = connect(&tested, &first_message_in_a_new_chunk());
        {
            let file = lingering.socket();
            let files = [file.as_fd()];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = net::SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
            if net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::OOB).is_err() {
                sockopt::set_socket_linger(&file, None).unwrap();
                return not_run("this kernel has no out-of-band data on Unix sockets");
            }
        }
        assert_fails(conn.recv(), ErrorKind::Protocol, &[]);
    });
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn a_lingering_socket_that_finds_no_free_fd_blocks_nobody(t: &Target) {
    t.alone(|t| {
        let mut lingering = LingeringSockets::default();
        let mut tested = ListenerUnderTest::new(t, &t.config());
        let (socket, _back, mut conn) = connect(&tested, &first_message_in_a_new_chunk());
        send_files(&socket, &[0], &[lingering.socket()]);
        let limit = SoftLimit::no_descriptors();
        assert!(!conn.try_recv().is_ok_and(|found| found.message().is_some()));
        drop(conn);
        drop(limit);
        tested.assert_unharmed();
    });
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn a_lingering_socket_in_the_kernels_queue_blocks_nobody(t: &Target) {
    t.alone(|t| {
        let mut lingering = LingeringSockets::default();
        let tested = ListenerUnderTest::new(t, &t.config());
        let start = |_| Connecting::start(tested.listener.local_addr()).unwrap();
        let _ahead = Vec::from_iter((0..100).map(start));
        let mut socket = lingering.request(&tested);
        drop(tested);
        assert!(!matches!(socket.read(&mut [0]), Ok(1)), "it was taken in");
    });
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn lingering_closes_are_bounded(t: &Target) {
    t.alone(|t| {
        let mut lingering = LingeringSockets::default();
        let mut tested = ListenerUnderTest::new(t, &t.config());
        // 64 closes get a thread each, and 64 more wait for a thread.
        for round in 1..=128 {
            let _socket = lingering.request(&tested);
            drop(tested.listener.request_timeout(HANG_TIMEOUT).unwrap());
            eventually("each has a thread", || closing_threads() == round.min(64));
        }
        let client = Connecting::start(tested.listener.local_addr()).unwrap();
        let accepted = tested.listener.accept_timeout(Duration::from_millis(200));
        assert_fails(accepted, ErrorKind::TimedOut, &[]);

        drop(lingering);
        let _server = tested.listener.accept_timeout(HANG_TIMEOUT).unwrap();
        client.wait().unwrap();
        eventually("the threads end", || closing_threads() == 0);
        tested.assert_unharmed();
    });
}
