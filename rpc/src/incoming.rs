//! What arrives: a body and perhaps an attachment, lent or owned. Invariant: a payload is made only
//! from a message whose header has been parsed, so the header's bytes are there to skip.

use std::fmt;
use std::ops::Deref;

use ringway::{Message, MessageRef};

use crate::wire::{HEADER_LEN, Header, Kind, Malformed};

/// A received body and attachment, to keep for any time and on any thread. It dereferences to the
/// body, which is aligned to 16 bytes.
pub struct Payload {
    message: Message,
    /// The attachment, if it came ahead in a message of its own.
    ahead: Option<Box<Message>>,
}

/// A received body and attachment, lent where they landed. It dereferences to the body, which is
/// aligned to 16 bytes.
pub struct PayloadRef<'a> {
    message: Place<'a>,
    ahead: Option<Box<Message>>,
}

enum Place<'a> {
    Lent(MessageRef<'a>),
    /// A reply that came while the client waited for another. Boxed to keep the usual case small.
    Kept(Box<Message>),
}

impl Place<'_> {
    #[inline(always)]
    fn header(&self) -> &[u8] {
        match self {
            Self::Lent(message) => message.header(),
            Self::Kept(message) => message.header(),
        }
    }
}

impl Deref for Place<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Lent(message) => message,
            Self::Kept(message) => message,
        }
    }
}

impl Payload {
    /// The attachment alone, with no copy.
    pub fn into_attachment(self) -> Option<Message> {
        let beside = !self.message.header().is_empty();
        self.ahead.map(|ahead| *ahead).or(beside.then_some(self.message))
    }

    pub(crate) fn lend<'a>(self) -> PayloadRef<'a> {
        PayloadRef { message: Place::Kept(Box::new(self.message)), ahead: self.ahead }
    }
}

impl PayloadRef<'_> {
    /// Keeps it. That copies a body that came through the ring, up to 112 bytes with no allocation,
    /// and treats a longer body or an attachment as [`ringway::Connection::recv`] does.
    #[inline]
    pub fn into_owned(self) -> Payload {
        let message = match self.message {
            Place::Lent(message) => message.into_owned(),
            Place::Kept(message) => *message,
        };
        Payload { message, ahead: self.ahead }
    }
}

/// The RPC header and the body: beside the payload if that is an attachment, else in it.
#[inline(always)]
fn frame<'a>(beside: &'a [u8], payload: &'a [u8]) -> &'a [u8] {
    if beside.is_empty() { payload } else { beside }
}

macro_rules! payload_calls {
    ($($name:literal: $payload:ty),*) => {$(
        impl $payload {
            /// The pool buffer that was sent beside the body.
            pub fn attachment(&self) -> Option<&[u8]> {
                let beside = (!self.message.header().is_empty()).then_some(&*self.message);
                self.ahead.as_ref().map(|ahead| &ahead[..]).or(beside)
            }
        }

        impl Deref for $payload {
            type Target = [u8];

            #[inline(always)]
            fn deref(&self) -> &[u8] {
                &frame(self.message.header(), &self.message)[HEADER_LEN..]
            }
        }

        impl AsRef<[u8]> for $payload {
            #[inline]
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl fmt::Debug for $payload {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let attachment = self.attachment().map(<[u8]>::len);
                f.debug_struct($name).field("len", &self.len()).field("attached", &attachment).finish()
            }
        }
    )*};
}

payload_calls!("Payload": Payload, "PayloadRef": PayloadRef<'_>);

/// Parses one connection's messages, and joins an attachment that came ahead to its body.
#[derive(Default)]
pub(crate) struct Inbox {
    ahead: Option<(u64, Box<Message>)>,
}

impl Inbox {
    /// Whether an attachment has come, and its body not yet.
    pub(crate) fn is_midway(&self) -> bool {
        self.ahead.is_some()
    }

    #[inline(always)]
    pub(crate) fn header(message: &MessageRef<'_>) -> Result<Header, Malformed> {
        Header::parse(frame(message.header(), message))
    }

    /// Takes a message of any kind but an attachment, whose header has been parsed.
    #[inline(always)]
    pub(crate) fn open<'a>(&mut self, header: Header, message: MessageRef<'a>) -> PayloadRef<'a> {
        let ahead = if self.ahead.is_some() { self.claim(header.kind, header.id) } else { None };
        PayloadRef { message: Place::Lent(message), ahead }
    }

    /// Takes an attachment, which waits for its body.
    #[cold]
    pub(crate) fn keep(&mut self, id: u64, message: MessageRef<'_>) -> Result<(), Malformed> {
        if message.header().is_empty() {
            return Err(Malformed("an attachment's header without an attachment"));
        }
        self.ahead = Some((id, Box::new(message.into_owned())));
        Ok(())
    }

    /// Only cancellations overtake a body, so after anything else it will not come.
    #[cold]
    fn claim(&mut self, kind: Kind, of: u64) -> Option<Box<Message>> {
        let ended = |(id, _): &mut (u64, _)| kind != Kind::Cancel || *id == of;
        self.ahead.take_if(ended).filter(|(id, _)| *id == of).map(|(_, message)| message)
    }
}
