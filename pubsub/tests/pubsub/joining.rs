//! Joining and leaving, and the history.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use ringway::{Backend, Config, ErrorKind};
use ringway_pubsub::{Delivery, Publisher, PublisherOptions, Subscriber, SubscriberOptions};
use ringway_tests::{Target, assert_fails, eventually, scenario};

use crate::support::*;

#[scenario(fewer_cards)]
fn a_subscriber_that_joins_a_quiet_publisher_gets_the_history_of_each_topic(t: &Target) {
    let mut publisher = bind_with(t, &publisher_options(t).history(2));
    publish_range(&mut publisher, "feed/quiet", 0..1);
    publish_range(&mut publisher, "feed/busy", 1..100);
    publish_range(&mut publisher, "other", 100..101);
    publisher.publish("feed/big", &payload(101, 200_000)).unwrap();

    let address = publisher.local_addr();
    let cases: [(_, &[u64]); 3] = [
        (Delivery::Lossless, &[0, 98, 99, 101]),
        (Delivery::Newest(2), &[99, 101]),
        (Delivery::Latest, &[0, 99, 101]),
    ];
    let mut subscribers = cases.map(|(delivery, history)| {
        let mut subscriber = subscribe_at(t, address.as_str(), "feed/", delivery);
        let numbers: Vec<_> = history.iter().map(|_| number(&next(&mut subscriber))).collect();
        assert_eq!(numbers, history);
        subscriber
    });
    publish_range(&mut publisher, "feed/busy", 102..103);
    for subscriber in &mut subscribers {
        assert_eq!(number(&next(subscriber)), 102);
    }
}

#[scenario(on(shm), because = "the history is the same on every back end")]
fn the_history_forgets_its_oldest_samples_at_its_limit(t: &Target) {
    let mut publisher =
        bind_with(t, &publisher_options(t).history(usize::MAX).max_queue_bytes(10_000));
    for number in 0..1000 {
        publisher.publish(&format!("{number:04}"), &payload(number, 804)).unwrap();
    }
    let mut subscriber = subscribe(t, &publisher, Delivery::Lossless);
    drop(publisher);
    let numbers: Vec<_> =
        std::iter::from_fn(|| subscriber.recv().unwrap()).map(|sample| number(&sample)).collect();
    assert_eq!(numbers, Vec::from_iter(990..1000));
}

#[scenario(fewer_cards, one_device_mode)]
fn a_subscriber_that_joins_a_busy_publisher_has_no_gap_and_nothing_twice(t: &Target) {
    for history in [0, 50] {
        let mut publisher = bind_with(t, &publisher_options(t).history(history));
        let address = publisher.local_addr();
        publish_range(&mut publisher, TOPIC, 0..100);
        let started = AtomicU64::new(100);
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    let number = started.fetch_add(1, SeqCst);
                    publish_range(&mut publisher, TOPIC, number..number + 1);
                    thread::yield_now();
                }
            });
            let joins = scope.spawn(|| {
                for _ in 0..t.scale(50).max(2) {
                    let finished_before = started.load(SeqCst) - 1;
                    let mut subscriber = subscribe_at(t, address.as_str(), "", Delivery::Lossless);
                    let started_after = started.load(SeqCst);
                    let first = number(&next(&mut subscriber));
                    assert!((finished_before..=started_after).contains(&(first + history as u64)));
                    Tally { next: first + 1, received: 1 }
                        .receive_until(&mut subscriber, first + 200);
                }
            });
            let joined = joins.join();
            is_done.store(true, SeqCst);
            joined.unwrap();
        });
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_subscriber_can_join_while_the_publisher_is_blocked(t: &Target) {
    let mut publisher = bind_with(t, &publisher_options(t).history(1));
    let address = publisher.local_addr();
    let stuck = subscribe(t, &publisher, Delivery::Lossless);
    let count = fill_up(&mut publisher, 10_000);
    let monitor = publisher.monitor();
    let blocked = thread::spawn(move || publish_range(&mut publisher, TOPIC, count..count + 1));

    let mut late = subscribe_at(t, address.as_str(), "", Delivery::Latest);
    assert_eq!(number(&next(&mut late)), count - 1);
    assert_eq!(monitor.subscribers()[0].lag, count);
    drop(stuck);
    assert_eq!(number(&next(&mut late)), count);
    blocked.join().unwrap();
    eventually("the publisher is gone", || monitor.subscribers().is_empty());
}

#[scenario(fewer_cards, one_device_mode)]
fn a_subscriber_over_the_limit_is_rejected_until_another_leaves(t: &Target) {
    let publisher = bind_with(t, &publisher_options(t).max_subscribers(2));
    let connect = || {
        Subscriber::connect_with(
            publisher.local_addr(),
            "",
            Delivery::Latest,
            &subscriber_options(t),
        )
    };
    let (first, _second) = (connect().unwrap(), connect().unwrap());
    assert_fails(connect(), ErrorKind::Rejected, &["limit of 2 subscribers"]);
    drop(first);
    eventually("there is room", || connect().is_ok());
}

#[test]
fn one_publisher_serves_shared_memory_and_tcp_at_once() {
    let config = Config::default().secret(b"any bytes, at least 16 of them");
    let options = PublisherOptions::default().config(&config);
    let mut publisher = Publisher::bind_with("auto://127.0.0.1:0", &options).unwrap();
    let auto = publisher.local_addr().to_string();
    let mut subscribers = [auto.clone(), auto.replace("auto", "tcp")].map(|address| {
        let options = SubscriberOptions::default().config(&config);
        Subscriber::connect_with(address, "", Delivery::Lossless, &options).unwrap()
    });
    assert_fails(
        Subscriber::connect(&auto, "", Delivery::Latest),
        ErrorKind::PermissionDenied,
        &[],
    );
    publisher.publish(TOPIC, &payload(0, 64)).unwrap();
    publisher.publish(TOPIC, &payload(1, 1 << 20)).unwrap();
    for subscriber in &mut subscribers {
        Tally::default().receive_until(subscriber, 2);
    }
    let backends: Vec<_> =
        publisher.subscribers().iter().map(|subscriber| subscriber.backend).collect();
    assert_eq!(backends, [Backend::Shm, Backend::Tcp]);
}
