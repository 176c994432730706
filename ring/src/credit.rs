//! Credits for a link on which every post uses up one of the peer's posted receives.
//!
//! Invariant: a post always finds a receive. *Data* posts spend credits. *Control* posts spend
//! none and earn none; they land in a fixed reserve of extra receives. The reserve suffices because
//! a control post is either made once per connection, or repays a fixed share of what the peer had
//! outstanding, and the peer reposts a control receive before it sends anything more.

use core::ops::BitOr;

/// Ring credit is counted in 64ths of the ring, so a whole ring fits in 7 bits.
const RING_UNITS: usize = 64;

/// The sizes that follow from the number of receives that two ends agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CreditLimits {
    receives: u32,
}

impl CreditLimits {
    /// The fewest receives for which a quarter held back still leaves the sender room.
    pub const MIN_RECEIVES: u32 = 8;
    /// The most, which keeps a credit within its 10 bits.
    pub const MAX_RECEIVES: u32 = 512;

    /// The budget nearest to `receives`.
    pub fn new(receives: u32) -> Self {
        Self { receives: receives.clamp(Self::MIN_RECEIVES, Self::MAX_RECEIVES) }
    }

    /// Data posts that may be outstanding.
    #[inline]
    pub fn receives(self) -> u32 {
        self.receives
    }

    /// Descriptors that may be outstanding. Each needs a receive in the reserve.
    pub fn descriptors(self) -> u32 {
        (self.receives / 6).clamp(2, 32)
    }

    /// Receives to post beyond [`receives`](Self::receives): eight for the eighths of the ring if
    /// there is one, four for the quarters of the receives, one per descriptor, and one each for
    /// finish, stop and report-stalls.
    pub fn reserve(self, has_ring: bool) -> u32 {
        8 * u32::from(has_ring) + 4 + self.descriptors() + 3
    }
}

/// What one end gives back to the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    /// Ring space, in 64ths of the ring.
    pub ring: u32,
    /// Receives posted again.
    pub receives: u32,
    /// Descriptors whose payload has been read.
    pub descriptors: u32,
}

impl Credit {
    /// The ring space in bytes.
    #[inline]
    pub fn ring_bytes(self, ring_size: usize) -> u64 {
        u64::from(self.ring) * (ring_size / RING_UNITS) as u64
    }
}

/// The flags of a [`Immediate`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(u32);

impl Flags {
    /// No flag.
    pub const NONE: Self = Self(0);
    /// The post carries no data and spent no credit.
    pub const CONTROL: Self = Self(1 << 23);
    /// The data starts at the beginning of the ring.
    pub const WRAP: Self = Self(1 << 24);
    /// The data holds an urgent message, or the sender has stalled.
    pub const URGENT: Self = Self(1 << 25);
    /// No data follows.
    pub const FINISH: Self = Self(1 << 26);
    /// The receiver has gone and will read nothing more.
    pub const STOP: Self = Self(1 << 27);
    /// The receiver sleeps through ordinary messages, and must be told when the sender stalls.
    pub const REPORT_STALLS: Self = Self(1 << 28);

    /// Whether any flag of `other` is set.
    #[inline]
    pub fn any(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for Flags {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The 32 bits that go with every post: ring credit in bits 0 to 6, receives in 7 to 16,
/// descriptors in 17 to 22, and flags in 23 to 28.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Immediate(u32);

impl Immediate {
    const CREDIT: u32 = (1 << 23) - 1;

    /// Packs a notice.
    #[inline]
    pub fn new(credit: Credit, flags: Flags) -> Self {
        debug_assert!(credit.ring < 1 << 7 && credit.receives < 1 << 10 && credit.descriptors < 64);
        Self(credit.ring | credit.receives << 7 | credit.descriptors << 17 | flags.0)
    }

    /// The notice in `bits`, or `None` if a reserved bit is set.
    #[inline]
    pub fn from_bits(bits: u32) -> Option<Self> {
        (bits >> 29 == 0).then_some(Self(bits))
    }

    /// The notice as it travels.
    #[inline]
    pub fn bits(self) -> u32 {
        self.0
    }

    /// What it gives back, if anything.
    #[inline]
    pub fn credit(self) -> Option<Credit> {
        (self.0 & Self::CREDIT != 0).then_some(Credit {
            ring: self.0 & 0x7f,
            receives: self.0 >> 7 & 0x3ff,
            descriptors: self.0 >> 17 & 0x3f,
        })
    }

    /// Its flags.
    #[inline]
    pub fn flags(self) -> Flags {
        Flags(self.0 & !Self::CREDIT)
    }
}

/// What this end has finished with and not yet told the peer.
#[derive(Debug)]
pub struct PendingCredits {
    /// Ring bytes read or skipped.
    pub bytes: u64,
    /// Data receives posted again.
    pub receives: u32,
    /// Descriptors whose payload has been read.
    pub descriptors: u32,
    unit_shift: u32,
    receive_quarter: u32,
}

impl PendingCredits {
    /// No debts, for a ring whose size is a power of two.
    pub fn new(ring_size: usize, budget: CreditLimits) -> Self {
        Self {
            bytes: 0,
            receives: 0,
            descriptors: 0,
            unit_shift: (ring_size / RING_UNITS).ilog2(),
            receive_quarter: budget.receives.div_ceil(4),
        }
    }

    /// Whether they are worth a control post of their own.
    #[inline]
    pub fn are_due(&self) -> bool {
        self.bytes >> self.unit_shift >= RING_UNITS as u64 / 8
            || self.receives >= self.receive_quarter
            || self.descriptors > 0
    }

    /// Takes all that a notice can carry. A peer that overspent gets no more than the fields hold.
    #[inline]
    pub fn repay(&mut self) -> Credit {
        if self.bytes >> self.unit_shift | u64::from(self.receives | self.descriptors) == 0 {
            return Credit::default();
        }
        let credit = Credit {
            ring: (self.bytes >> self.unit_shift).min(0x7f) as u32,
            receives: self.receives.min(0x3ff),
            descriptors: self.descriptors.min(0x3f),
        };
        self.bytes -= u64::from(credit.ring) << self.unit_shift;
        self.receives -= credit.receives;
        self.descriptors -= credit.descriptors;
        credit
    }
}
