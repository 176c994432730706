//! Protection domains and memory regions.

use std::collections::BTreeSet;

use ringway_verbs_sys::*;

use crate::Region;
use crate::raw::{CStruct, Handle};

pub(crate) struct Pd {
    pub(crate) c_struct: CStruct<ibv_pd>,
    /// How many regions and QPs it has.
    pub(crate) children: usize,
}

pub(crate) struct Mr {
    pub(crate) c_struct: CStruct<ibv_mr>,
    pub(crate) region: Region,
    /// The upper 24 bits of the region's keys.
    pub(crate) number: u32,
    /// The QPs that have been posted a request with its `lkey`. Some may be gone.
    pub(crate) users: BTreeSet<Handle>,
}

/// The kind of access that the card makes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
}
