//! Finding the peer, and swapping sealed memory with it. No file outlives the listener.
//!
//! The request passes the client's ring. The answer passes the listener's ring, the page of shared
//! words, and the socket of the direction from listener to client.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};

use super::inlet::ShmInlet;
use super::lane::{Lane, WORDS_LEN};
use super::{Shm, ShmOutlet};
use crate::address::{Address, Backend};
use crate::config::Config;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::link::dial::Pause;
use crate::link::doorman::Doorman;
use crate::link::lobby::Door;
use crate::link::stream_handshake::{Acceptance, encode_acceptance, exchange, send, turn_away};
use crate::link::{AnyOutlet, Common, Info, Knock, Link, Lobby};
use crate::os::pages::Pages;
use crate::os::process::unique;
use crate::os::region::{Region, Writers};
use crate::os::socket::{self, Stream};
use crate::os::unix::{PeerFd, UnixSocket};
use crate::service::Job;
use crate::wire::handshake::{Greeting, RdmaMode, Terms};
use crate::wire::named_features::NamedFeatures;

/// How long a client waits before it tries a listener's full queue again.
const QUEUE_FULL_NAP: Duration = Duration::from_millis(5);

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
        if self.0.symlink_metadata().is_ok_and(|file| file.ino() == self.1) {
            let _ = std::fs::remove_file(&self.0);
        }
    }
}

/// Removes the socket file of a listener that crashed. Returns whether it did.
fn remove_stale(address: &Address, at: &SocketAddrUnix) -> bool {
    let file = std::fs::symlink_metadata(address.rest());
    is_path(address)
        && file.is_ok_and(|file| file.file_type().is_socket())
        && socket::stream(AddressFamily::UNIX)
            .and_then(UnixSocket::adopt)
            .is_ok_and(|probe| net::connect(probe, at) == Err(Errno::CONNREFUSED))
        && std::fs::remove_file(address.rest()).is_ok()
}

pub(crate) fn listen(
    address: &Address,
    config: &Config,
    lobby: &Arc<Lobby>,
    job: &Job,
) -> Result<Address> {
    let address = match address.rest() {
        "" => format!("shm://{}-{:016x}", std::process::id(), unique()).parse()?,
        _ => address.clone(),
    };
    let (listener, at) = (socket::stream(AddressFamily::UNIX)?, socket_address(&address)?);
    match net::bind(&listener, &at) {
        Err(Errno::ADDRINUSE) if remove_stale(&address, &at) => net::bind(&listener, &at),
        bound => bound,
    }
    .cannot("bind")?;
    let path = PathBuf::from(address.rest());
    let inode = is_path(&address).then(|| path.symlink_metadata().ok()).flatten();
    let file = inode.map(|inode| SocketFile(path, inode.ino()));
    let ours = address.clone();
    let screen = move |socket: &Arc<UnixSocket>, request: Greeting, fds: Vec<PeerFd>| {
        let _lives_with_the_listener = &file;
        check_user(&ours, socket)?;
        let [ring] = expect_fds(fds, &request)?;
        let door = ShmDoor { socket: socket.clone(), ring, address: ours.clone() };
        Ok(Knock::new(request, ours.clone(), door))
    };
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
        let fds = [ring_file.as_fd(), words_file.as_fd(), far.as_fd()];
        send(&self.socket, &encode_acceptance(&answer, features), &fds)?;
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
    let socket = Arc::new(UnixSocket::adopt(socket::stream(AddressFamily::UNIX)?)?);
    let to = socket_address(address)?;
    pause.stage("while the listener's queue was full");
    loop {
        match net::connect(&socket, &to) {
            Ok(()) => break,
            Err(Errno::AGAIN) => pause.nap(QUEUE_FULL_NAP).await,
            Err(Errno::NOENT) => return Err(Error::os("connect", Errno::CONNREFUSED)),
            Err(cause) => return Err(Error::os("connect", cause)),
        }
    }
    check_user(address, &socket)?;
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

fn make_ring(terms: Terms) -> Result<(Region, OwnedFd)> {
    Region::shared(Pages::ring_region(terms.ring_size), Writers::Owner)
}

fn map_ring(file: &PeerFd, terms: Terms) -> Result<Region> {
    let len = Pages::ring_region(terms.ring_size);
    Region::of_peer(file.as_fd(), len..=len, Writers::Owner)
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
    let shm =
        Arc::new(Shm { common: common.clone(), outgoing, incoming, doorbells: AtomicU64::new(0) });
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
