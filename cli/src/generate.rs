//! `ringway completions` and `ringway man`. Both are generated from clap's definition of the command.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Command;
use clap_complete::Shell;

use crate::exit::{Failure, Result, Status};

#[derive(Debug, clap::Args)]
pub(crate) struct Completions {
    /// The shell that will read the script
    shell: Shell,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Man {
    /// Write ringway.1 and a page for each command into this folder, which is made if need be
    #[arg(value_hint = clap::ValueHint::DirPath)]
    folder: Option<PathBuf>,
}

pub(crate) fn completions(args: &Completions, mut command: Command) -> Result {
    // The generator panics when a write fails, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "ringway", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub(crate) fn man(args: &Man, command: Command) -> Result {
    let command = command.disable_help_subcommand(true);
    let Some(folder) = &args.folder else {
        return Ok(clap_mangen::Man::new(command).render(&mut io::stdout())?);
    };
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .map_err(|cause| {
            Failure::new(
                Status::Failed,
                format_args!("cannot write to {}: {cause}", folder.display()),
            )
        })
}
