//! One checked round trip at a time to a `bench --listen` peer.

use std::time::Instant;

use ringway::{Config, Connection, ErrorKind};
use serde_json::json;

use super::options::Args;
use super::times::Times;
use crate::bench::options::Wait;
use crate::bench::payload::{MessageWriter, SendPath, is_intact};
use crate::bench::protocol::{
    Counters, Hello, PeerTask, RoundSpec, peer_closed, reply_to, wrong_reply,
};
use crate::bench::report::{SOFT_ROCE, describe, is_soft_roce, link_json, nanos};
use crate::exit::{Failure, Result, Status};
use crate::text::bytes;

const DEFAULT_SIZE: usize = 64;

pub(super) fn run(args: &Args, config: Config) -> Result {
    let mut conn = Hello::new(1, Wait::Adaptive, None).connect(&args.address, config)?;
    match ping(&mut conn, args) {
        Ok(()) => Ok(conn.close()?),
        Err(failure) => {
            conn.abort();
            Err(failure)
        }
    }
}

fn ping(conn: &mut Connection, args: &Args) -> Result {
    let size = args.size.unwrap_or(DEFAULT_SIZE);
    let mut heading = format!("{} to {}", bytes(size as u64), describe(conn.info()));
    if is_soft_roce(conn.info()) {
        heading.extend(["\n", SOFT_ROCE]);
    }
    args.print(heading, json!({ "link": link_json(conn.info()), "size": size }))?;

    RoundSpec { task: PeerTask::Echo, len: size, path: SendPath::Reserve }.send(conn)?;
    let mut writer = MessageWriter::new(size, SendPath::Reserve);
    let mut times = Times::default();
    while times.wait_for_next(args) {
        let number = times.count;
        let start = Instant::now();
        writer.send(conn, number)?;
        let reply = match conn.recv_ref_timeout(args.timeout) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                let text = format!("no reply from {} in {:?}", args.address, args.timeout);
                return Err(Failure::new(Status::NoConnection, text));
            }
            reply => reply?.ok_or_else(peer_closed)?,
        };
        let ns = times.add(start.elapsed());
        if !is_intact(&reply, size, reply_to(number)) {
            return Err(wrong_reply(number));
        }
        args.print(
            format!("reply {}: {}", times.count, nanos(ns as f64)),
            json!({ "reply": times.count, "round_trip_ns": ns }),
        )?;
    }
    // An empty message ends the round.
    conn.send(&[])?;
    Counters::confirm(conn, times.count)?;
    times.print_summary(args, "intact")
}
