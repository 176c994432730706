//! [`Buf`], the writable buffer of a pool.
//!
//! Invariant: a buffer that is in flight is owned by its connection, so safe code can neither write
//! nor free it.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use super::block::Block;
use super::chunk::Chunk;
use super::maintenance;
use super::state::Pool;
use crate::sys::linux::callbacks::Callbacks;
use crate::sys::linux::pages::OwnedPages;
use crate::sys::lock;

/// Drops the buffers from `Pool::register` that the library releases. Dropping such a buffer drops its
/// owner, which runs the application's code. That code may block, panic or call into the pool.
pub(crate) static DEFERRED_DROPS: Callbacks = Callbacks::new("ringway-drop");

/// A buffer of a [`Pool`], to be filled and sent without a copy. Dropping the buffer returns it to the
/// pool.
pub struct Buf {
    /// `None` only when the buffer is about to be dropped.
    block: Option<Block>,
    len: usize,
    pool: Pool,
}

impl Buf {
    #[inline]
    pub(super) fn new(pool: Pool, block: Block, len: usize) -> Self {
        Self { block: Some(block), len, pool }
    }

    /// The most bytes that the buffer can hold.
    pub fn capacity(&self) -> usize {
        self.block().pages.len()
    }

    /// Shortens the buffer to `len` bytes. This does nothing if the buffer is no longer than that.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Sets the length, and writes nothing: added bytes hold whatever they held before.
    ///
    /// # Panics
    /// If `len` is over the [capacity](Self::capacity).
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "{len} bytes in a buffer of {}", self.capacity());
        self.len = len;
    }

    /// The pool that the buffer belongs to.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline]
    fn block(&self) -> &Block {
        self.block.as_ref().expect("present until drop")
    }

    #[inline]
    fn block_mut(&mut self) -> &mut Block {
        self.block.as_mut().expect("present until drop")
    }

    pub(crate) fn chunk(&self) -> &Arc<Chunk> {
        &self.block().chunk
    }

    /// The buffer's whole capacity. The address changes only when a forked child writes to the buffer.
    pub(crate) fn pages(&self) -> &OwnedPages {
        &self.block().pages
    }

    /// Like `pages`, for a device to write.
    pub(crate) fn pages_mut(&mut self) -> &mut OwnedPages {
        &mut self.block_mut().pages
    }

    /// The offsets of the buffer's bytes in its chunk.
    pub(crate) fn range(&self) -> Range<usize> {
        self.chunk().range_of(self)
    }

    /// The bytes that the buffer counts against its pool's limit.
    #[inline]
    pub(crate) fn charged_bytes(&self) -> usize {
        if self.block().origin.is_some() { self.capacity() } else { 0 }
    }

    pub(super) fn into_block(mut self) -> Block {
        self.block.take().expect("present until drop")
    }

    /// Moves the buffer out, and leaves an empty `Buf` that may only be dropped.
    pub(super) fn take(&mut self) -> Self {
        Self { block: self.block.take(), len: self.len, pool: self.pool.clone() }
    }

    /// Whether the buffer is from `Pool::register`.
    #[inline]
    pub(crate) fn is_application_memory(&self) -> bool {
        self.block
            .as_ref()
            .is_some_and(|block| block.origin.is_none() && block.chunk.is_application_memory())
    }

    /// Drops the buffer without running the application's code on this thread. Use this under a lock,
    /// or on a thread of the library.
    #[inline]
    pub(crate) fn discard(self) {
        if self.is_application_memory() && self.pool.0.fork_generation.is_current() {
            DEFERRED_DROPS.push(|| drop(self));
        }
    }

    /// Keeps the buffer's block from ever being used again. Afterwards the buffer may only be dropped.
    pub(super) fn write_off(&mut self) {
        if let Some(Block { origin: Some(origin), pages, .. }) = self.block.take()
            && self.pool.0.fork_generation.is_current()
        {
            lock(&self.pool.0.arena).write_off(origin, pages.len());
        }
    }

    /// Call this after passing the file of the buffer's chunk to a shared-memory peer. A private pool
    /// expects no other peer, so it keeps the file open only while file descriptors are plentiful.
    pub(crate) fn handle_file_passed(&self) {
        // `Pool::mark_shared` takes this lock too, so no file is closed once a second connection may
        // have seen that the chunk has one.
        let _arena = lock(&self.pool.0.arena);
        if !self.pool.0.is_shared() {
            self.chunk().close_file_unless_permitted();
        }
    }

    /// In a forked child, shared memory is still the parent's, so the child writes to a copy.
    #[cold]
    fn copy_after_fork(&mut self) {
        self.block_mut().pages.unshare_after_fork();
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.block().pages.bytes(0..self.len)
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        if !self.pool.0.fork_generation.is_current() {
            self.copy_after_fork();
        }
        let len = self.len;
        self.block_mut().pages.bytes_mut(0..len)
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buf {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(block @ Block { origin: Some(origin), .. }) = self.block.take()
            && self.pool.0.fork_generation.is_current()
        {
            let mut arena = lock(&self.pool.0.arena);
            arena.free(origin, block);
            if arena.may_have_waiter {
                arena.may_have_waiter = false;
                drop(arena);
                maintenance::notify();
            }
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buf").field("len", &self.len).field("capacity", &self.capacity()).finish()
    }
}
