//! The deadlines of background tasks, and the shared clock for periodic work.

use std::collections::{BTreeSet, HashMap};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// At most one deadline for each task.
#[derive(Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Instant, u64)>,
    by_task: HashMap<u64, Instant>,
}

impl Timers {
    pub(super) fn earliest(&self) -> Option<Instant> {
        self.by_time.first().map(|(deadline, _)| *deadline)
    }

    /// The ids of the tasks whose deadline has passed.
    pub(super) fn due(&self) -> impl Iterator<Item = u64> {
        self.by_time.range(..=(Instant::now(), u64::MAX)).map(|(_, id)| *id)
    }

    /// Replaces the deadline of task `id`.
    pub(super) fn set(&mut self, id: u64, deadline: Option<Instant>) {
        if let Some(old) = self.by_task.remove(&id) {
            self.by_time.remove(&(old, id));
        }
        if let Some(deadline) = deadline {
            self.by_task.insert(id, deadline);
            self.by_time.insert((deadline, id));
        }
    }
}

/// The next multiple of `period` on a clock that all tasks share, so that a thousand idle
/// connections wake the thread once and not a thousand times. `None` if that time overflows.
pub(crate) fn next_tick(period: Duration) -> Option<Instant> {
    static EPOCH: OnceLock<Instant> = OnceLock::new();
    let epoch = *EPOCH.get_or_init(Instant::now);
    let now = Instant::now();
    let since_last_tick = (now - epoch).as_nanos() % period.as_nanos();
    now.checked_add(period - Duration::from_nanos(since_last_tick as u64))
}
