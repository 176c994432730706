//! One of the two cables is cut, and mended.

use std::process::Command;
use std::time::Instant;

use ringway_tests::traffic::Sizes;
use ringway_tests::{HANG_TIMEOUT, Target, scenario};

use crate::echo_server::EchoServer;
use crate::end::{End, exchange};
use crate::host::Host;
use crate::route::{Cable, Side};
use crate::silence::Watchers;

fn run(command: &str) {
    let words = Vec::from_iter(command.split(' '));
    assert!(Command::new(words[0]).args(&words[1..]).status().unwrap().success(), "{command}");
}

/// Drops this percentage of what this host sends on [`Cable::Second`]. Taking the link down would break
/// the connection manager on its device for good.
fn lose(percent: u8) {
    run(&format!("tc qdisc change dev eth1 root netem limit 100000 loss {percent}%"));
}

/// Mends the cable for later tests, also if this one fails.
struct MendOnDrop;

impl Drop for MendOnDrop {
    fn drop(&mut self) {
        lose(0);
    }
}

#[scenario(on(device), one_device_mode, because = "it needs two hosts")]
fn both_ends_lose_its_connections_and_keep_the_other_cables(t: &Target) {
    let _mend = MendOnDrop;
    t.alone(|_| {
        let host = Host::join();
        let server = EchoServer::start(&host);
        let connect_all = |cable: Cable| {
            cable.routes().map(|route| End::connect(&host, route, Side::A, Sizes::Mixed))
        };
        let mut idle = connect_all(Cable::First);
        let mut busy = connect_all(Cable::First);
        let routes = Cable::First.routes();
        let mut clients =
            Vec::from_iter(routes.iter().filter_map(|&route| server.connect(route, Sizes::Mixed)));
        let watchers = Watchers::start(&host, Cable::Second, &server);

        watchers.assert_none_lost(&server);
        host.meet("cut the cable");
        lose(100);
        // The other cable stays busy until both hosts have noticed.
        let mut rounds = 0;
        let start = Instant::now();
        loop {
            exchange(busy.iter_mut().chain(&mut clients), 1);
            rounds += 1;
            let is_over = watchers.have_ended() || start.elapsed() > HANG_TIMEOUT;
            if host.swap(is_over) == "true" && is_over {
                break;
            }
        }
        watchers.assert_all_lost(&server);
        host.meet("both hosts have noticed");

        lose(0);
        host.meet("the cable is mended");
        // An ARP lookup whose last request was lost would still fail, and a new connection with it.
        run("ip neighbour flush dev eth1 nud all");
        host.meet("no lookup is left");
        let mut fresh = connect_all(Cable::Second);
        exchange(idle.iter_mut().chain(&mut busy).chain(&mut clients).chain(&mut fresh), 5);
        [idle, busy, fresh].into_iter().flatten().for_each(End::close);
        server.close(clients, routes.len(), rounds + 5);
    });
}
