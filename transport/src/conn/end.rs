//! One end of a connection: what its two halves and its background task share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use ringway_ring::Half;

use super::close::CloseState;
use super::counters::{RecvCounters, SendCounters};
use super::interrupt::{Interrupts, Scope};
use super::registry;
use crate::backend::{CommonState, Driver, Info, Properties, cut_abort_reason};
use crate::background::{ExitHold, TaskStatus};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::{BlockSource, Chunk, InFlightState, PoolUser, ScanKind};
use crate::stats::Stats;
use crate::sys::linux::poll::WaitSet;
use crate::sys::lock;
use crate::wire::features::Features;

/// The next `End::id`. It publishes nothing else, so its accesses are relaxed.
static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub(crate) struct End {
    /// Counts the process's connections from 1, in the order of their opening.
    pub(crate) id: u64,
    pub(crate) opened_at: Instant,
    pub(crate) common: Arc<CommonState>,
    pub(crate) info: Info,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) linger: Duration,
    pub(super) close_state: CloseState,
    pub(super) interrupts: Interrupts,
    /// Whether the last receive left a large message's payload unfetched. Only the thread that receives
    /// acts on this flag, so relaxed accesses are enough.
    is_arriving: AtomicBool,
    /// An abort holds this lock until it has given its reason to the back end.
    shutdown: Mutex<Shutdown>,
    /// Padded, since the halves may count on two cores.
    pub(super) sent: CachePadded<SendCounters>,
    pub(super) received: CachePadded<RecvCounters>,
}

/// How far the background task has come in shutting the back end down.
#[derive(Default)]
struct Shutdown {
    has_begun: bool,
    /// Set from an abort with a reason until the end of the shutdown, since a program often exits next.
    exit_hold: Option<ExitHold>,
}

impl End {
    pub(super) fn new(
        common: Arc<CommonState>,
        info: Info,
        driver: Arc<dyn Driver>,
        linger: Duration,
    ) -> Self {
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            opened_at: Instant::now(),
            common,
            info,
            driver,
            linger,
            close_state: CloseState::default(),
            interrupts: Interrupts::default(),
            is_arriving: AtomicBool::new(false),
            shutdown: Mutex::default(),
            sent: CachePadded::default(),
            received: CachePadded::default(),
        }
    }

    /// The counters of both halves, for any thread. The backlog leaves out what a batch has not flushed.
    pub(crate) fn stats(&self) -> Stats {
        self.received.add_to(self.send_stats())
    }

    /// The sending half's share of `stats`.
    pub(super) fn send_stats(&self) -> Stats {
        let mut stats = self.sent.stats();
        if self.common.fork_generation.is_current() {
            self.driver.release_completed();
            self.driver.fill_stats(&mut stats);
            let in_flight = self.common.in_flight();
            stats.backlog_bytes += in_flight.bytes() as u64;
            stats.buffers_in_flight = in_flight.count() as u64;
        }
        stats
    }

    pub(crate) fn is_arriving(&self) -> bool {
        self.is_arriving.load(Ordering::Relaxed) && self.common.fault().is_none()
    }

    #[inline]
    pub(super) fn set_arriving(&self, is_arriving: bool) {
        self.is_arriving.store(is_arriving, Ordering::Relaxed);
    }

    /// Records that `half` will make no more calls to the back end.
    pub(super) fn close_half(&self, half: Half) {
        self.close_state.close_half(half, &self.common.task_handle);
    }

    /// Limits delivery to the linger time, and also to `timeout`. The sender must have finished.
    pub(crate) fn begin_close(&self, timeout: Option<Duration>) -> Result<()> {
        self.common.fork_generation.check()?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.close_state.begin(deadline, &self.common.task_handle);
        Ok(())
    }

    /// Polls for the outcome of delivery, after `begin_close`.
    pub(crate) fn poll_close(&self, waker: &Waker) -> Poll<Result<()>> {
        self.close_state.poll_outcome(waker)
    }

    /// Calls `begin_close`, and blocks for the outcome of delivery or for an interrupt.
    pub(super) fn close(&self, timeout: Option<Duration>) -> Result<()> {
        self.begin_close(timeout)?;
        loop {
            let is_interrupted = || self.interrupts.is_pending(Half::Send);
            if let Some(outcome) = self.close_state.wait_for_outcome(is_interrupted) {
                return outcome;
            }
            // The receiving half may have taken an interrupt of the whole connection first.
            self.interrupts.check(Half::Send).inspect_err(|_| self.close_state.cancel_call())?;
        }
    }

    /// Call this before the first `interrupt` of `scope`, while no call of that scope is blocked.
    pub(crate) fn enable_interrupts(&self, scope: Scope) {
        self.interrupts.enable(scope);
    }

    pub(crate) fn interrupt(&self, scope: Scope) {
        self.interrupts.raise(scope);
        self.close_state.wake_caller();
    }

    /// Records whether the application has given the halves an owner each.
    pub(crate) fn set_split(&self, is_split: bool) {
        // In a forked child the lock may be held for good.
        if self.common.fork_generation.is_current() {
            self.interrupts.set_split(is_split);
        }
    }

    pub(crate) fn abort(&self) {
        self.abort_with(&[]);
    }

    /// Fails the connection with `Aborted`, and sends the start of `reason` if that is its first failure.
    pub(crate) fn abort_with(&self, reason: &[u8]) {
        let common = &self.common;
        if !common.fork_generation.is_current() {
            return;
        }
        // The peer gets as much as it would have without coalescing. A failure is recorded in `common`.
        let _ = self.driver.transmit_deferred();
        let mut shutdown = lock(&self.shutdown);
        let was_working = common.fault().is_none() && !shutdown.has_begun;
        let fault = common.fail(Error::new(ErrorKind::Aborted, "this end aborted the connection"));
        let has_aborted = was_working && fault.kind() == ErrorKind::Aborted;
        let is_agreed = common.params.features.contains(Features::ABORT_REASON);
        if has_aborted && is_agreed && !reason.is_empty() {
            shutdown.exit_hold = Some(ExitHold::new(&common.task_handle));
            self.driver.send_abort_reason(cut_abort_reason(reason));
        }
    }

    /// For the background task: `Driver::shut_down`, which must not overtake the reason of an abort.
    pub(super) fn shut_down(&self, waits: &mut WaitSet) -> TaskStatus {
        lock(&self.shutdown).has_begun = true;
        self.driver.shut_down(waits)
    }

    /// For the background task, once it makes no more calls to the back end.
    pub(super) fn finish_shutdown(&self) {
        lock(&self.shutdown).exit_hold = None;
    }

    /// Releases the in-flight buffers that the peer is done with, if any are in flight.
    pub(super) fn release_completed(&self) {
        if self.common.in_flight().count() > 0 {
            self.driver.release_completed();
        }
    }

    /// The bytes that must be mapped or registered before this end can use a pool buffer of `len` bytes.
    pub(crate) fn setup_cost(&self, len: usize) -> usize {
        let pool = &self.common.pool;
        // In a forked child the pool's locks may be held for ever.
        if !pool.fork_generation().is_current() {
            return 0;
        }
        match pool.next_block_source(len) {
            BlockSource::Free(chunk) => self.registration_cost(&chunk),
            BlockSource::Growth(bytes) => bytes,
        }
    }

    /// The bytes that this end's first use of `chunk` may have to register.
    pub(crate) fn registration_cost(&self, chunk: &Chunk) -> usize {
        let needs_registration = self.driver.registrar().is_some() && !chunk.has_domain();
        if needs_registration { chunk.pages().len() } else { 0 }
    }

    #[inline]
    pub(crate) fn properties(&self) -> &'static Properties {
        self.info.backend.properties()
    }
}

impl Drop for End {
    fn drop(&mut self) {
        registry::remove(self);
    }
}

impl PoolUser for End {
    fn collect_returns(&self, scan: ScanKind) -> Option<InFlightState> {
        self.release_completed();
        let mut in_flight = self.common.in_flight();
        let state = in_flight.state();
        in_flight.pool_user_entry.record_scan(scan, state)
    }
}
