//! `ringway sub`: prints each sample of any publisher as a line.

use std::io::{self, BufWriter, Write};
use std::num::NonZeroUsize;
use std::time::Duration;

use ringway::{Address, Config, TryRecv};
use ringway_pubsub::{Delivery, Sample, Subscriber, SubscriberOptions};

use crate::access::{AccessArgs, Role};
use crate::bench::options::ModeArg;
use crate::exit::Result;
use crate::service::print_note;
use crate::text::escape;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The publisher's address
    address: Address,

    /// Print only the topics that start with this
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,

    /// If printing falls behind, keep this many of the newest samples
    #[arg(long, value_name = "COUNT", default_value = "100000", group = "delivery")]
    newest: NonZeroUsize,

    /// If printing falls behind, keep the latest sample of each topic
    #[arg(long, group = "delivery")]
    latest: bool,

    /// If printing falls behind, slow the publisher
    #[arg(long, group = "delivery")]
    lossless: bool,

    /// Wait for the publisher to start, and for the next one when it ends
    #[arg(long)]
    reconnect: bool,

    /// Exit after this many samples
    #[arg(short, long)]
    count: Option<u64>,

    #[command(flatten)]
    mode: ModeArg,

    #[command(flatten)]
    access: AccessArgs,
}

impl Args {
    fn delivery(&self) -> Delivery {
        if self.lossless {
            Delivery::Lossless
        } else if self.latest {
            Delivery::Latest
        } else {
            Delivery::Newest(self.newest.get())
        }
    }
}

pub(crate) fn run(args: &Args) -> Result {
    let config = args.mode.apply(Config::default(), &args.address)?;
    let config = args.access.apply(config, &args.address, Role::Client)?;
    let mut options = SubscriberOptions::default().config(&config).name("ringway sub");
    if args.reconnect {
        options = options.reconnect(Duration::MAX);
    }
    let mut subscriber =
        Subscriber::connect_with(&args.address, &args.prefix, args.delivery(), &options)?;
    print_note(format_args!("subscribed at {}", args.address));
    let mut output = BufWriter::new(io::stdout().lock());
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        let sample = match subscriber.try_recv()? {
            TryRecv::Empty => {
                output.flush()?;
                subscriber.recv()?
            }
            found => found.message(),
        };
        let Some(sample) = sample else { break };
        print(&mut output, &sample)?;
    }
    Ok(output.flush()?)
}

fn print(output: &mut impl Write, sample: &Sample) -> io::Result<()> {
    // Where both streams go to one place, each note stands before its sample.
    if sample.follows_reconnect() {
        output.flush()?;
        print_note("connected again; samples may have been lost");
    }
    if sample.missed() > 0 {
        output.flush()?;
        print_note(format_args!("missed {}", sample.missed()));
    }
    writeln!(output, "{} {}", escape(sample.topic()), escape(sample))
}
