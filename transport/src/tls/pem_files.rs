//! rustls configurations from PEM files.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::error::{Error, Result};

/// The PEM files of one end, from which it makes rustls configurations with safe defaults.
///
/// | End | [`identity`](Self::identity) | [`authority`](Self::authority) |
/// |---|---|---|
/// | Listener | Required | If given, only clients with a certificate from it are admitted |
/// | Client | If given, it is shown to a listener that asks | Required |
///
/// The files are read each time that a configuration is made. Every error is
/// [`InvalidInput`](crate::ErrorKind::InvalidInput), and names the file at fault.
///
/// ```no_run
/// use ringway::Config;
/// use ringway::tls::PemFiles;
///
/// # #[allow(deprecated)]
/// let provider = rustls::crypto::ring::default_provider();
/// let files = PemFiles::default().identity("node1.pem", "node1.key").authority("ca.pem");
/// let config = Config::default().tls_server(files.server_config(provider.into())?);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct PemFiles {
    identity: Option<IdentityFiles>,
    authority: Option<PathBuf>,
}

impl PemFiles {
    /// This end's certificate chain, with its own certificate first, and that certificate's private key.
    #[must_use]
    pub fn identity(
        mut self,
        certificate_path: impl Into<PathBuf>,
        key_path: impl Into<PathBuf>,
    ) -> Self {
        self.identity =
            Some(IdentityFiles { chain: certificate_path.into(), key: key_path.into() });
        self
    }

    /// The certificates of the authorities, one of which must have signed the peer's certificate.
    #[must_use]
    pub fn authority(mut self, path: impl Into<PathBuf>) -> Self {
        self.authority = Some(path.into());
        self
    }

    /// A configuration for [`Config::tls_client`](crate::Config::tls_client).
    pub fn client_config(&self, provider: Arc<CryptoProvider>) -> Result<ClientConfig> {
        let authority = self.authority.as_deref().ok_or_else(|| {
            Error::invalid("a client with TLS needs the file of an authority that it trusts")
        })?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Error::invalid)?
            .with_root_certificates(read_roots(authority)?);
        match &self.identity {
            Some(identity) => identity.load(|chain, key| builder.with_client_auth_cert(chain, key)),
            None => Ok(builder.with_no_client_auth()),
        }
    }

    /// A configuration for [`Config::tls_server`](crate::Config::tls_server).
    pub fn server_config(&self, provider: Arc<CryptoProvider>) -> Result<ServerConfig> {
        let identity = self.identity.as_ref().ok_or_else(|| {
            Error::invalid("a listener with TLS needs the files of a certificate and its key")
        })?;
        let verifier = match &self.authority {
            Some(path) => {
                let roots = read_roots(path)?.into();
                WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
                    .build()
                    .map_err(|cause| unreadable("a certificate", path, cause))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Error::invalid)?
            .with_client_cert_verifier(verifier);
        identity.load(|chain, key| builder.with_single_cert(chain, key))
    }
}

type Certificates = Vec<CertificateDer<'static>>;

#[derive(Clone, Debug)]
struct IdentityFiles {
    chain: PathBuf,
    key: PathBuf,
}

impl IdentityFiles {
    /// Reads both files and gives them to `build`, which checks that they belong together.
    fn load<T>(
        &self,
        build: impl FnOnce(Certificates, PrivateKeyDer<'static>) -> Result<T, rustls::Error>,
    ) -> Result<T> {
        let chain = read_certificates(&self.chain)?;
        let key = PrivateKeyDer::from_pem_file(&self.key)
            .map_err(|cause| unreadable("a private key", &self.key, cause))?;
        build(chain, key).map_err(|cause| {
            Error::invalid(format_args!(
                "cannot use the certificate in {} with the key in {}: {cause}",
                self.chain.display(),
                self.key.display()
            ))
        })
    }
}

fn read_roots(path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in read_certificates(path)? {
        roots.add(certificate).map_err(|cause| unreadable("a certificate", path, cause))?;
    }
    Ok(roots)
}

fn read_certificates(path: &Path) -> Result<Certificates> {
    let certificates: Certificates = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|cause| unreadable("a certificate", path, cause))?;
    if certificates.is_empty() {
        return Err(unreadable("a certificate", path, "it has none in PEM"));
    }
    Ok(certificates)
}

fn unreadable(what: &str, path: &Path, cause: impl Display) -> Error {
    Error::invalid(format_args!("cannot read {what} in {}: {cause}", path.display()))
}
