//! A sample on the publisher's side: borrowed while it is being published, and stored while it waits in a
//! queue or in the history.

use std::sync::Arc;
use std::time::Duration;

use ringway::{Connection, Result, SharedBuf, Slot};

use crate::queue::{Queued, queued_size};
use crate::record::{MAX_TRAILER, Trailer};

#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    /// Copied into each subscriber's ring.
    Bytes(&'a [u8]),
    /// Passed to each subscriber by reference.
    Pooled(&'a SharedBuf),
}

impl Payload<'_> {
    #[inline(always)]
    pub(super) fn len(self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Pooled(buf) => buf.len(),
        }
    }

    /// Sends the sample. It waits for room for `timeout`, and fails as a `try_` call does if there is none.
    #[inline(always)]
    pub(super) fn send(
        self,
        conn: &mut Connection,
        trailer: &Trailer<'_>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        match self {
            Self::Bytes(bytes) => {
                let mut slot = reserve(conn, bytes.len(), trailer, timeout)?;
                slot[..bytes.len()].copy_from_slice(bytes);
                slot.send()
            }
            Self::Pooled(buf) => send_pooled(conn, buf, trailer, timeout),
        }
    }
}

/// Reserves a sample's record, and writes its trailer. The caller writes the first `payload_len` bytes.
#[inline(always)]
pub(super) fn reserve<'a>(
    conn: &'a mut Connection,
    payload_len: usize,
    trailer: &Trailer<'_>,
    timeout: Option<Duration>,
) -> Result<Slot<'a>> {
    let len = payload_len + trailer.len();
    let mut slot = match timeout {
        None => conn.try_reserve(len)?,
        Some(timeout) => conn.reserve_timeout(len, timeout)?,
    };
    trailer.write(&mut slot[payload_len..]);
    Ok(slot)
}

fn send_pooled(
    conn: &mut Connection,
    buf: &SharedBuf,
    trailer: &Trailer<'_>,
    timeout: Option<Duration>,
) -> Result<()> {
    let header = &mut [0; MAX_TRAILER][..trailer.len()];
    trailer.write(header);
    match timeout {
        None => conn.try_send_shared(header, buf).map(drop),
        Some(timeout) => conn.send_shared_timeout(header, buf, timeout).map(drop),
    }
}

#[derive(Clone, Copy)]
pub(super) struct Outgoing<'a> {
    pub(super) topic: &'a [u8],
    /// As in `Trailer`.
    pub(super) sequence: u64,
    pub(super) payload: Payload<'a>,
}

/// A sample that the history and any number of queues share.
#[derive(Clone)]
pub(super) struct Stored(Arc<StoredInner>);

struct StoredInner {
    /// The topic, and then the payload unless that is `pooled`.
    bytes: Box<[u8]>,
    topic_len: usize,
    pooled: Option<SharedBuf>,
    sequence: u64,
}

impl Stored {
    pub(super) fn new(Outgoing { topic, sequence, payload }: Outgoing<'_>) -> Self {
        let (bytes, pooled) = match payload {
            Payload::Bytes(bytes) => ([topic, bytes].concat().into(), None),
            Payload::Pooled(buf) => (topic.into(), Some(buf.clone())),
        };
        Self(Arc::new(StoredInner { bytes, topic_len: topic.len(), pooled, sequence }))
    }

    pub(super) fn as_outgoing(&self) -> Outgoing<'_> {
        let (topic, bytes) = self.0.bytes.split_at(self.0.topic_len);
        let payload = self.0.pooled.as_ref().map_or(Payload::Bytes(bytes), Payload::Pooled);
        Outgoing { topic, sequence: self.0.sequence, payload }
    }

    pub(super) fn size(&self) -> usize {
        let Outgoing { topic, payload, .. } = self.as_outgoing();
        match payload {
            Payload::Bytes(bytes) => queued_size(topic, bytes.len()),
            Payload::Pooled(buf) => queued_size(topic, buf.capacity()),
        }
    }
}

impl Queued for Stored {
    fn topic_bytes(&self) -> &[u8] {
        &self.0.bytes[..self.0.topic_len]
    }

    fn is_pooled(&self) -> bool {
        self.0.pooled.is_some()
    }
}
