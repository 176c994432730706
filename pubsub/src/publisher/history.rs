//! The last samples of each topic, for subscribers that join later.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::outgoing::Stored;
use crate::queue::Queued;

pub(super) struct History {
    samples_per_topic: usize,
    max_bytes: usize,
    by_sequence: BTreeMap<u64, Stored>,
    /// Each topic's sequences, oldest first. None of the lists is empty.
    by_topic: HashMap<Box<[u8]>, VecDeque<u64>>,
    bytes: usize,
    last_sequence: u64,
}

impl History {
    pub(super) fn new(samples_per_topic: usize, max_bytes: usize) -> Self {
        Self {
            samples_per_topic,
            max_bytes,
            by_sequence: BTreeMap::new(),
            by_topic: HashMap::new(),
            bytes: 0,
            last_sequence: 0,
        }
    }

    /// The sequence of the sample that is to be pushed next.
    pub(super) fn next_sequence(&self) -> u64 {
        self.last_sequence + 1
    }

    pub(super) fn push(&mut self, sample: Stored) {
        self.last_sequence += 1;
        let topic = sample.topic_bytes();
        let sequences = match self.by_topic.get_mut(topic) {
            Some(sequences) => sequences,
            None => self.by_topic.entry(topic.into()).or_default(),
        };
        sequences.push_back(self.last_sequence);
        if sequences.len() > self.samples_per_topic
            && let Some(sequence) = sequences.pop_front()
            && let Some(superseded) = self.by_sequence.remove(&sequence)
        {
            self.bytes -= superseded.size();
        }
        self.bytes += sample.size();
        self.by_sequence.insert(self.last_sequence, sample);
        while self.bytes > self.max_bytes && self.by_sequence.len() > 1 {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        let Some((_, oldest)) = self.by_sequence.pop_first() else { return };
        self.bytes -= oldest.size();
        if let Some(sequences) = self.by_topic.get_mut(oldest.topic_bytes()) {
            sequences.pop_front();
            if sequences.is_empty() {
                self.by_topic.remove(oldest.topic_bytes());
            }
        }
    }

    /// The samples after `sequence`, oldest first.
    pub(super) fn after(&self, sequence: u64) -> impl Iterator<Item = &Stored> {
        self.by_sequence.range(sequence.saturating_add(1)..).map(|(_, sample)| sample)
    }
}
