//! What messages and idle connections cost, in things that can be counted.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use ringway::{Connection, ErrorKind};
use ringway_card_model::Timing;
use ringway_tests::*;

use super::support::*;

/// Exchanges six messages, which use each of the fast paths.
fn exchange_by_fast_paths(a: &mut Connection, b: &mut Connection) {
    a.send(&[1; 64]).unwrap();
    assert_eq!(unwrap_message(b.recv())[..], [1; 64]);
    let mut slot = b.reserve(1000).unwrap();
    fill(&mut slot, 2);
    slot.send().unwrap();
    expect(a, 2, 1000);
    let mut batch = a.batch();
    for _ in 0..3 {
        batch.send(&[3; 64]).unwrap();
    }
    drop(batch);
    let mut left = 3;
    while left > 0 {
        left -= unwrap_message(b.drain(|bytes| assert_eq!(bytes, [3; 64])));
    }
    b.send_buf(filled_buf(b.pool(), 4, 5000)).unwrap();
    expect(a, 4, 5000);
}

#[scenario]
fn a_steady_stream_allocates_grows_and_registers_nothing(t: &Target) {
    t.alone(|t| {
        if t.is_model() {
            t.fabric().set_timing(Timing::Immediate);
        }
        let (mut a, mut b) = t.pair();
        let rounds = t.scale(5000);
        for _ in 0..rounds {
            exchange_by_fast_paths(&mut a, &mut b);
        }
        let pools = |a: &Connection, b: &Connection| {
            [a, b].map(|end| end.pool().stats()).map(|pool| (pool.growths, pool.registrations))
        };
        let before = pools(&a, &b);
        let here = thread_allocations();
        let anywhere = allocations();
        for _ in 0..rounds {
            exchange_by_fast_paths(&mut a, &mut b);
        }
        // rustls allocates for each record.
        if !t.is_tls() {
            assert_eq!(thread_allocations() - here, 0);
            // The background thread allocates a little every few seconds.
            assert!(allocations() - anywhere < rounds as u64, "{}", allocations() - anywhere);
        }
        assert_eq!(pools(&a, &b), before);
        assert_eq!(before[1].1 > 0, t.is_rdma(), "the first use registers");
    });
}

#[scenario(on(shm), because = "the other back ends need the kernel")]
fn busy_shared_memory_makes_no_system_call(t: &Target) {
    t.alone(|t| {
        let (mut a, mut b) = t.pair();
        for _ in 0..1000 {
            exchange_by_fast_paths(&mut a, &mut b);
        }
        if !seccomp::forbid_system_calls() {
            return not_run("the kernel has no seccomp filters");
        }
        for _ in 0..100_000 {
            exchange_by_fast_paths(&mut a, &mut b);
        }
        // SAFETY: `_exit` ends the process, and is the one call that the filter allows.
        unsafe { libc::_exit(0) }
    });
}

#[scenario(on(tcp, tls, rdma), because = "shared memory has no doorbell")]
fn a_batch_of_32_is_one_doorbell(t: &Target) {
    // With this liveness time, no probe adds a post.
    let (mut a, mut b) = t.pair_with(&t.config().liveness(Duration::from_secs(3600)));
    let posts = |a: &Connection| match t.is_model() {
        true => t.fabric().card(1).counters().post_send_calls,
        false => a.stats().doorbells,
    };
    // Several laps of the ring, except on TCP, where a batch that crosses the wrap is two writes.
    let rounds = if t.is_tcp() { 50 } else { 120 };
    for round in 0..rounds {
        let before = posts(&a);
        let mut batch = a.batch();
        for n in 0..32 {
            batch.send(&pattern(n, 64)).unwrap();
        }
        drop(batch);
        assert_eq!(posts(&a) - before, 1, "in round {round}");
        expect_all(&mut b, 0..32, |_| 64);
    }
}

#[scenario(on(rdma), because = "it counts work requests")]
fn a_single_send_costs_little_more_than_one_post(t: &Target) {
    for ping_pong in [false, true] {
        // With coalescing, a stream that outruns its reader would have fewer posts than messages.
        let (mut a, mut b) = t.pair_with(&t.config().coalesce_sends(ping_pong));
        let count = 1000;
        if ping_pong {
            for n in 0..count as u64 / 2 {
                a.send(&pattern(n, 64)).unwrap();
                expect(&mut b, n, 64);
                b.send(&pattern(n, 64)).unwrap();
                expect(&mut a, n, 64);
            }
        } else {
            stream(&mut a, &mut b, count, |_| 64);
        }
        let a = a.stats();
        let b = b.stats();
        let posts = (a.doorbells + b.doorbells) as f64 / count as f64;
        let completions = (a.send_completions + b.send_completions) as f64 / count as f64;
        report(t, format_args!("ping-pong {ping_pong}: {posts} posts, {completions} completions"));
        assert!((1.0..=1.1).contains(&posts), "{posts} posts for a message");
        assert!(completions > 0.0 && completions <= 0.1, "{completions} completions for a message");
    }
}

#[scenario(
    on(sockets, tls, device, roce_write, roce_send),
    because = "it waits for seconds, so one card will do"
)]
fn idle_and_blocked_connections_use_under_a_hundredth_of_a_core(t: &Target) {
    t.alone(|t| {
        let listener = t.listen();
        let mut idle = t.pair();
        assert_works(&mut idle.0, &mut idle.1);
        let (mut reader, silent) = t.pair();
        let (mut writer, not_reading) = t.pair();
        send_until_full(&mut writer, 2000);
        let share = scope(|scope| {
            scope.spawn(|| assert_ends(reader.recv()));
            scope.spawn(|| while writer.send(&[0; 2000]).is_ok() {});
            scope.spawn(|| listener.accept().unwrap());
            sleep(Duration::from_millis(500));
            // Long enough for a round of liveness probes.
            let before = cpu_time();
            let start = Instant::now();
            sleep(Duration::from_millis(2500));
            let share = (cpu_time() - before).div_duration_f64(start.elapsed());
            drop((
                silent,
                not_reading,
                Connection::connect_with(listener.local_addr(), &t.config()),
            ));
            share
        });
        report(t, format_args!("six ends and a listener use {:.3}% of a core", share * 100.0));
        // A liveness probe is slow under emulation, so on a device each of the three connections
        // gets 1%.
        assert!(share < if t.is_device() { 0.03 } else { 0.01 }, "{share} of a core");
        assert!(reader.stats().sleeps > 0 && writer.stats().sleeps > 0);
    });
}

#[scenario]
fn memory_stays_flat_over_mixed_sizes(t: &Target) {
    t.alone(|t| {
        let (mut a, mut b) = t.pair_with(&t.config().max_in_flight(256 * KIB));
        let tenth = t.scale(if is_full_run() { 1_000_000 } else { 10_000 });
        let mut resident = [0; 10];
        for (round, bytes) in (0..).zip(&mut resident) {
            stream(&mut a, &mut b, tenth, |n| mixed_len(n + round * tenth as u64));
            *bytes = status_bytes("VmRSS");
        }
        report(
            t,
            format_args!(
                "KiB resident over {} messages: {:?}",
                10 * tenth,
                resident.map(|bytes| bytes / KIB)
            ),
        );
        // A rare run of messages of one size may still add a chunk to a pool.
        assert!(resident[9] < resident[2] + 4 * MIB, "{resident:?}");
    });
}

/// The bytes that both ends have locked. On the model that includes their queues.
fn locked(t: &Target) -> usize {
    match t.is_model() {
        true => t.fabric().card(0).pinned_bytes() + t.fabric().card(1).pinned_bytes(),
        false => status_bytes("VmPin"),
    }
}

/// Runs `scenario` alone, with 8 MiB to lock: in all on a device, and for each card on the model.
pub(super) fn with_default_memlock(t: &Target, scenario: fn(&Target)) {
    t.peer().memlock(8 * MIB as u64).alone(scenario);
}

pub(super) fn limit_cards(t: &Target) {
    if t.is_model() {
        for card in 0..2 {
            t.fabric().card(card).limit_locked_memory(8 * MIB);
        }
    }
}

#[scenario(on(rdma), because = "only RDMA locks memory")]
fn ten_default_connections_fit_in_the_default_locked_memory(t: &Target) {
    with_default_memlock(t, |t| {
        limit_cards(t);
        let mut pairs: Vec<_> = (0..10).map(|_| t.pair()).collect();
        for (a, b) in &mut pairs {
            stream(a, b, 20, |_| 1000);
        }
        let each = locked(t) / 20;
        report(t, format_args!("{} KiB locked for each end", each / KIB));
        assert!((pairs[0].0.stats().ring_bytes as usize..=384 * KIB).contains(&each), "{each}");
        for (a, b) in &mut pairs {
            assert_works(a, b);
            stream(a, b, 1, |_| 300 * KIB);
        }
    });
}

#[scenario(on(model), fewer_cards, because = "only the model shows each region")]
fn the_smallest_ring_locks_24_kib_beside_the_queues(t: &Target) {
    let _pair = t.pair_with(&smallest_ring(t));
    let regions = t.fabric().card(0).regions();
    let locked: usize = regions.iter().map(|region| region.length.next_multiple_of(4 * KIB)).sum();
    assert!((8 * KIB..=24 * KIB).contains(&locked), "{regions:?}");
}

#[scenario(on(rdma), because = "only RDMA locks memory")]
fn the_locked_memory_limit_refuses_a_send_and_hands_the_buffer_back(t: &Target) {
    with_default_memlock(t, |t| {
        limit_cards(t);
        let (mut a, mut b) = t.pair();
        assert_works(&mut a, &mut b);
        let words = ["8388608", "ulimit -l"];
        assert_fails(a.send(&vec![0; 9 * MIB]), ErrorKind::LockedMemory, &words);
        // The second length is under the limit, but does not fit beside the rings.
        for len in [9 * MIB, 8 * MIB - KIB] {
            let start = Instant::now();
            let refused = a.send_buf(filled_buf(a.pool(), 1, len)).unwrap_err();
            assert_fails(Err::<(), _>(refused.error().clone()), ErrorKind::LockedMemory, &words);
            assert!(start.elapsed() < Duration::from_secs(9), "it waited out the linger time");
            assert_pattern(&refused.into_inner(), 1, len);
            assert_works(&mut a, &mut b);
        }
        // Together the two messages are over the limit, so the idle chunk of the first must be
        // unregistered.
        stream(&mut a, &mut b, 2, |n| [2 * MIB, 6 * MIB][n as usize] + 1);
    });
}

#[scenario(on(model), because = "it lowers one model card's limit")]
fn the_locked_memory_limit_never_bounds_what_is_received(t: &Target) {
    let (mut a, mut b) = t.pair();
    let card = t.fabric().card(0);
    card.limit_locked_memory(card.pinned_bytes());
    stream(&mut a, &mut b, 6, |n| LARGE << n);
    assert_eq!(b.stats().copies, 6);
}

#[scenario(on(rdma), because = "only RDMA has receiver-not-ready")]
fn a_flood_never_causes_receiver_not_ready_at_a_slow_reader(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|_, mut conn| send_all(&mut conn, 0..1500, mixed_len));
    // The model reports receiver-not-ready as a broken rule. A device only counts it.
    let device = conn.info().rdma.as_ref().unwrap().device.clone();
    let count = || (!t.is_model()).then(|| not_ready_events(&device));
    let before = count();
    for burst in 0..10 {
        sleep(2 * SHORT_WAIT);
        expect_all(&mut conn, burst * 150..(burst + 1) * 150, mixed_len);
    }
    peer.join();
    report(t, format_args!("receiver-not-ready counters: {:?}", count()));
    assert_eq!(count(), before);
    if before.is_some_and(|counters| counters.is_empty()) {
        not_run("the device has no receiver-not-ready counters");
    }
}

fn not_ready_events(device: &str) -> Vec<u64> {
    let folder = format!("/sys/class/infiniband/{device}/ports/1/hw_counters");
    let names = ["rcvd_rnr_err", "send_rnr_err", "out_of_buffer", "rnr_nak_retry_err"];
    let read = |name| std::fs::read_to_string(format!("{folder}/{name}")).ok()?.trim().parse().ok();
    names.into_iter().filter_map(read).collect()
}

#[scenario(on(shm), because = "only there does the peer read from our cache")]
fn big_messages_after_a_burst_reuse_a_few_buffers(t: &Target) {
    let (mut a, mut b) = t.pair();
    // A reader that is elsewhere still gets all of `max_in_flight`.
    send_all(&mut a, 0..16, |_| MIB);
    expect_all(&mut b, 0..16, |_| MIB);
    let mut addresses = std::collections::HashSet::new();
    for _ in 0..32 {
        let slot = a.reserve(MIB).unwrap();
        addresses.insert(slot.as_ptr());
        slot.send().unwrap();
        assert_eq!(unwrap_message(b.recv_ref()).len(), MIB);
    }
    assert!(addresses.len() <= 3, "{} buffers", addresses.len());
}

#[scenario(fewer_cards)]
fn the_spin_time_decides_whether_a_late_message_needs_a_wake_up(t: &Target) {
    let sleeps_with = |config: &ringway::Config| {
        let (mut a, mut b) = t.pair_with(config);
        let send_late = || {
            sleep(SHORT_WAIT);
            a.send(&pattern(0, 8)).unwrap();
        };
        run_both(send_late, || expect(&mut b, 0, 8));
        b.stats().sleeps
    };
    // A waiter also sleeps if other programs want its core, and need not if the message is there first.
    eventually("a wait sleeps", || sleeps_with(&t.config()) > 0);
    eventually("a wait only spins", || sleeps_with(&t.config().spin_time(Duration::MAX)) == 0);
}
