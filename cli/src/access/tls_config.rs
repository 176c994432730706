//! rustls configurations from PEM files.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use ringway::Config;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::tls_args::{Role, TlsArgs};
use crate::exit::{Failure, Result, Status};

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

pub(super) fn apply(args: &TlsArgs, config: Config, role: Role) -> Result<Config> {
    let identity =
        args.tls_cert.as_deref().zip(args.tls_key.as_deref()).map(read_identity).transpose()?;
    let roots = args.tls_ca.as_deref().map(read_roots).transpose()?;
    let config = match role {
        Role::Listener => config.tls_server(server_config(identity, roots)?),
        Role::Client => config.tls_client(client_config(identity, roots)?),
    };
    Ok(match &args.tls_name {
        Some(name) => config.tls_server_name(name),
        None => config,
    })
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
