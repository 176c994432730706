//! The contestants, and how each is set up on the two sides.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use ringway::{Config, Connection, Listener, RdmaMode, Wait};
use ringway_benches::{Result, check, fill, pin};

use crate::floor::Floor;
use crate::outside::Program;
use crate::work::{Channel, Contestant, Work};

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
    Outside(Program),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ringway {
    pub(crate) address: String,
    pub(crate) path: Path,
    pub(crate) wait: Wait,
    pub(crate) mode: RdmaMode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Path {
    /// `reserve` and `recv_ref`.
    Single,
    /// `batch` and `drain`.
    Batch,
    /// `send_buf` and `recv_ref`, with nothing but the first word written or read.
    Untouched,
}

pub(crate) type Boxed = Box<dyn Contestant>;

impl Kind {
    /// Sets up the leading side. `invite` passes the other what it needs for [`join`](Self::join).
    /// It gives `None` for a peer that is absent.
    pub(crate) fn host(
        &self,
        len: usize,
        cores: [usize; 2],
        invite: impl FnOnce(&str) -> Result,
    ) -> Result<Option<Boxed>> {
        let name = format!("ringway-compare-{}-{len}", std::process::id());
        Ok(Some(match self {
            Self::Ringway(ringway) => {
                let listener = Listener::bind_with(&ringway.address, &ringway.config())?;
                invite(listener.local_addr().as_str())?;
                ringway.on(listener.accept()?)
            }
            Self::Floor => {
                let floor = Floor::create(len)?;
                invite(&floor.path().to_string_lossy())?;
                Box::new(floor)
            }
            #[cfg(with_iceoryx2)]
            Self::Iceoryx2 => {
                let end = crate::iceoryx::open(&name, len, true)?;
                invite(&name)?;
                end
            }
            #[cfg(not(with_iceoryx2))]
            Self::Iceoryx2 => return Ok(None),
            Self::Rtrb => Box::new(Threads::new(cores[1])),
            Self::Unix => {
                let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
                invite(&name)?;
                Box::new(Socket(listener.accept()?.0, vec![0; len]))
            }
            Self::Tcp => {
                let listener = TcpListener::bind("127.0.0.1:0")?;
                invite(&listener.local_addr()?.to_string())?;
                tcp(listener.accept()?.0, len)?
            }
            Self::Outside(program) => return Ok(program.find(cores)),
        }))
    }

    pub(crate) fn join(&self, len: usize, invitation: &str) -> Result<Boxed> {
        Ok(match self {
            Self::Ringway(ringway) => {
                ringway.on(Connection::connect_with(invitation, &ringway.config())?)
            }
            Self::Floor => Box::new(Floor::open(invitation.as_ref(), len)?),
            #[cfg(with_iceoryx2)]
            Self::Iceoryx2 => crate::iceoryx::open(invitation, len, false)?,
            Self::Unix => {
                let address = SocketAddr::from_abstract_name(invitation)?;
                Box::new(Socket(UnixStream::connect_addr(&address)?, vec![0; len]))
            }
            Self::Tcp => tcp(TcpStream::connect(invitation)?, len)?,
            _ => return Err("this contestant has no second side here".into()),
        })
    }
}

impl Ringway {
    fn config(&self) -> Config {
        Config::default().wait(self.wait).rdma_mode(self.mode)
    }

    fn on(&self, conn: Connection) -> Boxed {
        match self.path {
            Path::Single => Box::new(Single(conn)),
            Path::Batch => Box::new(Batched(Single(conn))),
            Path::Untouched => Box::new(Untouched(conn)),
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
        for first in (0..count).step_by(BATCH as usize) {
            let mut batch = self.0.0.batch();
            for serial in first..count.min(first + BATCH) {
                let mut slot = batch.reserve(len)?;
                fill(&mut slot, serial);
                slot.send()?;
            }
        }
        Ok(())
    }

    fn recv_many(&mut self, len: usize, count: u64) -> Result {
        let mut serial = 0;
        while serial < count {
            self.0
                .0
                .drain(|message| {
                    check(message, len, serial);
                    serial += 1;
                })?
                .ok_or("closed")?;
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
struct Socket<S>(S, Vec<u8>);

fn tcp(stream: TcpStream, len: usize) -> Result<Boxed> {
    stream.set_nodelay(true)?;
    Ok(Box::new(Socket(stream, vec![0; len])))
}

impl<S: Read + Write> Channel for Socket<S> {
    fn send(&mut self, _: usize, serial: u64) -> Result {
        fill(&mut self.1, serial);
        Ok(self.0.write_all(&self.1)?)
    }

    fn recv(&mut self, len: usize, serial: u64) -> Result {
        self.0.read_exact(&mut self.1)?;
        check(&self.1, len, serial);
        Ok(())
    }
}

/// rtrb's `push` and `pop` of 64-byte items, in a ring as large as Ringway's. The two ends lie side
/// by side, and must not share a cache line.
#[repr(align(128))]
struct Rtrb(rtrb::Producer<[u8; 64]>, rtrb::Consumer<[u8; 64]>);

impl Channel for Rtrb {
    #[inline]
    fn send(&mut self, _: usize, serial: u64) -> Result {
        let mut item = [0; 64];
        fill(&mut item, serial);
        while self.0.push(item).is_err() {
            std::hint::spin_loop();
        }
        Ok(())
    }

    #[inline]
    fn recv(&mut self, len: usize, serial: u64) -> Result {
        loop {
            match self.1.pop() {
                Ok(item) => break check(&item, len, serial),
                Err(_) => std::hint::spin_loop(),
            }
        }
        Ok(())
    }
}

/// rtrb joins threads, so its other end runs here, on the other process's core.
struct Threads([Rtrb; 2], usize);

impl Threads {
    fn new(core: usize) -> Self {
        let [(a, b), (c, d)] = [(); 2].map(|()| rtrb::RingBuffer::new((128 << 10) / 64));
        Self([Rtrb(a, d), Rtrb(c, b)], core)
    }

    fn both<T>(
        &mut self,
        work: Work,
        count: u64,
        lead: impl FnOnce(&mut Rtrb) -> Result<T>,
    ) -> Result<T> {
        let Self([near, far], core) = self;
        std::thread::scope(|scope| {
            let (pinned, moved) = std::sync::mpsc::channel();
            let follower = scope.spawn(move || {
                pinned.send(pin(*core))?;
                far.follow(work, 64, count)
            });
            moved.recv()??;
            let led = lead(near);
            follower.join().expect("it does not panic").and(led)
        })
    }
}

impl Contestant for Threads {
    fn lead(&mut self, work: Work, len: usize, count: u64) -> Result<f64> {
        self.both(work, count, |near| near.lead(work, len, count))
    }

    fn lead_timed(&mut self, len: usize, count: u64, times: &mut Vec<f64>) -> Result {
        self.both(Work::RoundTrip, count, |near| near.lead_timed(len, count, times))
    }
}
