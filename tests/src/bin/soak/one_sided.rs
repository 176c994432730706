//! The listener grants scattered pages, and the client reads them and writes others in their place. Each end
//! tells the other by a notice when it is done, and the listener then revokes the grant.

use std::ops::Range;
use std::ptr::NonNull;

use fastrand::Rng;
use ringway::rma::{Access, Endpoint, Layout, Region, Remote, Transfer};
use ringway::{Backend, ErrorKind, RdmaMode, Result};
use ringway_tests::traffic::{Traffic, noise};

use crate::round::Role;
use crate::side::{Side, assert_unused};

/// The pages of a region. With the longest, it fits several times in 8 MiB of locked memory.
const PAGES: usize = 32;
const PAGE_LENS: [usize; 4] = [24, 1000, 4 << 10, 16 << 10];
const GRANT_NAME: &str = "pages";

/// One granted page.
struct Page {
    /// Its place in the listener's region, and in the client's.
    there: Range<usize>,
    here: Range<usize>,
    /// What the client must read, and what it writes.
    old: &'static [u8],
    new: &'static [u8],
}

struct End<'a> {
    side: &'a Side<'a>,
    endpoint: Endpoint,
    region: Region,
    /// Gives both ends the same pages.
    rng: Rng,
    notices_out: Traffic,
    notices_in: Traffic,
}

pub(crate) fn run(side: &Side<'_>) -> Result<()> {
    let Side { round, role, .. } = *side;
    let connection = side.connection()?;
    let pool = connection.pool().clone();
    let mut rng = Rng::with_seed(round.seed);
    let len = PAGES * PAGE_LENS[rng.usize(..PAGE_LENS.len())];
    let region = if rng.usize(..4) == role as usize { own_region(len) } else { Region::new(len)? };
    let (notices_out, notices_in) = (round.traffic(role), round.traffic(role.other()));
    let endpoint = Endpoint::new(connection)?;
    let mut end = End { side, endpoint, region, rng, notices_out, notices_in };
    side.check_end(if role == Role::Listener { end.grant_all() } else { end.use_all() });
    drop(end.region.lock(..).expect("the region is still held"));
    side.count("notices", end.notices_out.done + end.notices_in.done);
    side.check_end(end.endpoint.close());
    drop(end.region);
    assert_unused(&pool);
    Ok(())
}

/// A region in the application's memory, which on shared memory takes another path than the library's.
fn own_region(len: usize) -> Region {
    let mut bytes = vec![0; len];
    let memory = NonNull::from(bytes.as_mut_slice());
    // SAFETY: the vector owns the memory, and is given away with it.
    unsafe { Region::register(memory, bytes) }
}

impl End<'_> {
    fn next_pages(&mut self) -> Vec<Page> {
        let len = self.region.len() / PAGES;
        let [there, here] = [(); 2].map(|()| {
            let mut starts = Vec::from_iter((0..PAGES).map(|page| page * len));
            self.rng.shuffle(&mut starts);
            starts
        });
        let pages = there.into_iter().zip(here).take(self.rng.usize(1..=PAGES));
        Vec::from_iter(pages.map(|(there, here)| {
            let [old, new] = [(); 2].map(|()| noise(self.rng.u64(..), len));
            Page { there: there..there + len, here: here..here + len, old, new }
        }))
    }

    fn notify(&mut self) -> Result<()> {
        self.notices_out.pause();
        self.endpoint.notify(self.notices_out.take())
    }

    fn await_notice(&mut self) -> Result<()> {
        self.notices_in.check(&self.endpoint.recv_notice()?.expect("a clean end came early"));
        self.side.mark_started();
        Ok(())
    }

    fn grant_all(&mut self) -> Result<()> {
        let round = self.side.round;
        let may_write = self.endpoint.info().backend != Backend::Rdma
            || round.rdma_mode() == RdmaMode::WriteRing && !round.is_untrusting(Role::Listener);
        for number in 0..round.count {
            self.grant(if may_write && number % 4 != 3 {
                Access::ReadWrite
            } else {
                Access::Read
            })?;
        }
        assert_eq!(self.endpoint.recv_notice()?, None);
        Ok(())
    }

    /// Grants the next pages, and revokes them when the client is done or lost. It checks the whole region.
    fn grant(&mut self, access: Access) -> Result<()> {
        let pages = self.next_pages();
        for page in &pages {
            self.region.write_at(page.there.start, page.old)?;
        }
        let before = self.region.lock(..)?.to_vec();
        let mut after = before.clone();
        for page in pages.iter().filter(|_| access == Access::ReadWrite) {
            after[page.there.clone()].copy_from_slice(page.new);
        }
        let layout = Layout::ranges(pages.iter().map(|page| &page.there));
        let grant = self.endpoint.grant(GRANT_NAME, &self.region, layout, access)?;
        let done = self.notify().and_then(|()| self.await_notice());
        if done.is_ok() {
            // The notice alone must have made the writes visible.
            let mut seen = vec![0; after.len()];
            self.region.read_at(0, &mut seen)?;
            assert!(seen == after, "the region has a wrong byte after the client's notice");
        }
        grant.revoke().expect("a revocation fails only in a forked child");
        let bytes = self.region.lock(..)?;
        // A client that was killed may have written any part of its pages.
        let is_partly_written =
            || (0..bytes.len()).all(|at| [before[at], after[at]].contains(&bytes[at]));
        assert!(
            *bytes == after || done.is_err() && is_partly_written(),
            "the region has a wrong byte after the revocation"
        );
        self.side.count("grants revoked", 1);
        done
    }

    fn use_all(&mut self) -> Result<()> {
        let mut revoked = None;
        for _ in 0..self.side.round.count {
            self.await_notice()?;
            if let Some(remote) = &revoked {
                self.check_revoked(remote)?;
            }
            let remote = self.endpoint.remote(GRANT_NAME)?;
            self.read_and_write(&remote)?;
            revoked = Some(remote);
        }
        Ok(())
    }

    fn check_revoked(&self, remote: &Remote) -> Result<()> {
        match self.endpoint.read(remote, remote.layout(), &self.region, remote.layout()) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            started => started.map(|_| panic!("a read has started after the revocation")),
        }
    }

    fn read_and_write(&mut self, remote: &Remote) -> Result<()> {
        let pages = self.next_pages();
        let mut wanted = self.region.lock(..)?.to_vec();
        for page in &pages {
            wanted[page.here.clone()].copy_from_slice(page.old);
        }
        wait_for_all(self.start(Endpoint::read, remote, &pages))?;
        assert!(*self.region.lock(..)? == wanted, "the region has a wrong byte after the reads");
        self.side.count("pages read", pages.len() as u64);
        if remote.access() == Access::Read {
            return self.notify();
        }
        for page in &pages {
            self.region.write_at(page.here.start, page.new)?;
        }
        let writes = self.start(Endpoint::write, remote, &pages);
        // The notice must not overtake the writes, though they may still be in flight.
        let notified = self.notify();
        wait_for_all(writes)?;
        self.side.count("pages written", pages.len() as u64);
        notified
    }

    /// Starts up to four transfers, which together move `pages`.
    fn start(
        &self,
        transfer: fn(&Endpoint, &Remote, &Layout, &Region, &Layout) -> Result<Transfer>,
        remote: &Remote,
        pages: &[Page],
    ) -> Vec<Result<Transfer>> {
        Vec::from_iter(pages.chunks(PAGES / 4).map(|pages| {
            let there = Layout::ranges(pages.iter().map(|page| &page.there));
            let here = Layout::ranges(pages.iter().map(|page| &page.here));
            transfer(&self.endpoint, remote, &there, &self.region, &here)
        }))
    }
}

/// Waits for every transfer, also after one has failed, since only that frees its bytes.
fn wait_for_all(transfers: Vec<Result<Transfer>>) -> Result<()> {
    let mut outcome = Ok(());
    for error in transfers.into_iter().filter_map(|started| started.and_then(|it| it.wait()).err())
    {
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        outcome = Err(error);
    }
    outcome
}
