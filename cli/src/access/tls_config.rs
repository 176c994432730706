//! rustls configurations from the options for TLS.

use std::sync::Arc;

use ringway::Config;
use ringway::tls::PemFiles;
use rustls::crypto::CryptoProvider;

use super::tls_args::{Role, TlsArgs};
use crate::exit::{Failure, Result, Status};

pub(super) fn apply(args: &TlsArgs, config: Config, role: Role) -> Result<Config> {
    let config = match role {
        Role::Listener if args.tls_cert.is_none() => {
            return Err(usage("a listener with TLS needs --tls-cert and --tls-key"));
        }
        Role::Client if args.tls_ca.is_none() => {
            return Err(usage("a client with TLS needs --tls-ca, the authority that it trusts"));
        }
        Role::Listener => config.tls_server(pem_files(args).server_config(provider())?),
        Role::Client => config.tls_client(pem_files(args).client_config(provider())?),
    };
    Ok(match &args.tls_name {
        Some(name) => config.tls_server_name(name),
        None => config,
    })
}

fn pem_files(args: &TlsArgs) -> PemFiles {
    let mut files = PemFiles::default();
    if let (Some(certificate), Some(key)) = (&args.tls_cert, &args.tls_key) {
        files = files.identity(certificate, key);
    }
    if let Some(authority) = &args.tls_ca {
        files = files.authority(authority);
    }
    files
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but is far quicker to build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn usage(text: &str) -> Failure {
    Failure::new(Status::Usage, text)
}
