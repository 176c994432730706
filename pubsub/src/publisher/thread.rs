//! The publisher's own thread. It admits subscribers, and serves those that are behind, so that neither needs a call by
//! the application. It sleeps while every subscriber keeps up, except for a sweep each second.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};
use ringway::{Connection, Error, ErrorKind, Interest, Key, Listener, Poller, Request, Result};

use super::backlog::{Next, take_turn};
use super::shared::Shared;
use super::table::{Phase, Table};
use crate::deadline::{earlier, time_until};
use crate::handshake::{SubscribeRequest, encode_reply};
use crate::record::Malformed;

/// How often the subscribers that keep up are checked for reports and for having left.
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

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
        let serves_all = std::mem::take(&mut table.has_new_eviction) || is_closing;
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

    fn accept(&mut self, listener: Key) {
        match self.poller.get::<Listener>(listener).map_or(Ok(None), Listener::try_request) {
            Ok(Some(request)) => self.admit(request),
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::DeviceRemoved => {
                self.close_listener();
                self.update(|_, table| table.failure = Some(error));
            }
            Err(error) => tracing::warn!(%error, "a subscriber cannot join"),
        }
    }

    /// The subscription is added before the answer is sent, so it has every sample that is published after the
    /// subscriber's `connect` returns. Accepting takes long, and is done outside the lock.
    fn admit(&mut self, request: Request) {
        let (id, publisher_id) = match self.subscribe(&request) {
            Ok(ids) => ids,
            Err(reason) => {
                tracing::debug!(peer = %request.peer_addr(), %reason, "a subscriber is rejected");
                // The client may have gone.
                let _ = request.reject(reason.to_string().as_bytes());
                return;
            }
        };
        let accepted = request.accept_with(&encode_reply(publisher_id));
        self.update(|thread, table| {
            let Some(index) = table.index_of(id) else { return };
            match accepted {
                Ok(conn) => {
                    table.subscriptions[index].handle_accepted(&conn);
                    let key = thread.hold(id, conn);
                    thread.serve_in(table, key);
                }
                Err(error) => table.subscriptions.remove(index).end(&error),
            }
        });
        self.next_sweep_at.get_or_insert_with(|| Instant::now() + SWEEP_PERIOD);
    }

    /// Adds the subscription that `request` asks for. Returns its id, and the publisher's.
    fn subscribe(&mut self, request: &Request) -> Result<(u64, u64)> {
        let wanted = SubscribeRequest::parse(request.user_data()).map_err(|Malformed(what)| {
            let text = format!(
                "this is a publisher, which takes only subscribers, and the client sent {what}"
            );
            Error::new(ErrorKind::Rejected, text)
        })?;
        let shared = self.shared.clone();
        let is_full = |table: &Table| table.subscriptions.len() >= table.options.max_subscribers;
        if is_full(&shared.lock()) {
            shared.collect_reports();
        }
        let mut table = shared.lock();
        if is_full(&table) && !self.remove_one_evicted(&mut table) {
            let limit = table.options.max_subscribers;
            return Err(Error::new(
                ErrorKind::Rejected,
                format_args!("the publisher has its limit of {limit} subscribers"),
            ));
        }
        Ok((table.subscribe(request, &wanted), table.publisher_id))
    }

    /// Gives up telling one subscriber that it was evicted. Returns whether there was one.
    fn remove_one_evicted(&mut self, table: &mut Table) -> bool {
        let evicted = self.held.iter().find_map(|(&key, held)| {
            let index = table.index_of(held.subscription_id)?;
            Some((key, index, table.subscriptions[index].eviction.clone()?))
        });
        let Some((key, index, reason)) = evicted else { return false };
        self.give_back(table, key, index);
        table.subscriptions.remove(index).end(&Error::new(ErrorKind::Evicted, reason));
        true
    }

    /// Puts the connection back in its subscription.
    fn give_back(&mut self, table: &mut Table, key: Key, index: usize) {
        self.held.remove(&key);
        table.subscriptions[index].conn = self.poller.remove::<Connection>(key).map(Box::new);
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
            Phase::Aborting => Next::End(Error::new(ErrorKind::Aborted, "the publisher panicked")),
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
            Next::End(error) => {
                self.give_back(table, key, index);
                table.subscriptions.remove(index).end(&error);
            }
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

    fn sweep(&mut self, now: Instant) {
        self.shared.collect_reports();
        let table = self.shared.lock();
        self.next_sweep_at = (!table.subscriptions.is_empty()).then(|| now + SWEEP_PERIOD);
        // Each backlog is this old at one sweep at most, so it is logged once.
        let ages = SWEEP_PERIOD..2 * SWEEP_PERIOD;
        let stuck = table.subscriptions.iter().filter(|each| {
            each.has_lossless_backlog()
                && each.behind_since.is_some_and(|since| ages.contains(&(now - since)))
        });
        let stuck: Vec<_> = stuck.map(|each| each.status()).collect();
        drop(table);
        for subscriber in stuck {
            tracing::warn!(%subscriber, lag = subscriber.lag, "a lossless subscriber has been behind for a second");
        }
    }
}
