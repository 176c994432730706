//! The notices of both directions.
//!
//! Invariant: the notices that have been accepted from the application and that the peer has not credited
//! cost `NOTICE_WINDOW` at most. So the peer always has room for them, and never stops reading its input.

use std::collections::VecDeque;

use crate::error::{Error, ErrorKind, Result};
use crate::rma::stream::Outbox;
use crate::wire::one_sided::{MAX_NOTICE_LEN, NOTICE_WINDOW, Record, notice_cost};

/// Credit is returned once this much is owed. The longest notice still fits beside it.
const CREDIT_THRESHOLD: usize = NOTICE_WINDOW / 4;

const _: () = assert!(CREDIT_THRESHOLD + notice_cost(MAX_NOTICE_LEN) <= NOTICE_WINDOW);

#[derive(Default)]
pub(super) struct Notices {
    /// Each waits until the transfers before its number have taken effect.
    outgoing: VecDeque<(u64, Vec<u8>)>,
    /// The cost of those, and of the notices that have gone into the outbox and have not been credited.
    waiting: usize,
    sent: usize,
    /// The cost of the last notice, if it was refused for lack of room.
    pub(super) refused: Option<usize>,
    incoming: VecDeque<Vec<u8>>,
    /// The cost of the incoming notices that have not been credited, and of those among them that have been
    /// taken.
    received: usize,
    owed: usize,
    /// The application can take no more.
    is_discarding: bool,
}

impl Notices {
    /// Queues a notice behind the transfers before `barrier`. Returns false if there is no room.
    pub(super) fn push_outgoing(&mut self, notice: &[u8], barrier: u64) -> Result<bool> {
        let len = notice.len();
        if len > MAX_NOTICE_LEN {
            let text = format!(
                "a notice of {len} bytes is over the limit of {MAX_NOTICE_LEN}; grant the bytes instead"
            );
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        let cost = notice_cost(len);
        self.refused = Some(cost).filter(|&cost| !self.has_room_for(cost));
        if self.refused.is_some() {
            return Ok(false);
        }
        self.waiting += cost;
        self.outgoing.push_back((barrier, notice.to_vec()));
        Ok(true)
    }

    pub(super) fn has_room_for(&self, cost: usize) -> bool {
        self.waiting + self.sent + cost <= NOTICE_WINDOW
    }

    pub(super) fn has_outgoing(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Whether `write` may have something to do.
    pub(super) fn has_output(&self) -> bool {
        self.has_outgoing() || self.is_credit_due()
    }

    /// Queues the notices that may go, and credit if that is due. The transfers before `first_without_effect`
    /// have taken effect.
    pub(super) fn write(&mut self, first_without_effect: u64, outbox: &mut Outbox) {
        while self.outgoing.front().is_some_and(|(barrier, _)| *barrier <= first_without_effect)
            && let Some((_, notice)) = self.outgoing.pop_front()
        {
            self.waiting -= notice_cost(notice.len());
            self.sent += notice_cost(notice.len());
            outbox.push(&Record::Notice(notice));
        }
        if self.is_credit_due() {
            self.received -= self.owed;
            outbox.push(&Record::NoticeCredit { cost: std::mem::take(&mut self.owed) as u64 });
        }
    }

    pub(super) fn handle_credit(&mut self, cost: u64) -> Result<()> {
        let sent = self.sent.checked_sub(cost as usize);
        self.sent = sent.ok_or_else(|| Error::protocol("credit for more than it was sent"))?;
        Ok(())
    }

    pub(super) fn push_incoming(&mut self, notice: Vec<u8>) -> Result<()> {
        self.received += notice_cost(notice.len());
        if self.received > NOTICE_WINDOW {
            return Err(Error::protocol("more notices than it had credit for"));
        }
        if !self.is_discarding {
            self.incoming.push_back(notice);
        }
        Ok(())
    }

    pub(super) fn has_incoming(&self) -> bool {
        !self.incoming.is_empty()
    }

    pub(super) fn pop_incoming(&mut self) -> Option<Vec<u8>> {
        let notice = self.incoming.pop_front()?;
        self.owed += notice_cost(notice.len());
        Some(notice)
    }

    pub(super) fn discard_incoming(&mut self) {
        self.is_discarding = true;
        self.incoming = VecDeque::new();
    }

    pub(super) fn is_credit_due(&self) -> bool {
        self.owed >= CREDIT_THRESHOLD
    }
}
