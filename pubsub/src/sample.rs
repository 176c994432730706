//! A received sample.

use std::fmt;
use std::ops::Deref;

use ringway::Message;

use crate::queue::HasTopic;

/// A received sample, to keep for any time and on any thread. It dereferences to the payload, which is aligned to 16
/// bytes.
///
/// On shared memory a big sample lies in the publisher's own pages, and the publisher reuses them once it is dropped.
pub struct Sample {
    pub(crate) message: Message,
    pub(crate) missed: u64,
    /// The payload is the start of `message`. The topic follows it, unless `message` has a header, which it starts.
    pub(crate) payload_len: u32,
    pub(crate) publisher: u32,
    pub(crate) topic_len: u8,
    pub(crate) follows_reconnect: bool,
}

impl Sample {
    /// The whole topic, with the prefix.
    #[inline]
    pub fn topic(&self) -> &str {
        // It was checked on arrival, so only a peer that changed it in a shared ring meanwhile gets the default.
        str::from_utf8(self.topic_bytes()).unwrap_or_default()
    }

    /// How many samples were dropped in favour of this one. With [`Newest`](crate::Delivery::Newest) they are those
    /// since the previous sample, and with [`Latest`](crate::Delivery::Latest) those since the previous one of this topic.
    /// With [`Lossless`](crate::Delivery::Lossless) it is 0.
    #[inline]
    pub fn missed(&self) -> u64 {
        self.missed
    }

    /// Which of the subscriber's publishers sent it: 0 for that of `connect`, and else what
    /// [`add`](crate::Subscriber::add) returned.
    #[inline]
    pub fn publisher(&self) -> usize {
        self.publisher as usize
    }

    /// Whether this is its publisher's first sample since the subscriber [connected again](crate::SubscriberOptions::reconnect).
    /// Samples may have been lost before it, and [`missed`](Self::missed) does not count those.
    #[inline]
    pub fn follows_reconnect(&self) -> bool {
        self.follows_reconnect
    }
}

impl HasTopic for Sample {
    #[inline]
    fn topic_bytes(&self) -> &[u8] {
        let header = self.message.header();
        let trailer =
            if header.is_empty() { &self.message[self.payload_len as usize..] } else { header };
        &trailer[..self.topic_len.into()]
    }
}

impl Deref for Sample {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.message[..self.payload_len as usize]
    }
}

impl AsRef<[u8]> for Sample {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sample")
            .field("topic", &self.topic())
            .field("len", &self.len())
            .field("missed", &self.missed)
            .finish_non_exhaustive()
    }
}
