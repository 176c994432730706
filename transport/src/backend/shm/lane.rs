//! One direction's shared words and socket, and how its two ends wake each other.

use std::sync::Arc;
use std::time::Instant;

use ringway_ring::{Bell, Half, Memory, Sleep, WakeOn};
use rustix::event::PollFlags;

use crate::sys::linux::pages::SharedWords;
use crate::sys::linux::poll::{is_ready, remaining};
use crate::sys::linux::socket;
use crate::sys::linux::unix::UnixSocket;

// Offsets of the words. Those that change often lie 128 bytes apart, since processors fetch cache
// lines in pairs.
const RECEIVER_BELL: Bell = Bell::at(0);
/// Non-zero once the receiver has gone. Beside its bell, which the sender reads anyway.
pub(super) const STOPPED: usize = 8;
const SENDER_BELL: Bell = Bell::at(128);
/// The ring position up to which the receiver is done.
pub(super) const CURSOR: usize = 256;
/// How many descriptors the receiver has taken.
pub(super) const RECEIVED: usize = 384;
/// One bit for each loan, which the receiver flips when it is done with it. So the sender only reads
/// this cache line.
pub(super) const RELEASED: usize = 392;
/// With `Features::CHUNK_RELEASE`: non-zero if the receiver still held buffers when it closed its socket.
pub(super) const KEEPING: usize = 400;
/// The ring position up to which messages are pressing.
pub(super) const PRESSING: usize = 512;
/// With `Features::CHUNK_RELEASE`: one bit for each chunk index, set while the sender has freed that chunk.
const RETIRED: usize = 640;
/// How many of the sender's chunks a receiver keeps mapped. A further one replaces the least used.
pub(super) const CHUNK_TABLE: usize = 256;
/// The bytes that one lane's words take.
pub(crate) const WORDS_LEN: usize = 1024;

/// One lane's half of the control page.
pub(super) type LaneWords = SharedWords<WORDS_LEN>;

#[derive(Clone)]
pub(crate) struct Lane {
    pub(super) words: LaneWords,
    pub(super) socket: Arc<UnixSocket>,
}

pub(super) const fn bell(half: Half) -> Bell {
    match half {
        Half::Send => SENDER_BELL,
        Half::Receive => RECEIVER_BELL,
    }
}

/// The offset of the word that has a chunk index's bit in `RETIRED`, and that bit.
pub(super) const fn retired_bit(index: usize) -> (usize, u64) {
    (RETIRED + index / 64 * 8, 1 << (index % 64))
}

/// Wakes the peer's half, whose bell has just been rung.
#[cold]
#[inline(never)]
pub(super) fn wake(words: &LaneWords, socket: &UnixSocket, half: Half, sleep: Sleep) {
    match sleep {
        Sleep::Blocked => words.wake(bell(half).offset()),
        // If this fails the socket is full, and so readable, or the peer is gone.
        Sleep::Polling => _ = socket::send(socket, &[0]),
    }
}

impl Lane {
    /// Wakes the peer's half if it sleeps, and returns whether it did.
    #[inline]
    pub(super) fn ring(&self, half: Half, urgent: bool) -> bool {
        let Some(sleep) = bell(half).ring(&self.words, urgent) else { return false };
        wake(&self.words, &self.socket, half, sleep);
        true
    }

    /// Wakes our own half from a blocking call, whatever the peer has done to its bell.
    pub(super) fn rouse(&self, half: Half) {
        // Pairs with the fence in `Bell::arm`: the sleeper sees the fault, or loses its flag here.
        self.words.fence();
        bell(half).disarm(&self.words);
        self.words.wake(bell(half).offset());
    }

    pub(super) fn block(&self, half: Half, wake_on: WakeOn, deadline: Option<Instant>) {
        let armed = Bell::word(Sleep::Blocked, wake_on);
        self.words.wait(bell(half).offset(), armed, remaining(deadline));
    }

    /// Whether the peer has closed its end of the socket for good.
    pub(super) fn is_closed(&self) -> bool {
        is_ready(&self.socket, PollFlags::empty())
    }
}
