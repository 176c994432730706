//! Messages whose room was reserved, and which then cannot be sent.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use ringway::{Connection, Pool};
use ringway_rpc::{ErrorKind, InPlace, Request};
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, eventually, pattern, scenario};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::calls::{buffer, numbered};
use crate::either_client::{EitherClient, pairings};
use crate::service::*;

const LARGE: usize = 100_000;
const DESCRIPTORS: u64 = 256;

#[scenario(on(sockets, tls), because = "it relies on when a socket reports an abort")]
fn a_call_fails_if_its_connection_ends_while_it_is_written(t: &Target) {
    let listener = t.listen();
    for flavor in FLAVORS {
        for (one_way, len) in [(true, 8), (true, LARGE), (false, 8), (false, LARGE)] {
            let (mut client, server) = thread::scope(|scope| {
                let server = scope.spawn(|| listener.accept_timeout(HANG_TIMEOUT).unwrap());
                let client = EitherClient::connect(flavor, &listener.local_addr(), &options(t));
                (client, server.join().unwrap())
            });
            let body = InPlace::new(len, |to| {
                to.fill(0);
                server.abort();
                // Each close waits for one turn of the background thread: the first turn carries
                // out the abort, and the second shows it to the client.
                for _ in 0..2 {
                    t.pair().0.close().unwrap();
                }
            });
            let request = Request::new(ECHO, body);
            let outcome =
                if one_way { client.notify(request) } else { client.call(request).map(drop) };
            let error = assert_rpc_fails(outcome, ErrorKind::Transport);
            assert_eq!(error.transport().unwrap().kind(), ringway::ErrorKind::PeerLost);
        }
    }
}

/// The kernel refuses to pass a file descriptor for a user who has more of them in flight than a
/// process may have open. That count is per user, so two tests that raise it would disturb each
/// other, and both ways to raise it are in this one.
#[scenario(on(shm), because = "only shared memory passes files")]
fn calls_run_or_fail_while_too_many_fds_are_in_flight(t: &Target) {
    t.peer().unprivileged().nofile(DESCRIPTORS).alone(|t| {
        large_calls_run_or_fail(t, pass_descriptors_until_refused);
        large_calls_run_or_fail(t, || fan_out_unread(t));
    });
}

fn pass_descriptors_until_refused() -> UnixStream {
    let (sender, unread) = UnixStream::pair().unwrap();
    let file = std::fs::File::open("/dev/null").unwrap();
    let files = [file.as_fd(); 64];
    let pass = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        sendmsg(&sender, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT)
    };
    let refusal = (0..8).find_map(|_| pass().err());
    assert_eq!(refusal, Some(rustix::io::Errno::TOOMANYREFS));
    unread
}

/// Sends 30 buffers of different sizes to each of 10 peers that do not read.
fn fan_out_unread(t: &Target) -> Vec<(Connection, Connection)> {
    let pool = Pool::new();
    let config = t.config().pool(&pool);
    let mut pairs = Vec::new();
    // The previous round's connections are closed in the background, and their file descriptors
    // count against the limit until then.
    eventually("ten peers are connected", || {
        pairs.extend(Connection::pair_with(&t.address, &config).ok());
        pairs.len() == 10
    });
    let mut len = 2_000;
    for _ in 0..30 {
        let shared = buffer(&pool, 1, len).freeze();
        for (sender, _) in &mut pairs {
            // These may be refused. Only the calls are under test.
            let _ = sender.try_send_shared(b"", &shared);
        }
        len += len / 4;
    }
    pairs
}

/// Makes large calls and asks for large replies while the value that `obstruct` returns is alive.
fn large_calls_run_or_fail<T>(t: &Target, obstruct: impl Fn() -> T) {
    // Every client connects before the first obstacle, since connecting passes file descriptors
    // too.
    let connect = |(client, server)| {
        let service = Service::start(t, server);
        (EitherClient::connect(client, &service.address, &options(t)), service)
    };
    for (mut client, service) in pairings().map(connect).collect::<Vec<_>>() {
        let obstacle = obstruct();
        let caller = thread::spawn(move || {
            let notified = client.notify(Request::new(COUNT, vec![0; LARGE]));
            let echoed = client.call(Request::new(ECHO, pattern(1, LARGE)).timeout(HANG_TIMEOUT));
            let sized = client.call(numbered(SIZED, LARGE as u64).timeout(HANG_TIMEOUT));
            (client, notified, echoed, sized)
        });
        // A call may also wait for the obstacle to go.
        let start = Instant::now();
        while !caller.is_finished() && start.elapsed() < Duration::from_secs(1) {
            thread::sleep(Duration::from_millis(1));
        }
        drop(obstacle);
        let (mut client, notified, echoed, sized) = caller.join().unwrap();

        assert_eq!(number(&client.call(numbered(ECHO, 1)).unwrap()), 1);
        let runs = u64::from(notified.is_ok());
        eventually("it ran if it was taken", || service.state.counted.load(SeqCst) == runs);
        match echoed {
            Ok(reply) => assert_pattern(&reply, 1, LARGE),
            Err(error) => {
                assert!(
                    matches!(error.kind(), ErrorKind::Transport | ErrorKind::Internal),
                    "{error}"
                );
            }
        }
        match sized {
            Ok(reply) => assert_pattern(&reply, 1, LARGE),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Internal, "its handler ran: {error}"),
        }
    }
}
