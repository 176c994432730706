//! Size classes and free lists. Invariant: a block is on a shelf or in exactly one `Buf`, and all
//! that is known about it lies outside its memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::chunk::Chunk;
use crate::os::pages::Pages;
use crate::os::region::HUGE_PAGE;

/// The smallest class, and the alignment of every block: a cache line.
pub(crate) const BLOCK_ALIGN: usize = 64;
/// Small enough that ten connections with several classes each fit in 8 MiB of locked memory.
const FIRST_CHUNK: usize = 64 << 10;
/// A request may be served from this many larger classes, which is up to twice its size. That keeps
/// mixed sizes from growing every class to its own peak.
const LARGER_CLASSES: usize = 4;

/// 64, 128, 192 and 256 bytes, then four steps to each doubling, so at most a fifth is wasted.
#[derive(Clone, Copy)]
pub(super) struct Class(usize);

impl Class {
    #[inline]
    pub(super) fn of(len: usize) -> Self {
        let last = len.saturating_sub(1) / BLOCK_ALIGN;
        let shift = (last | 4).ilog2() as usize - 2;
        Self(4 * shift + (last >> shift))
    }

    pub(super) fn size(self) -> usize {
        let shift = (self.0 / 4).saturating_sub(1);
        ((self.0 - 4 * shift + 1) << shift).saturating_mul(BLOCK_ALIGN)
    }
}

pub(super) struct Block {
    pub(super) pages: Pages,
    pub(super) chunk: Arc<Chunk>,
    /// `None` for memory that no shelf takes back.
    pub(super) class: Option<Class>,
}

#[derive(Default)]
struct Shelf {
    /// A stack, so the block that is still in the cache goes out first.
    free: Vec<Block>,
    /// Each with the number of blocks that it was cut into.
    chunks: Vec<(Arc<Chunk>, usize)>,
}

#[derive(Default)]
pub(super) struct Shelves {
    shelves: Vec<Shelf>,
    /// Includes chunks that are being made.
    pub(super) reserved: usize,
    pub(super) used: usize,
    pub(super) growths: u64,
}

impl Shelves {
    #[inline(always)]
    pub(super) fn take_exact(&mut self, class: Class) -> Option<Block> {
        let block = self.shelves.get_mut(class.0)?.free.pop()?;
        self.used += block.pages.len();
        Some(block)
    }

    pub(super) fn take(&mut self, class: Class) -> Option<Block> {
        let shelves = self.shelves.iter_mut().skip(class.0).take(1 + LARGER_CLASSES);
        let block = shelves.enumerate().find_map(|(steps, shelf)| {
            // A larger block that is over the locked-memory limit would fail a message that is not.
            shelf.free.pop_if(|block| steps == 0 || !block.chunk.unlockable.load(Ordering::Relaxed))
        })?;
        self.used += block.pages.len();
        Some(block)
    }

    #[inline(always)]
    pub(super) fn put(&mut self, class: Class, block: Block) {
        self.used -= block.pages.len();
        self.shelves[class.0].free.push(block);
    }

    /// How many blocks the next chunk of a class should hold, within `room` bytes. Chunks double up
    /// to a huge page and then grow by a quarter, since each is registered whole and costs a
    /// descriptor.
    pub(super) fn next_count(&self, class: Class, room: usize) -> usize {
        let chunks = self.shelves.get(class.0).map_or(&[][..], |shelf| &shelf.chunks);
        let has: usize = chunks.iter().map(|(chunk, _)| chunk.pages().len()).sum();
        let bytes = has.clamp(FIRST_CHUNK, HUGE_PAGE.max(has / 4));
        (bytes / class.size()).max(1).min(room / class.size())
    }

    pub(super) fn stock(&mut self, class: Class, chunk: Arc<Chunk>, count: usize) {
        if self.shelves.len() <= class.0 {
            self.shelves.resize_with(class.0 + 1, Shelf::default);
        }
        let (shelf, size) = (&mut self.shelves[class.0], class.size());
        // Room for every block, so that freeing never allocates.
        let known: usize = shelf.chunks.iter().map(|(_, count)| count).sum();
        shelf.free.reserve(known + count - shelf.free.len());
        shelf.free.extend((0..count).rev().map(|index| Block {
            pages: chunk.pages().part(index * size..(index + 1) * size),
            chunk: chunk.clone(),
            class: Some(class),
        }));
        shelf.chunks.push((chunk, count));
        self.growths += 1;
    }

    /// Any free block of at least this class: better too large than none.
    pub(super) fn take_any(&mut self, class: Class) -> Option<Block> {
        (class.0..self.shelves.len()).find_map(|larger| self.take(Class(larger)))
    }

    /// Removes the chunks whose blocks are all free. The caller drops them outside the lock.
    pub(super) fn remove_idle(&mut self) -> Vec<Arc<Chunk>> {
        let mut removed = Vec::new();
        for Shelf { free, chunks } in &mut self.shelves {
            chunks.retain(|(chunk, count)| {
                let is_its = |block: &Block| Arc::ptr_eq(&block.chunk, chunk);
                let idle = free.iter().filter(|block| is_its(block)).count() == *count;
                if idle {
                    free.retain(|block| !is_its(block));
                    self.reserved -= chunk.pages().len();
                    removed.push(chunk.clone());
                }
                !idle
            });
        }
        removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_gets_the_smallest_class_that_holds_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        let large = (0..10_000).map(|_| rng.usize(..1 << 40) >> rng.u32(..28));
        for len in (0..5000).chain(large) {
            let class = Class::of(len);
            assert!(class.size() >= len && class.size().is_multiple_of(BLOCK_ALIGN), "{len}");
            assert!(class.0 == 0 || Class(class.0 - 1).size() < len, "{len}");
            assert!(class.size() <= 256.max(len + len / 4), "{len}");
        }
        assert_eq!(Class::of(1 << 20).size(), 1 << 20);
        assert!(Class::of(usize::MAX).size() > 1 << 62);
    }
}
