//! One core's loop.
//!
//! Invariant: in each iteration, every ready connection, every scheduled mailbox and every deadline that
//! is due gets one turn of bounded length, so none can starve another.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::conn_entry::{ConnEntry, ConnStage};
use super::dispatcher::{Dispatcher, Handler};
use super::event::Admission;
use super::inbox::{Command, Inbox, ListenerEntry};
use super::lifecycle::TurnOutcome;
use crate::backend::Parking;
use crate::conn::{Interest, Source};
use crate::error::{ErrorKind, Result};
use crate::poll::{Key, PollSet, Ready};
use crate::sys::linux::poll::earlier;
use crate::sys::lock;
use crate::timeout::Timeout;

/// Accepting takes tens of microseconds, so a burst of clients is taken a few at a time.
const REQUESTS_PER_TURN: usize = 8;

/// What a core's poll set holds.
pub(super) enum CoreSource<S> {
    Conn(Box<ConnEntry<S>>),
    Listener(Box<ListenerEntry<S>>),
}

impl<S> CoreSource<S> {
    fn inner(&mut self) -> Option<&mut dyn Source> {
        match self {
            Self::Conn(conn) => conn.source(),
            Self::Listener(entry) => Some(&mut entry.listener),
        }
    }
}

impl<S> Source for CoreSource<S> {
    #[inline]
    fn ready(&mut self, interest: Interest) -> Interest {
        // The usual case, with no virtual call.
        if let Self::Conn(conn) = self
            && let ConnStage::Open(connection) = &mut conn.stage
        {
            return connection.ready(interest);
        }
        self.inner().map_or(Interest::NONE, |source| source.ready(interest))
    }

    fn park(&mut self, interest: Interest, parking: &mut Parking<'_>) -> Interest {
        self.inner().map_or(Interest::NONE, |source| source.park(interest, parking))
    }

    fn unpark(&mut self) {
        if let Some(source) = self.inner() {
            source.unpark();
        }
    }

    #[inline]
    fn is_cheap(&self) -> bool {
        let Self::Conn(conn) = self else { return false };
        matches!(&conn.stage, ConnStage::Open(connection) if connection.is_cheap())
    }
}

pub(super) struct EventLoop<S, H> {
    poll_set: PollSet<CoreSource<S>>,
    dispatcher: Dispatcher<S, H>,
    /// Each connection's `ConnEntry::deadline`, earliest first.
    deadlines: BTreeSet<(Instant, Key)>,
    /// The end of a shutdown's grace period, until that time has come.
    grace_end: Option<Instant>,
    is_grace_over: bool,
    /// The earliest of `deadlines` and `grace_end`.
    next_deadline: Option<Instant>,
    /// Empty between uses. It is kept for its allocation.
    scratch_keys: Vec<Key>,
    /// The first `Undelivered` error of a connection during the shutdown.
    shutdown_result: Result<()>,
}

impl<S, H: Handler<S>> EventLoop<S, H> {
    pub(super) fn new(poll_set: PollSet<CoreSource<S>>, dispatcher: Dispatcher<S, H>) -> Self {
        Self {
            poll_set,
            dispatcher,
            deadlines: BTreeSet::new(),
            grace_end: None,
            is_grace_over: false,
            next_deadline: None,
            scratch_keys: Vec::new(),
            shutdown_result: Ok(()),
        }
    }

    /// Runs until a shutdown has closed every connection, and returns `shutdown_result`.
    pub(super) fn run(mut self) -> Result<()> {
        let mut found = Vec::new();
        let fork_generation = self.dispatcher.control.fork_generation();
        loop {
            if self.dispatcher.is_stopping && self.poll_set.len() == 0 {
                let has_closed_inbox = self.inbox().try_close();
                if has_closed_inbox {
                    return self.shutdown_result;
                }
            }
            // A callback that has forked returns here in the child too, which must not go on serving.
            fork_generation.check()?;
            let timeout = self.next_deadline.map_or(Timeout::Never, Timeout::At);
            let is_woken = self.poll_set.wait(&mut found, timeout);
            for &Ready { key, ready } in &found {
                let must_advance = match self.poll_set.get_mut(key) {
                    Some((CoreSource::Conn(conn), _)) => conn.receive(&mut self.dispatcher, ready),
                    _ => true,
                };
                if must_advance {
                    self.advance(key, ready);
                }
            }
            if is_woken {
                self.run_commands();
                self.read_mailboxes();
            }
            if self.next_deadline.is_some_and(|deadline| deadline <= self.poll_set.now()) {
                self.handle_deadlines();
            }
        }
    }

    fn inbox(&self) -> &Inbox<S> {
        self.dispatcher.control.inbox(self.dispatcher.core_index)
    }

    /// Runs `action` on a connection, if it is still there, and then advances the connection.
    fn update_conn(
        &mut self,
        key: Key,
        action: impl FnOnce(&mut ConnEntry<S>, &mut Dispatcher<S, H>),
    ) {
        if let Some((CoreSource::Conn(conn), _)) = self.poll_set.get_mut(key) {
            action(conn, &mut self.dispatcher);
            self.advance(key, Interest::NONE);
        }
    }

    fn update_all_conns(&mut self, action: impl Fn(&mut ConnEntry<S>, &mut Dispatcher<S, H>)) {
        let keys: Vec<_> = self.poll_set.keys().collect();
        for key in keys {
            self.update_conn(key, &action);
        }
    }

    /// Takes a listener's requests, or advances a connection and acts on the outcome.
    #[inline(never)]
    fn advance(&mut self, key: Key, ready: Interest) {
        let (conn, polled_interest) = match self.poll_set.get_mut(key) {
            Some((CoreSource::Conn(conn), interest)) => (conn, interest),
            Some((CoreSource::Listener(_), _)) => return self.take_requests(key),
            None => return,
        };
        let outcome = conn.advance(&mut self.dispatcher, ready);
        let mut new_deadline = None;
        if let TurnOutcome::Wait { interest, deadline } = outcome {
            *polled_interest = interest;
            new_deadline = deadline;
        }
        let old_deadline = std::mem::replace(&mut conn.deadline, new_deadline);
        if new_deadline != old_deadline {
            if let Some(old) = old_deadline {
                self.deadlines.remove(&(old, key));
            }
            if let Some(new) = new_deadline {
                self.deadlines.insert((new, key));
            }
            self.update_next_deadline();
        }
        match outcome {
            TurnOutcome::Wait { .. } => {}
            TurnOutcome::MoveTo { core_index } => {
                if let Some(CoreSource::Conn(conn)) = self.remove_conn(key) {
                    self.send_to_core(core_index, conn);
                }
            }
            TurnOutcome::Closed(result) => {
                let is_undelivered =
                    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Undelivered);
                if is_undelivered && self.dispatcher.is_stopping && self.shutdown_result.is_ok() {
                    self.shutdown_result = result;
                }
                drop_catching_panics(self.remove_conn(key));
            }
        }
    }

    fn remove_conn(&mut self, key: Key) -> Option<CoreSource<S>> {
        self.inbox().conn_count.fetch_sub(1, Ordering::Relaxed);
        self.poll_set.remove(key)
    }

    /// Gives a connection to a core, or to this core if that one has ended.
    fn send_to_core(&self, core_index: usize, conn: Box<ConnEntry<S>>) {
        if let Err(command) = self.dispatcher.control.inbox(core_index).send(Command::Serve(conn)) {
            // This cannot fail: our own inbox is open for as long as this loop runs.
            let _ = self.inbox().send(command);
        }
    }

    /// Makes a connection entry for each request or error of a listener, and sends it to its core. That
    /// core answers the request, in `ConnEntry::establish`.
    fn take_requests(&mut self, key: Key) {
        for _ in 0..REQUESTS_PER_TURN {
            let Some((CoreSource::Listener(entry), _)) = self.poll_set.get_mut(key) else { return };
            let Some(request) = entry.listener.try_request().transpose() else { return };
            let is_device_removed =
                request.as_ref().is_err_and(|error| error.kind() == ErrorKind::DeviceRemoved);
            // If this panics, dropping the request refuses that one client.
            let user_state = catch_unwind(AssertUnwindSafe(&mut entry.make_user_state));
            if let Ok(user_state) = user_state {
                let control = &self.dispatcher.control;
                let mut conn = control.new_conn(ConnStage::Closed, user_state);
                match request {
                    Ok(request) => {
                        conn.stage = ConnStage::Requested(Box::new(Admission::new(request)));
                    }
                    Err(error) => conn.conn_state.fail(error),
                }
                let core_index =
                    control.choose_core(entry.placement).unwrap_or(self.dispatcher.core_index);
                self.send_to_core(core_index, conn);
            }
            if is_device_removed {
                drop_catching_panics(self.poll_set.remove(key));
            }
        }
    }

    #[inline(never)]
    fn run_commands(&mut self) {
        for command in self.inbox().take_commands() {
            match command {
                Command::Serve(conn) => {
                    let mailbox = conn.conn_state.handle.mailbox().clone();
                    let key = self.poll_set.insert(CoreSource::Conn(conn), Interest::NONE);
                    // This schedules the connection, so `read_mailboxes` gives it its first turn.
                    mailbox.assign(self.inbox().run_queue.clone(), key);
                    if self.is_grace_over {
                        self.update_conn(key, |conn, _| conn.force_close());
                    }
                }
                Command::Listen(entry) if self.dispatcher.is_stopping => {
                    drop_catching_panics(entry);
                }
                Command::Listen(entry) => {
                    self.poll_set.insert(CoreSource::Listener(entry), Interest::READABLE);
                }
                Command::Unlisten(address) => {
                    self.remove_listeners(|entry| entry.listener.local_addr() == address);
                }
                Command::Stop { grace_end } => {
                    self.dispatcher.is_stopping = true;
                    self.grace_end = grace_end;
                    self.update_next_deadline();
                    self.remove_listeners(|_| true);
                    // Advancing a connection emits its `Stopping` event.
                    self.update_all_conns(|_, _| {});
                }
            }
        }
    }

    #[inline(never)]
    fn read_mailboxes(&mut self) {
        let mut keys = std::mem::take(&mut self.scratch_keys);
        std::mem::swap(&mut keys, &mut lock(&self.inbox().run_queue.keys));
        for key in keys.drain(..) {
            self.update_conn(key, ConnEntry::read_mailbox);
        }
        self.scratch_keys = keys;
    }

    fn remove_listeners(&mut self, should_remove: impl Fn(&ListenerEntry<S>) -> bool) {
        let keys: Vec<_> = self.poll_set.keys().collect();
        for key in keys {
            if let Some(CoreSource::Listener(entry)) = self.poll_set.get(key)
                && should_remove(entry)
            {
                drop_catching_panics(self.poll_set.remove(key));
            }
        }
    }

    #[inline(never)]
    fn handle_deadlines(&mut self) {
        let now = self.poll_set.now();
        let mut keys = std::mem::take(&mut self.scratch_keys);
        keys.extend(self.deadlines.iter().take_while(|(when, _)| *when <= now).map(|(_, key)| key));
        for key in keys.drain(..) {
            self.update_conn(key, |conn, dispatcher| conn.fire_timers(dispatcher, now));
        }
        self.scratch_keys = keys;
        if self.grace_end.is_some_and(|end| end <= now) {
            self.grace_end = None;
            self.is_grace_over = true;
            self.update_all_conns(|conn, _| conn.force_close());
        }
        self.update_next_deadline();
    }

    fn update_next_deadline(&mut self) {
        self.next_deadline = earlier(self.deadlines.first().map(|(when, _)| *when), self.grace_end);
    }
}

/// Drops something that holds the user's values, whose destructors may panic.
fn drop_catching_panics<T>(value: T) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
}
