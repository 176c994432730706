//! Listening, connecting, and the socket's options.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};

use crate::address::{Address, Backend};
use crate::backend::ConnParts;
use crate::backend::tcp::{assemble, local_addr};
use crate::background::TaskHandle;
use crate::config::Config;
use crate::error::{Error, ErrorContext, Result};
use crate::setup::AcceptQueue;
use crate::setup::Incoming;
use crate::setup::accept_queue::Door;
use crate::setup::connector::Pause;
use crate::setup::socket_acceptor::SocketAcceptor;
use crate::setup::stream_handshake::{encode_acceptance, exchange, gave_up, send, turn_away};
use crate::sys::linux::poll::{HUNG_UP, WRITABLE, is_ready};
use crate::sys::linux::process::unique;
use crate::sys::linux::socket::{self, Listening};
use crate::wire::handshake::{Handshake, RdmaMode};
use crate::wire::named_features::NamedFeatures;

fn socket_for(address: SocketAddr) -> Result<OwnedFd> {
    socket::stream(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })
}

pub(crate) fn listen(
    at: SocketAddr,
    config: &Config,
    accept_queue: &Arc<AcceptQueue>,
    task_handle: &TaskHandle,
) -> Result<SocketAddr> {
    let listener = socket_for(at)?;
    sockopt::set_socket_reuseaddr(&listener, true).cannot("set a socket option")?;
    net::bind(&listener, &at).cannot("bind")?;
    let bound = local_addr(&listener)?;
    let screen = |socket: &Arc<OwnedFd>, request: Handshake, _| {
        if request.params.mode != RdmaMode::WriteRing {
            return Err(Error::protocol("a greeting that is not for TCP"));
        }
        let peer = net::getpeername(socket).ok().flatten().and_then(|peer| peer.try_into().ok());
        let peer = Address::from_socket(Backend::Tcp, peer.ok_or_else(gave_up)?);
        Ok(Incoming::new(request, peer.clone(), TcpDoor { socket: socket.clone(), peer }))
    };
    SocketAcceptor::start(
        Listening::new(listener, usize::MAX)?,
        Box::new(screen),
        config,
        accept_queue,
        task_handle,
    )?;
    Ok(bound)
}

struct TcpDoor {
    socket: Arc<OwnedFd>,
    peer: Address,
}

impl Door for TcpDoor {
    fn admit(
        &mut self,
        request: &Handshake,
        mut answer: Handshake,
        features: NamedFeatures,
        config: &Config,
    ) -> Result<ConnParts> {
        if is_ready(&self.socket, HUNG_UP) {
            return Err(gave_up());
        }
        answer.address = unique();
        tune(&self.socket, local_addr(&self.socket)?, config)?;
        let parts =
            assemble(&self.socket, self.peer.clone(), answer.params, &answer, request, config)?;
        send(&self.socket, &encode_acceptance(&answer, features), &[])?;
        Ok(parts)
    }

    fn deny(&mut self, answer: &Handshake) {
        turn_away(&self.socket, answer);
    }
}

pub(super) async fn connect(to: SocketAddr, config: &Config, pause: &Pause) -> Result<ConnParts> {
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
    let mut parts =
        assemble(&socket, peer, answer.handshake.params, &request, &answer.handshake, config)?;
    parts.info.peer_features = answer.features;
    Ok(parts)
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
