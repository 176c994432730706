//! Helpers that the scenarios of one-sided access share.

use std::ptr::NonNull;

use ringway::rma::{Access, Endpoint, Grant, Layout, Region, Remote};
use ringway::{Config, ErrorKind, RdmaMode};
use ringway_tests::{HANG_TIMEOUT, Target, eventually, fill, pattern};

pub(crate) const PAGE: usize = 4096;

pub(crate) fn endpoints(t: &Target) -> (Endpoint, Endpoint) {
    endpoints_with(t, &t.config())
}

pub(crate) fn endpoints_with(t: &Target, config: &Config) -> (Endpoint, Endpoint) {
    let (a, b) = t.pair_with(config);
    (Endpoint::new(a).unwrap(), Endpoint::new(b).unwrap())
}

/// The most that a grant can allow on this target.
pub(crate) fn widest_access(t: &Target) -> Access {
    if t.mode() == Some(RdmaMode::SendReceive) { Access::Read } else { Access::ReadWrite }
}

/// Who has allocated a region.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Memory {
    Library,
    Application,
}

impl Memory {
    pub(crate) const BOTH: [Self; 2] = [Self::Library, Self::Application];

    /// A region with the pattern of `seed`.
    pub(crate) fn region(self, seed: u64, len: usize) -> Region {
        match self {
            Self::Library => region(seed, len),
            Self::Application => {
                let mut bytes = pattern(seed, len);
                let memory = NonNull::from(bytes.as_mut_slice());
                // SAFETY: the vector owns the memory, and is given away with it.
                unsafe { Region::register(memory, bytes) }
            }
        }
    }
}

/// A region of the library's with the pattern of `seed`.
pub(crate) fn region(seed: u64, len: usize) -> Region {
    let region = Region::new(len).unwrap();
    fill(&mut region.lock(..).unwrap(), seed);
    region
}

/// Grants all of `region` under the name "all", and waits until the peer has that grant.
pub(crate) fn grant_all(
    owner: &Endpoint,
    peer: &Endpoint,
    region: &Region,
    access: Access,
) -> (Grant, Remote) {
    let grant = owner.grant("all", region, 0..region.len(), access).unwrap();
    (grant, peer.remote_timeout("all", HANG_TIMEOUT).unwrap())
}

pub(crate) fn whole(region: &Region) -> Layout {
    Layout::from(0..region.len())
}

/// A copy of all of `region`.
pub(crate) fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

/// `count` different pages of the first `of`, in a random order.
pub(crate) fn random_pages(random: &mut fastrand::Rng, count: usize, of: usize) -> Vec<usize> {
    let mut pages = Vec::from_iter(0..of);
    random.shuffle(&mut pages);
    pages.truncate(count);
    pages
}

pub(crate) fn is_held(region: &Region, range: std::ops::Range<usize>) -> bool {
    match region.lock(range) {
        Ok(_) => false,
        Err(error) if error.kind() == ErrorKind::InUse => true,
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
pub(crate) fn wait_until_free(region: &Region) {
    eventually("the region is free", || !is_held(region, 0..region.len()));
}

#[track_caller]
pub(crate) fn next_notice(endpoint: &Endpoint) -> Vec<u8> {
    endpoint.recv_notice_timeout(HANG_TIMEOUT).unwrap().expect("the peer has not closed")
}
