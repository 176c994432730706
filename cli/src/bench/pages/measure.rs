//! The client's part of `--only pages`: it times one request at a time, and has each one checked.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use ringway::rma::{Access, Endpoint, Layout, Region, Remote};
use ringway::{Backend, ErrorKind};

use super::REQUEST_PAGES;
use super::pattern::Pattern;
use super::protocol::{GRANT_NAME, PageRequest, encode_number, parse_number};
use crate::bench::options::Args;
use crate::bench::progress::Progress;
use crate::bench::protocol::{mismatch, peer_closed};
use crate::exit::{Failure, Result, Status};
use crate::text::bytes;

/// One row of the table.
pub(super) struct PageRow {
    pub(super) page_size: usize,
    /// The pages in each request.
    pub(super) pages: usize,
    /// The sum of the requests' times.
    pub(super) elapsed: Duration,
    /// Each request's time, in nanoseconds.
    pub(super) times: Histogram<u64>,
}

#[derive(Clone, Copy)]
enum Operation {
    Read,
    Write,
}

impl Operation {
    fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

pub(super) struct PageClient<'a> {
    args: &'a Args,
    endpoint: Endpoint,
    arena: Region,
    /// The listener's arena.
    remote: Remote,
    progress: Progress,
}

impl<'a> PageClient<'a> {
    /// Sets up an arena of `size` bytes at each end.
    pub(super) fn new(endpoint: Endpoint, size: usize, args: &'a Args) -> Result<Self> {
        let arena = Region::new(size).map_err(|error| no_arena("this end", size, error))?;
        endpoint.notify(&encode_number(size))?;
        let reason = endpoint.recv_notice()?.ok_or_else(peer_closed)?;
        if !reason.is_empty() {
            return Err(no_arena("the peer", size, String::from_utf8_lossy(&reason)));
        }
        let remote = endpoint.try_remote(GRANT_NAME)?;
        let remote = remote.ok_or_else(|| mismatch("the peer has granted no arena"))?;
        let operations = if remote.access() == Access::ReadWrite { 2 } else { 1 };
        let progress = Progress::new(operations * args.sizes.len(), args.duration);
        Ok(Self { args, endpoint, arena, remote, progress })
    }

    /// Call this before `measure_writes`, which overwrites the listener's pattern.
    pub(super) fn measure_reads(&mut self) -> Result<Vec<PageRow>> {
        if self.endpoint.info().backend == Backend::Shm {
            // This maps all of the listener's arena, so that no timed request has a page fault.
            let whole_arena = PageRequest {
                page_size: self.arena.len(),
                sources: vec![0],
                destinations: vec![0],
            };
            self.warm_up(Operation::Read, &whole_arena)?;
        }
        self.args.sizes.iter().map(|&size| self.measure(Operation::Read, size)).collect()
    }

    /// `None` if the listener's arena is granted only for reading.
    pub(super) fn measure_writes(&mut self) -> Result<Option<Vec<PageRow>>> {
        if self.remote.access() != Access::ReadWrite {
            return Ok(None);
        }
        Pattern::Client.fill(&self.arena)?;
        let rows = self.args.sizes.iter().map(|&size| self.measure(Operation::Write, size));
        Ok(Some(rows.collect::<Result<_>>()?))
    }

    pub(super) fn close(self) -> Result {
        Ok(self.endpoint.close()?)
    }

    fn measure(&mut self, operation: Operation, page_size: usize) -> Result<PageRow> {
        self.progress.start(format!("{}, {} pages", operation.name(), bytes(page_size as u64)));
        let arena_pages = self.arena.len() / page_size;
        let pages = arena_pages.min(REQUEST_PAGES);
        let random_request = || PageRequest {
            page_size,
            sources: random_distinct(pages, arena_pages),
            destinations: random_distinct(pages, arena_pages),
        };
        self.warm_up(operation, &random_request())?;

        let times = Histogram::new(3).expect("3 digits are in range");
        let mut row = PageRow { page_size, pages, elapsed: Duration::ZERO, times };
        let start = Instant::now();
        while row.times.is_empty() || start.elapsed() < self.args.duration {
            let request = random_request();
            let time = self.time(operation, &request)?;
            self.check(operation, &request)?;
            row.elapsed += time;
            row.times.record(time.as_nanos() as u64).expect("the histogram grows");
            self.progress.show(start.elapsed());
        }
        Ok(row)
    }

    /// Makes a request that is not timed. On RDMA the first one locks this end's arena.
    fn warm_up(&mut self, operation: Operation, request: &PageRequest) -> Result {
        match self.time(operation, request) {
            Ok(_) => self.check(operation, request),
            Err(error) if error.kind() == ErrorKind::LockedMemory => {
                Err(no_arena("this end", self.arena.len(), error))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The time from two lists of page indices to the completed transfer.
    fn time(&mut self, operation: Operation, request: &PageRequest) -> ringway::Result<Duration> {
        let Self { endpoint, arena, remote, .. } = self;
        let start = Instant::now();
        let sources = Layout::pages(request.page_size, &request.sources);
        let destinations = Layout::pages(request.page_size, &request.destinations);
        let transfer = match operation {
            Operation::Read => endpoint.read(remote, &sources, arena, &destinations)?,
            Operation::Write => endpoint.write(remote, &destinations, arena, &sources)?,
        };
        transfer.wait()?;
        Ok(start.elapsed())
    }

    /// Fails unless every byte of `request` has arrived. The listener checks the writes.
    fn check(&mut self, operation: Operation, request: &PageRequest) -> Result {
        let wrong = match operation {
            Operation::Read => Pattern::Listener.count_wrong(&self.arena, request)?,
            Operation::Write => {
                self.endpoint.notify(&request.encode())?;
                let reply = self.endpoint.recv_notice()?.ok_or_else(peer_closed)?;
                parse_number(&reply).ok_or_else(|| mismatch("the peer's count is malformed"))?
            }
        };
        if wrong == 0 {
            return Ok(());
        }
        let (pages, name) = (request.sources.len(), operation.name());
        Err(mismatch(format_args!("{wrong} of the {pages} pages of a {name} are wrong")))
    }
}

fn no_arena(end: &str, size: usize, reason: impl std::fmt::Display) -> Failure {
    let size = bytes(size as u64);
    let text =
        format!("{end} cannot set up an arena of {size}: {reason}; try a smaller --arena-size");
    Failure::new(Status::Unavailable, text)
}

/// `count` different numbers below `end`, in random order.
fn random_distinct(count: usize, end: usize) -> Vec<usize> {
    let mut seen = HashSet::with_capacity(count);
    let numbers = std::iter::repeat_with(|| fastrand::usize(..end));
    numbers.filter(|&number| seen.insert(number)).take(count).collect()
}
