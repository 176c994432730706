//! Ringway's ends, with `ringway::rma`.

use std::net::IpAddr;
use std::ptr::NonNull;

use memmap2::MmapMut;
use ringway::rma::{Access, Endpoint, Grant, Region, Remote};
use ringway::{Backend, Config, Connection, Listener};
use ringway_benches::Result;
use ringway_benches::pages::Request;

use super::work::{Role, Work};
use super::{Initiator, Owner, time_each};
use crate::workload::Readings;

const GRANT_NAME: &str = "arena";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setup {
    /// Where the owner listens.
    pub(crate) address: String,
    /// The local address from which the initiator connects.
    pub(crate) source: Option<IpAddr>,
    pub(crate) owner_memory: Memory,
}

/// Where an arena comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Memory {
    /// `Region::new`.
    Library,
    /// A private mapping, given to `Region::register`.
    Application,
}

struct RmaInitiator {
    endpoint: Endpoint,
    remote: Remote,
    arena: Region,
}

struct RmaOwner {
    listener: Listener,
    granted: Option<(Grant, Endpoint)>,
    arena: Region,
}

fn filled_region(memory: Memory, work: Work, role: Role) -> Result<Region> {
    let region = match memory {
        Memory::Library => Region::new(work.arena_len)?,
        Memory::Application => {
            let mut mapping = MmapMut::map_anon(work.arena_len)?;
            let bytes = NonNull::from(&mut mapping[..]);
            // SAFETY: The region owns the mapping, whose bytes do not move and are reached in no other way.
            unsafe { Region::register(bytes, mapping) }
        }
    };
    work.fill(role, &mut region.lock(0..work.arena_len)?);
    Ok(region)
}

pub(super) fn initiator(setup: &Setup, work: Work, address: &str) -> Result<Box<dyn Initiator>> {
    let config = match setup.source {
        Some(source) => Config::default().source(source),
        None => Config::default(),
    };
    let conn = Connection::connect_with(address, &config)?;
    let is_shm = conn.info().backend == Backend::Shm;
    let endpoint = Endpoint::new(conn)?;
    let remote = endpoint.remote(GRANT_NAME)?;
    let arena = filled_region(Memory::Library, work, Role::Initiator)?;
    if is_shm {
        // The first access to each page of the other process's arena takes a page fault.
        let whole_arena = Request {
            direction: work.direction,
            page_size: work.arena_len,
            local: vec![0],
            remote: vec![0],
        };
        whole_arena.transfer(&endpoint, &remote, &arena)?;
    }
    Ok(Box::new(RmaInitiator { endpoint, remote, arena }))
}

pub(super) fn owner(setup: &Setup, work: Work) -> Result<(Box<dyn Owner>, String)> {
    let arena = filled_region(setup.owner_memory, work, Role::Owner)?;
    let listener = Listener::bind(&setup.address)?;
    let address = listener.local_addr().to_string();
    Ok((Box::new(RmaOwner { listener, granted: None, arena }), address))
}

impl Initiator for RmaInitiator {
    fn transfer(&mut self, requests: &[Request]) -> Result<Readings> {
        time_each(requests, |request| request.transfer(&self.endpoint, &self.remote, &self.arena))
    }

    fn read_at(&self, offset: usize, page: &mut [u8]) -> Result {
        Ok(self.arena.read_at(offset, page)?)
    }
}

impl Owner for RmaOwner {
    fn accept(&mut self) -> Result {
        let endpoint = Endpoint::new(self.listener.accept()?)?;
        let whole = 0..self.arena.len();
        let grant = endpoint.grant(GRANT_NAME, &self.arena, whole, Access::ReadWrite)?;
        self.granted = Some((grant, endpoint));
        Ok(())
    }

    fn read_at(&self, offset: usize, page: &mut [u8]) -> Result {
        Ok(self.arena.read_at(offset, page)?)
    }
}
