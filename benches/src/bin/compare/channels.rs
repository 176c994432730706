//! The transports that are compared, and how each is set up in the two processes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use ringway::{Connection, Listener};
use ringway_benches::{Result, check, fill};
use ringway_cli::floor::Floor;

use crate::external::Program;
use crate::one_sided::work::Work;
use crate::one_sided::{self, Transport};
use crate::paths::Ringway;
use crate::tls::{self, Buffering};
use crate::workload::{BoxedEndpoint, Channel};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Ringway(Ringway),
    Floor,
    Iceoryx2,
    /// With the endpoint to bind.
    ZeroMq(&'static str),
    Unix,
    Tcp,
    Rustls(Buffering),
    External(Program),
    OneSided(Transport, Work),
}

impl Kind {
    /// Sets up the client's end, or returns `None` if the transport is absent. If the other end belongs in
    /// the peer process, `announce` is called with the address for that to [`connect`](Self::connect) to.
    pub(crate) fn listen(
        &self,
        len: usize,
        cores: [usize; 2],
        announce: impl FnOnce(&str) -> Result,
    ) -> Result<Option<BoxedEndpoint>> {
        let name = format!("ringway-compare-{}-{len}", std::process::id());
        Ok(Some(match self {
            Self::Ringway(ringway) if ringway.is_tls() => {
                let (server, certificate) = tls::server()?;
                let listener =
                    Listener::bind_with(&ringway.address, &ringway.config().tls_server(server))?;
                announce(&format!("{}{certificate}", listener.local_addr()))?;
                ringway.endpoint(listener.accept()?, len)
            }
            Self::Ringway(ringway) => {
                let listener = Listener::bind_with(&ringway.address, &ringway.config())?;
                announce(listener.local_addr().as_str())?;
                ringway.endpoint(listener.accept()?, len)
            }
            Self::Floor => {
                let floor = Floor::create(len)?;
                announce(&floor.path().to_string_lossy())?;
                Box::new(floor)
            }
            #[cfg(with_iceoryx2)]
            Self::Iceoryx2 => {
                let end = crate::iceoryx::open(&name, len, crate::iceoryx::Side::Client)?;
                announce(&name)?;
                end
            }
            #[cfg(not(with_iceoryx2))]
            Self::Iceoryx2 => return Ok(None),
            #[cfg(with_zeromq)]
            Self::ZeroMq(endpoint) => {
                let (end, address) = crate::zeromq::bind(endpoint, len)?;
                announce(&address)?;
                end
            }
            #[cfg(not(with_zeromq))]
            Self::ZeroMq(_) => return Ok(None),
            Self::Unix => {
                let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
                announce(&name)?;
                Box::new(Socket::new(listener.accept()?.0, len))
            }
            Self::Tcp => {
                let listener = TcpListener::bind("127.0.0.1:0")?;
                announce(&listener.local_addr()?.to_string())?;
                tcp(listener.accept()?.0, len)?
            }
            Self::Rustls(buffering) => tls::listen(*buffering, len, announce)?,
            Self::External(program) => return Ok(program.find(cores)),
            Self::OneSided(transport, work) => {
                return one_sided::listen(transport, *work, &name, announce);
            }
        }))
    }

    /// Sets up the end in the peer process, or returns `None` if the transport is absent.
    pub(crate) fn connect(&self, len: usize, address: &str) -> Result<Option<BoxedEndpoint>> {
        Ok(Some(match self {
            Self::Ringway(ringway) if ringway.is_tls() => {
                let (client, address) = tls::client(address)?;
                ringway.endpoint(
                    Connection::connect_with(address, &ringway.config().tls_client(client))?,
                    len,
                )
            }
            Self::Ringway(ringway) => {
                ringway.endpoint(Connection::connect_with(address, &ringway.config())?, len)
            }
            Self::Floor => Box::new(Floor::open(address.as_ref(), len)?),
            #[cfg(with_iceoryx2)]
            Self::Iceoryx2 => crate::iceoryx::open(address, len, crate::iceoryx::Side::Peer)?,
            #[cfg(with_zeromq)]
            Self::ZeroMq(_) => crate::zeromq::connect(address, len)?,
            Self::Unix => {
                let address = SocketAddr::from_abstract_name(address)?;
                Box::new(Socket::new(UnixStream::connect_addr(&address)?, len))
            }
            Self::Tcp => tcp(TcpStream::connect(address)?, len)?,
            Self::Rustls(buffering) => tls::connect(*buffering, len, address)?,
            Self::OneSided(transport, work) => {
                return one_sided::connect(transport, *work, address);
            }
            _ => return Err("this transport has no end in the peer process".into()),
        }))
    }
}

impl Channel for Floor {
    #[inline]
    fn send(&mut self, _: usize, serial: u64) -> Result {
        Ok(Floor::send(self, |slot| fill(slot, serial))?)
    }

    #[inline]
    fn recv(&mut self, len: usize, serial: u64) -> Result {
        Ok(Floor::recv(self, |slot| check(slot, len, serial))?)
    }
}

/// A blocking socket: one write and one read for each message.
struct Socket<S> {
    stream: S,
    buffer: Vec<u8>,
}

impl<S> Socket<S> {
    fn new(stream: S, len: usize) -> Self {
        Self { stream, buffer: vec![0; len] }
    }
}

fn tcp(stream: TcpStream, len: usize) -> Result<BoxedEndpoint> {
    stream.set_nodelay(true)?;
    Ok(Box::new(Socket::new(stream, len)))
}

impl<S: Read + Write> Channel for Socket<S> {
    fn send(&mut self, _: usize, serial: u64) -> Result {
        fill(&mut self.buffer, serial);
        Ok(self.stream.write_all(&self.buffer)?)
    }

    fn recv(&mut self, len: usize, serial: u64) -> Result {
        self.stream.read_exact(&mut self.buffer)?;
        check(&self.buffer, len, serial);
        Ok(())
    }
}
