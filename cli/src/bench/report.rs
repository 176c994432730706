//! The results, as tables and as JSON.

use std::io::{self, Write};
use std::path::Path;

use hdrhistogram::Histogram;
use ringway::{Backend, Info, RdmaInfo, RdmaMode};
use serde_json::{Value, json};

use super::compare::{self, Comparison};
use super::measure::Row;
use super::options::{Args, Mode, name};
use super::payload::SendPath;
use super::protocol::peer_knows_plain;
use crate::json_name;
use crate::text::{bytes, escape, table};

pub(crate) struct BenchReport<'a> {
    pub(crate) args: &'a Args,
    pub(crate) info: Info,
    /// On the path of `--path`, or by default on the paths that copy nothing.
    pub(crate) tables: Tables,
    /// On the plain path, unless `--path` is given.
    pub(crate) plain: Option<Tables>,
    pub(crate) floor: Option<Comparison>,
    /// The memory of this end's rings, for one connection.
    pub(crate) ring_bytes: u64,
    /// The memory of this end's pools, for all connections together.
    pub(crate) pool_bytes: u64,
}

pub(crate) struct Tables {
    pub(crate) round_trips: Vec<Row>,
    pub(crate) streams: Vec<Row>,
}

impl Row {
    pub(crate) fn per_second(&self) -> f64 {
        self.count as f64 / self.elapsed.as_secs_f64()
    }

    pub(crate) fn bytes_per_second(&self) -> f64 {
        self.per_second() * self.spec.len as f64
    }

    pub(crate) fn percentile(&self, percent: f64) -> u64 {
        self.times.value_at_percentile(percent)
    }

    /// Copies and doorbells of both ends, for each message that either sent.
    fn costs(&self) -> [f64; 2] {
        [self.counters.copies, self.counters.doorbells]
            .map(|n| n as f64 / self.counters.received as f64)
    }

    fn json(&self) -> Value {
        let [copies, doorbells] = self.costs();
        let mut row = json!({
            "size": self.spec.len,
            "path": name(self.spec.path),
            "count": self.count,
            "seconds": self.elapsed.as_secs_f64(),
            "per_second": self.per_second(),
            "copies_per_message": copies,
            "doorbells_per_message": doorbells,
        });
        if self.times.is_empty() {
            row["bytes_per_second"] = self.bytes_per_second().into();
        } else {
            row["unsent"] = self.unsent.into();
            row["ns"] = times_json(&self.times);
        }
        row
    }
}

impl BenchReport<'_> {
    pub(crate) fn round_trip_title(&self) -> String {
        match self.args.rate {
            Some(rate) => format!("Round trip at {rate} a second, from when each was due"),
            None => "Round trip".into(),
        }
    }

    pub(crate) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write_link_and_settings(out, &self.info, self.args)?;
        let locked = if self.info.backend == Backend::Rdma { "locked" } else { "not locked" };
        let rings = bytes(self.ring_bytes);
        let pool = bytes(self.pool_bytes);
        writeln!(out, "Memory  {rings} of rings a connection and {pool} of pool here, {locked}")?;
        write_round_trips(out, &self.round_trip_title(), &self.tables.round_trips)?;
        self.write_floor(out)?;
        write_streams(out, "One-way stream", &self.tables.streams)?;
        if let Some(plain) = &self.plain {
            let title = |table: &str| format!("Plain send and recv: {}", table.to_lowercase());
            write_round_trips(out, &title(&self.round_trip_title()), &plain.round_trips)?;
            write_streams(out, &title("One-way stream"), &plain.streams)?;
        }
        let has_plain_rows = self.plain.is_some() || self.args.path == Some(SendPath::Plain);
        if has_plain_rows && !peer_knows_plain(&self.info) {
            writeln!(out, "\nThe peer is an older release, which never receives with recv.")?;
        }
        writeln!(out, "\nCopies and doorbells are per message. Every byte was written and checked.")
    }

    fn write_floor(&self, out: &mut impl Write) -> io::Result<()> {
        let Some(floor) = &self.floor else { return Ok(()) };
        writeln!(
            out,
            "At {} B: {:.2} times a bare slot ring ({} against {}; medians of {} rounds each)",
            compare::LEN,
            floor.ratio,
            nanos(floor.ringway_ns),
            nanos(floor.floor_ns),
            floor.rounds,
        )
    }

    pub(crate) fn json(&self) -> Value {
        let rows = |rows: &[Row]| rows.iter().map(Row::json).collect::<Value>();
        json!({
            "link": link_json(&self.info),
            "connections": self.args.connections,
            "wait": name(self.args.wait),
            "cores": self.args.cores,
            "rate": self.args.rate,
            "debug_build": cfg!(debug_assertions),
            "memory": {
                "ring_bytes": self.ring_bytes,
                "pool_bytes": self.pool_bytes,
                "locked": self.info.backend == Backend::Rdma,
            },
            "round_trip": rows(&self.tables.round_trips),
            "stream": rows(&self.tables.streams),
            "plain": self.plain.as_ref().map(|plain| json!({
                "round_trip": rows(&plain.round_trips),
                "stream": rows(&plain.streams),
            })),
            "peer_has_plain": peer_knows_plain(&self.info),
            "floor": self.floor.as_ref().map(|floor| json!({
                "size": compare::LEN,
                "ringway_ns": floor.ringway_ns,
                "floor_ns": floor.floor_ns,
                "ratio": floor.ratio,
                "rounds": floor.rounds,
            })),
        })
    }
}

pub(crate) fn settings(args: &Args) -> String {
    let Args { connections, wait, cores, .. } = args;
    let plural = if *connections == 1 { "" } else { "s" };
    let mut text = format!("{connections} connection{plural}, {} wait", name(*wait));
    match cores[..] {
        [own] => text += &format!(", core {own}"),
        [own, peer] => text += &format!(", cores {own} and {peer}"),
        _ => {}
    }
    if cfg!(debug_assertions) {
        text += ", debug build (slow: use --release)";
    }
    text
}

pub(crate) fn write_link_and_settings(
    out: &mut impl Write,
    info: &Info,
    args: &Args,
) -> io::Result<()> {
    writeln!(out, "Link    {}", describe(info))?;
    if is_soft_roce(info) {
        writeln!(out, "        {SOFT_ROCE}")?;
    }
    writeln!(out, "Run     {}", settings(args))
}

pub(crate) fn times_json(times: &Histogram<u64>) -> Value {
    json!({
        "min": times.min(),
        "mean": times.mean(),
        "p50": times.value_at_percentile(50.0),
        "p90": times.value_at_percentile(90.0),
        "p99": times.value_at_percentile(99.0),
        "p99_9": times.value_at_percentile(99.9),
        "p99_99": times.value_at_percentile(99.99),
        "max": times.max(),
    })
}

fn write_round_trips(out: &mut impl Write, title: &str, rows: &[Row]) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out, "\n{title}")?;
    let cells = rows.iter().map(|row| {
        let [size, path, copies, doorbells] = common_cells(row);
        let [p50, p99, p999, max] =
            [50.0, 99.0, 99.9, 100.0].map(|percent| nanos(row.percentile(percent) as f64));
        [size, path, p50, p99, p999, max, row.count.to_string(), copies, doorbells]
    });
    let header = ["SIZE", "PATH", "P50", "P99", "P99.9", "MAX", "TRIPS", "COPIES", "DOORBELLS"];
    table(out, header, cells)?;
    for row in rows.iter().filter(|row| row.unsent > 0) {
        let size = bytes(row.spec.len as u64);
        let unsent = row.unsent;
        writeln!(out, "{size} fell behind: {unsent} were never sent, and count as waiting")?;
    }
    Ok(())
}

fn write_streams(out: &mut impl Write, title: &str, rows: &[Row]) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out, "\n{title}")?;
    let cells = rows.iter().map(|row| {
        let [size, path, copies, doorbells] = common_cells(row);
        let rate = scaled(row.per_second(), "msg/s");
        [size, path, rate, scaled(row.bytes_per_second(), "B/s"), copies, doorbells]
    });
    table(out, ["SIZE", "PATH", "RATE", "BANDWIDTH", "COPIES", "DOORBELLS"], cells)
}

fn common_cells(row: &Row) -> [String; 4] {
    let [copies, doorbells] = row.costs().map(|cost| format!("{cost:.2}"));
    [bytes(row.spec.len as u64), name(row.spec.path), copies, doorbells]
}

pub(crate) const SOFT_ROCE: &str =
    "This device is Soft-RoCE, which is software: these are not a network card's figures.";

/// Only the kernel's two software drivers have a `parent` file in sysfs. The other one is iWARP, which
/// Ringway does not connect over.
pub(crate) fn is_soft_roce(info: &Info) -> bool {
    let folder = Path::new("/sys/class/infiniband");
    info.rdma.as_ref().is_some_and(|rdma| folder.join(&rdma.device).join("parent").exists())
}

fn mode(rdma: &RdmaInfo) -> String {
    name(if rdma.mode == RdmaMode::SendReceive { Mode::SendReceive } else { Mode::WriteRing })
}

fn network(rdma: &RdmaInfo) -> String {
    rdma.roce_version.map_or("InfiniBand".into(), |version| version.to_string())
}

/// The back end and the path, safe to print.
pub(crate) fn describe(info: &Info) -> String {
    escape(match (&info.rdma, info.backend) {
        (Some(rdma), _) => {
            let RdmaInfo { device, port, mtu, .. } = rdma;
            let peer = &info.peer_addr;
            let network = network(rdma);
            let mode = mode(rdma);
            format!("{peer} by {device} port {port}, {network}, MTU {mtu}, {mode} mode")
        }
        (None, Backend::Shm) => format!("shared memory, {}", info.peer_addr),
        (None, _) => format!("{} from {}", info.peer_addr, info.local_addr),
    })
}

pub(crate) fn link_json(info: &Info) -> Value {
    json!({
        "backend": info.backend.to_string(),
        "local": info.local_addr.as_str(),
        "peer": info.peer_addr.as_str(),
        "ring_size": info.ring_size,
        "passed_over": Vec::from_iter(info.passed_over.iter().map(|passed_over| json!({
            "backend": passed_over.backend.to_string(),
            "reason": passed_over.reason,
        }))),
        "rdma": info.rdma.as_ref().map(|rdma| json!({
            "device": rdma.device,
            "port": rdma.port,
            "roce_version": rdma.roce_version.map(json_name::roce_version),
            "mtu": rdma.mtu,
            "mode": mode(rdma),
            "soft_roce": is_soft_roce(info),
        })),
    })
}

/// Divides `value` by 1,000 until it has three digits. Returns those, and the number of divisions.
fn three_digits(mut value: f64) -> (String, usize) {
    let mut step = 0;
    while value >= 999.5 && step < 3 {
        value /= 1000.0;
        step += 1;
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    (format!("{value:.decimals$}"), step)
}

pub(crate) fn nanos(ns: f64) -> String {
    let (digits, step) = three_digits(ns);
    format!("{digits} {}", ["ns", "µs", "ms", "s"][step])
}

/// Formats a rate with a decimal prefix, as in "12.3 GB/s".
pub(crate) fn scaled(value: f64, unit: &str) -> String {
    let (digits, step) = three_digits(value);
    let gap = if step > 0 && !unit.starts_with('B') { " " } else { "" };
    format!("{digits} {}{gap}{unit}", ["", "k", "M", "G"][step])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits_and_the_right_unit() {
        assert_eq!(
            [182.0, 999.7, 45_678.0, 2e9].map(nanos),
            ["182 ns", "1.00 µs", "45.7 µs", "2.00 s"]
        );
        assert_eq!([scaled(1.234e10, "B/s"), scaled(5e7, "msg/s")], ["12.3 GB/s", "50.0 M msg/s"]);
    }
}
