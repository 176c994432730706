//! TCP's part in listening, accepting and connecting, and the socket's options.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};

use super::acceptor::Acceptor;
use super::client_session::{Greeter, Link, StepAnswer};
use super::connect_context::ConnectContext;
use super::incoming::{Incoming, IncomingBackend};
use super::listener_session::Admitted;
use super::pending_handshake::SocketBackend;
use super::socket_acceptor::SocketAcceptor;
use super::stream_handshake::{self, encode_answer, peer_hung_up, reject, send};
use crate::address::{Address, Backend, Scheme};
use crate::backend::ConnParts;
use crate::backend::tcp::{TcpStream, TlsSettings, assemble, local_addr};
use crate::config::Config;
use crate::error::{Error, ErrorContext, Result};
use crate::sys::linux::poll::{HUNG_UP, WRITABLE, is_ready};
use crate::sys::linux::process::unique;
use crate::sys::linux::socket::{self, Listening};
use crate::sys::linux::unix::PeerFd;
use crate::wire::handshake::{Handshake, RdmaMode};

fn socket_for(address: SocketAddr) -> Result<OwnedFd> {
    socket::stream(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })
}

/// Binds, and starts the acceptor task. Returns the bound address.
pub(super) fn listen(
    address: &Address,
    at: SocketAddr,
    acceptor: &Acceptor<'_>,
) -> Result<SocketAddr> {
    let config = acceptor.config;
    let scheme = scheme_on_wire(address, config);
    if scheme == Scheme::Tls {
        config.tls.check_server()?;
    }
    let listener = socket_for(at)?;
    sockopt::set_socket_reuseaddr(&listener, true).cannot("set a socket option")?;
    // For the packets that are sent before a client is accepted.
    set_traffic_class(&listener, config)?;
    net::bind(&listener, &at).cannot("bind")?;
    let bound = local_addr(&listener)?;
    let listener = Listening::new(listener, usize::MAX)?;
    // Accepted sockets inherit this. A TLS handshake sends several small packets in a row.
    sockopt::set_tcp_nodelay(&listener, true).cannot("set a socket option")?;
    let backend = TcpSockets { scheme, tls: config.tls.clone() };
    SocketAcceptor::start(listener, backend, acceptor)?;
    Ok(bound)
}

/// `Scheme::Tls` if `address` is used with TLS, else `Scheme::Tcp`.
fn scheme_on_wire(address: &Address, config: &Config) -> Scheme {
    match address.scheme() {
        Scheme::Tls => Scheme::Tls,
        Scheme::Auto if config.tls.is_set() => Scheme::Tls,
        _ => Scheme::Tcp,
    }
}

struct TcpSockets {
    scheme: Scheme,
    tls: TlsSettings,
}

impl SocketBackend for TcpSockets {
    type Accepted = OwnedFd;
    type Socket = TcpStream;

    fn adopt(&self, accepted: OwnedFd) -> Result<TcpStream> {
        match self.scheme {
            Scheme::Tls => TcpStream::tls_server(Arc::new(accepted), &self.tls),
            _ => Ok(TcpStream::plain(Arc::new(accepted))),
        }
    }

    fn identify(&self, socket: &TcpStream) -> Result<Vec<Vec<u8>>> {
        Ok(socket.peer_certificates())
    }

    fn check_request(
        &self,
        socket: &Arc<TcpStream>,
        client: Admitted,
        _: Vec<PeerFd>,
    ) -> Result<Incoming> {
        // Only RDMA has modes. On TCP the handshake's field always holds `WriteRing`.
        if client.request.params.mode != RdmaMode::WriteRing {
            return Err(Error::protocol("a greeting that is not for TCP"));
        }
        let Ok(Some(peer)) = net::getpeername(socket) else { return Err(peer_hung_up()) };
        let peer = Address::from_socket(self.scheme, peer.try_into().map_err(|_| peer_hung_up())?);
        Ok(Incoming::new(client, peer.clone(), TcpIncoming { socket: socket.clone(), peer }))
    }
}

struct TcpIncoming {
    socket: Arc<TcpStream>,
    peer: Address,
}

impl IncomingBackend for TcpIncoming {
    fn accept(
        &mut self,
        client: &Admitted,
        mut answer: Handshake,
        config: &Config,
    ) -> Result<ConnParts> {
        if is_ready(&self.socket, HUNG_UP) {
            return Err(peer_hung_up());
        }
        answer.address = unique();
        set_socket_options(&self.socket, config)?;
        let parts = assemble(
            &self.socket,
            self.peer.clone(),
            answer.params,
            &answer,
            &client.request,
            config,
        )?;
        send(&*self.socket, &encode_answer(client.sign(answer)), &[])?;
        Ok(parts)
    }

    fn reject(&mut self, answer: &Handshake) {
        reject(&*self.socket, answer);
    }
}

/// A client's way to a listener at one of its host's addresses.
pub(super) struct TcpLink<'a> {
    address: &'a Address,
    pub(super) to: SocketAddr,
    config: &'a Config,
    context: &'a ConnectContext,
    pub(super) socket: Arc<TcpStream>,
    /// The listener has closed `socket` after a step.
    has_ended: bool,
}

impl<'a> TcpLink<'a> {
    pub(super) async fn dial(
        address: &'a Address,
        to: SocketAddr,
        config: &'a Config,
        context: &'a ConnectContext,
    ) -> Result<Self> {
        let is_tls = scheme_on_wire(address, config) == Scheme::Tls;
        if is_tls {
            config.tls.check_client()?;
        }
        let socket = connect_socket(to, config, context).await?;
        let socket = if is_tls {
            TcpStream::tls_client(socket, address.host().expect("not shared memory"), &config.tls)?
        } else {
            TcpStream::plain(socket)
        };
        Ok(Self { address, to, config, context, socket: Arc::new(socket), has_ended: false })
    }
}

impl Link for TcpLink<'_> {
    async fn step(&mut self, payload: &[u8]) -> Result<StepAnswer> {
        let answer = stream_handshake::step(&self.socket, payload, self.context).await?;
        self.has_ended = matches!(answer, StepAnswer::Ended(_));
        Ok(answer)
    }

    async fn request(&mut self, greeter: &Greeter<'_>) -> Result<ConnParts> {
        if self.has_ended {
            *self = Self::dial(self.address, self.to, self.config, self.context).await?;
        }
        let mut request = greeter.request(Backend::Tcp, RdmaMode::WriteRing);
        request.address = unique();
        let (answer, _) =
            stream_handshake::request(&self.socket, &request, &[], greeter, self.context).await?;
        let peer = Address::from_socket(scheme_on_wire(self.address, self.config), self.to);
        let certificates = self.socket.peer_certificates();
        let mut parts =
            assemble(&self.socket, peer, answer.params, &request, &answer, self.config)?;
        parts.info.peer_certificates = certificates;
        Ok(parts)
    }
}

async fn connect_socket(
    to: SocketAddr,
    config: &Config,
    context: &ConnectContext,
) -> Result<Arc<OwnedFd>> {
    let socket = Arc::new(socket_for(to)?);
    set_socket_options(&socket, config)?;
    if let Some(source) = config.source {
        net::bind(&socket, &SocketAddr::new(source, 0)).cannot(format_args!("bind to {source}"))?;
    }
    context.set_timeout_text(
        "with no answer from the host; check the address, the route and firewalls",
    );
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(cause) => return Err(Error::os("connect", cause)),
    }
    while !is_ready(&socket, WRITABLE) {
        context.wait_for_fd(socket.clone(), WRITABLE).await;
    }
    sockopt::socket_error(&socket).and_then(|outcome| outcome).cannot("connect")?;
    // With nobody listening, a socket whose ephemeral port happens to be the destination port connects
    // to itself.
    if local_addr(&socket)? == to {
        return Err(Error::os("connect", Errno::CONNREFUSED));
    }
    Ok(socket)
}

fn set_socket_options(socket: &impl AsFd, config: &Config) -> Result<()> {
    // Keep-alive, in whole seconds: idle for a quarter of the liveness time, then probe for most of the rest.
    let liveness = config.liveness.as_secs();
    let idle = (liveness / 4).max(1);
    let interval = (liveness / 10).max(1);
    let probes = ((liveness - idle) / interval - 1).max(1);
    let set = || {
        sockopt::set_tcp_nodelay(socket, true)?;
        sockopt::set_socket_keepalive(socket, true)?;
        sockopt::set_tcp_keepidle(socket, Duration::from_secs(idle))?;
        sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval))?;
        sockopt::set_tcp_keepcnt(socket, probes as u32)
    };
    set().cannot("set a socket option")?;
    set_traffic_class(socket, config)
}

fn set_traffic_class(socket: &impl AsFd, config: &Config) -> Result<()> {
    let Some(class) = config.traffic_class else { return Ok(()) };
    let set = || {
        // An IPv6 socket needs this too, for a peer with an IPv4 address.
        sockopt::set_ip_tos(socket, class)?;
        if sockopt::socket_domain(socket)? == AddressFamily::INET6 {
            sockopt::set_ipv6_tclass(socket, class.into())?;
        }
        Ok::<(), Errno>(())
    };
    set().cannot("set the traffic class")
}
