//! One epoll instance for many sources, each named by an index.
//!
//! The two halves of a connection share file descriptors, and epoll takes each only once. So the
//! invariant: a file descriptor is registered for the union of the events that its sources wait for.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use smallvec::SmallVec;

use crate::error::Result;
use crate::sys::linux::poll::{Epoll, EventFd, SharedFd, WaitSet};

/// The epoll token of the waker's eventfd. Every other token is a file descriptor's number.
const WAKER_TOKEN: u64 = u64::MAX;

/// One source's interest in a file descriptor.
struct FdWatcher {
    source: u32,
    events: PollFlags,
}

#[derive(Default)]
struct FdRegistration {
    /// What the kernel has for this file descriptor.
    registered: WaitSet,
    /// Two are inline, for the halves of a connection.
    watchers: SmallVec<[FdWatcher; 2]>,
}

pub(crate) struct EpollRegistry {
    epoll: Arc<Epoll>,
    by_token: HashMap<u64, FdRegistration>,
}

impl EpollRegistry {
    pub(crate) fn new(epoll: Arc<Epoll>, waker_eventfd: &EventFd) -> Result<Self> {
        epoll.add(waker_eventfd, WAKER_TOKEN)?;
        Ok(Self { epoll, by_token: HashMap::new() })
    }

    /// Changes what `source` waits for from `current` to `wanted`, and stores that in `current`. After
    /// an error the source waits for nothing, and the caller must try again.
    pub(crate) fn update(
        &mut self,
        source: u32,
        current: &mut WaitSet,
        wanted: WaitSet,
    ) -> Result<()> {
        if current.is_same_as(&wanted) {
            return Ok(());
        }
        let previous = std::mem::take(current);
        for (fd, _) in previous.iter() {
            if wanted.events_of(fd).is_none() {
                self.unwatch(source, fd);
            }
        }
        for (fd, events) in wanted.iter() {
            if previous.events_of(fd) == Some(*events) {
                continue;
            }
            if let Err(error) = self.set_events(source, fd, Some(*events)) {
                for (fd, _) in wanted.iter() {
                    self.unwatch(source, fd);
                }
                return Err(error);
            }
        }
        *current = wanted;
        Ok(())
    }

    fn unwatch(&mut self, source: u32, fd: &SharedFd) {
        // This only narrows or deletes a registration, which needs no memory and so cannot fail.
        let _ = self.set_events(source, fd, None);
    }

    fn set_events(&mut self, source: u32, fd: &SharedFd, events: Option<PollFlags>) -> Result<()> {
        let token = fd.as_fd().as_raw_fd() as u64;
        let FdRegistration { registered, watchers } = self.by_token.entry(token).or_default();
        watchers.retain(|watcher| watcher.source != source);
        if let Some(events) = events {
            watchers.push(FdWatcher { source, events });
        }
        let mut union = WaitSet::default();
        for watcher in watchers.iter() {
            union.add(fd.clone(), watcher.events);
        }
        let outcome = self.epoll.update(token, registered, &union);
        if watchers.is_empty() {
            self.by_token.remove(&token);
        }
        outcome
    }

    /// Calls `on_event` with each source that has an event which it waits for.
    pub(crate) fn wait(&self, timeout: Option<Duration>, mut on_event: impl FnMut(u32)) -> Woken {
        let mut woken = Woken::default();
        self.epoll.wait(timeout, |token, events| {
            woken.events += 1;
            woken.is_waker_readable |= token == WAKER_TOKEN;
            let Some(registration) = self.by_token.get(&token) else { return };
            for watcher in &registration.watchers {
                // The kernel reports these two whether or not they are asked for.
                if events.intersects(watcher.events | PollFlags::ERR | PollFlags::HUP) {
                    on_event(watcher.source);
                }
            }
        });
        woken
    }
}

/// The result of `EpollRegistry::wait`.
#[derive(Default)]
pub(crate) struct Woken {
    /// How many file descriptors had an event. With `Epoll::BATCH` of them there may be more.
    pub(crate) events: usize,
    pub(crate) is_waker_readable: bool,
}
