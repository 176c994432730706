//! The settings for TLS. A build without the feature `tls` has them too, so that it can say what it lacks.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{ringway_config, set};
use crate::arguments::{self, optional_c_str};
use crate::result::ringway_result;

/// # Safety
/// As for [`optional_c_str`].
unsafe fn optional_path<'a>(path: *const c_char) -> Option<&'a Path> {
    // SAFETY: the caller promises what `optional_c_str` asks for.
    let path = unsafe { optional_c_str(path) }?;
    Some(Path::new(OsStr::from_bytes(path.to_bytes())))
}

/// TLS for a listener at a `tls://` or `auto://` address, from PEM files that are read now: its
/// certificate chain and its key. `authority_path` may be NULL. With one, only clients with a
/// certificate from that authority are admitted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_tls_server(
    config: Option<&mut ringway_config>,
    certificate_path: *const c_char,
    key_path: *const c_char,
    authority_path: *const c_char,
) -> ringway_result {
    // SAFETY: the header's rule for pointers.
    let paths =
        [certificate_path, key_path, authority_path].map(|path| unsafe { optional_path(path) });
    set(config, |config| apply::server(config, paths))
}

/// TLS for a client, from PEM files that are read now. It trusts the authority. `certificate_path`
/// and `key_path` may both be NULL, for a client with no certificate of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_tls_client(
    config: Option<&mut ringway_config>,
    certificate_path: *const c_char,
    key_path: *const c_char,
    authority_path: *const c_char,
) -> ringway_result {
    // SAFETY: the header's rule for pointers.
    let paths =
        [certificate_path, key_path, authority_path].map(|path| unsafe { optional_path(path) });
    set(config, |config| apply::client(config, paths))
}

/// The name that a client expects in the listener's certificate. The default is the address's host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_tls_server_name(
    config: Option<&mut ringway_config>,
    name: *const c_char,
) -> ringway_result {
    // SAFETY: the header's rule for pointers.
    set(config, |config| apply::server_name(config, unsafe { arguments::text(name, "name") }?))
}

/// The certificate's, the key's and the authority's.
type Paths<'a> = [Option<&'a Path>; 3];

#[cfg(feature = "tls")]
mod apply {
    use ringway::Config;
    use ringway::tls::PemFiles;

    use super::Paths;
    use crate::arguments::required;
    use crate::boundary::Result;

    pub(super) fn server(config: Config, paths: Paths<'_>) -> Result<Config> {
        Ok(config.tls_server(pem_files(paths)?.server_config(provider())?))
    }

    pub(super) fn client(config: Config, paths: Paths<'_>) -> Result<Config> {
        Ok(config.tls_client(pem_files(paths)?.client_config(provider())?))
    }

    pub(super) fn server_name(config: Config, name: &str) -> Result<Config> {
        Ok(config.tls_server_name(name))
    }

    fn pem_files([certificate, key, authority]: Paths<'_>) -> Result<PemFiles> {
        let mut files = PemFiles::default();
        if certificate.is_some() || key.is_some() {
            files = files
                .identity(required(certificate, "certificate_path")?, required(key, "key_path")?);
        }
        if let Some(authority) = authority {
            files = files.authority(authority);
        }
        Ok(files)
    }

    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is far quicker to build"
    )]
    fn provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
        rustls::crypto::ring::default_provider().into()
    }
}

#[cfg(not(feature = "tls"))]
mod apply {
    use ringway::Config;

    use super::Paths;
    use crate::boundary::{Failure, Result};

    pub(super) fn server(_: Config, _: Paths<'_>) -> Result<Config> {
        Err(no_tls())
    }

    pub(super) fn client(_: Config, _: Paths<'_>) -> Result<Config> {
        Err(no_tls())
    }

    pub(super) fn server_name(_: Config, _: &str) -> Result<Config> {
        Err(no_tls())
    }

    fn no_tls() -> Failure {
        Failure::unavailable("this libringway has no TLS; build it with scripts/install-c")
    }
}
