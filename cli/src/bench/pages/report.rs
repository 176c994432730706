//! The results of `--only pages`, as a table and as JSON.

use std::io::{self, Write};

use ringway::{Backend, Info};
use serde_json::{Value, json};

use super::arena_size::ArenaSize;
use super::measure::PageRow;
use crate::bench::options::{Args, name};
use crate::bench::report::{link_json, nanos, scaled, times_json, write_link_and_settings};
use crate::text::{bytes, table};

pub(super) struct PageReport<'a> {
    pub(super) args: &'a Args,
    pub(super) info: Info,
    pub(super) arena: ArenaSize,
    pub(super) reads: Vec<PageRow>,
    /// `None` if writes are refused.
    pub(super) writes: Option<Vec<PageRow>>,
}

impl PageRow {
    fn pages_per_second(&self) -> f64 {
        self.times.len() as f64 * self.pages as f64 / self.elapsed.as_secs_f64()
    }

    fn bytes_per_second(&self) -> f64 {
        self.pages_per_second() * self.page_size as f64
    }

    fn cells(&self, operation: &str) -> [String; 8] {
        let time = |percent| nanos(self.times.value_at_percentile(percent) as f64);
        [
            operation.into(),
            bytes(self.page_size as u64),
            self.pages.to_string(),
            scaled(self.bytes_per_second(), "B/s"),
            scaled(self.pages_per_second(), "pages/s"),
            time(50.0),
            time(99.0),
            self.times.len().to_string(),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "size": self.page_size,
            "pages": self.pages,
            "count": self.times.len(),
            "seconds": self.elapsed.as_secs_f64(),
            "bytes_per_second": self.bytes_per_second(),
            "pages_per_second": self.pages_per_second(),
            "ns": times_json(&self.times),
        })
    }
}

impl PageReport<'_> {
    pub(super) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write_link_and_settings(out, &self.info, self.args)?;
        let locked = if self.info.backend == Backend::Rdma { "locked" } else { "not locked" };
        let arena = bytes(self.arena.bytes as u64);
        writeln!(out, "Memory  an arena of {arena} at each end, {locked}")?;
        if self.arena.is_reduced {
            writeln!(out, "        That is half of the lower `ulimit -l`; see --arena-size.")?;
        }

        writeln!(out, "\nOne-sided access to random pages")?;
        let reads = self.reads.iter().map(|row| row.cells("read"));
        let writes = self.writes.iter().flatten().map(|row| row.cells("write"));
        let header = ["ACCESS", "SIZE", "PAGES", "BANDWIDTH", "RATE", "P50", "P99", "REQUESTS"];
        table(out, header, reads.chain(writes))?;
        if self.writes.is_none() {
            writeln!(out, "write   refused: send-receive mode opens no memory to remote writes")?;
        }
        writeln!(
            out,
            "\nPages and times are per request. Every byte was checked, outside those times."
        )
    }

    pub(super) fn json(&self) -> Value {
        let rows = |rows: &[PageRow]| rows.iter().map(PageRow::json).collect::<Value>();
        json!({
            "link": link_json(&self.info),
            "wait": name(self.args.wait),
            "cores": self.args.cores,
            "debug_build": cfg!(debug_assertions),
            "memory": {
                "arena_bytes": self.arena.bytes,
                "reduced": self.arena.is_reduced,
                "locked": self.info.backend == Backend::Rdma,
            },
            "read": rows(&self.reads),
            "write": self.writes.as_deref().map(rows),
        })
    }
}
