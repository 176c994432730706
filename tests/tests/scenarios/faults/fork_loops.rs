//! Event loops, connects, requests and byte streams in a forked child.

use std::fmt::Debug;
use std::io::{BufRead, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;
use std::time::Duration;

use ringway::reactor::{Event, Placement, Reactor};
use ringway::{
    ByteStream, Connecting, Connection, Error, ErrorKind, Interest, Listener, Pollable, Poller,
};
use ringway_tests::fork::in_child;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, not_run, scenario};
use rustix::event::{PollFd, PollFlags, poll};

#[track_caller]
pub(super) fn assert_forked(result: Result<impl Debug, impl Into<Error>>) {
    assert_fails(result, ErrorKind::Forked, &["fork"]);
}

fn is_readable(fd: impl AsFd, timeout: Duration) -> bool {
    let timeout = timeout.try_into().unwrap();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

fn descriptor(source: &mut impl Pollable) -> OwnedFd {
    source.descriptor().unwrap().try_clone_to_owned().unwrap()
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_change_what_its_parents_poller_watches(t: &Target) {
    t.alone(|t| {
        let (mut client, server) = t.pair();
        let listener = t.listen();
        let address = listener.local_addr();
        let mut poller = Poller::with_wait(ringway::Wait::Sleep).unwrap();
        let server_key = poller.insert(server, Interest::READABLE);
        let listener_key = poller.insert(listener, Interest::READABLE);
        let mut found = Vec::new();
        // Only a wait that sleeps hands its sources to the kernel.
        poller.wait(&mut found, Some(Duration::from_millis(200))).unwrap();

        let mut poller = in_child(poller, |mut poller| {
            poller.waker().wake();
            assert_forked(poller.wait(&mut Vec::new(), None));
            assert_forked(poller.get_mut::<Connection>(server_key).unwrap().try_recv());
            let server: Connection = poller.remove(server_key).unwrap();
            let listener: Listener = poller.remove(listener_key).unwrap();
            assert_forked(poller.set_interest(server_key, Interest::NONE));

            // In a new poller of the child's, inherited sources are ready, so that the next call on
            // them can fail.
            let mut own = Poller::new().unwrap();
            own.insert(server, Interest::READABLE | Interest::WRITABLE);
            own.insert(listener, Interest::READABLE);
            let mut found = Vec::new();
            own.wait(&mut found, Some(HANG_TIMEOUT)).unwrap();
            assert_eq!(found.len(), 2);
        });

        client.send(b"hello").unwrap();
        let _connecting = std::thread::spawn({
            let config = t.config();
            move || Connection::connect_with(address, &config)
        });
        let start = std::time::Instant::now();
        while found.len() < 2 {
            assert!(
                !poller.wait(&mut found, Some(HANG_TIMEOUT)).unwrap(),
                "nobody here has woken it"
            );
            assert!(start.elapsed() < HANG_TIMEOUT, "it has missed a source");
        }
    });
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_arm_its_parents_readiness_fds(t: &Target) {
    fn try_arming(source: &mut impl Pollable) {
        assert_forked(source.arm(Interest::READABLE | Interest::WRITABLE));
        assert_forked(source.arm(Interest::NONE));
        assert_forked(source.descriptor());
    }
    t.alone(|t| {
        let (mut client, mut whole) = t.pair();
        let (mut other_client, halves) = t.pair();
        let (mut tx, mut rx) = halves.into_split();
        let mut listener = t.listen();
        let readers = [descriptor(&mut whole), descriptor(&mut rx)];
        let idle = [descriptor(&mut tx), descriptor(&mut listener)];
        // The last steps of the handshake may still make these readable.
        ringway_tests::eventually("nothing is ready", || {
            whole.arm(Interest::READABLE).unwrap();
            rx.arm(Interest::READABLE).unwrap();
            tx.arm(Interest::NONE).unwrap();
            !readers.iter().chain(&idle).any(|fd| is_readable(fd, Duration::from_millis(10)))
        });

        let _all =
            in_child((whole, tx, rx, listener), |(mut whole, mut tx, mut rx, mut listener)| {
                try_arming(&mut whole);
                try_arming(&mut tx);
                try_arming(&mut rx);
                try_arming(&mut listener);
            });

        // On RDMA a probe of the peer may complete at any time.
        let quiet_readers = if t.is_rdma() { &[] } else { &readers[..] };
        for fd in idle.iter().chain(quiet_readers) {
            assert!(!is_readable(fd, Duration::ZERO));
        }
        client.send(b"hello").unwrap();
        other_client.send(b"hello").unwrap();
        assert!(readers.iter().all(|fd| is_readable(fd, HANG_TIMEOUT)));
    });
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_finish_or_answer_its_parents_connect(t: &Target) {
    t.alone(|t| {
        let listener = t.listen();
        for action in ["drop", "try", "wait", "poll"] {
            let config = t.config().connect_timeout(4 * HANG_TIMEOUT);
            let mut connecting = Connecting::start_with(listener.local_addr(), &config).unwrap();
            let watched = descriptor(&mut connecting);
            let mut request = None;
            ringway_tests::eventually("the request has come", || {
                assert!(connecting.try_wait().unwrap().is_none());
                if request.is_none() {
                    request = listener.try_request().unwrap();
                }
                request.is_some() && !is_readable(&watched, Duration::ZERO)
            });

            let both = (connecting, request.unwrap());
            let (mut connecting, request) =
                in_child(both, |(mut connecting, request)| match action {
                    "try" => {
                        assert_forked(connecting.arm(Interest::READABLE));
                        assert_forked(connecting.descriptor());
                        assert_forked(connecting.try_wait());
                        assert_forked(request.reject(b"no"));
                    }
                    "wait" => {
                        assert_forked(connecting.wait());
                        assert_forked(request.accept_with(b"yes"));
                    }
                    "poll" => {
                        let mut poller = Poller::new().unwrap();
                        let key = poller.insert(connecting, Interest::READABLE);
                        poller.wait(&mut Vec::new(), Some(HANG_TIMEOUT)).unwrap();
                        assert_forked(poller.get_mut::<Connecting>(key).unwrap().try_wait());
                    }
                    _ => {}
                });

            assert!(!is_readable(&watched, Duration::ZERO), "{action}");
            let mut server = request.accept().expect(action);
            let mut client = loop {
                assert!(is_readable(&watched, HANG_TIMEOUT), "{action}");
                if let Some(client) = connecting.try_wait().expect(action) {
                    break client;
                }
            };
            client.send(b"hello").unwrap();
            assert_eq!(&server.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], b"hello");
        }
    });
}

fn assert_echoes(conn: &mut Connection) {
    conn.send(b"hello").unwrap();
    assert_eq!(&conn.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], b"hello");
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_use_or_stop_its_parents_reactor(t: &Target) {
    t.alone(|t| {
        let (established, handles) = mpsc::channel();
        let mut reactor = Reactor::start(move |conn, _: &mut (), event| match event {
            Event::Established => established.send(conn.handle().clone()).unwrap(),
            Event::Message(message) => conn.send(&message).unwrap(),
            _ => {}
        })
        .unwrap();
        let config = t.config();
        let address = reactor.listen_with(&t.address, &config, Placement::Spread, || ()).unwrap();
        let mut client = Connection::connect_with(&address, &config).unwrap();
        let handle = handles.recv_timeout(HANG_TIMEOUT).unwrap();
        let payload = handle.pool().unwrap().alloc(100).unwrap().freeze();
        let (spare, _its_peer) = t.pair();

        let _spare = in_child(spare, |spare| {
            assert_forked(handle.send(b"from the child".to_vec()));
            assert_forked(handle.try_send(b"from the child".to_vec()));
            assert_forked(handle.send_shared(b"", &payload));
            assert!(handle.is_closed());
            handle.notify();
            handle.close();
            handle.abort();
            let control = reactor.control();
            assert_forked(control.listen("shm://", || ()));
            assert_forked(control.connect(&address, ()));
            assert_forked(control.adopt(spare, Placement::Spread, ()));
            control.unlisten(&address);
        });
        reactor = in_child(reactor, drop);
        reactor = in_child(reactor, |reactor| assert_forked(reactor.shutdown(HANG_TIMEOUT)));

        assert_echoes(&mut client);
        handle.send(b"from the parent".to_vec()).unwrap();
        assert_eq!(&client.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], b"from the parent");
        assert_echoes(&mut Connection::connect_with(&address, &config).unwrap());
        drop(client);
        reactor.shutdown(HANG_TIMEOUT).unwrap();
    });
}

#[scenario(on(sockets), because = "all back ends share this code")]
fn a_child_of_a_callback_does_not_go_on_serving(t: &Target) {
    t.alone(|t| {
        let (forked, children) = mpsc::channel();
        let reactor = Reactor::start(move |conn, _: &mut (), event| {
            let Event::Message(message) = event else { return };
            // SAFETY: the child uses only Ringway and the allocator, which are both made for this.
            match unsafe { libc::fork() } {
                0 => {
                    let signal = Some(rustix::process::Signal::KILL);
                    rustix::process::set_parent_process_death_signal(signal).unwrap();
                    if !conn.send(b"from the child").is_err_and(|e| e.kind() == ErrorKind::Forked) {
                        std::process::abort();
                    }
                }
                child => {
                    forked.send(child).unwrap();
                    conn.send(&message).unwrap();
                }
            }
        })
        .unwrap();
        let address = reactor.listen_with(&t.address, &t.config(), Placement::Spread, || ());
        let mut client = Connection::connect_with(address.unwrap(), &t.config()).unwrap();
        for _ in 0..2 {
            assert_echoes(&mut client);
            let child =
                rustix::process::Pid::from_raw(children.recv_timeout(HANG_TIMEOUT).unwrap());
            ringway_tests::eventually("the child's one thread has ended", || {
                let waited = rustix::process::waitpid(child, rustix::process::WaitOptions::NOHANG);
                let ended = waited.unwrap();
                ended.inspect(|(_, status)| assert_eq!(status.exit_status(), Some(0))).is_some()
            });
        }
    });
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_use_its_parents_byte_stream(t: &Target) {
    t.alone(|t| {
        let (a, b) = t.pair();
        let mut a = ByteStream::new(a);
        let mut b = ByteStream::new(b);
        a.write_all(b"half read").unwrap();
        b.read_exact(&mut [0; 5]).unwrap();

        b = in_child(b, |mut b| {
            assert_forked(b.read(&mut [0; 4]));
            assert_forked(b.fill_buf());
            b.consume(4);
            assert_forked(b.write(b"from the child"));
            assert_forked(b.finish());
            assert_forked(b.close());
        });
        b = in_child(b, ByteStream::abort);
        b = in_child(b, |b| drop(b.into_split()));

        a.write_all(b" and more").unwrap();
        a.finish().unwrap();
        assert_eq!(std::io::read_to_string(&mut b).unwrap(), "read and more");
        b.write_all(b"the answer").unwrap();
        b.finish().unwrap();
        assert_eq!(std::io::read_to_string(a).unwrap(), "the answer");
    });
}

#[scenario(on(shm), because = "it makes no connection")]
fn a_child_cannot_take_its_parents_fabric_events(t: &Target) {
    if ringway::fabric::Events::new().is_err() {
        return not_run("it needs the RDMA libraries");
    }
    t.alone(|_| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let events = ringway::fabric::Events::new().unwrap();
        let before = threads();
        let events = in_child(events, |events| {
            assert_forked(events.try_recv());
            assert_forked(events.recv());
            assert_forked(events.recv_timeout(HANG_TIMEOUT));
        });
        assert_fails(events.recv_timeout(Duration::from_millis(50)), ErrorKind::TimedOut, &[]);
        assert_eq!(threads(), before, "the parent's watcher has been stopped");
    });
}
