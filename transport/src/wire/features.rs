//! The 24 feature bits of a handshake. A client offers some, and the listener answers with those
//! that both ends have. Release 0.1.0 sends none and ignores them all.

/// A set of feature bits. One from a peer may hold bits that this release does not know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features(u32);

impl Features {
    pub(crate) const NONE: Self = Self(0);
    /// Shared memory only: the sender tells the receiver to unmap chunks.
    pub(crate) const CHUNK_RELEASE: Self = Self(1 << 0);
    /// The ends have exchanged records before this request. In a negative answer: the listener knows records.
    pub(crate) const RECORDS: Self = Self(1 << 1);
    /// The connection can be turned into an endpoint of one-sided access.
    pub(crate) const ONE_SIDED: Self = Self(1 << 2);
    /// An end that aborts may tell its peer why.
    pub(crate) const ABORT_REASON: Self = Self(1 << 3);
    /// In a request: the client takes a long answer. In an answer: its user data is in a block.
    pub(crate) const LONG_ANSWER: Self = Self(1 << 4);

    pub(crate) const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) const fn difference(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub(crate) const fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub(super) fn from_le_bytes([low, middle, high]: [u8; 3]) -> Self {
        Self(u32::from_le_bytes([low, middle, high, 0]))
    }

    pub(super) fn to_le_bytes(self) -> [u8; 3] {
        let [low, middle, high, _] = self.0.to_le_bytes();
        [low, middle, high]
    }
}
