//! TLS in a build without the `tls` feature: there are no settings, and no handshake can start.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;

use crate::backend::tcp::channel::Channel;
use crate::error::{Error, ErrorKind, Result};

fn unavailable() -> Error {
    let text = "this build of Ringway has no TLS; build it with the cargo feature `tls`";
    Error::new(ErrorKind::Unavailable, text)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct TlsSettings {}

impl TlsSettings {
    pub(crate) fn is_set(&self) -> bool {
        false
    }

    pub(crate) fn check_server(&self) -> Result<()> {
        Err(unavailable())
    }

    pub(crate) fn check_client(&self) -> Result<()> {
        Err(unavailable())
    }
}

pub(in crate::backend::tcp) enum TlsHandshake {}

impl TlsHandshake {
    pub(crate) fn client(_: Arc<OwnedFd>, _: &str, _: &TlsSettings) -> Result<Self> {
        Err(unavailable())
    }

    pub(crate) fn server(_: Arc<OwnedFd>, _: &TlsSettings) -> Result<Self> {
        Err(unavailable())
    }

    pub(crate) fn receive(&self, _: &mut [u8]) -> Result<Result<usize, Errno>> {
        match *self {}
    }

    pub(crate) fn send(&self, _: &[u8]) -> Result<usize, Errno> {
        match *self {}
    }

    pub(crate) fn wants_write(&self) -> bool {
        match *self {}
    }

    pub(crate) fn peer_certificates(&self) -> Vec<Vec<u8>> {
        match *self {}
    }

    pub(in crate::backend::tcp) fn channel(&self) -> Arc<dyn Channel> {
        match *self {}
    }
}
