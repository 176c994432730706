//! Finding a block when its free list is empty: by collecting returns, by growing, or by waiting.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::accounting::PendingSend;
use super::arena::Arena;
use super::block::{Block, Purpose};
use super::buf::Buf;
use super::chunk::Chunk;
use super::class::Class;
use super::state::Pool;
use super::users::InFlightState;
use super::wait::{MemorySource, MemoryWait};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::descriptors::{OPTIONAL, Permit};
use crate::sys::linux::mapping::HUGE_PAGE;
use crate::sys::lock;
use crate::timeout::Timeout;

/// Small enough that ten RDMA connections with a first chunk each fit in 8 MiB of locked memory.
const FIRST_CHUNK: usize = 128 << 10;

/// How long to wait for buffers that a shared-memory peer has received. Beyond that the peer is
/// keeping them, and may itself be waiting for the next message.
pub(crate) const PEER_HOLD_TIMEOUT: Duration = Duration::from_secs(1);

/// The length of the next chunk, for a block of `size` bytes, or 0 at the limit. The pool triples while it
/// is small and then grows by half, so its chunks are logarithmic in number. Spare room takes at most an
/// eighth of the limit at a time, since one block in use keeps its whole chunk.
fn next_chunk_len(arena: &Arena, size: usize, limit: usize) -> usize {
    let wanted = (2 * arena.used).clamp(FIRST_CHUNK, HUGE_PAGE.max(arena.used / 2)).min(limit / 8);
    (wanted / size).max(1).min((limit - arena.reserved) / size) * size
}

/// The smallest block to cut from a chunk that was made for a block of `size` bytes. A much smaller one
/// would keep a large chunk from its own size of message, and from being freed.
fn smallest_block(size: usize, limit: usize) -> usize {
    if size > limit / 8 {
        size / 2
    } else if size > HUGE_PAGE {
        size / 16
    } else {
        0
    }
}

/// The state of one `alloc`, across its waits.
#[derive(Default)]
pub(crate) struct Allocation {
    /// Since when nothing that is lent has been on its way.
    all_received: Option<Instant>,
}

pub(crate) enum AllocAttempt {
    Done(Buf),
    Wait(MemoryWait),
}

impl Allocation {
    pub(crate) fn attempt(&mut self, pool: &Pool, len: usize) -> Result<AllocAttempt> {
        let returns = pool.watch_returns();
        let lent = match pool.find(len, Purpose::Send)? {
            Found::Block(block) => {
                return Ok(AllocAttempt::Done(Buf::new(pool.clone(), block, len)));
            }
            Found::Exhausted(lent) => lent,
        };
        if matches!(lent, InFlightState::Staged | InFlightState::Received) {
            self.all_received.get_or_insert_with(Instant::now);
        } else {
            self.all_received = None;
        }
        let deadline = self.all_received.map(|since| since + PEER_HOLD_TIMEOUT);
        let kept = deadline.is_some_and(|deadline| deadline <= Instant::now());
        let may_pass = (lent != InFlightState::Nothing && !kept) || pool.has_returns_since(returns);
        if !may_pass || !pool.could_hold(len) {
            return Err(pool.exhausted_error(len));
        }
        let theirs = pool.clone();
        let changed = move |now| now != lent || theirs.has_returns_since(returns);
        MemoryWait::new(MemorySource::Pool(pool.clone()), deadline, changed).map(AllocAttempt::Wait)
    }
}

/// Where the next buffer of some length would come from.
pub(crate) enum BlockSource {
    /// From a free block of this chunk.
    Free(Arc<Chunk>),
    /// The pool would have to grow by this many bytes.
    Growth(usize),
}

enum Found {
    Block(Block),
    /// The pool is at its limit, with this much lent.
    Exhausted(InFlightState),
}

impl Pool {
    #[inline(always)]
    pub(crate) fn alloc_within(&self, len: usize, timeout: Timeout) -> Result<Buf> {
        self.0.fork_generation.check()?;
        if let Some(block) = lock(&self.0.arena).pop(Class::of(len), Purpose::Send, &self.0.usage) {
            return Ok(Buf::new(self.clone(), block, len));
        }
        self.alloc_slowly(len, timeout).map(|block| Buf::new(self.clone(), block, len))
    }

    #[inline(never)]
    fn alloc_slowly(&self, len: usize, mut timeout: Timeout) -> Result<Block> {
        if let Found::Block(block) = self.find(len, Purpose::Send)? {
            return Ok(block);
        }
        if timeout == Timeout::Zero || self.would_wait_for_this_thread() {
            return Err(self.exhausted_error(len));
        }
        let mut allocation = Allocation::default();
        loop {
            match allocation.attempt(self, len)? {
                AllocAttempt::Done(buf) => return Ok(buf.into_block()),
                AllocAttempt::Wait(wait) => wait.block(&mut timeout)?,
            }
        }
    }

    /// A buffer for a message that is arriving. Receiving never waits for pool memory, so at the
    /// limit the buffer lies outside the pool, and is freed when it is dropped. Several arriving
    /// messages leave half of a shared pool to sends.
    pub(crate) fn alloc_for_recv(&self, len: usize) -> Result<Buf> {
        let class = Class::of(len);
        let mut arena = lock(&self.0.arena);
        if !self.0.is_shared()
            || arena.landed == 0
            || arena.landed + class.size() <= self.0.limit / 2
        {
            let block = arena.pop(class, Purpose::Land, &self.0.usage);
            drop(arena);
            let found =
                block.map_or_else(|| self.find(len, Purpose::Land), |b| Ok(Found::Block(b)));
            // After an error, private memory of the exact length may still be had.
            if let Ok(Found::Block(block)) = found {
                return Ok(Buf::new(self.clone(), block, len));
            }
        } else {
            drop(arena);
        }
        Ok(self.whole(Chunk::private(len.max(1))?, len))
    }

    /// A buffer outside the limit, for a send that peers would otherwise stop by holding the pool. The
    /// connection's allowance bounds how many of these there can be.
    pub(crate) fn alloc_beyond_limit(&self, len: usize) -> Result<Buf> {
        let chunk = match self.0.needs_files.load(Ordering::Relaxed) {
            true => Chunk::shared(len.max(1), None)?,
            false => Chunk::private(len.max(1))?,
        };
        Ok(self.whole(chunk, len))
    }

    /// A buffer that is all of its chunk, and does not count against the limit.
    pub(super) fn whole(&self, chunk: Arc<Chunk>, len: usize) -> Buf {
        let pages = chunk.claim(0..chunk.pages().len());
        Buf::new(self.clone(), Block { pages, chunk, origin: None }, len)
    }

    /// Whether a buffer of `len` bytes is within the limit of an empty pool.
    pub(crate) fn could_hold(&self, len: usize) -> bool {
        Class::of(len).size() <= self.0.limit
    }

    /// Whether a buffer of `len` bytes needs no more memory from the system once all buffers are back.
    pub(crate) fn has_chunk_for(&self, len: usize) -> bool {
        lock(&self.0.arena).chunks().any(|chunk| chunk.pages().len() >= Class::of(len).size())
    }

    /// To be called before an attempt that may lead to a wait. Gives the count of returned blocks.
    pub(crate) fn watch_returns(&self) -> u64 {
        let mut arena = lock(&self.0.arena);
        arena.awaited = true;
        arena.returns
    }

    pub(crate) fn has_returns_since(&self, returns: u64) -> bool {
        lock(&self.0.arena).returns != returns
    }

    /// A block that needs no growth. What comes back is taken first, since it is still in the cache.
    fn find_idle(&self, class: Class, purpose: Purpose) -> Result<Block, InFlightState> {
        let take = || lock(&self.0.arena).take(class, purpose, &self.0.usage);
        if let Some(block) = lock(&self.0.arena).take_spare(class, purpose, &self.0.usage) {
            return Ok(block);
        }
        self.0.borrowers.collect_recent();
        if let Some(block) = take() {
            return Ok(block);
        }
        let lent = self.collect_returns();
        take().ok_or(lent)
    }

    fn find(&self, len: usize, purpose: Purpose) -> Result<Found> {
        let class = Class::of(len);
        match self.find_idle(class, purpose) {
            Ok(block) => Ok(Found::Block(block)),
            Err(lent) if !self.could_hold(len) => Ok(Found::Exhausted(lent)),
            Err(_) => match self.grow(class, purpose)? {
                Some(block) => Ok(Found::Block(block)),
                // Asked again, since another thread may have begun to grow the pool meanwhile.
                None => {
                    Ok(self.find_idle(class, purpose).map_or_else(Found::Exhausted, Found::Block))
                }
            },
        }
    }

    /// Tells where a buffer of `len` bytes would come from. It never grows the pool.
    pub(crate) fn next_block_source(&self, len: usize) -> BlockSource {
        let class = Class::of(len);
        let popped = lock(&self.0.arena).pop(class, Purpose::Send, &self.0.usage);
        if let Some(block) = popped.or_else(|| self.find_idle(class, Purpose::Send).ok()) {
            // Dropping the buffer leaves its block on top of the free list.
            let buf = Buf::new(self.clone(), block, len);
            return BlockSource::Free(buf.chunk().clone());
        }
        let chunk_len = next_chunk_len(&lock(&self.0.arena), class.size(), self.0.limit);
        BlockSource::Growth(chunk_len.max(class.size()))
    }

    #[cold]
    fn grow(&self, class: Class, purpose: Purpose) -> Result<Option<Block>> {
        let (size, limit, usage) = (class.size(), self.0.limit, &self.0.usage);
        let mut arena = lock(&self.0.arena);
        // The new chunk replaces idle ones that are a little too short, so that rising sizes do not
        // each leave a chunk behind.
        let at_limit = size > limit - arena.reserved;
        let removed = arena.remove_idle(|len| len < size && (at_limit || len >= size / 8));
        let len = next_chunk_len(&arena, size, limit);
        if len == 0 {
            let more = arena.remove_idle(|_| true);
            let retries = !more.is_empty();
            let block = if retries { None } else { arena.take_any(class, purpose, usage) };
            self.0.chunks_changed(arena, removed.into_iter().chain(more).collect());
            return if retries { self.grow(class, purpose) } else { Ok(block) };
        }
        arena.reserved += len;
        let _growing = PendingSend::staged(self);
        // Mapping a gigabyte takes long, and other threads may be freeing.
        self.0.chunks_changed(arena, removed);
        let made = self.new_chunk(len, purpose).or_else(|error| match len > size {
            true => self.new_chunk(size, purpose),
            false => Err(error),
        });

        let mut arena = lock(&self.0.arena);
        arena.reserved -= len;
        let chunk = match made {
            Ok(chunk) => chunk,
            Err(error) => return arena.take_any(class, purpose, usage).map(Some).ok_or(error),
        };
        arena.reserved += chunk.pages().len();
        let landing_only = self.0.needs_files.load(Ordering::Relaxed) && !chunk.has_file();
        arena.add(chunk, smallest_block(size, limit), landing_only);
        let block =
            arena.take(class, purpose, usage).or_else(|| arena.take_any(class, purpose, usage));
        self.0.chunks_changed(arena, Vec::new());
        Ok(block)
    }

    fn new_chunk(&self, len: usize, purpose: Purpose) -> Result<Arc<Chunk>> {
        if !self.0.needs_files.load(Ordering::Relaxed) {
            return Chunk::private(len);
        }
        if self.0.is_shared() {
            return Chunk::shared(len, None);
        }
        // A chunk for landing may never be passed to the peer, and so never get to close its file.
        match Permit::new(&OPTIONAL) {
            None if purpose == Purpose::Land => Chunk::private(len),
            permit => Chunk::shared(len, permit),
        }
    }

    #[cold]
    pub(crate) fn exhausted_error(&self, len: usize) -> Error {
        let (used, limit) = (lock(&self.0.arena).used, self.0.limit);
        let text = format!(
            "the pool has no room for {len} bytes: {used} of its limit of {limit} are in use; drop \
             some buffers, or raise the limit with Pool::with_limit or Config::pool_limit"
        );
        Error::new(ErrorKind::PoolExhausted, text)
    }
}
