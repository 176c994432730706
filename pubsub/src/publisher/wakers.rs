//! The ways in which the publisher's thread wakes whoever waits for a lossless subscriber, other than a task.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::Thread;

use ringway::Result;
use rustix::event::{EventfdFlags, eventfd};

/// A waker that unparks the calling thread.
pub(super) fn thread_waker() -> Waker {
    struct Unparker(Thread);

    impl Wake for Unparker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(Unparker(std::thread::current())).into()
}

/// An eventfd that is readable from a wake until the next `clear`. It starts readable.
pub(super) struct EventFd(OwnedFd);

impl EventFd {
    pub(super) fn new() -> Result<Arc<Self>> {
        let fd = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Arc::new(Self(fd.map_err(std::io::Error::from)?)))
    }

    pub(super) fn clear(&self) {
        // This fails only if it is clear already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        // This fails only if the counter is full, and then it is readable.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
