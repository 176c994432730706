//! The raw connection and ringway-rpc, each used in its fastest way and doing the same work.

use std::ops::Range;

use ringway::Connection;
use ringway_benches::{Result, check, fill};
use ringway_rpc::{Client, InPlace, Request};
use tokio::task::JoinSet;

use crate::echo::{Body, Caller, LEN, call_in_turn};

pub const ECHO: u16 = 1;

/// The serial numbers of the next batch, within `depth` in flight and `count` in all.
/// A batch has at most a quarter of the depth, which lets both ends work at once.
fn next_batch(sent: u64, received: u64, depth: u64, count: u64) -> Range<u64> {
    sent..count.min(received + depth).min(sent + depth.div_ceil(4))
}

pub fn echo_singly(conn: Connection) -> Result {
    let (mut tx, mut rx) = conn.into_split();
    while let Some(message) = rx.recv_ref()? {
        tx.send(&message)?;
    }
    Ok(())
}

pub fn echo_in_batches(conn: Connection) -> Result {
    let (mut tx, mut rx) = conn.into_split();
    let mut batch = tx.batch();
    while rx.drain(|message| batch.send(message).expect("the client reads"))?.is_some() {
        batch.flush()?;
    }
    Ok(())
}

pub fn raw(conn: &mut Connection, depth: u64, count: u64) -> Result {
    if depth == 1 {
        for serial in 0..count {
            let mut slot = conn.reserve(LEN)?;
            fill(&mut slot, serial);
            slot.send()?;
            check(&conn.recv_ref()?.ok_or("the server has closed")?, LEN, serial);
        }
        return Ok(());
    }
    let mut sent = 0;
    let mut received = 0;
    while received < count {
        while sent < count.min(received + depth) {
            let serials = next_batch(sent, received, depth, count);
            sent = serials.end;
            let mut batch = conn.batch();
            for serial in serials {
                let mut slot = batch.reserve(LEN)?;
                fill(&mut slot, serial);
                slot.send()?;
            }
        }
        let each = |message: &[u8]| {
            check(message, LEN, received);
            received += 1;
        };
        conn.drain(each)?.ok_or("the server has closed")?;
    }
    Ok(())
}

pub fn rpc(client: &mut Client, depth: u64, count: u64) -> Result {
    let request = |serial| Request::new(ECHO, InPlace::new(LEN, move |to| fill(to, serial)));
    if depth == 1 {
        for serial in 0..count {
            client.call_ref(request(serial), |reply| check(&reply, LEN, serial))?;
        }
        return Ok(());
    }
    let mut sent = 0;
    let mut received = 0;
    while received < count {
        while sent < count.min(received + depth) {
            let serials = next_batch(sent, received, depth, count);
            sent = serials.end;
            let mut batch = client.batch();
            for serial in serials {
                batch.start(request(serial));
            }
        }
        client.drain(|_, reply| {
            check(&reply.expect("the server answers"), LEN, received);
            received += 1;
        });
    }
    Ok(())
}

/// Makes `count` calls from `depth` tasks. Cancelling it aborts them.
pub async fn in_tasks(client: &ringway_rpc::tokio::Client, depth: u64, count: u64) -> Result {
    let mut tasks = JoinSet::new();
    for first in 0..depth {
        tasks.spawn(call_in_turn(client.clone(), first, depth, count));
    }
    tasks.join_all().await.into_iter().collect()
}

impl Caller for ringway_rpc::tokio::Client {
    async fn round_trip(&mut self, body: Body) -> Result<bool> {
        Ok(*self.call(Request::new(ECHO, body)).await? == body)
    }
}
