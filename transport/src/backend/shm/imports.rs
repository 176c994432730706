//! The chunks of the peer's pool that are mapped here.
//!
//! The peer marks an index as retired in the shared words when it frees that chunk. Waking a thread
//! of ours for that would take one more file descriptor for each connection, so the pool thread
//! reads the words once a second while any chunk is mapped.
//!
//! Invariant: a message keeps its own chunk mapped, whatever happens to this table.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ringway_ring::Memory;

use super::lane::{LaneWords, MAX_CHUNKS, retired_bit};
use crate::pool::{MaintenanceHandle, MaintenanceTarget};
use crate::sys::linux::pages::PeerPages;
use crate::sys::lock;

/// A tenth of the default idle timeout. One check reads four shared words.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Table {
    chunks: Vec<Option<PeerPages>>,
    /// Has the pool thread check for retired chunks. Present while a chunk is mapped that the peer
    /// may retire.
    maintenance: Option<MaintenanceHandle>,
}

pub(super) struct Imports {
    /// The lane's words, if the peer has `Features::CHUNK_RELEASE`.
    words: Option<LaneWords>,
    table: Mutex<Table>,
    /// One bit for each index that has a chunk, so that a check that finds nothing takes no lock.
    /// The bits change under the lock of `table`, and are only a hint outside it, so accesses are
    /// relaxed.
    mapped: [AtomicU64; MAX_CHUNKS / 64],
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

    /// The total length of the mapped chunks.
    pub(super) fn bytes(&self) -> usize {
        lock(&self.table).chunks.iter().flatten().map(PeerPages::len).sum()
    }

    /// `index` must have been emptied by `unmap_for_reuse`, or be the table's length.
    pub(super) fn insert(&self, index: usize, chunk: PeerPages) {
        let mut table = lock(&self.table);
        if index == table.chunks.len() {
            table.chunks.push(None);
        }
        table.chunks[index] = Some(chunk);
        self.mapped[index / 64].fetch_or(retired_bit(index).1, Ordering::Relaxed);
        if self.words.is_some() && table.maintenance.is_none() {
            table.maintenance = Some(MaintenanceHandle::new(self.this.clone(), Some(CHECK_PERIOD)));
        }
    }

    /// Unmaps the chunk at `index`, and all that the peer has retired.
    pub(super) fn unmap_for_reuse(&self, index: usize) {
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

    /// Under the lock of `table`, the answer is about the chunk that is now at `index`: the peer
    /// clears the bit before it publishes a new chunk's descriptor, and that descriptor is read
    /// before `insert` takes the lock.
    fn is_retired(&self, index: usize) -> bool {
        let (offset, bit) = retired_bit(index);
        self.words.as_ref().is_some_and(|words| words.load(offset, Ordering::Relaxed) & bit != 0)
    }

    fn unmap(&self, should_unmap: impl Fn(usize) -> bool) {
        let mut table = lock(&self.table);
        let mut removed = Vec::new();
        for (index, chunk) in table.chunks.iter_mut().enumerate() {
            if let Some(chunk) = chunk.take_if(|_| should_unmap(index)) {
                self.mapped[index / 64].fetch_and(!retired_bit(index).1, Ordering::Relaxed);
                removed.push(chunk);
            }
        }
        if table.chunks.iter().all(Option::is_none) {
            table.maintenance = None;
        }
        // Unmapping takes time in proportion to the size, so the lock is released first.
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
