//! The error of a call, and its encoding as a failure message.

use std::fmt;
use std::sync::Arc;

use crate::wire::{HEADER_LEN, Header, Kind, Malformed};

/// A `Result` with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed, for a program to act on. The numbers never change, and 0 is none of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The handler returned [`Error::application`]. See [`Error::code`] and [`Error::message`].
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
    /// There are more calls than the server can take now. The call did not run, so it can be made again
    /// after a pause, or elsewhere.
    Overloaded = 11,
    /// The service cannot do this for now, as when something that it needs is down.
    Unavailable = 12,
    /// The caller has not proved who it is.
    Unauthenticated = 13,
    /// The caller may not do this.
    PermissionDenied = 14,
    /// What the call names does not exist.
    NotFound = 15,
    /// The server refuses the argument, whatever its own state.
    InvalidArgument = 16,
    /// The other end of a stream has given it up, or takes no more items.
    Cancelled = 17,
    /// The server has no streams or metadata, being of release 0.1.0. The call did not run.
    Incompatible = 18,
    /// A stream's `try_send` or a client's `try_notify` would have had to wait. Nothing was sent.
    Full = 19,
}

/// The kinds that a server can report. A kind's status on the wire is its index here plus 1.
const STATUSES: [ErrorKind; 13] = [
    ErrorKind::Application,
    ErrorKind::UnknownMethod,
    ErrorKind::DeadlineExceeded,
    ErrorKind::Codec,
    ErrorKind::TooLarge,
    ErrorKind::Internal,
    ErrorKind::Overloaded,
    ErrorKind::Unavailable,
    ErrorKind::Unauthenticated,
    ErrorKind::PermissionDenied,
    ErrorKind::NotFound,
    ErrorKind::InvalidArgument,
    ErrorKind::Cancelled,
];

/// What middleware and codecs fail with.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The failure of a call. Match on [`kind`](Self::kind), and show the text to people. It is cheap to
/// clone.
#[derive(Clone)]
pub struct Error(Arc<ErrorInner>);

#[derive(Clone)]
struct ErrorInner {
    kind: ErrorKind,
    code: u32,
    message: String,
    transport: Option<ringway::Error>,
    /// The error ended a call that this process made as a client. If a handler returns such an error,
    /// its kind does not describe the call being served; see [`Error::to_header`].
    is_from_outgoing_call: bool,
    /// The call ended before the connection had taken it.
    is_unsent: bool,
}

macro_rules! status_constructors {
    ($($(#[$doc:meta])* $name:ident => $kind:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(message: impl fmt::Display) -> Self {
            Self::new(ErrorKind::$kind, message)
        }
    )*};
}

impl Error {
    /// The error with which a handler refuses a call. The caller gets `code` and `message` unchanged,
    /// unless the message is truncated to fit the connection's maximum.
    pub fn application(code: u32, message: impl fmt::Display) -> Self {
        Self(Arc::new(ErrorInner { code, ..ErrorInner::new(ErrorKind::Application, message) }))
    }

    /// What a handler returns for a method that it does not have, before the call has had any effect.
    pub fn unknown_method(method: u16) -> Self {
        Self::new(ErrorKind::UnknownMethod, format_args!("the server has no method {method}"))
    }

    status_constructors! {
        /// A handler's [`Overloaded`](ErrorKind::Overloaded). Return it only if the call has had no effect.
        overloaded => Overloaded,
        /// A handler's [`Unavailable`](ErrorKind::Unavailable).
        unavailable => Unavailable,
        /// A handler's [`Unauthenticated`](ErrorKind::Unauthenticated).
        unauthenticated => Unauthenticated,
        /// A handler's [`PermissionDenied`](ErrorKind::PermissionDenied).
        permission_denied => PermissionDenied,
        /// A handler's [`NotFound`](ErrorKind::NotFound).
        not_found => NotFound,
        /// A handler's [`InvalidArgument`](ErrorKind::InvalidArgument).
        invalid_argument => InvalidArgument,
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(ErrorInner::new(kind, message)))
    }

    #[cold]
    pub(crate) fn from_outgoing_call(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(ErrorInner { is_from_outgoing_call: true, ..ErrorInner::new(kind, message) }))
    }

    pub(crate) fn deadline() -> Self {
        Self::new(ErrorKind::DeadlineExceeded, "the call's time ran out")
    }

    #[cold]
    pub(crate) fn full() -> Self {
        Self::new(ErrorKind::Full, "the stream has no credit until the peer takes more items")
    }

    /// This error, as that of a call which the connection never took.
    #[cold]
    pub(crate) fn unsent(&self) -> Self {
        Self(Arc::new(ErrorInner { is_unsent: true, ..(*self.0).clone() }))
    }

    /// This error with another kind and text, and the same [`transport`](Self::transport).
    #[cold]
    pub(crate) fn reworded(&self, kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(ErrorInner { kind, message: message.to_string(), ..(*self.0).clone() }))
    }

    /// The error of a failed attempt to connect. If the server's hook refused, it is the hook's error.
    #[cold]
    pub(crate) fn from_connect(error: ringway::Error) -> Self {
        let reason = error.rejection().unwrap_or_default();
        let Ok(header @ Header { kind: Kind::Failure, .. }) = Header::parse(reason) else {
            return error.into();
        };
        let refusal = Self::from_wire(header, &reason[HEADER_LEN..]);
        Self(Arc::new(ErrorInner { transport: Some(error), ..Arc::unwrap_or_clone(refusal.0) }))
    }

    /// Converts the error of some middleware. `make` tells whether that is around a client or around this server.
    #[cold]
    pub(crate) fn from_boxed(error: BoxError, make: fn(ErrorKind, BoxError) -> Self) -> Self {
        match error.downcast() {
            Ok(ours) => *ours,
            Err(other) => make(kind_of_middleware_error(&*other), other),
        }
    }

    /// Whether the handler may have run. If not, the call can safely be made again, whatever it does. A handler that
    /// itself returns [`overloaded`](Self::overloaded) or [`unknown_method`](Self::unknown_method) says that it did not.
    pub fn may_have_run(&self) -> bool {
        use ErrorKind::{Incompatible, Overloaded, ShuttingDown, UnknownMethod};
        !self.0.is_unsent
            && !matches!(self.kind(), Overloaded | UnknownMethod | ShuttingDown | Incompatible)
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

    /// The error of this end's connection, if that is the cause. An orderly close has none.
    pub fn transport(&self) -> Option<&ringway::Error> {
        self.0.transport.as_ref()
    }

    /// The header of the failure message that reports this error for call `id`.
    ///
    /// The error of a call that the handler itself made is reported as `Internal`: its `UnknownMethod`,
    /// say, is not true of the call being served. Only an application's error passes through.
    pub(crate) fn to_header(&self, id: u64) -> Header {
        let keeps_kind = !self.0.is_from_outgoing_call || self.kind() == ErrorKind::Application;
        let kind = if keeps_kind { self.kind() } else { ErrorKind::Internal };
        let index_of = |kind| STATUSES.iter().position(|&status| status == kind);
        let index =
            index_of(kind).or(index_of(ErrorKind::Internal)).expect("`Internal` is a status");
        let code = index as u16 + 1;
        Header { kind: Kind::Failure, code, detail: self.0.code, id }
    }

    /// Decodes a failure message. An unknown status, as from a later version, becomes
    /// [`ErrorKind::Internal`].
    #[cold]
    pub(crate) fn from_wire(header: Header, text: &[u8]) -> Self {
        let kind = STATUSES.get(usize::from(header.code).wrapping_sub(1));
        let kind = kind.copied().unwrap_or(ErrorKind::Internal);
        let inner = ErrorInner::new(kind, String::from_utf8_lossy(text));
        Self(Arc::new(ErrorInner { code: header.detail, is_from_outgoing_call: true, ..inner }))
    }
}

#[cfg_attr(not(feature = "tokio"), expect(unused_variables))]
fn kind_of_middleware_error(error: &(dyn std::error::Error + 'static)) -> ErrorKind {
    #[cfg(feature = "tokio")]
    if error.is::<tower::timeout::error::Elapsed>() {
        return ErrorKind::DeadlineExceeded;
    } else if error.is::<tower::load_shed::error::Overloaded>() {
        return ErrorKind::Overloaded;
    }
    ErrorKind::Application
}

impl ErrorInner {
    fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            code: 0,
            message: message.to_string(),
            transport: None,
            is_from_outgoing_call: false,
            is_unsent: false,
        }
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
        let inner = ErrorInner::new(kind, &error);
        Self(Arc::new(ErrorInner { transport: Some(error), ..inner }))
    }
}

impl<T> From<ringway::Returned<T>> for Error {
    fn from(returned: ringway::Returned<T>) -> Self {
        ringway::Error::from(returned).into()
    }
}

/// Unboxes an `Error` that middleware around a client has boxed. With the `tokio` feature, the errors of tower's timeout and
/// load-shed layers become `DeadlineExceeded` and `Overloaded`. Any other is an application's, with code 0.
impl From<BoxError> for Error {
    #[cold]
    fn from(error: BoxError) -> Self {
        Self::from_boxed(error, Self::from_outgoing_call)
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
        let released = [Application, UnknownMethod, DeadlineExceeded, Codec, TooLarge, Internal];
        let refusals = [Overloaded, Unavailable, Unauthenticated, PermissionDenied, NotFound];
        let kinds = released.into_iter().chain(refusals).chain([InvalidArgument, Cancelled]);
        for (kind, status) in kinds.zip(1..) {
            let header = Error::new(kind, "").to_header(0);
            assert_eq!((header.code, Error::from_wire(header, b"").kind()), (status, kind));
        }
        for code in [0, 14, u16::MAX] {
            let header = Header { code, ..Header::new(Kind::Failure, 0) };
            assert_eq!(Error::from_wire(header, b"\xff").kind(), Internal);
        }
    }

    #[test]
    fn a_nested_calls_failure_is_not_passed_off_as_the_outer_calls() {
        let relay = |error: Error| Error::from_wire(error.to_header(0), b"");
        assert_eq!(relay(relay(Error::unknown_method(1))).kind(), ErrorKind::Internal);
        assert_eq!(relay(Error::new(ErrorKind::ShuttingDown, "")).kind(), ErrorKind::Internal);
        let shed = Error::from(BoxError::from(tower::load_shed::error::Overloaded::new()));
        assert_eq!((shed.kind(), relay(shed).kind()), (ErrorKind::Overloaded, ErrorKind::Internal));
        assert_eq!(relay(relay(Error::application(7, "no"))).code(), Some(7));
    }
}
