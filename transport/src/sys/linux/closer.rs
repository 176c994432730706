//! Threads for closing descriptors whose `close` a peer can make block.
//!
//! The kernel frees a descriptor's number before it waits, so each gets a thread of its own, and one
//! that waits holds up no other. A thread ends when it finds nothing left to close.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use super::log;
use super::process::{PerProcess, spawn_background};
use crate::sys::lock;

/// The most closes that wait at once. Honest peers cause none that wait, and this many sleeping
/// threads cost about 1 MiB.
const MAX_THREADS: usize = 64;
/// How many descriptors may wait for a thread before listeners stop taking clients: a sixteenth of the
/// usual limit of 1,024.
const MAX_QUEUED: usize = 64;

#[derive(Default)]
struct State {
    queue: VecDeque<OwnedFd>,
    threads: usize,
}

static STATE: PerProcess<State> = PerProcess::new();

pub(super) fn close_in_background(fd: OwnedFd) {
    let mut state = lock(STATE.get());
    state.queue.push_back(fd);
    state.add_thread();
}

/// Whether so many descriptors wait to be closed that no new peer should get to pass more.
pub(crate) fn is_backed_up() -> bool {
    let mut state = lock(STATE.get());
    if !state.queue.is_empty() && state.threads == 0 {
        state.add_thread();
    }
    state.queue.len() >= MAX_QUEUED
}

impl State {
    fn add_thread(&mut self) {
        if self.threads == MAX_THREADS {
            return;
        }
        match spawn_background("ringway-close", close_all) {
            Ok(()) => self.threads += 1,
            // The descriptor stays queued for the next thread that starts or comes free.
            Err(error) => log::defer(tracing::Level::WARN, move || {
                tracing::warn!(%error, "cannot close a peer's descriptor yet");
            }),
        }
    }
}

fn close_all() {
    loop {
        let mut state = lock(STATE.get());
        let Some(fd) = state.queue.pop_front() else {
            state.threads -= 1;
            return;
        };
        drop(state);
        drop(fd);
    }
}
