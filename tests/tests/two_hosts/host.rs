//! This host's part in one test, and its control channel to the other host.
//!
//! Invariant: a test passes on one host only if it passes on the other, or that one has lost power.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::panic::{self, Location};
use std::sync::mpsc;
use std::{env, fs, process, thread};

use ringway::{Connection, Listener};
use ringway_tests::{HANG_TIMEOUT, eventually, seed};

use crate::route::{Cable, Route, Side};

/// Any port will do that needs no privilege, and is below those that the kernel hands out.
const CONTROL_PORT: u16 = 7000;
/// The last line that a host sends in a test.
const PASSED: &str = "passed";

/// This host. Both hosts must make the same calls in the same order.
pub(crate) struct Host {
    pub(crate) side: Side,
    /// Carries lines of text, which do not pass through Ringway.
    control: TcpStream,
    lines: mpsc::Receiver<String>,
    seeds_taken: Cell<u64>,
    is_alone: Cell<bool>,
}

impl Host {
    /// Waits until the other host has come to the same test. From then on a panic on any thread of either
    /// host ends both processes, so call it only in [`Target::alone`](ringway_tests::Target::alone).
    #[track_caller]
    pub(crate) fn join() -> Self {
        let side = match env::var("RINGWAY_TEST_HOST").as_deref() {
            Ok("A") => Side::A,
            Ok("B") => Side::B,
            _ => panic!("this test needs two hosts: run scripts/test two-hosts"),
        };
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            process::exit(1);
        }));
        let control = open_control_channel(side);
        let lines = read_lines_in_background(control.try_clone().unwrap());
        let host = Self { side, control, lines, seeds_taken: 0.into(), is_alone: false.into() };
        host.meet(&Location::caller().to_string());
        host
    }

    /// Sends a line to the other host, and returns the one that it sent.
    pub(crate) fn swap(&self, line: impl Display) -> String {
        (&self.control).write_all(format!("{line}\n").as_bytes()).unwrap();
        self.lines.recv().unwrap()
    }

    /// Waits until the other host has come to the same step.
    #[track_caller]
    pub(crate) fn meet(&self, step: &str) {
        assert_eq!(self.swap(step), step, "the hosts are at different steps");
    }

    /// Returns on both hosts the port that one of them gives.
    pub(crate) fn share_port(&self, port: Option<u16>) -> u16 {
        let theirs = self.swap(port.unwrap_or_default());
        port.unwrap_or_else(|| theirs.parse().unwrap())
    }

    /// A seed that is the same on both hosts, and new in this test.
    pub(crate) fn next_seed(&self) -> u64 {
        seed().wrapping_add(self.seeds_taken.replace(self.seeds_taken.get() + 1))
    }

    /// This host's end of a new connection, for which `server` listens.
    pub(crate) fn connect(&self, route: Route, server: Side) -> Connection {
        let connection = if self.side == server {
            let listener = Listener::bind(route.address(server, 0)).unwrap();
            self.share_port(listener.local_addr().port());
            listener.accept_timeout(HANG_TIMEOUT).unwrap()
        } else {
            let address = route.address(server, self.share_port(None));
            Connection::connect_with(address, &route.config()).unwrap()
        };
        route.assert_taken(self.side, connection.info());
        connection
    }

    /// Powers host B off, with no notice to its processes or to its peer. It returns on host A only.
    pub(crate) fn power_off_b(&self) {
        self.meet("both hosts are ready");
        self.is_alone.set(true);
        if self.side == Side::A {
            (&self.control).write_all(b"power off\n").unwrap();
        } else {
            // This shows that host A has the last line of this host, which would otherwise be lost with it.
            assert_eq!(self.lines.recv().unwrap(), "power off");
            fs::write("/proc/sysrq-trigger", "o").unwrap();
            thread::sleep(HANG_TIMEOUT);
            panic!("the host still has power");
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if !self.is_alone.get() {
            self.meet(PASSED);
        }
    }
}

fn open_control_channel(side: Side) -> TcpStream {
    let address = (Cable::First.ip(Side::A), CONTROL_PORT);
    let listener = (side == Side::A).then(|| TcpListener::bind(&address).unwrap());
    let mut socket = None;
    eventually("the other host has started the test", || {
        socket = match &listener {
            Some(listener) => {
                listener.set_nonblocking(true).unwrap();
                listener.accept().ok().map(|(socket, _)| socket)
            }
            None => TcpStream::connect(&address).ok(),
        };
        socket.is_some()
    });
    let socket = socket.unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

/// The thread panics as soon as the other host fails, wherever the test is waiting.
fn read_lines_in_background(socket: TcpStream) -> mpsc::Receiver<String> {
    let (to_test, lines) = mpsc::channel();
    thread::spawn(move || {
        for line in BufReader::new(socket).lines().map_while(Result::ok) {
            let is_last = line == PASSED;
            to_test.send(line).unwrap();
            if is_last {
                return;
            }
        }
        panic!("the test has failed on the other host");
    });
    lines
}
