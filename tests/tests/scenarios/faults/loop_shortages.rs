//! Tasks and byte streams while file descriptors or memory are short.

use std::io::{self, Read};
use std::time::Duration;

use futures_util::SinkExt;
use ringway::ByteStream;
use ringway_tests::limits::SoftLimit;
use ringway_tests::{Target, assert_pattern, pattern, scenario};
use tokio::io::AsyncReadExt;

use super::fork_tasks::{promptly, runtime};
use super::receiving::{HUGE, pair_with_huge_message, short_of_memory};

#[scenario(on(shm), because = "only shared memory takes its fds late")]
fn tasks_wait_for_each_other_with_no_fd_free(t: &Target) {
    t.alone(|t| {
        // A connection that is converted for tokio opens its file descriptors when it first waits.
        let (a, b) = t.pair_with(&t.config().ring_size(4096).wait(ringway::Wait::Sleep));
        let (mut tx, _rx) = ringway::tokio::Connection::from(a).into_split();
        let mut b = ringway::tokio::Connection::from(b);
        let runtime = runtime();
        let _limit = SoftLimit::no_descriptors();
        runtime.block_on(promptly(async {
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(10)).await;
                for n in 0..30 {
                    SinkExt::send(&mut tx, pattern(n, 500)).await.unwrap();
                }
            });
            for n in 0..30 {
                assert_pattern(&b.recv().await.unwrap().unwrap(), n, 500);
            }
            assert!(b.recv().await.unwrap().is_none());
        }));
    });
}

#[scenario(on(tcp, tls, rdma), fewer_cards, because = "shared memory allocates no receive buffer")]
fn a_byte_stream_goes_on_after_a_lack_of_memory(t: &Target) {
    t.peer().one_heap().alone(|t| {
        let mut bytes = vec![0; HUGE];
        let (_a, b) = pair_with_huge_message(t);
        let mut stream = ByteStream::new(b);
        let error = short_of_memory(|| stream.read(&mut bytes)).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::OutOfMemory, "{error}");
        stream.read_exact(&mut bytes).unwrap();
        assert_pattern(&bytes, 1, HUGE);
    });
    t.peer().one_heap().alone(|t| {
        let mut bytes = vec![0; HUGE];
        let (_a, b) = pair_with_huge_message(t);
        let mut stream = ringway::tokio::ByteStream::new(b.into());
        let runtime = runtime();
        // The runtime's blocking thread starts while there is memory for it.
        runtime.block_on(runtime.spawn_blocking(|| {})).unwrap();
        let error = short_of_memory(|| runtime.block_on(stream.read(&mut bytes))).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::OutOfMemory, "{error}");
        runtime.block_on(stream.read_exact(&mut bytes)).unwrap();
        assert_pattern(&bytes, 1, HUGE);
    });
}
