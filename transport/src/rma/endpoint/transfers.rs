//! An endpoint's calls that start transfers, and all that is checked before one starts.

use std::time::Duration;

use super::{Endpoint, no_room};
use crate::conn::Interest;
use crate::error::{Error, Result};
use crate::rma::engine::{Engine, NewTransfer, Remote};
use crate::rma::region::{Access, Region};
use crate::rma::transfer::Transfer;
use crate::sys::region::{HoldKind, Layout};
use crate::sys::verbs::memory::RegionAccess;
use crate::timeout::Timeout;

impl Endpoint {
    /// Starts to copy the bytes at `there` in the peer's region to those at `here` in `region`, which are held
    /// until the transfer has completed.
    ///
    /// It blocks while 1,024 transfers are in flight. If there is room at once, it also does as much of the work as
    /// needs no wait, which on shared memory is the whole copy. On RDMA the first use of a region locks all of it
    /// in memory.
    ///
    /// # Errors
    /// Nothing has been written, and all but the last leave the endpoint working.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the layouts differ in length, leave the grant or the
    ///   region, or name a byte of the destination twice, or if `remote` is another endpoint's.
    /// - [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if the grant has been revoked, or the
    ///   destination is read-only.
    /// - [`InUse`](crate::ErrorKind::InUse) if a guard or another transfer is [in the way](Region) at `here`.
    /// - [`LockedMemory`](crate::ErrorKind::LockedMemory) if `region` is over `ulimit -l`.
    /// - [`Closed`](crate::ErrorKind::Closed) if the peer has closed, or whatever has ended the connection.
    pub fn read(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
    ) -> Result<Transfer> {
        self.start(remote, there, region, here, HoldKind::Destination, Timeout::Never)
    }

    /// Like [`read`](Self::read), but never blocks. It leaves all but the first megabytes to the endpoint's
    /// thread, or to a wait for the transfer.
    ///
    /// # Errors
    /// As for `read`, and [`Full`](crate::ErrorKind::Full).
    pub fn try_read(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
    ) -> Result<Transfer> {
        self.start(remote, there, region, here, HoldKind::Destination, Timeout::Zero)
    }

    /// Like [`read`](Self::read), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `read`, and [`TimedOut`](crate::ErrorKind::TimedOut), after which nothing has started.
    pub fn read_timeout(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
        timeout: Duration,
    ) -> Result<Transfer> {
        self.start(remote, there, region, here, HoldKind::Destination, Timeout::After(timeout))
    }

    /// Like [`read`](Self::read) in the other direction: from `here` to `there`. Tell the peer by a
    /// [notice](Self::notify), which may be sent at once. On RDMA only that, or a revocation, makes sure that the
    /// peer's processors see the bytes: a completed write has just reached the peer's card.
    ///
    /// # Errors
    /// As for `read`.
    pub fn write(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
    ) -> Result<Transfer> {
        self.start(remote, there, region, here, HoldKind::Source, Timeout::Never)
    }

    /// Like [`write`](Self::write), but never blocks. It leaves all but the first megabytes to the endpoint's
    /// thread, or to a wait for the transfer.
    ///
    /// # Errors
    /// As for `write`, and [`Full`](crate::ErrorKind::Full).
    pub fn try_write(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
    ) -> Result<Transfer> {
        self.start(remote, there, region, here, HoldKind::Source, Timeout::Zero)
    }

    /// Like [`write`](Self::write), but blocks for at most `timeout`.
    ///
    /// # Errors
    /// As for `write`, and [`TimedOut`](crate::ErrorKind::TimedOut), after which nothing has started.
    pub fn write_timeout(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
        timeout: Duration,
    ) -> Result<Transfer> {
        self.start(remote, there, region, here, HoldKind::Source, Timeout::After(timeout))
    }

    /// `kind` is the hold of the local bytes.
    fn start(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
        kind: HoldKind,
        mut timeout: Timeout,
    ) -> Result<Transfer> {
        self.shared.fork_generation.check()?;
        there.check()?;
        region.memory().check(here, kind)?;
        if there.len() != here.len() {
            return Err(Error::invalid(format_args!(
                "the layouts differ in length: {} bytes at the peer and {} here",
                there.len(),
                here.len()
            )));
        }
        if kind == HoldKind::Source {
            remote.check(there, Access::ReadWrite)?;
            there.check_disjoint()?;
        } else {
            remote.check(there, Access::Read)?;
        }
        let mr = self.register(region, RegionAccess::Local)?;
        let transfer = NewTransfer { remote, there, region, here, kind, mr };

        let start = |engine: &mut Engine| engine.start(&transfer);
        let mut number = None;
        if timeout != Timeout::Zero {
            // This thread issues as much as needs no wait, and wakes no other for it.
            number = self.shared.call_and_drive(&mut timeout, start, |engine, number| {
                number.is_some_and(|number| engine.is_issuing(number))
            })?;
        }
        if number.is_none() {
            number = self.shared.wait(&mut timeout, Interest::WRITABLE, start)?;
        }
        let number = number.ok_or_else(|| no_room(timeout))?;
        Ok(Transfer { shared: self.shared.clone(), number })
    }
}
