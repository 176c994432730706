//! Receiving while memory is short, while the sender dies, and after a borrow was forgotten.

use std::time::Duration;

use futures_util::StreamExt;
use ringway::{Connection, ErrorKind, Interest, Poller};
use ringway_tests::limits::SoftLimit;
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, eventually, fill, pattern, scenario,
};

/// More than both of TCP's socket buffers hold, and than the room that `short_of_memory` leaves.
pub(super) const HUGE: usize = 24 << 20;

/// Runs `body` with 8 MiB of address space to spare.
pub(super) fn short_of_memory<T>(body: impl FnOnce() -> T) -> T {
    let _limit = SoftLimit::address_space(8 << 20);
    body()
}

/// A sender, and a receiver for which a huge message waits.
pub(super) fn pair_with_huge_message(t: &Target) -> (Connection, Connection) {
    let (mut a, mut b) = t.pair();
    a.send(&pattern(1, HUGE)).unwrap();
    assert_eq!(b.peek_timeout(HANG_TIMEOUT).unwrap().unwrap().len, HUGE);
    (a, b)
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[scenario(on(tcp, tls, rdma), fewer_cards, because = "shared memory allocates no receive buffer")]
fn a_receive_that_lacks_memory_can_be_repeated(t: &Target) {
    t.peer().one_heap().alone(|t| {
        let (mut a, b) = pair_with_huge_message(t);
        a.send(b"behind it").unwrap();
        let mut poller = Poller::new().unwrap();
        let key = poller.insert(b, Interest::READABLE);
        let mut found = Vec::new();
        short_of_memory(|| {
            for _ in 0..3 {
                poller.wait(&mut found, Some(HANG_TIMEOUT)).unwrap();
                assert_eq!(found[0].key, key);
                let b: &mut Connection = poller.get_mut(key).unwrap();
                assert_fails(b.recv_timeout(HANG_TIMEOUT), ErrorKind::ResourceLimit, &[]);
                assert_fails(b.try_recv_ref(), ErrorKind::ResourceLimit, &[]);
                assert_fails(b.drain(|_| panic!("a message")), ErrorKind::ResourceLimit, &[]);
                assert!(b.is_arriving());
                b.send(b"still here").unwrap();
                assert_eq!(&a.recv().unwrap().unwrap()[..], b"still here");
            }
        });
        let b: &mut Connection = poller.get_mut(key).unwrap();
        assert_pattern(&b.recv().unwrap().unwrap(), 1, HUGE);
        assert_eq!(&b.recv().unwrap().unwrap()[..], b"behind it");
    });
}

#[scenario(on(tcp, tls, rdma), fewer_cards, because = "shared memory allocates no receive buffer")]
fn a_stream_of_messages_goes_on_after_a_lack_of_memory(t: &Target) {
    t.peer().one_heap().alone(|t| {
        let (_a, b) = pair_with_huge_message(t);
        let (_tx, rx) = b.into_split();
        let runtime = runtime();
        let mut rx = ringway::tokio::Receiver::from(rx);
        // The runtime's blocking thread starts while there is memory for it.
        runtime.block_on(runtime.spawn_blocking(|| {})).unwrap();
        let first = short_of_memory(|| runtime.block_on(rx.next()));
        assert_fails(first.unwrap(), ErrorKind::ResourceLimit, &[]);
        assert_pattern(&runtime.block_on(rx.next()).unwrap().unwrap(), 1, HUGE);
    });
}

#[scenario(on(tcp, tls, rdma), fewer_cards, because = "shared memory allocates no receive buffer")]
fn a_lack_of_memory_does_not_hide_that_the_sender_is_lost(t: &Target) {
    t.peer().one_heap().alone(|t| {
        let (a, mut b) = pair_with_huge_message(t);
        a.abort();
        eventually("the loss is known", || b.send(b"").is_err());
        short_of_memory(|| {
            eventually("the loss is reported", || {
                b.recv().unwrap_err().kind() == ErrorKind::PeerLost
            });
        });
    });
}

#[scenario(fewer_cards)]
fn a_landing_buffer_comes_back_when_the_sender_is_lost(t: &Target) {
    for begun in [false, true] {
        let (a, mut b) = pair_with_huge_message(t);
        let buf = b.pool().alloc(HUGE).unwrap();
        let address = buf.as_ptr();
        b.land_in(buf).unwrap();
        let early = if begun { b.try_recv().unwrap().message() } else { None };
        if begun {
            assert!(b.take_landing().is_none(), "the payload is landing in it");
        }
        a.abort();
        eventually("the loss is known", || b.send(b"").is_err());
        let mut buf = match early.map_or_else(|| b.recv(), |message| Ok(Some(message))) {
            // The whole payload had arrived, as it always has on shared memory.
            Ok(message) => message.unwrap().into_buf().unwrap(),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
                b.take_landing().expect("the buffer is lost")
            }
        };
        assert_eq!(buf.as_ptr(), address);
        fill(&mut buf, 2);
        assert_fails(b.recv(), ErrorKind::PeerLost, &[]);
        assert!(b.take_landing().is_none());
        drop(b);
        assert_pattern(&buf, 2, HUGE);
    }
}

#[scenario(fewer_cards)]
fn a_landing_buffer_can_be_taken_back_before_the_receive(t: &Target) {
    for len in [100, 100_000] {
        let (mut a, b) = t.pair();
        let (_tx, rx) = b.into_split();
        let mut rx = ringway::tokio::Receiver::from(rx);
        a.send(&pattern(1, len)).unwrap();
        runtime().block_on(async {
            assert!(rx.take_landing().is_none());
            rx.peek().await.unwrap();
            rx.land_in(rx.pool().alloc(len).unwrap()).unwrap();
            let mut first = rx.take_landing().unwrap();
            fill(&mut first, 2);
            rx.land_in(rx.pool().alloc(len).unwrap()).unwrap();
            assert_pattern(&rx.recv().await.unwrap().unwrap(), 1, len);
            assert_pattern(&first, 2, len);
        });
    }
}

#[scenario(fewer_cards)]
fn a_forgotten_borrowed_message_is_released_by_any_later_poll(t: &Target) {
    const LEN: usize = 256 << 10;
    let polls: [fn(&mut Connection); 4] = [
        |conn| assert!(conn.try_recv().unwrap().message().is_none()),
        |conn| assert!(conn.try_peek().unwrap().message().is_none()),
        |conn| _ = conn.wait_urgent_timeout(Duration::ZERO),
        |conn| assert!(ringway::Pollable::arm(conn, Interest::READABLE).unwrap().is_empty()),
    ];
    for poll in polls {
        let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(LEN));
        a.send(&pattern(1, LEN)).unwrap();
        let kept = b.recv().unwrap().unwrap();
        a.send(&pattern(2, LEN)).unwrap();
        std::mem::forget(b.recv_ref().unwrap().unwrap());
        poll(&mut b);
        // On shared memory a payload lies in the sender's pool, and otherwise in the receiver's.
        let pool = if t.is_shm() { a.pool() } else { b.pool() };
        assert!(pool.stats().used_bytes < 2 * LEN as u64, "{:?}", pool.stats());
        a.send_timeout(&pattern(3, LEN), HANG_TIMEOUT).unwrap();
        assert_pattern(&b.recv().unwrap().unwrap(), 3, LEN);
        assert_pattern(&kept, 1, LEN);
    }
}
