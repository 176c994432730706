//! The application's rustls configurations.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

use crate::error::{Error, Result};

#[derive(Clone, Default)]
pub(crate) struct TlsSettings {
    pub(crate) server: Option<Arc<ServerConfig>>,
    pub(crate) client: Option<Arc<ClientConfig>>,
    /// `Config::tls_server_name`.
    pub(crate) server_name: Option<String>,
}

// These keep `Config` unwind safe. rustls's configurations lack the traits only because they hold trait
// objects. Those are `Sync`, so other threads go on using them after a panic in any case.
impl UnwindSafe for TlsSettings {}
impl RefUnwindSafe for TlsSettings {}

impl TlsSettings {
    /// Whether the application has made any TLS setting.
    pub(crate) fn is_set(&self) -> bool {
        self.server.is_some() || self.client.is_some() || self.server_name.is_some()
    }

    /// Fails unless a listener can use TLS with these settings.
    pub(crate) fn check_server(&self) -> Result<()> {
        self.new_server().map(drop)
    }

    /// Fails unless a client can use TLS with these settings.
    pub(crate) fn check_client(&self) -> Result<()> {
        self.client_config()?;
        self.server_name.as_deref().map(parse_name).transpose().map(drop)
    }

    pub(super) fn new_server(&self) -> Result<Connection> {
        let config = self.server.clone().ok_or_else(|| {
            Error::invalid("a TLS listener needs a certificate; set Config::tls_server")
        })?;
        ServerConnection::new(config).map(Connection::from).map_err(unusable)
    }

    /// `host` is the address's: a name or an IP address.
    pub(super) fn new_client(&self, host: &str) -> Result<Connection> {
        // The zone of an IPv6 address is this host's own, and is in no certificate.
        let host = host.split_once('%').map_or(host, |(ip, _)| ip);
        let name = parse_name(self.server_name.as_deref().unwrap_or(host))?;
        ClientConnection::new(self.client_config()?, name).map(Connection::from).map_err(unusable)
    }

    fn client_config(&self) -> Result<Arc<ClientConfig>> {
        self.client.clone().ok_or_else(|| {
            Error::invalid("a TLS client needs to know whom to trust; set Config::tls_client")
        })
    }
}

fn parse_name(name: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(name.to_owned()).map_err(|_| {
        Error::invalid(format_args!(
            "{name:?} cannot be the name in a certificate; give Config::tls_server_name a DNS name \
             or an IP address"
        ))
    })
}

fn unusable(cause: rustls::Error) -> Error {
    Error::invalid(format_args!("rustls cannot use its configuration: {cause}"))
}

impl fmt::Debug for TlsSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsSettings")
            .field("has_server", &self.server.is_some())
            .field("has_client", &self.client.is_some())
            .field("server_name", &self.server_name)
            .finish()
    }
}
