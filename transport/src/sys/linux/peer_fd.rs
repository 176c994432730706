//! File descriptors that a peer has passed. Invariant: dropping one closes it on the calling thread only
//! if it is a memory file, whose release cannot block. `unix` explains why others can.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::closer::close_in_background;

/// Only files in memory have seals, and asking for them reaches no file system's code.
pub(super) fn is_memory_file(fd: impl AsFd) -> bool {
    rustix::fs::fcntl_get_seals(fd).is_ok()
}

/// An fd that a peer passed. Dropping it never blocks.
pub(crate) struct PeerFd(Option<OwnedFd>);

impl PeerFd {
    pub(super) fn new(fd: OwnedFd) -> Self {
        Self(Some(fd))
    }

    pub(crate) fn is_memory_file(&self) -> bool {
        is_memory_file(self)
    }

    /// The caller takes over the duty not to block on closing the fd.
    pub(super) fn into_fd(mut self) -> OwnedFd {
        self.0.take().expect("open until dropped")
    }
}

impl AsFd for PeerFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("open until dropped").as_fd()
    }
}

impl Drop for PeerFd {
    fn drop(&mut self) {
        let Some(fd) = self.0.take() else { return };
        if !is_memory_file(&fd) {
            close_in_background(fd);
        }
    }
}
