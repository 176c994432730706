//! The engine's side of the application's calls. One that has to wait returns `None`, and changes nothing.

use std::sync::Arc;

use super::{Engine, NewGrant, NewTransfer, Phase, Remote};
use crate::conn::{Interest, TryRecv};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::region::PeerRegion;
use crate::wire::one_sided::{Path, Record};

/// More than the records of all the grants that there may be. Only a peer that acknowledges what it has not read
/// gets the outbox so long.
const MAX_UNREAD_BYTES: usize = 64 << 20;

impl Engine {
    /// Returns the grant's id.
    pub(in crate::rma) fn grant(&mut self, grant: NewGrant) -> Result<u64> {
        self.check_open()?;
        self.grants.check_room(&grant)?;
        let link = self.open_link()?;
        if link.outbox.len() > MAX_UNREAD_BYTES {
            let text = "the peer has not read the grants that were made before";
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        let path = link.direct.export(&grant.region, grant.access, grant.mr.as_ref())?;
        let record = self.grants.insert(grant, path);
        let id = record.id;
        self.send(&Record::Grant(record));
        Ok(id)
    }

    /// Begins the revocation of a grant, unless it has begun. Returns whether it has completed.
    pub(in crate::rma) fn revoke(&mut self, id: u64) -> bool {
        // After our `Close` the peer's own will acknowledge all grants.
        if self.grants.begin_revocation(id) && !self.has_sent_close {
            self.send(&Record::Revoke { grant: id });
        }
        !self.grants.contains(id)
    }

    fn send(&mut self, record: &Record) {
        if let Phase::Connected(link) = &mut self.phase {
            link.outbox.push(record);
            self.write_output();
        }
    }

    pub(in crate::rma) fn remote(&mut self, name: &str) -> Result<Option<Remote>> {
        let Some((remote, path)) = self.open_link()?.remotes.find(name) else { return Ok(None) };
        self.map(path, remote.layout().end())?;
        Ok(Some(remote))
    }

    /// As `Direct::map`. Any error but a shortage ends the connection.
    fn map(&mut self, path: Path, len: usize) -> Result<Option<Arc<PeerRegion>>> {
        match self.open_link()?.direct.map(path, len) {
            Err(error) if error.kind() != ErrorKind::ResourceLimit => {
                self.fail(error);
                self.check_open().map(|()| None)
            }
            mapped => mapped,
        }
    }

    /// Starts a transfer, and returns its number.
    pub(in crate::rma) fn start(&mut self, transfer: &NewTransfer<'_>) -> Result<Option<u64>> {
        let path = self.open_link()?.remotes.path_of(transfer.remote)?;
        self.is_transfer_refused = !self.transfers.has_room();
        if self.is_transfer_refused {
            return Ok(None);
        }
        let mapped = self.map(path, transfer.remote.layout().end())?;
        let number = self.transfers.push(transfer, path, mapped)?;
        self.open_link()?.remotes.begin_transfer(transfer.remote);
        self.write_output();
        Ok(Some(number))
    }

    /// Whether some of that transfer has yet to be copied, posted or queued.
    pub(in crate::rma) fn is_issuing(&self, number: u64) -> bool {
        self.error.is_none() && self.transfers.is_issuing(number)
    }

    /// `Some` or an error once the transfer holds nothing any more.
    pub(in crate::rma) fn transfer_outcome(&self, number: u64) -> Result<Option<()>> {
        match self.transfers.has_succeeded(number) {
            None => Ok(None),
            Some(true) => Ok(Some(())),
            Some(false) => Err(self.error.clone().expect("only a failure fails a transfer")),
        }
    }

    pub(in crate::rma) fn notify(&mut self, notice: &[u8]) -> Result<Option<()>> {
        self.check_open()?;
        if !self.notices.push_outgoing(notice, self.transfers.next_number())? {
            return Ok(None);
        }
        self.write_output();
        Ok(Some(()))
    }

    pub(in crate::rma) fn recv_notice(&mut self) -> Result<TryRecv<Vec<u8>>> {
        let Some(notice) = self.notices.pop_incoming() else {
            return match &self.error {
                _ if self.has_peer_closed => Ok(TryRecv::Closed),
                Some(error) => Err(error.clone()),
                None => Ok(TryRecv::Empty),
            };
        };
        if self.notices.is_credit_due() {
            self.write_output();
        }
        Ok(TryRecv::Message(notice))
    }

    /// What is ready, except for new completions.
    pub(in crate::rma) fn readiness(&self) -> Interest {
        let is_over = self.error.is_some() || self.has_peer_closed;
        let all = Interest::READABLE | Interest::WRITABLE | Interest::COMPLETED;
        let can_start = self.transfers.has_room();
        let is_writable = match self.notices.refused {
            Some(cost) => {
                self.notices.has_room_for(cost) || (self.is_transfer_refused && can_start)
            }
            None => can_start,
        };
        all.select_if(Interest::READABLE, || is_over || self.notices.has_incoming())
            | all.select_if(Interest::WRITABLE, || is_over || is_writable)
            | all.select_if(Interest::COMPLETED, || self.has_ended())
    }

    /// `Interest::WRITABLE` has been reported. Forgets the refused calls that would now succeed, so that one
    /// which is never repeated does not keep it ready.
    pub(in crate::rma) fn forget_met_needs(&mut self) {
        self.is_transfer_refused &= !self.transfers.has_room();
        self.notices.refused =
            self.notices.refused.filter(|&cost| !self.notices.has_room_for(cost));
    }

    /// The application has let go of the endpoint.
    pub(in crate::rma) fn begin_close(&mut self) {
        self.is_closing = true;
        self.notices.discard_incoming();
        self.write_output();
    }

    /// `Some` or an error once the connection has ended.
    pub(in crate::rma) fn close_outcome(&self) -> Result<Option<()>> {
        match &self.error {
            // A peer that has closed wants no more notices, so losing it is no error.
            Some(error) if !self.has_peer_closed || self.transfers.has_failed() => {
                Err(error.clone())
            }
            _ => Ok(self.has_ended().then_some(())),
        }
    }

    pub(in crate::rma) fn abort(&mut self) {
        self.fail(Error::new(ErrorKind::Aborted, "this end aborted the connection"));
    }
}
