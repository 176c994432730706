//! A queue of events behind a real descriptor, which is readable exactly while the queue is not
//! empty.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use crate::state::Outcome;

pub(crate) struct Mailbox<T> {
    bell: File,
    queue: VecDeque<T>,
}

/// The result of looking into a mailbox.
pub(crate) enum Fetched<T> {
    Event(T),
    Empty(RawFd),
}

impl<T> Mailbox<T> {
    /// Like the real channels, the descriptor starts out blocking.
    pub(crate) fn new() -> Outcome<Self> {
        // SAFETY: `eventfd` has no preconditions.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
        if fd < 0 {
            return Err(std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EMFILE));
        }
        // SAFETY: the descriptor is new, so nobody else owns it.
        Ok(Self { bell: unsafe { File::from_raw_fd(fd) }, queue: VecDeque::new() })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.bell.as_raw_fd()
    }

    pub(crate) fn push(&mut self, event: T) {
        self.queue.push_back(event);
        self.ring();
    }

    pub(crate) fn ring(&self) {
        (&self.bell).write_all(&1u64.to_ne_bytes()).expect("a channel's descriptor was closed");
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let event = self.queue.pop_front()?;
        self.hush();
        Some(event)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.queue.iter()
    }

    /// Takes out the events that match.
    pub(crate) fn extract(&mut self, matches: impl Fn(&T) -> bool) -> VecDeque<T> {
        let (taken, kept): (VecDeque<T>, _) = self.queue.drain(..).partition(matches);
        self.queue = kept;
        if !taken.is_empty() {
            self.hush();
        }
        taken
    }

    /// Whether somebody read the descriptor directly, instead of fetching the event.
    pub(crate) fn was_robbed(&self) -> bool {
        !self.queue.is_empty() && !readable(self.fd(), 0)
    }

    fn hush(&self) {
        if self.queue.is_empty() && readable(self.fd(), 0) {
            // Only a direct reader can make this fail, and the bell is then quiet all the same.
            let _ = (&self.bell).read(&mut [0; 8]);
        }
    }
}

fn readable(fd: RawFd, timeout_ms: libc::c_int) -> bool {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: one valid entry is passed.
    unsafe { libc::poll(&mut entry, 1, timeout_ms) > 0 }
}

/// Calls `look` until it finds an event, sleeping in between unless the descriptor is non-blocking.
pub(crate) fn wait_for<T>(mut look: impl FnMut() -> Outcome<Fetched<T>>) -> Outcome<T> {
    loop {
        let fd = match look()? {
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
