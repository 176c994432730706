//! RDMA connections that share a completion queue, on a reactor's core or in a poller.

use std::sync::mpsc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ringway::reactor::{Builder, Event, Placement};
use ringway::{Config, Connection, ErrorKind, Interest, Key, Poller, Wait};
use ringway_card_model::{Fabric, Profile, Timing};
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, eventually, pattern, scenario, seed,
};

use super::support::*;

/// A liveness time with which no probe comes during a test. A probe would make up for a lost wake-up.
const NO_PROBES: Duration = Duration::from_secs(3600);

fn assert_echoes(conn: &mut Connection, number: u64, len: usize) {
    conn.send(&pattern(number, len)).unwrap();
    assert_pattern(&recv_vec(conn), number, len);
}

/// An echo service whose core blocks at a message while the gate is locked.
fn gated_service(t: &Target, builder: Builder, config: &Config) -> (Service, Arc<Mutex<()>>) {
    let gate = Arc::new(Mutex::new(()));
    let core_gate = gate.clone();
    let service = Service::start_with(t, builder, config, move |conn, event| {
        if let Event::Message(_) = event {
            drop(core_gate.lock());
        }
        echo(conn, event);
    });
    (service, gate)
}

fn echo_service(t: &Target, clients: usize) -> (Service, Vec<Connection>) {
    let service = Service::start_with(t, one_core(), &small_ring(t), echo);
    let clients = (0..clients).map(|_| service.client().0).collect();
    (service, clients)
}

#[scenario(on(roce_write, roce_send), because = "it counts the model's objects")]
fn a_core_has_one_queue_and_one_channel_and_the_process_one_event_channel(t: &Target) {
    let (service, mut clients) = echo_service(t, 40);
    let live = t.fabric().live();
    assert_eq!(t.fabric().card(0).completion_queues().len(), 1);
    assert_eq!(live.completion_channels, 1 + clients.len());
    assert_eq!(live.event_channels, 2, "the listener's, and that of all connections");

    // The first connection's id must not be kept for the queue that it has made.
    clients.remove(0).close().unwrap();
    service.outcome().unwrap();
    eventually("both ids are gone", || t.fabric().live().ids == live.ids - 2);
    clients.iter_mut().for_each(|conn| assert_echoes(conn, 1, 100));

    clients.clear();
    eventually("an unused queue is freed", || t.fabric().live().completion_channels == 0);
    assert_echoes(&mut service.client().0, 2, 100);
}

#[scenario(on(roce_write), because = "it counts the model's calls")]
fn a_core_polls_and_arms_once_for_all_of_its_connections(t: &Target) {
    t.fabric().set_timing(Timing::Immediate);
    let config = small_ring(t).wait(Wait::Spin).liveness(NO_PROBES);
    let (service, gate) = gated_service(t, one_core().wait(Wait::Sleep), &config);
    let (mut clients, handles): (Vec<_>, Vec<_>) = (0..100).map(|_| service.client()).unzip();
    let calls = || ["ibv_poll_cq", "ibv_req_notify_cq"].map(|verb| t.fabric().calls()[verb]);
    clients.iter_mut().for_each(|conn| assert_echoes(conn, 0, 10));

    let before = calls();
    let closed_gate = gate.lock().unwrap();
    for conn in &mut clients {
        conn.send(b"one").unwrap();
    }
    drop(closed_gate);
    service.wait_for_turn(&handles[99]);
    let after = calls();
    let [polls, armings] = [after[0] - before[0], after[1] - before[1]];
    assert!(polls < 50 && armings < 10, "{polls} polls and {armings} armings");
    assert!(clients.iter_mut().all(|conn| recv_vec(conn) == b"one"));
}

/// The depths of the server's completion queues with 24 connections, which need about 50 entries each.
fn queue_depths(t: &Target, profile: Profile, can_resize: bool) -> Vec<usize> {
    let fabric = Fabric::new(profile, seed());
    for nth in (1..100).filter(|_| !can_resize) {
        fabric.fail("ibv_resize_cq", nth, libc::EOPNOTSUPP);
    }
    let reactor = one_core().start(|conn, (), event| echo(conn, event)).unwrap();
    let at = format!("rdma://{}:0", fabric.card(0).ipv4());
    let address = reactor.listen_with(at, &small_ring(t), Placement::Spread, || ()).unwrap();
    let connect = |_| Connection::connect_with(&address, &small_ring(t)).unwrap();
    let mut clients: Vec<_> = (0..24).map(connect).collect();
    clients.iter_mut().for_each(|conn| assert_echoes(conn, 3, 5000));

    let depths = Vec::from_iter(fabric.card(0).completion_queues().iter().map(|cq| cq.depth));
    let pairs = fabric.card(0).queue_pairs();
    let slots: u32 = pairs.iter().map(|qp| qp.send_depth + qp.receive_depth).sum();
    assert!(depths.iter().sum::<usize>() >= slots as usize, "{depths:?} for {slots} slots");
    drop((clients, reactor));
    fabric.cancel_failures();
    fabric.assert_no_leaks(HANG_TIMEOUT);
    t.enter();
    depths
}

#[scenario(on(roce_write), because = "it makes model cards of its own")]
fn a_core_adds_a_queue_only_at_the_cards_limit_or_if_none_can_grow(t: &Target) {
    let mut card = Profile::connectx_roce();
    assert_eq!(queue_depths(t, card.clone(), true), [2047]);
    assert!((2..=6).contains(&queue_depths(t, card.clone(), false).len()));
    card.max_cqe = 500;
    assert_eq!(queue_depths(t, card, true), [500, 500, 500]);
    // Intel's provider cannot be trusted to enlarge a queue that is in use.
    assert!((2..=6).contains(&queue_depths(t, Profile::e810(), true).len()));
}

/// Soft-RoCE leaves the completions of a destroyed queue pair in the queue, and enlarges a queue by copying it.
#[scenario(on(roce_write, e810_send, device), because = "only RDMA has completion queues")]
fn connections_that_come_and_abort_disturb_no_other_on_the_queue(t: &Target) {
    let (service, mut steady) = echo_service(t, 1);
    let (stop, stopped) = mpsc::channel::<()>();
    let talker = spawn(t, move || {
        for round in (0..).take_while(|_| stopped.try_recv() == Err(mpsc::TryRecvError::Empty)) {
            let numbers = 4 * round..4 * round + 4;
            numbers.clone().for_each(|n| steady[0].send(&pattern(n, 200)).unwrap());
            numbers.for_each(|n| assert_pattern(&recv_vec(&mut steady[0]), n, 200));
        }
    });
    for round in 0..3 {
        let (mut clients, handles): (Vec<_>, Vec<_>) = (0..6).map(|_| service.client()).unzip();
        for (conn, number) in clients.iter_mut().zip(100 * round..) {
            assert_echoes(conn, number, 300);
            try_send_until_full(|message| conn.try_send(message));
        }
        handles.iter().for_each(|handle| handle.abort());
        for _ in &handles {
            assert_fails(service.outcome(), ErrorKind::Aborted, &[]);
        }
    }
    drop(stop);
    talker.join().unwrap();
    service.outcome().unwrap();
}

#[scenario(on(model), fewer_cards, because = "the model checks for an overrun")]
fn a_blocked_core_overruns_no_queue_and_delays_no_other_connections_events(t: &Target) {
    let (service, gate) = gated_service(t, one_core(), &small_ring(t));
    let mut clients: Vec<_> = (0..20).map(|_| service.client().0).collect();
    let closed_gate = gate.lock().unwrap();
    let fill = |conn: &mut Connection| try_send_until_full(|message| conn.try_send(message));
    let counts: Vec<_> = clients.iter_mut().map(fill).collect();

    clients.pop().unwrap().abort();
    let (mut bystander, its_peer) = t.pair_with(&t.config().liveness(NO_PROBES));
    its_peer.abort();
    assert_fails(bystander.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);

    drop(closed_gate);
    for (conn, count) in clients.iter_mut().zip(counts) {
        (0..count).for_each(|number| assert_pattern(&recv_vec(conn), number, 400));
    }
}

#[scenario(on(roce_write), because = "it makes model cards of its own")]
fn removing_one_card_leaves_the_cores_connections_on_another(t: &Target) {
    let fabric = Fabric::with_cards([(); 3].map(|()| Profile::connectx_roce()), seed());
    let reactor = one_core().start(|conn, (), event| echo(conn, event)).unwrap();
    let config = small_ring(t).source(fabric.card(2).ipv4());
    let connect_to = |card| {
        let at = format!("rdma://{}:0", fabric.card(card).ipv4());
        let address = reactor.listen_with(at, &small_ring(t), Placement::Spread, || ()).unwrap();
        [(); 3].map(|()| Connection::connect_with(&address, &config).unwrap())
    };
    let (mut removed, mut kept) = (connect_to(0), connect_to(1));
    removed.iter_mut().chain(&mut kept).for_each(|conn| assert_echoes(conn, 1, 100));

    fabric.card(0).remove();
    eventually("its queue is freed", || fabric.card(0).completion_queues().is_empty());
    kept.iter_mut().for_each(|conn| assert_echoes(conn, 2, 100));
    fabric.card(0).add_again();
    connect_to(0).iter_mut().for_each(|conn| assert_echoes(conn, 3, 100));
    drop((removed, kept, reactor));
    fabric.assert_no_leaks(HANG_TIMEOUT);
    t.enter();
}

#[scenario(on(roce_write), because = "only the model can break a card")]
fn a_queue_that_fails_ends_its_connections_and_the_next_ones_get_another(t: &Target) {
    let (service, clients) = echo_service(t, 3);
    let handle = service.client();
    t.fabric().fail("ibv_get_cq_event", 1, libc::EIO);
    handle.1.notify();
    for _ in 0..=clients.len() {
        assert_fails(service.outcome(), ErrorKind::DeviceRemoved, &[]);
    }
    assert_echoes(&mut service.client().0, 1, 100);
}

/// A client end, and the key of its server end, which shares the queue of `poller`.
fn polled_pair(t: &Target, poller: &mut Poller, interest: Interest) -> (Connection, Key) {
    let config = t.config().liveness(NO_PROBES);
    let (client, server) = t.pair_of(&config, &config.clone().share_completion_queue(poller));
    (client, poller.insert(server, interest))
}

fn wait_for_keys(poller: &mut Poller, timeout: Duration) -> Vec<Key> {
    let mut found = Vec::new();
    poller.wait(&mut found, Some(timeout)).unwrap();
    found.iter().map(|ready| ready.key).collect()
}

#[scenario(fewer_cards, one_device_mode)]
fn urgent_interest_works_beside_other_interests_on_one_queue(t: &Target) {
    let mut poller = Poller::new().unwrap();
    let (mut urgent_client, urgent) = polled_pair(t, &mut poller, Interest::URGENT);
    let (mut plain_client, plain) = polled_pair(t, &mut poller, Interest::READABLE);
    urgent_client.send(b"it can wait").unwrap();
    assert_eq!(wait_for_keys(&mut poller, SHORT_WAIT), []);

    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(SHORT_WAIT);
            plain_client.send(b"plain").unwrap();
        });
        assert_eq!(wait_for_keys(&mut poller, HANG_TIMEOUT), [plain]);
    });
    assert_eq!(recv_vec(poller.get_mut(plain).unwrap()), b"plain");
    urgent_client.send_urgent(b"now").unwrap();
    assert_eq!(wait_for_keys(&mut poller, HANG_TIMEOUT), [urgent]);
}

#[scenario(on(roce_write), because = "it counts the model's events")]
fn ordinary_messages_raise_no_event_while_all_members_wait_for_urgent_ones(t: &Target) {
    t.fabric().set_timing(Timing::Immediate);
    let mut poller = Poller::new().unwrap();
    let mut pairs = [(); 2].map(|()| polled_pair(t, &mut poller, Interest::URGENT));
    // The first message uses up the arming that a new queue starts with.
    pairs[0].0.send(b"first").unwrap();
    assert_eq!(wait_for_keys(&mut poller, SHORT_WAIT), []);
    let events = t.fabric().card(0).counters().cq_events;
    pairs.iter_mut().for_each(|(client, _)| client.send(b"it can wait").unwrap());
    assert_eq!(t.fabric().card(0).counters().cq_events, events);
    pairs[1].0.send_urgent(b"now").unwrap();
    assert_eq!(t.fabric().card(0).counters().cq_events, events + 1);
    assert_eq!(wait_for_keys(&mut poller, HANG_TIMEOUT), [pairs[1].1]);
}

/// All of them sleep for each message, and any may take the event that is meant for another.
#[scenario(on(roce_write, e810_send, device_write), because = "only RDMA has completion queues")]
fn members_lose_no_wake_up_in_the_poller_in_another_in_threads_or_in_tasks(t: &Target) {
    let rounds = t.scale(3000) as u64;
    let mut owner = Poller::with_wait(Wait::Sleep).unwrap();
    let config = t.config().wait(Wait::Sleep).liveness(NO_PROBES);
    let shared = config.clone().share_completion_queue(&owner);
    let (clients, servers): (Vec<_>, Vec<_>) = (0..5).map(|_| t.pair_of(&config, &shared)).unzip();
    let [in_owner, in_other, in_task, blocking @ ..] = <[_; 5]>::try_from(servers).unwrap();
    let serve_in = |poller: &mut Poller, conn: Connection| {
        let key = poller.insert(conn, Interest::READABLE);
        for _ in 0..rounds {
            assert_eq!(wait_for_keys(poller, HANG_TIMEOUT), [key]);
            let conn = poller.get_mut::<Connection>(key).unwrap();
            let message = recv_vec(conn);
            conn.send(&message).unwrap();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| serve_in(&mut owner, in_owner));
        scope.spawn(|| serve_in(&mut Poller::with_wait(Wait::Sleep).unwrap(), in_other));
        scope.spawn(|| {
            block_on(async {
                let mut conn = ringway::tokio::Connection::from(in_task);
                while let Some(message) = conn.recv().await.unwrap() {
                    conn.send(&message).await.unwrap();
                }
            });
        });
        for mut conn in blocking {
            scope.spawn(move || {
                while let Some(message) = conn.recv().unwrap() {
                    conn.send(&message).unwrap();
                }
            });
        }
        for mut client in clients {
            scope.spawn(move || (0..rounds).for_each(|n| assert_echoes(&mut client, n, 64)));
        }
    });
}
