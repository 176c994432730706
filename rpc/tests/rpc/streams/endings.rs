//! Every way in which a stream ends early.

use std::thread;
use std::time::Duration;

use ringway_rpc::{Backoff, ErrorKind, Request};
use ringway_tests::{HANG_TIMEOUT, Target, scenario};

use super::*;
use crate::calls::numbered;
use crate::either_client::{EitherClient, EitherStream, pairings};
use crate::raw;

/// A stream whose handler never returns, and the streams of one that has left them to the test.
fn open_both(
    client: &mut EitherClient,
    handlers: &Handlers,
) -> ([EitherStream; 2], StreamReceiver, StreamSender) {
    let mut streams = [HAND_OVER, STUCK].map(|method| client.open(Request::new(method, b"")));
    assert_eq!(streams[1].recv(client).unwrap().unwrap(), b"first");
    let (input, output) = handlers.take_handed_over();
    (streams, input, output)
}

#[scenario(fewer_cards, one_device_mode)]
fn cancelling_or_a_lost_client_ends_it_at_the_server(t: &Target) {
    for (client, server) in pairings().chain([(Flavor::Tokio, Flavor::TokioThreads)]) {
        let (service, handlers) = serve(t, server, server_options(t));
        let mut client = EitherClient::connect(client, &service.address, &options(t));
        let (streams, mut input, mut output) = open_both(&mut client, &handlers);
        drop(streams);
        client.call(numbered(ECHO, 1)).unwrap();
        assert_rpc_fails(input.blocking_recv(), ErrorKind::Cancelled);
        assert_rpc_fails(output.blocking_send(b""), ErrorKind::Cancelled);
        handlers.assert_all_freed(&service);

        let (_streams, mut input, mut output) = open_both(&mut client, &handlers);
        drop(client);
        assert_rpc_fails(input.blocking_recv(), ErrorKind::Transport);
        assert_rpc_fails(output.blocking_send(b""), ErrorKind::Transport);
        handlers.assert_all_freed(&service);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn the_streams_of_a_client_that_crashed_end_with_the_cause(t: &Target) {
    for server in [Flavor::Reactor, Flavor::Tokio] {
        let (service, handlers) = serve(t, server, server_options(t));
        let mut conn = raw::connect(t, &service.address);
        conn.send(&raw::message(1, raw::OPEN, HAND_OVER, 9, b"")).unwrap();
        let (mut input, mut output) = handlers.take_handed_over();
        conn.abort();
        for error in [input.blocking_recv().unwrap_err(), output.blocking_send(b"").unwrap_err()] {
            let cause = error.transport().map(ringway::Error::kind);
            assert_eq!(cause, Some(ringway::ErrorKind::PeerLost), "{error}");
        }
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn each_end_ends_it_at_the_deadline_by_itself(t: &Target) {
    for (client, server) in pairings() {
        let (service, handlers) = serve(t, server, server_options(t));
        let mut conn = raw::connect(t, &service.address);
        conn.send(&raw::with_detail(raw::message(1, raw::OPEN, HAND_OVER, 9, b""), 10_000))
            .unwrap();
        // A server that is held up may refuse the call instead.
        assert!(matches!(
            raw::next_header(&mut conn),
            (raw::FAILURE, 3 | raw::STATUS_OVERLOADED, 9)
        ));
        handlers.assert_all_freed(&service);
        for (mut input, _) in handlers.handed_over.lock().unwrap().drain(..) {
            assert_rpc_fails(input.blocking_recv(), ErrorKind::Cancelled);
        }

        // This server does not read the call.
        let (service, _) = serve(t, server, server_options(t).max_pending(1));
        let mut client = EitherClient::connect(client, &service.address, &options(t));
        client.notify(numbered(HOLD, 1)).unwrap();
        let mut stream = client.open(Request::new(STUCK, b"").timeout(Duration::from_millis(20)));
        assert_rpc_fails(stream.recv(&mut client), ErrorKind::DeadlineExceeded);
        assert_rpc_fails(stream.send(&mut client, b""), ErrorKind::DeadlineExceeded);
        service.state.take_held(1).remove(0).release();
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_failure_comes_after_the_items_and_concerns_one_call(t: &Target) {
    for (client, server) in pairings() {
        let config = t.config().max_message_size(1000);
        let (service, handlers) = serve(t, server, server_options(t).config(&config));
        let mut client = EitherClient::connect(client, &service.address, &options(t));
        let mut bystander = client.open(Request::new(MIRROR, b""));
        for (body, kind) in [("", ErrorKind::NotFound), ("panic", ErrorKind::Internal)] {
            let mut stream = client.open(Request::new(BREAK, body));
            assert_eq!(stream.recv(&mut client).unwrap().unwrap(), b"first");
            assert!(assert_rpc_fails(stream.recv(&mut client), kind).may_have_run());
            assert_rpc_fails(stream.send(&mut client, b""), kind);
        }
        for method in [ECHO, 999] {
            assert_rpc_fails(
                client.open(Request::new(method, b"")).recv(&mut client),
                ErrorKind::UnknownMethod,
            );
        }
        assert_rpc_fails(client.call(Request::new(MIRROR, b"")), ErrorKind::UnknownMethod);
        assert_rpc_fails(
            client.open(Request::new(MIRROR, [0; 985])).recv(&mut client),
            ErrorKind::TooLarge,
        );

        assert_rpc_fails(bystander.send(&mut client, &[0; 981]), ErrorKind::TooLarge);
        bystander.attach(client.pool().alloc(1001).unwrap());
        assert_rpc_fails(bystander.send(&mut client, b""), ErrorKind::TooLarge);
        bystander.send(&mut client, &[1; 980]).unwrap();
        bystander.finish(&mut client);
        assert_eq!(bystander.recv(&mut client).unwrap().unwrap(), [1; 980]);
        assert!(bystander.take_attachment().is_none());
        handlers.assert_all_freed(&service);
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn an_upload_that_breaks_off_does_not_look_whole(t: &Target) {
    let (service, _) = serve(t, Flavor::Tokio, server_options(t));
    runtime().block_on(async {
        let client =
            ringway_rpc::tokio::Client::connect_with(&service.address, &options(t)).await.unwrap();
        let (mut sender, mut receiver) = client.open(Request::new(TALLY, b""));
        drop(client);
        sender.send(&item(0)).await.unwrap();
        drop(sender);
        let error = assert_rpc_fails(receiver.reply().await, ErrorKind::Cancelled);
        assert!(error.message().contains("`finish`"), "{error}");
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn a_lost_server_fails_it_and_the_client_reconnects_for_the_next(t: &Target) {
    for flavor in FLAVORS {
        let (service, _) = serve(t, Flavor::Reactor, server_options(t));
        let mut client = EitherClient::connect(
            flavor,
            &service.address,
            &options(t).reconnect(Backoff::default()),
        );
        let mut stream = client.open(Request::new(STUCK, b""));
        assert_eq!(stream.recv(&mut client).unwrap().unwrap(), b"first");
        assert_rpc_fails(client.call(Request::new(HANG_UP, b"")), ErrorKind::Transport);
        assert_rpc_fails(stream.recv(&mut client), ErrorKind::Transport);
        assert_rpc_fails(stream.send(&mut client, b""), ErrorKind::Transport);
        let mut stream = client.open(Request::new(MIRROR, b""));
        stream.send(&mut client, b"again").unwrap();
        assert_eq!(stream.recv(&mut client).unwrap().unwrap(), b"again");
        stream.finish(&mut client);
        assert_eq!(stream.recv(&mut client).unwrap(), None);
    }
}

#[scenario(on(shm, tcp), because = "it tests the RPC layer alone")]
fn a_shutdown_waits_for_a_stream_within_its_grace_time(t: &Target) {
    for (client, server) in pairings() {
        for (grace, finishes) in [(HANG_TIMEOUT, true), (Duration::from_millis(20), false)] {
            let (service, _) = serve(t, server, server_options(t).grace(grace));
            let mut client = EitherClient::connect(client, &service.address, &options(t));
            let mut stream = client.open(Request::new(MIRROR, b""));
            stream.send(&mut client, b"before").unwrap();
            assert_eq!(stream.recv(&mut client).unwrap().unwrap(), b"before");
            let stopping = thread::spawn(|| service.shutdown());
            if !finishes {
                assert_rpc_fails(stream.recv(&mut client), ErrorKind::Transport);
                assert_rpc_fails(stopping.join().unwrap(), ErrorKind::DeadlineExceeded);
                continue;
            }
            eventually("it takes no more calls", || client.call(numbered(ECHO, 0)).is_err());
            stream.send(&mut client, b"after").unwrap();
            stream.finish(&mut client);
            assert_eq!(stream.recv(&mut client).unwrap().unwrap(), b"after");
            assert_eq!(stream.recv(&mut client).unwrap(), None);
            stopping.join().unwrap().unwrap();
        }
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn one_client_cannot_take_all_the_streams(t: &Target) {
    for flavor in FLAVORS {
        let (service, handlers) = serve(t, flavor, server_options(t).max_total_streams(4));
        let open = |client: &mut ringway_rpc::Client| {
            let mut stream = client.open(Request::new(STUCK, b""));
            stream.recv(client).map(|_| stream)
        };
        let mut greedy = service.client(t);
        let streams = [(); 2].map(|()| open(&mut greedy).unwrap());
        assert!(!assert_rpc_fails(open(&mut greedy), ErrorKind::Overloaded).may_have_run());
        open(&mut service.client(t)).unwrap().cancel(&mut greedy);
        streams.into_iter().for_each(|stream| stream.cancel(&mut greedy));
        handlers.assert_all_freed(&service);
        drop(open(&mut greedy).unwrap());
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn streams_have_a_limit_in_bytes_and_take_none_of_the_other_calls(t: &Target) {
    for flavor in FLAVORS {
        let limited = server_options(t).max_total_calls(1).max_total_bytes(8000).stream_window(100);
        let (service, handlers) = serve(t, flavor, limited);
        let mut client = service.client(t);
        let mut streams = [(); 5].map(|()| client.open(Request::new(STUCK, b"")));
        for stream in &mut streams {
            assert_eq!(stream.recv(&mut client).unwrap().unwrap(), b"first");
            stream.send(&mut client, &[0; 5000]).unwrap();
        }
        assert_rpc_fails(streams[4].recv(&mut client), ErrorKind::Unavailable);
        assert_rpc_fails(
            client.open(Request::new(STUCK, b"")).recv(&mut client),
            ErrorKind::Overloaded,
        );
        assert_eq!(
            (service.monitor.stats().streams, service.monitor.stats().pending_bytes),
            (4, 4000)
        );
        drop(streams);
        client.call(numbered(ECHO, 1)).unwrap();
        handlers.assert_all_freed(&service);
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn a_call_lasts_while_a_thread_has_only_its_receiver(t: &Target) {
    for flavor in FLAVORS {
        let (service, handlers) = serve(t, flavor, server_options(t));
        let mut client = service.client(t);
        let mut stream = client.open(Request::new(HAND_OVER, b""));
        let (mut input, _) = handlers.take_handed_over();
        for _ in 0..3 {
            client.call(numbered(ECHO, 1)).unwrap();
        }
        stream.send(&mut client, b"upload").unwrap();
        assert_eq!(input.blocking_recv().unwrap().unwrap(), b"upload");
        drop(input);
        assert_eq!(stream.recv(&mut client).unwrap(), None);
    }
}
