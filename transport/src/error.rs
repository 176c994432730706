//! The one error type. Its text names the peer, the limit and the remedy.

use std::sync::Arc;
use std::{fmt, io};

/// A result whose error is Ringway's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to act on. [`Error`]'s text has the details. The numbers never change,
/// and 0 is none of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
// The kind fills a whole word. With a narrower one, the compiler moves a `Result` that holds a
// length byte by byte, on the hot path.
#[repr(u64)]
pub enum ErrorKind {
    /// An address, a setting or an argument is not valid.
    InvalidInput = 1,
    /// This machine lacks what the address needs: a library, a device, a port or a RoCE version.
    Unavailable = 2,
    /// Someone else holds the address or the resource.
    InUse = 3,
    /// This user may not do that, or the peer is another user.
    PermissionDenied = 4,
    /// The host name does not resolve, or no path leads to the peer.
    Unreachable = 5,
    /// Nobody listens at the address, or the listener could not take the connection.
    Refused = 6,
    /// The listener's application declined the connection. See [`Error::rejection`].
    Rejected = 7,
    /// The peer is not Ringway, or speaks another version.
    Incompatible = 8,
    /// A `try_` call would have had to wait for room. Nothing was sent.
    Full = 9,
    /// The time ran out. Nothing was sent or consumed.
    TimedOut = 10,
    /// The message, the header or the user data is over its limit. The connection goes on working.
    TooLarge = 11,
    /// The pool is at its limit. A call that blocks has waited for the buffers in flight; after a `try_`
    /// call they may still come back.
    PoolExhausted = 12,
    /// The buffer is not from this connection's pool.
    ForeignBuffer = 13,
    /// The locked-memory limit (`ulimit -l`) is reached.
    LockedMemory = 14,
    /// The process or the device is out of file descriptors, memory or queues.
    ResourceLimit = 15,
    /// No more messages can be sent: the peer has closed or dropped its receiver, this end has finished,
    /// or its reactor is shutting down.
    Closed = 16,
    /// The peer crashed or aborted, or the link to it is dead.
    PeerLost = 17,
    /// This end aborted the connection.
    Aborted = 18,
    /// The peer broke the protocol.
    Protocol = 19,
    /// The RDMA device was removed.
    DeviceRemoved = 20,
    /// The connection was closed before the peer had all that was sent.
    Undelivered = 21,
    /// The handle was made before a `fork`, and belongs to the parent.
    Forked = 22,
    /// Any other failure of the system.
    Other = 23,
    /// An [`Interrupter`](crate::Interrupter) ended the call's wait. Nothing was sent or consumed, and the
    /// connection goes on working. As an [`io::Error`] its kind is `Other`, since `read_exact`, `write_all` and
    /// their like would repeat a call that gives [`io::ErrorKind::Interrupted`].
    Interrupted = 24,
    /// A publisher of `ringway-pubsub` has ended this subscription. The text says why.
    Evicted = 25,
}

/// Any failure of Ringway. Match on [`kind`](Self::kind), and show the text to people.
///
/// It is cheap to clone, and converts to [`io::Error`] and back without loss. Any other `io::Error`
/// converts to the nearest kind.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    /// `None` in the constants, such as `FULL`: a polling loop gets these errors often, so they
    /// must not allocate.
    detail: Option<Arc<ErrorDetail>>,
}

#[derive(Clone, Default)]
struct ErrorDetail {
    text: String,
    os_error: Option<i32>,
    /// What the peer gave with a rejection or an abort.
    reason: Option<Vec<u8>>,
}

impl Error {
    pub(crate) const FULL: Self = Self { kind: ErrorKind::Full, detail: None };
    pub(crate) const IN_USE: Self = Self { kind: ErrorKind::InUse, detail: None };
    pub(crate) const INTERRUPTED: Self = Self { kind: ErrorKind::Interrupted, detail: None };
    pub(crate) const TIMED_OUT: Self = Self { kind: ErrorKind::TimedOut, detail: None };

    /// An error of a layer that is built on Ringway, whose callers then handle one error type.
    #[cold]
    pub fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self::with_detail(kind, ErrorDetail { text: text.to_string(), ..ErrorDetail::default() })
    }

    fn with_detail(kind: ErrorKind, detail: ErrorDetail) -> Self {
        Self { kind, detail: Some(Arc::new(detail)) }
    }

    /// A failed system call or verb. `action` completes "cannot ...".
    #[cold]
    pub(crate) fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let (kind, remedy) = match cause.raw_os_error().unwrap_or(0) {
            libc::EMFILE | libc::ETOOMANYREFS => (ErrorKind::ResourceLimit, fd_limit_remedy()),
            libc::ENFILE => (ErrorKind::ResourceLimit, "; raise the sysctl fs.file-max".into()),
            libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC => (ErrorKind::ResourceLimit, "".into()),
            libc::EACCES | libc::EPERM => (ErrorKind::PermissionDenied, "".into()),
            libc::EADDRINUSE => (ErrorKind::InUse, "".into()),
            libc::EADDRNOTAVAIL | libc::ENODEV | libc::EAFNOSUPPORT => {
                (ErrorKind::Unavailable, "".into())
            }
            libc::ECONNREFUSED => (ErrorKind::Refused, "; nobody listens there".into()),
            libc::ENETUNREACH | libc::EHOSTUNREACH => (ErrorKind::Unreachable, "".into()),
            libc::ETIMEDOUT => (ErrorKind::TimedOut, "".into()),
            _ => (ErrorKind::Other, "".into()),
        };
        let text = format!("cannot {action}: {cause}{remedy}");
        Self::with_detail(kind, ErrorDetail { text, os_error: cause.raw_os_error(), reason: None })
    }

    pub(crate) fn invalid(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    /// The peer broke the protocol. `what` completes "the peer sent ...".
    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, format_args!("protocol error: the peer sent {what}"))
    }

    /// The client's error when the listener's application rejects it with `reason`.
    pub(crate) fn rejected(reason: &[u8]) -> Self {
        let text = match reason {
            [] => "the listener rejected the connection".into(),
            _ => format!("the listener rejected the connection: {}", reason.escape_ascii()),
        };
        let reason = Some(reason.to_vec());
        Self::with_detail(ErrorKind::Rejected, ErrorDetail { text, os_error: None, reason })
    }

    /// The error when the peer has aborted with `reason`.
    pub(crate) fn peer_aborted(reason: &[u8]) -> Self {
        let text = format!("the peer aborted the connection: {}", reason.escape_ascii());
        let reason = Some(reason.to_vec());
        Self::with_detail(ErrorKind::PeerLost, ErrorDetail { text, os_error: None, reason })
    }

    /// The same error, with `subject`, such as the peer's address, in front of its text.
    pub(crate) fn with_subject(self, subject: impl fmt::Display) -> Self {
        let text = format!("{subject}: {self}");
        self.with_text(self.kind, text)
    }

    /// The same error with another `kind`, and with `advice` after its text.
    pub(crate) fn with_advice(self, kind: ErrorKind, advice: impl fmt::Display) -> Self {
        self.with_text(kind, format!("{self}; {advice}"))
    }

    /// Replaces the kind and the text, and keeps the `errno` and the reason.
    fn with_text(&self, kind: ErrorKind, text: String) -> Self {
        Self::with_detail(
            kind,
            ErrorDetail { text, ..self.detail.as_deref().cloned().unwrap_or_default() },
        )
    }

    /// What went wrong.
    #[inline]
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The listener's reason, byte for byte, if the kind is [`ErrorKind::Rejected`].
    pub fn rejection(&self) -> Option<&[u8]> {
        self.reason().filter(|_| self.kind != ErrorKind::PeerLost)
    }

    /// The reason that the peer gave to [`abort_with`](crate::Connection::abort_with), byte for byte, if it has
    /// arrived. The kind is then [`ErrorKind::PeerLost`].
    pub fn abort_reason(&self) -> Option<&[u8]> {
        self.reason().filter(|_| self.kind == ErrorKind::PeerLost)
    }

    fn reason(&self) -> Option<&[u8]> {
        self.detail.as_ref()?.reason.as_deref()
    }

    /// The `errno` behind the error, if there is one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.detail.as_ref()?.os_error
    }
}

fn fd_limit_remedy() -> String {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let limit = limit.map_or("unlimited".into(), |limit| limit.to_string());
    format!("; the limit on open descriptors is {limit}, raise it with `ulimit -n`")
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (&self.detail, self.kind) {
            (Some(detail), _) => &detail.text,
            (None, ErrorKind::Full) => "there is no room until the peer has read more",
            (None, ErrorKind::InUse) => {
                "the buffer is still in flight, or another view of it is held"
            }
            (None, ErrorKind::Interrupted) => "the call was interrupted",
            (None, _) => "the time ran out",
        })
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind {
            ErrorKind::InvalidInput | ErrorKind::TooLarge | ErrorKind::ForeignBuffer => {
                Io::InvalidInput
            }
            ErrorKind::Unavailable => Io::AddrNotAvailable,
            ErrorKind::InUse => Io::AddrInUse,
            ErrorKind::PermissionDenied => Io::PermissionDenied,
            ErrorKind::Unreachable => Io::HostUnreachable,
            ErrorKind::Refused | ErrorKind::Rejected => Io::ConnectionRefused,
            ErrorKind::Incompatible | ErrorKind::Protocol => Io::InvalidData,
            ErrorKind::Full => Io::WouldBlock,
            ErrorKind::TimedOut | ErrorKind::Undelivered => Io::TimedOut,
            ErrorKind::PoolExhausted | ErrorKind::LockedMemory | ErrorKind::ResourceLimit => {
                Io::OutOfMemory
            }
            ErrorKind::Closed => Io::BrokenPipe,
            ErrorKind::PeerLost | ErrorKind::Evicted => Io::ConnectionReset,
            ErrorKind::Aborted => Io::ConnectionAborted,
            ErrorKind::DeviceRemoved => Io::NetworkDown,
            ErrorKind::Forked | ErrorKind::Other | ErrorKind::Interrupted => Io::Other,
        };
        Self::new(kind, error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error: io::Error| {
            use io::ErrorKind as Io;
            let text = error.to_string();
            let os_error = error.raw_os_error();
            let kind = match error.kind() {
                Io::InvalidInput => ErrorKind::InvalidInput,
                Io::PermissionDenied => ErrorKind::PermissionDenied,
                Io::TimedOut => ErrorKind::TimedOut,
                Io::OutOfMemory => ErrorKind::ResourceLimit,
                _ => Self::os("", error).kind,
            };
            Self::with_detail(kind, ErrorDetail { text, os_error, reason: None })
        })
    }
}

/// An [`Error`] that gives the refused value back to the caller. `?` turns it into the bare error.
pub struct Returned<T> {
    error: Error,
    value: T,
}

impl<T> Returned<T> {
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self { error, value }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// Why the value was refused.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The error and the value.
    pub fn into_parts(self) -> (Error, T) {
        (self.error, self.value)
    }

    /// The value, untouched.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T> fmt::Display for Returned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Returned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Returned<T> {}

impl<T> From<Returned<T>> for Error {
    fn from(returned: Returned<T>) -> Self {
        returned.error
    }
}

impl<T> From<Returned<T>> for io::Error {
    fn from(returned: Returned<T>) -> Self {
        returned.error.into()
    }
}

/// Names the action that a failed system call belongs to.
pub(crate) trait ErrorContext<T> {
    /// `action` completes "cannot ...".
    fn cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> ErrorContext<T> for Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::os(action, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_io_error_gets_the_nearest_kind_and_keeps_its_text() {
        for (cause, kind) in [
            (io::Error::from_raw_os_error(libc::EMFILE), ErrorKind::ResourceLimit),
            (io::Error::new(io::ErrorKind::TimedOut, "late"), ErrorKind::TimedOut),
            (io::Error::other("odd"), ErrorKind::Other),
            (Error::rejected(b"no").into(), ErrorKind::Rejected),
        ] {
            let text = cause.to_string();
            let error = Error::from(cause);
            assert_eq!((error.kind(), error.to_string()), (kind, text));
        }
    }
}
