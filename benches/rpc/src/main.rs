//! Compares ringway-rpc with the raw connection, tonic and tarpc, between two pinned processes.
//!
//! `cargo run --release --manifest-path benches/rpc/Cargo.toml [ROUNDS | streams [ROUNDS] | overload]`

mod echo;
mod lateness;
mod others;
mod ours;
mod overload;
mod server_process;
mod streams;
mod unary;

use ringway_benches::{Result, pin, two_cores};
use tokio::runtime::{Builder, Runtime};

const DEFAULT_ROUNDS: usize = 40;

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

fn serve(what: &str, core: usize) -> Result {
    pin(core)?;
    match what {
        "unary" => unary::serve(core),
        "streams" => streams::serve(core),
        server => overload::serve(server, core),
    }
}

fn main() -> Result {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--serve", what, core] => serve(what, core.parse()?),
        ["overload"] => overload::measure(two_cores()?),
        ["streams"] => streams::compare(DEFAULT_ROUNDS, two_cores()?),
        ["streams", rounds] => streams::compare(rounds.parse()?, two_cores()?),
        [] => unary::compare(DEFAULT_ROUNDS, two_cores()?),
        [rounds] => unary::compare(rounds.parse()?, two_cores()?),
        _ => Err("the arguments are: [ROUNDS | streams [ROUNDS] | overload]".into()),
    }
}
