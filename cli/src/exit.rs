//! How the command ends: one line on standard error, and a status that says what kind of failure
//! it was.
//!
//! Write results with `writeln!` and `?`, since `println!` panics on a closed pipe. Ctrl-C has no
//! handler: the process holds nothing that outlives it.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use ringway::ErrorKind;

use crate::text::escape;

pub(crate) const HELP: &str = "\
Exit status:
  0  success, or standard output was closed
  1  any other failure
  2  a bad argument, address or setting
  3  this machine cannot do it: no device, no permission, a limit, an address in use
  4  no connection: unreachable, refused, rejected, incompatible or timed out
  5  the connection was lost, or data was not delivered";

/// The statuses of [`HELP`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Success = 0,
    Failed = 1,
    Usage = 2,
    Unavailable = 3,
    NoConnection = 4,
    Lost = 5,
}

/// Why the command ends early. `?` makes one from the library's errors and from I/O errors.
#[derive(Debug)]
pub(crate) struct Failure {
    status: Status,
    /// The line for standard error. `None` if the reason has been printed already, or needs no words.
    text: Option<String>,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn new(status: Status, text: impl Display) -> Self {
        Self { status, text: Some(text.to_string()) }
    }

    pub(crate) fn silent(status: Status) -> Self {
        Self { status, text: None }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.text.as_deref().unwrap_or_default())
    }
}

impl From<ringway::Error> for Failure {
    fn from(error: ringway::Error) -> Self {
        use ErrorKind::*;
        let status = match error.kind() {
            InvalidInput | TooLarge => Status::Usage,
            Unavailable | InUse | PermissionDenied => Status::Unavailable,
            LockedMemory | ResourceLimit | PoolExhausted => Status::Unavailable,
            Unreachable | Refused | Rejected | Incompatible | TimedOut => Status::NoConnection,
            Closed | PeerLost | Aborted | Evicted => Status::Lost,
            Protocol | DeviceRemoved | Undelivered => Status::Lost,
            _ => Status::Failed,
        };
        Self::new(status, error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        // Check for the library's errors first. A peer that closes is a broken pipe too, but only a
        // closed standard output counts as success.
        match error.downcast::<ringway::Error>() {
            Ok(error) => error.into(),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                Self::silent(Status::Success)
            }
            Err(error) => Self::new(Status::Failed, error),
        }
    }
}

/// Flushes standard output, prints any failure, and gives the exit status.
pub(crate) fn finish(result: Result) -> ExitCode {
    let Err(failure) = result.and_then(|()| Ok(io::stdout().flush()?)) else {
        return ExitCode::SUCCESS;
    };
    if let Some(text) = failure.text {
        // With standard error closed there is nobody to tell.
        let _ = writeln!(io::stderr(), "ringway: {}", escape(text));
    }
    ExitCode::from(failure.status as u8)
}
