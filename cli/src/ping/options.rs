//! The options of `ping`.

use std::io::{self, Write};
use std::time::Duration;

use ringway::Address;

use crate::access::AccessArgs;
use crate::bench::options::{ModeArg, size, time};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Any listener. Its application sees nothing, unless it is `ringway bench --listen` or of release 0.1.0
    pub(super) address: Address,

    /// How many round trips to make; 0 goes on until Ctrl-C
    #[arg(short, long, default_value_t = 4)]
    pub(super) count: u64,

    /// The pause between two
    #[arg(short, long, value_name = "TIME", value_parser = time, default_value = "250ms")]
    pub(super) interval: Duration,

    /// Fail if a client has waited longer than this to be accepted
    #[arg(long, value_name = "TIME", value_parser = time, default_value = "5s")]
    pub(super) max_wait: Duration,

    /// Connect and send messages, as to `ringway bench --listen`, whatever the listener is
    #[arg(long)]
    pub(super) echo: bool,

    /// Like --echo, with messages of this many bytes instead of 64; K, M and G are powers of 1,024, and kB, MB and GB of 1,000
    #[arg(short, long, value_parser = size)]
    pub(super) size: Option<usize>,

    /// How long to wait for the connection, and for each reply
    #[arg(short, long, value_name = "TIME", value_parser = time, default_value = "10s")]
    pub(super) timeout: Duration,

    #[command(flatten)]
    pub(super) mode: ModeArg,

    /// Print each line as a JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    pub(super) access: AccessArgs,
}

impl Args {
    /// Prints one line, in the form that was asked for.
    pub(super) fn print(&self, text: String, json: serde_json::Value) -> io::Result<()> {
        writeln!(io::stdout(), "{}", if self.json { json.to_string() } else { text })
    }
}
