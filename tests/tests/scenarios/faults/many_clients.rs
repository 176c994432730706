//! Many clients that connect at once.

use std::time::Duration;

use ringway::{Config, Connecting, Connection, Listener};
use ringway_tests::{HANG_TIMEOUT, Target, eventually, not_run, open_descriptors, scenario};
use rustix::process::{self, Resource, Rlimit};

/// Small connections, and time limits that only catch hangs.
pub(super) fn small(t: &Target) -> Config {
    t.config().ring_size(4096).connect_timeout(Duration::from_secs(150))
}

pub(super) fn start(address: &str, config: &Config, count: usize) -> Vec<Connecting> {
    Vec::from_iter((0..count).map(|_| Connecting::start_with(address, config).unwrap()))
}

/// Polls every client once, and removes and returns those that have connected. None may fail.
pub(super) fn advance(clients: &mut Vec<Connecting>) -> Vec<Connection> {
    let mut made = Vec::new();
    clients.retain_mut(|client| match client.try_wait().unwrap() {
        Some(conn) => {
            made.push(conn);
            false
        }
        None => true,
    });
    made
}

fn serve_all(listener: &Listener, mut clients: Vec<Connecting>) {
    let mut servers = Vec::new();
    while !clients.is_empty() {
        let before = clients.len();
        eventually("another client is served", || {
            servers.extend(std::iter::from_fn(|| listener.try_accept().unwrap()).take(64));
            drop(advance(&mut clients));
            clients.len() < before
        });
    }
}

#[scenario(
    on(sockets, roce_write),
    because = "one card will do, and so many TLS handshakes overflow `Config::backlog`"
)]
fn clients_beyond_the_accept_queue_wait_and_are_served(t: &Target) {
    t.alone(|t| {
        let limit = process::getrlimit(Resource::Nofile);
        if limit.maximum.is_some_and(|most| most < 16_384) {
            return not_run("it needs a limit of 16,384 descriptors");
        }
        process::setrlimit(Resource::Nofile, Rlimit { current: Some(16_384), ..limit }).unwrap();
        let count = if t.is_rdma() { 1100 } else { 2000 };
        let listener = t.listen_with(&small(t));
        let mut clients = start(listener.local_addr().as_str(), &small(t), count);
        // On RDMA, each poll takes a client one step further towards sending its request.
        for _ in 0..10 {
            assert!(advance(&mut clients).is_empty());
            std::thread::sleep(Duration::from_millis(30));
        }
        serve_all(&listener, clients);
    });
}

#[scenario(
    on(sockets, device),
    because = "the model has no second process, and `Config::backlog` is what bounds TLS handshakes"
)]
fn requests_that_wait_hold_few_fds(t: &Target) {
    t.alone(|t| {
        let listener = t.listen_with(&small(t));
        let address = listener.local_addr();
        let before = open_descriptors();
        let count = if t.is_rdma() { 40 } else { 300 };
        let client_process = t.peer().arg(format!("{count} {address}")).spawn(|t| {
            let (count, address) = t.arg.split_once(' ').unwrap();
            let mut clients = start(address, &small(t), count.parse().unwrap());
            for _ in 0..10 {
                assert!(advance(&mut clients).is_empty());
                std::thread::sleep(Duration::from_millis(30));
            }
            t.send_line("waiting");
            let mut made = Vec::new();
            while !clients.is_empty() {
                made.extend(advance(&mut clients));
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        client_process.recv_line();
        // Two file descriptors for each of the 64 queued requests and of a few that are arriving,
        // and those of the peer's control channel.
        let most = if t.is_rdma() { 8 } else { 2 * 64 + 16 };
        assert!(open_descriptors() <= before + most, "{} after {before}", open_descriptors());
        let _servers =
            Vec::from_iter((0..count).map(|_| listener.accept_timeout(HANG_TIMEOUT).unwrap()));
        client_process.join();
    });
}
