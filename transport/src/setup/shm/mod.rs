//! Finding the peer, and swapping sealed memory with it. No file outlives the listener.
//!
//! The request passes the client's ring. The answer passes the listener's ring, the page of shared
//! words, and the socket of the direction from listener to client.

mod answer;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix};

use self::answer::Answer;
use crate::address::{Address, Backend};
use crate::backend::ConnParts;
use crate::backend::Info;
use crate::backend::shm::{WORDS_LEN, assemble, lanes};
use crate::background::TaskHandle;
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::pool::with_idle_memory;
use crate::setup::AcceptQueue;
use crate::setup::Incoming;
use crate::setup::accept_queue::Door;
use crate::setup::connector::Pause;
use crate::setup::socket_acceptor::SocketAcceptor;
use crate::setup::stream_handshake::{Acceptance, Backoff, encode_acceptance, exchange, turn_away};
use crate::sys::linux::descriptors::{descriptor_limit, refill_spares};
use crate::sys::linux::log;
use crate::sys::linux::mapping::{Mapping, Writers};
use crate::sys::linux::pages::Pages;
use crate::sys::linux::poll::{READABLE, is_ready};
use crate::sys::linux::process::unique;
use crate::sys::linux::socket::{self, Listening, Stream};
use crate::sys::linux::unix::{PeerFd, UnixSocket};
use crate::wire::handshake::{Handshake, Params, RdmaMode};
use crate::wire::named_features::NamedFeatures;

/// How long a client waits for a listener that was bound as root to say that it has another user now.
/// Its background thread does that at once, unless the process is stopped or has a crowd waiting.
const USER_CHANGE_WAIT: Duration = Duration::from_secs(1);
const ROOT: u32 = 0;

fn is_path(address: &Address) -> bool {
    address.rest().starts_with('/')
}

fn socket_address(address: &Address) -> Result<SocketAddrUnix> {
    let made = match address.rest() {
        path if is_path(address) => SocketAddrUnix::new(path),
        name => SocketAddrUnix::new_abstract_name(format!("ringway/{name}").as_bytes()),
    };
    made.cannot("form the socket address")
}

/// Anyone can reach an abstract socket, so each end checks the other. A path has permissions.
fn check_user(address: &Address, socket: impl AsFd) -> Result<()> {
    let (ours, theirs) = (rustix::process::geteuid().as_raw(), socket::peer_user(socket)?);
    if ours == theirs || is_path(address) {
        return Ok(());
    }
    let text = format!(
        "permission denied: the peer is user {theirs} and this is user {ours}; shm://name is for \
         one user, shm:///path for several"
    );
    Err(Error::new(ErrorKind::PermissionDenied, text))
}

/// A socket file, removed with the listener unless another has taken its place.
struct SocketFile(PathBuf, u64);

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.0.symlink_metadata().is_ok_and(|file| file.ino() == self.1)
            && let Err(error) = std::fs::remove_file(&self.0)
        {
            let path = self.0.clone();
            log::defer(tracing::Level::WARN, move || {
                tracing::warn!(path = %path.display(), %error, "cannot remove the socket file");
            });
        }
    }
}

/// Removes the socket file of a listener that crashed. Returns whether it did.
fn remove_stale(address: &Address, at: &SocketAddrUnix) -> Result<bool> {
    let path = address.rest();
    let is_socket =
        || std::fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if !is_path(address)
        || !is_socket()
        || net::connect(new_socket()?, at) != Err(Errno::CONNREFUSED)
    {
        return Ok(false);
    }
    match std::fs::remove_file(path) {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
            let error = Error::os("remove the socket file that an earlier listener left", cause);
            Err(error.explained(ErrorKind::InUse, "remove it as its owner, or use another path"))
        }
        _ => Ok(true),
    }
}

fn new_socket() -> Result<UnixSocket> {
    UnixSocket::adopt(socket::stream(AddressFamily::UNIX)?)
}

pub(crate) fn listen(
    address: &Address,
    config: &Config,
    accept_queue: &Arc<AcceptQueue>,
    task_handle: &TaskHandle,
) -> Result<Address> {
    // Before clients can take every descriptor.
    refill_spares();
    let address = match address.rest() {
        "" => format!("shm://{}-{:016x}", std::process::id(), unique()).parse()?,
        _ => address.clone(),
    };
    let (listener, at) = (socket::stream(AddressFamily::UNIX)?, socket_address(&address)?);
    match net::bind(&listener, &at) {
        Err(Errno::ADDRINUSE) if remove_stale(&address, &at)? => net::bind(&listener, &at),
        bound => bound,
    }
    .cannot("bind")?;
    let path = PathBuf::from(address.rest());
    let inode = is_path(&address).then(|| path.symlink_metadata().ok()).flatten();
    let file = inode.map(|inode| SocketFile(path, inode.ino()));
    let ours = address.clone();
    let our_queue = Arc::downgrade(accept_queue);
    let screen = move |socket: &Arc<UnixSocket>, request: Handshake, fds: Vec<PeerFd>| {
        let _lives_with_the_listener = &file;
        check_user(&ours, socket)?;
        let [ring] = expect_fds(fds, &request)?;
        let door = ShmDoor {
            socket: socket.clone(),
            ring,
            address: ours.clone(),
            accept_queue: our_queue.clone(),
        };
        Ok(Incoming::new(request, ours.clone(), door))
    };
    // Each queued client has passed its ring, which counts against the limit when we pass our files.
    let listener = Listening::new(listener, descriptor_limit() / 2)?;
    SocketAcceptor::start(listener, Box::new(screen), config, accept_queue, task_handle)?;
    Ok(address)
}

fn expect_fds<const N: usize>(fds: Vec<PeerFd>, handshake: &Handshake) -> Result<[PeerFd; N]> {
    let fds = fds.try_into().ok().filter(|_| handshake.params.mode == RdmaMode::WriteRing);
    fds.ok_or_else(|| Error::protocol("a greeting that is not for shared memory"))
}

struct ShmDoor {
    socket: Arc<UnixSocket>,
    ring: PeerFd,
    address: Address,
    accept_queue: Weak<AcceptQueue>,
}

impl Door for ShmDoor {
    fn admit(
        &mut self,
        request: &Handshake,
        answer: Handshake,
        features: NamedFeatures,
        config: &Config,
    ) -> Result<ConnParts> {
        let theirs = map_ring(&self.ring, request.params)?;
        let (ours, ring_file) = make_ring(answer.params)?;
        let (words, words_file) = Mapping::shared(2 * WORDS_LEN, Writers::Both)?;
        let (near, far) = UnixSocket::pair()?;
        let [incoming, outgoing] = lanes(words, [self.socket.clone(), Arc::new(near)]);
        let info =
            Info::new(self.address.clone(), self.address.clone(), answer.params, &request.data);
        let parts = assemble(info, answer.params, config, (outgoing, ours), (incoming, theirs))?;
        let answer = Answer {
            socket: self.socket.clone(),
            bytes: encode_acceptance(&answer, features),
            fds: [ring_file, words_file, far],
        };
        answer.deliver(&self.accept_queue, config.connect_timeout)?;
        Ok(parts)
    }

    fn deny(&mut self, answer: &Handshake) {
        turn_away(&self.socket, answer);
    }
}

pub(super) async fn connect(
    address: &Address,
    config: &Config,
    pause: &Pause,
) -> Result<ConnParts> {
    if address.rest().is_empty() {
        return Err(Error::invalid(
            "a bare shm:// is for listeners; connect to the name that the listener got",
        ));
    }
    let mut socket = connector(address, pause).await?;
    if check_user(address, &socket).is_err() && socket::peer_user(&socket)? == ROOT {
        wait_for_user_change(&socket, pause).await?;
        socket = connector(address, pause).await?;
    }
    check_user(address, &socket)?;
    let socket = Arc::new(socket);
    let request = config.request(Backend::Shm, RdmaMode::WriteRing);
    let (ours, ring_file) = make_ring(request.params)?;
    let Acceptance { handshake: answer, features, fds } =
        exchange(&socket, &request, &config.features, &[ring_file.as_fd()], pause).await?;

    let [ring, words, back] = expect_fds(fds, &answer)?;
    let theirs = map_ring(&ring, answer.params)?;
    let words = Mapping::of_peer(words.as_fd(), 2 * WORDS_LEN..=2 * WORDS_LEN, Writers::Both)?;
    let [outgoing, incoming] = lanes(words, [socket, Arc::new(back.into_socket()?)]);
    let mut info = Info::new(address.clone(), address.clone(), answer.params, &answer.data);
    info.peer_features = features;
    assemble(info, answer.params, config, (outgoing, ours), (incoming, theirs))
}

async fn connector(address: &Address, pause: &Pause) -> Result<UnixSocket> {
    let (socket, to) = (new_socket()?, socket_address(address)?);
    pause.stage("while the listener's queue was full");
    let mut backoff = Backoff::default();
    loop {
        match net::connect(&socket, &to) {
            Ok(()) => return Ok(socket),
            Err(Errno::AGAIN) => backoff.wait(pause).await,
            Err(Errno::NOENT) => return Err(Error::os("connect", Errno::CONNREFUSED)),
            Err(cause) => return Err(Error::os("connect", cause)),
        }
    }
}

/// A listener that was bound as root shows its new user only once it has taken a client. So this hangs
/// up without a word, and waits for the listener to notice.
async fn wait_for_user_change(socket: &UnixSocket, pause: &Pause) -> Result<()> {
    net::shutdown(socket, Shutdown::Write).cannot("hang up")?;
    pause.stage("while the listener was root and this end was not; shm://name is for one user");
    let deadline = Instant::now() + USER_CHANGE_WAIT;
    let mut backoff = Backoff::default();
    while !is_ready(socket, READABLE) && Instant::now() < deadline {
        backoff.wait(pause).await;
    }
    Ok(())
}

fn make_ring(params: Params) -> Result<(Mapping, OwnedFd)> {
    with_idle_memory(|| Mapping::shared(Pages::ring_mapping_len(params.ring_size), Writers::Owner))
}

fn map_ring(file: &PeerFd, params: Params) -> Result<Mapping> {
    let len = Pages::ring_mapping_len(params.ring_size);
    with_idle_memory(|| Mapping::of_peer(file.as_fd(), len..=len, Writers::Owner))
}
