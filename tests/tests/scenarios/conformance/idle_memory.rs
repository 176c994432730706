//! Memory that goes back to the system, and the system's limits on it.

use std::thread::sleep;
use std::time::Duration;

use ringway::{Config, Connection, ErrorKind, Pool};
use ringway_tests::limits::SoftLimit;
use ringway_tests::*;
use rustix::process::Resource;

use super::support::*;

const IDLE: Duration = Duration::from_millis(100);

fn short_idle_timeout(t: &Target) -> Config {
    t.config().pool_idle_timeout(Some(IDLE))
}

fn reserved(end: &Connection) -> usize {
    end.pool().stats().reserved_bytes as usize
}

/// The bytes of shared memory that this process has mapped, rings included.
fn mapped() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let len = |line: &str| {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
    };
    maps.lines().filter(|line| line.contains("memfd:ringway")).map(len).sum()
}

#[scenario(fewer_cards)]
fn idle_memory_goes_back_at_both_ends_with_no_call(t: &Target) {
    t.alone(|t| {
        let (mut a, mut b) = t.pair_with(&short_idle_timeout(t));
        let rings = mapped();
        for _ in 0..2 {
            stream(&mut a, &mut b, 4, |n| (n as usize + 1) * MIB);
            eventually("the mappings are gone", || mapped() == rings);
            eventually("both pools are empty", || reserved(&a) + reserved(&b) == 0);
        }
        assert_works(&mut a, &mut b);
    });
}

#[scenario(fewer_cards)]
fn a_trickle_does_not_keep_the_memory_of_a_burst(t: &Target) {
    let (mut a, mut b) = t.pair_with(&short_idle_timeout(t));
    let burst: Vec<_> = (0..1000).map(|_| a.pool().alloc(LARGE).unwrap()).collect();
    assert!(reserved(&a) > 32 * MIB);
    drop(burst);
    // One message is always in flight, so the chunk that holds it is never idle.
    a.send(&pattern(0, LARGE)).unwrap();
    let mut number = 0;
    eventually("the pool has shrunk", || {
        a.send(&pattern(number + 1, LARGE)).unwrap();
        expect(&mut b, number, LARGE);
        number += 1;
        reserved(&a) <= 2 * MIB
    });
}

#[scenario(fewer_cards)]
fn idle_memory_is_kept_when_there_is_no_idle_timeout(t: &Target) {
    let shared = Pool::new();
    shared.set_idle_timeout(Some(IDLE));
    let (mut a, mut b) = t.pair_of(&t.config().pool_idle_timeout(None), &t.config().pool(&shared));
    assert_works(&mut a, &mut b);
    let kept = reserved(&a);
    eventually("the other pool is empty", || reserved(&b) == 0);
    assert!(kept > 0 && reserved(&a) == kept);

    shared.set_idle_timeout(None);
    assert_works(&mut a, &mut b);
    sleep(4 * IDLE);
    assert!(reserved(&b) > 0);
}

#[scenario(on(shm), because = "only shared memory maps the peer's pool")]
fn a_receiver_unmaps_what_its_sender_has_freed(t: &Target) {
    t.alone(|t| {
        const LIMIT: usize = 16 * MIB;
        let (mut a, mut b) = t.pair_with(&t.config().pool_limit(LIMIT).pool_idle_timeout(None));
        let rings = mapped();
        for (n, len) in (0..).zip([1, 1, 1, 3, 2, 5, 7, 4, 9, 2, 12, 6].map(|len| len * MIB)) {
            a.send(&pattern(n, len)).unwrap();
            expect(&mut b, n, len);
            // Both ends are in this process, and each maps the pool.
            assert!(mapped() <= rings + 2 * LIMIT, "{} mapped", mapped());
        }
        a.pool().trim();
        eventually("the mappings are gone", || mapped() == rings);
        assert_works(&mut a, &mut b);
    });
}

#[scenario(on(shm), because = "only shared memory maps the peer's pool")]
fn trimming_at_both_ends_unmaps_at_once(t: &Target) {
    t.alone(|t| {
        let (mut a, mut b) = t.pair();
        let rings = mapped();
        // Once a second the pool's thread unmaps too. A trim may find it half-way, so one round may
        // fail.
        let mut rounds_unmapped = 0;
        for number in 0..4 {
            a.send(&pattern(number, MIB)).unwrap();
            expect(&mut b, number, MIB);
            a.pool().trim();
            b.pool().trim();
            rounds_unmapped += usize::from(mapped() == rings);
        }
        assert!(rounds_unmapped >= 3);
    });
}

#[scenario(fewer_cards)]
fn rising_sizes_leave_no_chunks_behind(t: &Target) {
    let (mut a, mut b) = t.pair();
    for (n, len) in (0..).zip([2, 3, 4, 6].map(|len| len * MIB)) {
        run_both(|| a.send(&pattern(n, len)).unwrap(), || expect(&mut b, n, len));
        eventually("the buffer is back", || a.pool().stats().used_bytes == 0);
        assert!(reserved(&a) <= len && reserved(&b) <= len, "{} for {len}", reserved(&a));
    }
}

#[scenario(on(shm), because = "it makes no connection")]
fn a_small_buffer_does_not_keep_a_large_one_from_a_small_pool(_: &Target) {
    let pool = Pool::with_limit(8 * MIB);
    drop(pool.alloc(5 * MIB).unwrap());
    let _small = pool.alloc(KIB).unwrap();
    drop(pool.alloc(5 * MIB).unwrap());
    drop(pool.alloc(7 * MIB).unwrap());
}

#[scenario(on(shm), because = "it makes no connection")]
fn a_task_gets_memory_from_a_chunk_that_was_about_to_be_freed(_: &Target) {
    let pool = Pool::with_limit(64 * MIB);
    drop(pool.alloc(64 * MIB).unwrap());
    let half = pool.alloc(32 * MIB).unwrap();
    let _small = pool.alloc(MIB).unwrap();
    drop(half);
    pool.set_idle_timeout(Some(IDLE));
    sleep(4 * IDLE);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(runtime.block_on(ringway::tokio::alloc(&pool, 4 * MIB)).unwrap().len(), 4 * MIB);
}

#[scenario(on(sockets), because = "all back ends share this code")]
fn idle_memory_goes_back_at_once_when_the_system_refuses_more(t: &Target) {
    t.peer().one_heap().alone(|t| {
        let (mut a, mut b) = t.pair();
        assert_works(&mut a, &mut b);
        let idle = Pool::new();
        let message = pattern(1, 24 * MIB);
        drop(idle.alloc(128 * MIB).unwrap());
        let _limit = SoftLimit::address_space(8 * MIB);
        a.send(&message).unwrap();
        expect(&mut b, 1, message.len());
        assert_eq!(idle.stats().reserved_bytes, 0);

        let words = ["ulimit -v", "vm.max_map_count"];
        assert_fails(a.reserve(512 * MIB), ErrorKind::ResourceLimit, &words);
        assert_works(&mut a, &mut b);
    });
}

#[scenario(on(shm), because = "only shared memory maps the peer's pool")]
fn a_message_that_cannot_be_mapped_waits_until_it_can(t: &Target) {
    t.peer().one_heap().alone(|t| {
        let (mut a, mut b) = t.pair();
        assert_works(&mut a, &mut b);
        send_all(&mut a, 0..2, |n| [12 * MIB, 3 * MIB][n as usize]);
        let limit = SoftLimit::address_space(MIB);
        for _ in 0..3 {
            assert_fails(b.recv(), ErrorKind::ResourceLimit, &["ulimit -v", "vm.max_map_count"]);
        }
        drop(limit);
        expect_all(&mut b, 0..2, |n| [12 * MIB, 3 * MIB][n as usize]);
        assert_works(&mut a, &mut b);
    });
}

#[scenario(on(shm), because = "only shared memory lies in files")]
fn the_limit_on_file_size_fails_a_send_and_is_named(t: &Target) {
    t.alone(|t| {
        let _limit = SoftLimit::new(Resource::Fsize, MIB);
        let (mut a, mut b) = t.pair();
        assert_fails(a.send(&vec![0; 2 * MIB]), ErrorKind::ResourceLimit, &["ulimit -f"]);
        // The pool would like to grow by more than the limit here.
        send_all(&mut a, 0..6, |_| 700 * KIB);
        expect_all(&mut b, 0..6, |_| 700 * KIB);
        let large_ring = Connection::pair_with(&t.address, &t.config().ring_size(2 * MIB));
        assert_fails(large_ring, ErrorKind::ResourceLimit, &["ulimit -f"]);
    });
}

#[scenario(on(rdma), fewer_cards, because = "only RDMA locks memory")]
fn a_buffer_is_sent_from_a_chunk_that_is_too_large_to_lock(t: &Target) {
    super::costs::with_default_memlock(t, |t| {
        super::costs::limit_cards(t);
        let (mut a, mut b) = t.pair();
        let mut bufs: Vec<_> = (0..2048).map(|_| a.pool().alloc(32 * KIB).unwrap()).collect();
        // The buffers lie so far apart that earlier parts of the chunk must be unregistered to make
        // room for later ones.
        for number in 0..16 {
            let mut buf = bufs.swap_remove(2000 - 100 * number as usize);
            fill(&mut buf, number);
            a.send_buf(buf).unwrap();
            expect(&mut b, number, 32 * KIB);
        }
        assert_eq!(a.stats().copies, 0);
    });
}
