//! The runtime's timers and blocking threads, with Ringway's errors.

use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};

/// Cancels `call` and fails with `TimedOut` if it takes longer than `timeout`.
pub(super) async fn with_timeout<T>(
    timeout: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(timeout, call).await.unwrap_or(Err(Error::TIMED_OUT))
}

pub(super) async fn with_optional_timeout<T>(
    timeout: Option<Duration>,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    match timeout {
        Some(timeout) => with_timeout(timeout, call).await,
        None => call.await,
    }
}

/// Runs `call` on a blocking thread. Fails with `Other` if `call` panics or the runtime cancels it.
pub(super) async fn run_blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    match tokio::task::spawn_blocking(call).await {
        Ok(result) => result,
        Err(cause) => Err(Error::new(ErrorKind::Other, cause)),
    }
}
