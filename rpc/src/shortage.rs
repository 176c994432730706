//! Shortages that the transport reports without ending the connection.

use std::time::Duration;

use ringway::ErrorKind::{LockedMemory, PoolExhausted, ResourceLimit};

use crate::error::Error;
use crate::port::Port;

/// Nothing announces a free descriptor or free memory, so what lacked one is tried again after this
/// time. It is short beside a call's usual deadline, and long beside the attempt.
pub(crate) const RETRY: Duration = Duration::from_millis(10);

/// Whether a `try_` send was refused for memory that may come back.
pub(crate) fn lacks_memory(error: &ringway::Error) -> bool {
    matches!(error.kind(), PoolExhausted | LockedMemory)
}

/// Whether the receive that gave `error` has consumed nothing, and can be tried again. `out` is the
/// same connection's sending half, which repeats the error if the connection has ended with it.
#[cold]
pub(crate) fn can_retry_receive(error: &Error, out: &mut impl Port) -> bool {
    error.transport().is_some_and(|cause| cause.kind() == ResourceLimit)
        && !out.try_reserve(0).is_err_and(|cause| cause.kind() == ResourceLimit)
}
