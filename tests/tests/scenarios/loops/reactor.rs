//! The reactor's events, cores and callbacks.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ringway::reactor::{Event, Placement, Reactor};
use ringway::{Connection, ErrorKind, Wait};
use ringway_card_model::{Fabric, Profile};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::support::{MOMENT, Service, echo, next, one_core, small, spawn};
use ringway_tests::{
    HANG_TIMEOUT, Target, allocations, assert_fails, assert_pattern, eventually, pattern, scenario,
};

/// A state that tells, when it is dropped, the names of its events.
struct Diary(Vec<String>, mpsc::Sender<String>);

impl Diary {
    fn write(&mut self, event: &Event<'_>) {
        self.0.push(match event {
            Event::Closed(Err(error)) => format!("{:?}", error.kind()),
            _ => format!("{event:?}").chars().take_while(|c| c.is_alphabetic()).collect(),
        });
    }
}

impl Drop for Diary {
    fn drop(&mut self) {
        let _ = self.1.send(self.0.join(" "));
    }
}

fn diaries() -> (impl Fn() -> Diary + Clone + Send + 'static, impl Fn() -> String) {
    let (to, from) = mpsc::channel();
    (move || Diary(Vec::new(), to.clone()), move || from.recv_timeout(HANG_TIMEOUT).unwrap())
}

#[scenario(fewer_cards, one_device_mode)]
fn one_handler_sees_both_sides_even_if_they_come_and_go_at_once(t: &Target) {
    let reactor = Reactor::start(|conn, diary: &mut Diary, event| {
        diary.write(&event);
        if diary.0 == ["Established"] {
            conn.send(b"bye").unwrap();
            conn.close();
        }
    });
    let (reactor, (server, served), (client, connected)) = (reactor.unwrap(), diaries(), diaries());
    let address = reactor.listen_with(&t.address, &small(t), Placement::Spread, server).unwrap();
    for _ in 0..t.scale(100) {
        reactor.connect_with(&address, &small(t), Placement::Spread, client()).unwrap();
        assert_eq!(served(), "Request Established Message Finished Closed");
        assert_eq!(connected(), "Established Closed");
    }
    reactor.unlisten(&address);
    eventually("the listener is gone", || Connection::connect_with(&address, &small(t)).is_err());
    reactor.connect_with(&address, &small(t), Placement::Spread, client()).unwrap();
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
            [_, _] => drop(assert_fails(request.accept_with(&[0; 117]), ErrorKind::TooLarge, &[])),
            _ => request.reject(b"say which core").unwrap(),
        },
        Event::Established => conn.send(&[conn.core(), sched_getcpu()].map(|c| c as u8)).unwrap(),
        _ => {}
    });
    assert_eq!(service.try_client().unwrap_err().rejection().unwrap(), b"say which core");
    assert_fails(service.outcome(), ErrorKind::Rejected, &[]);
    let long = Connection::connect_with(&service.address, &small(t).user_data([0; 2]));
    assert_fails(long, ErrorKind::Rejected, &[]);
    assert_fails(service.outcome(), ErrorKind::Rejected, &[]);
    let ask = |index| Connection::connect_with(&service.address, &small(t).user_data([index]));
    assert_fails(ask(255), ErrorKind::Refused, &[]);
    assert_fails(service.outcome(), ErrorKind::InvalidInput, &["1048576"]);
    for (index, &core) in (0..4).zip(service.reactor.cores()).flat_map(|pair| [pair; 2]) {
        let mut client = ask(index).unwrap();
        assert_eq!(client.info().peer_data, b"welcome");
        assert_eq!(next(&mut client), [core as u8; 2]);
    }
}

#[scenario(on(shm), because = "it makes no connection")]
fn a_core_that_does_not_exist_or_is_masked_is_refused(_: &Target) {
    let start =
        |cores: &[usize]| Reactor::builder().cores(cores.to_vec()).start(|_, (): &mut (), _| {});
    let (here, mut mask) = (sched_getcpu(), CpuSet::new());
    mask.set(here);
    sched_setaffinity(None, &mask).unwrap();
    assert_fails(start(&[usize::MAX]), ErrorKind::InvalidInput, &["does not exist"]);
    assert_fails(start(&[here ^ 1]), ErrorKind::InvalidInput, &["affinity mask"]);
    assert_fails(start(&[here, here]), ErrorKind::InvalidInput, &["twice"]);
    assert_fails(start(&[]), ErrorKind::InvalidInput, &["needs a core"]);
    let reactor = Reactor::start(|_, (): &mut (), _| {}).unwrap();
    assert_eq!(reactor.cores(), [here]);
    let elsewhere =
        reactor.listen_with("shm://", &Default::default(), Placement::Core(here + 1), || ());
    assert_fails(elsewhere, ErrorKind::InvalidInput, &["not one of"]);
}

#[scenario(fewer_cards, one_device_mode)]
fn connections_spread_over_pinned_cores_whose_callbacks_never_overlap(t: &Target) {
    let inside: Arc<[AtomicBool]> = (0..CpuSet::MAX_CPU).map(|_| AtomicBool::new(false)).collect();
    let service = Service::start(t, move |conn, event| {
        assert!(!inside[conn.core()].swap(true, SeqCst), "two callbacks at once");
        assert_eq!(sched_getaffinity(None).unwrap().count(), 1);
        if let Event::Message(_) = event {
            // Each of these would call back at once, in a design that allowed it.
            conn.handle().notify();
            conn.set_timer(Some(Instant::now()));
            conn.send(&sched_getcpu().to_le_bytes()).unwrap();
        }
        inside[conn.core()].store(false, SeqCst);
    });
    let (clients, rounds): (Vec<_>, _) =
        ((0..4).map(|_| service.client().0).collect(), t.scale(300));
    let talk = |mut client: Connection| {
        let ask = move |_| client.send(b"where?").map(|()| next(&mut client)).unwrap();
        spawn(t, move || (0..rounds).map(ask).collect::<HashSet<_>>())
    };
    let threads: Vec<_> = clients.into_iter().map(talk).collect();
    let cores: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
    assert!(cores.iter().all(|cores| cores.len() == 1), "a connection moved");
    let used: HashSet<_> = cores.into_iter().flatten().collect();
    assert_eq!(used.len(), service.reactor.cores().len().min(4));
    (0..4).for_each(|_| service.outcome().unwrap());
}

#[scenario(fewer_cards, one_device_mode)]
fn a_panic_ends_that_connection_alone(t: &Target) {
    let service = Service::start_with(t, one_core(), &small(t), |conn, event| match &event {
        Event::Message(message) if **message == *b"boom" => panic!("as it was told to"),
        Event::Closed(Err(_)) => panic!("and once more"),
        _ => echo(conn, event),
    });
    let (mut victim, mut bystander) = (service.client().0, service.client().0);
    victim.send(b"boom").unwrap();
    assert_fails(victim.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
    assert_fails(service.outcome(), ErrorKind::Aborted, &["panicked", "as it was told to"]);
    bystander.send(b"alive?").unwrap();
    assert_eq!(next(&mut bystander), b"alive?");
}

#[scenario(fewer_cards, one_device_mode)]
fn a_callback_can_connect_and_set_a_timer(t: &Target) {
    let (listener, config) = (t.listen(), t.config());
    let (address, start) = (listener.local_addr(), Instant::now());
    let service = Service::start(t, move |conn, event| match event {
        Event::Message(_) => {
            conn.set_timer(Some(Instant::now()));
            conn.set_timer(Some(Instant::now() + MOMENT));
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
    assert!(start.elapsed() >= MOMENT);
    assert_eq!(next(&mut onward), b"sent before it was made");
    assert!(onward.recv_timeout(HANG_TIMEOUT).unwrap().is_none());
    assert_fails(listener.accept_timeout(MOMENT), ErrorKind::TimedOut, &[]);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_flooding_peer_starves_no_other_connection_of_its_core(t: &Target) {
    let seen = Arc::new(AtomicUsize::new(0));
    let flood = seen.clone();
    let service =
        Service::start_with(t, one_core(), &t.config(), move |conn, event| match &event {
            Event::Message(message) if message.is_empty() => {
                flood.fetch_add(1, SeqCst);
                // Slower than its sender, so that there is always more.
                std::thread::sleep(Duration::from_micros(20));
            }
            _ => echo(conn, event),
        });
    let ((mut flooder, handle), mut modest) = (service.client(), service.client().0);
    let flooding = spawn(t, move || while flooder.send(b"").is_ok() {});
    eventually("the flood is on", || seen.load(SeqCst) > 0);
    for _ in 0..3 {
        modest.send(b"me too").unwrap();
        assert_eq!(next(&mut modest), b"me too");
    }
    handle.abort();
    flooding.join().unwrap();
}

#[scenario(fewer_cards, one_device_mode)]
fn a_client_that_does_not_read_is_slowed_down_and_loses_nothing(t: &Target) {
    // One handler leaves the back-pressure to `send`; the other pauses by itself.
    let mut held = None;
    let own = Service::start_with(t, one_core(), &small(t), move |conn, event| {
        match event {
            Event::Message(message) => assert!(held.replace(message.to_vec()).is_none()),
            Event::Writable => conn.resume_reading(),
            _ => return,
        }
        held.take_if(|reply| conn.try_send(reply).inspect_err(|_| conn.pause_reading()).is_ok());
    });
    for service in [Service::start_with(t, one_core().queue_limit(1), &small(t), echo), own] {
        let mut client = service.client().0;
        let len = |number| if number % 50 == 49 { 5000 } else { 400 };
        let stalls = |n: &u64| client.send_timeout(&pattern(*n, len(*n)), 3 * MOMENT).is_err();
        let sent = (0..1 << 20).find(stalls).expect("the server takes messages without end");
        client.finish().unwrap();
        (0..sent).for_each(|number| assert_pattern(&next(&mut client), number, len(number)));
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
    std::thread::sleep(MOMENT);
    assert_pattern(&first, 7, 50_000);
    drop(first);
    assert_pattern(&next(&mut client), 8, 50_000);
}

#[scenario(on(sockets), because = "RDMA may deliver a batch in pieces")]
fn replies_of_one_turn_share_a_doorbell_and_allocate_nothing(t: &Target) {
    t.alone(|t| {
        let service = Service::start_with(t, one_core().wait(Wait::Sleep), &t.config(), echo);
        let (mut client, mut before) = (service.client().0, 0);
        // Too few to reach the ring's end, which splits a batch.
        for round in 0..60 {
            before = if round == 10 { allocations() } else { before };
            let mut batch = client.batch();
            (0..32).for_each(|_| batch.send(b"ping").unwrap());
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
            // The server may have ended it by now.
            (0..16).for_each(|_| _ = client.try_send(&[random.u8(..60)]));
        }
        clients.into_iter().filter(|_| random.bool()).for_each(Connection::abort);
        (0..4).for_each(|_| _ = service.outcome());
    }
    let mut last = service.client().0;
    last.send(b"alive?").unwrap();
    assert_eq!(next(&mut last), b"alive?");
}

#[scenario(on(roce_write), because = "it makes model cards of its own")]
fn each_core_has_a_completion_vector_or_an_even_share(t: &Target) {
    for count in [1, 64] {
        let mut profile = Profile::connectx_roce();
        profile.comp_vectors = count;
        let fabric = Fabric::new(profile, ringway_tests::seed());
        let (to, from) = mpsc::channel();
        let reactor = Reactor::start(move |conn, (): &mut (), event| {
            if let Event::Established = event {
                to.send((
                    conn.core(),
                    conn.info().unwrap().rdma.as_ref().unwrap().completion_vector,
                ))
                .unwrap();
            }
        });
        let (reactor, at) = (reactor.unwrap(), format!("rdma://{}:0", fabric.card(0).ipv4()));
        let address = reactor.listen_with(&at, &small(t), Placement::Spread, || ()).unwrap();
        let cores = &reactor.cores()[..reactor.cores().len().min(4)];
        for &core in cores.iter().chain(cores) {
            reactor.connect_with(&address, &small(t), Placement::Core(core), ()).unwrap();
        }
        let used: HashSet<_> =
            (0..4 * cores.len()).map(|_| from.recv_timeout(HANG_TIMEOUT).unwrap()).collect();
        let (by_core, vectors): (HashSet<_>, HashSet<_>) = used.iter().copied().unzip();
        assert_eq!((used.len(), vectors.len()), (by_core.len(), by_core.len().min(count as usize)));
        let real = fabric.card(0).completion_queues();
        assert!(real.iter().all(|queue| vectors.contains(&queue.vector)));

        let chosen = small(t).completion_vector(count - 1);
        let (own, _other) = Connection::pair_with(&at, &chosen).unwrap();
        assert_eq!(own.info().rdma.as_ref().unwrap().completion_vector, count - 1);
        drop((own, _other, reactor));
        fabric.assert_no_leaks(HANG_TIMEOUT);
    }
    t.enter();
}

#[scenario(on(model), because = "only the model can remove a card")]
fn a_removed_device_is_reported_to_its_connections_and_its_listener(t: &Target) {
    let reactor = Reactor::start(|conn, diary: &mut Diary, event| {
        diary.write(&event);
        if let Event::Established = event {
            conn.send(b"ready").unwrap();
        }
    });
    let (reactor, (diary, read)) = (reactor.unwrap(), diaries());
    let address = reactor.listen_with(&t.address, &small(t), Placement::Spread, diary).unwrap();
    let mut client = Connection::connect_with(address, &small(t)).unwrap();
    next(&mut client);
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
    assert_eq!(next(&mut client), b"adopted");
    assert_eq!(handle, service.next_handle());
    assert_ne!(handle, service.client().1);

    let (control, (mut client, server)) = (service.reactor.control(), t.pair());
    drop(service);
    let (error, (mut server, ())) =
        control.adopt(server, Placement::Spread, ()).unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::Closed);
    server.send(b"still open").unwrap();
    assert_eq!(next(&mut client), b"still open");
}
