//! Listening, connecting, and the socket's options.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ringway_ring::Kind;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};

use super::inlet::TcpInlet;
use super::{Input, Outbox, Tcp, TcpOutlet, signoff};
use crate::address::{Address, Backend};
use crate::config::Config;
use crate::error::{Context, Error, Result};
use crate::link::dial::Pause;
use crate::link::doorman::Doorman;
use crate::link::lobby::Door;
use crate::link::stream_handshake::{encode_acceptance, exchange, gave_up, send, turn_away};
use crate::link::{AnyOutlet, Common, Info, Knock, Link, Lobby};
use crate::os::pages::Pages;
use crate::os::poll::{HUNG_UP, WRITABLE, is_ready};
use crate::os::process::unique;
use crate::os::region::Region;
use crate::os::socket::{self, Listening};
use crate::pool::with_idle_memory;
use crate::service::Job;
use crate::wire::handshake::{Greeting, RdmaMode, Terms};
use crate::wire::named_features::NamedFeatures;

fn socket_for(address: SocketAddr) -> Result<OwnedFd> {
    socket::stream(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })
}

fn local_addr(socket: &OwnedFd) -> Result<SocketAddr> {
    net::getsockname(socket).and_then(SocketAddr::try_from).cannot("learn the socket's address")
}

pub(crate) fn listen(
    at: SocketAddr,
    config: &Config,
    lobby: &Arc<Lobby>,
    job: &Job,
) -> Result<SocketAddr> {
    let listener = socket_for(at)?;
    sockopt::set_socket_reuseaddr(&listener, true).cannot("set a socket option")?;
    net::bind(&listener, &at).cannot("bind")?;
    let bound = local_addr(&listener)?;
    let screen = |socket: &Arc<OwnedFd>, request: Greeting, _| {
        if request.terms.mode != RdmaMode::WriteRing {
            return Err(Error::protocol("a greeting that is not for TCP"));
        }
        let peer = net::getpeername(socket).ok().flatten().and_then(|peer| peer.try_into().ok());
        let peer = Address::from_socket(Backend::Tcp, peer.ok_or_else(gave_up)?);
        Ok(Knock::new(request, peer.clone(), TcpDoor { socket: socket.clone(), peer }))
    };
    Doorman::start(Listening::new(listener, usize::MAX)?, Box::new(screen), config, lobby, job)?;
    Ok(bound)
}

struct TcpDoor {
    socket: Arc<OwnedFd>,
    peer: Address,
}

impl Door for TcpDoor {
    fn admit(
        &mut self,
        request: &Greeting,
        mut answer: Greeting,
        features: NamedFeatures,
        config: &Config,
    ) -> Result<Link> {
        if is_ready(&self.socket, HUNG_UP) {
            return Err(gave_up());
        }
        answer.address = unique();
        tune(&self.socket, local_addr(&self.socket)?, config)?;
        let link =
            assemble(&self.socket, self.peer.clone(), answer.terms, &answer, request, config)?;
        send(&self.socket, &encode_acceptance(&answer, features), &[])?;
        Ok(link)
    }

    fn deny(&mut self, answer: &Greeting) {
        turn_away(&self.socket, answer);
    }
}

pub(in crate::link) async fn connect(
    to: SocketAddr,
    config: &Config,
    pause: &Pause,
) -> Result<Link> {
    let socket = Arc::new(socket_for(to)?);
    tune(&socket, to, config)?;
    if let Some(source) = config.source {
        net::bind(&socket, &SocketAddr::new(source, 0)).cannot(format_args!("bind to {source}"))?;
    }
    pause.stage("with no answer from the host; check the address, the route and firewalls");
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(cause) => return Err(Error::os("connect", cause)),
    }
    while !is_ready(&socket, WRITABLE) {
        pause.on(socket.clone(), WRITABLE).await;
    }
    sockopt::socket_error(&socket).and_then(|outcome| outcome).cannot("connect")?;
    // With nobody listening, a socket that is given the same port connects to itself.
    if local_addr(&socket)? == to {
        return Err(Error::os("connect", Errno::CONNREFUSED));
    }
    pause.commit();
    let mut request = config.request(Backend::Tcp, RdmaMode::WriteRing);
    request.address = unique();
    let answer = exchange(&socket, &request, &config.features, &[], pause).await?;
    let peer = Address::from_socket(Backend::Tcp, to);
    let mut link =
        assemble(&socket, peer, answer.greeting.terms, &request, &answer.greeting, config)?;
    link.info.peer_features = answer.features;
    Ok(link)
}

fn tune(socket: &OwnedFd, family_of: SocketAddr, config: &Config) -> Result<()> {
    // In whole seconds: idle for a quarter of the liveness time, then probe for most of the rest.
    let liveness = config.liveness.as_secs();
    let (idle, interval) = ((liveness / 4).max(1), (liveness / 10).max(1));
    let probes = ((liveness - idle) / interval - 1).max(1);
    let set = || {
        sockopt::set_tcp_nodelay(socket, true)?;
        sockopt::set_socket_keepalive(socket, true)?;
        sockopt::set_tcp_keepidle(socket, Duration::from_secs(idle))?;
        sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval))?;
        sockopt::set_tcp_keepcnt(socket, probes as u32)?;
        match config.traffic_class {
            Some(class) if family_of.is_ipv4() => sockopt::set_ip_tos(socket, class),
            Some(class) => sockopt::set_ipv6_tclass(socket, class.into()),
            None => Ok(()),
        }
    };
    set().cannot("set a socket option")
}

fn assemble(
    socket: &Arc<OwnedFd>,
    peer: Address,
    terms: Terms,
    ours: &Greeting,
    theirs: &Greeting,
    config: &Config,
) -> Result<Link> {
    let local = Address::from_socket(Backend::Tcp, local_addr(socket)?);
    let ring = || {
        let region = with_idle_memory(|| Region::private(Pages::ring_region(terms.ring_size)));
        region.map(|region| Pages::new(region).ring(terms.ring_size))
    };
    let (outgoing, incoming) = (ring()?, ring()?);
    let common = Common::new(peer.clone(), terms, config.pool_for(Backend::Tcp), config)?;
    let tcp = Arc::new(Tcp {
        common: common.clone(),
        socket: socket.clone(),
        outbox: Mutex::new(Outbox::new(outgoing.clone())),
        input: Mutex::new(Input::new(signoff(Kind::Stop, Some(theirs.address)), incoming.clone())),
        our_stop: signoff(Kind::Stop, Some(ours.address)),
        stopped: AtomicBool::new(false),
    });
    Ok(Link {
        common,
        info: Info::new(local, peer, terms, &theirs.data),
        outlet: AnyOutlet::Tcp(TcpOutlet::new(tcp.clone(), outgoing.clone())),
        outgoing,
        inlet: Box::new(TcpInlet::new(tcp.clone(), incoming.clone())),
        incoming,
        exposed: false,
        driver: tcp,
    })
}
