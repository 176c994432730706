//! The options for TLS. A build without the feature `tls` has them too, so that it can say what it lacks.

use std::path::PathBuf;

use clap::ValueHint;
use ringway::Address;

/// Which end of a connection the command is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Client,
    Listener,
}

#[derive(Debug, clap::Args)]
pub(super) struct TlsArgs {
    /// Use TLS, with this end's certificate chain in PEM. A listener needs one
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "tls_key")]
    pub(super) tls_cert: Option<PathBuf>,

    /// The private key of --tls-cert, in PEM
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "tls_cert")]
    pub(super) tls_key: Option<PathBuf>,

    /// Use TLS, and require of the peer a certificate from an authority in this PEM file. A client needs one
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub(super) tls_ca: Option<PathBuf>,

    /// The name to expect in the listener's certificate [default: the address's host]
    #[arg(long, value_name = "NAME", requires = "tls_ca")]
    pub(super) tls_name: Option<String>,
}

impl TlsArgs {
    pub(super) fn is_wanted(&self, address: &Address) -> bool {
        self.tls_cert.is_some() || self.tls_ca.is_some() || address.as_str().starts_with("tls://")
    }

    pub(super) fn files(&self) -> [(&'static str, Option<PathBuf>); 3] {
        [
            ("--tls-cert", self.tls_cert.clone()),
            ("--tls-key", self.tls_key.clone()),
            ("--tls-ca", self.tls_ca.clone()),
        ]
    }
}
