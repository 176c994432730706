//! A reactor at its limits: many connections, few descriptors, little locked memory.

use std::time::Duration;

use ringway::{Connection, ErrorKind};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::support::{Service, echo, next, one_core, small};
use ringway_tests::{
    Target, assert_fails, assert_pattern, cpu_time, eventually, not_run, open_descriptors, pattern,
    scenario, status_bytes,
};

fn assert_rests() {
    let (before, time) = (cpu_time(), Duration::from_millis(500));
    std::thread::sleep(time);
    let used = cpu_time() - before;
    assert!(used < time / 4, "it used {used:?} of {time:?}");
}

#[scenario(on(sockets, device), one_device_mode, because = "it measures real memory")]
fn a_crowd_exchanges_messages_within_64_kib_per_end(t: &Target) {
    t.alone(|t| {
        let (count, limit) =
            (if t.is_rdma() { 256 } else { 1000 }, getrlimit(Resource::Nofile).maximum);
        if limit.is_some_and(|limit| limit < 4096 + 64) {
            return not_run("the hard limit on descriptors is too low");
        }
        setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        let service = Service::start_with(t, one_core(), &small(t), echo);
        let _first = service.client();
        let before = (status_bytes("VmRSS"), status_bytes("VmPin"), open_descriptors());
        let mut clients: Vec<_> = (0..count).map(|_| service.client().0).collect();
        // Enough to go round each ring, except where it is pinned and so resident anyway.
        for round in 0..if t.is_rdma() { 2 } else { 12 } {
            clients
                .iter_mut()
                .zip(round..)
                .for_each(|(conn, n)| conn.send(&pattern(n, 400)).unwrap());
            clients
                .iter_mut()
                .zip(round..)
                .for_each(|(conn, n)| assert_pattern(&next(conn), n, 400));
        }
        let ends = 2 * count;
        let resident = status_bytes("VmRSS").saturating_sub(before.0) / ends;
        let pinned = (status_bytes("VmPin") - before.1) / ends;
        let descriptors = (open_descriptors() - before.2) as f64 / ends as f64;
        eprintln!(
            "each end: {resident} bytes resident, {pinned} pinned, {descriptors:.1} descriptors"
        );
        assert!(resident.max(pinned) <= 64 << 10, "{resident} resident, {pinned} pinned");
        if !t.is_rdma() {
            assert_rests();
        }
        drop(clients);
        (0..count).for_each(|_| service.outcome().unwrap());
    });
}

#[scenario(on(sockets, device), one_device_mode, because = "the model has no second process")]
fn running_out_of_descriptors_fails_one_connection_and_accepting_resumes(t: &Target) {
    let server = t.peer().nofile(64).spawn(|t| {
        let service = Service::start_with(t, one_core(), &small(t), echo);
        t.send_line(&service.address);
        assert_fails(service.outcome(), ErrorKind::ResourceLimit, &["64", "ulimit -n"]);
        assert_rests();
        t.send_line("rested");
        t.recv_line();
    });
    let address = server.recv_line();
    let connect = || Connection::connect_with(&address, &small(t));
    let mut clients: Vec<_> = (0..64).map_while(|_| connect().ok()).collect();
    assert!((2..64).contains(&clients.len()));
    assert_eq!(server.recv_line(), "rested");
    let works = |conn: &mut Connection| conn.send(b"hi").is_ok() && next(conn) == b"hi";
    assert!(clients.iter_mut().all(works));
    clients.clear();
    eventually("accepting resumes", || connect().is_ok_and(|mut conn| works(&mut conn)));
    server.send_line("done");
    server.join();
}

#[scenario(on(model), because = "it lowers a model card's limit")]
fn running_out_of_locked_memory_fails_one_connection_and_accepting_resumes(t: &Target) {
    let (service, card) = (Service::start(t, echo), t.fabric().card(0));
    let first = service.client().0;
    card.limit_locked_memory(card.pinned_bytes());
    assert_fails(service.try_client(), ErrorKind::Refused, &[]);
    assert_fails(service.outcome(), ErrorKind::LockedMemory, &["ulimit -l"]);
    drop(first);
    service.outcome().unwrap();
    eventually("accepting resumes", || service.try_client().is_ok());
}
