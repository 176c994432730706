//! Bad topics and settings, and peers that break the protocol.

use std::thread;
use std::time::Duration;

use ringway::{Config, Connection, ErrorKind, Listener, Pool};
use ringway_pubsub::{Delivery, Publisher, PublisherOptions, Subscriber, SubscriberOptions};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};

use crate::support::*;

#[test]
fn a_bad_topic_or_buffer_is_refused_and_nothing_is_published() {
    let mut publisher = Publisher::bind("shm://").unwrap();
    let mut subscriber =
        Subscriber::connect(publisher.local_addr(), "", Delivery::Lossless).unwrap();
    let too_long = "x".repeat(201);
    let topics =
        [("", "empty"), ("a\nb", "\"a\\nb\""), ("a\u{9b}", "control"), (&too_long, "at most 200")];
    for (topic, word) in topics {
        assert_fails(publisher.publish(topic, b"x"), ErrorKind::InvalidInput, &["topic", word]);
        assert_fails(publisher.publish(topic, &[0; 100_000]), ErrorKind::InvalidInput, &[word]);
        assert_fails(
            publisher.publish_in_place(topic, 1, |_| unreachable!()),
            ErrorKind::InvalidInput,
            &[word],
        );
        let buf = publisher.pool().alloc(1).unwrap();
        assert_fails(publisher.publish_buf(topic, buf), ErrorKind::InvalidInput, &[word]);
    }
    let foreign = Pool::new().alloc(1).unwrap();
    assert_fails(publisher.publish_buf(TOPIC, foreign), ErrorKind::ForeignBuffer, &["pool()"]);
    let too_large = publisher.publish_in_place(TOPIC, usize::MAX, |_| unreachable!());
    assert_fails(too_large, ErrorKind::TooLarge, &["1 GiB"]);
    drop(publisher);
    assert!(subscriber.recv().unwrap().is_none());
}

#[test]
fn a_bad_prefix_or_setting_is_refused_before_any_wait() {
    let patient = || SubscriberOptions::default().reconnect(Duration::MAX);
    let cases = [
        ("frames/*", Delivery::Latest, patient(), "\"frames/\" matches"),
        ("#", Delivery::Latest, patient(), "\"\" matches"),
        ("a\tb", Delivery::Latest, patient(), "control"),
        ("", Delivery::Newest(0), patient(), "at least 1"),
        ("", Delivery::Latest, patient().name("\x1b[2J"), "name"),
        ("", Delivery::Latest, patient().max_queue_bytes(0), "max_queue_bytes"),
        ("", Delivery::Latest, patient().config(&Config::default().ring_size(5)), "ring_size"),
    ];
    for (prefix, delivery, options, word) in cases {
        let connected = Subscriber::connect_with("shm://nobody", prefix, delivery, &options);
        assert_fails(connected, ErrorKind::InvalidInput, &[word]);
    }
    let default = PublisherOptions::default;
    let cases = [
        (default().max_subscribers(0), "max_subscribers"),
        (default().max_queue_bytes(0), "max_queue_bytes"),
        (default().evict_after(Duration::ZERO), "evict_at_bytes"),
    ];
    for (options, word) in cases {
        assert_fails(Publisher::bind_with("shm://", &options), ErrorKind::InvalidInput, &[word]);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_peer_of_another_kind_gets_a_clear_error_at_either_end(t: &Target) {
    let listener = t.listen();
    let options = subscriber_options(t).reconnect(Duration::MAX);
    let connected = thread::scope(|scope| {
        scope.spawn(|| listener.request().unwrap().accept().unwrap_err());
        Subscriber::connect_with(listener.local_addr(), "", Delivery::Latest, &options)
    });
    assert_fails(
        connected,
        ErrorKind::Incompatible,
        &["not a publisher", listener.local_addr().as_str()],
    );

    let publisher = bind(t);
    let connected = Connection::connect_with(publisher.local_addr(), &t.config());
    assert_fails(connected, ErrorKind::Rejected, &["this is a publisher"]);
}

fn with_feature(t: &Target) -> Config {
    t.config().offer_feature("ringway-pubsub", [1])
}

/// The user data of a subscriber that wants the latest of everything.
const LATEST: [u8; 27] = {
    let mut request = [0; 27];
    request[0] = 3;
    request
};

#[scenario(fewer_cards, one_device_mode)]
fn a_subscriber_that_breaks_the_protocol_is_cut_off_and_harms_nobody(t: &Target) {
    let mut publisher = bind(t);
    let mut honest = subscribe(t, &publisher, Delivery::Latest);
    let connect = |request: &[u8]| {
        Connection::connect_with(publisher.local_addr(), &with_feature(t).user_data(request))
    };
    let escape_as_name = [&[3, 0, 1], &LATEST[3..], b"\x1b"].concat();
    for (request, word) in
        [(&LATEST[..26], "no whole"), (&[9; 27], "delivery"), (&escape_as_name, "plain text")]
    {
        assert_fails(connect(request), ErrorKind::Rejected, &[word]);
    }
    let reports =
        [(&b"short"[..], "truncated"), (&[0xff; 24], "never sent"), (&[0; 100_000], "overlong")];
    let rogues = reports.map(|(report, word)| {
        let mut rogue = connect(&LATEST).unwrap();
        assert_eq!(&rogue.recv().unwrap().unwrap()[..], b"\x04");
        rogue.send(report).unwrap();
        (rogue, word)
    });
    for (mut rogue, word) in rogues {
        assert_fails(rogue.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[word]);
    }
    assert_eq!(publisher.subscribers().len(), 1);
    publish_range(&mut publisher, TOPIC, 0..1);
    assert_eq!(number(&next(&mut honest)), 0);
}

/// A subscriber, and a bare connection in the place of its publisher.
fn subscribe_to_rogue(
    t: &Target,
    listener: &Listener,
    delivery: Delivery,
) -> (Subscriber, Connection) {
    thread::scope(|scope| {
        let rogue = scope.spawn(|| {
            let mut rogue = listener.request().unwrap().accept_with(&[1; 8]).unwrap();
            rogue.send(b"\x04").unwrap();
            rogue
        });
        (subscribe_at(t, listener.local_addr().as_str(), "", delivery), rogue.join().unwrap())
    })
}

#[scenario(on(sockets), because = "the records are the same on every back end")]
fn a_publisher_that_breaks_the_protocol_gives_an_error_after_its_good_samples(t: &Target) {
    let listener = t.listen_with(&with_feature(t));
    let records: [(&[u8], ErrorKind, &str); 7] = [
        (b"", ErrorKind::Protocol, "empty"),
        (b"\x0f", ErrorKind::Protocol, "unknown"),
        (b"ab\x03\x01", ErrorKind::Protocol, "truncated"),
        (b"ab\x01\x21", ErrorKind::Protocol, "truncated"),
        (b"\x1b\x01\x01", ErrorKind::Protocol, "plain text"),
        (b"\xff\x01\x01", ErrorKind::Protocol, "plain text"),
        (b"\x1b[2J\n\x03", ErrorKind::Evicted, "\\u{1b}[2J\\n"),
    ];
    for delivery in [Delivery::Lossless, Delivery::Latest] {
        for (record, kind, word) in records {
            let (mut subscriber, mut rogue) = subscribe_to_rogue(t, &listener, delivery);
            rogue.send(b"goodt\x01\x01").unwrap();
            rogue.send(record).unwrap();
            assert_eq!(&next(&mut subscriber)[..], b"good");
            assert_fails(subscriber.recv(), kind, &[word, listener.local_addr().as_str()]);
        }
    }
}

#[scenario(on(sockets), because = "the records are the same on every back end")]
fn a_publisher_that_never_catches_up_cannot_hold_a_receive(t: &Target) {
    let listener = t.listen_with(&with_feature(t));
    let (mut subscriber, mut rogue) = subscribe_to_rogue(t, &listener, Delivery::Latest);
    let flood =
        thread::spawn(
            move || while rogue.send(b"t\x01\x81").and_then(|()| rogue.send(b"\x02")).is_ok() {},
        );
    for _ in 0..3 {
        assert_eq!(subscriber.recv().unwrap().unwrap().topic(), "t");
    }
    drop(subscriber);
    flood.join().unwrap();
}
