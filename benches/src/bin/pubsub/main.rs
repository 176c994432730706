//! Measures publish and subscribe beside iceoryx2 and ZeroMQ. `scripts/compare pubsub` builds it with both.
//!
//! `pubsub [TABLE...]` prints the tables that are named, or all: `rate`, `latency`, `cost`, `waking` and `age`.

mod age;
mod feed;
#[cfg(with_iceoryx2)]
mod iceoryx;
mod ours;
mod peer;
mod tables;
mod work;
#[cfg(with_zeromq)]
mod zeromq;

use ringway_benches::Result;

type Table = (&'static str, fn() -> Result);

const TABLES: [Table; 5] = [
    ("rate", tables::rate),
    ("latency", tables::latency),
    ("cost", tables::cost),
    ("waking", tables::waking),
    ("age", age::table),
];

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--peer", rest @ ..] => work::run_peer(rest),
        ["--slow-subscriber", address, form] => age::run_subscriber(address, form),
        [] => TABLES.iter().try_for_each(|(_, print)| print()),
        names => names.iter().try_for_each(|name| {
            let table = TABLES.iter().find(|(known, _)| known == name);
            table.ok_or(format!("there is no table {name}"))?.1()
        }),
    }
}
