//! Builds the reply or failure message that ends a call. It needs no connection, so any thread can.

use crate::error::{Error, ErrorKind, Result};
use crate::outgoing::{Body, Response};
use crate::send::QueuedMessage;
use crate::trace;
use crate::wire::{Header, Kind};

/// Where the answer to one call goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub(crate) id: u64,
    /// `Call`, `OneWay` or `Open`.
    pub(crate) kind: Kind,
    /// The bytes that the call came with.
    pub(super) len: usize,
    /// The connection's largest message.
    pub(super) max_message: usize,
}

/// A call whose handler has finished, and whose answer is not in the connection yet.
pub(crate) struct FinishedCall {
    pub(super) caller: Caller,
    /// `None` for a one-way call.
    pub(super) message: Option<QueuedMessage>,
}

impl Caller {
    #[inline]
    pub(crate) fn is_one_way(&self) -> bool {
        self.kind == Kind::OneWay
    }

    #[inline]
    pub(crate) fn is_stream(&self) -> bool {
        self.kind == Kind::Open
    }

    /// Finishes the call with `response`. A body that is too large fails the call instead, and that
    /// error is also returned, for the handler.
    pub(crate) fn reply(self, response: Response<impl Body>) -> (FinishedCall, Result<()>) {
        if self.is_one_way() {
            return (FinishedCall { caller: self, message: None }, Ok(()));
        }
        let header = Header::new(Kind::Reply, self.id);
        match QueuedMessage::new(header, response, self.max_message) {
            Ok(message) => (FinishedCall { caller: self, message: Some(message) }, Ok(())),
            Err(error) => (self.fail(&error), Err(error)),
        }
    }

    /// Finishes the call with what an async handler returned.
    #[cfg(feature = "tokio")]
    pub(crate) fn answer(self, response: Result<Response<impl Body>>) -> FinishedCall {
        match response {
            // If the reply is too large, the answer is the failure that says so.
            Ok(response) => self.reply(response).0,
            Err(error) => self.fail(&error),
        }
    }

    #[cold]
    pub(crate) fn fail(self, error: &Error) -> FinishedCall {
        trace::record_error(&trace::current_span(), error);
        if self.is_one_way() {
            tracing::warn!(%error, "a one-way call failed");
            return FinishedCall { caller: self, message: None };
        }
        let message = QueuedMessage::failure(self.id, error, self.max_message);
        FinishedCall { caller: self, message: Some(message) }
    }

    /// The caller is not sent the panic's message. That stays in the server's log, where the panic
    /// hook has put it.
    pub(crate) fn fail_panicked(self) -> FinishedCall {
        self.fail(&Error::new(ErrorKind::Internal, "the handler panicked"))
    }

    /// Finishes a call whose handler gave no answer. For a one-way call that is no failure.
    pub(crate) fn fail_unanswered(self) -> FinishedCall {
        if self.is_one_way() {
            return FinishedCall { caller: self, message: None };
        }
        self.fail(&Error::new(ErrorKind::Internal, "the handler gave no answer"))
    }
}
