//! The short tables of docs/performance.md. Each is `None` unless all its comparisons have been run.

use ringway_benches::{quantile, size_name};

use crate::comparisons::one_sided::{
    self, CACHED_SOCKET, DELAYED_TITLE, MEMCPY, MOONCAKE, NIXL, ONE_PAGE, OWN_MEMORY, REGION,
};
use crate::comparisons::{
    self, BIG_ROUND_TRIP_SIZES, BIG_STREAM_SIZES, BUFFERED_RUSTLS, FLOOR, FLOOR_SIZES, ICEORYX2,
    OWNED_SIZES, PERFTEST, RUSTLS, SMALL_STREAM_SIZES, SOCKET, TCP_SIZES, TLS_SIZES, UCX, ZEROMQ,
};
use crate::format::{digits, duration, figure, table};
use crate::measurement::Group;
use crate::paths::Path;
use crate::results::Results;
use crate::workload::Workload;

/// A peer counts as faster if it leads by this factor, which is about the spread between runs.
const LEAD: f64 = 1.05;
/// The cell of an entry that is not in the comparison, or was absent.
const NO_FIGURE: &str = "–";

/// A column's heading, and what its cells hold.
type Column = (&'static str, Cell);

#[derive(Clone, Copy)]
enum Cell {
    /// The median of the entry with this name.
    Median(&'static str),
    /// This quantile of the samples: the lowest among the entries with this name.
    Quantile(&'static str, f64),
    /// The first entry's time over that of the entry with this name.
    TimeRatio(&'static str),
    /// The rate of the entry with the first name over that of the entry with the second.
    RateRatio(&'static str, &'static str),
}

const PLAIN: Column = ("Plain", Cell::Median(Path::Plain.name()));
const IN_PLACE: Column = ("In place", Cell::Median(Path::InPlace.name()));
const BATCHED: Column = ("Batched", Cell::Median(Path::Batched.name()));
const UNTOUCHED: Column = ("Untouched", Cell::Median(Path::Untouched.name()));
const PLAIN_P99: Column = ("Plain, p99", Cell::Quantile(Path::Plain.name(), 0.99));

const fn peer(name: &'static str) -> Column {
    (name, Cell::Median(name))
}

/// A row's label, and its comparison's title.
type Row = (String, String);

fn rows(rows: &[(&str, &str)]) -> Vec<Row> {
    rows.iter().map(|&(label, title)| (label.into(), title.into())).collect()
}

/// A row for each size, which takes the place of `{}` in the label and the title.
fn rows_by_size(label: &str, title: &str, sizes: &[usize]) -> Vec<Row> {
    let names = sizes.iter().map(|&len| size_name(len));
    names.map(|size| (label.replace("{}", &size), title.replace("{}", &size))).collect()
}

/// A row for each size of a page and each direction.
fn rows_of_pages(link: &str) -> Vec<Row> {
    let row = |(page_size, direction)| {
        (
            format!("{} {direction}", size_name(page_size)),
            one_sided::title(link, page_size, direction),
        )
    };
    one_sided::cases().map(row).collect()
}

/// Each table, after the name of its markers.
pub(crate) fn all(results: &Results) -> Vec<(&'static str, Option<String>)> {
    vec![
        ("machine", machine(results)),
        ("round-trips", round_trips(results)),
        ("floor", floor(results)),
        ("small-streams", small_streams(results)),
        ("owned", owned(results)),
        ("big-buffers", big_buffers(results)),
        ("untouched", untouched(results)),
        ("tcp-requests", tcp_requests(results)),
        ("tcp-streams", tcp_streams(results)),
        ("tls", tls(results)),
        ("bursts", bursts(results)),
        ("idle", idle(results)),
        ("rdma", rdma(results)),
        ("pages-shm", pages_shm(results)),
        ("pages-tcp", pages_tcp(results)),
        ("pages-rdma", pages_rdma(results)),
        ("pages-delay", pages_delay(results)),
        ("behind", behind(results)),
    ]
}

fn machine(results: &Results) -> Option<String> {
    whole_host_run(results)?;
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let line = info.lines().find(|line| line.starts_with("model name"));
    let model = line.and_then(|line| line.split_once(": ")).map_or("unknown", |(_, model)| model);
    let row = vec![model.into(), duration(results.usual_floor_ns)];
    Some(table(&["Processor", "Distance between the two cores"], &[row]))
}

fn round_trips(results: &Results) -> Option<String> {
    let rows = rows(&[
        ("Default settings", "shm, plain 64 B round trip"),
        ("Both ends on one core", "shm on one core, plain 64 B round trip"),
        ("Both ends with `Wait::Sleep`", "shm with sleeping ends, plain 64 B round trip"),
    ]);
    let socket = ("Unix socket", Cell::Median(SOCKET));
    let columns = [PLAIN, PLAIN_P99, IN_PLACE, peer(UCX), peer(ICEORYX2), peer(ZEROMQ), socket];
    draw(results, "64 B round trip", &columns, rows)
}

fn floor(results: &Results) -> Option<String> {
    let rows = rows_by_size("{}", "shm, in-place {} round trip", &FLOOR_SIZES);
    let columns = [IN_PLACE, ("Floor", Cell::Median(FLOOR)), ("Ratio", Cell::TimeRatio(FLOOR))];
    draw(results, "Round trip", &columns, rows)
}

fn small_streams(results: &Results) -> Option<String> {
    let rows = rows_by_size("{}", "shm, plain {} stream", &SMALL_STREAM_SIZES);
    let columns = [PLAIN, IN_PLACE, BATCHED, peer(UCX), peer(ICEORYX2), peer(ZEROMQ)];
    draw(results, "Stream", &columns, rows)
}

fn owned(results: &Results) -> Option<String> {
    let rows = rows_by_size("{}", "shm, owned {} stream", &OWNED_SIZES);
    let columns = [("`recv`", PLAIN.1), ("`recv_ref`", Cell::Median(Path::Borrowed.name()))];
    draw(results, "Stream from `send`", &columns, rows)
}

fn big_buffers(results: &Results) -> Option<String> {
    let rows = [
        rows_by_size("{} stream", "shm, in-place {} stream", &BIG_STREAM_SIZES),
        rows_by_size("{} round trip", "shm, in-place {} round trip", &BIG_ROUND_TRIP_SIZES),
    ];
    draw(results, "Work", &[PLAIN, IN_PLACE, peer(ICEORYX2), peer(ZEROMQ)], rows.concat())
}

fn untouched(results: &Results) -> Option<String> {
    let rows = rows(&[
        ("1 MiB stream", "shm, untouched 1 MiB stream"),
        ("64 MiB round trip", "shm, untouched 64 MiB round trip"),
    ]);
    draw(results, "Work", &[UNTOUCHED], rows)
}

fn tcp_requests(results: &Results) -> Option<String> {
    let rows = rows(&[
        ("Round trip", "TCP, plain 64 B round trip"),
        ("Two sends, then a reply", "TCP, plain 64 B request in two parts"),
    ]);
    let columns = [PLAIN, PLAIN_P99, peer(UCX), peer(ZEROMQ), ("Socket", Cell::Median(SOCKET))];
    draw(results, "64 B messages", &columns, rows)
}

fn tcp_streams(results: &Results) -> Option<String> {
    let rows = rows_by_size("{}", "TCP, plain {} stream", &TCP_SIZES);
    draw(results, "Stream", &[PLAIN, BATCHED, peer(ZEROMQ), ("Socket", Cell::Median(SOCKET))], rows)
}

fn tls(results: &Results) -> Option<String> {
    let rows = [
        rows(&[("64 B round trip", "TLS, plain 64 B round trip")]),
        rows_by_size("{} stream", "TLS, plain {} stream", &TLS_SIZES),
    ];
    let ratio = ("Speed of plain over rustls", Cell::RateRatio(Path::Plain.name(), RUSTLS));
    draw(
        results,
        "Work",
        &[PLAIN, peer(RUSTLS), ratio, BATCHED, peer(BUFFERED_RUSTLS)],
        rows.concat(),
    )
}

fn bursts(results: &Results) -> Option<String> {
    let rows = rows(&[
        ("Shared memory; the sender sleeps", "shm, plain 64 B burst, then sleeping"),
        ("Shared memory; the sender computes", "shm, plain 64 B burst, then computing"),
        ("TCP; the sender sleeps", "TCP, plain 64 B burst, then sleeping"),
        ("TCP; the sender computes", "TCP, plain 64 B burst, then computing"),
    ]);
    let columns = [PLAIN, PLAIN_P99, peer(ZEROMQ), ("ZeroMQ, p99", Cell::Quantile(ZEROMQ, 0.99))];
    draw(results, "Delay of the last message", &columns, rows)
}

fn idle(results: &Results) -> Option<String> {
    let rows = rows(&[
        ("Shared memory", "shm, plain 64 B every 200 µs"),
        ("TCP", "TCP, plain 64 B every 200 µs"),
    ]);
    let columns = [PLAIN, peer(ZEROMQ), ("Socket", Cell::Median(SOCKET))];
    draw(results, "Receiver's share of a core", &columns, rows)
}

fn rdma(results: &Results) -> Option<String> {
    let rows = rows(&[
        ("Write ring, 64 B round trip", "write ring, plain 64 B round trip"),
        ("Write ring, 64 B stream", "write ring, plain 64 B stream"),
        ("Write ring, 1 MiB stream", "write ring, untouched 1 MiB stream"),
        ("Send/receive, 64 B round trip", "send/receive, plain 64 B round trip"),
        ("Send/receive, 64 B stream", "send/receive, plain 64 B stream"),
        ("Send/receive, 1 MiB stream", "send/receive, untouched 1 MiB stream"),
    ]);
    let columns = [PLAIN, BATCHED, UNTOUCHED, peer(PERFTEST), peer(UCX)];
    draw(results, "On emulated Soft-RoCE", &columns, rows)
}

fn pages_shm(results: &Results) -> Option<String> {
    let columns = [
        ("`Region::new`", Cell::Median(REGION)),
        ("`Region::register`", Cell::Median(OWN_MEMORY)),
        peer(MEMCPY),
        peer(NIXL),
        ("`new` / memcpy", Cell::RateRatio(REGION, MEMCPY)),
        ("`new` / NIXL", Cell::RateRatio(REGION, NIXL)),
        ("`register` / NIXL", Cell::RateRatio(OWN_MEMORY, NIXL)),
    ];
    draw(results, "Shared memory", &columns, rows_of_pages("shm"))
}

fn pages_tcp(results: &Results) -> Option<String> {
    let columns = [
        ("Ringway", Cell::Median(REGION)),
        ("Socket", Cell::Median(SOCKET)),
        ("Socket, one buffer", Cell::Median(CACHED_SOCKET)),
        peer(NIXL),
        peer(MOONCAKE),
        ("Ringway / socket", Cell::RateRatio(REGION, SOCKET)),
        ("Ringway / NIXL", Cell::RateRatio(REGION, NIXL)),
        ("Ringway / Mooncake", Cell::RateRatio(REGION, MOONCAKE)),
    ];
    draw(results, "TCP on loopback", &columns, rows_of_pages("TCP"))
}

fn pages_rdma(results: &Results) -> Option<String> {
    let ratio = ("Ringway / perftest", Cell::RateRatio(REGION, PERFTEST));
    let columns = [("Ringway", Cell::Median(REGION)), peer(PERFTEST), ratio];
    draw(results, "On emulated Soft-RoCE", &columns, rows_of_pages("RDMA"))
}

fn pages_delay(results: &Results) -> Option<String> {
    let columns = [
        ("100 pages", Cell::Median(REGION)),
        ("One page", Cell::Median(ONE_PAGE)),
        ("Round trips", Cell::TimeRatio(ONE_PAGE)),
    ];
    draw(results, "With 10 ms of delay", &columns, rows(&[("4 KiB read", DELAYED_TITLE)]))
}

/// All work with messages on one host at which another library or a socket leads the plain path.
fn behind(results: &Results) -> Option<String> {
    let mut rows = Vec::new();
    for group in whole_host_run(results)? {
        let comparison = group.comparison();
        let plain = group.named(Path::Plain.name());
        let leader = group.best(|entry| !entry.is_ringway() && entry.name != FLOOR);
        let Some(((_, plain), (leader, theirs))) = plain.zip(leader) else { continue };
        // The table for TLS has its own ratios.
        if plain < theirs * LEAD || comparison.is_tls() {
            continue;
        }
        let other = group.best(|entry| entry.is_ringway() && entry.name != Path::Plain.name());
        let work = comparison.title.replace("plain ", "").replace("in-place ", "");
        let unit = if comparison.workload == Workload::Paced { ", share of a core" } else { "" };
        rows.push(vec![
            label(results, group, &format!("{work}{unit}")),
            figure(comparison, plain),
            other.map_or(NO_FIGURE.into(), |(_, median)| figure(comparison, median)),
            format!("{}, {}", comparison.entries[leader].name, figure(comparison, theirs)),
        ]);
    }
    Some(table(&["Work", "Plain", "In place or batched", "The leader"], &rows))
}

fn whole_host_run<'a>(results: &'a Results) -> Option<Vec<&'a Group<'a>>> {
    comparisons::all(None).iter().map(|comparison| results.get(&comparison.title)).collect()
}

fn draw(results: &Results, corner: &str, columns: &[Column], rows: Vec<Row>) -> Option<String> {
    let mut header = vec![corner];
    header.extend(columns.iter().map(|(heading, _)| heading));
    let mut lines = Vec::new();
    for (text, title) in rows {
        let group = results.get(&title)?;
        let mut line = vec![label(results, group, &text)];
        line.extend(columns.iter().map(|(_, cell)| cell.text(group).unwrap_or(NO_FIGURE.into())));
        lines.push(line);
    }
    Some(table(&header, &lines))
}

/// A row's label, which names the distance between the cores if that is not the run's usual one.
fn label(results: &Results, group: &Group, text: &str) -> String {
    if results.is_usual(group) {
        return text.into();
    }
    format!("{text} (at a distance of {})", duration(group.floor_ns()))
}

impl Cell {
    fn text(self, group: &Group) -> Option<String> {
        Some(match self {
            Self::Median(name) => figure(group.comparison(), group.named(name)?.1),
            Self::Quantile(name, share) => {
                let entries = group.comparison().entries.iter().zip(&group.measurement.samples);
                let named =
                    entries.filter(|(entry, samples)| entry.name == name && !samples.is_empty());
                duration(named.map(|(_, samples)| quantile(samples, share)).reduce(f64::min)?)
            }
            Self::TimeRatio(name) => digits(quantile(&group.ratios(0, group.named(name)?.0), 0.5)),
            Self::RateRatio(ours, theirs) => {
                digits(quantile(&group.ratios(group.named(theirs)?.0, group.named(ours)?.0), 0.5))
            }
        })
    }
}
