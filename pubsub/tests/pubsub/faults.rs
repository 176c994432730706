//! Processes that are stopped, killed or forked, and very many subscribers.

use std::thread;
use std::time::Duration;

use ringway::ErrorKind;
use ringway_pubsub::{Delivery, Subscriber};
use ringway_tests::fork::in_child;
use ringway_tests::{
    HANG_TIMEOUT, Peer, Target, assert_fails, eventually, is_full_run, scenario, seed,
};

use crate::support::*;

const DELIVERIES: [Delivery; 3] = [Delivery::Lossless, Delivery::Newest(20), Delivery::Latest];

/// The length of each sample, so that small and pooled ones are mixed.
fn len_of(number: u64) -> usize {
    if number % 50 == 49 { 40_000 } else { 8 + number as usize % 1000 }
}

/// Starts a subscriber that checks every sample from its first, and at the end sends the number after its last.
fn spawn_subscriber(t: &Target, address: &str, delivery_index: usize) -> Peer {
    let peer = t.peer().arg(format!("{delivery_index}{address}")).spawn(|t| {
        let (index, address) = t.arg.split_at(1);
        let delivery = DELIVERIES[index.parse::<usize>().unwrap()];
        let options = subscriber_options(t).name(format!("process {}", std::process::id()));
        let mut subscriber = Subscriber::connect_with(address, "", delivery, &options).unwrap();
        t.send_line("subscribed");
        let mut tally = Tally { next: number(&next(&mut subscriber)) + 1, received: 0 };
        tally.receive_rest(&mut subscriber).unwrap();
        t.send_line(tally.next);
    });
    assert_eq!(peer.recv_line(), "subscribed");
    peer
}

#[scenario(on(sockets, device), because = "the model has no second process", one_device_mode)]
fn one_stopped_subscriber_of_sixteen_harms_nobody_and_is_named_with_its_lag(t: &Target) {
    let mut publisher = bind(t);
    let stopped = spawn_subscriber(t, publisher.local_addr().as_str(), 1);
    stopped.stop();
    let count = t.scale(50_000) as u64;
    let readers = [(); 15].map(|()| {
        let mut subscriber = subscribe(t, &publisher, Delivery::Lossless);
        thread::spawn(move || {
            let mut tally = Tally::default();
            tally.receive_rest(&mut subscriber).unwrap();
            tally.received
        })
    });
    publish_range(&mut publisher, TOPIC, 0..count);

    eventually("only one lags", || {
        publisher.subscribers().iter().filter(|each| each.lag > 0).count() == 1
    });
    let slow = publisher.subscribers().into_iter().max_by_key(|each| each.lag).unwrap();
    assert_eq!((slow.name, slow.lag + slow.missed), (format!("process {}", stopped.pid()), count));
    stopped.resume();
    publisher.close().unwrap();
    assert_eq!(readers.map(|reader| reader.join().unwrap()), [count; 15]);
    assert_eq!(stopped.recv_line(), count.to_string());
    stopped.join();
}

fn rounds(t: &Target) -> usize {
    if is_full_run() { t.scale(1000) } else { t.scale(30).max(3) }
}

#[scenario(on(sockets, tls, device), because = "the model has no second process", one_device_mode)]
fn subscribers_that_are_stopped_and_killed_at_random_account_for_every_sample(t: &Target) {
    let mut publisher = bind(t);
    let address = publisher.local_addr().to_string();
    let (stop_tx, stop) = std::sync::mpsc::channel::<()>();
    let mut peers = Vec::from_iter((0..3).map(|index| spawn_subscriber(t, &address, index)));
    let publishing = thread::spawn(move || {
        let mut count = 0;
        loop {
            // One more sample follows the request to stop, for the subscriber that joined last.
            let is_last = stop.try_recv().is_ok();
            publisher.publish(TOPIC, &payload(count, len_of(count))).unwrap();
            count += 1;
            if is_last {
                return publisher.close().map(|()| count);
            }
        }
    });
    let mut random = fastrand::Rng::with_seed(seed());
    for _ in 0..rounds(t) {
        let index = random.usize(..peers.len());
        peers[index].stop();
        thread::sleep(Duration::from_millis(random.u64(..10)));
        peers[index].resume();
        thread::sleep(Duration::from_millis(random.u64(..10)));
        if random.bool() {
            let killed = std::mem::replace(&mut peers[index], spawn_subscriber(t, &address, index));
            killed.signal(libc::SIGKILL);
            assert_eq!(killed.wait().code(), None, "it had failed a check");
        }
    }
    stop_tx.send(()).unwrap();
    let count = publishing.join().unwrap().unwrap();
    for peer in peers {
        assert_eq!(peer.recv_line(), count.to_string());
        peer.join();
    }
}

#[scenario(on(sockets, tls, device), because = "the model has no second process", one_device_mode)]
fn publishers_that_are_stopped_and_killed_at_random_leave_no_uncounted_gap(t: &Target) {
    let mut random = fastrand::Rng::with_seed(seed());
    for _ in 0..rounds(t).div_ceil(if is_full_run() { 1 } else { 3 }) {
        let peer = t.peer().spawn(|t| {
            let mut publisher = bind(t);
            t.send_line(publisher.local_addr());
            t.recv_line();
            for number in 0.. {
                publisher.publish(TOPIC, &payload(number, len_of(number))).unwrap();
            }
        });
        let address = peer.recv_line();
        let readers = DELIVERIES.map(|delivery| {
            let mut subscriber = subscribe_at(t, &address, "", delivery);
            thread::spawn(move || {
                let mut tally = Tally::default();
                assert_fails(tally.receive_rest(&mut subscriber), ErrorKind::PeerLost, &[]);
                assert!(delivery != Delivery::Lossless || tally.received == tally.next);
            })
        });
        peer.send_line("go");
        for _ in 0..3 {
            thread::sleep(Duration::from_millis(random.u64(..10)));
            peer.stop();
            thread::sleep(Duration::from_millis(random.u64(..10)));
            peer.resume();
        }
        peer.kill();
        readers.into_iter().for_each(|reader| reader.join().unwrap());
    }
}

#[scenario(on(sockets), because = "the model has no second process")]
fn a_stopped_publisher_cannot_keep_a_lossy_subscriber_from_the_samples_that_have_arrived(
    t: &Target,
) {
    let peer = t.peer().spawn(|t| {
        let mut publisher = bind(t);
        t.send_line(publisher.local_addr());
        t.recv_line();
        publish_range(&mut publisher, TOPIC, 0..OVER_A_WINDOW);
        t.send_line("published");
        t.recv_line();
    });
    let address = peer.recv_line();
    let mut subscribers = [(); 3].map(|()| subscribe_at(t, &address, "", Delivery::Latest));
    peer.send_line("go");
    peer.recv_line();
    peer.stop();
    let [blocking, timed, trying] = &mut subscribers;
    let samples = [
        blocking.recv().unwrap(),
        timed.recv_timeout(Duration::ZERO).unwrap(),
        trying.try_recv().unwrap().message(),
    ];
    peer.resume();
    for (subscriber, sample) in subscribers.iter_mut().zip(samples) {
        let mut tally = Tally::default();
        tally.add(&sample.unwrap());
        tally.receive_until(subscriber, OVER_A_WINDOW);
    }
}

#[scenario(on(sockets), because = "a thousand queue pairs take minutes under emulation")]
fn a_thousand_subscribers_get_their_samples(t: &Target) {
    const PROCESSES: usize = 10;
    const EACH: usize = 100;
    // The publisher takes one file descriptor for each on TCP, so the usual limit is enough there.
    t.peer().nofile(if t.is_tcp() { 1024 } else { 2100 }).alone(|t| {
        let mut publisher = bind_with(t, &publisher_options(t).history(1));
        publish_range(&mut publisher, TOPIC, 0..1);
        let peer = t.peer().arg(publisher.local_addr()).spawn(|t| {
            let subscribe_many = |t: &Target| {
                let mut subscribers = Vec::from_iter((0..EACH).map(|index| {
                    (subscribe_at(t, &t.arg, "", DELIVERIES[index % 3]), Tally::default())
                }));
                t.send_line("subscribed");
                for (subscriber, tally) in &mut subscribers {
                    tally.receive_rest(subscriber).unwrap();
                    assert_eq!(tally.next, 51);
                }
            };
            let peers = [(); PROCESSES].map(|()| t.peer().arg(&t.arg).spawn(subscribe_many));
            peers.iter().for_each(|peer| assert_eq!(peer.recv_line(), "subscribed"));
            t.send_line("subscribed");
            peers.into_iter().for_each(Peer::join);
        });
        peer.recv_line();
        for number in 1..=50 {
            publisher
                .publish_timeout(TOPIC, &payload(number, len_of(number)), HANG_TIMEOUT)
                .unwrap();
        }
        assert_eq!(publisher.subscribers().len(), PROCESSES * EACH);
        publisher.close().unwrap();
        peer.join();
    });
}

#[scenario(on(sockets), because = "a forked child cannot use RDMA")]
fn a_forked_child_gets_errors_and_disturbs_nothing(t: &Target) {
    t.alone(|t| {
        let mut publisher = bind(t);
        let mut subscriber = subscribe(t, &publisher, Delivery::Newest(10));
        subscriber.descriptor().unwrap();
        publish_range(&mut publisher, TOPIC, 0..2);
        assert_eq!(number(&next(&mut subscriber)), 0);
        let (mut publisher, mut subscriber) =
            in_child((publisher, subscriber), |(mut publisher, mut subscriber)| {
                assert_fails(publisher.publish(TOPIC, b"child"), ErrorKind::Forked, &[]);
                assert_fails(
                    publisher.publish_in_place(TOPIC, 1 << 20, |_| ()),
                    ErrorKind::Forked,
                    &[],
                );
                assert!(publisher.subscribers().is_empty());
                assert_fails(subscriber.recv(), ErrorKind::Forked, &[]);
                assert_fails(subscriber.add(publisher.local_addr(), ""), ErrorKind::Forked, &[]);
            });
        publish_range(&mut publisher, TOPIC, 2..3);
        Tally { next: 1, received: 1 }.receive_until(&mut subscriber, 3);
    });
}
