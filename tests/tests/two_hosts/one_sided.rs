//! One-sided access in both directions at once.

use ringway::RdmaMode;
use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, fill, scenario};

use crate::host::Host;
use crate::route::{Cable, Side};

const PAGE: usize = 4096;
const PAGES: usize = 200;
const LEN: usize = PAGES * PAGE;

#[scenario(on(device), one_device_mode, because = "it needs two hosts")]
fn each_host_reads_and_writes_the_others_pages_under_an_ordinary_users_limits(t: &Target) {
    t.peer().memlock(8 << 20).nofile(1024).alone(|_| {
        let host = Host::join();
        let (our_seed, their_seed) = if host.side == Side::A { (1, 2) } else { (2, 1) };
        let pages = Layout::pages(PAGE, &Vec::from_iter((0..PAGES).rev()));
        for route in Cable::First.routes() {
            let endpoint = Endpoint::new(host.connect(route, Side::A)).unwrap();
            let mode = endpoint.info().rdma.as_ref().map(|rdma| rdma.mode);
            let is_writable = mode != Some(RdmaMode::SendReceive);
            let access = if is_writable { Access::ReadWrite } else { Access::Read };
            let (arena, mine) = (Region::new(LEN).unwrap(), Region::new(LEN).unwrap());
            fill(&mut arena.lock(..).unwrap(), our_seed);
            let grant = endpoint.grant("arena", &arena, 0..LEN, access).unwrap();

            let remote = endpoint.remote_timeout("arena", HANG_TIMEOUT).unwrap();
            endpoint.read(&remote, &pages, &mine, &pages).unwrap().wait().unwrap();
            assert_pattern(&mine.lock(..).unwrap(), their_seed, LEN);
            if is_writable {
                fill(&mut mine.lock(..).unwrap(), 3);
                drop(endpoint.write(&remote, &pages, &mine, &pages).unwrap());
            }
            endpoint.notify(b"done").unwrap();

            assert_eq!(endpoint.recv_notice_timeout(HANG_TIMEOUT).unwrap().unwrap(), b"done");
            grant.revoke_timeout(HANG_TIMEOUT).unwrap();
            assert_pattern(&arena.lock(..).unwrap(), if is_writable { 3 } else { our_seed }, LEN);
            endpoint.close().unwrap();
        }
    });
}
