//! What each kind of delivery gives.

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use ringway::{ErrorKind, TryRecv};
use ringway_pubsub::Delivery;
use ringway_tests::{Target, assert_fails, scenario, seed};

use crate::support::*;

const DELIVERIES: [Delivery; 4] =
    [Delivery::Lossless, Delivery::Newest(1), Delivery::Newest(100), Delivery::Latest];

#[scenario]
fn every_sample_of_any_size_is_received_or_counted(t: &Target) {
    let mut publisher = bind(t);
    let count = t.scale(20_000) as u64;
    let readers = DELIVERIES.map(|delivery| {
        let mut subscriber = subscribe(t, &publisher, delivery);
        thread::spawn(move || {
            let mut tally = Tally::default();
            tally.receive_rest(&mut subscriber).unwrap();
            assert_eq!(tally.next, count);
            assert!(delivery != Delivery::Lossless || tally.received == count);
        })
    });
    let mut random = fastrand::Rng::with_seed(seed());
    for number in 0..count {
        let max_len = random.choice([100, 100, 100, 100, 100, 5000, 20_000, 100_000]).unwrap();
        let bytes = payload(number, random.usize(8..max_len));
        match random.u8(..3) {
            0 => publisher.publish(TOPIC, &bytes),
            1 => publisher.publish_in_place(TOPIC, bytes.len(), |to| to.copy_from_slice(&bytes)),
            _ => {
                let mut buf = publisher.pool().alloc(bytes.len()).unwrap();
                buf.copy_from_slice(&bytes);
                publisher.publish_buf(TOPIC, buf)
            }
        }
        .unwrap();
    }
    publisher.close().unwrap();
    readers.into_iter().for_each(|reader| reader.join().unwrap());
}

#[scenario(fewer_cards, one_device_mode)]
fn a_subscriber_gets_only_the_topics_of_its_prefix(t: &Target) {
    let mut publisher = bind(t);
    let address = publisher.local_addr();
    let longest = "é".repeat(100);
    let topics = ["frames", "frames/left", "frames/right", "status", "f", &longest];
    let cases: [(&str, &[&str]); 4] = [
        ("", &topics),
        ("frames/", &topics[1..3]),
        ("frames/left!", &[]),
        (&longest, &topics[5..]),
    ];
    let subscribers =
        cases.map(|(prefix, _)| subscribe_at(t, address.as_str(), prefix, Delivery::Lossless));
    for topic in topics {
        publisher.publish(topic, b"").unwrap();
    }
    let sent: Vec<_> = publisher.subscribers().iter().map(|subscriber| subscriber.lag).collect();
    assert_eq!(sent, [6, 2, 0, 1], "the publisher does the filtering");
    drop(publisher);
    for (mut subscriber, (_, expected)) in subscribers.into_iter().zip(cases) {
        let samples: Vec<_> = std::iter::from_fn(|| subscriber.recv().unwrap()).collect();
        assert_eq!(Vec::from_iter(samples.iter().map(|sample| sample.topic())), expected);
        assert!(samples.iter().all(|sample| sample.is_empty()));
    }
}

#[scenario(fewer_cards)]
fn samples_built_in_place_are_aligned_at_both_ends(t: &Target) {
    let mut publisher = bind(t);
    let mut subscribers = Vec::new();
    for delivery in [Delivery::Newest(10), Delivery::Lossless] {
        subscribers.push(subscribe(t, &publisher, delivery));
        for len in [8, 100, 5000, 100_000] {
            let fill = |bytes: &mut [u8]| {
                assert_eq!((bytes.len(), bytes.as_ptr().addr() % 16), (len, 0));
                bytes.copy_from_slice(&payload(7, len));
            };
            publisher.publish_in_place("odd", len, fill).unwrap();
            for subscriber in &mut subscribers {
                let sample = next(subscriber);
                assert_eq!(
                    (number(&sample), sample.len(), sample.as_ptr().addr() % 16),
                    (7, len, 0)
                );
            }
        }
    }
}

/// A catch-up has a time limit, which an emulated device can miss. So this checks only what holds even then.
#[scenario]
fn a_lossy_subscriber_gets_the_last_samples_with_no_further_call_by_the_publisher(t: &Target) {
    let mut publisher = bind(t);
    let mut newest = subscribe(t, &publisher, Delivery::Newest(10));
    let mut latest = subscribe(t, &publisher, Delivery::Latest);
    publish_range(&mut publisher, TOPIC, 0..OVER_A_WINDOW);

    let mut tally = Tally::default();
    tally.receive_until(&mut newest, OVER_A_WINDOW - 10 + 1);
    for number_due in OVER_A_WINDOW - 9..OVER_A_WINDOW {
        let sample = next(&mut newest);
        assert_eq!((number(&sample), sample.missed()), (number_due, 0));
    }
    Tally::default().receive_until(&mut latest, OVER_A_WINDOW);
    for mut subscriber in [newest, latest] {
        assert!(matches!(subscriber.try_recv(), Ok(TryRecv::Empty)));
        assert_fails(subscriber.recv_timeout(Duration::from_millis(1)), ErrorKind::TimedOut, &[]);
    }
}

#[scenario(on(sockets), because = "a catch-up must take under 100 ms")]
fn a_subscriber_that_was_away_gets_the_newest_sample_first(t: &Target) {
    let mut publisher = bind(t);
    let mut subscriber = subscribe(t, &publisher, Delivery::Latest);
    let mut published = 0;
    for (count, len) in [(OVER_A_WINDOW, 64), (30, 100_000), (OVER_A_WINDOW, 64)] {
        for number in published..published + count {
            publisher.publish(TOPIC, &payload(number, len)).unwrap();
        }
        published += count;
        thread::sleep(Duration::from_millis(100));
        let sample = next(&mut subscriber);
        assert_eq!((number(&sample), sample.missed()), (published - 1, count - 1));
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn latest_keeps_a_quiet_topic_beside_busy_ones(t: &Target) {
    let mut publisher = bind(t);
    let mut subscriber = subscribe(t, &publisher, Delivery::Latest);
    for number in 0..OVER_A_WINDOW / 2 {
        publish_range(&mut publisher, "busy/1", number..number + 1);
        publish_range(&mut publisher, "busy/2", number..number + 1);
        if number == 1000 {
            publish_range(&mut publisher, "quiet", 0..1);
        }
    }
    publisher.close().unwrap();
    let mut tallies = HashMap::<String, Tally>::new();
    while let Some(sample) = subscriber.recv().unwrap() {
        tallies.entry(sample.topic().into()).or_default().add(&sample);
    }
    let counts = ["busy/1", "busy/2", "quiet"].map(|topic| tallies[topic].next);
    assert_eq!(counts, [OVER_A_WINDOW / 2, OVER_A_WINDOW / 2, 1]);
}

#[scenario(on(shm), because = "there a sample has arrived when `publish` returns")]
fn busy_topics_take_turns_at_a_slow_subscriber(t: &Target) {
    let mut publisher = bind(t);
    let mut subscriber = subscribe(t, &publisher, Delivery::Latest);
    let topics = ["a", "b", "c"];
    for round in 0..9 {
        for topic in topics {
            publish_range(&mut publisher, topic, round..round + 1);
        }
        let sample = next(&mut subscriber);
        assert_eq!((sample.topic(), number(&sample)), (topics[round as usize % 3], round));
    }
}
