//! The grants that this end has made.
//!
//! Invariant: a grant keeps its bytes held, and its region alive and registered, for as long as it is here.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::pool::MrRef;
use crate::rma::region::{Access, Region};
use crate::sys::region::{Hold, Layout, Span};
use crate::wire::one_sided::{GrantRecord, MAX_GRANTED_RANGES, MAX_GRANTS, Path};

/// The name and the number of ranges are within the limits of one grant.
pub(in crate::rma) struct NewGrant {
    pub(in crate::rma) name: String,
    pub(in crate::rma) access: Access,
    pub(in crate::rma) hold: Hold,
    pub(in crate::rma) mr: Option<MrRef>,
    pub(in crate::rma) region: Region,
}

struct Granted {
    /// `None` once the revocation has begun.
    name: Option<String>,
    is_served: bool,
    hold: Arc<Hold>,
    _mr: Option<MrRef>,
    _region: Region,
}

#[derive(Default)]
pub(super) struct Grants {
    by_id: HashMap<u64, Granted>,
    names: HashSet<String>,
    /// The ranges of all grants.
    ranges: usize,
    next_id: u64,
}

impl Grants {
    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn contains(&self, id: u64) -> bool {
        self.by_id.contains_key(&id)
    }

    pub(super) fn check_room(&self, grant: &NewGrant) -> Result<()> {
        if self.names.contains(&grant.name) {
            let text = format!("{:?} is the name of a grant that has not been revoked", grant.name);
            return Err(Error::new(ErrorKind::InUse, text));
        }
        let ranges = self.ranges + grant.hold.layout().count();
        if self.by_id.len() == MAX_GRANTS || ranges > MAX_GRANTED_RANGES {
            let text = format!(
                "an endpoint may have {MAX_GRANTS} grants with {MAX_GRANTED_RANGES} pages or ranges in \
                 all; wait for a revocation, or grant one wider range"
            );
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        Ok(())
    }

    /// `grant` has passed `check_room`. Returns the record for the peer.
    pub(super) fn insert(&mut self, grant: NewGrant, path: Path) -> GrantRecord {
        let NewGrant { name, access, hold, mr, region } = grant;
        let record = GrantRecord {
            id: self.next_id,
            name: name.clone(),
            is_writable: access == Access::ReadWrite,
            path,
            ranges: hold.layout().iter().collect(),
        };
        self.next_id += 1;
        self.ranges += record.ranges.len();
        self.names.insert(name.clone());
        let granted = Granted {
            name: Some(name),
            is_served: path == Path::Served,
            hold: Arc::new(hold),
            _mr: mr,
            _region: region,
        };
        self.by_id.insert(record.id, granted);
        record
    }

    /// Frees the grant's name. Returns false if that has been done before.
    pub(super) fn begin_revocation(&mut self, id: u64) -> bool {
        let name = self.by_id.get_mut(&id).and_then(|granted| granted.name.take());
        name.is_some_and(|name| self.names.remove(&name))
    }

    pub(super) fn finish_revocation(&mut self, id: u64) -> Result<()> {
        let Some(granted @ Granted { name: None, .. }) = self.by_id.get(&id) else {
            return Err(Error::protocol("the end of a grant that is not being revoked"));
        };
        self.ranges -= granted.hold.layout().count();
        self.by_id.remove(&id);
        Ok(())
    }

    /// The bytes that a request of the peer names, if its grant has them.
    pub(super) fn span(&self, id: u64, ranges: &[Range<usize>]) -> Result<Span> {
        let granted = self.by_id.get(&id).filter(|granted| granted.is_served);
        granted
            .and_then(|granted| Span::within(&granted.hold, Layout::ranges(ranges)))
            .ok_or_else(|| Error::protocol("a request outside its grants"))
    }

    /// After a failure: releases the grants that the peer could reach only through this end.
    pub(super) fn release_served(&mut self) {
        self.by_id.retain(|_, granted| !granted.is_served);
    }

    pub(super) fn release_all(&mut self) {
        *self = Self::default();
    }
}
