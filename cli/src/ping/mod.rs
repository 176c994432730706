//! `ringway ping`: a health check of any listener, or round trips of real messages to `bench --listen`.

mod echo;
mod health;
mod options;
mod times;

use ringway::{Config, ErrorKind};

pub(crate) use self::options::Args;
use crate::access::Role;
use crate::bench::protocol::{is_bench_listener, offer_plain};
use crate::exit::Result;

pub(crate) fn run(args: &Args) -> Result {
    let config = args.mode.apply(Config::default().connect_timeout(args.timeout), &args.address)?;
    let config = args.access.apply(config, &args.address, Role::Client)?;
    if args.echo || args.size.is_some() {
        return echo::run(args, config);
    }
    match ringway::ping_with(&args.address, &offer_plain(config.clone())) {
        Ok(reply) if !is_bench_listener(&reply) => health::run(args, &config, reply),
        Ok(_) => echo::run(args, config),
        // Release 0.1.0 answers only if it is `bench --listen`.
        Err(error) if error.kind() == ErrorKind::Incompatible => echo::run(args, config),
        Err(error) => Err(error.into()),
    }
}
