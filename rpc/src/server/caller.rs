//! Turning the end of a call into the message that tells its caller, on any thread.

use crate::error::{Error, ErrorKind, Result};
use crate::frame::Frame;
use crate::outgoing::{Body, Response};
use crate::wire::{Header, Kind};

/// Where the answer to one call goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub(crate) id: u64,
    pub(crate) one_way: bool,
    /// The connection's largest message.
    pub(super) limit: usize,
}

/// The end of a call whose answer is not in the connection yet.
pub(crate) struct Finished {
    pub(super) to: Caller,
    pub(super) frame: Option<Frame>,
}

impl Caller {
    /// A body that is too large fails the call, and the handler is told too.
    pub(crate) fn reply(self, response: Response<impl Body>) -> (Finished, Result<()>) {
        let header = Header::bare(Kind::Reply, self.id);
        let frame = || Frame::new(header, response.body, response.attachment, self.limit);
        match (!self.one_way).then(frame).transpose() {
            Ok(frame) => (Finished { to: self, frame }, Ok(())),
            Err(error) => (self.fail(&error), Err(error)),
        }
    }

    #[cold]
    pub(crate) fn fail(self, error: &Error) -> Finished {
        if self.one_way {
            tracing::warn!(%error, "a one-way call failed");
        }
        Finished {
            to: self,
            frame: (!self.one_way).then(|| Frame::failure(self.id, error, self.limit)),
        }
    }

    /// What the panic said is for the server's own log, where the panic hook has put it.
    pub(crate) fn panicked(self) -> Finished {
        self.fail(&Error::new(ErrorKind::Internal, "the handler panicked"))
    }

    /// A handler has let go of its call.
    pub(crate) fn unanswered(self) -> Finished {
        if self.one_way {
            return Finished { to: self, frame: None };
        }
        self.fail(&Error::new(ErrorKind::Internal, "the handler gave no answer"))
    }
}
