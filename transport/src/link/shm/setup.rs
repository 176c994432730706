//! Finding the peer, and swapping sealed memory with it. No file outlives the listener.
//!
//! The request passes the client's ring. The answer passes the listener's ring, the page of shared
//! words, and the socket of the direction from listener to client.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix};

use super::answer::Answer;
use super::inlet::ShmInlet;
use super::lane::{Lane, WORDS_LEN};
use super::{Shm, ShmOutlet};
use crate::address::{Address, Backend};
use crate::config::Config;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::link::dial::Pause;
use crate::link::doorman::Doorman;
use crate::link::lobby::Door;
use crate::link::stream_handshake::{Acceptance, Backoff, encode_acceptance, exchange, turn_away};
use crate::link::{AnyOutlet, Common, Info, Knock, Link, Lobby};
use crate::os::descriptors::{descriptor_limit, refill_spares};
use crate::os::log;
use crate::os::pages::Pages;
use crate::os::poll::{READABLE, is_ready};
use crate::os::process::unique;
use crate::os::region::{Region, Writers};
use crate::os::socket::{self, Listening, Stream};
use crate::os::unix::{PeerFd, UnixSocket};
use crate::pool::with_idle_memory;
use crate::service::Job;
use crate::wire::handshake::{Greeting, RdmaMode, Terms};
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
    lobby: &Arc<Lobby>,
    job: &Job,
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
    let our_lobby = Arc::downgrade(lobby);
    let screen = move |socket: &Arc<UnixSocket>, request: Greeting, fds: Vec<PeerFd>| {
        let _lives_with_the_listener = &file;
        check_user(&ours, socket)?;
        let [ring] = expect_fds(fds, &request)?;
        let door = ShmDoor {
            socket: socket.clone(),
            ring,
            address: ours.clone(),
            lobby: our_lobby.clone(),
        };
        Ok(Knock::new(request, ours.clone(), door))
    };
    // Each queued client has passed its ring, which counts against the limit when we pass our files.
    let listener = Listening::new(listener, descriptor_limit() / 2)?;
    Doorman::start(listener, Box::new(screen), config, lobby, job)?;
    Ok(address)
}

fn expect_fds<const N: usize>(fds: Vec<PeerFd>, greeting: &Greeting) -> Result<[PeerFd; N]> {
    let fds = fds.try_into().ok().filter(|_| greeting.terms.mode == RdmaMode::WriteRing);
    fds.ok_or_else(|| Error::protocol("a greeting that is not for shared memory"))
}

struct ShmDoor {
    socket: Arc<UnixSocket>,
    ring: PeerFd,
    address: Address,
    lobby: Weak<Lobby>,
}

impl Door for ShmDoor {
    fn admit(
        &mut self,
        request: &Greeting,
        answer: Greeting,
        features: NamedFeatures,
        config: &Config,
    ) -> Result<Link> {
        let theirs = map_ring(&self.ring, request.terms)?;
        let (ours, ring_file) = make_ring(answer.terms)?;
        let (words, words_file) = Region::shared(2 * WORDS_LEN, Writers::Both)?;
        let (near, far) = UnixSocket::pair()?;
        let [incoming, outgoing] = lanes(words, [self.socket.clone(), Arc::new(near)]);
        let info =
            Info::new(self.address.clone(), self.address.clone(), answer.terms, &request.data);
        let link = assemble(info, answer.terms, config, (outgoing, ours), (incoming, theirs))?;
        let answer = Answer {
            socket: self.socket.clone(),
            bytes: encode_acceptance(&answer, features),
            fds: [ring_file, words_file, far],
        };
        answer.deliver(&self.lobby, config.connect_timeout)?;
        Ok(link)
    }

    fn deny(&mut self, answer: &Greeting) {
        turn_away(&self.socket, answer);
    }
}

pub(in crate::link) async fn connect(
    address: &Address,
    config: &Config,
    pause: &Pause,
) -> Result<Link> {
    if address.rest().is_empty() {
        return Err(Error::invalid(
            "a bare shm:// is for listeners; connect to the name that the listener got",
        ));
    }
    let mut socket = dial(address, pause).await?;
    if check_user(address, &socket).is_err() && socket::peer_user(&socket)? == ROOT {
        wait_for_user_change(&socket, pause).await?;
        socket = dial(address, pause).await?;
    }
    check_user(address, &socket)?;
    let socket = Arc::new(socket);
    let request = config.request(Backend::Shm, RdmaMode::WriteRing);
    let (ours, ring_file) = make_ring(request.terms)?;
    let Acceptance { greeting: answer, features, fds } =
        exchange(&socket, &request, &config.features, &[ring_file.as_fd()], pause).await?;

    let [ring, words, back] = expect_fds(fds, &answer)?;
    let theirs = map_ring(&ring, answer.terms)?;
    let words = Region::of_peer(words.as_fd(), 2 * WORDS_LEN..=2 * WORDS_LEN, Writers::Both)?;
    let [outgoing, incoming] = lanes(words, [socket, Arc::new(back.into_socket()?)]);
    let mut info = Info::new(address.clone(), address.clone(), answer.terms, &answer.data);
    info.peer_features = features;
    assemble(info, answer.terms, config, (outgoing, ours), (incoming, theirs))
}

async fn dial(address: &Address, pause: &Pause) -> Result<UnixSocket> {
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

fn make_ring(terms: Terms) -> Result<(Region, OwnedFd)> {
    with_idle_memory(|| Region::shared(Pages::ring_region(terms.ring_size), Writers::Owner))
}

fn map_ring(file: &PeerFd, terms: Terms) -> Result<Region> {
    let len = Pages::ring_region(terms.ring_size);
    with_idle_memory(|| Region::of_peer(file.as_fd(), len..=len, Writers::Owner))
}

/// The lane from client to listener, then the one back.
fn lanes(words: Region, [up, down]: [Arc<UnixSocket>; 2]) -> [Lane; 2] {
    let words = Pages::new(words);
    [(0, up), (WORDS_LEN, down)]
        .map(|(start, socket)| Lane { words: words.part(start..start + WORDS_LEN), socket })
}

fn assemble(
    info: Info,
    terms: Terms,
    config: &Config,
    (outgoing, ours): (Lane, Region),
    (incoming, theirs): (Lane, Region),
) -> Result<Link> {
    let common = Common::new(info.peer_addr.clone(), terms, config.pool_for(Backend::Shm), config)?;
    let [ours, theirs] = [ours, theirs].map(|ring| Pages::new(ring).ring(terms.ring_size));
    let shm = Shm::new(common.clone(), outgoing, incoming);
    Ok(Link {
        common,
        info,
        outlet: AnyOutlet::Shm(ShmOutlet::new(shm.clone(), ours.clone())),
        outgoing: ours,
        inlet: Box::new(ShmInlet::new(shm.clone(), theirs.clone())),
        incoming: theirs,
        exposed: true,
        driver: shm,
    })
}
