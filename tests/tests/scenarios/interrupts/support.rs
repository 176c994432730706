//! Helpers that these scenarios share.

use std::fmt::Debug;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ringway::{Connection, Error, ErrorKind, Interrupter, Wait};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, pattern};

pub(super) const WAITS: [Wait; 3] = [Wait::Adaptive, Wait::Spin, Wait::Sleep];

/// Long enough for a call to fall asleep, as a rule. No test needs it to.
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(20);

/// The length of the messages of `fill`.
pub(super) const SMALL: usize = 400;

/// Runs `call`, and `action` on another thread once `call` is likely to be blocked.
pub(super) fn while_blocked<T>(
    t: &Target,
    call: impl FnOnce() -> T,
    action: impl FnOnce() + Send,
) -> T {
    thread::scope(|scope| {
        let (_calling, call_ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            t.enter();
            thread::sleep(SHORT_WAIT);
            action();
            // The end of a scoped thread unparks the scope's own, which would hide a lost wake-up.
            let _ = call_ended.recv();
        });
        call()
    })
}

#[track_caller]
pub(super) fn assert_interrupted<T: Debug>(result: Result<T, impl Into<Error>>) {
    assert_fails(result, ErrorKind::Interrupted, &["interrupted"]);
}

/// Checks that `call` is interrupted while it is blocked, and also by an interrupt that comes before it.
#[track_caller]
pub(super) fn assert_interruptible<T: Debug, E: Into<Error>>(
    t: &Target,
    interrupter: &Interrupter,
    mut call: impl FnMut() -> Result<T, E>,
) {
    assert_interrupted(while_blocked(t, &mut call, || interrupter.interrupt()));
    interrupter.interrupt();
    assert_interrupted(call());
}

/// Sends numbered messages of `len` bytes until there is no room for a good while, and returns how many went.
pub(super) fn fill(conn: &mut Connection, len: usize) -> u64 {
    // TCP's buffers grow, and take more, as acknowledgements come in.
    let patience = 15 * SHORT_WAIT;
    let is_refused = |number: &u64| match conn.send_timeout(&pattern(*number, len), patience) {
        Err(error) if error.kind() != ErrorKind::TimedOut => panic!("{error}"),
        sent => sent.is_err(),
    };
    (0..).find(is_refused).unwrap()
}

/// Receives the `count` messages of `fill`.
pub(super) fn receive_filled(conn: &mut Connection, count: u64, len: usize) {
    for number in 0..count {
        assert_pattern(&conn.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), number, len);
    }
}

/// Checks that the next message in each direction is one that is sent now.
pub(super) fn assert_working(a: &mut Connection, b: &mut Connection) {
    a.send(b"there").unwrap();
    assert_eq!(&b.recv().unwrap().unwrap()[..], b"there");
    b.send(b"back").unwrap();
    assert_eq!(&a.recv().unwrap().unwrap()[..], b"back");
}

/// Receives until the stream ends, which must be with an error.
pub(super) fn receive_until_error(conn: &mut Connection) -> Error {
    loop {
        match conn.recv_timeout(HANG_TIMEOUT) {
            Ok(message) => assert!(message.is_some(), "the stream has ended in order"),
            Err(error) => return error,
        }
    }
}

#[track_caller]
pub(super) fn assert_reason(error: &Error, reason: &[u8]) {
    assert_eq!(
        (error.kind(), error.abort_reason()),
        (ErrorKind::PeerLost, Some(reason)),
        "{error}"
    );
}
