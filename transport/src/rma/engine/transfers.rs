//! This end's transfers. They are numbered, and are issued in order: copied, posted as chains, or sent as
//! requests that the peer serves. They may complete out of order.
//!
//! Invariant: a transfer keeps its local bytes held, and its region alive and registered, while it is `Active`.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use ringway_verbs_sys as ffi;

use super::STEP_BYTES;
use super::remotes::Remote;
use crate::error::{Error, Result};
use crate::pool::MrRef;
use crate::rma::direct::Direct;
use crate::rma::region::Region;
use crate::rma::stream::Outbox;
use crate::sys::region::{Cursor, HoldKind, Layout, PeerRegion, Span};
use crate::sys::verbs::chains::ChainSource;
use crate::wire::one_sided::{MAX_READS, MAX_REQUEST_RANGES, Path, Record};

/// How far the newest transfer may be ahead of the oldest that has not completed.
const MAX_TRANSFERS: usize = 1024;

/// The layouts have been checked against each other, the grant and the region.
pub(in crate::rma) struct NewTransfer<'a> {
    pub(in crate::rma) remote: &'a Remote,
    pub(in crate::rma) there: &'a Layout,
    pub(in crate::rma) region: &'a Region,
    pub(in crate::rma) here: &'a Layout,
    /// `Destination` for a read, and `Source` for a write.
    pub(in crate::rma) kind: HoldKind,
    pub(in crate::rma) mr: Option<MrRef>,
}

enum Route {
    Served,
    Mapped(Arc<PeerRegion>),
    Verbs { mr: MrRef, remote_start: ffi::ibv_send_wr_rdma },
}

struct Active {
    /// What has not been issued yet.
    local: Span,
    remote: Cursor,
    route: Route,
    /// The chains or requests that have been issued and have not completed.
    pending: usize,
    grant: u64,
    _region: Region,
}

enum State {
    Active(Active),
    Succeeded,
    Failed,
}

#[derive(Default)]
pub(super) struct Transfers {
    /// The number of the first of `states`. All before it have succeeded.
    first: u64,
    states: VecDeque<State>,
    /// The first transfer that has not been issued in full.
    next_to_issue: u64,
    first_without_effect: u64,
    /// The transfer of each part that is pending, oldest first. A read has its target until its `Data` comes.
    reads: VecDeque<(u64, Option<Span>)>,
    writes: VecDeque<u64>,
    chains: VecDeque<u64>,
    /// The grant of each transfer that has succeeded since `pop_completed` was called.
    completed: Vec<u64>,
}

impl Transfers {
    pub(super) fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.states.len() < MAX_TRANSFERS
    }

    pub(super) fn next_number(&self) -> u64 {
        self.first + self.states.len() as u64
    }

    pub(super) fn has_chains(&self) -> bool {
        !self.chains.is_empty()
    }

    /// Whether any waits for more than the peer's records.
    pub(super) fn needs_steps(&self) -> bool {
        self.has_chains() || self.next_to_issue < self.next_number()
    }

    /// `mapped` is the peer's region if `path` is a file's. An error changes nothing.
    pub(super) fn push(
        &mut self,
        new: &NewTransfer<'_>,
        path: Path,
        mapped: Option<Arc<PeerRegion>>,
    ) -> Result<u64> {
        let hold = new.region.memory().hold(new.here.clone(), new.kind)?;
        let route = match (mapped, path, &new.mr) {
            (Some(region), ..) => Route::Mapped(region),
            (_, Path::Key { address, key }, Some(mr)) => {
                let remote_start = ffi::ibv_send_wr_rdma { remote_addr: address, rkey: key };
                Route::Verbs { mr: mr.clone(), remote_start }
            }
            _ => Route::Served,
        };
        let number = self.next_number();
        self.states.push_back(State::Active(Active {
            local: Span::new(hold),
            remote: Cursor::new(new.there.clone()),
            route,
            pending: 0,
            grant: new.remote.id(),
            _region: new.region.clone(),
        }));
        Ok(number)
    }

    fn state(&self, number: u64) -> Option<&State> {
        self.states.get(number.checked_sub(self.first)? as usize)
    }

    /// `None` while it is active.
    pub(super) fn has_succeeded(&self, number: u64) -> Option<bool> {
        match self.state(number) {
            Some(State::Active(_)) => None,
            Some(State::Failed) => Some(false),
            Some(State::Succeeded) | None => Some(true),
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.states.iter().any(|state| matches!(state, State::Failed))
    }

    pub(super) fn is_issuing(&self, number: u64) -> bool {
        number >= self.next_to_issue
    }

    /// The transfers before the result have taken effect by the time that a record which is queued now
    /// arrives. A write has once it is issued, since the record follows it on the same path.
    pub(super) fn first_without_effect(&mut self) -> u64 {
        let mut number = self.first_without_effect.max(self.first);
        while number < self.next_to_issue
            && !matches!(self.state(number), Some(State::Active(active)) if active.local.is_writable())
        {
            number += 1;
        }
        self.first_without_effect = number;
        number
    }

    /// Issues about a step's worth, or all that the send queue takes, and returns its bytes. Requests are
    /// queued only if `outbox` `has_room`.
    pub(super) fn issue(
        &mut self,
        direct: &mut Direct,
        outbox: &mut Outbox,
        has_room: bool,
    ) -> usize {
        let mut bytes = 0;
        // Only a copy and the payload of a request take time in proportion to their bytes.
        let mut budget = STEP_BYTES;
        while let number = self.next_to_issue
            && let Some(State::Active(active)) = self.states.get_mut((number - self.first) as usize)
        {
            let remaining = active.local.remaining();
            if remaining == 0 {
                self.next_to_issue += 1;
                self.complete_if_done(number);
                continue;
            }
            match (&active.route, &mut *direct) {
                _ if budget == 0 => break,
                (Route::Mapped(region), Direct::Files(files)) => {
                    // The mapping outlives the peer, and a copy must not seem to work after its end.
                    if files.imports.has_peer_hung_up() {
                        files.port.fail_peer_lost();
                        break;
                    }
                    region.copy(&mut active.local, &mut active.remote, budget);
                    budget = budget.saturating_sub(remaining);
                }
                (Route::Verbs { mr, remote_start }, Direct::Verbs(port)) => {
                    let source = ChainSource {
                        local: &mut active.local,
                        local_key: mr.keys().local,
                        remote: &mut active.remote,
                        remote_start: *remote_start,
                    };
                    let is_posted = port.post(source);
                    if !is_posted {
                        break;
                    }
                    self.chains.push_back(number);
                    active.pending += 1;
                }
                _ if !has_room => break,
                _ if active.local.is_writable() => {
                    if self.reads.len() == MAX_READS {
                        break;
                    }
                    let (ranges, target) = active.next_request();
                    outbox.push(&Record::Read { grant: active.grant, ranges });
                    self.reads.push_back((number, Some(target)));
                }
                _ => {
                    let (ranges, source) = active.next_request();
                    budget = budget.saturating_sub(source.remaining());
                    outbox
                        .push_with_payload(&Record::Write { grant: active.grant, ranges }, source);
                    self.writes.push_back(number);
                }
            }
            bytes += remaining - active.local.remaining();
        }
        bytes
    }

    /// A `Data` record has arrived. Returns where its payload goes.
    pub(super) fn begin_read(&mut self, len: u64) -> Result<Span> {
        let target = self.reads.front_mut().and_then(|(_, target)| target.take());
        target
            .filter(|target| target.remaining() as u64 == len)
            .ok_or_else(|| Error::protocol("data that was not asked for"))
    }

    /// The payload of `begin_read` is in place.
    pub(super) fn finish_read(&mut self) {
        let (number, _) = self.reads.pop_front().expect("it has begun");
        self.finish_part(number);
    }

    pub(super) fn finish_writes(&mut self, count: u64) -> Result<()> {
        for _ in 0..count {
            let number = self.writes.pop_front();
            self.finish_part(
                number.ok_or_else(|| Error::protocol("the end of a write never sent"))?,
            );
        }
        Ok(())
    }

    pub(super) fn finish_chain(&mut self) {
        let number = self.chains.pop_front().expect("it has been posted");
        self.finish_part(number);
    }

    fn finish_part(&mut self, number: u64) {
        if let State::Active(active) = &mut self.states[(number - self.first) as usize] {
            active.pending -= 1;
        }
        self.complete_if_done(number);
    }

    fn complete_if_done(&mut self, number: u64) {
        let state = &mut self.states[(number - self.first) as usize];
        let State::Active(Active { pending: 0, grant, .. }) = *state else { return };
        if number >= self.next_to_issue {
            return;
        }
        self.completed.push(grant);
        *state = State::Succeeded;
        while matches!(self.states.front(), Some(State::Succeeded)) {
            self.states.pop_front();
            self.first += 1;
        }
    }

    /// The grant of a transfer that has succeeded. Each is returned once.
    pub(super) fn pop_completed(&mut self) -> Option<u64> {
        self.completed.pop()
    }

    /// Fails the transfers whose memory no device can touch.
    pub(super) fn fail_all_but_chains(&mut self) {
        self.reads.clear();
        self.fail_if(|active| !matches!(active.route, Route::Verbs { .. }) || active.pending == 0);
    }

    pub(super) fn fail_all(&mut self) {
        self.chains.clear();
        self.fail_if(|_| true);
    }

    fn fail_if(&mut self, should_fail: impl Fn(&Active) -> bool) {
        for state in &mut self.states {
            if matches!(state, State::Active(active) if should_fail(active)) {
                *state = State::Failed;
            }
        }
    }
}

impl Active {
    /// Takes the peer's ranges for one request, and our bytes that go with them.
    fn next_request(&mut self) -> (Vec<Range<usize>>, Span) {
        let mut ranges = Vec::new();
        let mut len = 0;
        while ranges.len() < MAX_REQUEST_RANGES
            && let Some(range) = self.remote.next_range(STEP_BYTES - len)
        {
            len += range.len();
            ranges.push(range);
        }
        self.pending += 1;
        (ranges, self.local.split_front(len))
    }
}
