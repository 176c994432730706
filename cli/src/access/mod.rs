//! The options that say whom a command talks to and over what: the secret, TLS and the floor.
//!
//! Invariant: a secret is never an argument, where other users could read it.

mod secret;
mod tls_args;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls_config;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ValueEnum, ValueHint};
use ringway::{Address, Backend, Config};

pub(crate) use self::tls_args::Role;
use self::tls_args::TlsArgs;
use crate::exit::Result;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Floor {
    Shm,
    Rdma,
    Tcp,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Peers")]
pub(crate) struct AccessArgs {
    /// Talk only to peers with the secret in this file, without its last line ending. The default is the
    /// variable RINGWAY_SECRET, if that is set
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    secret_file: Option<PathBuf>,

    #[command(flatten)]
    tls: TlsArgs,

    /// With auto://, fail instead of using a slower back end than this
    #[arg(long, value_name = "BACKEND", ignore_case = true)]
    min_backend: Option<Floor>,
}

impl AccessArgs {
    pub(crate) fn apply(
        &self,
        mut config: Config,
        address: &Address,
        role: Role,
    ) -> Result<Config> {
        if let Some(secret) = secret::read(self.secret_file.as_deref())? {
            config = config.secret(secret);
        }
        config = config.min_backend(match self.min_backend {
            Some(Floor::Shm) => Backend::Shm,
            Some(Floor::Rdma) => Backend::Rdma,
            Some(Floor::Tcp) | None => Backend::Tcp,
        });
        if self.tls.is_wanted(address) {
            tls_config::apply(&self.tls, config, role)
        } else {
            Ok(config)
        }
    }

    /// These options, for the command line of a child process.
    pub(crate) fn to_arguments(&self) -> Vec<OsString> {
        let floor = self
            .min_backend
            .map(|floor| floor.to_possible_value().expect("none is skipped").get_name().into());
        let options = [("--secret-file", self.secret_file.clone()), ("--min-backend", floor)];
        let given = options
            .into_iter()
            .chain(self.tls.files())
            .filter_map(|(name, value)| Some([name.into(), value?.into()]));
        given.flatten().collect()
    }
}

pub(crate) fn is_auto(address: &Address) -> bool {
    address.as_str().starts_with("auto://")
}
