//! Samples in pool buffers.

use ringway::{ErrorKind, monitor};
use ringway_pubsub::{Delivery, Subscriber};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, scenario};

use crate::support::*;

#[scenario(
    on(shm, rdma),
    because = "on TCP the start of a payload may be copied",
    fewer_cards,
    one_device_mode
)]
fn a_big_sample_is_written_once_and_never_copied(t: &Target) {
    t.alone(|t| {
        // On shared memory, more than a connection holds with no copy by default.
        let len = if t.is_shm() { 10 << 20 } else { 200_000 };
        let mut publisher = bind(t);
        let deliveries = [Delivery::Lossless, Delivery::Newest(3), Delivery::Latest];
        let [mut lossless, mut newest, mut latest] =
            deliveries.map(|delivery| subscribe(t, &publisher, delivery));
        let mut tally = Tally::default();
        for number in 0..3 {
            let mut buf = publisher.pool().alloc(len).unwrap();
            buf.copy_from_slice(&payload(number, len));
            publisher.publish_buf(TOPIC, buf).unwrap();
            tally.receive_until(&mut lossless, number + 1);
        }
        assert!(publisher.pool().stats().used_bytes < 4 * len as u64);
        Tally::default().receive_until(&mut newest, 3);
        Tally::default().receive_until(&mut latest, 3);

        // All that the subscribers send, and that the publisher copies, are records without a payload.
        let connections = monitor::snapshot().connections;
        let subscribers = connections.iter().filter(|conn| conn.stats.bytes_received >= len as u64);
        let copies: Vec<_> =
            subscribers.map(|conn| conn.stats.copies - conn.stats.messages_sent).collect();
        assert_eq!(copies, [0; 3]);
        let publishers = connections.iter().filter(|conn| conn.stats.bytes_sent >= len as u64);
        assert!(
            publishers.into_iter().all(|conn| conn.stats.copies + 3 <= conn.stats.messages_sent)
        );
        eventually("every buffer is back", || publisher.pool().stats().used_bytes == 0);
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn samples_that_the_application_keeps_block_nobody_and_outlive_the_publisher(t: &Target) {
    let mut publisher = bind(t);
    let mut subscriber = subscribe(t, &publisher, Delivery::Lossless);
    let kept = Vec::from_iter((0..100).map(|number| {
        publisher.publish(TOPIC, &payload(number, 20_000)).unwrap();
        next(&mut subscriber)
    }));
    drop((publisher, subscriber));
    assert!(kept.iter().map(number).eq(0..100));
}

#[scenario(fewer_cards, one_device_mode)]
fn a_subscriber_that_cannot_take_a_sample_is_told_so_and_harms_nobody(t: &Target) {
    let mut publisher = bind(t);
    let options = subscriber_options(t).config(&t.config().max_message_size(1000).ring_size(4096));
    let mut limited =
        Subscriber::connect_with(publisher.local_addr(), "", Delivery::Lossless, &options).unwrap();
    let options = subscriber_options(t).config(&t.config().ring_size(4096));
    let mut small_ring =
        Subscriber::connect_with(publisher.local_addr(), "", Delivery::Newest(5), &options)
            .unwrap();
    for (number, len) in (0..).zip([64, 10_000, 100_000]) {
        publisher.publish(TOPIC, &payload(number, len)).unwrap();
    }
    assert_fails(
        Tally::default().receive_rest(&mut limited),
        ErrorKind::Evicted,
        &["cannot be sent", "1000"],
    );
    let mut tally = Tally::default();
    tally.receive_until(&mut small_ring, 3);
    assert_eq!(tally.received, 3);
}

#[scenario(on(rdma), because = "only RDMA locks memory", fewer_cards, one_device_mode)]
fn under_the_usual_limit_on_locked_memory_stuck_lossy_subscribers_harm_nobody(t: &Target) {
    const LIMIT: usize = 8 << 20;
    let publishing = |t: &Target| {
        let mut publisher = bind(t);
        t.send_line(publisher.local_addr());
        for number in 0..20 {
            t.recv_line();
            publisher.publish_timeout(TOPIC, &payload(number, 1 << 20), HANG_TIMEOUT).unwrap();
        }
        t.recv_line();
        publisher.publish(TOPIC, &payload(20, 2 * LIMIT)).unwrap();
        t.recv_line();
    };
    let peer = if t.is_model() {
        t.fabric().card(0).limit_locked_memory(LIMIT);
        t.peer().spawn(publishing)
    } else {
        t.peer().memlock(LIMIT as u64).spawn(publishing)
    };
    let address = peer.recv_line();
    let mut lossless = subscribe_at(t, &address, "", Delivery::Lossless);
    let mut tally = Tally::default();
    let mut stuck = Vec::new();
    for number in 0..20 {
        // They get stuck on different samples.
        if number % 3 == 0 {
            stuck.push(subscribe_at(t, &address, "", Delivery::Latest));
        }
        peer.send_line("next");
        tally.receive_until(&mut lossless, number + 1);
    }
    peer.send_line("one that can never be locked");
    assert_fails(lossless.recv(), ErrorKind::Evicted, &["ulimit -l"]);
    drop(stuck);
    peer.send_line("done");
    peer.join();
}

#[scenario(on(shm), because = "the history is the same on every back end")]
fn a_history_of_truncated_buffers_leaves_the_pool_room(t: &Target) {
    let pool = ringway::Pool::with_limit(16 << 20);
    let mut publisher = bind_with(t, &publisher_options(t).pool(&pool).history(100));
    for _ in 0..100 {
        let mut buf = pool.try_alloc(1 << 20).unwrap();
        buf.truncate(100);
        publisher.publish_buf(TOPIC, buf).unwrap();
    }
    assert!(pool.stats().used_bytes <= 4 << 20);
}

#[scenario(on(sockets), because = "the queues are the same on every back end")]
fn a_passing_shortage_of_the_pool_evicts_nobody(t: &Target) {
    let pool = ringway::Pool::with_limit(1 << 20);
    let mut publisher = bind_with(t, &publisher_options(t).pool(&pool));
    let options = subscriber_options(t).config(&t.config().ring_size(4096));
    let mut subscriber =
        Subscriber::connect_with(publisher.local_addr(), "", Delivery::Lossless, &options).unwrap();
    let all_of_it = pool.alloc(1 << 20).unwrap();
    publisher.publish(TOPIC, &payload(0, 4000)).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(50));
    drop(all_of_it);
    assert_eq!(number(&next(&mut subscriber)), 0);
}
