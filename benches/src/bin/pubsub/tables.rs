//! The tables that compare libraries. The entries of a row take turns, and each cell is the median of its rounds.

use ringway_benches::{Result, quantile, size_name};

use crate::feed::{SMALL, Shape};
use crate::work::{BURST, Entry, Work};

const ROUNDS: usize = 15;
const SUBSCRIBER_COUNTS: [usize; 3] = [1, 4, 16];

/// About how long a turn of a stream or of round trips takes.
const TURN_NS: f64 = 100e6;

/// The nanoseconds for each sample in each round, for each library that can take part.
fn measure(work: Work, scheme: &str, shape: Shape, libraries: &[&str]) -> Result<Vec<Vec<f64>>> {
    let mut entries = Vec::new();
    for library in libraries {
        let is_absent = (*library == "iceoryx2" && scheme != "shm")
            || (*library == "connection" && shape.subscribers > 1);
        let mut entry = if is_absent { None } else { Entry::start(work, library, scheme, shape)? };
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

/// Prints a row. Each cell but the first also has the median ratio of its time to the first's in the same round.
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
            let figures =
                measure(Work::Stream, scheme, Shape { len: SMALL, subscribers }, &libraries)?;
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
        print_row(
            scheme,
            &measure(Work::RoundTrip, scheme, Shape { len: SMALL, subscribers: 1 }, &libraries)?,
            as_time,
        );
    }
    Ok(())
}

pub(crate) fn cost() -> Result {
    print_header(&["Publisher's time, polling subscribers", "`Lossless`", "`Newest`", "iceoryx2"]);
    for subscribers in SUBSCRIBER_COUNTS {
        for len in [SMALL, 64 << 10, 4 << 20] {
            let figures = measure(
                Work::Polled,
                "shm",
                Shape { len, subscribers },
                &["lossless", "newest", "iceoryx2"],
            )?;
            print_row(&format!("{} to {subscribers}", size_name(len)), &figures, as_time);
        }
    }
    Ok(())
}

pub(crate) fn waking() -> Result {
    print_header(&["Publisher's time, sleeping subscribers", "`Lossless`", "iceoryx2 with events"]);
    for subscribers in SUBSCRIBER_COUNTS {
        let figures = measure(
            Work::Waking,
            "shm",
            Shape { len: SMALL, subscribers },
            &["lossless", "iceoryx2-event"],
        )?;
        print_row(&format!("64 B to {subscribers}"), &figures, as_time);
    }
    Ok(())
}
