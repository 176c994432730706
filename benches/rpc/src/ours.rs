//! The raw connection and ringway-rpc, each used in its fastest way and doing the same work.

use ringway::Connection;
use ringway_benches::{Result, check, fill};
use ringway_rpc::{Client, InPlace, Request};

use crate::{Body, Caller, LEN};

pub const ECHO: u16 = 1;

/// The most messages for one doorbell. A quarter of the depth lets both ends work at once.
fn run_length(depth: u64) -> u64 {
    depth.div_ceil(4)
}

pub fn serve_raw(conn: Connection, batches: bool) -> Result {
    let (mut tx, mut rx) = conn.into_split();
    if !batches {
        while let Some(message) = rx.recv_ref()? {
            tx.send(&message)?;
        }
    }
    let mut batch = tx.batch();
    while rx.drain(|message| batch.send(message).expect("the client reads"))?.is_some() {
        batch.flush()?;
    }
    Ok(())
}

pub fn raw(conn: &mut Connection, depth: u64, count: u64) -> Result {
    if depth == 1 {
        return (0..count).try_for_each(|serial| {
            let mut slot = conn.reserve(LEN)?;
            fill(&mut slot, serial);
            slot.send()?;
            check(&conn.recv_ref()?.ok_or("the server has closed")?, LEN, serial);
            Ok(())
        });
    }
    let (mut sent, mut received) = (0, 0);
    while received < count {
        while sent < count.min(received + depth) {
            let (mut batch, end) =
                (conn.batch(), count.min(received + depth).min(sent + run_length(depth)));
            for serial in std::mem::replace(&mut sent, end)..end {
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
        return (0..count).try_for_each(|serial| {
            Ok(client.call_ref(request(serial), |reply| check(&reply, LEN, serial))?)
        });
    }
    let (mut sent, mut received) = (0, 0);
    while received < count {
        while sent < count.min(received + depth) {
            let (mut batch, end) =
                (client.batch(), count.min(received + depth).min(sent + run_length(depth)));
            for serial in std::mem::replace(&mut sent, end)..end {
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

impl Caller for ringway_rpc::tokio::Client {
    async fn round_trip(&mut self, body: Body) -> Result<bool> {
        Ok(*self.call(Request::new(ECHO, body)).await? == body)
    }
}
