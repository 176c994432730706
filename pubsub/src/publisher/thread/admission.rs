//! Admitting a subscriber, or rejecting it.

use std::time::Instant;

use ringway::{Config, Error, ErrorKind, Key, Listener, Request, Result};

use super::PublisherThread;
use super::sweep::SWEEP_PERIOD;
use crate::handshake::{SubscribeRequest, encode_reply};
use crate::publisher::close::LOSSY_LINGER;
use crate::publisher::table::Table;
use crate::record::{Malformed, SUBSCRIBED_RECORD};

/// A subscription that has been added, and whose request is yet to be accepted.
struct Admitted {
    id: u64,
    publisher_id: u64,
    config: Config,
}

impl PublisherThread {
    pub(super) fn accept(&mut self, listener: Key) {
        match self.poller.get::<Listener>(listener).map_or(Ok(None), Listener::try_request) {
            Ok(Some(request)) => self.admit(request),
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::DeviceRemoved => {
                self.close_listener();
                self.update(|_, table| table.failure = Some(error));
            }
            Err(error) => tracing::warn!(%error, "a subscriber cannot join"),
        }
    }

    /// The subscription is added before the answer is sent, so it has every sample that is published after the
    /// subscriber's `connect` returns. Accepting takes long, and is done outside the lock.
    fn admit(&mut self, request: Request) {
        let Admitted { id, publisher_id, config } = match self.subscribe(&request) {
            Ok(admitted) => admitted,
            Err(reason) => {
                tracing::debug!(peer = %request.peer_addr(), %reason, "a subscriber is rejected");
                // The client may have gone.
                let _ = request.reject(reason.to_string().as_bytes());
                return;
            }
        };
        let accepted = request.config(&config).accept_with(&encode_reply(publisher_id));
        self.update(|thread, table| {
            let Some(index) = table.index_of(id) else { return };
            match accepted {
                Ok(mut conn) => {
                    // The connection is empty, and its first turn meets any error again.
                    let _ = conn.try_send(SUBSCRIBED_RECORD);
                    table.subscriptions[index].handle_accepted(&conn);
                    let key = thread.hold(id, conn);
                    thread.serve_in(table, key);
                }
                Err(error) => table.subscriptions.remove(index).end(&error),
            }
        });
        self.next_sweep_at.get_or_insert_with(|| Instant::now() + SWEEP_PERIOD);
    }

    /// Adds the subscription that `request` asks for.
    fn subscribe(&mut self, request: &Request) -> Result<Admitted> {
        let wanted = SubscribeRequest::parse(request.user_data()).map_err(|Malformed(what)| {
            let text = format!(
                "this is a publisher, which takes only subscribers, and the client sent {what}"
            );
            Error::new(ErrorKind::Rejected, text)
        })?;
        let shared = self.shared.clone();
        let is_full = |table: &Table| table.subscriptions.len() >= table.options.max_subscribers;
        if is_full(&shared.lock()) {
            shared.collect_reports();
        }
        let mut table = shared.lock();
        if is_full(&table) && !self.remove_one_evicted(&mut table) {
            let limit = table.options.max_subscribers;
            return Err(Error::new(
                ErrorKind::Rejected,
                format_args!("the publisher has its limit of {limit} subscribers"),
            ));
        }
        let mut config = table.options.listener_config(&table.pool);
        if !wanted.delivery.is_lossless() {
            // The process's exit waits this long for a subscriber that is stuck.
            config = config.linger(LOSSY_LINGER);
        }
        Ok(Admitted {
            id: table.subscribe(request, &wanted),
            publisher_id: table.publisher_id,
            config,
        })
    }

    /// Gives up telling one subscriber that it was evicted. Returns whether there was one.
    fn remove_one_evicted(&mut self, table: &mut Table) -> bool {
        let evicted = self.held.iter().find_map(|(&key, held)| {
            let index = table.index_of(held.subscription_id)?;
            Some((key, index, table.subscriptions[index].eviction.clone()?))
        });
        let Some((key, index, reason)) = evicted else { return false };
        self.end(table, key, index, &Error::new(ErrorKind::Evicted, reason));
        true
    }
}
