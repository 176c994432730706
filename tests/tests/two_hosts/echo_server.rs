//! One reactor on host A, which checks and echoes the messages of host B's clients on every route.

use std::sync::mpsc;

use ringway::reactor::{Context, Event, Reactor};
use ringway::{Backend, Connection, ErrorKind, Result};
use ringway_tests::HANG_TIMEOUT;
use ringway_tests::traffic::{Sizes, Traffic};

use crate::end::End;
use crate::host::Host;
use crate::route::{Route, Side};

/// The reactor's state for one connection.
struct Client {
    route: Route,
    expected: Traffic,
    to_test: mpsc::Sender<Closed>,
}

/// How one of the reactor's connections has ended.
#[derive(Debug)]
pub(crate) struct Closed {
    pub(crate) route: Route,
    pub(crate) messages: u64,
    pub(crate) outcome: Result<()>,
}

/// Both hosts have one. Only host A's has a reactor.
pub(crate) struct EchoServer<'a> {
    host: &'a Host,
    reactor: Option<Reactor<Client>>,
    /// For RDMA and for TCP, one listener on all addresses.
    listeners: [Port; 2],
    to_test: mpsc::Sender<Closed>,
    closed: mpsc::Receiver<Closed>,
}

struct Port {
    backend: Backend,
    number: u16,
    /// The state for the connection that the listener accepts next.
    next_client: mpsc::Sender<Client>,
}

impl<'a> EchoServer<'a> {
    pub(crate) fn start(host: &'a Host) -> Self {
        let reactor = (host.side == Side::A).then(|| Reactor::start(on_event).unwrap());
        let listeners = [Backend::Rdma, Backend::Tcp].map(|backend| {
            let (next_client, clients) = mpsc::channel();
            let address = reactor.as_ref().map(|reactor| {
                let state = move || clients.try_recv().expect("a client has been announced");
                reactor.listen(format!("{backend}://0.0.0.0:0"), state).unwrap()
            });
            let number = host.share_port(address.and_then(|address| address.port()));
            Port { backend, number, next_client }
        });
        let (to_test, closed) = mpsc::channel();
        Self { host, reactor, listeners, to_test, closed }
    }

    /// Connects a client, and returns its end on host B.
    pub(crate) fn connect(&self, route: Route, sizes: Sizes) -> Option<End> {
        let port = self.listeners.iter().find(|port| port.backend == route.backend()).unwrap();
        let stream = Traffic::new(self.host.next_seed(), sizes);
        if self.reactor.is_some() {
            let client = Client { route, expected: stream.clone(), to_test: self.to_test.clone() };
            port.next_client.send(client).unwrap();
        }
        self.host.meet("the reactor expects a client");
        (self.host.side == Side::B).then(|| {
            let address = route.address(Side::A, port.number);
            let connection = Connection::connect_with(address, &route.config()).unwrap();
            route.assert_taken(Side::B, connection.info());
            End::new(route, connection, [stream.clone(), stream])
        })
    }

    pub(crate) fn assert_none_closed(&self) {
        let closed = self.closed.try_recv();
        assert!(closed.is_err(), "{closed:?}");
    }

    /// On host A, waits for `count` connections to end. On host B it returns none.
    pub(crate) fn wait_for_closed(&self, count: usize) -> Vec<Closed> {
        let count = if self.reactor.is_some() { count } else { 0 };
        let next = |_| self.closed.recv_timeout(HANG_TIMEOUT).expect("a connection should end");
        (0..count).map(next).collect()
    }

    /// Closes `clients`. Checks that the reactor sees `count` orderly closes, each after `messages`.
    pub(crate) fn close(self, clients: Vec<End>, count: usize, messages: u64) {
        self.host.meet("the clients close");
        clients.into_iter().for_each(End::close);
        for closed in self.wait_for_closed(count) {
            assert!(closed.outcome.is_ok() && closed.messages == messages, "{closed:?}");
        }
        if let Some(reactor) = self.reactor {
            reactor.shutdown(HANG_TIMEOUT).unwrap();
        }
    }
}

fn on_event(conn: &mut Context<'_, Client>, client: &mut Client, event: Event<'_>) {
    match event {
        Event::Established => client.route.assert_taken(Side::A, conn.info().unwrap()),
        Event::Message(message) => {
            client.expected.check(&message);
            // Messages are still delivered after a failure, which `Closed` then reports.
            if let Err(error) = conn.send(&message) {
                assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            }
        }
        Event::Closed(outcome) => {
            let closed = Closed { route: client.route, messages: client.expected.done, outcome };
            client.to_test.send(closed).unwrap();
        }
        _ => {}
    }
}
