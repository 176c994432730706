//! What the client of a declared service takes and returns.

use std::ops::Deref;
use std::time::{Duration, Instant};

use ringway::SharedBuf;

use crate::codec::{Decoder, Encoder};
use crate::error::Result;
use crate::incoming::Payload;
use crate::metadata::Metadata;
use crate::outgoing::Request;

/// The argument of a declared method, with a deadline, an attachment or metadata. A plain `&A` converts to one.
#[derive(Debug)]
#[must_use]
pub struct Argument<'a, A> {
    value: &'a A,
    /// The request, without its method and its body.
    request: Request,
}

impl<'a, A> Argument<'a, A> {
    /// An argument with nothing beside it.
    pub fn new(value: &'a A) -> Self {
        Self { value, request: Request::new(0, Vec::new()) }
    }

    /// See [`Request::deadline`].
    pub fn deadline(self, deadline: Instant) -> Self {
        Self { request: self.request.deadline(deadline), ..self }
    }

    /// See [`Request::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { request: self.request.timeout(timeout), ..self }
    }

    /// See [`Request::attach`].
    pub fn attach(self, attachment: impl Into<SharedBuf>) -> Self {
        Self { request: self.request.attach(attachment), ..self }
    }

    /// See [`Request::with_metadata`].
    pub fn with_metadata(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        Self { request: self.request.with_metadata(name, value), ..self }
    }

    pub(super) fn into_request(self, method: u16, encoder: &Encoder<A>) -> Result<Request> {
        let body = encoder.encode_to_vec(self.value).map_err(|error| error.unsent())?;
        Ok(Request { method, body, ..self.request })
    }
}

impl<'a, A> From<&'a A> for Argument<'a, A> {
    fn from(value: &'a A) -> Self {
        Self::new(value)
    }
}

/// The result of a declared method, to which it dereferences, and what came beside it.
#[derive(Debug)]
pub struct Reply<R> {
    value: R,
    payload: Payload,
}

impl<R> Reply<R> {
    pub(super) fn decode(payload: Payload, decoder: &Decoder<R>) -> Result<Self> {
        Ok(Self { value: decoder.decode(&payload)?, payload })
    }

    /// The result alone.
    pub fn into_inner(self) -> R {
        self.value
    }

    /// The pool buffer that was sent beside the result.
    pub fn attachment(&self) -> Option<&[u8]> {
        self.payload.attachment()
    }

    /// The metadata that was sent beside the result.
    pub fn metadata(&self) -> &Metadata {
        self.payload.metadata()
    }
}

impl<R> Deref for Reply<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.value
    }
}
