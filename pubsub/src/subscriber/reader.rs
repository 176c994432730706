//! What lossless and lossy subscribers share on one connection.

use std::time::Duration;

use ringway::{Connection, Error, ErrorKind, MessageRef, Result, TryRecv};

use super::reporter::Reporter;
use crate::sample::{Origin, Sample};
use crate::text::escape;

pub(super) struct Reader {
    pub(super) reporter: Reporter,
    /// As in `Origin`.
    subscription: usize,
    follows_reconnect: bool,
    /// The `Trailer::sequence` of the last sample that has arrived.
    pub(super) last_sequence: u64,
}

impl Reader {
    pub(super) fn new(subscription: usize, follows_reconnect: bool, last_sequence: u64) -> Self {
        Self { reporter: Reporter::new(), subscription, follows_reconnect, last_sequence }
    }

    /// Counts a sample as received, and gives it what the application sees of its place in the feed.
    #[inline(always)]
    pub(super) fn give_out(&mut self, sample: Sample, missed: u64) -> Sample {
        self.reporter.current.received += 1;
        let follows_reconnect = std::mem::take(&mut self.follows_reconnect);
        sample.with_origin(Origin { missed, subscription: self.subscription, follows_reconnect })
    }
}

/// The next message, or `Empty` once `timeout` has passed. `None` is for ever.
#[inline(always)]
pub(super) fn receive(
    conn: &mut Connection,
    timeout: Option<Duration>,
) -> Result<TryRecv<MessageRef<'_>>> {
    let received = match timeout {
        Some(Duration::ZERO) => return conn.try_recv_ref().map_err(recognize_eviction),
        Some(timeout) => conn.recv_ref_timeout(timeout),
        None => conn.recv_ref(),
    };
    match received {
        Ok(Some(message)) => Ok(TryRecv::Message(message)),
        Ok(None) => Ok(TryRecv::Closed),
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(TryRecv::Empty),
        Err(error) => Err(recognize_eviction(error)),
    }
}

#[cold]
fn recognize_eviction(error: Error) -> Error {
    error.abort_reason().map(evicted).unwrap_or(error)
}

#[cold]
pub(super) fn evicted(reason: &[u8]) -> Error {
    Error::new(
        ErrorKind::Evicted,
        format_args!("the publisher has evicted this subscriber: {}", escape(reason)),
    )
}
