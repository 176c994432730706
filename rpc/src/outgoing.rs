//! What an application hands over to be sent: bodies, requests and responses.

use std::fmt;
use std::time::{Duration, Instant};

use ringway::SharedBuf;

use crate::metadata::Metadata;

/// Bytes that can write themselves into a message. Anything that is `AsRef<[u8]>` does, with one copy,
/// and [`InPlace`] with none. A pool buffer is copied too; [attach](Request::attach) it instead.
pub trait Body {
    /// How many bytes there are.
    fn size(&self) -> usize;

    /// Fills all of `to`, which has [`size`](Self::size) bytes and is not zeroed.
    fn write_to(self, to: &mut [u8]);
}

impl<T: AsRef<[u8]>> Body for T {
    #[inline]
    fn size(&self) -> usize {
        self.as_ref().len()
    }

    #[inline]
    fn write_to(self, to: &mut [u8]) {
        to.copy_from_slice(self.as_ref());
    }
}

/// A body that a closure builds inside the connection's ring, aligned to 16 bytes, with no copy. If
/// the message has to wait, or has an attachment, it is built on the heap and copied from there.
pub struct InPlace<F> {
    len: usize,
    fill: F,
}

impl<F: FnOnce(&mut [u8])> InPlace<F> {
    /// A body of `len` bytes, all of which `fill` must write.
    #[inline]
    pub fn new(len: usize, fill: F) -> Self {
        Self { len, fill }
    }
}

impl<F: FnOnce(&mut [u8])> Body for InPlace<F> {
    #[inline]
    fn size(&self) -> usize {
        self.len
    }

    #[inline]
    fn write_to(self, to: &mut [u8]) {
        (self.fill)(to);
    }
}

impl<F> fmt::Debug for InPlace<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InPlace").field("len", &self.len).finish()
    }
}

/// When a request's call must end.
#[derive(Clone, Copy)]
pub(crate) enum Deadline {
    /// The request has no deadline of its own, so `ClientOptions::timeout` applies.
    ClientDefault,
    /// On the system's clock.
    At(Instant),
    /// The request's timeout overflows an `Instant`. It still overrides the client's default.
    Never,
}

/// This is part of the `Debug` output of [`Request`], which shows an optional deadline.
impl fmt::Debug for Deadline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ClientDefault => None::<Instant>.fmt(f),
            Self::At(deadline) => Some(Some(deadline)).fmt(f),
            Self::Never => Some(None::<Instant>).fmt(f),
        }
    }
}

/// What a client asks for: a method's number and a body, and perhaps a deadline, an attachment and metadata.
#[derive(Clone)]
#[must_use]
pub struct Request<B = Vec<u8>> {
    pub(crate) method: u16,
    pub(crate) body: B,
    pub(crate) attachment: Option<SharedBuf>,
    pub(crate) deadline: Deadline,
    pub(crate) metadata: Metadata,
}

impl<B: Body> Request<B> {
    /// A request of raw bytes. [`Method::request`](crate::Method::request) makes a typed one.
    #[inline]
    pub fn new(method: u16, body: B) -> Self {
        let deadline = Deadline::ClientDefault;
        Self { method, body, attachment: None, deadline, metadata: Metadata::default() }
    }

    /// Sends a pool buffer beside the body. One from the client's own `pool()` goes with no copy, and
    /// one from another pool with one.
    pub fn attach(self, attachment: impl Into<SharedBuf>) -> Self {
        Self { attachment: Some(attachment.into()), ..self }
    }

    /// Fails the call if it is not answered by then, and tells the server how long it has.
    pub fn deadline(self, deadline: Instant) -> Self {
        Self { deadline: Deadline::At(deadline), ..self }
    }

    /// A [deadline](Self::deadline) this long from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        let deadline = Instant::now().checked_add(timeout).map_or(Deadline::Never, Deadline::At);
        Self { deadline, ..self }
    }

    /// The method's number.
    pub fn method(&self) -> u16 {
        self.method
    }

    /// The time until its deadline, if it has one of its own.
    pub fn time_left(&self) -> Option<Duration> {
        let Deadline::At(deadline) = self.deadline else { return None };
        Some(deadline.saturating_duration_since(Instant::now()))
    }
}

/// What a server answers: a body, and perhaps an attachment and metadata. A bare body converts to one.
#[derive(Clone)]
#[must_use]
pub struct Response<B = Vec<u8>> {
    pub(crate) body: B,
    pub(crate) attachment: Option<SharedBuf>,
    pub(crate) metadata: Metadata,
}

impl<B: Body> Response<B> {
    /// A response of raw bytes. [`Method::response`](crate::Method::response) makes a typed one.
    #[inline]
    pub fn new(body: B) -> Self {
        Self { body, attachment: None, metadata: Metadata::default() }
    }

    /// Sends a pool buffer beside the body. One from the connection's pool goes with no copy, and one
    /// from another pool with one.
    pub fn attach(self, attachment: impl Into<SharedBuf>) -> Self {
        Self { attachment: Some(attachment.into()), ..self }
    }
}

impl<B: Body> From<B> for Response<B> {
    #[inline]
    fn from(body: B) -> Self {
        Self::new(body)
    }
}

macro_rules! impl_accessors {
    ($($message:ident { $($field:ident),* }),*) => {$(
        impl<B: Body> $message<B> {
            /// The body.
            pub fn body(&self) -> &B {
                &self.body
            }

            /// The pool buffer that goes beside the body.
            pub fn attachment(&self) -> Option<&SharedBuf> {
                self.attachment.as_ref()
            }

            /// Sends `value` as the [metadata](Metadata) `name`, in place of any that it had. A server of
            /// release 0.1.0 cannot be called with metadata, and a client of that release is sent none.
            pub fn with_metadata(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
                self.metadata.insert(name, value.as_ref());
                self
            }

            /// The metadata that goes beside the body.
            pub fn metadata(&self) -> &Metadata {
                &self.metadata
            }
        }

        impl<B: fmt::Debug> fmt::Debug for $message<B> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut fields = f.debug_struct(stringify!($message));
                $(fields.field(stringify!($field), &self.$field);)*
                if !self.metadata.is_empty() {
                    fields.field("metadata", &self.metadata);
                }
                fields.finish()
            }
        }
    )*};
}

impl_accessors!(Request { method, body, attachment, deadline }, Response { body, attachment });
