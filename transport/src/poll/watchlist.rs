//! One epoll instance for many sources. The two halves of a connection share descriptors, and epoll
//! takes each only once, so a descriptor is watched for the union of what its sources ask for.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::event::PollFlags;
use smallvec::SmallVec;

use crate::error::Result;
use crate::sys::linux::poll::{Epoll, EventFd, SharedFd, WaitSet};

/// No descriptor has this number.
const ALARM: u64 = u64::MAX;

#[derive(Default)]
struct Watchers {
    registered: WaitSet,
    sources: SmallVec<[(u32, PollFlags); 2]>,
}

pub(super) struct Watchlist {
    epoll: Epoll,
    by_descriptor: HashMap<u64, Watchers>,
}

impl Watchlist {
    /// `alarm` ends a wait on behalf of no source.
    pub(super) fn new(alarm: &EventFd) -> Result<Self> {
        let epoll = Epoll::new()?;
        epoll.add(alarm, ALARM)?;
        Ok(Self { epoll, by_descriptor: HashMap::new() })
    }

    /// Changes what `source` waits for from `current` to `wanted`. After an error, call it again.
    pub(super) fn update(
        &mut self,
        source: u32,
        current: &mut WaitSet,
        wanted: WaitSet,
    ) -> Result<()> {
        for (fd, _) in current.iter().filter(|(fd, _)| wanted.events_of(fd).is_none()) {
            // It only narrows or deletes a registration, which needs no memory.
            let _ = self.set(source, fd, None);
        }
        let outcome = wanted
            .iter()
            .filter(|(fd, new)| current.events_of(fd) != Some(*new))
            .try_for_each(|(fd, events)| self.set(source, fd, Some(*events)));
        *current = WaitSet::default();
        match outcome {
            Ok(()) => *current = wanted,
            Err(_) => wanted.iter().for_each(|(fd, _)| _ = self.set(source, fd, None)),
        }
        outcome
    }

    fn set(&mut self, source: u32, fd: &SharedFd, events: Option<PollFlags>) -> Result<()> {
        let token = fd.as_fd().as_raw_fd() as u64;
        let watchers = self.by_descriptor.entry(token).or_default();
        watchers.sources.retain(|(known, _)| *known != source);
        watchers.sources.extend(events.map(|events| (source, events)));
        let mut union = WaitSet::default();
        watchers.sources.iter().for_each(|(_, events)| union.add(fd.clone(), *events));
        let outcome = self.epoll.update(token, &mut watchers.registered, &union);
        if watchers.sources.is_empty() {
            self.by_descriptor.remove(&token);
        }
        outcome
    }

    /// Calls `each` with the sources that have events. Returns whether the alarm is raised.
    pub(super) fn wait(&self, timeout: Option<Duration>, mut each: impl FnMut(u32)) -> bool {
        let mut alarmed = false;
        self.epoll.wait(timeout, |token| match self.by_descriptor.get(&token) {
            Some(watchers) => watchers.sources.iter().for_each(|(source, _)| each(*source)),
            None => alarmed = true,
        });
        alarmed
    }
}
