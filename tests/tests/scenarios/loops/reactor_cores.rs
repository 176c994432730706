//! The reactor's cores: which ones it may use, and how connections are spread over them.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use ringway::reactor::{Event, Placement, Reactor};
use ringway::{Connection, ErrorKind};
use ringway_card_model::{Fabric, Profile};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::support::{Service, recv_vec, small_ring, spawn};

#[scenario(on(shm), because = "it makes no connection")]
fn a_core_that_does_not_exist_or_is_masked_is_refused(_: &Target) {
    let start =
        |cores: &[usize]| Reactor::builder().cores(cores.to_vec()).start(|_, (): &mut (), _| {});
    let here = sched_getcpu();
    let mut mask = CpuSet::new();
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
        let was_inside = inside[conn.core()].swap(true, SeqCst);
        assert!(!was_inside, "two callbacks at once");
        assert_eq!(sched_getaffinity(None).unwrap().count(), 1);
        if let Event::Message(_) = event {
            // A reactor that allowed re-entry would run a callback inside each of these calls.
            conn.handle().notify();
            conn.set_timer(Some(Instant::now()));
            conn.send(&sched_getcpu().to_le_bytes()).unwrap();
        }
        inside[conn.core()].store(false, SeqCst);
    });
    let (clients, rounds): (Vec<_>, _) =
        ((0..4).map(|_| service.client().0).collect(), t.scale(300));
    let talk = |mut client: Connection| {
        let ask = move |_| client.send(b"where?").map(|()| recv_vec(&mut client)).unwrap();
        spawn(t, move || (0..rounds).map(ask).collect::<HashSet<_>>())
    };
    let threads: Vec<_> = clients.into_iter().map(talk).collect();
    let cores: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
    assert!(cores.iter().all(|cores| cores.len() == 1), "a connection moved");
    let used: HashSet<_> = cores.into_iter().flatten().collect();
    assert_eq!(used.len(), service.reactor.cores().len().min(4));
    for _ in 0..4 {
        service.outcome().unwrap();
    }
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
        let reactor = reactor.unwrap();
        let at = format!("rdma://{}:0", fabric.card(0).ipv4());
        let address = reactor.listen_with(&at, &small_ring(t), Placement::Spread, || ()).unwrap();
        let cores = &reactor.cores()[..reactor.cores().len().min(4)];
        for &core in cores.iter().chain(cores) {
            reactor.connect_with(&address, &small_ring(t), Placement::Core(core), ()).unwrap();
        }
        let used: HashSet<_> =
            (0..4 * cores.len()).map(|_| from.recv_timeout(HANG_TIMEOUT).unwrap()).collect();
        let (by_core, vectors): (HashSet<_>, HashSet<_>) = used.iter().copied().unzip();
        assert_eq!((used.len(), vectors.len()), (by_core.len(), by_core.len().min(count as usize)));
        let real = fabric.card(0).completion_queues();
        assert!(real.iter().all(|queue| vectors.contains(&queue.vector)));

        let chosen = small_ring(t).completion_vector(count - 1);
        let (own, _other) = Connection::pair_with(&at, &chosen).unwrap();
        assert_eq!(own.info().rdma.as_ref().unwrap().completion_vector, count - 1);
        drop((own, _other, reactor));
        fabric.assert_no_leaks(HANG_TIMEOUT);
    }
    t.enter();
}
