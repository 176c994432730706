//! The tokio types in a forked child. It leaves its parent's runtime alone, and makes one of its own.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use ringway::ErrorKind;
use ringway::tokio::{ByteStream, Connection, Listener};
use ringway_tests::fork::in_child;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;

use super::fork_loops::assert_forked;

pub(super) fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Awaits `future`, and fails if only the timeout wakes it.
pub(super) async fn promptly<T>(future: impl Future<Output = T>) -> T {
    let start = std::time::Instant::now();
    let outcome = tokio::time::timeout(HANG_TIMEOUT, future).await.expect("it hangs");
    assert!(start.elapsed() < HANG_TIMEOUT, "it was not woken");
    outcome
}

async fn pair(t: &Target) -> (Connection, Connection) {
    Connection::pair_with(&t.address, &t.config().wait(ringway::Wait::Sleep)).await.unwrap()
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_use_or_unwatch_its_parents_async_connection(t: &Target) {
    t.alone(|t| {
        let home = runtime();
        let (mut a, mut b) = home.block_on(pair(t));
        assert_fails(
            home.block_on(b.recv_timeout(Duration::from_millis(10))),
            ErrorKind::TimedOut,
            &[],
        );

        b = in_child(b, drop);
        b = in_child(b, Connection::abort);
        b = in_child(b, |mut b| {
            runtime().block_on(promptly(async {
                assert_forked(b.send(b"from the child").await);
                assert_forked(b.send(&vec![9; 100_000]).await);
                assert_forked(b.try_send(b"from the child"));
                assert_forked(b.reserve(100).await);
                assert_forked(b.writable(100).await);
                assert_forked(b.batch().send(b"from the child").await);
                assert_forked(b.writer().send().await);
                assert_forked(ringway::tokio::alloc(b.pool(), 100).await);
                assert_forked(b.recv().await);
                assert_forked(b.peek().await);
                assert_forked(b.drain(|_| ()).await);
                assert_forked(b.wait_urgent().await);
                assert_forked(b.finish());
                assert_forked(b.close().await);
            }));
        });
        b = in_child(b, |b| {
            let (mut tx, mut rx) = b.into_split();
            runtime().block_on(promptly(async {
                assert_forked(SinkExt::send(&mut tx, b"from the child").await);
                assert_forked(SinkExt::<&[u8]>::close(&mut tx).await);
                assert_forked(rx.next().await.unwrap());
                assert!(rx.next().await.is_none());
            }));
        });

        home.block_on(promptly(async {
            let sending = tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(10)).await;
                a.send(b"hello").await.unwrap();
                a.recv().await.unwrap().unwrap()
            });
            assert_eq!(&b.recv().await.unwrap().unwrap()[..], b"hello");
            b.send(b"from the parent").await.unwrap();
            assert_eq!(&sending.await.unwrap()[..], b"from the parent");
        }));
    });
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_use_or_unwatch_its_parents_async_listener(t: &Target) {
    t.alone(|t| {
        let home = runtime();
        let mut listener = home.block_on(Listener::bind_with(&t.address, &t.config())).unwrap();
        listener = in_child(listener, drop);
        listener = in_child(listener, |mut listener| {
            runtime().block_on(promptly(async {
                assert_forked(listener.accept().await);
                assert_forked(listener.request().await);
                assert_forked(listener.try_accept());
                assert_forked(listener.next().await.unwrap());
                assert!(listener.next().await.is_none());
            }));
        });

        let address = listener.local_addr();
        let config = t.config();
        let client = home.spawn(async move { Connection::connect_with(address, &config).await });
        let mut request = home.block_on(promptly(listener.request())).unwrap();
        request = in_child(request, drop);
        request = in_child(request, |request| assert_forked(request.accept()));
        request = in_child(request, |request| assert_forked(request.reject(b"no")));
        home.block_on(promptly(async {
            let _server = request.accept().unwrap();
            client.await.unwrap().unwrap();
        }));
    });
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_cannot_use_its_parents_async_byte_stream(t: &Target) {
    t.alone(|t| {
        let home = runtime();
        let (a, b) = home.block_on(pair(t));
        let mut a = ByteStream::new(a);
        let mut b = ByteStream::new(b);
        home.block_on(async {
            a.write_all(b"half read").await.unwrap();
            b.read_exact(&mut [0; 5]).await.unwrap();
        });

        b = in_child(b, |mut b| {
            runtime().block_on(promptly(async {
                assert_forked(b.read(&mut [0; 4]).await);
                assert_forked(b.write(b"from the child").await);
                assert_forked(b.shutdown().await);
                assert_forked(b.close().await);
            }));
        });

        home.block_on(promptly(async {
            a.write_all(b" and more").await.unwrap();
            a.shutdown().await.unwrap();
            let mut text = String::new();
            b.read_to_string(&mut text).await.unwrap();
            assert_eq!(text, "read and more");
        }));
    });
}
