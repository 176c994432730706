//! [`WatchedFd`]: a file descriptor of the application's, as a source of a poller.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;

use ringway_ring::Half;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::pollable::Pollable;
use crate::backend::Parking;
use crate::conn::{Interest, ReadinessFd, Source};
use crate::error::{Error, ErrorContext, Result, Returned};
use crate::sys::linux::poll::Epoll;
use crate::sys::linux::process::ForkGeneration;

/// The kernel's event for each interest.
const EVENTS: [(Interest, PollFlags); 3] = [
    (Interest::READABLE, PollFlags::IN),
    (Interest::WRITABLE, PollFlags::OUT),
    (Interest::URGENT, PollFlags::PRI),
];

/// A socket, pipe, timerfd, signalfd or the like, which a [`Poller`](crate::Poller) can watch beside
/// connections.
///
/// `READABLE`, `WRITABLE` and `URGENT` mean what `POLLIN`, `POLLOUT` and `POLLPRI` do. A hang-up or an error
/// makes the whole interest ready, and the next read or write reports it. Make the file non-blocking yourself.
///
/// It watches a duplicate of the file descriptor, and so takes one more. The same file may be watched
/// several times, each with its own key and interest.
///
/// ```
/// use std::io::{Read, Write};
/// use std::os::unix::net::UnixStream;
/// use ringway::{Interest, Poller, WatchedFd};
///
/// let (mut theirs, ours) = UnixStream::pair()?;
/// ours.set_nonblocking(true)?;
/// let mut poller = Poller::new()?;
/// let key = poller.insert(WatchedFd::new(ours)?, Interest::READABLE);
/// theirs.write_all(b"hello")?;
///
/// let mut found = Vec::new();
/// poller.wait(&mut found, None)?;
/// assert_eq!(found[0].key, key);
/// let ours = poller.get_mut::<WatchedFd<UnixStream>>(key).unwrap().get_mut();
/// assert_eq!(ours.read(&mut [0; 16])?, 5);
/// # Ok::<(), ringway::Error>(())
/// ```
pub struct WatchedFd<T> {
    value: T,
    /// Epoll needs an fd that stays open while it is registered, and `get_mut` lets the caller close
    /// that of `value`.
    duplicate: Arc<OwnedFd>,
    /// Made on first use.
    readiness_fd: Option<Arc<ReadinessFd>>,
    fork_generation: ForkGeneration,
}

impl<T: AsFd> WatchedFd<T> {
    /// Wraps `value`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for what epoll cannot watch, such as a regular file,
    /// a directory or `/dev/null`; [`ResourceLimit`](crate::ErrorKind::ResourceLimit) if the process is out of
    /// file descriptors. Either gives `value` back.
    pub fn new(value: T) -> Result<Self, Returned<T>> {
        match duplicate_if_watchable(value.as_fd()) {
            Ok(duplicate) => Ok(Self {
                value,
                duplicate: Arc::new(duplicate),
                readiness_fd: None,
                fork_generation: ForkGeneration::current(),
            }),
            Err(error) => Err(Returned::new(error, value)),
        }
    }
}

impl<T> WatchedFd<T> {
    /// The wrapped value.
    pub fn get_ref(&self) -> &T {
        &self.value
    }

    /// The wrapped value, to read or write with. If you replace it, the first file is still the one
    /// that is watched.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.value
    }

    /// Closes the duplicate, and gives the value back.
    pub fn into_inner(self) -> T {
        self.value
    }

    fn readiness_fd(&mut self) -> Result<&Arc<ReadinessFd>> {
        self.fork_generation.check()?;
        match &mut self.readiness_fd {
            Some(readiness_fd) => Ok(readiness_fd),
            none => Ok(none.insert(ReadinessFd::new()?)),
        }
    }
}

/// The check comes first, since closing a duplicate of a regular file would release the process's locks on it.
fn duplicate_if_watchable(fd: BorrowedFd<'_>) -> Result<OwnedFd> {
    let added = Epoll::new()?.add(fd, 0);
    match added {
        Ok(()) => fd.try_clone_to_owned().cannot("duplicate a descriptor"),
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Err(Error::invalid(
            "a regular file, a directory or a device such as /dev/null cannot be watched; it is \
             always ready, so read or write it directly",
        )),
        Err(error) => Err(error),
    }
}

fn events_of(interest: Interest) -> PollFlags {
    let wanted = EVENTS.into_iter().filter(|(event, _)| interest.contains(*event));
    wanted.map(|(_, flag)| flag).collect()
}

impl<T> Source for WatchedFd<T> {
    fn ready(&mut self, interest: Interest) -> Interest {
        let mut fds = [PollFd::new(&self.duplicate, events_of(interest))];
        // A failed check finds nothing. Epoll is level-triggered, so it then leads to another.
        let _ = poll(&mut fds, Some(&Timespec::default()));
        let found = fds[0].revents();
        if found.intersects(PollFlags::HUP | PollFlags::ERR) {
            return interest;
        }
        let ready = EVENTS.into_iter().filter(|(_, flag)| found.contains(*flag));
        ready.fold(Interest::NONE, |all, (event, _)| all | event)
    }

    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
        // Epoll reports a hang-up whatever it is asked for, which would end every sleep.
        if !interest.is_empty() {
            parking.fds.add(self.duplicate.clone(), events_of(interest));
        }
        self.ready(interest)
    }

    fn unpark(&mut self) {}

    fn is_cheap(&self) -> bool {
        false
    }
}

impl<T: Send + 'static> Pollable for WatchedFd<T> {
    fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.readiness_fd()?.as_fd())
    }

    fn arm(&mut self, interest: Interest) -> Result<Interest> {
        let readiness_fd = self.readiness_fd()?.clone();
        let mut parking = Parking::new(Waker::noop());
        let ready = self.park(interest, &mut parking);
        // Either half would do, since no other source shares the readiness descriptor.
        readiness_fd.update(Half::Receive, parking.fds, !ready.is_empty())?;
        Ok(ready)
    }
}

impl<T: fmt::Debug> fmt::Debug for WatchedFd<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WatchedFd").field(&self.value).finish()
    }
}
