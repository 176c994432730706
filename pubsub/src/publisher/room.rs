//! Waiting until no lossless subscriber of a topic is behind, in a blocking call, an event loop or a task.
//!
//! Invariant: a waiter leaves its waker in the table under the same hold of the lock that found the
//! subscriber behind.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, MutexGuard};

use ringway::{Error, ErrorKind, Result};

use super::shared::Shared;
use super::table::Table;
use super::wakers::{EventFd, thread_waker};
use crate::deadline::Deadline;
use crate::text::check_topic;

/// The application's way to the table.
pub(super) struct TableAccess {
    pub(super) shared: Arc<Shared>,
    /// Made by `descriptor`.
    readiness_fd: Option<Arc<EventFd>>,
}

impl TableAccess {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, readiness_fd: None }
    }

    pub(super) fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.shared.fork_guard.check()?;
        let readiness_fd = match self.readiness_fd.take() {
            Some(readiness_fd) => readiness_fd,
            None => EventFd::new()?,
        };
        Ok((**self.readiness_fd.insert(readiness_fd)).as_fd())
    }

    /// Checks `topic`, and locks the table once a sample of it can be published.
    #[inline(always)]
    pub(super) fn lock_with_room(
        &self,
        topic: &str,
        deadline: Deadline,
    ) -> Result<MutexGuard<'_, Table>> {
        check_topic(topic)?;
        self.shared.fork_guard.check()?;
        let table = self.shared.lock_to_publish();
        if table.failure.is_none() && table.blocker(topic.as_bytes()).is_none() {
            return Ok(table);
        }
        self.wait_for_room(table, topic, deadline)
    }

    #[cold]
    fn wait_for_room<'a>(
        &'a self,
        mut table: MutexGuard<'a, Table>,
        topic: &str,
        deadline: Deadline,
    ) -> Result<MutexGuard<'a, Table>> {
        loop {
            if let Some(failure) = &table.failure {
                return Err(failure.clone());
            }
            let Some(blocker) = table.blocker(topic.as_bytes()) else { return Ok(table) };
            if deadline.has_passed() {
                let subscriber = blocker.status();
                let kind =
                    if deadline == Deadline::Now { ErrorKind::Full } else { ErrorKind::TimedOut };
                self.arm_descriptor(&mut table);
                let text =
                    format!("{subscriber} is lossless, and {} samples behind", subscriber.lag);
                return Err(Error::new(kind, text));
            }
            // An event loop that was waiting is replaced as the waiter, and so must try again.
            if let Some(earlier_waiter) = table.waiter.replace(thread_waker()) {
                earlier_waiter.wake();
            }
            drop(table);
            std::thread::park_timeout(deadline.remaining().unwrap_or(std::time::Duration::MAX));
            table = self.shared.lock_to_publish();
            // If it stayed, the next wait would take it for an event loop's, wake itself, and never sleep.
            table.waiter = None;
        }
    }

    fn arm_descriptor(&self, table: &mut Table) {
        if let Some(readiness_fd) = &self.readiness_fd {
            readiness_fd.clear();
            table.waiter = Some(readiness_fd.clone().into());
        }
    }

    /// Has `waker` woken when a call that has just failed with `Full` is worth repeating.
    #[cfg(feature = "tokio")]
    pub(super) fn wake_when_room(&self, topic: &str, waker: &std::task::Waker) {
        let mut table = self.shared.lock_to_publish();
        if table.failure.is_none() && table.blocker(topic.as_bytes()).is_some() {
            table.waiter = Some(waker.clone());
        } else {
            waker.wake_by_ref();
        }
    }
}
