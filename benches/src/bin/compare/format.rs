//! Figures and tables as text.

use ringway_benches::pages::PAGES_PER_REQUEST;

use crate::comparisons::Comparison;
use crate::workload::Workload;

/// Streams of longer messages than this are given in bytes a second.
const LONGEST_COUNTED: usize = 256;

/// Three significant digits, or two below 1.
pub(crate) fn digits(value: f64) -> String {
    let decimals = if value < 1.0 { 1.0 } else { 2.0 } - value.log10().floor();
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}

pub(crate) fn duration(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e3 => format!("{} ns", digits(nanoseconds)),
        ..1e6 => format!("{} µs", digits(nanoseconds / 1e3)),
        _ => format!("{} ms", digits(nanoseconds / 1e6)),
    }
}

fn message_rate(per_second: f64) -> String {
    match per_second {
        ..1e3 => format!("{} msg/s", digits(per_second)),
        ..1e6 => format!("{} k msg/s", digits(per_second / 1e3)),
        _ => format!("{} M msg/s", digits(per_second / 1e6)),
    }
}

/// A figure of this comparison, with its unit. The bytes of an untouched buffer need not move, so
/// those are never given as a bandwidth.
pub(crate) fn figure(comparison: &Comparison, value: f64) -> String {
    match comparison.workload {
        Workload::RoundTrip | Workload::TwoPartRequest | Workload::Burst(_) => duration(value),
        Workload::Stream if comparison.len <= LONGEST_COUNTED || comparison.is_untouched() => {
            message_rate(1e9 / value)
        }
        Workload::Stream => format!("{} GB/s", digits(comparison.len as f64 / value)),
        Workload::Pages => {
            format!("{} GB/s", digits((PAGES_PER_REQUEST * comparison.len) as f64 / value))
        }
        Workload::DelayedPages => duration(value),
        Workload::Paced => format!("{}%", digits(100.0 * value)),
    }
}

/// A Markdown table.
pub(crate) fn table(header: &[&str], rows: &[Vec<String>]) -> String {
    let mut text = format!("| {} |\n|{}\n", header.join(" | "), "---|".repeat(header.len()));
    for row in rows {
        text += &format!("| {} |\n", row.join(" | "));
    }
    text
}
