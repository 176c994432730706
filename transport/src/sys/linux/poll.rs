//! Waiting on descriptors. Invariant: a descriptor stays open for as long as any wait set or epoll
//! registration names it, so its number is never reused under a waiter.
//!
//! A forked child shares the kernel's side of a [`EventFd`], an [`Epoll`] and an [`TimerFd`] with its
//! parent, so there they change nothing.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec, epoll};
use rustix::io::Errno;
use smallvec::SmallVec;

use super::process::ForkGeneration;
use crate::error::{ErrorContext, Result};

pub(crate) type SharedFd = Arc<dyn AsFd + Send + Sync>;

pub(crate) const READABLE: PollFlags = PollFlags::IN;
pub(crate) const WRITABLE: PollFlags = PollFlags::OUT;
pub(crate) const HUNG_UP: PollFlags = PollFlags::RDHUP;

/// The time that is left until `deadline`. `None` is for ever.
pub(crate) fn remaining(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}

/// The earlier of two deadlines. `None` is never.
pub(crate) fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

/// Whether `fd` has one of `events` now, or an error or a full hang-up.
pub(crate) fn is_ready(fd: impl AsFd, events: PollFlags) -> bool {
    let mut fds = [PollFd::new(&fd, events)];
    rustix::io::retry_on_intr(|| event::poll(&mut fds, Some(&Timespec::default()))) == Ok(1)
}

/// A descriptor that is readable from `raise` until `clear`.
pub(crate) struct EventFd(OwnedFd, ForkGeneration);

impl EventFd {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let fd = event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Arc::new(Self(fd.cannot("create an event descriptor")?, ForkGeneration::current())))
    }

    pub(crate) fn raise(&self) {
        if self.1.is_current() {
            // Fails only if the counter is full, and then it is readable.
            let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
        }
    }

    pub(crate) fn clear(&self) {
        if self.1.is_current() {
            // Fails only if it is clear.
            let _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A second descriptor for a file that must be closed while others may still wait on it.
pub(crate) struct ReplaceableFd(OwnedFd);

impl ReplaceableFd {
    pub(crate) fn of(fd: impl AsFd) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(rustix::io::fcntl_dupfd_cloexec(fd, 0).cannot("copy a descriptor")?)))
    }

    /// Lets go of the file. The number stays taken, by `signal`.
    pub(crate) fn replace(&self, signal: &EventFd) {
        // SAFETY: both descriptors are open, and ours stays open under the same number.
        unsafe { libc::dup3(signal.0.as_raw_fd(), self.0.as_raw_fd(), libc::O_CLOEXEC) };
    }
}

impl AsFd for ReplaceableFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The descriptors that can end one wait, each with the events that do.
#[derive(Clone, Default)]
pub(crate) struct WaitSet(SmallVec<[(SharedFd, PollFlags); 3]>);

impl WaitSet {
    pub(crate) fn add(&mut self, fd: SharedFd, events: PollFlags) {
        match self.0.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &fd)) {
            Some((_, known)) => *known |= events,
            None => self.0.push((fd, events)),
        }
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        for (fd, events) in &other.0 {
            self.add(fd.clone(), *events);
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(SharedFd, PollFlags)> {
        self.0.iter()
    }

    pub(crate) fn events_of(&self, fd: &SharedFd) -> Option<PollFlags> {
        self.0.iter().find(|(known, _)| Arc::ptr_eq(known, fd)).map(|(_, events)| *events)
    }

    /// Sleeps until an event or the deadline. A signal ends the sleep early.
    pub(crate) fn wait(&self, deadline: Option<Instant>) {
        let mut fds: SmallVec<[_; 3]> =
            self.0.iter().map(|(fd, events)| PollFd::new(fd, *events)).collect();
        let timeout = remaining(deadline).and_then(|timeout| timeout.try_into().ok());
        if event::poll(&mut fds, timeout.as_ref()).is_err_and(|cause| cause != Errno::INTR) {
            // Out of memory, or a descriptor limit below the set's size. The caller looks again.
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// A level-triggered epoll instance.
pub(crate) struct Epoll(OwnedFd, ForkGeneration);

impl Epoll {
    /// Events taken in one call. The kernel hands the rest out first next time.
    const BATCH: usize = 256;

    pub(crate) fn new() -> Result<Self> {
        Ok(Self(
            epoll::create(epoll::CreateFlags::CLOEXEC).cannot("create an epoll descriptor")?,
            ForkGeneration::current(),
        ))
    }

    /// Watches `fd` for input until either is closed.
    pub(crate) fn add(&self, fd: impl AsFd, token: u64) -> Result<()> {
        self.1.check()?;
        epoll::add(&self.0, fd, epoll::EventData::new_u64(token), epoll::EventFlags::IN)
            .cannot("watch a descriptor")
    }

    /// Changes what is watched under `token` from `current` to `wanted`, with no system call for
    /// what stays the same. `current` is true to the kernel's state even after an error.
    pub(crate) fn update(&self, token: u64, current: &mut WaitSet, wanted: &WaitSet) -> Result<()> {
        self.1.check()?;
        let data = epoll::EventData::new_u64(token);
        // poll and epoll give these events the same bits.
        let flags = |events: PollFlags| epoll::EventFlags::from_bits_retain(events.bits().into());
        current.0.retain(|(fd, events)| {
            // Unlike deleting and adding, modifying needs no memory and so cannot lose the descriptor.
            let kept = wanted.events_of(fd).filter(|&new| {
                new == *events || epoll::modify(&self.0, &*fd, data, flags(new)).is_ok()
            });
            if let Some(new) = kept {
                *events = new;
            } else {
                // Fails only for a removed device's descriptor, which is no longer watched.
                let _ = epoll::delete(&self.0, fd);
            }
            kept.is_some()
        });
        for (fd, events) in &wanted.0 {
            if current.events_of(fd).is_none() {
                epoll::add(&self.0, fd, data, flags(*events)).cannot("watch a descriptor")?;
                current.0.push((fd.clone(), *events));
            }
        }
        Ok(())
    }

    /// Sleeps for at most `timeout`, and calls `each` with the tokens that have events. A signal
    /// ends the sleep early.
    pub(crate) fn wait(&self, timeout: Option<Duration>, mut each: impl FnMut(u64)) {
        // Longer times need a newer kernel; the caller waits again.
        let timeout = timeout.map(|timeout| timeout.min(Duration::from_secs(86_400)));
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let mut events = [const { std::mem::MaybeUninit::uninit() }; Self::BATCH];
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, timeout.as_ref()) {
            events.iter().for_each(|event| each(event.data.u64()));
        }
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that is readable from a deadline on.
pub(crate) struct TimerFd(OwnedFd, ForkGeneration);

impl TimerFd {
    pub(crate) fn new() -> Result<Arc<Self>> {
        use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        Ok(Arc::new(Self(fd.cannot("create a timer descriptor")?, ForkGeneration::current())))
    }

    pub(crate) fn set(&self, deadline: Option<Instant>) -> Result<()> {
        use rustix::time::{Itimerspec, TimerfdTimerFlags, timerfd_settime};
        self.1.check()?;
        // Zero would switch the timer off.
        let left = remaining(deadline).map(|left| left.max(Duration::from_nanos(1)));
        let it_value = left.and_then(|left| left.try_into().ok()).unwrap_or_default();
        let time = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &time).map(drop).cannot("set a timer")
    }
}

impl AsFd for TimerFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
