//! Allocating a buffer. The fast path pops a block from its free list. If that list is empty, or the next
//! block is unlikely to be in the cache, an allocation tries these steps in order:
//!
//! 1. Carve a spare block, if the size class has too few.
//! 2. Collect the returns of the connections that have sent recently, and then of all connections.
//! 3. Grow the pool (`growth.rs`).
//! 4. Wait for buffers in flight (`wait.rs`).

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::block::{Block, Purpose};
use super::buf::Buf;
use super::chunk::Chunk;
use super::class::SizeClass;
use super::growth::next_chunk_len;
use super::state::Pool;
use super::users::InFlightState;
use super::wait::{MemorySource, MemoryWait};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::lock;
use crate::timeout::Timeout;

/// How long to wait for buffers that a shared-memory peer has received. After that the peer is taken
/// to be keeping them, and it may itself be waiting for the next message.
pub(crate) const PEER_HOLD_TIMEOUT: Duration = Duration::from_secs(1);

/// The state that one `alloc` call keeps across its waits.
#[derive(Default)]
pub(crate) struct Allocation {
    /// Since when the pool has had buffers staged or received, and none in transit.
    none_in_transit_since: Option<Instant>,
}

/// The outcome of [`Allocation::attempt`].
pub(crate) enum AllocAttempt {
    Done(Buf),
    /// Attempt again once this wait has ended.
    Wait(MemoryWait),
}

impl Allocation {
    /// Tries to allocate `len` bytes without waiting. Fails with `PoolExhausted` if waiting would not
    /// help.
    pub(crate) fn attempt(&mut self, pool: &Pool, len: usize) -> Result<AllocAttempt> {
        let returns = pool.watch_returns();
        let in_flight = match pool.find_or_grow(len, Purpose::Send)? {
            Search::Found(block) => {
                return Ok(AllocAttempt::Done(Buf::new(pool.clone(), block, len)));
            }
            Search::NoRoom(in_flight) => in_flight,
        };
        if matches!(in_flight, InFlightState::Staged | InFlightState::Received) {
            self.none_in_transit_since.get_or_insert_with(Instant::now);
        } else {
            self.none_in_transit_since = None;
        }
        let deadline = self.none_in_transit_since.map(|since| since + PEER_HOLD_TIMEOUT);
        let held_too_long = deadline.is_some_and(|deadline| deadline <= Instant::now());
        let expects_returns = in_flight != InFlightState::Nothing && !held_too_long;
        let is_temporary = expects_returns || pool.has_returns_since(returns);
        if !is_temporary || !pool.could_hold(len) {
            return Err(pool.exhausted_error(len));
        }
        let watched = pool.clone();
        let has_changed = move |latest| latest != in_flight || watched.has_returns_since(returns);
        let source = MemorySource::Pool(pool.clone());
        MemoryWait::new(source, deadline, has_changed).map(AllocAttempt::Wait)
    }
}

/// Where the next buffer of some length would come from.
pub(crate) enum BlockSource {
    /// From a free block of this chunk.
    Free(Arc<Chunk>),
    /// The pool would have to grow by this many bytes.
    Growth(usize),
}

/// The outcome of a search for a block.
enum Search {
    Found(Block),
    /// No block is free, and this is the state of the pool's buffers in flight.
    NoRoom(InFlightState),
}

impl Pool {
    #[inline(always)]
    pub(crate) fn alloc_within(&self, len: usize, timeout: Timeout) -> Result<Buf> {
        self.0.fork_generation.check()?;
        let class = SizeClass::of(len);
        if let Some(block) = lock(&self.0.arena).pop_warm(class, &self.0.usage) {
            return Ok(Buf::new(self.clone(), block, len));
        }
        self.alloc_slow(len, timeout).map(|block| Buf::new(self.clone(), block, len))
    }

    #[inline(never)]
    fn alloc_slow(&self, len: usize, mut timeout: Timeout) -> Result<Block> {
        if let Search::Found(block) = self.find_or_grow(len, Purpose::Send)? {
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

    /// A buffer to receive a message into. Receiving never waits for pool memory, so at the limit the
    /// buffer lies outside the pool, and is freed when it is dropped.
    pub(crate) fn alloc_for_recv(&self, len: usize) -> Result<Buf> {
        match self.find_for_recv(len) {
            Some(block) => Ok(Buf::new(self.clone(), block, len)),
            None => Ok(self.whole_chunk_buf(Chunk::private(len.max(1), self.0.page_size())?, len)),
        }
    }

    /// A block within the pool's limit, for `alloc_for_recv`. Received messages leave half of a shared
    /// pool to sends, but a single message may take more.
    fn find_for_recv(&self, len: usize) -> Option<Block> {
        let class = SizeClass::of(len);
        let mut arena = lock(&self.0.arena);
        let is_allowed = !self.0.is_shared()
            || arena.used_for_recv == 0
            || arena.used_for_recv + class.size() <= self.0.limit / 2;
        if !is_allowed {
            return None;
        }
        if let Some(block) = arena.pop(class, Purpose::Recv, &self.0.usage) {
            return Some(block);
        }
        drop(arena);
        match self.find_or_grow(len, Purpose::Recv) {
            Ok(Search::Found(block)) => Some(block),
            // After an error, the caller may still get private memory of the exact length.
            Ok(Search::NoRoom(_)) | Err(_) => None,
        }
    }

    /// A buffer outside the limit, for a send that peers would otherwise block by holding the whole
    /// pool. The connection's `max_in_flight` bounds how many of these there can be.
    pub(crate) fn alloc_beyond_limit(&self, len: usize) -> Result<Buf> {
        let chunk = if self.0.needs_files() {
            Chunk::shared(len.max(1), self.0.page_size(), None)?
        } else {
            Chunk::private(len.max(1), self.0.page_size())?
        };
        Ok(self.whole_chunk_buf(chunk, len))
    }

    /// A buffer that takes all of `chunk`, and does not count against the limit.
    pub(super) fn whole_chunk_buf(&self, chunk: Arc<Chunk>, len: usize) -> Buf {
        let pages = chunk.claim(0..chunk.pages().len());
        Buf::new(self.clone(), Block { pages, chunk, origin: None }, len)
    }

    /// Whether a buffer of `len` bytes is within the limit of an empty pool.
    pub(crate) fn could_hold(&self, len: usize) -> bool {
        SizeClass::of(len).size() <= self.0.limit
    }

    /// Whether a buffer of `len` bytes would fit in an existing chunk once all buffers are freed.
    pub(crate) fn has_chunk_for(&self, len: usize) -> bool {
        lock(&self.0.arena).chunks().any(|chunk| chunk.pages().len() >= SizeClass::of(len).size())
    }

    /// Call this before an attempt that may lead to a wait. It makes the next freed block notify the
    /// pool thread, and returns the count to pass to `has_returns_since`.
    pub(crate) fn watch_returns(&self) -> u64 {
        let mut arena = lock(&self.0.arena);
        arena.may_have_waiter = true;
        arena.returns
    }

    /// Whether a block has been freed or written off since `watch_returns` gave `returns`.
    pub(crate) fn has_returns_since(&self, returns: u64) -> bool {
        lock(&self.0.arena).returns != returns
    }

    /// Finds a block without growing the pool. Apart from the spares, buffers that peers have released
    /// are reused before a new block is carved, since they are still in the cache.
    fn find_free(&self, class: SizeClass, purpose: Purpose) -> Search {
        let take = || lock(&self.0.arena).take(class, purpose, &self.0.usage);
        if let Some(block) = lock(&self.0.arena).take_spare(class, purpose, &self.0.usage) {
            return Search::Found(block);
        }
        self.0.users.collect_recent();
        if let Some(block) = take() {
            return Search::Found(block);
        }
        let in_flight = self.collect_returns();
        take().map_or(Search::NoRoom(in_flight), Search::Found)
    }

    fn find_or_grow(&self, len: usize, purpose: Purpose) -> Result<Search> {
        let class = SizeClass::of(len);
        let search = self.find_free(class, purpose);
        if matches!(search, Search::Found(_)) || !self.could_hold(len) {
            return Ok(search);
        }
        match self.grow(class, purpose)? {
            Some(block) => Ok(Search::Found(block)),
            // Search again, since another thread may have begun to grow the pool meanwhile.
            None => Ok(self.find_free(class, purpose)),
        }
    }

    /// Where a buffer of `len` bytes would come from. This never grows the pool.
    pub(crate) fn next_block_source(&self, len: usize) -> BlockSource {
        let class = SizeClass::of(len);
        let popped = lock(&self.0.arena).pop(class, Purpose::Send, &self.0.usage);
        let search = match popped {
            Some(block) => Search::Found(block),
            None => self.find_free(class, Purpose::Send),
        };
        if let Search::Found(block) = search {
            // Dropping the buffer leaves its block on top of the free list.
            let buf = Buf::new(self.clone(), block, len);
            return BlockSource::Free(buf.chunk().clone());
        }
        let chunk_len = next_chunk_len(&lock(&self.0.arena), class.size(), self.0.limit);
        BlockSource::Growth(chunk_len.max(class.size()))
    }

    #[cold]
    pub(crate) fn exhausted_error(&self, len: usize) -> Error {
        let used = lock(&self.0.arena).used;
        let limit = self.0.limit;
        let text = format!(
            "the pool has no room for {len} bytes: {used} of its limit of {limit} are in use; drop \
             some buffers, or raise the limit with Pool::with_limit or Config::pool_limit"
        );
        Error::new(ErrorKind::PoolExhausted, text)
    }
}
