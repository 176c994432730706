//! Putting a header, a body and an attachment on a connection. Invariant: nothing here waits longer
//! than its port does, so neither end ever stops reading because it is stuck in a send.

use ringway::{Info, MAX_HEADER, SharedBuf, Slot};

use crate::error::{Error, ErrorKind, Result};
use crate::outgoing::Body;
use crate::port::{Port, Refusal};
use crate::wire::{HEADER_LEN, Header, Kind};

/// How often a copy of an attachment may lose the pool's memory to another thread before its call fails.
/// Each attempt follows a successful one of the connection's, so a single loss is rare already.
const COPY_ATTEMPTS: usize = 4;

/// The lengths that a connection's ends have agreed on.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) message: usize,
    /// The longest message that needs no pool memory.
    pub(crate) ring: usize,
}

impl Limits {
    pub(crate) fn of(info: &Info) -> Self {
        Self { message: info.max_message_size, ring: info.max_ring_message_size }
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
    /// What a copy of the attachment has last asked the connection for.
    copy_room: usize,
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
        Ok(Self {
            header,
            bytes: to_vec(HEADER_LEN, body, limit)?,
            attachment,
            copy_room: 0,
            begun: false,
        })
    }

    pub(crate) fn bare(header: Header) -> Self {
        Self { header, bytes: vec![0; HEADER_LEN], attachment: None, copy_room: 0, begun: false }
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
        let Some(attachment) = &self.attachment else { return self.bytes.len() };
        attachment.len().max(self.copy_room)
    }

    /// After [`Refusal::Full`] or [`Refusal::NoMemory`], call it again before sending any other body.
    pub(crate) fn send(&mut self, out: &mut impl Port, limits: Limits) -> Result<(), Refusal> {
        self.bytes[..HEADER_LEN].copy_from_slice(&self.header.encode());
        if let Some(foreign) = self.attachment.as_ref().filter(|view| view.pool() != out.pool()) {
            self.attachment = Some(copy_to_pool(foreign, out, limits, &mut self.copy_room)?);
        }
        self.send_parts(out).map_err(|error| out.refusal(error))
    }

    fn send_parts(&mut self, out: &mut impl Port) -> ringway::Result<()> {
        if let Some(attachment) = &self.attachment {
            if self.bytes.len() <= MAX_HEADER {
                return out.try_send_shared(&self.bytes, attachment).map(drop);
            }
            let header = Header::bare(Kind::Attachment, self.header.id);
            out.try_send_shared(&header.encode(), attachment)?;
            self.attachment = None;
            self.begun = true;
        }
        out.try_send(&self.bytes)
    }
}

/// Unlike the pool, the connection tells a want of memory that will pass from one that will not, and
/// wakes its owner. So it is asked first, for the bytes that `room` is left at.
#[cold]
fn copy_to_pool(
    bytes: &[u8],
    out: &mut impl Port,
    limits: Limits,
    room: &mut usize,
) -> Result<SharedBuf, Refusal> {
    *room = bytes.len();
    let mut attempts = 0;
    loop {
        out.try_reserve(*room).map(drop).map_err(|error| out.refusal(error))?;
        attempts += 1;
        match out.pool().try_alloc(bytes.len()) {
            Ok(mut buf) => {
                buf.copy_from_slice(bytes);
                return Ok(buf.freeze());
            }
            Err(error) if attempts == COPY_ATTEMPTS => return Err(error.into()),
            // A shorter message would have its room in the ring.
            Err(_) => *room = bytes.len().max(limits.ring + 1).min(limits.message),
        }
    }
}
