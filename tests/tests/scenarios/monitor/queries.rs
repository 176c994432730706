//! Finding processes and asking them, and the errors for those that cannot be asked.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use ringway::{ErrorKind, monitor};
use ringway_tests::{Target, assert_fails, eventually, scenario};

use super::support::{isolated, opted_in, query, ready, stay, usual_address};

#[scenario(on(sockets), because = "a peer on the model is no process")]
fn a_query_shows_another_process_and_its_connection(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|t, mut conn| {
        monitor::start().unwrap();
        monitor::start().unwrap();
        conn.recv().unwrap();
        t.send_line(format!("{:?}", conn.info().peer_credentials));
        stay(t);
    });
    conn.send(b"hello").unwrap();
    let credentials = peer.recv_line();

    let snapshot = query(peer.pid()).unwrap();
    assert_eq!((snapshot.pid, snapshot.uid), (peer.pid(), rustix::process::geteuid().as_raw()));
    assert_eq!((&*snapshot.program, &snapshot.version), ("exe", &monitor::snapshot().version));
    let [theirs] = &snapshot.connections[..] else { panic!("{snapshot:#?}") };
    assert_eq!(theirs.peer_addr, conn.info().local_addr.as_str());
    assert_eq!(theirs.stats.bytes_received, 5);
    assert_eq!(format!("{:?}", theirs.peer_credentials), credentials);
    assert!(query(peer.pid()).unwrap().taken_at > snapshot.taken_at);
}

#[scenario(on(shm), because = "the back end plays no part")]
fn only_a_process_that_has_opted_in_is_listed_and_answers(t: &Target) {
    isolated(t, |t| {
        let [on, off] = ["RINGWAY_STAT=Yes", "RINGWAY_STAT=0"].map(|setting| {
            ready(t.peer().under(&["env", setting]), |t| {
                let _listener = t.listen();
                stay(t);
            })
        });
        assert_eq!(monitor::processes().unwrap(), [on.pid()]);
        assert_eq!(query(on.pid()).unwrap().listeners.len(), 1);
        assert_fails(query(off.pid()), ErrorKind::Refused, &["not opted in", "RINGWAY_STAT=1"]);

        let ended = on.pid();
        on.kill();
        assert_eq!(monitor::processes().unwrap(), []);
        for pid in [ended, 0, u32::MAX] {
            assert_fails(query(pid), ErrorKind::InvalidInput, &["no such process"]);
        }
        let thread = rustix::thread::gettid().as_raw_nonzero().get() as u32;
        let process = std::process::id().to_string();
        assert_fails(query(thread), ErrorKind::InvalidInput, &["thread", &process]);
    });
}

#[scenario(on(shm), because = "the back end plays no part")]
fn a_stopped_process_is_reported_however_often_it_is_asked(t: &Target) {
    isolated(t, |t| {
        let peer = opted_in(t.peer());
        peer.stop();
        // More than its queue holds.
        for _ in 0..1100 {
            assert_fails(query(peer.pid()), ErrorKind::TimedOut, &["stopped", "kill -CONT"]);
        }
        assert_eq!(monitor::processes().unwrap(), [peer.pid()]);
        peer.resume();
        eventually("it answers again", || query(peer.pid()).is_ok());
    });
}

#[scenario(on(shm), because = "the back end plays no part")]
fn a_process_in_another_namespace_is_found_or_the_remedy_is_named(t: &Target) {
    isolated(t, |t| {
        let elsewhere = opted_in(t.peer().under(&["unshare", "--net"]));
        assert_fails(query(elsewhere.pid()), ErrorKind::Unreachable, &["nsenter"]);

        // Each is process 1 to itself, so the second finds its usual name taken.
        let containers =
            [(); 2].map(|()| opted_in(t.peer().under(&["unshare", "--pid", "--kill-child"])));
        let pids = monitor::processes().unwrap();
        assert_eq!(pids.len(), containers.len());
        let snapshots: Vec<_> = pids.iter().map(|&pid| query(pid).unwrap()).collect();
        assert!(snapshots.iter().map(|snapshot| &snapshot.pid).eq(&pids));
        assert_ne!(snapshots[0].listeners, snapshots[1].listeners);

        t.peer().under(&["unshare", "--pid", "--kill-child"]).alone(|_| {
            assert_eq!(monitor::processes().unwrap(), []);
            assert_fails(query(1), ErrorKind::Refused, &["another PID namespace"]);
        });
    });
}

#[scenario(on(shm), because = "the back end plays no part")]
fn an_answer_that_is_wrong_cut_short_or_missing_is_an_error(t: &Target) {
    isolated(t, |_| {
        let pid = std::process::id();
        let listener = UnixListener::bind_addr(&usual_address(pid)).unwrap();
        for (answer, kind, words) in [
            (&b"HTTP/1.1 400"[..], ErrorKind::Incompatible, "not a Ringway snapshot"),
            (b"RWST\xff\xff\xff\xff", ErrorKind::Protocol, "limit"),
            (b"RWST\x08\0\0\0half", ErrorKind::PeerLost, "hung up"),
        ] {
            let asking = std::thread::spawn(move || query(pid));
            let (mut client, _) = listener.accept().unwrap();
            client.read_exact(&mut [0]).unwrap();
            client.write_all(answer).unwrap();
            drop(client);
            assert_fails(asking.join().unwrap(), kind, &[words]);
        }
        let unanswered = monitor::query(pid, Duration::from_millis(10));
        assert_fails(unanswered, ErrorKind::TimedOut, &["does not answer"]);
    });
}
