//! One end of a connection: what its two halves and its background task share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ringway_ring::Half;

use super::close::CloseState;
use crate::backend::{CommonState, Driver, Info, Properties};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::{BlockSource, Chunk, InFlightState, PoolUser, ScanKind};

pub(crate) struct End {
    pub(crate) common: Arc<CommonState>,
    pub(crate) info: Info,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) linger: Duration,
    pub(super) close_state: CloseState,
    /// Whether the last receive left a large message's payload unfetched. Only the thread that receives
    /// acts on this flag, so relaxed accesses are enough.
    is_arriving: AtomicBool,
}

impl End {
    pub(super) fn new(
        common: Arc<CommonState>,
        info: Info,
        driver: Arc<dyn Driver>,
        linger: Duration,
    ) -> Self {
        let close_state = CloseState::default();
        Self { common, info, driver, linger, close_state, is_arriving: AtomicBool::new(false) }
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

    /// Calls `begin_close`, and blocks for the outcome of delivery.
    pub(super) fn close(&self, timeout: Option<Duration>) -> Result<()> {
        self.begin_close(timeout)?;
        self.close_state.wait_for_outcome()
    }

    pub(crate) fn abort(&self) {
        if self.common.fork_generation.is_current() {
            // The peer gets as much as it would have without coalescing. A failure is recorded in `common`.
            let _ = self.driver.transmit_deferred();
            self.common.fail(Error::new(ErrorKind::Aborted, "this end aborted the connection"));
        }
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

impl PoolUser for End {
    fn collect_returns(&self, scan: ScanKind) -> Option<InFlightState> {
        self.release_completed();
        let mut in_flight = self.common.in_flight();
        let state = in_flight.state();
        in_flight.pool_user_entry.record_scan(scan, state)
    }
}
