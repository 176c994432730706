//! Resolving a host name to socket addresses. A successful result is never empty.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock};

use super::connect_context::ConnectContext;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{EventFd, READABLE};
use crate::sys::linux::process::spawn_background;

/// Resolves on a thread of its own, since the system's resolver blocks and cannot be cancelled.
pub(super) async fn resolve(
    address: &Address,
    context: &ConnectContext,
) -> Result<Vec<SocketAddr>> {
    if let Some(socket_addr) = address.socket_addr() {
        return Ok(vec![socket_addr]);
    }
    context.set_timeout_text("while resolving the host name");
    let result = Arc::new(OnceLock::new());
    let done = EventFd::new()?;
    spawn_background("ringway-resolve", {
        let address = address.clone();
        let result = result.clone();
        let done = done.clone();
        move || {
            result.get_or_init(|| resolve_blocking(&address));
            done.raise();
        }
    })?;
    loop {
        match result.get() {
            Some(result) => return result.clone(),
            None => context.wait_for_fd(done.clone(), READABLE).await,
        }
    }
}

pub(super) fn resolve_blocking(address: &Address) -> Result<Vec<SocketAddr>> {
    let (host, port) = address.host().zip(address.port()).expect("not shared memory");
    let cause = match (host, port).to_socket_addrs().map(Vec::from_iter) {
        Ok(found) if !found.is_empty() => return Ok(found),
        Ok(_) => "it has no address".into(),
        Err(cause) => cause.to_string(),
    };
    Err(Error::new(ErrorKind::Unreachable, format_args!("cannot resolve {host}: {cause}")))
}
