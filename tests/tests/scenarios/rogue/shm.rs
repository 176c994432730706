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
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, is_full_run, not_run, scenario, seed};
use rustix::fs::{self, SealFlags};

use super::handshake::refusal;
use super::wire::{
    DATA, Victim, assert_prelude_then_protocol_error, descriptor, frame, garbled_frames, greeting,
    prelude,
};
use ringway_shm_peer::files::*;

/// A client that has been accepted, and what it was given.
pub(super) struct Rogue {
    pub(super) socket: UnixStream,
    their_ring: File,
    pub(super) words: File,
    back: File,
}

impl Rogue {
    pub(super) fn connect(victim: &Victim, ring: OwnedFd) -> (Self, Connection) {
        Self::connect_with(victim, &greeting(0), ring)
    }

    pub(super) fn connect_with(
        victim: &Victim,
        request: &[u8],
        ring: OwnedFd,
    ) -> (Self, Connection) {
        let socket = dial(victim.listener.local_addr().as_str());
        pass(&socket, request, &[ring]);
        let conn = victim.listener.accept_timeout(HANG_TIMEOUT).unwrap();
        let [their_ring, words, back] = take(&socket, 32).try_into().unwrap();
        (Self { socket, their_ring, words, back }, conn)
    }
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_request_with_the_wrong_descriptors_is_refused(t: &Target) {
    let mut victim = Victim::new(t, &t.config());
    let many = |count| Vec::from_iter((0..count).map(|_| ring_with(&[])));
    let lone = [
        pipe(),
        File::open("/dev/zero").unwrap().into(),
        unsealed(RING_FILE).into(),
        memory(RING_FILE, SEALED - SealFlags::SHRINK),
        memory(RING_FILE - 1, SEALED),
        memory(1 << 40, SEALED),
    ];
    for files in lone.into_iter().map(|file| vec![file]).chain([0, 2, 16].map(many)) {
        let socket = dial(victim.listener.local_addr().as_str());
        pass(&socket, &greeting(0), &files);
        let reader = thread::spawn(move || refusal(socket));
        while !reader.is_finished() {
            let accepted = victim.listener.accept_timeout(Duration::from_millis(1));
            assert_fails(accepted, ErrorKind::TimedOut, &[]);
        }
        let reason = reader.join().unwrap();
        assert!(reason.contains("protocol error"), "{files:?}: {reason}");
    }
    victim.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn an_answer_with_the_wrong_descriptors_fails_the_connect(_: &Target) {
    let answer_with = |files: Vec<OwnedFd>| {
        let (address, listener) = pose();
        let poser = thread::spawn(move || {
            let socket = listener.accept().unwrap().0;
            take(&socket, 32);
            pass(&socket, &greeting(1), &files);
        });
        let connected = Connection::connect(address);
        poser.join().unwrap();
        connected
    };
    let socket = || UnixStream::pair().unwrap().0.into();
    let sound = || vec![ring_with(&[]), memory(WORDS_FILE, FIXED), socket()];
    answer_with(sound()).unwrap();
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
        let mut files = sound();
        files[index] = wrong;
        assert_fails(answer_with(files), ErrorKind::Protocol, &[]);
    }
    for count in [0, 2, 4, 15] {
        let files = std::iter::repeat_with(sound).flatten().take(count).collect();
        assert_fails(answer_with(files), ErrorKind::Protocol, &[]);
    }
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn shared_memory_can_be_neither_resized_nor_overwritten(t: &Target) {
    let victim = Victim::new(t, &t.config());
    let (rogue, mut conn) = Rogue::connect(&victim, ring_with(&prelude()));
    conn.send(&[1; 100_000]).unwrap();
    let chunk = take(&rogue.back, 1).pop().unwrap();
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
    assert_eq!(&conn.recv().unwrap().unwrap()[..], b"sound");
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn garbage_in_the_ring_ends_that_connection_alone(t: &Target) {
    for untrusted in [false, true] {
        let mut victim = Victim::new(t, &t.config().untrusted(untrusted));
        for (case, garbage) in garbled_frames().into_iter().chain([("a stop", frame(5, &[0; 8]))]) {
            let (rogue, conn) = Rogue::connect(&victim, ring_with(&[prelude(), garbage].concat()));
            assert_prelude_then_protocol_error(conn, case);
            assert!(!matches!((&rogue.back).read(&mut [0]), Ok(1)), "{case}: no hang-up");
        }
        let (_rogue, mut conn) = Rogue::connect(&victim, ring_with(&frame(3, b"")));
        assert_fails(conn.recv(), ErrorKind::Protocol, &[]);
        victim.assert_unharmed();
    }
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_message_in_the_ring_over_the_maximum_is_not_delivered(t: &Target) {
    for untrusted in [false, true] {
        let victim = Victim::new(t, &t.config().max_message_size(5).untrusted(untrusted));
        let frames = [prelude(), frame(DATA, &[1; 6])].concat();
        let (_rogue, conn) = Rogue::connect(&victim, ring_with(&frames));
        assert_prelude_then_protocol_error(conn, "a message over the maximum");
    }
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_descriptor_must_lie_in_sealed_memory(t: &Target) {
    let mut victim = Victim::new(t, &t.config());
    let (chunk, whole) = (|| Some(memory(4096, SEALED)), descriptor(4096, 0, 0, NEW_CHUNK));
    let send = |victim: &Victim, descriptor: Vec<u8>, chunk: Option<OwnedFd>| {
        let (rogue, conn) = Rogue::connect(victim, ring_with(&[prelude(), descriptor].concat()));
        chunk.into_iter().for_each(|chunk| pass(&rogue.socket, &[0], &[chunk]));
        (rogue, conn)
    };
    let (_rogue, mut conn) = send(&victim, whole.clone(), chunk());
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
        let (_rogue, conn) = send(&victim, descriptor, chunk);
        assert_prelude_then_protocol_error(conn, case);
    }
    victim.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn garbage_in_the_cursors_ends_that_connection_alone(t: &Target) {
    let mut victim = Victim::new(t, &t.config());
    let cases = [
        (CURSOR, 1 << 20, 100),
        (CURSOR, u64::MAX, 100),
        (CURSOR, 3, 100),
        (RELEASED, 1 << 63, 5000),
    ];
    for (offset, word, len) in cases {
        let (rogue, mut conn) = Rogue::connect(&victim, ring_with(&[]));
        conn.send(&vec![1; len]).unwrap();
        rogue.words.write_all_at(&word.to_le_bytes(), offset).unwrap();
        let sent = (0..).try_for_each(|_| conn.send_timeout(&vec![1; len], HANG_TIMEOUT));
        assert_fails(sent, ErrorKind::Protocol, &[]);
        assert_fails(conn.recv(), ErrorKind::Protocol, &[]);
    }
    victim.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_peer_that_scribbles_all_the_time_causes_only_errors(t: &Target) {
    let mut victim = Victim::new(t, &t.config().untrusted(true));
    let (mut rng, mut received) = (fastrand::Rng::with_seed(seed()), 0);
    for _ in 0..if is_full_run() { 10_000 } else { 100 } {
        let file = unsealed(RING_FILE);
        let ring = map(&file, RING_FILE).unwrap();
        let (rogue, mut conn) = Rogue::connect(&victim, sealed(file, SEALED));
        let words = map(&rogue.words, WORDS_FILE).unwrap();
        // Mostly words that pass for headers, so that the reader gets far.
        let mut scribble = |word: &AtomicU64| {
            let plausible = [DATA << 32 | rng.u64(..200), rng.u64(1..6) << 32 | rng.u64(..5000)];
            let odds = rng.u8(..100);
            word.store(
                if odds == 0 { rng.u64(..) } else { plausible[usize::from(odds < 3)] },
                Relaxed,
            );
        };
        ring.words().iter().for_each(&mut scribble);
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
                assert_eq!(std::hint::black_box(&*message), before, "a lent message changed");
            }
            1000
        });
        while !user.is_finished() {
            ring.words().iter().chain(words.words()).for_each(&mut scribble);
            thread::yield_now();
        }
        received += user.join().unwrap();
    }
    assert!(received > 100, "only {received} messages were tried");
    victim.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn another_user_can_neither_connect_to_a_name_nor_pose_as_it(t: &Target) {
    if !rustix::process::geteuid().is_root() {
        return not_run("it needs root, to become a second user");
    }
    let mut victim = Victim::new(t, &t.config());
    let stranger = t.peer().unprivileged().arg(victim.listener.local_addr()).spawn(|t| {
        assert_fails(Connection::connect(&t.arg), ErrorKind::PermissionDenied, &["user 0"]);
        // A client that skips its own check meets the listener's.
        let socket = dial(&t.arg);
        pass(&socket, &greeting(0), &[ring_with(&[])]);
        assert!(refusal(socket).contains("permission denied"));

        let (address, listener) = pose();
        t.send_line(address);
        let heard = listener.accept().unwrap().0.read(&mut [0]).unwrap();
        assert_eq!(heard, 0, "a poser was sent the request");
    });
    let config = t.config().user_data("secret");
    assert_fails(
        Connection::connect_with(stranger.recv_line(), &config),
        ErrorKind::PermissionDenied,
        &[],
    );
    stranger.join();
    victim.assert_unharmed();
}
