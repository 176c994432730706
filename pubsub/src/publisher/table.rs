//! A publisher's subscriptions and history, and the path of a sample to them. The application's thread and the
//! publisher's own thread share this under one lock.
//!
//! Invariant: a sample goes to the history and to every subscription in one call, and a subscription gets the
//! history in the call that adds it. So a subscriber that joins has no gap, and gets nothing twice.

use std::hash::{BuildHasher, RandomState};
use std::task::Waker;
use std::time::{Duration, Instant};

use ringway::{Connection, Error, Pool, Request};

use super::flow::Backlog;
use super::history::History;
use super::options::PublisherOptions;
use super::outgoing::{Outgoing, Payload, Stored};
use super::subscription::Subscription;
use crate::deadline::time_until;
use crate::delivery::Delivery;
use crate::handshake::SubscribeRequest;
use crate::queue::Queued;

/// How long a blocking `publish` waits, under the lock, for lossless subscribers whose connections are full.
/// That is enough for one that is running to make room, and saves two switches between threads each time.
const BRIEF_WAIT: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Open,
    /// Nobody can join, and each subscriber gets what waits for it and then the end.
    Closing,
    /// The publisher was aborted, or dropped during a panic, so its subscribers must not see an orderly end.
    Aborting,
}

pub(super) struct Table {
    /// In the order of their ids.
    pub(super) subscriptions: Vec<Subscription>,
    history: Option<History>,
    pub(super) options: PublisherOptions,
    pub(super) pool: Pool,
    /// The capacity of the last pool buffer that was published.
    pub(super) last_capacity: usize,
    pub(super) publisher_id: u64,
    last_subscription_id: u64,
    /// Connections for the thread to take, with the ids of their subscriptions.
    pub(super) handed_over: Vec<(u64, Box<Connection>)>,
    /// Whether a connection that the thread already has needs a turn, though it has no event.
    pub(super) needs_turns: bool,
    thread_waker: ringway::Waker,
    /// Woken when a lossless backlog is gone, and while closing after every turn of the thread.
    pub(super) waiter: Option<Waker>,
    pub(super) phase: Phase,
    /// Whether the address is still taken.
    pub(super) is_listening: bool,
    /// Why the listener has ended, if that was no close.
    pub(super) failure: Option<Error>,
}

impl Table {
    pub(super) fn new(
        options: &PublisherOptions,
        pool: &Pool,
        thread_waker: ringway::Waker,
    ) -> Self {
        let history_bytes = options.max_queue_bytes.min(pool.limit() / 4);
        Self {
            subscriptions: Vec::new(),
            history: (options.history > 0).then(|| History::new(options.history, history_bytes)),
            options: options.clone(),
            pool: pool.clone(),
            last_capacity: 0,
            publisher_id: new_publisher_id(),
            last_subscription_id: 0,
            handed_over: Vec::new(),
            needs_turns: false,
            thread_waker,
            waiter: None,
            phase: Phase::Open,
            is_listening: true,
            failure: None,
        }
    }

    pub(super) fn index_of(&self, id: u64) -> Option<usize> {
        self.subscriptions.binary_search_by_key(&id, Subscription::id).ok()
    }

    /// Adds a subscription with its history, and returns its id. The caller has or makes its connection.
    pub(super) fn subscribe(&mut self, request: &Request, wanted: &SubscribeRequest<'_>) -> u64 {
        self.last_subscription_id += 1;
        let id = self.last_subscription_id;
        let mut subscription = Subscription::new(id, request, wanted, self.options.max_queue_bytes);
        let is_resuming = wanted.resume_after.publisher_id == self.publisher_id;
        let seen = if is_resuming { wanted.resume_after.sequence } else { 0 };
        for sample in self.history.iter().flat_map(|history| history.after(seen)) {
            if subscription.wants(sample.as_outgoing().topic) {
                subscription.matched += 1;
                subscription.enqueue(sample);
            }
        }
        subscription.shrink_allowance();
        self.subscriptions.push(subscription);
        id
    }

    /// A subscriber for which a sample of `topic` must wait.
    #[inline(always)]
    pub(super) fn blocker(&self, topic: &[u8]) -> Option<&Subscription> {
        for subscription in &self.subscriptions {
            if subscription.is_behind() && subscription.wants(topic) {
                return self.options.evict_at_bytes.is_none().then_some(subscription);
            }
        }
        None
    }

    /// Whether a sample of `topic` would go anywhere.
    pub(super) fn is_wanted(&self, topic: &[u8]) -> bool {
        self.history.is_some() || self.subscriptions.iter().any(|each| each.wants(topic))
    }

    /// Sends a sample to each subscriber that wants it, or queues it. It blocks for `BRIEF_WAIT` at most, and
    /// only if `may_wait` is set.
    #[inline(always)]
    pub(super) fn distribute(&mut self, topic: &[u8], payload: Payload<'_>, may_wait: bool) {
        let sequence = self.history.as_ref().map_or(0, History::next_sequence);
        let sample = Outgoing { topic, sequence, payload };
        if let Payload::Pooled(buf) = payload {
            self.last_capacity = buf.capacity();
        }
        let mut must_store = self.history.is_some();
        for subscription in &mut self.subscriptions {
            if !subscription.wants(topic) {
                continue;
            }
            subscription.matched += 1;
            if !subscription.try_send(sample) {
                subscription.is_unsent = true;
                must_store = true;
            }
        }
        if must_store {
            self.store(sample, may_wait);
        }
    }

    /// Has `fill` write a sample in the ring of its only subscriber. Gives `fill` back if the sample must go
    /// to more places or to none, or cannot be sent now.
    #[inline(always)]
    pub(super) fn send_in_place<F: FnOnce(&mut [u8])>(
        &mut self,
        topic: &[u8],
        len: usize,
        fill: F,
    ) -> Result<(), F> {
        let mut wanting = self.subscriptions.iter_mut().filter(|each| each.wants(topic));
        let (Some(only), None, None) = (wanting.next(), wanting.next(), &self.history) else {
            return Err(fill);
        };
        match &mut only.conn {
            Some(conn) if only.flow.is_window_open() => {
                only.flow.send_in_place(conn, topic, len, fill)?
            }
            _ => return Err(fill),
        }
        only.matched += 1;
        Ok(())
    }

    /// The rest of `distribute`: the history, and the subscribers to which the sample could not be sent at
    /// once.
    #[inline(never)]
    fn store(&mut self, sample: Outgoing<'_>, may_wait: bool) {
        let may_wait = may_wait && self.options.evict_at_bytes.is_none();
        let mut wait_until = None;
        let mut stored = None;
        for index in 0..self.subscriptions.len() {
            let subscription = &mut self.subscriptions[index];
            if !std::mem::take(&mut subscription.is_unsent) {
                continue;
            }
            if may_wait
                && subscription.delivery().is_lossless()
                && let Some(conn) = &mut subscription.conn
            {
                let timeout =
                    time_until(*wait_until.get_or_insert_with(|| Instant::now() + BRIEF_WAIT));
                if subscription.flow.send(conn, sample, Backlog::default(), Some(timeout)).is_ok() {
                    continue;
                }
            }
            self.enqueue(index, stored.get_or_insert_with(|| Stored::new(sample)));
        }
        if stored.is_some() && matches!(sample.payload, Payload::Pooled(_)) {
            self.keep_half_of_pool_free();
        }
        if let Some(history) = &mut self.history {
            history.push(stored.unwrap_or_else(|| Stored::new(sample)));
        }
    }

    fn enqueue(&mut self, index: usize, sample: &Stored) {
        let subscription = &mut self.subscriptions[index];
        let was_behind = subscription.is_behind();
        subscription.enqueue(sample);
        if let Some(conn) = &mut subscription.conn {
            subscription.flow.announce_backlog(conn);
        }
        // The thread starts the timer of `evict_after` in a turn.
        let mut needs_turn =
            !was_behind && subscription.is_behind() && self.options.evict_after.is_some();
        if let Some(mut limit) = self.options.evict_at_bytes {
            if sample.is_pooled() {
                limit = limit.min(self.pool.limit() / 4);
            }
            if subscription.bytes_behind() > limit && subscription.queue.len() > 1 {
                subscription.evict(format!("it fell more than {limit} bytes behind"));
                needs_turn = true;
            }
        }
        if needs_turn && subscription.conn.is_none() {
            self.needs_turns = true;
            self.thread_waker.wake();
        }
        self.hand_over(index);
    }

    /// Transmits the samples that wait to share a write. The thread does that after each of its turns.
    pub(super) fn flush(&mut self) {
        for conn in self.subscriptions.iter_mut().filter_map(|each| each.conn.as_mut()) {
            // The next send meets any error again.
            let _ = conn.flush();
        }
    }

    /// Gives a subscription's connection to the thread, unless the thread has it.
    pub(super) fn hand_over(&mut self, index: usize) {
        let subscription = &mut self.subscriptions[index];
        if let Some(conn) = subscription.conn.take() {
            self.handed_over.push((subscription.id(), conn));
            self.thread_waker.wake();
        }
    }

    /// Shortens the `Newest` queues with the most pool buffers while over half of the pool is in use.
    /// Otherwise they could take the buffers that the application needs for its next samples.
    fn keep_half_of_pool_free(&mut self) {
        loop {
            let newest = self
                .subscriptions
                .iter_mut()
                .filter(|each| matches!(each.delivery(), Delivery::Newest(_)));
            let queues = newest.map(|each| &mut each.queue).filter(|queue| queue.pooled_len() > 1);
            let Some(queue) = queues.max_by_key(|queue| queue.pooled_len()) else { return };
            if self.pool.stats().used_bytes as usize <= self.pool.limit() / 2 {
                return;
            }
            let pooled_len = queue.pooled_len();
            while queue.pooled_len() == pooled_len {
                queue.drop_oldest();
            }
        }
    }

    pub(super) fn begin_close(&mut self, phase: Phase) {
        self.phase = phase;
        self.thread_waker.wake();
    }

    pub(super) fn handle_listener_closed(&mut self) {
        self.is_listening = false;
        self.history = None;
    }
}

/// A forked child inherits its parent's random keys, so the process and the time go in too.
fn new_publisher_id() -> u64 {
    RandomState::new().hash_one((std::process::id(), Instant::now())).max(1)
}
