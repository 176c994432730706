//! How the async server tells its connections that it is shutting down.

use std::time::Instant;

use tokio::sync::watch;

use super::wait::now;

/// The server's announcement that it is shutting down.
#[derive(Clone, Copy)]
pub(super) struct Shutdown {
    /// `None` if the grace time overflows an `Instant`.
    pub(super) grace_end: Option<Instant>,
}

/// Holds `None` until the server shuts down.
pub(super) type ShutdownReceiver = watch::Receiver<Option<Shutdown>>;

/// Waits until the server shuts down. A server that has been dropped gives no grace time.
pub(super) async fn wait_for_shutdown(mut shutdown_rx: ShutdownReceiver) -> Shutdown {
    match shutdown_rx.wait_for(Option::is_some).await.as_deref() {
        Ok(Some(shutdown)) => *shutdown,
        _ => Shutdown { grace_end: Some(now()) },
    }
}
