//! Every way of sending against every way of receiving, in a seeded order and with seeded settings.

use std::io::Write;
use std::time::Duration;

use fastrand::Rng;
use ringway::{Config, ErrorKind, ReceiveHalf, Result, SendHalf, Wait};
use ringway_tests::*;

use super::support::*;

fn settings(t: &Target, rng: &mut Rng) -> Config {
    t.config()
        .ring_size((4 * KIB) << rng.u32(..6))
        .receive_buffer_size(512 << rng.u32(..5))
        .max_in_flight((4 * KIB) << rng.u32(..10))
        .pool_limit(if rng.bool() { 512 * KIB } else { 64 * MIB })
        .untrusted(rng.u8(..4) == 0)
        .wait(if rng.bool() { Wait::Sleep } else { Wait::Adaptive })
}

/// Tries to send message `*next`, and in a batch some after it.
fn send_some(tx: &mut SendHalf<'_>, next: &mut u64, count: u64, rng: &mut Rng) -> Result<()> {
    let message = pattern(*next, mixed_len(*next));
    let brief = Duration::from_micros(rng.u64(..200));
    let pooled = |pool: &ringway::Pool, message: &[u8]| {
        pool.alloc(message.len()).map(|mut buf| {
            buf.copy_from_slice(message);
            buf
        })
    };
    match rng.u8(..9) {
        0 => tx.send(&message)?,
        1 => tx.try_send(&message)?,
        2 => tx.send_urgent_timeout(&message, brief)?,
        3 => {
            let mut slot = tx.reserve(message.len() + rng.usize(..2000))?;
            slot.truncate(message.len());
            slot.copy_from_slice(&message);
            slot.send()?;
        }
        4 => {
            let mut writer = tx.writer();
            message.chunks(rng.usize(100..5000)).try_for_each(|piece| writer.write_all(piece))?;
            writer.send()?;
        }
        5 => tx.send_buf_timeout(pooled(tx.pool(), &message)?, brief)?,
        6 => {
            tx.reserve(mixed_len(rng.u64(..)))?.fill(0xff);
            return Ok(());
        }
        _ => {
            let mut batch = tx.batch();
            for n in *next..count.min(*next + rng.u64(..20)) {
                let message = pattern(n, mixed_len(n));
                let header = pattern(n, rng.usize(..=256));
                let pool = batch.pool().clone();
                let shared = || pooled(&pool, &message).map(ringway::Buf::freeze);
                match rng.u8(..12) {
                    0 => _ = batch.send_shared(&header, &shared()?)?,
                    1 => _ = batch.try_send_shared(&header, &shared()?)?,
                    2 => _ = batch.send_shared_timeout(&header, &shared()?, brief)?,
                    _ => batch.send(&message)?,
                }
                *next += 1;
            }
            return Ok(());
        }
    }
    *next += 1;
    Ok(())
}

/// Tries to receive message `*next`, and in a drain some after it.
fn receive_some(rx: &mut ReceiveHalf<'_>, next: &mut u64, rng: &mut Rng) -> Result<()> {
    let brief = Duration::from_micros(rng.u64(..200));
    let len = mixed_len(*next);
    let mut check = |header: &[u8], payload: &[u8]| {
        assert_pattern(header, *next, header.len());
        assert_pattern(payload, *next, mixed_len(*next));
        *next += 1;
    };
    let mut check_owned = |message: ringway::Message| check(message.header(), &message);
    match rng.u8(..16) {
        0..3 => check_owned(unwrap_message(rx.recv())),
        3..6 => {
            if let Some(message) = rx.try_recv()?.message() {
                check_owned(message);
            }
        }
        6 => _ = rx.wait_urgent_timeout(brief),
        // A peek is rare, since no payload is fetched ahead after the first one.
        7 if rng.u8(..50) == 0 => {
            assert_eq!(unwrap_message(rx.peek()).len, len);
            let buf = rx.pool().try_alloc(len)?;
            let place = buf.as_ptr();
            rx.land_in(buf).unwrap();
            let message = unwrap_message(rx.recv());
            assert_eq!(message.as_ptr(), place);
            check_owned(message);
        }
        7..10 => _ = rx.drain_timeout(brief, |payload| check(&[], payload))?,
        10 if rng.u8(..20) == 0 => rx.pool().trim(),
        _ => {
            let message = rx.recv_ref_timeout(brief)?.unwrap();
            check(message.header(), &message);
        }
    }
    Ok(())
}

/// Repeats `step`, through errors that lose nothing, until it has counted to `count`.
fn retry_until(count: u64, mut step: impl FnMut(&mut u64) -> Result<()>) {
    use ErrorKind::{Full, PoolExhausted, TimedOut};
    let mut next = 0;
    while next < count {
        if let Err(error) = step(&mut next) {
            assert!(matches!(error.kind(), Full | PoolExhausted | TimedOut), "{error:?}");
            std::thread::yield_now();
        }
    }
}

#[scenario]
fn every_way_of_sending_works_with_every_way_of_receiving(t: &Target) {
    let mut rng = Rng::with_seed(seed());
    let rounds = if is_full_run() { 100 } else { 6 };
    for _ in 0..rounds {
        let (mut a, mut b) = t.pair_of(&settings(t, &mut rng), &settings(t, &mut rng));
        let count = t.scale(3000) as u64;
        std::thread::scope(|scope| {
            for (mut tx, mut rx) in [a.split(), b.split()] {
                let mut sending = rng.fork();
                let mut receiving = rng.fork();
                scope.spawn(move || {
                    retry_until(count, |n| send_some(&mut tx, n, count, &mut sending))
                });
                scope.spawn(move || {
                    retry_until(count, |n| receive_some(&mut rx, n, &mut receiving))
                });
            }
        });
        a.close().unwrap();
        assert_ends(b.recv());
    }
}
