//! One reactor with connections on both devices. A host has one processor, so they share a core.

use ringway_tests::traffic::Sizes;
use ringway_tests::{Target, scenario};

use crate::echo_server::EchoServer;
use crate::end::exchange;
use crate::host::Host;
use crate::route::Route;

#[scenario(on(device), one_device_mode, because = "it needs two hosts")]
fn one_reactor_serves_both_devices_at_once(t: &Target) {
    const ROUNDS: u64 = 3;
    const MESSAGES_PER_ROUND: u64 = 10;
    t.alone(|_| {
        let host = Host::join();
        let server = EchoServer::start(&host);
        let routes = Route::all().repeat(2);
        let connect = |&route| server.connect(route, Sizes::Mixed);
        let mut clients = Vec::from_iter(routes.iter().filter_map(connect));
        // A round ends only when every client has been served.
        for _ in 0..ROUNDS {
            exchange(&mut clients, MESSAGES_PER_ROUND);
        }
        // One client at a time, so that no other's traffic wakes the reactor for it.
        for client in &mut clients {
            exchange([client], 1);
        }
        server.close(clients, routes.len(), ROUNDS * MESSAGES_PER_ROUND + 1);
    });
}
