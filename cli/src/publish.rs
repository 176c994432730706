//! `ringway pub`: publishes each line of standard input.

use std::io::{self, BufRead, Read};
use std::time::Duration;

use ringway::{Address, Config, ErrorKind};
use ringway_pubsub::{Publisher, PublisherOptions};

use crate::access::{AccessArgs, Role};
use crate::bench::options::{ModeArg, time};
use crate::exit::{Failure, Result, Status};
use crate::service::print_note;

/// The longest line. It keeps input with no line ending from taking all memory.
const MAX_LINE: usize = 16 << 20;

/// How often `--wait-for` counts the subscribers.
const JOIN_POLL: Duration = Duration::from_millis(10);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Listen for subscribers at this address
    address: Address,

    /// The topic of every line. Without it, each line's first word is its topic
    topic: Option<String>,

    /// Keep this many lines of each topic for subscribers that join later
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    history: usize,

    /// Read no input until this many subscribers have joined
    #[arg(long, value_name = "COUNT", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=4096))]
    wait_for: u16,

    /// Evict a lossless subscriber that keeps lines waiting for this long, such as 500ms
    #[arg(long, value_name = "TIME", value_parser = time)]
    evict_after: Option<Duration>,

    #[command(flatten)]
    mode: ModeArg,

    #[command(flatten)]
    access: AccessArgs,
}

pub(crate) fn run(args: &Args) -> Result {
    if let Some(topic) = &args.topic {
        ringway_pubsub::check_topic(topic)?;
    }
    let config = args.mode.apply(Config::default(), &args.address)?;
    let config = args.access.apply(config, &args.address, Role::Listener)?;
    let mut options = PublisherOptions::default().config(&config).history(args.history);
    if let Some(time) = args.evict_after {
        options = options.evict_after(time);
    }
    let mut publisher = Publisher::bind_with(&args.address, &options)?;
    print_note(format_args!("listening at {}", publisher.local_addr()));
    while publisher.subscribers().len() < args.wait_for.into() {
        std::thread::sleep(JOIN_POLL);
    }
    let skipped = publish_lines(&mut publisher, args.topic.as_deref())?;
    if args.wait_for == 0 && publisher.subscribers().is_empty() {
        print_note(
            "warning: the input has ended with no subscriber; --wait-for 1 waits for one first",
        );
    }
    publisher.close()?;
    if skipped == 0 {
        Ok(())
    } else {
        Err(Failure::new(Status::Usage, format_args!("lines that were not published: {skipped}")))
    }
}

/// Returns how many lines had a bad topic.
fn publish_lines(publisher: &mut Publisher, fixed_topic: Option<&str>) -> Result<u64> {
    let mut input = io::stdin().lock();
    let mut buffer = Vec::new();
    let mut skipped = 0;
    for number in 1u64.. {
        let Some(line) = read_line(&mut input, &mut buffer, number)? else { break };
        let published = match fixed_topic {
            Some(topic) => publisher.publish(topic, line),
            None if line.trim_ascii().is_empty() => Ok(()),
            None => publish_with_own_topic(publisher, line.trim_ascii_start()),
        };
        match published {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                print_note(format_args!("line {number}: {error}"));
                skipped += 1;
            }
            published => published?,
        }
    }
    Ok(skipped)
}

/// The next line, without its ending.
fn read_line<'a>(
    input: &mut impl BufRead,
    buffer: &'a mut Vec<u8>,
    number: u64,
) -> Result<Option<&'a [u8]>> {
    buffer.clear();
    let read = input.take(MAX_LINE as u64 + 2).read_until(b'\n', buffer);
    let len = read.map_err(|cause| {
        Failure::new(Status::Failed, format_args!("cannot read standard input: {cause}"))
    })?;
    let line = buffer.strip_suffix(b"\r\n").or(buffer.strip_suffix(b"\n")).unwrap_or(buffer);
    if line.len() > MAX_LINE {
        return Err(Failure::new(
            Status::Usage,
            format_args!("line {number} is longer than 16 MiB"),
        ));
    }
    // Some editors start a file with a byte order mark.
    let line = line.strip_prefix("\u{feff}".as_bytes()).filter(|_| number == 1).unwrap_or(line);
    Ok((len > 0).then_some(line))
}

fn publish_with_own_topic(publisher: &mut Publisher, line: &[u8]) -> ringway::Result<()> {
    let mut words = line.splitn(2, |&byte| byte == b' ' || byte == b'\t');
    let topic = str::from_utf8(words.next().unwrap_or_default())
        .map_err(|_| ringway::Error::new(ErrorKind::InvalidInput, "a topic must be UTF-8"))?;
    publisher.publish(topic, words.next().unwrap_or_default())
}
