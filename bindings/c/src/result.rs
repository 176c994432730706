//! The one result enum, and its texts.

use std::ffi::{CStr, c_char};

use ringway::ErrorKind;
use ringway_result::*;

/// The outcome of a call. The numbers never change, and later releases may add to them.
// Those below 100 are the numbers of `ErrorKind`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ringway_result {
    /// Success.
    RINGWAY_OK = 0,
    /// An address, a setting or an argument is not valid.
    RINGWAY_INVALID_INPUT = 1,
    /// This machine, this build or this connection lacks what was asked for.
    RINGWAY_UNAVAILABLE = 2,
    /// Someone else holds the address, the buffer or the bytes.
    RINGWAY_IN_USE = 3,
    /// This user may not do that, or the peer's secret or certificate is not accepted.
    RINGWAY_PERMISSION_DENIED = 4,
    /// The host name does not resolve, or no path leads to the peer.
    RINGWAY_UNREACHABLE = 5,
    /// Nobody listens at the address, or the listener could not take the connection.
    RINGWAY_REFUSED = 6,
    /// The listener's application declined. See `ringway_last_error_rejection`.
    RINGWAY_REJECTED = 7,
    /// The peer is not Ringway, speaks another version, or lacks a required feature.
    RINGWAY_INCOMPATIBLE = 8,
    /// A call with `RINGWAY_NO_WAIT` would have had to wait.
    RINGWAY_WOULD_BLOCK = 9,
    /// The time ran out.
    RINGWAY_TIMED_OUT = 10,
    /// The data is over its limit, or too long for the buffer. The connection goes on working.
    RINGWAY_TOO_LARGE = 11,
    /// The pool is at its limit.
    RINGWAY_POOL_EXHAUSTED = 12,
    /// The buffer is not from this connection's pool.
    RINGWAY_FOREIGN_BUFFER = 13,
    /// The locked-memory limit (`ulimit -l`) is reached.
    RINGWAY_LOCKED_MEMORY = 14,
    /// The process or the device is out of file descriptors, memory or queues.
    RINGWAY_RESOURCE_LIMIT = 15,
    /// No more can be sent: the peer has closed, or this end has finished.
    RINGWAY_CLOSED = 16,
    /// The peer crashed or aborted, or the link is dead. See `ringway_last_error_abort_reason`.
    RINGWAY_PEER_LOST = 17,
    /// This end aborted the connection.
    RINGWAY_ABORTED = 18,
    /// The peer broke the protocol.
    RINGWAY_PROTOCOL = 19,
    /// The RDMA device was removed.
    RINGWAY_DEVICE_REMOVED = 20,
    /// The connection was closed before the peer had all that was sent.
    RINGWAY_UNDELIVERED = 21,
    /// The handle was made before a `fork`, and belongs to the parent.
    RINGWAY_FORKED = 22,
    /// Any other failure of the system.
    RINGWAY_OTHER = 23,
    /// A `ringway_interrupter` ended the wait. The connection goes on working.
    RINGWAY_INTERRUPTED = 24,
    /// The peer has finished in order, and everything has been received. This is no error.
    RINGWAY_FINISHED = 100,
    /// A bug in Ringway. Free the handles that the call was given, and make no other use of them.
    RINGWAY_PANIC = 101,
}

const TEXTS: &[(ringway_result, &CStr)] = &[
    (RINGWAY_OK, c"success"),
    (RINGWAY_INVALID_INPUT, c"invalid input"),
    (RINGWAY_UNAVAILABLE, c"not available"),
    (RINGWAY_IN_USE, c"in use"),
    (RINGWAY_PERMISSION_DENIED, c"permission denied"),
    (RINGWAY_UNREACHABLE, c"the peer is unreachable"),
    (RINGWAY_REFUSED, c"connection refused"),
    (RINGWAY_REJECTED, c"connection rejected"),
    (RINGWAY_INCOMPATIBLE, c"the peer is incompatible"),
    (RINGWAY_WOULD_BLOCK, c"the call would have to wait"),
    (RINGWAY_TIMED_OUT, c"the time ran out"),
    (RINGWAY_TOO_LARGE, c"too large"),
    (RINGWAY_POOL_EXHAUSTED, c"the pool is exhausted"),
    (RINGWAY_FOREIGN_BUFFER, c"the buffer is from another pool"),
    (RINGWAY_LOCKED_MEMORY, c"out of lockable memory"),
    (RINGWAY_RESOURCE_LIMIT, c"out of resources"),
    (RINGWAY_CLOSED, c"the connection is closed"),
    (RINGWAY_PEER_LOST, c"the peer is lost"),
    (RINGWAY_ABORTED, c"aborted by this end"),
    (RINGWAY_PROTOCOL, c"protocol error"),
    (RINGWAY_DEVICE_REMOVED, c"the device was removed"),
    (RINGWAY_UNDELIVERED, c"not everything was delivered"),
    (RINGWAY_FORKED, c"the handle belongs to the parent process"),
    (RINGWAY_OTHER, c"system error"),
    (RINGWAY_INTERRUPTED, c"interrupted"),
    (RINGWAY_FINISHED, c"the peer has finished"),
    (RINGWAY_PANIC, c"a bug in Ringway"),
];

fn find(number: u32) -> Option<(ringway_result, &'static CStr)> {
    TEXTS.iter().copied().find(|&(result, _)| result as u32 == number)
}

impl From<ErrorKind> for ringway_result {
    fn from(kind: ErrorKind) -> Self {
        find(kind as u32).map_or(RINGWAY_OTHER, |(result, _)| result)
    }
}

/// A few words for a `ringway_result`, which are never NULL and last for ever.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_result_text(result: u32) -> *const c_char {
    find(result).map_or(c"unknown result", |(_, text)| text).as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_error_has_the_result_of_its_name() {
        use ErrorKind::*;
        for kind in [
            InvalidInput,
            Unavailable,
            InUse,
            PermissionDenied,
            Unreachable,
            Refused,
            Rejected,
            Incompatible,
            TimedOut,
            TooLarge,
            PoolExhausted,
            ForeignBuffer,
            LockedMemory,
            ResourceLimit,
            Closed,
            PeerLost,
            Aborted,
            Protocol,
            DeviceRemoved,
            Undelivered,
            Forked,
            Other,
            Interrupted,
        ] {
            let result = format!("{:?}", ringway_result::from(kind)).replace('_', "");
            assert_eq!(result, format!("Ringway{kind:?}").to_uppercase());
        }
        assert_eq!(ringway_result::from(Full), RINGWAY_WOULD_BLOCK);
        assert_eq!(ringway_result::from(Evicted), RINGWAY_OTHER);
    }
}
