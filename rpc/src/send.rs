//! Writes a header, a body and an attachment to a connection. Invariant: nothing here waits longer
//! than its [`MessageSink`] does, so neither end ever stops reading because it is stuck in a send.

use ringway::{Info, MAX_HEADER, SharedBuf, Slot};

use crate::error::{Error, ErrorKind, Result};
use crate::feature;
use crate::metadata::{self, MAX_METADATA, Metadata};
use crate::outgoing::{Body, Response};
use crate::sink::{MessageSink, SendError};
use crate::wire::{HEADER_LEN, Header, Kind, Malformed};

/// How often [`copy_to_pool`] tries to allocate before the call fails. Each attempt follows a successful
/// `try_reserve`, and fails only if another thread takes the memory in between, which is rare.
const COPY_ATTEMPTS: usize = 4;

/// What a connection's ends have agreed on.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) max_message: usize,
    /// The longest message that needs no pool memory.
    pub(crate) max_ring_message: usize,
    /// The peer's window for each stream, or `None` if it has no streams and no metadata.
    pub(crate) peer_stream_window: Option<usize>,
}

impl Limits {
    /// For a client that has not connected yet. Its calls are checked again when they are sent.
    pub(crate) const UNKNOWN: Self =
        Self { max_message: u32::MAX as usize, max_ring_message: 0, peer_stream_window: None };

    pub(crate) fn of(info: &Info) -> Self {
        Self {
            max_message: info.max_message_size,
            max_ring_message: info.max_ring_message_size,
            peer_stream_window: feature::peer_stream_window(info),
        }
    }

    /// Checks that the peer may send a message of `kind`.
    pub(crate) fn check_kind(self, kind: Kind) -> Result<(), Malformed> {
        if kind.needs_feature() && self.peer_stream_window.is_none() {
            return Err(Malformed("a kind of message that the two ends have not agreed on"));
        }
        Ok(())
    }
}

/// The length of the message that carries `body`.
#[inline]
pub(crate) fn message_len(body: &impl Body) -> usize {
    HEADER_LEN.saturating_add(body.size())
}

/// Builds a message in a slot of [`message_len`] bytes, and sends it. After an error nothing was sent,
/// and the body is lost.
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

/// Writes a body to the heap, after `prefix_len` zero bytes. `limit` is the connection's largest
/// message, and is checked before anything is allocated.
pub(crate) fn to_vec(prefix_len: usize, body: impl Body, limit: usize) -> Result<Vec<u8>> {
    let len = body.size();
    if message_len(&body) > limit {
        return Err(too_large(
            format_args!("a body of {len} bytes and its header of {HEADER_LEN} are"),
            limit,
        ));
    }
    let mut bytes = vec![0; prefix_len + len];
    body.write_to(&mut bytes[prefix_len..]);
    Ok(bytes)
}

/// `subject` ends with its verb.
#[cold]
pub(crate) fn too_large(subject: impl std::fmt::Display, limit: usize) -> Error {
    let text = format!(
        "{subject} over this connection's maximum of {limit}, the smaller of the two ends' \
         Config::max_message_size"
    );
    Error::new(ErrorKind::TooLarge, text)
}

/// A message on the heap, which could not be built in the connection and is sent later.
pub(crate) struct QueuedMessage {
    pub(crate) header: Header,
    /// Space for the encoded header, followed by the body.
    bytes: Vec<u8>,
    attachment: Option<SharedBuf>,
    /// Empty once it has been sent.
    metadata: Metadata,
    /// The length that [`copy_to_pool`] last passed to `try_reserve`, or 0.
    copy_reserve_len: usize,
    /// Part of the message has been handed to the connection, so it cannot be sent on another.
    pub(crate) is_partly_sent: bool,
}

impl QueuedMessage {
    /// `content` is what a request or a response has to send.
    pub(crate) fn new(header: Header, content: Response<impl Body>, limit: usize) -> Result<Self> {
        let Response { body, attachment, metadata } = content;
        if metadata.as_bytes().len() > MAX_METADATA {
            return Err(metadata::too_large());
        }
        Ok(Self {
            metadata,
            ..Self::from_bytes(header, to_vec(HEADER_LEN, body, limit)?, attachment)
        })
    }

    /// `bytes` start with space for the header.
    pub(crate) fn from_bytes(
        header: Header,
        bytes: Vec<u8>,
        attachment: Option<SharedBuf>,
    ) -> Self {
        let metadata = Metadata::default();
        Self { header, bytes, attachment, metadata, copy_reserve_len: 0, is_partly_sent: false }
    }

    /// A message with no body and no attachment.
    pub(crate) fn header_only(header: Header) -> Self {
        Self::from_bytes(header, vec![0; HEADER_LEN], None)
    }

    /// The header and the body.
    pub(crate) fn into_bytes(mut self) -> Vec<u8> {
        self.bytes[..HEADER_LEN].copy_from_slice(&self.header.encode());
        self.bytes
    }

    /// The failure message that reports `error` for call `id`, of at most `limit` bytes.
    #[cold]
    pub(crate) fn failure(id: u64, error: &Error, limit: usize) -> Self {
        let mut message = Self::header_only(error.to_header(id));
        message.bytes.extend_from_slice(error.message().as_bytes());
        message.truncate_text(limit);
        message
    }

    /// Truncates a failure's text at a character boundary, so that the message has at most `limit`
    /// bytes. Returns whether anything was removed.
    #[cold]
    pub(crate) fn truncate_text(&mut self, limit: usize) -> bool {
        let Some(kept) = self.bytes.get(HEADER_LEN..limit.max(HEADER_LEN)) else { return false };
        let text_len = str::from_utf8(kept).map_or_else(|cut| cut.valid_up_to(), str::len);
        let was_longer = self.bytes.len() > HEADER_LEN + text_len;
        self.bytes.truncate(HEADER_LEN + text_len);
        was_longer
    }

    /// How many bytes of room the connection needs before [`send`](Self::send) can make progress.
    pub(crate) fn room_needed(&self) -> usize {
        if !self.metadata.is_empty() {
            return HEADER_LEN + self.metadata.as_bytes().len();
        }
        let Some(attachment) = &self.attachment else { return self.bytes.len() };
        attachment.len().max(self.copy_reserve_len)
    }

    /// Sends the message, or as much of it as the connection takes. After [`SendError::Full`] or
    /// [`SendError::NoMemory`], call it again before sending any other body, since the metadata or
    /// the attachment may have gone ahead.
    pub(crate) fn send(
        &mut self,
        sink: &mut impl MessageSink,
        limits: Limits,
    ) -> Result<(), SendError> {
        if !self.metadata.is_empty() {
            self.send_metadata(sink, limits)?;
        }
        self.bytes[..HEADER_LEN].copy_from_slice(&self.header.encode());
        if let Some(attachment) = &self.attachment
            && attachment.pool() != sink.pool()
        {
            let copy = copy_to_pool(attachment, sink, limits, &mut self.copy_reserve_len)?;
            self.attachment = Some(copy);
        }
        self.send_parts(sink).map_err(|error| sink.classify_error(error))
    }

    #[cold]
    fn send_metadata(
        &mut self,
        sink: &mut impl MessageSink,
        limits: Limits,
    ) -> Result<(), SendError> {
        if limits.peer_stream_window.is_some() {
            let header = Header::new(Kind::Metadata, self.header.id).encode();
            let message = [&header, self.metadata.as_bytes()].concat();
            sink.try_send(&message).map_err(|error| sink.classify_error(error))?;
            self.is_partly_sent = true;
        } else if self.header.kind != Kind::Reply {
            return Err(SendError::Rejected(feature::missing("calls with metadata")));
        }
        self.metadata = Metadata::default();
        Ok(())
    }

    /// Sends one message, or two if the body is too long to go beside the attachment.
    fn send_parts(&mut self, sink: &mut impl MessageSink) -> ringway::Result<()> {
        if let Some(attachment) = &self.attachment {
            if self.bytes.len() <= MAX_HEADER {
                return sink.try_send_shared(&self.bytes, attachment).map(drop);
            }
            let header = Header::new(Kind::Attachment, self.header.id);
            sink.try_send_shared(&header.encode(), attachment)?;
            self.attachment = None;
            self.is_partly_sent = true;
        }
        sink.try_send(&self.bytes)
    }
}

/// Copies an attachment from another pool into the pool of `sink`.
///
/// Each attempt first reserves, and drops, a slot of `reserve_len` bytes. Unlike the pool, the
/// connection can tell a temporary shortage of memory from a permanent one, and wakes its owner when
/// the shortage is over. `reserve_len` is left at the length to wait for.
#[cold]
fn copy_to_pool(
    bytes: &[u8],
    sink: &mut impl MessageSink,
    limits: Limits,
    reserve_len: &mut usize,
) -> Result<SharedBuf, SendError> {
    *reserve_len = bytes.len();
    let mut attempts = 0;
    loop {
        sink.try_reserve(*reserve_len).map(drop).map_err(|error| sink.classify_error(error))?;
        attempts += 1;
        match sink.pool().try_alloc(bytes.len()) {
            Ok(mut buf) => {
                buf.copy_from_slice(bytes);
                return Ok(buf.freeze());
            }
            Err(error) if attempts == COPY_ATTEMPTS => return Err(error.into()),
            // Reserve more than fits in the ring, so that the reservation needs pool memory too.
            Err(_) => {
                *reserve_len = bytes.len().max(limits.max_ring_message + 1).min(limits.max_message)
            }
        }
    }
}
