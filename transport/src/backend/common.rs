//! What the two halves of one end, its back end and its background task all share.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use tracing::Level;

use super::in_flight::InFlight;
use crate::address::Address;
use crate::background::TaskHandle;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::pool::Pool;
use crate::sys::linux::log;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;
use crate::wire::handshake::Params;

/// What each half has done since the other last asked, which tells a conversation from a one-way
/// stream.
#[derive(Default)]
pub(crate) struct TrafficHints {
    pub(crate) has_sent: Hint,
    /// The receiving half has had to wait.
    pub(crate) has_waited: Hint,
}

/// It only tunes speed, so it needs no ordering, and is written only when it changes.
#[derive(Default)]
pub(crate) struct Hint(AtomicBool);

impl Hint {
    #[inline]
    pub(crate) fn set(&self) {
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

pub(crate) struct CommonState {
    /// The process's fork count while sending is possible, so that one comparison on the hot path
    /// covers a fork, a fault and a closed peer.
    open: AtomicU32,
    /// Why the connection is broken. What has arrived can still be read.
    fault: OnceLock<Error>,
    /// The peer's receiver went away in order.
    has_peer_stopped: AtomicBool,
    /// Padded, since the halves may write it from two cores while they read the other fields.
    pub(crate) traffic_hints: CachePadded<TrafficHints>,
    in_flight: Mutex<InFlight>,
    pub(crate) fork_generation: ForkGeneration,
    pub(crate) peer: Address,
    pub(crate) params: Params,
    pub(crate) pool: Pool,
    pub(crate) liveness: Duration,
    pub(crate) is_untrusted: bool,
    /// The background task.
    pub(crate) task_handle: TaskHandle,
}

impl CommonState {
    pub(super) fn new(
        peer: Address,
        params: Params,
        pool: Pool,
        config: &Config,
    ) -> Result<Arc<Self>> {
        let fork_generation = ForkGeneration::current();
        Ok(Arc::new(Self {
            open: AtomicU32::new(ForkGeneration::current_count()),
            fault: OnceLock::new(),
            has_peer_stopped: AtomicBool::new(false),
            traffic_hints: CachePadded::default(),
            in_flight: Mutex::default(),
            fork_generation,
            peer,
            params,
            pool,
            liveness: config.liveness,
            is_untrusted: config.untrusted,
            task_handle: TaskHandle::new()?,
        }))
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        // Pairs with the release store in `close_for_sending`.
        self.open.load(Ordering::Acquire) == ForkGeneration::current_count()
    }

    /// Makes sends fail. The reason is recorded first.
    pub(crate) fn close_for_sending(&self) {
        self.open.store(u32::MAX, Ordering::Release);
    }

    /// Why a send fails once the connection is not open.
    #[cold]
    pub(crate) fn send_error(&self) -> Error {
        let closed = |text| Error::new(ErrorKind::Closed, text).with_subject(&self.peer);
        match (self.fork_generation.check(), self.fault()) {
            (Err(forked), _) => forked,
            (_, Some(fault)) if fault.kind() != ErrorKind::PeerLost => fault.clone(),
            _ if self.has_peer_stopped() => closed("the peer has closed the connection"),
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
            error.with_subject(&self.peer)
        });
        self.close_for_sending();
        if first {
            if fault.kind() != ErrorKind::PeerLost || !self.has_peer_stopped() {
                let fault = fault.clone();
                log::defer(Level::INFO, move || tracing::info!(%fault, "connection failed"));
            }
            self.task_handle.schedule();
        }
        fault.clone()
    }

    #[cold]
    pub(crate) fn fail_peer_lost(&self, how: impl Display) -> Error {
        self.fail(Error::new(ErrorKind::PeerLost, format_args!("the peer is lost: {how}")))
    }

    pub(crate) fn has_peer_stopped(&self) -> bool {
        // Pairs with the release store in `set_peer_stopped`.
        self.has_peer_stopped.load(Ordering::Acquire)
    }

    pub(super) fn set_peer_stopped(&self) {
        self.has_peer_stopped.store(true, Ordering::Release);
        self.close_for_sending();
    }

    /// Buffers are dropped under this lock, so none is ever in neither the loans nor its pool.
    #[inline]
    pub(crate) fn in_flight(&self) -> MutexGuard<'_, InFlight> {
        lock(&self.in_flight)
    }
}
