//! One-sided access: an initiator in this process moves pages between its arena and that of an owner in
//! the peer process. Each transport has a file with its [`Initiator`] and its [`Owner`].

mod arena;
mod ends;
mod lines;
mod memcpy;
pub(crate) mod python;
pub(crate) mod rma;
mod socket;
pub(crate) mod work;

use std::time::Instant;

use ringway_benches::Result;
use ringway_benches::pages::Request;

pub(crate) use self::ends::{connect, listen};
use self::work::Work;
use crate::workload::Readings;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Transport {
    Ringway(rma::Setup),
    /// Both arenas are in this process.
    Memcpy,
    Socket,
    Python(python::Driver),
}

/// The end that makes requests.
trait Initiator {
    /// Makes the requests one at a time, and returns the nanoseconds of each.
    fn transfer(&mut self, requests: &[Request]) -> Result<Readings>;

    /// Copies from this end's arena.
    fn read_at(&self, offset: usize, page: &mut [u8]) -> Result;
}

/// The end whose arena is read or written.
trait Owner {
    /// Is called once the initiator has the address.
    fn accept(&mut self) -> Result {
        Ok(())
    }

    /// Is called before the initiator starts a turn.
    fn start_turn(&mut self) -> Result {
        Ok(())
    }

    /// Does this end's part of the requests, if it has one.
    fn serve(&mut self, _requests: &[Request]) -> Result {
        Ok(())
    }

    /// Is called after the initiator has finished a turn.
    fn end_turn(&mut self) -> Result {
        Ok(())
    }

    /// Copies from this end's arena.
    fn read_at(&self, offset: usize, page: &mut [u8]) -> Result;
}

impl Transport {
    /// Sets up the owner, and returns it with its address, or `None` if the transport is absent.
    fn owner(&self, work: Work) -> Result<Option<(Box<dyn Owner>, String)>> {
        match self {
            Self::Ringway(setup) => rma::owner(setup, work).map(Some),
            Self::Memcpy => Err("memcpy has no end in the peer process".into()),
            Self::Socket => socket::owner(work).map(Some),
            Self::Python(driver) => python::owner(driver, work),
        }
    }

    fn initiator(&self, work: Work, address: &str) -> Result<Box<dyn Initiator>> {
        match self {
            Self::Ringway(setup) => rma::initiator(setup, work, address),
            Self::Memcpy => Err("memcpy has no owner to connect to".into()),
            Self::Socket => socket::initiator(work, address),
            Self::Python(driver) => python::initiator(driver, work, address),
        }
    }
}

/// The nanoseconds that `transfer` takes for each request.
fn time_each(
    requests: &[Request],
    mut transfer: impl FnMut(&Request) -> Result,
) -> Result<Readings> {
    let mut times = Readings::with_capacity(requests.len());
    for request in requests {
        let start = Instant::now();
        transfer(request)?;
        times.push(start.elapsed().as_nanos() as f64);
    }
    Ok(times)
}
