//! `ringway stat`: a view into running processes.

use crate::exit::Result;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: &Args) -> Result {
    Ok(())
}
