//! Entry points for the fuzz targets in tests/fuzz. Only `cargo fuzz` compiles this module.

use crate::delivery::Delivery;
use crate::handshake::SubscribeRequest;
use crate::queue::{Queue, Queued};
use crate::record::{Record, Report, evicted_record};
use crate::text::escape;

/// Panics unless a message is refused, or is a record that means the same when it is encoded again.
pub fn check_record(header: &[u8], body: &[u8]) {
    match Record::parse(header, body) {
        Ok(Record::Sample { trailer, payload_len }) => {
            let topic = str::from_utf8(trailer.topic).expect("a topic is text");
            assert!(!topic.is_empty() && !topic.contains(char::is_control));
            let where_sample_finds_it =
                if header.is_empty() { &body[payload_len..] } else { header };
            assert!(where_sample_finds_it.starts_with(trailer.topic));
            let mut encoded = body[..payload_len].to_vec();
            encoded.resize(payload_len + trailer.len(), 0);
            trailer.write(&mut encoded[payload_len..]);
            assert_eq!(Record::parse(&[], &encoded), Ok(Record::Sample { trailer, payload_len }));
        }
        Ok(Record::Evicted { reason }) => {
            assert!(!escape(reason).contains(char::is_control));
            assert!(
                str::from_utf8(reason).ok().is_none_or(|reason| evicted_record(reason) == body)
            );
        }
        Ok(Record::Subscribed | Record::Behind) => assert_eq!(body.len(), 1),
        Err(_) => {}
    }
}

/// Panics unless `bytes` are refused, or start with exactly the subscription and the report that they parse as.
pub fn check_from_subscriber(bytes: &[u8]) {
    if let Ok(request) = SubscribeRequest::parse(bytes) {
        assert!(bytes.starts_with(&request.encode()));
        assert!(
            !request.name.contains(char::is_control) && request.delivery != Delivery::Newest(0)
        );
    }
    if let Ok(report) = Report::parse(bytes) {
        assert!(bytes.starts_with(bytemuck::bytes_of(&report)));
    }
}

struct OneByteTopic([u8; 1]);

impl Queued for OneByteTopic {
    fn topic_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Takes `script` as a delivery, a limit and a series of samples and receives. Panics unless every sample is
/// received or counted as missed, and a lossy queue stays within its limits.
pub fn check_queue(script: &[u8]) {
    let [kind, limit, steps @ ..] = script else { return };
    let delivery = match kind % 8 {
        0 => Delivery::Lossless,
        1..=3 => Delivery::Latest,
        count => Delivery::Newest(usize::from(count) - 3),
    };
    let max_bytes = usize::from(*limit) * 4;
    let mut queue = Queue::new(delivery, max_bytes);
    let mut unaccounted = 0;
    let accounted = |(_, missed): (OneByteTopic, u64)| 1 + missed;
    for step in steps.chunks_exact(2) {
        if step[0] % 4 == 0 {
            unaccounted -= queue.pop().map_or(0, accounted);
            continue;
        }
        let topic = [step[0] / 16];
        let missed = u64::from(step[0] % 4) - 1;
        queue.make_room(&topic, step[1].into(), missed).fill(OneByteTopic(topic));
        unaccounted += 1 + missed;
        match delivery {
            Delivery::Lossless => assert_eq!(queue.dropped(), 0),
            Delivery::Newest(count) => assert!(queue.len() <= count),
            Delivery::Latest => assert!(queue.len() <= 16),
        }
        assert!(delivery.is_lossless() || queue.bytes() <= max_bytes || queue.len() == 1);
    }
    assert_eq!(std::iter::from_fn(|| queue.pop()).map(accounted).sum::<u64>(), unaccounted);
    assert_eq!(queue.bytes(), 0);
}
