//! The allocator's books: which parts of a pool's chunks are in use. This module makes no system
//! call and reads no clock.
//!
//! All size classes share the chunks. A block is *carved* from a free extent. When it is freed it
//! goes on its class's free list, which is the fast path. When a request finds no room, the free
//! lists are merged back into the extents.
//!
//! Invariant: each byte of a chunk is in an extent, on a free list, in exactly one `Buf`, or written
//! off. No metadata is stored inside a chunk.

use std::sync::Arc;

use super::block::{Block, Origin, Purpose};
use super::chunk::Chunk;
use super::class::SizeClass;
use super::extents::{Extent, Extents};
use super::usage::{Usage, max_retained};

// Collecting returns reads a cache line that the peer has written. So each class has spare blocks
// beyond those in use, and collects many returns at once. These bound the bytes of the spare blocks.
const MIN_SPARE_BYTES: usize = 64 << 10;
const MAX_SPARE_BYTES: usize = 2 << 20;

/// The free blocks of one size class.
#[derive(Default)]
struct FreeList {
    /// A stack, so the block that is still in the cache is reused first.
    blocks: Vec<Block>,
    /// How many blocks of this class are on this list or in use.
    carved: usize,
    /// While `carved` is below this, a block may be carved without first collecting returns.
    carve_target: usize,
    /// The bytes that `pop_warm` has given since it last gave `None`.
    popped_bytes: usize,
}

/// A chunk and its state.
struct Slot {
    chunk: Arc<Chunk>,
    /// The smallest block that is carved from the chunk while the pool can grow.
    min_block_size: usize,
    /// The bytes that are on free lists or in use.
    carved_bytes: usize,
    written_off_bytes: usize,
    /// The chunk has had a carved block since the last `shrink`. That call empties the free lists,
    /// so any later use of an idle chunk carves a block.
    is_active: bool,
    /// The chunk is far larger than the pool needs. It gets no new blocks, so it can be freed soon.
    is_draining: bool,
    /// The chunk has no file to pass to a shared-memory peer, so it serves only `Purpose::Recv`.
    is_recv_only: bool,
}

impl Slot {
    fn len(&self) -> usize {
        self.chunk.pages().len()
    }

    /// Whether the chunk's blocks must stay off the free lists, which serve any request.
    fn is_restricted(&self) -> bool {
        self.is_draining || self.is_recv_only
    }

    /// Whether a block of `size` bytes may be carved from the chunk while the pool can grow.
    fn serves(&self, size: usize, purpose: Purpose) -> bool {
        size >= self.min_block_size
            && !self.is_draining
            && (purpose == Purpose::Recv || !self.is_recv_only)
    }
}

#[derive(Default)]
pub(super) struct Arena {
    /// Indexed by size class.
    free_lists: Vec<FreeList>,
    slots: Vec<Option<Slot>>,
    /// If this is false, no slot `is_restricted`, and `free` need not check.
    may_have_restricted: bool,
    extents: Extents,
    /// The bytes that count against the pool's limit. They include chunks that are being mapped, and
    /// exclude blocks that are written off.
    pub(super) reserved: usize,
    /// The bytes of the blocks that are in use.
    pub(super) used: usize,
    /// The part of `used` that was allocated for `Purpose::Recv`.
    pub(super) used_for_recv: usize,
    /// How many chunks have been added.
    pub(super) growths: u64,
    /// How many blocks have been freed or written off. A waiter tries again when this has changed.
    pub(super) returns: u64,
    /// A caller may be waiting for memory, so the next `Buf::drop` must notify the pool thread.
    pub(super) may_have_waiter: bool,
}

impl Arena {
    /// Allocates a block from the class's free list. This is the fast path.
    #[inline(always)]
    pub(super) fn pop(
        &mut self,
        class: SizeClass,
        purpose: Purpose,
        usage: &Usage,
    ) -> Option<Block> {
        let block = self.free_lists.get_mut(class.index())?.blocks.pop()?;
        Some(self.mark_used(block, purpose, usage))
    }

    /// Like `pop` for a send, but gives `None` after each `MAX_SPARE_BYTES`, so that the caller collects returns.
    /// A burst leaves a long list behind, and going through all of it would fill blocks that have left the cache.
    #[inline(always)]
    pub(super) fn pop_warm(&mut self, class: SizeClass, usage: &Usage) -> Option<Block> {
        let list = self.free_lists.get_mut(class.index())?;
        let popped_bytes = std::mem::take(&mut list.popped_bytes) + list.blocks.last()?.pages.len();
        if popped_bytes > MAX_SPARE_BYTES {
            return None;
        }
        list.popped_bytes = popped_bytes;
        self.pop(class, Purpose::Send, usage)
    }

    /// Allocates a block from an extent, if the class has fewer spare blocks than it should.
    pub(super) fn take_spare(
        &mut self,
        class: SizeClass,
        purpose: Purpose,
        usage: &Usage,
    ) -> Option<Block> {
        let list = self.free_lists.get(class.index())?;
        if list.carved >= list.carve_target || !list.blocks.is_empty() {
            return None;
        }
        let block = self.carve(class, |slot| slot.serves(class.size(), purpose))?;
        Some(self.mark_used(block, purpose, usage))
    }

    /// Allocates a block from the free list, or else from an extent.
    pub(super) fn take(
        &mut self,
        class: SizeClass,
        purpose: Purpose,
        usage: &Usage,
    ) -> Option<Block> {
        if let Some(block) = self.pop(class, purpose, usage) {
            return Some(block);
        }
        let serves = |slot: &Slot| slot.serves(class.size(), purpose);
        let block = match self.carve(class, serves) {
            Some(block) => block,
            None => {
                self.merge_free_lists();
                self.stop_draining_needed_chunks(class.size());
                self.carve(class, serves)?
            }
        };
        // The free list was empty, so the class's other blocks are all in use. Allow as many spares
        // again, within the bounds.
        let list = &mut self.free_lists[class.index()];
        let in_use = list.carved - 1;
        let spare_bytes = (in_use * class.size()).clamp(MIN_SPARE_BYTES, MAX_SPARE_BYTES);
        list.carve_target = in_use + spare_bytes / class.size();
        Some(self.mark_used(block, purpose, usage))
    }

    /// Stops draining the chunks that are no longer too large once `more` bytes are in use.
    fn stop_draining_needed_chunks(&mut self, more: usize) {
        let max_len = max_retained(self.used.saturating_add(more));
        for slot in self.slots.iter_mut().flatten() {
            if slot.len() <= max_len {
                slot.is_draining = false;
            }
        }
    }

    /// Allocates a block from any chunk that has room, whatever `Slot::serves` says. This is for a
    /// pool that cannot grow.
    pub(super) fn take_any(
        &mut self,
        class: SizeClass,
        purpose: Purpose,
        usage: &Usage,
    ) -> Option<Block> {
        self.merge_free_lists();
        let block = self.carve(class, |_| true)?;
        Some(self.mark_used(block, purpose, usage))
    }

    #[inline(always)]
    fn mark_used(&mut self, mut block: Block, purpose: Purpose, usage: &Usage) -> Block {
        self.used += block.pages.len();
        if purpose == Purpose::Recv {
            self.used_for_recv += block.pages.len();
            block.origin = block.origin.map(Origin::for_recv);
        }
        usage.record(self.used);
        block
    }

    /// Takes back `block`, whose origin is `origin`.
    #[inline(always)]
    pub(super) fn free(&mut self, origin: Origin, mut block: Block) {
        self.count_return(origin, block.pages.len());
        if origin.is_for_recv() {
            block.origin = Some(Origin::new(origin.slot(), origin.class()));
        }
        if self.may_have_restricted && self.slot_mut(origin.slot()).is_restricted() {
            self.merge(block);
        } else {
            self.free_lists[origin.class().index()].blocks.push(block);
        }
    }

    /// Gives up a block that a peer may read for an unknown time. The block is never used again, and
    /// stops counting against the limit. Its memory is freed with its chunk.
    pub(super) fn write_off(&mut self, origin: Origin, size: usize) {
        self.count_return(origin, size);
        self.free_lists[origin.class().index()].carved -= 1;
        self.reserved -= size;
        let slot = self.slot_mut(origin.slot());
        slot.carved_bytes -= size;
        slot.written_off_bytes += size;
    }

    #[inline(always)]
    fn count_return(&mut self, origin: Origin, size: usize) {
        self.used -= size;
        if origin.is_for_recv() {
            self.used_for_recv -= size;
        }
        self.returns += 1;
    }

    #[inline(always)]
    fn slot_mut(&mut self, slot: u32) -> &mut Slot {
        self.slots[slot as usize].as_mut().expect("a chunk stays while it has blocks")
    }

    /// Makes a block from the best-fitting extent among the chunks for which `is_allowed` holds.
    fn carve(&mut self, class: SizeClass, is_allowed: impl Fn(&Slot) -> bool) -> Option<Block> {
        let is_allowed = |slot: u32| self.slots[slot as usize].as_ref().is_some_and(&is_allowed);
        let Extent { len, slot, offset } = self.extents.take(class.size(), is_allowed)?;
        if self.free_lists.len() <= class.index() {
            self.free_lists.resize_with(class.index() + 1, FreeList::default);
        }
        let list = &mut self.free_lists[class.index()];
        list.carved += 1;
        // The list gets room for every block, so that freeing a block does not allocate.
        list.blocks.reserve(list.carved - list.blocks.len());
        let origin = Some(Origin::new(slot, class));
        let slot = self.slot_mut(slot);
        slot.carved_bytes += len;
        slot.is_active = true;
        let pages = slot.chunk.claim(offset..offset + len);
        Some(Block { pages, chunk: slot.chunk.clone(), origin })
    }

    /// Turns a free block back into an extent.
    #[inline(never)]
    fn merge(&mut self, block: Block) {
        let origin = block.origin.expect("cut from this arena");
        let slot = origin.slot();
        let len = block.pages.len();
        self.free_lists[origin.class().index()].carved -= 1;
        self.slot_mut(slot).carved_bytes -= len;
        let offset = block.chunk.offset_of(block.pages.pages().address());
        self.extents.insert(Extent { len, slot, offset });
    }

    fn merge_free_lists(&mut self) {
        for index in 0..self.free_lists.len() {
            while let Some(block) = self.free_lists[index].blocks.pop() {
                self.merge(block);
            }
        }
    }

    /// Adds a chunk whose bytes are already counted in `reserved`.
    pub(super) fn add_chunk(
        &mut self,
        chunk: Arc<Chunk>,
        min_block_size: usize,
        is_recv_only: bool,
    ) {
        let index = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        if index == self.slots.len() {
            self.slots.push(None);
        }
        self.extents.insert(Extent { len: chunk.pages().len(), slot: index as u32, offset: 0 });
        self.slots[index] = Some(Slot {
            chunk,
            min_block_size,
            carved_bytes: 0,
            written_off_bytes: 0,
            is_active: true,
            is_draining: false,
            is_recv_only,
        });
        self.may_have_restricted |= is_recv_only;
        self.growths += 1;
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &Arc<Chunk>> {
        self.slots.iter().flatten().map(|slot| &slot.chunk)
    }

    /// Restricts the chunks that have no file to `Purpose::Recv`.
    pub(super) fn restrict_chunks_without_files(&mut self) {
        let mut changed = false;
        for slot in self.slots.iter_mut().flatten() {
            if !slot.is_recv_only && !slot.chunk.has_file() {
                slot.is_recv_only = true;
                changed = true;
            }
        }
        if changed {
            self.may_have_restricted = true;
            self.merge_free_lists();
        }
    }

    /// Removes the chunks that have no block in use, and for whose length `should_remove` holds.
    /// The caller must drop them outside the arena's lock.
    pub(super) fn remove_idle(&mut self, should_remove: impl Fn(usize) -> bool) -> Vec<Arc<Chunk>> {
        self.remove_idle_slots(|slot| should_remove(slot.len()))
    }

    /// Starts to drain the chunks that are far larger than a peak use of `peak` bytes needs. Removes
    /// the chunks that are drained, or that have not been used since the last call. The caller must
    /// drop them outside the arena's lock.
    pub(super) fn shrink(&mut self, peak: usize) -> Vec<Arc<Chunk>> {
        let max_len = max_retained(peak.max(self.used));
        for slot in self.slots.iter_mut().flatten() {
            slot.is_draining = slot.len() > max_len;
        }
        let removed =
            self.remove_idle_slots(|slot| peak == 0 || slot.is_draining || !slot.is_active);
        self.may_have_restricted = false;
        for slot in self.slots.iter_mut().flatten() {
            slot.is_active = slot.carved_bytes > 0;
            self.may_have_restricted |= slot.is_restricted();
        }
        removed
    }

    fn remove_idle_slots(&mut self, should_remove: impl Fn(&Slot) -> bool) -> Vec<Arc<Chunk>> {
        self.merge_free_lists();
        // Blocks that are written off no longer count against the limit, so an idle chunk that has
        // any is always removed.
        let is_removable = |slot: &mut Slot| {
            slot.carved_bytes == 0 && (slot.written_off_bytes > 0 || should_remove(slot))
        };
        let mut removed = Vec::new();
        for (index, entry) in (0..).zip(&mut self.slots) {
            if let Some(slot) = entry.take_if(is_removable) {
                self.extents.remove_slot(index);
                self.reserved -= slot.len() - slot.written_off_bytes;
                removed.push(slot.chunk);
            }
        }
        removed
    }
}
