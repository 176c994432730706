//! Byte streams, blocking and async.

use std::io::{self, BufRead, IoSlice, Read, Write};

use ringway::ByteStream;
use ringway_tests::{Target, assert_pattern, pattern, scenario, seed};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::support::{SHORT_WAIT, block_on, small_ring, spawn};

#[scenario(fewer_cards, one_device_mode)]
fn bytes_survive_any_cutting_and_a_half_close(t: &Target) {
    let (a, b) = t.pair_with(&small_ring(t));
    let len = t.scale(2 << 20);
    let echo = spawn(t, move || {
        let (mut tx, mut rx) = ByteStream::new(b).into_split();
        io::copy(&mut rx, &mut tx).unwrap();
        tx.write_all(b"after the end").unwrap();
    });
    let (mut tx, mut rx) = ByteStream::new(a).into_split();
    let mut random = fastrand::Rng::with_seed(seed());
    let mut cuts = random.fork();
    let writer = spawn(t, move || {
        let all = pattern(1, len);
        let mut rest = &all[..];
        while !rest.is_empty() {
            let some = &rest[..cuts.usize(..=rest.len().min(6000))];
            let (first, second) = some.split_at(cuts.usize(..=some.len()));
            rest = &rest[tx.write_vectored(&[first, &[], second].map(IoSlice::new)).unwrap()..];
        }
    });
    let mut got = Vec::new();
    let mut room = [0; 3000];
    while let count @ 1.. = rx.read(&mut room[..random.usize(1..=3000)]).unwrap() {
        got.extend(&room[..count]);
    }
    assert_pattern(&got[..len], 1, len);
    assert_eq!(&got[len..], b"after the end");
    for thread in [writer, echo] {
        thread.join().unwrap();
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_stream_reads_empty_and_large_messages_and_outlives_a_timeout(t: &Target) {
    let (mut a, b) = t.pair();
    let mut stream = ByteStream::new(b);
    a.send(b"").unwrap();
    stream.set_read_timeout(Some(SHORT_WAIT));
    assert_eq!(stream.fill_buf().unwrap_err().kind(), io::ErrorKind::TimedOut);
    stream.set_read_timeout(None);
    let all = pattern(2, 200_000);
    for part in [&all[..10], &[], &all[10..199_000], &[], &all[199_000..]] {
        a.send(part).unwrap();
    }
    a.finish().unwrap();
    let mut got = Vec::new();
    stream.read_to_end(&mut got).unwrap();
    assert_pattern(&got, 2, 200_000);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_crash_is_an_error_and_never_the_end_of_a_stream(t: &Target) {
    let crashed = || {
        let (mut conn, peer) = t.peer().connect(|t, mut conn| {
            conn.send(b"last words").unwrap();
            t.recv_line();
            conn.abort();
        });
        conn.peek().unwrap();
        if t.is_model() {
            peer.send_line("go");
            peer.join();
        } else {
            peer.kill();
        }
        conn
    };
    let mut got = Vec::new();
    let blocking = ByteStream::new(crashed()).read_to_end(&mut got);
    let waiting = block_on(ringway::tokio::ByteStream::new(crashed().into()).read_to_end(&mut got));
    assert_eq!(
        [blocking, waiting].map(|read| read.unwrap_err().kind()),
        [io::ErrorKind::ConnectionReset; 2]
    );
    assert_eq!(got, b"last wordslast words");
}

#[scenario(fewer_cards, one_device_mode)]
fn an_async_stream_copies_both_ways_and_half_closes(t: &Target) {
    let (a, b) = t.pair_with(&small_ring(t));
    let len = t.scale(2 << 20);
    let [a, b] = [a, b].map(|conn| tokio::io::split(ringway::tokio::ByteStream::new(conn.into())));
    let (mut rx, mut tx) = a;
    let (mut from, mut to) = b;
    block_on(async {
        tokio::spawn(async move {
            tokio::io::copy(&mut from, &mut to).await.unwrap();
            to.write_all(b"after the end").await.unwrap();
            to.shutdown().await.unwrap();
        });
        tokio::spawn(async move {
            tx.write_all(&pattern(3, len)).await.unwrap();
            tx.shutdown().await.unwrap();
        });
        let mut got = Vec::new();
        rx.read_to_end(&mut got).await.unwrap();
        assert_pattern(&got[..len], 3, len);
        assert_eq!(&got[len..], b"after the end");
    });
}
