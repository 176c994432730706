//! The async handles on a transfer and on a grant.

use std::time::Duration;

use super::wait::until;
use crate::error::Result;
use crate::rma;
use crate::tokio::runtime::with_timeout;

/// The async counterpart of [`rma::Transfer`]. Dropping it cancels nothing.
#[derive(Debug)]
#[must_use = "it goes on if this is dropped, but nothing then says that it has completed"]
pub struct Transfer(pub(super) rma::Transfer);

impl Transfer {
    /// Waits until the transfer has completed. If this is cancelled, the transfer goes on.
    ///
    /// # Errors
    /// As for the blocking [`wait`](rma::Transfer::wait).
    pub async fn wait(&self) -> Result<()> {
        until(&self.0.shared, || Ok(self.try_wait()?.then_some(()))).await
    }

    /// Like [`wait`](Self::wait), but never waits. Returns whether it has completed.
    ///
    /// # Errors
    /// As for `wait`.
    pub fn try_wait(&self) -> Result<bool> {
        self.0.try_wait()
    }

    /// Like [`wait`](Self::wait), but waits for at most `timeout`.
    ///
    /// # Errors
    /// As for the blocking [`wait_timeout`](rma::Transfer::wait_timeout).
    pub async fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        with_timeout(timeout, self.wait()).await
    }
}

/// The async counterpart of [`rma::Grant`]. Dropping it begins the revocation.
#[derive(Debug)]
#[must_use = "the grant is revoked when this is dropped"]
pub struct Grant(pub(super) rma::Grant);

impl Grant {
    /// Revokes the grant, and waits until its bytes are no longer held. If this is cancelled, the revocation
    /// may have begun, and then goes on.
    ///
    /// # Errors
    /// As for the blocking [`revoke`](rma::Grant::revoke).
    pub async fn revoke(&self) -> Result<()> {
        until(&self.0.shared, || Ok(self.try_revoke()?.then_some(()))).await
    }

    /// Like [`revoke`](Self::revoke), but never waits. Returns whether it has completed.
    ///
    /// # Errors
    /// As for `revoke`.
    pub fn try_revoke(&self) -> Result<bool> {
        self.0.try_revoke()
    }

    /// Like [`revoke`](Self::revoke), but waits for at most `timeout`.
    ///
    /// # Errors
    /// As for the blocking [`revoke_timeout`](rma::Grant::revoke_timeout).
    pub async fn revoke_timeout(&self, timeout: Duration) -> Result<()> {
        with_timeout(timeout, self.revoke()).await
    }
}
