//! TLS under the TCP back end.

/// The application's rustls configurations.
#[derive(Clone, Debug, Default)]
pub(crate) struct TlsSettings {}

impl TlsSettings {
    /// Whether the application has given a configuration for either role.
    pub(crate) fn is_set(&self) -> bool {
        false
    }

    /// Fails unless a listener can use TLS with these settings.
    pub(crate) fn check_server(&self) -> crate::error::Result<()> {
        Err(crate::error::Error::invalid("this build of Ringway has no TLS"))
    }

    /// Fails unless a client can use TLS with these settings.
    pub(crate) fn check_client(&self) -> crate::error::Result<()> {
        self.check_server()
    }
}
