//! The chunks of the peer's pool that are mapped here.
//!
//! The peer marks an index in the shared words when it frees that chunk. Nothing can wake a thread of
//! ours for that without a further descriptor for each connection, so the pool thread reads the words
//! once a second while any chunk is mapped. A message keeps its own chunk mapped in any case.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ringway_ring::Memory;

use super::lane::{CHUNK_TABLE, LaneWords, retired_bit};
use crate::pool::{MaintenanceHandle, MaintenanceTarget};
use crate::sys::linux::pages::PeerPages;
use crate::sys::lock;

/// A tenth of the default idle timeout. One look is four loads.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Table {
    chunks: Vec<Option<PeerPages>>,
    /// Present while a chunk is mapped that the peer may retire.
    listing: Option<MaintenanceHandle>,
}

pub(super) struct Imports {
    /// The lane's words, if the peer has `Features::CHUNK_RELEASE`.
    words: Option<LaneWords>,
    table: Mutex<Table>,
    /// One bit for each index that has a chunk, so that a look which finds nothing takes no lock. It
    /// changes under the table's lock, and is only a hint outside it.
    mapped: [AtomicU64; CHUNK_TABLE / 64],
    this: Weak<Self>,
}

impl Imports {
    pub(super) fn new(words: Option<LaneWords>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            words,
            table: Mutex::default(),
            mapped: Default::default(),
            this: this.clone(),
        })
    }

    pub(super) fn bytes(&self) -> usize {
        lock(&self.table).chunks.iter().flatten().map(PeerPages::len).sum()
    }

    /// The index has been vacated, or is the next one.
    pub(super) fn insert(&self, index: usize, chunk: PeerPages) {
        let mut table = lock(&self.table);
        if index == table.chunks.len() {
            table.chunks.push(None);
        }
        table.chunks[index] = Some(chunk);
        self.mapped[index / 64].fetch_or(retired_bit(index).1, Ordering::Relaxed);
        if self.words.is_some() && table.listing.is_none() {
            table.listing = Some(MaintenanceHandle::new(self.this.clone(), Some(CHECK_PERIOD)));
        }
    }

    /// Unmaps the chunk at `index`, and all that the peer has retired.
    pub(super) fn vacate(&self, index: usize) {
        self.unmap(|other| other == index || self.is_retired(other));
    }

    pub(super) fn clear(&self) {
        self.unmap(|_| true);
    }

    /// Takes all chunks out of this process's resident memory.
    pub(super) fn evict(&self) {
        for chunk in lock(&self.table).chunks.iter().flatten() {
            chunk.pages().evict();
        }
    }

    /// Under the table's lock this is about the chunk that is there: the peer clears the bit before it
    /// publishes a new chunk's descriptor, which is read before `insert` takes that lock.
    fn is_retired(&self, index: usize) -> bool {
        let (offset, bit) = retired_bit(index);
        self.words.as_ref().is_some_and(|words| words.load(offset, Ordering::Relaxed) & bit != 0)
    }

    fn unmap(&self, chooses: impl Fn(usize) -> bool) {
        let mut table = lock(&self.table);
        let mut removed = Vec::new();
        for (index, chunk) in table.chunks.iter_mut().enumerate() {
            if let Some(chunk) = chunk.take_if(|_| chooses(index)) {
                self.mapped[index / 64].fetch_and(!retired_bit(index).1, Ordering::Relaxed);
                removed.push(chunk);
            }
        }
        if table.chunks.iter().all(Option::is_none) {
            table.listing = None;
        }
        // Unmapping takes time by the byte.
        drop(table);
        drop(removed);
    }
}

impl MaintenanceTarget for Imports {
    fn release_expired(&self) {
        let Some(words) = &self.words else { return };
        let any_retired = self.mapped.iter().enumerate().any(|(word, mapped)| {
            let (offset, _) = retired_bit(64 * word);
            words.load(offset, Ordering::Relaxed) & mapped.load(Ordering::Relaxed) != 0
        });
        if any_retired {
            self.unmap(|index| self.is_retired(index));
        }
    }

    fn release_memory(&self) {
        self.release_expired();
    }
}
