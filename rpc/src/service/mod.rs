//! Declared services: the macro, and the types that its clients and handlers use.

mod client_types;
mod declare;
pub mod macro_support;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

pub use client_types::{Argument, Reply};
use ringway::SharedBuf;

use crate::outgoing::Response;
use crate::server::Call;
use crate::server::async_handler::AsyncHandler;
use crate::server::routes::Shape;

/// The handlers of a [declared service](crate::service), for the `service` method of either router. The declared
/// trait's `into_service` makes it.
#[derive(Clone)]
#[must_use]
pub struct Service {
    pub(crate) methods: Vec<(u16, Shape, Arc<AsyncHandler>)>,
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.methods.iter().map(|(number, ..)| number)).finish()
    }
}

/// What a declared service's handler has besides its argument. It dereferences to the [`Call`], which tells who is
/// calling, and has the deadline, the metadata and the attachment.
#[derive(Debug)]
pub struct Context {
    call: Call,
    /// The reply, without its body.
    reply: Response,
}

impl Context {
    fn new(call: Call) -> Self {
        Self { call, reply: Response::new(Vec::new()) }
    }

    /// Sends `value` as the [metadata](crate::Metadata) `name` of the reply, if the call succeeds.
    pub fn set_reply_metadata(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.reply.metadata.insert(name, value.as_ref());
    }

    /// Sends a pool buffer beside the result; see [`Response::attach`]. A stream's items are attached to by its sender.
    pub fn attach_to_reply(&mut self, attachment: impl Into<SharedBuf>) {
        self.reply.attachment = Some(attachment.into());
    }
}

impl Deref for Context {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.call
    }
}
