//! Handling the records and payloads that arrive. Every error is the connection's end.

use super::{Engine, Phase, STEP_BYTES, STEP_CALLS};
use crate::error::{Error, ErrorKind, Result};
use crate::rma::direct::Direct;
use crate::rma::stream::Input;
use crate::wire::one_sided::Record;

impl Engine {
    /// Returns whether anything has arrived.
    pub(super) fn read_input(&mut self) -> Result<bool> {
        let limit = self.counters.bytes + STEP_BYTES as u64;
        for call in 0..STEP_CALLS {
            let Phase::Connected(link) = &mut self.phase else { return Ok(false) };
            let is_payload = link.inbox.is_in_payload();
            match link.inbox.step(&mut link.stream)? {
                Input::Empty => return Ok(call > 0),
                Input::Partial(len) if is_payload => self.counters.bytes += len as u64,
                Input::Partial(_) => {}
                Input::Record(record) => self.handle_record(record)?,
                Input::Payload(len) => {
                    self.counters.bytes += len as u64;
                    if !link.served.finish_write() {
                        self.transfers.finish_read();
                    }
                }
            }
            // Once both ends have closed, the peer may hang up at any time.
            if self.counters.bytes >= limit || (self.has_peer_closed && self.has_sent_close) {
                break;
            }
        }
        Ok(true)
    }

    fn handle_record(&mut self, record: Record) -> Result<()> {
        let Phase::Connected(link) = &mut self.phase else { return Ok(()) };
        if self.has_peer_closed && !matches!(record, Record::Data { .. } | Record::Written { .. }) {
            return Err(Error::protocol("a record after its last"));
        }
        match record {
            Record::Grant(grant) => {
                let path = grant.path;
                link.direct.handle_grant(path, grant.is_writable)?;
                let len = link.remotes.insert(grant)?;
                self.counters.count_completion();
                // The call that needs the region meets a shortage again, and reports it.
                if let Err(error) = link.direct.map(path, len)
                    && error.kind() != ErrorKind::ResourceLimit
                {
                    return Err(error);
                }
            }
            Record::Revoke { grant } => link.remotes.revoke(grant)?,
            Record::Revoked { grant } => {
                self.grants.finish_revocation(grant)?;
                self.counters.count_completion();
            }
            Record::Retire { file } => match &mut link.direct {
                Direct::Files(files) => files.imports.handle_retire(file)?,
                _ => return Err(Error::protocol("a record for another back end")),
            },
            Record::Notice(notice) => {
                self.notices.push_incoming(notice)?;
                self.counters.changes += 1;
            }
            Record::NoticeCredit { cost } => {
                self.notices.handle_credit(cost)?;
                self.counters.changes += 1;
            }
            Record::Read { grant, ranges } => {
                link.served.push_read(self.grants.span(grant, &ranges)?)?;
            }
            Record::Write { grant, ranges } => {
                let target = self.grants.span(grant, &ranges)?;
                if !target.is_writable() {
                    return Err(Error::protocol("a write under a grant for reading"));
                }
                link.served.begin_write();
                link.inbox.expect_payload(target);
            }
            Record::Data { len } => link.inbox.expect_payload(self.transfers.begin_read(len)?),
            Record::Written { count } => self.transfers.finish_writes(count)?,
            Record::Close => {
                self.has_peer_closed = true;
                self.is_closing = true;
                self.grants.release_all();
                self.counters.count_completion();
            }
        }
        Ok(())
    }
}
