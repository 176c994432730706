//! Growing a pool: how large the next chunk is, what kind of memory it is, and adding it to the arena.
//!
//! Invariant: a chunk is counted in `Arena::reserved` before it is mapped, so threads that grow the
//! pool at the same time cannot exceed its limit together.

use std::sync::Arc;

use super::accounting::PendingSend;
use super::arena::Arena;
use super::block::{Block, Purpose};
use super::chunk::Chunk;
use super::class::SizeClass;
use super::state::Pool;
use crate::error::Result;
use crate::sys::linux::descriptors::{OPTIONAL, Permit};
use crate::sys::linux::mapping::HUGE_PAGE;
use crate::sys::lock;

/// Small enough that ten RDMA connections with a first chunk each fit in 8 MiB of locked memory.
const FIRST_CHUNK_LEN: usize = 128 << 10;

/// The length of the next chunk, for a block of `size` bytes, or 0 if the pool is at its limit.
///
/// The pool triples while it is small and then grows by half, so the number of chunks is
/// logarithmic. Spare room takes at most an eighth of the limit at a time, since one block in use
/// keeps its whole chunk mapped.
pub(super) fn next_chunk_len(arena: &Arena, size: usize, limit: usize) -> usize {
    let max_step = HUGE_PAGE.max(arena.used / 2);
    let step = (2 * arena.used).clamp(FIRST_CHUNK_LEN, max_step).min(limit / 8);
    let blocks_wanted = (step / size).max(1);
    let blocks_within_limit = (limit - arena.reserved) / size;
    blocks_wanted.min(blocks_within_limit) * size
}

/// The smallest block to carve from a chunk that was made for a block of `size` bytes. A much smaller
/// block would keep a large chunk from serving its own size of message, and from being freed.
fn min_block_size(size: usize, limit: usize) -> usize {
    if size > limit / 8 {
        size / 2
    } else if size > HUGE_PAGE {
        size / 16
    } else {
        0
    }
}

impl Pool {
    /// Adds a chunk, and allocates a block. If no chunk can be added, the block comes from any chunk
    /// that has room. Returns `None` if the pool is at its limit and no chunk has room.
    #[cold]
    pub(super) fn grow(&self, class: SizeClass, purpose: Purpose) -> Result<Option<Block>> {
        let size = class.size();
        let limit = self.0.limit;
        let usage = &self.0.usage;
        let mut arena = lock(&self.0.arena);
        // The new chunk replaces idle chunks that are a little too short, so that rising sizes do not
        // each leave a chunk behind.
        let at_limit = size > limit - arena.reserved;
        let mut removed = arena.remove_idle(|len| len < size && (at_limit || len >= size / 8));
        let len = next_chunk_len(&arena, size, limit);
        if len == 0 {
            // The pool is at its limit. Removing the other idle chunks may make room.
            let other_idle = arena.remove_idle(|_| true);
            if other_idle.is_empty() {
                let block = arena.take_any(class, purpose, usage);
                self.0.finish_chunk_change(arena, removed);
                return Ok(block);
            }
            removed.extend(other_idle);
            self.0.finish_chunk_change(arena, removed);
            return self.grow(class, purpose);
        }
        arena.reserved += len;
        // A thread that finds the pool at its limit meanwhile waits for this chunk, and does not fail.
        let _growing = PendingSend::staged(self);
        // This unlocks the arena. Mapping a gigabyte takes long, and other threads may be freeing.
        self.0.finish_chunk_change(arena, removed);
        let mut mapped = self.map_chunk(len, purpose);
        if mapped.is_err() && len > size {
            mapped = self.map_chunk(size, purpose);
        }

        let mut arena = lock(&self.0.arena);
        arena.reserved -= len;
        let chunk = match mapped {
            Ok(chunk) => chunk,
            Err(error) => return arena.take_any(class, purpose, usage).map(Some).ok_or(error),
        };
        arena.reserved += chunk.pages().len();
        let is_recv_only = self.0.needs_files() && !chunk.has_file();
        arena.add_chunk(chunk, min_block_size(size, limit), is_recv_only);
        let block =
            arena.take(class, purpose, usage).or_else(|| arena.take_any(class, purpose, usage));
        self.0.finish_chunk_change(arena, Vec::new());
        Ok(block)
    }

    fn map_chunk(&self, len: usize, purpose: Purpose) -> Result<Arc<Chunk>> {
        let page_size = self.0.page_size();
        if !self.0.needs_files() {
            return Chunk::private(len, page_size);
        }
        if self.0.is_shared() {
            return Chunk::shared(len, page_size, None);
        }
        // A private pool closes a file that has no permit when it passes that file to the peer. A chunk
        // for receiving may never be passed, so without a permit it gets no file.
        match Permit::new(&OPTIONAL) {
            None if purpose == Purpose::Recv => Chunk::private(len, page_size),
            permit => Chunk::shared(len, page_size, permit),
        }
    }
}
