//! Where the peer's posts land, in either mode, and the receives that they use up.
//!
//! Invariant: a segment lies inside our memory whatever the peer claims, and its bytes are not given
//! back before the reader has left them.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use ringway_ring::{Budget, FRAME_ALIGN};

use crate::error::{Error, Result};
use crate::os::pages::Pages;
use crate::os::queue::{Queue, Span};
use crate::os::verbs::LocalKey;
use crate::wire::handshake::{RdmaMode, Terms};

/// Receives are posted again in batches of this many, or a quarter of all if that is fewer.
const REPOST_BATCH: u32 = 8;

/// The memory that receives are posted with.
#[derive(Clone)]
pub(super) struct Receives {
    pub(super) memory: Pages,
    pub(super) key: LocalKey,
    /// The bytes of each. 0 in write-ring mode, where a receive only takes the immediate.
    pub(super) size: usize,
}

impl Receives {
    fn place(&self, index: u32) -> Range<usize> {
        index as usize * self.size..(index as usize + 1) * self.size
    }

    pub(super) fn post(&self, queue: &Queue, indices: &[u32]) -> io::Result<()> {
        queue.post_receives(indices, |index| Span::new(&self.memory, self.place(index), self.key))
    }
}

/// Frames that have arrived together.
struct Segment {
    bytes: Range<usize>,
    /// Write ring: the bytes skipped at the ring's end just before. Send/receive: the buffer.
    extra: u32,
}

pub(super) struct Landing {
    receives: Receives,
    /// 0 in send/receive mode.
    ring_size: usize,
    segments: VecDeque<Segment>,
    /// Send/receive: the buffer that the reader is in.
    reading: Option<u32>,
    /// Write ring: where the next write lands, and the bytes that the peer has no credit for.
    next: usize,
    occupied: usize,
    /// Ring bytes left by the reader and not yet owed to the peer.
    left: usize,
    /// Receives to post again, and how many of them earn the peer a credit.
    idle: Vec<u32>,
    earned: u32,
    batch: u32,
    /// Frame bytes that have arrived, and how many of them had when something urgent last did.
    arrived: u64,
    pub(super) pressing: u64,
}

impl Landing {
    pub(super) fn new(receives: Receives, terms: Terms) -> Self {
        let budget = Budget::new(terms.receives.into());
        let (all, writes) = (
            (budget.receives() + budget.reserve(true)) as usize,
            terms.mode == RdmaMode::WriteRing,
        );
        Self {
            receives,
            ring_size: if writes { terms.ring_size } else { 0 },
            // Writes that follow one another are joined, so only the wrap starts a segment.
            segments: VecDeque::with_capacity(if writes { 4 } else { all }),
            reading: None,
            next: 0,
            occupied: 0,
            left: 0,
            idle: Vec::with_capacity(all),
            earned: 0,
            batch: REPOST_BATCH.min(budget.receives() / 4),
            arrived: 0,
            pressing: 0,
        }
    }

    /// A receive has completed that holds nothing for the reader.
    #[inline]
    pub(super) fn recycle(&mut self, index: u32, earns: bool) {
        self.idle.push(index);
        self.earned += u32::from(earns);
    }

    /// A receive has completed with `len` bytes of frames.
    #[inline]
    pub(super) fn land(&mut self, index: u32, len: usize, wrap: bool) -> Result<()> {
        self.arrived += len as u64;
        if self.ring_size == 0 {
            if !len.is_multiple_of(FRAME_ALIGN) || len > self.receives.size {
                return Err(Error::protocol("a partial frame"));
            }
            let start = self.receives.place(index).start;
            self.segments.push_back(Segment { bytes: start..start + len, extra: index });
            return Ok(());
        }
        self.recycle(index, true);
        let (skipped, start) = if wrap { (self.ring_size - self.next, 0) } else { (0, self.next) };
        self.next = start + len;
        self.occupied += skipped + len;
        if !len.is_multiple_of(FRAME_ALIGN)
            || self.next > self.ring_size
            || self.occupied > self.ring_size
        {
            self.next = start;
            return Err(Error::protocol("more than the ring has room for"));
        }
        match self.segments.back_mut() {
            Some(last) if !wrap => last.bytes.end = self.next,
            _ => {
                self.segments.push_back(Segment { bytes: start..self.next, extra: skipped as u32 })
            }
        }
        Ok(())
    }

    pub(super) fn press(&mut self) {
        self.pressing = self.arrived;
    }

    /// The reader has left `len` bytes, and with `all` the segment that it was in.
    #[inline]
    pub(super) fn leave(&mut self, len: usize, all: bool) {
        if self.ring_size != 0 {
            self.left += len;
        } else if let Some(index) = self.reading.take_if(|_| all) {
            self.recycle(index, true);
        }
    }

    /// The next segment, for a reader that has left the last.
    #[inline]
    pub(super) fn enter(&mut self) -> Option<Range<usize>> {
        let Segment { bytes, extra } = self.segments.pop_front()?;
        if self.ring_size == 0 {
            self.reading = Some(extra);
        } else {
            self.left += extra as usize;
        }
        Some(bytes)
    }

    /// Gives up all that is unread. The peer's posts must still find receives.
    pub(super) fn discard(&mut self) {
        self.leave(0, true);
        while self.enter().is_some() {
            self.leave(0, true);
        }
    }

    /// Whether enough has gathered to be worth the poster's lock. A reader that stays away withholds
    /// this 64th of the ring, its stride of a 16th, debts of an eighth and its last frame: under half,
    /// which leaves the writer room for the longest frame and the skip before it.
    #[inline]
    pub(super) fn is_worth_returning(&self) -> bool {
        self.earned >= self.batch || self.left > self.ring_size / 64
    }

    /// Posts the idle receives. Returns the receives and ring bytes that are now owed to the peer.
    pub(super) fn give_back(&mut self, queue: &Queue) -> io::Result<(u32, usize)> {
        let posted = self.receives.post(queue, &self.idle);
        self.idle.clear();
        self.occupied -= self.left;
        posted.map(|()| (std::mem::take(&mut self.earned), std::mem::take(&mut self.left)))
    }
}
