//! How a process goes on answering: with stuck clients, with no file descriptor free, with many connections, and
//! after a fork.

use std::io::{Read, Write};

use ringway::{ErrorKind, monitor};
use ringway_tests::fork::in_child;
use ringway_tests::limits::SoftLimit;
use ringway_tests::{Target, assert_fails, is_full_run, scenario};

use super::support::{isolated, query, raw_client, ready, stay};

/// Whether this process has a file descriptor for the socket with that name.
fn holds_socket(name: &str) -> bool {
    let table = std::fs::read_to_string("/proc/net/unix").unwrap();
    let line = table.lines().find(|line| line.ends_with(name)).expect("the socket exists");
    let socket = format!("socket:[{}]", line.split_whitespace().nth(6).unwrap());
    let mut fds = std::fs::read_dir("/proc/self/fd").unwrap();
    fds.any(|fd| fd.unwrap().path().read_link().is_ok_and(|file| file.as_os_str() == &*socket))
}

#[scenario(on(shm), because = "the back end plays no part")]
fn silent_clients_are_limited_in_number_and_time_and_hold_up_no_traffic(t: &Target) {
    isolated(t, |t| {
        let pid = std::process::id();
        monitor::start().unwrap();
        let mut silent: Vec<_> = (0..12).map(|_| raw_client(pid)).collect();
        let (mut a, mut b) = t.pair();
        a.send(b"still works").unwrap();
        assert_eq!(&b.recv().unwrap().unwrap()[..], b"still works");

        // The ninth is served only once one of the first eight has been dropped.
        silent[8].write_all(&[1]).unwrap();
        silent[8].read_exact(&mut [0; 4]).unwrap();
        silent[0].set_nonblocking(true).unwrap();
        assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
        assert_eq!(query(pid).unwrap().connections.len(), 2);
    });
}

#[scenario(on(shm), because = "the back end plays no part")]
fn a_process_with_no_descriptor_free_still_answers(t: &Target) {
    isolated(t, |t| {
        let peer = ready(t.peer().nofile(64), |t| {
            let _pair = t.pair();
            monitor::start().unwrap();
            let _all: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/").ok()).collect();
            stay(t);
        });
        for _ in 0..3 {
            assert_eq!(query(peer.pid()).unwrap().connections.len(), 2);
        }
    });
}

#[scenario(on(shm), because = "the back end plays no part")]
fn opting_in_can_be_repeated_after_a_shortage(t: &Target) {
    isolated(t, |_| {
        let limit = SoftLimit::no_descriptors();
        assert_fails(monitor::start(), ErrorKind::ResourceLimit, &["ulimit"]);
        drop(limit);
        monitor::start().unwrap();
        assert_eq!(monitor::processes().unwrap(), [std::process::id()]);
    });
}

#[scenario(on(tcp), because = "its connections take the fewest file descriptors")]
fn a_long_answer_arrives_whole_while_another_client_reads_none_of_its_own(t: &Target) {
    // Even the smaller answer is longer than a socket's buffer.
    let count = if is_full_run() { 10_000 } else { 2_000 };
    let peer = ready(t.peer().nofile(count + 100).arg(count), |t| {
        let config = t.config().ring_size(4096);
        let pair_count = t.arg.parse::<usize>().unwrap() / 2;
        let _pairs: Vec<_> = (0..pair_count).map(|_| t.pair_with(&config)).collect();
        monitor::start().unwrap();
        stay(t);
    });
    let mut stuck = raw_client(peer.pid());
    stuck.write_all(&[1]).unwrap();
    stuck.read_exact(&mut [0; 4]).unwrap();
    let snapshot = query(peer.pid()).unwrap();
    assert_eq!((snapshot.connections.len() as u64, snapshot.pools.len() as u64), (count, count));
}

#[scenario(on(shm), because = "the back end plays no part")]
fn a_forked_child_does_not_hold_its_parents_socket_and_can_opt_in_itself(t: &Target) {
    isolated(t, |t| {
        t.peer().under(&["env", "RINGWAY_STAT=1"]).alone(|t| {
            let parent = std::process::id();
            let name = format!("@ringway-stat/{parent}");
            let _listener = t.listen();
            in_child((), |()| {
                assert!(!holds_socket(&name));
                assert_eq!(monitor::processes().unwrap(), [parent]);
                let _pair = t.pair();
                assert_eq!(query(std::process::id()).unwrap().connections.len(), 2);
                assert_eq!(query(parent).unwrap().connections, []);
            });
            assert_eq!(monitor::processes().unwrap(), [parent]);
        });
    });
}
