//! What a subscriber gets when it is slower than its publisher.

use std::fmt;

/// What a subscriber gets when it is slower than its publisher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Delivery {
    /// Every sample, in order. The publisher waits for this subscriber, unless it has set a limit at which to
    /// [evict](crate::PublisherOptions::evict_after) it.
    Lossless,
    /// The newest samples, in order: at most this many wait to be received, and the oldest is dropped for a
    /// new one. The number is at least 1.
    Newest(usize),
    /// The latest sample of each topic. A new sample takes the place of the one of its topic that waits, so
    /// topics take turns, and a busy one cannot hide a quiet one.
    Latest,
}

impl Delivery {
    #[inline]
    pub(crate) fn is_lossless(self) -> bool {
        matches!(self, Self::Lossless)
    }
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lossless => f.write_str("lossless"),
            Self::Newest(count) => write!(f, "newest {count}"),
            Self::Latest => f.write_str("latest"),
        }
    }
}
