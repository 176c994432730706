//! Messages of mixed sizes in both directions, on blocking connections.

use ringway_tests::traffic::Sizes;
use ringway_tests::{Target, scenario};

use crate::end::{End, exchange};
use crate::host::Host;
use crate::route::{Cable, Route, Side};

#[scenario(on(device), one_device_mode, because = "it needs two hosts")]
fn each_transport_delivers_both_ways_under_an_ordinary_users_limits(t: &Target) {
    t.peer().memlock(8 << 20).nofile(1024).alone(|_| {
        let host = Host::join();
        assert!(!rustix::process::geteuid().is_root());
        for route in Cable::First.routes() {
            for (server, sizes, count) in
                [(Side::A, Sizes::Mixed, 100), (Side::B, Sizes::MostlySmall, 2000)]
            {
                let mut end = End::connect(&host, route, server, sizes);
                exchange([&mut end], count);
                end.close();
            }
        }
    });
}

#[scenario(on(device), one_device_mode, because = "it needs two hosts")]
fn both_devices_deliver_at_once(t: &Target) {
    t.alone(|_| {
        let host = Host::join();
        let connect = |route| End::connect(&host, route, Side::A, Sizes::Mixed);
        let mut ends = Vec::from_iter(Route::all().into_iter().map(connect));
        exchange(&mut ends, 40);
        ends.into_iter().for_each(End::close);
    });
}
