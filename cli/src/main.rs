//! The `ringway` command. Each subcommand is a module with an `Args` and a `run`.
//!
//! Results go to standard output, and everything else to standard error.

mod access;
mod bench;
mod devices;
mod doctor;
mod exit;
mod generate;
mod json_name;
mod logging;
mod memlock;
mod ping;
mod pipe;
mod publish;
mod service;
mod stat;
mod subscribe;
mod text;

use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};

/// Zero-copy messaging over RDMA, shared memory and TCP: see the fabric, check it, measure it
#[derive(Debug, Parser)]
#[command(name = "ringway", version, after_long_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Log set-up and failures to standard error; repeat for more. RUST_LOG does the same
    #[arg(short, long, global = true, action = ArgAction::Count, display_order = 900)]
    verbose: u8,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Measure round-trip time, message rate and bandwidth
    Bench(Box<bench::Args>),
    /// Check that a listener answers and keeps up, or time round trips to `bench --listen`
    Ping(ping::Args),
    /// Carry standard input to a listener's standard output
    Pipe(pipe::Args),
    /// Publish each line of standard input
    Pub(publish::Args),
    /// Print a publisher's samples as lines
    Sub(subscribe::Args),
    /// List Ringway processes, or one's listeners, connections and pools
    Stat(stat::Args),
    /// List the RDMA devices, with their ports and addresses
    Devices(devices::Args),
    /// Check this machine's set-up, and say how to fix what is wrong
    Doctor(doctor::Args),
    /// Print a completion script for a shell
    Completions(generate::Completions),
    /// Print the man page, or write all of them to a folder
    Man(generate::Man),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    exit::finish(run(cli))
}

fn run(cli: Cli) -> exit::Result {
    logging::start(cli.verbose)?;
    match cli.command {
        Command::Bench(args) => bench::run(&args),
        Command::Ping(args) => ping::run(&args),
        Command::Pipe(args) => pipe::run(&args),
        Command::Pub(args) => publish::run(&args),
        Command::Sub(args) => subscribe::run(&args),
        Command::Stat(args) => stat::run(&args),
        Command::Devices(args) => devices::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions(args) => generate::completions(&args, Cli::command()),
        Command::Man(args) => generate::man(&args, Cli::command()),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_definitions_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
