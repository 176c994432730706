//! Messages as the application sees them: owned, borrowed, and previewed.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};

use crate::conn::{Body, Received, Rx, TryRecv};
use crate::error::Result;
use crate::pool::Buf;
use crate::timeout::Timeout;

/// An owned received message, to keep for any time and on any thread. It outlives its connection.
///
/// It dereferences to the payload, which is aligned to 16 bytes, or to 64 if it travelled in a pool
/// buffer. Memory that the application has [registered](crate::Pool::register) keeps its own alignment.
pub struct Message(Body);

impl Message {
    #[inline(always)]
    pub(crate) fn take(rx: &mut Rx, timeout: Timeout) -> Result<TryRecv<Self>> {
        Ok(rx.take(timeout)?.map(|received| Self(rx.take_body(received))))
    }

    /// `take` for a call that waits. A message is large, so it is made last, and is not moved again.
    #[inline(always)]
    pub(crate) fn wait_for(rx: &mut Rx, timeout: Timeout) -> Result<Option<Self>> {
        match rx.take(timeout)?.or_timed_out()? {
            Some(received) => Ok(Some(Self(rx.take_body(received)))),
            None => Ok(None),
        }
    }

    /// The header that was sent beside a shared payload, aligned to 16 bytes. Else it is empty.
    pub fn header(&self) -> &[u8] {
        self.0.header()
    }

    /// The buffer that the payload landed in, to reuse or to send on with no copy.
    ///
    /// # Errors
    /// Gives the message back if it is not in a buffer of our pool: a ring message, or on shared
    /// memory one in the sender's pages. With a buffer from [`land_in`](crate::Receiver::land_in) or
    /// [`land_ahead`](crate::Receiver::land_ahead) it always is.
    #[expect(clippy::result_large_err, reason = "the message itself comes back")]
    pub fn into_buf(self) -> Result<Buf, Self> {
        if let Body::Owned(_, buf) = self.0 { Ok(buf) } else { Err(self) }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.0.payload()
    }
}

/// Copies nothing.
#[cfg(feature = "bytes")]
impl From<Message> for bytes::Bytes {
    fn from(message: Message) -> Self {
        Self::from_owner(message)
    }
}

/// A received message, borrowed where it landed. It dereferences to the payload, aligned as a
/// [`Message`]'s is. Its room goes back to the sender after it is dropped or, if it is
/// forgotten, when the receiver next checks for a message.
pub struct MessageRef<'a> {
    rx: &'a mut Rx,
    received: PackedReceived,
}

/// A [`Received`] in one word: the offset in the ring in the high half, and the length in the low half.
/// That lets a `MessageRef` move in two registers. If it were moved through memory, the processor would
/// wait for every earlier store, including those to a shared ring.
#[derive(Clone, Copy, PartialEq)]
struct PackedReceived(u64);

impl PackedReceived {
    /// `Received::Held`. No ring is long enough to have this offset.
    const HELD: Self = Self(u64::MAX);

    #[inline(always)]
    fn pack(received: Received) -> Self {
        match received {
            Received::Ring(Range { start, end }) => {
                Self((start as u64) << 32 | (end - start) as u64)
            }
            Received::Held => Self::HELD,
        }
    }

    #[inline(always)]
    fn unpack(self) -> Received {
        let start = (self.0 >> 32) as usize;
        let len = self.0 as u32 as usize;
        if self == Self::HELD { Received::Held } else { Received::Ring(start..start + len) }
    }
}

impl<'a> MessageRef<'a> {
    #[inline(always)]
    pub(crate) fn take(rx: &'a mut Rx, timeout: Timeout) -> Result<TryRecv<Self>> {
        // Through `Rx::take`, the fast path would test again which kind of result it has.
        if let Some(range) = rx.take_fast() {
            return Ok(TryRecv::Message(Self::new(rx, Received::Ring(range))));
        }
        Ok(rx.take_slow(timeout)?.map(|received| Self::new(rx, received)))
    }

    #[inline(always)]
    pub(crate) fn new(rx: &'a mut Rx, received: Received) -> Self {
        Self { rx, received: PackedReceived::pack(received) }
    }

    #[inline]
    fn held_body(&self) -> &Body {
        self.rx.held.as_ref().expect("held until this is dropped")
    }

    /// The header that was sent beside a shared payload, aligned to 16 bytes. Else it is empty.
    #[inline]
    pub fn header(&self) -> &[u8] {
        if self.received == PackedReceived::HELD { self.held_body().header() } else { &[] }
    }

    /// Converts to an owned message, copying what [`recv`](crate::Receiver::recv) would have.
    pub fn into_owned(self) -> Message {
        // `Rx::take_body` takes over a held message, so `drop` must not release it.
        let Self { rx, received } = &mut *ManuallyDrop::new(self);
        Message(rx.take_body(received.unpack()))
    }
}

impl Deref for MessageRef<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self.received.unpack() {
            Received::Ring(range) => self.rx.ring_bytes(range),
            Received::Held => self.held_body().payload(),
        }
    }
}

impl Drop for MessageRef<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.received == PackedReceived::HELD {
            self.rx.release_held();
        }
    }
}

macro_rules! impl_as_ref_and_debug {
    ($($name:literal: $message:ty),*) => {$(
        impl AsRef<[u8]> for $message {
            #[inline]
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let start = self[..self.len().min(32)].escape_ascii();
                write!(f, "{}({} bytes, \"{start}\")", $name, self.len())
            }
        }
    )*};
}

impl_as_ref_and_debug!("Message": Message, "MessageRef": MessageRef<'_>);

/// The next message, before it is received; see [`peek`](crate::Receiver::peek).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Preview<'a> {
    /// The header that was sent beside a shared payload. Else it is empty.
    pub header: &'a [u8],
    /// The payload's length.
    pub len: usize,
}

impl<'a> Preview<'a> {
    pub(crate) fn take(rx: &'a mut Rx, timeout: Timeout) -> Result<TryRecv<Self>> {
        Ok(rx.peek(timeout)?.map(|(header, len)| Self { header, len }))
    }
}
