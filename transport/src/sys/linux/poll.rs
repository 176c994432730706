//! Waiting on file descriptors. Invariant: an fd stays open for as long as any wait set or epoll
//! registration names it, so its number is never reused under a waiter.
//!
//! A forked child shares the kernel object behind an [`EventFd`], an [`Epoll`] or a [`TimerFd`] with its
//! parent. In the child, the methods that would change that object do nothing or fail.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Wake;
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

/// An eventfd that is readable from `raise` until `clear`.
pub(crate) struct EventFd {
    fd: OwnedFd,
    fork_generation: ForkGeneration,
}

impl EventFd {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let fd = event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let fd = fd.cannot("create an event descriptor")?;
        Ok(Arc::new(Self { fd, fork_generation: ForkGeneration::current() }))
    }

    pub(crate) fn raise(&self) {
        if self.fork_generation.is_current() {
            // Fails only if the counter is full, and then the eventfd is readable.
            let _ = rustix::io::write(&self.fd, &1u64.to_ne_bytes());
        }
    }

    pub(crate) fn clear(&self) {
        if self.fork_generation.is_current() {
            // Fails only if the counter is zero already.
            let _ = rustix::io::read(&self.fd, &mut [0; 8]);
        }
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        self.raise();
    }
}

/// The fd of a file that must be closed while other threads may still poll the fd's number.
pub(crate) struct ReplaceableFd(OwnedFd);

impl ReplaceableFd {
    pub(crate) fn new(fd: OwnedFd) -> Arc<Self> {
        Arc::new(Self(fd))
    }

    /// Drops this reference to the file. The fd's number then refers to `placeholder`.
    pub(crate) fn replace(&self, placeholder: &EventFd) {
        // SAFETY: both fds are open, and ours stays open under the same number.
        unsafe { libc::dup3(placeholder.fd.as_raw_fd(), self.0.as_raw_fd(), libc::O_CLOEXEC) };
    }
}

impl AsFd for ReplaceableFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The fds to poll in one wait, each with the events that end the wait.
#[derive(Clone, Default)]
pub(crate) struct WaitSet(SmallVec<[(SharedFd, PollFlags); 3]>);

impl WaitSet {
    pub(crate) fn add(&mut self, fd: SharedFd, events: PollFlags) {
        match self.0.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &fd)) {
            Some((_, known_events)) => *known_events |= events,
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

    /// Whether both have the same fds with the same events, in the same order.
    #[inline]
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let mut pairs = self.0.iter().zip(&other.0);
        self.0.len() == other.0.len()
            && pairs.all(|(ours, theirs)| Arc::ptr_eq(&ours.0, &theirs.0) && ours.1 == theirs.1)
    }

    /// Whether a wait would end at once. A failed check counts as yes.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_event(&self) -> bool {
        self.poll(Some(Duration::ZERO)) != Ok(0)
    }

    /// Sleeps until an event or the deadline. A signal ends the sleep early.
    pub(crate) fn wait(&self, deadline: Option<Instant>) {
        if self.poll(remaining(deadline)).is_err_and(|cause| cause != Errno::INTR) {
            // Out of memory, or `ulimit -n` is below the set's size. The caller checks for work and
            // waits again, and this sleep keeps that loop from spinning.
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn poll(&self, timeout: Option<Duration>) -> Result<usize, Errno> {
        let mut fds: SmallVec<[_; 3]> =
            self.0.iter().map(|(fd, events)| PollFd::new(fd, *events)).collect();
        event::poll(&mut fds, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref())
    }
}

/// An epoll instance. It is level-triggered, unless it comes from `edge_triggered`.
pub(crate) struct Epoll {
    fd: OwnedFd,
    /// Added to the events of each registration.
    trigger: epoll::EventFlags,
    fork_generation: ForkGeneration,
}

impl Epoll {
    /// The most events from one `epoll_wait`, in about a page of stack. The next call gets the rest first.
    pub(crate) const BATCH: usize = 256;

    pub(crate) fn new() -> Result<Self> {
        let fd = epoll::create(epoll::CreateFlags::CLOEXEC).cannot("create an epoll descriptor")?;
        let trigger = epoll::EventFlags::empty();
        Ok(Self { fd, trigger, fork_generation: ForkGeneration::current() })
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn edge_triggered() -> Result<Self> {
        Ok(Self { trigger: epoll::EventFlags::ET, ..Self::new()? })
    }

    /// Watches `fd` for input until `fd` or this epoll instance is closed.
    pub(crate) fn add(&self, fd: impl AsFd, token: u64) -> Result<()> {
        self.fork_generation.check()?;
        let events = epoll::EventFlags::IN | self.trigger;
        epoll::add(&self.fd, fd, epoll::EventData::new_u64(token), events)
            .cannot("watch a descriptor")
    }

    /// Changes what is watched under `token` from `current` to `wanted`, with no system call for
    /// what stays the same. `current` matches the kernel's state even after an error.
    pub(crate) fn update(&self, token: u64, current: &mut WaitSet, wanted: &WaitSet) -> Result<()> {
        self.fork_generation.check()?;
        let data = epoll::EventData::new_u64(token);
        // poll and epoll give these events the same bits.
        let flags = |events: PollFlags| {
            epoll::EventFlags::from_bits_retain(events.bits().into()) | self.trigger
        };
        current.0.retain(|(fd, events)| {
            if let Some(new_events) = wanted.events_of(fd) {
                if new_events == *events {
                    return true;
                }
                // Unlike deleting and adding, modifying needs no memory and so cannot lose the fd.
                let modified = epoll::modify(&self.fd, &*fd, data, flags(new_events));
                if modified.is_ok() {
                    *events = new_events;
                    return true;
                }
            }
            // Fails only for a removed device's fd, which is no longer watched.
            let _ = epoll::delete(&self.fd, fd);
            false
        });
        for (fd, events) in &wanted.0 {
            if current.events_of(fd).is_none() {
                epoll::add(&self.fd, fd, data, flags(*events)).cannot("watch a descriptor")?;
                current.0.push((fd.clone(), *events));
            }
        }
        Ok(())
    }

    /// Sleeps for at most `timeout`, and calls `each` with the tokens that have events, and those events. A
    /// signal ends the sleep early.
    pub(crate) fn wait(&self, timeout: Option<Duration>, mut each: impl FnMut(u64, PollFlags)) {
        // A much longer timeout needs `epoll_pwait2`, which older kernels lack. The caller waits again.
        let timeout = timeout.map(|timeout| timeout.min(Duration::from_secs(86_400)));
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let mut events = [const { std::mem::MaybeUninit::uninit() }; Self::BATCH];
        if let Ok((events, _)) = epoll::wait(&self.fd, &mut events, timeout.as_ref()) {
            for event in events.iter() {
                let flags = event.flags;
                each(event.data.u64(), PollFlags::from_bits_truncate(flags.bits() as u16));
            }
        }
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A timerfd that is readable from a deadline on.
pub(crate) struct TimerFd {
    fd: OwnedFd,
    fork_generation: ForkGeneration,
}

impl TimerFd {
    pub(crate) fn new() -> Result<Arc<Self>> {
        use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let fd = fd.cannot("create a timer descriptor")?;
        Ok(Arc::new(Self { fd, fork_generation: ForkGeneration::current() }))
    }

    /// Replaces the deadline. `None` switches the timer off.
    pub(crate) fn set(&self, deadline: Option<Instant>) -> Result<()> {
        use rustix::time::{Itimerspec, TimerfdTimerFlags, timerfd_settime};
        self.fork_generation.check()?;
        // Zero would switch the timer off.
        let left = remaining(deadline).map(|left| left.max(Duration::from_nanos(1)));
        let it_value = left.and_then(|left| left.try_into().ok()).unwrap_or_default();
        let time = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.fd, TimerfdTimerFlags::empty(), &time).map(drop).cannot("set a timer")
    }
}

impl AsFd for TimerFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
