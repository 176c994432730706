//! Connections that share a pool or the locked-memory limit, and waiting for memory.

use std::ptr::NonNull;
use std::sync::mpsc;
use std::thread::{scope, sleep};

use ringway::reactor::{Context, Event, Placement, Reactor};
use ringway::{Buf, Config, Connection, ErrorKind, Pool};
use ringway_tests::*;

use super::support::*;

fn pair_on(t: &Target, pool: &Pool) -> (Connection, Connection) {
    t.pair_of(&t.config().pool(pool), &t.config())
}

/// A reactor with one client.
fn serve(
    t: &Target,
    config: &Config,
    mut handler: impl FnMut(&mut Context<'_, ()>, Event<'_>) + Clone + Send + 'static,
) -> (Reactor<()>, Connection) {
    let reactor = Reactor::start(move |conn, (): &mut (), event| handler(conn, event)).unwrap();
    let address = reactor.listen_with(&t.address, config, Placement::Spread, || ()).unwrap();
    (reactor, Connection::connect_with(address, &t.config()).unwrap())
}

/// Sends `len` bytes from buffers of `capacity` until a send times out, and returns how many were
/// sent.
fn send_until_stuck(conn: &mut Connection, capacity: usize, len: usize) -> u64 {
    for number in 0.. {
        let mut buf = conn.pool().alloc_timeout(capacity, HANG_TIMEOUT).unwrap();
        buf.truncate(len);
        fill(&mut buf, number);
        if let Err(refused) = conn.send_buf_timeout(buf, 2 * SHORT_WAIT) {
            assert_eq!(refused.kind(), ErrorKind::TimedOut, "{refused}");
            return number;
        }
    }
    unreachable!()
}

#[scenario(fewer_cards)]
fn stuck_readers_leave_a_shared_pool_to_a_healthy_one(t: &Target) {
    const BUFFER: usize = 256 * KIB;
    for len in [BUFFER / 20, BUFFER] {
        let pool = Pool::with_limit(32 * BUFFER);
        let mut stuck: Vec<_> = (0..6).map(|_| pair_on(t, &pool)).collect();
        let counts: Vec<_> =
            stuck.iter_mut().map(|(conn, _)| send_until_stuck(conn, BUFFER, len)).collect();
        let (mut a, mut b) = pair_on(t, &pool);
        for number in 0..8 {
            let mut buf = pool.alloc_timeout(BUFFER, HANG_TIMEOUT).unwrap();
            fill(&mut buf, number);
            a.send_buf(buf).unwrap();
            expect(&mut b, number, BUFFER);
        }
        for ((_, reader), count) in stuck.iter_mut().zip(counts) {
            expect_all(reader, 0..count, |_| len);
        }
    }
}

#[scenario(on(shm), because = "elsewhere it is in the receiver's pool")]
fn one_peers_owned_messages_do_not_shrink_anothers_max_in_flight(t: &Target) {
    let pool = Pool::with_limit(32 * MIB);
    let (mut a, mut keeper) = pair_on(t, &pool);
    let (mut b, mut reader) = pair_on(t, &pool);
    send_all(&mut a, 0..8, |_| MIB);
    let _kept: Vec<_> = (0..8).map(|_| unwrap_message(keeper.recv())).collect();
    for number in 0..16 {
        b.send_timeout(&pattern(number, MIB), HANG_TIMEOUT).unwrap();
    }
    expect_all(&mut reader, 0..16, |_| MIB);
}

#[scenario(on(shm, model), fewer_cards, because = "TCP would take the messages; a device is slow")]
fn a_send_outlasts_more_stuck_readers_than_a_pool_has_buffers(t: &Target) {
    let len = 64 * KIB;
    let pool = Pool::with_limit(2 * len);
    let mut stuck = [pair_on(t, &pool), pair_on(t, &pool)];
    for (conn, _) in &mut stuck {
        conn.send(&pattern(9, len)).unwrap();
    }
    let (mut a, mut b) = pair_on(t, &pool);
    for number in 0..20 {
        a.send_timeout(&pattern(number, len), HANG_TIMEOUT).unwrap();
        expect(&mut b, number, len);
    }
    for (_, reader) in &mut stuck {
        expect(reader, 9, len);
    }
}

#[scenario(fewer_cards)]
fn an_abort_frees_the_pool_and_spares_what_the_peer_can_still_read(t: &Target) {
    let pool = Pool::with_limit(4 * MIB);
    let (mut a, mut b) = pair_on(t, &pool);
    let frame = filled_buf(&pool, 0, MIB).freeze();
    a.send_shared(&[], &frame).unwrap();
    a.send(&pattern(1, MIB)).unwrap();
    a.abort();
    let mut frame = frame.reclaim_timeout(HANG_TIMEOUT).unwrap();
    assert_pattern(&frame, 0, MIB);
    frame.fill(0);
    drop(frame);
    let alloc = |_| pool.alloc_timeout(MIB, HANG_TIMEOUT).unwrap();
    let mut whole_pool = Vec::from_iter((0..4).map(alloc));
    for buf in &mut whole_pool {
        buf.fill(0);
    }
    drop(whole_pool);
    pool.trim();
    let (count, error) = read_prefix(&mut b, |_| MIB);
    assert!(error == ErrorKind::PeerLost && (count == 2 || !t.is_shm()), "{error:?} after {count}");
}

#[scenario(fewer_cards)]
fn reclaim_waits_for_a_payload_in_a_reactors_queue(t: &Target) {
    let (began, handles) = mpsc::channel();
    let (_reactor, mut client) = serve(t, &t.config(), move |conn, event| {
        if matches!(event, Event::Established) {
            // Only this thread can send the queued payload, so `reclaim` must fail here and not
            // wait.
            let shared = filled_buf(conn.pool().unwrap(), 99, LARGE).freeze();
            conn.handle().send_shared(&[], &shared).unwrap();
            assert_fails(shared.reclaim(), ErrorKind::InUse, &[]);
            began.send(conn.handle().clone()).unwrap();
        }
    });
    let handle = handles.recv_timeout(HANG_TIMEOUT).unwrap();
    expect(&mut client, 99, LARGE);
    let mut buf = handle.pool().unwrap().alloc(LARGE).unwrap();
    let send = move || {
        for number in 0..50 {
            fill(&mut buf, number);
            let shared = buf.freeze();
            handle.send_shared(&[], &shared).unwrap();
            buf = shared.reclaim().unwrap();
        }
    };
    run_both(send, || {
        for n in 0..50 {
            assert_pattern(&unwrap_message(client.recv_timeout(HANG_TIMEOUT)), n, LARGE);
        }
    });
}

#[scenario(fewer_cards)]
fn every_kind_of_sender_waits_for_a_pool_that_is_briefly_empty(t: &Target) {
    // On TCP the first connection keeps the buffer in flight only if its socket cannot take all of
    // it.
    let len = stuck_len(t).next_power_of_two();
    for kind in ["blocking", "tokio", "reactor", "reactor's try_send"] {
        let pool = Pool::with_limit(len);
        let (mut holder, mut slow) = pair_on(t, &pool);
        holder.send(&pattern(0, len)).unwrap();
        let message = pattern(1, len);
        scope(|scope| {
            let (_reactor, mut reader) = if kind.starts_with("reactor") {
                let (reactor, reader) = serve(t, &t.config().pool(&pool), move |conn, event| {
                    match event {
                        Event::Established if kind == "reactor" => conn.send(&message).unwrap(),
                        Event::Established | Event::Writable => match conn.try_send(&message) {
                            Err(error) if error.kind() == ErrorKind::Full => {}
                            sent => sent.unwrap(),
                        },
                        _ => {}
                    };
                });
                (Some(reactor), reader)
            } else {
                let (mut conn, reader) = pair_on(t, &pool);
                assert_fails(conn.try_send(&message), ErrorKind::PoolExhausted, &[]);
                scope.spawn(move || match kind {
                    "blocking" => conn.send(&message).unwrap(),
                    _ => {
                        let runtime =
                            tokio::runtime::Builder::new_current_thread().enable_io().build();
                        let mut conn = ringway::tokio::Connection::from(conn);
                        runtime.unwrap().block_on(conn.send(&message)).unwrap();
                    }
                });
                (None, reader)
            };
            sleep(2 * SHORT_WAIT);
            expect(&mut slow, 0, len);
            assert_pattern(&unwrap_message(reader.recv_timeout(HANG_TIMEOUT)), 1, len);
        });
        assert_eq!(pool.stats().growths, 1, "{kind}");
    }
}

#[scenario(fewer_cards)]
fn a_thread_that_waits_for_memory_sleeps_until_it_is_woken(t: &Target) {
    let len = stuck_len(t).next_power_of_two();
    let pool = Pool::with_limit(len);
    let (mut a, mut b) = pair_on(t, &pool);
    a.send(&pattern(0, len)).unwrap();
    let sleeps = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse::<u64>().unwrap()
    };
    let read = || {
        sleep(25 * SHORT_WAIT);
        expect(&mut b, 0, len);
    };
    let slept = run_both(read, || {
        let before = sleeps();
        drop(pool.alloc(len).unwrap());
        sleeps() - before
    });
    // The margin is for contended locks, which count as sleeps too.
    assert!(slept < 15, "it slept {slept} times");
}

#[scenario(fewer_cards)]
fn a_reactor_refuses_at_once_what_its_pool_can_never_hold(t: &Target) {
    let (report, refusals) = mpsc::channel();
    let (_reactor, mut client) = serve(t, &t.config().pool_limit(64 * KIB), move |conn, event| {
        if matches!(event, Event::Established) {
            let long = vec![0; 65 * KIB];
            report.send(conn.send(&long)).unwrap();
            report.send(conn.handle().send(long).map_err(Into::into)).unwrap();
            conn.send(&pattern(1, LARGE)).unwrap();
        }
    });
    for _ in 0..2 {
        assert_fails(
            refusals.recv_timeout(HANG_TIMEOUT).unwrap(),
            ErrorKind::PoolExhausted,
            &["65536"],
        );
    }
    expect(&mut client, 1, LARGE);
}

#[scenario(on(rdma), fewer_cards, because = "only RDMA locks memory")]
fn a_reactor_echoes_more_at_once_than_it_can_lock(t: &Target) {
    const LEN: usize = 1_000_000;
    fn server(t: &Target) -> (Reactor<()>, String) {
        let reactor = Reactor::start(|conn, (): &mut (), event| {
            if let Event::Message(message) = event {
                conn.send(&message).unwrap();
            }
        });
        let reactor = reactor.unwrap();
        let address = reactor.listen_with(&t.address, &t.config(), Placement::Spread, || ());
        (reactor, address.unwrap().to_string())
    }
    let run_clients = |address: &str| {
        let connect = |_| Connection::connect_with(address, &t.config()).unwrap();
        let mut clients: Vec<_> = (0..8).map(connect).collect();
        for number in 0..2 {
            for conn in &mut clients {
                conn.send(&pattern(number, LEN)).unwrap();
            }
            // Each reply stays locked at the server until its client asks for it.
            sleep(10 * SHORT_WAIT);
            scope(|scope| {
                for conn in &mut clients {
                    scope.spawn(move || {
                        assert_pattern(
                            &unwrap_message(conn.recv_timeout(HANG_TIMEOUT)),
                            number,
                            LEN,
                        )
                    });
                }
            });
        }
    };
    if t.is_model() {
        t.fabric().card(0).limit_locked_memory(8 * MIB);
        let (_reactor, address) = server(t);
        return run_clients(&address);
    }
    let peer = t.peer().memlock(8 * MIB as u64).spawn(|t| {
        let (_reactor, address) = server(t);
        t.send_line(address);
        t.recv_line();
    });
    run_clients(&peer.recv_line());
    peer.send_line("exit");
    peer.join();
}

#[scenario(on(rdma), fewer_cards, because = "only RDMA locks memory")]
fn a_stuck_reader_leaves_locked_memory_to_a_healthy_one(t: &Target) {
    super::costs::with_default_memlock(t, |t| {
        super::costs::limit_cards(t);
        let (mut stuck, mut reader) = t.pair();
        let (mut a, mut b) = t.pair();
        // Later messages reuse this message's chunk, and must not keep all of that chunk locked.
        stream(&mut stuck, &mut reader, 1, |_| 6 * MIB);
        let count = send_until_stuck(&mut stuck, MIB, MIB);
        assert!(count > 1, "it is held to {count}");
        stream(&mut a, &mut b, 3, |_| MIB);
        expect_all(&mut reader, 0..count, |_| MIB);
    });
}

/// Memory of the application's own, whose owner calls `on_drop`.
fn registered_buf(pool: &Pool, len: usize, on_drop: impl FnOnce() + Send + Sync + 'static) -> Buf {
    struct Owner<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for Owner<F> {
        fn drop(&mut self) {
            self.0.take().unwrap()();
        }
    }
    let mut memory = pattern(1, len);
    let place = NonNull::from(&mut memory[..]);
    // SAFETY: the vector owns the memory, and is given away with it.
    unsafe { pool.register(place, (memory, Owner(Some(on_drop)))) }
}

#[scenario(fewer_cards)]
fn an_owner_that_panics_blocks_or_uses_its_pool_harms_no_connection(t: &Target) {
    t.alone(|t| {
        let len = stuck_len(t);
        let (dropped, drops) = mpsc::channel();
        for action in ["panic", "use the pool", "block"] {
            let (mut a, mut b) = t.pair();
            let pool = a.pool().clone();
            let dropped = dropped.clone();
            let buf = registered_buf(a.pool(), len, move || {
                if action == "use the pool" {
                    pool.stats();
                }
                dropped.send(action).unwrap();
                assert_ne!(action, "panic", "this panic is on purpose");
                if action == "block" {
                    sleep(std::time::Duration::MAX);
                }
            });
            a.send_buf(buf).unwrap();
            run_both(|| expect(&mut b, 1, len), || a.close().unwrap());
            assert_eq!(drops.recv_timeout(HANG_TIMEOUT), Ok(action));
            b.close().unwrap();
        }
        let (mut a, mut b) = t.pair();
        assert_works(&mut a, &mut b);
        a.close().unwrap();
    });
}
