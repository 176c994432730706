//! One-sided transfers over links that are slow, lossy or cut.

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::{Config, ErrorKind, RdmaMode};
use ringway_tests::abandon::abandon_transfers;
use ringway_tests::{
    HANG_TIMEOUT, Target, assert_fails, assert_pattern, fill, is_full_run, scenario,
};

use crate::LIVENESS;
use crate::network::DevicePair;

fn endpoints(devices: &DevicePair, config: &Config) -> (Endpoint, Endpoint) {
    let (client, server) = devices.pair(config);
    (Endpoint::new(server).unwrap(), Endpoint::new(client).unwrap())
}

#[scenario(on(device), because = "it breaks Soft-RoCE links")]
fn abandoned_transfers_on_a_delayed_link_never_touch_reused_pages(t: &Target) {
    let devices = DevicePair::new();
    devices.impair("delay 2ms limit 10000");
    let access =
        if t.mode() == Some(RdmaMode::SendReceive) { Access::Read } else { Access::ReadWrite };
    let rounds = if is_full_run() { 1000 } else { 20 };
    abandon_transfers(
        endpoints(&devices, &t.config()),
        |len| Region::new(len).unwrap(),
        access,
        rounds,
    );
}

#[scenario(on(device), one_device_mode, because = "it breaks Soft-RoCE links")]
fn a_read_over_a_lossy_link_is_whole_and_one_over_a_cut_link_fails(t: &Target) {
    const PAGE: usize = 16 << 10;
    const LEN: usize = 32 * PAGE;
    let devices = DevicePair::new();
    let (owner, peer) = endpoints(&devices, &t.config().liveness(LIVENESS));
    let (arena, mine) = (Region::new(LEN).unwrap(), Region::new(LEN).unwrap());
    fill(&mut arena.lock(..).unwrap(), 1);
    let grant = owner.grant("all", &arena, 0..LEN, Access::Read).unwrap();
    let remote = peer.remote_timeout("all", HANG_TIMEOUT).unwrap();
    let pages = Layout::pages(PAGE, &Vec::from_iter((0..32).rev()));
    let read = || {
        mine.lock(..).unwrap().fill(0);
        peer.read(&remote, &pages, &mine, &pages)?.wait_timeout(HANG_TIMEOUT)
    };

    devices.lose(1);
    for _ in 0..if is_full_run() { 500 } else { 10 } {
        read().unwrap();
        assert_pattern(&mine.lock(..).unwrap(), 1, LEN);
    }
    devices.lose(100);
    assert_fails(read(), ErrorKind::PeerLost, &[]);
    grant.revoke_timeout(HANG_TIMEOUT).unwrap();
    drop((arena.lock(..).unwrap(), mine.lock(..).unwrap()));
}
