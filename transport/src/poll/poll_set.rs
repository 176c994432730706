//! Waiting on many sources, for the poller and the reactor.
//!
//! Invariant: a source is either *hot*, and looked at in every scan, or *parked*: armed, with its
//! descriptors in epoll, and untouched since. Whoever gets hold of a source makes it hot, and nobody
//! sleeps while one is, so no wake-up can be lost.

use std::time::{Duration, Instant};

use super::watchlist::Watchlist;
use super::{Key, Ready, Waker};
use crate::backend::Properties;
use crate::config::Wait;
use crate::conn::{EventSource, Interest, Spin, Waiter};
use crate::error::Result;
use crate::sys::linux::poll::{WaitSet, earlier, remaining};
use crate::timeout::Timeout;

/// Fruitless looks after which a cheap source is parked. They cost a few times what parking and
/// waking do. Counting looks, not time, keeps a large busy set hot however long its rounds are.
const LOOKS_BEFORE_PARKING: u32 = 2048;
/// With `Wait::Spin`, this many sources stay hot for good. Looking at them takes one cache miss's time.
const ALWAYS_HOT: usize = 8;
/// What a system call or a turn of the caller's loop counts as, in looks at a cheap source.
const HEAVY_LOOK: u32 = 16;
/// The most looks between two readings of the clock, which then costs under 1%.
const LONGEST_STRIDE: u32 = 256;
/// Readings of the clock further apart than this make the stride shorter.
const CLOCK_PERIOD: Duration = Duration::from_micros(20);
/// Busy sources keep epoll waiting for this many times what its last look cost: briefly if that found
/// something, and else for long enough that it takes 1% of the time.
const EPOLL_PAUSE: [u32; 2] = [100, 4];
const LONGEST_EPOLL_PAUSE: Duration = Duration::from_millis(1);
/// How often a source is looked at while the kernel has no room to watch it.
const UNWATCHED_NAP: Duration = Duration::from_millis(10);

struct Entry<S> {
    source: S,
    interest: Interest,
    watched: WaitSet,
    hot: bool,
    /// Looks left until it is parked. Always 0 for a source that is not cheap.
    credit: u32,
}

struct Seat<S> {
    /// Counts occupants, so that an old key never names a new source.
    generation: u32,
    entry: Option<Entry<S>>,
}

pub(crate) struct PollSet<S> {
    seats: Vec<Seat<S>>,
    vacant: Vec<u32>,
    hot: Vec<u32>,
    /// So many hot sources are not worth parking before a sleep.
    always_hot: usize,
    watchlist: Watchlist,
    waker: Waker,
    waiter: Waiter,
    /// The last reading of the clock.
    now: Instant,
    stride: u32,
    looks: u32,
    epoll_due: Instant,
}

impl<S: EventSource> Entry<S> {
    #[inline]
    fn renew(&mut self) {
        self.credit = if self.source.is_cheap() { LOOKS_BEFORE_PARKING } else { 0 };
    }

    /// Returns whether it was parked.
    #[inline]
    fn heat(&mut self) -> bool {
        let parked = !std::mem::replace(&mut self.hot, true);
        if parked {
            self.source.unpark();
            self.renew();
        }
        parked
    }

    /// Parks it unless something is ready, or the kernel cannot watch it.
    #[inline(never)]
    fn park(&mut self, index: u32, watchlist: &mut Watchlist) -> Interest {
        let mut waits = WaitSet::default();
        let ready = self.source.park(self.interest, &mut waits);
        if ready.is_empty() {
            let watched = watchlist.update(index, &mut self.watched, waits);
            self.hot = watched.inspect_err(|error| tracing::debug!(%error, "polling")).is_err();
        } else {
            self.source.unpark();
        }
        ready
    }
}

impl<S: EventSource> PollSet<S> {
    pub(crate) fn new(wait: Wait) -> Result<Self> {
        let (waker, now) = (Waker::new()?, Instant::now());
        Ok(Self {
            seats: Vec::new(),
            vacant: Vec::new(),
            hot: Vec::new(),
            always_hot: if wait == Wait::Spin { ALWAYS_HOT } else { 1 },
            watchlist: Watchlist::new(waker.signal())?,
            waker,
            waiter: Waiter::new(wait, Properties::EVENT_LOOP_POLLS_PER_CLOCK_READ),
            now,
            stride: 1,
            looks: 0,
            epoll_due: now,
        })
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.waker
    }

    pub(crate) fn len(&self) -> usize {
        self.seats.len() - self.vacant.len()
    }

    /// A time not long before the last wait ended, which costs nothing to read.
    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.now
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = Key> {
        let taken = self.seats.iter().zip(0..).filter(|(seat, _)| seat.entry.is_some());
        taken.map(|(seat, index)| Key { index, generation: seat.generation })
    }

    pub(crate) fn insert(&mut self, source: S, interest: Interest) -> Key {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.seats.push(Seat { generation: 0, entry: None });
            self.seats.len() as u32 - 1
        });
        let seat = &mut self.seats[index as usize];
        let watched = WaitSet::default();
        seat.entry = Some(Entry { source, interest, watched, hot: true, credit: 0 });
        self.hot.push(index);
        Key { index, generation: seat.generation }
    }

    pub(crate) fn get(&self, key: Key) -> Option<&S> {
        let seat = self.seats.get(key.index()).filter(|seat| seat.generation == key.generation)?;
        Some(&seat.entry.as_ref()?.source)
    }

    /// The source and its interest, to use or change.
    #[inline]
    pub(crate) fn touch(&mut self, key: Key) -> Option<(&mut S, &mut Interest)> {
        let seat = self.seats.get_mut(key.index())?;
        let entry = seat.entry.as_mut().filter(|_| seat.generation == key.generation)?;
        if entry.heat() {
            self.hot.push(key.index);
        }
        Some((&mut entry.source, &mut entry.interest))
    }

    pub(crate) fn remove(&mut self, key: Key) -> Option<S> {
        self.touch(key)?;
        let place = self.hot.iter().rposition(|&index| index == key.index);
        self.hot.swap_remove(place.expect("just touched"));
        let seat = &mut self.seats[key.index()];
        let mut entry = seat.entry.take()?;
        seat.generation = seat.generation.wrapping_add(1);
        self.vacant.push(key.index);
        // Watching nothing cannot fail. In a forked child the kernel's list is left as it is.
        let _ = self.watchlist.update(key.index, &mut entry.watched, WaitSet::default());
        Some(entry.source)
    }

    /// Fills `found` with the sources that are ready, each once. It stays empty if patience runs out
    /// or the waker is called. Returns whether the waker was.
    #[inline]
    pub(crate) fn wait(&mut self, found: &mut Vec<Ready>, mut timeout: Timeout) -> bool {
        found.clear();
        self.keep_time(HEAVY_LOOK);
        let mut spin = Spin::default();
        let mut last_look = false;
        let woken = loop {
            self.scan(found, false);
            let woken = self.waker.take();
            if woken || !found.is_empty() || last_look {
                break woken;
            }
            spin.others = self.hot.len().saturating_sub(1) as u32;
            if timeout != Timeout::Zero && self.waiter.pause(&mut spin, &mut timeout) {
                let idle = self.hot.is_empty();
                let looks = if idle { HEAVY_LOOK } else { self.hot.len() as u32 - 1 };
                spin.count(looks);
                if idle { self.look_at_epoll() } else { self.keep_time(looks + 1) }
            } else {
                last_look = self.sleep(found, &mut timeout);
                if !found.is_empty() {
                    break false;
                }
            }
        };
        self.waiter.learn(&spin);
        woken
    }

    /// Looks at every hot source, and parks those that have been idle for long, or `all`.
    #[inline]
    fn scan(&mut self, found: &mut Vec<Ready>, all: bool) {
        let (mut kept, few) = (0, self.hot.len() <= self.always_hot);
        for place in 0..self.hot.len() {
            let index = self.hot[place];
            let seat = &mut self.seats[index as usize];
            let entry = seat.entry.as_mut().expect("hot seats are taken");
            // Once anything is found there is no sleep, and so no need to park.
            let ready = if entry.credit == 0 || (all && found.is_empty()) {
                entry.park(index, &mut self.watchlist)
            } else {
                entry.credit -= u32::from(!few);
                entry.source.ready(entry.interest)
            };
            if !ready.is_empty() {
                entry.renew();
                found.push(Ready { key: Key { index, generation: seat.generation }, ready });
            }
            self.hot[kept] = index;
            kept += usize::from(entry.hot);
        }
        self.hot.truncate(kept);
    }

    /// Gives parked sources their turn while hot ones keep the thread busy.
    #[inline]
    fn keep_time(&mut self, looks: u32) {
        self.looks += looks;
        if self.looks >= self.stride || self.hot.len() > LONGEST_STRIDE as usize {
            self.read_clock();
        }
    }

    #[cold]
    fn read_clock(&mut self) {
        let before = std::mem::replace(&mut self.now, Instant::now());
        let stride =
            if self.now - before < CLOCK_PERIOD { self.stride * 2 } else { self.stride / 4 };
        (self.stride, self.looks) = (stride.clamp(1, LONGEST_STRIDE), 0);
        if self.now >= self.epoll_due && self.hot.len() < self.len() {
            self.look_at_epoll();
        }
    }

    #[cold]
    fn look_at_epoll(&mut self) {
        let (start, hot) = (Instant::now(), self.hot.len());
        self.ask_epoll(Some(Duration::ZERO));
        let pause = (self.now - start) * EPOLL_PAUSE[usize::from(self.hot.len() > hot)];
        self.epoll_due = self.now + pause.min(LONGEST_EPOLL_PAUSE);
    }

    fn ask_epoll(&mut self, timeout: Option<Duration>) {
        let Self { seats, hot, watchlist, waker, .. } = self;
        let mut ask = || {
            let alarmed = watchlist.wait(timeout, |index| {
                if seats[index as usize].entry.as_mut().is_some_and(Entry::heat) {
                    hot.push(index);
                }
            });
            if alarmed {
                waker.signal().clear();
            }
        };
        if timeout == Some(Duration::ZERO) {
            ask()
        } else {
            waker.unless_woken(ask)
        }
        self.now = Instant::now();
    }

    /// Parks everything and sleeps, unless that finds something. Returns whether the time is up.
    #[cold]
    fn sleep(&mut self, found: &mut Vec<Ready>, timeout: &mut Timeout) -> bool {
        if timeout.has_expired() {
            self.look_at_epoll();
            return true;
        }
        self.scan(found, true);
        if found.is_empty() {
            let sleep = (!self.hot.is_empty()).then(|| Instant::now() + UNWATCHED_NAP);
            self.ask_epoll(remaining(earlier(timeout.deadline(), sleep)));
        }
        false
    }
}
