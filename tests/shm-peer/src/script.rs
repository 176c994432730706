//! Plays any bytes as a script for both ends of one shared-memory connection: a raw peer that writes
//! frames and shared words and passes files, and an application that goes on calling. The fuzz target
//! `shm` and a seeded test both run it.
//!
//! It panics if the application gets an error that no peer should cause, or bytes that break a promise.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ringway::{Config, Connection, ErrorKind, Interest, Listener, Message, Pollable, Wait};
use rustix::fs::SealFlags;

use crate::files::*;

const RING: usize = RING_FILE - RING_START;
const MAX_MESSAGE: usize = 64 << 10;
const CHUNK: usize = 16 << 10;
/// The smallest ring, so that short scripts fill it, and 64 KiB in flight and in a message.
const REQUEST: [u8; 32] =
    *b"RWAY\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x0c\x09\x10\0\x10\0\0\0\0\0\x01\0";
/// The offsets that mean something in each half of the page; see docs/protocol.md.
const KNOWN_WORDS: [usize; 12] = [0, 8, 128, 256, 384, 392, 400, 512, 640, 648, 656, 664];

/// A listener that trusts its peers, and one that does not.
pub fn listeners() -> [Listener; 2] {
    [false, true].map(|untrusted| {
        let config = Config::default().wait(Wait::Sleep).untrusted(untrusted);
        Listener::bind_with("shm://", &config).unwrap()
    })
}

/// Counts that show how far the scripts have got.
#[derive(Debug, Default)]
pub struct ScriptCounts {
    /// Messages received that were short enough for the ring.
    pub ring_messages: usize,
    /// Large messages received.
    pub pool_messages: usize,
    /// Sends that succeeded.
    pub sends: usize,
    /// Calls that failed with `ErrorKind::Protocol`.
    pub protocol_errors: usize,
}

/// Runs the script `bytes` on a new connection to one of `listeners`.
pub fn run_script(listeners: &[Listener; 2], bytes: &[u8], counts: &mut ScriptCounts) {
    let mut script = Script { bytes: bytes.iter() };
    let untrusted = script.below(2);
    let releases_chunks = script.below(2);
    let (mut peer, conn) = RawPeer::connect(&listeners[untrusted], releases_chunks as u8);
    let mut application = Application { conn, kept: Vec::new(), counts };
    while script.bytes.len() > 0 {
        match script.below(16) {
            0..2 => peer.write_data(&mut script),
            2..4 => peer.write_descriptor(&mut script),
            4 => peer.write_word(&mut script),
            5 => peer.do_something_rare(&mut script),
            6 => peer.acknowledge(&mut script),
            7..12 => application.receive(&mut script),
            12..15 => application.send(&mut script),
            _ => application.make_other_call(&mut script),
        }
        if untrusted == 1 {
            application.assert_kept_unchanged();
        }
    }
    // The last byte is used again, so that every script has an ending.
    let ending = bytes.last().copied().unwrap_or(0);
    let peer = (ending & 1 == 0).then_some(peer);
    let Application { conn, kept, counts } = application;
    match (ending >> 1) % 3 {
        0 => conn.abort(),
        1 => drop(conn),
        _ => _ = counts.check(conn.close()),
    }
    drop((kept, peer));
}

/// The bytes that make every choice. Once they are used up, each further byte is 0.
struct Script<'a> {
    bytes: std::slice::Iter<'a, u8>,
}

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.bytes.next().copied().unwrap_or(0)
    }

    /// `bound` is at most 256.
    fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    /// A word that is usually at the edge of some range, or close to `near`.
    fn word(&mut self, near: u64) -> u64 {
        let small = u64::from(self.byte());
        match self.below(8) {
            0 => small,
            1 => 1 << (small % 64),
            2 => u64::MAX,
            3 => u64::MAX - small,
            4 => near.wrapping_add(small),
            5 => near.wrapping_sub(small),
            6 => near ^ 1 << (small % 64),
            _ => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }

    /// Returns `valid` 31 times in 32, so that a connection lasts for a while.
    fn mostly(&mut self, valid: u64) -> u64 {
        if self.below(32) == 31 { self.word(valid) } else { valid }
    }
}

struct RawPeer {
    socket: UnixStream,
    back: UnixStream,
    ring: Mapping,
    words: Mapping,
    /// Where the next frame goes.
    offset: usize,
    chunks: Vec<Mapping>,
}

impl RawPeer {
    fn connect(listener: &Listener, features: u8) -> (Self, Connection) {
        let file = unsealed(RING_FILE);
        let ring = map(&file, RING_FILE).unwrap();
        let socket = connect_raw(listener.local_addr().as_str());
        let mut request = REQUEST;
        request[23] = features;
        send_files(&socket, &request, &[sealed(file, SEALED)]);
        let conn = listener.accept().unwrap();
        let [_, words, back] = recv_files(&socket, 32).try_into().unwrap();
        let words = map(&words, WORDS_FILE).unwrap();
        let back = UnixStream::from(OwnedFd::from(back));
        socket.set_nonblocking(true).unwrap();
        back.set_nonblocking(true).unwrap();
        (Self { socket, back, ring, words, offset: 0, chunks: Vec::new() }, conn)
    }

    fn store(&self, offset: usize, word: u64) {
        self.ring.words()[(RING_START + offset % RING) / 8].store(word, SeqCst);
    }

    /// Writes a frame without waiting for room, so it may overwrite what has not been read.
    fn write_frame(&mut self, header: u64, payload: &[u64]) {
        let size = (8 + header as u32 as usize % RING).next_multiple_of(16);
        if self.offset + size >= RING {
            self.store(0, 0);
            self.store(self.offset, 3 << 32);
            self.offset = 0;
        }
        for (index, word) in payload.iter().enumerate() {
            self.store(self.offset + 8 + 8 * index, *word);
        }
        self.store(self.offset + size, 0);
        self.store(self.offset, header);
        self.offset = (self.offset + size) % RING;
    }

    fn write_data(&mut self, script: &mut Script<'_>) {
        let len = 4 * u64::from(script.byte());
        let urgent = script.below(2) as u64;
        self.write_frame(script.mostly(urgent << 40 | 1 << 32 | len), &[len]);
    }

    fn write_descriptor(&mut self, script: &mut Script<'_>) {
        let is_new = self.chunks.is_empty() || script.below(4) == 0;
        let index = script.below((self.chunks.len() + usize::from(is_new)).min(256)) as u64;
        if is_new {
            self.send_chunk(script);
        }
        let len = 2000 + 16 * u64::from(script.byte());
        let start = 64 * script.below(128) as u64;
        let tail = u64::from(is_new) << 40 | (script.below(64) as u64) << 32 | index;
        let record = [len, start, tail].map(|valid| script.mostly(valid));
        let header_len = u64::from(script.byte());
        self.write_frame(script.mostly(2 << 32 | (24 + header_len)), &record);
    }

    fn send_chunk(&mut self, script: &mut Script<'_>) {
        let file = unsealed(CHUNK);
        file.write_all_at(&[1; CHUNK], 0).unwrap();
        self.chunks.push(map(&file, CHUNK).unwrap());
        let file = if script.below(8) == 7 { odd_file(script) } else { sealed(file, SEALED) };
        self.send_files(&[file]);
    }

    fn send_files(&self, files: &[OwnedFd]) {
        // The socket may be full, or the other end may have hung up.
        let _ = try_send_files(&self.socket, &[0], files);
    }

    fn write_word(&mut self, script: &mut Script<'_>) {
        let index = match script.below(4) {
            0 => script.below(WORDS_FILE / 8),
            _ => (1024 * script.below(2) + KNOWN_WORDS[script.below(KNOWN_WORDS.len())]) / 8,
        };
        let word = &self.words.words()[index];
        word.store(script.word(word.load(SeqCst)), SeqCst);
    }

    /// Advances one of the words that a real receiver writes, which may take it too far.
    fn acknowledge(&mut self, script: &mut Script<'_>) {
        let word = |offset: u64| &self.words.words()[offset as usize / 8];
        match script.below(4) {
            0 => word(CURSOR).fetch_add(16 * script.below(8) as u64, SeqCst),
            1 => word(RECEIVED).fetch_add(1, SeqCst),
            2 => word(RELEASED).fetch_xor(1 << script.below(2), SeqCst),
            // Reading closes the files that wait in the socket.
            _ => (&self.back).read(&mut [0; 64]).unwrap_or(0) as u64,
        };
    }

    fn do_something_rare(&mut self, script: &mut Script<'_>) {
        match script.below(16) {
            0 => self.store(8 * script.below(256), script.word(1 << 32)),
            1 => self.write_frame((script.below(8) as u64) << 32, &[]),
            2 => self.send_files(&Vec::from_iter((0..script.below(17)).map(|_| odd_file(script)))),
            3 => {
                for _ in 0..script.below(80) {
                    self.send_chunk(&mut Script { bytes: [].iter() });
                }
            }
            4 => _ = try_send_files(&self.back, &[0], &[odd_file(script)]),
            5 => _ = self.socket.shutdown(std::net::Shutdown::Write),
            6 => _ = self.back.shutdown(std::net::Shutdown::Read),
            7..10 => {
                for _ in 0..script.byte() {
                    self.send_files(&[]);
                }
            }
            // Overwrites a chunk that has already been sent.
            _ => {
                let fill = u64::from(script.byte());
                let chunk = self.chunks.last().map_or(&[][..], Mapping::words);
                for word in chunk.iter() {
                    word.store(fill, SeqCst);
                }
            }
        }
    }
}

/// Anything but allocated and sealed memory.
fn odd_file(script: &mut Script<'_>) -> OwnedFd {
    match script.below(10) {
        0 => memory(CHUNK, SEALED),
        1 => memory(1 << (12 + script.below(50)), SEALED),
        2 => memory(script.below(256), SEALED),
        3 => unsealed(CHUNK).into(),
        4 => memory(CHUNK, SEALED - SealFlags::SHRINK),
        5 => memory(CHUNK, FIXED),
        6 => pipe(),
        7 => UnixStream::pair().unwrap().0.into(),
        8 => File::open("/dev/zero").unwrap().into(),
        _ => File::open("/").unwrap().into(),
    }
}

struct Application<'a> {
    conn: Connection,
    /// Owned messages, each with a copy of what it held when it came.
    kept: Vec<(Message, Vec<u8>)>,
    counts: &'a mut ScriptCounts,
}

impl Application<'_> {
    fn receive(&mut self, script: &mut Script<'_>) {
        let Self { conn, kept, counts } = self;
        match script.below(5) {
            0 => {
                if let Some(message) = counts.check(conn.try_recv()).and_then(|got| got.message()) {
                    let copy = counts.count(&message);
                    kept.push((message, copy));
                }
            }
            1 => {
                if let Some(message) =
                    counts.check(conn.try_recv_ref()).and_then(|got| got.message())
                {
                    counts.count(&message);
                }
            }
            2 => {
                let drained = conn.try_drain(|message| _ = counts.count(message));
                counts.check(drained);
            }
            3 => {
                let next = counts.check(conn.try_peek()).and_then(|got| got.message());
                if let Some(len) = next.map(|next| next.len) {
                    // This is refused if the message already has a landing buffer, or if the peer
                    // has rewritten it.
                    let _ = conn.land_in(conn.pool().alloc(len).unwrap());
                }
            }
            _ => _ = counts.check(conn.wait_urgent_timeout(Duration::ZERO)),
        }
    }

    fn send(&mut self, script: &mut Script<'_>) {
        let len = usize::from(script.byte()) << (2 * script.below(5));
        let sent = if script.below(2) == 0 {
            self.conn.try_send(&vec![1; len])
        } else {
            let payload = self.conn.pool().alloc(len).unwrap().freeze();
            self.conn.try_send_shared(b"header", &payload).map(drop)
        };
        self.counts.sends += usize::from(self.counts.check(sent).is_some());
    }

    fn make_other_call(&mut self, script: &mut Script<'_>) {
        let all = Interest::READABLE | Interest::WRITABLE | Interest::URGENT | Interest::COMPLETED;
        match script.below(8) {
            0..3 => _ = self.conn.arm(all).unwrap(),
            3 => assert!(self.conn.stats().buffers_in_flight <= 64),
            4 => self.conn.pool().trim(),
            5 => drop(self.conn.take_landing()),
            6 => self.kept.clear(),
            _ => _ = self.counts.check(self.conn.finish()),
        }
    }

    fn assert_kept_unchanged(&self) {
        assert!(self.kept.iter().all(|(message, copy)| **message == **copy), "a message changed");
    }
}

impl ScriptCounts {
    fn check<T>(&mut self, result: ringway::Result<T>) -> Option<T> {
        use ErrorKind::{Closed, Full, PeerLost, Protocol, TimedOut};
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        assert!(
            matches!(error.kind(), Closed | Full | PeerLost | Protocol | TimedOut),
            "{error:?}"
        );
        self.protocol_errors += usize::from(error.kind() == Protocol);
        None
    }

    /// Reads every byte of a message.
    fn count(&mut self, message: &[u8]) -> Vec<u8> {
        assert!(message.len() <= MAX_MESSAGE, "a message of {} bytes", message.len());
        if message.len() <= RING / 4 {
            self.ring_messages += 1;
        } else {
            self.pool_messages += 1;
        }
        std::hint::black_box(message.to_vec())
    }
}
