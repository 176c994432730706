//! Tracks which chunks of our pool the peer has mapped, and tells the peer when one is freed.
//!
//! Invariant: an index is marked retired only while no descriptor that names it is unread.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::lane::{LaneWords, MAX_CHUNKS, retired_bit};
use crate::pool::Exporter;
use crate::sys::lock;

pub(super) struct Exports {
    /// The lane's words, if the peer has `Features::CHUNK_RELEASE`.
    words: Option<LaneWords>,
    /// The id of the chunk at each index of the peer's table, until that chunk is freed.
    ids: Mutex<Vec<Option<u64>>>,
}

impl Exports {
    pub(super) fn new(words: Option<LaneWords>) -> Arc<Self> {
        Arc::new(Self { words, ids: Mutex::default() })
    }

    /// Assigns an index to a chunk whose file has been passed. If the table is full,
    /// `least_recently_used` picks the index to replace.
    pub(super) fn insert(&self, chunk: u64, least_recently_used: impl FnOnce() -> usize) -> usize {
        let mut ids = lock(&self.ids);
        let index = match ids.iter().position(Option::is_none) {
            Some(vacant) => vacant,
            None if ids.len() == MAX_CHUNKS => least_recently_used(),
            None => {
                ids.push(None);
                ids.len() - 1
            }
        };
        ids[index] = Some(chunk);
        if let Some(words) = &self.words {
            let (offset, bit) = retired_bit(index);
            // The descriptor that follows publishes the cleared bit.
            words.word(offset).fetch_and(!bit, Ordering::Relaxed);
        }
        index
    }

    /// Marks every index retired. The connection has ended, and the peer is done with every buffer.
    pub(super) fn retire_all(&self) {
        let mut ids = lock(&self.ids);
        for index in 0..ids.len() {
            self.mark_retired(index);
        }
        ids.clear();
    }

    /// Forgets every chunk without retiring it. The connection has ended, and the peer may still
    /// read from chunks that this end frees later.
    pub(super) fn forget_all(&self) {
        lock(&self.ids).clear();
    }

    fn mark_retired(&self, index: usize) {
        if let Some(words) = &self.words {
            let (offset, bit) = retired_bit(index);
            // The bit publishes no data: the peer only unmaps the chunk.
            words.word(offset).fetch_or(bit, Ordering::Relaxed);
        }
    }
}

impl Exporter for Exports {
    fn retire(&self, chunk: u64) {
        let mut ids = lock(&self.ids);
        if let Some(index) = ids.iter().position(|id| *id == Some(chunk)) {
            ids[index] = None;
            self.mark_retired(index);
        }
    }
}
