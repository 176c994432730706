//! The lock around a publisher's `Table`.
//!
//! An application that publishes without a pause takes the lock again nanoseconds after releasing it, and a
//! plain mutex would let that starve the other threads. So they pass through `turnstile`, and the application
//! waits for them there.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ringway::ForkGuard;

use super::status::SubscriberStatus;
use super::table::Table;

/// How many connections one hold of the lock reads reports from. On TCP each takes a system call or two.
const REPORTS_PER_LOCK: usize = 16;

pub(super) struct Shared {
    table: Mutex<Table>,
    turnstile: Mutex<()>,
    /// Set while a thread holds `turnstile`. It is only a hint, so its accesses are relaxed.
    is_contended: AtomicBool,
    /// In a forked child the locks may be held for ever.
    pub(super) fork_guard: ForkGuard,
}

/// A panic under these locks can only come from the application's `fill`, waker or logger, and leaves the
/// table whole.
#[inline(always)]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    pub(super) fn new(table: Table) -> Self {
        Self {
            table: Mutex::new(table),
            turnstile: Mutex::new(()),
            is_contended: AtomicBool::new(false),
            fork_guard: ForkGuard::new(),
        }
    }

    #[inline(always)]
    pub(super) fn lock_to_publish(&self) -> MutexGuard<'_, Table> {
        if self.is_contended.load(Ordering::Relaxed) {
            drop(lock(&self.turnstile));
        }
        lock(&self.table)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Table> {
        let _turn = lock(&self.turnstile);
        self.is_contended.store(true, Ordering::Relaxed);
        let table = lock(&self.table);
        self.is_contended.store(false, Ordering::Relaxed);
        table
    }

    /// Reads the reports of the subscribers that keep up, which nothing else need do. It removes those that
    /// have left.
    pub(super) fn collect_reports(&self) {
        let mut next_id = 0;
        loop {
            let mut table = self.lock();
            let mut index = table.subscriptions.partition_point(|each| each.id() < next_id);
            for _ in 0..REPORTS_PER_LOCK {
                let Some(subscription) = table.subscriptions.get_mut(index) else { return };
                next_id = subscription.id() + 1;
                let read = match &mut subscription.conn {
                    Some(conn) => subscription.flow.read_reports(conn),
                    None => Ok(()),
                };
                match read {
                    Ok(()) => index += 1,
                    Err(error) => table.subscriptions.remove(index).end(&error),
                }
            }
        }
    }

    pub(super) fn subscribers(&self) -> Vec<SubscriberStatus> {
        if self.fork_guard.check().is_err() {
            return Vec::new();
        }
        self.collect_reports();
        let table = self.lock();
        let current = table.subscriptions.iter().filter(|each| each.eviction.is_none());
        current.map(|each| each.status()).collect()
    }
}
