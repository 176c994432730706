//! The results as one SVG image: round-trip time by percentile, and bandwidth by size.

use super::measure::Row;
use super::report::{BenchReport, SOFT_ROCE, describe, is_soft_roce, nanos, scaled, settings};
use crate::text::bytes;

/// The width of a panel with its labels, in pixels.
const PANEL_WIDTH: f64 = 480.0;
// The plotting area within a panel, in pixels.
const LEFT: f64 = 76.0;
const WIDTH: f64 = 340.0;
const TOP: f64 = 112.0;
const BOTTOM: f64 = 352.0;
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
/// The percentile axis counts nines: it is logarithmic in the share of slower round trips, and ends at 99.99.
const MAX_NINES: f64 = 4.0;

pub(crate) fn svg(report: &BenchReport) -> String {
    let mut panels = Vec::new();
    if !report.tables.round_trips.is_empty() {
        panels.push(
            heading(&report.round_trip_title()) + &round_trip_panel(&report.tables.round_trips),
        );
    }
    if !report.tables.streams.is_empty() {
        panels.push(heading("One-way stream") + &stream_panel(&report.tables.streams));
    }
    let width = (PANEL_WIDTH * panels.len() as f64).max(720.0);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='410' \
         viewBox='0 0 {width} 410' font-family='sans-serif' font-size='12' fill='#222'>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n"
    );
    let title = format!("Ringway: {}", describe(&report.info));
    svg += &text(20.0, 28.0, "font-size='14' font-weight='bold'", &title);
    svg += &text(20.0, 47.0, "fill='#666'", &settings(report.args));
    if is_soft_roce(&report.info) {
        svg += &text(20.0, 64.0, "fill='#b00'", SOFT_ROCE);
    }
    for (n, panel) in panels.iter().enumerate() {
        svg += &format!("<g transform='translate({})'>\n{panel}</g>\n", n as f64 * PANEL_WIDTH);
    }
    svg + "</svg>\n"
}

fn round_trip_panel(rows: &[Row]) -> String {
    let log_time = |row: &Row, nines: f64| {
        (row.percentile(100.0 - 100.0 / 10f64.powf(nines)).max(1) as f64).log10()
    };
    let median = 2f64.log10();
    let low = rows.iter().map(|row| log_time(row, median)).fold(f64::MAX, f64::min).floor();
    let high = rows.iter().map(|row| log_time(row, MAX_NINES)).fold(low + 1.0, f64::max).ceil();
    let x = |nines: f64| LEFT + WIDTH * (nines - median) / (MAX_NINES - median);
    let y = |log: f64| BOTTOM - (BOTTOM - TOP) * (log - low) / (high - low);
    let mut svg = String::new();
    for decade in low as i32..=high as i32 {
        svg += &grid_line(y(decade.into()), &nanos(10f64.powi(decade)));
    }
    for (nines, label) in [(median, "50"), (1.0, "90"), (2.0, "99"), (3.0, "99.9"), (4.0, "99.99")]
    {
        svg += &centred(x(nines), BOTTOM + 18.0, label);
    }
    for (n, (row, colour)) in rows.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let steps = (0..=60).map(|step| median + (MAX_NINES - median) * f64::from(step) / 60.0);
        let points: String =
            steps.map(|nines| format!("{:.1},{:.1} ", x(nines), y(log_time(row, nines)))).collect();
        svg += &format!(
            "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2'/>\n"
        );
        let line = TOP + 4.0 + 16.0 * (rows.len() - 1 - n) as f64;
        let style = format!("fill='{colour}' font-weight='bold'");
        svg += &text(LEFT + WIDTH + 8.0, line, &style, &bytes(row.spec.len as u64));
    }
    svg + &centred(LEFT + WIDTH / 2.0, BOTTOM + 40.0, "percentile")
}

fn stream_panel(rows: &[Row]) -> String {
    let most = rows.iter().map(Row::bytes_per_second).fold(1.0, f64::max);
    let decade = 10f64.powf((most / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].map(|n| n * decade).into_iter().find(|step| step * 5.0 >= most);
    let step = step.unwrap_or(10.0 * decade);
    // With room above the tallest bar for its label.
    let grid_lines = (most * 1.05 / step).ceil();
    let y = |value: f64| BOTTOM - (BOTTOM - TOP) * value / (grid_lines * step);
    let mut svg = grid_line(BOTTOM, "0");
    for value in (1..=grid_lines as u32).map(|n| f64::from(n) * step) {
        svg += &grid_line(y(value), &scaled(value, "B/s"));
    }
    let pitch = WIDTH / rows.len() as f64;
    // Labels are about 80 pixels wide at full size, and shrink where they would collide.
    svg += &format!("<g font-size='{:.1}'>\n", (pitch / 7.5).min(12.0));
    for (n, (row, colour)) in rows.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let middle = LEFT + pitch * (n as f64 + 0.5);
        let top = y(row.bytes_per_second());
        let width = (pitch * 0.6).min(60.0);
        svg += &format!(
            "<rect x='{:.1}' y='{top:.1}' width='{width:.1}' height='{:.1}' fill='{colour}'/>\n",
            middle - width / 2.0,
            BOTTOM - top,
        );
        svg += &centred(middle, top - 5.0, &scaled(row.bytes_per_second(), "B/s"));
        svg += &centred(middle, BOTTOM + 18.0, &bytes(row.spec.len as u64));
        svg += &centred(middle, BOTTOM + 40.0, &scaled(row.per_second(), "msg/s"));
    }
    svg + "</g>\n"
}

fn heading(title: &str) -> String {
    text(20.0, TOP - 22.0, "font-size='13' font-weight='bold'", title)
}

/// A grid line, with its value on the axis.
fn grid_line(y: f64, label: &str) -> String {
    format!("<path d='M{LEFT} {y:.1}h{WIDTH}' stroke='#ddd'/>\n")
        + &text(LEFT - 6.0, y + 4.0, "text-anchor='end'", &trim_zeros(label))
}

/// "1.00 µs" as "1 µs".
fn trim_zeros(label: &str) -> String {
    label.replace(".00 ", " ").replace(".0 ", " ")
}

fn centred(x: f64, y: f64, content: &str) -> String {
    text(x, y, "text-anchor='middle'", content)
}

fn text(x: f64, y: f64, style: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<text x='{x:.1}' y='{y:.1}' {style}>{content}</text>\n")
}
