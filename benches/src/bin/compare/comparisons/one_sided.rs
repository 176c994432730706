//! The comparisons of one-sided access.

use std::net::IpAddr;

use ringway_benches::pages::{Direction, PAGE_SIZES, PAGES_PER_REQUEST};
use ringway_benches::size_name;

use super::{Comparison, Entry, KIB, Link, MIB, PERFTEST, SOCKET};
use crate::channels::Kind;
use crate::external::Program;
use crate::one_sided::Transport;
use crate::one_sided::python::Driver;
use crate::one_sided::rma::{Memory, Setup};
use crate::one_sided::work::{Pattern, Work};
use crate::placement::Placement;
use crate::workload::Workload;

pub(crate) const REGION: &str = "Ringway, Region::new";
pub(crate) const OWN_MEMORY: &str = "Ringway, Region::register";
pub(crate) const ONE_PAGE: &str = "Ringway, one page";
pub(crate) const MEMCPY: &str = "memcpy";
pub(crate) const CACHED_SOCKET: &str = "socket, one buffer";
pub(crate) const NIXL: &str = "NIXL";
pub(crate) const MOONCAKE: &str = "Mooncake";

pub(crate) const DELAYED_TITLE: &str = "RDMA with delay, 100 pages of 4 KiB, read";

/// Far more than a processor's caches hold.
const HOST_ARENA: usize = 512 * MIB;
/// Fits the guest's memory, and holds the distinct pages of a turn.
const RDMA_ARENA: usize = 128 * MIB;

const NIXL_SHM: Driver = Driver {
    module: "nixl_driver",
    settings: &[("NIXL_LOG_LEVEL", "ERROR"), ("UCX_TLS", "sm,self")],
};
/// With UCX's default segments of 8 KiB, a read of a larger page takes several system calls.
const NIXL_TCP: Driver = Driver {
    module: "nixl_driver",
    settings: &[
        ("NIXL_LOG_LEVEL", "ERROR"),
        ("UCX_TLS", "tcp"),
        ("UCX_TCP_TX_SEG_SIZE", "64k"),
        ("UCX_TCP_RX_SEG_SIZE", "256k"),
    ],
};

/// Mooncake's first protocol is the faster, but reports a write as complete before it has arrived.
fn mooncake(direction: Direction) -> Driver {
    const QUIET: (&str, &str) = ("MC_LOG_LEVEL", "ERROR");
    const LANES: (&str, &str) = ("MC_TCP_LANES_PER_PEER", "16");
    let settings: &[_] = match direction {
        Direction::Read => &[QUIET, LANES, ("MC_TCP_PROTO", "1")],
        Direction::Write => &[QUIET, LANES],
    };
    Driver { module: "mooncake_driver", settings }
}

/// Each size of a page, read and written.
pub(crate) fn cases() -> impl Iterator<Item = (usize, Direction)> {
    PAGE_SIZES.into_iter().flat_map(|size| [(size, Direction::Read), (size, Direction::Write)])
}

pub(crate) fn title(link: &str, page_size: usize, direction: Direction) -> String {
    format!("{link}, {PAGES_PER_REQUEST} pages of {}, {direction}", size_name(page_size))
}

fn works(arena_len: usize) -> impl Iterator<Item = Work> {
    cases().map(move |(page_size, direction)| Work {
        direction,
        page_size,
        pages: PAGES_PER_REQUEST,
        arena_len,
        pattern: Pattern::Scattered,
    })
}

impl Link {
    fn rma(&self, owner_memory: Memory, source: Option<IpAddr>) -> Transport {
        Transport::Ringway(Setup { address: self.address.clone(), source, owner_memory })
    }

    /// A comparison whose first entry is Ringway with its own regions.
    fn pages(&self, work: Work) -> Comparison {
        let title = title(self.name, work.page_size, work.direction);
        let ours = Kind::OneSided(self.rma(Memory::Library, None), work);
        Comparison::empty(title, self, work.page_size, Workload::Pages).against(REGION, ours)
    }
}

pub(super) fn over_shm() -> impl Iterator<Item = Comparison> {
    let shm = Link::new("shm", "shm://");
    works(HOST_ARENA).map(move |work| {
        shm.pages(work)
            .against(OWN_MEMORY, Kind::OneSided(shm.rma(Memory::Application, None), work))
            .against(MEMCPY, Kind::OneSided(Transport::Memcpy, work))
            .against(NIXL, Kind::OneSided(Transport::Python(NIXL_SHM), work))
    })
}

pub(super) fn over_tcp() -> impl Iterator<Item = Comparison> {
    let tcp = Link::new("TCP", "tcp://127.0.0.1:0");
    works(HOST_ARENA).map(move |work| {
        let bulk = Work { pattern: Pattern::Contiguous, ..work };
        let cached = Work { pattern: Pattern::OneBuffer, arena_len: MIB, ..work };
        let mut comparison = tcp
            .pages(work)
            .against(SOCKET, Kind::OneSided(Transport::Socket, bulk))
            .against(CACHED_SOCKET, Kind::OneSided(Transport::Socket, cached))
            .against(NIXL, Kind::OneSided(Transport::Python(NIXL_TCP), work));
        let kind = Kind::OneSided(Transport::Python(mooncake(work.direction)), work);
        // Mooncake is slower with all threads of a process on one core.
        let placement = Placement::Free;
        comparison.entries.push(Entry { name: MOONCAKE, variant: "", kind, placement });
        comparison
    })
}

fn rdma(host: &str) -> Link {
    Link::new("RDMA", &format!("rdma://{host}:0"))
}

pub(super) fn over_rdma(host: &str) -> impl Iterator<Item = Comparison> {
    works(RDMA_ARENA).map(move |work| {
        let ours = rdma(host).pages(work);
        match work.direction {
            Direction::Read => ours.against_perftest("ib_read_bw", host),
            // `ib_write_bw` cannot sleep.
            Direction::Write => {
                let name = "ib_write_bw";
                let program = Program::Perftest { name, uses_events: false, host: host.into() };
                ours.against_variant(PERFTEST, "spinning", Kind::External(program))
            }
        }
    })
}

/// Reads from `source`, whose link to `host` has a long delay. One page takes one round trip.
pub(crate) fn with_delay(host: &str, source: IpAddr) -> Comparison {
    let link = rdma(host);
    let read = |pages| {
        let work = Work {
            direction: Direction::Read,
            page_size: 4 * KIB,
            pages,
            arena_len: RDMA_ARENA,
            pattern: Pattern::Scattered,
        };
        Kind::OneSided(link.rma(Memory::Library, Some(source)), work)
    };
    Comparison::empty(DELAYED_TITLE.into(), &link, 4 * KIB, Workload::DelayedPages)
        .against(REGION, read(100))
        .against(ONE_PAGE, read(1))
}
