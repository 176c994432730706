//! The grants that the peer has made, and [`Remote`], the application's handle on one.
//!
//! Invariant: a revocation is acknowledged only when no transfer under that grant is left.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Error, ErrorKind, Result};
use crate::rma::region::Access;
use crate::rma::stream::Outbox;
use crate::sys::region::Layout;
use crate::wire::one_sided::{GrantRecord, MAX_GRANTED_RANGES, MAX_GRANTS, Path, Record};

/// Some of the peer's memory that it has granted, from [`Endpoint::remote`](crate::rma::Endpoint::remote).
///
/// It works only with that endpoint, and only until the grant is revoked or the connection ends. It keeps
/// nothing alive, and is cheap to clone.
#[derive(Clone)]
pub struct Remote {
    /// `Remotes::endpoint`.
    endpoint: u64,
    id: u64,
    name: Arc<str>,
    layout: Layout,
    access: Access,
}

impl Remote {
    /// The granted bytes of the peer's region, in the order in which the peer has named them.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// What the grant allows.
    pub fn access(&self) -> Access {
        self.access
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    /// Fails unless the grant has all of `layout`, and allows `access`.
    pub(in crate::rma) fn check(&self, layout: &Layout, access: Access) -> Result<()> {
        let name = &self.name;
        if access == Access::ReadWrite && self.access == Access::Read {
            let text = format!("the grant {name:?} allows only reading");
            return Err(Error::new(ErrorKind::PermissionDenied, text));
        }
        match self.layout.first_outside(layout) {
            None => Ok(()),
            Some(range) => Err(Error::invalid(format_args!(
                "the range {range:?} is outside the grant {name:?}; offsets count from the start of the \
                 peer's region"
            ))),
        }
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("name", &self.name)
            .field("layout", &self.layout)
            .field("access", &self.access)
            .finish()
    }
}

struct Entry {
    remote: Remote,
    path: Path,
    transfers: usize,
    is_revoked: bool,
}

pub(super) struct Remotes {
    /// A number that no other endpoint of this process has.
    endpoint: u64,
    by_id: BTreeMap<u64, Entry>,
    /// The grants that have not been revoked.
    by_name: HashMap<Arc<str>, u64>,
    ranges: usize,
    next_id: u64,
    /// The revocations that are to be acknowledged.
    acknowledgements: Vec<u64>,
}

impl Remotes {
    pub(super) fn new() -> Self {
        // Relaxed: the numbers need only be unique.
        static NEXT_ENDPOINT: AtomicU64 = AtomicU64::new(0);
        Self {
            endpoint: NEXT_ENDPOINT.fetch_add(1, Ordering::Relaxed),
            by_id: BTreeMap::new(),
            by_name: HashMap::new(),
            ranges: 0,
            next_id: 0,
            acknowledgements: Vec::new(),
        }
    }

    /// Returns how long the grant's region must be.
    pub(super) fn insert(&mut self, grant: GrantRecord) -> Result<usize> {
        self.ranges += grant.ranges.len();
        let grants = self.by_id.len() + self.acknowledgements.len();
        if grants >= MAX_GRANTS || self.ranges > MAX_GRANTED_RANGES {
            let what = format!("more than {MAX_GRANTS} grants or {MAX_GRANTED_RANGES} ranges");
            return Err(Error::protocol(what));
        }
        let layout = Layout::ranges(&grant.ranges);
        let name: Arc<str> = grant.name.into();
        if grant.id != self.next_id || self.by_name.contains_key(&name) || layout.check().is_err() {
            return Err(Error::protocol("a malformed grant"));
        }
        self.next_id += 1;
        self.by_name.insert(name.clone(), grant.id);
        let end = layout.end();
        let access = if grant.is_writable { Access::ReadWrite } else { Access::Read };
        let remote = Remote { endpoint: self.endpoint, id: grant.id, name, layout, access };
        let entry = Entry { remote, path: grant.path, transfers: 0, is_revoked: false };
        self.by_id.insert(grant.id, entry);
        Ok(end)
    }

    pub(super) fn find(&self, name: &str) -> Option<(Remote, Path)> {
        let entry = &self.by_id[self.by_name.get(name)?];
        Some((entry.remote.clone(), entry.path))
    }

    /// Fails unless a transfer under `remote` may start.
    pub(super) fn path_of(&self, remote: &Remote) -> Result<Path> {
        let name = &remote.name;
        if remote.endpoint != self.endpoint {
            return Err(Error::invalid(format_args!(
                "the grant {name:?} was made to another endpoint; ask this one with `remote`"
            )));
        }
        match self.by_id.get(&remote.id) {
            Some(entry) if !entry.is_revoked => Ok(entry.path),
            _ => {
                let text = format!("the peer has revoked the grant {name:?}");
                Err(Error::new(ErrorKind::PermissionDenied, text))
            }
        }
    }

    /// `remote` has just passed `path_of`.
    pub(super) fn begin_transfer(&mut self, remote: &Remote) {
        self.by_id.get_mut(&remote.id).expect("just found").transfers += 1;
    }

    pub(super) fn end_transfer(&mut self, id: u64) {
        self.by_id.get_mut(&id).expect("kept for its transfers").transfers -= 1;
        self.remove_if_done(id);
    }

    pub(super) fn revoke(&mut self, id: u64) -> Result<()> {
        let Some(entry @ Entry { is_revoked: false, .. }) = self.by_id.get_mut(&id) else {
            return Err(Error::protocol("the revocation of a grant that it has not made"));
        };
        entry.is_revoked = true;
        self.by_name.remove(&entry.remote.name);
        self.remove_if_done(id);
        Ok(())
    }

    fn remove_if_done(&mut self, id: u64) {
        let entry = &self.by_id[&id];
        if entry.is_revoked && entry.transfers == 0 {
            self.ranges -= entry.remote.layout.count();
            self.by_id.remove(&id);
            self.acknowledgements.push(id);
        }
    }

    pub(super) fn has_acknowledgements(&self) -> bool {
        !self.acknowledgements.is_empty()
    }

    pub(super) fn write_acknowledgements(&mut self, outbox: &mut Outbox) {
        for grant in self.acknowledgements.drain(..) {
            outbox.push(&Record::Revoked { grant });
        }
    }
}
