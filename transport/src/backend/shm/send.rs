//! The sending half: frames are built in the shared ring, and large payloads stay in their pool
//! buffers.

use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Instant;

use ringway_ring::{Half, Kind, Memory, Sleep, Space, WakeOn, Writer};
use rustix::io::Errno;

use super::driver::Shm;
use super::lane::{self, Lane, bell};
use super::port::ShmPort;
use crate::backend::{Parking, SendBackend, Sleeper, Transmit};
use crate::error::{Error, Result};
use crate::pool::{BLOCK_ALIGN, Buf, Chunk, MrRef, Payload};
use crate::sys::linux::pages::{CACHE_LINE, SendRing, WRITE_AHEAD};
use crate::sys::linux::poll::{HUNG_UP, READABLE};
use crate::sys::linux::socket;
use crate::wire::descriptor::PayloadAddress;

/// The most bytes that one flush prefetches. Over longer runs the processor's own prefetching takes
/// over.
const MAX_PREFETCH: usize = 4096;

/// Whether an event also wakes a receiver that is armed with `WakeOn::Urgent`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Urgency {
    Ordinary,
    Urgent,
}

/// A chunk that the peer has mapped, at the same index in its own table.
struct ExportedChunk {
    /// Ids are never used again, so the entry of a chunk that is gone matches nothing.
    id: u64,
    /// The value of `ShmSend::use_count` when a descriptor last named the chunk.
    last_use: u64,
}

pub(crate) struct ShmSend {
    lane: Lane,
    space: Space,
    shm: Arc<Shm>,
    exported: Vec<ExportedChunk>,
    /// How many payloads have been located.
    use_count: u64,
    /// What we last stored in the lane's `URGENT_POSITION` word.
    urgent_position: u64,
}

impl ShmSend {
    pub(super) fn new(shm: Arc<Shm>) -> Self {
        let lane = shm.outgoing.clone();
        let space = Space::polled(shm.common.params.ring_size);
        Self { lane, space, shm, exported: Vec::new(), use_count: 0, urgent_position: 0 }
    }

    pub(crate) fn port(&self) -> ShmPort {
        ShmPort(self.shm.clone())
    }

    #[inline]
    pub(crate) fn has_peer_stopped(&self) -> bool {
        self.lane.words.load(lane::STOPPED, Ordering::Relaxed) != 0
    }

    /// Prefetches, for writing, the cache lines of this frame's header and of the next header. The
    /// reader polls those lines, and this way the two misses overlap.
    #[inline(always)]
    pub(crate) fn prefetch_frame(&self, writer: &Writer, ring: &SendRing, size: usize) {
        if writer.pending() == 0 {
            ring.pages().prepare_to_write(writer.offset());
            ring.pages().prepare_to_write(writer.offset() + size);
        }
    }

    #[inline(always)]
    fn wake_receiver(&self, urgency: Urgency) {
        if self.lane.ring(Half::Receive, urgency == Urgency::Urgent) {
            self.shm.doorbells.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Marks the ring up to `position` as urgent, and wakes the receiver.
    #[cold]
    fn publish_urgent(&mut self, position: u64) {
        self.urgent_position = position;
        // Pairs with the acquire load in `ShmRecv::has_urgent`, after which the frames must be
        // visible.
        self.lane.words.store(lane::URGENT_POSITION, position, Ordering::Release);
        self.wake_receiver(Urgency::Urgent);
    }

    #[inline]
    fn index_of(&self, chunk: &Chunk) -> Option<usize> {
        self.exported.iter().position(|exported| exported.id == chunk.id())
    }

    /// Passes the file of a buffer's chunk to the peer, and returns the chunk's index.
    #[cold]
    fn export_chunk(&mut self, buf: &Buf) -> Result<usize> {
        let pass = |file: BorrowedFd<'_>| {
            match socket::send_with(&self.lane.socket, &[IoSlice::new(&[0])], &[file]) {
                Ok(_) => Ok(()),
                Err(Errno::PIPE | Errno::CONNRESET | Errno::AGAIN) => {
                    // A correct peer empties the socket long before the socket is full.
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
        let least_recently_used =
            || (0..self.exported.len()).min_by_key(|&index| self.exported[index].last_use);
        let index = self.shm.exports.insert(id, || least_recently_used().unwrap_or(0));
        let entry = ExportedChunk { id, last_use: 0 };
        match self.exported.get_mut(index) {
            Some(exported) => *exported = entry,
            None => self.exported.push(entry),
        }
        Ok(index)
    }
}

impl SendBackend for ShmSend {
    fn make_room(&mut self, writer: &mut Writer, ring: &mut SendRing, size: usize) -> Result<bool> {
        // Pairs with the release store in `ShmRecv::release_ring_space`.
        let cursor = self.lane.words.load(lane::CURSOR, Ordering::Acquire);
        if self.space.free_to(writer, cursor).is_err() {
            return Err(self.shm.common.fail(Error::protocol("a cursor outside the ring")));
        }
        if self.space.should_wrap(writer, size) {
            writer.terminate(&ring.headers(), Kind::Pad);
            self.space.wrap(writer);
            self.wake_receiver(Urgency::Ordinary);
        }
        Ok(self.space.widen(writer, size))
    }

    #[inline(always)]
    fn flush(&mut self, writer: &mut Writer, ring: &mut SendRing, when: Transmit) -> Result<()> {
        let published = writer.pending().min(MAX_PREFETCH);
        writer.publish(&ring.headers());
        if when == Transmit::Urgent {
            self.publish_urgent(self.space.position(writer));
        } else {
            self.wake_receiver(Urgency::Ordinary);
        }
        self.shm.flushed_to.store(self.space.position(writer), Ordering::Relaxed);
        let traffic_hints = &self.shm.common.traffic_hints;
        traffic_hints.has_sent.set();
        if traffic_hints.has_waited.take() && published <= WRITE_AHEAD {
            // In request-reply traffic, prefetching cache lines for writing makes the round trip a
            // fifth longer.
            return Ok(());
        }
        // Prefetch as many bytes as were just published, ahead of the writer.
        let prefetch_end = WRITE_AHEAD.max(published + CACHE_LINE);
        if writer.fits(prefetch_end + CACHE_LINE) {
            let mut ahead = prefetch_end - published;
            while ahead < prefetch_end {
                ring.pages().prepare_to_write(writer.offset() + ahead);
                ahead += CACHE_LINE;
            }
        }
        Ok(())
    }

    fn report_stall(&mut self, writer: &mut Writer) {
        let position = self.space.position(writer);
        if position != self.urgent_position {
            self.publish_urgent(position);
        }
    }

    fn can_send_zero_copy(&self, chunk: &Chunk, bytes: &[u8]) -> bool {
        bytes.as_ptr().addr().is_multiple_of(BLOCK_ALIGN)
            && (self.index_of(chunk).is_some() || chunk.has_file())
    }

    fn register_range(&mut self, chunk: &Chunk, _: Range<usize>) -> Result<Option<MrRef>> {
        let may_send =
            self.index_of(chunk).is_some() || self.shm.common.in_flight().may_pass_file();
        if may_send { Ok(None) } else { Err(Error::FULL) }
    }

    fn locate_payload(
        &mut self,
        payload: &Payload,
        _: Option<&MrRef>,
        _: u8,
    ) -> Result<PayloadAddress> {
        let chunk = payload.buf().chunk();
        let known_index = self.index_of(chunk);
        let index = match known_index {
            Some(index) => index,
            None => self.export_chunk(payload.buf())?,
        };
        self.use_count += 1;
        self.exported[index].last_use = self.use_count;
        let address = payload.address() - chunk.pages().address();
        Ok(PayloadAddress { address, key: index as u32, is_new_chunk: known_index.is_none() })
    }

    fn finish(&mut self, writer: &mut Writer, ring: &mut SendRing) {
        writer.terminate(&ring.headers(), Kind::Finish);
        self.publish_urgent(u64::MAX);
    }
}

impl Sleeper for ShmSend {
    fn arm(&mut self, wake_on: WakeOn) {
        bell(Half::Send).arm(&self.lane.words, Sleep::Blocked, wake_on);
    }

    fn park(&mut self, wake_on: WakeOn, parking: &mut Parking<'_>) {
        // Drain earlier wake-up bytes, so that the socket is readable only for a new one.
        match self.lane.socket.receive_bytes(&mut [0; 64]) {
            Ok(1..) | Err(Errno::AGAIN) => {}
            _ => self.shm.fail_peer_lost(),
        }
        bell(Half::Send).arm(&self.lane.words, Sleep::Polling, wake_on);
        parking.fds.add(self.lane.socket.clone(), READABLE);
        // After a failure on this end, `Shm::shut_down` makes this socket report a hang-up.
        parking.fds.add(self.shm.incoming.socket.clone(), HUNG_UP);
    }

    fn waker(&self) -> Option<Waker> {
        Some(self.lane.local_waker(Half::Send))
    }

    fn disarm(&mut self) {
        bell(Half::Send).disarm(&self.lane.words);
    }

    fn block(&mut self, wake_on: WakeOn, deadline: Option<Instant>) {
        self.lane.block(Half::Send, wake_on, deadline);
    }
}
