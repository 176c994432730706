//! Putting a header, a body and an attachment on a connection. Invariant: nothing here blocks, so
//! neither end ever stops reading because it is stuck in a send.

use ringway::reactor::Context;
use ringway::{Batch, MAX_HEADER, Pool, SharedBuf, Slot, Ticket};

use crate::error::{Error, ErrorKind, Result};
use crate::outgoing::Body;
use crate::wire::{HEADER_LEN, Header, Kind};

/// The calls that a batch and a reactor's context have in common.
pub(crate) trait Port {
    fn try_reserve(&mut self, len: usize) -> ringway::Result<Slot<'_>>;
    fn try_send(&mut self, message: &[u8]) -> ringway::Result<()>;
    fn try_send_shared(&mut self, header: &[u8], payload: &SharedBuf) -> ringway::Result<Ticket>;
    fn flush(&mut self) -> ringway::Result<()>;
    fn pool(&self) -> &Pool;
}

macro_rules! sending_calls {
    () => {
        #[inline(always)]
        fn try_reserve(&mut self, len: usize) -> ringway::Result<Slot<'_>> {
            self.try_reserve(len)
        }

        fn try_send(&mut self, message: &[u8]) -> ringway::Result<()> {
            self.try_send(message)
        }

        fn try_send_shared(
            &mut self,
            header: &[u8],
            payload: &SharedBuf,
        ) -> ringway::Result<Ticket> {
            self.try_send_shared(header, payload)
        }

        #[inline]
        fn flush(&mut self) -> ringway::Result<()> {
            self.flush()
        }
    };
}

impl Port for Batch<'_> {
    sending_calls!();

    fn pool(&self) -> &Pool {
        self.pool()
    }
}

#[cfg(feature = "tokio")]
impl Port for ringway::tokio::Batch<'_> {
    sending_calls!();

    fn pool(&self) -> &Pool {
        self.pool()
    }
}

impl<S> Port for Context<'_, S> {
    sending_calls!();

    fn pool(&self) -> &Pool {
        self.pool().expect("nothing is sent before the connection is established")
    }
}

/// Why a message did not go.
pub(crate) enum Refusal {
    /// It will once the peer has read more.
    Full,
    /// It cannot, though others can.
    Unfit(Error),
    /// The peer takes no more messages.
    Ended(Error),
}

impl From<ringway::Error> for Refusal {
    #[cold]
    fn from(error: ringway::Error) -> Self {
        use ringway::ErrorKind::*;
        match error.kind() {
            Full => Self::Full,
            Closed | PeerLost | Aborted | Protocol | DeviceRemoved | Undelivered | Forked => {
                Self::Ended(error.into())
            }
            _ => Self::Unfit(error.into()),
        }
    }
}

#[inline]
pub(crate) fn message_len(body: &impl Body) -> usize {
    HEADER_LEN.saturating_add(body.size())
}

/// Builds a message in a slot of [`message_len`] bytes. After an error nothing was sent, and the body
/// is gone.
#[inline(always)]
pub(crate) fn send_in_place(
    mut slot: Slot<'_>,
    header: Header,
    body: impl Body,
) -> ringway::Result<()> {
    let (start, rest) = slot.split_at_mut(HEADER_LEN);
    start.copy_from_slice(&header.encode());
    body.write_to(rest);
    slot.send()
}

/// Writes a body on the heap, behind `room` bytes. `limit` is the connection's largest message, and is
/// checked before any memory is taken.
pub(crate) fn to_vec(room: usize, body: impl Body, limit: usize) -> Result<Vec<u8>> {
    let len = body.size();
    if message_len(&body) > limit {
        let text = format!(
            "a body of {len} bytes and its header of {HEADER_LEN} are over this connection's maximum \
             of {limit}, the smaller of the two ends' Config::max_message_size"
        );
        return Err(Error::new(ErrorKind::TooLarge, text));
    }
    let mut bytes = vec![0; room + len];
    body.write_to(&mut bytes[room..]);
    Ok(bytes)
}

/// A message that waits for its turn.
pub(crate) struct Frame {
    pub(crate) header: Header,
    /// Room for the header, and the body.
    bytes: Vec<u8>,
    attachment: Option<SharedBuf>,
    /// Part of it has been handed to the connection, so it cannot go on another.
    pub(crate) begun: bool,
}

impl Frame {
    pub(crate) fn new(
        header: Header,
        body: impl Body,
        attachment: Option<SharedBuf>,
        limit: usize,
    ) -> Result<Self> {
        Ok(Self { header, bytes: to_vec(HEADER_LEN, body, limit)?, attachment, begun: false })
    }

    pub(crate) fn bare(header: Header) -> Self {
        Self { header, bytes: vec![0; HEADER_LEN], attachment: None, begun: false }
    }

    /// Tells the caller of call `id` about `error`, in a message of at most `limit` bytes.
    #[cold]
    pub(crate) fn failure(id: u64, error: &Error, limit: usize) -> Self {
        let mut frame = Self::bare(error.header(id));
        frame.bytes.extend_from_slice(error.message().as_bytes());
        frame.cut_text(limit);
        frame
    }

    /// Cuts a failure's text between two characters, so that the message has at most `limit` bytes.
    /// Returns whether it was longer.
    #[cold]
    pub(crate) fn cut_text(&mut self, limit: usize) -> bool {
        let Some(kept) = self.bytes.get(HEADER_LEN..limit.max(HEADER_LEN)) else { return false };
        let text_len = str::from_utf8(kept).map_or_else(|cut| cut.valid_up_to(), str::len);
        let was_longer = self.bytes.len() > HEADER_LEN + text_len;
        self.bytes.truncate(HEADER_LEN + text_len);
        was_longer
    }

    /// The bytes that its next message needs room for.
    pub(crate) fn room(&self) -> usize {
        self.attachment.as_ref().map_or(self.bytes.len(), |attachment| attachment.len())
    }

    /// After [`Refusal::Full`], call it again before sending any other body.
    pub(crate) fn send(&mut self, out: &mut impl Port) -> Result<(), Refusal> {
        self.bytes[..HEADER_LEN].copy_from_slice(&self.header.encode());
        if let Some(attachment) = &mut self.attachment {
            if attachment.pool() != out.pool() {
                *attachment = copy_to_pool(attachment, out)?;
            }
            if self.bytes.len() <= MAX_HEADER {
                return Ok(out.try_send_shared(&self.bytes, attachment).map(drop)?);
            }
            out.try_send_shared(
                &Header::bare(Kind::Attachment, self.header.id).encode(),
                attachment,
            )?;
            (self.attachment, self.begun) = (None, true);
        }
        Ok(out.try_send(&self.bytes)?)
    }
}

#[cold]
fn copy_to_pool(bytes: &[u8], out: &mut impl Port) -> Result<SharedBuf, Refusal> {
    // Unlike the pool, the connection tells a want of memory that will pass from one that will not.
    drop(out.try_reserve(bytes.len())?);
    let mut buf = out.pool().try_alloc(bytes.len())?;
    buf.copy_from_slice(bytes);
    Ok(buf.freeze())
}
