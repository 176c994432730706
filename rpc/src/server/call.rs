//! A call, as its handler sees it.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use ringway::{Info, Pool};

use super::admission::ConnState;
use super::load::Account;
use crate::incoming::{Payload, PayloadRef};
use crate::metadata::Metadata;
use crate::stream::Channel;

/// The connection that calls come from.
pub(crate) struct Origin {
    pub(crate) id: u64,
    pub(crate) info: Info,
    pub(crate) pool: Pool,
    pub(crate) state: Option<ConnState>,
    pub(crate) account: Arc<Account>,
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, info, pool, .. } = self;
        f.debug_struct("Origin").field("id", id).field("info", info).field("pool", pool).finish()
    }
}

/// A call whose body and attachment are borrowed from the connection.
#[derive(Debug)]
pub struct CallRef<'a> {
    pub(crate) method: u16,
    pub(crate) deadline: Option<Instant>,
    pub(crate) payload: PayloadRef<'a>,
    pub(crate) origin: &'a Arc<Origin>,
    /// Its streams, if it has any.
    pub(crate) channel: Option<&'a Arc<Channel>>,
}

/// An owned call, for a task or a worker thread.
#[derive(Debug)]
pub struct Call {
    method: u16,
    deadline: Option<Instant>,
    payload: Payload,
    pub(crate) origin: Arc<Origin>,
    pub(crate) channel: Option<Arc<Channel>>,
}

impl CallRef<'_> {
    /// Makes the call owned. [`PayloadRef::into_owned`] says what is copied.
    pub fn into_owned(self) -> Call {
        let Self { method, deadline, payload, origin, channel } = self;
        let payload = payload.into_owned();
        Call { method, deadline, payload, origin: origin.clone(), channel: channel.cloned() }
    }
}

impl Call {
    /// The body and the attachment.
    pub fn into_payload(self) -> Payload {
        self.payload
    }

    /// Passes the call to `handle`, as if it had just been read.
    pub(super) fn lend<T>(self, handle: impl FnOnce(CallRef<'_>) -> T) -> T {
        let Self { method, deadline, payload, origin, channel } = self;
        let payload = payload.into_ref();
        handle(CallRef { method, deadline, payload, origin: &origin, channel: channel.as_ref() })
    }
}

macro_rules! impl_accessors {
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

            /// The metadata that was sent beside the body.
            pub fn metadata(&self) -> &Metadata {
                self.payload.metadata()
            }

            /// What [`on_connect`](crate::ServerOptions::on_connect) has returned for the caller's connection,
            /// if that is a `T`.
            pub fn state<T: 'static>(&self) -> Option<&T> {
                self.origin.state.as_ref()?.downcast_ref()
            }

            /// When the caller stops waiting. The caller sends the time that it has left, and the server
            /// counts that from when it reads the call, so the two ends need no common clock. The result
            /// is on the system's clock, even if tokio's is paused.
            pub fn deadline(&self) -> Option<Instant> {
                self.deadline
            }

            /// The connection's pool, to take a reply's attachment from. Use its `try_alloc`: its
            /// `alloc` can wait for the client, and would hold up other connections.
            pub fn pool(&self) -> &Pool {
                &self.origin.pool
            }

            /// The connection's largest message. An attachment may be as long. A body may be 16 bytes
            /// less, which the RPC header takes.
            pub fn max_message_size(&self) -> usize {
                self.origin.info.max_message_size
            }

            /// The caller's connection, with its address, user data, credentials and certificates.
            pub fn info(&self) -> &Info {
                &self.origin.info
            }

            /// A number that the calls of one connection share, and no other in this process.
            pub fn connection_id(&self) -> u64 {
                self.origin.id
            }
        }
    )*};
}

impl_accessors!(CallRef<'_>, Call);
