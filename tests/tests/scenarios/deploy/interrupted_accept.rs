//! Ending a blocked `accept` from another thread.

use std::thread;
use std::time::Duration;

use ringway::ErrorKind;
use ringway_tests::{Target, assert_fails, scenario};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::support::{assert_carries_messages, pair_at};

/// Long enough that a thread is usually asleep in its call. The outcome is the same if it is not.
const PAUSE: Duration = Duration::from_millis(20);

#[scenario(fewer_cards, one_device_mode)]
fn an_interrupt_ends_one_accept_and_an_abort_ends_all(t: &Target) {
    let listener = t.listen();
    let interrupter = listener.interrupter();
    interrupter.interrupt();
    let readable = poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&Timespec::default()));
    assert_eq!(readable.unwrap(), 0);
    assert!(listener.try_accept().unwrap().is_none());
    assert_fails(listener.request(), ErrorKind::Interrupted, &[]);

    thread::scope(|scope| {
        scope.spawn(|| assert_fails(listener.accept(), ErrorKind::Interrupted, &[]));
        thread::sleep(PAUSE);
        interrupter.interrupt();
    });
    assert_carries_messages(pair_at(t, &listener, listener.local_addr().as_str(), &t.config()));

    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert_fails(listener.accept(), ErrorKind::Aborted, &[]));
        }
        thread::sleep(PAUSE);
        interrupter.abort();
    });
    let address = listener.local_addr();
    drop(listener);
    assert_fails(ringway::ping_with(address, &t.config()), ErrorKind::Refused, &[]);
    interrupter.interrupt();
}
