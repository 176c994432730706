//! Takes the place of `tls_config.rs` in a build without the feature `tls`.

use ringway::Config;

use super::tls_args::{Role, TlsArgs};
use crate::exit::{Failure, Result, Status};

pub(super) fn apply(_: &TlsArgs, _: Config, _: Role) -> Result<Config> {
    let text = "this build has no TLS; install the command with `--features tls`, which needs a C compiler";
    Err(Failure::new(Status::Unavailable, text))
}
