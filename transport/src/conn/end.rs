//! One end of a connection, as both halves see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::close::{ConnTask, Ending};
use crate::backend::{CommonState, Driver, Info, Properties};
use crate::error::{Error, ErrorKind};
use crate::pool::{BlockSource, Chunk, InFlightState, PoolUser, ScanKind};

pub(crate) struct End {
    pub(crate) common: Arc<CommonState>,
    pub(crate) info: Info,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) linger: Duration,
    pub(super) ending: Ending,
    /// A payload is being fetched. Only its own thread acts on this, so relaxed accesses do.
    pub(super) arriving: AtomicBool,
}

impl End {
    pub(super) fn start(
        common: Arc<CommonState>,
        info: Info,
        driver: Arc<dyn Driver>,
        linger: Duration,
    ) -> Arc<Self> {
        let (ending, arriving) = Default::default();
        let end = Arc::new(Self { common, info, driver, linger, ending, arriving });
        end.common.task_handle.start(ConnTask::new(end.clone()));
        end
    }

    pub(crate) fn is_arriving(&self) -> bool {
        self.arriving.load(Ordering::Relaxed) && self.common.fault().is_none()
    }

    pub(crate) fn abort(&self) {
        if self.common.fork_generation.is_current() {
            self.common.fail(Error::new(ErrorKind::Aborted, "this end aborted the connection"));
        }
    }

    /// Takes back the buffers that the peer is done with.
    pub(super) fn reclaim(&self) {
        if self.common.in_flight().count() > 0 {
            self.driver.release_completed();
        }
    }

    /// The bytes that must be mapped or registered before this end can use a pool buffer of `len` bytes.
    pub(crate) fn setup_cost(&self, len: usize) -> usize {
        let pool = &self.common.pool;
        // In a forked child the pool's locks may be held for good.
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
        let is_due = self.driver.registrar().is_some() && !chunk.has_domain();
        if is_due { chunk.pages().len() } else { 0 }
    }

    #[inline]
    pub(crate) fn properties(&self) -> &'static Properties {
        self.info.backend.properties()
    }
}

impl PoolUser for End {
    fn collect_returns(&self, scan: ScanKind) -> Option<InFlightState> {
        self.reclaim();
        let mut in_flight = self.common.in_flight();
        let lent = in_flight.lent();
        in_flight.pool_user_entry.record_scan(scan, lent)
    }
}
