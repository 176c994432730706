//! The commands that other threads send to a core.
//!
//! Invariant: a core closes its inbox only when that is empty, and a closed inbox takes no command. So
//! whoever sends a command either gets it back or knows that it will be carried out.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::conn_entry::ConnEntry;
use super::mailbox::RunQueue;
use crate::address::Address;
use crate::api::Listener;
use crate::error::{Error, ErrorKind};
use crate::poll::Waker;
use crate::sys::lock;

/// Which core a new connection goes to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// One of those with the fewest connections, in turn.
    #[default]
    Spread,
    /// This one, which must be among the reactor's.
    Core(usize),
}

/// A listener, and what its connections start with.
pub(super) struct ListenerEntry<S> {
    pub(super) listener: Listener,
    pub(super) placement: Placement,
    pub(super) make_user_state: Box<dyn FnMut() -> S + Send>,
}

pub(super) enum Command<S> {
    Serve(Box<ConnEntry<S>>),
    Listen(Box<ListenerEntry<S>>),
    Unlisten(Address),
    Stop {
        /// `None` is never.
        grace_end: Option<Instant>,
    },
}

/// One core, as other threads see it.
pub(super) struct Inbox<S> {
    /// `None` once the inbox is closed.
    commands: Mutex<Option<Vec<Command<S>>>>,
    pub(super) run_queue: Arc<RunQueue>,
    /// How many connections the core has, counting those in `commands`. It is only a hint for placing
    /// new ones, so every access is relaxed.
    pub(super) conn_count: AtomicUsize,
}

impl<S> Inbox<S> {
    pub(super) fn new(waker: Waker) -> Self {
        Self {
            commands: Mutex::new(Some(Vec::new())),
            run_queue: Arc::new(RunQueue { keys: Mutex::default(), waker }),
            conn_count: AtomicUsize::new(0),
        }
    }

    /// Queues `command` and wakes the core, or gives `command` back if the inbox is closed.
    pub(super) fn send(&self, command: Command<S>) -> Result<(), Command<S>> {
        let mut commands = lock(&self.commands);
        let Some(commands) = &mut *commands else { return Err(command) };
        if matches!(command, Command::Serve(_)) {
            self.conn_count.fetch_add(1, Ordering::Relaxed);
        }
        commands.push(command);
        self.run_queue.waker.wake();
        Ok(())
    }

    pub(super) fn take_commands(&self) -> Vec<Command<S>> {
        lock(&self.commands).as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Closes the inbox unless it has commands. Returns whether it did.
    pub(super) fn try_close(&self) -> bool {
        let mut commands = lock(&self.commands);
        let is_empty = commands.as_ref().is_some_and(Vec::is_empty);
        if is_empty {
            *commands = None;
        }
        is_empty
    }
}

pub(super) fn shutting_down() -> Error {
    Error::new(ErrorKind::Closed, "the reactor is shutting down")
}
