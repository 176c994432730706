//! [`Grant`]: the owner's handle on memory that its peer may use.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::shared::Shared;
use crate::conn::Interest;
use crate::error::{Error, Result};
use crate::timeout::Timeout;

/// Bytes that the peer may use until they are revoked, from [`Endpoint::grant`](super::Endpoint::grant).
///
/// Dropping it begins the revocation, and never blocks. However a grant ends, its bytes stay held until the
/// peer has acknowledged that, or can no longer reach them. On shared memory a stopped peer may be in the middle
/// of a copy, so there not even [`abort`](super::Endpoint::abort) frees them before that peer runs or dies.
#[must_use = "the grant is revoked when this is dropped"]
pub struct Grant {
    pub(crate) shared: Arc<Shared>,
    pub(super) id: u64,
    pub(super) name: String,
}

impl Grant {
    /// Revokes the grant, and blocks until its bytes are no longer held. The transfers that the peer has
    /// started complete first, and later ones fail. A peer that is lost or has closed is no error.
    ///
    /// The grant's name is free again as soon as this is called.
    ///
    /// # Errors
    /// [`Forked`](crate::ErrorKind::Forked).
    pub fn revoke(&self) -> Result<()> {
        self.revoke_within(Timeout::Never).map(drop)
    }

    /// Like [`revoke`](Self::revoke), but never blocks. Returns whether the revocation has completed.
    ///
    /// # Errors
    /// As for `revoke`.
    pub fn try_revoke(&self) -> Result<bool> {
        Ok(self.revoke_within(Timeout::Zero)?.is_some())
    }

    /// Like [`revoke`](Self::revoke), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `revoke`, and [`TimedOut`](crate::ErrorKind::TimedOut), after which the revocation goes on and
    /// the bytes are still held.
    pub fn revoke_timeout(&self, timeout: Duration) -> Result<()> {
        self.revoke_within(Timeout::After(timeout))?.ok_or(Error::TIMED_OUT)
    }

    fn revoke_within(&self, mut timeout: Timeout) -> Result<Option<()>> {
        self.shared.wait(&mut timeout, Interest::COMPLETED, |engine| {
            Ok(engine.revoke(self.id).then_some(()))
        })
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        // It fails only in a forked child, where the grant is the parent's.
        let _ = self.shared.call(|engine| Ok(engine.revoke(self.id)));
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grant").field(&self.name).finish()
    }
}
