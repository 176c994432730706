//! The listener publishes, and the client has a lossless subscriber and a lossy one. Sample `n` has the topic
//! `n % TOPICS.len()`, so `Sample::missed` tells a subscriber which sample it must have got.

use fastrand::Rng;
use ringway::{Pool, Result};
use ringway_pubsub::{Delivery, Publisher, PublisherOptions, Subscriber, SubscriberOptions};
use ringway_tests::eventually;
use ringway_tests::traffic::pooled;

use crate::round::Role;
use crate::side::{Side, assert_unused};

const TOPICS: [&str; 3] = ["soak/a", "soak/b", "soak/a longer topic"];

pub(crate) fn run(side: &Side<'_>) -> Result<()> {
    let pool = Pool::new();
    if side.role == Role::Listener { publish(side, &pool) } else { subscribe(side, &pool) }?;
    assert_unused(&pool);
    Ok(())
}

fn publish(side: &Side<'_>, pool: &Pool) -> Result<()> {
    let options = PublisherOptions::default().config(&side.config()).pool(pool);
    let mut publisher = Publisher::bind_with(side.bind_address(), &options)?;
    side.announce(publisher.local_addr());
    eventually("both subscribers have joined", || publisher.subscribers().len() == 2);
    side.mark_started();
    let mut samples = side.round.traffic(Role::Listener);
    let mut rng = Rng::with_seed(side.round.seed);
    // No subscriber causes an error. One that is lost must leave the list, and hold up nothing.
    while samples.done < side.round.count
        && !(side.is_peer_killed() && publisher.subscribers().is_empty())
    {
        samples.pause();
        let topic = TOPICS[samples.done as usize % TOPICS.len()];
        let payload = samples.take();
        match rng.u8(..32) {
            0 => publisher.publish_buf(topic, pooled(pool, payload)?)?,
            1 => publisher.publish(topic, payload).and_then(|()| publisher.flush())?,
            2..16 => publisher.publish(topic, payload)?,
            _ => publisher
                .publish_in_place(topic, payload.len(), |to| to.copy_from_slice(payload))?,
        }
    }
    side.count("samples published", samples.done);
    if side.is_peer_killed() {
        // The buffers of lost subscribers must come back while the publisher lives on.
        assert_unused(pool);
    }
    publisher.close()
}

fn subscribe(side: &Side<'_>, pool: &Pool) -> Result<()> {
    let address = side.announced_address();
    let options = SubscriberOptions::default().config(&side.config().pool(pool));
    let lossy = [Delivery::Latest, Delivery::Latest, Delivery::Newest(1), Delivery::Newest(20)];
    std::thread::scope(|scope| {
        for delivery in [Delivery::Lossless, lossy[side.round.seed as usize >> 16 & 3]] {
            let subscriber = Subscriber::connect_with(&address, "soak/", delivery, &options)?;
            scope.spawn(move || receive_all(side, subscriber, delivery));
        }
        side.mark_started();
        Ok(())
    })
}

fn receive_all(side: &Side<'_>, mut subscriber: Subscriber, delivery: Delivery) {
    let mut samples = side.round.traffic(Role::Listener);
    let (mut received, mut missed) = (0, 0);
    // The samples of each topic that were received or missed. `Latest` keeps only each topic's own order.
    let mut by_topic = [0; TOPICS.len()];
    let end = loop {
        samples.pause();
        let sample = match subscriber.recv() {
            Ok(Some(sample)) => sample,
            end => break end.map(drop),
        };
        missed += sample.missed();
        samples.done = if delivery == Delivery::Latest {
            let topic = TOPICS.iter().position(|&it| it == sample.topic()).expect("a wrong topic");
            by_topic[topic] += sample.missed() + 1;
            (by_topic[topic] - 1) * TOPICS.len() as u64 + topic as u64
        } else {
            received + missed
        };
        assert!(delivery != Delivery::Lossless || missed == 0, "a lossless subscriber has a gap");
        assert_eq!(sample.topic(), TOPICS[samples.done as usize % TOPICS.len()], "{delivery:?}");
        samples.check(&sample);
        received += 1;
    };
    side.check_end(end);
    side.check_total(received + missed, side.round.count);
    if delivery == Delivery::Lossless {
        side.count("samples to lossless", received);
    } else {
        side.count("samples to lossy", received);
        side.count("samples missed", missed);
    }
}
