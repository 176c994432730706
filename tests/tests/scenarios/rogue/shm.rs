//! A raw shared-memory peer: a Unix socket and memfds.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ringway::{Connection, ErrorKind};
use ringway_shm_peer::files::*;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, is_full_run, not_run, scenario, seed};
use rustix::fs::{self, SealFlags};

use super::handshake::refusal;
use super::wire::{
    DATA, ListenerUnderTest, assert_valid_frame_then_protocol_error, descriptor, frame,
    garbled_frames, handshake, valid_frame,
};

/// A raw client that has been accepted, and the files that the listener passed to it.
pub(super) struct RawShmClient {
    pub(super) socket: UnixStream,
    their_ring: File,
    pub(super) words: File,
    back: File,
}

impl RawShmClient {
    pub(super) fn connect(tested: &ListenerUnderTest, ring: OwnedFd) -> (Self, Connection) {
        Self::connect_with(tested, &handshake(0), ring)
    }

    pub(super) fn connect_with(
        tested: &ListenerUnderTest,
        request: &[u8],
        ring: OwnedFd,
    ) -> (Self, Connection) {
        let socket = connect_raw(tested.listener.local_addr().as_str());
        send_files(&socket, request, &[ring]);
        let conn = tested.listener.accept_timeout(HANG_TIMEOUT).unwrap();
        let [their_ring, words, back] = recv_files(&socket, 32).try_into().unwrap();
        (Self { socket, their_ring, words, back }, conn)
    }
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_request_with_the_wrong_files_is_refused(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    let many = |count| Vec::from_iter((0..count).map(|_| ring_with(&[])));
    let lone = [
        pipe(),
        File::open("/dev/zero").unwrap().into(),
        unsealed(RING_FILE).into(),
        memory(RING_FILE, SEALED - SealFlags::SHRINK),
        memory(RING_FILE, SEALED - SealFlags::FUTURE_WRITE),
        memory(RING_FILE - 1, SEALED),
        memory(1 << 40, SEALED),
    ];
    for files in lone.into_iter().map(|file| vec![file]).chain([0, 2, 16].map(many)) {
        let socket = connect_raw(tested.listener.local_addr().as_str());
        send_files(&socket, &handshake(0), &files);
        let reader = thread::spawn(move || refusal(socket));
        while !reader.is_finished() {
            let accepted = tested.listener.accept_timeout(Duration::from_millis(1));
            assert_fails(accepted, ErrorKind::TimedOut, &[]);
        }
        let reason = reader.join().unwrap();
        assert!(reason.contains("protocol error"), "{files:?}: {reason}");
    }
    tested.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn an_answer_with_the_wrong_files_fails_the_connect(_: &Target) {
    let answer_with = |files: Vec<OwnedFd>| {
        let (address, listener) = listen_raw();
        let raw_listener = thread::spawn(move || {
            let socket = listener.accept().unwrap().0;
            recv_files(&socket, 32);
            send_files(&socket, &handshake(1), &files);
        });
        let connected = Connection::connect(address);
        raw_listener.join().unwrap();
        connected
    };
    let socket = || UnixStream::pair().unwrap().0.into();
    let valid = || vec![ring_with(&[]), memory(WORDS_FILE, FIXED), socket()];
    answer_with(valid()).unwrap();
    let wrongs = [
        (0, unsealed(RING_FILE).into()),
        (0, memory(RING_FILE / 2, SEALED)),
        (1, unsealed(WORDS_FILE).into()),
        (1, memory(8, FIXED)),
        (1, memory(WORDS_FILE, SEALED)),
        (2, pipe()),
        (2, std::os::unix::net::UnixDatagram::pair().unwrap().0.into()),
    ];
    for (index, wrong) in wrongs {
        let mut files = valid();
        files[index] = wrong;
        assert_fails(answer_with(files), ErrorKind::Protocol, &[]);
    }
    for count in [0, 2, 4, 15] {
        let files = std::iter::repeat_with(valid).flatten().take(count).collect();
        assert_fails(answer_with(files), ErrorKind::Protocol, &[]);
    }
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn shared_memory_can_be_neither_resized_nor_overwritten(t: &Target) {
    let tested = ListenerUnderTest::new(t, &t.config());
    let (rogue, mut conn) = RawShmClient::connect(&tested, ring_with(&valid_frame()));
    conn.send(&[1; 100_000]).unwrap();
    let chunk = recv_files(&rogue.back, 1).pop().unwrap();
    for file in [&rogue.their_ring, &rogue.words, &chunk] {
        for len in [0, 1 << 30] {
            assert_eq!(fs::ftruncate(file, len), Err(rustix::io::Errno::PERM));
        }
    }
    for file in [&rogue.their_ring, &chunk] {
        file.write_at(&[0], 0).unwrap_err();
        map(file, 8).unwrap_err();
        let hole = fs::FallocateFlags::PUNCH_HOLE | fs::FallocateFlags::KEEP_SIZE;
        fs::fallocate(file, hole, 0, 4096).unwrap_err();
    }
    assert_eq!(&conn.recv().unwrap().unwrap()[..], b"valid");
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn garbage_in_the_ring_ends_that_connection_alone(t: &Target) {
    for untrusted in [false, true] {
        let mut tested = ListenerUnderTest::new(t, &t.config().untrusted(untrusted));
        for (case, garbage) in garbled_frames().into_iter().chain([("a stop", frame(5, &[0; 8]))]) {
            let (rogue, conn) =
                RawShmClient::connect(&tested, ring_with(&[valid_frame(), garbage].concat()));
            assert_valid_frame_then_protocol_error(conn, case);
            assert!(!matches!((&rogue.back).read(&mut [0]), Ok(1)), "{case}: no hang-up");
        }
        let (_rogue, mut conn) = RawShmClient::connect(&tested, ring_with(&frame(3, b"")));
        assert_fails(conn.recv(), ErrorKind::Protocol, &[]);
        tested.assert_unharmed();
    }
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_message_in_the_ring_over_the_maximum_is_not_delivered(t: &Target) {
    for untrusted in [false, true] {
        let tested =
            ListenerUnderTest::new(t, &t.config().max_message_size(5).untrusted(untrusted));
        let frames = [valid_frame(), frame(DATA, &[1; 6])].concat();
        let (_rogue, conn) = RawShmClient::connect(&tested, ring_with(&frames));
        assert_valid_frame_then_protocol_error(conn, "a message over the maximum");
    }
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_descriptor_must_lie_in_sealed_memory(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    let chunk = || Some(memory(4096, SEALED));
    let whole = descriptor(4096, 0, 0, NEW_CHUNK);
    let send = |tested: &ListenerUnderTest, descriptor: Vec<u8>, chunk: Option<OwnedFd>| {
        let (rogue, conn) =
            RawShmClient::connect(tested, ring_with(&[valid_frame(), descriptor].concat()));
        if let Some(chunk) = chunk {
            send_files(&rogue.socket, &[0], &[chunk]);
        }
        (rogue, conn)
    };
    let (_rogue, mut conn) = send(&tested, whole.clone(), chunk());
    assert_eq!([(); 2].map(|()| conn.recv().unwrap().unwrap().len()), [5, 4096]);
    for (case, descriptor, chunk) in [
        ("no chunk passed", whole.clone(), None),
        ("a pipe", whole.clone(), Some(pipe())),
        ("a chunk that can shrink", whole.clone(), Some(unsealed(4096).into())),
        ("an empty chunk", whole, Some(memory(0, SEALED))),
        ("an unknown chunk", descriptor(64, 0, 0, 0), None),
        ("an index beyond the table", descriptor(64, 0, u32::MAX, NEW_CHUNK), chunk()),
        ("one byte too many", descriptor(4097, 0, 0, NEW_CHUNK), chunk()),
        ("a start beyond the end", descriptor(64, 1 << 62, 0, NEW_CHUNK), chunk()),
        ("an odd start", descriptor(64, 1, 0, NEW_CHUNK), chunk()),
    ] {
        let (_rogue, conn) = send(&tested, descriptor, chunk);
        assert_valid_frame_then_protocol_error(conn, case);
    }
    tested.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn garbage_in_the_cursors_ends_that_connection_alone(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    let cases = [
        (CURSOR, 1 << 20, 100),
        (CURSOR, u64::MAX, 100),
        (CURSOR, 3, 100),
        (RELEASED, 1 << 63, 5000),
    ];
    for (offset, word, len) in cases {
        let (rogue, mut conn) = RawShmClient::connect(&tested, ring_with(&[]));
        conn.send(&vec![1; len]).unwrap();
        rogue.words.write_all_at(&word.to_le_bytes(), offset).unwrap();
        let sent = (0..).try_for_each(|_| conn.send_timeout(&vec![1; len], HANG_TIMEOUT));
        assert_fails(sent, ErrorKind::Protocol, &[]);
        assert_fails(conn.recv(), ErrorKind::Protocol, &[]);
    }
    tested.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_peer_that_scribbles_all_the_time_causes_only_errors(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config().untrusted(true));
    let mut rng = fastrand::Rng::with_seed(seed());
    let mut received = 0;
    let rounds = if is_full_run() { 10_000 } else { 100 };
    for _ in 0..rounds {
        let file = unsealed(RING_FILE);
        let ring = map(&file, RING_FILE).unwrap();
        let (rogue, mut conn) = RawShmClient::connect(&tested, sealed(file, SEALED));
        let words = map(&rogue.words, WORDS_FILE).unwrap();
        // Mostly words that look like frame headers, so that the reader gets far.
        let mut scribble = |word: &AtomicU64| {
            let plausible = [DATA << 32 | rng.u64(..200), rng.u64(1..6) << 32 | rng.u64(..5000)];
            let odds = rng.u8(..100);
            word.store(
                if odds == 0 { rng.u64(..) } else { plausible[usize::from(odds < 3)] },
                Relaxed,
            );
        };
        for word in ring.words() {
            scribble(word);
        }
        let user = thread::spawn(move || {
            for count in 0..1000 {
                let _ = conn.try_send(&[1; 2000][..count * 300 % 2000]);
                let message = match conn.try_recv_ref() {
                    Ok(found) => found.message(),
                    Err(error) if error.kind() == ErrorKind::Protocol => None,
                    Err(error) => panic!("{error:?}"),
                };
                let Some(message) = message else { return count };
                let before = message.to_vec();
                thread::yield_now();
                assert_eq!(std::hint::black_box(&*message), before, "a borrowed message changed");
            }
            1000
        });
        while !user.is_finished() {
            for word in ring.words().iter().chain(words.words()) {
                scribble(word);
            }
            thread::yield_now();
        }
        received += user.join().unwrap();
    }
    assert!(received > 100, "only {received} messages were tried");
    tested.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn another_user_can_neither_connect_to_a_name_nor_pose_as_it(t: &Target) {
    if !rustix::process::geteuid().is_root() {
        return not_run("it needs root, to become a second user");
    }
    let mut tested = ListenerUnderTest::new(t, &t.config());
    let outsider = t.peer().unprivileged().arg(tested.listener.local_addr()).spawn(|t| {
        assert_fails(Connection::connect(&t.arg), ErrorKind::PermissionDenied, &["user 0"]);
        // A client that skips its own check of the user is stopped by the listener's check.
        let socket = connect_raw(&t.arg);
        send_files(&socket, &handshake(0), &[ring_with(&[])]);
        assert!(refusal(socket).contains("permission denied"));

        let (address, listener) = listen_raw();
        t.send_line(address);
        let received = listener.accept().unwrap().0.read(&mut [0]).unwrap();
        assert_eq!(received, 0, "a false listener was sent the request");
    });
    let config = t.config().user_data("secret");
    assert_fails(
        Connection::connect_with(outsider.recv_line(), &config),
        ErrorKind::PermissionDenied,
        &[],
    );
    outsider.join();
    tested.assert_unharmed();
}
