//! The card's own thread, which does what is due when nobody calls, and sleeps otherwise.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, PoisonError};
use std::time::{Duration, Instant};

use super::{World, world};
use crate::raw::Key;

static EARLIER: Condvar = Condvar::new();

/// When to look at each QP or id again. A needless look does no harm.
#[derive(Default)]
pub(super) struct Clock {
    by_time: BTreeSet<(Instant, Key)>,
    by_object: BTreeMap<Key, Instant>,
    started: bool,
}

impl Clock {
    /// Asks for a look at `key` no later than `time`.
    pub(super) fn wake(&mut self, key: Key, time: Instant) {
        if self.by_object.get(&key).is_some_and(|&planned| planned <= time) {
            return;
        }
        self.cancel(key);
        self.by_object.insert(key, time);
        self.by_time.insert((time, key));
        if !std::mem::replace(&mut self.started, true) {
            let thread = std::thread::Builder::new().name("card-model".into());
            thread.spawn(serve).expect("the card's thread starts");
        } else if self.by_time.first() == Some(&(time, key)) {
            EARLIER.notify_one();
        }
    }

    pub(super) fn cancel(&mut self, key: Key) {
        if let Some(time) = self.by_object.remove(&key) {
            self.by_time.remove(&(time, key));
        }
    }
}

fn serve() {
    loop {
        let mut world = world();
        let Some(&(time, key)) = world.clock.by_time.first() else {
            drop(EARLIER.wait(world).unwrap_or_else(PoisonError::into_inner));
            continue;
        };
        match time.saturating_duration_since(Instant::now()) {
            Duration::ZERO => world.look_at(key),
            rest => drop(EARLIER.wait_timeout(world, rest).unwrap_or_else(PoisonError::into_inner)),
        }
    }
}

impl World {
    fn look_at(&mut self, key: Key) {
        self.clock.cancel(key);
        if self.qps.0.contains_key(&key) {
            self.nudge(key);
        } else if self.ids.0.contains_key(&key) {
            self.serve_id(key);
        }
    }

    /// Looks at everything in a fabric, after a change that may have unblocked it.
    pub(crate) fn nudge_fabric(&mut self, fabric: usize) {
        let ids = self.by_age(&self.ids, |entry| entry.fabric == Some(fabric));
        ids.into_iter().chain(self.qps_of_fabric(fabric)).for_each(|key| self.look_at(key));
    }
}
