//! Blocks: the ranges of a chunk that buffers are made of.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::chunk::Chunk;
use super::class::SizeClass;
use crate::sys::linux::pages::OwnedPages;

/// What a block is allocated for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The block may be sent, so a shared-memory peer must be able to map its chunk.
    Send,
    /// A message is received into the block, so no peer needs to map its chunk.
    Recv,
}

/// A range of a chunk, with exclusive access to it. A block keeps that access on a free list too.
pub(super) struct Block {
    pub(super) pages: OwnedPages,
    pub(super) chunk: Arc<Chunk>,
    /// `None` for a block that is not from the arena, and does not count against the pool's limit.
    pub(super) origin: Option<Origin>,
}

/// Where in the arena a block came from. It is packed into one word, which keeps a [`Block`] cheap
/// to move.
///
/// | Bits | Content |
/// |---|---|
/// | 0 | Always set, so that `Option<Origin>` is one word too |
/// | 1 | Set while the block is in use for `Purpose::Recv` |
/// | 8 to 15 | The size class |
/// | 32 to 63 | The index of the chunk's slot in the arena |
#[derive(Clone, Copy)]
pub(super) struct Origin(NonZeroU64);

impl Origin {
    const FOR_RECV: u64 = 2;
    const CLASS_SHIFT: u32 = 8;
    const SLOT_SHIFT: u32 = 32;

    #[inline(always)]
    pub(super) fn new(slot: u32, class: SizeClass) -> Self {
        let slot_bits = u64::from(slot) << Self::SLOT_SHIFT;
        let class_bits = (class.index() as u64) << Self::CLASS_SHIFT;
        Self(NonZeroU64::MIN | slot_bits | class_bits)
    }

    #[inline(always)]
    pub(super) fn slot(self) -> u32 {
        (self.0.get() >> Self::SLOT_SHIFT) as u32
    }

    #[inline(always)]
    pub(super) fn class(self) -> SizeClass {
        SizeClass::from_index((self.0.get() >> Self::CLASS_SHIFT) as u8)
    }

    #[inline(always)]
    pub(super) fn is_for_recv(self) -> bool {
        self.0.get() & Self::FOR_RECV != 0
    }

    #[inline(always)]
    pub(super) fn for_recv(self) -> Self {
        Self(self.0 | Self::FOR_RECV)
    }
}
