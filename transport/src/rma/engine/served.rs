//! The peer's requests under grants that this end serves. They have been checked against those grants.

use std::collections::VecDeque;

use super::STEP_BYTES;
use crate::error::{Error, Result};
use crate::rma::stream::Outbox;
use crate::sys::region::Span;
use crate::wire::one_sided::{MAX_READS, Record};

#[derive(Default)]
pub(super) struct Served {
    /// The reads whose `Data` is not in the outbox yet, oldest first.
    reads: VecDeque<Span>,
    /// Whether the payload that is arriving is a write's.
    is_in_write: bool,
    /// The writes that have taken effect since the last `Written`.
    written: u64,
}

impl Served {
    pub(super) fn push_read(&mut self, source: Span) -> Result<()> {
        if self.reads.len() == MAX_READS {
            return Err(Error::protocol(format_args!("more than {MAX_READS} reads at once")));
        }
        self.reads.push_back(source);
        Ok(())
    }

    pub(super) fn begin_write(&mut self) {
        self.is_in_write = true;
    }

    /// A payload has arrived. Returns whether it was a write's.
    pub(super) fn finish_write(&mut self) -> bool {
        self.written += u64::from(self.is_in_write);
        std::mem::take(&mut self.is_in_write)
    }

    pub(super) fn has_output(&self) -> bool {
        self.written > 0 || !self.reads.is_empty()
    }

    /// Queues about a step's worth of answers, and returns their bytes.
    pub(super) fn write(&mut self, outbox: &mut Outbox) -> usize {
        if self.written > 0 {
            outbox.push(&Record::Written { count: std::mem::take(&mut self.written) });
        }
        let mut bytes = 0;
        while bytes < STEP_BYTES
            && let Some(source) = self.reads.pop_front()
        {
            let len = source.remaining();
            bytes += len;
            outbox.push_with_payload(&Record::Data { len: len as u64 }, source);
        }
        bytes
    }
}
