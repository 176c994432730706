//! The listener's side of exchanging records over rdma_cm. A client sends its records in fragments
//! before its real request, and that request presents a random ticket which stands for them.
//!
//! Invariant: exchanges are bounded in number and in time, and hold nothing on a device.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::wire::fragment::{Fragment, ListenerExchange};
use crate::wire::named_features::NamedFeatures;
use crate::wire::records::Records;

struct TicketEntry {
    ticket: u64,
    client: IpAddr,
    deadline: Option<Instant>,
    exchange: ListenerExchange,
}

pub(super) struct Tickets {
    /// Oldest first.
    entries: VecDeque<TicketEntry>,
    /// The listener's.
    features: NamedFeatures,
    /// Beyond this many entries, a new one evicts the oldest.
    capacity: usize,
    timeout: Duration,
}

impl Tickets {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            entries: VecDeque::new(),
            features: config.features.clone(),
            capacity: config.max_queued(),
            timeout: config.connect_timeout,
        }
    }

    /// Answers one fragment. The first fragment of an exchange gets a new ticket.
    pub(super) fn answer(&mut self, client: IpAddr, request: &Fragment) -> Result<Fragment> {
        if request.round > 0 {
            let index = self.find(client, request.ticket)?;
            let entry = &mut self.entries[index];
            let answer = entry.exchange.handle_request(request, entry.ticket, &self.features);
            if answer.is_err() {
                self.entries.remove(index);
            }
            return answer;
        }
        let ticket = random_ticket()?;
        let mut exchange = ListenerExchange::default();
        let answer = exchange.handle_request(request, ticket, &self.features)?;
        if self.entries.len() == self.capacity {
            self.entries.pop_front();
        }
        let deadline = Instant::now().checked_add(self.timeout);
        self.entries.push_back(TicketEntry { ticket, client, deadline, exchange });
        Ok(answer)
    }

    /// Returns the records that a request's ticket stands for. Each ticket works once.
    pub(super) fn redeem(&mut self, client: IpAddr, ticket: &[u8]) -> Result<Records> {
        let ticket = ticket.try_into().map_err(|_| Error::protocol("a malformed ticket"))?;
        let index = self.find(client, u64::from_le_bytes(ticket))?;
        self.entries.remove(index).expect("just found").exchange.finish()
    }

    /// Removes the exchanges that have timed out, and returns the next deadline.
    pub(super) fn expire(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while self.entries.front()?.deadline? <= now {
            self.entries.pop_front();
        }
        self.entries.front()?.deadline
    }

    fn find(&self, client: IpAddr, ticket: u64) -> Result<usize> {
        let is_theirs = |entry: &TicketEntry| entry.ticket == ticket && entry.client == client;
        self.entries.iter().rposition(is_theirs).ok_or_else(|| {
            let text = "the handshake took too long, or too many were unfinished (Config::backlog)";
            Error::new(ErrorKind::TimedOut, text)
        })
    }
}

/// A ticket must be unguessable, or another client could present it and take over the user data.
fn random_ticket() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::NONBLOCK).cannot("draw a ticket")?;
    Ok(u64::from_le_bytes(bytes))
}
