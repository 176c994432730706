//! Shared memory under the usual limit on file descriptors, and not as root.

use std::time::{Duration, Instant};

use ringway::reactor::{Event, Reactor};
use ringway::{Connection, ErrorKind, Pool};
use ringway_tests::*;

use super::support::*;

fn with_default_nofile(t: &Target, scenario: fn(&Target)) {
    t.peer().unprivileged().nofile(1024).alone(scenario);
}

/// Opens files until no file descriptor is free.
fn use_up_fds() -> Vec<std::fs::File> {
    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect()
}

/// Runs for a minute in a full run, and otherwise for eight rounds.
#[scenario(on(shm), because = "only shared memory passes files")]
fn a_reactor_echoes_random_sizes_for_400_clients(t: &Target) {
    const CLIENTS: usize = 400;
    let server = t.peer().unprivileged().nofile(1024).spawn(|t| {
        let (report, losses) = std::sync::mpsc::channel();
        let reactor = Reactor::start(move |conn, (): &mut (), event| match event {
            Event::Message(message) => conn.send(&message).unwrap(),
            Event::Closed(Err(error)) => report.send(error).unwrap(),
            _ => {}
        });
        let reactor = reactor.unwrap();
        t.send_line(reactor.listen(&t.address, || ()).unwrap());
        t.recv_line();
        report_cost(t, "the server");
        assert_eq!(losses.try_iter().map(|loss| loss.to_string()).next(), None);
        t.send_line("none lost");
        t.recv_line();
    });
    let clients = t.peer().unprivileged().nofile(1024).arg(server.recv_line()).spawn(|t| {
        let mut conns: Vec<_> =
            (0..CLIENTS).map(|_| Connection::connect(&t.arg).unwrap()).collect();
        let mut rng = fastrand::Rng::with_seed(seed());
        let source = pattern(1, 2 * MIB);
        let end = Instant::now() + Duration::from_secs(if is_full_run() { 60 } else { 0 });
        let mut rounds = 0;
        while rounds < 8 || Instant::now() < end {
            let mut random_part = || {
                let longest = MIB >> rng.choice([0, 0, 2, 4, 12]).unwrap();
                let len = rng.usize(1..=longest);
                &source[rng.usize(..MIB)..][..len]
            };
            let messages: Vec<_> = (0..CLIENTS).map(|_| random_part()).collect();
            for (conn, message) in conns.iter_mut().zip(&messages) {
                conn.send(message).unwrap();
            }
            for (conn, message) in conns.iter_mut().zip(messages) {
                assert!(unwrap_message(conn.recv_timeout(HANG_TIMEOUT))[..] == *message);
            }
            rounds += 1;
        }
        t.send_line(rounds * CLIENTS);
        t.recv_line();
    });
    report(t, format_args!("{} messages echoed", clients.recv_line()));
    server.send_line("count");
    server.recv_line();
    for peer in [clients, server] {
        peer.send_line("exit");
        peer.join();
    }
}

fn report_cost(t: &Target, who: &str) {
    let resident = status_bytes("VmRSS") / MIB;
    report(t, format_args!("{who} has {} descriptors and {resident} MiB", open_descriptors()));
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn a_connection_costs_no_more_for_the_sizes_that_it_has_seen(t: &Target) {
    with_default_nofile(t, |t| {
        let mappings = || footprint::Footprint::now().mappings;
        let (mut a, mut b) = t.pair();
        assert_works(&mut a, &mut b);
        let before = (open_descriptors(), mappings());
        for number in 0..60 {
            let len = 33 * KIB + number as usize * 16 * KIB;
            a.send(&pattern(number, len)).unwrap();
            expect(&mut b, number, len);
        }
        assert!(open_descriptors() <= before.0 + 1, "{} after {before:?}", open_descriptors());
        // The margin is for the allocator, which maps the long patterns too.
        assert!(mappings() <= before.1 + 6, "{} after {before:?}", mappings());
    });
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn large_messages_pass_while_no_fd_is_free(t: &Target) {
    with_default_nofile(t, |t| {
        let (mut a, mut b) = t.pair();
        let mut taken = Vec::new();
        for number in 0..6 {
            let len = (100 * KIB) << number;
            taken.extend(use_up_fds());
            a.send(&pattern(number, len)).unwrap();
            taken.extend(use_up_fds());
            expect(&mut b, number, len);
        }
    });
}

#[scenario(on(sockets), because = "all back ends share this code")]
fn a_reactor_delivers_a_message_once_there_is_memory_for_it(t: &Target) {
    let server = t.peer().one_heap().spawn(|t| {
        let reactor = Reactor::start(|conn, (): &mut (), event| {
            if let Event::Message(message) = event {
                conn.send(&checksum(&message).to_le_bytes()).unwrap();
            }
        });
        let reactor = reactor.unwrap();
        t.send_line(
            reactor.listen_with(&t.address, &t.config(), Default::default(), || ()).unwrap(),
        );
        t.recv_line();
        let limit = limits::SoftLimit::address_space(4 * MIB);
        t.send_line("limited");
        t.recv_line();
        drop(limit);
        t.recv_line();
    });
    let mut conn = Connection::connect_with(server.recv_line(), &t.config()).unwrap();
    conn.send(&pattern(0, LARGE)).unwrap();
    unwrap_message(conn.recv());
    server.send_line("limit");
    server.recv_line();
    let message = pattern(1, 12 * MIB);
    conn.send(&message).unwrap();
    assert_fails(conn.recv_timeout(10 * SHORT_WAIT), ErrorKind::TimedOut, &[]);
    server.send_line("lift");
    assert_eq!(
        unwrap_message(conn.recv_timeout(HANG_TIMEOUT))[..],
        checksum(&message).to_le_bytes()
    );
    server.send_line("exit");
    server.join();
}

/// The kernel counts files that lie unread in sockets against their sender's limit on file
/// descriptors. That count covers all of a user's processes, so this test runs as a user that no
/// other test has.
#[scenario(on(shm), because = "only shared memory passes files")]
fn peers_that_read_nothing_do_not_stop_files_from_reaching_the_others(t: &Target) {
    if !rustix::process::geteuid().is_root() {
        return not_run("only root can become a user of its own");
    }
    t.peer().nofile(256).alone(|t| {
        become_user(60_000 + std::process::id() % 5000);
        let pool = Pool::new();
        let sender = t.config().pool(&pool).max_in_flight(64 * MIB);
        let pair = || t.pair_of(&sender, &t.config().max_in_flight(64 * MIB));
        let mut stuck: Vec<_> = (0..40).map(|_| pair()).collect();
        let (mut a, mut b) = pair();
        let mut taken = vec![0; stuck.len()];
        let len = |number: u64| 40 * KIB + number as usize * 40 * KIB;
        for number in 0..40 {
            let frame = filled_buf(&pool, number, len(number)).freeze();
            for ((conn, _), taken) in stuck.iter_mut().zip(&mut taken) {
                // A connection that has refused one message is offered no later one.
                if *taken != number {
                    continue;
                }
                match conn.try_send_shared(&[], &frame) {
                    Ok(_) => *taken += 1,
                    Err(error) => assert_eq!(error.kind(), ErrorKind::Full, "{error}"),
                }
            }
            a.send_shared(&[], &frame).unwrap();
            expect(&mut b, number, len(number));
        }
        let (mut c, mut d) = pair();
        assert_works(&mut c, &mut d);
        for ((conn, reader), taken) in stuck.iter_mut().zip(taken) {
            expect_all(reader, 0..taken, len);
            assert_works(conn, reader);
        }
    });
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn an_owned_message_from_a_closed_connection_holds_no_fd(t: &Target) {
    with_default_nofile(t, |t| {
        let listener = t.listen();
        let pool = Pool::new();
        drop((listener, pool.alloc(16 * MIB), t.pair()));
        let before = footprint::Footprint::settled().descriptors;
        let configs = [t.config(), t.config().pool(&pool)];
        let keep = |number: u64| {
            let (mut a, mut b) = t.pair_of(&configs[number as usize % 2], &t.config());
            a.send(&pattern(number, LARGE)).unwrap();
            unwrap_message(b.recv())
        };
        let kept: Vec<_> = (0..300).map(keep).collect();
        // The shared pool has a file for each of its few chunks.
        eventually("the descriptors are closed", || open_descriptors() <= before + 8);
        eventually("the pool counts none of them", || pool.stats().used_bytes == 0);
        let _reused: Vec<_> = (0..300).map(|_| filled_buf(&pool, 777, LARGE)).collect();
        for (number, message) in (0..).zip(kept) {
            assert_pattern(&message, number, LARGE);
        }
    });
}

#[scenario(on(shm), because = "only shared memory passes files")]
fn a_private_pool_can_be_given_to_a_second_peer(t: &Target) {
    with_default_nofile(t, |t| {
        // So many connections that the later pools have closed their files, to save file
        // descriptors.
        let mut pairs: Vec<_> = (0..100).map(|_| t.pair()).collect();
        let mut frames = Vec::new();
        for (a, b) in &mut pairs {
            frames.push(filled_buf(a.pool(), 1, LARGE).freeze());
            a.send_shared(&[], frames.last().unwrap()).unwrap();
            expect(b, 1, LARGE);
        }
        for (frame, copies) in [(&frames[0], 0), (&frames[99], 1)] {
            let (mut c, mut d) = t.pair_of(&t.config().pool(frame.pool()), &t.config());
            c.send_shared(&[], frame).unwrap();
            c.send_buf(filled_buf(frame.pool(), 2, LARGE)).unwrap();
            expect_all(&mut d, 1..3, |_| LARGE);
            assert_eq!(c.stats().copies, copies);
        }
        // The pool of a TCP connection has no files at all.
        let (tcp, _) = Connection::pair("tcp://127.0.0.1:0").unwrap();
        let early = filled_buf(tcp.pool(), 3, LARGE);
        let (mut c, mut d) = t.pair_of(&t.config().pool(tcp.pool()), &t.config());
        c.send_buf(early).unwrap();
        expect(&mut d, 3, LARGE);
    });
}
