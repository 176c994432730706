//! The protocol between a poller and its `Waker`s: one atomic word.
//!
//! Invariant: a wake-up is never lost, and costs a system call only if the poller is asleep. Every
//! change of the word is a read-modify-write, so all threads agree on the order of the changes. If a
//! waker's swap comes before the poller's change to `ASLEEP`, that change fails and the poller does not
//! sleep. If the swap comes after it, the waker sees `ASLEEP` and ends the sleep.
//!
//! The word's type is a parameter, so that the tests below run this same code under loom.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

/// The poller is running, and will call `take` or `sleep_unless_woken` before it blocks.
const AWAKE: u8 = 0;
/// The poller is inside the `sleep` of `sleep_unless_woken`.
const ASLEEP: u8 = 1;
/// There is a wake-up that `take` has not returned yet.
const WOKEN: u8 = 2;

/// What the protocol needs of `AtomicU8`.
pub(super) trait AtomicByte {
    fn new(value: u8) -> Self;
    fn load(&self, order: Ordering) -> u8;
    fn swap(&self, value: u8, order: Ordering) -> u8;
    fn compare_exchange(&self, current: u8, new: u8, order: Ordering) -> Result<u8, u8>;
}

macro_rules! impl_atomic_byte {
    ($atomic:ty) => {
        impl AtomicByte for $atomic {
            fn new(value: u8) -> Self {
                <$atomic>::new(value)
            }

            #[inline]
            fn load(&self, order: Ordering) -> u8 {
                <$atomic>::load(self, order)
            }

            #[inline]
            fn swap(&self, value: u8, order: Ordering) -> u8 {
                <$atomic>::swap(self, value, order)
            }

            #[inline]
            fn compare_exchange(&self, current: u8, new: u8, order: Ordering) -> Result<u8, u8> {
                <$atomic>::compare_exchange(self, current, new, order, Relaxed)
            }
        }
    };
}

impl_atomic_byte!(std::sync::atomic::AtomicU8);

pub(super) struct WakeState<A>(A);

impl<A: AtomicByte> WakeState<A> {
    pub(super) fn new() -> Self {
        Self(A::new(AWAKE))
    }

    /// Records a wake-up, from any thread. Calls `end_sleep` if the poller is asleep.
    #[inline]
    pub(super) fn wake(&self, end_sleep: impl FnOnce()) {
        // Pairs with the acquire swap in `take`.
        let previous = self.0.swap(WOKEN, Release);
        if previous == ASLEEP {
            end_sleep();
        }
    }

    /// Consumes the wake-up, and returns whether there was one. Only the poller calls this.
    #[inline]
    pub(super) fn take(&self) -> bool {
        // A spinning poller calls this all the time, so the usual case is a plain load. A stale value
        // does no harm: `sleep_unless_woken` sees the latest one.
        if self.0.load(Relaxed) != WOKEN {
            return false;
        }
        // Pairs with the release swap in `wake`.
        self.0.swap(AWAKE, Acquire) == WOKEN
    }

    /// Calls `sleep`, unless there is a wake-up to take. Only the poller calls this. `sleep` must return
    /// once `wake` has called its `end_sleep`, even if that happened before `sleep` began.
    pub(super) fn sleep_unless_woken(&self, sleep: impl FnOnce()) {
        // Both changes are relaxed, since they publish no data.
        let may_sleep = self.0.compare_exchange(AWAKE, ASLEEP, Relaxed).is_ok();
        if may_sleep {
            sleep();
            // This fails if a waker has stored `WOKEN`, which must stay for `take`.
            let _ = self.0.compare_exchange(ASLEEP, AWAKE, Relaxed);
        }
    }
}

/// Every interleaving of wakers and a poller. A lost wake-up shows as a deadlock.
#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use loom::sync::atomic::{AtomicU8, AtomicUsize};
    use loom::sync::{Condvar, Mutex};
    use loom::thread::{self, JoinHandle};

    use super::*;

    impl_atomic_byte!(AtomicU8);

    /// A poller, with a mutex and a condition variable in place of its eventfd.
    struct ModelPoller {
        state: WakeState<AtomicU8>,
        is_raised: Mutex<bool>,
        raised: Condvar,
        /// How often a waker has written to the eventfd.
        system_calls: AtomicUsize,
        /// What the wakers do before they wake. It is relaxed, so only `WakeState` can publish it.
        jobs: AtomicUsize,
    }

    impl ModelPoller {
        fn new() -> Arc<Self> {
            Arc::new(Self {
                state: WakeState::new(),
                is_raised: Mutex::new(false),
                raised: Condvar::new(),
                system_calls: AtomicUsize::new(0),
                jobs: AtomicUsize::new(0),
            })
        }

        fn submit_job(&self) {
            self.jobs.fetch_add(1, Relaxed);
            self.state.wake(|| {
                self.system_calls.fetch_add(1, Relaxed);
                *self.is_raised.lock().unwrap() = true;
                self.raised.notify_one();
            });
        }

        fn spawn_waker(self: &Arc<Self>, jobs: usize) -> JoinHandle<()> {
            let poller = self.clone();
            thread::spawn(move || {
                for _ in 0..jobs {
                    poller.submit_job();
                }
            })
        }

        /// Blocks until woken, as `PollSet::wait` does when it has no sources.
        fn wait(&self) {
            while !self.state.take() {
                self.state.sleep_unless_woken(|| {
                    let mut is_raised = self.is_raised.lock().unwrap();
                    while !*is_raised {
                        is_raised = self.raised.wait(is_raised).unwrap();
                    }
                    *is_raised = false;
                });
                // Tells loom that this loop spins, so that a load cannot stay stale for ever.
                thread::yield_now();
            }
        }
    }

    /// Has one waker for each of `jobs` submit that many, and waits until the poller has seen them all.
    fn check_every_job_is_seen(jobs: &'static [usize]) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(3);
        builder.check(move || {
            let poller = ModelPoller::new();
            let wakers: Vec<_> = jobs.iter().map(|&jobs| poller.spawn_waker(jobs)).collect();
            poller.wait();
            while poller.jobs.load(Relaxed) < jobs.iter().sum() {
                poller.wait();
            }
            for waker in wakers {
                waker.join().unwrap();
            }
        });
    }

    #[test]
    fn no_wake_up_from_one_thread_is_lost() {
        check_every_job_is_seen(&[2]);
    }

    #[test]
    fn no_wake_up_from_two_threads_is_lost() {
        check_every_job_is_seen(&[1, 1]);
    }

    #[test]
    fn a_wake_up_publishes_earlier_writes() {
        loom::model(|| {
            let poller = ModelPoller::new();
            let waker = poller.spawn_waker(1);
            if poller.state.take() {
                assert_eq!(poller.jobs.load(Relaxed), 1);
            }
            waker.join().unwrap();
        });
    }

    #[test]
    fn a_wake_up_survives_a_sleep_that_ends_for_another_reason() {
        loom::model(|| {
            let poller = ModelPoller::new();
            let waker = poller.spawn_waker(1);
            poller.state.sleep_unless_woken(|| {});
            waker.join().unwrap();
            assert!(poller.state.take());
            assert!(!poller.state.take());
        });
    }

    #[test]
    fn waking_a_poller_that_is_awake_makes_no_system_call() {
        loom::model(|| {
            let poller = ModelPoller::new();
            // A sleep that has timed out leaves the poller awake too.
            poller.state.sleep_unless_woken(|| {});
            let waker = poller.spawn_waker(2);
            poller.state.take();
            poller.state.take();
            waker.join().unwrap();
            assert_eq!(poller.system_calls.load(Relaxed), 0);
        });
    }
}
