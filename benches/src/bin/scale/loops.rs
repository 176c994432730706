//! What each kind of event loop adds to a round trip.

use ringway_benches::{Result, check};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{LEN, TURN, Variant, compare, message, ping_pong, timed};
use crate::servers::{Server, Setup};

pub(crate) fn run(setup: &Setup) -> Result {
    let direct = Server::start(setup, "direct")?;
    let reactor = Server::start(setup, "reactor")?;
    let poller = Server::start(setup, "poller")?;
    let mut variants = [
        ("direct", ping_pong(&direct.address)?),
        ("reactor", ping_pong(&reactor.address)?),
        ("poller", ping_pong(&poller.address)?),
    ];
    compare("Round trip, by the server's loop", TURN, &mut variants)?;
    drop(variants);
    compare_on_tokio(setup)
}

/// Each turn runs in a spawned task, which takes the connection and then gives it back.
fn compare_on_tokio(setup: &Setup) -> Result {
    let ringway_server = Server::start(setup, "tokio")?;
    let unix_server = Server::start(setup, "unix")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;

    let connecting = ringway::tokio::Connection::connect(&ringway_server.address);
    let mut idle_conn = Some(runtime.block_on(connecting)?);
    let over_ringway = |time| {
        let mut conn = idle_conn.take().ok_or("lost")?;
        let (conn, nanos) = runtime.block_on(runtime.spawn(async move {
            let nanos = timed!(time, |serial| {
                conn.send(&message(serial)).await?;
                check(&conn.recv_ref().await?.ok_or("closed")?, LEN, serial);
            });
            Result::Ok((conn, nanos))
        }))??;
        idle_conn = Some(conn);
        Ok(nanos)
    };

    let connecting = tokio::net::UnixStream::connect(&unix_server.address);
    let mut idle_stream = Some(runtime.block_on(connecting)?);
    let over_unix = |time| {
        let mut stream = idle_stream.take().ok_or("lost")?;
        let (stream, nanos) = runtime.block_on(runtime.spawn(async move {
            let mut answer = [0; LEN];
            let nanos = timed!(time, |serial| {
                stream.write_all(&message(serial)).await?;
                stream.read_exact(&mut answer).await?;
                check(&answer, LEN, serial);
            });
            Result::Ok((stream, nanos))
        }))??;
        idle_stream = Some(stream);
        Ok(nanos)
    };

    let mut variants: [(_, Variant<'_>); 2] =
        [("UnixStream", Box::new(over_unix)), ("ringway::tokio", Box::new(over_ringway))];
    compare("Round trip, with tokio at both ends", TURN, &mut variants)
}
