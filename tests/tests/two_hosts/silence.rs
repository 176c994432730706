//! Connections whose peer is about to go silent: on each transport of a cable, idle and busy ones,
//! blocking and on a reactor. Each must deliver a prefix of its messages, and then `PeerLost`.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use ringway::{ErrorKind, Result};
use ringway_tests::traffic::Sizes;
use ringway_tests::{assert_fails, eventually};

use crate::echo_server::EchoServer;
use crate::end::{End, exchange, spawn_for};
use crate::host::Host;
use crate::route::{Cable, Side};

/// The messages that each connection moves each way first, to show that it works.
const FIRST_MESSAGES: u64 = 3;

#[derive(Clone, Copy, Debug)]
enum Activity {
    /// Only waits for a message.
    Idle,
    /// Sends and receives until the connection fails.
    Busy,
}

/// The threads that use the connections, and end once theirs has failed as it should.
pub(crate) struct Watchers {
    cable: Cable,
    threads: Vec<JoinHandle<()>>,
    on_reactor: usize,
}

impl Watchers {
    /// Returns once messages flow on the busy connections of both hosts.
    pub(crate) fn start(host: &Host, cable: Cable, server: &EchoServer<'_>) -> Self {
        let mut ends = Vec::new();
        let mut on_reactor = 0;
        for route in cable.routes() {
            let sizes = if route.mode.is_some() { Sizes::Mixed } else { Sizes::Short };
            // Each host is a client too.
            for (activity, listener) in [(Activity::Idle, Side::B), (Activity::Busy, Side::A)] {
                ends.push((activity, End::connect(host, route, listener, sizes)));
                ends.extend(server.connect(route, sizes).map(|client| (activity, client)));
                on_reactor += 1;
            }
        }
        exchange(ends.iter_mut().map(|(_, end)| end), FIRST_MESSAGES);
        host.meet("every connection works");
        let (started, starts) = mpsc::channel();
        let spawn = |(activity, end): (Activity, End)| {
            let started = started.clone();
            let name = format!("{activity:?} on {:?}", end.route);
            thread::Builder::new().name(name).spawn(move || watch(activity, end, &started)).unwrap()
        };
        let watchers = Self { cable, threads: ends.into_iter().map(spawn).collect(), on_reactor };
        starts.iter().take(watchers.threads.len()).for_each(drop);
        host.meet("the busy connections are busy");
        watchers
    }

    /// Whether the connection of every thread has failed.
    pub(crate) fn have_ended(&self) -> bool {
        self.threads.iter().all(JoinHandle::is_finished)
    }

    /// Checks that no connection has failed before its time.
    pub(crate) fn assert_none_lost(&self, server: &EchoServer<'_>) {
        for thread in &self.threads {
            assert!(!thread.is_finished(), "{} has failed", thread.thread().name().unwrap());
        }
        server.assert_none_closed();
    }

    /// Waits until every connection has failed.
    pub(crate) fn assert_all_lost(self, server: &EchoServer<'_>) {
        for thread in self.threads {
            let what = format!("{} has failed", thread.thread().name().unwrap());
            eventually(&what, || thread.is_finished());
            thread.join().unwrap();
        }
        for closed in server.wait_for_closed(self.on_reactor) {
            assert!(
                closed.route.cable == self.cable && closed.messages >= FIRST_MESSAGES,
                "{closed:?}"
            );
            assert_lost(closed.outcome);
        }
    }
}

#[track_caller]
fn assert_lost(result: Result<()>) {
    assert_fails(result, ErrorKind::PeerLost, &[]);
}

fn watch(activity: Activity, end: End, started: &mpsc::Sender<()>) {
    let End { route, mut tx, mut rx, mut sent, mut received } = end;
    match activity {
        Activity::Idle => {
            started.send(()).unwrap();
            assert_lost(received.receive_all(&mut rx));
            assert_eq!(received.done, FIRST_MESSAGES);
        }
        Activity::Busy if route.mode.is_some() => thread::scope(|scope| {
            spawn_for(route, scope, || assert_lost(sent.send_until(&mut tx, u64::MAX)));
            assert!(received.receive_until(&mut rx, 2 * FIRST_MESSAGES).unwrap());
            started.send(()).unwrap();
            assert_lost(received.receive_all(&mut rx));
        }),
        // Not a flood: behind a full TCP window, the kernel's own and much longer time applies.
        Activity::Busy => assert_lost((FIRST_MESSAGES + 1..).try_for_each(|total| {
            sent.send_until(&mut tx, total)?;
            assert!(received.receive_until(&mut rx, total)?, "the peer has finished");
            if total == 2 * FIRST_MESSAGES {
                started.send(()).unwrap();
            }
            Ok(())
        })),
    }
    assert_lost(tx.send(b"too late"));
    assert_lost(received.receive_all(&mut rx));
    assert_lost(tx.close());
}
