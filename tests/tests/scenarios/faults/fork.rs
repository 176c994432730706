//! What a forked child does with the handles that it inherits.

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringway::{Connection, ErrorKind};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, fill, pattern, scenario};

const BIG: usize = 100_000;

/// A child that has not been reaped.
pub(super) struct Forked(i32);

impl Forked {
    /// Runs `body` in a child, which then ends without the exit hooks.
    pub(super) fn run(body: impl FnOnce()) -> Self {
        // SAFETY: the child uses only Ringway and the allocator, which are both made for this.
        match unsafe { libc::fork() } {
            0 => {
                let signal = Some(rustix::process::Signal::KILL);
                rustix::process::set_parent_process_death_signal(signal).unwrap();
                let failed = catch_unwind(AssertUnwindSafe(body)).is_err();
                // SAFETY: it takes no pointers.
                unsafe { libc::_exit(failed.into()) }
            }
            pid => Self(Some(pid).filter(|&pid| pid > 0).expect("cannot fork")),
        }
    }

    pub(super) fn pid(&self) -> i32 {
        self.0
    }

    /// The exit status, or the signal that ended it.
    pub(super) fn wait(self) -> Result<i32, i32> {
        let pid = rustix::process::Pid::from_raw(self.0);
        let waited = rustix::process::waitpid(pid, rustix::process::WaitOptions::empty());
        let (_, status) = waited.unwrap().unwrap();
        status.exit_status().ok_or_else(|| status.terminating_signal().unwrap())
    }
}

fn exchange(a: &mut Connection, b: &mut Connection, seed: u64) {
    for len in [100, BIG] {
        a.send(&pattern(seed, len)).unwrap();
        b.send(&pattern(seed + 1, len)).unwrap();
        assert_pattern(&b.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), seed, len);
        assert_pattern(&a.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), seed + 1, len);
    }
}

#[scenario(on(sockets, device), because = "the model does not survive a fork")]
fn a_forked_child_cannot_harm_its_parent(t: &Target) {
    t.alone(|t| {
        for deed in ["drop", "send", "receive", "close", "abort", "exit", "crash", "start afresh"] {
            let listener = t.listen();
            let (mut a, mut b) = t.pair();
            exchange(&mut a, &mut b, 1);
            // One message held, two on their way, a buffer half made and a client waiting.
            a.send(&pattern(3, BIG)).unwrap();
            let held = b.recv().unwrap().unwrap();
            a.send(&pattern(4, 100)).unwrap();
            a.send(&pattern(5, BIG)).unwrap();
            let mut buf = a.pool().alloc(BIG).unwrap();
            fill(&mut buf, 6);
            let (address, config) = (listener.local_addr(), t.config());
            let client = std::thread::spawn(move || Connection::connect_with(address, &config));
            let request = listener.request_timeout(HANG_TIMEOUT).unwrap();

            let mut all = Some((listener, request, a, b, held, buf));
            let child = Forked::run(|| {
                let (listener, request, mut a, mut b, _held, buf) = all.take().unwrap();
                let forked = |result: ringway::Result<()>| {
                    assert_fails(result, ErrorKind::Forked, &["fork"]);
                };
                match deed {
                    "send" => {
                        forked(a.send(b"from the child"));
                        forked(a.send(&pattern(9, BIG)));
                        forked(a.reserve(100).map(|mut slot| slot.fill(9)));
                        forked(a.batch().send(b"from the child"));
                        forked(a.pool().alloc(BIG).map(|mut buf| buf.fill(9)));
                        forked(a.send_buf(buf).map_err(Into::into));
                    }
                    "receive" => {
                        // What has arrived may still be seen, but never consumed.
                        let mut results = std::iter::repeat_with(|| b.recv().map(drop)).take(2);
                        forked(results.find(Result::is_err).unwrap());
                        forked(listener.try_accept().map(drop));
                        forked(request.accept().map(drop));
                    }
                    "close" => [a.finish(), a.close(), b.close()].into_iter().for_each(forked),
                    "abort" => [a, b].into_iter().for_each(Connection::abort),
                    "exit" => {
                        drop(a);
                        std::process::exit(0);
                    }
                    "crash" => {
                        let (us, kill) = (rustix::process::getpid(), rustix::process::Signal::KILL);
                        rustix::process::kill_process(us, kill).unwrap();
                    }
                    "start afresh" if t.is_rdma() => {
                        forked(Connection::pair_with(&t.address, &t.config()).map(drop));
                    }
                    "start afresh" => {
                        let (mut c, mut d) = t.pair();
                        exchange(&mut c, &mut d, 9);
                    }
                    _ => {}
                }
            });
            assert_eq!(child.wait(), if deed == "crash" { Err(libc::SIGKILL) } else { Ok(0) });

            let (listener, request, mut a, mut b, held, buf) = all.unwrap();
            a.send_buf(buf).unwrap();
            for (seed, len) in [(4, 100), (5, BIG), (6, BIG)] {
                assert_pattern(&b.recv_timeout(HANG_TIMEOUT).expect(deed).expect(deed), seed, len);
            }
            exchange(&mut a, &mut b, 7);
            assert_pattern(&held, 3, BIG);
            let mut accepted = request.accept().expect(deed);
            exchange(&mut accepted, &mut client.join().unwrap().expect(deed), 7);
            std::thread::scope(|scope| {
                scope.spawn(|| listener.accept_timeout(HANG_TIMEOUT).expect(deed));
                Connection::connect_with(listener.local_addr(), &t.config()).expect(deed);
            });
            a.close().expect(deed);
            assert!(b.recv().expect(deed).is_none());
        }
    });
}

#[scenario(on(sockets, device), because = "the model does not survive a fork")]
fn a_forked_child_does_not_keep_what_its_parent_closes(t: &Target) {
    t.alone(|t| {
        let (listener, (closed, mut reader), (aborted, mut loser)) =
            (t.listen(), t.pair(), t.pair());
        let (mut told, mut tell) = std::io::pipe().unwrap();
        let child = Forked::run(|| told.read_exact(&mut [0]).unwrap());
        closed.close().unwrap();
        assert!(reader.recv_timeout(HANG_TIMEOUT).unwrap().is_none());
        aborted.abort();
        assert_fails(loser.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
        let address = listener.local_addr();
        drop(listener);
        assert_fails(Connection::connect_with(address, &t.config()), ErrorKind::Refused, &[]);
        tell.write_all(&[0]).unwrap();
        assert_eq!(child.wait(), Ok(0));
    });
}
