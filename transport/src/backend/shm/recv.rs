//! The receiving half: frames are read in the shared ring, and large payloads in the sender's
//! pages.
//!
//! Invariant: chunks' files arrive on the socket in the order of the descriptors that first name
//! them.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Instant;

use ringway_ring::{Half, Kind, Look, Memory, Reader, Sleep, WakeOn};
use rustix::io::Errno;

use super::driver::Shm;
use super::imports::Imports;
use super::lane::{self, Lane, MAX_CHUNKS, bell};
use super::peer_buf::{PeerBuf, PeerBufs};
use crate::backend::{Fetched, Parking, RecvBackend, Refill, Sleeper};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::{BLOCK_ALIGN, Buf, retry_on_fd_shortage, retry_on_memory_shortage};
use crate::sys::linux::descriptors::refill_spares;
use crate::sys::linux::mapping::{Mapping, Writers, is_sparse};
use crate::sys::linux::pages::{PeerPages, RecvRing, WeakPeerPages};
use crate::sys::linux::poll::READABLE;
use crate::sys::linux::socket::Stream;
use crate::sys::linux::unix::PeerFd;
use crate::sys::lock;
use crate::wire::descriptor::Descriptor;
use crate::wire::features::Features;

/// The most bytes of one peer's pool that are mapped at once. Sparse files cost a peer nothing, and
/// this limit keeps a peer to a 512th of our address space.
const MAX_MAPPED: usize = 256 << 30;
/// An untrusted peer's chunks may stay resident here up to this many times `max_in_flight`. A
/// private pool is smaller than that.
const RESIDENT_FACTOR: usize = 4;
/// The bytes that the kernel may map around a range that is read: 64 KiB at each end.
const FAULT_AROUND: usize = 128 << 10;

pub(super) struct ShmRecv {
    shm: Arc<Shm>,
    lane: Lane,
    /// The position of offset 0 in this lap.
    lap_start: u64,
    peer_bufs: Arc<PeerBufs>,
    imports: Arc<Imports>,
    /// The chunks of `imports` by index, so that `fetch` needs no lock.
    chunks: Vec<WeakPeerPages>,
    /// Chunks that have come over the socket ahead of their descriptors.
    early_chunks: VecDeque<PeerPages>,
    /// Files that arrived after `early_chunks`, and that there has been no room to map.
    unmapped_files: VecDeque<PeerFd>,
    /// What this end last stored in `lane::RECEIVED`.
    received: u64,
    /// For an untrusted peer, the bytes of its chunks that may have become resident.
    touched_bytes: usize,
    /// Why the socket can give no more chunks, if that is not the peer's hang-up.
    socket_error: Option<Error>,
}

impl ShmRecv {
    pub(super) fn new(shm: Arc<Shm>) -> Self {
        let lane = shm.incoming.clone();
        let imports = Imports::new(shm.releases_chunks().then(|| lane.words.clone()));
        shm.common.pool.add_imports(Arc::<Imports>::downgrade(&imports));
        Self {
            peer_bufs: PeerBufs::new(&shm.incoming, &shm.common.params, shm.common.fork_generation),
            imports,
            shm,
            lane,
            lap_start: 0,
            chunks: Vec::new(),
            early_chunks: VecDeque::new(),
            unmapped_files: VecDeque::new(),
            received: 0,
            touched_bytes: 0,
            socket_error: None,
        }
    }

    /// Releases the ring before `offset` to the sender, and continues reading at `offset`.
    fn release_ring_space(&self, reader: &mut Reader, ring: &RecvRing, offset: usize) -> Refill {
        // Pairs with the acquire load in `ShmSend::make_room`.
        self.lane.words.store(lane::CURSOR, self.lap_start + offset as u64, Ordering::Release);
        self.lane.wake_sender();
        // A reader that stops calling withholds at most this stride and its last frame. The writer
        // must still have room for the longest frame and the padding before it, which take a
        // quarter of the ring each.
        reader.open(offset..ring.len(), ring.len() / 8);
        Refill::Again
    }

    /// Reads wake-up bytes and at most one chunk from the socket. Returns whether there may be
    /// more. After `ResourceLimit` the call can be repeated. Any other error is final.
    fn read_socket(&mut self) -> Result<bool> {
        // After a chunk is lost, later chunks would be matched with the wrong descriptors.
        if let Some(error) = &self.socket_error {
            return Err(error.clone());
        }
        let mut more = Ok(true);
        if self.unmapped_files.is_empty() {
            more = retry_on_fd_shortage(|| self.receive_files());
        }
        if more.is_ok() && !self.unmapped_files.is_empty() {
            more = self.map_oldest_file().map(|()| true);
        }
        if let Err(error) = &more
            && error.kind() != ErrorKind::ResourceLimit
        {
            self.socket_error = Some(error.clone());
        }
        more
    }

    /// Reads the socket once, into `unmapped_files`. Returns whether there may be more.
    fn receive_files(&mut self) -> Result<bool> {
        let mut wake_bytes = [0; 64];
        match self.lane.socket.receive(&mut wake_bytes, &mut self.unmapped_files) {
            Ok(0) | Err(Errno::CONNRESET) => {
                self.shm.fail_peer_lost();
                Ok(false)
            }
            Ok(len) => Ok(len == wake_bytes.len()),
            Err(Errno::AGAIN) => Ok(false),
            Err(Errno::PROTO) => Err(Error::protocol("too many descriptors")),
            Err(cause) => Err(Error::os("receive the peer's pool memory", cause)),
        }
    }

    /// Maps the oldest file and closes it, so that a mapped chunk costs no file descriptor here.
    #[cold]
    fn map_oldest_file(&mut self) -> Result<()> {
        if self.early_chunks.len() + self.unmapped_files.len() > Descriptor::SLOTS {
            return Err(Error::protocol("too many descriptors"));
        }
        if self.shm.common.params.features.contains(Features::ONE_SIDED)
            && !self.unmapped_files[0].is_memory_file()
            && let region_socket @ None = &mut *lock(&self.shm.region_socket)
        {
            *region_socket = self.unmapped_files.pop_front();
            return Ok(());
        }
        let mapped =
            self.imports.bytes() + self.early_chunks.iter().map(PeerPages::len).sum::<usize>();
        let file = self.unmapped_files[0].as_fd();
        let chunk = retry_on_memory_shortage(|| {
            Mapping::of_peer(file, 1..=MAX_MAPPED - mapped, Writers::Owner)
        })?;
        if self.shm.common.is_untrusted && is_sparse(file)? {
            return Err(Error::protocol("shared memory that it has not allocated"));
        }
        self.early_chunks.push_back(PeerPages::new(chunk));
        self.unmapped_files.pop_front();
        refill_spares();
        Ok(())
    }

    /// Puts the next chunk from the socket at `index`, for a descriptor that names a new chunk.
    #[cold]
    fn import(&mut self, index: usize) -> Result<()> {
        let missing = || Error::protocol("a descriptor without its memory");
        if index > self.chunks.len() || index >= MAX_CHUNKS {
            return Err(missing());
        }
        self.imports.unmap_for_reuse(index);
        // The chunk was sent before its descriptor, behind a bounded number of wake-up bytes.
        for _ in 0..Descriptor::SLOTS {
            if !self.early_chunks.is_empty() || !self.read_socket()? {
                break;
            }
        }
        let chunk = self.early_chunks.pop_front().ok_or_else(missing)?;
        match self.chunks.get_mut(index) {
            Some(old) => *old = chunk.downgrade(),
            None => self.chunks.push(chunk.downgrade()),
        }
        self.imports.insert(index, chunk);
        Ok(())
    }

    /// Copies a payload into `buf`. Also bounds how much of an untrusted peer's pool stays
    /// resident.
    fn copy_and_release(&mut self, peer_buf: PeerBuf, buf: &mut Buf) {
        peer_buf.copy_to(buf);
        drop(peer_buf);
        if !self.shm.common.is_untrusted {
            return;
        }
        let bound = RESIDENT_FACTOR * self.shm.common.params.max_in_flight;
        self.touched_bytes += buf.len() + FAULT_AROUND;
        if self.touched_bytes > bound {
            self.touched_bytes = 0;
            if self.imports.bytes() > bound {
                self.imports.evict();
            }
        }
    }

    /// Unmaps the peer's chunks, once no more descriptors will be read.
    fn unmap_all(&mut self) {
        self.imports.clear();
        self.early_chunks.clear();
        self.unmapped_files.clear();
    }
}

impl Drop for ShmRecv {
    fn drop(&mut self) {
        self.peer_bufs.announce_kept();
    }
}

impl RecvBackend for ShmRecv {
    fn refill(&mut self, reader: &mut Reader, ring: &mut RecvRing, found: Look) -> Result<Refill> {
        match found {
            Look::Blank => match self.shm.common.fault() {
                None => Ok(Refill::Empty),
                // The peer may have written more between the caller's check and the fault, so the
                // ring is checked again.
                Some(fault) if reader.is_blank(ring) => {
                    let fault = fault.clone();
                    self.unmap_all();
                    Err(fault)
                }
                Some(_) => Ok(Refill::Again),
            },
            Look::Pause if reader.offset() < ring.len() => {
                Ok(self.release_ring_space(reader, ring, reader.offset()))
            }
            // A pad at offset 0 would make the reader loop for ever.
            Look::Frame(Kind::Pad, _) if reader.offset() > 0 => {
                self.lap_start += ring.len() as u64;
                Ok(self.release_ring_space(reader, ring, 0))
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
        // In request-reply traffic both cache lines are needed soon, and their misses can overlap.
        self.lane.words.pages().prepare_to_write(lane::RECEIVED);
        self.shm.outgoing.words.pages().prepare_to_read(lane::RELEASED);
        let index = descriptor.location.key as usize;
        let start = descriptor.location.address as usize;
        // Every step that can fail with `ResourceLimit` comes before anything is consumed.
        let must_copy = self.shm.common.is_untrusted && into.is_none();
        let landing = if must_copy {
            Some(self.shm.common.pool.alloc_for_recv(descriptor.len)?)
        } else {
            None
        };
        if descriptor.location.is_new_chunk {
            self.import(index)?;
        }
        let pages =
            self.chunks.get(index).and_then(|chunk| chunk.part(start..start + descriptor.len));
        let Some(pages) = pages.filter(|_| start.is_multiple_of(BLOCK_ALIGN)) else {
            return Err(Error::protocol("a descriptor outside its memory"));
        };
        let peer_buf = self.peer_bufs.hold(pages, descriptor.slot);
        let fetched = match into.take().or(landing) {
            Some(mut buf) => {
                self.copy_and_release(peer_buf, &mut buf);
                Fetched::Owned { buf, is_copied: true }
            }
            None => Fetched::Peer(peer_buf),
        };
        self.received += 1;
        self.lane.words.store(lane::RECEIVED, self.received, Ordering::Relaxed);
        self.lane.wake_sender();
        Ok(Some(fetched))
    }

    fn has_urgent(&mut self, reader: &mut Reader, _: &mut RecvRing) -> Result<bool> {
        // Pairs with the release store in `ShmSend::publish_urgent`.
        let urgent_position = self.lane.words.load(lane::URGENT_POSITION, Ordering::Acquire);
        Ok(urgent_position > self.lap_start + reader.offset() as u64)
    }

    fn stop(&mut self) {
        // Pairs with the acquire load in `Shm::check_peer_stopped`, and publishes the last `RECEIVED`.
        self.lane.words.store(lane::STOPPED, 1, Ordering::Release);
        self.lane.wake_sender();
        self.unmap_all();
    }
}

impl Sleeper for ShmRecv {
    fn arm(&mut self, wake_on: WakeOn) {
        bell(Half::Receive).arm(&self.lane.words, Sleep::Blocked, wake_on);
    }

    fn park(&mut self, wake_on: WakeOn, parking: &mut Parking<'_>) {
        // Drain the socket, so that it is readable only for a new wake-up. The loop is bounded, or a peer
        // that floods the socket would hold this thread.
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
        bell(Half::Receive).arm(&self.lane.words, Sleep::Polling, wake_on);
        parking.fds.add(self.lane.socket.clone(), READABLE);
    }

    fn waker(&self) -> Option<Waker> {
        Some(self.lane.local_waker(Half::Receive))
    }

    fn disarm(&mut self) {
        bell(Half::Receive).disarm(&self.lane.words);
    }

    fn block(&mut self, wake_on: WakeOn, deadline: Option<Instant>) {
        self.lane.block(Half::Receive, wake_on, deadline);
    }
}
