//! Host B loses power. A boot has room for one such test, so add to this one.

use std::sync::Mutex;
use std::thread;

use ringway_rpc::{ErrorKind, Request, Responder, Router};
use ringway_tests::{Target, eventually, scenario};

use crate::echo_server::EchoServer;
use crate::host::Host;
use crate::route::{Cable, Side};
use crate::rpc;
use crate::silence::Watchers;

/// A method that is never answered.
const HOLD: u16 = 1;

#[scenario(on(device), one_device_mode, because = "it needs two hosts")]
fn idle_and_busy_connections_and_open_calls_lose_their_peer(t: &Target) {
    static HELD: Mutex<Vec<Responder>> = Mutex::new(Vec::new());
    t.alone(|_| {
        let host = Host::join();
        let mut rpc_ends = Cable::Second.routes().map(|route| {
            let router = Router::new().raw(HOLD, |_, answer| {
                HELD.lock().unwrap().push(answer.defer());
                Ok(())
            });
            rpc::connect(&host, route, Side::B, router)
        });
        let clients = rpc_ends.iter_mut().filter_map(|(_, client)| client.as_mut());
        let calls = Vec::from_iter(
            clients.map(|client| (client.start(Request::new(HOLD, &b""[..])), client)),
        );
        if host.side == Side::B {
            eventually("each call has arrived", || HELD.lock().unwrap().len() == 3);
        }
        let server = EchoServer::start(&host);
        let watchers = Watchers::start(&host, Cable::First, &server);

        watchers.assert_none_lost(&server);
        host.power_off_b();
        thread::scope(|scope| {
            for (call, client) in calls {
                scope.spawn(move || {
                    let error = client.wait(call).unwrap_err();
                    let kinds = (error.kind(), error.transport().map(ringway::Error::kind));
                    assert_eq!(kinds, (ErrorKind::Transport, Some(ringway::ErrorKind::PeerLost)));
                });
            }
            watchers.assert_all_lost(&server);
        });
    });
}
