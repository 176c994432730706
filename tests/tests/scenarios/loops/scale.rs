//! A reactor at its limits: many connections, few file descriptors, little locked memory.

use std::time::Duration;

use ringway::{Connection, ErrorKind};
use ringway_tests::{
    Target, assert_fails, assert_pattern, cpu_time, eventually, not_run, open_descriptors, pattern,
    scenario, status_bytes,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::support::{Service, echo, one_core, recv_vec, small_ring};

fn assert_idle() {
    let before = cpu_time();
    let time = Duration::from_millis(500);
    std::thread::sleep(time);
    let used = cpu_time() - before;
    assert!(used < time / 4, "it used {used:?} of {time:?}");
}

#[scenario(on(sockets, tls, device), one_device_mode, because = "it measures real memory")]
fn many_connections_exchange_messages_within_64_kib_per_end(t: &Target) {
    t.alone(|t| {
        let count = if t.is_rdma() { 256 } else { 1000 };
        let limit = getrlimit(Resource::Nofile).maximum;
        if limit.is_some_and(|limit| limit < 4096 + 64) {
            return not_run("the hard limit on descriptors is too low");
        }
        setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        let service = Service::start_with(t, one_core(), &small_ring(t), echo);
        let _first = service.client();
        let resident_before = status_bytes("VmRSS");
        let pinned_before = status_bytes("VmPin");
        let descriptors_before = open_descriptors();
        let mut clients: Vec<_> = (0..count).map(|_| service.client().0).collect();
        // Enough rounds to touch every page of each ring. On RDMA a ring is pinned, and so resident
        // anyway.
        let rounds = if t.is_rdma() { 2 } else { 12 };
        for round in 0..rounds {
            for (conn, n) in clients.iter_mut().zip(round..) {
                conn.send(&pattern(n, 400)).unwrap();
            }
            for (conn, n) in clients.iter_mut().zip(round..) {
                assert_pattern(&recv_vec(conn), n, 400);
            }
        }
        let ends = 2 * count;
        let resident = status_bytes("VmRSS").saturating_sub(resident_before) / ends;
        let pinned = (status_bytes("VmPin") - pinned_before) / ends;
        let descriptors = (open_descriptors() - descriptors_before) as f64 / ends as f64;
        eprintln!(
            "each end: {resident} bytes resident, {pinned} pinned, {descriptors:.1} descriptors"
        );
        assert!(resident.max(pinned) <= 64 << 10, "{resident} resident, {pinned} pinned");
        if !t.is_rdma() {
            assert_idle();
        }
        drop(clients);
        for _ in 0..count {
            service.outcome().unwrap();
        }
    });
}

#[scenario(on(sockets, tls), because = "an RDMA connection on a reactor takes no file descriptor")]
fn running_out_of_fds_fails_one_connection_and_accepting_resumes(t: &Target) {
    let server = t.peer().nofile(64).spawn(|t| {
        let service = Service::start_with(t, one_core(), &small_ring(t), echo);
        t.send_line(&service.address);
        assert_fails(service.outcome(), ErrorKind::ResourceLimit, &["64", "ulimit -n"]);
        assert_idle();
        t.send_line("rested");
        t.recv_line();
    });
    let address = server.recv_line();
    let connect = || Connection::connect_with(&address, &small_ring(t));
    let mut clients: Vec<_> = (0..64).map_while(|_| connect().ok()).collect();
    assert!((2..64).contains(&clients.len()));
    assert_eq!(server.recv_line(), "rested");
    let works = |conn: &mut Connection| match conn.send(b"hi") {
        Ok(()) => recv_vec(conn) == b"hi",
        Err(_) => false,
    };
    assert!(clients.iter_mut().all(works));
    clients.clear();
    eventually("accepting resumes", || connect().is_ok_and(|mut conn| works(&mut conn)));
    server.send_line("done");
    server.join();
}

#[scenario(on(model), because = "it lowers a model card's limit")]
fn running_out_of_locked_memory_fails_one_connection_and_accepting_resumes(t: &Target) {
    let service = Service::start(t, echo);
    let card = t.fabric().card(0);
    let first = service.client().0;
    card.limit_locked_memory(card.pinned_bytes());
    assert_fails(service.try_client(), ErrorKind::Refused, &[]);
    assert_fails(service.outcome(), ErrorKind::LockedMemory, &["ulimit -l"]);
    drop(first);
    service.outcome().unwrap();
    eventually("accepting resumes", || service.try_client().is_ok());
}
