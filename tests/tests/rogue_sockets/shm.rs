//! A raw shared-memory peer: a Unix socket and memfds.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ringway::{Connection, ErrorKind};
use ringway_tests::{PATIENCE, Target, assert_fails, is_full_run, not_run, seed};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{self, RecvAncillaryMessage, RecvFlags, SendAncillaryMessage, SendFlags};

use crate::handshake::refusal;
use crate::wire::{
    DATA, RING, Victim, assert_prelude_then_protocol_error, descriptor, frame, garbled_frames,
    greeting, prelude,
};

/// Where a ring starts in its file.
const RING_START: usize = 8;
const RING_FILE: usize = RING_START + RING;
const WORDS_FILE: usize = 2048;
/// The words that a client writes about the listener's messages.
const CURSOR: u64 = 1024 + 256;
const RELEASED: u64 = 1024 + 392;
const NEW_CHUNK: u32 = 1 << 8;

const FIXED: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
const SEALED: SealFlags = FIXED.union(SealFlags::FUTURE_WRITE);

fn socket_name(address: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(address.replace("shm://", "ringway/")).unwrap()
}

pub(crate) fn dial(address: &str) -> UnixStream {
    UnixStream::connect_addr(&socket_name(address)).unwrap()
}

/// A raw listener at a fresh address.
pub(crate) fn pose() -> (String, UnixListener) {
    let address = format!("shm://rogue-{}-{}", std::process::id(), fastrand::u64(..));
    let listener = UnixListener::bind_addr(&socket_name(&address)).unwrap();
    (address, listener)
}

fn unsealed(len: usize) -> File {
    let file = fs::memfd_create("rogue", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&file, len as u64).unwrap();
    file.into()
}

fn sealed(file: File, seals: SealFlags) -> OwnedFd {
    fs::fcntl_add_seals(&file, seals).unwrap();
    file.into()
}

fn memory(len: usize, seals: SealFlags) -> OwnedFd {
    sealed(unsealed(len), seals)
}

/// A ring that holds `frames` from the start.
pub(crate) fn ring_with(frames: &[u8]) -> OwnedFd {
    let file = unsealed(RING_FILE);
    file.write_all_at(frames, RING_START as u64).unwrap();
    sealed(file, SEALED)
}

fn pipe() -> OwnedFd {
    std::io::pipe().unwrap().0.into()
}

pub(crate) fn pass(socket: &UnixStream, bytes: &[u8], files: &[OwnedFd]) {
    let files = Vec::from_iter(files.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).unwrap();
}

/// Reads `len` bytes, and gives the files that came with them.
pub(crate) fn take(socket: impl AsFd, len: usize) -> Vec<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let (mut control, mut bytes) = (net::RecvAncillaryBuffer::new(&mut space), vec![0; len]);
    let bytes = &mut [IoSliceMut::new(&mut bytes)];
    assert_eq!(
        net::recvmsg(socket, bytes, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes,
        len
    );
    let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else { panic!() };
    files.map(File::from).collect()
}

/// A client that has been accepted, and what it was given.
struct Rogue {
    socket: UnixStream,
    their_ring: File,
    words: File,
    back: File,
}

impl Rogue {
    fn connect(victim: &Victim, ring: OwnedFd) -> (Self, Connection) {
        let socket = dial(victim.listener.local_addr().as_str());
        pass(&socket, &greeting(0), &[ring]);
        let conn = victim.listener.accept_timeout(PATIENCE).unwrap();
        let [their_ring, words, back] = take(&socket, 32).try_into().unwrap();
        (Self { socket, their_ring, words, back }, conn)
    }
}

pub(crate) fn a_request_with_the_wrong_descriptors_is_refused(t: &Target) {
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

pub(crate) fn an_answer_with_the_wrong_descriptors_fails_the_connect(_: &Target) {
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

pub(crate) fn shared_memory_can_be_neither_resized_nor_overwritten(t: &Target) {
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

pub(crate) fn garbage_in_the_ring_ends_that_connection_alone(t: &Target) {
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

pub(crate) fn a_message_in_the_ring_over_the_maximum_is_not_delivered(t: &Target) {
    for untrusted in [false, true] {
        let victim = Victim::new(t, &t.config().max_message_size(5).untrusted(untrusted));
        let frames = [prelude(), frame(DATA, &[1; 6])].concat();
        let (_rogue, conn) = Rogue::connect(&victim, ring_with(&frames));
        assert_prelude_then_protocol_error(conn, "a message over the maximum");
    }
}

pub(crate) fn a_descriptor_must_lie_in_sealed_memory(t: &Target) {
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

pub(crate) fn garbage_in_the_cursors_ends_that_connection_alone(t: &Target) {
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
        let sent = (0..).try_for_each(|_| conn.send_timeout(&vec![1; len], PATIENCE));
        assert_fails(sent, ErrorKind::Protocol, &[]);
        assert_fails(conn.recv(), ErrorKind::Protocol, &[]);
    }
    victim.assert_unharmed();
}

/// A file's words, mapped for as long as this lives.
#[derive(Debug)]
struct Mapped(*mut AtomicU64, usize);

fn map(file: &File, len: usize) -> rustix::io::Result<Mapped> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
    let start = unsafe { mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) };
    start.map(|start| Mapped(start.cast(), len))
}

impl Mapped {
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and this long, and any bits are a valid word.
        unsafe { std::slice::from_raw_parts(self.0, self.1 / 8) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        unsafe { mm::munmap(self.0.cast(), self.1) }.unwrap();
    }
}

pub(crate) fn a_peer_that_scribbles_all_the_time_causes_only_errors(t: &Target) {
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

pub(crate) fn another_user_can_neither_connect_to_a_name_nor_pose_as_it(t: &Target) {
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
        t.tell(address);
        let heard = listener.accept().unwrap().0.read(&mut [0]).unwrap();
        assert_eq!(heard, 0, "a poser was sent the request");
    });
    let config = t.config().user_data("secret");
    assert_fails(
        Connection::connect_with(stranger.hear(), &config),
        ErrorKind::PermissionDenied,
        &[],
    );
    stranger.join();
    victim.assert_unharmed();
}
