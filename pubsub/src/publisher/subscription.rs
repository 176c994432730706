//! What a publisher keeps for one subscriber.
//!
//! Invariant: while `conn` is here, `queue` is empty, and samples are sent as they are published. Otherwise the
//! publisher's thread has the connection, or will get it from `Table::handed_over`, and samples go through
//! `queue`.

use std::time::Instant;

use ringway::{Backend, Connection, Error, ErrorKind, Request};

use super::flow::{Backlog, Flow};
use super::outgoing::{Outgoing, Stored};
use super::status::SubscriberStatus;
use crate::delivery::Delivery;
use crate::handshake::SubscribeRequest;
use crate::queue::{Queue, Queued};

/// What may be published while a connection is being accepted, or its history sent, before the subscriber
/// counts as behind. It is about what a TCP socket's buffers hold.
const JOINING_BYTES: usize = 4 << 20;

pub(super) struct Subscription {
    pub(super) conn: Option<Box<Connection>>,
    pub(super) flow: Flow,
    pub(super) queue: Queue<Stored>,
    /// The samples that were for this subscriber, its history included.
    pub(super) matched: u64,
    /// Set only within `Table::distribute`, if the sample could not be sent at once.
    pub(super) is_unsent: bool,
    /// Since when `is_behind` has held.
    pub(super) behind_since: Option<Instant>,
    /// The bytes of `queue` that do not count as being behind. It starts as the history and `JOINING_BYTES`,
    /// shrinks with the queue, and is 0 once `queue` has been empty.
    allowance: usize,
    /// Since which sweep it has kept old pool buffers.
    pub(super) pinning_since: Option<Instant>,
    /// Why the subscription has been ended. The thread tells the subscriber.
    pub(super) eviction: Option<String>,
    /// Its counts are not kept up to date.
    identity: SubscriberStatus,
}

impl Subscription {
    /// A subscription whose connection has yet to be accepted.
    pub(super) fn new(
        id: u64,
        request: &Request,
        wanted: &SubscribeRequest<'_>,
        max_queue_bytes: usize,
    ) -> Self {
        let identity = SubscriberStatus {
            id,
            name: wanted.name.into(),
            peer_addr: request.peer_addr().clone(),
            peer_credentials: request.peer_credentials(),
            backend: request.peer_addr().backend(),
            prefix: wanted.prefix.into(),
            delivery: wanted.delivery,
            received: 0,
            missed: 0,
            lag: 0,
        };
        Self {
            conn: None,
            flow: Flow::default(),
            queue: Queue::new(wanted.delivery, max_queue_bytes),
            matched: 0,
            is_unsent: false,
            behind_since: None,
            allowance: usize::MAX,
            pinning_since: None,
            eviction: None,
            identity,
        }
    }

    pub(super) fn handle_accepted(&mut self, conn: &Connection) {
        self.flow = Flow::new(self.delivery(), conn.info());
        self.identity.backend = conn.info().backend;
    }

    #[inline(always)]
    pub(super) fn id(&self) -> u64 {
        self.identity.id
    }

    #[inline(always)]
    pub(super) fn delivery(&self) -> Delivery {
        self.identity.delivery
    }

    pub(super) fn backend(&self) -> Backend {
        self.identity.backend
    }

    #[inline(always)]
    pub(super) fn wants(&self, topic: &[u8]) -> bool {
        let prefix = self.identity.prefix.as_bytes();
        (prefix.is_empty() || topic.starts_with(prefix)) && self.eviction.is_none()
    }

    /// Whether samples wait here that must not be dropped.
    #[inline(always)]
    pub(super) fn has_lossless_backlog(&self) -> bool {
        !self.queue.is_empty() && self.delivery().is_lossless()
    }

    /// How far a lossless subscriber is behind, in bytes. It is 0 for a lossy one.
    #[inline(always)]
    pub(super) fn bytes_behind(&self) -> usize {
        if self.has_lossless_backlog() {
            self.queue.bytes().saturating_sub(self.allowance)
        } else {
            0
        }
    }

    #[inline(always)]
    pub(super) fn is_behind(&self) -> bool {
        self.bytes_behind() > 0
    }

    /// Call this once the history is in `queue`, and whenever samples have left it.
    pub(super) fn shrink_allowance(&mut self) {
        self.allowance = self.allowance.min(self.queue.bytes() + JOINING_BYTES);
        if !self.is_behind() {
            self.behind_since = None;
        }
    }

    pub(super) fn handle_caught_up(&mut self) {
        self.allowance = 0;
        self.behind_since = None;
    }

    /// Sends a sample if that can be done at once, and returns whether it was. The thread meets any error
    /// again.
    #[inline(always)]
    pub(super) fn try_send(&mut self, sample: Outgoing<'_>) -> bool {
        let Some(conn) = &mut self.conn else { return false };
        let outcome = match self.flow.may_send(conn) {
            Ok(true) => self.flow.send(conn, sample, Backlog::default(), None),
            Ok(false) => return false,
            Err(error) => Err(error),
        };
        let Err(error) = outcome else { return true };
        if matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost) {
            // It has gone, so it must hold up no sample until the thread has removed it.
            self.allowance = usize::MAX;
        }
        false
    }

    pub(super) fn enqueue(&mut self, sample: &Stored) {
        self.queue.make_room(sample.topic_bytes(), sample.size(), 0).fill(sample.clone());
        if self.is_behind() {
            self.behind_since.get_or_insert_with(Instant::now);
        }
    }

    pub(super) fn evict(&mut self, reason: String) {
        tracing::warn!(subscriber = %self.identity, reason, "a subscriber is evicted");
        self.queue.clear();
        self.behind_since = None;
        self.eviction = Some(reason);
    }

    /// Ends the subscription because of `error`, and aborts its connection if that is here.
    pub(super) fn end(self, error: &Error) {
        let subscriber = &self.identity;
        match error.kind() {
            ErrorKind::Protocol | ErrorKind::LockedMemory | ErrorKind::ResourceLimit => {
                tracing::warn!(%subscriber, %error, "a subscription has failed");
            }
            _ => tracing::debug!(%subscriber, %error, "a subscription has ended"),
        }
        match (self.conn, error.kind()) {
            // The subscriber takes any reason as that of an eviction.
            (Some(conn), ErrorKind::Evicted | ErrorKind::Protocol) => {
                conn.abort_with(error.to_string().as_bytes())
            }
            (Some(conn), _) => conn.abort(),
            (None, _) => {}
        }
    }

    pub(super) fn status(&self) -> SubscriberStatus {
        let received = self.flow.report.received;
        let missed = self.queue.dropped().saturating_add(self.flow.report.dropped);
        let lag = self.matched.saturating_sub(received).saturating_sub(missed);
        SubscriberStatus { received, missed, lag, ..self.identity.clone() }
    }
}
