//! The tables that compare libraries. The entries of a row take turns, and each cell is the median of its
//! rounds.

use ringway_benches::{Result, quantile, size_name};

use crate::feed::{SMALL, Shape};
use crate::work::{BURST, Entry, Work};

const ROUNDS: usize = 15;
const SUBSCRIBER_COUNTS: [usize; 3] = [1, 4, 16];

/// About how long a turn of a stream or of round trips takes.
const TURN_NS: f64 = 100e6;

/// The nanoseconds for each sample in each round, for each of `columns` that can take part. A column is a
/// library and a length.
fn measure(
    work: Work,
    scheme: &str,
    subscribers: usize,
    columns: &[(&str, usize)],
) -> Result<Vec<Vec<f64>>> {
    let mut entries = Vec::new();
    for &(library, len) in columns {
        let is_absent = (library == "iceoryx2" && scheme != "shm")
            || (library == "connection" && subscribers > 1);
        let mut entry = if is_absent {
            None
        } else {
            Entry::start(work, library, scheme, Shape { len, subscribers })?
        };
        let count = match (work, &mut entry) {
            (Work::Stream | Work::RoundTrip, Some(entry)) => {
                entry.take_turn(2000)?;
                ((TURN_NS / entry.take_turn(10_000)?) as u64).min(1_000_000)
            }
            (Work::Waking, _) => 40,
            _ => 2000,
        };
        entries.push((entry, count.next_multiple_of(BURST)));
    }
    let mut figures = vec![Vec::new(); entries.len()];
    for _ in 0..ROUNDS {
        for ((entry, count), figures) in entries.iter_mut().zip(&mut figures) {
            figures.extend(entry.as_mut().map(|entry| entry.take_turn(*count)).transpose()?);
        }
    }
    Ok(figures)
}

/// Prints a row. Each cell but the first also has the median ratio of its time to the first's in the same
/// round.
fn print_row(title: &str, figures: &[Vec<f64>], format: fn(f64) -> String) {
    let cell = |(index, times): (usize, &Vec<f64>)| {
        let ratios: Vec<_> =
            times.iter().zip(&figures[0]).map(|(time, first)| time / first).collect();
        match index {
            _ if times.is_empty() => "–".into(),
            0 => format(quantile(times, 0.5)),
            _ => format!("{} ({:.2})", format(quantile(times, 0.5)), quantile(&ratios, 0.5)),
        }
    };
    println!("| {title} | {} |", Vec::from_iter(figures.iter().enumerate().map(cell)).join(" | "));
}

pub(crate) fn print_header(titles: &[&str]) {
    println!("\n| {} |\n|{}", titles.join(" | "), "---|".repeat(titles.len()));
}

fn small(library: &str) -> (&str, usize) {
    (library, SMALL)
}

fn as_rate(nanoseconds: f64) -> String {
    format!("{:.2} M/s", 1e3 / nanoseconds)
}

fn as_time(nanoseconds: f64) -> String {
    if nanoseconds < 1e3 {
        format!("{nanoseconds:.0} ns")
    } else {
        format!("{:.2} µs", nanoseconds / 1e3)
    }
}

pub(crate) fn rate() -> Result {
    print_header(&[
        "64 B stream, subscribers",
        "`Lossless`",
        "`Newest`",
        "Bare connection",
        "iceoryx2",
        "ZeroMQ",
    ]);
    for scheme in ["shm", "tcp"] {
        for subscribers in SUBSCRIBER_COUNTS {
            let libraries = ["lossless", "newest", "connection", "iceoryx2", "zeromq"];
            let figures = measure(Work::Stream, scheme, subscribers, &libraries.map(small))?;
            print_row(&format!("{scheme}, {subscribers}"), &figures, as_rate);
        }
    }
    Ok(())
}

pub(crate) fn latency() -> Result {
    print_header(&[
        "64 B round trip",
        "Bare connection",
        "`Lossless`",
        "`Latest`",
        "iceoryx2",
        "ZeroMQ",
    ]);
    for scheme in ["shm", "tcp"] {
        let libraries = ["connection", "lossless", "latest", "iceoryx2", "zeromq"];
        print_row(scheme, &measure(Work::RoundTrip, scheme, 1, &libraries.map(small))?, as_time);
    }
    Ok(())
}

pub(crate) fn cost() -> Result {
    let lens = [SMALL, 64 << 10, 4 << 20, 64 << 20];
    let columns = Vec::from_iter(
        lens.iter()
            .map(|&len| ("lossless", len))
            .chain([("iceoryx2", SMALL), ("iceoryx2", 4 << 20)]),
    );
    let title = |&(library, len): &(&str, usize)| {
        if library == "lossless" {
            size_name(len)
        } else {
            format!("{library}, {}", size_name(len))
        }
    };
    let titles = Vec::from_iter(columns.iter().map(title));
    print_header(&Vec::from_iter(
        ["Publisher's time, polling subscribers"]
            .into_iter()
            .chain(titles.iter().map(String::as_str)),
    ));
    for subscribers in SUBSCRIBER_COUNTS {
        print_row(
            &subscribers.to_string(),
            &measure(Work::Polled, "shm", subscribers, &columns)?,
            as_time,
        );
    }
    Ok(())
}

pub(crate) fn waking() -> Result {
    print_header(&["Publisher's time, sleeping subscribers", "`Lossless`", "iceoryx2 with events"]);
    for subscribers in SUBSCRIBER_COUNTS {
        let figures =
            measure(Work::Waking, "shm", subscribers, &["lossless", "iceoryx2-event"].map(small))?;
        print_row(&format!("64 B to {subscribers}"), &figures, as_time);
    }
    Ok(())
}
