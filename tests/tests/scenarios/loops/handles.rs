//! Replies from other threads, and shutting a reactor down.

use std::time::{Duration, Instant};

use ringway::reactor::{Event, Handle};
use ringway::{ErrorKind, Pool};

use super::support::{MOMENT, Service, echo, next, one_core, small, spawn};
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, eventually, pattern, scenario,
};

/// A TCP socket that is not writable may still take over a megabyte. A full queue of messages this long
/// cannot go all the same.
const UNSWALLOWABLE: usize = 1 << 20;

fn tight(t: &Target) -> Service {
    Service::start_with(
        t,
        one_core().queue_limit(4),
        &small(t).max_message_size(1 << 20),
        |_, _| {},
    )
}

/// Sends until neither the peer nor the queue has room, and returns how many were accepted.
fn clog(service: &Service, handle: &Handle, len: usize) -> u64 {
    let stalls = |number: &u64| {
        handle.send_timeout(pattern(*number, len), 3 * MOMENT).is_err_and(|refused| {
            // The queue is also full while the reactor's thread waits for a processor.
            service.await_turn(handle);
            handle.try_send(refused.into_inner()).is_err()
        })
    };
    (0..1 << 20).find(stalls).expect("the queue has no bound")
}

#[scenario(fewer_cards, one_device_mode)]
fn workers_reply_in_order_through_a_bounded_queue(t: &Target) {
    let (service, count) = (tight(t), t.scale(2000) as u64);
    let (mut client, handle) = service.client();
    let work = |worker: u8| {
        let handle = handle.clone();
        let reply =
            move |number| handle.send([vec![worker], pattern(number, 99)].concat()).unwrap();
        spawn(t, move || (0..count).for_each(reply))
    };
    let (workers, mut got) = ([0, 1, 2].map(work), [0; 3]);
    while got != [count; 3] {
        let reply = next(&mut client);
        assert_pattern(&reply[1..], got[usize::from(reply[0])], 99);
        got[usize::from(reply[0])] += 1;
    }
    workers.into_iter().for_each(|worker| worker.join().unwrap());

    let payload = handle.pool().unwrap().alloc(70_000).unwrap().freeze();
    handle.send_shared(b"head", &payload).unwrap();
    assert_eq!(client.recv_timeout(HANG_TIMEOUT).unwrap().unwrap().header(), b"head");
    let foreign = Pool::new().alloc(1).unwrap().freeze();
    assert_fails(handle.send_shared(b"", &foreign), ErrorKind::ForeignBuffer, &[]);
    assert_fails(handle.send(vec![0; 2 << 20]), ErrorKind::TooLarge, &["1048576"]);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_close_goes_behind_all_that_a_handle_accepted(t: &Target) {
    let service = tight(t);
    let (mut client, handle) = service.client();
    let accepted = clog(&service, &handle, 1000);
    handle.close();
    assert_eq!(handle.try_send("late").unwrap_err().into_inner(), b"late");
    (0..accepted).for_each(|number| assert_pattern(&next(&mut client), number, 1000));
    assert!(client.recv_timeout(HANG_TIMEOUT).unwrap().is_none());
    service.outcome().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn what_a_handle_accepted_in_vain_is_counted(t: &Target) {
    let service = tight(t);
    let (client, handle) = service.client();
    clog(&service, &handle, UNSWALLOWABLE);
    let blocked = spawn(t, move || while handle.send(vec![0; 1000]).is_ok() {});
    client.abort();
    assert_fails(service.outcome(), ErrorKind::PeerLost, &["queued messages were never sent"]);
    blocked.join().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn a_close_gives_up_on_a_peer_that_makes_no_room(t: &Target) {
    let service =
        Service::start_with(t, one_core().queue_limit(4), &small(t).linger(3 * MOMENT), |_, _| {});
    let (_client, handle) = service.client();
    clog(&service, &handle, UNSWALLOWABLE);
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
    assert_eq!(next(&mut client), b"finished");
    handle.notify();
    assert_eq!(next(&mut client), b"notified");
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
    let (mut client, control) = (service.client().0, service.reactor.control());
    let Service { reactor, address, .. } = service;
    let stopping = spawn(t, move || reactor.shutdown(Duration::MAX));
    assert_eq!(next(&mut client), b"stopping");
    assert_fails(control.connect(&address, ()), ErrorKind::Closed, &["shutting down"]);
    let connect = || ringway::Connection::connect_with(&address, &small(t));
    eventually("the listener is gone", || connect().is_err());
    client.send(b"one more").unwrap();
    assert_eq!(next(&mut client), b"one more");
    client.close().unwrap();
    stopping.join().unwrap().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn the_end_of_the_grace_period_closes_the_idle_and_reports_the_stuck(t: &Target) {
    let service = tight(t);
    let (mut idle, (mut stuck, handle)) = (service.client().0, service.client());
    clog(&service, &handle, UNSWALLOWABLE);
    let start = Instant::now();
    assert_fails(service.reactor.shutdown(MOMENT), ErrorKind::Undelivered, &["never sent"]);
    assert!(start.elapsed() >= MOMENT);
    assert!(idle.recv_timeout(HANG_TIMEOUT).unwrap().is_none());
    let end = std::iter::repeat_with(|| stuck.recv_timeout(HANG_TIMEOUT))
        .find(|got| !matches!(got, Ok(Some(_))));
    assert_fails(end.unwrap(), ErrorKind::PeerLost, &[]);
}
