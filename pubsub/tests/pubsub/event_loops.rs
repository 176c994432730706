//! The pollable and the async forms.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::thread;
use std::time::Duration;

use futures_core::Stream;
use ringway::{ErrorKind, Interest, Poller, TryRecv, WatchedFd};
use ringway_pubsub::{Delivery, Publisher, Subscriber, tokio as asynchronous};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};

use crate::support::*;

/// An event loop of one file descriptor.
struct Loop(Poller);

impl Loop {
    fn new(descriptor: BorrowedFd<'_>) -> Self {
        let mut poller = Poller::new().unwrap();
        let duplicate: OwnedFd = descriptor.try_clone_to_owned().unwrap();
        poller.insert(WatchedFd::new(duplicate).unwrap(), Interest::READABLE);
        Self(poller)
    }

    fn is_readable_within(&mut self, timeout: Duration) -> bool {
        let mut found = Vec::new();
        self.0.wait(&mut found, Some(timeout)).unwrap();
        !found.is_empty()
    }
}

#[scenario(fewer_cards)]
fn an_event_loop_that_takes_one_sample_a_turn_gets_every_last_one(t: &Target) {
    for (delivery, publishers) in
        [(Delivery::Lossless, 1), (Delivery::Latest, 1), (Delivery::Newest(50), 2)]
    {
        let publishers = Vec::from_iter((0..publishers).map(|_| bind(t)));
        let mut subscriber = subscribe(t, &publishers[0], delivery);
        let mut event_loop = Loop::new(subscriber.descriptor().unwrap());
        for publisher in &publishers[1..] {
            subscriber.add(publisher.local_addr(), "").unwrap();
        }
        let count = t.scale(20_000) as u64;
        let mut tallies = Vec::from_iter(publishers.iter().map(|_| Tally::default()));
        let threads = Vec::from_iter(publishers.into_iter().map(|mut publisher| {
            thread::spawn(move || {
                for burst in (0..count).step_by(100) {
                    publish_range(&mut publisher, TOPIC, burst..burst + 100);
                    thread::sleep(Duration::from_micros(burst % 300));
                }
                publisher
            })
        }));
        while tallies.iter().any(|tally| tally.next < count) {
            assert!(event_loop.is_readable_within(HANG_TIMEOUT), "a wake-up was lost");
            if let TryRecv::Message(sample) = subscriber.try_recv().unwrap() {
                tallies[sample.subscription()].add(&sample);
            }
        }
        let publishers = Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()));

        let mut turns = 0;
        while event_loop.is_readable_within(Duration::from_millis(100)) {
            assert!(matches!(subscriber.try_recv(), Ok(TryRecv::Empty)));
            turns += 1;
            assert!(turns < 100, "an idle subscriber keeps its loop busy");
        }
        drop(publishers);
        while !matches!(subscriber.try_recv(), Ok(TryRecv::Closed)) {
            assert!(event_loop.is_readable_within(HANG_TIMEOUT), "the end woke nobody");
        }
    }
}

#[scenario(on(sockets), because = "on RDMA the address is not free at once")]
fn an_event_loop_is_woken_to_connect_again(t: &Target) {
    let publisher = bind(t);
    let address = publisher.local_addr();
    let options = subscriber_options(t).reconnect(Duration::MAX);
    let mut subscriber =
        Subscriber::connect_with(&address, "", Delivery::Latest, &options).unwrap();
    let mut event_loop = Loop::new(subscriber.descriptor().unwrap());
    drop(publisher);
    let restart = thread::spawn({
        let options = publisher_options(t).history(1);
        move || {
            thread::sleep(Duration::from_millis(100));
            let mut publisher = Publisher::bind_with(address, &options).unwrap();
            publish_range(&mut publisher, TOPIC, 5..6);
            publisher
        }
    });
    let sample = loop {
        assert!(event_loop.is_readable_within(HANG_TIMEOUT));
        if let Some(sample) = subscriber.try_recv().unwrap().message() {
            break sample;
        }
    };
    assert_eq!((number(&sample), sample.follows_reconnect()), (5, true));
    restart.join().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn a_publishers_descriptor_is_readable_when_it_has_room_again(t: &Target) {
    let mut publisher = bind(t);
    let mut event_loop = Loop::new(publisher.descriptor().unwrap());
    let mut subscriber = subscribe(t, &publisher, Delivery::Lossless);
    assert!(event_loop.is_readable_within(Duration::ZERO));
    let count = fill_up(&mut publisher, 4000);
    assert_fails(publisher.try_publish(TOPIC, b"no room"), ErrorKind::Full, &[]);
    assert!(!event_loop.is_readable_within(Duration::ZERO));
    Tally::default().receive_until(&mut subscriber, count);
    assert!(event_loop.is_readable_within(HANG_TIMEOUT));
    publisher.try_publish(TOPIC, b"room").unwrap();
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[scenario(fewer_cards)]
fn tasks_on_one_thread_publish_and_receive_though_their_calls_are_cancelled(t: &Target) {
    let count = t.scale(10_000) as u64;
    runtime().block_on(async {
        let mut publisher =
            asynchronous::Publisher::bind_with(&t.address, &publisher_options(t)).await.unwrap();
        let mut tasks = Vec::new();
        for delivery in [Delivery::Lossless, Delivery::Latest] {
            let options = subscriber_options(t);
            let connecting = asynchronous::Subscriber::connect_with(
                publisher.local_addr(),
                "",
                delivery,
                &options,
            );
            let mut subscriber = connecting.await.unwrap();
            tasks.push(tokio::spawn(async move {
                let mut tally = Tally::default();
                loop {
                    match subscriber.recv_timeout(Duration::from_micros(50)).await {
                        Ok(Some(sample)) => tally.add(&sample),
                        Ok(None) => return tally,
                        Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut),
                    }
                    if tally.received % 500 == 1 {
                        tokio::time::sleep(Duration::from_millis(5)).await;
                    }
                }
            }));
        }
        let mut number = 0;
        while number < count {
            let bytes = payload(number, [64, 3000, 3000, 50_000][number as usize % 4]);
            let publishing = async {
                match number % 3 {
                    0 => {
                        publisher
                            .publish_in_place(TOPIC, bytes.len(), |to| to.copy_from_slice(&bytes))
                            .await
                    }
                    _ => publisher.publish(TOPIC, &bytes).await,
                }
            };
            if let Ok(published) = tokio::time::timeout(Duration::from_micros(50), publishing).await
            {
                published.unwrap();
                number += 1;
            }
        }
        publisher.close().await.unwrap();
        let lossy = tasks.pop().unwrap().await.unwrap();
        let lossless = tasks.pop().unwrap().await.unwrap();
        assert_eq!((lossless.received, lossless.next, lossy.next), (count, count, count));
    });
}

#[scenario(on(sockets), because = "it is the same on every back end")]
fn a_stream_has_the_samples_and_the_failure_and_then_ends(t: &Target) {
    let mut publisher = bind(t);
    let subscriber = subscribe(t, &publisher, Delivery::Lossless);
    runtime().block_on(async {
        let mut stream = asynchronous::Subscriber::try_from(subscriber).unwrap();
        let mut next =
            async || std::future::poll_fn(|context| Pin::new(&mut stream).poll_next(context)).await;
        publish_range(&mut publisher, TOPIC, 0..1);
        assert_eq!(number(&next().await.unwrap().unwrap()), 0);
        crash(publisher);
        assert_fails(next().await.unwrap(), ErrorKind::PeerLost, &[]);
        assert!(next().await.is_none());
    });
}

#[scenario(on(sockets), because = "it is the same on every back end")]
fn an_async_publish_that_times_out_names_the_subscriber_and_publishes_nothing(t: &Target) {
    let mut publisher = bind(t);
    let subscriber = subscribe(t, &publisher, Delivery::Lossless);
    let count = fill_up(&mut publisher, 4000);
    runtime().block_on(async {
        let mut publisher = asynchronous::Publisher::from(publisher);
        let brief = Duration::from_millis(10);
        let copied = publisher.publish_timeout(TOPIC, b"late", brief).await;
        assert_fails(copied, ErrorKind::TimedOut, &["subscriber 1"]);
        let buf = publisher.pool().alloc(100).unwrap();
        let pooled = publisher.publish_buf_timeout(TOPIC, buf, brief).await;
        assert_fails(pooled, ErrorKind::TimedOut, &["subscriber 1"]);

        let mut subscriber = asynchronous::Subscriber::try_from(subscriber).unwrap();
        for expected in 0..count {
            assert_eq!(number(&subscriber.recv().await.unwrap().unwrap()), expected);
        }
        assert!(matches!(subscriber.try_recv(), Ok(TryRecv::Empty)));
        publisher.publish_timeout(TOPIC, &payload(count, 64), HANG_TIMEOUT).await.unwrap();
        assert_eq!(number(&subscriber.recv().await.unwrap().unwrap()), count);
    });
}

#[scenario(on(sockets), because = "it is the same on every back end")]
fn an_async_publisher_that_is_dropped_blocks_no_task_and_delivers(t: &Target) {
    let mut publisher = bind(t);
    let subscriber = subscribe(t, &publisher, Delivery::Lossless);
    let count = fill_up(&mut publisher, 4000);
    runtime().block_on(async {
        let monitor = publisher.monitor();
        drop(asynchronous::Publisher::from(publisher));
        assert_eq!(monitor.subscribers()[0].lag, count);
        let mut subscriber = asynchronous::Subscriber::try_from(subscriber).unwrap();
        let mut tally = Tally::default();
        while let Some(sample) = subscriber.recv().await.unwrap() {
            tally.add(&sample);
        }
        assert_eq!(tally.received, count);
    });
}
