//! Where the peer's posts land, in either mode, and the receives that they use up.
//!
//! Invariant: a segment lies inside our memory whatever the peer claims, and its bytes are not given
//! back before the reader has left them.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use ringway_ring::{CreditLimits, FRAME_ALIGN};

use crate::error::{Error, Result};
use crate::sys::linux::pages::PeerPages;
use crate::sys::verbs::memory::LocalKey;
use crate::sys::verbs::queue::{Queue, Span};
use crate::wire::handshake::{Params, RdmaMode};

/// Receives are posted again in batches of this many, or an eighth of all if that is fewer.
const REPOST_BATCH: u32 = 16;

/// The memory that receives are posted with.
#[derive(Clone)]
pub(super) struct Receives {
    pub(super) memory: PeerPages,
    pub(super) key: LocalKey,
    /// The bytes of each. 0 in write-ring mode, where a receive only takes the immediate.
    pub(super) size: usize,
}

impl Receives {
    fn place(&self, index: u32) -> Range<usize> {
        index as usize * self.size..(index as usize + 1) * self.size
    }

    pub(super) fn post(&self, queue: &Queue, indices: &[u32]) -> io::Result<()> {
        if self.size == 0 {
            return queue.post_empty_receives(indices.len());
        }
        queue.post_receives(indices, |index| {
            Span::new(self.memory.pages(), self.place(index), self.key)
        })
    }
}

/// Frames that have arrived together.
struct Segment {
    bytes: Range<usize>,
    /// Write ring: the bytes skipped between it and the ring's end. Send/receive: its buffer.
    extra: u32,
}

pub(super) struct Landing {
    receives: Receives,
    /// 0 in send/receive mode.
    ring_size: usize,
    segments: VecDeque<Segment>,
    /// The `extra` of the segment that the reader is in.
    reading: Option<u32>,
    /// Write ring: what has landed in this lap behind the segments. Writes are joined here.
    latest: Range<usize>,
    /// Write ring: the bytes that the peer has credit for.
    room: usize,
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
    pub(super) fn new(receives: Receives, params: Params) -> Self {
        let (budget, writes) =
            (CreditLimits::new(params.receives.into()), params.mode == RdmaMode::WriteRing);
        let all = (budget.receives() + budget.reserve(writes)) as usize;
        let ring_size = if writes { params.ring_size } else { 0 };
        Self {
            receives,
            ring_size,
            segments: VecDeque::with_capacity(if writes { 2 } else { all }),
            reading: None,
            latest: 0..0,
            room: ring_size,
            left: 0,
            idle: Vec::with_capacity(all),
            earned: 0,
            batch: REPOST_BATCH.min(budget.receives() / 8),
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

    /// The next write starts at the beginning of the ring.
    pub(super) fn wrap(&mut self) -> Result<()> {
        if self.ring_size > 0 {
            let skipped = self.ring_size - self.latest.end;
            self.room = self.room.checked_sub(skipped).ok_or_else(overrun)?;
            let bytes = std::mem::take(&mut self.latest);
            self.segments.push_back(Segment { bytes, extra: skipped as u32 });
        }
        Ok(())
    }

    /// A receive has completed with `len` bytes of frames.
    #[inline(always)]
    pub(super) fn land(&mut self, index: u32, len: usize) -> Result<()> {
        if !len.is_multiple_of(FRAME_ALIGN) {
            return Err(Error::protocol("a partial frame"));
        }
        self.arrived += len as u64;
        if len <= self.room && self.latest.end + len <= self.ring_size {
            self.room -= len;
            self.latest.end += len;
            self.recycle(index, true);
        } else if len <= self.receives.size {
            let start = self.receives.place(index).start;
            self.segments.push_back(Segment { bytes: start..start + len, extra: index });
        } else {
            return Err(overrun());
        }
        Ok(())
    }

    pub(super) fn press(&mut self) {
        self.pressing = self.arrived;
    }

    /// The reader has left `len` bytes, and with `all` the segment that it was in.
    #[inline]
    pub(super) fn leave(&mut self, len: usize, all: bool) {
        let extra = self.reading.take_if(|_| all);
        if self.ring_size != 0 {
            self.left += len + extra.unwrap_or(0) as usize;
        } else if let Some(index) = extra {
            self.recycle(index, true);
        }
    }

    /// The next bytes, for a reader that has left the last. There may be none in them.
    #[inline]
    pub(super) fn enter(&mut self) -> Option<Range<usize>> {
        if let Some(Segment { bytes, extra }) = self.segments.pop_front() {
            self.reading = Some(extra);
            return Some(bytes);
        }
        let end = self.latest.end;
        Some(std::mem::replace(&mut self.latest, end..end)).filter(|bytes| !bytes.is_empty())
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
        self.room += self.left;
        posted.map(|()| (std::mem::take(&mut self.earned), std::mem::take(&mut self.left)))
    }
}

#[cold]
fn overrun() -> Error {
    Error::protocol("more than there is room for")
}
