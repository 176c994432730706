//! One direction's shared words and socket, and how its two ends wake each other.

use std::sync::Arc;
use std::task::{Wake, Waker};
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
/// Non-zero once the receiver has stopped. It shares a cache line with `RECEIVER_BELL`, which the
/// sender reads anyway.
pub(super) const STOPPED: usize = 8;
const SENDER_BELL: Bell = Bell::at(128);
/// The ring position up to which the receiver is done.
pub(super) const CURSOR: usize = 256;
/// How many descriptors the receiver has received.
pub(super) const RECEIVED: usize = 384;
/// The release word: one bit for each slot, which the receiver flips to release that slot's buffer.
/// The sender only reads this cache line. See `shm::release`.
pub(super) const RELEASED: usize = 392;
/// With `Features::CHUNK_RELEASE`: non-zero if the receiver still held buffers when it closed its socket.
pub(super) const KEEPING: usize = 400;
/// The ring position after the last urgent frame or stall, or `u64::MAX` after the finish.
pub(super) const URGENT_POSITION: usize = 512;
/// With `Features::CHUNK_RELEASE`: one bit for each chunk index, set while the sender has freed that chunk.
const RETIRED: usize = 640;
/// With `Features::ABORT_REASON`: the length of the reason with which the sender's end has aborted, or 0.
pub(super) const ABORT_REASON_LEN: usize = 760;
/// The bytes of that reason.
pub(super) const ABORT_REASON: usize = 768;
/// How many of the sender's chunks a receiver keeps mapped. A further chunk replaces the least
/// recently used one.
pub(super) const MAX_CHUNKS: usize = 256;
/// The bytes that one lane's words take.
pub(crate) const WORDS_LEN: usize = 1024;

/// One lane's half of the control page.
pub(super) type LaneWords = SharedWords<WORDS_LEN>;

/// What one direction has beside its ring.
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
        // If this send fails, the socket is full and therefore readable, or the peer is gone.
        Sleep::Polling => _ = socket::send(socket, &[0]),
    }
}

impl Lane {
    /// Wakes the peer's half if it sleeps, and returns whether it slept. A half that is armed with
    /// `WakeOn::Urgent` stays asleep unless `urgent` is set.
    #[inline]
    pub(super) fn ring(&self, half: Half, urgent: bool) -> bool {
        let Some(sleep) = bell(half).ring(&self.words, urgent) else { return false };
        wake(&self.words, &self.socket, half, sleep);
        true
    }

    /// For the receiver: wakes the peer's sending half if it sleeps, whatever its `WakeOn`.
    #[inline]
    pub(super) fn wake_sender(&self) {
        let urgent = true;
        self.ring(Half::Send, urgent);
    }

    /// Wakes this end's own half from a blocking call, whatever the peer has written to its bell.
    pub(super) fn wake_local(&self, half: Half) {
        // Pairs with the fence in `Bell::arm`: either the sleeper sees the fault or the interrupt, or its bell is
        // cleared here and its futex wait returns.
        self.words.fence();
        bell(half).disarm(&self.words);
        self.words.wake(bell(half).offset());
    }

    /// A waker that calls `wake_local`.
    pub(super) fn local_waker(&self, half: Half) -> Waker {
        struct LocalWaker(Lane, Half);

        impl Wake for LocalWaker {
            fn wake(self: Arc<Self>) {
                self.0.wake_local(self.1);
            }
        }

        Arc::new(LocalWaker(self.clone(), half)).into()
    }

    /// Waits on the futex of this end's own half, which has armed its bell with `Sleep::Blocked`.
    pub(super) fn block(&self, half: Half, wake_on: WakeOn, deadline: Option<Instant>) {
        let armed = Bell::word(Sleep::Blocked, wake_on);
        self.words.wait(bell(half).offset(), armed, remaining(deadline));
    }

    /// Whether the peer has closed its end of the socket, and not just shut it down.
    pub(super) fn is_closed(&self) -> bool {
        is_ready(&self.socket, PollFlags::empty())
    }
}
