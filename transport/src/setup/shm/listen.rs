//! Binding a shared-memory listener's Unix socket, and checking the requests that arrive on it.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};

use super::accept::ShmIncoming;
use super::common::{
    check_user, check_write_seal, expect_fds, is_path, new_socket, socket_address,
};
use crate::address::Address;
use crate::backend::Credentials;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::setup::accept_queue::AcceptQueue;
use crate::setup::acceptor::Acceptor;
use crate::setup::incoming::Incoming;
use crate::setup::listener_session::Admitted;
use crate::setup::pending_handshake::SocketBackend;
use crate::setup::socket_acceptor::SocketAcceptor;
use crate::sys::linux::descriptors::{descriptor_limit, refill_spares};
use crate::sys::linux::log;
use crate::sys::linux::process::unique;
use crate::sys::linux::socket::{self, Listening};
use crate::sys::linux::unix::{PeerFd, UnixSocket};

/// Binds, and starts the acceptor task. Returns the address, with a generated name if it had none.
pub(in crate::setup) fn listen(address: &Address, acceptor: &Acceptor<'_>) -> Result<Address> {
    let config = acceptor.config;
    check_write_seal(config)?;
    // Now, before clients can use up every file descriptor.
    refill_spares();
    let address = match address.after_scheme() {
        "" => format!("shm://{}-{:016x}", std::process::id(), unique()).parse()?,
        _ => address.clone(),
    };
    let listener = socket::stream(AddressFamily::UNIX)?;
    let at = socket_address(&address)?;
    let mut bound = net::bind(&listener, &at);
    if bound == Err(Errno::ADDRINUSE) && is_stale_socket_file(&address, &at)? {
        remove_stale_socket_file(&address)?;
        bound = net::bind(&listener, &at);
    }
    bound.cannot("bind")?;
    let backend = ShmSockets {
        address: address.clone(),
        accept_queue: Arc::downgrade(acceptor.accept_queue),
        _socket_file: SocketFile::at(&address),
    };
    // Before `listen`, so that no client gets in under the permissions that the umask gave.
    if let Some(mode) = config.socket_file_mode.filter(|_| is_path(&address)) {
        std::fs::set_permissions(address.after_scheme(), Permissions::from_mode(mode))
            .cannot("set the socket file's mode")?;
    }
    // Each client in the kernel's queue has passed its ring. The kernel counts those unread file
    // descriptors against our limit when we pass our own (see `answer.rs`), so they may take only half.
    let listener = Listening::new(listener, descriptor_limit() / 2)?;
    SocketAcceptor::start(listener, backend, acceptor)?;
    Ok(address)
}

struct ShmSockets {
    address: Address,
    accept_queue: Weak<AcceptQueue>,
    _socket_file: Option<SocketFile>,
}

impl SocketBackend for ShmSockets {
    type Accepted = UnixSocket;
    type Socket = UnixSocket;

    fn adopt(&self, accepted: UnixSocket) -> Result<UnixSocket> {
        Ok(accepted)
    }

    fn identify(&self, socket: &UnixSocket) -> Result<Vec<Vec<u8>>> {
        check_user(&self.address, socket).map(|()| Vec::new())
    }

    fn check_request(
        &self,
        socket: &Arc<UnixSocket>,
        client: Admitted,
        fds: Vec<PeerFd>,
    ) -> Result<Incoming> {
        let [client_ring] = expect_fds(fds, &client.request)?;
        let credentials = Credentials::of_peer(socket)?;
        let backend = ShmIncoming {
            socket: socket.clone(),
            client_ring,
            address: self.address.clone(),
            accept_queue: self.accept_queue.clone(),
        };
        let mut incoming = Incoming::new(client, self.address.clone(), backend);
        incoming.credentials = Some(credentials);
        Ok(incoming)
    }
}

/// Removes a listener's socket file on drop, unless another file has taken its place.
struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl SocketFile {
    /// `None` for an abstract socket, or if the file is gone already.
    fn at(address: &Address) -> Option<Self> {
        if !is_path(address) {
            return None;
        }
        let path = PathBuf::from(address.after_scheme());
        let inode = path.symlink_metadata().ok()?.ino();
        Some(Self { path, inode })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let is_ours = self.path.symlink_metadata().is_ok_and(|file| file.ino() == self.inode);
        if !is_ours {
            return;
        }
        if let Err(error) = std::fs::remove_file(&self.path) {
            let path = self.path.clone();
            log::defer(tracing::Level::WARN, move || {
                tracing::warn!(path = %path.display(), %error, "cannot remove the socket file");
            });
        }
    }
}

/// Whether `address` names a socket file on which nobody listens, as a crashed listener leaves behind.
fn is_stale_socket_file(address: &Address, at: &SocketAddrUnix) -> Result<bool> {
    let is_socket_file = is_path(address)
        && std::fs::symlink_metadata(address.after_scheme())
            .is_ok_and(|file| file.file_type().is_socket());
    if !is_socket_file {
        return Ok(false);
    }
    Ok(net::connect(new_socket()?, at) == Err(Errno::CONNREFUSED))
}

fn remove_stale_socket_file(address: &Address) -> Result<()> {
    match std::fs::remove_file(address.after_scheme()) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            let error = Error::os("remove the socket file that an earlier listener left", cause);
            Err(error.with_advice(ErrorKind::InUse, "remove it as its owner, or use another path"))
        }
        _ => Ok(()),
    }
}
