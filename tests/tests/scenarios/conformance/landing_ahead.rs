//! Landing buffers that are given before their messages arrive.

use std::iter;
use std::ops::Range;
use std::ptr::NonNull;

use futures_util::StreamExt;
use ringway::{Buf, Connection, ErrorKind, Interest, Pollable, Poller, Pool};
use ringway_card_model::Timing;
use ringway_tests::*;
use rustix::event::{PollFd, PollFlags, poll};

use super::support::*;

/// Gives `count` buffers of `len` bytes, and returns their addresses.
fn give(conn: &mut Connection, count: usize, len: usize) -> Vec<*const u8> {
    let give_one = |_| {
        let buf = conn.pool().alloc(len).unwrap();
        let address = buf.as_ptr();
        conn.land_ahead(buf).unwrap();
        address
    };
    (0..count).map(give_one).collect()
}

/// Gives a misaligned buffer from `Pool::register`, and returns its address.
fn give_own_memory(conn: &mut Connection, len: usize) -> *const u8 {
    let mut memory = vec![0; len + 1];
    let place = NonNull::from(&mut memory[1..]);
    // SAFETY: the vector owns the memory, and is given away with it.
    let buf = unsafe { conn.pool().register(place, memory) };
    let address = buf.as_ptr();
    conn.land_ahead(buf).unwrap();
    address
}

/// Receives messages from number `first` on, which must be in the buffers at `addresses`.
#[track_caller]
fn expect_landed(
    conn: &mut Connection,
    first: u64,
    addresses: &[*const u8],
    len: impl Fn(u64) -> usize,
) {
    for (number, &address) in (first..).zip(addresses) {
        let buf = unwrap_message(conn.recv()).into_buf().unwrap();
        assert_eq!(buf.as_ptr(), address, "the buffer of message {number}");
        assert_pattern(&buf, number, len(number));
    }
}

fn take_all(conn: &mut Connection) -> Vec<Buf> {
    iter::from_fn(|| conn.take_landing()).collect()
}

fn addresses_of(buffers: &[Buf]) -> Vec<*const u8> {
    buffers.iter().map(|buf| buf.as_ptr()).collect()
}

/// Sends large messages on the model, and leaves it executing nothing more until its timing is changed.
fn send_and_pause(t: &Target, sender: &mut Connection, numbers: Range<u64>) {
    t.fabric().set_timing(Timing::Manual);
    send_all(sender, numbers, |_| LARGE);
    sender.flush().unwrap();
    t.fabric().settle();
}

/// How many reads a receive of the server's end posts while the model is paused.
fn reads_of_one_receive(t: &Target, server: &mut Connection) -> u64 {
    let reads = || t.fabric().card(0).counters().read_requests;
    let before = reads();
    assert_fails(server.recv_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
    reads() - before
}

/// A client and a server end that have exchanged messages, so that the model can be paused.
fn working_pair(t: &Target) -> (Connection, Connection) {
    let (mut a, mut b) = t.pair();
    assert_works(&mut a, &mut b);
    (a, b)
}

#[scenario]
fn buffers_given_ahead_take_messages_of_every_size_in_order(t: &Target) {
    const LENS: [usize; 10] = [LARGE, 0, 9, LARGE, 2 * LARGE, LARGE, 3000, LARGE, LARGE, 200];
    let len = |number: u64| LENS[number as usize % LENS.len()];
    for untrusted in [false, true] {
        let (mut a, mut b) = t.pair_with(&t.config().untrusted(untrusted));
        let addresses = give(&mut b, 24, 2 * LARGE);
        run_both(
            || send_all(&mut a, 0..30, len),
            || {
                expect_landed(&mut b, 0, &addresses, len);
                expect_all(&mut b, 24..30, len);
            },
        );
        assert!(b.take_landing().is_none());
    }
}

#[scenario]
fn buffers_given_ahead_cost_the_copies_of_land_in(t: &Target) {
    let (mut a, mut b) = t.pair();
    let mut addresses = give(&mut b, 1, LARGE);
    addresses.push(give_own_memory(&mut b, LARGE));
    addresses.extend(give(&mut b, 2, LARGE));

    // TCP reads the first payload's start along with its descriptor, and later ones by themselves.
    send_all(&mut a, 0..1, |_| LARGE);
    expect_landed(&mut b, 0, &addresses[..1], |_| LARGE);
    assert_copied(t, b.stats().copies, t.is_shm());
    let before = b.stats().copies;
    send_all(&mut a, 1..3, |_| LARGE);
    expect_landed(&mut b, 1, &addresses[1..3], |_| LARGE);
    assert_eq!(b.stats().copies - before, if t.is_shm() { 2 } else { 0 });

    let before = b.stats().copies;
    send_all(&mut a, 3..5, |_| 100);
    expect_landed(&mut b, 3, &addresses[3..], |_| 100);
    expect(&mut b, 4, 100);
    assert_eq!(b.stats().copies - before, 1, "only the message with a buffer is copied");
}

#[scenario(on(roce_write), because = "it needs a known read depth, and 20 buffers in flight")]
fn reads_into_buffers_given_ahead_overlap_up_to_the_read_depth(t: &Target) {
    let (mut a, mut b) = working_pair(t);
    let depth = t.fabric().card(0).queue_pairs()[0].initiator_depth;
    assert_eq!(depth, 16);
    let addresses = give(&mut b, 20, LARGE);
    send_and_pause(t, &mut a, 0..20);
    unwrap_message(b.peek());
    let before = b.stats().copies;
    assert_eq!(reads_of_one_receive(t, &mut b), 16);

    let idle = take_all(&mut b);
    assert_eq!(addresses_of(&idle), addresses[16..], "the device may write the others");
    for buf in idle {
        b.land_ahead(buf).unwrap();
    }
    t.fabric().set_timing(Timing::Seeded);
    expect_landed(&mut b, 0, &addresses, |_| LARGE);
    assert_eq!(b.stats().copies, before);
}

#[scenario(on(model), because = "only the model can be paused")]
fn only_payloads_that_were_prefetched_are_copied_to_buffers_given_ahead(t: &Target) {
    let (mut a, mut b) = working_pair(t);
    let before = b.stats().copies;
    send_and_pause(t, &mut a, 0..7);
    assert!(reads_of_one_receive(t, &mut b) > 0);
    give(&mut b, 1, 100);
    let addresses = give(&mut b, 7, LARGE);
    assert_fails(b.recv(), ErrorKind::TooLarge, &[]);
    assert!(b.take_landing().unwrap().capacity() < LARGE);
    t.fabric().set_timing(Timing::Seeded);
    expect_landed(&mut b, 0, &addresses, |_| LARGE);
    assert_eq!(b.stats().copies - before, 4);
}

#[scenario(on(model), fewer_cards, because = "it limits one card's locked memory")]
fn fewer_reads_overlap_when_buffers_given_ahead_cannot_all_be_locked(t: &Target) {
    let (mut a, mut b) = t.pair();
    a.send(b"first").unwrap();
    unwrap_message(b.recv_ref());
    let card = t.fabric().card(0);
    card.limit_locked_memory(card.pinned_bytes() + 5 * LARGE / 2);
    let addresses: Vec<_> = (0..6).map(|_| give_own_memory(&mut b, LARGE)).collect();
    send_and_pause(t, &mut a, 0..6);
    assert_eq!(reads_of_one_receive(t, &mut b), 2);
    t.fabric().set_timing(Timing::Seeded);
    expect_landed(&mut b, 0, &addresses, |_| LARGE);
    assert_eq!(b.stats().copies, 0);
}

#[scenario(fewer_cards)]
fn a_buffer_given_ahead_that_is_too_short_consumes_nothing(t: &Target) {
    for len in [3000, LARGE] {
        let (mut a, mut b) = t.pair();
        let before = give(&mut b, 1, len);
        let short = give(&mut b, 1, 100);
        let after = give(&mut b, 1, len);
        send_all(&mut a, 0..2, |_| len);
        expect_landed(&mut b, 0, &before, |_| len);
        assert_fails(b.recv(), ErrorKind::TooLarge, &[&len.to_string()]);
        assert_fails(b.try_recv_ref(), ErrorKind::TooLarge, &[]);
        assert_fails(b.drain(|_| panic!("a message")), ErrorKind::TooLarge, &[]);
        assert_eq!(unwrap_message(b.peek()).len, len);
        assert_eq!(b.take_landing().unwrap().as_ptr(), short[0]);
        expect_landed(&mut b, 1, &after, |_| len);
        assert_works(&mut a, &mut b);
    }
}

#[scenario(fewer_cards)]
fn event_loops_stay_ready_after_a_buffer_given_ahead_was_too_short(t: &Target) {
    let (mut a, mut b) = t.pair();
    give(&mut b, 1, 100);
    assert!(b.arm(Interest::READABLE).unwrap().is_empty());
    send_all(&mut a, 0..1, |_| 3000);
    assert_fails(b.recv(), ErrorKind::TooLarge, &[]);
    let descriptor = b.descriptor().unwrap();
    let timeout = HANG_TIMEOUT.try_into().unwrap();
    let ready = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout));
    assert_eq!(ready, Ok(1), "a wake-up was lost");

    let mut poller = Poller::new().unwrap();
    let key = poller.insert(b, Interest::READABLE);
    let mut found = Vec::new();
    for _ in 0..2 {
        poller.wait(&mut found, Some(HANG_TIMEOUT)).unwrap();
        assert_eq!(found[0].key, key);
        let b: &mut Connection = poller.get_mut(key).unwrap();
        assert_fails(b.try_recv(), ErrorKind::TooLarge, &[]);
    }
}

#[scenario(fewer_cards)]
fn a_buffer_that_cannot_be_given_ahead_comes_back(t: &Target) {
    let (mut a, mut b) = t.pair();
    let foreign = Pool::with_limit(MIB).alloc(8).unwrap();
    assert_fails(b.land_ahead(foreign), ErrorKind::ForeignBuffer, &[]);
    let addresses = give(&mut b, 1024, 8);
    let extra = b.pool().alloc(8).unwrap();
    let refused = b.land_ahead(extra).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::InvalidInput);
    send_all(&mut a, 0..1, |_| 8);
    expect_landed(&mut b, 0, &addresses[..1], |_| 8);
    b.land_ahead(refused.into_inner()).unwrap();
    assert_eq!(take_all(&mut b).len(), 1024);
}

#[scenario(fewer_cards)]
fn buffers_given_ahead_queue_behind_that_of_land_in(t: &Target) {
    let (mut a, mut b) = t.pair();
    send_all(&mut a, 0..2, |_| LARGE);
    unwrap_message(b.peek());
    let first = b.pool().alloc(LARGE).unwrap();
    let address = first.as_ptr();
    b.land_in(first).unwrap();
    let ahead = give(&mut b, 1, LARGE);
    expect_landed(&mut b, 0, &[address], |_| LARGE);
    unwrap_message(b.peek());
    let refused = b.pool().alloc(LARGE).unwrap();
    assert_fails(b.land_in(refused), ErrorKind::InvalidInput, &["already"]);
    expect_landed(&mut b, 1, &ahead, |_| LARGE);
}

#[scenario(fewer_cards)]
fn unused_buffers_given_ahead_come_back_after_the_orderly_end(t: &Target) {
    let (mut a, mut b) = t.pair();
    let addresses = give(&mut b, 5, LARGE);
    send_all(&mut a, 0..2, |_| LARGE);
    a.finish().unwrap();
    expect_landed(&mut b, 0, &addresses[..2], |_| LARGE);
    assert_ends(b.recv());
    assert_eq!(addresses_of(&take_all(&mut b)), addresses[2..]);
}

#[scenario]
fn every_buffer_given_ahead_comes_back_after_an_abort(t: &Target) {
    let (mut a, mut b) = working_pair(t);
    let len = if t.is_model() { LARGE } else { stuck_len(t) };
    let count = if t.is_tcp() { 1 } else { 4 };
    let mut addresses = give(&mut b, count, len);
    addresses.extend(give(&mut b, 2, 100));
    let mut returned = Vec::new();
    if t.is_model() {
        send_and_pause(t, &mut a, 0..4);
        assert!(reads_of_one_receive(t, &mut b) > 0);
    } else {
        send_all(&mut a, 0..count as u64, |_| len);
        unwrap_message(b.peek());
    }
    // On TCP this receive could get the whole payload. The one after the abort gets only a part.
    if t.is_device() {
        returned.extend(b.try_recv().unwrap().message().map(|early| early.into_buf().unwrap()));
    }
    a.abort();
    eventually("the loss is known", || b.send(b"").is_err());
    let error = loop {
        match b.recv() {
            Ok(message) => returned.push(message.unwrap().into_buf().unwrap()),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
    for (number, buf) in (0..).zip(&returned) {
        assert_pattern(buf, number, len);
    }
    returned.extend(take_all(&mut b));
    assert_eq!(addresses_of(&returned), addresses);

    for buf in &mut returned {
        fill(buf, 9);
    }
    if t.is_model() {
        t.fabric().settle();
        t.fabric().set_timing(Timing::Seeded);
    }
    drop(b);
    for buf in &returned {
        assert_pattern(buf, 9, buf.len());
    }
}

#[scenario(fewer_cards)]
fn a_task_gives_buffers_ahead_and_its_stream_outlasts_a_short_one(t: &Target) {
    let (mut a, b) = t.pair();
    let (_tx, rx) = b.into_split();
    let mut rx = ringway::tokio::Receiver::from(rx);
    let buffers = [100, LARGE, LARGE, LARGE].map(|len| rx.pool().alloc(len).unwrap());
    let addresses = addresses_of(&buffers);
    for buf in buffers {
        rx.land_ahead(buf).unwrap();
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let receive = async {
        assert_fails(rx.next().await.unwrap(), ErrorKind::TooLarge, &[]);
        assert_eq!(rx.take_landing().unwrap().as_ptr(), addresses[0]);
        for (number, &address) in (0..).zip(&addresses[1..]) {
            let message = rx.next().await.expect("the stream ended early").unwrap();
            assert_eq!(message.as_ptr(), address);
            assert_pattern(&message, number, LARGE);
        }
    };
    run_both(|| send_all(&mut a, 0..3, |_| LARGE), || runtime.block_on(receive));
}
