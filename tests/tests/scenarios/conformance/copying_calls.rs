//! The calls that copy: `send_vectored`, `recv_into` and an owned `recv`.

use std::io::IoSlice;
use std::time::Duration;

use ringway::{ErrorKind, TryRecv};
use ringway_card_model::Timing;
use ringway_tests::*;

use super::support::*;

/// Cuts `message` at random places, with some parts empty.
fn cut<'a>(mut message: &'a [u8], rng: &mut fastrand::Rng) -> Vec<IoSlice<'a>> {
    let mut parts = Vec::new();
    while !message.is_empty() {
        let len = if rng.u8(..4) == 0 { 0 } else { rng.usize(1..=message.len()) };
        parts.push(IoSlice::new(message.split_off(..len).unwrap()));
    }
    parts
}

#[scenario]
fn parts_arrive_as_one_message_with_one_copy_at_each_end(t: &Target) {
    for is_untrusted in [false, true] {
        let (mut a, mut b) = t.pair_with(&t.config().untrusted(is_untrusted));
        let longest = a.info().max_ring_message_size;
        let mut rng = fastrand::Rng::with_seed(seed());
        let mut buffer = vec![0; LARGE + 1];
        for (number, len) in (0..).zip([0, 1, 64, 129, longest, longest + 1, LARGE]) {
            let copies = (a.stats().copies, b.stats().copies);
            a.send_vectored(&cut(&pattern(number, len), &mut rng)).unwrap();
            buffer.fill(0xee);
            assert_eq!(b.recv_into(&mut buffer).unwrap(), Some(len));
            assert_pattern(&buffer[..len], number, len);
            assert!(buffer[len..].iter().all(|&byte| byte == 0xee));
            assert_eq!(a.stats().copies, copies.0 + 1);
            if !is_untrusted && len <= longest {
                assert_eq!(b.stats().copies, copies.1 + 1);
            }
        }
        assert_eq!(b.try_recv_into(&mut buffer).unwrap(), TryRecv::Empty);
        assert_fails(b.recv_into_timeout(&mut buffer, SHORT_WAIT), ErrorKind::TimedOut, &[]);
        a.finish().unwrap();
        assert_ends(b.recv_into(&mut buffer));
    }
}

#[scenario]
fn a_buffer_that_is_too_short_consumes_nothing(t: &Target) {
    let (mut a, mut b) = t.pair();
    let lens = [1, 100, LARGE, 100];
    send_all(&mut a, 0..4, |number| lens[number as usize]);
    for (number, len) in (0..).zip(lens) {
        let mut buffer = vec![0; len];
        let words = [&*len.to_string(), &*(len - 1).to_string()];
        assert_fails(b.recv_into(&mut buffer[1..]), ErrorKind::TooLarge, &words);
        assert!(buffer.iter().all(|&byte| byte == 0));
        assert_eq!(b.recv_into(&mut buffer).unwrap(), Some(len));
        assert_pattern(&buffer, number, len);
    }
    assert_works(&mut a, &mut b);
}

#[scenario(fewer_cards)]
fn parts_that_are_refused_deliver_nothing(t: &Target) {
    let (mut a, mut b) = t.pair_with(&t.config().max_message_size(LARGE));
    let part = pattern(0, LARGE / 2 + 1);
    assert_fails(a.send_vectored(&[IoSlice::new(&part); 2]), ErrorKind::TooLarge, &[]);

    let sent = send_until_full(&mut a, 2000);
    let parts = [IoSlice::new(&part[..1000]); 2];
    assert_fails(a.try_send_vectored(&parts), ErrorKind::Full, &[]);
    assert_fails(a.send_vectored_timeout(&parts, Duration::ZERO), ErrorKind::TimedOut, &[]);
    expect_all(&mut b, 0..sent, |_| 2000);
    assert_works(&mut a, &mut b);
}

#[scenario(fewer_cards)]
fn tasks_send_parts_and_receive_into_a_buffer(t: &Target) {
    let (a, b) = t.pair();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let [mut a, mut b] = [a, b].map(ringway::tokio::Connection::from);
        let mut rng = fastrand::Rng::with_seed(seed());
        let mut buffer = vec![0; 2 * MIB];
        assert_fails(b.recv_into_timeout(&mut buffer, SHORT_WAIT).await, ErrorKind::TimedOut, &[]);
        // The last is copied in two steps.
        for (number, len) in (0..).zip([1, 1000, LARGE, MIB + 9]) {
            a.send_vectored(&cut(&pattern(number, len), &mut rng)).await.unwrap();
            assert_fails(b.recv_into(&mut buffer[..len - 1]).await, ErrorKind::TooLarge, &[]);
            assert_eq!(b.recv_into(&mut buffer).await.unwrap(), Some(len));
            assert_pattern(&buffer[..len], number, len);
        }
    });
}

#[scenario(on(sockets, rdma), fewer_cards, because = "rustls allocates for each record")]
fn a_steady_stream_of_owned_messages_allocates_nothing(t: &Target) {
    if t.is_model() {
        t.fabric().set_timing(Timing::Immediate);
    }
    let (mut a, mut b) = t.pair();
    let messages = [64, 128, 129, 256, 4000].map(|len| pattern(len as u64, len));
    let mut exchange = || {
        for message in &messages {
            a.send(message).unwrap();
        }
        // All are alive together, so none can have the memory of another.
        let received = messages.each_ref().map(|_| unwrap_message(b.recv()));
        for (received, message) in received.iter().zip(&messages) {
            assert_eq!(received[..], message[..]);
            assert!(received.as_ptr().addr().is_multiple_of(16));
        }
    };
    let rounds = t.scale(2000);
    (0..rounds).for_each(|_| exchange());
    let before = thread_allocations();
    (0..rounds).for_each(|_| exchange());
    assert_eq!(thread_allocations() - before, 0);
}
