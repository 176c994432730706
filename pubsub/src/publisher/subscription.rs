//! What a publisher keeps for one subscriber.
//!
//! Invariant: while `conn` is here, `queue` is empty, and samples are sent as they are published. Otherwise the
//! publisher's thread has the connection, or will get it from `Table::handed_over`, and samples go through `queue`.

use std::time::Instant;

use ringway::{Connection, Error, ErrorKind, Request};

use super::flow::{Backlog, Flow};
use super::outgoing::{Outgoing, Stored};
use super::status::SubscriberStatus;
use crate::delivery::Delivery;
use crate::handshake::SubscribeRequest;
use crate::queue::{HasTopic, Queue};

pub(super) struct Subscription {
    pub(super) conn: Option<Box<Connection>>,
    pub(super) flow: Flow,
    pub(super) queue: Queue<Stored>,
    /// The samples that were for this subscriber, its history included.
    pub(super) matched: u64,
    /// Set only within `Table::distribute`, if the sample could not be sent at once.
    pub(super) is_unsent: bool,
    /// Since when `queue` has not been empty.
    pub(super) behind_since: Option<Instant>,
    /// The bytes of the history, until `queue` has first been empty.
    pub(super) history_bytes: usize,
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
            pid: request.peer_credentials().and_then(|credentials| credentials.pid),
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
            history_bytes: 0,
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

    /// Sends a sample if that can be done at once, and returns whether it was. The thread meets any error again.
    #[inline(always)]
    pub(super) fn try_send(&mut self, sample: Outgoing<'_>) -> bool {
        let Some(conn) = &mut self.conn else { return false };
        self.flow.may_send(conn).unwrap_or(false)
            && self.flow.send(conn, sample, Backlog::default(), None).is_ok()
    }

    pub(super) fn enqueue(&mut self, sample: &Stored) {
        self.behind_since.get_or_insert_with(Instant::now);
        self.queue.make_room(sample.topic_bytes(), sample.size(), 0).fill(sample.clone());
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
