//! Why a call failed, and how that crosses the wire.

use std::fmt;
use std::sync::Arc;

use crate::wire::{Header, Kind, Malformed};

/// A result whose error is a call's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed, for a program to act on. The numbers never change, and 0 is none of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The handler said no. See [`Error::code`] and [`Error::message`].
    Application = 1,
    /// The server has no such method.
    UnknownMethod = 2,
    /// The time ran out. The call may have run.
    DeadlineExceeded = 3,
    /// A body could not be encoded or decoded.
    Codec = 4,
    /// The request, the reply or an attachment is over the connection's maximum.
    TooLarge = 5,
    /// The handler panicked, gave no answer, or failed for a reason of the server's own.
    Internal = 6,
    /// The server is shutting down. The call did not run.
    ShuttingDown = 7,
    /// The connection could not be made, could not take the call, or has ended. The call may have
    /// run. See [`Error::transport`].
    Transport = 8,
    /// The peer sent something that is not this protocol, and the connection was ended.
    Protocol = 9,
    /// A setting or an argument is not valid.
    InvalidInput = 10,
}

/// The kinds that a server can report. A kind's status on the wire is its place here, from 1.
const STATUSES: [ErrorKind; 6] = [
    ErrorKind::Application,
    ErrorKind::UnknownMethod,
    ErrorKind::DeadlineExceeded,
    ErrorKind::Codec,
    ErrorKind::TooLarge,
    ErrorKind::Internal,
];

/// The failure of a call. Match on [`kind`](Self::kind), and show the text to people. It is cheap to
/// clone.
#[derive(Clone)]
pub struct Error(Arc<Detail>);

struct Detail {
    kind: ErrorKind,
    code: u32,
    message: String,
    transport: Option<ringway::Error>,
    /// It tells how a call that this process made has ended, and not how one that it serves should.
    of_own_call: bool,
}

impl Error {
    /// What a handler returns to say no. The caller gets `code` and `message` as they are, unless the
    /// message is cut to fit the connection's maximum.
    pub fn application(code: u32, message: impl fmt::Display) -> Self {
        Self(Arc::new(Detail { code, ..Detail::new(ErrorKind::Application, message) }))
    }

    /// What a handler returns for a method that it does not have.
    pub fn unknown_method(method: u16) -> Self {
        Self::new(ErrorKind::UnknownMethod, format_args!("the server has no method {method}"))
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Detail::new(kind, message)))
    }

    #[cold]
    pub(crate) fn of_own_call(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Detail { of_own_call: true, ..Detail::new(kind, message) }))
    }

    pub(crate) fn deadline() -> Self {
        Self::new(ErrorKind::DeadlineExceeded, "the call's time ran out")
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The handler's code, if the kind is [`Application`](ErrorKind::Application).
    pub fn code(&self) -> Option<u32> {
        (self.kind() == ErrorKind::Application).then_some(self.0.code)
    }

    /// The text that `Display` shows.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The error of this end's connection, if one is behind this. An orderly close has none.
    pub fn transport(&self) -> Option<&ringway::Error> {
        self.0.transport.as_ref()
    }

    /// The header that reports this as the outcome of call `id`. What befell a call that the handler
    /// made is not true of the one that it serves, so only an application's error passes through.
    pub(crate) fn header(&self, id: u64) -> Header {
        let passes = !self.0.of_own_call || self.kind() == ErrorKind::Application;
        let place = STATUSES.iter().position(|&kind| passes && kind == self.kind());
        let code = place.map_or(STATUSES.len(), |place| place + 1) as u16;
        Header { kind: Kind::Failure, code, detail: self.0.code, id }
    }

    /// A status from a later version counts as [`ErrorKind::Internal`].
    #[cold]
    pub(crate) fn from_wire(header: Header, text: &[u8]) -> Self {
        let kind = STATUSES.get(usize::from(header.code).wrapping_sub(1));
        let kind = kind.copied().unwrap_or(ErrorKind::Internal);
        let detail = Detail::new(kind, String::from_utf8_lossy(text));
        Self(Arc::new(Detail { code: header.detail, of_own_call: true, ..detail }))
    }
}

impl Detail {
    fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, code: 0, message: message.to_string(), transport: None, of_own_call: false }
    }
}

impl From<ringway::Error> for Error {
    #[cold]
    fn from(error: ringway::Error) -> Self {
        let kind = match error.kind() {
            ringway::ErrorKind::TooLarge => ErrorKind::TooLarge,
            ringway::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            _ => ErrorKind::Transport,
        };
        let detail = Detail::new(kind, &error);
        Self(Arc::new(Detail { transport: Some(error), ..detail }))
    }
}

impl<T> From<ringway::Returned<T>> for Error {
    fn from(returned: ringway::Returned<T>) -> Self {
        ringway::Error::from(returned).into()
    }
}

impl From<Malformed> for Error {
    #[cold]
    fn from(Malformed(what): Malformed) -> Self {
        Self::new(ErrorKind::Protocol, format_args!("protocol error: the peer sent {what}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code() {
            Some(code) => write!(f, "Application({code}): {self}"),
            None => write!(f, "{:?}: {self}", self.kind()),
        }
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statuses_have_the_documented_numbers() {
        use ErrorKind::*;
        let kinds = [Application, UnknownMethod, DeadlineExceeded, Codec, TooLarge, Internal];
        for (kind, status) in kinds.into_iter().zip(1..) {
            let header = Error::new(kind, "").header(0);
            assert_eq!((header.code, Error::from_wire(header, b"").kind()), (status, kind));
        }
        for code in [0, 7, u16::MAX] {
            let header = Header { code, ..Header::bare(Kind::Failure, 0) };
            assert_eq!(Error::from_wire(header, b"\xff").kind(), Internal);
        }
    }

    #[test]
    fn a_nested_calls_failure_is_not_passed_off_as_the_outer_calls() {
        let relay = |error: Error| Error::from_wire(error.header(0), b"");
        assert_eq!(relay(relay(Error::unknown_method(1))).kind(), ErrorKind::Internal);
        assert_eq!(relay(Error::new(ErrorKind::ShuttingDown, "")).kind(), ErrorKind::Internal);
        assert_eq!(relay(relay(Error::application(7, "no"))).code(), Some(7));
    }
}
