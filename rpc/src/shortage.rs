//! Retrying after a shortage of file descriptors or memory, which does not end the connection.

use std::time::Duration;

use ringway::ErrorKind::ResourceLimit;

use crate::error::Error;
use crate::sink::MessageSink;

/// No event announces a free file descriptor or free memory, so an operation that lacked one is tried
/// again after this time. It is short compared with a usual deadline, and long compared with an attempt.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Whether the receive that returned `error` consumed nothing, and can be tried again. `sink` is the
/// sending half of the same connection.
#[cold]
pub(crate) fn can_retry_receive(error: &Error, sink: &mut impl MessageSink) -> bool {
    let is_shortage = |cause: &ringway::Error| cause.kind() == ResourceLimit;
    if !error.transport().is_some_and(is_shortage) {
        return false;
    }
    // If the shortage has ended the connection, the sending half returns the same error.
    let has_ended = sink.try_reserve(0).is_err_and(|cause| is_shortage(&cause));
    !has_ended
}
