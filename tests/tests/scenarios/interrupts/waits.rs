//! An interrupt ends each kind of wait, and the call has then done nothing.

use std::io::{Read, Write};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use ringway::{ByteStream, Pool};
use ringway_tests::limits::SoftLimit;
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, pattern, scenario, seed};

use super::support::{
    SMALL, WAITS, assert_interrupted, assert_interruptible, assert_working, fill, receive_filled,
    while_blocked,
};

/// More than the socket buffers of TCP take.
const HUGE: usize = 16 << 20;

#[scenario]
fn an_interrupt_ends_a_receive(t: &Target) {
    for wait in WAITS {
        let (mut a, mut b) = t.pair_with(&t.config().wait(wait));
        let interrupter = a.interrupter();
        assert_interruptible(t, &interrupter, || a.recv());
        assert_interruptible(t, &interrupter, || a.recv_ref_timeout(HANG_TIMEOUT).map(drop));
        assert_interruptible(t, &interrupter, || a.recv_into(&mut [0; 8]));
        assert_interruptible(t, &interrupter, || a.drain(|_| ()));
        assert_interruptible(t, &interrupter, || a.peek().map(drop));
        assert_interruptible(t, &interrupter, || a.wait_urgent());
        let received = while_blocked(t, || a.recv(), || b.send(b"wakes it").unwrap());
        assert_eq!(&received.unwrap().unwrap()[..], b"wakes it");
        assert_working(&mut a, &mut b);
    }
}

#[scenario]
fn an_interrupt_ends_a_wait_for_ring_space(t: &Target) {
    for wait in WAITS {
        let (mut a, mut b) = t.pair_with(&t.config().wait(wait).ring_size(4096));
        let interrupter = a.interrupter();
        let count = fill(&mut a, SMALL);
        assert_interruptible(t, &interrupter, || a.send(&[0; SMALL]));
        assert_interruptible(t, &interrupter, || a.reserve(SMALL).map(drop));
        assert_interruptible(t, &interrupter, || a.batch().send(&[0; SMALL]));
        let send_one_more = || a.send(&pattern(count, SMALL));
        while_blocked(t, send_one_more, || receive_filled(&mut b, count + 1, SMALL)).unwrap();
        assert_working(&mut a, &mut b);
    }
}

#[scenario(fewer_cards)]
fn an_interrupt_ends_a_wait_for_buffers_in_flight(t: &Target) {
    const LEN: usize = 128 << 10;
    for wait in WAITS {
        let (mut a, mut b) = t.pair_with(&t.config().wait(wait).max_in_flight(2 * LEN));
        let interrupter = a.interrupter();
        let count = fill(&mut a, LEN);
        assert_interruptible(t, &interrupter, || a.send(&[0; LEN]));

        let mut buf = a.pool().alloc(LEN).unwrap();
        buf.copy_from_slice(&pattern(count, LEN));
        let refused = while_blocked(t, || a.send_buf(buf), || interrupter.interrupt());
        let (error, buf) = refused.unwrap_err().into_parts();
        assert_interrupted(Err::<(), _>(error));
        while_blocked(t, || a.send_buf(buf), || receive_filled(&mut b, count + 1, LEN)).unwrap();
        assert_working(&mut a, &mut b);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn an_interrupt_ends_a_wait_for_a_ticket(t: &Target) {
    let len = if t.is_tcp() { HUGE } else { 100_000 };
    for wait in WAITS {
        let (mut a, mut b) = t.pair_with(&t.config().wait(wait));
        let interrupter = a.interrupter();
        let payload = a.pool().alloc(len).unwrap().freeze();
        let ticket = a.send_shared(b"", &payload).unwrap();
        assert_interruptible(t, &interrupter, || a.wait_complete(ticket));
        let receive = || assert_eq!(b.recv().unwrap().unwrap().len(), len);
        while_blocked(t, || a.wait_complete(ticket), receive).unwrap();
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn an_interrupt_ends_a_wait_for_the_memory_of_another_connection(t: &Target) {
    let len = if t.is_tcp() { HUGE } else { 256 << 10 };
    let message = pattern(1, len);
    let config = t.config().pool(&Pool::with_limit(len));
    let (mut holder, mut reader) = t.pair_of(&config, &t.config());
    let (mut a, mut b) = t.pair_of(&config, &t.config());
    let interrupter = a.interrupter();
    holder.send(&message).unwrap();
    assert_interruptible(t, &interrupter, || a.send(&message));
    assert_interruptible(t, &interrupter, || a.writer().write_all(&message));
    let receive = || assert_pattern(&reader.recv().unwrap().unwrap(), 1, len);
    let mut writer = a.writer();
    while_blocked(t, || writer.write_all(&message), receive).unwrap();
    drop(writer);
    assert_working(&mut a, &mut b);
}

#[scenario(on(tcp, rdma), because = "a close on shared memory waits for no peer")]
fn an_interrupted_close_goes_on_delivering_without_its_deadline(t: &Target) {
    let len = if t.is_tcp() { HUGE } else { 100_000 };
    let (mut a, mut b) = t.pair();
    let interrupter = a.interrupter();
    a.send(&pattern(1, len)).unwrap();
    assert_interrupted(while_blocked(t, || a.close(), || interrupter.interrupt()));
    assert_pattern(&b.recv().unwrap().unwrap(), 1, len);
    assert!(b.recv().unwrap().is_none());

    let (mut a, mut b) = t.pair();
    let deadline = Duration::from_secs(1);
    a.send(&pattern(2, len)).unwrap();
    a.interrupter().interrupt();
    assert_interrupted(a.close_timeout(deadline));
    thread::sleep(deadline * 5 / 4);
    assert_pattern(&b.recv().unwrap().unwrap(), 2, len);
    assert!(b.recv().unwrap().is_none());
}

#[scenario]
fn no_interrupt_is_lost_while_a_call_falls_asleep(t: &Target) {
    for wait in WAITS {
        let config = t.config().wait(wait).spin_time(Duration::from_micros(10));
        let (mut a, mut b) = t.pair_with(&config);
        let interrupter = a.interrupter();
        let (next_round, rounds) = mpsc::channel();
        let interrupting = thread::spawn(move || {
            let mut rng = fastrand::Rng::with_seed(seed());
            for () in rounds {
                let until = Instant::now() + Duration::from_nanos(rng.u64(..20_000));
                while Instant::now() < until {}
                interrupter.interrupt();
            }
        });
        for _ in 0..t.scale(1000) {
            next_round.send(()).unwrap();
            assert_interrupted(a.recv());
        }
        drop(next_round);
        interrupting.join().unwrap();
        assert_working(&mut a, &mut b);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn an_interrupt_ends_the_io_helpers_that_repeat_an_interrupted_call(t: &Target) {
    let (a, b) = t.pair_with(&t.config().ring_size(4096));
    let (mut a, _b) = (ByteStream::new(a), b);
    let interrupter = a.interrupter();
    assert_interruptible(t, &interrupter, || a.read_exact(&mut [0; 8]));
    let bytes = vec![0; HUGE];
    assert_interruptible(t, &interrupter, || a.write_all(&bytes));
    a.abort();
}

#[scenario(on(sockets), because = "the model needs file descriptors of its own")]
fn an_interrupt_needs_no_free_file_descriptor(t: &Target) {
    t.alone(|t| {
        let (mut a, mut b) = t.pair();
        let _limit = SoftLimit::no_descriptors();
        assert_interruptible(t, &a.interrupter(), || a.recv());
        assert_working(&mut a, &mut b);
    });
}
