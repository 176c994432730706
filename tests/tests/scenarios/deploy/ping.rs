//! A ping, as a health check.

use std::time::{Duration, Instant};

use ringway::{Connection, ErrorKind, Health};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, scenario};

use super::support::SECRET;

#[scenario]
fn a_ping_is_not_shown_and_reports_requests_until_they_are_answered(t: &Target) {
    let config = t.config().secret(SECRET).offer_feature("v", "2").connect_timeout(HANG_TIMEOUT);
    let listener = t.listen_with(&config);
    let address = listener.local_addr();
    let ping = || ringway::ping_with(&address, &config).unwrap();
    assert_eq!((ping().health, ping().peer_feature("v")), (Health::default(), Some(&b"2"[..])));
    assert!(listener.try_request().unwrap().is_none());

    let start = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            t.enter();
            assert_fails(Connection::connect_with(&address, &config), ErrorKind::Rejected, &[]);
        });
        eventually("the request waits", || ping().health.waiting_requests == 1);
        let pause = Duration::from_millis(50);
        std::thread::sleep(pause);
        // An application that has taken a request and is stuck with it is not healthy either.
        let request = listener.request().unwrap();
        let health = ping().health;
        assert_eq!(health.waiting_requests, 1);
        assert!((pause..start.elapsed()).contains(&health.longest_wait), "{health:?}");
        request.reject(b"").unwrap();
    });
    assert_eq!(ping().health, Health::default());

    drop(listener);
    assert_fails(ringway::ping_with(&address, &config), ErrorKind::Refused, &[]);
}
