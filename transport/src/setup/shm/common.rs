//! What both ends of a shared-memory handshake need: the socket's address, the checks of the peer, and
//! the rings' memory files.

use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, SocketAddrUnix};

use crate::address::Address;
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::pool::retry_on_memory_shortage;
use crate::sys::linux::mapping::{Mapping, Writers};
use crate::sys::linux::pages::Pages;
use crate::sys::linux::seals::is_write_seal_enforced;
use crate::sys::linux::socket::{self, Stream};
use crate::sys::linux::unix::{PeerFd, UnixSocket};
use crate::wire::handshake::{Handshake, Params, RdmaMode};

/// Whether `address` names a socket file (`shm:///path`), and not an abstract socket (`shm://name`).
pub(super) fn is_path(address: &Address) -> bool {
    address.after_scheme().starts_with('/')
}

pub(super) fn socket_address(address: &Address) -> Result<SocketAddrUnix> {
    let socket_address = match address.after_scheme() {
        path if is_path(address) => SocketAddrUnix::new(path),
        name => SocketAddrUnix::new_abstract_name(format!("ringway/{name}").as_bytes()),
    };
    socket_address.cannot("form the socket address")
}

/// Anyone can reach an abstract socket, so each end checks that the other runs as the same user. A
/// socket file is guarded by its permissions instead.
pub(super) fn check_user(address: &Address, socket: impl AsFd) -> Result<()> {
    let ours = rustix::process::geteuid().as_raw();
    let theirs = socket::peer_credentials(socket)?.uid;
    if ours == theirs || is_path(address) {
        return Ok(());
    }
    let text = format!(
        "permission denied: the peer is user {theirs} and this is user {ours}; shm://name is for \
         one user, shm:///path for several"
    );
    Err(Error::new(ErrorKind::PermissionDenied, text))
}

pub(super) fn new_socket() -> Result<UnixSocket> {
    UnixSocket::adopt(socket::stream(AddressFamily::UNIX)?)
}

/// Checks that `handshake` is for shared memory, and came with exactly `N` file descriptors.
pub(super) fn expect_fds<const N: usize>(
    fds: Vec<PeerFd>,
    handshake: &Handshake,
) -> Result<[PeerFd; N]> {
    match fds.try_into() {
        Ok(fds) if handshake.params.mode == RdmaMode::WriteRing => Ok(fds),
        _ => Err(Error::protocol("a greeting that is not for shared memory")),
    }
}

/// Fails if the peer is untrusted and could write our ring and our pool.
pub(super) fn check_write_seal(config: &Config) -> Result<()> {
    if !config.untrusted || is_write_seal_enforced()? {
        return Ok(());
    }
    let text = "this kernel cannot seal memory against a peer's writes, which Config::untrusted needs \
        on shm://; use tcp://, or Linux 5.1 or later outside gVisor";
    Err(Error::new(ErrorKind::Unavailable, text))
}

/// Creates the ring that this end writes. Returns its mapping, and the file to pass to the peer.
pub(super) fn make_ring(params: Params, config: &Config) -> Result<(Mapping, OwnedFd)> {
    check_write_seal(config)?;
    retry_on_memory_shortage(|| {
        Mapping::shared(Pages::ring_mapping_len(params.ring_size), Writers::Owner)
    })
}

/// Maps the ring that the peer writes.
pub(super) fn map_ring(file: &PeerFd, params: Params) -> Result<Mapping> {
    let len = Pages::ring_mapping_len(params.ring_size);
    retry_on_memory_shortage(|| Mapping::of_peer(file.as_fd(), len..=len, Writers::Owner))
}
