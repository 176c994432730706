//! Waiting on many sources, for the poller and the reactor.
//!
//! Invariant: a source is either *active* or *parked*. An active source is polled in every scan. A
//! parked source is armed, has its file descriptors in epoll, and has not been used since. Getting
//! mutable access to a source makes it active, and the thread parks every source before it sleeps. So no
//! use of a source can lose a wake-up.
//!
//! The set owns a `CompletionGroup`, which it polls once in every scan and arms before it sleeps. The
//! members of that group have no file descriptor. Their completions wake them through `WokenSources`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::epoll_registry::EpollRegistry;
use super::key::{Key, Ready};
use super::waker::Waker;
use super::woken_sources::WokenSources;
use crate::backend::{Parking, Properties, end_bursts};
use crate::completions::CompletionGroup;
use crate::config::Wait;
use crate::conn::{Interest, Source, Spin, Waiter};
use crate::error::Result;
use crate::sys::linux::poll::{Epoll, WaitSet, earlier, remaining};
use crate::timeout::Timeout;

/// A source that is cheap to poll is parked after this many polls in a row have found nothing. They cost
/// a few times what parking and waking do. The limit counts polls and not time, so that a large, busy
/// set stays active however long one scan of it takes.
const IDLE_POLLS_BEFORE_PARKING: u32 = 2048;
/// `small_set_len` with `Wait::Spin`. Polling this many sources takes about as long as one cache miss.
const SMALL_SET_LEN_WHEN_SPINNING: usize = 8;
/// What a system call, or one turn of the caller's loop, counts as in polls of a cheap source.
const POLLS_PER_SLOW_STEP: u32 = 16;
/// With this many polls between two readings of the clock, reading it costs under 1% of the time.
const MAX_POLLS_PER_CLOCK_READ: u32 = 256;
/// `polls_per_clock_read` adapts so that the clock is read about this often.
const CLOCK_READ_PERIOD: Duration = Duration::from_micros(20);
/// While active sources keep the thread busy, epoll is checked again after a multiple of the time that
/// the last check took. After a check that found nothing, the multiple keeps epoll to 1% of the time.
const EPOLL_DELAY_FACTOR_WHEN_IDLE: u32 = 100;
/// After a check that found an event, more are likely soon.
const EPOLL_DELAY_FACTOR_WHEN_BUSY: u32 = 4;
/// The bound that docs/event-loops.md promises.
const MAX_EPOLL_DELAY: Duration = Duration::from_millis(1);
/// How often a source is polled while the kernel has no room to add it to epoll.
const UNREGISTERED_POLL_PERIOD: Duration = Duration::from_millis(10);
/// The index in the `EpollRegistry` for the group's completion channels. No source has it.
const GROUP_INDEX: u32 = u32::MAX;

struct PollEntry<S> {
    source: S,
    interest: Interest,
    /// The source's file descriptors in the `EpollRegistry`.
    registered: WaitSet,
    waker: std::task::Waker,
    is_active: bool,
    /// What the last park has found; see `Parking::is_group_member`.
    is_group_member: bool,
    /// How many more polls may find nothing before the source is parked. Always 0 for a source that is
    /// not cheap to poll.
    idle_polls_left: u32,
}

struct PollSlot<S> {
    /// Incremented when the entry is removed, so that an old key never names a new source.
    generation: u32,
    entry: Option<PollEntry<S>>,
}

/// Which active sources a scan parks.
#[derive(Clone, Copy, PartialEq)]
enum Park {
    /// Those with no `idle_polls_left`.
    Idle,
    /// All, in order to sleep. Once a source is found ready there will be no sleep, so this stops.
    All,
}

pub(crate) struct PollSet<S> {
    slots: Vec<PollSlot<S>>,
    /// The indices of the slots that have no entry.
    vacant: Vec<u32>,
    /// The indices of the active sources.
    active: Vec<u32>,
    /// While at most this many sources are active, the cheap ones are parked only for a sleep.
    small_set_len: usize,
    registry: EpollRegistry,
    /// The public waker, which makes `wait` return.
    waker: Waker,
    woken_sources: Arc<WokenSources>,
    /// Woken when `woken_sources` has news. It only ends a sleep.
    sources_waker: Waker,
    /// Empty between uses. It is kept for its allocation.
    woken_indices: Vec<u32>,
    group: CompletionGroup,
    /// The group's completion channels in the `EpollRegistry`.
    group_channels: WaitSet,
    /// While this is above 0 the group has had a completion lately, and counts as an active source.
    group_idle_polls_left: u32,
    waiter: Waiter,
    /// The last reading of the clock.
    now: Instant,
    polls_per_clock_read: u32,
    polls_since_clock_read: u32,
    /// When a busy thread next checks epoll for the parked sources.
    next_epoll_check: Instant,
}

impl<S: Source> PollEntry<S> {
    #[inline]
    fn reset_idle_polls(&mut self) {
        self.idle_polls_left = match self.source.is_cheap() {
            // Parking it makes no system call, so one poll is enough.
            true if self.is_group_member => 1,
            true => IDLE_POLLS_BEFORE_PARKING,
            false => 0,
        };
    }

    /// Unparks the source if it is parked, and adds its `index` to `active`.
    #[inline]
    fn activate(&mut self, index: u32, active: &mut Vec<u32>) {
        if !self.is_active {
            self.is_active = true;
            self.source.unpark();
            self.reset_idle_polls();
            active.push(index);
        }
    }

    /// Parks the source, and returns what is ready. It stays active if something is, or if epoll cannot
    /// take its file descriptors.
    #[inline(never)]
    fn park(
        &mut self,
        index: u32,
        registry: &mut EpollRegistry,
        group: &CompletionGroup,
    ) -> Interest {
        let mut parking = Parking { group: Some(group), ..Parking::new(&self.waker) };
        let ready = self.source.park(self.interest, &mut parking);
        self.is_group_member = parking.is_group_member;
        if ready.is_empty() {
            match registry.update(index, &mut self.registered, parking.fds) {
                Ok(()) => self.is_active = false,
                Err(error) => tracing::debug!(%error, "polling"),
            }
        } else {
            self.source.unpark();
        }
        ready
    }
}

impl<S: Source> PollSet<S> {
    pub(crate) fn new(wait: Wait) -> Result<Self> {
        let waker = Waker::new()?;
        let sources_waker = waker.sibling();
        let now = Instant::now();
        Ok(Self {
            slots: Vec::new(),
            vacant: Vec::new(),
            active: Vec::new(),
            small_set_len: if wait == Wait::Spin { SMALL_SET_LEN_WHEN_SPINNING } else { 1 },
            registry: EpollRegistry::new(Arc::new(Epoll::new()?), waker.eventfd())?,
            waker,
            woken_sources: WokenSources::new(sources_waker.to_std()),
            sources_waker,
            woken_indices: Vec::new(),
            group: CompletionGroup::new(),
            group_channels: WaitSet::default(),
            group_idle_polls_left: 0,
            waiter: Waiter::new(wait, Properties::EVENT_LOOP_POLLS_PER_CLOCK_READ),
            now,
            polls_per_clock_read: 1,
            polls_since_clock_read: 0,
            next_epoll_check: now,
        })
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.waker
    }

    /// `wait` tells the group that its owner is polling, and leaves that set when it returns.
    #[inline]
    pub(crate) fn group(&self) -> &CompletionGroup {
        &self.group
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    /// The last reading of the clock, from shortly before the last `wait` returned.
    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.now
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = Key> {
        let occupied = self.slots.iter().zip(0..).filter(|(slot, _)| slot.entry.is_some());
        occupied.map(|(slot, index)| Key { index, generation: slot.generation })
    }

    pub(crate) fn insert(&mut self, source: S, interest: Interest) -> Key {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(PollSlot { generation: 0, entry: None });
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        slot.entry = Some(PollEntry {
            source,
            interest,
            registered: WaitSet::default(),
            waker: self.woken_sources.waker(index),
            is_active: true,
            is_group_member: false,
            idle_polls_left: 0,
        });
        self.active.push(index);
        Key { index, generation: slot.generation }
    }

    pub(crate) fn get(&self, key: Key) -> Option<&S> {
        let slot = self.slots.get(key.index()).filter(|slot| slot.generation == key.generation)?;
        Some(&slot.entry.as_ref()?.source)
    }

    /// The source and its interest. This makes the source active, since the caller may change either.
    #[inline]
    pub(crate) fn get_mut(&mut self, key: Key) -> Option<(&mut S, &mut Interest)> {
        let slot = self.slots.get_mut(key.index())?;
        let entry = slot.entry.as_mut()?;
        if slot.generation != key.generation {
            return None;
        }
        entry.activate(key.index, &mut self.active);
        Some((&mut entry.source, &mut entry.interest))
    }

    pub(crate) fn remove(&mut self, key: Key) -> Option<S> {
        // This checks the key, and unparks the source for its next owner.
        self.get_mut(key)?;
        let position = self.active.iter().rposition(|&index| index == key.index);
        self.active.swap_remove(position.expect("just activated"));
        let slot = &mut self.slots[key.index()];
        let mut entry = slot.entry.take()?;
        slot.generation = slot.generation.wrapping_add(1);
        self.vacant.push(key.index);
        // Removing registrations cannot fail. A forked child leaves the parent's epoll instance as it is.
        let _ = self.registry.update(key.index, &mut entry.registered, WaitSet::default());
        Some(entry.source)
    }

    /// Waits until a source is ready, the waker is called or `timeout` expires. Fills `found` with the
    /// ready sources, each once, and returns whether the waker was called.
    #[inline]
    pub(crate) fn wait(&mut self, found: &mut Vec<Ready>, mut timeout: Timeout) -> bool {
        found.clear();
        self.count_polls(POLLS_PER_SLOW_STEP);
        let mut spin = Spin::default();
        let mut has_timed_out = false;
        self.group.set_owner_polling(true);
        let is_woken = loop {
            self.poll_group();
            self.scan(found, Park::Idle);
            let is_woken = self.waker.state().take();
            if is_woken || !found.is_empty() || has_timed_out {
                break is_woken;
            }
            if timeout != Timeout::Zero {
                end_bursts();
            }
            spin.extra_sources = self.active.len().saturating_sub(1) as u32;
            let keeps_spinning =
                timeout != Timeout::Zero && self.waiter.pause(&mut spin, &mut timeout);
            if !keeps_spinning {
                has_timed_out = self.sleep(found, &mut timeout);
                if !found.is_empty() {
                    break false;
                }
            } else if self.active.is_empty() && self.group_idle_polls_left == 0 {
                spin.add_polls(POLLS_PER_SLOW_STEP);
                self.check_epoll();
            } else {
                let polls = self.active.len().max(1) as u32;
                // `pause` has counted one of them.
                spin.add_polls(polls - 1);
                self.count_polls(polls);
            }
        };
        self.waiter.adapt_budget(&spin);
        if is_woken {
            // The caller's work for a wake may take any time, so the next wait reads the clock.
            self.polls_since_clock_read = self.polls_per_clock_read;
        }
        is_woken
    }

    /// Polls the group's completion queues, and activates the sources that have been woken.
    #[inline]
    fn poll_group(&mut self) {
        if self.group.has_members() && self.group.poll() {
            self.group_idle_polls_left = IDLE_POLLS_BEFORE_PARKING;
        } else {
            self.group_idle_polls_left = self.group_idle_polls_left.saturating_sub(1);
        }
        if self.sources_waker.state().take() {
            self.activate_woken_sources();
        }
    }

    #[inline(never)]
    fn activate_woken_sources(&mut self) {
        self.woken_sources.take(&mut self.woken_indices);
        for index in self.woken_indices.drain(..) {
            if let Some(entry) = &mut self.slots[index as usize].entry {
                entry.activate(index, &mut self.active);
            }
        }
    }

    /// Polls or parks every active source, and adds the ready ones to `found`.
    #[inline]
    fn scan(&mut self, found: &mut Vec<Ready>, park: Park) {
        let is_small_set = self.active.len() <= self.small_set_len;
        // The sources that stay active are moved to the front of `active`, with no branch.
        let mut still_active = 0;
        for position in 0..self.active.len() {
            let index = self.active[position];
            let slot = &mut self.slots[index as usize];
            let entry = slot.entry.as_mut().expect("an active slot has an entry");
            let ready = if entry.idle_polls_left == 0 || (park == Park::All && found.is_empty()) {
                entry.park(index, &mut self.registry, &self.group)
            } else {
                entry.idle_polls_left -= u32::from(!is_small_set);
                entry.source.ready(entry.interest)
            };
            if !ready.is_empty() {
                entry.reset_idle_polls();
                found.push(Ready { key: Key { index, generation: slot.generation }, ready });
            }
            self.active[still_active] = index;
            still_active += usize::from(entry.is_active);
        }
        self.active.truncate(still_active);
    }

    /// Counts polls, and reads the clock after enough of them.
    #[inline]
    fn count_polls(&mut self, polls: u32) {
        self.polls_since_clock_read += polls;
        if self.polls_since_clock_read >= self.polls_per_clock_read
            || self.active.len() > MAX_POLLS_PER_CLOCK_READ as usize
        {
            self.read_clock();
        }
    }

    /// Also checks epoll if that is due, so that busy active sources cannot starve the parked ones.
    #[cold]
    fn read_clock(&mut self) {
        let previous = std::mem::replace(&mut self.now, Instant::now());
        let polls = if self.now - previous < CLOCK_READ_PERIOD {
            self.polls_per_clock_read * 2
        } else {
            self.polls_per_clock_read / 4
        };
        self.polls_per_clock_read = polls.clamp(1, MAX_POLLS_PER_CLOCK_READ);
        self.polls_since_clock_read = 0;
        let has_parked_sources = self.active.len() < self.len();
        if self.now >= self.next_epoll_check && has_parked_sources {
            self.check_epoll();
        }
    }

    /// Activates the parked sources that have events, without blocking, and schedules the next check.
    #[cold]
    fn check_epoll(&mut self) {
        let start = Instant::now();
        let active_before = self.active.len();
        self.epoll_wait(Some(Duration::ZERO));
        let factor = if self.active.len() > active_before {
            EPOLL_DELAY_FACTOR_WHEN_BUSY
        } else {
            EPOLL_DELAY_FACTOR_WHEN_IDLE
        };
        let delay = (self.now - start) * factor;
        self.next_epoll_check = self.now + delay.min(MAX_EPOLL_DELAY);
    }

    /// Waits in epoll, activates the sources that have events, and updates `now`.
    fn epoll_wait(&mut self, timeout: Option<Duration>) {
        let Self { slots, active, registry, waker, sources_waker, .. } = self;
        let mut wait = || {
            let outcome = registry.wait(timeout, |index| {
                // An event for `GROUP_INDEX` only ends the sleep.
                if let Some(PollSlot { entry: Some(entry), .. }) = slots.get_mut(index as usize) {
                    entry.activate(index, active);
                }
            });
            if outcome.is_waker_readable {
                waker.eventfd().clear();
            }
        };
        if timeout == Some(Duration::ZERO) {
            wait();
        } else {
            waker.state().sleep_unless_woken(|| sources_waker.state().sleep_unless_woken(wait));
        }
        self.now = Instant::now();
    }

    /// Parks every source and sleeps, unless parking finds one ready. If `timeout` has expired already,
    /// only checks epoll, for the caller's last scan, and returns true.
    #[cold]
    fn sleep(&mut self, found: &mut Vec<Ready>, timeout: &mut Timeout) -> bool {
        if timeout.has_expired() {
            self.check_epoll();
            return true;
        }
        self.scan(found, Park::All);
        if found.is_empty() {
            self.group.set_owner_polling(false);
            self.group_idle_polls_left = 0;
            let channels = self.group.arm();
            let watched = self.registry.update(GROUP_INDEX, &mut self.group_channels, channels);
            // A source that is still active could not be added to epoll, so it must be polled.
            let must_poll = !self.active.is_empty() || watched.is_err();
            let next_poll = must_poll.then(|| Instant::now() + UNREGISTERED_POLL_PERIOD);
            self.epoll_wait(remaining(earlier(timeout.deadline(), next_poll)));
            self.group.set_owner_polling(true);
        }
        false
    }
}
