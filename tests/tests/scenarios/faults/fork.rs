//! What a forked child does with the handles that it inherits.

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringway::{Connection, ErrorKind};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, fill, pattern, scenario};

const LARGE: usize = 100_000;

/// A child that has not been reaped.
pub(super) struct ForkedChild {
    pid: i32,
}

impl ForkedChild {
    /// Runs `body` in a child, which then ends without the exit hooks.
    pub(super) fn run(body: impl FnOnce()) -> Self {
        // SAFETY: the child uses only Ringway and the allocator, which are both made for this.
        match unsafe { libc::fork() } {
            0 => {
                let signal = Some(rustix::process::Signal::KILL);
                rustix::process::set_parent_process_death_signal(signal).unwrap();
                let failed = catch_unwind(AssertUnwindSafe(body)).is_err();
                // SAFETY: the call takes no pointers.
                unsafe { libc::_exit(failed.into()) }
            }
            -1 => panic!("cannot fork"),
            pid => Self { pid },
        }
    }

    pub(super) fn pid(&self) -> i32 {
        self.pid
    }

    /// The exit status, or the signal that ended it.
    pub(super) fn wait(self) -> Result<i32, i32> {
        let pid = rustix::process::Pid::from_raw(self.pid);
        let waited = rustix::process::waitpid(pid, rustix::process::WaitOptions::empty());
        let (_, status) = waited.unwrap().unwrap();
        status.exit_status().ok_or_else(|| status.terminating_signal().unwrap())
    }
}

fn exchange(a: &mut Connection, b: &mut Connection, seed: u64) {
    for len in [100, LARGE] {
        a.send(&pattern(seed, len)).unwrap();
        b.send(&pattern(seed + 1, len)).unwrap();
        assert_pattern(&b.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), seed, len);
        assert_pattern(&a.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), seed + 1, len);
    }
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_forked_child_cannot_harm_its_parent(t: &Target) {
    t.alone(|t| {
        for action in ["drop", "send", "receive", "close", "abort", "exit", "crash", "start afresh"]
        {
            let listener = t.listen();
            let (mut a, mut b) = t.pair();
            exchange(&mut a, &mut b, 1);
            // One message held, two on their way, a buffer half made and a client waiting.
            a.send(&pattern(3, LARGE)).unwrap();
            let held = b.recv().unwrap().unwrap();
            a.send(&pattern(4, 100)).unwrap();
            a.send(&pattern(5, LARGE)).unwrap();
            let mut buf = a.pool().alloc(LARGE).unwrap();
            fill(&mut buf, 6);
            let address = listener.local_addr();
            let config = t.config();
            let client = std::thread::spawn(move || Connection::connect_with(address, &config));
            let request = listener.request_timeout(HANG_TIMEOUT).unwrap();

            let mut all = Some((listener, request, a, b, held, buf));
            let child = ForkedChild::run(|| {
                let (listener, request, mut a, mut b, _held, buf) = all.take().unwrap();
                let forked = |result: ringway::Result<()>| {
                    assert_fails(result, ErrorKind::Forked, &["fork"]);
                };
                match action {
                    "send" => {
                        forked(a.send(b"from the child"));
                        forked(a.send(&pattern(9, LARGE)));
                        forked(a.reserve(100).map(|mut slot| slot.fill(9)));
                        forked(a.batch().send(b"from the child"));
                        forked(a.pool().alloc(LARGE).map(|mut buf| buf.fill(9)));
                        forked(a.send_buf(buf).map_err(Into::into));
                    }
                    "receive" => {
                        // The child may still see a message that had arrived, but must never
                        // consume it.
                        let mut results = std::iter::repeat_with(|| b.recv().map(drop)).take(2);
                        forked(results.find(Result::is_err).unwrap());
                        forked(listener.try_accept().map(drop));
                        forked(request.accept().map(drop));
                    }
                    "close" => {
                        forked(a.finish());
                        forked(a.close());
                        forked(b.close());
                    }
                    "abort" => {
                        a.abort();
                        b.abort();
                    }
                    "exit" => {
                        drop(a);
                        std::process::exit(0);
                    }
                    "crash" => {
                        let us = rustix::process::getpid();
                        let kill = rustix::process::Signal::KILL;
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
            assert_eq!(child.wait(), if action == "crash" { Err(libc::SIGKILL) } else { Ok(0) });

            let (listener, request, mut a, mut b, held, buf) = all.unwrap();
            a.send_buf(buf).unwrap();
            for (seed, len) in [(4, 100), (5, LARGE), (6, LARGE)] {
                assert_pattern(
                    &b.recv_timeout(HANG_TIMEOUT).expect(action).expect(action),
                    seed,
                    len,
                );
            }
            exchange(&mut a, &mut b, 7);
            assert_pattern(&held, 3, LARGE);
            let mut accepted = request.accept().expect(action);
            exchange(&mut accepted, &mut client.join().unwrap().expect(action), 7);
            std::thread::scope(|scope| {
                scope.spawn(|| listener.accept_timeout(HANG_TIMEOUT).expect(action));
                Connection::connect_with(listener.local_addr(), &t.config()).expect(action);
            });
            a.close().expect(action);
            assert!(b.recv().expect(action).is_none());
        }
    });
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_forked_child_does_not_keep_what_its_parent_closes(t: &Target) {
    t.alone(|t| {
        let listener = t.listen();
        let (closed, mut reader) = t.pair();
        let (aborted, mut aborted_peer) = t.pair();
        let (mut told, mut tell) = std::io::pipe().unwrap();
        let child = ForkedChild::run(|| told.read_exact(&mut [0]).unwrap());
        closed.close().unwrap();
        assert!(reader.recv_timeout(HANG_TIMEOUT).unwrap().is_none());
        aborted.abort();
        assert_fails(aborted_peer.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
        let address = listener.local_addr();
        drop(listener);
        assert_fails(Connection::connect_with(address, &t.config()), ErrorKind::Refused, &[]);
        tell.write_all(&[0]).unwrap();
        assert_eq!(child.wait(), Ok(0));
    });
}
