//! Credit-based flow control for an RDMA queue pair, where every post consumes one of the peer's
//! posted receives.
//!
//! Invariant: a post always finds a receive. *Data* posts spend credits. *Control* posts spend no
//! credit and earn none; they consume a fixed reserve of extra receives. The reserve suffices
//! because a control post is either made once per connection, or returns a fixed share of the
//! credits that the peer has spent, and the peer reposts a control receive before it sends anything
//! more.

use core::fmt;
use core::ops::BitOr;

/// Ring credit is counted in 64ths of the ring, so a whole ring fits in 7 bits.
const RING_UNITS: usize = 64;

// The credit fields of an `Immediate`: the largest value of each, and its lowest bit.
const RING_MASK: u32 = 0x7f;
const RECEIVES_MASK: u32 = 0x3ff;
const DESCRIPTORS_MASK: u32 = 0x3f;
const RECEIVES_SHIFT: u32 = 7;
const DESCRIPTORS_SHIFT: u32 = 17;

/// The limits that follow from the number of receives that two ends agreed on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CreditLimits {
    receives: u32,
}

impl CreditLimits {
    /// The fewest receives. The receiver may hold back a quarter of the credits, and this many
    /// still leave the sender room.
    pub const MIN_RECEIVES: u32 = 8;
    /// The most receives, so that a credit for all of them fits its 10 bits in an [`Immediate`].
    pub const MAX_RECEIVES: u32 = 512;

    /// The limits for `receives`, clamped to the valid range.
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

    /// Receives to post beyond [`receives`](Self::receives), one for each control post that can be
    /// in flight: eight that each return an eighth of the ring (if there is a ring), four that each
    /// return a quarter of the receives, one per descriptor, and one each for [`Flags::FINISH`],
    /// [`Flags::STOP`] and [`Flags::REPORT_STALLS`].
    pub fn reserve(self, has_ring: bool) -> u32 {
        8 * u32::from(has_ring) + 4 + self.descriptors() + 3
    }
}

// The output keeps the names of release 0.1.0.
impl fmt::Debug for CreditLimits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").field("receives", &self.receives).finish()
    }
}

/// The credits that one end returns to the other.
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

/// The flags of an [`Immediate`].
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

/// The 32 bits of immediate data that go with every post: ring credit in bits 0 to 6, receives in 7
/// to 16, descriptors in 17 to 22, and flags in 23 to 28.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Immediate(u32);

impl Immediate {
    /// The three credit fields together.
    const CREDIT_MASK: u32 = (1 << 23) - 1;
    /// The bits from this one up are reserved.
    const RESERVED_SHIFT: u32 = 29;

    /// Packs `credit` and `flags`.
    #[inline]
    pub fn new(credit: Credit, flags: Flags) -> Self {
        let Credit { ring, receives, descriptors } = credit;
        debug_assert!(
            ring <= RING_MASK && receives <= RECEIVES_MASK && descriptors <= DESCRIPTORS_MASK
        );
        Self(ring | receives << RECEIVES_SHIFT | descriptors << DESCRIPTORS_SHIFT | flags.0)
    }

    /// The immediate in `bits`, or `None` if a reserved bit is set.
    #[inline]
    pub fn from_bits(bits: u32) -> Option<Self> {
        (bits >> Self::RESERVED_SHIFT == 0).then_some(Self(bits))
    }

    /// The bits that go on the wire.
    #[inline]
    pub fn bits(self) -> u32 {
        self.0
    }

    /// The credits that this immediate returns, if any.
    #[inline]
    pub fn credit(self) -> Option<Credit> {
        (self.0 & Self::CREDIT_MASK != 0).then_some(Credit {
            ring: self.0 & RING_MASK,
            receives: self.0 >> RECEIVES_SHIFT & RECEIVES_MASK,
            descriptors: self.0 >> DESCRIPTORS_SHIFT & DESCRIPTORS_MASK,
        })
    }

    /// The flags of this immediate.
    #[inline]
    pub fn flags(self) -> Flags {
        Flags(self.0 & !Self::CREDIT_MASK)
    }
}

// The output keeps the names of release 0.1.0.
impl fmt::Debug for Immediate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Notice").field(&self.0).finish()
    }
}

/// The credits that this end has freed and not yet returned to the peer.
pub struct PendingCredits {
    /// Ring bytes read or skipped.
    pub bytes: u64,
    /// Data receives posted again.
    pub receives: u32,
    /// Descriptors whose payload has been read.
    pub descriptors: u32,
    /// The base-2 logarithm of the bytes in one unit of ring credit.
    unit_shift: u32,
    /// A quarter of the agreed receives. That many pending are worth a control post.
    receive_quarter: u32,
}

impl PendingCredits {
    /// No pending credits, for a ring whose size is a power of two.
    pub fn new(ring_size: usize, limits: CreditLimits) -> Self {
        Self {
            bytes: 0,
            receives: 0,
            descriptors: 0,
            unit_shift: (ring_size / RING_UNITS).ilog2(),
            receive_quarter: limits.receives.div_ceil(4),
        }
    }

    /// Whether the pending credits are worth a control post of their own.
    #[inline]
    pub fn are_due(&self) -> bool {
        self.bytes >> self.unit_shift >= RING_UNITS as u64 / 8
            || self.receives >= self.receive_quarter
            || self.descriptors > 0
    }

    /// Takes as many credits as an [`Immediate`] can carry. Only a peer that overspent can have
    /// more pending than the fields hold, and the excess stays pending.
    #[inline]
    pub fn repay(&mut self) -> Credit {
        let ring_units = self.bytes >> self.unit_shift;
        // One branch tests all three for zero.
        if ring_units | u64::from(self.receives | self.descriptors) == 0 {
            return Credit::default();
        }
        let credit = Credit {
            ring: ring_units.min(RING_MASK.into()) as u32,
            receives: self.receives.min(RECEIVES_MASK),
            descriptors: self.descriptors.min(DESCRIPTORS_MASK),
        };
        self.bytes -= u64::from(credit.ring) << self.unit_shift;
        self.receives -= credit.receives;
        self.descriptors -= credit.descriptors;
        credit
    }
}

// The output keeps the names of release 0.1.0.
impl fmt::Debug for PendingCredits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Debts")
            .field("bytes", &self.bytes)
            .field("receives", &self.receives)
            .field("descriptors", &self.descriptors)
            .field("unit_shift", &self.unit_shift)
            .field("receive_quarter", &self.receive_quarter)
            .finish()
    }
}
