//! The connections and connects of one subscriber. A poller owns them, and waits on all of them for a
//! blocking call. For an event loop they are also in an epoll instance, with a timer.
//!
//! Invariant: the epoll instance is readable, except from `arm` until there is something to do.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use ringway::{Connecting, Connection, Interest, Key, Pollable, Poller, Result, Wait};
use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::deadline::time_until;

pub(super) struct Sources {
    pub(super) poller: Poller,
    /// Made by `descriptor`.
    readiness: Option<Readiness>,
}

struct Readiness {
    epoll: OwnedFd,
    timer: OwnedFd,
    is_armed: bool,
}

impl Readiness {
    fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let readiness =
            Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, timer, is_armed: false };
        readiness.add(readiness.timer.as_fd())?;
        readiness.set_timer(Some(Duration::ZERO))?;
        Ok(readiness)
    }

    fn add(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }

    /// Makes the timer unreadable until `delay` has passed, or for ever.
    fn set_timer(&self, delay: Option<Duration>) -> io::Result<()> {
        // A time of zero stops a timer, and an absolute time in the past has it expire.
        let (flags, time) = match delay {
            None => (TimerfdTimerFlags::empty(), Duration::ZERO),
            Some(Duration::ZERO) => (TimerfdTimerFlags::ABSTIME, Duration::from_nanos(1)),
            Some(delay) => (TimerfdTimerFlags::empty(), delay),
        };
        let it_value = Timespec::try_from(time).map_err(io::Error::other)?;
        timerfd_settime(
            &self.timer,
            flags,
            &Itimerspec { it_interval: Timespec::default(), it_value },
        )?;
        Ok(())
    }
}

impl Sources {
    pub(super) fn new(wait: Wait) -> Result<Self> {
        Ok(Self { poller: Poller::with_wait(wait)?, readiness: None })
    }

    pub(super) fn insert(&mut self, mut source: impl Pollable) -> Result<Key> {
        if let Some(readiness) = &self.readiness {
            readiness.add(source.descriptor()?)?;
        }
        Ok(self.poller.insert(source, Interest::READABLE))
    }

    pub(super) fn remove<T: Pollable>(&mut self, key: Key) -> Option<T> {
        let mut source = self.poller.remove::<T>(key)?;
        if let Some(readiness) = &self.readiness
            && let Ok(fd) = source.descriptor()
        {
            // Closing the file descriptor would do this too, unless a forked child has a copy.
            let _ = epoll::delete(&readiness.epoll, fd);
        }
        Some(source)
    }

    #[inline(always)]
    pub(super) fn has_descriptor(&self) -> bool {
        self.readiness.is_some()
    }

    pub(super) fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let readiness = match self.readiness.take() {
            Some(readiness) => readiness,
            None => {
                let readiness = Readiness::new()?;
                self.for_each(|source| Ok(readiness.add(source.descriptor()?)?))?;
                readiness
            }
        };
        Ok(self.readiness.insert(readiness).epoll.as_fd())
    }

    /// Has the descriptor become readable when a source is, or at `due_at`.
    pub(super) fn arm(&mut self, due_at: Option<Instant>) -> Result<()> {
        let mut delay = due_at.map(time_until);
        self.for_each(|source| {
            // The timer makes a new edge for an edge-triggered loop.
            if !source.arm(Interest::READABLE)?.is_empty() {
                delay = Some(Duration::ZERO);
            }
            Ok(())
        })?;
        let Some(readiness) = &mut self.readiness else { return Ok(()) };
        readiness.is_armed = true;
        Ok(readiness.set_timer(delay)?)
    }

    /// Keeps the descriptor readable until the next `arm`, whatever is done with the sources meanwhile.
    #[inline(always)]
    pub(super) fn disarm(&mut self) {
        if let Some(readiness) = &mut self.readiness
            && std::mem::take(&mut readiness.is_armed)
        {
            // Setting a valid time cannot fail.
            let _ = readiness.set_timer(Some(Duration::ZERO));
        }
    }

    fn for_each(&mut self, mut each: impl FnMut(&mut dyn Pollable) -> Result<()>) -> Result<()> {
        for key in Vec::from_iter(self.poller.keys()) {
            if let Some(conn) = self.poller.get_mut::<Connection>(key) {
                each(conn)?;
            } else if let Some(connecting) = self.poller.get_mut::<Connecting>(key) {
                each(connecting)?;
            }
        }
        Ok(())
    }
}
