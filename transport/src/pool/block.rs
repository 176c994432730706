//! Blocks: the ranges of a chunk that buffers are made of.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::chunk::Chunk;
use super::class::Class;
use crate::sys::linux::pages::OwnedPages;

/// What a buffer is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Send,
    /// A message lands in it, so no peer needs to map it.
    Land,
}

/// A claimed range of a chunk. It keeps its claim while it is on a free list.
pub(super) struct Block {
    pub(super) pages: OwnedPages,
    pub(super) chunk: Arc<Chunk>,
    /// `None` for memory that the arena does not take back.
    pub(super) origin: Option<Origin>,
}

/// A block's slot, class and purpose in one word, which keeps a block small to move.
#[derive(Clone, Copy)]
pub(super) struct Origin(NonZeroU64);

impl Origin {
    const LANDED: u64 = 2;

    #[inline(always)]
    pub(super) fn new(slot: u32, class: Class) -> Self {
        Self(NonZeroU64::MIN | u64::from(slot) << 32 | (class.index() as u64) << 8)
    }

    #[inline(always)]
    pub(super) fn slot(self) -> u32 {
        (self.0.get() >> 32) as u32
    }

    #[inline(always)]
    pub(super) fn class(self) -> Class {
        Class::from_index((self.0.get() >> 8) as u8)
    }

    #[inline(always)]
    pub(super) fn is_landed(self) -> bool {
        self.0.get() & Self::LANDED != 0
    }

    #[inline(always)]
    pub(super) fn landed(self) -> Self {
        Self(self.0 | Self::LANDED)
    }
}
