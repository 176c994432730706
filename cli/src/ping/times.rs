//! Pacing the round trips of `ping`, and summing up their times.

use std::time::Duration;

use serde_json::json;

use super::options::Args;
use crate::bench::report::nanos;
use crate::exit::Result;

/// In nanoseconds.
#[derive(Default)]
pub(super) struct Times {
    pub(super) count: u64,
    min: u64,
    max: u64,
    sum: u64,
}

impl Times {
    /// Returns whether to make another round trip, after the pause that comes before it.
    pub(super) fn wait_for_next(&self, args: &Args) -> bool {
        let goes_on = self.count < args.count || args.count == 0;
        if goes_on && self.count > 0 {
            std::thread::sleep(args.interval);
        }
        goes_on
    }

    /// Returns `time` in nanoseconds.
    pub(super) fn add(&mut self, time: Duration) -> u64 {
        let ns = time.as_nanos() as u64;
        self.min = if self.count == 0 { ns } else { self.min.min(ns) };
        self.max = self.max.max(ns);
        self.sum += ns;
        self.count += 1;
        ns
    }

    /// `outcome` says what the replies were, such as "intact".
    pub(super) fn print_summary(&self, args: &Args, outcome: &str) -> Result {
        let Self { count, min, max, sum } = *self;
        let mean = sum / count;
        let [min_text, mean_text, max_text] = [min, mean, max].map(|ns| nanos(ns as f64));
        Ok(args.print(
            format!("{count} {outcome}: min {min_text}, mean {mean_text}, max {max_text}"),
            json!({ "replies": count, "ns": { "min": min, "mean": mean, "max": max } }),
        )?)
    }
}
