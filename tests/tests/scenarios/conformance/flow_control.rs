//! Flow control never stalls by itself: a sender gets room once its peer has read, and a receiver
//! learns of all that was sent.

use std::time::Duration;

use ringway::{Connection, ErrorKind, Interest, Poller, Pool};

use ringway_tests::{Target, assert_pattern, pattern, scenario, seed};

/// Only catches a hang.
const LONG: Duration = Duration::from_secs(20);

#[scenario]
fn a_ring_that_has_been_read_has_room_although_the_reader_makes_no_call(t: &Target) {
    let (mut a, mut b) = t.pair();
    let longest = a.info().max_ring_message_size;
    let mut rng = fastrand::Rng::with_seed(seed());
    // The reader holds back the most credit when the longest frames follow frames that end just
    // short of the threshold for returning it.
    let awkward = [8, 24, 0, 0].map(|less| longest - less);
    let random = (0..t.scale(2000)).map(|_| (longest >> rng.u32(..4)) - rng.usize(..40));
    for (serial, len) in (0..).zip(awkward.into_iter().chain(random)) {
        a.send_timeout(&pattern(serial, len), LONG).unwrap();
        assert_pattern(&b.recv_ref().unwrap().unwrap(), serial, len);
    }
}

#[scenario]
fn an_owned_message_leaves_a_small_pool_able_to_send(t: &Target) {
    const LEN: usize = 192 << 10;
    let (mut a, mut b) = t.pair_with(&t.config().pool_limit(256 << 10));
    let exchange = |serial| {
        a.send_timeout(&pattern(serial, LEN), LONG).unwrap();
        b.recv().unwrap().unwrap()
    };
    for (serial, kept) in (0..).zip((0..4).map(exchange).collect::<Vec<_>>()) {
        assert_pattern(&kept, serial, LEN);
    }
}

#[scenario]
fn a_batch_is_flushed_before_it_waits_for_the_pool(t: &Target) {
    let pool = Pool::with_limit(64 << 10);
    let (mut a, mut b) = t.pair_of(&t.config().pool(&pool), &t.config());
    let _all_of_it = pool.alloc(64 << 10).unwrap();
    let mut batch = a.batch();
    batch.send(b"first").unwrap();
    assert_eq!(batch.send(&[0; 64 << 10]).unwrap_err().kind(), ErrorKind::PoolExhausted);
    assert_eq!(&b.recv_timeout(LONG).unwrap().unwrap()[..], b"first");
}

#[scenario]
fn a_panic_is_a_loss_and_no_orderly_end(t: &Target) {
    let (a, mut b) = t.pair();
    let unwinding = std::thread::spawn(move || {
        let _held = a;
        std::panic::resume_unwind(Box::new("on purpose"))
    });
    assert!(unwinding.join().is_err());
    assert_eq!(b.recv().unwrap_err().kind(), ErrorKind::PeerLost);
}

#[scenario]
fn a_payload_on_its_way_is_told_apart_from_an_idle_connection(t: &Target) {
    const LEN: usize = 2 << 20;
    let (mut a, mut b) = t.pair();
    assert!(b.try_recv().unwrap().message().is_none() && !b.is_arriving());
    a.send(&pattern(1, LEN)).unwrap();
    assert_eq!(b.peek().unwrap().unwrap().len, LEN);
    let message = loop {
        match b.try_recv().unwrap().message() {
            Some(message) => break message,
            None => assert!(b.is_arriving()),
        }
        std::thread::yield_now();
    };
    assert_pattern(&message, 1, LEN);
    assert!(!b.is_arriving());
}

#[scenario]
fn a_payload_that_a_wait_for_readiness_has_completed_is_arriving_until_it_is_received(t: &Target) {
    const LEN: usize = 2 << 20;
    let (mut a, mut b) = t.pair();
    a.send(&pattern(1, LEN)).unwrap();
    assert_eq!(b.peek().unwrap().unwrap().len, LEN);
    let mut poller = Poller::new().unwrap();
    let key = poller.insert(b, Interest::READABLE);
    let message = loop {
        let b = poller.get_mut::<Connection>(key).unwrap();
        if let Some(message) = b.try_recv().unwrap().message() {
            assert!(!b.is_arriving());
            break message;
        }
        poller.wait(&mut Vec::new(), Some(LONG)).unwrap();
        assert!(poller.get::<Connection>(key).unwrap().is_arriving());
    };
    assert_pattern(&message, 1, LEN);
}
