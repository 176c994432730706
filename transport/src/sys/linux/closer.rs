//! Threads that close file descriptors whose `close` a peer can make block.
//!
//! Invariant: a `close` that blocks holds up no other, because each fd gets a thread of its own, up to
//! `MAX_THREADS`. The kernel frees the fd's number before it blocks, so a blocked `close` does not count
//! against `ulimit -n`. A thread ends when it finds the queue empty.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use super::log;
use super::process::{PerProcess, spawn_background};
use crate::sys::lock;

/// The most `close` calls that can block at once. Honest peers cause none that block, and this many sleeping
/// threads cost about 1 MiB.
const MAX_THREADS: usize = 64;
/// How many fds may wait for a thread before listeners stop accepting clients: a sixteenth of the
/// usual limit of 1,024.
const MAX_QUEUED: usize = 64;

#[derive(Default)]
struct CloseQueue {
    fds: VecDeque<OwnedFd>,
    threads: usize,
}

static CLOSE_QUEUE: PerProcess<CloseQueue> = PerProcess::new();

pub(super) fn close_in_background(fd: OwnedFd) {
    let mut queue = lock(CLOSE_QUEUE.get());
    queue.fds.push_back(fd);
    queue.add_thread();
}

/// Whether so many fds wait to be closed that no new peer should get to pass more. If an earlier attempt
/// to start a thread failed and none runs, this tries again.
pub(crate) fn is_backed_up() -> bool {
    let mut queue = lock(CLOSE_QUEUE.get());
    if !queue.fds.is_empty() && queue.threads == 0 {
        queue.add_thread();
    }
    queue.fds.len() >= MAX_QUEUED
}

impl CloseQueue {
    fn add_thread(&mut self) {
        if self.threads == MAX_THREADS {
            return;
        }
        match spawn_background("ringway-close", close_all) {
            Ok(()) => self.threads += 1,
            // The fd stays queued for the next thread that starts or comes free.
            Err(error) => log::defer(tracing::Level::WARN, move || {
                tracing::warn!(%error, "cannot close a peer's descriptor yet");
            }),
        }
    }
}

fn close_all() {
    loop {
        let mut queue = lock(CLOSE_QUEUE.get());
        let Some(fd) = queue.fds.pop_front() else {
            queue.threads -= 1;
            return;
        };
        // Unlock first, since the close may block.
        drop(queue);
        drop(fd);
    }
}
