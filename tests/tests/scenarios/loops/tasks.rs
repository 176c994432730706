//! The tokio types. Each scenario has one thread for all its tasks, so a call that blocked would hang it.

use std::future::poll_fn;
use std::io::Write;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use futures_util::{FutureExt, SinkExt, StreamExt, stream};
use ringway::tokio::{Connection, Listener, alloc, reclaim};
use ringway::{Config, ErrorKind, Pool, Wait};
use ringway_tests::{
    Target, assert_fails, assert_pattern, eventually, fill, pattern, scenario, seed,
};
use tokio::time::timeout;

use super::support::{SHORT_WAIT, block_on, small_ring, try_send_until_full};

async fn pair(t: &Target, config: &Config) -> (Connection, Connection) {
    Connection::pair_with(&t.address, config).await.unwrap()
}

/// Polls `future` at most `polls` times, and then drops it.
async fn poll_at_most<T>(mut polls: u32, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    while polls > 0 {
        if let Poll::Ready(done) =
            poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await
        {
            return Some(done);
        }
        polls -= 1;
        tokio::task::yield_now().await;
    }
    None
}

#[scenario(fewer_cards, one_device_mode)]
fn tasks_connect_echo_and_close_on_one_thread(t: &Target) {
    for wait in [Wait::Adaptive, Wait::Sleep] {
        let config = small_ring(t).wait(wait);
        let rounds = t.scale(300) as u64;
        block_on(async {
            let at = t.address.replace("tcp://127.0.0.1", "tcp://localhost");
            let listener = Listener::bind_with(at, &config).await.unwrap();
            assert_fails(listener.accept_timeout(SHORT_WAIT).await, ErrorKind::TimedOut, &[]);
            let address = listener.local_addr();
            let server = tokio::spawn(async move {
                let (mut tx, mut rx) = listener.accept().await?.into_split();
                while let Some(message) = rx.recv_ref().await? {
                    let mut reply = tx.reserve(message.len()).await?;
                    reply.copy_from_slice(&message);
                    reply.send()?;
                }
                tx.close().await
            });
            let mut client = Connection::connect_with(address, &config).await.unwrap();
            assert_fails(client.recv_timeout(SHORT_WAIT).await, ErrorKind::TimedOut, &[]);
            for (number, len) in (0..rounds).zip([0, 1, 400, 1025, 70_000].into_iter().cycle()) {
                client.send(&pattern(number, len)).await.unwrap();
                assert_eq!(client.peek().await.unwrap().unwrap().len, len);
                assert_pattern(&client.recv().await.unwrap().unwrap(), number, len);
            }
            client.close().await.unwrap();
            server.await.unwrap().unwrap();
        });
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_stream_forwarded_into_a_sink_loses_nothing(t: &Target) {
    let count = t.scale(3000) as u64;
    let len = |number| if number % 9 == 0 { 3000 } else { 300 };
    block_on(async {
        let (a, b) = pair(t, &small_ring(t)).await;
        let (mut tx, mut rx) = a.into_split();
        let (back, there) = b.into_split();
        let echo = tokio::spawn(there.forward(back));
        let sending = tokio::spawn(async move {
            tx.send_all(&mut stream::iter(0..count).map(|n| Ok(pattern(n, len(n))))).await
        });
        for number in 0..count {
            assert_pattern(&rx.next().await.unwrap().unwrap(), number, len(number));
        }
        assert!(rx.next().await.is_none());
        for task in [sending.await, echo.await] {
            task.unwrap().unwrap();
        }
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn a_sink_that_is_dropped_with_an_item_does_not_end_in_order(t: &Target) {
    block_on(async {
        let (a, b) = pair(t, &small_ring(t)).await;
        let (mut tx, _open) = a.into_split();
        let (_too, rx) = b.into_split();
        while timeout(3 * SHORT_WAIT, tx.feed([0; 400])).await.is_ok() {}
        drop(tx);
        // The error is the stream's last item.
        let errors: Vec<_> = rx.filter_map(async |got| Some(got.err()?.kind())).collect().await;
        assert_eq!(errors, [ErrorKind::PeerLost]);
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn a_task_waits_for_room_before_it_gives_up_a_buffer(t: &Target) {
    block_on(async {
        let (mut a, mut b) = pair(t, &small_ring(t)).await;
        let mut sent = try_send_until_full(|message| a.try_send(message));
        while timeout(3 * SHORT_WAIT, a.writable(400)).await.is_ok() {
            a.try_send(&pattern(sent, 400)).unwrap();
            sent += 1;
        }
        let reader = tokio::spawn(async move {
            for number in 0..sent {
                assert_pattern(&b.recv().await.unwrap().unwrap(), number, 400);
            }
            for header in [&b"head"[..], b"again"] {
                let message = b.recv().await.unwrap().unwrap();
                assert_eq!((message.header(), message.len()), (header, 50_000));
            }
            b.wait_urgent().await.unwrap();
        });
        let payload = alloc(a.pool(), 50_000).await.unwrap().freeze();
        a.writable(payload.len()).await.unwrap();
        let ticket = a.try_send_shared(b"head", &payload).unwrap();
        a.wait_complete(ticket).await.unwrap();
        let payload = payload.try_reclaim().unwrap().freeze();
        a.batch().send_shared(b"again", &payload).await.unwrap();
        reclaim(payload).await.unwrap();
        a.send_urgent(b"").await.unwrap();
        reader.await.unwrap();
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn waiting_for_pool_memory_leaves_the_runtime_free(t: &Target) {
    const LEN: usize = 64 << 10;
    let pool = Pool::with_limit(LEN);
    let config = small_ring(t);
    let [(mut a, b), (mut c, d)] = [(); 2].map(|()| {
        let (sender, receiver) = t.pair_of(&config.clone().pool(&pool), &config);
        (Connection::from(sender), Connection::from(receiver))
    });
    block_on(async {
        a.send_buf(alloc(&pool, LEN).await.unwrap()).await.unwrap();
        let readers = [b, d].map(|mut conn| {
            tokio::spawn(async move {
                tokio::time::sleep(SHORT_WAIT).await;
                assert_eq!(conn.recv().await.unwrap().unwrap().len(), LEN);
            })
        });
        c.send(&[7; LEN]).await.unwrap();
        let held = alloc(&pool, LEN).await.unwrap();
        assert_fails(alloc(&pool, LEN).await, ErrorKind::PoolExhausted, &["65536"]);
        drop(held);
        for reader in readers {
            reader.await.unwrap();
        }
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn a_flooded_task_lets_the_others_run(t: &Target) {
    block_on(async {
        let (mut a, mut b) = pair(t, &t.config()).await;
        let mut batch = a.batch();
        for _ in 0..1000 {
            batch.try_send(b"").unwrap();
        }
        drop(batch);
        b.recv().await.unwrap();
        let ran = Arc::new(AtomicBool::new(false));
        let flag = ran.clone();
        tokio::spawn(async move { flag.store(true, Relaxed) });
        for _ in 1..1000 {
            b.recv().await.unwrap();
        }
        assert!(ran.load(Relaxed));
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn futures_cancelled_at_random_lose_nothing_and_free_nothing_early(t: &Target) {
    let rounds = t.scale(100_000);
    let len = |number| if number % 4 == 0 { 2000 } else { 300 };
    let mut random = fastrand::Rng::with_seed(seed());
    let pools = block_on(async {
        let (mut a, mut b) = pair(t, &small_ring(t).max_in_flight(8192)).await;
        let mut sent = 0;
        let mut got = 0;
        for round in 0..rounds {
            let polls = random.u32(..3);
            // Sender and receiver take turns at being faster, so that the ring is both full and
            // empty at times.
            if random.u32(..10) < if round / 200 % 2 == 0 { 8 } else { 2 } {
                let mut buf = alloc(a.pool(), len(sent)).await.unwrap();
                fill(&mut buf, sent);
                let outcome = match random.bool() {
                    true => poll_at_most(polls, a.send(&buf)).await,
                    false => poll_at_most(polls, async { Ok(a.send_buf(buf).await?) }).await,
                };
                sent += u64::from(outcome.map(Result::unwrap).is_some());
            } else if let Some(message) = poll_at_most(polls, b.recv()).await {
                assert_pattern(&message.unwrap().unwrap(), got, len(got));
                got += 1;
            }
            for pool in [a.pool(), b.pool()] {
                pool.try_alloc(2000).unwrap().fill(0xee);
            }
        }
        let mut forgotten = Box::pin(b.wait_urgent());
        poll_at_most(1, forgotten.as_mut()).await;
        std::mem::forget(forgotten);
        a.finish().unwrap();
        while let Some(message) = b.recv().await.unwrap() {
            assert_pattern(&message, got, len(got));
            got += 1;
        }
        assert!(got == sent && sent > 0, "{got} of {sent}");
        [a.pool().clone(), b.pool().clone()]
    });
    eventually("the pools are full", || pools.iter().all(|pool| pool.stats().used_bytes == 0));
}

/// The runtime's one blocking thread is kept busy, so whatever happens meanwhile happened in a task.
#[scenario(fewer_cards, one_device_mode)]
fn a_pool_grows_by_large_chunks_off_the_runtime(t: &Target) {
    const LEN: usize = 5 << 20;
    let (a, b) = t.pair();
    let mut a = Connection::from(a);
    let mut b = Connection::from(b);
    let pools = [a.pool().clone(), b.pool().clone()];
    let message = pattern(1, LEN);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().max_blocking_threads(1).build().unwrap().block_on(async {
        let occupy = || {
            let (hold, held) = std::sync::mpsc::channel::<()>();
            tokio::task::spawn_blocking(move || held.recv());
            hold
        };
        let hold = occupy();
        let mut sending = Box::pin(a.send(&message));
        assert!(timeout(SHORT_WAIT, &mut sending).await.is_err());
        assert_eq!(pools[0].stats().growths, 0);
        drop(hold);
        sending.await.unwrap();
        assert_eq!((pools[0].stats().growths, a.stats().copies), (1, 1));

        let hold = occupy();
        b.peek().await.unwrap();
        if !t.is_shm() {
            assert!(timeout(SHORT_WAIT, b.recv()).await.is_err() && b.is_arriving());
            assert_eq!(pools[1].stats().growths, 0);
        }
        drop(hold);
        assert_pattern(&b.recv().await.unwrap().unwrap(), 1, LEN);

        // From now on the chunks are there, and no blocking thread is needed.
        eventually("the buffer is back", || pools[0].stats().used_bytes == 0);
        let _hold = occupy();
        a.send(&message).await.unwrap();
        assert_pattern(&b.recv().await.unwrap().unwrap(), 1, LEN);
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn a_writer_in_a_task_never_waits_until_it_is_sent(t: &Target) {
    const LENS: [usize; 4] = [300, 0, 1024, 20_000];
    block_on(async {
        let (mut a, mut b) = pair(t, &small_ring(t)).await;
        let ahead = try_send_until_full(|message| a.try_send(message));
        let lens = move || (0..ahead).map(|_| 400).chain(LENS.repeat(3)).zip(0..);
        let reader = tokio::spawn(async move {
            for (len, number) in lens() {
                assert_pattern(&b.recv().await.unwrap().unwrap(), number, len);
            }
        });
        for (len, number) in lens().skip(ahead as usize).collect::<Vec<_>>() {
            let mut writer = a.writer();
            for part in pattern(number, len).chunks(100) {
                writer.write_all(part).unwrap();
            }
            writer.send().await.unwrap();
        }
        reader.await.unwrap();
    });
}

#[scenario(fewer_cards, one_device_mode)]
fn long_calls_that_are_cancelled_share_their_memory_and_a_timeout_spares_the_copy(t: &Target) {
    const LEN: usize = 5 << 20;
    let message = pattern(1, LEN);
    let (a, b) = t.pair();
    let mut a = Connection::from(a);
    let mut b = Connection::from(b);
    let pool = a.pool().clone();
    let other = Pool::new();
    let growths = || [&pool, &other].map(|pool| pool.stats().growths);
    // Each future is polled once and dropped. Dropping the runtime waits for the blocking threads
    // that the futures started.
    block_on(async {
        for _ in 0..8 {
            a.reserve(LEN).now_or_never();
            alloc(&other, 8 * LEN).now_or_never();
        }
        eventually("both have grown", || growths().iter().all(|&count| count > 0));
    });
    // A blocking thread that finds the first chunk briefly in use makes a second chunk.
    assert!(growths().iter().all(|&count| count <= 2), "{:?}", growths());
    block_on(async {
        // A timer that is due fires when the future first yields, and copying this message yields
        // four times.
        let mut sending = pin!(a.send_timeout(&message, Duration::ZERO));
        assert!(sending.as_mut().now_or_never().is_none());
        tokio::time::sleep(Duration::from_millis(5)).await;
        sending.await.unwrap();
        assert_pattern(&b.recv().await.unwrap().unwrap(), 1, LEN);
    });
}
