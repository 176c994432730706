//! What the scenarios share. A sample's payload is a pattern that starts with its number.

use std::ops::Range;

use ringway::ErrorKind;
use ringway_pubsub::{
    Delivery, Publisher, PublisherOptions, Sample, Subscriber, SubscriberOptions,
};
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, pattern};

pub(crate) const TOPIC: &str = "feed/a";

/// Far more small samples than a lossy subscriber's window holds.
pub(crate) const OVER_A_WINDOW: u64 = 5000;

pub(crate) fn publisher_options(t: &Target) -> PublisherOptions {
    PublisherOptions::default().config(&t.config())
}

pub(crate) fn subscriber_options(t: &Target) -> SubscriberOptions {
    SubscriberOptions::default().config(&t.config())
}

pub(crate) fn bind(t: &Target) -> Publisher {
    bind_with(t, &publisher_options(t))
}

pub(crate) fn bind_with(t: &Target, options: &PublisherOptions) -> Publisher {
    Publisher::bind_with(&t.address, options).unwrap()
}

pub(crate) fn subscribe(t: &Target, publisher: &Publisher, delivery: Delivery) -> Subscriber {
    subscribe_at(t, publisher.local_addr().as_str(), "", delivery)
}

pub(crate) fn subscribe_at(
    t: &Target,
    address: &str,
    prefix: &str,
    delivery: Delivery,
) -> Subscriber {
    Subscriber::connect_with(address, prefix, delivery, &subscriber_options(t)).unwrap()
}

pub(crate) fn payload(number: u64, len: usize) -> Vec<u8> {
    [&number.to_le_bytes(), &pattern(number, len - 8)[..]].concat()
}

/// Checks a sample's payload, and returns its number.
#[track_caller]
pub(crate) fn number(sample: &Sample) -> u64 {
    let (number, rest) = sample.split_first_chunk().unwrap();
    let number = u64::from_le_bytes(*number);
    assert_pattern(rest, number, rest.len());
    number
}

pub(crate) fn publish_range(publisher: &mut Publisher, topic: &str, numbers: Range<u64>) {
    for number in numbers {
        publisher.publish(topic, &payload(number, 64)).unwrap();
    }
}

/// Publishes from 0 up until a lossless subscriber that does not receive has no more room, and returns the
/// count.
pub(crate) fn fill_up(publisher: &mut Publisher, len: usize) -> u64 {
    let mut count = 0;
    loop {
        // A connection that has just refused a sample may still pass earlier ones to the kernel or the device.
        match publisher.publish_timeout(
            TOPIC,
            &payload(count, len),
            std::time::Duration::from_millis(300),
        ) {
            Ok(()) => count += 1,
            Err(error) if error.kind() == ErrorKind::TimedOut => return count,
            Err(error) => panic!("{error}"),
        }
    }
}

#[track_caller]
pub(crate) fn next(subscriber: &mut Subscriber) -> Sample {
    subscriber.recv_timeout(HANG_TIMEOUT).unwrap().expect("the feed has ended")
}

/// Checks that samples of one topic rise, and that each gap is counted.
#[derive(Default)]
pub(crate) struct Tally {
    /// The number after the last sample's.
    pub(crate) next: u64,
    pub(crate) received: u64,
}

impl Tally {
    #[track_caller]
    pub(crate) fn add(&mut self, sample: &Sample) {
        assert_eq!(number(sample), self.next + sample.missed(), "after {} samples", self.received);
        self.next += sample.missed() + 1;
        self.received += 1;
    }

    /// Receives up to and including the sample before `end`.
    #[track_caller]
    pub(crate) fn receive_until(&mut self, subscriber: &mut Subscriber, end: u64) {
        while self.next < end {
            self.add(&next(subscriber));
        }
        assert_eq!(self.next, end);
    }

    /// Receives until the feed ends in any way.
    pub(crate) fn receive_rest(&mut self, subscriber: &mut Subscriber) -> ringway::Result<()> {
        while let Some(sample) = subscriber.recv_timeout(HANG_TIMEOUT)? {
            self.add(&sample);
        }
        Ok(())
    }
}

/// Ends a publisher as a crash would, by dropping it during a panic that prints nothing.
pub(crate) fn crash(publisher: Publisher) {
    let unwind = move || {
        let _dropped_by_the_panic = publisher;
        std::panic::resume_unwind(Box::new(()))
    };
    std::thread::spawn(unwind).join().unwrap_err();
}
