//! `ringway stat`: a view into running processes.

mod json;
mod sample;
mod tables;

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use ringway::monitor::{self, Snapshot};
use ringway::{Error, ErrorKind};

use crate::bench::options::time;
use crate::exit::{Failure, Result, Status};
use crate::text::{escape, print_json};
use sample::Sample;

/// The connections that `--watch` shows on a terminal. With the other tables they fit in 40 lines.
const TOP_ON_A_TERMINAL: usize = 20;
/// Moves the cursor to the top left, and erases the screen from there.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(Debug, clap::Args)]
#[command(
    after_help = "A process is seen once it has opted in: start it with RINGWAY_STAT=1, or have \
                        it call `ringway::monitor::start`. It answers its own user and root."
)]
pub(crate) struct Args {
    /// The process to show. Without one, all that have opted in are listed
    pid: Option<u32>,

    /// Print again after each interval, until Ctrl-C
    #[arg(short, long)]
    watch: bool,

    /// The time over which rates are measured
    #[arg(short, long, value_name = "TIME", value_parser = time, default_value = "1s")]
    interval: Duration,

    /// Show only this many connections, the busiest first [default: all, or 20 with --watch on a terminal]
    #[arg(long, value_name = "COUNT", requires = "pid", conflicts_with = "json")]
    top: Option<usize>,

    /// How long to wait for a process's answer
    #[arg(short, long, value_name = "TIME", value_parser = time, default_value = "10s")]
    timeout: Duration,

    /// Print JSON; with --watch, one line for each interval
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result {
    match args.pid {
        Some(pid) => show_process(args, pid),
        None => list_processes(args),
    }
}

fn show_process(args: &Args, pid: u32) -> Result {
    let top = args.top.or(args.redraws().then_some(TOP_ON_A_TERMINAL));
    let mut earlier = monitor::query(pid, args.timeout)?;
    loop {
        std::thread::sleep(args.interval);
        let now = query_again(pid, args.timeout)?;
        let sample = Sample::new(Some(&earlier), &now);
        args.print(|| json::process(&sample), |out| tables::write_process(out, &sample, top))?;
        if !args.watch {
            return Ok(());
        }
        earlier = now;
    }
}

/// Asks a process that has answered before.
fn query_again(pid: u32, timeout: Duration) -> Result<Snapshot> {
    let mut answer = monitor::query(pid, timeout);
    // A process hangs up on a client that is too slow, as this one is after Ctrl-Z.
    if answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::PeerLost) {
        answer = monitor::query(pid, timeout);
    }
    answer.map_err(|error| match error.kind() {
        // An exiting process closes its socket before it is gone.
        ErrorKind::InvalidInput | ErrorKind::Refused | ErrorKind::PeerLost => {
            Failure::new(Status::Lost, format_args!("process {pid} has ended"))
        }
        _ => error.into(),
    })
}

fn list_processes(args: &Args) -> Result {
    let mut earlier = Round::ask_all(args.timeout)?;
    if earlier.snapshots.is_empty() && !args.watch {
        return print_list(args, &earlier, &earlier);
    }
    loop {
        std::thread::sleep(args.interval);
        let now = Round::ask_all(args.timeout)?;
        print_list(args, &earlier, &now)?;
        if !args.watch {
            return Ok(());
        }
        earlier = now;
    }
}

fn print_list(args: &Args, earlier: &Round, now: &Round) -> Result {
    let by_pid: HashMap<_, _> = earlier.snapshots.iter().map(|old| (old.pid, old)).collect();
    let samples: Vec<_> =
        now.snapshots.iter().map(|new| Sample::new(by_pid.get(&new.pid).copied(), new)).collect();
    args.print(|| json::list(&samples, &now.failures), |out| tables::write_list(out, &samples))?;
    if args.json {
        return Ok(());
    }
    for (_, error) in &now.failures {
        writeln!(io::stderr(), "{}", escape(error.to_string()))?;
    }
    if samples.is_empty() && now.failures.is_empty() {
        let advice = "start one with RINGWAY_STAT=1, or have it call `ringway::monitor::start`";
        writeln!(io::stderr(), "no process in this network namespace has opted in; {advice}")?;
    }
    Ok(())
}

/// What each process said when all were asked once.
struct Round {
    snapshots: Vec<Snapshot>,
    failures: Vec<(u32, Error)>,
}

impl Round {
    fn ask_all(timeout: Duration) -> Result<Self> {
        let mut round = Self { snapshots: Vec::new(), failures: Vec::new() };
        for pid in monitor::processes()? {
            match monitor::query(pid, timeout) {
                Ok(snapshot) => round.snapshots.push(snapshot),
                // It has ended since it was listed.
                Err(error)
                    if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Refused) => {}
                Err(error) => round.failures.push((pid, error)),
            }
        }
        Ok(round)
    }
}

impl Args {
    /// Whether each interval's tables replace the last on the screen.
    fn redraws(&self) -> bool {
        self.watch && io::stdout().is_terminal()
    }

    fn print(
        &self,
        json: impl FnOnce() -> serde_json::Value,
        write_tables: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.json {
            return if self.watch {
                writeln!(io::stdout(), "{}", json())
            } else {
                print_json(&json())
            };
        }
        // One write, so that a terminal does not flicker.
        let mut text = Vec::new();
        if self.redraws() {
            text.extend(CLEAR_SCREEN.as_bytes());
        }
        write_tables(&mut text)?;
        if self.watch {
            text.push(b'\n');
        }
        io::stdout().write_all(&text)
    }
}
