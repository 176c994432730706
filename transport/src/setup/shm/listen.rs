//! Binding a shared-memory listener's Unix socket, and checking the requests that arrive on it.

use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};

use super::accept::ShmIncoming;
use super::common::{
    check_user, check_write_seal, expect_fds, is_path, new_socket, socket_address,
};
use crate::address::Address;
use crate::background::TaskHandle;
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::setup::accept_queue::AcceptQueue;
use crate::setup::incoming::Incoming;
use crate::setup::socket_acceptor::{SocketAcceptor, SocketBackend};
use crate::sys::linux::descriptors::{descriptor_limit, refill_spares};
use crate::sys::linux::log;
use crate::sys::linux::process::unique;
use crate::sys::linux::socket::{self, Listening};
use crate::sys::linux::unix::{PeerFd, UnixSocket};
use crate::wire::handshake::Handshake;

/// Binds, and starts the acceptor task. Returns the address, with a generated name if it had none.
pub(in crate::setup) fn listen(
    address: &Address,
    config: &Config,
    accept_queue: &Arc<AcceptQueue>,
    task_handle: &TaskHandle,
) -> Result<Address> {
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
        accept_queue: Arc::downgrade(accept_queue),
        _socket_file: SocketFile::at(&address),
    };
    // Each client in the kernel's queue has passed its ring. The kernel counts those unread file
    // descriptors against our limit when we pass our own (see `answer.rs`), so they may take only half.
    let listener = Listening::new(listener, descriptor_limit() / 2)?;
    SocketAcceptor::start(listener, backend, config, accept_queue, task_handle)?;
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

    fn check_request(
        &self,
        socket: &Arc<UnixSocket>,
        request: Handshake,
        fds: Vec<PeerFd>,
    ) -> Result<Incoming> {
        check_user(&self.address, socket)?;
        let [client_ring] = expect_fds(fds, &request)?;
        let backend = ShmIncoming {
            socket: socket.clone(),
            client_ring,
            address: self.address.clone(),
            accept_queue: self.accept_queue.clone(),
        };
        Ok(Incoming::new(request, self.address.clone(), backend))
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
