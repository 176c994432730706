//! What a reactor's handler and handle can tell the peer, and learn of their connection.

use std::sync::mpsc;

use ringway::Connection;
use ringway::reactor::{Event, Placement, Reactor};
use ringway_tests::{HANG_TIMEOUT, Target, scenario};

use super::support::assert_reason;

#[scenario(on(shm, rdma), fewer_cards, one_device_mode, because = "TCP has scenarios of its own")]
fn a_reactor_gives_and_gets_reasons(t: &Target) {
    let (began, handles) = mpsc::channel();
    let (ended, outcomes) = mpsc::channel();
    let reactor = Reactor::start(move |conn, (): &mut (), event| match event {
        Event::Established => began.send(conn.handle().clone()).unwrap(),
        Event::Message(message) => {
            conn.abort_with(&message);
            conn.abort_with(b"only the first reason counts");
        }
        Event::Closed(outcome) => ended.send(outcome).unwrap(),
        _ => {}
    });
    let reactor = reactor.unwrap();
    let address = reactor.listen_with(&t.address, &t.config(), Placement::Spread, || ()).unwrap();
    let connect = || {
        let client = Connection::connect_with(&address, &t.config()).unwrap();
        (client, handles.recv_timeout(HANG_TIMEOUT).unwrap())
    };
    let next_error = || outcomes.recv_timeout(HANG_TIMEOUT).unwrap().unwrap_err();

    let (mut client, _) = connect();
    client.send(b"from the handler").unwrap();
    assert_reason(&client.recv().unwrap_err(), b"from the handler");
    assert_eq!(next_error().abort_reason(), None);

    let (mut client, handle) = connect();
    handle.abort_with(b"from a handle");
    assert_reason(&client.recv().unwrap_err(), b"from a handle");
    assert_eq!(next_error().abort_reason(), None);

    connect().0.abort_with(b"from the client");
    assert_reason(&next_error(), b"from the client");
}

#[scenario(fewer_cards, one_device_mode)]
fn a_handler_reads_the_counters_of_its_connection_until_it_has_closed(t: &Target) {
    let (report, reports) = mpsc::channel();
    let reactor = Reactor::start(move |conn, (): &mut (), event| {
        if let Event::Message(message) = &event {
            conn.send(&message[..2]).unwrap();
        }
        let counts = conn.stats().map(|stats| {
            [stats.messages_received, stats.bytes_received, stats.messages_sent, stats.bytes_sent]
        });
        report.send(counts).unwrap();
    });
    let reactor = reactor.unwrap();
    let address = reactor.listen_with(&t.address, &t.config(), Placement::Spread, || ()).unwrap();
    let mut client = Connection::connect_with(&address, &t.config()).unwrap();
    for _ in 0..2 {
        client.send(b"hello").unwrap();
        client.recv().unwrap();
    }
    client.close().unwrap();

    let total = Some([2, 10, 2, 4]);
    let events = [
        ("Request", None),
        ("Established", Some([0; 4])),
        ("Message", Some([1, 5, 1, 2])),
        ("Message", total),
        ("Finished", total),
        ("Closed", total),
    ];
    for (event, counts) in events {
        assert_eq!(reports.recv_timeout(HANG_TIMEOUT).unwrap(), counts, "at {event}");
    }
}
