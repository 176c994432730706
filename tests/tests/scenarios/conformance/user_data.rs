//! User data may hold a token, so it appears in no log and no `Debug` output.

use std::io::{Read, Seek};
use std::sync::Arc;

use ringway::Connection;
use ringway::reactor::{Event, Placement, Reactor};
use ringway_tests::{Target, scenario};
use rustix::fs::{MemfdFlags, memfd_create};

const TOKEN: &[u8] = b"hunter2";

#[scenario]
fn user_data_is_in_no_log_and_no_debug_output(t: &Target) {
    t.alone(|t| {
        let log = Arc::new(std::fs::File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap()));
        let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
        logger.with_writer(log.clone()).init();
        let config = t.config().user_data(TOKEN);
        tracing::info!(?config);

        let reactor = Reactor::start(|_, (): &mut (), event| {
            if let Event::Request(admission) = event {
                admission.accept_with(TOKEN).unwrap();
                tracing::info!(?admission);
            }
        });
        let reactor = reactor.unwrap();
        let address = reactor.listen_with(&t.address, &config, Placement::Spread, || ()).unwrap();
        let client = Connection::connect_with(address, &config).unwrap();
        assert_eq!(client.info().peer_data, TOKEN);
        tracing::info!(?client, info = ?client.info());

        let [a, b] = [t.listen(), t.listen()].map(|listener| listener.local_addr());
        std::thread::scope(|scope| {
            let other = scope.spawn(|| {
                t.enter();
                Connection::rendezvous_with(&b, &a, &config).unwrap()
            });
            let _ours = Connection::rendezvous_with(&a, &b, &config).unwrap();
            other.join().unwrap();
        });

        let mut text = String::new();
        (&*log).rewind().unwrap();
        (&*log).read_to_string(&mut text).unwrap();
        assert!(text.contains("connected") && text.contains("Admission"), "{text}");
        let as_numbers = format!("{TOKEN:?}");
        assert!(!text.contains("hunter2") && !text.contains(&as_numbers), "{text}");
        assert!(text.contains("peer_data: <7 bytes>"), "{text}");
    });
}
