//! rustls configurations from PEM files.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::ValueHint;
use ringway::{Address, Config};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::Role;
use crate::exit::{Failure, Result, Status};

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

#[derive(Debug, clap::Args)]
pub(super) struct TlsArgs {
    /// Use TLS, with this end's certificate chain in PEM. A listener needs one
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The private key of --tls-cert, in PEM
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Use TLS, and require of the peer a certificate from an authority in this PEM file. A client needs one
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    tls_ca: Option<PathBuf>,

    /// The name to expect in the listener's certificate [default: the address's host]
    #[arg(long, value_name = "NAME", requires = "tls_ca")]
    tls_name: Option<String>,
}

impl TlsArgs {
    pub(super) fn apply(&self, config: Config, address: &Address, role: Role) -> Result<Config> {
        if self.tls_cert.is_none()
            && self.tls_ca.is_none()
            && !address.as_str().starts_with("tls://")
        {
            return Ok(config);
        }
        let identity =
            self.tls_cert.as_deref().zip(self.tls_key.as_deref()).map(read_identity).transpose()?;
        let roots = self.tls_ca.as_deref().map(read_roots).transpose()?;
        let config = match role {
            Role::Listener => config.tls_server(server_config(identity, roots)?),
            Role::Client => config.tls_client(client_config(identity, roots)?),
        };
        Ok(match &self.tls_name {
            Some(name) => config.tls_server_name(name),
            None => config,
        })
    }

    pub(super) fn files(&self) -> [(&'static str, Option<PathBuf>); 3] {
        [
            ("--tls-cert", self.tls_cert.clone()),
            ("--tls-key", self.tls_key.clone()),
            ("--tls-ca", self.tls_ca.clone()),
        ]
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but is far quicker to build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn server_config(identity: Option<Identity>, roots: Option<RootCertStore>) -> Result<ServerConfig> {
    let (chain, key) =
        identity.ok_or_else(|| usage("a listener with TLS needs --tls-cert and --tls-key"))?;
    let verifier = match roots {
        Some(roots) => WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
            .build()
            .map_err(usage)?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(usage)?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)
        .map_err(bad_identity)
}

fn client_config(identity: Option<Identity>, roots: Option<RootCertStore>) -> Result<ClientConfig> {
    let roots = roots
        .ok_or_else(|| usage("a client with TLS needs --tls-ca, the authority that it trusts"))?;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(usage)?
        .with_root_certificates(roots);
    match identity {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(bad_identity),
        None => Ok(builder.with_no_client_auth()),
    }
}

fn read_identity((chain, key): (&Path, &Path)) -> Result<Identity> {
    let chain = read_certificates(chain)?;
    Ok((
        chain,
        PrivateKeyDer::from_pem_file(key)
            .map_err(|cause| unreadable("a private key", key, cause))?,
    ))
}

fn read_roots(path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in read_certificates(path)? {
        roots.add(certificate).map_err(|cause| unreadable("a certificate", path, cause))?;
    }
    Ok(roots)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<std::result::Result<Vec<_>, _>>);
    match certificates {
        Ok(certificates) if certificates.is_empty() => {
            Err(unreadable("a certificate", path, "it has none in PEM"))
        }
        read => read.map_err(|cause| unreadable("a certificate", path, cause)),
    }
}

fn unreadable(what: &str, path: &Path, cause: impl Display) -> Failure {
    usage(format_args!("cannot read {what} in {}: {cause}", path.display()))
}

fn bad_identity(cause: rustls::Error) -> Failure {
    usage(format_args!("cannot use --tls-cert with --tls-key: {cause}"))
}

fn usage(text: impl Display) -> Failure {
    Failure::new(Status::Usage, text)
}
