//! Takes a value away from a task that is stuck in a handler, so that another task can go on with it.
//!
//! The watchdog is a thread, since a runtime fires no timers while the worker that last polled for them
//! is busy and the others sleep. It starts when it is first needed, sleeps while nothing is deposited,
//! and ends after the last [`Watchdog`] and [`Deposit`] are gone.
//!
//! Invariant: a deposited value goes either back to its task or to the deposit's receiver.

use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::lock;

/// A value is taken when two checks in a row find it, so after one to two of these. It is the
/// resolution of tokio's timers, and the checks take about 1% of a core.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

type WatchSender = mpsc::Sender<Arc<dyn Watched>>;

/// A handle to one server's watchdog. It holds `None` if the thread could not be started.
#[derive(Clone, Default)]
pub(super) struct Watchdog(Arc<OnceLock<Option<WatchSender>>>);

impl Watchdog {
    /// A place for one task's deposits, and the receiver of the first value that stays there too long.
    pub(super) fn new_deposit<T>(&self) -> (Deposit<T>, oneshot::Receiver<T>) {
        let (overdue_tx, overdue_rx) = oneshot::channel();
        let state = DepositState {
            value: None,
            is_new: false,
            is_watched: false,
            overdue_tx: Some(overdue_tx),
        };
        (Deposit { state: Arc::new(Mutex::new(state)), watchdog: self.clone() }, overdue_rx)
    }

    /// Starts the thread on the first call. Returns whether it runs.
    pub(super) fn start(&self) -> bool {
        let spawn = || {
            let (watch_tx, watch_rx) = mpsc::channel();
            let builder = thread::Builder::new().name("rpc-watchdog".into());
            let spawned = builder.spawn(move || watch(&watch_rx));
            let warn = |error: &_| tracing::warn!(%error, "every call will get a task of its own");
            spawned.inspect_err(warn).ok().map(|_| watch_tx)
        };
        self.0.get_or_init(spawn).is_some()
    }
}

/// The watchdog's thread.
fn watch(watch_rx: &mpsc::Receiver<Arc<dyn Watched>>) {
    while let Ok(first) = watch_rx.recv() {
        let mut watched = vec![first];
        while !watched.is_empty() {
            watched.retain(|deposit| deposit.check());
            thread::sleep(CHECK_INTERVAL);
            watched.extend(watch_rx.try_iter());
        }
    }
}

trait Watched: Send + Sync {
    /// Hands an overdue value over. Returns whether the deposit has to be checked again.
    fn check(&self) -> bool;
}

/// Where a task leaves a value while it runs a handler.
pub(super) struct Deposit<T> {
    state: Arc<Mutex<DepositState<T>>>,
    watchdog: Watchdog,
}

struct DepositState<T> {
    value: Option<T>,
    /// Whether a value has been deposited since the last check.
    is_new: bool,
    /// Whether the watchdog will check again.
    is_watched: bool,
    /// `None` once it has been used.
    overdue_tx: Option<oneshot::Sender<T>>,
}

impl<T: Send + 'static> Deposit<T> {
    /// Leaves `value` here. Call it only after [`Watchdog::start`] has returned true.
    pub(super) fn put(&self, value: T) {
        let mut state = lock(&self.state);
        state.value = Some(value);
        state.is_new = true;
        let was_watched = std::mem::replace(&mut state.is_watched, true);
        drop(state);
        if !was_watched && let Some(Some(watch_tx)) = self.watchdog.0.get() {
            // The thread lives as long as the sender.
            let _ = watch_tx.send(self.state.clone());
        }
    }

    /// The value, unless the watchdog has taken it. The deposit must then not be used again.
    pub(super) fn take(&self) -> Option<T> {
        lock(&self.state).value.take()
    }
}

impl<T: Send> Watched for Mutex<DepositState<T>> {
    fn check(&self) -> bool {
        let mut state = lock(self);
        if std::mem::take(&mut state.is_new) {
            return true;
        }
        state.is_watched = false;
        if let Some(value) = state.value.take() {
            let overdue_tx = state.overdue_tx.take().expect("only one value is ever overdue");
            // It is sent under the lock, so it has arrived by the time that `take` misses it.
            let sent = overdue_tx.send(value);
            drop(state);
            // If the server is gone, dropping the value aborts its connection.
            drop(sent);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_taken_only_if_two_checks_in_a_row_find_it() {
        // The thread is not started, so the test makes the checks.
        let (deposit, mut overdue_rx) = Watchdog::default().new_deposit();
        for value in 0..3 {
            deposit.put(value);
            assert!(deposit.state.check());
            assert_eq!(deposit.take(), Some(value));
        }
        assert!(!deposit.state.check(), "an idle deposit is not watched");
        deposit.put(7);
        assert!(deposit.state.check() && !deposit.state.check());
        assert_eq!((deposit.take(), overdue_rx.try_recv()), (None, Ok(7)));
    }

    #[test]
    fn the_thread_watches_a_deposit_again_after_it_has_been_idle() {
        let watchdog = Watchdog::default();
        assert!(watchdog.start());
        let (deposit, overdue_rx) = watchdog.new_deposit();
        deposit.put(1);
        // On a busy machine the thread may be faster than this `take`.
        let is_back = deposit.take().is_some();
        while lock(&deposit.state).is_watched {
            thread::yield_now();
        }
        if is_back {
            deposit.put(1);
        }
        assert_eq!(overdue_rx.blocking_recv(), Ok(1));
    }
}
