//! The reactor's events and callbacks.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ringway::reactor::{Event, Placement, Reactor};
use ringway::{Connection, ErrorKind, Wait};
use ringway_tests::{
    HANG_TIMEOUT, Target, allocations, assert_fails, assert_pattern, eventually, pattern, scenario,
};
use rustix::thread::sched_getcpu;

use super::support::{SHORT_WAIT, Service, echo, one_core, recv_vec, small_ring, spawn};

/// A connection's state, which records the names of its events, and sends them to the test when it
/// is dropped.
struct EventLog {
    names: Vec<String>,
    to_test: mpsc::Sender<String>,
}

impl EventLog {
    fn record(&mut self, event: &Event<'_>) {
        self.names.push(match event {
            Event::Closed(Err(error)) => format!("{:?}", error.kind()),
            _ => format!("{event:?}").chars().take_while(|c| c.is_alphabetic()).collect(),
        });
    }
}

impl Drop for EventLog {
    fn drop(&mut self) {
        let _ = self.to_test.send(self.names.join(" "));
    }
}

/// A function that makes an `EventLog`, and a function that waits for the next one to be dropped.
fn event_logs() -> (impl Fn() -> EventLog + Clone + Send + 'static, impl Fn() -> String) {
    let (to, from) = mpsc::channel();
    (
        move || EventLog { names: Vec::new(), to_test: to.clone() },
        move || from.recv_timeout(HANG_TIMEOUT).unwrap(),
    )
}

#[scenario(fewer_cards, one_device_mode)]
fn one_handler_sees_both_sides_even_if_they_come_and_go_at_once(t: &Target) {
    let reactor = Reactor::start(|conn, log: &mut EventLog, event| {
        log.record(&event);
        if log.names == ["Established"] {
            conn.send(b"bye").unwrap();
            conn.close();
        }
    });
    let reactor = reactor.unwrap();
    let (server, served) = event_logs();
    let (client, connected) = event_logs();
    let address =
        reactor.listen_with(&t.address, &small_ring(t), Placement::Spread, server).unwrap();
    for _ in 0..t.scale(100) {
        reactor.connect_with(&address, &small_ring(t), Placement::Spread, client()).unwrap();
        assert_eq!(served(), "Request Established Message Finished Closed");
        assert_eq!(connected(), "Established Closed");
    }
    reactor.unlisten(&address);
    eventually("the listener is gone", || {
        Connection::connect_with(&address, &small_ring(t)).is_err()
    });
    reactor.connect_with(&address, &small_ring(t), Placement::Spread, client()).unwrap();
    assert_eq!(connected(), "Refused");
}

#[scenario(fewer_cards, one_device_mode)]
fn a_handler_answers_rejects_or_places_a_request(t: &Target) {
    let service = Service::start(t, |conn, event| match event {
        Event::Request(request) => match *request.user_data() {
            [core] => {
                request.accept_with(b"welcome").unwrap();
                request.place_on(
                    conn.control().cores().get(usize::from(core)).map_or(1 << 20, |c| *c),
                );
            }
            [_, _] => drop(assert_fails(request.accept_with(&[0; 4097]), ErrorKind::TooLarge, &[])),
            _ => request.reject(b"say which core").unwrap(),
        },
        Event::Established => conn.send(&[conn.core(), sched_getcpu()].map(|c| c as u8)).unwrap(),
        _ => {}
    });
    assert_eq!(service.try_client().unwrap_err().rejection().unwrap(), b"say which core");
    assert_fails(service.outcome(), ErrorKind::Rejected, &[]);
    let long = Connection::connect_with(&service.address, &small_ring(t).user_data([0; 2]));
    assert_fails(long, ErrorKind::Rejected, &[]);
    assert_fails(service.outcome(), ErrorKind::Rejected, &[]);
    let ask = |index| Connection::connect_with(&service.address, &small_ring(t).user_data([index]));
    assert_fails(ask(255), ErrorKind::Refused, &[]);
    assert_fails(service.outcome(), ErrorKind::InvalidInput, &["1048576"]);
    for (index, &core) in (0..4).zip(service.reactor.cores()).flat_map(|pair| [pair; 2]) {
        let mut client = ask(index).unwrap();
        assert_eq!(client.info().peer_data, b"welcome");
        assert_eq!(recv_vec(&mut client), [core as u8; 2]);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_panic_ends_that_connection_alone(t: &Target) {
    let service = Service::start_with(t, one_core(), &small_ring(t), |conn, event| match &event {
        Event::Message(message) if **message == *b"boom" => panic!("as it was told to"),
        Event::Closed(Err(_)) => panic!("and once more"),
        _ => echo(conn, event),
    });
    let mut victim = service.client().0;
    let mut bystander = service.client().0;
    victim.send(b"boom").unwrap();
    assert_fails(victim.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
    assert_fails(service.outcome(), ErrorKind::Aborted, &["panicked", "as it was told to"]);
    bystander.send(b"alive?").unwrap();
    assert_eq!(recv_vec(&mut bystander), b"alive?");
}

#[scenario(fewer_cards, one_device_mode)]
fn a_callback_can_connect_and_set_a_timer(t: &Target) {
    let listener = t.listen();
    let config = t.config();
    let address = listener.local_addr();
    let start = Instant::now();
    let service = Service::start(t, move |conn, event| match event {
        Event::Message(_) => {
            conn.set_timer(Some(Instant::now()));
            conn.set_timer(Some(Instant::now() + SHORT_WAIT));
        }
        Event::Timer => {
            let onward = conn.control().connect_with(&address, &config, Placement::Spread, ());
            let onward = onward.unwrap();
            onward.send("sent before it was made").unwrap();
            onward.close();
        }
        _ => {}
    });
    let mut client = service.client().0;
    client.send(b"go").unwrap();
    let mut onward = listener.accept_timeout(HANG_TIMEOUT).unwrap();
    assert!(start.elapsed() >= SHORT_WAIT);
    assert_eq!(recv_vec(&mut onward), b"sent before it was made");
    assert!(onward.recv_timeout(HANG_TIMEOUT).unwrap().is_none());
    assert_fails(listener.accept_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_flooding_peer_starves_no_other_connection_of_its_core(t: &Target) {
    let seen = Arc::new(AtomicUsize::new(0));
    let flood = seen.clone();
    let service =
        Service::start_with(t, one_core(), &t.config(), move |conn, event| match &event {
            Event::Message(message) if message.is_empty() => {
                flood.fetch_add(1, SeqCst);
                // Slower than the sender, so that another message is always waiting.
                std::thread::sleep(Duration::from_micros(20));
            }
            _ => echo(conn, event),
        });
    let (mut flooder, handle) = service.client();
    let mut other_client = service.client().0;
    let flooding = spawn(t, move || while flooder.send(b"").is_ok() {});
    eventually("the flood is on", || seen.load(SeqCst) > 0);
    for _ in 0..3 {
        other_client.send(b"me too").unwrap();
        assert_eq!(recv_vec(&mut other_client), b"me too");
    }
    handle.abort();
    flooding.join().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn a_client_that_does_not_read_is_slowed_down_and_loses_nothing(t: &Target) {
    // One handler leaves the back-pressure to `send`; the other pauses by itself.
    let mut held: Option<Vec<u8>> = None;
    let own = Service::start_with(t, one_core(), &small_ring(t), move |conn, event| {
        match event {
            Event::Message(message) => {
                assert!(held.is_none());
                held = Some(message.to_vec());
            }
            Event::Writable => conn.resume_reading(),
            _ => return,
        }
        if let Some(reply) = &held {
            match conn.try_send(reply) {
                Ok(()) => held = None,
                Err(_) => conn.pause_reading(),
            }
        }
    });
    for service in [Service::start_with(t, one_core().queue_limit(1), &small_ring(t), echo), own] {
        let mut client = service.client().0;
        let len = |number| if number % 50 == 49 { 5000 } else { 400 };
        let stalls = |n: &u64| client.send_timeout(&pattern(*n, len(*n)), 3 * SHORT_WAIT).is_err();
        let sent = (0..1 << 20).find(stalls).expect("the server takes messages without end");
        client.finish().unwrap();
        for number in 0..sent {
            assert_pattern(&recv_vec(&mut client), number, len(number));
        }
        assert!(client.recv_timeout(HANG_TIMEOUT).unwrap().is_none());
        service.outcome().unwrap();
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_completed_send_gives_the_buffer_back(t: &Target) {
    let service = Service::start(t, |conn, event| match event {
        Event::Established => {
            let mut buf = conn.pool().unwrap().try_alloc(50_000).unwrap();
            ringway_tests::fill(&mut buf, 7);
            conn.try_send_shared(b"head", &buf.freeze()).unwrap();
        }
        Event::SendCompleted { payload, .. } => {
            let mut buf = payload.try_reclaim().unwrap();
            ringway_tests::fill(&mut buf, 8);
            conn.try_send_buf(buf).unwrap();
        }
        _ => {}
    });
    let mut client = service.client().0;
    let first = client.recv_timeout(HANG_TIMEOUT).unwrap().unwrap();
    assert_eq!(first.header(), b"head");
    std::thread::sleep(SHORT_WAIT);
    assert_pattern(&first, 7, 50_000);
    drop(first);
    assert_pattern(&recv_vec(&mut client), 8, 50_000);
}

#[scenario(on(sockets), because = "RDMA may deliver a batch in pieces, and rustls allocates")]
fn replies_of_one_turn_share_a_doorbell_and_allocate_nothing(t: &Target) {
    t.alone(|t| {
        let service = Service::start_with(t, one_core().wait(Wait::Sleep), &t.config(), echo);
        let mut client = service.client().0;
        let mut before = 0;
        // Too few rounds to reach the ring's wrap, which would split a batch.
        for round in 0..60 {
            if round == 10 {
                before = allocations();
            }
            let mut batch = client.batch();
            for _ in 0..32 {
                batch.send(b"ping").unwrap();
            }
            drop(batch);
            assert_eq!(client.drain(|_| {}).unwrap(), Some(32), "the replies came apart");
        }
        assert!(allocations() - before < 20, "{} for 1,600 messages", allocations() - before);
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn pipelining_clients_that_leave_together_leave_a_live_server(t: &Target) {
    let service = Service::start(t, |conn, event| match &event {
        Event::Message(message) if **message == [1] => conn.close(),
        Event::Message(message) if **message == [2] => conn.abort(),
        _ => echo(conn, event),
    });
    let mut random = fastrand::Rng::with_seed(ringway_tests::seed());
    for _ in 0..t.scale(200) {
        let mut clients: Vec<_> = (0..4).map(|_| service.client().0).collect();
        for client in &mut clients {
            // The server may have ended this connection by now.
            for _ in 0..16 {
                _ = client.try_send(&[random.u8(..60)]);
            }
        }
        for client in clients {
            if random.bool() {
                client.abort();
            }
        }
        for _ in 0..4 {
            _ = service.outcome();
        }
    }
    let mut last = service.client().0;
    last.send(b"alive?").unwrap();
    assert_eq!(recv_vec(&mut last), b"alive?");
}

#[scenario(on(model), because = "only the model can remove a card")]
fn a_removed_device_is_reported_to_its_connections_and_its_listener(t: &Target) {
    let reactor = Reactor::start(|conn, log: &mut EventLog, event| {
        log.record(&event);
        if let Event::Established = event {
            conn.send(b"ready").unwrap();
        }
    });
    let reactor = reactor.unwrap();
    let (log, read) = event_logs();
    let address = reactor.listen_with(&t.address, &small_ring(t), Placement::Spread, log).unwrap();
    let mut client = Connection::connect_with(address, &small_ring(t)).unwrap();
    recv_vec(&mut client);
    t.fabric().card(0).remove();
    let mut both = [read(), read()];
    both.sort();
    assert_eq!(
        both,
        ["DeviceRemoved DeviceRemoved", "Request Established DeviceRemoved DeviceRemoved"]
    );
    client.abort();
}

#[scenario(fewer_cards, one_device_mode)]
fn an_adopted_connection_is_served_and_a_refused_one_comes_back(t: &Target) {
    let service = Service::start(t, echo);
    let (mut client, server) = t.pair();
    let refused = service.reactor.adopt(server, Placement::Core(1 << 20), ()).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);
    let handle = service.reactor.adopt(refused.into_inner().0, Placement::Spread, ()).unwrap();
    client.send(b"adopted").unwrap();
    assert_eq!(recv_vec(&mut client), b"adopted");
    assert_eq!(handle, service.next_handle());
    assert_ne!(handle, service.client().1);

    let control = service.reactor.control();
    let (mut client, server) = t.pair();
    drop(service);
    let (error, (mut server, ())) =
        control.adopt(server, Placement::Spread, ()).unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::Closed);
    server.send(b"still open").unwrap();
    assert_eq!(recv_vec(&mut client), b"still open");
}
