//! The turns of an initiator and its owner: drawing the requests, keeping in step, and checking the pages.
//! The two keep in step over a Unix socket, which is silent while requests are timed.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use fastrand::Rng;
use ringway_benches::Result;

use super::lines::Lines;
use super::memcpy::Memcpy;
use super::work::{Role, Work};
use super::{Initiator, Owner, Transport};
use crate::workload::{BoxedEndpoint, Endpoint, Readings, Workload};

/// Any value would do, if both processes use it.
const SEED: u64 = 1;

type Control = Lines<UnixStream, UnixStream>;

fn control(stream: UnixStream) -> Result<Control> {
    Ok(Lines::new(stream.try_clone()?, stream))
}

/// Sets up the initiator, as [`Kind::listen`](crate::channels::Kind::listen) does.
pub(crate) fn listen(
    transport: &Transport,
    work: Work,
    name: &str,
    announce: impl FnOnce(&str) -> Result,
) -> Result<Option<BoxedEndpoint>> {
    if *transport == Transport::Memcpy {
        return Ok(Some(Box::new(Memcpy::new(work, Rng::with_seed(SEED))?)));
    }
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    announce(name)?;
    let mut control = control(listener.accept()?.0)?;
    let Some(address) = control.recv()? else { return Ok(None) };
    let initiator = transport.initiator(work, &address)?;
    Ok(Some(Box::new(End { side: initiator, control, work, rng: Rng::with_seed(SEED) })))
}

/// Sets up the owner in the peer process, or returns `None` if the transport is absent.
pub(crate) fn connect(
    transport: &Transport,
    work: Work,
    name: &str,
) -> Result<Option<BoxedEndpoint>> {
    let mut control = control(UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?)?;
    let Some((mut owner, address)) = transport.owner(work)? else { return Ok(None) };
    control.send(&address)?;
    owner.accept()?;
    Ok(Some(Box::new(End { side: owner, control, work, rng: Rng::with_seed(SEED) })))
}

struct End<S> {
    side: S,
    control: Control,
    work: Work,
    rng: Rng,
}

impl Endpoint for End<Box<dyn Initiator>> {
    fn run_client(&mut self, _: Workload, _: usize, count: u64) -> Result<Readings> {
        let requests = self.work.draw(&mut self.rng, count);
        self.control.expect("ready")?;
        let times = self.side.transfer(&requests)?;
        self.control.send("done")?;
        if self.work.is_destination(Role::Initiator) {
            for request in &requests {
                request.check(|offset, page| self.side.read_at(offset, page))?;
            }
        }
        Ok(times)
    }
}

impl Endpoint for End<Box<dyn Owner>> {
    fn run_client(&mut self, _: Workload, _: usize, _: u64) -> Result<Readings> {
        Err("an owner makes no requests".into())
    }

    fn run_server(&mut self, _: Workload, _: usize, count: u64) -> Result<Readings> {
        let requests = self.work.draw(&mut self.rng, count);
        self.side.start_turn()?;
        self.control.send("ready")?;
        self.side.serve(&requests)?;
        self.control.expect("done")?;
        self.side.end_turn()?;
        if self.work.is_destination(Role::Owner) {
            for request in &requests {
                request.check(|offset, page| self.side.read_at(offset, page))?;
            }
        }
        Ok(Readings::new())
    }
}
