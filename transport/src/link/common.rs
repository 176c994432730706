//! What the two halves of one end, its back end and its background task all share.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use tracing::Level;

use super::loans::Loans;
use crate::address::Address;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::os::process::Birth;
use crate::os::{lock, log};
use crate::pool::Pool;
use crate::service::Job;
use crate::wire::handshake::Terms;

/// What each half has done since the other last asked, which tells a conversation from a one-way
/// stream. The halves may be on two cores, so it has a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Turns {
    pub(crate) sent: Hint,
    /// The receiving half has had to wait.
    pub(crate) heard: Hint,
}

/// It only tunes speed, so it needs no ordering, and is written only when it changes.
#[derive(Default)]
pub(crate) struct Hint(AtomicBool);

impl Hint {
    #[inline]
    pub(crate) fn give(&self) {
        if !self.0.load(Ordering::Relaxed) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(crate) fn take(&self) -> bool {
        let given = self.0.load(Ordering::Relaxed);
        if given {
            self.0.store(false, Ordering::Relaxed);
        }
        given
    }
}

pub(crate) struct Common {
    /// The process's fork count while sending is possible, so that one comparison on the hot path
    /// covers a fork, a fault and a closed peer.
    open: AtomicU32,
    /// Why the connection is broken. What has arrived can still be read.
    fault: OnceLock<Error>,
    /// The peer's receiver went away in order.
    peer_stopped: AtomicBool,
    pub(crate) turns: Turns,
    loans: Mutex<Loans>,
    pub(crate) birth: Birth,
    pub(crate) peer: Address,
    pub(crate) terms: Terms,
    pub(crate) pool: Pool,
    pub(crate) liveness: Duration,
    pub(crate) untrusted: bool,
    /// The background task.
    pub(crate) job: Job,
}

impl Common {
    pub(super) fn new(
        peer: Address,
        terms: Terms,
        pool: Pool,
        config: &Config,
    ) -> Result<Arc<Self>> {
        let birth = Birth::here();
        Ok(Arc::new(Self {
            open: AtomicU32::new(Birth::current()),
            fault: OnceLock::new(),
            peer_stopped: AtomicBool::new(false),
            turns: Turns::default(),
            loans: Mutex::default(),
            birth,
            peer,
            terms,
            pool,
            liveness: config.liveness,
            untrusted: config.untrusted,
            job: Job::new()?,
        }))
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        // Pairs with the release store in `shut`.
        self.open.load(Ordering::Acquire) == Birth::current()
    }

    /// Makes sends fail. The reason is recorded first.
    pub(crate) fn shut(&self) {
        self.open.store(u32::MAX, Ordering::Release);
    }

    /// Why a send fails once the connection is not open.
    #[cold]
    pub(crate) fn send_error(&self) -> Error {
        let closed = |text| Error::new(ErrorKind::Closed, text).about(&self.peer);
        match (self.birth.check(), self.fault()) {
            (Err(forked), _) => forked,
            (_, Some(fault)) if fault.kind() != ErrorKind::PeerLost => fault.clone(),
            _ if self.peer_stopped() => closed("the peer has closed the connection"),
            (_, Some(fault)) => fault.clone(),
            (_, None) => closed("this end has finished sending"),
        }
    }

    #[inline]
    pub(crate) fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    /// Breaks the connection, and returns the first reason given. The background task then tells the
    /// peer and wakes every waiter.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        let mut first = false;
        let fault = self.fault.get_or_init(|| {
            first = true;
            error.about(&self.peer)
        });
        self.shut();
        if first {
            if fault.kind() != ErrorKind::PeerLost || !self.peer_stopped() {
                let fault = fault.clone();
                log::defer(Level::INFO, move || tracing::info!(%fault, "connection failed"));
            }
            self.job.kick();
        }
        fault.clone()
    }

    #[cold]
    pub(crate) fn lose_peer(&self, how: impl Display) -> Error {
        self.fail(Error::new(ErrorKind::PeerLost, format_args!("the peer is lost: {how}")))
    }

    pub(crate) fn peer_stopped(&self) -> bool {
        // Pairs with the release store in `note_peer_stopped`.
        self.peer_stopped.load(Ordering::Acquire)
    }

    pub(super) fn note_peer_stopped(&self) {
        self.peer_stopped.store(true, Ordering::Release);
        self.shut();
    }

    /// Buffers are dropped under this lock, so none is ever in neither the loans nor its pool.
    #[inline]
    pub(crate) fn loans(&self) -> MutexGuard<'_, Loans> {
        lock(&self.loans)
    }
}
