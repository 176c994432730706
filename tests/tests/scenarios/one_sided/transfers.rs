//! Reads and writes move the right bytes, whatever their shapes, memory and number.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::ptr::NonNull;

use ringway::ErrorKind;
use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, pattern, scenario, seed};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::support::*;

/// Does to vectors what a transfer does to regions.
fn copy(from: &[u8], source: &Layout, to: &mut [u8], destination: &Layout) {
    for (from_offset, to_offset) in source.iter().flatten().zip(destination.iter().flatten()) {
        to[to_offset] = from[from_offset];
    }
}

/// A layout of `pages * size` bytes that names no byte twice, in a region of `64 * size` bytes.
fn random_layout(random: &mut fastrand::Rng, size: usize, pages: usize) -> Layout {
    let first = random.usize(..=64 - pages);
    match random.u8(..4) {
        0 => Layout::pages(size, &random_pages(random, pages, 64)),
        1 => Layout::pages(size, &Vec::from_iter(first..first + pages)),
        2 => Layout::from(first * size..(first + pages) * size),
        _ => {
            let mut ranges: Vec<Range<usize>> = Vec::new();
            for page in random_pages(random, pages, 64) {
                let cut = page * size + random.usize(..=size);
                ranges.extend([page * size..cut, cut..(page + 1) * size]);
            }
            random.shuffle(&mut ranges[..pages]);
            Layout::ranges(&ranges)
        }
    }
}

#[scenario]
fn transfers_of_any_shapes_move_exactly_their_bytes_in_both_directions(t: &Target) {
    let mut random = fastrand::Rng::with_seed(seed());
    let (a, b) = endpoints(t);
    for memory in Memory::BOTH {
        for size in [1, 1000, PAGE] {
            let len = 64 * size;
            let regions = [memory.region(1, len), Memory::BOTH[random.usize(..2)].region(2, len)];
            let mut expected = [pattern(1, len), pattern(2, len)];
            let (grant_of_a, remote_at_b) = grant_all(&a, &b, &regions[0], widest_access(t));
            let (grant_of_b, remote_at_a) = grant_all(&b, &a, &regions[1], widest_access(t));
            for _ in 0..t.scale(200) {
                let pages = random.usize(..=64);
                let [there, here] = [(); 2].map(|()| random_layout(&mut random, size, pages));
                let [of_a, of_b] = &mut expected;
                let (endpoint, remote, region, ours, theirs) = if random.bool() {
                    (&a, &remote_at_a, &regions[0], of_a, of_b)
                } else {
                    (&b, &remote_at_b, &regions[1], of_b, of_a)
                };
                let transfer = if remote.access() == Access::ReadWrite && random.bool() {
                    copy(ours, &here, theirs, &there);
                    endpoint.write(remote, &there, region, &here)
                } else {
                    copy(theirs, &there, ours, &here);
                    endpoint.read(remote, &there, region, &here)
                };
                transfer.unwrap().wait_timeout(HANG_TIMEOUT).unwrap();
                assert!(regions.each_ref().map(contents) == expected, "{there:?} and {here:?}");
            }
            grant_of_a.revoke().unwrap();
            grant_of_b.revoke().unwrap();
        }
    }
}

#[scenario]
fn many_transfers_are_in_flight_at_once_both_ways(t: &Target) {
    const SIZE: usize = 256;
    // More than an endpoint has in flight, except on the slow device.
    let count = if t.is_device() { 300 } else { 3000 };
    for memory in Memory::BOTH {
        let (a, b) = endpoints(t);
        let arena = memory.region(1, count * SIZE);
        let (_of_a, at_b) = grant_all(&a, &b, &arena, Access::Read);
        let (_of_b, at_a) = grant_all(&b, &a, &arena, Access::Read);
        let targets = [(); 2].map(|()| Region::new(count * SIZE).unwrap());
        let mut transfers = Vec::new();
        for page in (0..count).map(|page| Layout::pages(SIZE, &[page])) {
            transfers.push(a.read(&at_a, &page, &targets[0], &page).unwrap());
            transfers.push(b.read(&at_b, &page, &targets[1], &page).unwrap());
        }
        for transfer in transfers.iter().rev() {
            transfer.wait_timeout(HANG_TIMEOUT).unwrap();
        }
        for target in &targets {
            assert_pattern(&target.lock(..).unwrap(), 1, count * SIZE);
        }
    }
}

#[scenario(fewer_cards)]
fn large_transfers_cross_each_other_with_no_further_call(t: &Target) {
    let len = if t.is_rdma() { 9 << 20 } else { 40 << 20 };
    for memory in Memory::BOTH {
        let (a, b) = endpoints_with(t, &t.config().ring_size(4096));
        let arenas = [memory.region(1, len), memory.region(2, len)];
        let targets = [(); 2].map(|()| Region::new(len).unwrap());
        let (_of_a, at_b) = grant_all(&a, &b, &arenas[0], Access::Read);
        let (_of_b, at_a) = grant_all(&b, &a, &arenas[1], Access::Read);
        let all = Layout::from(0..len);
        drop(a.try_read(&at_a, &all, &targets[1], &all).unwrap());
        drop(b.try_read(&at_b, &all, &targets[0], &all).unwrap());
        for (seed, target) in (1..).zip(&targets) {
            wait_until_free(target);
            assert_pattern(&target.lock(..).unwrap(), seed, len);
        }
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_hundred_thousand_small_pages_move_in_one_call(t: &Target) {
    const SIZE: usize = 1024;
    let count = if t.is_device() && !ringway_tests::is_full_run() { 5000 } else { 100_000 };
    let mut random = fastrand::Rng::with_seed(seed());
    let (owner, peer) = endpoints(t);
    let (arena, mine) = (region(1, count * SIZE), Region::new(count * SIZE).unwrap());
    let (_grant, remote) = grant_all(&owner, &peer, &arena, widest_access(t));
    let pages = Layout::pages(SIZE, &random_pages(&mut random, count, count));
    peer.read(&remote, &pages, &mine, &pages).unwrap().wait().unwrap();
    assert_pattern(&mine.lock(..).unwrap(), 1, count * SIZE);
    if remote.access() == Access::ReadWrite {
        ringway_tests::fill(&mut mine.lock(..).unwrap(), 2);
        peer.write(&remote, &pages, &mine, &pages).unwrap().wait().unwrap();
        assert_pattern(&contents(&arena), 2, count * SIZE);
    }
}

#[scenario]
fn a_grant_by_pages_tells_its_pages_and_allows_only_them(t: &Target) {
    let (owner, peer) = endpoints(t);
    let (arena, mine) = (region(1, 16 * PAGE), Region::new(3 * PAGE).unwrap());
    let pages = Layout::pages(PAGE, &[9, 2, 3]);
    let _grant = owner.grant("request", &arena, &pages, Access::Read).unwrap();
    assert!(is_held(&arena, 3 * PAGE..3 * PAGE + 1));
    assert!(!is_held(&arena, 4 * PAGE..9 * PAGE));

    let remote = peer.remote_timeout("request", HANG_TIMEOUT).unwrap();
    assert!(remote.layout().iter().eq(pages.iter()));
    peer.read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap().wait().unwrap();
    let mut expected = vec![0; 3 * PAGE];
    copy(&contents(&arena), &pages, &mut expected, &whole(&mine));
    assert!(contents(&mine) == expected);

    let read = |there: Range<usize>| {
        let here = Layout::from(0..there.len());
        peer.read(&remote, &there.into(), &mine, &here)?.wait()
    };
    read(3 * PAGE - 1..3 * PAGE + 1).unwrap();
    for outside in
        [0..1, 2 * PAGE - 1..2 * PAGE + 1, 4 * PAGE - 1..4 * PAGE + 1, 10 * PAGE..11 * PAGE]
    {
        assert_fails(read(outside), ErrorKind::InvalidInput, &["outside the grant"]);
    }
}

/// Unmaps a mapping, given by its address and its length.
struct Unmap(usize, usize);

impl Drop for Unmap {
    fn drop(&mut self) {
        // SAFETY: the region that used the mapping is gone.
        unsafe { munmap(std::ptr::with_exposed_provenance_mut(self.0), self.1) }.unwrap();
    }
}

/// A region of a read-only mapping of a file with the pattern of `seed`.
fn mapped_file(seed: u64, len: usize) -> Region {
    let mut file =
        File::from(rustix::fs::memfd_create("weights", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all(&pattern(seed, len)).unwrap();
    // SAFETY: it makes a new mapping, whose file nobody else has. `Unmap` owns the mapping.
    unsafe {
        let start =
            mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0).unwrap();
        let memory = NonNull::slice_from_raw_parts(NonNull::new(start.cast()).unwrap(), len);
        Region::register_read_only(memory, Unmap(start.expose_provenance(), len))
    }
}

#[scenario]
fn a_read_only_mapping_of_a_file_can_be_granted_and_written_from_but_never_written(t: &Target) {
    const LEN: usize = 10 * PAGE;
    let (owner, peer) = endpoints(t);
    let (weights, mine) = (mapped_file(1, LEN), Region::new(LEN).unwrap());
    let all = whole(&mine);
    let (_grant, remote) = grant_all(&owner, &peer, &weights, Access::Read);
    peer.read(&remote, &all, &mine, &all).unwrap().wait().unwrap();
    assert_pattern(&mine.lock(..).unwrap(), 1, LEN);
    assert_pattern(&weights.lock_shared(..).unwrap(), 1, LEN);

    let denied = ErrorKind::PermissionDenied;
    assert_fails(weights.lock(0..1), denied, &["read-only"]);
    assert_fails(weights.write_at(0, b"x"), denied, &["read-only"]);
    assert_fails(peer.read(&remote, &all, &weights, &all), denied, &["read-only"]);
    assert_fails(owner.grant("other", &weights, &all, Access::ReadWrite), denied, &[]);
    if widest_access(t) == Access::ReadWrite {
        let (_grant, remote) = grant_all(&peer, &owner, &mine, Access::ReadWrite);
        owner.write(&remote, &all, &mapped_file(2, LEN), &all).unwrap().wait().unwrap();
        assert_pattern(&contents(&mine), 2, LEN);
    }
}

#[scenario(
    on(shm, device),
    because = "a peer on the model is no process, and on TCP the owner serves"
)]
fn no_thread_of_the_owner_runs_for_a_transfer(t: &Target) {
    let (conn, owner) = t.peer().connect(|t, conn| {
        let endpoint = Endpoint::new(conn).unwrap();
        let arena = region(1, 8 * PAGE);
        let _grant = endpoint.grant("all", &arena, whole(&arena), widest_access(t)).unwrap();
        assert_eq!(endpoint.recv_notice().unwrap(), None);
    });
    let endpoint = Endpoint::new(conn).unwrap();
    let remote = endpoint.remote_timeout("all", HANG_TIMEOUT).unwrap();
    owner.stop();
    let (mine, all) = (region(2, 8 * PAGE), remote.layout());
    let mut expected = 1;
    if remote.access() == Access::ReadWrite {
        expected = 3;
        endpoint
            .write(&remote, all, &region(3, 8 * PAGE), all)
            .unwrap()
            .wait_timeout(HANG_TIMEOUT)
            .unwrap();
    }
    endpoint.read(&remote, all, &mine, all).unwrap().wait_timeout(HANG_TIMEOUT).unwrap();
    assert_pattern(&mine.lock(..).unwrap(), expected, 8 * PAGE);
    owner.resume();
    endpoint.close().unwrap();
    owner.join();
}

#[scenario]
fn an_end_may_become_an_endpoint_long_after_its_peer_and_after_messages(t: &Target) {
    use ringway::{Interest, Pollable};
    let (mut a, mut b) = t.pair();
    a.send(b"small").unwrap();
    a.send(&pattern(7, 100_000)).unwrap();
    let owner = Endpoint::new(a).unwrap();
    let (arena, mine) = (region(1, PAGE), Region::new(PAGE).unwrap());
    let _grant = owner.grant("all", &arena, 0..PAGE, Access::Read).unwrap();
    owner.notify(b"early").unwrap();

    // Arming reads ahead, on shared memory as far as the owner's first file descriptor.
    b.arm(Interest::READABLE).unwrap();
    assert_eq!(&b.recv().unwrap().unwrap()[..], b"small");
    assert_pattern(&b.recv().unwrap().unwrap(), 7, 100_000);
    assert!(b.peek().unwrap().is_some());
    let peer = Endpoint::new(b).unwrap();
    assert_eq!(next_notice(&peer), b"early");
    let remote = peer.try_remote("all").unwrap().expect("it was granted before the notice");
    peer.read(&remote, remote.layout(), &mine, &whole(&mine)).unwrap().wait().unwrap();
    assert_pattern(&mine.lock(..).unwrap(), 1, PAGE);
}
