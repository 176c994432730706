//! The list of this process's connections.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::End;
use crate::sys::linux::process::PerProcess;
use crate::sys::lock;

/// Every end that exists, by its id.
static ENDS: PerProcess<HashMap<u64, Weak<End>>> = PerProcess::new();

pub(super) fn add(end: &Arc<End>) {
    lock(ENDS.get()).insert(end.id, Arc::downgrade(end));
}

pub(super) fn remove(end: &End) {
    if end.common.fork_generation.is_current() {
        lock(ENDS.get()).remove(&end.id);
    }
}

/// This process's connections, oldest first. A forked child has none of its parent's. A connection is listed
/// until the application has dropped both halves and the background thread has finished closing it.
///
/// Holding an `End` does not keep its connection open, but does keep its file descriptors and memory, so
/// drop the list soon.
pub(crate) fn connections() -> Vec<Arc<End>> {
    let mut ends: Vec<_> = lock(ENDS.get()).values().filter_map(Weak::upgrade).collect();
    ends.sort_unstable_by_key(|end| end.id);
    ends
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Connection;

    fn find(id: u64) -> Option<Arc<End>> {
        connections().into_iter().find(|end| end.id == id)
    }

    #[test]
    fn another_thread_reads_the_counters_of_a_listed_connection() {
        let (mut a, mut b) = Connection::pair("shm://").unwrap();
        a.send(b"one").unwrap();
        a.send(&vec![0; 1 << 20]).unwrap();
        b.send(b"three").unwrap();
        a.recv().unwrap();
        let id = a.tx.end.id;
        let stats = std::thread::spawn(move || find(id).unwrap().stats()).join().unwrap();
        assert_eq!(stats, a.stats());
        assert_eq!((stats.messages_sent, stats.bytes_sent), (2, 3 + (1 << 20)));
        assert_eq!((stats.messages_received, stats.bytes_received, stats.copies), (1, 5, 3));
        assert_eq!(stats.buffers_in_flight, 1);
        assert!(stats.backlog_bytes > 1 << 20, "{stats:?}");
    }

    #[test]
    fn a_dropped_connection_leaves_the_list() {
        let (a, b) = Connection::pair("shm://").unwrap();
        let id = a.tx.end.id;
        assert!(b.tx.end.id != id && find(id).is_some());
        drop(a);
        let start = std::time::Instant::now();
        while lock(ENDS.get()).contains_key(&id) {
            assert!(start.elapsed().as_secs() < 30, "it stays listed");
            std::thread::yield_now();
        }
    }
}
