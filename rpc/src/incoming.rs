//! Received bodies and attachments, borrowed or owned. Invariant: a payload is made only from a message
//! whose header has been parsed, so the message has `HEADER_LEN` bytes to skip.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use ringway::{Message, MessageRef};

use crate::error::Error;
use crate::metadata::{self, MAX_METADATA, Metadata, NO_METADATA};
use crate::wire::{HEADER_LEN, Header, Kind, Malformed};

/// An owned body and attachment, to keep for any time and on any thread. It dereferences to the
/// body, which is aligned to 16 bytes.
pub struct Payload {
    message: Message,
    early: Option<Arc<EarlyParts>>,
}

/// What came before the body of call `call_id`, in messages of its own. It has one owner, and is in an `Arc`
/// only since the drop of that, unlike a box's, is small enough to be inlined.
struct EarlyParts {
    call_id: u64,
    attachment: Option<Message>,
    metadata: Metadata,
    /// Metadata over the limit came, and was not kept.
    is_metadata_too_large: bool,
}

/// A received body and attachment, borrowed from the connection. It dereferences to the body, which
/// is aligned to 16 bytes.
pub struct PayloadRef<'a> {
    message: MessageCow<'a>,
    early: Option<Arc<EarlyParts>>,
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
        if let Some(attachment) = self.early.and_then(|early| Arc::into_inner(early)?.attachment) {
            return Some(attachment);
        }
        let is_attachment = !self.message.header().is_empty();
        is_attachment.then_some(self.message)
    }

    pub(crate) fn into_ref<'a>(self) -> PayloadRef<'a> {
        PayloadRef { message: MessageCow::Owned(Box::new(self.message)), early: self.early }
    }
}

impl<'a> PayloadRef<'a> {
    /// The payload of a message whose header has been parsed, and which has no early parts.
    #[inline(always)]
    pub(crate) fn of_one(message: MessageRef<'a>) -> Self {
        Self { message: MessageCow::Borrowed(message), early: None }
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
        Payload { message, early: self.early }
    }

    pub(crate) fn check_metadata(&self) -> Result<(), Error> {
        match &self.early {
            Some(early) if early.is_metadata_too_large => Err(metadata::too_large()),
            _ => Ok(()),
        }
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
                if let Some(EarlyParts { attachment: Some(attachment), .. }) = self.early.as_deref() {
                    return Some(attachment);
                }
                let is_attachment = !self.message.header().is_empty();
                is_attachment.then_some(&*self.message)
            }

            /// The metadata that was sent beside the body.
            pub fn metadata(&self) -> &Metadata {
                self.early.as_ref().map_or(&NO_METADATA, |early| &early.metadata)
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

/// Turns one connection's messages into payloads, joining [`EarlyParts`] to their body.
#[derive(Default)]
pub(crate) struct Reassembler {
    early: Option<Arc<EarlyParts>>,
}

impl Reassembler {
    /// Whether an attachment or metadata has come, and its body not yet.
    #[inline]
    pub(crate) fn awaits_body(&self) -> bool {
        self.early.is_some()
    }

    /// The bytes of the stored attachment and metadata.
    pub(crate) fn early_len(&self) -> usize {
        let Some(early) = &self.early else { return 0 };
        early.attachment.as_deref().map_or(0, <[u8]>::len) + early.metadata.as_bytes().len()
    }

    #[inline(always)]
    pub(crate) fn parse_header(message: &MessageRef<'_>) -> Result<Header, Malformed> {
        Header::parse(header_and_body(message.header(), message))
    }

    /// The payload of `message`, whose parsed `header` is not that of an early part or of a stream's traffic.
    #[inline(always)]
    pub(crate) fn assemble<'a>(
        &mut self,
        header: Header,
        message: MessageRef<'a>,
    ) -> PayloadRef<'a> {
        let early =
            if self.early.is_some() { self.take_parts(header.kind, header.id) } else { None };
        PayloadRef { message: MessageCow::Borrowed(message), early }
    }

    /// Stores a message of [`Kind::Attachment`] or [`Kind::Metadata`] until its body comes.
    #[cold]
    pub(crate) fn store(
        &mut self,
        header: Header,
        message: MessageRef<'_>,
    ) -> Result<(), Malformed> {
        self.early.take_if(|early| early.call_id != header.id);
        let early = self.early.get_or_insert_with(|| {
            Arc::new(EarlyParts {
                call_id: header.id,
                attachment: None,
                metadata: Metadata::default(),
                is_metadata_too_large: false,
            })
        });
        let early = Arc::get_mut(early).expect("it has one owner");
        if header.kind == Kind::Attachment {
            early.attachment = Some(attachment_only(message)?);
            return Ok(());
        }
        match body_only(&message)? {
            bytes if bytes.len() > MAX_METADATA => early.is_metadata_too_large = true,
            bytes => early.metadata = Metadata::parse(bytes)?,
        }
        Ok(())
    }

    /// Takes the stored parts if they belong to `call_id`. Only cancellations and the traffic of streams may
    /// come between them and their body. After any other message the body will not come, and they are dropped.
    #[cold]
    fn take_parts(&mut self, kind: Kind, call_id: u64) -> Option<Arc<EarlyParts>> {
        let is_same_call = self.early.as_ref()?.call_id == call_id;
        if kind == Kind::Cancel && !is_same_call {
            return None;
        }
        self.early.take().filter(|_| is_same_call)
    }
}

/// The bytes of the body and the attachment in `message`.
#[inline(always)]
pub(crate) fn payload_len(message: &MessageRef<'_>) -> usize {
    (message.header().len() + message.len()).saturating_sub(HEADER_LEN)
}

/// The attachment of a message whose kind has nothing else.
pub(crate) fn attachment_only(message: MessageRef<'_>) -> Result<Message, Malformed> {
    if message.header().is_empty() {
        return Err(Malformed("an attachment's header without an attachment"));
    }
    Ok(message.into_owned())
}

/// The body of a message whose header has been parsed, and whose kind has no attachment.
#[inline]
pub(crate) fn body_only<'a>(message: &'a MessageRef<'_>) -> Result<&'a [u8], Malformed> {
    if !message.header().is_empty() {
        return Err(Malformed("an attachment where there can be none"));
    }
    Ok(&message[HEADER_LEN..])
}
