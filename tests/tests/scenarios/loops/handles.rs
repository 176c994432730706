//! Replies from other threads, and shutting a reactor down.

use std::time::{Duration, Instant};

use ringway::reactor::{Event, Handle};
use ringway::{ErrorKind, Pool};
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, eventually, pattern, scenario,
};

use super::support::{SHORT_WAIT, Service, echo, one_core, recv_vec, small_ring, spawn};

/// A TCP socket that is not writable may still take over a megabyte, but not a full queue of
/// messages of this length.
const OVER_SOCKET_SLACK: usize = 1 << 20;

fn service_with_short_queue(t: &Target) -> Service {
    Service::start_with(
        t,
        one_core().queue_limit(4),
        &small_ring(t).max_message_size(1 << 20),
        |_, _| {},
    )
}

/// Sends until neither the peer nor the queue has room, and returns how many were accepted.
fn queue_until_stuck(service: &Service, handle: &Handle, len: usize) -> u64 {
    let stalls = |number: &u64| {
        handle.send_timeout(pattern(*number, len), 3 * SHORT_WAIT).is_err_and(|refused| {
            // The queue is also full while the reactor's thread waits for a processor.
            service.wait_for_turn(handle);
            handle.try_send(refused.into_inner()).is_err()
        })
    };
    (0..1 << 20).find(stalls).expect("the queue has no bound")
}

#[scenario(fewer_cards, one_device_mode)]
fn workers_reply_in_order_through_a_bounded_queue(t: &Target) {
    let service = service_with_short_queue(t);
    let count = t.scale(2000) as u64;
    let (mut client, handle) = service.client();
    let work = |worker: u8| {
        let handle = handle.clone();
        spawn(t, move || {
            for number in 0..count {
                handle.send([vec![worker], pattern(number, 99)].concat()).unwrap();
            }
        })
    };
    let workers = [0, 1, 2].map(work);
    let mut got = [0; 3];
    while got != [count; 3] {
        let reply = recv_vec(&mut client);
        assert_pattern(&reply[1..], got[usize::from(reply[0])], 99);
        got[usize::from(reply[0])] += 1;
    }
    for worker in workers {
        worker.join().unwrap();
    }

    let payload = handle.pool().unwrap().alloc(70_000).unwrap().freeze();
    handle.send_shared(b"head", &payload).unwrap();
    assert_eq!(client.recv_timeout(HANG_TIMEOUT).unwrap().unwrap().header(), b"head");
    let foreign = Pool::new().alloc(1).unwrap().freeze();
    assert_fails(handle.send_shared(b"", &foreign), ErrorKind::ForeignBuffer, &[]);
    assert_fails(handle.send(vec![0; 2 << 20]), ErrorKind::TooLarge, &["1048576"]);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_close_comes_after_all_that_a_handle_queued(t: &Target) {
    let service = service_with_short_queue(t);
    let (mut client, handle) = service.client();
    let accepted = queue_until_stuck(&service, &handle, 1000);
    handle.close();
    assert_eq!(handle.try_send("late").unwrap_err().into_inner(), b"late");
    for number in 0..accepted {
        assert_pattern(&recv_vec(&mut client), number, 1000);
    }
    assert!(client.recv_timeout(HANG_TIMEOUT).unwrap().is_none());
    service.outcome().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn queued_messages_that_were_never_sent_are_counted(t: &Target) {
    let service = service_with_short_queue(t);
    let (client, handle) = service.client();
    queue_until_stuck(&service, &handle, OVER_SOCKET_SLACK);
    let blocked = spawn(t, move || while handle.send(vec![0; 1000]).is_ok() {});
    client.abort();
    assert_fails(service.outcome(), ErrorKind::PeerLost, &["queued messages were never sent"]);
    blocked.join().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn a_close_gives_up_on_a_peer_that_makes_no_room(t: &Target) {
    let service = Service::start_with(
        t,
        one_core().queue_limit(4),
        &small_ring(t).linger(3 * SHORT_WAIT),
        |_, _| {},
    );
    let (_client, handle) = service.client();
    queue_until_stuck(&service, &handle, OVER_SOCKET_SLACK);
    handle.close();
    assert_fails(service.outcome(), ErrorKind::Undelivered, &["linger", "never sent"]);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_connection_that_is_kept_open_answers_after_the_peer_has_finished(t: &Target) {
    let service = Service::start(t, |conn, event| match event {
        Event::Finished => {
            conn.keep_open();
            conn.send(b"finished").unwrap();
        }
        Event::Notified => conn.send(b"notified").unwrap(),
        _ => {}
    });
    let (mut client, handle) = service.client();
    client.finish().unwrap();
    assert_eq!(recv_vec(&mut client), b"finished");
    handle.notify();
    assert_eq!(recv_vec(&mut client), b"notified");
    drop(client);
    service.outcome().unwrap();
    assert!(handle.is_closed());
}

#[scenario(fewer_cards, one_device_mode)]
fn a_shutdown_serves_its_connections_until_they_close(t: &Target) {
    let service = Service::start(t, |conn, event| match event {
        Event::Stopping => conn.send(b"stopping").unwrap(),
        event => echo(conn, event),
    });
    let mut client = service.client().0;
    let control = service.reactor.control();
    let Service { reactor, address, .. } = service;
    let stopping = spawn(t, move || reactor.shutdown(Duration::MAX));
    assert_eq!(recv_vec(&mut client), b"stopping");
    assert_fails(control.connect(&address, ()), ErrorKind::Closed, &["shutting down"]);
    let connect = || ringway::Connection::connect_with(&address, &small_ring(t));
    eventually("the listener is gone", || connect().is_err());
    client.send(b"one more").unwrap();
    assert_eq!(recv_vec(&mut client), b"one more");
    client.close().unwrap();
    stopping.join().unwrap().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn the_end_of_the_grace_period_closes_the_idle_and_reports_the_stuck(t: &Target) {
    let service = service_with_short_queue(t);
    let mut idle = service.client().0;
    let (mut stuck, handle) = service.client();
    queue_until_stuck(&service, &handle, OVER_SOCKET_SLACK);
    let start = Instant::now();
    assert_fails(service.reactor.shutdown(SHORT_WAIT), ErrorKind::Undelivered, &["never sent"]);
    assert!(start.elapsed() >= SHORT_WAIT);
    assert!(idle.recv_timeout(HANG_TIMEOUT).unwrap().is_none());
    let end = std::iter::repeat_with(|| stuck.recv_timeout(HANG_TIMEOUT))
        .find(|got| !matches!(got, Ok(Some(_))));
    assert_fails(end.unwrap(), ErrorKind::PeerLost, &[]);
}
