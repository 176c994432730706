//! A received sample.

use std::cell::Cell;
use std::fmt;
use std::ops::Deref;

use ringway::{Message, MessageRef};

use crate::queue::Queued;

/// The longest record that is copied straight from the ring.
const SHORT_LEN: usize = 128;

/// A received sample, to keep for any time and on any thread. It dereferences to the payload, which is
/// aligned to 16 bytes.
///
/// On shared memory a big sample lies in the publisher's own pages, and the publisher reuses them once it is
/// dropped.
pub struct Sample {
    /// `None` only while it is being dropped.
    inner: Option<Box<Inner>>,
}

thread_local! {
    /// The memory of the last sample that this thread has dropped, so that a stream of them allocates nothing.
    static SPARE: Cell<Option<Box<Inner>>> = const { Cell::new(None) };
}

/// This is boxed because moving it through the layers of a receive would double the time of that receive.
struct Inner {
    record: RecordBytes,
    /// The payload starts the record. The topic follows it, or else starts the header of a message that has
    /// one.
    payload_len: usize,
    topic_len: usize,
    origin: Origin,
}

impl Inner {
    fn new() -> Box<Self> {
        let record = RecordBytes::Short(Default::default());
        Box::new(Self { record, payload_len: 0, topic_len: 0, origin: Origin::default() })
    }
}

enum RecordBytes {
    /// `u128` gives it the alignment of a message.
    Short([u128; SHORT_LEN / size_of::<u128>()]),
    Long(Message),
}

/// Where a sample stands in its subscriber's feed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    pub(crate) missed: u64,
    pub(crate) subscription: usize,
    pub(crate) follows_reconnect: bool,
}

impl Sample {
    /// Takes a message that has been parsed as a sample.
    #[inline(always)]
    pub(crate) fn new(message: MessageRef<'_>, payload_len: usize, topic_len: usize) -> Self {
        let is_short = message.len() <= SHORT_LEN && message.header().is_empty();
        let mut inner = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(Inner::new);
        inner.payload_len = payload_len;
        inner.topic_len = topic_len;
        match &mut inner.record {
            RecordBytes::Short(words) if is_short => {
                bytemuck::bytes_of_mut(words)[..message.len()].copy_from_slice(&message)
            }
            record => *record = RecordBytes::Long(message.into_owned()),
        }
        Self { inner: Some(inner) }
    }

    #[inline(always)]
    fn inner(&self) -> &Inner {
        self.inner.as_ref().expect("present until drop")
    }

    #[inline(always)]
    pub(crate) fn with_origin(mut self, origin: Origin) -> Self {
        self.inner.as_mut().expect("present until drop").origin = origin;
        self
    }

    #[inline(always)]
    fn body(&self) -> &[u8] {
        match &self.inner().record {
            RecordBytes::Short(words) => bytemuck::bytes_of(words),
            RecordBytes::Long(message) => message,
        }
    }

    /// The whole topic, with the prefix.
    #[inline]
    pub fn topic(&self) -> &str {
        // It was checked on arrival, so only a peer that changed it in a shared ring meanwhile gets the
        // default.
        str::from_utf8(self.topic_bytes()).unwrap_or_default()
    }

    /// How many samples were dropped in favour of this one. With [`Newest`](crate::Delivery::Newest) they are
    /// those since the previous sample, and with [`Latest`](crate::Delivery::Latest) those since the previous
    /// one of this topic. With [`Lossless`](crate::Delivery::Lossless) it is 0. What `Latest` drops at
    /// `max_queue_bytes` is counted on the next sample, whatever its topic.
    #[inline]
    pub fn missed(&self) -> u64 {
        self.inner().origin.missed
    }

    /// Which of the subscriber's subscriptions it came by: 0 for that of `connect`, and else what
    /// [`add`](crate::Subscriber::add) returned.
    #[inline]
    pub fn subscription(&self) -> usize {
        self.inner().origin.subscription
    }

    /// Whether this is its publisher's first sample since the subscriber [connected
    /// again](crate::SubscriberOptions::reconnect). Samples may have been lost before it, and
    /// [`missed`](Self::missed) does not count those.
    #[inline]
    pub fn follows_reconnect(&self) -> bool {
        self.inner().origin.follows_reconnect
    }
}

impl Drop for Sample {
    #[inline]
    fn drop(&mut self) {
        if let Some(mut inner) = self.inner.take() {
            if matches!(inner.record, RecordBytes::Long(_)) {
                inner.record = RecordBytes::Short(Default::default());
            }
            // This fails only while the thread is ending, and then frees the memory.
            let _ = SPARE.try_with(|spare| spare.set(Some(inner)));
        }
    }
}

impl Queued for Sample {
    #[inline]
    fn topic_bytes(&self) -> &[u8] {
        let trailer = match &self.inner().record {
            RecordBytes::Long(message) if !message.header().is_empty() => message.header(),
            _ => &self.body()[self.inner().payload_len..],
        };
        &trailer[..self.inner().topic_len]
    }
}

impl Deref for Sample {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.body()[..self.inner().payload_len]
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
            .field("missed", &self.missed())
            .finish_non_exhaustive()
    }
}
