//! The samples that wait for one subscriber, under its `Delivery`. A publisher has such a queue for what it
//! cannot send yet, and a lossy subscriber for what has arrived.
//!
//! Invariant: each sample that is dropped, and the `missed` count that it came with, is added to the `missed`
//! count of a sample that stays.

use std::collections::{HashMap, VecDeque};

use ringway::Result;

use crate::delivery::Delivery;
use crate::invalid_input;

/// The default limit of a queue: ten uncompressed 4K frames, or a million ticks.
pub(crate) const DEFAULT_MAX_BYTES: usize = 256 << 20;

/// What a waiting sample counts as beside its topic and payload: about the memory that keeps track of it.
const ENTRY_BYTES: usize = 192;

/// What a sample counts as against the limit of a queue.
#[inline]
pub(crate) fn queued_size(topic: &[u8], payload_len: usize) -> usize {
    ENTRY_BYTES + topic.len() + payload_len
}

pub(crate) fn check_max_bytes(bytes: usize) -> Result<()> {
    if bytes == 0 { Err(invalid_input("max_queue_bytes must not be zero")) } else { Ok(()) }
}

/// The `Config::max_in_flight` under which a shared-memory subscriber can hold a full queue, with no copy by
/// the transport.
pub(crate) fn max_in_flight_for(max_queue_bytes: usize) -> usize {
    (2 * max_queue_bytes.clamp(2 << 10, 512 << 20)).next_power_of_two()
}

/// A sample, as either end keeps it.
pub(crate) trait Queued {
    fn topic_bytes(&self) -> &[u8];

    /// Whether it holds a buffer of the publisher's pool. Only the publisher asks.
    fn is_pooled(&self) -> bool {
        false
    }
}

struct Entry<T> {
    /// `None` only while a `Vacancy` refers to it.
    item: Option<T>,
    size: usize,
    missed: u64,
}

pub(crate) struct Queue<T> {
    delivery: Delivery,
    /// A lossy queue drops its oldest samples beyond this, except for the last one.
    max_bytes: usize,
    entries: VecDeque<Entry<T>>,
    /// How many entries have left the front. An entry's position is this plus its index.
    head: u64,
    /// For `Latest`, the position of each topic but the first entry's. So a feed of one topic needs no hashing.
    positions: HashMap<Box<[u8]>, u64>,
    bytes: usize,
    pooled_len: usize,
    /// What has been dropped from the front since the last `pop`.
    missed_before_front: u64,
    dropped: u64,
}

/// The place of a sample that is about to be queued.
#[must_use]
pub(crate) struct Vacancy<'a, T> {
    queue: &'a mut Queue<T>,
    index: usize,
}

impl<T: Queued> Queue<T> {
    pub(crate) fn new(delivery: Delivery, max_bytes: usize) -> Self {
        Self {
            delivery,
            max_bytes,
            entries: VecDeque::new(),
            head: 0,
            positions: HashMap::new(),
            bytes: 0,
            pooled_len: 0,
            missed_before_front: 0,
            dropped: 0,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The sum of the samples' `queued_size`.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many of the samples are pooled.
    pub(crate) fn pooled_len(&self) -> usize {
        self.pooled_len
    }

    /// How many samples this queue has ever dropped.
    #[inline]
    pub(crate) fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Makes a place for a sample, and drops the sample that it supersedes. That comes first because the
    /// transport copies a received pool buffer if too many others are held.
    #[inline]
    pub(crate) fn make_room(&mut self, topic: &[u8], size: usize, missed: u64) -> Vacancy<'_, T> {
        self.bytes += size;
        match self.delivery {
            Delivery::Newest(count) if self.len() >= count => self.drop_oldest(),
            Delivery::Latest if !self.is_empty() => {
                if let Some(index) = self.index_of(topic) {
                    let entry = &mut self.entries[index];
                    self.bytes -= entry.size;
                    self.dropped += 1;
                    self.pooled_len -=
                        usize::from(entry.item.take().is_some_and(|item| item.is_pooled()));
                    entry.size = size;
                    entry.missed = entry.missed.saturating_add(missed).saturating_add(1);
                    return Vacancy { queue: self, index };
                }
                self.positions.insert(topic.into(), self.head + self.len() as u64);
            }
            _ => {}
        }
        let index = self.len();
        self.entries.push_back(Entry { item: None, size, missed });
        Vacancy { queue: self, index }
    }

    #[inline]
    fn index_of(&self, topic: &[u8]) -> Option<usize> {
        if self.front()?.0.topic_bytes() == topic {
            return Some(0);
        }
        self.positions.get(topic).map(|position| (position - self.head) as usize)
    }

    /// The next sample, and how many were dropped in its favour.
    #[inline]
    pub(crate) fn front(&self) -> Option<(&T, u64)> {
        let entry = self.entries.front()?;
        Some((entry.item.as_ref()?, entry.missed.saturating_add(self.missed_before_front)))
    }

    /// Takes what `front` shows.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<(T, u64)> {
        let entry = self.entries.pop_front()?;
        self.head += 1;
        self.bytes -= entry.size;
        if !self.positions.is_empty()
            && let Some(Entry { item: Some(next), .. }) = self.entries.front()
        {
            self.positions.remove(next.topic_bytes());
        }
        let missed = entry.missed.saturating_add(std::mem::take(&mut self.missed_before_front));
        let item = entry.item?;
        self.pooled_len -= usize::from(item.is_pooled());
        Some((item, missed))
    }

    pub(crate) fn drop_oldest(&mut self) {
        if let Some((_, missed)) = self.pop() {
            self.missed_before_front = missed.saturating_add(1);
            self.dropped += 1;
        }
    }

    /// Drops the oldest samples until the queue is within its bytes. The entry at `position` is the newest,
    /// wherever it stands.
    #[cold]
    fn trim(&mut self, position: u64) {
        while self.bytes > self.max_bytes && self.len() > 1 {
            if self.head != position {
                self.drop_oldest();
                continue;
            }
            let size = self.entries[0].size;
            if let Some((item, missed)) = self.pop() {
                // It now stands last, so this goes no deeper.
                self.make_room(item.topic_bytes(), size, missed).fill(item);
            }
        }
    }

    /// Drops every sample, and frees the queue's own memory.
    pub(crate) fn clear(&mut self) {
        let dropped = self.dropped + self.len() as u64;
        *self = Self { dropped, ..Self::new(self.delivery, self.max_bytes) };
    }
}

impl<T: Queued> Vacancy<'_, T> {
    #[inline]
    pub(crate) fn fill(self, item: T) {
        let queue = self.queue;
        queue.pooled_len += usize::from(item.is_pooled());
        queue.entries[self.index].item = Some(item);
        if queue.bytes > queue.max_bytes && !queue.delivery.is_lossless() {
            queue.trim(queue.head + self.index as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A topic and a number.
    impl Queued for (&str, u32) {
        fn topic_bytes(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }

    type Item = (&'static str, u32);

    /// Queues samples of size 1 that are numbered from 0, and takes all that are left.
    fn pass(delivery: Delivery, max_bytes: usize, topics: &[&'static str]) -> Vec<(Item, u64)> {
        let mut queue = Queue::new(delivery, max_bytes);
        for (number, &topic) in (0..).zip(topics) {
            queue.make_room(topic.as_bytes(), 1, 0).fill((topic, number));
        }
        let left: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(queue.dropped() as usize, topics.len() - left.len());
        assert_eq!((queue.bytes(), queue.positions.len()), (0, 0));
        left
    }

    #[test]
    fn newest_drops_the_oldest_whatever_its_topic() {
        let left = pass(Delivery::Newest(2), 100, &["a", "b", "a", "c", "a"]);
        assert_eq!(left, [(("c", 3), 3), (("a", 4), 0)]);
    }

    #[test]
    fn latest_keeps_each_topic_in_its_place() {
        let left = pass(Delivery::Latest, 100, &["a", "b", "c", "b", "a", "a"]);
        assert_eq!(left, [(("a", 5), 2), (("b", 3), 1), (("c", 2), 0)]);
    }

    #[test]
    fn the_newest_sample_stays_though_it_has_taken_the_first_place() {
        let mut queue = Queue::new(Delivery::Latest, 10);
        for (number, topic, size) in [(0, "a", 1), (1, "b", 6), (2, "c", 2), (3, "a", 6)] {
            queue.make_room(topic.as_bytes(), size, 0).fill((topic, number));
        }
        assert_eq!(
            [queue.pop(), queue.pop(), queue.pop()],
            [Some((("c", 2), 1)), Some((("a", 3), 1)), None]
        );
    }

    #[test]
    fn only_a_lossy_queue_drops_samples_beyond_its_bytes() {
        let topics = ["a", "b", "b", "c", "a"];
        assert_eq!(pass(Delivery::Latest, 2, &topics), [(("c", 3), 3), (("a", 4), 0)]);
        assert_eq!(pass(Delivery::Lossless, 2, &topics).len(), 5);
    }
}
