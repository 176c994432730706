//! The listener's side of exchanging blocks over rdma_cm. A client makes its steps in fragments before its
//! real request, and that request presents the random ticket which stands for them. A long answer is
//! fetched in the same way afterwards.
//!
//! Invariant: exchanges are bounded in number and in time, and hold nothing on a device.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::background::TaskHandle;
use crate::error::{Error, ErrorKind, Result};
use crate::setup::acceptor::Acceptor;
use crate::setup::listener_session::{ListenerSession, Policy};
use crate::sys::linux::process::random;
use crate::wire::fragment::{Fragment, ListenerExchange};
use crate::wire::handshake::Handshake;

pub(super) struct TicketEntry {
    ticket: u64,
    client: IpAddr,
    deadline: Option<Instant>,
    exchange: ListenerExchange,
    /// `None` if the exchange only holds a long answer.
    pub(super) session: Option<ListenerSession>,
}

impl TicketEntry {
    fn is_fetched_answer(&self) -> bool {
        self.session.is_none() && !self.exchange.is_in_step()
    }
}

pub(super) struct Tickets {
    /// Oldest first.
    entries: VecDeque<TicketEntry>,
    policy: Arc<Policy>,
    /// Beyond this many entries, a new one evicts another.
    capacity: usize,
    timeout: Duration,
    /// The task that calls `expire`.
    acceptor: TaskHandle,
}

impl Tickets {
    pub(super) fn new(acceptor: &Acceptor<'_>) -> Self {
        Self {
            entries: VecDeque::new(),
            policy: acceptor.policy.clone(),
            capacity: acceptor.config.max_queued(),
            timeout: acceptor.config.connect_timeout,
            acceptor: acceptor.task_handle.clone(),
        }
    }

    /// Answers one fragment. Round 0 with a new ticket starts a session.
    pub(super) fn answer(&mut self, client: IpAddr, request: &Fragment) -> Result<Fragment> {
        if request.round == 0 && self.find(client, request.ticket).is_err() {
            self.insert(TicketEntry {
                ticket: request.ticket,
                client,
                deadline: None,
                exchange: ListenerExchange::default(),
                session: Some(ListenerSession::new(&self.policy, Vec::new())),
            });
        }
        let index = self.find(client, request.ticket)?;
        let TicketEntry { exchange, session, .. } = &mut self.entries[index];
        let answer = exchange.handle_request(request, |block| match session {
            Some(session) => session.answer(block),
            None => Err(Error::protocol("a step after its request")),
        });
        if answer.is_err() {
            self.entries.remove(index);
        }
        answer
    }

    /// Takes the ticket off the front of a request's user data, and returns the entry that it stands for. Each
    /// ticket works once, unless its entry is inserted again.
    pub(super) fn redeem(
        &mut self,
        client: IpAddr,
        request: &mut Handshake,
    ) -> Result<TicketEntry> {
        let (&ticket, rest) = request
            .data
            .split_first_chunk()
            .ok_or_else(|| Error::protocol("a malformed ticket"))?;
        request.data = rest.into();
        let index = self.find(client, u64::from_le_bytes(ticket))?;
        let entry = self.entries.remove(index).expect("just found");
        if entry.exchange.is_in_step() || entry.session.is_none() {
            return Err(Error::protocol("a request before all of its records"));
        }
        Ok(entry)
    }

    /// Keeps `entry` for `Config::connect_timeout` from now.
    pub(super) fn insert(&mut self, mut entry: TicketEntry) {
        if self.entries.len() == self.capacity {
            // A fetched answer is kept only in case its client asks again. One that is not fetched yet goes
            // last, since the application has answered that client.
            let oldest_fetched = self.entries.iter().position(TicketEntry::is_fetched_answer);
            let oldest_session = || self.entries.iter().position(|entry| entry.session.is_some());
            self.entries.remove(oldest_fetched.or_else(oldest_session).unwrap_or(0));
        }
        entry.deadline = Instant::now().checked_add(self.timeout);
        self.entries.push_back(entry);
        self.acceptor.schedule();
    }

    /// Keeps the user data of a long answer for `client` to fetch, and returns the ticket for it.
    pub(super) fn store_answer(&mut self, client: IpAddr, data: &[u8]) -> Result<u64> {
        let ticket = u64::from_le_bytes(random()?);
        let exchange = ListenerExchange::with_answer(data);
        self.insert(TicketEntry { ticket, client, deadline: None, exchange, session: None });
        Ok(ticket)
    }

    /// Removes all but the long answers that have not been fetched, and returns whether there are any.
    pub(super) fn keep_only_answers(&mut self) -> bool {
        self.entries.retain(|entry| entry.session.is_none() && entry.exchange.is_in_step());
        !self.entries.is_empty()
    }

    /// Removes the exchanges that have timed out, and returns the next deadline.
    pub(super) fn expire(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while self.entries.front()?.deadline? <= now {
            self.entries.pop_front();
        }
        self.entries.front()?.deadline
    }

    pub(super) fn find(&self, client: IpAddr, ticket: u64) -> Result<usize> {
        let is_theirs = |entry: &TicketEntry| entry.ticket == ticket && entry.client == client;
        self.entries.iter().rposition(is_theirs).ok_or_else(|| {
            let text = "the handshake took too long, or too many were unfinished (Config::backlog)";
            Error::new(ErrorKind::TimedOut, text)
        })
    }
}
