//! An end on tokio, whose calls are often cancelled.

use std::sync::Barrier;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join;
use ringway::tokio::{Receiver, Sender, alloc};
use ringway::{Connection, Result};
use tokio::time::{sleep, timeout};

use super::end::{BACKOFF, Receiving, Sending, report};
use super::plan::Ending;
use super::report::{Outcome, Report};

pub(super) fn run(
    conn: Connection,
    mut output: Sending,
    mut input: Receiving,
    start: &Barrier,
) -> Report {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    start.wait();
    let closing = runtime.block_on(async {
        let (mut tx, rx) = ringway::tokio::Connection::from(conn).into_split();
        let sender = async {
            send(&mut tx, &mut output).await;
            match output.ending {
                Ending::Close => return (None, Outcome::of(tx.close().await)),
                Ending::Finish => {
                    // If this fails, the later close reports the same failure.
                    Outcome::of(tx.finish());
                    return (Some(tx), Outcome::Skipped);
                }
                Ending::Drop => drop(tx),
                Ending::Abort => tx.abort(),
            }
            (None, Outcome::Skipped)
        };
        match join(sender, receive(rx, &mut input)).await.0 {
            (Some(finished), _) => Outcome::of(finished.close().await),
            (None, closing) => closing,
        }
    });
    report(&output, &mut input, closing)
}

/// Runs `call`. Depending on `choice`, which is below 4, cancels it after one poll, after a
/// millisecond, or never.
async fn cancellable<T>(choice: u8, call: impl Future<Output = T>) -> Option<T> {
    match choice {
        0 => call.now_or_never(),
        1 => timeout(Duration::from_millis(1), call).await.ok(),
        _ => Some(call.await),
    }
}

async fn send(tx: &mut Sender, output: &mut Sending) {
    while let Some(message) = output.upcoming() {
        match cancellable(output.rng.u8(..4), send_by(output.rng.u8(..5), tx, message)).await {
            None => {}
            Some(Ok(())) => output.traffic.advance(message.len()),
            Some(Err(error)) => {
                let is_shortage = output.record_failure(&error);
                if is_shortage {
                    sleep(BACKOFF).await;
                }
            }
        }
    }
    output.check_stays_failed(|| tx.try_send(b"late"));
}

async fn send_by(path: u8, tx: &mut Sender, message: &[u8]) -> Result<()> {
    match path {
        0 => tx.send(message).await,
        1 => tx.send_urgent(message).await,
        2 => {
            let mut slot = tx.reserve(message.len()).await?;
            slot.copy_from_slice(message);
            slot.send()
        }
        _ => {
            let mut buf = alloc(tx.pool(), message.len()).await?;
            buf.copy_from_slice(message);
            if path == 3 {
                Ok(tx.send_buf(buf).await?)
            } else {
                tx.send_shared(&[], &buf.freeze()).await.map(drop)
            }
        }
    }
}

async fn receive(mut rx: Receiver, input: &mut Receiving) {
    while !input.is_over() {
        match cancellable(input.rng.u8(..4), receive_one(&mut rx, input)).await {
            None | Some(Ok(Some(()))) => {}
            Some(Ok(None)) => input.outcome = Some(Outcome::Done),
            Some(Err(error)) => {
                let is_shortage = input.record_failure(&error);
                if is_shortage {
                    sleep(BACKOFF).await;
                }
            }
        }
    }
    input.check_end_repeats(|| rx.try_recv());
}

async fn receive_one(rx: &mut Receiver, input: &mut Receiving) -> Result<Option<()>> {
    Ok(match input.rng.u8(..3) {
        0 => rx.recv().await?.map(|message| input.keep(message)),
        1 => rx.recv_ref().await?.map(|message| input.traffic.check(&message)),
        _ => rx.drain(|message| input.traffic.check(message)).await?.map(drop),
    })
}
