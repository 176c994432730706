//! The end of a publisher.

use std::thread;

use ringway::ErrorKind;
use ringway_pubsub::{Delivery, Publisher};
use ringway_tests::{Target, assert_fails, eventually, open_descriptors, scenario};

use crate::support::*;

#[scenario(on(sockets, tls, device), because = "the model has no second process", one_device_mode)]
fn a_process_that_returns_from_main_delivers_its_last_samples(t: &Target) {
    let peer = t.peer().spawn(|t| {
        let mut publisher = bind(t);
        t.send_line(publisher.local_addr());
        t.recv_line();
        t.send_line(fill_up(&mut publisher, 4000));
    });
    let address = peer.recv_line();
    let subscribers = [Delivery::Lossless, Delivery::Latest]
        .map(|delivery| subscribe_at(t, &address, "", delivery));
    peer.send_line("go");
    let count: u64 = peer.recv_line().parse().unwrap();
    for mut subscriber in subscribers {
        let mut tally = Tally::default();
        tally.receive_rest(&mut subscriber).unwrap();
        assert_eq!(tally.next, count);
    }
    peer.join();
}

#[scenario(fewer_cards, one_device_mode)]
fn a_close_frees_the_address_and_a_stuck_lossy_subscriber_still_gets_its_samples(t: &Target) {
    let mut publisher = bind(t);
    let address = publisher.local_addr();
    let mut stuck = subscribe(t, &publisher, Delivery::Newest(100_000));
    publish_range(&mut publisher, TOPIC, 0..OVER_A_WINDOW);
    publisher.close().unwrap();
    if !t.is_rdma() {
        Publisher::bind_with(address, &publisher_options(t)).unwrap();
    }
    let mut tally = Tally::default();
    tally.receive_rest(&mut stuck).unwrap();
    assert_eq!(tally.received, OVER_A_WINDOW);
}

#[scenario(on(shm), because = "it takes 10 s, and is the same on every back end")]
fn a_close_outwaits_the_linger_time_and_names_the_lossless_subscriber(t: &Target) {
    let mut publisher = bind(t);
    let mut stuck = subscribe(t, &publisher, Delivery::Lossless);
    let count = fill_up(&mut publisher, 4000);
    assert_fails(
        publisher.close(),
        ErrorKind::Undelivered,
        &["subscriber 1", &format!("{count} samples behind")],
    );
    Tally::default().receive_until(&mut stuck, count);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_publisher_that_panics_is_lost_and_not_closed(t: &Target) {
    let mut publisher = bind(t);
    let mut subscriber = subscribe(t, &publisher, Delivery::Lossless);
    let panicking =
        move || publisher.publish_in_place(TOPIC, 64, |_| std::panic::resume_unwind(Box::new(())));
    thread::spawn(panicking).join().unwrap_err();
    assert_fails(subscriber.recv(), ErrorKind::PeerLost, &[]);
}

#[scenario(fewer_cards, one_device_mode)]
fn an_abort_waits_for_no_subscriber_and_frees_the_address(t: &Target) {
    let mut publisher = bind(t);
    let address = publisher.local_addr();
    let mut stuck = subscribe(t, &publisher, Delivery::Lossless);
    while publisher.try_publish(TOPIC, &[0; 1000]).is_ok() {}
    publisher.abort();
    let end = std::iter::repeat_with(|| stuck.recv()).find(|sample| !matches!(sample, Ok(Some(_))));
    assert_fails(end.unwrap(), ErrorKind::PeerLost, &[]);
    assert!(ringway::Connection::connect_with(address, &t.config()).is_err());
}

#[scenario(on(sockets), because = "the model checks for leaks in every scenario")]
fn nothing_is_left_of_subscribers_and_publishers_that_are_gone(t: &Target) {
    t.alone(|t| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let publisher = bind(t);
        let first = subscribe(t, &publisher, Delivery::Latest);
        let (descriptors, threads_before) = (open_descriptors(), threads());
        for _ in 0..20 {
            subscribe(t, &publisher, Delivery::Lossless);
            subscribe(t, &bind(t), Delivery::Latest);
        }
        eventually("the publisher has noticed, with no call", || open_descriptors() <= descriptors);
        eventually("their threads have ended", || threads() <= threads_before);
        drop(first);
    });
}
