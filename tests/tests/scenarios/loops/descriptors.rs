//! The file descriptors that a connection takes at a server, and what an idle one costs.

use std::time::Duration;

use ringway::{Connection, ErrorKind, Interest, Poller};
use ringway_tests::{Target, assert_fails, eventually, open_descriptors, pattern, scenario};

use super::support::*;

const CONNECTIONS: usize = 8;

/// What a connection outside a reactor takes.
fn own_descriptors(t: &Target) -> usize {
    if t.is_tcp() { 1 } else { 2 }
}

/// Checks that each result of `make` after the first holds `each` file descriptors.
fn assert_each_takes<T>(each: usize, mut make: impl FnMut() -> T) {
    let _first = make();
    let before = ringway_tests::footprint::Footprint::settled().descriptors - 1;
    let _others: Vec<_> = (0..CONNECTIONS).map(|_| make()).collect();
    let expected = before + CONNECTIONS * each;
    eventually(&format!("each takes {each} descriptors"), || open_descriptors() == expected);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_connection_takes_two_descriptors_at_most_and_on_a_shared_queue_none(t: &Target) {
    t.alone(|t| {
        let own = own_descriptors(t);
        let shared = if t.is_rdma() { 0 } else { own };
        let used = |(mut client, mut server): (Connection, Connection)| {
            client.send(b"hello").unwrap();
            assert_eq!(recv_vec(&mut server), b"hello");
            assert_fails(server.recv_timeout(Duration::from_millis(2)), ErrorKind::TimedOut, &[]);
            (client, server)
        };
        assert_each_takes(2 * own, || used(t.pair_with(&own_queue(t))));

        let mut poller = Poller::new().unwrap();
        let config = t.config().share_completion_queue(&poller);
        assert_each_takes(2 * shared, || {
            let (client, server) = used(t.pair_with(&config));
            poller.insert(server, Interest::READABLE);
            poller.wait(&mut Vec::new(), Some(Duration::from_millis(2))).unwrap();
            client
        });

        let service = Service::start_with(t, one_core(), &own_queue(t), echo);
        assert_each_takes(own + shared, || service.client());
    });
}

fn own_queue(t: &Target) -> ringway::Config {
    let config = if t.is_rdma() { ringway::Config::default() } else { t.config() };
    config.rdma_mode(t.mode().unwrap_or_default()).ring_size(4096)
}

#[scenario(fewer_cards, one_device_mode)]
fn tokio_adds_no_descriptor_to_a_connection_whose_halves_both_wait(t: &Target) {
    t.alone(|t| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let brief = Duration::from_millis(2);
        assert_each_takes(2 * own_descriptors(t), || {
            runtime.block_on(async {
                let pair = ringway::tokio::Connection::pair_with(&t.address, &own_queue(t)).await;
                let (mut a, b) = pair.unwrap();
                assert_fails(a.recv_timeout(brief).await, ErrorKind::TimedOut, &[]);
                let message = pattern(1, 400);
                while a.send_timeout(&message, brief).await.is_ok() {}
                (a, b)
            })
        });
    });
}

/// How often the background thread has slept.
fn background_sleeps() -> u64 {
    let threads = std::fs::read_dir("/proc/self/task").unwrap();
    let statuses =
        threads.filter_map(|entry| std::fs::read_to_string(entry.ok()?.path().join("status")).ok());
    let status = { statuses }.find(|status| status.starts_with("Name:\tringway\n")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    line.unwrap().trim().parse().unwrap()
}

#[scenario(on(tcp, tls), because = "only TCP leaves an idle connection to the kernel")]
fn an_idle_connection_wakes_no_thread_and_its_next_send_finds_that_the_peer_has_stopped(
    t: &Target,
) {
    t.alone(|t| {
        let liveness = Duration::from_secs(2);
        let (mut a, mut b) = t.pair_with(&t.config().liveness(liveness));
        a.send(b"hello").unwrap();
        assert_eq!(recv_vec(&mut b), b"hello");
        let is_asleep_for_two_checks = || {
            let before = background_sleeps();
            std::thread::sleep(liveness / 4);
            background_sleeps() == before
        };
        eventually("the checks stop", is_asleep_for_two_checks);

        let (_sender, receiver) = b.into_split();
        drop(receiver);
        std::thread::sleep(SHORT_WAIT);
        assert_fails(a.send(b"too late"), ErrorKind::Closed, &[]);
    });
}
