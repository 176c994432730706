//! The queue behind a completion channel, an rdma_cm event channel or a context's `async_fd`.
//!
//! Invariant: its file descriptor is readable while the queue is not empty. With an empty queue it
//! is readable only after a bare `signal`.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use crate::raw::VerbResult;

pub(crate) struct EventQueue<T> {
    eventfd: File,
    queue: VecDeque<T>,
}

/// The result of fetching from an `EventQueue`.
pub(crate) enum Fetched<T> {
    Event(T),
    /// There is no event. The caller may wait on this file descriptor.
    Empty(RawFd),
}

impl<T> EventQueue<T> {
    /// As on the real channels, the file descriptor starts out blocking.
    pub(crate) fn new() -> VerbResult<Self> {
        // SAFETY: `eventfd` has no preconditions.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
        if fd < 0 {
            return Err(std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EMFILE));
        }
        // SAFETY: the descriptor is new, so nobody else owns it.
        Ok(Self { eventfd: unsafe { File::from_raw_fd(fd) }, queue: VecDeque::new() })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.eventfd.as_raw_fd()
    }

    pub(crate) fn leave_fd_open(self) {
        std::mem::forget(self.eventfd);
    }

    pub(crate) fn push(&mut self, event: T) {
        self.queue.push_back(event);
        self.signal();
    }

    /// Makes the file descriptor readable.
    pub(crate) fn signal(&self) {
        (&self.eventfd).write_all(&1u64.to_ne_bytes()).expect("a channel's descriptor was closed");
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let event = self.queue.pop_front()?;
        self.clear_if_empty();
        Some(event)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.queue.iter()
    }

    /// Removes and returns the events that match.
    pub(crate) fn extract(&mut self, matches: impl Fn(&T) -> bool) -> VecDeque<T> {
        let (taken, kept): (VecDeque<T>, _) = self.queue.drain(..).partition(matches);
        self.queue = kept;
        if !taken.is_empty() {
            self.clear_if_empty();
        }
        taken
    }

    /// Whether the application read the file descriptor directly, instead of fetching the event.
    pub(crate) fn was_read_directly(&self) -> bool {
        !self.queue.is_empty() && !readable(self.fd(), 0)
    }

    fn clear_if_empty(&self) {
        if self.queue.is_empty() && readable(self.fd(), 0) {
            // Only a direct reader can make this read fail, and the eventfd is then clear anyway.
            let _ = (&self.eventfd).read(&mut [0; 8]);
        }
    }
}

fn readable(fd: RawFd, timeout_ms: libc::c_int) -> bool {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: one valid entry is passed.
    unsafe { libc::poll(&mut entry, 1, timeout_ms) > 0 }
}

/// Calls `fetch` until it returns an event, and sleeps in between. Fails with `EAGAIN` instead if
/// the file descriptor is non-blocking.
pub(crate) fn wait_for<T>(mut fetch: impl FnMut() -> VerbResult<Fetched<T>>) -> VerbResult<T> {
    loop {
        let fd = match fetch()? {
            Fetched::Event(event) => return Ok(event),
            Fetched::Empty(fd) => fd,
        };
        // SAFETY: reading a descriptor's flags has no preconditions.
        if unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_NONBLOCK != 0 {
            return Err(libc::EAGAIN);
        }
        readable(fd, -1);
    }
}
