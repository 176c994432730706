//! Shows the library's `tracing` events on standard error.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::exit::{Failure, Result, Status};

/// `-v` wins over `RUST_LOG`. With neither, nothing is logged.
pub(crate) fn start(verbosity: u8) -> Result {
    let filter = match (verbosity, std::env::var("RUST_LOG")) {
        (0, Ok(text)) if !text.is_empty() => text.parse().map_err(|error| {
            Failure::new(Status::Usage, format_args!("RUST_LOG={text} is not a filter: {error}"))
        })?,
        (0, _) => return Ok(()),
        (1, _) => Targets::new().with_default(Level::DEBUG),
        _ => Targets::new().with_default(Level::TRACE),
    };
    let layer =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(layer).with(filter).init();
    Ok(())
}
