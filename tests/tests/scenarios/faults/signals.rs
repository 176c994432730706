//! Signals that interrupt blocking calls, and `SIGPIPE`, which must never be raised.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use ringway::{Connecting, Connection, ErrorKind, Pool, Result};
use ringway_tests::traffic::{Sizes, Traffic};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, scenario, seed};

/// Only a count: no other memory depends on it, so `Relaxed` is enough.
static CAUGHT: AtomicU64 = AtomicU64::new(0);
const LARGE: usize = 256 << 10;
const TIMEOUT: Duration = Duration::from_millis(30);

/// Runs `call` while this thread is sent a signal every millisecond, with no `SA_RESTART`. Another
/// thread runs `release` once ten have been caught.
fn under_signals<T, U: Send>(
    call: impl FnOnce() -> T,
    release: impl FnOnce() -> U + Send,
) -> (T, U) {
    extern "C" fn count(_: i32) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    // SAFETY: an all-zero `sigaction` is valid, and the handler only touches an atomic.
    let victim = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = count as *const () as usize;
        assert_eq!(libc::sigaction(libc::SIGUSR1, &raw const action, std::ptr::null_mut()), 0);
        libc::pthread_self()
    };
    let (keep_signalling, stop_signalling) = mpsc::channel::<()>();
    let enough = CAUGHT.load(Relaxed) + 10;
    thread::scope(|scope| {
        scope.spawn(move || {
            while stop_signalling.recv_timeout(Duration::from_millis(1))
                == Err(RecvTimeoutError::Timeout)
            {
                // SAFETY: the signalled thread owns this scope, and so outlives it.
                unsafe { libc::pthread_kill(victim, libc::SIGUSR1) };
            }
        });
        let releaser = scope.spawn(move || {
            eventually("signals are caught", || CAUGHT.load(Relaxed) >= enough);
            release()
        });
        let _keep_signalling = keep_signalling;
        (call(), releaser.join().unwrap())
    })
}

#[track_caller]
fn assert_waits_in_full(call: impl FnOnce() -> Result<()>) {
    let timed = || {
        let start = Instant::now();
        (call(), start.elapsed())
    };
    let ((result, waited), ()) = under_signals(timed, || {});
    assert_fails(result, ErrorKind::TimedOut, &[]);
    assert!(waited >= TIMEOUT, "it gave up after {waited:?}");
}

/// Sends until a send times out, and returns how many messages were sent.
fn fill(tx: &mut Connection, len: usize) -> usize {
    let message = vec![1; len];
    (0..).find(|_| tx.send_timeout(&message, TIMEOUT).is_err()).unwrap()
}

fn skip(rx: &mut Connection, count: usize) {
    for _ in 0..count {
        drop(rx.recv_timeout(HANG_TIMEOUT).unwrap().unwrap());
    }
}

#[scenario(on(sockets, tls, device), because = "it interrupts real system calls")]
fn signals_neither_fail_nor_shorten_a_blocking_call(t: &Target) {
    t.alone(|t| {
        let config = t.config().ring_size(16 << 10).max_in_flight(LARGE);
        let listener = t.listen_with(&config);
        let connect = || Connection::connect_with(listener.local_addr(), &config).unwrap();
        assert_waits_in_full(|| listener.accept_timeout(TIMEOUT).map(drop));
        under_signals(|| listener.accept().unwrap(), connect);
        let (mut a, mut b) = under_signals(connect, || listener.accept().unwrap());

        assert_waits_in_full(|| a.recv_timeout(TIMEOUT).map(drop));
        let receives: [fn(&mut Connection) -> usize; 5] = [
            |rx| rx.recv().unwrap().unwrap().len(),
            |rx| rx.recv_ref().unwrap().unwrap().len(),
            |rx| {
                let mut len = 0;
                rx.drain(|message| len += message.len()).unwrap();
                len
            },
            |rx| rx.peek().map(drop).and_then(|()| rx.recv()).unwrap().unwrap().len(),
            |rx| {
                rx.wait_urgent().unwrap();
                rx.peek_timeout(Duration::ZERO).unwrap();
                rx.recv().unwrap().unwrap().len()
            },
        ];
        for (receive, len) in receives.into_iter().flat_map(|call| [(call, 9), (call, LARGE)]) {
            assert_eq!(
                under_signals(|| receive(&mut a), || b.send_urgent(&vec![1; len]).unwrap()).0,
                len
            );
        }

        type Call = fn(&mut Connection, usize) -> Result<()>;
        let sends: [(usize, Call); 5] = [
            (4000, |tx, len| tx.send(&vec![1; len])),
            (4000, |tx, len| tx.reserve(len)?.send()),
            (4000, |tx, len| tx.batch().send(&vec![1; len])),
            (LARGE, |tx, len| tx.send(&vec![1; len])),
            (LARGE, |tx, len| Ok(tx.send_buf(tx.pool().alloc(len)?)?)),
        ];
        for (len, send) in sends {
            let waiting = fill(&mut a, len);
            under_signals(|| send(&mut a, len).unwrap(), || skip(&mut b, waiting + 1));
        }
        // TCP's buffers may still grow, so any one try may find room.
        assert_waits_in_full(|| (0..).try_for_each(|_| a.send_timeout(&[1; 4000], TIMEOUT)));
        let (closed, ()) = under_signals(|| a.close(), || while b.recv().unwrap().is_some() {});
        closed.unwrap();

        // The pool's own blocking calls, which wait for an in-flight buffer.
        let pool = Pool::with_limit(LARGE);
        let (mut a, mut b) = t.pair_of(&t.config().pool(&pool), &t.config());
        let shared = pool.alloc(LARGE).unwrap().freeze();
        a.send_shared(&[], &shared).unwrap();
        let (buf, ()) = under_signals(|| shared.reclaim().unwrap(), || skip(&mut b, 1));
        a.send_buf(buf).unwrap();
        under_signals(|| pool.alloc(LARGE).unwrap(), || skip(&mut b, 1));

        let (a, b) = t.pair_with(&config);
        let mut tx = a.into_split().0;
        let mut rx = b.into_split().1;
        let mut sent = Traffic::new(seed(), Sizes::Mixed);
        let total = t.scale(2000) as u64;
        let mut got = sent.clone();
        under_signals(|| sent.send_until(&mut tx, total), || got.receive_until(&mut rx, total))
            .0
            .unwrap();
        let (received, result) = under_signals(
            || got.receive_until(&mut rx, 2 * total),
            || sent.send_until(&mut tx, 2 * total),
        );
        assert!(received.unwrap() && result.is_ok());
    });
}

#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn writing_to_a_dead_peer_raises_no_sigpipe(t: &Target) {
    t.alone(|t| {
        // SAFETY: this restores the default, which ends the process. Rust's start-up had changed it.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        for len in [1, LARGE] {
            // A peer that has armed its readiness descriptor is woken by a write to a socket.
            let (mut conn, peer) = t.peer().connect(|t, mut conn| {
                ringway::Pollable::arm(&mut conn, ringway::Interest::READABLE).unwrap();
                t.send_line("armed");
                t.recv_line();
            });
            peer.recv_line();
            peer.kill();
            let sent = (0..).try_for_each(|_| conn.send(&vec![1; len]));
            assert_fails(sent, ErrorKind::PeerLost, &[]);
            assert_fails(conn.close(), ErrorKind::PeerLost, &[]);
        }
        for accept in [true, false] {
            let listener = t.listen();
            let mut client = Connecting::start_with(listener.local_addr(), &t.config()).unwrap();
            let mut request = None;
            eventually("the request comes", || {
                assert!(client.try_wait().unwrap().is_none());
                request = listener.try_request().unwrap();
                request.is_some()
            });
            drop(client);
            match request.unwrap() {
                request if accept => {
                    let heard = request.accept().and_then(|mut conn| conn.recv());
                    assert_fails(heard, ErrorKind::PeerLost, &[]);
                }
                request => request.reject(b"no").unwrap(),
            }
        }
    });
}
