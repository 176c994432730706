//! Which parts of a pool's chunks are in use. It makes no system call and reads no clock.
//!
//! All size classes share the chunks. A freed block goes on its class's free list, which is the fast
//! path. When a request finds no room, the free lists are merged back into the extents.
//!
//! Invariant: each byte of a chunk is in an extent, on a free list, in exactly one `Buf`, or written
//! off. All that is known about it lies outside the chunk.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::block::{Block, Origin, Purpose};
use super::chunk::Chunk;
use super::class::Class;
use super::extents::{Extent, Extents};
use super::usage::{Usage, ample_for};

/// Collecting returns reads a cache line of the peer's, so each class has blocks to spare and collects
/// many at once: at least this many bytes of them, and at most this many beyond those in use.
const SPARE_BYTES: RangeInclusive<usize> = 64 << 10..=2 << 20;

#[derive(Default)]
struct FreeList {
    /// A stack, so the block that is still in the cache goes out first.
    blocks: Vec<Block>,
    /// The blocks of this class that are here or in use.
    carved: usize,
    /// Up to this many may be cut without first collecting what peers have returned.
    wanted: usize,
}

/// A chunk and its state.
struct Slot {
    chunk: Arc<Chunk>,
    /// The smallest block that is cut from it while the pool can grow.
    smallest: usize,
    /// The bytes that are on free lists or in use.
    carved: usize,
    written_off: usize,
    /// A block has been cut from it since the last `shrink`, which empties the free lists.
    active: bool,
    /// It is far larger than what the pool needs, so it gets no new blocks and can be freed soon.
    draining: bool,
    /// It has no file to pass to a shared-memory peer, so it serves `Purpose::Land` alone.
    landing_only: bool,
}

impl Slot {
    fn len(&self) -> usize {
        self.chunk.pages().len()
    }

    /// Whether its blocks must stay off the free lists, which serve any request.
    fn is_restricted(&self) -> bool {
        self.draining || self.landing_only
    }

    fn serves(&self, size: usize, purpose: Purpose) -> bool {
        size >= self.smallest && !self.draining && (purpose == Purpose::Land || !self.landing_only)
    }
}

#[derive(Default)]
pub(super) struct Arena {
    free_lists: Vec<FreeList>,
    slots: Vec<Option<Slot>>,
    /// False if no slot `is_restricted`.
    has_restricted: bool,
    extents: Extents,
    /// Includes chunks that are being made, and leaves out what is written off.
    pub(super) reserved: usize,
    pub(super) used: usize,
    /// The part of `used` that was taken for `Purpose::Land`.
    pub(super) landed: usize,
    pub(super) growths: u64,
    /// Counts the blocks that have come back, so that a waiter can tell whether to try again.
    pub(super) returns: u64,
    /// Someone may be waiting for the next block to come back.
    pub(super) awaited: bool,
}

impl Arena {
    /// A block from the class's free list.
    #[inline(always)]
    pub(super) fn pop(&mut self, class: Class, purpose: Purpose, usage: &Usage) -> Option<Block> {
        let block = self.free_lists.get_mut(class.index())?.blocks.pop()?;
        Some(self.hand_out(block, purpose, usage))
    }

    /// A block cut from an extent, if the class has fewer than it should have to spare.
    pub(super) fn take_spare(
        &mut self,
        class: Class,
        purpose: Purpose,
        usage: &Usage,
    ) -> Option<Block> {
        let list = self.free_lists.get(class.index())?;
        if list.carved >= list.wanted {
            return None;
        }
        let block = self.carve(class, |slot| slot.serves(class.size(), purpose))?;
        Some(self.hand_out(block, purpose, usage))
    }

    /// A block from the free list, or else cut from an extent.
    pub(super) fn take(&mut self, class: Class, purpose: Purpose, usage: &Usage) -> Option<Block> {
        if let Some(block) = self.pop(class, purpose, usage) {
            return Some(block);
        }
        let serves = |slot: &Slot| slot.serves(class.size(), purpose);
        let block = self.carve(class, serves).or_else(|| {
            self.merge_free_lists();
            let ample = ample_for(self.used.saturating_add(class.size()));
            for slot in self.slots.iter_mut().flatten() {
                slot.draining &= slot.len() > ample;
            }
            self.carve(class, serves)
        })?;
        let list = &mut self.free_lists[class.index()];
        let spare =
            ((list.carved - 1) * class.size()).clamp(*SPARE_BYTES.start(), *SPARE_BYTES.end());
        list.wanted = list.carved - 1 + spare / class.size();
        Some(self.hand_out(block, purpose, usage))
    }

    /// A block from any chunk that has room, for a pool that cannot grow.
    pub(super) fn take_any(
        &mut self,
        class: Class,
        purpose: Purpose,
        usage: &Usage,
    ) -> Option<Block> {
        self.merge_free_lists();
        let block = self.carve(class, |_| true)?;
        Some(self.hand_out(block, purpose, usage))
    }

    #[inline(always)]
    fn hand_out(&mut self, mut block: Block, purpose: Purpose, usage: &Usage) -> Block {
        self.used += block.pages.len();
        if purpose == Purpose::Land {
            self.landed += block.pages.len();
            block.origin = block.origin.map(Origin::landed);
        }
        usage.record(self.used);
        block
    }

    #[inline(always)]
    pub(super) fn put(&mut self, origin: Origin, mut block: Block) {
        self.count_return(origin, block.pages.len());
        if origin.is_landed() {
            block.origin = Some(Origin::new(origin.slot(), origin.class()));
        }
        if self.has_restricted && self.slot_mut(origin.slot()).is_restricted() {
            self.merge(block);
        } else {
            self.free_lists[origin.class().index()].blocks.push(block);
        }
    }

    /// Gives up a block that a peer may read for an unknown time. It is never used again and stops
    /// counting against the limit. Its memory is freed with its chunk.
    pub(super) fn write_off(&mut self, origin: Origin, size: usize) {
        self.count_return(origin, size);
        self.free_lists[origin.class().index()].carved -= 1;
        self.reserved -= size;
        let slot = self.slot_mut(origin.slot());
        slot.carved -= size;
        slot.written_off += size;
    }

    #[inline(always)]
    fn count_return(&mut self, origin: Origin, size: usize) {
        self.used -= size;
        if origin.is_landed() {
            self.landed -= size;
        }
        self.returns += 1;
    }

    #[inline(always)]
    fn slot_mut(&mut self, slot: u32) -> &mut Slot {
        self.slots[slot as usize].as_mut().expect("a chunk stays while it has blocks")
    }

    fn carve(&mut self, class: Class, allows: impl Fn(&Slot) -> bool) -> Option<Block> {
        let allows = |slot: u32| self.slots[slot as usize].as_ref().is_some_and(&allows);
        let Extent { len, slot, offset } = self.extents.take(class.size(), allows)?;
        if self.free_lists.len() <= class.index() {
            self.free_lists.resize_with(class.index() + 1, FreeList::default);
        }
        let list = &mut self.free_lists[class.index()];
        list.carved += 1;
        // Room for every block, so that freeing one does not allocate.
        list.blocks.reserve(list.carved - list.blocks.len());
        let origin = Some(Origin::new(slot, class));
        let slot = self.slot_mut(slot);
        slot.carved += len;
        slot.active = true;
        let pages = slot.chunk.claim(offset..offset + len);
        Some(Block { pages, chunk: slot.chunk.clone(), origin })
    }

    #[inline(never)]
    fn merge(&mut self, block: Block) {
        let origin = block.origin.expect("cut from this arena");
        let (slot, class) = (origin.slot(), origin.class());
        let len = block.pages.len();
        self.free_lists[class.index()].carved -= 1;
        self.slot_mut(slot).carved -= len;
        self.extents.insert(Extent {
            len,
            slot,
            offset: block.chunk.offset_of(block.pages.pages().address()),
        });
    }

    fn merge_free_lists(&mut self) {
        for index in 0..self.free_lists.len() {
            while let Some(block) = self.free_lists[index].blocks.pop() {
                self.merge(block);
            }
        }
    }

    /// Adds a chunk whose bytes are already counted in `reserved`.
    pub(super) fn add(&mut self, chunk: Arc<Chunk>, smallest: usize, landing_only: bool) {
        let index = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.extents.insert(Extent { len: chunk.pages().len(), slot: index as u32, offset: 0 });
        self.slots[index] = Some(Slot {
            chunk,
            smallest,
            carved: 0,
            written_off: 0,
            active: true,
            draining: false,
            landing_only,
        });
        self.has_restricted |= landing_only;
        self.growths += 1;
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &Arc<Chunk>> {
        self.slots.iter().flatten().map(|slot| &slot.chunk)
    }

    /// Keeps buffers for sending out of the chunks that have no file.
    pub(super) fn avoid_chunks_without_files(&mut self) {
        let mut changed = false;
        for slot in self.slots.iter_mut().flatten() {
            if !slot.landing_only && !slot.chunk.has_file() {
                slot.landing_only = true;
                changed = true;
            }
        }
        if changed {
            self.has_restricted = true;
            self.merge_free_lists();
        }
    }

    /// Removes the chunks with no block in use whose length `chooses`. As with `shrink`, the caller
    /// drops them outside the lock.
    pub(super) fn remove_idle(&mut self, chooses: impl Fn(usize) -> bool) -> Vec<Arc<Chunk>> {
        self.remove(|slot| chooses(slot.len()))
    }

    /// Drains the chunks that are far larger than a `peak` of so many bytes needs, and removes those that
    /// are drained or have not been used.
    pub(super) fn shrink(&mut self, peak: usize) -> Vec<Arc<Chunk>> {
        let ample = ample_for(peak.max(self.used));
        for slot in self.slots.iter_mut().flatten() {
            slot.draining = slot.len() > ample;
        }
        let removed = self.remove(|slot| peak == 0 || slot.draining || !slot.active);
        self.has_restricted = false;
        for slot in self.slots.iter_mut().flatten() {
            slot.active = slot.carved > 0;
            self.has_restricted |= slot.is_restricted();
        }
        removed
    }

    fn remove(&mut self, chooses: impl Fn(&Slot) -> bool) -> Vec<Arc<Chunk>> {
        self.merge_free_lists();
        let mut removed = Vec::new();
        for (index, place) in (0..).zip(&mut self.slots) {
            // What is written off no longer counts against the limit, so it must not stay for long.
            let goes =
                |slot: &mut Slot| slot.carved == 0 && (slot.written_off > 0 || chooses(slot));
            if let Some(slot) = place.take_if(goes) {
                self.extents.remove_slot(index);
                self.reserved -= slot.len() - slot.written_off;
                removed.push(slot.chunk);
            }
        }
        removed
    }
}
