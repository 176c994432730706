//! What streams deliver, and their flow control.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Waker};
use std::thread;

use ringway::Pool;
use ringway_rpc::{ErrorKind, Request};
use ringway_tests::{Target, assert_pattern, eventually, pattern, scenario, seed};

use super::*;
use crate::calls::{buffer, numbered};
use crate::either_client::{EitherClient, EitherStream, pairings};

#[scenario(fewer_cards)]
fn items_of_mixed_sizes_and_attachments_arrive_in_order_both_ways(t: &Target) {
    let mut random = fastrand::Rng::with_seed(seed());
    for (client, server) in pairings().chain([(Flavor::Tokio, Flavor::TokioThreads)]) {
        let (service, handlers) = serve(t, server, server_options(t));
        let mut client = EitherClient::connect(client, &service.address, &options(t));
        let mut stream = client.open(Request::new(MIRROR, b""));
        let pools = [client.pool(), Pool::new()];
        for _ in 0..t.scale(40).max(2) {
            // Together they stay within a window, apart from the last.
            let mut lengths =
                Vec::from_iter((0..12).map(|_| random.usize(..1 << 14) >> random.usize(..15)));
            lengths.push(random.usize(..300_000));
            let attached = |index: usize, len: usize| index.is_multiple_of(3).then_some(len / 2);
            for (index, &len) in lengths.iter().enumerate() {
                if let Some(len) = attached(index, len) {
                    stream.attach(buffer(&pools[index % 2], 7, len));
                }
                stream.send(&mut client, &pattern(len as u64, len)).unwrap();
            }
            for (index, &len) in lengths.iter().enumerate() {
                assert_pattern(&stream.recv(&mut client).unwrap().unwrap(), len as u64, len);
                let attachment = stream.take_attachment().map(|attachment| attachment.to_vec());
                assert!(attachment == attached(index, len).map(|len| pattern(7, len)));
            }
        }
        stream.finish(&mut client);
        for _ in 0..2 {
            assert_eq!(stream.recv(&mut client).unwrap(), None);
        }
        handlers.assert_all_freed(&service);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn many_windows_of_small_items_go_each_way(t: &Target) {
    let count = t.scale(20_000).max(500) as u64;
    for ((client, server), window) in pairings().zip([4000, 256 << 10, 300, 10_000]) {
        let (service, _) = serve(t, server, server_options(t).stream_window(window));
        let mut client =
            EitherClient::connect(client, &service.address, &options(t).stream_window(window));
        let count = count.min(window as u64);
        let mut download = client.open(numbered(NUMBERS, count));
        let mut upload = client.open(Request::new(TALLY, b""));
        for number in 0..count {
            assert_eq!(download.recv(&mut client).unwrap().unwrap(), item(number));
            upload.send(&mut client, &item(number)).unwrap();
        }
        upload.finish(&mut client);
        assert_eq!(number(&upload.recv(&mut client).unwrap().unwrap()), count);
        assert_eq!(download.recv(&mut client).unwrap(), None);
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_stream_that_nobody_reads_stops_at_its_window_and_stalls_nothing_else(t: &Target) {
    // More than the connection holds.
    const WINDOW: usize = 20_000;
    let items_per_window = WINDOW.div_ceil(4 + 64) as u64;
    let config = t.config().ring_size(4096);
    for (client, server) in pairings() {
        let server_options = server_options(t).config(&config).stream_window(WINDOW).max_pending(1);
        let (service, handlers) = serve(t, server, server_options);
        let options = options(t).config(&config).stream_window(WINDOW).window(1);
        let mut client = EitherClient::connect(client, &service.address, &options);

        let mut unread = client.open(numbered(NUMBERS, u64::MAX));
        client.notify(numbered(COUNT, 0)).unwrap();
        eventually("the window is used up", || handlers.sent.load(SeqCst) == items_per_window);
        client.notify(numbered(COUNT, 1)).unwrap();
        eventually("the server still reads", || service.state.counted.load(SeqCst) == 2);

        let mut untaken = client.open(Request::new(STUCK, b""));
        assert_eq!(untaken.recv(&mut client).unwrap().unwrap(), b"first");
        for number in 0..items_per_window {
            untaken.try_send(&mut client, &item(number)).unwrap();
        }
        assert_rpc_fails(untaken.try_send(&mut client, b""), ErrorKind::Full);

        assert_eq!(number(&client.call(numbered(ECHO, 7)).unwrap()), 7);
        let mut other = client.open(Request::new(MIRROR, b""));
        other.send(&mut client, b"passes").unwrap();
        assert_eq!(other.recv(&mut client).unwrap().unwrap(), b"passes");
        assert_eq!(handlers.sent.load(SeqCst), items_per_window);
        for number in 0..2 * items_per_window {
            assert_eq!(unread.recv(&mut client).unwrap().unwrap(), item(number));
        }
    }
}

#[scenario(on(shm, tcp), because = "it tests the RPC layer alone")]
fn a_thread_can_take_the_streams_over(t: &Target) {
    for flavor in ALL_FLAVORS {
        let (service, handlers) = serve(t, flavor, server_options(t).stream_window(100));
        let mut client =
            ringway_rpc::Client::connect_with(&service.address, &options(t).stream_window(100))
                .unwrap();
        let mut stream = client.open(Request::new(HAND_OVER, b""));
        let (mut input, mut output) = handlers.take_handed_over();
        let worker = thread::spawn(move || {
            let items = Vec::from_iter(std::iter::from_fn(|| input.blocking_recv().unwrap()));
            items.iter().for_each(|item| output.blocking_send(item).unwrap());
            output.fail(Error::unavailable("that was all"));
        });
        (0..500).for_each(|number| stream.send(&mut client, &item(number)).unwrap());
        stream.finish(&mut client).unwrap();
        for number in 0..500 {
            assert_eq!(stream.recv_ref(&mut client).unwrap().unwrap(), item(number));
        }
        assert_rpc_fails(stream.recv(&mut client), ErrorKind::Unavailable);
        worker.join().unwrap();
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn streams_are_no_calls_to_drain_and_belong_to_one_client(t: &Target) {
    let (service, _) = serve(t, Flavor::Reactor, server_options(t));
    let mut client = service.client(t);
    let mut stream = client.open(numbered(NUMBERS, 1));
    let id = client.start(numbered(HOLD, 1));
    assert_eq!(client.open_calls(), 1);
    eventually("the stream has ended at the server", || {
        service.monitor.stats().calls == 2 && service.monitor.stats().streams == 0
    });
    service.state.take_held(1).remove(0).release();
    assert_eq!(client.drain(|replied, _| assert_eq!(replied, id)), 1);
    assert_rpc_fails(stream.recv(&mut service.client(t)), ErrorKind::InvalidInput);
    assert_eq!(stream.reply(&mut client).unwrap(), item(0));
    assert_rpc_fails(client.open(numbered(NUMBERS, 2)).reply(&mut client), ErrorKind::Codec);
}

#[scenario(on(shm, tcp), because = "it tests the RPC layer alone")]
fn send_all_keeps_the_order_and_stops_at_an_item_that_is_too_large(t: &Target) {
    let config = t.config().max_message_size(30_000);
    let (service, handlers) =
        serve(t, Flavor::Reactor, server_options(t).config(&config).stream_window(50_000));
    let lengths =
        || (0..3000).map(|index: usize| if index % 500 == 7 { 29_980 } else { index % 200 });
    let items = || lengths().chain([29_981, 1]).map(|len| pattern(len as u64, len));
    for flavor in FLAVORS {
        let mut client = EitherClient::connect(flavor, &service.address, &options(t));
        let mut stream = client.open(Request::new(HAND_OVER, b""));
        let (mut input, output) = handlers.take_handed_over();
        let reader = thread::spawn(move || {
            for (index, len) in lengths().enumerate() {
                assert_pattern(&input.blocking_recv().unwrap().unwrap(), len as u64, len);
                assert_eq!(input.take_attachment().is_some(), index == 0);
            }
            assert_eq!(input.blocking_recv().unwrap(), None);
            drop(output);
        });
        stream.attach(buffer(&client.pool(), 1, 10));
        assert_rpc_fails(stream.send_all(&mut client, items()), ErrorKind::TooLarge);
        stream.send_all(&mut client, std::iter::empty()).unwrap();
        stream.finish(&mut client);
        assert_eq!(stream.recv(&mut client).unwrap(), None);
        reader.join().unwrap();
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn the_attachment_of_a_failed_send_never_goes_with_a_later_item(t: &Target) {
    let config = t.config().max_message_size(1000);
    let (service, _) = serve(t, Flavor::Reactor, server_options(t).config(&config));
    let too_large = || std::iter::once(vec![0; 1000]);
    let next_has_attachment = |stream: &mut EitherStream, client: &mut EitherClient| {
        stream.send(client, b"next").unwrap();
        assert_eq!(stream.recv(client).unwrap().unwrap(), b"next");
        stream.take_attachment().is_some()
    };
    for flavor in FLAVORS {
        let mut client = EitherClient::connect(flavor, &service.address, &options(t));
        let mut stream = client.open(Request::new(MIRROR, b""));
        let pool = client.pool();
        let attachment = || buffer(&pool, 1, 10);

        let sent = stream.attach(attachment()).send(&mut client, &[0; 1000]);
        assert_rpc_fails(sent, ErrorKind::TooLarge);
        assert!(!next_has_attachment(&mut stream, &mut client));
        let sent = stream.attach(attachment()).send_all(&mut client, too_large());
        assert_rpc_fails(sent, ErrorKind::TooLarge);
        assert!(!next_has_attachment(&mut stream, &mut client));
        stream.attach(attachment()).send_all(&mut client, std::iter::empty()).unwrap();
        assert!(next_has_attachment(&mut stream, &mut client));

        if flavor == Flavor::Reactor {
            let mut other = EitherClient::connect(flavor, &service.address, &options(t));
            let sent = stream.attach(attachment()).send(&mut other, b"");
            assert_rpc_fails(sent, ErrorKind::InvalidInput);
            assert!(!next_has_attachment(&mut stream, &mut client));
            let sent = stream.attach(attachment()).send_all(&mut other, too_large());
            assert_rpc_fails(sent, ErrorKind::InvalidInput);
            assert!(!next_has_attachment(&mut stream, &mut client));
        }
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn the_attachment_of_a_cancelled_send_never_goes_with_a_later_item(t: &Target) {
    let (service, handlers) = serve(t, Flavor::Reactor, server_options(t));
    let mut client =
        ringway_rpc::Client::connect_with(&service.address, &options(t).stream_window(1)).unwrap();
    let mut stream = client.open(Request::new(HAND_OVER, b""));
    let (_input, mut output) = handlers.take_handed_over();
    let attachment = || buffer(client.pool(), 1, 10);
    let mut cx = Context::from_waker(Waker::noop());
    output.try_send(b"uses up the window").unwrap();
    assert!(pin!(output.attach(attachment()).send(b"")).poll(&mut cx).is_pending());
    assert!(pin!(output.attach(attachment()).send_all([&b""[..]])).poll(&mut cx).is_pending());

    assert_eq!(stream.recv(&mut client).unwrap().unwrap(), b"uses up the window");
    output.blocking_send(b"next").unwrap();
    assert_eq!(stream.recv(&mut client).unwrap().unwrap(), b"next");
    assert!(stream.take_attachment().is_none());
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn an_item_that_waits_for_memory_holds_up_no_other_stream_and_no_cancellation(t: &Target) {
    const LEN: usize = 100_000;
    for flavor in FLAVORS {
        let (service, handlers) = serve(t, Flavor::Reactor, server_options(t));
        let pool = Pool::with_limit(1 << 20);
        let config = t.config().pool(&pool);
        let mut client =
            EitherClient::connect(flavor, &service.address, &options(t).config(&config));
        let (mut other_sender, mut other_reader) = t.pair_of(&config, &t.config());
        other_sender.send_buf(pool.alloc(pool.limit()).unwrap()).unwrap();

        let [mut large, cancelled, mut small] =
            [(); 3].map(|()| client.open(Request::new(MIRROR, b"")));
        large.try_send(&mut client, &pattern(1, LEN)).unwrap();
        drop(cancelled);
        small.send(&mut client, b"passes").unwrap();
        assert_eq!(small.recv(&mut client).unwrap().unwrap(), b"passes");
        eventually("one is cancelled", || handlers.alive.load(SeqCst) == 2);
        drop(other_reader.recv().unwrap());
        assert_pattern(&large.recv(&mut client).unwrap().unwrap(), 1, LEN);
    }
}
