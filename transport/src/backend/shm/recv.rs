//! The receiving half: frames are read in the shared ring, and big payloads in the sender's pages.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ringway_ring::{Half, Kind, Look, Memory, Reader, Sleep, WakeOn};
use rustix::io::Errno;

use super::driver::Shm;
use super::imports::Imports;
use super::lane::{self, CHUNK_TABLE, Lane, bell};
use super::peer_buf::{PeerBuf, PeerBufs};
use crate::backend::{Fetched, RecvBackend, Refill, Sleeper};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::{BLOCK_ALIGN, Buf, retry_on_fd_shortage, retry_on_memory_shortage};
use crate::sys::linux::descriptors::refill_spares;
use crate::sys::linux::mapping::{Mapping, Writers, is_sparse};
use crate::sys::linux::pages::{PeerPages, RecvRing, WeakPeerPages};
use crate::sys::linux::poll::{READABLE, WaitSet};
use crate::sys::linux::socket::Stream;
use crate::sys::linux::unix::PeerFd;
use crate::wire::descriptor::Descriptor;

/// The most of one peer's pool that is mapped at once. Sparse files cost a peer nothing, and this
/// keeps it to a 512th of our address space.
const MAX_MAPPED: usize = 256 << 30;
/// How many allowances of an untrusted peer's chunks may stay resident here. A private pool is smaller.
const RESIDENT_ALLOWANCES: usize = 4;
/// What the kernel may map around the ends of a range that is read: 64 KiB each.
const FAULT_AROUND: usize = 128 << 10;

pub(super) struct ShmRecv {
    shm: Arc<Shm>,
    lane: Lane,
    /// The position of offset 0 in this lap.
    lap: u64,
    leases: Arc<PeerBufs>,
    imports: Arc<Imports>,
    /// The same chunks by index, to be reached without the lock of `imports`.
    chunks: Vec<WeakPeerPages>,
    /// Chunks that have come over the socket ahead of their descriptors.
    ahead: VecDeque<PeerPages>,
    /// Files that come after those, and that there was no room to map.
    files: VecDeque<PeerFd>,
    received: u64,
    /// For an untrusted peer, the bytes of its chunks that may have become resident.
    touched: usize,
    /// Why the socket can give no more chunks, if that is not the peer's hang-up.
    broken: Option<Error>,
}

impl ShmRecv {
    pub(super) fn new(shm: Arc<Shm>) -> Self {
        let lane = shm.incoming.clone();
        let imports = Imports::new(shm.releases_chunks().then(|| lane.words.clone()));
        shm.common.pool.add_imports(Arc::<Imports>::downgrade(&imports));
        Self {
            leases: PeerBufs::new(&shm.incoming, &shm.common.params, shm.common.fork_generation),
            imports,
            shm,
            lane,
            lap: 0,
            chunks: Vec::new(),
            ahead: VecDeque::new(),
            files: VecDeque::new(),
            received: 0,
            touched: 0,
            broken: None,
        }
    }

    /// Frees the ring before `offset`, and reads on from there.
    fn give_back(&self, reader: &mut Reader, ring: &RecvRing, offset: usize) -> Refill {
        // Pairs with the acquire load in `ShmSend::make_room`.
        self.lane.words.store(lane::CURSOR, self.lap + offset as u64, Ordering::Release);
        self.lane.ring(Half::Send, true);
        // A reader that stays away withholds this much and its last frame. With the longest frame and
        // the skip before it, a quarter of the ring each, that must leave the writer room.
        reader.open(offset..ring.len(), ring.len() / 8);
        Refill::Again
    }

    /// Takes bell strokes and at most one chunk from the socket. Returns whether there may be more.
    /// After `ResourceLimit` it can be called again. Any other error is final.
    fn read_socket(&mut self) -> Result<bool> {
        // After a chunk is lost, those behind it would be taken for the wrong ones.
        self.broken.clone().map_or(Ok(()), Err)?;
        let mut more = Ok(true);
        if self.files.is_empty() {
            more = retry_on_fd_shortage(|| self.receive());
        }
        if more.is_ok() && !self.files.is_empty() {
            more = self.map_file().map(|()| true);
        }
        more.inspect_err(|error| {
            if error.kind() != ErrorKind::ResourceLimit {
                self.broken = Some(error.clone());
            }
        })
    }

    fn receive(&mut self) -> Result<bool> {
        let mut strokes = [0; 64];
        match self.lane.socket.receive(&mut strokes, &mut self.files) {
            Ok(0) | Err(Errno::CONNRESET) => {
                self.shm.fail_peer_lost();
                Ok(false)
            }
            Ok(len) => Ok(len == strokes.len()),
            Err(Errno::AGAIN) => Ok(false),
            Err(Errno::PROTO) => Err(Error::protocol("too many descriptors")),
            Err(cause) => Err(Error::os("receive the peer's pool memory", cause)),
        }
    }

    /// Maps the oldest file and closes it, so that a chunk holds no descriptor here.
    #[cold]
    fn map_file(&mut self) -> Result<()> {
        if self.ahead.len() + self.files.len() > Descriptor::SLOTS {
            return Err(Error::protocol("too many descriptors"));
        }
        let mapped = self.imports.bytes() + self.ahead.iter().map(PeerPages::len).sum::<usize>();
        let file = self.files[0].as_fd();
        let chunk = retry_on_memory_shortage(|| {
            Mapping::of_peer(file, 1..=MAX_MAPPED - mapped, Writers::Owner)
        })?;
        if self.shm.common.is_untrusted && is_sparse(file)? {
            return Err(Error::protocol("shared memory that it has not allocated"));
        }
        self.ahead.push_back(PeerPages::new(chunk));
        self.files.pop_front();
        refill_spares();
        Ok(())
    }

    #[cold]
    fn import(&mut self, index: usize) -> Result<()> {
        let missing = || Error::protocol("a descriptor without its memory");
        if index > self.chunks.len() || index >= CHUNK_TABLE {
            return Err(missing());
        }
        self.imports.vacate(index);
        // The chunk was sent before its descriptor, behind a bounded number of strokes.
        for _ in 0..Descriptor::SLOTS {
            if !self.ahead.is_empty() || !self.read_socket()? {
                break;
            }
        }
        let chunk = self.ahead.pop_front().ok_or_else(missing)?;
        match self.chunks.get_mut(index) {
            Some(old) => *old = chunk.downgrade(),
            None => self.chunks.push(chunk.downgrade()),
        }
        self.imports.insert(index, chunk);
        Ok(())
    }

    fn copy(&mut self, lease: PeerBuf, buf: &mut Buf) {
        lease.copy_to(buf);
        drop(lease);
        if !self.shm.common.is_untrusted {
            return;
        }
        let bound = RESIDENT_ALLOWANCES * self.shm.common.params.max_in_flight;
        self.touched += buf.len() + FAULT_AROUND;
        if self.touched > bound {
            self.touched = 0;
            if self.imports.bytes() > bound {
                self.imports.evict();
            }
        }
    }

    /// No descriptor will be read any more.
    fn unmap_all(&mut self) {
        self.imports.clear();
        self.ahead.clear();
        self.files.clear();
    }
}

impl Drop for ShmRecv {
    fn drop(&mut self) {
        self.leases.announce_kept();
    }
}

impl RecvBackend for ShmRecv {
    fn refill(&mut self, reader: &mut Reader, ring: &mut RecvRing, found: Look) -> Result<Refill> {
        match found {
            Look::Blank => match self.shm.common.fault() {
                None => Ok(Refill::Empty),
                // The peer may have written more between that look and its end.
                Some(fault) if reader.is_blank(ring) => {
                    let fault = fault.clone();
                    self.unmap_all();
                    Err(fault)
                }
                Some(_) => Ok(Refill::Again),
            },
            Look::Pause if reader.offset() < ring.len() => {
                Ok(self.give_back(reader, ring, reader.offset()))
            }
            // A pad at the start would send us round for ever.
            Look::Frame(Kind::Pad, _) if reader.offset() > 0 => {
                self.lap += ring.len() as u64;
                Ok(self.give_back(reader, ring, 0))
            }
            Look::Frame(Kind::Finish, _) => {
                self.unmap_all();
                Ok(Refill::Finished)
            }
            _ => Err(Error::protocol("a malformed frame")),
        }
    }

    fn fetch(
        &mut self,
        _: &mut Reader,
        _: &mut RecvRing,
        descriptor: &Descriptor,
        into: &mut Option<Buf>,
    ) -> Result<Option<Fetched>> {
        // Both lines are needed soon if this is a conversation, and their misses can overlap.
        self.lane.words.pages().prepare_to_write(lane::RECEIVED);
        self.shm.outgoing.words.pages().prepare_to_read(lane::RELEASED);
        let (index, start) =
            (descriptor.location.key as usize, descriptor.location.address as usize);
        // All that a shortage can fail comes before anything is consumed.
        let copies = self.shm.common.is_untrusted && into.is_none();
        let landing =
            copies.then(|| self.shm.common.pool.alloc_for_recv(descriptor.len)).transpose()?;
        if descriptor.location.is_new_chunk {
            self.import(index)?;
        }
        let pages =
            self.chunks.get(index).and_then(|chunk| chunk.part(start..start + descriptor.len));
        let Some(pages) = pages.filter(|_| start % BLOCK_ALIGN == 0) else {
            return Err(Error::protocol("a descriptor outside its memory"));
        };
        let lease = self.leases.lease(pages, descriptor.slot);
        let fetched = match into.take().or(landing) {
            Some(mut buf) => {
                self.copy(lease, &mut buf);
                Fetched::Owned { buf, is_copied: true }
            }
            None => Fetched::Peer(lease),
        };
        self.received += 1;
        self.lane.words.store(lane::RECEIVED, self.received, Ordering::Relaxed);
        self.lane.ring(Half::Send, true);
        Ok(Some(fetched))
    }

    fn has_urgent(&mut self, reader: &mut Reader, _: &mut RecvRing) -> Result<bool> {
        // Pairs with the release store in `ShmSend::press`.
        let pressing = self.lane.words.load(lane::PRESSING, Ordering::Acquire);
        Ok(pressing > self.lap + reader.offset() as u64)
    }

    fn stop(&mut self) {
        // Pairs with the acquire load in `Shm::note_stop`, and publishes the last `RECEIVED`.
        self.lane.words.store(lane::STOPPED, 1, Ordering::Release);
        self.lane.ring(Half::Send, true);
        self.unmap_all();
    }
}

impl Sleeper for ShmRecv {
    fn arm(&mut self, sleep: Sleep, wake_on: WakeOn) {
        if sleep == Sleep::Polling {
            // Bounded, or a peer that floods the socket would hold this thread.
            for _ in 0..=Descriptor::SLOTS {
                match self.read_socket() {
                    Ok(true) => continue,
                    Ok(false) => {}
                    // The receive call that needs this chunk meets the shortage again, and reports it.
                    Err(error) if error.kind() == ErrorKind::ResourceLimit => {}
                    Err(error) => _ = self.shm.common.fail(error),
                }
                break;
            }
        }
        bell(Half::Receive).arm(&self.lane.words, sleep, wake_on);
    }

    fn disarm(&mut self) {
        bell(Half::Receive).disarm(&self.lane.words);
    }

    fn add_wait_fds(&self, waits: &mut WaitSet) {
        waits.add(self.lane.socket.clone(), READABLE);
    }

    fn block(&mut self, wake_on: WakeOn, deadline: Option<Instant>) {
        self.lane.block(Half::Receive, wake_on, deadline);
    }
}
