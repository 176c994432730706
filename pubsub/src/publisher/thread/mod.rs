//! The publisher's own thread. It admits subscribers, and serves those that are behind, so that neither needs
//! a call by the application. It sleeps while every subscriber keeps up, except for a sweep each second.

mod admission;
mod sweep;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use nix::sys::signal::{SigSet, SigmaskHow};
use ringway::{Connection, Error, ErrorKind, Interest, Key, Listener, Poller, Result};

use super::backlog::{Next, take_turn};
use super::shared::Shared;
use super::table::{Phase, Table};
use crate::deadline::{earlier, time_until};

/// A connection in the poller.
struct Held {
    subscription_id: u64,
    /// When it gets a turn even without an event.
    due_at: Option<Instant>,
}

pub(super) struct PublisherThread {
    shared: Arc<Shared>,
    poller: Poller,
    listener: Option<Key>,
    held: HashMap<Key, Held>,
    /// No `Held::due_at` is earlier than this.
    next_due_at: Option<Instant>,
    /// `None` while there is no subscriber.
    next_sweep_at: Option<Instant>,
}

impl PublisherThread {
    /// Starts the thread, which ends once the publisher has closed and no subscriber is left.
    pub(super) fn spawn(shared: Arc<Shared>, mut poller: Poller, listener: Listener) -> Result<()> {
        let listener = Some(poller.insert(listener, Interest::READABLE));
        let held = HashMap::new();
        let thread =
            Self { shared, poller, listener, held, next_due_at: None, next_sweep_at: None };
        // Signals are for the application's threads, and a new thread inherits this one's mask.
        let mask = SigSet::all()
            .thread_swap_mask(SigmaskHow::SIG_SETMASK)
            .map_err(std::io::Error::from)?;
        let spawned =
            std::thread::Builder::new().name("ringway-pubsub".into()).spawn(|| thread.run());
        mask.thread_set_mask().map_err(std::io::Error::from)?;
        spawned.map(drop).map_err(|error| {
            Error::new(
                ErrorKind::ResourceLimit,
                format_args!("cannot start the publisher's thread: {error}"),
            )
        })
    }

    fn run(mut self) {
        let mut found = Vec::new();
        let mut is_closing = false;
        while !(is_closing && self.held.is_empty()) {
            let timeout = earlier(self.next_due_at, self.next_sweep_at).map(time_until);
            // This fails only after a fork, which no thread survives.
            let Ok(is_woken) = self.poller.wait(&mut found, timeout) else { return };
            if is_woken {
                is_closing = self.take_work();
            }
            for ready in &found {
                if Some(ready.key) == self.listener {
                    self.accept(ready.key);
                } else {
                    self.serve(ready.key);
                }
            }
            self.run_timers();
        }
    }

    /// Does what the application's thread has left in the table. Returns whether the publisher is closing.
    fn take_work(&mut self) -> bool {
        let shared = self.shared.clone();
        let mut table = shared.lock();
        let is_closing = table.phase != Phase::Open;
        if is_closing {
            self.close_listener();
            (0..table.subscriptions.len()).for_each(|index| table.hand_over(index));
        }
        let serves_all = std::mem::take(&mut table.needs_turns) || is_closing;
        let handed_over = std::mem::take(&mut table.handed_over);
        drop(table);

        let mut keys: Vec<_> =
            if serves_all { self.held.keys().copied().collect() } else { Vec::new() };
        keys.extend(handed_over.into_iter().map(|(id, conn)| self.hold(id, *conn)));
        keys.into_iter().for_each(|key| self.serve(key));
        if is_closing {
            self.update(|_, table| table.handle_listener_closed());
        }
        is_closing
    }

    fn close_listener(&mut self) {
        if let Some(key) = self.listener.take() {
            self.poller.remove::<Listener>(key);
        }
    }

    fn hold(&mut self, subscription_id: u64, conn: Connection) -> Key {
        let key = self.poller.insert(conn, Interest::NONE);
        self.held.insert(key, Held { subscription_id, due_at: None });
        key
    }

    /// Runs `change` under the lock, and then wakes a waiting `publish` or `close` to check again.
    fn update(&mut self, change: impl FnOnce(&mut Self, &mut Table)) {
        let shared = self.shared.clone();
        let mut table = shared.lock();
        change(self, &mut table);
        let waiter = table.waiter.take();
        drop(table);
        if let Some(waiter) = waiter {
            waiter.wake();
        }
    }

    /// Puts the connection back in its subscription.
    fn give_back(&mut self, table: &mut Table, key: Key, index: usize) {
        self.held.remove(&key);
        table.subscriptions[index].conn = self.poller.remove::<Connection>(key).map(Box::new);
    }

    fn end(&mut self, table: &mut Table, key: Key, index: usize, error: &Error) {
        self.give_back(table, key, index);
        table.subscriptions.remove(index).end(error);
    }

    fn serve(&mut self, key: Key) {
        self.update(|thread, table| thread.serve_in(table, key));
    }

    /// Gives a held connection a turn.
    fn serve_in(&mut self, table: &mut Table, key: Key) {
        let Some(held) = self.held.get_mut(&key) else { return };
        let Some(index) = table.index_of(held.subscription_id) else { return };
        let Some(conn) = self.poller.get_mut::<Connection>(key) else { return };
        let subscription = &mut table.subscriptions[index];
        if table.phase == Phase::Closing {
            subscription.flow.remove_window();
        }
        let next = match table.phase {
            Phase::Aborting => Next::End(Error::new(ErrorKind::Aborted, "the publisher aborted")),
            Phase::Open | Phase::Closing => take_turn(subscription, conn, &table.options),
        };
        match next {
            Next::Wait(interest, due_at) => {
                held.due_at = due_at;
                self.next_due_at = earlier(self.next_due_at, due_at);
                // The key has just been used.
                let _ = self.poller.set_interest(key, interest);
            }
            Next::CaughtUp => {
                self.give_back(table, key, index);
                if table.phase == Phase::Closing {
                    // A connection that is dropped ends in order, and the transport goes on delivering.
                    table.subscriptions.remove(index);
                }
            }
            Next::End(error) => self.end(table, key, index, &error),
        }
    }

    fn run_timers(&mut self) {
        let now = Instant::now();
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        if is_due(self.next_due_at) {
            let due = self.held.iter().filter(|(_, held)| is_due(held.due_at));
            let keys: Vec<_> = due.map(|(&key, _)| key).collect();
            keys.into_iter().for_each(|key| self.serve(key));
            self.next_due_at = self.held.values().filter_map(|held| held.due_at).min();
        }
        if is_due(self.next_sweep_at) {
            self.sweep(now);
        }
    }
}
