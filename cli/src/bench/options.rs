//! The options of `bench`, and those that `ping` and `pipe` share with it.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ValueEnum, value_parser};
use ringway::{Address, Backend, Config, RdmaMode};

use super::payload::SendPath;
use crate::access::{AccessArgs, is_auto};
use crate::exit::{Failure, Result, Status};

/// The library's longest message by default.
pub(crate) const MAX_SIZE: usize = 1 << 30;
/// Bounds what one client can make a listener allocate for each connection.
pub(crate) const MAX_RING: usize = 64 << 20;
/// Far more connections than the usual limit of 1,024 file descriptors allows.
pub(crate) const MAX_CONNECTIONS: u16 = 4096;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A `ringway bench --listen` peer. Without one, the command starts its own on shared memory
    pub(crate) address: Option<Address>,

    /// Be the peer: serve `bench` and `ping` clients at this address, until Ctrl-C
    #[arg(short, long, value_name = "ADDRESS", conflicts_with_all = [
        "address", "local", "sizes", "duration", "only", "path", "wait", "mode", "ring_size",
        "connections", "rate", "plot", "json", "arena_size",
    ])]
    pub(crate) listen: Option<Address>,

    /// Start the command's own peer at this address, such as tcp://127.0.0.1:0
    #[arg(long, value_name = "ADDRESS", conflicts_with = "address")]
    pub(crate) local: Option<Address>,

    /// Message sizes, or page sizes (4K,32K by default); K, M and G are powers of 1,024, and kB, MB and GB of 1,000
    #[arg(short, long, value_delimiter = ',', value_parser = size, default_value = "64,1K,16K,1M")]
    #[arg(default_value_if("only", "pages", "4K,32K"))]
    pub(crate) sizes: Vec<usize>,

    /// How long each row is measured, such as 50ms or 10s
    #[arg(short, long, value_name = "TIME", value_parser = time, default_value = "400ms")]
    pub(crate) duration: Duration,

    /// Measure only this table. `pages` is one-sided reads and writes, which the default run leaves out
    #[arg(long, value_name = "TABLE")]
    pub(crate) only: Option<Table>,

    /// With --only pages, the memory at each end [default: 256M, or what RDMA may lock]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) arena_size: Option<usize>,

    /// How messages are sent [default: reserve for round trips and batch for streams, then plain]
    #[arg(long)]
    pub(crate) path: Option<SendPath>,

    /// How both ends wait
    #[arg(long, default_value = "adaptive")]
    pub(crate) wait: Wait,

    #[command(flatten)]
    pub(crate) mode: ModeArg,

    /// The bytes in each direction's ring: a power of two from 4K to 64M [default: 128K]
    #[arg(long, value_name = "SIZE", value_parser = ring_size)]
    pub(crate) ring_size: Option<usize>,

    /// The core to run on, and after a comma the core for the command's own peer
    #[arg(long, value_name = "CORE[,CORE]", value_delimiter = ',')]
    pub(crate) cores: Vec<usize>,

    /// Use this many connections at once, with one thread and one poller at each end
    #[arg(short, long, value_name = "COUNT", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..=i64::from(MAX_CONNECTIONS)))]
    pub(crate) connections: u16,

    /// Pace round trips at this many a second, and time each from when it was due. No streams
    #[arg(long, value_name = "PER_SECOND", conflicts_with = "only")]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000_000))]
    pub(crate) rate: Option<u32>,

    /// Also draw the results into this SVG file
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    pub(crate) plot: Option<PathBuf>,

    /// Print the results as JSON
    #[arg(long)]
    pub(crate) json: bool,

    /// Be the own peer of the process with this id, and die with it
    #[arg(long, hide = true, requires = "listen")]
    pub(crate) parent: Option<u32>,

    /// The parent's bare slot ring
    #[arg(long, hide = true, requires = "parent")]
    pub(crate) floor: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) access: AccessArgs,
}

impl Args {
    /// Refuses the options that depend on the value of `--only`, which clap's conflicts cannot express.
    pub(crate) fn check_combination(&self) -> Result {
        let usage = |text: &str| Err(Failure::new(Status::Usage, text));
        if self.only != Some(Table::Pages) {
            return match self.arena_size {
                Some(_) => usage("--arena-size needs --only pages"),
                None => Ok(()),
            };
        }
        for (option, is_given) in [
            ("--path", self.path.is_some()),
            ("--ring-size", self.ring_size.is_some()),
            ("--connections", self.connections != 1),
            ("--plot", self.plot.is_some()),
        ] {
            if is_given {
                return usage(&format!("{option} cannot be used with --only pages"));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Table {
    RoundTrip,
    Stream,
    Pages,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Wait {
    /// Spin briefly, then sleep
    Adaptive,
    /// Never sleep
    Spin,
    /// Sleep at once
    Sleep,
}

impl From<Wait> for ringway::Wait {
    fn from(wait: Wait) -> Self {
        match wait {
            Wait::Adaptive => Self::Adaptive,
            Wait::Spin => Self::Spin,
            Wait::Sleep => Self::Sleep,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Mode {
    WriteRing,
    SendReceive,
}

#[derive(Debug, clap::Args)]
pub(crate) struct ModeArg {
    /// How small messages move over RDMA [default: write-ring]
    #[arg(long)]
    mode: Option<Mode>,
}

impl ModeArg {
    pub(crate) fn apply(&self, config: Config, address: &Address) -> Result<Config> {
        match self.mode {
            Some(_) if address.backend() != Backend::Rdma && !is_auto(address) => {
                Err(Failure::new(
                    Status::Usage,
                    format_args!("--mode needs an rdma:// address, not {address}"),
                ))
            }
            Some(Mode::SendReceive) => Ok(config.rdma_mode(RdmaMode::SendReceive)),
            _ => Ok(config),
        }
    }
}

/// A value as the command line spells it.
pub(crate) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn number_and_unit(text: &str) -> (&str, &str) {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    (number.trim(), unit.trim())
}

/// Parses a size. A fraction of a unit is rounded to whole bytes.
pub(crate) fn size(text: &str) -> std::result::Result<usize, &'static str> {
    const EXPECTED: &str = "give 1 to 1G bytes, as in 64, 1.5K or 1MB";
    if text.is_empty() {
        return Err("a size is missing; put a list that has spaces in quotes");
    }
    let (number, unit) = number_and_unit(text);
    let number: f64 = number.parse().map_err(|_| EXPECTED)?;
    let unit: u32 = match unit.to_ascii_lowercase().as_str() {
        "" | "b" if number.fract() == 0.0 => 1,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        _ => return Err(EXPECTED),
    };
    // The cast saturates, so what is negative or huge stays out of range.
    let bytes = (number * f64::from(unit)).round() as usize;
    if (1..=MAX_SIZE).contains(&bytes) { Ok(bytes) } else { Err(EXPECTED) }
}

fn ring_size(text: &str) -> std::result::Result<usize, &'static str> {
    let fits = |bytes: &usize| bytes.is_power_of_two() && (4 << 10..=MAX_RING).contains(bytes);
    size(text).ok().filter(fits).ok_or("give a power of two from 4K to 64M")
}

/// Parses a time. A bare number is in seconds.
pub(crate) fn time(text: &str) -> std::result::Result<Duration, &'static str> {
    const EXPECTED: &str = "give 1ms to 24h, as in 50ms, 1.5s or 2m";
    let (number, unit) = number_and_unit(text);
    let number: f64 = number.parse().map_err(|_| EXPECTED)?;
    let seconds_per_unit = match unit {
        "ms" => 1e-3,
        "" | "s" => 1.0,
        "m" => 60.0,
        "h" => 3600.0,
        _ => return Err(EXPECTED),
    };
    let seconds = number * seconds_per_unit;
    if (1e-3..=86_400.0).contains(&seconds) {
        Ok(Duration::from_secs_f64(seconds))
    } else {
        Err(EXPECTED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_decimal_units_fractions_and_spaces() {
        for (text, bytes) in [
            ("1MB", 1_000_000),
            ("2kB", 2000),
            ("1GB", 1_000_000_000),
            ("1.5K", 1536),
            ("0.1M", 104_858),
            (" 1K", 1024),
            ("64 KiB ", 65536),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for bad in ["1.5", "1.5B", "1 2", "0.0001K", "1.1G", "1TB"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_and_times_take_units_and_refuse_nonsense() {
        assert_eq!(["1", "4k", "2MiB", "1G"].map(size), [1, 4096, 2 << 20, 1 << 30].map(Ok));
        assert_eq!(
            ["50ms", "1.5", "2m"].map(|t| time(t).unwrap().as_millis()),
            [50, 1500, 120_000]
        );
        for bad in ["", "0", "-1", "K", "2G", "1e3", "nan", "inf", "99999999999999999G", "4é"] {
            assert!(size(bad).is_err() && time(bad).is_err(), "{bad}");
        }
    }
}
