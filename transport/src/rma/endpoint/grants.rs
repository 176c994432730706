//! An endpoint's calls that make grants, and that find the peer's.

use std::time::Duration;

use super::Endpoint;
use crate::conn::Interest;
use crate::error::{Error, ErrorKind, Result};
use crate::rma::engine::{NewGrant, Remote};
use crate::rma::grant::Grant;
use crate::rma::region::{Access, Region};
use crate::sys::region::{HoldKind, Layout};
use crate::sys::verbs::memory::RegionAccess;
use crate::timeout::Timeout;
use crate::wire::one_sided::{MAX_GRANTED_RANGES, MAX_NAME_LEN};

impl Endpoint {
    /// Lets the peer use some bytes of `region`, which it finds under `name`. The bytes are a range or a
    /// [`Layout`], and are held until the grant has been revoked. It never waits for the peer.
    ///
    /// On RDMA the first grant of a region locks all of it in memory. A further one is a single message, so one
    /// for each request is cheap. **A grant may [trust](crate::rma#trust) the peer with the whole region.**
    ///
    /// # Errors
    /// All but the last leave the endpoint working.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the bytes leave the region.
    /// - [`InUse`](ErrorKind::InUse) if a guard holds any of them, or another grant has the name.
    /// - [`PermissionDenied`](ErrorKind::PermissionDenied) for a writable grant of a read-only region, or on RDMA
    ///   with [`RdmaMode::SendReceive`](crate::RdmaMode::SendReceive) or
    ///   [`Config::untrusted`](crate::Config::untrusted).
    /// - [`TooLarge`](ErrorKind::TooLarge) for a name of over 255 bytes, or over 1,048,576 pages or ranges.
    /// - [`ResourceLimit`](ErrorKind::ResourceLimit) if all grants together would have more than that, or be more
    ///   than 65,536, or if a few hundred new regions wait for a shared-memory peer that is not running.
    /// - [`LockedMemory`](ErrorKind::LockedMemory) if the region is over `ulimit -l`.
    /// - [`Closed`](ErrorKind::Closed) if the peer has closed, or whatever has ended the connection.
    pub fn grant(
        &self,
        name: &str,
        region: &Region,
        bytes: impl Into<Layout>,
        access: Access,
    ) -> Result<Grant> {
        let layout = bytes.into();
        check_name(name)?;
        if layout.count() > MAX_GRANTED_RANGES {
            let text = format!(
                "a grant of {} pages or ranges is over the limit of {MAX_GRANTED_RANGES}; grant one wider \
                 range",
                layout.count()
            );
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        self.shared.fork_generation.check()?;
        let region_access = self.check_access(access)?;
        let kind = if access == Access::Read { HoldKind::ReadGrant } else { HoldKind::WriteGrant };
        let hold = region.memory().hold(layout, kind)?;
        let mr = self.register(region, region_access)?;
        let grant = NewGrant { name: name.to_owned(), access, hold, mr, region: region.clone() };
        let id = self.shared.call(|engine| engine.grant(grant))?;
        Ok(Grant { shared: self.shared.clone(), id, name: name.to_owned() })
    }

    /// What a device must allow for `access`, if this endpoint may grant that.
    pub(super) fn check_access(&self, access: Access) -> Result<RegionAccess> {
        match (access, self.forbids_remote_writes) {
            (Access::Read, _) => Ok(RegionAccess::PeerReads),
            (Access::ReadWrite, None) => Ok(RegionAccess::PeerReadsAndWrites),
            (Access::ReadWrite, Some(reason)) => {
                let text = format!("{reason}; have the peer grant its bytes, and read them");
                Err(Error::new(ErrorKind::PermissionDenied, text))
            }
        }
    }

    /// Blocks until the peer has a grant called `name`. One that was made before a notice is here by the time
    /// that the notice is, unless it has been revoked.
    ///
    /// # Errors
    /// [`Closed`](ErrorKind::Closed) if the peer has closed, or whatever has ended the connection. On shared
    /// memory [`ResourceLimit`](ErrorKind::ResourceLimit) if the region cannot be mapped, and a later call may
    /// work.
    pub fn remote(&self, name: &str) -> Result<Remote> {
        self.remote_within(name, Timeout::Never)?.ok_or(Error::TIMED_OUT)
    }

    /// Like [`remote`](Self::remote), but never blocks.
    ///
    /// # Errors
    /// As for `remote`.
    pub fn try_remote(&self, name: &str) -> Result<Option<Remote>> {
        self.remote_within(name, Timeout::Zero)
    }

    /// Like [`remote`](Self::remote), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `remote`, and [`TimedOut`](ErrorKind::TimedOut).
    pub fn remote_timeout(&self, name: &str, timeout: Duration) -> Result<Remote> {
        self.remote_within(name, Timeout::After(timeout))?.ok_or(Error::TIMED_OUT)
    }

    fn remote_within(&self, name: &str, mut timeout: Timeout) -> Result<Option<Remote>> {
        check_name(name)?;
        self.shared.wait(&mut timeout, Interest::COMPLETED, |engine| engine.remote(name))
    }
}

fn check_name(name: &str) -> Result<()> {
    if name.len() <= MAX_NAME_LEN {
        return Ok(());
    }
    let text =
        format!("a grant's name of {} bytes is over the limit of {MAX_NAME_LEN}", name.len());
    Err(Error::new(ErrorKind::TooLarge, text))
}
