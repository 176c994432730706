//! Memory for big messages, which peers and devices can reach without a copy.

mod buf;
mod chunk;
mod domain;
mod shelves;
#[cfg(feature = "tokio")]
mod stock;

use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

pub(crate) use buf::Payload;
pub use buf::{Buf, SharedBuf};
pub(crate) use chunk::Chunk;
pub(crate) use domain::{Membership, Pin, may_free_locked_memory};
pub(crate) use shelves::BLOCK_ALIGN;
use shelves::{Block, Class, Shelves};

use crate::error::{Error, ErrorKind, Result};
use crate::os::lock;
use crate::os::process::Birth;
use crate::os::region::Region;
use crate::patience::Patience;
use crate::stats::PoolStats;

/// Room for the largest default message being filled, one in flight and one held by the peer.
pub(crate) const DEFAULT_LIMIT: usize = 4 << 30;

/// How long `alloc` waits for buffers that a shared-memory peer has received. Beyond that the peer is
/// keeping them, and may itself be waiting for the next message.
const KEPT_AFTER: Duration = Duration::from_secs(1);

/// How far away the furthest buffer on loan is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lent {
    Nothing,
    /// The peer's application has it.
    Received,
    OnItsWay,
}

/// A connection, as its pool sees it.
pub(crate) trait Borrower: Send + Sync {
    /// Takes back the buffers that the peer is done with, and tells of the rest.
    fn reclaim(&self) -> Lent;
}

/// Buffers that can be sent without a copy. Clones name the same pool.
///
/// A pool takes memory from the system in growing chunks, up to its limit, and registers a chunk with
/// an RDMA device when it is first used there. After that, allocating and freeing make no system
/// call.
///
/// **A pool is a trust domain.** Each connection has a private one unless it is given one with
/// [`Config::pool`](crate::Config::pool). A peer can read all of its connection's pool, so peers
/// that share one must trust each other.
///
/// ```
/// use ringway::{Config, Connection, Pool};
///
/// let pool = Pool::new();
/// let (mut a, mut b) = Connection::pair_with("shm://", &Config::default().pool(&pool))?;
/// let mut buf = pool.alloc(1 << 20)?;
/// buf.fill(7);
/// a.send_buf(buf)?;
/// assert_eq!(b.recv()?.unwrap()[12345], 7);
/// assert_eq!(a.stats().copies + b.stats().copies, 0);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Inner>);

struct Inner {
    shelves: Mutex<Shelves>,
    limit: usize,
    /// Whether chunks are files that a shared-memory peer can map.
    shareable: bool,
    borrowers: Mutex<Vec<Weak<dyn Borrower>>>,
    domains: Mutex<Vec<Arc<domain::Domain>>>,
    registrations: AtomicU64,
    /// Held while a chunk is made ahead of need, so that all who ask meanwhile share that chunk.
    #[cfg(feature = "tokio")]
    stocking: Mutex<()>,
    birth: Birth,
}

impl Pool {
    /// An empty pool that may grow to 4 GiB.
    pub fn new() -> Self {
        Self::with_limit(DEFAULT_LIMIT)
    }

    /// An empty pool that may grow to `bytes`.
    pub fn with_limit(bytes: usize) -> Self {
        Self::build(bytes, true)
    }

    pub(crate) fn build(limit: usize, shareable: bool) -> Self {
        Self(Arc::new(Inner {
            shelves: Mutex::default(),
            limit,
            shareable,
            borrowers: Mutex::default(),
            domains: Mutex::default(),
            registrations: AtomicU64::new(0),
            #[cfg(feature = "tokio")]
            stocking: Mutex::default(),
            birth: Birth::here(),
        }))
    }

    /// A buffer of `len` bytes, aligned to 64. It holds zeros, or whatever it held before.
    ///
    /// At the pool's limit this blocks while buffers are in flight, since they will come back. One
    /// that a shared-memory peer has kept for a second no longer counts as in flight.
    ///
    /// # Errors
    /// [`PoolExhausted`](ErrorKind::PoolExhausted) at the limit with nothing in flight;
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) if the system has no memory.
    #[inline(always)]
    pub fn alloc(&self, len: usize) -> Result<Buf> {
        self.alloc_within(len, Patience::Forever)
    }

    /// Like [`alloc`](Self::alloc), but never waits for buffers in flight.
    ///
    /// # Errors
    /// As for `alloc`, with [`PoolExhausted`](ErrorKind::PoolExhausted) in place of waiting.
    #[inline(always)]
    pub fn try_alloc(&self, len: usize) -> Result<Buf> {
        self.alloc_within(len, Patience::None)
    }

    /// Like [`alloc`](Self::alloc), but waits for at most `timeout`.
    ///
    /// # Errors
    /// As for `alloc`, and [`TimedOut`](ErrorKind::TimedOut).
    pub fn alloc_timeout(&self, len: usize, timeout: Duration) -> Result<Buf> {
        self.alloc_within(len, Patience::For(timeout))
    }

    /// Takes in memory that the application owns, as a buffer of this pool. It does not count
    /// against the limit. RDMA and TCP send from it and land in it directly; shared memory makes one
    /// counted copy.
    ///
    /// `owner` is dropped, on any thread, once neither the buffer nor a device can touch the memory.
    /// Its drop must not call into a connection.
    ///
    /// # Safety
    /// Until `owner` is dropped, `memory` must stay valid, initialised and writable, and be accessed
    /// only through the returned buffer.
    ///
    /// ```
    /// let pool = ringway::Pool::new();
    /// let mut tensor = vec![1u8; 1 << 16];
    /// let memory = std::ptr::NonNull::from(tensor.as_mut_slice());
    /// // SAFETY: the vector owns the memory, and is given away with it.
    /// let buf = unsafe { pool.register(memory, tensor) };
    /// assert_eq!(buf.len(), 1 << 16);
    /// ```
    pub unsafe fn register(&self, memory: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Buf {
        // SAFETY: the caller promises what `adopt` asks for.
        let region = unsafe { Region::adopt(memory, Box::new(owner)) };
        self.whole(Chunk::new(region, None), memory.len())
    }

    /// Gives chunks in which no buffer is in use back to the system.
    pub fn trim(&self) {
        if self.0.birth.is_here() {
            self.reclaim();
            let idle = lock(&self.0.shelves).remove_idle();
            drop(idle);
        }
    }

    /// The most memory that the pool takes, in bytes.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    /// Takes back the buffers that peers are done with, and reports the pool's state.
    pub fn stats(&self) -> PoolStats {
        if !self.0.birth.is_here() {
            return PoolStats::default();
        }
        self.reclaim();
        let shelves = lock(&self.0.shelves);
        PoolStats {
            reserved_bytes: shelves.reserved as u64,
            used_bytes: shelves.used as u64,
            growths: shelves.growths,
            registrations: self.0.registrations.load(Ordering::Relaxed),
        }
    }

    #[inline(always)]
    pub(crate) fn alloc_within(&self, len: usize, patience: Patience) -> Result<Buf> {
        self.0.birth.check()?;
        let class = Class::of(len);
        if let Some(block) = lock(&self.0.shelves).take_exact(class) {
            return Ok(Buf::new(self.clone(), block, len));
        }
        self.find(class, len, patience).map(|block| Buf::new(self.clone(), block, len))
    }

    /// A buffer for a message that is arriving. Receiving never waits for pool memory, so at the
    /// limit the buffer lies outside the pool, and is freed when it is dropped.
    pub(crate) fn landing(&self, len: usize) -> Result<Buf> {
        self.try_alloc(len).or_else(|_| Ok(self.whole(Chunk::allocate(len.max(1), false)?, len)))
    }

    /// A buffer outside the limit that a shared-memory peer can map. What that peer keeps must not
    /// stop its sender, and the allowance bounds how many of these there can be.
    pub(crate) fn beyond_limit(&self, len: usize) -> Result<Buf> {
        Ok(self.whole(Chunk::allocate(len.max(1), true)?, len))
    }

    fn whole(&self, chunk: Arc<Chunk>, len: usize) -> Buf {
        Buf::new(self.clone(), Block { pages: chunk.pages().clone(), chunk, class: None }, len)
    }

    #[inline(never)]
    fn find(&self, class: Class, len: usize, mut patience: Patience) -> Result<Block> {
        if let Some(larger) = lock(&self.0.shelves).take(class) {
            return Ok(larger);
        }
        let (mut since, mut all_received) = (None, None);
        loop {
            // Before growing: what comes back is warm, and keeps memory flat.
            let lent = self.reclaim();
            if let Some(block) = self.take_or_grow(class)? {
                return Ok(block);
            }
            all_received =
                (lent == Lent::Received).then(|| all_received.unwrap_or_else(Instant::now));
            let in_flight =
                lent != Lent::Nothing && all_received.is_none_or(|at| at.elapsed() < KEPT_AFTER);
            if !in_flight || class.size() > self.0.limit || patience == Patience::None {
                return Err(self.exhausted(len));
            }
            if !patience.nap(*since.get_or_insert_with(Instant::now)) {
                return Err(Error::TIMED_OUT);
            }
        }
    }

    fn take_or_grow(&self, class: Class) -> Result<Option<Block>> {
        let mut shelves = lock(&self.0.shelves);
        if let Some(block) = shelves.take(class) {
            return Ok(Some(block));
        }
        let short = class.size() > self.0.limit - shelves.reserved;
        let idle =
            if short && class.size() <= self.0.limit { shelves.remove_idle() } else { vec![] };
        let count = shelves.next_count(class, self.0.limit - shelves.reserved);
        let spare = if count == 0 { shelves.take_any(class) } else { None };
        let bytes = count * class.size();
        shelves.reserved += bytes;
        // Mapping a gigabyte takes long, and other threads may be freeing.
        drop(shelves);
        drop(idle);
        if count == 0 {
            return Ok(spare);
        }
        let chunk = Chunk::allocate(bytes, self.0.shareable);
        let mut shelves = lock(&self.0.shelves);
        let chunk = chunk.inspect_err(|_| shelves.reserved -= bytes)?;
        shelves.stock(class, chunk, count);
        Ok(shelves.take(class))
    }

    #[cold]
    fn exhausted(&self, len: usize) -> Error {
        let (used, limit) = (lock(&self.0.shelves).used, self.0.limit);
        let text = format!(
            "the pool has no room for {len} bytes: {used} of its limit of {limit} are in use; drop \
             some buffers, or raise the limit with Pool::with_limit or Config::pool_limit"
        );
        Error::new(ErrorKind::PoolExhausted, text)
    }

    /// Asks every connection for its buffers, and tells of the rest.
    fn reclaim(&self) -> Lent {
        let (mut lent, mut index) = (Lent::Nothing, 0);
        loop {
            // The list is unlocked during the call, which drops buffers and maybe a connection.
            let Some(borrower) = lock(&self.0.borrowers).get(index).map(Weak::upgrade) else {
                return lent;
            };
            lent = lent.max(borrower.map_or(Lent::Nothing, |borrower| borrower.reclaim()));
            index += 1;
        }
    }

    pub(crate) fn add_borrower(&self, borrower: Weak<dyn Borrower>) {
        let mut borrowers = lock(&self.0.borrowers);
        // Entries never move, so a sweep that is under way misses none.
        match borrowers.iter_mut().find(|known| known.strong_count() == 0) {
            Some(vacant) => *vacant = borrower,
            None => borrowers.push(borrower),
        }
    }

    pub(crate) fn birth(&self) -> Birth {
        self.0.birth
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new()
    }
}

/// Two handles are equal if they name the same pool.
impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("limit", &self.0.limit).finish_non_exhaustive()
    }
}
