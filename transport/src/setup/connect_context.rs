//! How a client's handshake waits. A handshake is an `async fn` that runs with no runtime and no
//! waker: it records in its [`ConnectContext`] what it waits for, and returns `Pending`. The owner of
//! the `Connector` then sleeps on those file descriptors, and polls the handshake again.
//!
//! Invariant: any wait may end early, so a handshake checks its condition again after each.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use crate::error::{Error, ErrorKind};
use crate::sys::linux::poll::{SharedFd, WaitSet, earlier};
use crate::sys::lock;

/// Shared between a `Connector` and the handshake that it polls.
#[derive(Clone, Default)]
pub(super) struct ConnectContext(Arc<Mutex<ConnectContextState>>);

#[derive(Default)]
struct ConnectContextState {
    /// The file descriptors that the handshake waits for.
    waits: WaitSet,
    /// When to poll the handshake again, even if no file descriptor is ready.
    resume_at: Option<Instant>,
    timeout_text: String,
    /// The attempt that was polled last has called `commit`.
    has_committed: bool,
    /// When the handshake last got something that it had waited for.
    last_progress: Option<Instant>,
}

impl ConnectContext {
    /// Says what the handshake is doing. If time runs out now, the error reads
    /// "Config::connect_timeout (10s) ran out `text`".
    pub(super) fn set_timeout_text(&self, text: impl Into<String>) {
        lock(&self.0).timeout_text = text.into();
    }

    pub(super) fn timeout_text(&self) -> String {
        lock(&self.0).timeout_text.clone()
    }

    pub(super) async fn wait_for_fd(&self, fd: SharedFd, events: PollFlags) {
        lock(&self.0).waits.add(fd, events);
        yield_once().await;
    }

    async fn sleep(&self, time: Duration) {
        self.resume_by(Instant::now() + time);
        yield_once().await;
    }

    /// Says that the handshake has got something that it waited for.
    pub(super) fn record_progress(&self) {
        lock(&self.0).last_progress = Some(Instant::now());
    }

    /// Runs `future`, and returns its output, or `None` once it has made no progress for `time`. An owner that
    /// steps late thus does not use up the peer's time.
    pub(super) async fn unless_stalled<T>(
        &self,
        time: Duration,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        self.record_progress();
        let mut future = pin!(future);
        poll_fn(|cx| {
            if let Poll::Ready(output) = future.as_mut().poll(cx) {
                return Poll::Ready(Some(output));
            }
            let deadline = lock(&self.0).last_progress.expect("recorded above") + time;
            if deadline <= Instant::now() {
                return Poll::Ready(None);
            }
            self.resume_by(deadline);
            Poll::Pending
        })
        .await
    }

    /// The error when `unless_stalled` has given up after `time`.
    pub(super) fn stalled(&self, time: Duration) -> Error {
        Error::new(ErrorKind::Unreachable, format_args!("{time:?} ran out {}", self.timeout_text()))
    }

    /// Has the handshake polled again at `deadline` at the latest.
    pub(super) fn resume_by(&self, deadline: Instant) {
        let mut state = lock(&self.0);
        state.resume_at = earlier(state.resume_at, Some(deadline));
    }

    /// Adds the file descriptors that the handshake waits for, and returns when to poll it again at
    /// the latest.
    pub(super) fn add_waits(&self, waits: &mut WaitSet) -> Option<Instant> {
        let state = lock(&self.0);
        waits.extend(&state.waits);
        state.resume_at
    }

    pub(super) fn clear_waits(&self) {
        let mut state = lock(&self.0);
        state.waits = WaitSet::default();
        state.resume_at = None;
    }

    /// An attempt calls this before it sends its request. `happy_eyeballs::race` then stops polling
    /// the attempts at the host's other addresses, until this one has ended.
    pub(super) fn commit(&self) {
        lock(&self.0).has_committed = true;
    }

    /// Whether `commit` was called since the last call of this.
    pub(super) fn take_commitment(&self) -> bool {
        std::mem::take(&mut lock(&self.0).has_committed)
    }
}

/// `Pending` at the first poll, and `Ready` at the second.
async fn yield_once() {
    let mut has_yielded = false;
    poll_fn(|_| {
        if has_yielded {
            return Poll::Ready(());
        }
        has_yielded = true;
        Poll::Pending
    })
    .await;
}

/// Sleeps between a client's retries, where no file descriptor tells when to retry. The delay doubles,
/// so that many retrying clients leave the listener time to serve them.
pub(super) struct Backoff {
    delay: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { delay: Duration::from_millis(1) }
    }
}

impl Backoff {
    /// A hundredth of the default `Config::connect_timeout`.
    const MAX_DELAY: Duration = Duration::from_millis(100);

    pub(super) async fn wait(&mut self, context: &ConnectContext) {
        context.sleep(self.delay).await;
        self.delay = (2 * self.delay).min(Self::MAX_DELAY);
    }
}
