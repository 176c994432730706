//! All the publishers that a subscriber follows, and waiting for the next sample of any of them.
//!
//! Feeds take turns in rounds, with one sample each, so that a busy one cannot starve the others. A lone feed
//! waits in its own connection, which is quicker than in the poller.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ringway::{Connection, Error, Ready, Result, TryRecv, Wait};

use super::feed::Feed;
use super::sources::Sources;
use super::target::Target;
use crate::deadline::{Deadline, earlier};
use crate::sample::Sample;

pub(super) struct Feeds {
    feeds: Vec<Feed>,
    pub(super) sources: Sources,
    /// The indices of the feeds that have a turn left in this round.
    turns: VecDeque<usize>,
    /// Kept for its allocation.
    found: Vec<Ready>,
    /// The error that has ended the last feed. Every later receive repeats it.
    final_error: Option<Error>,
}

impl Feeds {
    pub(super) fn new(wait: Wait) -> Result<Self> {
        let sources = Sources::new(wait)?;
        Ok(Self {
            feeds: Vec::new(),
            sources,
            turns: VecDeque::new(),
            found: Vec::new(),
            final_error: None,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.feeds.len()
    }

    pub(super) fn have_ended(&self) -> bool {
        self.feeds.iter().all(Feed::has_ended)
    }

    pub(super) fn add(&mut self, target: Target, conn: Connection) -> Result<usize> {
        let index = self.feeds.len();
        self.feeds.push(Feed::new(target, index, conn, &mut self.sources)?);
        self.final_error = None;
        Ok(index)
    }

    /// The next sample, or `Empty` once `deadline` has passed.
    #[inline(always)]
    pub(super) fn receive(&mut self, deadline: Deadline) -> Result<TryRecv<Sample>> {
        while let [feed] = &mut self.feeds[..]
            && feed.is_connected()
        {
            match feed.poll(&mut self.sources, deadline.remaining()) {
                Ok(Some(sample)) => return Ok(TryRecv::Message(sample)),
                Ok(None) if feed.is_connected() && deadline.has_passed() => {
                    return Ok(TryRecv::Empty);
                }
                Ok(None) => {}
                Err(error) => return Err(self.remember_if_final(error)),
            }
        }
        self.receive_in_rounds(deadline)
    }

    fn receive_in_rounds(&mut self, deadline: Deadline) -> Result<TryRecv<Sample>> {
        let mut is_last_round = false;
        loop {
            while let Some(index) = self.turns.pop_front() {
                match self.feeds[index].poll(&mut self.sources, Some(Duration::ZERO)) {
                    Ok(Some(sample)) => return Ok(TryRecv::Message(sample)),
                    Ok(None) => {}
                    Err(error) => return Err(self.remember_if_final(error)),
                }
            }
            if self.have_ended() {
                return self.final_error.clone().map_or(Ok(TryRecv::Closed), Err);
            }
            if is_last_round {
                return Ok(TryRecv::Empty);
            }
            let timeout = deadline.remaining();
            is_last_round = timeout == Some(Duration::ZERO);
            self.plan_round(timeout)?;
        }
    }

    /// Waits for `timeout` at most, and gives a turn to each feed that has an event or is due.
    fn plan_round(&mut self, timeout: Option<Duration>) -> Result<()> {
        let now = Instant::now();
        let until_due = self.due_at(now).map(|due_at| due_at.saturating_duration_since(now));
        self.sources.poller.wait(&mut self.found, earlier(timeout, until_due))?;
        // A feed that has become due during the wait has its turn in the next round, which then does not wait.
        for (index, feed) in self.feeds.iter().enumerate() {
            let has_event = self.found.iter().any(|ready| Some(ready.key) == feed.key());
            if has_event || feed.due_at(now).is_some_and(|due_at| due_at <= now) {
                self.turns.push_back(index);
            }
        }
        Ok(())
    }

    /// When a receive must be made even if no source has an event.
    pub(super) fn due_at(&self, now: Instant) -> Option<Instant> {
        self.feeds.iter().filter_map(|feed| feed.due_at(now)).min()
    }

    /// When the last of the catch-ups that are under way gives up.
    pub(super) fn catch_up_deadline(&mut self) -> Option<Instant> {
        self.feeds.iter_mut().filter_map(|feed| feed.session()?.catch_up_deadline()).max()
    }

    /// Ends catch-ups until one has a sample that it has held back.
    pub(super) fn give_up_catch_ups(&mut self) -> Option<Sample> {
        self.feeds.iter_mut().find_map(|feed| feed.session()?.give_up_catch_up())
    }

    #[cold]
    fn remember_if_final(&mut self, error: Error) -> Error {
        if self.have_ended() {
            self.final_error = Some(error.clone());
        }
        error
    }
}
