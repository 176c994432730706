//! Subscribers that do not keep up: their lag, their eviction, and the memory that they cost.

use std::time::Duration;

use ringway::{ErrorKind, Pool};
use ringway_pubsub::{Delivery, Subscriber};
use ringway_tests::{Target, assert_fails, cpu_time, eventually, scenario, status_bytes};

use crate::support::*;

#[scenario]
fn a_lossless_subscriber_that_is_behind_is_named_and_loses_nothing(t: &Target) {
    let mut publisher = bind(t);
    let options = subscriber_options(t).name("recorder");
    let mut slow =
        Subscriber::connect_with(publisher.local_addr(), TOPIC, Delivery::Lossless, &options)
            .unwrap();
    let mut other = subscribe(t, &publisher, Delivery::Latest);
    let count = fill_up(&mut publisher, 4000);

    let words = ["\"recorder\"", &format!("{count} samples behind")];
    assert_fails(publisher.try_publish(TOPIC, b"refused"), ErrorKind::Full, &words);
    assert_fails(publisher.try_publish(TOPIC, &[0; 100_000]), ErrorKind::Full, &words);
    let buf = publisher.pool().alloc(10).unwrap();
    assert_fails(
        publisher.publish_buf_timeout(TOPIC, buf, Duration::ZERO),
        ErrorKind::TimedOut,
        &words,
    );
    Tally::default().receive_until(&mut other, count);
    publisher.try_publish("another topic", b"is not held up").unwrap();
    assert_eq!(next(&mut other).topic(), "another topic");

    let mut tally = Tally::default();
    tally.receive_until(&mut slow, count);
    publish_range(&mut publisher, TOPIC, count..count + 1);
    tally.receive_until(&mut slow, count + 1);
    assert_eq!(tally.received, count + 1);
}

#[scenario(fewer_cards)]
fn the_list_of_subscribers_has_their_lag_and_losses(t: &Target) {
    let mut publisher = bind(t);
    let mut lossy = subscribe(t, &publisher, Delivery::Newest(3));
    publish_range(&mut publisher, "lossy", 0..OVER_A_WINDOW);
    let mut lossless = subscribe_at(t, publisher.local_addr().as_str(), TOPIC, Delivery::Lossless);
    let counts = |index: usize, publisher: &ringway_pubsub::Publisher| {
        let subscriber = &publisher.subscribers()[index];
        (subscriber.received, subscriber.missed, subscriber.lag)
    };
    let (received, missed, lag) = counts(0, &publisher);
    assert_eq!((received, missed + lag), (0, OVER_A_WINDOW));
    assert!(lag < OVER_A_WINDOW / 5);

    let mut tally = Tally::default();
    tally.receive_until(&mut lossy, OVER_A_WINDOW);
    eventually("the lossy one has reported", || {
        assert!(lossy.try_recv().unwrap().message().is_none());
        counts(0, &publisher) == (tally.received, OVER_A_WINDOW - tally.received, 0)
    });

    publish_range(&mut publisher, TOPIC, 0..20);
    assert_eq!(counts(1, &publisher), (0, 0, 20));
    Tally::default().receive_until(&mut lossless, 20);
    let waiting = std::thread::spawn(move || lossless.recv());
    eventually("the lossless one has reported from inside its wait", || {
        counts(1, &publisher) == (20, 0, 0)
    });

    let status = &publisher.subscribers()[1];
    assert_eq!(
        (status.id, status.prefix.as_str(), status.delivery),
        (2, TOPIC, Delivery::Lossless)
    );
    assert_eq!(
        status.peer_credentials.and_then(|peer| peer.pid),
        t.is_shm().then(std::process::id)
    );
    drop(lossy);
    eventually("the one that has left is gone", || publisher.subscribers().len() == 1);
    drop(publisher);
    assert!(waiting.join().unwrap().unwrap().is_none());
}

#[scenario(fewer_cards)]
fn an_evicted_subscriber_gets_a_prefix_and_then_the_reason(t: &Target) {
    let limits = [
        (publisher_options(t).evict_after(Duration::from_millis(200)), "waiting for 200ms"),
        (publisher_options(t).evict_at_bytes(100_000), "more than 100000 bytes behind"),
    ];
    for (options, reason) in limits {
        let mut publisher = bind_with(t, &options);
        let mut stuck = subscribe(t, &publisher, Delivery::Lossless);
        let mut lossy = subscribe(t, &publisher, Delivery::Latest);
        let mut count = 0;
        while publisher.subscribers().len() == 2 {
            publisher.publish(TOPIC, &payload(count, 4000)).unwrap();
            count += 1;
        }
        // Longer than an abort waits on TCP for its reason to leave.
        std::thread::sleep(Duration::from_millis(200));
        let mut tally = Tally::default();
        let address = publisher.local_addr();
        assert_fails(
            tally.receive_rest(&mut stuck),
            ErrorKind::Evicted,
            &[reason, address.as_str()],
        );
        assert_fails(stuck.recv(), ErrorKind::Evicted, &[reason]);
        assert!(tally.received == tally.next && tally.next < count);
        Tally::default().receive_until(&mut lossy, count);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn within_its_byte_limit_a_lossless_subscriber_neither_blocks_nor_loses(t: &Target) {
    let mut publisher =
        bind_with(t, &publisher_options(t).history(2000).evict_at_bytes(2000 * 1200));
    let mut publish = |numbers: std::ops::Range<u64>| {
        numbers.for_each(|number| publisher.try_publish(TOPIC, &payload(number, 1000)).unwrap());
        publisher.local_addr()
    };
    let mut subscriber = subscribe_at(t, publish(0..2000).as_str(), "", Delivery::Lossless);
    publish(2000..4000);
    let mut tally = Tally::default();
    tally.receive_until(&mut subscriber, 4000);
    assert_eq!(tally.received, 4000);
}

#[scenario(
    on(tcp),
    because = "only there does an evicted subscriber stay until it has read the reason"
)]
fn an_evicted_subscriber_gives_its_place_to_a_new_one(t: &Target) {
    let mut publisher = bind_with(t, &publisher_options(t).max_subscribers(1).evict_at_bytes(0));
    let _stuck = subscribe(t, &publisher, Delivery::Lossless);
    while !publisher.subscribers().is_empty() {
        publisher.publish(TOPIC, &[0; 10_000]).unwrap();
    }
    let mut new = subscribe(t, &publisher, Delivery::Lossless);
    publish_range(&mut publisher, TOPIC, 0..1);
    assert_eq!(number(&next(&mut new)), 0);
}

#[scenario(on(sockets), because = "the limit is the same on every back end")]
fn memory_is_bounded_whatever_subscribers_ask_for(t: &Target) {
    t.alone(|t| {
        let mut publisher = bind_with(t, &publisher_options(t).max_queue_bytes(1 << 20));
        let stuck = [Delivery::Newest(usize::MAX), Delivery::Latest]
            .map(|delivery| subscribe(t, &publisher, delivery));
        let before = status_bytes("VmRSS");
        for number in 0..100_000 {
            publisher.publish(&format!("topic {number}"), &payload(number, 1000)).unwrap();
        }
        let growth = status_bytes("VmRSS").saturating_sub(before);
        assert!(growth < 10 << 20, "{growth} bytes for 100 MB of samples");
        for mut subscriber in stuck {
            Tally::default().receive_until(&mut subscriber, 100_000);
        }
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn stuck_lossy_subscribers_leave_the_publisher_room_in_a_small_pool(t: &Target) {
    let pool = Pool::with_limit(4 << 20);
    let mut publisher = bind_with(t, &publisher_options(t).pool(&pool).history(1000));
    let topics = ["a", "b", "c"];
    let address = publisher.local_addr();
    let stuck =
        topics.map(|topic| subscribe_at(t, address.as_str(), topic, Delivery::Newest(1000)));
    for number in 0..200 {
        for topic in topics {
            publisher.try_publish(topic, &payload(number, 64 << 10)).unwrap();
        }
    }
    for mut subscriber in stuck {
        Tally::default().receive_until(&mut subscriber, 200);
    }
}

#[scenario(on(sockets), because = "on RDMA locked memory runs short first")]
fn stuck_subscribers_that_would_fill_the_pool_are_evicted(t: &Target) {
    // More than a TCP socket's buffers take.
    const FRAME: usize = 8 << 20;
    let pool = Pool::with_limit(6 * FRAME);
    let mut publisher = bind_with(t, &publisher_options(t).pool(&pool));
    let mut healthy = subscribe(t, &publisher, Delivery::Latest);
    let mut tally = Tally::default();
    let mut stuck = Vec::new();
    for number in 0..7 {
        stuck.push(subscribe(t, &publisher, Delivery::Latest));
        let frame = payload(number, FRAME);
        // An allocation fails if all that is missing has been kept for a second.
        eventually("the pool has room", || publisher.try_publish(TOPIC, &frame).is_ok());
        tally.receive_until(&mut healthy, number + 1);
    }
    let error = Tally::default().receive_rest(&mut stuck[0]).unwrap_err();
    assert!(t.is_tcp() || error.to_string().contains("short of its pool"), "{error}");
}

#[scenario(on(shm), because = "the queues are the same on every back end")]
fn a_short_pool_costs_no_sample_that_is_not_in_it(t: &Target) {
    let pool = Pool::with_limit(4 << 20);
    let mut publisher = bind_with(t, &publisher_options(t).pool(&pool));
    let _most_of_it = pool.alloc(5 << 19).unwrap();
    let address = publisher.local_addr();
    let mut ticks = subscribe_at(t, address.as_str(), TOPIC, Delivery::Newest(100_000));
    let mut latest = subscribe(t, &publisher, Delivery::Latest);
    publish_range(&mut publisher, TOPIC, 0..OVER_A_WINDOW);
    for number in 0..20 {
        publisher.publish("frame", &payload(number, 64 << 10)).unwrap();
    }
    let mut tally = Tally::default();
    tally.receive_until(&mut ticks, OVER_A_WINDOW);
    assert_eq!(tally.received, OVER_A_WINDOW);
    Tally::default().receive_until(&mut latest, OVER_A_WINDOW);
}

#[scenario(on(sockets), because = "the limits are the same on every back end")]
fn a_subscriber_that_has_just_joined_is_not_behind(t: &Target) {
    let mut waiting = bind(t);
    let mut evicting = bind_with(t, &publisher_options(t).evict_at_bytes(1000));
    for _ in 0..50 {
        let mut subscriber = subscribe(t, &waiting, Delivery::Lossless);
        (0..10).for_each(|number| waiting.try_publish(TOPIC, &payload(number, 8)).unwrap());
        Tally::default().receive_until(&mut subscriber, 10);
        let mut subscriber = subscribe(t, &evicting, Delivery::Lossless);
        publish_range(&mut evicting, TOPIC, 0..10);
        Tally::default().receive_until(&mut subscriber, 10);
        drop(subscriber);
        eventually("it has left", || evicting.subscribers().is_empty());
    }
}

#[scenario(on(shm), because = "the limits are the same on every back end")]
fn the_time_for_reading_the_history_evicts_nobody(t: &Target) {
    let options = publisher_options(t).history(2000).evict_after(Duration::from_millis(20));
    let mut publisher = bind_with(t, &options);
    (0..2000).for_each(|number| publisher.publish(TOPIC, &payload(number, 1000)).unwrap());
    let mut subscriber = subscribe(t, &publisher, Delivery::Lossless);
    publish_range(&mut publisher, TOPIC, 2000..2010);
    std::thread::sleep(Duration::from_millis(100));
    Tally::default().receive_until(&mut subscriber, 2010);
}

#[scenario(on(sockets), because = "the model's own threads use processor time")]
fn a_publish_sleeps_even_if_the_one_before_it_has_timed_out(t: &Target) {
    t.alone(|t| {
        let mut publisher = bind(t);
        let _stuck = subscribe(t, &publisher, Delivery::Lossless);
        while publisher.publish_timeout(TOPIC, &[0; 4000], Duration::from_millis(20)).is_ok() {}
        let (wait, before) = (Duration::from_millis(300), cpu_time());
        while publisher.publish_timeout(TOPIC, &[0; 4000], wait).is_ok() {}
        let used = cpu_time() - before;
        assert!(used < wait / 5, "it has used {used:?}");
        publisher.abort();
    });
}
