//! The sending half: frames are built in the shared ring, and big payloads stay where they are.

use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ringway_ring::{Half, Kind, Memory, Sleep, Space, WakeOn, Writer};
use rustix::io::Errno;

use super::driver::Shm;
use super::lane::{self, Lane, bell};
use crate::backend::{SendBackend, Sleeper};
use crate::error::{Error, Result};
use crate::pool::{BLOCK_ALIGN, Buf, Chunk, MrRef, Payload};
use crate::sys::linux::pages::{CACHE_LINE, SendRing, WRITE_AHEAD};
use crate::sys::linux::poll::{HUNG_UP, READABLE, WaitSet};
use crate::sys::linux::socket;
use crate::wire::descriptor::PayloadAddress;

/// Over longer runs the processor's own prefetching takes over.
const PREFETCH_MOST: usize = 4096;

/// A chunk that the peer has mapped, at the same index in its own table.
struct Known {
    /// Ids are never used again, so the entry of a chunk that is gone matches nothing.
    id: u64,
    last_use: u64,
}

pub(crate) struct ShmSend {
    lane: Lane,
    space: Space,
    shm: Arc<Shm>,
    known: Vec<Known>,
    uses: u64,
    /// What we last stored in the lane's `PRESSING` word.
    pressing: u64,
}

impl ShmSend {
    pub(super) fn new(shm: Arc<Shm>) -> Self {
        let (lane, space) = (shm.outgoing.clone(), Space::polled(shm.common.params.ring_size));
        Self { lane, space, shm, known: Vec::new(), uses: 0, pressing: 0 }
    }

    #[inline]
    pub(crate) fn has_peer_stopped(&self) -> bool {
        self.lane.words.load(lane::STOPPED, Ordering::Relaxed) != 0
    }

    /// Takes this frame's header and the next from a reader that polls them, both at once.
    #[inline(always)]
    pub(crate) fn prefetch_frame(&self, writer: &Writer, ring: &SendRing, size: usize) {
        if writer.pending() == 0 {
            ring.pages().prepare_to_write(writer.offset());
            ring.pages().prepare_to_write(writer.offset() + size);
        }
    }

    #[inline(always)]
    fn ring_bell(&self, urgent: bool) {
        if self.lane.ring(Half::Receive, urgent) {
            self.shm.doorbells.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[cold]
    fn press(&mut self, position: u64) {
        self.pressing = position;
        // Pairs with the acquire load in `has_urgent`, after which the frames must be visible.
        self.lane.words.store(lane::PRESSING, position, Ordering::Release);
        self.ring_bell(true);
    }

    #[inline]
    fn index_of(&self, chunk: &Chunk) -> Option<usize> {
        self.known.iter().position(|known| known.id == chunk.id())
    }

    /// Passes the file of a buffer's chunk to the peer, and returns the index that it gets.
    #[cold]
    fn introduce(&mut self, buf: &Buf) -> Result<usize> {
        let pass = |file: BorrowedFd<'_>| {
            match socket::send_with(&self.lane.socket, &[IoSlice::new(&[0])], &[file]) {
                Ok(_) => Ok(()),
                Err(Errno::PIPE | Errno::CONNRESET | Errno::AGAIN) => {
                    // An honest peer empties the socket long before it is full.
                    self.shm.fail_peer_lost();
                    Err(self.shm.common.send_error())
                }
                Err(cause) => Err(Error::os("pass pool memory to the peer", cause)),
            }
        };
        let exports = Arc::downgrade(&self.shm.exports);
        buf.chunk().export(exports, pass)?;
        buf.handle_file_passed();

        let id = buf.chunk().id();
        let least_used = || (0..self.known.len()).min_by_key(|&index| self.known[index].last_use);
        let index = self.shm.exports.insert(id, || least_used().unwrap_or(0));
        let entry = Known { id, last_use: 0 };
        match self.known.get_mut(index) {
            Some(known) => *known = entry,
            None => self.known.push(entry),
        }
        Ok(index)
    }
}

impl SendBackend for ShmSend {
    fn make_room(&mut self, writer: &mut Writer, ring: &mut SendRing, size: usize) -> Result<bool> {
        // Pairs with the release store in `ShmRecv::give_back`.
        let cursor = self.lane.words.load(lane::CURSOR, Ordering::Acquire);
        if self.space.free_to(writer, cursor).is_err() {
            return Err(self.shm.common.fail(Error::protocol("a cursor outside the ring")));
        }
        if self.space.should_wrap(writer, size) {
            writer.terminate(&ring.headers(), Kind::Pad);
            self.space.wrap(writer);
            self.ring_bell(false);
        }
        Ok(self.space.widen(writer, size))
    }

    #[inline(always)]
    fn flush(&mut self, writer: &mut Writer, ring: &mut SendRing, urgent: bool) -> Result<()> {
        let published = writer.pending().min(PREFETCH_MOST);
        writer.publish(&ring.headers());
        if urgent {
            self.press(self.space.position(writer));
        } else {
            self.ring_bell(false);
        }
        let traffic_hints = &self.shm.common.traffic_hints;
        traffic_hints.has_sent.set();
        if traffic_hints.has_waited.take() && published <= WRITE_AHEAD {
            // In a conversation, lines that are claimed early make the round trip a fifth longer.
            return Ok(());
        }
        // As much again as was just published.
        let far = WRITE_AHEAD.max(published + CACHE_LINE);
        if writer.fits(far + CACHE_LINE) {
            let mut ahead = far - published;
            while ahead < far {
                ring.pages().prepare_to_write(writer.offset() + ahead);
                ahead += CACHE_LINE;
            }
        }
        Ok(())
    }

    fn report_stall(&mut self, writer: &mut Writer) {
        let position = self.space.position(writer);
        if position != self.pressing {
            self.press(position);
        }
    }

    fn can_send_zero_copy(&self, chunk: &Chunk, bytes: &[u8]) -> bool {
        bytes.as_ptr().addr().is_multiple_of(BLOCK_ALIGN)
            && (self.index_of(chunk).is_some() || chunk.has_file())
    }

    fn register_range(&mut self, chunk: &Chunk, _: Range<usize>) -> Result<Option<MrRef>> {
        let may_go = self.index_of(chunk).is_some() || self.shm.common.in_flight().may_pass_file();
        if may_go { Ok(None) } else { Err(Error::FULL) }
    }

    fn locate_payload(
        &mut self,
        payload: &Payload,
        _: Option<&MrRef>,
        _: u8,
    ) -> Result<PayloadAddress> {
        let chunk = payload.buf().chunk();
        let known = self.index_of(chunk);
        let index = known.map_or_else(|| self.introduce(payload.buf()), Ok)?;
        self.uses += 1;
        self.known[index].last_use = self.uses;
        let address = payload.address() - chunk.pages().address();
        Ok(PayloadAddress { address, key: index as u32, is_new_chunk: known.is_none() })
    }

    fn finish(&mut self, writer: &mut Writer, ring: &mut SendRing) {
        writer.terminate(&ring.headers(), Kind::Finish);
        self.press(u64::MAX);
    }

    fn backlog(&self, writer: &Writer) -> u64 {
        let cursor = self.lane.words.load(lane::CURSOR, Ordering::Relaxed);
        self.space.position(writer).saturating_sub(cursor)
    }
}

impl Sleeper for ShmSend {
    fn arm(&mut self, sleep: Sleep, wake_on: WakeOn) {
        if sleep == Sleep::Polling {
            match self.lane.socket.receive_bytes(&mut [0; 64]) {
                Ok(1..) | Err(Errno::AGAIN) => {}
                _ => self.shm.fail_peer_lost(),
            }
        }
        bell(Half::Send).arm(&self.lane.words, sleep, wake_on);
    }

    fn disarm(&mut self) {
        bell(Half::Send).disarm(&self.lane.words);
    }

    fn add_wait_fds(&self, waits: &mut WaitSet) {
        waits.add(self.lane.socket.clone(), READABLE);
        // This is the socket that a failure on our own side shuts.
        waits.add(self.shm.incoming.socket.clone(), HUNG_UP);
    }

    fn block(&mut self, wake_on: WakeOn, deadline: Option<Instant>) {
        self.lane.block(Half::Send, wake_on, deadline);
    }
}
