//! Making a pool's memory ready ahead of need, on another thread than the one that will take it.

use std::sync::Arc;

use super::shelves::Class;
use super::{Chunk, Pool};
use crate::os::lock;

impl Pool {
    /// The chunk that a buffer of `len` bytes would come from, or else the bytes that the pool would
    /// grow by.
    pub(crate) fn shelved(&self, len: usize) -> Result<Arc<Chunk>, usize> {
        let class = Class::of(len);
        let peek = || {
            let mut shelves = lock(&self.0.shelves);
            let block = shelves.take(class)?;
            let chunk = block.chunk.clone();
            shelves.put(block.class.expect("shelved by its class"), block);
            Some(chunk)
        };
        let chunk = peek().or_else(|| (self.reclaim(), peek()).1);
        chunk.ok_or_else(|| lock(&self.0.shelves).next_count(class, usize::MAX) * class.size())
    }

    /// Grows, unless a buffer of `len` bytes is on the shelf. Gives its chunk, if there is room.
    pub(crate) fn stock(&self, len: usize) -> Option<Arc<Chunk>> {
        let _alone = lock(&self.0.stocking);
        self.shelved(len).ok().or_else(|| Some(self.try_alloc(len).ok()?.chunk().clone()))
    }
}
