//! What a publisher tells about its subscribers.

use std::fmt;
use std::sync::{Arc, Weak};

use ringway::{Address, Backend, Credentials};

use super::shared::Shared;
use crate::delivery::Delivery;

/// One subscriber, as its publisher sees it. As text it is the subscriber's name, if it has one, and who it is.
///
/// A subscriber reports its counts from inside its receive calls, about every 20 ms. So they are those of its
/// last report, and it could lie about them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubscriberStatus {
    /// Counts up from 1, in the order of joining.
    pub id: u64,
    /// What it gave to [`SubscriberOptions::name`](crate::SubscriberOptions::name). It has no control
    /// character.
    pub name: String,
    /// Its address; see [`Info::peer_addr`](ringway::Info::peer_addr).
    pub peer_addr: Address,
    /// Its user and process, on shared memory.
    pub peer_credentials: Option<Credentials>,
    /// What carries its samples.
    pub backend: Backend,
    /// The start of the topics that it gets.
    pub prefix: String,
    /// What it has asked for.
    pub delivery: Delivery,
    /// The samples that its application has received.
    pub received: u64,
    /// The samples that were dropped for it, at either end.
    pub missed: u64,
    /// The samples that it has neither received nor missed yet.
    pub lag: u64,
}

impl fmt::Display for SubscriberStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "subscriber {}", self.id)?;
        if !self.name.is_empty() {
            write!(f, " {:?}", self.name)?;
        }
        match self.peer_credentials.and_then(|credentials| credentials.pid) {
            Some(pid) => write!(f, " (process {pid})"),
            None => write!(f, " ({})", self.peer_addr),
        }
    }
}

/// Lists a publisher's subscribers from any thread, even while a `publish` is blocked. It keeps nothing open.
#[derive(Clone)]
pub struct Monitor(Weak<Shared>);

impl Monitor {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self(Arc::downgrade(shared))
    }

    /// As [`Publisher::subscribers`](crate::Publisher::subscribers). It is empty once the publisher has
    /// closed and its last subscriber has been served.
    pub fn subscribers(&self) -> Vec<SubscriberStatus> {
        self.0.upgrade().map_or_else(Vec::new, |shared| shared.subscribers())
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
