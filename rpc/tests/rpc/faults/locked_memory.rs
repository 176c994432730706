//! Calls while the card has no locked memory left.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use ringway_rpc::{ErrorKind, Request};
use ringway_tests::{HANG_TIMEOUT, Target, eventually, scenario};

use crate::calls::numbered;
use crate::either_client::EitherClient;
use crate::service::*;

const LARGE: usize = 100_000;

fn large_call() -> Request {
    Request::new(COUNT, vec![0; LARGE])
}

/// Lets the clients' card lock no more memory than it has locked now.
fn use_up_locked_memory(t: &Target) {
    let card = t.fabric().card(1);
    card.limit_locked_memory(card.pinned_bytes());
}

#[scenario(on(roce_write), because = "it lowers a model card's limit")]
fn a_call_waits_for_locked_memory_that_is_in_flight(t: &Target) {
    t.alone(|t| {
        for flavor in FLAVORS {
            let service = Service::start(t, Flavor::Reactor);
            let mut client = EitherClient::connect(flavor, &service.address, &options(t));
            let (mut sender, mut reader) = t.pair();
            sender.send(&vec![0; 10 * LARGE]).unwrap();
            use_up_locked_memory(t);
            let brief = Duration::from_millis(50);
            assert_rpc_fails(client.call(large_call().timeout(brief)), ErrorKind::DeadlineExceeded);
            thread::scope(|scope| {
                scope.spawn(|| {
                    t.enter();
                    thread::sleep(brief);
                    reader.recv_timeout(HANG_TIMEOUT).unwrap().unwrap();
                });
                client.call(large_call()).unwrap();
            });
            assert_eq!(service.state.counted.load(SeqCst), 1);
            t.fabric().card(1).limit_locked_memory(1 << 30);
        }
    });
}

#[scenario(on(roce_write), because = "it lowers a model card's limit")]
fn a_call_that_locked_memory_can_never_hold_fails_alone(t: &Target) {
    t.alone(|t| {
        let service = Service::start(t, Flavor::Reactor);
        let mut clients =
            FLAVORS.map(|flavor| EitherClient::connect(flavor, &service.address, &options(t)));
        let mut polling = service.client(t);
        use_up_locked_memory(t);
        let assert_unfit = |outcome: ringway_rpc::Result<()>| {
            let error = assert_rpc_fails(outcome, ErrorKind::Transport);
            assert_eq!(error.transport().unwrap().kind(), ringway::ErrorKind::LockedMemory);
        };
        for client in &mut clients {
            assert_unfit(client.call(large_call()).map(drop));
            assert_eq!(number(&client.call(numbered(ECHO, 1)).unwrap()), 1);
        }
        polling.start(large_call());
        eventually("it has failed", || {
            polling.try_drain(|_, outcome| assert_unfit(outcome.map(drop))) == 1
        });
    });
}
