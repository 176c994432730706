//! The transports that are compared, and how each is set up in the two processes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use ringway::{Config, Connection, Listener, RdmaMode, Wait};
use ringway_benches::{Result, check, fill, pin};
use ringway_cli::floor::Floor;

use crate::external::Program;
use crate::workload::{BoxedEndpoint, Channel, Endpoint, Workload};

/// Messages for one doorbell.
const BATCH: u64 = 32;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Ringway(Ringway),
    Floor,
    Iceoryx2,
    Rtrb,
    Unix,
    Tcp,
    External(Program),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ringway {
    pub(crate) address: String,
    pub(crate) path: SendPath,
    pub(crate) wait: Wait,
    pub(crate) mode: RdmaMode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SendPath {
    /// `reserve` and `recv_ref`.
    Single,
    /// `batch` and `drain`.
    Batch,
    /// `send_buf` and `recv_ref`, with no byte of the payload written or read.
    Untouched,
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
            Self::Ringway(ringway) => {
                let listener = Listener::bind_with(&ringway.address, &ringway.config())?;
                announce(listener.local_addr().as_str())?;
                ringway.endpoint(listener.accept()?)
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
            Self::Rtrb => Box::new(RtrbThreads::new(cores[1])),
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
            Self::External(program) => return Ok(program.find(cores)),
        }))
    }

    /// Sets up the end in the peer process.
    pub(crate) fn connect(&self, len: usize, address: &str) -> Result<BoxedEndpoint> {
        Ok(match self {
            Self::Ringway(ringway) => {
                ringway.endpoint(Connection::connect_with(address, &ringway.config())?)
            }
            Self::Floor => Box::new(Floor::open(address.as_ref(), len)?),
            #[cfg(with_iceoryx2)]
            Self::Iceoryx2 => crate::iceoryx::open(address, len, crate::iceoryx::Side::Peer)?,
            Self::Unix => {
                let address = SocketAddr::from_abstract_name(address)?;
                Box::new(Socket::new(UnixStream::connect_addr(&address)?, len))
            }
            Self::Tcp => tcp(TcpStream::connect(address)?, len)?,
            _ => return Err("this transport has no end in the peer process".into()),
        })
    }
}

impl Ringway {
    fn config(&self) -> Config {
        Config::default().wait(self.wait).rdma_mode(self.mode)
    }

    fn endpoint(&self, conn: Connection) -> BoxedEndpoint {
        match self.path {
            SendPath::Single => Box::new(Single(conn)),
            SendPath::Batch => Box::new(Batched(Single(conn))),
            SendPath::Untouched => Box::new(Untouched(conn)),
        }
    }
}

struct Single(Connection);

impl Channel for Single {
    #[inline]
    fn send(&mut self, len: usize, serial: u64) -> Result {
        let mut slot = self.0.reserve(len)?;
        fill(&mut slot, serial);
        Ok(slot.send()?)
    }

    #[inline]
    fn recv(&mut self, len: usize, serial: u64) -> Result {
        check(&self.0.recv_ref()?.ok_or("closed")?, len, serial);
        Ok(())
    }
}

struct Batched(Single);

impl Channel for Batched {
    fn send(&mut self, len: usize, serial: u64) -> Result {
        self.0.send(len, serial)
    }

    fn recv(&mut self, len: usize, serial: u64) -> Result {
        self.0.recv(len, serial)
    }

    fn send_many(&mut self, len: usize, count: u64) -> Result {
        let Single(conn) = &mut self.0;
        for first in (0..count).step_by(BATCH as usize) {
            let mut batch = conn.batch();
            for serial in first..count.min(first + BATCH) {
                let mut slot = batch.reserve(len)?;
                fill(&mut slot, serial);
                slot.send()?;
            }
        }
        Ok(())
    }

    fn recv_many(&mut self, len: usize, count: u64) -> Result {
        let Single(conn) = &mut self.0;
        let mut serial = 0;
        while serial < count {
            let drained = conn.drain(|message| {
                check(message, len, serial);
                serial += 1;
            });
            drained?.ok_or("closed")?;
        }
        Ok(())
    }
}

struct Untouched(Connection);

impl Channel for Untouched {
    fn send(&mut self, len: usize, _: u64) -> Result {
        let buf = self.0.pool().alloc(len)?;
        Ok(self.0.send_buf(buf)?)
    }

    fn recv(&mut self, len: usize, _: u64) -> Result {
        assert_eq!(self.0.recv_ref()?.ok_or("closed")?.len(), len);
        Ok(())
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

/// rtrb's `push` and `pop` of 64-byte items, in a ring as large as Ringway's. It is aligned because
/// the two ends lie side by side in [`RtrbThreads`], and must not share a cache line.
#[repr(align(128))]
struct Rtrb {
    producer: rtrb::Producer<[u8; 64]>,
    consumer: rtrb::Consumer<[u8; 64]>,
}

impl Channel for Rtrb {
    #[inline]
    fn send(&mut self, _: usize, serial: u64) -> Result {
        let mut item = [0; 64];
        fill(&mut item, serial);
        while self.producer.push(item).is_err() {
            std::hint::spin_loop();
        }
        Ok(())
    }

    #[inline]
    fn recv(&mut self, len: usize, serial: u64) -> Result {
        loop {
            if let Ok(item) = self.consumer.pop() {
                check(&item, len, serial);
                return Ok(());
            }
            std::hint::spin_loop();
        }
    }
}

/// Both ends of rtrb. It works only between threads, so the server's end runs in this process too, on
/// the peer process's core.
struct RtrbThreads {
    client: Rtrb,
    server: Rtrb,
    server_core: usize,
}

impl RtrbThreads {
    fn new(server_core: usize) -> Self {
        let ring = || rtrb::RingBuffer::new((128 << 10) / 64);
        let (to_server, from_client) = ring();
        let (to_client, from_server) = ring();
        Self {
            client: Rtrb { producer: to_server, consumer: from_server },
            server: Rtrb { producer: to_client, consumer: from_client },
            server_core,
        }
    }

    /// Calls `run_client` while a pinned thread runs the server's end.
    fn with_server<T>(
        &mut self,
        workload: Workload,
        count: u64,
        run_client: impl FnOnce(&mut Rtrb) -> Result<T>,
    ) -> Result<T> {
        let Self { client, server, server_core } = self;
        std::thread::scope(|scope| {
            let (pinned_tx, pinned_rx) = std::sync::mpsc::channel();
            let thread = scope.spawn(move || {
                pinned_tx.send(pin(*server_core))?;
                server.run_server(workload, 64, count)
            });
            pinned_rx.recv()??;
            let result = run_client(client);
            thread.join().expect("it does not panic").and(result)
        })
    }
}

impl Endpoint for RtrbThreads {
    fn run_client(&mut self, workload: Workload, len: usize, count: u64) -> Result<f64> {
        self.with_server(workload, count, |client| client.run_client(workload, len, count))
    }

    fn run_client_timed(&mut self, len: usize, count: u64, times: &mut Vec<f64>) -> Result {
        self.with_server(Workload::RoundTrip, count, |client| {
            client.run_client_timed(len, count, times)
        })
    }
}
