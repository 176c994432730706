//! `ringway ping`: one checked round trip at a time to a `bench --listen` peer.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use ringway::{Address, Connection, ErrorKind};
use serde_json::json;

use crate::bench::options::{ModeArg, Wait, size, time};
use crate::bench::payload::{MessageWriter, SendPath, is_intact};
use crate::bench::protocol::{
    Counters, Hello, PeerTask, RoundSpec, peer_closed, reply_to, wrong_reply,
};
use crate::bench::report::{SOFT_ROCE, describe, is_soft_roce, link_json, nanos};
use crate::exit::{Failure, Result, Status};
use crate::text::bytes;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Where `ringway bench --listen` runs
    address: Address,

    /// How many round trips to make; 0 goes on until Ctrl-C
    #[arg(short, long, default_value_t = 4)]
    count: u64,

    /// The pause between two
    #[arg(short, long, value_name = "TIME", value_parser = time, default_value = "250ms")]
    interval: Duration,

    /// The bytes in each message; K, M and G are powers of 1,024, and kB, MB and GB of 1,000
    #[arg(short, long, value_parser = size, default_value = "64")]
    size: usize,

    /// How long to wait for the connection, and for each reply
    #[arg(short, long, value_name = "TIME", value_parser = time, default_value = "10s")]
    timeout: Duration,

    #[command(flatten)]
    mode: ModeArg,

    /// Print each line as a JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result {
    let hello = Hello::new(1, Wait::Adaptive, None);
    let config = hello.config().connect_timeout(args.timeout);
    let mut conn = hello.connect(&args.address, args.mode.apply(config, &args.address)?)?;
    match ping(&mut conn, args) {
        Ok(()) => Ok(conn.close()?),
        Err(failure) => {
            conn.abort();
            Err(failure)
        }
    }
}

fn ping(conn: &mut Connection, args: &Args) -> Result {
    let print = |text: String, json: serde_json::Value| {
        writeln!(io::stdout(), "{}", if args.json { json.to_string() } else { text })
    };
    let mut heading = format!("{} to {}", bytes(args.size as u64), describe(conn.info()));
    if is_soft_roce(conn.info()) {
        heading.extend(["\n", SOFT_ROCE]);
    }
    print(heading, json!({ "link": link_json(conn.info()), "size": args.size }))?;

    RoundSpec { task: PeerTask::Echo, len: args.size, path: SendPath::Reserve }.send(conn)?;
    let mut writer = MessageWriter::new(args.size, SendPath::Reserve);
    let mut count = 0;
    let mut min = u64::MAX;
    let mut max = 0;
    let mut sum = 0;
    while count < args.count || args.count == 0 {
        if count > 0 {
            std::thread::sleep(args.interval);
        }
        let start = Instant::now();
        writer.send(conn, count)?;
        let reply = match conn.recv_ref_timeout(args.timeout) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                let text = format!("no reply from {} in {:?}", args.address, args.timeout);
                return Err(Failure::new(Status::NoConnection, text));
            }
            reply => reply?.ok_or_else(peer_closed)?,
        };
        let ns = start.elapsed().as_nanos() as u64;
        if !is_intact(&reply, args.size, reply_to(count)) {
            return Err(wrong_reply(count));
        }
        count += 1;
        min = min.min(ns);
        max = max.max(ns);
        sum += ns;
        print(
            format!("reply {count}: {}", nanos(ns as f64)),
            json!({ "reply": count, "round_trip_ns": ns }),
        )?;
    }
    // An empty message ends the round.
    conn.send(&[])?;
    Counters::confirm(conn, count)?;
    let mean = sum / count;
    let [min_text, mean_text, max_text] = [min, mean, max].map(|ns| nanos(ns as f64));
    Ok(print(
        format!("{count} intact: min {min_text}, mean {mean_text}, max {max_text}"),
        json!({ "replies": count, "ns": { "min": min, "mean": mean, "max": max } }),
    )?)
}
