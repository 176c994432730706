//! A call, as its handler sees it.

use std::time::Instant;

use ringway::Pool;

use crate::incoming::{Payload, PayloadRef};

/// A call, lent where it landed.
#[derive(Debug)]
pub struct CallRef<'a> {
    pub(crate) method: u16,
    pub(crate) deadline: Option<Instant>,
    pub(crate) payload: PayloadRef<'a>,
    pub(crate) pool: &'a Pool,
    /// The connection's largest message.
    pub(crate) limit: usize,
}

/// A call to keep, for a task or a worker thread.
#[derive(Debug)]
pub struct Call {
    method: u16,
    deadline: Option<Instant>,
    payload: Payload,
    pool: Pool,
    limit: usize,
}

impl CallRef<'_> {
    /// Keeps the call, copying what [`PayloadRef::into_owned`] does.
    pub fn into_owned(self) -> Call {
        let Self { method, deadline, payload, pool, limit } = self;
        Call { method, deadline, payload: payload.into_owned(), pool: pool.clone(), limit }
    }
}

impl Call {
    /// The body and the attachment.
    pub fn into_payload(self) -> Payload {
        self.payload
    }
}

macro_rules! call_parts {
    ($($call:ty),*) => {$(
        impl $call {
            /// The method's number.
            #[inline]
            pub fn method(&self) -> u16 {
                self.method
            }

            /// The body, aligned to 16 bytes.
            #[inline]
            pub fn body(&self) -> &[u8] {
                &self.payload
            }

            /// The pool buffer that was sent beside the body.
            pub fn attachment(&self) -> Option<&[u8]> {
                self.payload.attachment()
            }

            /// When the caller stops waiting: the time that it had left when it sent the call, from
            /// when the server read it. The two ends need no common clock.
            pub fn deadline(&self) -> Option<Instant> {
                self.deadline
            }

            /// The connection's pool, to take a reply's attachment from. Use its `try_alloc`: its
            /// `alloc` can wait for the client, and would hold up other connections.
            pub fn pool(&self) -> &Pool {
                &self.pool
            }

            /// The connection's largest message. An attachment may be as long, and a body 16 bytes less.
            pub fn max_message_size(&self) -> usize {
                self.limit
            }
        }
    )*};
}

call_parts!(CallRef<'_>, Call);
