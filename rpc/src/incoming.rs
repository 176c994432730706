//! Received bodies and attachments, borrowed or owned. Invariant: a payload is made only from a message
//! whose header has been parsed, so the message has `HEADER_LEN` bytes to skip.

use std::fmt;
use std::ops::Deref;

use ringway::{Message, MessageRef};

use crate::wire::{HEADER_LEN, Header, Kind, Malformed};

/// An owned body and attachment, to keep for any time and on any thread. It dereferences to the
/// body, which is aligned to 16 bytes.
pub struct Payload {
    message: Message,
    /// The attachment, if it came before the body, in a message of its own.
    early_attachment: Option<Box<Message>>,
}

/// A received body and attachment, borrowed from the connection. It dereferences to the body, which
/// is aligned to 16 bytes.
pub struct PayloadRef<'a> {
    message: MessageCow<'a>,
    early_attachment: Option<Box<Message>>,
}

enum MessageCow<'a> {
    Borrowed(MessageRef<'a>),
    /// A reply that came while the client waited for another. Boxed to keep the usual case small.
    Owned(Box<Message>),
}

impl MessageCow<'_> {
    #[inline(always)]
    fn header(&self) -> &[u8] {
        match self {
            Self::Borrowed(message) => message.header(),
            Self::Owned(message) => message.header(),
        }
    }
}

impl Deref for MessageCow<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(message) => message,
            Self::Owned(message) => message,
        }
    }
}

impl Payload {
    /// The attachment alone, with no copy.
    pub fn into_attachment(self) -> Option<Message> {
        if let Some(attachment) = self.early_attachment {
            return Some(*attachment);
        }
        let is_attachment = !self.message.header().is_empty();
        is_attachment.then_some(self.message)
    }

    pub(crate) fn into_ref<'a>(self) -> PayloadRef<'a> {
        PayloadRef {
            message: MessageCow::Owned(Box::new(self.message)),
            early_attachment: self.early_attachment,
        }
    }
}

impl PayloadRef<'_> {
    /// Makes it owned. That copies a body that came through the ring, up to 112 bytes with no
    /// allocation, and treats a longer body or an attachment as [`ringway::Connection::recv`] does.
    #[inline]
    pub fn into_owned(self) -> Payload {
        let message = match self.message {
            MessageCow::Borrowed(message) => message.into_owned(),
            MessageCow::Owned(message) => *message,
        };
        Payload { message, early_attachment: self.early_attachment }
    }
}

/// The RPC header and the body of a transport message. They are in its `send_shared` header if it has
/// one, and its payload is then the attachment. Otherwise they are its payload.
#[inline(always)]
fn header_and_body<'a>(transport_header: &'a [u8], payload: &'a [u8]) -> &'a [u8] {
    if transport_header.is_empty() { payload } else { transport_header }
}

macro_rules! impl_payload {
    ($($name:literal: $payload:ty),*) => {$(
        impl $payload {
            /// The pool buffer that was sent beside the body.
            pub fn attachment(&self) -> Option<&[u8]> {
                if let Some(attachment) = &self.early_attachment {
                    return Some(attachment);
                }
                let is_attachment = !self.message.header().is_empty();
                is_attachment.then_some(&*self.message)
            }
        }

        impl Deref for $payload {
            type Target = [u8];

            #[inline(always)]
            fn deref(&self) -> &[u8] {
                &header_and_body(self.message.header(), &self.message)[HEADER_LEN..]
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

impl_payload!("Payload": Payload, "PayloadRef": PayloadRef<'_>);

/// An attachment that came in a message of its own, before the body of call `call_id`.
struct EarlyAttachment {
    call_id: u64,
    message: Box<Message>,
}

/// Turns one connection's messages into payloads, joining each [`EarlyAttachment`] to its body.
#[derive(Default)]
pub(crate) struct Reassembler {
    early: Option<EarlyAttachment>,
}

impl Reassembler {
    /// Whether an attachment has come, and its body not yet.
    pub(crate) fn awaits_body(&self) -> bool {
        self.early.is_some()
    }

    #[inline(always)]
    pub(crate) fn parse_header(message: &MessageRef<'_>) -> Result<Header, Malformed> {
        Header::parse(header_and_body(message.header(), message))
    }

    /// The payload of `message`, whose parsed `header` has any kind but [`Kind::Attachment`].
    #[inline(always)]
    pub(crate) fn assemble<'a>(
        &mut self,
        header: Header,
        message: MessageRef<'a>,
    ) -> PayloadRef<'a> {
        let early_attachment =
            if self.early.is_some() { self.take_attachment(header.kind, header.id) } else { None };
        PayloadRef { message: MessageCow::Borrowed(message), early_attachment }
    }

    /// Stores a message of [`Kind::Attachment`] until its body comes.
    #[cold]
    pub(crate) fn store_attachment(
        &mut self,
        call_id: u64,
        message: MessageRef<'_>,
    ) -> Result<(), Malformed> {
        if message.header().is_empty() {
            return Err(Malformed("an attachment's header without an attachment"));
        }
        self.early = Some(EarlyAttachment { call_id, message: Box::new(message.into_owned()) });
        Ok(())
    }

    /// Takes the stored attachment if it belongs to `call_id`. Only cancellations may come between an
    /// attachment and its body. After any other message the body will not come, and the attachment
    /// is dropped.
    #[cold]
    fn take_attachment(&mut self, kind: Kind, call_id: u64) -> Option<Box<Message>> {
        let is_same_call = self.early.as_ref()?.call_id == call_id;
        if kind == Kind::Cancel && !is_same_call {
            return None;
        }
        let early = self.early.take()?;
        is_same_call.then_some(early.message)
    }
}
