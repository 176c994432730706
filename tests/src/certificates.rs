//! Certificates that are made when a test runs, and rustls configurations that use them.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ringway::Config;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion};

/// The names in the server's certificate of [`Certificates::generate`].
pub const SERVER_NAMES: &[&str] = &["localhost", "127.0.0.1", "::1"];

/// A certificate and its private key.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The certificate in PEM.
    pub certificate_pem: String,
    /// The key in PEM.
    pub key_pem: String,
}

impl Identity {
    /// The certificate in DER.
    pub fn certificate(&self) -> CertificateDer<'static> {
        CertificateDer::from_pem_slice(self.certificate_pem.as_bytes()).unwrap()
    }

    /// The key in DER.
    pub fn key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes()).unwrap()
    }
}

/// An authority, and a server and a client whose certificates it has signed.
#[derive(Clone, Debug)]
pub struct Certificates {
    /// The authority's certificate in PEM.
    pub authority_pem: String,
    /// The listener's identity.
    pub server: Identity,
    /// The client's identity.
    pub client: Identity,
    /// What the configurations use. The default is `ring`.
    pub provider: Arc<CryptoProvider>,
    /// What the configurations offer. The default is TLS 1.3 and 1.2.
    pub versions: &'static [&'static SupportedProtocolVersion],
}

impl Certificates {
    /// New keys, and a server's certificate for [`SERVER_NAMES`].
    pub fn generate() -> Self {
        Self::for_names(SERVER_NAMES)
    }

    /// New keys, and a server's certificate for these DNS names and IP addresses.
    pub fn for_names(names: &[&str]) -> Self {
        let params = |common_name: &str, names: &[&str]| {
            let names = Vec::from_iter(names.iter().map(|&name| name.to_owned()));
            let mut params = CertificateParams::new(names).unwrap();
            params.distinguished_name.push(DnType::CommonName, common_name);
            params
        };
        // A name of its own tells this authority from that of any other call.
        let mut authority = params(&format!("test authority {}", fastrand::u64(..)), &[]);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let issue = |params: CertificateParams| {
            let key = KeyPair::generate().unwrap();
            let certificate_pem = params.signed_by(&key, &authority).unwrap().pem();
            Identity { certificate_pem, key_pem: key.serialize_pem() }
        };
        let server = issue(params("test server", names));
        Self::new(authority.pem(), server, issue(params("test client", &["client.test"])))
    }

    #[allow(deprecated, reason = "rustls prefers a provider with a post-quantum key exchange")]
    fn new(authority_pem: String, server: Identity, client: Identity) -> Self {
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        Self { authority_pem, server, client, provider, versions: rustls::DEFAULT_VERSIONS }
    }

    /// The certificates and keys as text, for another process to [`decode`](Self::decode).
    pub fn encode(&self) -> String {
        let Self { authority_pem, server, client, .. } = self;
        [
            authority_pem,
            &server.certificate_pem,
            &server.key_pem,
            &client.certificate_pem,
            &client.key_pem,
        ]
        .map(String::as_str)
        .join(",")
    }

    /// The reverse of [`encode`](Self::encode).
    pub fn decode(text: &str) -> Self {
        let mut parts = text.split(',').map(str::to_owned);
        let mut next = || parts.next().expect("five parts");
        let authority_pem = next();
        let [server, client] =
            [(); 2].map(|()| Identity { certificate_pem: next(), key_pem: next() });
        Self::new(authority_pem, server, client)
    }

    /// The authority's certificate in DER.
    pub fn authority(&self) -> CertificateDer<'static> {
        CertificateDer::from_pem_slice(self.authority_pem.as_bytes()).unwrap()
    }

    /// A listener that admits only clients with a certificate of this authority.
    pub fn server_config(&self) -> ServerConfig {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(self.roots(), self.provider.clone());
        self.server_with(verifier.build().unwrap())
    }

    /// A listener that asks no client for a certificate.
    pub fn open_server_config(&self) -> ServerConfig {
        self.server_with(WebPkiClientVerifier::no_client_auth())
    }

    /// A client that trusts this authority, and shows [`client`](Self::client).
    pub fn client_config(&self) -> ClientConfig {
        let Self { client, .. } = self;
        self.client_builder()
            .with_client_auth_cert(vec![client.certificate()], client.key())
            .unwrap()
    }

    /// A client that trusts this authority, and has no certificate.
    pub fn anonymous_client_config(&self) -> ClientConfig {
        self.client_builder().with_no_client_auth()
    }

    /// `config` with [`server_config`](Self::server_config) and [`client_config`](Self::client_config).
    pub fn apply(&self, config: Config) -> Config {
        config.tls_server(self.server_config()).tls_client(self.client_config())
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority()).unwrap();
        Arc::new(roots)
    }

    fn server_with(
        &self,
        verifier: Arc<dyn rustls::server::danger::ClientCertVerifier>,
    ) -> ServerConfig {
        ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(self.versions)
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![self.server.certificate()], self.server.key())
            .unwrap()
    }

    fn client_builder(
        &self,
    ) -> rustls::ConfigBuilder<ClientConfig, rustls::client::WantsClientCert> {
        ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(self.versions)
            .unwrap()
            .with_root_certificates(self.roots())
    }
}
