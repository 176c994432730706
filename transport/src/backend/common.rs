//! The state that the two halves of one end, its back end and its background task all share.
//!
//! Invariant: only the first fault is kept, and it is recorded before `fail` makes `is_open` false.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use tracing::Level;

use super::in_flight::InFlight;
use crate::address::Address;
use crate::background::{ExitHold, TaskHandle, is_exiting};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::pool::Pool;
use crate::sys::linux::log;
use crate::sys::linux::process::ForkGeneration;
use crate::sys::lock;
use crate::wire::features::Features;
use crate::wire::handshake::Params;

/// The most bytes of an abort's reason. They fit in the smallest RDMA receive buffer, and in the free part of
/// a shared-memory lane's words.
pub(crate) const MAX_ABORT_REASON: usize = 256;

/// The part of an application's `reason` that is sent.
pub(crate) fn cut_abort_reason(reason: &[u8]) -> &[u8] {
    &reason[..reason.len().min(MAX_ABORT_REASON)]
}

/// What each half has done since the other half last checked. This tells request-reply traffic from
/// a one-way stream.
#[derive(Default)]
pub(crate) struct TrafficHints {
    /// The sending half has flushed.
    pub(crate) has_sent: Hint,
    /// The receiving half has had to wait.
    pub(crate) has_waited: Hint,
}

/// A flag that only tunes speed, so its accesses are relaxed. The flag is written only when its
/// value changes.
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
        let was_set = self.0.load(Ordering::Relaxed);
        if was_set {
            self.0.store(false, Ordering::Relaxed);
        }
        was_set
    }
}

pub(crate) struct CommonState {
    /// The fork generation while sending is possible, else `u32::MAX`. One comparison on the hot
    /// path then detects a fork, a fault and a closed peer.
    open_generation: AtomicU32,
    /// Why the connection is broken. What has arrived can still be read.
    fault: OnceLock<Error>,
    /// Why the peer has aborted, if it has said so.
    peer_abort_reason: OnceLock<Box<[u8]>>,
    /// The peer's receiver has stopped in an orderly way.
    has_peer_stopped: AtomicBool,
    /// Padded, since the halves may write the hints from two cores while they read the other
    /// fields.
    pub(crate) traffic_hints: CachePadded<TrafficHints>,
    in_flight: Mutex<InFlight>,
    pub(crate) fork_generation: ForkGeneration,
    pub(crate) peer: Address,
    pub(crate) params: Params,
    pub(crate) pool: Pool,
    /// `Config::liveness`.
    pub(crate) liveness: Duration,
    /// `Config::untrusted`.
    pub(crate) is_untrusted: bool,
    /// `Config::coalesce_sends`.
    pub(super) coalesces_sends: bool,
    /// Set from the first deferred frame until the sender finishes or the connection fails.
    exit_hold: Mutex<Option<ExitHold>>,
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
            open_generation: AtomicU32::new(ForkGeneration::current_count()),
            fault: OnceLock::new(),
            peer_abort_reason: OnceLock::new(),
            has_peer_stopped: AtomicBool::new(false),
            traffic_hints: CachePadded::default(),
            in_flight: Mutex::default(),
            fork_generation,
            peer,
            params,
            pool,
            liveness: config.liveness,
            is_untrusted: config.untrusted,
            coalesces_sends: config.coalesce_sends,
            exit_hold: Mutex::default(),
            task_handle: TaskHandle::new()?,
        }))
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        // Pairs with the release store in `close_for_sending`.
        self.open_generation.load(Ordering::Acquire) == ForkGeneration::current_count()
    }

    /// Makes sends fail. The caller must first record the reason, for `send_error`.
    pub(crate) fn close_for_sending(&self) {
        // Pairs with the acquire load in `is_open`.
        self.open_generation.store(u32::MAX, Ordering::Release);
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

    /// Fails the connection, and returns the first error that was recorded. The background task
    /// then tells the peer and wakes every waiter.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        let mut is_first = false;
        let fault = self.fault.get_or_init(|| {
            is_first = true;
            let reason =
                self.peer_abort_reason.get().filter(|_| error.kind() == ErrorKind::PeerLost);
            reason.map_or(error, |reason| Error::peer_aborted(reason)).with_subject(&self.peer)
        });
        self.close_for_sending();
        if is_first {
            if fault.kind() != ErrorKind::PeerLost || !self.has_peer_stopped() {
                let fault = fault.clone();
                log::defer(Level::INFO, move || tracing::info!(%fault, "connection failed"));
            }
            self.task_handle.schedule();
        }
        fault.clone()
    }

    #[cold]
    pub(crate) fn fail_peer_lost(&self, cause: impl Display) -> Error {
        self.fail(Error::new(ErrorKind::PeerLost, format_args!("the peer is lost: {cause}")))
    }

    /// Records the reason that the peer's `Driver::send_abort_reason` has sent. This does not fail the
    /// connection: the back end does that next, with any `PeerLost` error, which then carries the reason.
    /// Only the first fault is kept, so a back end must look for a reason before it reports a lost peer.
    ///
    /// A reason that is empty, is over `MAX_ABORT_REASON` or was not agreed on fails the connection with the
    /// protocol error that is returned. Of several reasons the first is kept.
    #[cold]
    pub(super) fn set_peer_abort_reason(&self, reason: &[u8]) -> Result<()> {
        if !self.params.features.contains(Features::ABORT_REASON) {
            return Err(self.fail(Error::protocol("an abort reason, which was not agreed on")));
        }
        if !(1..=MAX_ABORT_REASON).contains(&reason.len()) {
            let what = format!("an abort reason that is not 1 to {MAX_ABORT_REASON} bytes long");
            return Err(self.fail(Error::protocol(what)));
        }
        self.peer_abort_reason.get_or_init(|| reason.into());
        Ok(())
    }

    pub(crate) fn has_peer_stopped(&self) -> bool {
        // Pairs with the release store in `set_peer_stopped`.
        self.has_peer_stopped.load(Ordering::Acquire)
    }

    pub(super) fn set_peer_stopped(&self) {
        // Pairs with the acquire load in `has_peer_stopped`.
        self.has_peer_stopped.store(true, Ordering::Release);
        self.close_for_sending();
    }

    /// Makes the process's exit wait for what has been sent, although the sender has not finished. Returns
    /// false if it is too late for that.
    pub(super) fn hold_exit(&self) -> bool {
        let mut exit_hold = lock(&self.exit_hold);
        if exit_hold.is_none() {
            // The hold is taken before the check, so an exit that begins later finds it.
            *exit_hold = Some(ExitHold::new(&self.task_handle)).filter(|_| !is_exiting());
        }
        exit_hold.is_some()
    }

    pub(crate) fn holds_exit(&self) -> bool {
        lock(&self.exit_hold).is_some()
    }

    pub(crate) fn release_exit(&self) {
        *lock(&self.exit_hold) = None;
    }

    /// Locks the in-flight buffers. They are dropped under this lock, so the lock's holder finds
    /// each buffer either in flight or back in its pool.
    #[inline]
    pub(crate) fn in_flight(&self) -> MutexGuard<'_, InFlight> {
        lock(&self.in_flight)
    }
}
