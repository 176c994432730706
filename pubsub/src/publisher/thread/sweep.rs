//! What the thread does each second while there are subscribers.
//!
//! A buffer that has been sent cannot be taken back, so a stuck subscriber keeps a few. Enough such
//! subscribers would take all of the pool, or on RDMA all lockable memory, and so block the publisher. When
//! that is near, a sweep evicts those that have kept theirs for longest.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ringway::{Backend, Connection, Error, ErrorKind};

use super::PublisherThread;
use crate::publisher::subscription::Subscription;
use crate::publisher::table::Table;

pub(super) const SWEEP_PERIOD: Duration = Duration::from_secs(1);

impl PublisherThread {
    pub(super) fn sweep(&mut self, now: Instant) {
        self.shared.collect_reports();
        let mut stuck = Vec::new();
        self.update(|thread, table| {
            thread.evict_to_free_memory(table, now);
            thread.next_sweep_at = (!table.subscriptions.is_empty()).then(|| now + SWEEP_PERIOD);
            // A subscriber has been behind for this long at one sweep at most, so it is logged once.
            let ages = SWEEP_PERIOD..2 * SWEEP_PERIOD;
            let has_age = |each: &&Subscription| {
                each.behind_since.is_some_and(|since| ages.contains(&(now - since)))
            };
            stuck.extend(table.subscriptions.iter().filter(has_age).map(Subscription::status));
        });
        for subscriber in stuck {
            tracing::warn!(%subscriber, lag = subscriber.lag, "a lossless subscriber has been behind for a second");
        }
    }

    fn evict_to_free_memory(&mut self, table: &mut Table, now: Instant) {
        // This also takes back the buffers that subscribers have released.
        let free_bytes = table.pool.limit().saturating_sub(table.pool.stats().used_bytes as usize);
        let is_pool_short = free_bytes < table.pool.limit() / 8 + table.last_capacity;
        let keys: HashMap<_, _> =
            self.held.iter().map(|(&key, held)| (held.subscription_id, key)).collect();
        let mut is_locked_memory_short = false;
        for subscription in &mut table.subscriptions {
            is_locked_memory_short |=
                std::mem::take(&mut subscription.flow.has_lacked_locked_memory);
            let held =
                keys.get(&subscription.id()).and_then(|&key| self.poller.get::<Connection>(key));
            let in_flight = held
                .or(subscription.conn.as_deref())
                .map_or(0, |conn| conn.stats().buffers_in_flight);
            let recent = std::mem::take(&mut subscription.flow.recent_buffers);
            let is_pinning = in_flight > recent;
            subscription.pinning_since =
                is_pinning.then(|| subscription.pinning_since.unwrap_or(now));
        }

        let never_waits = table.options.evict_at_bytes.is_some();
        let pinning_since = |each: &Subscription| {
            let may_be_evicted =
                never_waits || !each.delivery().is_lossless() || each.eviction.is_some();
            let would_help =
                is_pool_short || (is_locked_memory_short && each.backend() == Backend::Rdma);
            each.pinning_since.filter(|_| may_be_evicted && would_help)
        };
        let Some(earliest) = table.subscriptions.iter().filter_map(pinning_since).min() else {
            return;
        };
        let what = if is_pool_short { "its pool" } else { "locked memory (`ulimit -l`)" };
        for index in (0..table.subscriptions.len()).rev() {
            let subscription = &mut table.subscriptions[index];
            if pinning_since(subscription) != Some(earliest) {
                continue;
            }
            if subscription.eviction.is_none() {
                subscription
                    .evict(format!("it kept old samples while the publisher ran short of {what}"));
            }
            let error = Error::new(
                ErrorKind::Evicted,
                subscription.eviction.as_deref().unwrap_or_default(),
            );
            match keys.get(&subscription.id()) {
                Some(&key) => self.end(table, key, index, &error),
                None => table.subscriptions.remove(index).end(&error),
            }
        }
    }
}
