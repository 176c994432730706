//! Abandons one-sided transfers at random points, and reuses their pages as soon as `lock` allows it.

use std::time::{Duration, Instant};

use ringway::ErrorKind;
use ringway::rma::{Access, Endpoint, Guard, Layout, Region};

use crate::{HANG_TIMEOUT, seed};

const PAGE: usize = 4096;
/// More than two chains of work requests.
const PAGES: usize = 200;
const LEN: usize = PAGES * PAGE;
const DATA: u8 = 0x11;
const MARKER: u8 = 0xee;

/// Fails if a marker that is written under a guard ever changes, or reaches the peer. `make_arena` makes the
/// owner's region of a given length, which is granted with `access`.
pub fn abandon_transfers(
    (owner, peer): (Endpoint, Endpoint),
    make_arena: impl FnOnce(usize) -> Region,
    access: Access,
    rounds: usize,
) {
    let mut random = fastrand::Rng::with_seed(seed());
    let arena = make_arena(LEN);
    arena.lock(..).unwrap().fill(DATA);
    let _grant = owner.grant("arena", &arena, 0..LEN, access).unwrap();
    let remote = peer.remote_timeout("arena", HANG_TIMEOUT).unwrap();
    let mine = Region::new(LEN).unwrap();
    let mut pages = Vec::from_iter(0..PAGES);
    let mut copy = vec![0; LEN];
    for round in 0..rounds {
        random.shuffle(&mut pages);
        let layout = Layout::pages(PAGE, &pages[..random.usize(1..=PAGES)]);
        mine.lock(..).unwrap().fill(DATA);
        let transfer = if access == Access::ReadWrite && random.bool() {
            peer.try_write(&remote, &layout, &mine, &layout).unwrap()
        } else {
            peer.try_read(&remote, &layout, &mine, &layout).unwrap()
        };
        match random.u8(..3) {
            0 => _ = transfer.wait_timeout(Duration::from_micros(random.u64(..200))),
            1 => _ = transfer.try_wait().unwrap(),
            _ => {}
        }
        drop(transfer);

        let mut guard = lock_at_once(&mine);
        guard.fill(MARKER);
        // Once this has arrived, the transfer has done all that it will.
        peer.notify(b"").unwrap();
        owner.recv_notice_timeout(HANG_TIMEOUT).unwrap();
        assert!(guard.iter().all(|&byte| byte == MARKER), "round {round} has changed the marker");
        arena.read_at(0, &mut copy).unwrap();
        assert!(!copy.contains(&MARKER), "round {round} has sent the marker");
    }
}

fn lock_at_once(region: &Region) -> Guard {
    let start = Instant::now();
    loop {
        match region.lock(..) {
            Ok(guard) => return guard,
            Err(error) => assert_eq!(error.kind(), ErrorKind::InUse),
        }
        assert!(start.elapsed() < HANG_TIMEOUT, "the transfer never ends");
        std::thread::yield_now();
    }
}
