//! The receiving half: frames are read in the shared ring, and big payloads in the sender's pages.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use ringway_ring::{Half, Kind, Look, Memory, Reader, Sleep, Wish};
use rustix::io::Errno;

use super::lane::{self, Lane, bell};
use super::{CHUNK_TABLE, Shm};
use crate::error::{Error, Result};
use crate::link::{Fetched, Inlet, Refill, Sleeper};
use crate::os::pages::Pages;
use crate::os::poll::{READABLE, WaitSet};
use crate::os::process::Birth;
use crate::os::region::{Region, Writers};
use crate::os::socket::Stream;
use crate::os::unix::PeerFd;
use crate::pool::{BLOCK_ALIGN, Buf};
use crate::wire::descriptor::Descriptor;

/// The most of one peer's pool that is mapped at once. Sparse files cost a peer nothing, and this
/// keeps it to a 512th of our address space.
const MAX_MAPPED: usize = 256 << 30;
/// `Held::total` has the bytes above this many bits, and the count below.
const COUNT_BITS: u32 = 16;

/// What the application holds of the sender's pool. It keeps the lane's socket open.
struct Held {
    lane: Lane,
    total: AtomicU64,
    allowance: usize,
    birth: Birth,
}

/// A payload in the sender's pages. Dropping it gives the buffer back.
pub(crate) struct Lease {
    pages: Pages,
    slot: u8,
    held: Arc<Held>,
}

impl Lease {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.pages.lend(0..self.pages.len())
    }

    /// Whether the application holds half of what the sender may lend, besides this one.
    pub(crate) fn is_excess(&self) -> bool {
        let others = self.held.total.load(Ordering::Relaxed) - self.weight();
        (others >> COUNT_BITS) as usize >= self.held.allowance / 2
            || (others % (1 << COUNT_BITS)) as usize >= Descriptor::SLOTS / 2
    }

    fn weight(&self) -> u64 {
        (self.pages.len() as u64) << COUNT_BITS | 1
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Held { lane, total, birth, .. } = &*self.held;
        if birth.is_here() {
            total.fetch_sub(self.weight(), Ordering::Relaxed);
            // Pairs with the acquire load in `Shm::reclaim`.
            lane.words.word(lane::RELEASED).fetch_xor(1 << self.slot, Ordering::Release);
            lane.ring(Half::Send, true);
        }
    }
}

pub(super) struct ShmInlet {
    shm: Arc<Shm>,
    ring: Pages,
    /// The position of offset 0 in this lap.
    lap: u64,
    held: Arc<Held>,
    chunks: Vec<Pages>,
    /// Chunks that have come over the socket ahead of their descriptors.
    files: VecDeque<PeerFd>,
    received: u64,
    /// Why the socket can give no more chunks, if that is not the peer's hang-up.
    broken: Option<Error>,
}

impl ShmInlet {
    pub(super) fn new(shm: Arc<Shm>, ring: Pages) -> Self {
        let (lane, birth) = (shm.incoming.clone(), shm.common.birth);
        let allowance = shm.common.terms.allowance;
        let held = Arc::new(Held { lane, total: AtomicU64::new(0), allowance, birth });
        let (chunks, files) = Default::default();
        Self { shm, ring, lap: 0, held, chunks, files, received: 0, broken: None }
    }

    fn lane(&self) -> &Lane {
        &self.held.lane
    }

    /// Frees the ring before `offset`, and reads on from there.
    fn give_back(&self, reader: &mut Reader, offset: usize) -> Refill {
        // Pairs with the acquire load in `ShmOutlet::make_room`.
        self.lane().words.store(lane::CURSOR, self.lap + offset as u64, Ordering::Release);
        self.lane().ring(Half::Send, true);
        // A reader that stays away withholds this much and its last frame. With the longest frame and
        // the skip before it, a quarter of the ring each, that must leave the writer room.
        reader.open(offset..self.ring.len(), self.ring.len() / 8);
        Refill::Again
    }

    /// Takes bell strokes and at most one chunk from the socket. Returns whether there may be more.
    fn read_socket(&mut self) -> bool {
        let (mut strokes, files) = ([0; 64], self.files.len());
        let error = match self.held.lane.socket.receive(&mut strokes, &mut self.files) {
            _ if self.files.len() > Descriptor::SLOTS => Error::protocol("too many descriptors"),
            Ok(0) | Err(Errno::CONNRESET) => {
                self.shm.lose_peer();
                return false;
            }
            Ok(len) => return len == strokes.len() || self.files.len() > files,
            Err(Errno::AGAIN) => return false,
            Err(Errno::PROTO) => Error::protocol("too many descriptors"),
            Err(cause) => Error::os("receive the peer's pool memory", cause),
        };
        self.broken = Some(self.shm.common.fail(error));
        false
    }

    #[cold]
    fn map_chunk(&mut self, index: usize) -> Result<()> {
        // The chunk was sent before its descriptor, behind a bounded number of strokes.
        for _ in 0..Descriptor::SLOTS {
            if !self.files.is_empty() || self.broken.is_some() || !self.read_socket() {
                break;
            }
        }
        // After a chunk is lost, those behind it would be taken for the wrong ones.
        self.broken.clone().map_or(Ok(()), Err)?;
        let file =
            self.files.pop_front().filter(|_| index <= self.chunks.len() && index < CHUNK_TABLE);
        let file = file.ok_or_else(|| Error::protocol("a descriptor without its memory"))?;
        let others = self.chunks.iter().enumerate().filter(|(other, _)| *other != index);
        let room = MAX_MAPPED - others.map(|(_, chunk)| chunk.len()).sum::<usize>();
        let chunk = Pages::new(Region::of_peer(file.as_fd(), 1..=room, Writers::Owner)?);
        match self.chunks.get_mut(index) {
            Some(old) => *old = chunk,
            None => self.chunks.push(chunk),
        }
        Ok(())
    }
}

impl Inlet for ShmInlet {
    fn refill(&mut self, reader: &mut Reader, found: Look) -> Result<Refill> {
        match found {
            Look::Blank => match self.shm.common.fault() {
                None => Ok(Refill::Empty),
                // The peer may have written more between that look and its end.
                Some(fault) if reader.is_blank(&self.ring) => Err(fault.clone()),
                Some(_) => Ok(Refill::Again),
            },
            Look::Pause if reader.offset() < self.ring.len() => {
                Ok(self.give_back(reader, reader.offset()))
            }
            // A pad at the start would send us round for ever.
            Look::Frame(Kind::Pad, _) if reader.offset() > 0 => {
                self.lap += self.ring.len() as u64;
                Ok(self.give_back(reader, 0))
            }
            Look::Frame(Kind::Finish, _) => Ok(Refill::Finished),
            _ => Err(Error::protocol("a malformed frame")),
        }
    }

    fn fetch(
        &mut self,
        _: &mut Reader,
        descriptor: &Descriptor,
        into: &mut Option<Buf>,
    ) -> Result<Option<Fetched>> {
        // Both lines are needed soon if this is a conversation, and their misses can overlap.
        self.lane().words.prepare_to_write(lane::RECEIVED);
        self.shm.outgoing.words.prepare_to_read(lane::RELEASED);
        let (index, start) = (descriptor.place.key as usize, descriptor.place.address as usize);
        if descriptor.place.new_chunk {
            self.map_chunk(index)?;
        }
        let range = start..start + descriptor.len;
        let chunk = self.chunks.get(index).filter(|chunk| range.end <= chunk.len());
        let Some(chunk) = chunk.filter(|_| start % BLOCK_ALIGN == 0) else {
            return Err(Error::protocol("a descriptor outside its memory"));
        };
        let copy = into.is_some() || self.shm.common.untrusted;
        let lease =
            Lease { pages: chunk.part(range), slot: descriptor.slot, held: self.held.clone() };
        self.held.total.fetch_add(lease.weight(), Ordering::Relaxed);
        let fetched = if copy {
            let mut buf = match into.take() {
                Some(buf) => buf,
                None => self.shm.common.pool.landing(descriptor.len)?,
            };
            lease.pages.copy_out(0, &mut buf);
            drop(lease);
            Fetched::Landed(buf, true)
        } else {
            Fetched::Lent(lease)
        };
        self.received += 1;
        self.lane().words.store(lane::RECEIVED, self.received, Ordering::Relaxed);
        self.lane().ring(Half::Send, true);
        Ok(Some(fetched))
    }

    fn is_pressing(&mut self, reader: &mut Reader) -> Result<bool> {
        // Pairs with the release store in `ShmOutlet::press`.
        let pressing = self.lane().words.load(lane::PRESSING, Ordering::Acquire);
        Ok(pressing > self.lap + reader.offset() as u64)
    }

    fn stop(&mut self) {
        // Pairs with the acquire load in `Shm::note_stop`, and publishes the last `RECEIVED`.
        self.lane().words.store(lane::STOPPED, 1, Ordering::Release);
        self.lane().ring(Half::Send, true);
    }
}

impl Sleeper for ShmInlet {
    fn arm(&mut self, sleep: Sleep, wish: Wish) {
        if sleep == Sleep::Polling {
            // Bounded, or a peer that floods the socket would hold this thread.
            let _ = (0..=Descriptor::SLOTS).all(|_| self.broken.is_none() && self.read_socket());
        }
        bell(Half::Receive).arm(&self.lane().words, sleep, wish);
    }

    fn disarm(&mut self) {
        bell(Half::Receive).disarm(&self.lane().words);
    }

    fn watch(&self, waits: &mut WaitSet) {
        waits.add(self.lane().socket.clone(), READABLE);
    }

    fn block(&mut self, wish: Wish, deadline: Option<Instant>) {
        self.lane().block(Half::Receive, wish, deadline);
    }
}
