//! Which call an interrupt is for, and what an `Interrupter` does to its connection.

use std::fmt::Debug;
use std::io::Read;
use std::thread;
use std::time::Duration;

use ringway::{ByteStream, ErrorKind, Interrupter};
use ringway_tests::footprint::Footprint;
use ringway_tests::fork::in_child;
use ringway_tests::{Target, assert_fails, eventually, scenario};

use super::support::{
    SHORT_WAIT, SMALL, WAITS, assert_interrupted, assert_working, fill, receive_until_error,
    while_blocked,
};

#[track_caller]
fn assert_times_out<T: Debug>(result: ringway::Result<T>) {
    assert_fails(result, ErrorKind::TimedOut, &[]);
}

#[scenario(fewer_cards, one_device_mode)]
fn an_interrupt_stays_pending_until_one_call_has_to_wait(t: &Target) {
    fn share(interrupter: &(impl Clone + Send + Sync + Debug + Into<Interrupter>)) -> Interrupter {
        interrupter.clone().into()
    }
    let (mut a, mut b) = t.pair();
    b.send(b"waiting").unwrap();
    a.peek().unwrap();
    let interrupter = a.interrupter();
    interrupter.interrupt();
    share(&interrupter).interrupt();

    a.send(b"needs no wait").unwrap();
    assert_eq!(&a.recv().unwrap().unwrap()[..], b"waiting");
    assert!(a.try_recv().unwrap().message().is_none());
    assert_times_out(a.recv_timeout(Duration::ZERO));
    assert_interrupted(a.recv());

    assert_times_out(a.recv_timeout(SHORT_WAIT));
    a.close().unwrap();
    assert_eq!(&b.recv().unwrap().unwrap()[..], b"needs no wait");
}

#[scenario(fewer_cards, one_device_mode)]
fn the_interrupter_of_a_half_leaves_the_other_half_alone(t: &Target) {
    let (mut a, _b) = t.pair_with(&t.config().ring_size(4096));
    fill(&mut a, SMALL);
    let (mut tx, mut rx) = a.split();
    tx.interrupter().interrupt();
    assert_times_out(rx.recv_timeout(SHORT_WAIT));
    assert_interrupted(tx.send(&[0; SMALL]));

    let (mut tx, mut rx) = a.into_split();
    rx.interrupter().interrupt();
    assert_times_out(tx.send_timeout(&[0; SMALL], SHORT_WAIT));
    assert_interrupted(rx.recv());
    tx.abort();
}

#[scenario]
fn the_interrupter_of_a_connection_that_was_split_interrupts_each_half(t: &Target) {
    let (mut a, _b) = t.pair_with(&t.config().ring_size(4096));
    fill(&mut a, SMALL);
    let interrupter = a.interrupter();
    interrupter.interrupt();
    let (mut tx, mut rx) = a.into_split();
    let mut block_both = || {
        thread::scope(|scope| {
            scope.spawn(|| {
                t.enter();
                assert_interrupted(rx.recv());
            });
            assert_interrupted(tx.send(&[0; SMALL]));
        });
    };
    block_both();
    while_blocked(t, block_both, || interrupter.interrupt());
    tx.abort();
}

#[scenario(on(shm), because = "the back end plays no part")]
fn a_byte_stream_is_one_connection_until_it_is_split(t: &Target) {
    let (a, _b) = t.pair();
    let mut stream = ByteStream::new(a);
    stream.interrupter().interrupt();
    assert_interrupted(stream.read(&mut [0]));
    stream.close().unwrap();

    let (mut a, _b) = t.pair_with(&t.config().ring_size(4096));
    fill(&mut a, SMALL);
    let stream = ByteStream::new(a);
    let interrupter = stream.interrupter();
    let (mut writer, mut reader) = stream.into_split();
    interrupter.interrupt();
    assert_interrupted(reader.read(&mut [0]));
    assert_interrupted(std::io::Write::write(&mut writer, &[0; SMALL]));
}

#[scenario]
fn an_abort_from_another_thread_ends_the_calls_of_both_halves(t: &Target) {
    for wait in WAITS {
        let (mut a, mut b) = t.pair_with(&t.config().wait(wait).ring_size(4096));
        fill(&mut a, SMALL);
        let (mut tx, mut rx) = a.into_split();
        let interrupter = rx.interrupter();
        thread::scope(|scope| {
            scope.spawn(|| {
                t.enter();
                assert_fails(rx.recv(), ErrorKind::Aborted, &[]);
            });
            let sent = while_blocked(t, || tx.send(&[0; SMALL]), || interrupter.abort());
            assert_fails(sent, ErrorKind::Aborted, &[]);
        });
        assert_eq!(receive_until_error(&mut b).kind(), ErrorKind::PeerLost);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn an_interrupter_keeps_nothing_open(t: &Target) {
    t.alone(|t| {
        let use_and_close = || {
            let (mut a, mut b) = t.pair();
            let interrupter = a.interrupter();
            assert_interrupted(while_blocked(t, || a.recv(), || interrupter.interrupt()));
            drop(a);
            assert!(b.recv().unwrap().is_none());
            interrupter
        };
        use_and_close();
        let before = Footprint::settled().descriptors;
        let interrupter = use_and_close();
        eventually("the descriptors are closed", || Footprint::now().descriptors <= before);
        interrupter.interrupt();
        interrupter.abort_with(b"too late");
    });
}

#[scenario(on(sockets, device), because = "the model does not survive a fork")]
fn an_interrupter_does_nothing_in_a_forked_child(t: &Target) {
    t.alone(|t| {
        let (mut a, mut b) = t.pair();
        let interrupter = a.interrupter();
        let use_in_child = || {
            in_child(&interrupter, |interrupter| {
                interrupter.interrupt();
                interrupter.abort_with(b"from the child");
            });
            b.send(b"still there").unwrap();
        };
        assert_eq!(
            &while_blocked(t, || a.recv(), use_in_child).unwrap().unwrap()[..],
            b"still there"
        );
        assert_working(&mut a, &mut b);
        a.abort();
        assert_eq!(b.recv().unwrap_err().abort_reason(), None);
    });
}
