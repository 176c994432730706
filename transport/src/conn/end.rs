//! One end of a connection, as both halves see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::close::{Ending, Keeper};
use crate::error::{Error, ErrorKind};
use crate::link::{Common, Driver, Info};
use crate::pool::{Borrower, Lent, Scan};

pub(crate) struct End {
    pub(crate) common: Arc<Common>,
    pub(crate) info: Info,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) linger: Duration,
    pub(super) ending: Ending,
    /// A payload is being fetched. Only its own thread acts on this, so relaxed accesses do.
    pub(super) arriving: AtomicBool,
}

impl End {
    pub(super) fn start(
        common: Arc<Common>,
        info: Info,
        driver: Arc<dyn Driver>,
        linger: Duration,
    ) -> Arc<Self> {
        let (ending, arriving) = Default::default();
        let end = Arc::new(Self { common, info, driver, linger, ending, arriving });
        end.common.job.start(Keeper::new(end.clone()));
        end
    }

    pub(crate) fn is_arriving(&self) -> bool {
        self.arriving.load(Ordering::Relaxed) && self.common.fault().is_none()
    }

    pub(crate) fn abort(&self) {
        if self.common.birth.is_here() {
            self.common.fail(Error::new(ErrorKind::Aborted, "this end aborted the connection"));
        }
    }

    /// Takes back the buffers that the peer is done with.
    pub(super) fn reclaim(&self) {
        if self.common.loans().count() > 0 {
            self.driver.reclaim();
        }
    }
}

impl Borrower for End {
    fn visit(&self, scan: Scan) -> Option<Lent> {
        self.reclaim();
        let mut loans = self.common.loans();
        let lent = loans.lent();
        loans.enrolment.scanned(scan, lent)
    }
}
