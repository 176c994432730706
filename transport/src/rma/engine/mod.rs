//! All state of one endpoint, and the steps that move it on. No call blocks, and one lock guards it.
//!
//! | File | Its job |
//! |---|---|
//! | `calls` | What the application's calls do |
//! | `input`, `output` | Handling the records that arrive; issuing transfers and writing records |
//! | `grants`, `remotes` | Our grants; the peer's |
//! | `transfers` | Our transfers, from their start to their completion |
//! | `served` | The peer's transfers that this end serves |
//! | `notices` | The notices of both directions, and their credits |
//!
//! # How an endpoint ends
//!
//! An end that is closing starts no more transfers, and sends `Close` once its own have completed. So `Close`
//! also acknowledges the revocation of all grants. An end that receives it closes too, and the connection is
//! dropped when both have been sent.
//!
//! After a failure, what only this process can touch is released at once. The rest waits for [`Detaching`].

mod calls;
mod grants;
mod input;
mod notices;
mod output;
mod remotes;
mod served;
mod transfers;

use std::time::Instant;

use self::grants::Grants;
pub(super) use self::grants::NewGrant;
use self::notices::Notices;
pub use self::remotes::Remote;
use self::remotes::Remotes;
use self::served::Served;
pub(super) use self::transfers::NewTransfer;
use self::transfers::Transfers;
use super::direct::{Detaching, Direct};
use super::stream::{Inbox, Outbox, Stream};
use crate::backend::Parking;
use crate::error::{Error, ErrorKind, Result};

/// About the most bytes that one step reads, writes or copies. The lock is free between steps.
const STEP_BYTES: usize = 1 << 20;
/// The most reads, and the most writes, in one step.
const STEP_CALLS: usize = 64;

/// All that goes when the connection ends.
struct Link {
    stream: Stream,
    inbox: Inbox,
    outbox: Outbox,
    served: Served,
    remotes: Remotes,
    direct: Direct,
}

enum Phase {
    Connected(Box<Link>),
    Detaching(Detaching),
    /// Nothing is held any more.
    Ended,
}

/// Counts that only grow, by which a caller tells whether something has happened.
#[derive(Clone, Copy, Default)]
pub(super) struct Counters {
    /// Grows whenever a call that waits may be able to go on.
    pub(super) changes: u64,
    /// The transfers and revocations that have completed, and the grants that have arrived.
    pub(super) completions: u64,
    /// The payload bytes that this end has moved, or has asked its device or its peer to.
    pub(super) bytes: u64,
    /// The steps that have done anything.
    pub(super) steps: u64,
}

impl Counters {
    fn count_completion(&mut self) {
        self.changes += 1;
        self.completions += 1;
    }
}

/// The result of [`Engine::park`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Parked {
    /// The parking will be woken when there is work.
    Asleep,
    Ready,
    /// Nothing will report the next work, so a timer must.
    Unwatched,
}

pub(super) struct Engine {
    phase: Phase,
    grants: Grants,
    transfers: Transfers,
    notices: Notices,
    is_closing: bool,
    has_sent_close: bool,
    has_peer_closed: bool,
    /// When the peer, which has closed, was last told that our transfers make progress.
    last_heartbeat: Option<Instant>,
    /// Whether the last call that would have started a transfer has found no room.
    is_transfer_refused: bool,
    /// Why the connection has failed.
    error: Option<Error>,
    pub(super) counters: Counters,
}

impl Engine {
    pub(super) fn new(stream: Stream, direct: Direct) -> Self {
        let link = Link {
            stream,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            served: Served::default(),
            remotes: Remotes::new(),
            direct,
        };
        Self {
            phase: Phase::Connected(Box::new(link)),
            grants: Grants::default(),
            transfers: Transfers::default(),
            notices: Notices::default(),
            is_closing: false,
            has_sent_close: false,
            has_peer_closed: false,
            last_heartbeat: None,
            is_transfer_refused: false,
            error: None,
            counters: Counters::default(),
        }
    }

    /// Does a bounded amount of whatever can be done, and returns whether that was anything.
    pub(super) fn step(&mut self) -> bool {
        let has_read = self.read_input().unwrap_or_else(|error| {
            self.fail(error);
            true
        });
        self.counters.steps += u64::from(has_read);
        has_read | self.write_output() | self.check_detached()
    }

    /// Has `parking` woken when `step` has work.
    pub(super) fn park(&mut self, parking: &mut Parking<'_>) -> Parked {
        let is_ready = match &mut self.phase {
            Phase::Connected(link) => {
                if link.direct.is_short_of_fds() {
                    return Parked::Unwatched;
                }
                let wants_completions =
                    matches!(link.direct, Direct::Verbs(_)) && self.transfers.needs_steps();
                let has_input = link.stream.park(&link.outbox, wants_completions, parking)
                    || link.inbox.has_whole_header();
                // The stream has checked its input after arming, and this checks all else.
                has_input || self.write_output()
            }
            Phase::Detaching(detaching) if detaching.park(parking) => self.check_detached(),
            Phase::Detaching(_) => return Parked::Unwatched,
            Phase::Ended => false,
        };
        if is_ready { Parked::Ready } else { Parked::Asleep }
    }

    pub(super) fn unpark(&mut self) {
        if let Phase::Connected(link) = &mut self.phase {
            link.stream.unpark();
        }
    }

    /// Whether a `park` that has waited for input alone still covers all work.
    pub(super) fn waits_only_for_input(&self) -> bool {
        let Phase::Connected(link) = &self.phase else { return false };
        !link.stream.wants_to_write(&link.outbox)
            && !link.served.has_output()
            && !link.remotes.has_acknowledgements()
            && !self.notices.has_output()
            && !self.transfers.needs_steps()
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    /// Ends the connection, unless it has ended.
    pub(super) fn fail(&mut self, error: Error) {
        if !matches!(self.phase, Phase::Connected(_)) {
            return;
        }
        let Phase::Connected(link) = std::mem::replace(&mut self.phase, Phase::Ended) else {
            return;
        };
        let common = &link.stream.end.common;
        let fault = common.fail(error.clone());
        // A protocol error is reported as such even if the peer has hung up since.
        let is_same = fault.kind() == error.kind();
        self.error = Some(if is_same { fault } else { error.with_subject(&common.peer) });
        self.grants.release_served();
        self.transfers.fail_all_but_chains();
        let Link { direct, .. } = *link;
        self.phase = Phase::Detaching(direct.detach());
        self.counters.count_completion();
    }

    /// After a failure, releases all that is held once nothing can touch it. Returns whether it has done so.
    fn check_detached(&mut self) -> bool {
        let Phase::Detaching(detaching) = &self.phase else { return false };
        // A peer that has closed has no transfer left, so then no grant is held.
        let is_needed = !self.grants.is_empty() || self.transfers.has_chains();
        if is_needed && !detaching.is_done() {
            return false;
        }
        self.end();
        true
    }

    fn end(&mut self) {
        self.phase = Phase::Ended;
        self.grants.release_all();
        self.transfers.fail_all();
        self.counters.count_completion();
    }

    /// Fails unless new work may be started.
    fn open_link(&mut self) -> Result<&mut Link> {
        self.check_open()?;
        match &mut self.phase {
            Phase::Connected(link) => Ok(link),
            _ => unreachable!("it has failed, or has closed"),
        }
    }

    /// Like `check_open`, and also fails for a fault that the input has yet to report.
    pub(super) fn check_connected(&mut self) -> Result<()> {
        self.open_link()?.stream.end.common.fault().cloned().map_or(Ok(()), Err)
    }

    fn check_open(&self) -> Result<()> {
        match &self.error {
            _ if self.has_peer_closed => {
                Err(Error::new(ErrorKind::Closed, "the peer has closed its endpoint"))
            }
            Some(error) => Err(error.clone()),
            None if self.is_closing => Err(Error::new(ErrorKind::Closed, "this end has closed")),
            None => Ok(()),
        }
    }
}

impl Drop for Engine {
    /// The endpoint's thread keeps the engine until it has ended, unless that thread has panicked twice.
    fn drop(&mut self) {
        if !self.has_ended() {
            std::mem::forget(std::mem::take(&mut self.grants));
        }
    }
}
