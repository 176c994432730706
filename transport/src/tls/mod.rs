//! TLS for `tls://` and `auto://` addresses, by [`rustls`].
//!
//! `tls://` is the TCP back end inside a TLS session. Every call works as on `tcp://`, one-sided access
//! included. The rustls configurations are your own, so you choose the cryptography provider, the versions and
//! whom to trust. Ringway enables no provider: add one to your own dependency on rustls, such as its feature
//! `aws_lc_rs` or `ring`.
//!
//! | Setting | For |
//! |---|---|
//! | [`Config::tls_server`] | A listener: its certificate, and which clients it admits |
//! | [`Config::tls_client`] | A client: whom it trusts, and its own certificate |
//! | [`Config::tls_server_name`] | A client, if the listener's certificate does not name the address's host |
//!
//! [`PemFiles`] makes the first two from files.
//! [`Info::peer_certificates`](crate::Info::peer_certificates) says who is at the other end.
//!
//! # Example
//!
//! Both ends prove who they are, with certificates from one authority.
//!
//! ```
//! use std::sync::Arc;
//!
//! use ringway::tls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
//! use ringway::tls::rustls::server::WebPkiClientVerifier;
//! use ringway::tls::rustls::{ClientConfig, RootCertStore, ServerConfig};
//! use ringway::{Config, Connection};
//!
//! # let key = rcgen::KeyPair::generate()?;
//! # let mut params = rcgen::CertificateParams::new([])?;
//! # params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
//! # let authority = rcgen::CertifiedIssuer::self_signed(params, key)?;
//! # let issue = |name: &str| -> Result<_, rcgen::Error> {
//! #     let key = rcgen::KeyPair::generate()?;
//! #     let params = rcgen::CertificateParams::new([name.to_owned()])?;
//! #     Ok((params.signed_by(&key, &authority)?.pem(), key.serialize_pem()))
//! # };
//! # let authority_pem = authority.pem();
//! # let (server_pem, server_key_pem) = issue("node1.example")?;
//! # let (client_pem, client_key_pem) = issue("worker7.example")?;
//! let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes());
//! let key = |pem: &str| PrivateKeyDer::from_pem_slice(pem.as_bytes());
//! let mut roots = RootCertStore::empty();
//! roots.add(certificate(&authority_pem)?)?;
//! let roots = Arc::new(roots);
//!
//! let server = ServerConfig::builder()
//!     .with_client_cert_verifier(WebPkiClientVerifier::builder(roots.clone()).build()?)
//!     .with_single_cert(vec![certificate(&server_pem)?], key(&server_key_pem)?)?;
//! let client = ClientConfig::builder()
//!     .with_root_certificates(roots)
//!     .with_client_auth_cert(vec![certificate(&client_pem)?], key(&client_key_pem)?)?;
//! let config =
//!     Config::default().tls_server(server).tls_client(client).tls_server_name("node1.example");
//!
//! let (mut client, mut server) = Connection::pair_with("tls://127.0.0.1:0", &config)?;
//! assert_eq!(server.info().peer_certificates[0], *certificate(&client_pem)?);
//! client.send(b"for your eyes only")?;
//! assert_eq!(&server.recv()?.unwrap()[..], b"for your eyes only");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Errors
//!
//! | Kind | When |
//! |---|---|
//! | [`InvalidInput`](crate::ErrorKind::InvalidInput) | The `Config` has no rustls configuration for this role |
//! | [`PermissionDenied`](crate::ErrorKind::PermissionDenied) | One end has no certificate that the other accepts |
//! | [`Incompatible`](crate::ErrorKind::Incompatible) | Only one end uses TLS, or they share no version or cipher suite |
//! | [`Protocol`](crate::ErrorKind::Protocol) | The stream was changed on its way |
//! | [`PeerLost`](crate::ErrorKind::PeerLost) | The stream was cut short |
//!
//! A listener logs the clients that fail the TLS handshake, and `accept` does not see them.

mod pem_files;

use std::sync::Arc;

pub use pem_files::PemFiles;
pub use rustls;

use crate::config::Config;

impl Config {
    /// The rustls configuration of a listener: its certificate, and whether it asks clients for theirs.
    /// See [`tls`](crate::tls).
    ///
    /// A listener's TLS handshakes run on Ringway's background thread, so the configuration's verifier,
    /// resolver and signer must not block.
    pub fn tls_server(mut self, config: impl Into<Arc<rustls::ServerConfig>>) -> Self {
        self.tls.server = Some(config.into());
        self
    }

    /// The rustls configuration of a client: whom it trusts, and its own certificate if it has one. See
    /// [`tls`](crate::tls).
    pub fn tls_client(mut self, config: impl Into<Arc<rustls::ClientConfig>>) -> Self {
        self.tls.client = Some(config.into());
        self
    }

    /// The DNS name or IP address that a client expects in the listener's certificate. The default is the
    /// host of the address that it connects to.
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.server_name = Some(name.into());
        self
    }
}
