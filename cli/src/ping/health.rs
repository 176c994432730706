//! Pings that the listener's library answers, with how long its application has kept clients waiting.

use ringway::{Config, Health, PingReply};
use serde_json::json;

use super::options::Args;
use super::times::Times;
use crate::bench::report::nanos;
use crate::exit::{Failure, Result, Status};

/// `first` is the reply to the first ping, which has been made already.
pub(super) fn run(args: &Args, config: &Config, first: PingReply) -> Result {
    let mut times = Times::default();
    report(args, &mut times, &first)?;
    while times.wait_for_next(args) {
        report(args, &mut times, &ringway::ping_with(&args.address, config)?)?;
    }
    times.print_summary(args, "answered")
}

fn report(args: &Args, times: &mut Times, reply: &PingReply) -> Result {
    let ns = times.add(reply.round_trip);
    let Health { waiting_requests, longest_wait, .. } = reply.health;
    let waited = nanos(longest_wait.as_nanos() as f64);
    let waiting = match waiting_requests {
        0 => "no request waits to be accepted".into(),
        1 => format!("1 request has waited {waited} to be accepted"),
        count => format!("{count} requests wait to be accepted, the oldest for {waited}"),
    };
    let printed = args.print(
        format!("reply {}: {}, {waiting}", times.count, nanos(ns as f64)),
        json!({
            "reply": times.count,
            "round_trip_ns": ns,
            "waiting_requests": waiting_requests,
            "longest_wait_ns": u64::try_from(longest_wait.as_nanos()).unwrap_or(u64::MAX),
        }),
    );
    // This is checked before `printed`, since a closed pipe counts as success and must not hide a failure.
    if longest_wait > args.max_wait {
        let text =
            format!("{} is stuck: {waiting}, and --max-wait is {:?}", args.address, args.max_wait);
        return Err(Failure::new(Status::NoConnection, text));
    }
    Ok(printed?)
}
