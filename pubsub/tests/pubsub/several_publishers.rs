//! A subscriber of several publishers, and one that connects again.

use std::thread;
use std::time::Duration;

use ringway::{ErrorKind, TryRecv};
use ringway_pubsub::{Delivery, Publisher, Subscriber};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, scenario};

use crate::support::*;

#[scenario(fewer_cards)]
fn each_publisher_keeps_its_order_and_the_feed_ends_with_the_last(t: &Target) {
    for delivery in [Delivery::Lossless, Delivery::Newest(7), Delivery::Latest] {
        let publishers = [bind(t), bind(t), bind(t)];
        let mut subscriber = subscribe(t, &publishers[0], delivery);
        for (index, publisher) in publishers.iter().enumerate().skip(1) {
            assert_eq!(subscriber.add(publisher.local_addr(), "feed/").unwrap(), index);
        }
        let counts = [0, 1, 10].map(|factor| factor * t.scale(5000) as u64);
        let mut tallies = [(); 3].map(|()| Tally::default());
        thread::scope(|scope| {
            for (mut publisher, count) in publishers.into_iter().zip(counts) {
                scope.spawn(move || publish_range(&mut publisher, TOPIC, 0..count));
            }
            while let Some(sample) = subscriber.recv().unwrap() {
                tallies[sample.subscription()].add(&sample);
            }
        });
        assert_eq!(tallies.map(|tally| tally.next), counts);
    }
}

#[scenario(on(shm), because = "there a sample has arrived when `publish` returns")]
fn publishers_take_turns(t: &Target) {
    let (mut first, mut second) = (bind(t), bind(t));
    let mut subscriber = subscribe(t, &first, Delivery::Lossless);
    subscriber.add(second.local_addr(), "").unwrap();
    publish_range(&mut first, TOPIC, 0..500);
    publish_range(&mut second, TOPIC, 0..3);
    let order = [(); 7].map(|()| next(&mut subscriber).subscription());
    assert_eq!(order, [0, 1, 0, 1, 0, 1, 0]);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_publisher_that_is_lost_is_reported_once_and_the_others_go_on(t: &Target) {
    let (lost, mut other) = (bind(t), bind(t));
    let mut subscriber = subscribe(t, &lost, Delivery::Latest);
    subscriber.add(other.local_addr(), "").unwrap();
    let address = lost.local_addr();
    crash(lost);
    assert_fails(subscriber.recv(), ErrorKind::PeerLost, &[address.as_str()]);
    assert!(matches!(subscriber.try_recv(), Ok(TryRecv::Empty)));
    publish_range(&mut other, TOPIC, 0..1);
    drop(other);
    assert_eq!(next(&mut subscriber).subscription(), 1);
    assert!(subscriber.recv().unwrap().is_none());
}

/// Binds where an earlier publisher was. On RDMA its connections keep the port for a moment.
fn bind_again(t: &Target, address: &str) -> Publisher {
    let mut publisher = None;
    eventually("the address is free", || {
        publisher = Publisher::bind_with(address, &publisher_options(t).history(10)).ok();
        publisher.is_some()
    });
    publisher.unwrap()
}

#[scenario(fewer_cards, one_device_mode)]
fn a_subscriber_that_reconnects_can_start_first_and_outlives_its_publishers(t: &Target) {
    let address = bind(t).local_addr().to_string();
    let options = subscriber_options(t).reconnect(Duration::MAX);
    let (received_tx, received) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut subscriber =
                Subscriber::connect_with(&address, "", Delivery::Lossless, &options).unwrap();
            for _ in 0..6 {
                let sample = next(&mut subscriber);
                received_tx.send((number(&sample), sample.follows_reconnect())).unwrap();
            }
        });
        thread::sleep(Duration::from_millis(50));
        for (run, end) in (0..).zip([crash, drop, drop]) {
            let mut publisher = bind_again(t, &address);
            publish_range(&mut publisher, TOPIC, 2 * run..2 * run + 2);
            let samples = [(); 2].map(|()| received.recv_timeout(HANG_TIMEOUT).unwrap());
            assert_eq!(samples, [(2 * run, run > 0), (2 * run + 1, false)]);
            end(publisher);
        }
    });
}

#[scenario(on(sockets), because = "on RDMA an address with no listener may take long to fail")]
fn a_subscriber_that_gives_up_reconnecting_reports_how_its_publisher_ended(t: &Target) {
    let options = subscriber_options(t).reconnect(Duration::from_millis(50));
    let connect = |address: &str| Subscriber::connect_with(address, "", Delivery::Latest, &options);
    let (closed, lost) = (bind(t), bind(t));
    let address = lost.local_addr();
    let mut of_closed = connect(closed.local_addr().as_str()).unwrap();
    let mut of_lost = connect(address.as_str()).unwrap();
    drop(closed);
    crash(lost);
    assert!(of_closed.recv().unwrap().is_none());
    assert_fails(of_lost.recv(), ErrorKind::PeerLost, &[address.as_str(), "nobody listens"]);
    assert_fails(connect(address.as_str()), ErrorKind::Refused, &[]);
}

#[scenario(fewer_cards, one_device_mode)]
fn an_evicted_subscriber_that_reconnects_resumes_in_the_history(t: &Target) {
    let mut publisher =
        bind_with(t, &publisher_options(t).history(usize::MAX).evict_at_bytes(10_000));
    let options = subscriber_options(t).reconnect(HANG_TIMEOUT);
    let mut subscriber =
        Subscriber::connect_with(publisher.local_addr(), "", Delivery::Lossless, &options).unwrap();
    let mut count = 0;
    while !publisher.subscribers().is_empty() {
        publisher.publish(TOPIC, &payload(count, 4000)).unwrap();
        count += 1;
    }
    let mut tally = Tally::default();
    assert_fails(tally.receive_rest(&mut subscriber), ErrorKind::Evicted, &[]);
    let first = next(&mut subscriber);
    assert!(first.follows_reconnect());
    tally.add(&first);
    tally.receive_until(&mut subscriber, count);
    assert_eq!(tally.received, count);
}
