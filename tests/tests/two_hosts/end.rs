//! One end of a connection between the hosts, with the messages that it sends and those that it expects.

use std::thread::{self, Scope};

use ringway::{Connection, Receiver, Sender};
use ringway_tests::traffic::{Sizes, Traffic};

use crate::host::Host;
use crate::route::{Route, Side};

pub(crate) struct End {
    pub(crate) route: Route,
    pub(crate) tx: Sender,
    pub(crate) rx: Receiver,
    pub(crate) sent: Traffic,
    pub(crate) received: Traffic,
}

impl End {
    pub(crate) fn new(
        route: Route,
        connection: Connection,
        [sent, received]: [Traffic; 2],
    ) -> Self {
        let (tx, rx) = connection.into_split();
        Self { route, tx, rx, sent, received }
    }

    /// This host's end of a new connection, for which `server` listens. Each direction has messages of
    /// its own, so one that reaches the wrong connection shows.
    pub(crate) fn connect(host: &Host, route: Route, server: Side, sizes: Sizes) -> Self {
        let mut streams = [(); 2].map(|()| Traffic::new(host.next_seed(), sizes));
        if host.side == server {
            streams.reverse();
        }
        Self::new(route, host.connect(route, server), streams)
    }

    /// Finishes sending, and checks that the peer finishes after as many messages as this end has sent.
    pub(crate) fn close(mut self) {
        self.tx.finish().unwrap();
        self.received.receive_all(&mut self.rx).unwrap();
        assert_eq!(self.received.done, self.sent.done, "{:?}", self.route);
        self.tx.close().unwrap();
    }
}

/// Has all of `ends` at once send `count` more messages, and receive and check as many.
pub(crate) fn exchange<'a>(ends: impl IntoIterator<Item = &'a mut End>, count: u64) {
    thread::scope(|scope| {
        for End { route, tx, rx, sent, received } in ends {
            let total = sent.done + count;
            spawn_for(*route, scope, move || {
                // In short runs, since each call chooses a send path afresh.
                while sent.done < total {
                    sent.send_until(tx, total.min(sent.done + 8)).unwrap();
                }
            });
            spawn_for(*route, scope, move || {
                assert!(received.receive_until(rx, total).unwrap(), "the peer finished early");
            });
        }
    });
}

/// Starts a thread whose panic names `route`.
pub(crate) fn spawn_for<'scope>(
    route: Route,
    scope: &'scope Scope<'scope, '_>,
    body: impl FnOnce() + Send + 'scope,
) {
    thread::Builder::new().name(format!("{route:?}")).spawn_scoped(scope, body).unwrap();
}
