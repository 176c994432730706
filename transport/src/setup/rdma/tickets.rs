//! The listener's exchanges of records, each under the ticket that its client's request will present.
//!
//! Invariant: they are bounded in number and in time, and hold nothing on a device.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::wire::fragment::{Fragment, ListenerExchange};
use crate::wire::named_features::NamedFeatures;
use crate::wire::records::Records;

struct Entry {
    ticket: u64,
    client: IpAddr,
    deadline: Option<Instant>,
    exchange: ListenerExchange,
}

pub(super) struct Tickets {
    /// Oldest first.
    entries: VecDeque<Entry>,
    features: NamedFeatures,
    capacity: usize,
    timeout: Duration,
}

impl Tickets {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            entries: VecDeque::new(),
            features: config.features.clone(),
            capacity: config.most_waiting(),
            timeout: config.connect_timeout,
        }
    }

    /// Answers one fragment. The first of an exchange gets a new ticket.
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
        self.entries.push_back(Entry { ticket, client, deadline, exchange });
        Ok(answer)
    }

    /// Gives the records that a request's ticket stands for, once.
    pub(super) fn redeem(&mut self, client: IpAddr, ticket: &[u8]) -> Result<Records> {
        let ticket = ticket.try_into().map_err(|_| Error::protocol("a malformed ticket"))?;
        let index = self.find(client, u64::from_le_bytes(ticket))?;
        self.entries.remove(index).expect("just found").exchange.finish()
    }

    /// Forgets the exchanges whose time is up, and returns when the next one's is.
    pub(super) fn expire(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while self.entries.front()?.deadline? <= now {
            self.entries.pop_front();
        }
        self.entries.front()?.deadline
    }

    fn find(&self, client: IpAddr, ticket: u64) -> Result<usize> {
        let is_theirs = |entry: &Entry| entry.ticket == ticket && entry.client == client;
        self.entries.iter().rposition(is_theirs).ok_or_else(|| {
            let text = "the handshake took too long, or too many were unfinished (Config::backlog)";
            Error::new(ErrorKind::TimedOut, text)
        })
    }
}

/// Another client must not be able to guess it, and take over the user data.
fn random_ticket() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::NONBLOCK).cannot("draw a ticket")?;
    Ok(u64::from_le_bytes(bytes))
}
